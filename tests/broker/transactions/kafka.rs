//! Kafka's transaction requests.

use kafka_protocol::messages::describe_producers_request::TopicRequest;
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;
use kafka_protocol::messages::txn_offset_commit_request::{
    TxnOffsetCommitRequestPartition, TxnOffsetCommitRequestTopic,
};
use kafka_protocol::messages::write_txn_markers_request::{
    WritableTxnMarker, WritableTxnMarkerTopic,
};

use super::*;
use crate::support::kafka::{batch, list_offsets};
use crate::support::{eventually, wait_for};

const UNKNOWN_TOPIC_OR_PARTITION: i16 = 3;
const UNKNOWN_MEMBER_ID: i16 = 25;
const INVALID_REQUEST: i16 = 42;
const INVALID_PRODUCER_EPOCH: i16 = 47;
const INVALID_TXN_STATE: i16 = 48;
const INVALID_PRODUCER_ID_MAPPING: i16 = 49;
const INVALID_TRANSACTION_TIMEOUT: i16 = 50;
const OPERATION_NOT_ATTEMPTED: i16 = 55;
const UNSTABLE_OFFSET_COMMIT: i16 = 88;
const PRODUCER_FENCED: i16 = 90;
const TRANSACTIONAL_ID_NOT_FOUND: i16 = 105;

/// The latest offset of partition 0, for uncommitted and for committed reads.
fn ends(kafka: &mut Kafka) -> [i64; 2] {
    [0, 1].map(|level| {
        let request = list_offsets("t", 0, -1).with_isolation_level(level);
        kafka.call(8, &request).topics[0].partitions[0].offset
    })
}

impl Producer {
    pub(super) fn add_group(&self, version: i16, kafka: &mut Kafka) -> i16 {
        let request = AddOffsetsToTxnRequest::default()
            .with_transactional_id(self.id.clone())
            .with_producer_id(self.number)
            .with_producer_epoch(self.epoch)
            .with_group_id(text("g").into());
        kafka.call(version, &request).error_code
    }

    fn offset_request(&self, offset: i64) -> TxnOffsetCommitRequest {
        let partition = TxnOffsetCommitRequestPartition::default().with_committed_offset(offset);
        let topic = TxnOffsetCommitRequestTopic::default().with_name(name("t"));
        TxnOffsetCommitRequest::default()
            .with_transactional_id(self.id.clone())
            .with_producer_id(self.number)
            .with_producer_epoch(self.epoch)
            .with_group_id(text("g").into())
            .with_topics(vec![topic.with_partitions(vec![partition])])
    }

    pub(super) fn send_offset(&self, version: i16, kafka: &mut Kafka, offset: i64) -> i16 {
        kafka.call(version, &self.offset_request(offset)).topics[0].partitions[0].error_code
    }

    /// Asks for the epoch after its own.
    fn bump(&self, kafka: &mut Kafka) -> (i16, i16) {
        let request = init_request(&self.id, TIMEOUT_MS).with_producer_id(self.number);
        let reply = kafka.call(4, &request.with_producer_epoch(self.epoch));
        (reply.error_code, reply.producer_epoch)
    }
}

/// The error code and the commit of `g` for partition 0.
pub(super) fn committed(kafka: &mut Kafka, requires_stable: bool) -> (i16, i64) {
    let topic = OffsetFetchRequestTopic::default().with_name(name("t"));
    let request = OffsetFetchRequest::default()
        .with_group_id(text("g").into())
        .with_topics(Some(vec![topic.with_partition_indexes(vec![0])]))
        .with_require_stable(requires_stable);
    let partition = kafka.call(7, &request).topics[0].partitions.remove(0);
    (partition.error_code, partition.committed_offset)
}

#[test]
fn an_abort_is_listed_for_committed_reads_and_only_its_marker_takes_an_offset() {
    let (broker, _) = start();
    let kafka = &mut broker.kafka();
    let mut producer = Producer::init(kafka, "x");
    (0..3).for_each(|_| producer.write(kafka, 0, "aborted"));
    assert_eq!(ends(kafka), [3, 0]);
    let held = fetch_committed(kafka, 0, 0);
    assert_eq!((held.high_watermark, held.last_stable_offset), (3, 0));
    assert_eq!(
        (records(&held).len(), records(&kafka.fetch("t", 0, 0)).len()),
        (0, 3)
    );
    let by_time = list_offsets("t", 0, 0).with_isolation_level(1);
    assert_eq!(kafka.call(8, &by_time).topics[0].partitions[0].offset, -1);

    let mut waiter = broker.kafka();
    let waiting = fetch("t", &[(0, 0)])
        .with_isolation_level(1)
        .with_min_bytes(1);
    let sent = waiter.send(12, &waiting.with_max_wait_ms(100_000));
    eventually("the fetch to wait", || {
        broker.metric("millrace_long_polls") == 1.0
    });
    assert_eq!(producer.end(kafka, false), 0);
    assert_eq!(
        waiter.receive(sent).responses[0].partitions[0].last_stable_offset,
        4
    );
    assert_eq!(ends(kafka), [4, 4]);
    for version in 4..=12 {
        let request = fetch("t", &[(0, 1)]).with_isolation_level(1);
        let page = kafka.call(version, &request).responses[0]
            .partitions
            .remove(0);
        let listed = page.aborted_transactions.iter().flatten();
        let listed = listed.map(|it| (it.producer_id, it.first_offset));
        assert_eq!(Vec::from_iter(listed), [(producer.number, 0)]);
        assert!(records(&page)[2].control);
    }
    assert_eq!(
        kafka.fetch("t", 0, 0).aborted_transactions,
        Some(Vec::new())
    );

    producer.write(kafka, 0, "committed");
    producer.write(kafka, 1, "too");
    assert_eq!(producer.end(kafka, true), 0);
    assert_committed(&broker, 0, &["committed"]);
    assert_committed(&broker, 1, &["too"]);
}

#[test]
fn a_write_outside_an_open_transaction_is_refused_and_holds_nothing_back() {
    let (broker, _) = start();
    let kafka = &mut broker.kafka();
    let mut producer = Producer::init(kafka, "x");
    assert_eq!(producer.produce(kafka, 0, "early"), INVALID_TXN_STATE);
    assert_eq!(producer.end(kafka, true), INVALID_TXN_STATE);
    assert_eq!(
        producer.add_in(3, kafka, &[0, 9]),
        [OPERATION_NOT_ATTEMPTED, UNKNOWN_TOPIC_OR_PARTITION]
    );
    let retry = producer.request(0, "a");
    producer.write(kafka, 0, "a");
    assert_eq!(
        kafka.call(10, &retry).responses[0].partition_responses[0].base_offset,
        0
    );
    assert_eq!(producer.produce(kafka, 1, "not added"), INVALID_TXN_STATE);
    assert_eq!(
        [true, true, false].map(|commits| producer.end(kafka, commits)),
        [0, 0, INVALID_TXN_STATE]
    );

    assert_eq!(producer.produce(kafka, 0, "late"), INVALID_TXN_STATE);
    assert_eq!(producer.add(kafka, 1), 0);
    assert_eq!(producer.produce(kafka, 0, "late"), INVALID_TXN_STATE);
    kafka.produce("t", 0, &batch(&["plain"]));
    assert_eq!(ends(kafka), [3, 3]);
    assert_committed(&broker, 0, &["a", "plain"]);

    let stranger = Producer {
        number: ProducerId(7),
        ..producer
    };
    assert_eq!(stranger.add(kafka, 0), INVALID_PRODUCER_ID_MAPPING);
    for (id, timeout_ms, code) in [
        ("", 1000, INVALID_REQUEST),
        ("y", TIMEOUT_MS + 1, INVALID_TRANSACTION_TIMEOUT),
    ] {
        assert_eq!(
            kafka.call(4, &init_request(id, timeout_ms)).error_code,
            code
        );
    }
}

#[test]
fn a_new_producer_aborts_and_fences_the_old_one_in_either_protocol() {
    let (broker, mut client) = start();
    let kafka = &mut broker.kafka();
    let mut old = Producer::init(kafka, "x");
    old.write(kafka, 0, "old");
    assert_eq!(old.add_group(3, kafka), 0);
    let mut new = Producer::init(kafka, "x");
    assert_eq!((new.number, new.epoch), (old.number, 1));
    assert_eq!(old.produce(kafka, 0, "zombie"), INVALID_PRODUCER_EPOCH);
    assert_eq!(old.send_offset(3, kafka, 1), INVALID_PRODUCER_EPOCH);
    assert_eq!(old.add_in(1, kafka, &[0]), [INVALID_PRODUCER_EPOCH]);
    let refused = [old.add(kafka, 0), old.end(kafka, true), old.bump(kafka).0];
    assert_eq!(refused, [PRODUCER_FENCED; 3]);

    new.write(kafka, 0, "given up");
    assert_eq!(
        [new.bump(kafka), new.bump(kafka)],
        [(0, 2); 2],
        "a retry gets the same epoch"
    );
    (new.epoch, new.sequences) = (2, Default::default());
    new.write(kafka, 0, "taken over");
    let mut wire = Txn::begin(&mut client, "x");
    wire.publish(&mut client, 0, "wire");
    assert_eq!(new.end(kafka, true), PRODUCER_FENCED);
    wire.end(&mut client, "commit");
    assert_committed(&broker, 0, &["wire"]);
}

#[test]
fn a_producer_whose_transaction_timed_out_needs_a_new_epoch() {
    let (broker, _) = start();
    let kafka = &mut broker.kafka();
    let mut producer = wait_for("a record in a short transaction", || {
        let mut producer = Producer::init_with(kafka, "x", 500);
        let is_in = producer.add(kafka, 0) == 0 && producer.produce(kafka, 0, "slow") == 0;
        is_in.then_some(producer)
    });
    eventually(
        "the timeout",
        || matches!(ends(kafka), [end, stable] if end == stable),
    );
    assert_eq!(producer.produce(kafka, 0, "more"), INVALID_PRODUCER_EPOCH);
    assert_eq!(
        [producer.add(kafka, 1), producer.end(kafka, true)],
        [PRODUCER_FENCED; 2]
    );
    assert_eq!(producer.bump(kafka), (0, producer.epoch + 1));
    assert_committed(&broker, 0, &NOTHING);
}

#[test]
fn offsets_are_unstable_until_their_transaction_ends_and_then_follow_it() {
    let (broker, mut client) = start();
    let kafka = &mut broker.kafka();
    let producer = Producer::init(kafka, "x");
    assert_eq!(producer.send_offset(3, kafka, 1), INVALID_TXN_STATE);
    let mut expected = -1;
    for version in 0..=3 {
        assert_eq!(producer.add_group(version, kafka), 0);
        assert_eq!(producer.send_offset(version, kafka, version.into()), 0);
        assert_eq!(committed(kafka, true), (UNSTABLE_OFFSET_COMMIT, -1));
        assert_eq!(committed(kafka, false), (0, expected));
        let commits = version % 2 == 0;
        assert_eq!(
            kafka
                .call(version, &producer.end_request(commits))
                .error_code,
            0
        );
        expected = if commits { version.into() } else { expected };
        assert_eq!(committed(kafka, true), (0, expected));
    }

    assert_eq!(producer.add_group(3, kafka), 0);
    let gone = producer
        .offset_request(9)
        .with_member_id(text("gone"))
        .with_generation_id(4);
    assert_eq!(
        kafka.call(3, &gone).topics[0].partitions[0].error_code,
        UNKNOWN_MEMBER_ID
    );
    assert_eq!(committed(kafka, true), (0, expected));
    assert_eq!(producer.send_offset(3, kafka, 7), 0);
    let fetch_offset = crate::support::command::FETCH_OFFSET;
    let line = "topic=t partition=0 group=g";
    assert_eq!(
        client.error(fetch_offset, line).code,
        "unstable_offset_commit"
    );
    let consume = format!("{line} offset=0 member=m");
    assert_eq!(
        client
            .error(crate::support::command::CONSUME, &consume)
            .code,
        "unstable_offset_commit"
    );
    assert_eq!(producer.end(kafka, true), 0);
    client.ok(fetch_offset, line).assert_has("offset=7");
}

#[test]
fn admin_requests_list_describe_and_abort_transactions() {
    let (broker, mut client) = start();
    let kafka = &mut broker.kafka();
    Txn::begin(&mut client, "wire").end(&mut client, "commit");
    kafka.produce("t", 0, &batch(&["plain"]));
    let mut producer = Producer::init(kafka, "x");
    producer.write(kafka, 0, "held");

    let mut list = |states: &[&str]| {
        let states = states.iter().map(|state| text(state)).collect();
        let reply = kafka.call(
            0,
            &ListTransactionsRequest::default().with_state_filters(states),
        );
        let found = reply.transaction_states.iter();
        let found = found.map(|it| format!("{} {}", it.transactional_id.0, it.transaction_state));
        let found = std::collections::BTreeSet::from_iter(found);
        (Vec::from_iter(found).join(","), reply.unknown_state_filters)
    };
    assert_eq!(list(&[]), ("wire CompleteCommit,x Ongoing".into(), vec![]));
    assert_eq!(
        list(&["Ongoing", "Odd"]),
        ("x Ongoing".into(), vec![text("Odd")])
    );

    let ids = vec![text("x").into(), text("y").into()];
    let request = DescribeTransactionsRequest::default().with_transactional_ids(ids);
    let states = kafka.call(0, &request).transaction_states;
    assert_eq!(
        (states[0].producer_id, states[0].transaction_timeout_ms),
        (producer.number, TIMEOUT_MS)
    );
    assert_eq!(
        (&states[0].topics[0].topic, &states[0].topics[0].partitions),
        (&name("t"), &vec![0])
    );
    assert_eq!(states[1].error_code, TRANSACTIONAL_ID_NOT_FOUND);

    let open_from = |kafka: &mut Kafka| {
        let topic = TopicRequest::default()
            .with_name(name("t"))
            .with_partition_indexes(vec![0]);
        let reply = kafka.call(
            0,
            &DescribeProducersRequest::default().with_topics(vec![topic]),
        );
        reply.topics[0].partitions[0].active_producers[0].current_txn_start_offset
    };
    assert_eq!(open_from(kafka), 1);
    for (commits, code, start) in [(true, INVALID_REQUEST, 1), (false, 0, -1)] {
        let topic = WritableTxnMarkerTopic::default().with_name(name("t"));
        let marker = WritableTxnMarker::default()
            .with_producer_id(producer.number)
            .with_transaction_result(commits)
            .with_topics(vec![topic.with_partition_indexes(vec![0])]);
        let reply = kafka.call(
            1,
            &WriteTxnMarkersRequest::default().with_markers(vec![marker]),
        );
        assert_eq!(reply.markers[0].topics[0].partitions[0].error_code, code);
        assert_eq!(open_from(kafka), start);
    }
    assert_eq!(producer.end(kafka, true), PRODUCER_FENCED);
    assert_committed(&broker, 0, &["plain"]);
}

#[test]
fn a_transaction_outlasts_the_deletion_of_its_topic_and_has_a_limit_on_partitions() {
    const POLICY_VIOLATION: i16 = 44;
    let broker = Setup::new().start();
    let kafka = &mut broker.kafka();
    kafka.create("t", 8193, &[]);
    let mut producer = Producer::init(kafka, "x");
    assert_eq!(
        producer.add_in(3, kafka, &Vec::from_iter(0..8192)),
        [0; 8192]
    );
    assert_eq!(producer.add(kafka, 8192), POLICY_VIOLATION);
    assert_eq!(producer.produce(kafka, 0, "gone"), 0);
    let delete = DeleteTopicsRequest::default().with_topic_names(vec![name("t")]);
    assert_eq!(kafka.call(5, &delete).responses[0].error_code, 0);
    kafka.create("t", 1, &[]);
    assert_eq!(producer.end(kafka, true), 0);
    assert_eq!(ends(kafka), [0, 0]);
}

#[test]
fn an_end_that_was_given_up_on_does_not_end_the_next_transaction() {
    let (broker, _) = start();
    let old = &mut broker.kafka();
    let mut producer = Producer::init(old, "x");
    producer.write(old, 0, "first");
    let new = &mut broker.kafka();
    assert_eq!(producer.end(new, true), 0);
    producer.write(new, 0, "half");
    _ = old.send(3, &producer.end_request(true));
    old.assert_closed();
    assert_eq!(producer.end(new, false), 0);
    assert_committed(&broker, 0, &["first"]);
}

#[test]
fn the_longest_timeout_is_an_hour_unless_the_operator_says_otherwise() {
    for (configured, most_ms) in [
        (None, 3_600_000),
        (Some("2h"), 7_200_000),
        (Some("5s"), 5000),
    ] {
        let set = |setup: Setup, value| setup.set("broker.max_transaction_timeout", value);
        let broker = configured.into_iter().fold(Setup::new(), set).start();
        for (timeout_ms, code) in [(most_ms, 0), (most_ms + 1, INVALID_TRANSACTION_TIMEOUT)] {
            let reply = broker.kafka().call(4, &init_request("x", timeout_ms));
            assert_eq!(reply.error_code, code, "{timeout_ms}");
            let line = format!("transactional_id=y timeout_ms={timeout_ms}");
            let reply = broker.client().call(
                INIT_PRODUCER_ID,
                crate::support::payload::request_line(&line),
            );
            let refusal = reply.err().map(|it| it.code);
            assert_eq!(
                refusal.as_deref(),
                (code != 0).then_some("invalid_timeout_ms")
            );
        }
    }
}

#[test]
fn a_commit_on_the_lane_of_its_coordinator_takes_one_flush() {
    let broker = Setup::new().shards(1).start();
    broker.client().create("t", 2);
    let kafka = &mut broker.kafka();
    let mut producer = Producer::init(kafka, "k");
    let flushes_when_idle = || {
        crate::support::wait_for("the log to go idle", || {
            let before = broker.metric("millrace_flushes_total");
            std::thread::sleep(std::time::Duration::from_millis(50));
            (broker.metric("millrace_flushes_total") == before).then_some(before as u64)
        })
    };
    let commit = |_| {
        producer.write(kafka, 0, "a");
        producer.write(kafka, 1, "b");
        let before = flushes_when_idle();
        assert_eq!(producer.end(kafka, true), 0);
        flushes_when_idle() - before
    };
    // An idle log adds an empty flush that vouches for the last, and now and then others.
    let flushes = Vec::from_iter((0..20).map(commit));
    assert!(flushes.contains(&2), "{flushes:?}");
    let broker = broker.kill().start();
    assert_committed(&broker, 0, &["a"; 20]);
    assert_committed(&broker, 1, &["b"; 20]);
}
