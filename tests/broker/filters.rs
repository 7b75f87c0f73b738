//! Filters on every way of reading a stream.

use std::time::Duration;

use millrace_client::blocking::Client;
use millrace_client::{Config, ConsumerConfig, Filter, ProducerConfig, Record, TopicOptions};
use millrace_model::batch::{BatchBuilder, TAG_HEADER};
use millrace_model::compression::Codec;

use crate::support::command::*;
use crate::support::{Broker, PATIENCE, Setup, assert_mentions, eventually, offsets_of};

/// Topic `t` has records 0 to 99. Each has its number as value and as `n`; every tenth is tagged.
fn hundred_records() -> (Broker, Client) {
    let broker = Setup::new().start();
    let mut config = Config::new([broker.address()]);
    (config.connect_timeout, config.request_timeout) = (PATIENCE, PATIENCE);
    let client = Client::connect(config).unwrap();
    let options = TopicOptions::new().partitions(1).set("compression", "zstd");
    client.create_topic("t", options).unwrap();
    let codecs = [Codec::None, Codec::Gzip, Codec::Lz4, Codec::None];
    for (first, codec) in (0..100).step_by(25).zip(codecs) {
        let mut batch = BatchBuilder::new();
        for n in first..first + 25 {
            let (text, tag) = (n.to_string(), if n % 10 == 0 { "ten" } else { "other" });
            let headers = [("n", &*text), (TAG_HEADER, tag)];
            let headers = headers.map(|(name, value)| (name.as_bytes(), Some(value.as_bytes())));
            batch.push(1, None, Some(text.as_bytes()), &headers);
        }
        (broker.kafka()).produce("t", 0, &batch.finish_compressed(codec));
    }
    (broker, client)
}

#[test]
fn the_command_line_prints_only_matches_and_a_group_commits_past_the_rest() {
    let (broker, client) = hundred_records();
    let consume = |more: &[&str]| broker.cli(&[&["consume", "t"], more].concat(), b"");
    let condition = "n BETWEEN 24 AND 26 OR n > 98.5";
    assert_eq!(
        consume(&["--where", condition]).success(),
        "24\n25\n26\n99\n"
    );
    let both = ["--tags", "ten||none", "--where", "n >= 70", "--group", "g"];
    assert_eq!(consume(&both).success(), "70\n80\n90\n");
    assert_eq!(client.describe_group("g").unwrap().lag, Some(0));
    assert_eq!(consume(&["--tags", "none"]).success(), "");
    (broker.cli(&["produce", "t", "--tag", "none"], b"x\n")).success();
    assert_eq!(consume(&["--where", "TAGS = 'none'"]).success(), "x\n");
    let refused = consume(&["--where", "n > 'a'"]);
    assert!(!refused.status.success());
    assert_mentions(&refused.stderr, &["only numbers have an order"]);
}

#[test]
fn consume_passes_records_that_do_not_match_and_waits_for_one_that_does() {
    let (broker, rust) = hundred_records();
    let mut client = broker.client();
    let at = |offset: u64, more: &str| format!("topic=t partition=0 offset={offset} {more}");
    let records = client.consume(&at(11, "tags=ten batch=3"));
    assert_eq!(offsets_of(&records), [20, 30, 40]);
    assert_eq!(client.consume(&at(91, "tags=ten")), []);
    // What one filter passed over is still there for another.
    assert_eq!(offsets_of(&client.consume(&at(91, "where=n>97"))), [98, 99]);

    client.send(CONSUME, &at(91, "tags=ten wait_ms=30000 member=m"));
    let producer = rust.producer(ProducerConfig::default()).unwrap();
    for tag in ["other", "ten"] {
        eventually("the poll waits", || {
            broker.metric("millrace_long_polls") == 1.0
        });
        producer.send("t", Record::new("").tag(tag)).unwrap();
        producer.flush().unwrap();
    }
    assert_eq!(offsets_of(&client.receive_records()), [101]);

    for bad in [
        "where=n>",
        "tags=a||",
        &format!("tags={}", "a".repeat(5000)),
    ] {
        let error = client.error(CONSUME, &at(0, &format!("{bad} member=m")));
        assert_eq!(error.code, "invalid_filter");
    }
}

#[test]
fn the_rust_client_filters_fetches_and_streams() {
    let (_broker, client) = hundred_records();
    let consumer = |filter| {
        let mut config = ConsumerConfig::default();
        (config.filter, config.wait, config.fetch_bytes_max) = (filter, Duration::ZERO, 1);
        let mut consumer = client.consumer(config);
        consumer.assign("t", 0, 3);
        consumer
    };
    let mut sparse = consumer(Filter::sql("n IN ('2', '77')"));
    let found = sparse.fetch().unwrap();
    assert_eq!(Vec::from_iter(found.iter().map(|r| r.offset)), [77]);
    assert_eq!(found[0].tag().unwrap(), "other");
    assert_eq!(sparse.position("t", 0), Some(100));
    let error = consumer(Filter::sql("(")).fetch().unwrap_err();
    assert_eq!(error.code(), Some("invalid_filter"));

    let mut refused = (client.subscribe("t", 0, "g", 0)).filter(Filter::tags("||"));
    assert_eq!(
        refused.receive().unwrap_err().code(),
        Some("invalid_filter")
    );

    let mut stream = (client.subscribe("t", 0, "g", 55)).filter(Filter::tags("ten"));
    let mut offsets = Vec::new();
    while offsets.len() < 4 {
        offsets.extend(stream.receive().unwrap().iter().map(|record| record.offset));
    }
    assert_eq!(offsets, [60, 70, 80, 90]);
}
