//! When records are compacted, how long tombstones stay, and what a size limit counts.

use std::time::{Duration, Instant};

use millrace_model::batch::BatchBuilder;

use crate::support::kafka::{Kafka, records};
use crate::support::{Broker, Cluster, Setup, eventually, noise, wait_for};

/// Compacts all that it can, as soon as it can.
pub const EAGER: [(&str, &str); 3] = [
    ("cleanup.policy", "compact"),
    ("segment.ms", "100"),
    ("min.cleanable.dirty.ratio", "0"),
];

pub fn keyed(records: &[(&str, Option<&[u8]>)]) -> Vec<u8> {
    let mut builder = BatchBuilder::new();
    for (key, value) in records {
        builder.push(1000, Some(key.as_bytes()), *value, &[]);
    }
    builder.finish()
}

fn put(kafka: &mut Kafka, topic: &str, key: &str, value: Option<&[u8]>) {
    kafka.produce(topic, 0, &keyed(&[(key, value)]));
}

/// The offsets of a partition's records, or `None` if this node does not serve it.
pub fn try_stored(kafka: &mut Kafka, topic: &str, partition: i32) -> Option<Vec<i64>> {
    let (mut offsets, mut next) = (Vec::new(), kafka.list_offset(topic, partition, -2).offset);
    loop {
        let page = Some(kafka.fetch(topic, partition, next)).filter(|it| it.error_code == 0)?;
        let records = records(&page).into_iter().filter(|it| !it.control);
        offsets.extend(records.map(|it| it.offset).filter(|offset| *offset >= next));
        match millrace_model::batch::batches(page.records.as_ref()?).last() {
            Some(last) => next = last.unwrap().next_offset() as i64,
            None => return Some(offsets),
        }
    }
}

fn stored(kafka: &mut Kafka, topic: &str) -> Vec<i64> {
    wait_for("a whole read", || try_stored(kafka, topic, 0))
}

fn shown_bytes(broker: &Broker, topic: &str) -> u64 {
    let described = broker.cli(&["topic", "describe", topic, "--json"], b"");
    let described: serde_json::Value = serde_json::from_str(&described.success()).unwrap();
    described["partitions"][0]["bytes"].as_u64().unwrap()
}

fn alter(broker: &Broker, topic: &str, setting: &str) {
    (broker.cli(&["topic", "alter", topic, "--set", setting], b"")).success();
}

/// Returns once a broker of one shard has compacted all that was due before this call.
pub fn await_compaction(kafka: &mut Kafka) {
    let topic = format!("control-{}", fastrand::u64(..));
    kafka.create(&topic, 1, &EAGER);
    (0..2).for_each(|_| put(kafka, &topic, "k", Some(b"v")));
    eventually("compaction", || stored(kafka, &topic) == [1]);
}

#[test]
fn the_newest_records_of_a_partition_are_not_compacted() {
    let broker = Setup::new().shards(1).start();
    let kafka = &mut broker.kafka();
    let compact = ("cleanup.policy", "compact");
    kafka.create("defaults", 1, &[compact]);
    kafka.create("by-size", 1, &[compact, ("segment.bytes", "1048576")]);
    for topic in ["defaults", "by-size"] {
        (0..6).for_each(|_| put(kafka, topic, "k", Some(&noise(1, 400_000))));
    }
    await_compaction(kafka);
    assert_eq!(stored(kafka, "defaults"), [0, 1, 2, 3, 4, 5]);
    // Three batches reach into the last MiB, and they replace nothing yet.
    eventually("compaction", || stored(kafka, "by-size") == [2, 3, 4, 5]);
}

#[test]
fn both_lags_and_the_dirty_ratio_hold() {
    let broker = Setup::new().shards(1).start();
    let kafka = &mut broker.kafka();
    let [compact, brief, _] = EAGER;
    let least = ("min.compaction.lag.ms", "3600000");
    kafka.create("least", 1, &[compact, brief, least]);
    kafka.create("most", 1, &[compact, ("max.compaction.lag.ms", "100")]);
    kafka.create("ratio", 1, &[compact, brief]);
    let large = noise(1, 10_000);
    for topic in ["least", "most", "ratio"] {
        let records = [("a", Some(&large[..])), ("a", Some(&large)), ("b", None)];
        kafka.produce(topic, 0, &keyed(&records));
    }
    for topic in ["most", "ratio"] {
        eventually("compaction", || stored(kafka, topic) == [1, 2]);
        put(kafka, topic, "b", Some(b"far less than half"));
    }
    eventually("the greatest lag", || stored(kafka, "most") == [1, 3]);
    assert_eq!(stored(kafka, "least"), [0, 1, 2]);
    assert_eq!(stored(kafka, "ratio"), [1, 2, 3]);

    put(kafka, "ratio", "c", Some(&noise(2, 11_000)));
    alter(&broker, "least", "min.compaction.lag.ms=0");
    eventually("half to be dirty", || stored(kafka, "ratio") == [1, 3, 4]);
    eventually("a lower lag", || stored(kafka, "least") == [1, 2]);
}

#[test]
fn a_tombstones_time_runs_from_when_its_value_went() {
    const RETENTION: Duration = Duration::from_secs(8);
    let broker = Setup::new().shards(1).start();
    let kafka = &mut broker.kafka();
    kafka.create("t", 1, &[EAGER[1], ("delete.retention.ms", "8000")]);
    kafka.create("trickle", 1, &[]);
    put(kafka, "t", "k", Some(b"v"));
    put(kafka, "t", "k", None);
    std::thread::sleep(RETENTION);
    let mut saw_value = Instant::now();
    alter(&broker, "t", "cleanup_policy=compact");
    eventually("the value to go", || {
        put(kafka, "trickle", "k", None);
        let began = Instant::now();
        let has_value = stored(kafka, "t").contains(&0);
        saw_value = if has_value { began } else { saw_value };
        !has_value
    });
    let broker = broker.kill().start();
    let kafka = &mut broker.kafka();
    eventually("the tombstone to go", || stored(kafka, "t").is_empty());
    assert!(saw_value.elapsed() >= RETENTION);
}

#[test]
fn a_size_limit_and_the_size_shown_count_what_is_still_stored() {
    let broker = Setup::new().shards(1).start();
    let kafka = &mut broker.kafka();
    let limited = [
        ("cleanup.policy", "compact,delete"),
        ("retention.bytes", "1000000"),
    ];
    kafka.create("defaults", 1, &limited);
    kafka.create("t", 1, &[limited[0], limited[1], EAGER[1]]);
    let large = noise(1, 600_000);
    for topic in ["defaults", "t"] {
        put(kafka, topic, "cold", Some(b"v"));
        (0..2).for_each(|_| put(kafka, topic, "hot", Some(&large)));
    }
    eventually("compaction", || stored(kafka, "t") == [0, 2]);
    for topic in ["defaults", "t"] {
        (0..2).for_each(|_| put(kafka, topic, "hot", Some(&large)));
    }
    eventually("compaction", || stored(kafka, "t") == [0, 4]);
    eventually("compaction", || stored(kafka, "defaults") == [0, 2, 3, 4]);
    eventually("the size", || {
        (600_000..600_400).contains(&shown_bytes(&broker, "t"))
    });

    // The gaps are still there once it is no longer compacted.
    alter(&broker, "t", "cleanup_policy=delete");
    put(kafka, "t", "other", Some(&large[..300_000]));
    let broker = broker.kill().start();
    let kafka = &mut broker.kafka();
    await_compaction(kafka);
    assert_eq!(stored(kafka, "t"), [0, 4, 5]);
    (0..2).for_each(|_| put(kafka, "t", "other", Some(&large[..400_000])));
    eventually("the limit", || stored(kafka, "t") == [5, 6, 7]);
}

#[test]
fn a_tombstone_waits_for_a_replica_that_still_has_its_value() {
    let mut cluster = Cluster::start_with(3, |_, setup| {
        setup.shards(1).set("cluster.catch_up_size", "1MiB")
    });
    let leader_of = |cluster: &Cluster| {
        wait_for("a leader", || {
            let serves = |id: &u32| try_stored(&mut cluster.node(*id).kafka(), "t", 0).is_some();
            cluster.ids().into_iter().find(serves)
        })
    };
    let view =
        |cluster: &Cluster| try_stored(&mut cluster.node(leader_of(cluster)).kafka(), "t", 0);
    cluster.create("t", 1, "tombstone_retention=0s");
    cluster.wait_balanced();
    let leader = leader_of(&cluster);
    let batch = keyed(&[("k", Some(b"v")), ("k", None), ("other", Some(b"v"))]);
    cluster.node(leader).kafka().produce("t", 0, &batch);
    cluster.wait_settled();
    let absent = leader % 3 + 1;
    cluster.stop(absent);
    for setting in ["segment.ms=100", "cleanup_policy=compact"] {
        alter(cluster.node(leader), "t", setting);
    }
    // Until this much has followed, the log is kept as it is for the node that is down.
    for _ in 0..12 {
        let filler = crate::support::Record::keyed("filler", noise(1, 300_000));
        cluster.publish(&crate::support::Batch::new("t", 0, [filler]));
    }
    let has = |cluster: &Cluster, offset| view(cluster).map(|offsets| offsets.contains(&offset));
    eventually("the value to go", || has(&cluster, 0) == Some(false));
    std::thread::sleep(Duration::from_secs(6));
    assert!(wait_for("a read", || has(&cluster, 1)));
    let unfinished = |id: &u32| cluster.node(*id).metric("millrace_compactions_unfinished");
    eventually("the gauge", || {
        cluster.ids().iter().map(unfinished).sum::<f64>() == 1.0
    });

    cluster.boot(absent);
    eventually("the tombstone to go", || has(&cluster, 1) == Some(false));
    cluster.wait_settled();
    cluster.kill(leader_of(&cluster));
    assert!(!wait_for("a read", || has(&cluster, 0)));
    eventually("the next leader", || has(&cluster, 1) == Some(false));
    assert!(wait_for("a read", || has(&cluster, 2)));
}
