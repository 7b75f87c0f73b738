//! Replicas that are behind, emptied or damaged get a sound copy from the others.

use std::ops::Range;
use std::os::unix::fs::FileExt;

use crate::support::{Batch, Cluster, Setup, eventually, files_under, noise, wait_for};

const VALUE_BYTES: usize = 100_000;
const SNAPSHOTS: &str = "millrace_snapshots_installed_total";

/// Three nodes, with one partition whose record at each offset is known.
struct Stage {
    cluster: Cluster,
    lane: u32,
    /// The node that leads the lane whenever it can.
    leader: u32,
    follower: u32,
    written: u64,
}

fn value(offset: u64) -> Vec<u8> {
    noise(offset, VALUE_BYTES)
}

fn batch(offset: u64) -> Batch {
    Batch::of("t", 0, [value(offset)]).idempotent("p", 0, offset + 1)
}

fn values(offsets: Range<u64>) -> Vec<Vec<u8>> {
    offsets.map(value).collect()
}

impl Stage {
    fn new(settings: &str, adjust: impl Fn(Setup) -> Setup) -> Self {
        let cluster = Cluster::start_with(3, |_, setup| adjust(setup));
        cluster.create("t", 1, settings);
        let lane = cluster.lane_of(&batch(0));
        cluster.wait_balanced();
        cluster.wait_in_sync(lane, 3);
        let leader = cluster.leader(lane);
        Self {
            cluster,
            lane,
            leader,
            follower: leader % 3 + 1,
            written: 1,
        }
    }

    fn write(&mut self, count: u64) {
        for offset in self.written..self.written + count {
            assert_eq!(self.cluster.publish(&batch(offset)), offset);
        }
        self.written += count;
    }

    /// Leaves `node` the only running one with the whole log, so that it must lead.
    /// Returns the node that stays down.
    fn force_to_lead(&mut self, node: u32) -> u32 {
        self.cluster.wait_writable();
        self.cluster.wait_in_sync(self.lane, 3);
        let down = if node == self.leader {
            self.follower
        } else {
            self.leader
        };
        let behind = 6 - node - down;
        self.cluster.stop(behind);
        self.write(1);
        self.cluster.kill(down);
        self.cluster.boot(behind);
        eventually("it to lead", || self.cluster.leader(self.lane) == node);
        down
    }

    /// Reads the records from `first` on out of `node`'s own copy.
    fn assert_holds(&mut self, node: u32, first: u64) {
        self.force_to_lead(node);
        let read = wait_for("its copy", || self.cluster.try_values(node, "t", 0, first));
        assert!(read == values(first..self.written));
    }

    fn flip_a_bit(&self, node: u32, offset: u64) {
        let value = value(offset);
        let (path, at) = wait_for("the record to reach its disk", || {
            let files = files_under(&self.cluster.setup(node).data_dir());
            files.into_iter().find_map(|path| {
                let at = memchr::memmem::find(&std::fs::read(&path).ok()?, &value[..32])?;
                Some((path, at as u64))
            })
        });
        let file = std::fs::File::options().write(true).open(path).unwrap();
        file.write_all_at(&[value[5] ^ 0x10], at + 5).unwrap();
        file.sync_all().unwrap();
    }

    /// Reads from `node` until it has found its damage, and waits for its new copy.
    fn assert_rebuilt_and_never_served(&mut self, node: u32) {
        let is_rebuilt = |cluster: &Cluster| cluster.node(node).metric(SNAPSHOTS) > 0.0;
        self.cluster.wait_writable();
        self.cluster.wait_in_sync(self.lane, 3);
        // Recovery may have found it. Otherwise only a reader does.
        if !is_rebuilt(&self.cluster) {
            let down = (self.cluster.leader(self.lane) != node).then(|| self.force_to_lead(node));
            eventually("a read to meet the damage", || {
                let read = self.cluster.try_values(node, "t", 0, 0);
                assert!(read.is_none_or(|read| read == values(0..self.written)));
                let scrape = self.cluster.node(node).metrics();
                let met = crate::support::metric_sum(&scrape, "millrace_damaged_reads_total");
                met > Some(0.0) || is_rebuilt(&self.cluster)
            });
            down.into_iter().for_each(|down| self.cluster.boot(down));
        }
        assert!(self.cluster.values("t", 0, 0) == values(0..self.written));
        eventually("a new copy", || is_rebuilt(&self.cluster));
        self.assert_holds(node, 0);
    }
}

#[test]
fn a_follower_that_was_down_catches_up_from_the_log_while_writes_go_on() {
    let mut stage = Stage::new("", |setup| setup);
    let follower = stage.follower;
    stage.cluster.kill(follower);
    stage.write(100);
    stage.cluster.boot(follower);
    stage.write(20);
    stage.assert_holds(follower, 0);
    assert_eq!(stage.cluster.node(follower).metric(SNAPSHOTS), 0.0);
}

#[test]
fn a_follower_behind_the_cleaned_log_gets_a_snapshot() {
    let mut stage = Stage::new("retention_bytes=1048576", |setup| {
        setup.set("cluster.catch_up_size", "1MiB")
    });
    let follower = stage.follower;
    stage.cluster.kill(follower);
    let first = value(1);
    let keeps_first = |setup: &Setup| {
        let holds = |bytes: Vec<u8>| memchr::memmem::find(&bytes, &first[..32]).is_some();
        files_under(&setup.data_dir())
            .iter()
            .any(|path| std::fs::read(path).is_ok_and(holds))
    };
    eventually("the others to clean what it lacks", || {
        stage.write(20);
        !stage
            .cluster
            .ids()
            .into_iter()
            .any(|id| keeps_first(stage.cluster.setup(id)))
    });
    stage.cluster.boot(follower);
    eventually("a snapshot", || {
        stage.cluster.node(follower).metric(SNAPSHOTS) > 0.0
    });
    stage.assert_holds(follower, stage.written - 5);
}

#[test]
fn a_wiped_founder_is_given_everything_again_and_founds_nothing() {
    let mut stage = Stage::new("", |setup| setup);
    stage.write(20);
    stage.cluster.kill(1);
    stage.cluster.wipe(1);
    stage.cluster.boot(1);
    stage.write(5);
    stage.assert_holds(1, 0);
    assert!(
        stage.cluster.node(1).metric(SNAPSHOTS) >= 4.0,
        "the catalog and three lanes"
    );
}

#[test]
fn a_bit_flipped_under_a_running_leader_is_never_served_and_the_lane_is_rebuilt() {
    let mut stage = Stage::new("", |setup| setup.set("broker.memory", "64MiB"));
    // More than the leader keeps in memory.
    stage.write(50);
    stage.flip_a_bit(stage.leader, 3);
    stage.assert_rebuilt_and_never_served(stage.leader);
}

#[test]
fn a_bit_flipped_on_a_follower_is_never_served_and_the_lane_is_rebuilt() {
    // In a sealed segment, and in the part that recovery reads.
    for damaged in [3, 22] {
        let mut stage = Stage::new("", |setup| setup);
        let follower = stage.follower;
        stage.write(26);
        // With the third node down, an acknowledgement means that the follower has it all.
        let third = 6 - follower - stage.leader;
        stage.cluster.stop(third);
        stage.write(1);
        stage.cluster.boot(third);
        stage.cluster.kill(follower);
        stage.flip_a_bit(follower, damaged);
        stage.cluster.boot(follower);
        stage.assert_rebuilt_and_never_served(follower);
    }
}
