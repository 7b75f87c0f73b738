//! What transactions show of a topic that is closed to the caller.

use kafka_protocol::messages::{DescribeTransactionsRequest, TransactionalId};
use millrace_wire::v2::Command;

use super::{connect, kafka, listing, log_in, token_of, with_users};
use crate::support::kafka::text;
use crate::support::{Broker, Client, Setup};

/// `ann` has an open transaction `x` in `public` and in `secret`, which only she may use. Returns
/// the fields that name it.
fn open_transaction() -> (Broker, String) {
    let rights = "topic.read,topic.write,group,transaction";
    let users = [
        ("root", "*"),
        ("ann", rights),
        ("bob", rights),
        ("eve", "group,transaction"),
    ];
    let broker = with_users(Setup::new(), &users).start();
    let root = connect(&broker, "root");
    root.create_topic("public", listing("*", "*")).unwrap();
    root.create_topic("secret", listing("ann", "ann")).unwrap();
    let mut ann = wire(&broker, "ann");
    let init = ann.ok(Command::INIT_PRODUCER_ID.0, "transactional_id=x");
    let who = format!(
        "transactional_id=x producerId={} epoch={}",
        &init["producerId"], &init["epoch"]
    );
    ann.ok(Command::BEGIN_TXN.0, &who);
    for topic in ["public", "secret"] {
        let line = format!("{who} topic={topic} partition=0 seqNum=1 message=m");
        ann.ok(Command::TXN_PUBLISH.0, &line);
    }
    (broker, who)
}

fn wire(broker: &Broker, user: &str) -> Client {
    log_in(broker.client(), user)
}

/// The error code of a request that must fail.
fn refusal(broker: &Broker, user: &str, command: Command, line: &str) -> String {
    let mut client = wire(broker, user);
    client.send(command.0, line);
    client.receive().outcome().unwrap_err().code
}

#[test]
fn descriptions_omit_closed_topics() {
    let (broker, _) = open_transaction();
    let both = ["public", "secret"];
    for (user, expected) in [
        ("root", &both[..]),
        ("ann", &both),
        ("bob", &both[..1]),
        ("eve", &[]),
    ] {
        let described = connect(&broker, user).describe_transaction("x").unwrap();
        let topics = Vec::from_iter(described.partitions.iter().map(|it| &*it.topic));
        assert_eq!(topics, expected, "{user} over Wire v2");

        let mut client = broker.kafka();
        assert_eq!(kafka::log_in(&mut client, user, &token_of(user)), 0);
        let ids = vec![TransactionalId(text("x"))];
        let reply = client.call(
            0,
            &DescribeTransactionsRequest::default().with_transactional_ids(ids),
        );
        let state = &reply.transaction_states[0];
        let topics = Vec::from_iter(state.topics.iter().map(|it| it.topic.as_str()));
        assert_eq!(
            (state.error_code, &*topics),
            (0, expected),
            "{user} over Kafka"
        );
    }
}

#[test]
fn a_listing_by_topic_is_authorized_before_the_topic_is_looked_up() {
    let (broker, _) = open_transaction();
    let list = |user, line| refusal(&broker, user, Command::LIST_TRANSACTIONS, line);
    assert_eq!(list("bob", "topic=secret"), "NOT_AUTHORIZED_FOR_TOPIC");
    for line in ["topic=secret", "topic=absent"] {
        assert_eq!(list("eve", line), "NOT_AUTHORIZED_FOR_OPERATION");
    }
}

#[test]
fn sending_offsets_needs_the_right_to_read_their_topic() {
    let (broker, who) = open_transaction();
    let line = format!("{who} topic=secret group=g member=m generation=1 offsets=P0:1");
    let send = |user| refusal(&broker, user, Command::SEND_OFFSETS_TO_TXN, &line);
    assert_eq!(send("eve"), "NOT_AUTHORIZED_FOR_OPERATION");
    assert_eq!(send("bob"), "NOT_AUTHORIZED_FOR_TOPIC");
    assert_eq!(send("ann"), "group_not_found");
}
