//! What a remoting request may hold while it waits.

use millrace_client::TopicOptions;

use super::client::{Command, Remoting, messages, send};
use super::pulls::{admin, changed, long_pull, of_queue};
use crate::support::{Setup, assert_mentions, eventually, noise};

#[test]
fn what_waiting_requests_hold_counts_against_their_own_connection() {
    let broker = Setup::new().with_rocketmq().shards(1).start();
    let mut client = Remoting::to(&broker);
    client.ok(send("t", 0, b"m", &[]));
    let counts = |bytes: u32| {
        let held = || broker.metric("millrace_connection_buffer_bytes");
        eventually("they are counted", || held() >= f64::from(bytes));
    };
    let padded = |bytes| long_pull("t", 1, 0).with_body(vec![0; bytes]);
    assert_mentions(&client.call(padded(300_000)).remark, &["over 256 KiB"]);
    let mut waiting = Vec::from_iter((0..5).map(|_| client.start(padded(200_000))));
    counts(1_000_000);

    let tags = Vec::from_iter((100..900).map(|tag| tag.to_string())).join("||");
    let filtered = changed(long_pull("t", 1, 0), &[("subscription", &tags)]);
    waiting.extend((0..25).map(|_| client.start(filtered.clone())));
    counts(2_000_000);
    client.ok(send("t", 1, b"m", &[("TAGS", "100")]));
    for opaque in waiting {
        assert_eq!(messages(&client.reply_to(opaque)).len(), 1);
    }
}

#[test]
fn a_query_that_holds_shared_memory_waits_for_no_read_quota() {
    let broker = Setup::new().with_rocketmq().start();
    let options = TopicOptions::new().partitions(1).set("read_quota", "1KB");
    admin(&broker).create_topic("t", options).unwrap();
    let mut client = Remoting::to(&broker);
    // Each of them spends the quota for a quarter of an hour.
    for seed in 0..2 {
        client.ok(send("t", 0, &noise(seed, 900_000), &[("KEYS", "k")]));
    }
    let found = client.ok(Command::request(12).with("topic", "t").with("key", "k"));
    assert_eq!(messages(&found).len(), 2);
    client.ok(of_queue(15, "t", 0).with("commitOffset", 1));
    client.ok(Command::request(208).with("consumerGroup", "g"));
}

#[test]
fn a_heartbeat_cannot_list_entries_that_name_nothing() {
    let broker = Setup::new().with_rocketmq().start();
    let mut client = Remoting::to(&broker);
    for (entry, missing) in [
        ("{}", "groupName"),
        (r#"{"groupName":"g","subscriptionDataSet":[{}]}"#, "topic"),
    ] {
        let body = format!(r#"{{"clientID":"id","consumerDataSet":[{entry}]}}"#);
        let refused = client.call(Command::request(34).with_body(body));
        assert_mentions(&refused.remark, &["missing", missing]);
    }
}
