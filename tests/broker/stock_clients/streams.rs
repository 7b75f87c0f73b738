//! Kafka Streams topologies that need more of a broker than the word count does.

use millrace_client::{Config, Record, blocking};

use super::driver::{Driver, Library};
use crate::kafka_topics::given;
use crate::support::{Broker, Setup, eventually, json_lines};

/// An instance with no local state, which takes the place of any earlier one.
fn start(library: &Library, broker: &Broker, topology: &str, life: u32) -> Driver {
    let bootstrap = broker.listener("kafka").unwrap().to_string();
    let state = broker.setup().dir().join(format!("streams-{life}"));
    let settings = [
        &format!("topology={topology}"),
        &format!("state.dir={}", state.display()),
        "group.instance.id=only",
    ];
    library.start(&["transform", &bootstrap, "in", "out", "app"], &settings)
}

fn wait_for_output(broker: &Broker, streams: &mut Driver, expected: &[&str]) {
    let read = || broker.cli(&["consume", "out"], b"").success();
    eventually("the output", || {
        assert_eq!(streams.said("failed"), [""; 0]);
        read().lines().count() >= expected.len()
    });
    assert_eq!(Vec::from_iter(read().lines()), expected);
}

#[test]
fn a_versioned_store_answers_for_the_past_also_once_it_is_restored() {
    let Some(library) = Library::install("kafka-streams") else {
        return;
    };
    let broker = Setup::new().start();
    (["in", "out"].iter()).for_each(|topic| broker.client().create(topic, 1));
    let client = blocking::Client::connect(Config::new([broker.address()])).unwrap();
    let producer = client.producer(Default::default()).unwrap();
    let began_ms = std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() as i64 - 1000;
    let send = |records: &[(i64, &str)]| {
        for (at_ms, value) in records {
            let record = Record::new(value).key("k").timestamp(began_ms + at_ms);
            producer.send("in", record).unwrap().wait().unwrap();
        }
    };
    let mut streams = start(&library, &broker, "versioned", 1);
    send(&[(10, "first"), (30, "third"), (20, "second"), (25, "?")]);
    wait_for_output(&broker, &mut streams, &["second"]);
    streams.close();
    // The store's history of an hour, and the day that Streams adds.
    let changelog = given(&mut broker.kafka(), "app-history-changelog");
    assert!(changelog.contains(&"min.compaction.lag.ms=90000000".into()));

    let mut streams = start(&library, &broker, "versioned", 2);
    send(&[(15, "?"), (35, "?")]);
    wait_for_output(&broker, &mut streams, &["second", "first", "third"]);
}

#[test]
fn an_event_topic_is_copied_to_a_plain_one_with_its_headers() {
    let Some(library) = Library::install("kafka-streams") else {
        return;
    };
    let broker = Setup::new().start();
    broker.client().create_with("in", 1, "event_sourcing=true");
    broker.client().create("out", 1);
    let append = ["stream", "append", "in", "--key", "k", "--type", "Paid"];
    broker.cli(&append, b"a\nb\n").success();
    let mut streams = start(&library, &broker, "copy", 1);
    wait_for_output(&broker, &mut streams, &["a", "b"]);
    let [original, copy] = ["in", "out"].map(|topic| {
        let records = json_lines(&broker.cli(&["consume", topic, "--json"], b"").success());
        records[1]["headers"].clone()
    });
    assert_eq!(copy["millrace.v2.aggregate_version"], "2");
    assert_eq!(copy, original);
}
