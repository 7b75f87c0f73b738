//! Kafka Streams topologies that need more of a broker than the word count does.

use super::driver::{Driver, Library};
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
