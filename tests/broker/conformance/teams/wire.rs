//! Blue's tries over Wire v2.

use std::collections::BTreeSet;

use millrace_client::{FindOptions, TransactionConfig};
use millrace_model::batch::{self, BatchBuilder};
use millrace_wire::v2::extension::PublishRecords;
use millrace_wire::v2::{Acks, Command, Producer, RequestWriter};

use super::super::deployment::Deployment;
use super::super::permissions::{command, payload, wire_rows};
use super::super::sessions::WireSession;
use super::{BLUE, MARK, Names, OWN, SHARED, Team, assert_tells_nothing, intrusions};
use crate::support::kafka;
use crate::support::payload::request_line;

/// Commands, and their fields. `{t}`, `{c}`, `{g}` and `{x}` stand for the four [`Names`].
#[rustfmt::skip]
const NAMING: &[(&str, &str)] = &[
    ("DESCRIBE_TOPIC LOCATE_TOPIC METADATA DESCRIBE LIST_OFFSETS LIST_TRANSACTIONS", "topic={t}"),
    ("BROWSE_MESSAGES FETCH_RECORDS FIND_RECORDS CHECK_EPOCH", "topic={t} partition=0 from_offset=0 offset=0 epoch=0 key=k"),
    ("PUBLISH PUBLISH_RECORDS SCHEDULE_RECORDS", "topic={t} partition=0 message=m producerId=p seqNum=1 epoch=0"),
    ("READ_STREAM READ_SNAPSHOT STREAM_VERSION READ_STREAM_HISTORY APPEND_STREAM SAVE_SNAPSHOT \
      AGGREGATE_REPLAY_PROOF AGGREGATE_EVENT_RANGE_READ",
        "topic={t} key=k match_id=k version=1 from_version=1 to_version=1 message=m"),
    ("DELETE TRUNCATE TRUNCATE_INSTANCE", "topic={c} expected_revision=1 expected_instance=i"),
    ("ALTER_TOPIC_CONFIG ALTER_TOPIC CREATE_TOPIC CREATE", "topic={c} partitions=2 min_in_sync_replicas=1"),
    ("FIND_COORDINATOR GROUP_STATUS DESCRIBE_GROUP SET_GROUP_FILTER DELETE_GROUP", "group={g}"),
    ("CONSUME STREAM FETCH_OFFSET", "topic={t} partition=0 offset=0 group={g} member=m"),
    ("HEARTBEAT JOIN_GROUP SYNC_GROUP LEAVE_GROUP COMMIT_OFFSET BATCH_COMMIT",
        "topic={t} group={g} member=m generation=1 partition=0 offset=0 offsets=P0:0"),
    ("RESET_GROUP REDRIVE REGISTER_GROUP POP CONFIGURE_QUEUE", "topic={t} group={g} to=earliest"),
    ("FIND_COORDINATOR INIT_PRODUCER_ID TXN_STATUS DESCRIBE_TRANSACTION", "transactional_id={x}"),
    ("BEGIN_TXN END_TXN", "transactional_id={x} producerId=1 epoch=0 result=abort"),
    ("TXN_PUBLISH TXN_APPEND_STREAM TXN_PUBLISH_RECORDS",
        "transactional_id={x} producerId=1 epoch=0 topic={t} partition=0 seqNum=1 key=k version=1 message=m"),
    ("SEND_OFFSETS_TO_TXN", "transactional_id={x} producerId=1 epoch=0 topic={t} group={g} member=m generation=1 offsets=P0:0"),
    ("PREPARE_HALF", "topic={t} group={x}"),
    ("POLL_CHECKS", "group={x}"),
];
const LISTING: &str = "LIST LIST_GROUPS LIST_TRANSACTIONS LIST_HALVES LIST_NODES";
/// Those that [`through_handles`] sends.
const WITH_HANDLES: &str =
    "ACK NACK NACK_DELAYED DEAD_LETTER EXTEND TXN_ACK RECALL SETTLE_HALF SET_TOKEN";

fn records_in_transaction(topic: &str, id: &str, (producer, epoch): (i64, i64)) -> Vec<u8> {
    let (mut out, mut records) = (Vec::new(), kafka::batch(&["m"]));
    batch::set_transactional(&mut records, producer, 0);
    let producer = Producer {
        id,
        epoch,
        sequence: 2,
    };
    let request = PublishRecords {
        topic,
        partition: 0,
        acks: Acks::All,
        idempotent: true,
        producer,
        batch: &records,
    };
    request.encode(&mut out);
    out
}

fn fill(command: Command, template: &str, names: Names) -> Vec<u8> {
    let topic = match command {
        Command::TXN_APPEND_STREAM if names.topic == OWN.topic => "blue.events",
        _ => names.topic,
    };
    let line = (template.replace("{t}", topic))
        .replace("{c}", names.changed_topic)
        .replace("{g}", names.group)
        .replace("{x}", names.id);
    match command {
        Command::TXN_PUBLISH_RECORDS => records_in_transaction(names.topic, names.id, (1, 0)),
        Command::PREPARE_HALF => {
            let (mut batch, mut request) = (BatchBuilder::new(), Vec::new());
            batch.push(1, None, Some(b"m"), &[]);
            RequestWriter::new(&mut request)
                .field("topic", names.topic)
                .field("partition", 0)
                .field("id", 7)
                .field("group", names.id)
                .bytes("batch", &batch.finish());
            request
        }
        _ => payload(command, names.topic, &line),
    }
}

fn reply(blue: &mut WireSession, command: Command, payload: Vec<u8>) -> String {
    match blue.call(command, payload) {
        Ok(reply) => String::from_utf8_lossy(&reply).into(),
        Err(error) => format!("{error:?}"),
    }
}

fn is_refusal(reply: &str) -> bool {
    reply.contains("NOT_AUTHORIZED_FOR")
}

pub fn intrude(deployment: &Deployment, red: &Team, blue: &Team) {
    let connect = || WireSession::new(deployment, Some(BLUE));
    let mut session = connect();
    let mut tried = BTreeSet::from_iter(WITH_HANDLES.split(' ').map(command).map(|it| it.0));
    for (names, template) in NAMING {
        for command in names.split_whitespace().map(command) {
            // On a connection of its own, which STREAM takes over.
            let own = reply(&mut connect(), command, fill(command, template, OWN));
            let mut ask = |names| reply(&mut session, command, fill(command, template, names));
            assert!(!is_refusal(&own) && !own.contains(MARK), "{command}: {own}");
            for (name, names, absent) in intrusions() {
                if fill(command, template, names) != fill(command, template, OWN) {
                    let reply = ask(names);
                    assert!(is_refusal(&reply), "{command} with {name}: {reply}");
                    assert_tells_nothing(&command.to_string(), name, &reply, &ask(absent));
                    tried.insert(command.0);
                }
            }
        }
    }
    for command in LISTING.split(' ').map(command) {
        let listed = reply(&mut session, command, request_line("all=true"));
        assert!(!listed.contains(MARK), "{command}: {listed}");
        assert!(
            listed.contains("blue.") || command == Command::LIST_NODES,
            "{listed}"
        );
        tried.insert(command.0);
    }
    // All the rest need no login, or are for operators or brokers.
    for row in wire_rows().filter(|row| !tried.contains(&row.command.0) && row.needs != "-") {
        let reply = reply(&mut session, row.command, request_line(&red.transaction()));
        let is_refused = is_refusal(&reply) || reply.contains("internal_command_unauthorized");
        assert!(
            is_refused && ["a", "!"].contains(&row.needs),
            "{}: {reply}",
            row.command
        );
    }
    through_handles(red, blue);
    through_the_shared_topic(&mut session, red, blue);
}

fn through_handles(red: &Team, blue: &Team) {
    let client = &blue.client;
    let mut producer = client
        .transactional_producer("blue.acks", TransactionConfig::default())
        .unwrap();
    let mut results = vec![
        client.recall(&red.timer).map(drop),
        client.commit_half(&red.half).map(drop),
        client.roll_back_half(&red.half),
        client.set_user_token(red.name, "blue's"),
    ];
    for lease in [red.lease, red.shared_lease] {
        let mut transaction = producer.begin().unwrap();
        let refusals = [
            client.ack(&[lease]),
            client.nack(&[lease]),
            client.nack_delayed(&[lease], std::time::Duration::ZERO),
            client.dead_letter(&[lease]),
            client
                .extend(lease, std::time::Duration::from_secs(9))
                .map(drop),
            (transaction.ack(&[lease])).and_then(|()| transaction.commit().map(drop)),
        ];
        assert!(!format!("{refusals:?}").contains(MARK), "{refusals:?}");
        results.extend(refusals);
    }
    for (at, result) in results.into_iter().enumerate() {
        assert!(is_refusal(&format!("{result:?}")), "{at}: {result:?}");
    }
}

fn through_the_shared_topic(session: &mut WireSession, red: &Team, blue: &Team) {
    let found = blue.client.find(SHARED, b"k", &FindOptions::default());
    let open = blue.client.transactions_on(SHARED);
    for shown in [
        format!("{:?}", found.unwrap()),
        format!("{:?}", open.unwrap()),
    ] {
        assert!(shown.contains("blue.") && !shown.contains(MARK), "{shown}");
    }
    let join = records_in_transaction(SHARED, "blue.id", red.producer);
    let mut tries = vec![(Command::TXN_PUBLISH_RECORDS, join)];
    // Neither a pattern nor a dead-letter topic's name reaches beyond blue's prefix.
    for (command, line) in [
        (Command::REGISTER_GROUP, "group=blue.wide pattern=red.t*"),
        (
            Command::REGISTER_GROUP,
            "group=blue.wide pattern=red.nothing*",
        ),
        (
            Command::REGISTER_GROUP,
            "group=blue.wide topics=blue.topic,red.absent",
        ),
        (
            Command::CONFIGURE_QUEUE,
            "group=blue.queue topic=blue.topic dead_letter_topic=red.new",
        ),
        (
            Command::BROWSE_MESSAGES,
            "topic=red.queue.common.dlq partition=0 from_offset=0",
        ),
    ] {
        tries.push((command, request_line(line)));
    }
    for (command, payload) in tries {
        let reply = reply(session, command, payload);
        assert!(is_refusal(&reply), "{command}: {reply}");
    }
}
