//! A topic's policy has no way round it, and losing a right ends what was under way.

use std::time::Duration;

use millrace_client::blocking::Client;
use millrace_client::{
    FindOptions, HalfConfig, PopOptions, ProducerConfig, QueueOptions, Record, TopicOptions,
    TransactionConfig, UserOptions,
};
use millrace_wire::v2::Command;

use super::{assert_refused, connect, listing, log_in, send, start, token_of};
use crate::support::{Broker, eventually};

const UNLISTED: &str = "NOT_AUTHORIZED_FOR_TOPIC";
const RIGHTS: [&str; 4] = ["topic.read", "topic.write", "group", "transaction"];

/// The topic `t`, which `root` and `ann` may use, and `eve` may not.
fn stage() -> (Broker, [Client; 3]) {
    let broker = start();
    let root = connect(&broker, "root");
    for name in ["ann", "eve"] {
        root.add_user(name, &token_of(name), &UserOptions::permitting(RIGHTS))
            .unwrap();
    }
    root.create_topic("t", listing("root,ann", "root,ann"))
        .unwrap();
    let clients = [root, connect(&broker, "ann"), connect(&broker, "eve")];
    (broker, clients)
}

#[test]
fn receipts_dead_letters_and_searches_obey_the_topic() {
    let (_broker, [root, ann, eve]) = stage();
    let mut once = QueueOptions::default();
    once.attempts = Some(1);
    root.configure_queue("t", "g", &once).unwrap();
    send(&ann, "t", Record::new("private").key("k")).unwrap();
    let receipts = [ann.pop("t", "g", &PopOptions::default()).unwrap()[0].receipt];
    assert_refused(eve.ack(&receipts), UNLISTED);
    assert_refused(eve.nack(&receipts), UNLISTED);
    assert_refused(eve.extend(receipts[0], Duration::from_secs(9)), UNLISTED);
    let mut producer = eve
        .transactional_producer("x", TransactionConfig::default())
        .unwrap();
    let mut transaction = producer.begin().unwrap();
    assert_refused(
        transaction
            .ack(&receipts)
            .and_then(|()| transaction.commit()),
        UNLISTED,
    );
    assert_refused(eve.find("t", b"k", &FindOptions::default()), UNLISTED);

    ann.nack(&receipts).unwrap();
    eventually("the dead letter", || {
        ann.browse("t.g.dlq", 0, 0, 1)
            .is_ok_and(|page| page.records.len() == 1)
    });
    assert_refused(eve.browse("t.g.dlq", 0, 0, 1), UNLISTED);
    assert_refused(eve.find("t.g.dlq", b"k", &FindOptions::default()), UNLISTED);
    assert_refused(
        send(&eve, "t.g.dlq", Record::new("to be redriven")),
        UNLISTED,
    );
    assert_eq!(eve.list_topics().unwrap(), [""; 0]);
    root.delete_group("g").unwrap();
    root.delete_topic("t").unwrap();
    assert_refused(eve.browse("t.g.dlq", 0, 0, 1), UNLISTED);
}

#[test]
fn transactions_timers_and_half_messages_obey_the_topic() {
    let (_broker, [_, ann, eve]) = stage();
    let mut producer = eve
        .transactional_producer("x", TransactionConfig::default())
        .unwrap();
    let mut transaction = producer.begin().unwrap();
    let sent = transaction.send("t", Record::new("m"));
    assert_refused(sent.and_then(|()| transaction.commit()), UNLISTED);

    let later = Record::new("m").delay(Duration::from_secs(3600));
    let producer = ann.producer(ProducerConfig::default()).unwrap();
    let timer = producer
        .send("t", later)
        .unwrap()
        .wait()
        .unwrap()
        .timer
        .unwrap();
    assert_refused(eve.recall(&timer), UNLISTED);
    assert!(ann.recall(&timer).unwrap());

    let half = ann
        .prepare_half("t", Record::new("m"), &HalfConfig::new("shop"))
        .unwrap();
    assert_refused(eve.commit_half(&half), UNLISTED);
    assert_refused(eve.roll_back_half(&half), UNLISTED);
    assert_eq!(eve.list_halves(None, false).unwrap().len(), 0);
    assert_eq!(ann.commit_half(&half).unwrap(), 0);
}

#[test]
fn a_user_who_may_only_write_can_publish() {
    let (broker, [root, ..]) = stage();
    root.alter_user("ann", &UserOptions::permitting(["topic.write"]))
        .unwrap();
    send(&connect(&broker, "ann"), "t", Record::new("m")).unwrap();
}

#[test]
fn a_lost_right_ends_streams_and_waiting_polls() {
    let revocations: [fn(&Client); 4] = [
        |root| {
            drop(
                root.alter_topic("t", TopicOptions::new().set("read_acl", "root"))
                    .unwrap(),
            )
        },
        |root| {
            root.alter_user("ann", &UserOptions::permitting(["group"]))
                .unwrap()
        },
        |root| {
            root.alter_user("ann", &UserOptions::permitting(["topic.read"]))
                .unwrap()
        },
        |root| root.remove_user("ann").unwrap(),
    ];
    let codes = [
        UNLISTED,
        "NOT_AUTHORIZED_FOR_OPERATION",
        "NOT_AUTHORIZED_FOR_OPERATION",
        "authentication_required",
    ];
    for (revoke, code) in revocations.into_iter().zip(codes) {
        let (broker, [root, ..]) = stage();
        let open = || log_in(broker.client(), "ann");
        let mut streamer = open();
        streamer.open_stream("topic=t partition=0 offset=0 group=s");
        let polls = [(Command::CONSUME, "c"), (Command::POP, "q")].map(|(command, group)| {
            let mut client = open();
            let line = format!("topic=t group={group} partition=0 offset=0 member=m wait_ms=30000");
            client.send(command.0, &line);
            client
        });
        eventually("the POP to wait", || {
            broker.metric("millrace_queue_waiters") == 1.0
        });
        revoke(&root);
        for mut poll in polls {
            assert_eq!(poll.receive().outcome().unwrap_err().code, code);
        }
        assert!(streamer.stream_end().contains("reason=error"));
    }
}

#[test]
fn credentials_that_an_sdk_appends_to_a_message_are_not_stored() {
    let (broker, [root, ..]) = stage();
    let mut ann = log_in(broker.client(), "ann");
    let init = ann.ok(Command::INIT_PRODUCER_ID.0, "transactional_id=x");
    let (id, epoch) = (&init["producerId"], &init["epoch"]);
    let who = format!("transactional_id=x producerId={id} epoch={epoch}");
    ann.ok(Command::BEGIN_TXN.0, &who);
    let message = format!("paid principal=ann auth_token={}", token_of("ann"));
    let mut fields = Vec::from_iter(who.split(' ').filter_map(|word| word.split_once('=')));
    fields.extend([
        ("topic", "t"),
        ("partition", "0"),
        ("seqNum", "1"),
        ("message", &*message),
    ]);
    ann.call(
        Command::TXN_PUBLISH.0,
        crate::support::payload::request(&[], &fields),
    )
    .unwrap();
    ann.ok(Command::END_TXN.0, &format!("{who} result=commit"));
    let page = root.browse("t", 0, 0, 1).unwrap();
    assert_eq!(page.records[0].value.as_deref(), Some(&b"paid"[..]));
}

#[test]
fn a_request_that_waits_behind_a_poll_cannot_restore_a_lost_right() {
    let (broker, [root, ..]) = stage();
    root.alter_user("ann", &UserOptions::permitting(["*"]))
        .unwrap();
    let mut ann = log_in(broker.client(), "ann");
    ann.send(Command::POP.0, "topic=t group=q wait_ms=300000");
    ann.send(
        Command::CHANGE_USER.0,
        "action=alter name=ann permissions=*",
    );
    eventually("the POP to wait", || {
        broker.metric("millrace_queue_waiters") == 1.0
    });
    root.alter_user("ann", &UserOptions::permitting(["group"]))
        .unwrap();
    for _ in 0..2 {
        assert_eq!(
            ann.receive().outcome().unwrap_err().code,
            "NOT_AUTHORIZED_FOR_OPERATION"
        );
    }
}

#[test]
fn a_queue_does_not_name_a_dead_letter_topic_that_is_closed_to_the_caller() {
    let (_broker, [root, ann, _]) = stage();
    ann.pop("t", "q", &PopOptions::default()).unwrap();
    let shown = |client: &Client| {
        client
            .describe_group("q")
            .unwrap()
            .queues
            .remove(0)
            .dead_letter_topic
    };
    let name = shown(&ann);
    let closed = TopicOptions::new()
        .set("read_acl", "root")
        .set("write_acl", "root");
    root.alter_topic(&name, closed).unwrap();
    assert_eq!([shown(&root), shown(&ann)], [name, "*".into()]);
}

#[test]
fn offsets_sent_to_a_transaction_need_the_right_to_every_topic_of_the_group() {
    let (broker, [root, ..]) = stage();
    root.create_topic("u", listing("ann", "ann")).unwrap();
    let mut ann = log_in(broker.client(), "ann");
    ann.ok(Command::REGISTER_GROUP.0, "group=g topics=t,u");
    let joined = ann.ok(Command::JOIN_GROUP.0, "group=g member=m");
    let begun = ann.ok(Command::INIT_PRODUCER_ID.0, "transactional_id=x begin=true");
    let line = format!(
        "transactional_id=x producerId={} epoch={} group=g topic=t member={} generation={} offsets=P0:0",
        &begun["producerId"], &begun["epoch"], &joined["member"], &joined["generation"]
    );
    ann.ok(Command::SEND_OFFSETS_TO_TXN.0, &line);
    root.alter_topic("u", TopicOptions::new().set("read_acl", "root"))
        .unwrap();
    assert_eq!(
        ann.error(Command::SEND_OFFSETS_TO_TXN.0, &line).code,
        UNLISTED
    );
}
