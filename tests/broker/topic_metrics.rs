//! Bytes in, bytes out and size for each topic.

use std::collections::BTreeMap;

use crate::support::kafka::batch;
use crate::support::{Batch, Broker, Setup, command, noise};

/// Bytes in, bytes out and size, by the value of the label.
fn series(broker: &Broker) -> BTreeMap<String, [u64; 3]> {
    let (scrape, mut all) = (broker.metrics(), BTreeMap::<_, [u64; 3]>::new());
    for (at, name) in ["in_bytes_total", "out_bytes_total", "size_bytes"]
        .iter()
        .enumerate()
    {
        let start = format!("millrace_topic_{name}{{topic=\"");
        for line in scrape.lines().filter_map(|line| line.strip_prefix(&start)) {
            let (topic, value) = line.split_once("\"} ").unwrap();
            all.entry(topic.into()).or_default()[at] = value.parse().unwrap();
        }
    }
    all
}

#[test]
fn the_busiest_topics_have_series_and_the_rest_are_summed_as_topics_come_and_go() {
    let broker = Setup::new().set("observability.max_topics", 2).start();
    let mut sizes = Vec::new();
    for (topic, bytes) in [("large", 3000), ("medium", 2000), ("small", 1000)] {
        broker.client().create(topic, 4);
        let batch = batch(&[noise(1, bytes)]);
        (0..4).for_each(|partition| _ = broker.kafka().produce(topic, partition, &batch));
        broker.kafka().fetch(topic, 0, 0);
        sizes.push(batch.len() as u64);
    }
    let [large, medium, small] = [0, 1, 2].map(|at| [4 * sizes[at], sizes[at], 4 * sizes[at]]);
    let expected = [("(other)", small), ("large", large), ("medium", medium)];
    assert_eq!(
        series(&broker),
        expected.map(|(name, it)| (name.into(), it)).into()
    );

    let mut wire = broker.client();
    wire.ok(command::DELETE, "topic=large");
    wire.publish(&Batch::of("small", 0, [noise(1, 500)]));
    let now = series(&broker);
    assert_eq!(Vec::from_iter(now.keys()), ["(other)", "medium", "small"]);
    assert_eq!(now["(other)"], [small[0], small[1], 0]);
    let [written, read, size] = now["small"];
    assert!(
        written > 500 && read == 0 && size == small[2] + written,
        "{now:?}"
    );

    let after_crash = series(&broker.kill().start());
    assert_eq!(after_crash["medium"], [0, 0, medium[2]]);
}
