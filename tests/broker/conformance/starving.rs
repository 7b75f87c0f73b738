//! One team takes all that it can of something, and the other is still served.

use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTopic;
use kafka_protocol::messages::{AddPartitionsToTxnRequest, InitProducerIdRequest};
use millrace_client::{Acl, AclOperation, QuotaEntity, QuotaKey, ResourceType};
use millrace_model::batch::BatchBuilder;
use millrace_wire::v2::{Command, RequestWriter};

use super::sessions::try_call;
use crate::kafka_groups::member::{Member, position, protocol};
use crate::security::{self, connect, log_in, token_of, with_users};
use crate::support::kafka::{self, Kafka, batch};
use crate::support::payload::{WireError, request_line};
use crate::support::{Batch, Broker, Client, Setup, assert_mentions, eventually, noise};

const GREEDY: &str = "greedy";
const MODEST: &str = "modest";
const RESERVE_KEY: &str = "broker.reserve_percent";

/// Each limit in these tests. A quarter is the reserve, of which one user gets half.
const LIMIT: usize = 16;
const MOST_FOR_ONE: usize = 14;
/// The partitions of a topic that fills transactions.
const WIDE: i32 = 2000;

/// With a topic of one partition for each team, named after it.
fn start(limit: Option<&str>) -> Broker {
    let team = "topic.read,topic.write,group,transaction";
    let users = [("root", "*"), (GREEDY, team), (MODEST, team)];
    let setup = with_users(Setup::new().shards(1), &users);
    let broker = limit
        .iter()
        .fold(setup, |it, key| it.set(key, LIMIT))
        .start();
    for team in [GREEDY, MODEST] {
        wire(&broker, "root").create(team, 1);
    }
    broker
}

fn wire(broker: &Broker, user: &str) -> Client {
    log_in(broker.client(), user)
}

fn kafka(broker: &Broker, user: &str) -> Kafka {
    let mut client = broker.kafka();
    assert_eq!(
        security::kafka::log_in(&mut client, user, &token_of(user)),
        0
    );
    client
}

fn ask(client: &mut Client, command: Command, line: &str) -> Result<String, WireError> {
    let reply = client.call(command.0, request_line(line))?;
    Ok(String::from_utf8_lossy(&reply).into())
}

fn refusals(broker: &Broker) -> f64 {
    broker.metric(&format!(
        "millrace_limit_reached_total{{limit=\"{RESERVE_KEY}\"}}"
    ))
}

/// Has the greedy team `add` numbered things until it is refused, and then the modest one add one.
/// Returns how many the first got.
fn fill(broker: &Broker, add: impl Fn(&mut Client, &str, usize) -> Result<(), WireError>) -> usize {
    let mut greedy = wire(broker, GREEDY);
    let refused = (0..=LIMIT).find_map(|at| Some((at, add(&mut greedy, GREEDY, at).err()?)));
    let (count, refusal) = refused.unwrap();
    assert_mentions(&format!("{refusal:?}"), &["limit_exceeded", RESERVE_KEY]);
    assert_eq!(refusals(broker), 1.0);
    add(&mut wire(broker, MODEST), MODEST, 0).unwrap();
    count
}

#[test]
fn a_team_far_over_its_quotas_holds_back_only_itself() {
    let broker = start(None);
    wire(&broker, "root").publish(&Batch::of(GREEDY, 0, [noise(1, 500_000)]));
    let rates = [
        (QuotaKey::ProducerByteRate, "1KB/s"),
        (QuotaKey::ConsumerByteRate, "1KB/s"),
        (QuotaKey::RequestPercentage, "50"),
    ];
    let each = QuotaEntity::user(QuotaEntity::DEFAULT);
    connect(&broker, "root").set_quotas(&each, &rates).unwrap();
    let produce = |team, bytes| kafka::produce(team, 0, &batch(&[noise(2, bytes)]));
    let fetch = |team| kafka::fetch(team, &[(0, 0)]);

    // Its connections stay open, each with a request that waits.
    let [mut writer, mut reader] = [GREEDY; 2].map(|user| kafka(&broker, user));
    assert!(reader.call(12, &fetch(GREEDY)).throttle_time_ms > 400_000);
    assert!(writer.call(10, &produce(GREEDY, 500_000)).throttle_time_ms > 400_000);
    let _waiting = (
        writer.send(10, &produce(GREEDY, 100)),
        reader.send(12, &fetch(GREEDY)),
    );
    let refusal = wire(&broker, GREEDY).try_publish(&Batch::of(GREEDY, 0, ["m"]));
    assert_eq!(refusal.unwrap_err().code, "quota_exceeded");

    let mut modest = kafka(&broker, MODEST);
    assert_eq!(modest.call(10, &produce(MODEST, 100)).throttle_time_ms, 0);
    let fetched = modest.call(12, &fetch(MODEST));
    let records = kafka::records(&fetched.responses[0].partitions[0]);
    assert_eq!((fetched.throttle_time_ms, records.len()), (0, 1));
    assert_eq!(
        wire(&broker, MODEST).publish(&Batch::of(MODEST, 0, ["m"])),
        1
    );
}

#[test]
fn a_team_cannot_take_all_the_producers_and_those_that_it_has_go_on() {
    let broker = start(Some("broker.max_producers"));
    let numbered = |team: &str, number: usize, sequence| {
        Batch::of(team, 0, ["m"]).idempotent(&format!("{team}-{number}"), 0, sequence)
    };
    let count = fill(&broker, |client, team, number| {
        client.try_publish(&numbered(team, number, 1)).map(drop)
    });
    assert_eq!(count, MOST_FOR_ONE);
    wire(&broker, GREEDY).publish(&numbered(GREEDY, count - 1, 2));
}

#[test]
fn a_team_cannot_take_all_the_connections_and_gets_back_those_that_it_closes() {
    let broker = start(Some("broker.max_connections"));
    let open = |count: usize| {
        eventually("connections to close", || {
            broker.metric("millrace_connections") == count as f64
        });
    };
    let is_served = |client: &mut Kafka| {
        let request = kafka::metadata(&[]);
        try_call(client, 12, &request).is_some()
    };
    open(0);
    let mut held = Vec::from_iter((0..MOST_FOR_ONE).map(|_| kafka(&broker, GREEDY)));
    assert!(held.iter_mut().all(is_served));
    assert!(!is_served(&mut kafka(&broker, GREEDY)));
    open(MOST_FOR_ONE);
    assert!(is_served(&mut kafka(&broker, MODEST)));
    held.pop();
    open(MOST_FOR_ONE - 1);
    assert!(is_served(&mut kafka(&broker, GREEDY)));
}

#[test]
fn a_team_cannot_take_all_the_topics_or_partitions_and_an_administrator_can_have_the_rest() {
    for limit in ["broker.max_topics", "broker.max_partitions"] {
        let broker = start(Some(limit));
        let own = |team| Acl::allow(team, AclOperation::All, ResourceType::Topic, team).prefixed();
        let root = connect(&broker, "root");
        root.add_acls(&[GREEDY, MODEST].map(own)).unwrap();
        let create = |client: &mut Client, team: &str, number: usize| {
            let line = format!("topic={team}-{number} partitions=1");
            ask(client, Command::CREATE, &line).map(drop)
        };
        // Two were there.
        assert_eq!(fill(&broker, create), MOST_FOR_ONE - 2, "{limit}");
        create(&mut wire(&broker, "root"), GREEDY, 99).unwrap();
    }
}

#[test]
fn a_team_cannot_take_all_the_groups_by_either_protocol() {
    let broker = start(Some("broker.max_groups"));
    let count = fill(&broker, |client, team, number| {
        let line = format!("topic={team} group={team}-{number}");
        ask(client, Command::REGISTER_GROUP, &line).map(drop)
    });
    assert_eq!(count, MOST_FOR_ONE);
    let positions = [position(GREEDY, 0, 0, -1, "")];
    assert_ne!(member(&broker, GREEDY, "new").commit_all(&positions), [0]);
    assert_ne!(member(&broker, GREEDY, "new").join_once().error_code, 0);
    let all = |kind| Acl::allow(GREEDY, AclOperation::All, kind, GREEDY).prefixed();
    let own = [ResourceType::Group, ResourceType::Topic].map(all);
    connect(&broker, "root").add_acls(&own).unwrap();
    let line = format!("topic={GREEDY} group={GREEDY}-new to=earliest");
    let reset = ask(&mut wire(&broker, GREEDY), Command::RESET_GROUP, &line);
    assert_mentions(&format!("{reset:?}"), &[RESERVE_KEY]);
    assert_eq!(refusals(&broker), 4.0);
}

/// A client of one of the team's groups. Its version joins in one step.
fn member(broker: &Broker, team: &str, group: &str) -> Member {
    let mut member = Member::new(broker, &format!("{team}-{group}")).at(3);
    member.kafka = kafka(broker, team);
    member
}

#[test]
fn a_team_cannot_take_all_the_room_for_members() {
    let broker = start(None);
    let join = |team, group: usize| {
        let mut member = member(&broker, team, &group.to_string());
        member.request.protocols = vec![protocol("range", vec![0; 500_000].into())];
        (member.join_once().error_code, member)
    };
    let joins = (0..100).map(|group| join(GREEDY, group));
    let members = Vec::from_iter(joins.take_while(|(code, _)| *code == 0));
    assert!(members.len() > 10 && refusals(&broker) == 1.0);
    assert_eq!(join(MODEST, 0).0, 0);
}

#[test]
fn a_team_cannot_take_all_the_room_for_commits() {
    let broker = start(None);
    wire(&broker, "root").create("wide", 200);
    let metadata = "m".repeat(4000);
    let positions = Vec::from_iter((0..200).map(|at| position("wide", at, 0, -1, &metadata)));
    let commit = |team, group: usize| {
        let codes = member(&broker, team, &format!("c{group}")).commit_all(&positions);
        codes.iter().all(|code| *code == 0)
    };
    let stored = (0..100).take_while(|group| commit(GREEDY, *group)).count();
    assert!(stored > 10 && refusals(&broker) == 1.0);
    assert!(commit(MODEST, 0));
}

#[test]
fn a_team_cannot_have_all_the_open_transactions() {
    let broker = start(Some("broker.max_transactions"));
    let count = fill(&broker, |client, team, number| {
        begin(client, &format!("{team}-{number}")).map(drop)
    });
    assert_eq!(count, MOST_FOR_ONE);
}

fn start_with_little_memory() -> Broker {
    let setup = start(None).stop().set("broker.memory", "64MiB");
    (setup.set("broker.max_dead_letter_topics_per_user", 10_000)).start()
}

/// With most of the memory in the greedy team's transactions, so that little else fills the rest.
fn start_crowded() -> Broker {
    let broker = start_with_little_memory();
    wire(&broker, "root").create("wide", WIDE);
    assert!((0..70).any(|number| !enlist(&broker, GREEDY, number, WIDE / 2)));
    broker
}

/// As [`fill`], for a limit that cannot be lowered. Many `connections` share their flushes.
fn flood(
    broker: &Broker,
    connections: usize,
    contents: &str,
    add: impl Fn(&mut Client, &str, usize) -> Result<(), WireError> + Sync,
) {
    std::thread::scope(|scope| {
        for first in 0..connections {
            let (mut client, add) = (wire(broker, GREEDY), &add);
            scope.spawn(move || {
                let mut numbers = (first..100_000).step_by(connections);
                let refusal = numbers.find_map(|number| add(&mut client, GREEDY, number).err());
                assert_mentions(&format!("{refusal:?}"), &[RESERVE_KEY, contents]);
            });
        }
    });
    add(&mut wire(broker, MODEST), MODEST, 0).unwrap();
}

#[test]
fn a_team_cannot_take_all_the_memory_for_transactional_ids() {
    flood(&start_crowded(), 32, "ids", |client, team, number| {
        let line = format!("transactional_id={team}-{number}-{}", "x".repeat(230));
        ask(client, Command::INIT_PRODUCER_ID, &line).map(drop)
    });
}

#[test]
fn a_team_cannot_take_all_the_room_for_half_messages() {
    flood(&start_crowded(), 32, "half", |client, team, number| {
        let (mut batch, mut request) = (BatchBuilder::new(), Vec::new());
        batch.push(1, None, Some(b"m"), &[]);
        RequestWriter::new(&mut request)
            .field("topic", team)
            .field("partition", 0)
            .field("id", number)
            .field("group", "g".repeat(255))
            .bytes("batch", &batch.finish());
        client.call(Command::PREPARE_HALF.0, request).map(drop)
    });
}

/// The fields of a filter that takes some 64 KB.
fn large_filter() -> String {
    format!("tags={0} where=a='{0}'", "x".repeat(4000))
}

#[test]
fn a_team_cannot_take_all_the_memory_for_queue_groups() {
    let broker = start_with_little_memory();
    flood(&broker, 1, "queue groups", |client, team, number| {
        let line = format!("topic={team} group={team}-{number} {}", large_filter());
        ask(client, Command::POP, &line).map(drop)
    });
    let line = format!("topic={GREEDY} group={GREEDY}-0 {}", large_filter());
    ask(&mut wire(&broker, GREEDY), Command::POP, &line).unwrap();
}

#[test]
fn a_team_cannot_take_all_the_topics_as_dead_letter_topics() {
    let count = fill(&start(Some("broker.max_topics")), |client, team, number| {
        let line = format!("topic={team} group={team}-{number}");
        ask(client, Command::POP, &line).map(drop)
    });
    assert_eq!(count, MOST_FOR_ONE - 2);
}

#[test]
fn a_team_cannot_have_all_the_waiting_pops() {
    let broker = start(Some("broker.max_queue_waiters"));
    let pop = |team, wait_ms| format!("topic={team} group={team} wait_ms={wait_ms}");
    let mut waiting = Vec::from_iter((0..LIMIT).map(|_| wire(&broker, GREEDY)));
    for client in &mut waiting {
        client.send(Command::POP.0, &pop(GREEDY, 300_000));
    }
    eventually("the last POPs to be refused", || {
        refusals(&broker) == (LIMIT - MOST_FOR_ONE) as f64
    });
    let wait = |team| ask(&mut wire(&broker, team), Command::POP, &pop(team, 200));
    wait(MODEST).unwrap();
    drop(waiting);
    eventually("room for a POP to wait", || wait(GREEDY).is_ok());
}

/// Whether a new transaction of the team can have so many partitions of the topic `wide`.
fn enlist(broker: &Broker, team: &str, number: usize, partitions: i32) -> bool {
    let (mut client, id) = (
        kafka(broker, team),
        kafka::text(&format!("{team}-w{number}")),
    );
    let init = InitProducerIdRequest::default()
        .with_transactional_id(Some(id.clone().into()))
        .with_transaction_timeout_ms(600_000);
    let producer = client.call(4, &init);
    let topic = AddPartitionsToTxnTopic::default()
        .with_name(kafka::name("wide"))
        .with_partitions((0..partitions).collect());
    let add = AddPartitionsToTxnRequest::default()
        .with_v3_and_below_transactional_id(id.into())
        .with_v3_and_below_producer_id(producer.producer_id)
        .with_v3_and_below_producer_epoch(producer.producer_epoch)
        .with_v3_and_below_topics(vec![topic]);
    let topics = client.call(3, &add).results_by_topic_v3_and_below;
    topics[0].results_by_partition[0].partition_error_code == 0
}

#[test]
fn a_team_cannot_take_all_the_room_for_partitions_in_transactions() {
    let broker = start(None);
    wire(&broker, "root").create("wide", WIDE);
    // The coordinator keeps those that their lane refuses, and 66 would fill it too.
    let taken = (0..70).filter(|number| enlist(&broker, GREEDY, *number, WIDE));
    let taken = taken.count();
    assert!(taken > 10 && refusals(&broker) == (70 - taken) as f64);
    assert!(enlist(&broker, MODEST, 0, WIDE));
}

/// Begins a Wire v2 transaction, and returns the fields that name it.
fn begin(client: &mut Client, id: &str) -> Result<String, WireError> {
    let line = format!("transactional_id={id} timeout_ms=3600000");
    let who = ask(client, Command::INIT_PRODUCER_ID, &line)?.split_off("OK ".len());
    ask(client, Command::BEGIN_TXN, &who).map(|_| who)
}

#[test]
fn a_team_cannot_take_all_the_room_for_offsets_in_transactions() {
    let broker = start(None)
        .stop()
        .set("broker.group_session_timeout", "5m")
        .start();
    wire(&broker, "root").create("wide", 1000);
    let offsets = Vec::from_iter((0..1000).map(|at| format!("P{at}:0"))).join(",");
    let members = [GREEDY, MODEST].map(|team| {
        let (mut client, group) = (wire(&broker, team), format!("topic=wide group={team}"));
        client.ok(Command::REGISTER_GROUP.0, &group);
        let joined = client.ok(Command::JOIN_GROUP.0, &format!("{group} member=m"));
        format!(
            "{group} member={} generation={}",
            &joined["member"], &joined["generation"]
        )
    });
    flood(&broker, 1, "open transactions", |client, team, number| {
        let who = begin(client, &format!("{team}-{number}"))?;
        let member = &members[usize::from(team == MODEST)];
        let line = format!("{who} {member} offsets={offsets}");
        ask(client, Command::SEND_OFFSETS_TO_TXN, &line).map(drop)
    });
}

#[test]
fn a_team_cannot_take_all_the_room_for_events_in_transactions() {
    let broker = start_crowded();
    wire(&broker, "root").create_with("events", 1, "event_sourcing=true");
    let producers = [GREEDY, MODEST].map(|team| begin(&mut wire(&broker, team), team).unwrap());
    flood(&broker, 1, "events", |client, team, number| {
        let (who, sequence) = (&producers[usize::from(team == MODEST)], number + 1);
        let event = format!("key={team}-{number} expected_version=1 seqNum={sequence} message=m");
        let line = format!("{who} topic=events {event}");
        ask(client, Command::TXN_APPEND_STREAM, &line).map(drop)
    });
}

#[test]
fn a_team_cannot_take_all_the_memory_for_the_settings_of_topics() {
    let broker = start_with_little_memory();
    let own = |team| Acl::allow(team, AclOperation::All, ResourceType::Topic, team).prefixed();
    (connect(&broker, "root").add_acls(&[GREEDY, MODEST].map(own))).unwrap();
    let readers = Vec::from_iter((0..800).map(|at| format!("u{at}"))).join(",");
    flood(&broker, 1, "bytes of topics", |client, team, number| {
        let policy =
            format!("auth_policy=acl read_acl={team}{number},{readers} write_acl={readers}");
        let line = format!("topic={team}-{number} partitions=1 {policy}");
        ask(client, Command::CREATE, &line).map(drop)
    });
}

#[test]
fn a_team_cannot_take_all_the_room_for_the_filters_of_groups() {
    flood(
        &start(None),
        4,
        "bytes of groups",
        |client, team, number| {
            let group = format!("topic={team} group={team}-{number}");
            ask(client, Command::REGISTER_GROUP, &group)?;
            let line = format!("{group} member=m {}", large_filter());
            ask(client, Command::JOIN_GROUP, &line).map(drop)
        },
    );
}
