//! Clusters in which one node, or every node, has a `store.max_size` that the records outgrow.
//!
//! No node passes its limit, a majority with room goes on, and a full node catches up once it can.

use std::rc::Rc;

use millrace_model::batch::BatchBuilder;
use millrace_runtime::Host;
use millrace_runtime::sim::{Crash, Process};
use millrace_state::producers::Producer;
use millrace_state::topics::TopicChange;
use millrace_state::{Error, Placement};

use super::Cluster;
use super::clients::define;
use super::faults::DISK_LATENCY;
use super::machine::Machine;
use crate::client::Message;

const LIMIT_BYTES: u64 = 4 << 20;
/// For the files that are not counted, such as the replicas' records.
const UNCOUNTED_BYTES: u64 = LIMIT_BYTES / 32;
const VALUE_BYTES: usize = 8000;
const BATCHES_AT_ONCE: usize = 4;

impl Cluster {
    pub async fn live_with_limits(self: Rc<Self>, clients: Process, seed: u64) {
        // So that a few seeds meet every case.
        let (is_away, is_raised, limits_all) = (seed % 2 == 1, seed % 3 == 1, seed % 5 == 3);
        let world = &self.world;
        self.member_count.set(3);
        let small = self.any_machine();
        for machine in self.members() {
            machine.disk.set_latency(DISK_LATENCY);
            machine.disk.set_short_transfers(seed % 4 == 2);
            machine.configure(3);
            let is_limited = limits_all || machine.id == small.id;
            (machine.store_bytes_max).set(is_limited.then_some(LIMIT_BYTES));
        }
        self.heal();
        self.settle().await;
        self.create_topics().await;
        let bulk = self.change_bulk(define(6, &[])).await;
        let watcher = world.disk.boot();
        watcher.spawn(Box::pin(self.clone().watch_sizes()));
        clients.spawn(Box::pin(self.clone().run_reader()));

        if limits_all {
            self.fill_every_node(&bulk).await;
        } else {
            self.outgrow(small, &bulk, is_away).await;
        }
        if limits_all || !is_raised {
            world.count("limits: caught up after a deletion", 1);
            self.change_bulk(TopicChange::Delete).await;
        } else {
            world.count("limits: caught up under a higher limit", 1);
            small.stop().await;
            small.store_bytes_max.set(Some(6 * LIMIT_BYTES));
            small.boot();
        }
        self.settle().await;
        clients.kill();
        self.verify().await;
        watcher.kill();
    }

    async fn change_bulk(&self, change: TopicChange) -> Vec<Placement> {
        let attempt = async || match self.change_topic("bulk", change.clone()).await {
            Ok(topic) => Ok(topic.partitions.clone()),
            Err(Error::TopicNotFound { .. }) => Ok(Vec::new()),
            Err(error) => Err(error.to_string()),
        };
        self.eventually("changing a topic", attempt).await
    }

    async fn watch_sizes(self: Rc<Self>) {
        loop {
            for machine in self.members() {
                let bytes = machine.disk.bytes_under("/data");
                let limit = machine.store_bytes_max.get();
                ensure!(
                    limit.is_none_or(|limit| bytes <= limit + UNCOUNTED_BYTES),
                    "node {} has {bytes} bytes, over its limit of {limit:?}",
                    machine.id
                );
            }
            self.world.sleep_ms(5..15).await;
        }
    }

    async fn publish_bulk(&self, place: Placement) -> Result<(), Error> {
        let mut builder = BatchBuilder::new();
        builder.push(1, None, Some(&[7; VALUE_BYTES]), &[]);
        let batch = Message::new(builder.finish(), Producer::Anonymous);
        let results = self.send(place, vec![batch; BATCHES_AT_ONCE], true).await;
        results.into_iter().try_for_each(|result| result.map(drop))
    }

    /// Writes twice what `small` can hold, while it follows, leads or is away.
    async fn outgrow(&self, small: &Machine, bulk: &[Placement], is_away: bool) {
        let world = &self.world;
        if is_away {
            world.count("limits: outgrown while away", 1);
            small.stop().await;
        }
        for _ in 0..2 * LIMIT_BYTES as usize / (BATCHES_AT_ONCE * VALUE_BYTES) {
            let place = world.pick(bulk);
            let publish = async || (self.publish_bulk(place).await).map_err(|it| it.to_string());
            self.eventually("publishing beside a full node", publish)
                .await;
        }
        for _ in 0..world.number(1..4) {
            small.boot();
            world.sleep_ms(300..2000).await;
            self.publish_everywhere().await;
            small.crash(world.pick(&[Crash::Kill, Crash::PowerLoss]));
        }
        small.boot();
        let is_named = async || {
            let view = self.on_any_node(|shard| async move { Ok(shard.cluster_status()) });
            let view = view.await.map_err(|error| error.to_string())?;
            let reports = &view.status(small.id).ok_or("it is down")?.reports;
            let is_full = reports.values().any(|report| report.is_full);
            is_full.then_some(()).ok_or(format!("{reports:?}"))
        };
        self.eventually("naming the full node", is_named).await;
    }

    async fn fill_every_node(&self, bulk: &[Placement]) {
        self.world.count("limits: every node full", 1);
        let mut open = bulk.to_vec();
        while !open.is_empty() {
            let place = self.world.pick(&open);
            let publish = async || match self.publish_bulk(place).await {
                Ok(()) => Ok(true),
                Err(Error::StorageFull) => Ok(false),
                Err(error) => Err(error.to_string()),
            };
            if !self.eventually("an answer to a publish", publish).await {
                open.retain(|other| other.id != place.id);
            }
        }
    }
}
