//! A queue on a compacted topic.

use super::*;
use crate::compaction::try_stored;

#[test]
fn a_retry_gets_only_what_compaction_has_left() {
    let topic = TopicOptions::new().partitions(1);
    let (broker, client) = start_with(Setup::new().shards(1), topic);
    configure(&client, |options| options.backoff = Some(vec![BRIEF]));
    send(&client, ["old", "new"].map(|it| Record::new(it).key("k")));
    let first = gather(&client, 2, LONG);
    assert_eq!(values(&first), ["old", "new"]);

    let settings = ["--set", "cleanup_policy=compact", "--set", "segment.ms=100"];
    let alter = [&["topic", "alter", "t"][..], &settings].concat();
    broker.cli(&alter, b"").success();
    let kafka = &mut broker.kafka();
    eventually("compaction", || try_stored(kafka, "t", 0) == Some(vec![1]));
    client.nack(&receipts(&first)).unwrap();
    assert_eq!(values(&gather(&client, 1, LONG)), ["new"]);
    assert_eq!(values(&pop(&client, 2)), [""; 0]);
}
