//! A broker whose wall clock is wrong. libfaketime changes it for that process alone, and leaves its
//! monotonic clock. What takes an hour is in the simulator.

use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::{Duration, Instant};

use millrace_client::blocking::Client;
use millrace_client::{Config, PopOptions, ProducerConfig, Record};

use crate::compaction::{EAGER, keyed, try_stored};
use crate::support::cluster::{as_node, internal_address};
use crate::support::{Broker, PATIENCE, Setup, eventually, skip};

const HOUR: Duration = Duration::from_secs(3600);

/// Debian's library, in the directory of whichever architecture.
fn library() -> Option<PathBuf> {
    let dirs = Path::new("/usr/lib").read_dir().into_iter().flatten();
    let mut paths = (dirs.flatten()).map(|dir| dir.path().join("faketime/libfaketimeMT.so.1"));
    let found = paths.find(|path| path.is_file());
    if found.is_none() {
        assert!(
            std::env::var_os("CI").is_none(),
            "libfaketime is not installed"
        );
        skip("libfaketime is not installed");
    }
    found
}

/// A broker with one lane, and a client of it.
struct Node {
    client: Client,
    broker: Broker,
}

impl Node {
    /// `error` is as in `+30d`.
    fn start(setup: Setup, error: &str) -> Option<Self> {
        set_clock(&setup, error);
        let mut command = setup.command();
        command
            .env("LD_PRELOAD", library()?)
            .env("FAKETIME_TIMESTAMP_FILE", setup.dir().join("clock"))
            .env("FAKETIME_NO_CACHE", "1")
            .env("FAKETIME_DONT_FAKE_MONOTONIC", "1")
            .env("NO_FAKE_STAT", "1");
        let broker = setup.spawn(command).ready();
        let mut config = Config::new([broker.address()]);
        (config.connect_timeout, config.request_timeout) = (PATIENCE, PATIENCE);
        let client = Client::connect(config).unwrap();
        Some(Self { client, broker })
    }

    fn first(error: &str) -> Option<Self> {
        Self::start(Setup::new().shards(1), error)
    }

    fn restart(self, error: &str) -> Self {
        Self::start(self.broker.kill(), error).unwrap()
    }

    fn set_clock(&self, error: &str) {
        set_clock(&self.broker.setup(), error);
    }

    /// Makes a topic with 100 records.
    fn fill(&self, topic: &str, retention: &str) {
        let retention = format!("retention={retention}");
        let create = [
            "topic",
            "create",
            topic,
            "--partitions",
            "1",
            "--set",
            &retention,
        ];
        self.broker.cli(&create, b"").success();
        let lines = "record\n".repeat(100);
        self.broker
            .cli(&["produce", topic], lines.as_bytes())
            .success();
    }

    fn count(&self, topic: &str) -> u64 {
        let ranges = self.client.list_offsets(topic).unwrap();
        ranges.iter().map(|range| range.end - range.earliest).sum()
    }

    /// Waits until retention has shown that it runs, and has had its chance with older topics.
    fn wait_for_retention(&self, topic: &str) {
        let began = Instant::now();
        self.fill(topic, "1s");
        eventually("records to expire", || self.count(topic) == 0);
        assert!(began.elapsed() >= Duration::from_secs(1));
    }

    fn schedule(&self, topic: &str, delay: Duration) {
        let producer = self.client.producer(ProducerConfig::default()).unwrap();
        let sent = producer.send(topic, Record::new("timer").delay(delay));
        sent.unwrap().wait().unwrap();
    }
}

fn set_clock(setup: &Setup, error: &str) {
    let new = setup.dir().join("clock.new");
    std::fs::write(&new, format!("{error}\n")).unwrap();
    std::fs::rename(new, setup.dir().join("clock")).unwrap();
}

#[test]
fn starts_with_a_clock_that_is_ahead_delete_nothing_and_say_so() {
    let Some(mut node) = Node::first("+0") else {
        return;
    };
    node.fill("t", "7d");
    for topic in ["first", "second"] {
        node = node.restart("+30d");
        node.wait_for_retention(topic);
        assert_eq!(node.count("t"), 100);
    }
    node.broker.wait_for_log("the wall clock is not trusted");
    assert_eq!(node.broker.metric("millrace_clock_jumped"), 1.0);
    assert_eq!(node.broker.metric("millrace_clock_doubts_total"), 1.0);
    node.set_clock("+0");
    node.broker.wait_for_log("the wall clock is trusted again");
    node.wait_for_retention("third");
    assert_eq!(node.count("t"), 100);
}

#[test]
fn records_from_a_first_start_with_a_clock_that_is_behind_stay_once_it_is_right() {
    let Some(node) = Node::first("-30d") else {
        return;
    };
    node.fill("t", "7d");
    let node = node.restart("+0");
    node.wait_for_retention("brief");
    assert_eq!(node.count("t"), 100);
}

#[test]
fn retention_goes_on_after_a_write_with_a_clock_that_was_a_year_ahead() {
    let Some(node) = Node::first("+0") else {
        return;
    };
    node.set_clock("+365d");
    node.fill("t", "7d");
    node.set_clock("+0");
    node.wait_for_retention("before");
    let node = node.restart("+0");
    node.wait_for_retention("after");
    assert_eq!(node.count("t"), 100);
}

/// A node that speaks only protocol 2 stores what release 0.1.0 does.
#[test]
fn a_store_that_an_older_release_left_a_year_ahead_recovers() {
    let setup = Setup::new().shards(1);
    let peers = [format!("1@{}", internal_address(&setup))];
    let setup = as_node(setup, 1).set("cluster.peers", peers);
    let Some(node) = Node::start(setup.clone().set("cluster.max_protocol", 2), "+0") else {
        return;
    };
    node.fill("old", "forever");
    let node = node.restart("+365d");
    node.fill("ahead", "5s");
    node.broker.kill();
    let node = Node::start(setup, "+0").unwrap();
    let alter = ["topic", "alter", "old", "--set", "retention=7d"];
    node.broker.cli(&alter, b"").success();
    node.wait_for_retention("new");
    eventually("records to expire", || node.count("ahead") == 0);
    assert_eq!(node.count("old"), 100);
}

#[test]
fn the_first_start_on_an_older_store_fires_no_timer_by_a_wrong_clock() {
    let setup = crate::fixture::unpack("store-0.1.0").remove(0);
    let Some(node) = Node::start(setup, "+3650d") else {
        return;
    };
    node.broker.wait_for_log("the wall clock is not trusted");
    assert_eq!(node.broker.metric("millrace_timers_pending"), 2.0);
}

#[test]
fn a_step_or_a_wrong_start_drops_no_fresh_tombstone() {
    let Some(mut node) = Node::first("+0") else {
        return;
    };
    let mut kafka = node.broker.kafka();
    let for_a_day = [("delete.retention.ms", "86400000")];
    kafka.create("t", 1, &[&EAGER[..], &for_a_day].concat());
    for value in [Some(&b"value"[..]), None] {
        kafka.produce("t", 0, &keyed(&[("gone", value)]));
    }
    for round in 0..3 {
        match round {
            0 => {}
            1 => node.set_clock("+30d"),
            _ => node = node.restart("+30d"),
        }
        let mut kafka = node.broker.kafka();
        for _ in 0..2 {
            kafka.produce("t", 0, &keyed(&[("other", Some(b"value"))]));
        }
        eventually("compaction", || {
            try_stored(&mut kafka, "t", 0) == Some(vec![1, 3 + 2 * round])
        });
    }
}

#[test]
fn a_step_or_a_wrong_start_gives_no_message_a_second_worker() {
    let Some(node) = Node::first("+0") else {
        return;
    };
    node.fill("t", "7d");
    let pop = |node: &Node, count, invisible| {
        let mut options = PopOptions::default();
        (options.count, options.invisible) = (count, invisible);
        node.client.pop("t", "g", &options).unwrap()
    };
    let held = pop(&node, 1, HOUR).remove(0);
    node.set_clock("+2h");
    assert_eq!(pop(&node, 1, HOUR)[0].attempt, 1);
    let node = node.restart("+1d");
    assert_eq!(pop(&node, 1, Duration::from_millis(10))[0].attempt, 1);
    node.set_clock("-1d");
    eventually("the short lease to end", || {
        sleep(Duration::from_millis(50));
        pop(&node, 1, HOUR)[0].attempt == 2
    });
    node.client.ack(&[held.receipt]).unwrap();
}

#[test]
fn a_step_or_a_wrong_start_fires_no_timer_early_and_delays_no_later_one() {
    let Some(mut node) = Node::first("+0") else {
        return;
    };
    node.fill("t", "7d");
    node.schedule("t", HOUR);
    for round in 1..=3 {
        match round {
            1 => node.set_clock("+30d"),
            2 => node = node.restart("+30d"),
            _ => node.set_clock("+0"),
        }
        node.schedule("t", Duration::from_millis(200));
        eventually("a timer to fire", || node.count("t") >= 100 + round);
        assert_eq!(node.broker.metric("millrace_timers_pending"), 1.0);
    }
}
