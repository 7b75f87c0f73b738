//! The Rust client and the command line, given one node's address, through the loss of any node.

use std::collections::BTreeSet;
use std::time::Duration;

use millrace_client::blocking::{Client, Producer};
use millrace_client::{
    Config, ConsumedRecord, ConsumerConfig, Delivery, GroupConfig, Outcome, ProducerConfig, Record,
    Start,
};
use rustix::process::Signal;

use crate::cli_records::Piped;
use crate::support::{Batch, Cluster, PATIENCE, eventually, wait_for};

const PARTITIONS: u32 = 3;
/// Records for each partition in one call of [`Writer::send`].
const BURST: u64 = 50;

fn start() -> (Cluster, Client) {
    let cluster = Cluster::start(3);
    cluster.create("t", PARTITIONS as i32, "");
    cluster.wait_settled();
    let mut config = Config::new([cluster.node(1).address()]);
    (config.connect_timeout, config.request_timeout) = (PATIENCE, PATIENCE);
    (cluster, Client::connect(config).unwrap())
}

/// Gives each record its offset as its value.
struct Writer {
    producer: Producer,
    unanswered: Vec<(u64, Delivery)>,
    end: u64,
}

impl Writer {
    fn new(client: &Client) -> Self {
        Self {
            producer: client.producer(ProducerConfig::default()).unwrap(),
            unanswered: Vec::new(),
            end: 0,
        }
    }

    fn send(&mut self) {
        for offset in self.end..self.end + BURST {
            let value = offset.to_string();
            for partition in 0..PARTITIONS {
                let delivery = self
                    .producer
                    .send("t", Record::new(&value).partition(partition));
                self.unanswered.push((offset, delivery.unwrap()));
            }
        }
        self.end += BURST;
    }

    fn confirm(&mut self) {
        for (offset, delivery) in self.unanswered.drain(..) {
            assert_eq!(delivery.wait().unwrap().offset, Some(offset));
        }
    }
}

fn place(record: &ConsumedRecord) -> (u32, u64) {
    let value = record.value.as_deref().unwrap();
    assert_eq!(value, record.offset.to_string().as_bytes());
    (record.partition, record.offset)
}

/// Reads until each partition's position is `end`, and asserts that none is skipped or repeated.
fn read_on(next: &mut [u64], end: u64, mut fetch: impl FnMut() -> Vec<ConsumedRecord>) {
    eventually("the records", || {
        for (partition, offset) in fetch().iter().map(place) {
            assert_eq!(offset, next[partition as usize]);
            next[partition as usize] += 1;
        }
        next.iter().all(|next| *next == end)
    });
}

#[test]
fn producer_consumer_and_stream_miss_and_repeat_nothing_as_nodes_die_stall_and_restart() {
    let (mut cluster, client) = start();
    let mut writer = Writer::new(&client);
    let mut consumer = client.consumer(ConsumerConfig::default());
    consumer.assign_topic("t", Start::Earliest).unwrap();
    let mut stream = client.subscribe("t", 0, "s", 0);
    let (mut fetched, mut streamed) = ([0; PARTITIONS as usize], [0]);
    for (id, signal) in [(1, Signal::KILL), (2, Signal::STOP), (3, Signal::TERM)] {
        writer.send();
        let mut victim = cluster.take(id);
        victim.signal(signal);
        writer.send();
        writer.confirm();
        read_on(&mut fetched, writer.end, || consumer.fetch().unwrap());
        read_on(&mut streamed, writer.end, || stream.receive().unwrap());
        let topic = client.describe_topic("t").unwrap();
        assert!(topic.partitions.iter().all(|it| it.end == writer.end));
        if signal == Signal::STOP {
            victim.signal(Signal::CONT);
            cluster.adopt(id, victim);
        } else {
            victim.exit();
            cluster.boot(id);
        }
        cluster.wait_settled();
    }
}

#[test]
fn a_group_consumer_reads_everything_and_commits_through_the_death_of_each_node() {
    let (mut cluster, client) = start();
    let (mut writer, mut seen) = (Writer::new(&client), BTreeSet::new());
    let mut config = GroupConfig::default();
    config.fetch.wait = Duration::from_millis(100);
    let mut consumer = client.group_consumer("g", &["t"], config).unwrap();
    for id in 1..=3 {
        writer.send();
        cluster.kill(id);
        writer.confirm();
        eventually("the group to commit it all", || {
            seen.extend(consumer.fetch().unwrap().iter().map(place));
            consumer.commit().unwrap();
            let group = client.describe_group("g").unwrap();
            let committed = group.partitions.iter().filter_map(|it| it.committed);
            committed.eq([writer.end; PARTITIONS as usize])
        });
        assert_eq!(seen.len() as u64, writer.end * u64::from(PARTITIONS));
        cluster.boot(id);
        cluster.wait_settled();
    }
    consumer.close().unwrap();
    assert_eq!(client.list_groups().unwrap(), ["g"]);
}

#[test]
fn a_write_that_no_majority_answers_fails_and_is_called_absent_only_if_it_is() {
    let (cluster, client) = start();
    let mut config = ProducerConfig::default();
    config.delivery_timeout = Duration::from_secs(1);
    let producer = client.producer(config).unwrap();
    let send = |value| producer.send("t", Record::new(value).partition(0)).unwrap();
    eventually("a first write", || send("before").wait().is_ok());
    let leader = wait_for("a leader", || {
        client.describe_topic("t").unwrap().partitions[0].leader
    });
    let followers = || {
        (1..=3)
            .filter(|id| *id != leader)
            .map(|id| cluster.node(id))
    };
    followers().for_each(|node| node.signal(Signal::STOP));
    let error = send("doubtful").wait().unwrap_err();
    followers().for_each(|node| node.signal(Signal::CONT));
    eventually("a later write", || send("after").wait().is_ok());
    let is_stored = cluster.texts("t", 0).contains(&"doubtful".to_owned());
    assert!(!is_stored || error.outcome == Outcome::Unknown, "{error}");
}

#[test]
fn produce_and_consume_go_on_when_the_node_that_they_were_given_dies() {
    let mut cluster = Cluster::start(3);
    cluster.create("t", 1, "");
    let leader = cluster.leader(cluster.lane_of(&Batch::of("t", 0, ["0"]).idempotent("p", 0, 1)));
    let spawn = |line: &str| {
        let line = format!("{line} --timeout 100s");
        Piped::spawn(cluster.node(leader), &Vec::from_iter(line.split(' ')))
    };
    let (mut producer, mut consumer) =
        (spawn("produce t"), spawn("consume t --follow --count 301"));
    let mut printed = consumer.lines();
    let mut write = |numbers: std::ops::Range<u32>| {
        numbers.for_each(|number| producer.write(format!("{number}\n").as_bytes()));
    };
    write(1..101);
    let mut read = Vec::from_iter(printed.by_ref().take(101));
    write(101..201);
    cluster.kill(leader);
    write(201..301);
    producer.0.stdin.take();
    assert_eq!(producer.exit(), (true, "300 records acknowledged\n".into()));
    read.extend(printed);
    assert_eq!(read, Vec::from_iter((0..301).map(|it| it.to_string())));
    assert!(consumer.exit().0);
}

#[test]
fn a_partition_without_a_leader_holds_up_only_those_that_use_it() {
    let mut cluster = Cluster::start(5);
    cluster.create("t", 5, "");
    cluster.wait_settled();
    let connect = |cluster: &Cluster| Client::connect(Config::new([cluster.any().address()]));
    let topic = connect(&cluster).unwrap().describe_topic("t").unwrap();
    let groups = Vec::from_iter((0..20).map(|number| format!("workers-{number}")));
    for group in &groups {
        cluster
            .any()
            .cli(&["pop", "t", "--group", group], b"")
            .success();
    }
    let lost = &topic.partitions[0].replicas[..2];
    let is_healthy = |replicas: &[u32]| !lost.iter().all(|id| replicas.contains(id));
    let healthy = (topic.partitions.iter()).filter(|partition| is_healthy(&partition.replicas));
    let healthy = Vec::from_iter(healthy.map(|partition| partition.partition));
    lost.iter().for_each(|id| cluster.kill(*id));
    eventually("the rest to have leaders", || {
        let status = cluster.status(cluster.ids()[0]);
        status["active_brokers"] == 3
            && status["fenced"] == false
            // Each group has a dead-letter topic on the same lanes.
            && status["leaderless_partitions"] == (5 - healthy.len()) * (1 + groups.len())
    });

    let run = |words: &str, input: &str| {
        let words = Vec::from_iter(words.split(' '));
        cluster.any().cli(&words, input.as_bytes()).success()
    };
    let chosen = format!("--partition {}", healthy[0]);
    run(&format!("produce t {chosen} --key k"), "first\n");
    assert_eq!(run(&format!("consume t {chosen}"), ""), "first\n");
    let follow = format!("consume t {chosen} --follow --count 1");
    assert_eq!(run(&follow, ""), "first\n");
    let find = format!("find t {chosen} --key k");
    let found = cluster.any().cli(&Vec::from_iter(find.split(' ')), b"");
    assert!(found.success().contains("first") && found.stderr.contains("groups may be missing"));

    // Records without a key go where they can be stored.
    let client = connect(&cluster).unwrap();
    let mut config = ProducerConfig::default();
    config.delivery_timeout = PATIENCE;
    let producer = client.producer(config).unwrap();
    let send = |_| {
        producer
            .send("t", Record::new("x"))
            .unwrap()
            .wait()
            .unwrap()
    };
    let used = BTreeSet::from_iter((0..10).map(send).map(|receipt| receipt.partition));
    assert!(used.iter().all(|partition| healthy.contains(partition)));
    assert_eq!(client.partition_count("t").unwrap(), 5);
    let end = |number: &u32| client.partition_offsets("t", *number).unwrap().end;
    assert_eq!(healthy.iter().map(end).sum::<u64>(), 11);

    // A reset that was made is not refused for what cannot be described. Some group's coordinator
    // is up.
    let reset = |group: &String| {
        let partition = Some(healthy[0]);
        let mut config = Config::new([cluster.any().address()]);
        config.request_timeout = std::time::Duration::from_secs(5);
        let client = Client::connect(config).unwrap();
        client
            .reset_group(group, "t", partition, Start::Earliest)
            .is_ok()
    };
    assert!(groups.iter().any(reset));
}
