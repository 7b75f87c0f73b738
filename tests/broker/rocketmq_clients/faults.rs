//! Brokers that are killed while a producer sends and a group consumes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::driver::{Client, Line};
use super::server::{Access, Server};
use super::stage::Stage;
use crate::support::{Cluster, eventually};

const QUEUES: u32 = 3;
const PAUSE: Duration = Duration::from_millis(50);

/// What a producer was told. The bodies are numbers, and one that fails is not sent again.
#[derive(Default)]
struct History {
    outcomes: Mutex<Vec<Result<Line, String>>>,
    is_over: AtomicBool,
}

impl History {
    /// Keeps sending while `faults` runs.
    fn record(producer: &Client, faults: impl FnOnce(&Self)) -> Self {
        struct Ending<'a>(&'a AtomicBool);
        impl Drop for Ending<'_> {
            fn drop(&mut self) {
                self.0.store(true, Ordering::Relaxed);
            }
        }
        let history = Self::default();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                for number in (0..).take_while(|_| !history.is_over.load(Ordering::Relaxed)) {
                    let outcome = producer.run("send", &format!("body={number}"));
                    history.outcomes.lock().unwrap().push(outcome);
                    std::thread::sleep(PAUSE);
                }
            });
            let _ending = Ending(&history.is_over);
            faults(&history);
        });
        history
    }

    fn acknowledged(&self) -> BTreeMap<String, Line> {
        let outcomes = self.outcomes.lock().unwrap();
        let outcomes = outcomes.iter().cloned().enumerate();
        BTreeMap::from_iter(outcomes.filter_map(|(it, sent)| Some((it.to_string(), sent.ok()?))))
    }

    /// Waits until some more sends are acknowledged, and `consumer` has read all up to them.
    #[track_caller]
    fn go_on(&self, consumer: &Client) {
        let target = self.acknowledged().len() + 4 * QUEUES as usize;
        eventually("more sends to be acknowledged", || {
            self.acknowledged().len() >= target
        });
        self.wait_until_read(consumer);
    }

    #[track_caller]
    fn wait_until_read(&self, consumer: &Client) {
        let bodies = BTreeSet::from_iter(self.acknowledged().into_keys());
        eventually("all that is acknowledged to be read", || {
            consumer.bodies().is_superset(&bodies)
        });
    }

    /// Asserts that `consumer` reads each acknowledged message under its id, and nothing unsent.
    #[track_caller]
    fn check(&self, consumer: &Client) {
        self.wait_until_read(consumer);
        let outcomes = self.outcomes.lock().unwrap();
        for message in consumer.messages() {
            if let Ok(sent) = &outcomes[message["body"].parse::<usize>().unwrap()] {
                assert_eq!(message["id"], sent["id"], "{message:?}");
            }
        }
    }
}

pub fn crash(stage: Stage) {
    // RocketMQ's proxy needs a consumer's settings again, and this SDK sends them every five minutes.
    if stage.rig.library.name == "rocketmq-grpc-python" && !stage.is_millrace() {
        return;
    }
    let server = &Server::start(stage.rig, Access::Open);
    let stage = Stage { server, ..stage };
    stage.create(QUEUES);
    let (producer, consumer) = (stage.producer(stage.brisk()), stage.consumer(stage.brisk()));
    let history = History::record(&producer, |history| {
        history.go_on(&consumer);
        server.crash();
        history.go_on(&consumer);
    });
    history.check(&consumer);
    // What was read before the crash is still stored.
    history.check(&stage.consumer("group=latecomers"));
}

/// Each of three nodes is down in turn. One RocketMQ broker has no counterpart to this.
pub fn failover(stage: Stage) {
    if !stage.is_millrace() {
        return;
    }
    let mut cluster = Cluster::start_with_rocketmq(3);
    cluster.create(stage.topic, QUEUES as i32, "");
    let address = |id| match stage.is_grpc() {
        true => cluster.node(id).rocketmq_grpc_address().to_string(),
        false => cluster.node(id).rocketmq_address().to_string(),
    };
    let keys = format!("address={}", [1, 2, 3].map(address).join(";"));
    let keys = format!("{keys}, group={}, {}", stage.topic, stage.brisk());
    let start = |command| stage.driver.client(command, stage.topic, &keys).unwrap();
    let (producer, consumer) = (start("producer"), start("consumer"));
    let history = History::record(&producer, |history| {
        history.go_on(&consumer);
        for id in 1..=3 {
            cluster.kill(id);
            history.go_on(&consumer);
            cluster.boot(id);
            cluster.wait_writable();
        }
    });
    history.check(&consumer);

    let stored = Vec::from_iter((0..QUEUES).map(|it| cluster.texts(stage.topic, it as i32)));
    let stored_at = |line: &Line| {
        let queue = &stored[line["queue"].parse::<usize>().ok()?];
        Some(queue.get(line["offset"].parse::<usize>().ok()?).cloned())
    };
    let delivered = consumer.messages().into_iter();
    let delivered = delivered.map(|it| (it["body"].to_owned(), it));
    for (body, line) in history.acknowledged().into_iter().chain(delivered) {
        match stored_at(&line) {
            Some(found) => assert_eq!(found, Some(body), "{line:?}"),
            // The library does not tell the place.
            None => assert!(stored.iter().any(|it| it.contains(&body)), "{line:?}"),
        }
    }
}
