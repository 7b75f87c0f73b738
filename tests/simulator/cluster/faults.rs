//! What befalls a simulated cluster. Faults pile up until something heals them.

use std::time::Duration;

use millrace_broker::api::ChangeCluster;
use millrace_replication::IDENTITY_FILE;
use millrace_runtime::Host;
use millrace_runtime::sim::Crash;
use millrace_state::NodeId;
use millrace_state::cluster::{ClusterChange, NodeState};

use super::Cluster;
use super::machine::Machine;

pub const DISK_LATENCY: std::ops::Range<Duration> =
    Duration::from_micros(50)..Duration::from_micros(600);

/// A few operations take thirty times the usual, which on a stuck disk is minutes.
const STUCK_MAX: Duration = Duration::from_secs(7);

impl Cluster {
    /// Power-cycles the nodes whose disks may still be stuck, as their operator would.
    pub fn reset_stuck_disks(&self) {
        for (id, _) in self
            .stuck
            .borrow_mut()
            .extract_if(.., |(_, due)| *due < self.now())
        {
            let machine = &self.machines[id.0 as usize - 1];
            machine.crash(Crash::PowerLoss);
            machine.boot();
        }
    }

    pub async fn strike(&self) {
        let (world, machine) = (&self.world, self.any_machine());
        let crash = world.pick(&[Crash::Kill, Crash::PowerLoss]);
        let fault = match world.number(..32) {
            0..4 => {
                machine.crash(crash);
                "fault: node crashed"
            }
            4..6 => {
                machine.disk.crash_after(world.number(..30), crash);
                "fault: node crashed in a disk operation"
            }
            6..8 => {
                self.members()
                    .iter()
                    .for_each(|machine| machine.crash(Crash::PowerLoss));
                self.members().iter().for_each(|machine| machine.boot());
                "fault: power lost on all nodes"
            }
            8..10 => {
                machine.stop().await;
                "fault: node stopped"
            }
            10..15 => self.cut(machine),
            15..17 => {
                let until = self.now() + Duration::from_millis(world.number(100..2000));
                machine.life().inspect(|life| life.host.resumes.set(until));
                "fault: node paused"
            }
            17 => {
                let by_ms = world.pick(&[-86_400_000, -5000, 5000, 3_600_000]);
                machine
                    .life()
                    .inspect(|life| life.host.process.jump_wall_ms(by_ms));
                "fault: clock jumped"
            }
            18 => {
                machine.disk.fail_after(world.number(..20));
                self.has_io_errors.set(true);
                "fault: I/O error"
            }
            19 => {
                machine
                    .disk
                    .set_latency(Duration::from_secs(3)..Duration::from_secs(5));
                world.sleep_ms(100..300).await;
                machine.disk.set_latency(DISK_LATENCY);
                self.stuck
                    .borrow_mut()
                    .push((machine.id, self.now() + STUCK_MAX));
                "fault: disk stuck"
            }
            20..22 if !self.has_flipped.get() => self.destroy_data().await,
            22..27 => self.change_members().await,
            _ => {
                self.heal();
                "fault: healed"
            }
        };
        tracing::debug!(node = machine.id.0, fault, "STRIKE");
        world.count(fault, 1);
    }

    /// Ends every fault. A node whose disk failed is restarted, as its operator would.
    pub fn heal(&self) {
        self.wires.cuts.take();
        for machine in self.members() {
            machine.disk.cancel_crash();
            machine.disk.stop_failing();
            if self.has_io_errors.get() && machine.disk.counters().failing_operations > 0 {
                machine.crash(Crash::Kill);
            }
            machine.life().inspect(|life| {
                life.host
                    .resumes
                    .set(life.host.resumes.get().min(life.host.now()))
            });
            machine.boot();
        }
        self.has_io_errors.set(false);
    }

    fn cut(&self, machine: &Machine) -> &'static str {
        let (world, mut cuts) = (&self.world, self.wires.cuts.borrow_mut());
        let (outwards, inwards) =
            world.pick(&[(true, true), (true, true), (true, false), (false, true)]);
        let is_partial = world.one_in(3);
        for other in self
            .members()
            .iter()
            .filter(|_| !is_partial || world.one_in(2))
        {
            cuts.extend(outwards.then_some((machine.id, other.id)));
            cuts.extend(inwards.then_some((other.id, machine.id)));
        }
        if outwards && world.one_in(3) {
            self.wires.reset_links_from(machine.id);
            world.count("fault: links reset", 1);
        }
        match outwards && inwards {
            true => "fault: partition",
            false => "fault: one-way partition",
        }
    }

    /// Only a cluster at full strength can promise to lose nothing by it.
    async fn destroy_data(&self) -> &'static str {
        self.heal();
        let rarity = self.wires.fault_rarity.replace(0);
        self.settle().await;
        self.wires.fault_rarity.set(rarity);
        let (world, machine) = (&self.world, self.any_machine());
        if world.one_in(2) {
            machine.wipe();
            // As the manual says: were it to hear nobody, it would found a cluster of its own.
            if (machine.cluster.borrow().iter()).any(|cluster| cluster.peers.len() == 1) {
                machine.configure(0);
            }
            machine.boot();
            world.sleep_ms(500..501).await;
            self.is_weakened.set(true);
            return "fault: node wiped";
        }
        let mut files = machine.disk.files();
        files.retain(|file| {
            !file.ends_with(IDENTITY_FILE) && !machine.disk.written_blocks(file).is_empty()
        });
        let file = world.pick(&files);
        let position = world.pick(&machine.disk.written_blocks(&file)) + world.number(..200);
        tracing::debug!(node = machine.id.0, ?file, position, "FLIP");
        machine
            .disk
            .flip_bit(&file, position, world.number(..8) as u8);
        self.has_flipped.set(true);
        // A flip in a flush that nothing vouches for yet looks like a torn write.
        world.sleep_ms(60..61).await;
        if world.one_in(2) {
            machine.crash(Crash::Kill);
            machine.boot();
        }
        "fault: bit flipped"
    }

    async fn change_members(&self) -> &'static str {
        let world = &self.world;
        if self.member_count.get() < self.machines.len() && world.one_in(3) {
            self.machines[self.member_count.replace(self.member_count.get() + 1)].boot();
            return "change: node joined";
        }
        let Some(catalog) = self
            .any_machine()
            .shards()
            .first()
            .map(|shard| shard.catalog())
        else {
            return "change: none";
        };
        let mut active: Vec<NodeId> = catalog
            .cluster()
            .members(|standing| standing == NodeState::Active)
            .collect();
        let lanes: Vec<_> = catalog.lanes().collect();
        if lanes.is_empty() || active.is_empty() {
            return "change: none";
        }
        let (lane, node) = (world.pick(&lanes), self.any_machine().id);
        while active.len() > 3 {
            active.remove(world.number(..active.len() as u64) as usize);
        }
        let may_remove = self.member_count.get() > 3
            && self.removed.get().is_none()
            && !self.is_weakened.get()
            && !self.has_flipped.get();
        let (event, change) = match world.number(..6) {
            0 => ("change: drain", ClusterChange::Drain(node)),
            1 if self.removed.get() != Some(node) => ("change: add", ClusterChange::Add(node)),
            2 if may_remove => {
                self.removed.set(Some(node));
                ("change: remove", ClusterChange::Remove(node))
            }
            3 => (
                "change: reassign",
                ClusterChange::Reassign {
                    lane,
                    nodes: active,
                },
            ),
            4 => ("change: rebalance", ClusterChange::Rebalance),
            _ => ("change: elect", ClusterChange::Elect { lane, node }),
        };
        let changed =
            self.as_any_client(async move |client| client.caller.send(ChangeCluster(change)).await);
        let waited = futures_lite::future::or(async { changed.await.is_ok() }, async {
            world.sleep_ms(300..301).await;
            false
        });
        if waited.await {
            event
        } else {
            "change: refused or in doubt"
        }
    }
}
