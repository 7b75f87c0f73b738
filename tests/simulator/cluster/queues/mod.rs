//! Queue groups on a node or a cluster that fails, with workers that acknowledge, extend, give back,
//! give up, abandon, and use receipts late.

mod ledger;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::num::NonZeroU64;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use millrace_broker::api::{
    AckInTransaction, ConfigureQueue, EndTransaction, InitTransactions, Lease, Pop, PopOptions,
    Redrive, Settle, SettleAction, TransactionProtocol,
};
use millrace_model::batch::{Batch, BatchBuilder, TAG_HEADER};
use millrace_model::queue::{QueueCounts, dead_letter};
use millrace_model::receipt::Receipt;
use millrace_runtime::Host;
use millrace_runtime::sim::{Crash, Process};
use millrace_state::entry::Entry;
use millrace_state::filter::Filter;
use millrace_state::producers::Producer;
use millrace_state::queues::{QueueError, Retry, Settlement};
use millrace_state::transactions::{Decision, Init};
use millrace_state::{Error, Topic};
use millrace_wire::v2::extension::Settled;

use super::{Cluster, faults};
use crate::client::{Client, Message};
use crate::planted::Planted;
use ledger::Ledger;

const ATTEMPTS: u32 = 3;
const WAKE_MAX: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Plain,
    Ordered,
    /// Has a filter, and is redriven.
    Picky,
}

struct Queue {
    cluster: Rc<Cluster>,
    topic: Arc<Topic>,
    name: &'static str,
    kind: Kind,
    ledger: RefCell<Ledger>,
}

impl Cluster {
    pub(super) async fn live_with_queues(self: Rc<Self>, clients: Process) {
        let world = &self.world;
        let is_alone = world.one_in(3);
        if is_alone {
            world.count("queues: single nodes", 1);
            self.machines[0].disk.set_latency(faults::DISK_LATENCY);
            self.member_count.set(1);
            self.heal();
            self.create_topics().await;
        } else {
            self.form().await;
        }
        let mut queues = Vec::new();
        for (name, kind) in [
            ("plain", Kind::Plain),
            ("ordered", Kind::Ordered),
            ("picky", Kind::Picky),
        ] {
            let queue = Rc::new(Queue {
                cluster: self.clone(),
                topic: world.pick(&self.topics.borrow()),
                name,
                kind,
                ledger: RefCell::default(),
            });
            queue.open().await;
            queues.push(queue);
        }
        world.sleep_ms(200..201).await;
        for queue in queues.iter().flat_map(|queue| [queue; 2]) {
            clients.spawn(Box::pin(queue.clone().work()));
        }
        clients.spawn(Box::pin(self.clone().publish_jobs()));

        self.wires.fault_rarity.set(world.pick(&[0, 300, 50, 15]));
        for _ in 0..world.number(3..9) {
            world.sleep_ms(0..world.pick(&[50, 700, 1500])).await;
            match is_alone {
                true => self.strike_single_node().await,
                false => self.strike().await,
            }
        }
        self.wires.fault_rarity.set(0);
        self.heal();
        self.settle().await;
        world.sleep_ms(0..700).await;
        clients.kill();
        // Requests that outlived their clients end within this.
        world.sleep_ms(3500..3501).await;
        for queue in &queues {
            queue.verify().await;
        }
        queues[0].check_wake().await;
        self.eventually("agreeing", async || self.compare_replicas().await)
            .await;
    }

    async fn strike_single_node(&self) {
        let (world, machine) = (&self.world, &self.machines[0]);
        let crash = world.pick(&[Crash::Kill, Crash::PowerLoss]);
        match world.number(..8) {
            0 => machine.stop().await,
            1 => machine.crash(crash),
            2 => {
                machine.disk.fail_after(world.number(..20));
                self.has_io_errors.set(true);
            }
            _ => machine.disk.crash_after(world.number(..30), crash),
        }
        world.sleep_ms(0..300).await;
        self.heal();
    }

    async fn publish_job(&self, topic: &Topic, first: u64) -> Result<(), Error> {
        let (world, mut builder) = (&self.world, BatchBuilder::new());
        let place = world.pick(&topic.partitions);
        for number in first..first + world.number(1..6) {
            let mut value = number.to_le_bytes().to_vec();
            value.resize(world.pick(&[8, 100, 600]), 7);
            let tag = world.pick(&["yes", "yes", "no"]).as_bytes();
            let key = [world.number(..4) as u8];
            builder.push(
                1,
                Some(&key),
                Some(&value),
                &[(TAG_HEADER.as_bytes(), Some(tag))],
            );
        }
        let message = Message::new(builder.finish(), Producer::Anonymous);
        self.publish(place, message).await.map(drop)
    }

    async fn publish_jobs(self: Rc<Self>) {
        for first in (1 << 40..).step_by(8) {
            let topic = self.world.pick(&self.topics.borrow());
            drop(self.publish_job(&topic, first).await);
            self.world
                .sleep_ms(0..self.world.pick(&[5, 100, 300]))
                .await;
        }
    }
}

impl Queue {
    fn request(&self, count: u32, invisible_ms: u32, wait: Duration) -> PopOptions {
        let tags = (self.kind == Kind::Picky).then_some("yes");
        PopOptions {
            group: self.name.into(),
            filter: Filter::parse(tags, None).unwrap(),
            is_ordered: self.kind == Kind::Ordered
                && self.cluster.world.planted != Some(Planted::NoKeyOrder),
            count,
            invisible_ms,
            wait,
            worker: "w".into(),
            start: Default::default(),
            rocketmq: None,
        }
    }

    /// Makes the group, and has it visit every partition.
    async fn open(&self) {
        let settings = [
            ("attempts", ATTEMPTS.to_string()),
            ("backoff", "0ms,40ms".into()),
        ];
        let settings = Vec::from(settings.map(|(name, value)| (name.to_owned(), value)));
        let open = async || {
            self.configure(settings.clone())
                .await
                .map_err(|error| error.to_string())?;
            match self.pop(1000, 10, Duration::ZERO).await {
                Ok(leases) if leases.is_empty() => Ok(()),
                other => Err(format!("{other:?}")),
            }
        };
        self.cluster.eventually("making a group", open).await;
    }

    /// Changes these settings, if any, and gives the group's counts.
    async fn configure(&self, settings: Vec<(String, String)>) -> Result<QueueCounts, Error> {
        let (topic, group) = (self.topic.name.clone(), self.name.into());
        let described = self
            .cluster
            .as_any_client(async move |Client { caller, .. }| {
                let topic = &caller.topic(&*topic)?;
                caller
                    .send(ConfigureQueue {
                        topic,
                        group,
                        filter: None,
                        settings,
                    })
                    .await
            });
        Ok(described.await?.counts)
    }

    async fn pop(
        &self,
        count: u32,
        invisible_ms: u32,
        wait: Duration,
    ) -> Result<Vec<Receipt>, Error> {
        let (cluster, pop) = (&self.cluster, self.request(count, invisible_ms, wait));
        let asked_at = cluster.now();
        let topic = self.topic.name.clone();
        let popped = cluster.as_any_client(async move |Client { caller, .. }| {
            let (topic, options) = (&caller.topic(&*topic)?, &pop);
            Ok(caller.send(Pop { topic, options }).await?.leases)
        });
        let popped = popped.await?;
        let leases = Vec::from_iter(popped.iter().map(Lease::as_leased));
        let total: u32 = leases.iter().map(|leased| leased.lease.count).sum();
        ensure!(total <= count, "a POP of {count} got {total}");
        cluster.world.count("queues: messages leased", total.into());
        for leased in &leases {
            let is_retry = leased.attempt > 1;
            cluster.world.count("queues: retries", is_retry.into());
            let times = asked_at..cluster.now();
            (self.ledger.borrow_mut()).delivered(leased, invisible_ms, times, self.kind);
        }
        Ok(leases.iter().map(|leased| leased.lease.receipt()).collect())
    }

    /// Tries a few times, as a client would. Gives the new receipt after an extension.
    async fn settle(&self, receipt: Receipt, settlement: Settlement) -> Option<Receipt> {
        let cluster = &self.cluster;
        self.ledger
            .borrow_mut()
            .sent(&receipt, settlement, cluster.now());
        for _ in 0..3 {
            let settled = cluster.as_any_client(async move |Client { caller, .. }| {
                let action = match settlement {
                    Settlement::Renew {
                        invisible_ms,
                        nonce,
                    } => SettleAction::Renew {
                        invisible_ms,
                        nonce: NonZeroU64::new(nonce),
                    },
                    Settlement::Prolong { invisible_ms } => SettleAction::Prolong { invisible_ms },
                    Settlement::Release { retry, nonce } => SettleAction::Release {
                        retry,
                        nonce: NonZeroU64::new(nonce),
                    },
                    _ => SettleAction::Ack,
                };
                let receipts = vec![receipt];
                caller
                    .send(Settle { receipts, action })
                    .await?
                    .await?
                    .remove(0)
            });
            let settled: Settled<Error> = settled.await;
            match settled {
                Ok(renewed) => {
                    cluster.world.count("queues: receipts accepted", 1);
                    match settlement {
                        Settlement::Release {
                            retry: Retry::Never,
                            ..
                        } => self.ledger.borrow_mut().gave_up(&receipt),
                        _ => self.ledger.borrow_mut().confirmed(&receipt, renewed),
                    }
                    return renewed.map(|(lease, _)| lease.receipt());
                }
                Err(Error::Queue(QueueError::StaleReceipt(_))) => {
                    cluster.world.count("queues: stale receipts", 1);
                    return None;
                }
                // A founder that was wiped may have begun a cluster of its own.
                Err(Error::Queue(error)) if !cluster.is_weakened.get() => {
                    violation!("a real receipt was refused: {error}")
                }
                Err(_) => cluster.world.count("queues: receipts sent again", 1),
            }
            cluster.world.sleep_ms(10..100).await;
        }
        None
    }

    async fn work(self: Rc<Self>) {
        let (world, mut late) = (&self.cluster.world, None);
        loop {
            let (count, invisible_ms) = (world.pick(&[1, 3, 20]), world.pick(&[10, 60, 400, 2000]));
            let wait = Duration::from_millis(world.pick(&[0, 1000, 1000]));
            let leases = self
                .pop(count, invisible_ms, wait)
                .await
                .unwrap_or_default();
            world.sleep_ms(1..world.pick(&[3, 80])).await;
            for whole in leases {
                let skip = world.number(..u64::from(whole.count)) as u32;
                let parts = [(0, skip), (skip, whole.count - skip)];
                for (skip, count) in parts.into_iter().filter(|part| part.1 > 0) {
                    let receipt = Receipt {
                        skip,
                        count,
                        ..whole
                    };
                    let renew = |invisible_ms| Settlement::Renew {
                        invisible_ms,
                        nonce: world.number(1..),
                    };
                    let release = |retry| Settlement::Release {
                        retry,
                        nonce: world.number(1..),
                    };
                    let next = match world.number(..13) {
                        0..2 => late.replace(receipt),
                        2..5 => self.settle(receipt, renew(0)).await.and(None),
                        5..7 => {
                            late = Some(receipt);
                            self.settle(receipt, renew(world.pick(&[10, 500]))).await
                        }
                        7 => self.transact(receipt).await.err().and(Some(receipt)),
                        8 => {
                            let delay_ms = world.pick(&[0, 30, 300]);
                            self.settle(receipt, release(Retry::After { delay_ms }))
                                .await
                                .and(None)
                        }
                        9 => self.settle(receipt, release(Retry::Never)).await.and(None),
                        10 => {
                            let invisible_ms = world.pick(&[10, 500]);
                            self.settle(receipt, Settlement::Prolong { invisible_ms })
                                .await
                                .and(Some(receipt))
                        }
                        _ => Some(receipt),
                    };
                    if let Some(receipt) = next {
                        self.settle(receipt, Settlement::Ack).await;
                    }
                }
            }
            if self.kind == Kind::Picky && world.one_in(10) {
                world.count(
                    "queues: messages redriven",
                    self.redrive().await.unwrap_or(0),
                );
            }
        }
    }

    /// Acknowledges in a transaction, which it commits, aborts, or leaves to time out.
    async fn transact(&self, receipt: Receipt) -> Result<(), Error> {
        let (cluster, world) = (&self.cluster, &self.cluster.world);
        let id = format!("{}-{}", self.name, world.number(..3));
        let init = Init {
            timeout_ms: 1000,
            current: None,
            epoch_max: i64::MAX,
        };
        let acked = cluster.as_any_client(async move |Client { caller, .. }| {
            let protocol = TransactionProtocol::Wire;
            let who = caller
                .send(InitTransactions {
                    id: &id,
                    init,
                    begins: true,
                    protocol,
                })
                .await?;
            caller
                .send(AckInTransaction {
                    transactor: &who,
                    receipts: &[receipt],
                })
                .await
                .map(|()| who)
        });
        let who = acked.await?;
        world.sleep_ms(0..world.pick(&[2, 100])).await;
        let decision = match world.number(..5) {
            0 => return Ok(()),
            1 => Decision::Abort,
            _ => Decision::Commit,
        };
        let commits = decision == Decision::Commit;
        if commits {
            (self.ledger.borrow_mut()).sent(&receipt, Settlement::Ack, cluster.now());
        }
        let ended = cluster.as_any_client(async move |client| {
            client
                .caller
                .send(EndTransaction {
                    who: &who,
                    decision,
                    kafka_connected_at: None,
                })
                .await
        });
        ended.await?;
        if commits {
            world.count("queues: acks committed", 1);
            self.ledger.borrow_mut().committed(&receipt);
        }
        Ok(())
    }

    async fn redrive(&self) -> Result<u64, Error> {
        let name = self.name;
        (self.cluster)
            .as_any_client(async move |Client { caller, .. }| {
                caller
                    .send(Redrive {
                        group: name,
                        topic: None,
                    })
                    .await
            })
            .await
    }

    /// Acknowledges what is left, and gives the counts once nothing is.
    async fn drain(&self) -> Result<QueueCounts, Error> {
        if self.kind == Kind::Picky {
            self.redrive().await?;
        }
        loop {
            let leases = self.pop(1000, 2000, Duration::ZERO).await?;
            if leases.is_empty() {
                break;
            }
            for receipt in leases {
                self.settle(receipt, Settlement::Ack).await;
            }
        }
        let counts = self.configure(Vec::new()).await?;
        let is_open = counts.ready + counts.leased + counts.retrying + counts.held_back > 0;
        match is_open || (self.kind == Kind::Picky && self.redrive().await? > 0) {
            true => Err(Error::NotReady),
            false => Ok(counts),
        }
    }

    async fn verify(&self) {
        let cluster = &self.cluster;
        let drain = async || self.drain().await.map_err(|error| error.to_string());
        let agree = async || cluster.compare_replicas().await;
        // A leader whose disk is stuck may yet apply an append that nobody was told of.
        cluster.eventually("agreeing", agree).await;
        let counts = cluster.eventually("draining a queue", drain).await;
        cluster.eventually("agreeing", agree).await;
        let shards = cluster.serving().into_iter();
        let shards = Vec::from_iter(shards.flat_map(|(machine, _)| machine.shards()));
        let lanes = Vec::from_iter(shards.iter().flat_map(|shard| shard.lanes()));
        let name = format!("{}.{}.dlq", self.topic.name, self.name);
        let dead_letter_partitions = shards[0].catalog().topic(&name).unwrap().clone();

        let (mut total, mut letters, mut dead) = (0, 0, BTreeSet::new());
        let mut kept = Vec::new();
        for (place, dead_letter_partition) in self
            .topic
            .partitions
            .iter()
            .zip(&dead_letter_partitions.partitions)
        {
            let lane = lanes.iter().find(|lane| lane.id == place.lane).unwrap();
            let extent = |id| lane.state().partitions().get(id).unwrap().extent;
            total += extent(place.id).end.0;
            letters += extent(dead_letter_partition.id).end.0;
            kept.push((place.id.0, extent(place.id).start.0..extent(place.id).end.0));
            let mut offset = 0;
            while offset < extent(dead_letter_partition.id).end.0 {
                let Ok(entries) = lane
                    .log()
                    .read(dead_letter_partition.id.0, offset, 1 << 20)
                    .await
                else {
                    return ensure!(cluster.has_flipped.get(), "dead letters are unreadable");
                };
                ensure!(!entries.is_empty(), "dead letters are lost");
                for data in &entries {
                    let batch = Batch::parse(Entry::decode(data).unwrap().1).unwrap();
                    for mut record in batch.records_in(batch.body()).flatten() {
                        let origin = record
                            .headers
                            .find(|it| it.0 == dead_letter::OFFSET.as_bytes());
                        let origin = str::from_utf8(origin.unwrap().1.unwrap()).unwrap();
                        let is_new = dead.insert((place.id.0, origin.parse().unwrap()));
                        ensure!(is_new || self.kind == Kind::Picky, "{origin} died twice");
                    }
                    offset = batch.next_offset();
                }
            }
        }
        total += if self.kind == Kind::Picky { letters } else { 0 };
        let ended = counts.acked + counts.dead + counts.expired + counts.skipped;
        ensure!(
            (ended, counts.dead) == (total, letters),
            "{total} messages and {letters} dead letters do not add up to {counts:?}"
        );
        self.ledger
            .borrow()
            .verify(self.kind, &kept, &dead, &counts);
        let has_true_clock = cluster.world.tally.borrow().count("fault: clock jumped") == 0;
        self.ledger.borrow().verify_leases(has_true_clock);
        cluster.world.count("queues: messages acked", counts.acked);
        cluster.world.count("queues: dead letters", counts.dead);
        cluster
            .world
            .count("queues: messages expired", counts.expired);
        cluster
            .world
            .count("queues: messages skipped", counts.skipped);
    }

    /// On a cluster that is well, a publish reaches a waiter at once.
    async fn check_wake(&self) {
        let cluster = &self.cluster;
        let try_once = async || {
            let publish = async {
                cluster.world.sleep_ms(50..500).await;
                let first = (1 << 50) + cluster.now().as_micros() as u64 * 8;
                cluster
                    .publish_job(&self.topic, first)
                    .await
                    .map(|()| cluster.now())
            };
            let wait = async {
                self.pop(1, 60_000, 5 * WAKE_MAX)
                    .await
                    .map(|_| cluster.now())
            };
            match futures_lite::future::zip(publish, wait).await {
                (Ok(published), Ok(woken)) if cluster.stuck.borrow().is_empty() => {
                    ensure!(
                        woken < published + WAKE_MAX,
                        "a waiter slept through a publish"
                    );
                    Ok(())
                }
                other => Err(format!("{other:?}")),
            }
        };
        cluster.eventually("waking a waiter", try_once).await;
    }
}
