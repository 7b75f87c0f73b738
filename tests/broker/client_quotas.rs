//! The quotas of users and client ids: setting them, and what each holds back.

use std::time::{Duration, Instant};

use kafka_protocol::messages::alter_client_quotas_request::{EntityData, EntryData, OpData};
use kafka_protocol::messages::describe_client_quotas_request::ComponentData;
use kafka_protocol::messages::{
    AlterClientQuotasRequest, ApiVersionsRequest, CreateTopicsRequest, DescribeClientQuotasRequest,
    HeartbeatRequest,
};
use millrace_client::{QuotaEntity, QuotaKey, UserOptions};

use crate::security::{self, connect, token_of, with_users};
use crate::support::kafka::{self, Kafka, batch, new_topic, text};
use crate::support::{Batch, Broker, Cluster, Setup, assert_mentions, json_lines, noise};

const REQUEST_TIMED_OUT: i16 = 7;
const INVALID_REQUEST: i16 = 42;
const THROTTLING_QUOTA_EXCEEDED: i16 = 89;

fn quota(broker: &Broker, line: &str) -> crate::support::Exit {
    broker.cli(
        &Vec::from_iter(["quota"].into_iter().chain(line.split(' '))),
        b"",
    )
}

/// Parts are `type=name`, or a type alone for its default. An op without a value removes.
fn entry(parts: &str, ops: &str) -> EntryData {
    let part = |part: &str| {
        let mut words = part.splitn(2, '=').map(text);
        (EntityData::default().with_entity_type(words.next().unwrap()))
            .with_entity_name(words.next())
    };
    let op = |op: &str| match op.split_once('=') {
        Some((key, value)) => {
            (OpData::default().with_key(text(key))).with_value(value.parse().unwrap())
        }
        None => OpData::default().with_key(text(op)).with_remove(true),
    };
    EntryData::default()
        .with_entity(parts.split_terminator(' ').map(part).collect())
        .with_ops(ops.split(' ').map(op).collect())
}

fn alter(client: &mut Kafka, entries: Vec<EntryData>) -> Vec<i16> {
    let reply = client.call(
        1,
        &AlterClientQuotasRequest::default().with_entries(entries),
    );
    reply.entries.iter().map(|it| it.error_code).collect()
}

/// A component is `type=name`, a type alone for its default, or `type=*`. Rows are as [`entry`] takes them.
fn describe(client: &mut Kafka, filter: &str, is_strict: bool) -> Vec<String> {
    let component = |word: &str| {
        let (kind, match_type, name) = match word.split_once('=') {
            Some((kind, "*")) => (kind, 2, None),
            Some((kind, name)) => (kind, 0, Some(text(name))),
            None => (word, 1, None),
        };
        let mut component = ComponentData::default().with_entity_type(text(kind));
        (component.match_type, component._match) = (match_type, name);
        component
    };
    let request = DescribeClientQuotasRequest::default()
        .with_components(filter.split_terminator(' ').map(component).collect())
        .with_strict(is_strict);
    let reply = client.call(1, &request);
    assert_eq!(reply, client.call(0, &request));
    let rows = reply.entries.unwrap().into_iter().map(|row| {
        let parts = row.entity.iter().map(|it| match &it.entity_name {
            Some(name) => format!("{}={name}", it.entity_type),
            None => it.entity_type.to_string(),
        });
        let values = (row.values.iter()).map(|it| format!("{}={}", it.key, it.value));
        Vec::from_iter(parts.chain(values)).join(" ")
    });
    rows.collect()
}

fn session(broker: &Broker, user: Option<&str>, client_id: &str) -> Kafka {
    let mut client = broker.kafka();
    client.client_id = text(client_id);
    if let Some(user) = user {
        assert_eq!(
            security::kafka::log_in(&mut client, user, &token_of(user)),
            0
        );
    }
    client
}

/// The error code and the throttle time.
fn produce(client: &mut Kafka, bytes: usize) -> (i16, i32) {
    let reply = client.call(10, &kafka::produce("t", 0, &batch(&[noise(1, bytes)])));
    let code = reply.responses[0].partition_responses[0].error_code;
    (code, reply.throttle_time_ms)
}

#[test]
fn quotas_are_one_table_for_both_protocols_and_survive_a_crash() {
    let broker = Setup::new().start();
    quota(&broker, "set --default-user --consumer-byte-rate 1GB/s").success();
    let entries = vec![
        entry("user=ann", "producer_byte_rate=1000 request_percentage=0.5"),
        entry("user=ann client-id", "controller_mutation_rate=2"),
        entry("client-id=app", "producer_byte_rate=7"),
    ];
    assert_eq!(alter(&mut broker.kafka(), entries), [0; 3]);
    quota(&broker, "remove --for-user ann request_percentage").success();

    let broker = broker.kill().start();
    let all = [
        "client-id=app producer_byte_rate=7",
        "user consumer_byte_rate=1000000000",
        "user=ann producer_byte_rate=1000",
        "user=ann client-id controller_mutation_rate=2",
    ];
    for (filter, is_strict, rows) in [
        ("", false, &all[..]),
        ("", true, &[]),
        ("user=ann", false, &all[2..]),
        ("user=*", true, &all[1..3]),
        ("user", false, &all[1..2]),
        ("user=* client-id=*", true, &all[3..]),
        ("ip=*", false, &[]),
    ] {
        assert_eq!(
            describe(&mut broker.kafka(), filter, is_strict),
            rows,
            "{filter}"
        );
    }
    let listed = json_lines(&quota(&broker, "list --json").success());
    let rates = serde_json::json!({ "controller_mutation_rate": 2.0 });
    let last = serde_json::json!({ "user": "ann", "client_id": "<default>", "rates": rates });
    assert_eq!((listed.len(), &listed[3]), (4, &last));
    quota(&broker, "remove --for-client-id app").success();
    assert_eq!(describe(&mut broker.kafka(), "", false), all[1..]);
}

#[test]
fn a_malformed_quota_is_refused_with_its_cause_and_changes_nothing() {
    let broker = Setup::new().start();
    let long = format!("user={}", "x".repeat(256));
    let bad = vec![
        entry("", "producer_byte_rate=1"),
        entry("ip=10.0.0.1", "connection_creation_rate=1"),
        entry("user=a user=b", "producer_byte_rate=1"),
        entry("user=", "producer_byte_rate=1"),
        entry("user=<default>", "producer_byte_rate=1"),
        entry(&long, "producer_byte_rate=1"),
        entry("user=c", "consumer_byte_rate=1 speed=1"),
        entry("user=d", "consumer_byte_rate=1 producer_byte_rate=1.5"),
        entry("user=e", "request_percentage=NaN"),
        entry("user=f", "request_percentage=1 request_percentage"),
        entry("user=twice", "request_percentage=1"),
        entry("user=twice", "request_percentage=2"),
    ];
    let mut client = broker.kafka();
    assert_eq!(alter(&mut client, bad), [INVALID_REQUEST; 12]);
    let tried = AlterClientQuotasRequest::default()
        .with_entries(vec![entry("user=ann", "request_percentage=1")])
        .with_validate_only(true);
    assert_eq!(client.call(0, &tried).entries[0].error_code, 0);
    for (line, cause) in [
        ("set --for-user ann --producer-byte-rate fast", "10MiB/s"),
        ("set --for-user ann --request-percentage 0", "above 0"),
        (
            "set --for-client-id a\tb --request-percentage 1",
            "printable",
        ),
    ] {
        assert_mentions(quota(&broker, line).failure(), &[cause]);
    }
    assert_eq!(describe(&mut client, "", false), [""; 0]);
}

#[test]
fn a_users_own_quotas_are_its_byte_rates() {
    let broker = with_users(Setup::new(), &[("root", "*")]).start();
    let (root, mut admin) = (
        connect(&broker, "root"),
        session(&broker, Some("root"), "a"),
    );
    let mut options = UserOptions::default();
    (options.write_quota, options.read_quota) = (Some("1KB/s".into()), Some("2KB/s".into()));
    root.add_user("ann", &token_of("ann"), &options).unwrap();
    let expect = |admin: &mut Kafka, rates: &str, own: [Option<u64>; 2]| {
        assert_eq!(describe(admin, "", false), [format!("user=ann {rates}")]);
        let ann = &root.list_users().unwrap()[0];
        assert_eq!([ann.write_quota, ann.read_quota], own);
    };
    let both = "producer_byte_rate=1000 consumer_byte_rate=2000";
    expect(&mut admin, both, [Some(1000), Some(2000)]);
    let change = entry("user=ann", "producer_byte_rate=5 consumer_byte_rate");
    assert_eq!(alter(&mut admin, vec![change]), [0]);
    expect(&mut admin, "producer_byte_rate=5", [Some(5), None]);
    options.write_quota = Some("unlimited".into());
    root.alter_user("ann", &options).unwrap();
    expect(&mut admin, "consumer_byte_rate=2000", [None, Some(2000)]);
}

#[test]
fn a_default_holds_each_user_whatever_its_client_id_connection_or_protocol() {
    let users = [("root", "*"), ("ann", "*"), ("bob", "*")];
    let broker = with_users(Setup::new().shards(1), &users).start();
    security::log_in(broker.client(), "root").create("t", 1);
    let mut ann = session(&broker, Some("ann"), "first");
    assert_eq!(produce(&mut ann, 100_000), (0, 0));
    let (root, each) = (
        connect(&broker, "root"),
        QuotaEntity::user(QuotaEntity::DEFAULT),
    );
    (root.set_quotas(&each, &[(QuotaKey::ProducerByteRate, "1KB/s")])).unwrap();

    let (code, throttle_ms) = produce(&mut ann, 500_000);
    assert!(code == 0 && throttle_ms > 400_000, "{code} {throttle_ms}");
    let mut again = session(&broker, Some("ann"), "second");
    assert_eq!(produce(&mut again, 1).0, REQUEST_TIMED_OUT);
    let refusal = security::log_in(broker.client(), "ann").try_publish(&Batch::of("t", 0, ["m"]));
    assert_eq!(refusal.unwrap_err().code, "quota_exceeded");
    assert_eq!(
        produce(&mut session(&broker, Some("bob"), "first"), 1),
        (0, 0)
    );

    let special = QuotaEntity::user("ann").with_client_id("special");
    (root.set_quotas(&special, &[(QuotaKey::ProducerByteRate, "1GB/s")])).unwrap();
    assert_eq!(
        produce(&mut session(&broker, Some("ann"), "special"), 1),
        (0, 0)
    );
}

#[test]
fn a_fetch_is_answered_at_once_with_its_pause_and_in_debt_with_no_records() {
    let broker = Setup::new().shards(1).start();
    broker.kafka().create("t", 1, &[]);
    produce(&mut broker.kafka(), 500_000);
    quota(
        &broker,
        "set --default-client-id --consumer-byte-rate 1KB/s",
    )
    .success();
    let fetch = |client_id, session_epoch| {
        let request = kafka::fetch("t", &[(0, 0)]).with_session_epoch(session_epoch);
        let reply = session(&broker, None, client_id).call(12, &request);
        assert!(
            (400_000..501_000).contains(&reply.throttle_time_ms),
            "{reply:?}"
        );
        assert_eq!(reply.error_code, 0);
        reply.responses.len()
    };
    let topics = [("a", -1), ("a", -1), ("a", 0), ("b", 0)].map(|(id, epoch)| fetch(id, epoch));
    assert_eq!(topics, [1, 0, 0, 1]);
}

/// A quota only ever slows, so the lower bounds hold on any machine.
#[test]
fn time_over_the_request_percentage_is_reported_in_any_reply_and_then_waited_for() {
    let broker = Setup::new().start();
    quota(&broker, "set --for-client-id busy --request-percentage 1").success();
    let mut client = session(&broker, None, "busy");
    let calls: [fn(&mut Kafka) -> i32; 3] = [
        |it| it.call(3, &ApiVersionsRequest::default()).throttle_time_ms,
        |it| it.call(12, &kafka::metadata(&[])).throttle_time_ms,
        |it| it.call(4, &HeartbeatRequest::default()).throttle_time_ms,
    ];
    for call in calls {
        let attempts = std::iter::repeat_with(|| (Instant::now(), call(&mut client)));
        let (sent, throttle_ms) = attempts.take(100_000).find(|it| it.1 > 1).unwrap();
        call(&mut client);
        assert!(sent.elapsed() >= Duration::from_millis(throttle_ms as u64 - 1));
        assert_eq!(call(&mut session(&broker, None, "other")), 0);
    }

    let before = broker.metric("millrace_request_throttles_total");
    quota(&broker, "set --default-user --request-percentage 1").success();
    let mut wire = broker.client();
    crate::support::eventually("a Wire v2 client to pause", || {
        (0..50).for_each(|_| wire.assert_usable());
        broker.metric("millrace_request_throttles_total") > before
    });
}

#[test]
fn changes_to_topics_beyond_the_mutation_rate_are_refused_in_each_clients_terms() {
    let broker = Setup::new().start();
    quota(&broker, "set --default-user --controller-mutation-rate 0.1").success();
    let create = |version, topics: &[(&str, i32)]| {
        let topics = topics
            .iter()
            .map(|(name, count)| new_topic(name, *count, &[]));
        let request = CreateTopicsRequest::default().with_topics(topics.collect());
        let reply = broker.kafka().call(version, &request);
        let codes = Vec::from_iter(reply.topics.iter().map(|it| it.error_code));
        (codes, reply.throttle_time_ms)
    };
    assert_eq!(create(7, &[("first", 1)]), (vec![0], 0));
    let (codes, throttle_ms) = create(7, &[("large", 50), ("next", 1)]);
    assert_eq!(codes, [0, THROTTLING_QUOTA_EXCEEDED]);
    assert!((400_000..500_000).contains(&throttle_ms), "{throttle_ms}");
    for _ in 0..4 {
        assert_eq!(create(7, &[("next", 1)]).0, [THROTTLING_QUOTA_EXCEEDED]);
    }
    assert_eq!(create(5, &[("next", 1)]).0, [REQUEST_TIMED_OUT]);
    let refusal = broker
        .client()
        .error(crate::support::command::CREATE, "topic=next");
    assert_eq!(refusal.code, "quota_exceeded");

    // A changed rate has no debts. An older version is served, and then paused.
    quota(&broker, "set --default-user --controller-mutation-rate 0.2").success();
    let (codes, throttle_ms) = create(5, &[("next", 50)]);
    assert!(
        codes == [0] && throttle_ms > 150_000,
        "{codes:?} {throttle_ms}"
    );
}

#[test]
fn a_quota_that_is_set_at_one_node_is_known_at_all() {
    let cluster = Cluster::start(3);
    cluster.wait_settled();
    for id in cluster.ids() {
        let change = entry(&format!("user=u{id}"), "request_percentage=50");
        assert_eq!(alter(&mut cluster.node(id).kafka(), vec![change]), [0]);
    }
    for id in cluster.ids() {
        crate::support::eventually("every quota", || {
            describe(&mut cluster.node(id).kafka(), "", false).len() == 3
        });
    }
}
