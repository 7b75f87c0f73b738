//! Transactions through crashes of a single node, and changes of leader in a cluster.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use millrace_client::blocking;
use millrace_client::{Config, ConsumerConfig, Error, Record, Start, TransactionConfig};

use super::kafka::committed;
use super::*;
use crate::support::payload::request_line;
use crate::support::{Batch, Cluster, PATIENCE, command, eventually, wait_for};

#[test]
fn open_and_ended_transactions_outlast_a_kill_and_a_stop() {
    for end in [Broker::kill, Broker::stop] {
        let (broker, mut client) = start();
        let kafka = &mut broker.kafka();
        let (mut wire, mut producer) = (Txn::begin(&mut client, "w"), Producer::init(kafka, "k"));
        producer.write(kafka, 0, "aborted");
        assert_eq!(producer.end(kafka, false), 0);
        producer.write(kafka, 0, "kafka");
        assert_eq!(
            [
                producer.add_group(3, kafka),
                producer.send_offset(3, kafka, 5)
            ],
            [0; 2]
        );
        wire.publish(&mut client, 1, "wire");

        let broker = end(broker).start();
        let (mut client, kafka) = (broker.client(), &mut broker.kafka());
        (0..2).for_each(|partition| assert_committed(&broker, partition, &NOTHING));
        assert_eq!(committed(kafka, false), (0, -1));
        wire.sequence -= 1;
        wire.publish(&mut client, 1, "a retry");
        wire.end(&mut client, "commit").assert_has("messages=1");
        assert_eq!(producer.end(kafka, true), 0);

        let setup = end(broker);
        setup.offline(&["log", "check"]).success();
        let dump = setup.offline(&["log", "dump"]).success();
        assert!(
            dump.contains("Decide(Commit") && !dump.contains("Unknown"),
            "{dump}"
        );
        let broker = setup.start();
        assert_committed(&broker, 0, &["kafka"]);
        assert_committed(&broker, 1, &["wire"]);
        assert_eq!(committed(&mut broker.kafka(), true), (0, 5));
        assert_eq!(producer.end(&mut broker.kafka(), true), 0);
    }
}

fn connect(addresses: impl IntoIterator<Item = std::net::SocketAddr>) -> blocking::Client {
    let mut config = Config::new(addresses.into_iter().map(|it| it.to_string()));
    config.request_timeout = PATIENCE;
    blocking::Client::connect(config).unwrap()
}

/// Writes each number to every partition, commits those that 3 does not divide, and keeps on
/// while `strike` runs. Then every partition must hold exactly those.
fn commit_through(client: &blocking::Client, partitions: u32, strike: impl FnOnce(&dyn Fn())) {
    let (ended, is_over) = (AtomicU64::new(0), AtomicBool::new(false));
    let work = || -> Result<(), Error> {
        let mut config = TransactionConfig::default();
        config.timeout = std::time::Duration::from_millis(TIMEOUT_MS as u64);
        let mut producer = client.transactional_producer("x", config)?;
        while !is_over.load(Relaxed) {
            let (mut transaction, number) = (producer.begin()?, ended.load(Relaxed));
            for partition in 0..partitions {
                transaction.send("t", Record::new(&number.to_string()).partition(partition))?;
            }
            transaction.flush()?;
            match number % 3 {
                0 => transaction.abort()?,
                _ => transaction.commit()?,
            }
            ended.fetch_add(1, Relaxed);
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        let worker = scope.spawn(work);
        strike(&|| {
            let target = ended.load(Relaxed) + 5;
            eventually("progress", || {
                ended.load(Relaxed) >= target || worker.is_finished()
            });
        });
        is_over.store(true, Relaxed);
        worker.join().unwrap().unwrap();
    });
    let expected = (0..ended.into_inner()).filter(|number| number % 3 != 0);
    let expected = Vec::from_iter(expected.map(|number| number.to_string()));
    let mut consumer = client.consumer(ConsumerConfig::default());
    consumer.assign_topic("t", Start::Earliest).unwrap();
    let mut read = vec![Vec::new(); partitions as usize];
    for range in client.list_offsets("t").unwrap() {
        while consumer.position("t", range.partition) < Some(range.end) {
            for record in consumer.fetch().unwrap() {
                let value = String::from_utf8(record.value.unwrap().into()).unwrap();
                read[record.partition as usize].push(value);
            }
        }
    }
    assert_eq!(read, vec![expected; partitions as usize]);
    assert_eq!(client.list_transactions(false).unwrap(), []);
}

#[test]
fn every_transaction_is_whole_through_kills_under_load() {
    let (mut broker, _) = start();
    let mut survivor = None;
    commit_through(&connect([broker.address()]), 2, |progress| {
        for _ in 0..4 {
            progress();
            broker = broker.kill().start();
        }
        progress();
        survivor = Some(broker);
    });
}

#[test]
fn every_transaction_is_whole_while_each_node_dies_in_turn() {
    let mut cluster = Cluster::start(3);
    cluster.create("t", 3, "");
    let client = connect((1..=3).map(|id| cluster.node(id).address()));
    commit_through(&client, 3, |progress| {
        for id in 1..=3 {
            progress();
            cluster.kill(id);
            progress();
            cluster.boot(id);
            cluster.wait_writable();
        }
    });
}

#[test]
fn a_new_leader_shows_no_aborted_record_and_takes_an_open_transaction_on() {
    let mut cluster = Cluster::start(3);
    cluster.create("t", 1, "");
    let lane = cluster.lane_of(&Batch::of("t", 0, ["plain"]).idempotent("p", 0, 1));
    let run = |cluster: &Cluster, id: &str, value: &str| {
        let line = format!("transactional_id={id} timeout_ms={TIMEOUT_MS} begin=true");
        let fields = cluster.ask(INIT_PRODUCER_ID, &line)[3..].to_owned();
        cluster.ask(
            TXN_PUBLISH,
            &format!("{fields} topic=t seqNum=1 message={value}"),
        );
        fields
    };
    let (aborted, open) = (run(&cluster, "a", "aborted"), run(&cluster, "o", "open"));
    cluster.ask(END_TXN, &format!("{aborted} result=abort"));
    cluster.kill(cluster.leader(lane));
    let read = |cluster: &Cluster| {
        wait_for("a leader", || {
            cluster.ids().into_iter().find_map(|id| {
                let line = request_line("topic=t partition=0 offset=0 member=m");
                let page = cluster
                    .node(id)
                    .client()
                    .call(command::CONSUME, line)
                    .ok()?;
                let values = Batch::decode(&page).records.into_iter();
                Some(Vec::from_iter(
                    values.map(|it| String::from_utf8(it.value).unwrap()),
                ))
            })
        })
    };
    assert_eq!(read(&cluster), ["plain"]);
    cluster.ask(END_TXN, &open);
    assert_eq!(read(&cluster), ["plain", "open"]);

    // Only one node is a Kafka producer's coordinator.
    const NOT_COORDINATOR: i16 = 16;
    eventually("one node to serve the id, and the other to refuse", || {
        let init = |id| {
            cluster
                .node(id)
                .kafka()
                .call(4, &init_request("k", 1000))
                .error_code
        };
        BTreeSet::from_iter(cluster.ids().into_iter().map(init)) == [0, NOT_COORDINATOR].into()
    });
}
