//! Crashes right after a bare majority has acknowledged a write: with damage to one copy's last
//! flush, which must lose nothing, and without, which must not stop the majority. And a power cut
//! that tears every copy, which must not stop the cluster.

use std::path::PathBuf;
use std::time::Duration;

use millrace_runtime::disk::BLOCK_BYTES;
use millrace_runtime::sim::Crash;
use millrace_state::LaneId;

use super::Cluster;
use super::clients::define;
use super::faults::DISK_LATENCY;
use super::machine::Machine;

const HEADER_BYTES: u64 = 96;
const SECTOR_BYTES: u64 = 512;

/// A flush, as `docs/storage-format.md` lays it out.
struct Flush {
    file: PathBuf,
    position: u64,
    /// Without its padding.
    bytes: u64,
}

impl Machine {
    fn last_flush(&self, group: LaneId) -> Option<Flush> {
        let dir = match group {
            LaneId::CATALOG => "catalog".to_owned(),
            lane => format!("lane-{lane}"),
        };
        let mut flushes = Vec::new();
        for file in self.disk.files() {
            if *file.parent()?.file_stem()? != *dir || file.extension()? != "segment" {
                continue;
            }
            let contents = self.disk.read_file(&file);
            let blocks = contents.chunks_exact(BLOCK_BYTES);
            for block in blocks.filter(|block| block.starts_with(b"FLSH")) {
                let number = |at: usize| u64::from_le_bytes(*block[at..].first_chunk().unwrap());
                let (segment, position, term) = (number(16), number(24), number(52));
                let flush = Flush {
                    file: file.clone(),
                    position,
                    bytes: number(84) & u64::from(u32::MAX),
                };
                flushes.push(((term, segment, position), flush));
            }
        }
        let last = flushes.into_iter().max_by_key(|(order, _)| *order);
        last.map(|(_, flush)| flush)
    }
}

impl Cluster {
    /// The group's voters in any order, once the cluster is at full strength.
    async fn settled_voters(&self, group: LaneId) -> Vec<&Machine> {
        self.heal();
        self.settle().await;
        let view = self.serving()[0].1.cluster_status();
        let voters = view.leading(group).unwrap().voters.iter();
        let mut voters = Vec::from_iter(voters.map(|it| &self.machines[it.node().0 as usize - 1]));
        voters.sort_by_cached_key(|_| self.world.number(..));
        voters
    }

    /// Writes to the first partition, or to the catalog, until that is acknowledged.
    async fn write_to(&self, group: LaneId, what: &str) {
        let write = async || {
            if group != LaneId::CATALOG {
                let is_stored = self.publish_once(self.places()[0], true).await;
                return is_stored.then_some(()).ok_or(String::new());
            }
            let name = format!("last-{}", self.world.number(..));
            self.change_topic(&name, define(1, &[]))
                .await
                .map_err(|error| error.to_string())?;
            self.history.borrow_mut().topics.insert(name, true);
            Ok(())
        };
        self.eventually(what, write).await;
    }

    /// The copies that missed the write start first, with the damaged one.
    pub async fn damage_a_last_flush(&self) {
        let world = &self.world;
        let lane = self.places()[0].lane;
        let mut group = world.pick(&[lane, lane, LaneId::CATALOG]);
        let mut voters = self.settled_voters(group).await;
        // A topic change needs every lane, which two nodes of five may stop.
        if group == LaneId::CATALOG && voters.len() > 4 {
            (group, voters) = (lane, self.settled_voters(lane).await);
        }
        let (behind, majority) = voters.split_at((voters.len() - 1) / 2);
        behind.iter().for_each(|it| it.crash(Crash::Kill));
        self.write_to(group, "writing to a bare majority").await;
        let crash = world.pick(&[Crash::Kill, Crash::PowerLoss]);
        majority.iter().for_each(|it| it.crash(crash));
        // A killed process's writes still land.
        world.sleep_ms(60..61).await;

        let victim = majority[0];
        let flush = victim.last_flush(group).unwrap();
        let has_padding =
            flush.bytes.next_multiple_of(BLOCK_BYTES as u64) - flush.bytes >= HEADER_BYTES;
        let flip = |at: u64| (victim.disk).flip_bit(&flush.file, flush.position + at, 3);
        let fault = match world.number(..4) {
            0 | 3 if flush.bytes > HEADER_BYTES => {
                flip(world.number(HEADER_BYTES..flush.bytes));
                "fault: last flush damaged in an entry"
            }
            1 if has_padding => {
                (victim.disk).patch(&flush.file, flush.position, &[0; SECTOR_BYTES as usize]);
                "fault: last flush lost its first sector"
            }
            _ => {
                flip(world.number(..HEADER_BYTES));
                // As in a flush that fills its last block.
                if world.one_in(2) && has_padding {
                    flip(flush.bytes.next_multiple_of(BLOCK_BYTES as u64) - 1);
                }
                "fault: last flush damaged in its header"
            }
        };
        tracing::debug!(node = victim.id.0, file = ?flush.file, flush.position, fault, "STRIKE");
        world.count(fault, 1);
        self.has_flipped.set(true);

        behind.iter().for_each(|it| it.boot());
        victim.boot();
        if world.one_in(2) {
            world.sleep_ms(0..world.pick(&[10, 300])).await;
            victim.crash(world.pick(&[Crash::Kill, Crash::PowerLoss]));
            victim.boot();
        }
        world.sleep_ms(1000..4000).await;
        self.heal();
        self.settle().await;
    }

    /// On slow disks it catches entries in flight, or the terms and votes of an election.
    pub async fn cut_power_during_writes(&self) {
        let (world, members) = (&self.world, self.members());
        let slow = Duration::from_millis(30)..Duration::from_millis(80);
        (members.iter()).for_each(|it| it.disk.set_latency(slow.clone()));
        for _ in 0..world.number(1..3) {
            if world.one_in(2) {
                self.any_machine().crash(Crash::Kill);
            }
            world.sleep_ms(10..300).await;
            members.iter().for_each(|it| it.crash(Crash::PowerLoss));
            (members.iter()).for_each(|it| it.disk.set_latency(DISK_LATENCY));
            self.heal();
            world.sleep_ms(0..2000).await;
        }
        world.count("fault: power lost on all nodes during writes", 1);
        self.settle().await;
    }

    pub async fn restart_a_bare_majority(&self) {
        let lane = self.places()[0].lane;
        let voters = self.settled_voters(lane).await;
        let (down, majority) = voters.split_at((voters.len() - 1) / 2);
        down.iter().for_each(|it| it.crash(Crash::Kill));
        self.write_to(lane, "writing to a bare majority").await;
        for machine in &majority[..self.world.number(1..=majority.len() as u64) as usize] {
            machine.crash(Crash::Kill);
            machine.boot();
        }
        self.write_to(lane, "writing to a bare majority after a kill")
            .await;
        self.world.count("fault: a bare majority killed", 1);
    }
}
