//! What transactions show and take of a topic that is closed to the caller.

use kafka_protocol::messages::{DescribeTransactionsRequest, TransactionalId};
use millrace_wire::v2::Command;

use super::callers::{Caller, ROOT, closed};
use super::case::Case;
use super::sessions::DISCONNECTED;
use crate::security::listing;
use crate::support::kafka::text;

/// An open transaction of the permitted caller's, in a public and a closed topic.
struct Transaction {
    id: String,
    /// The fields that name its producer.
    who: String,
    topics: [String; 2],
}

impl Transaction {
    fn open(case: &Case) -> Self {
        let topics = [
            case.topic("public", listing("*", "*"), |_| ()),
            case.topic("secret", closed(), |_| ()),
        ];
        let (mut owner, id) = (case.wire(Some("_rwgt")), case.name("x"));
        let init = owner.ok(Command::INIT_PRODUCER_ID, &format!("transactional_id={id}"));
        let who = init.line.strip_prefix("OK ").unwrap().to_owned();
        owner.ok(Command::BEGIN_TXN, &who);
        for topic in &topics {
            let line = format!("{who} topic={topic} partition=0 seqNum=1 message=m");
            owner.ok(Command::TXN_PUBLISH, &line);
        }
        Self { id, who, topics }
    }

    fn visible_to(&self, caller: Caller) -> &[String] {
        match caller {
            Caller::Anonymous | Caller::Unpermitted => &[],
            Caller::Outsider => &self.topics[..1],
            Caller::Permitted | Caller::Administrator => &self.topics,
        }
    }
}

pub fn wire(case: &Case) {
    let transaction = Transaction::open(case);
    let user = match case.caller {
        Caller::Permitted => Some("_rwgt"),
        other => other.member(),
    };
    let (mut caller, secret) = (case.wire(user), &transaction.topics[1]);
    if let Some(user) = user {
        let described = case.client(user).describe_transaction(&transaction.id);
        let partitions = described.unwrap().partitions;
        let topics = Vec::from_iter(partitions.iter().map(|it| it.topic.to_string()));
        assert_eq!(topics, transaction.visible_to(case.caller));
    } else {
        let described = caller.ask(Command::DESCRIBE_TRANSACTION, &transaction.who);
        case.expect("a description", described, case.refusal());
    }

    // A listing by topic is authorized before the topic is looked up.
    let mut list = |topic: &str| caller.ask(Command::LIST_TRANSACTIONS, &format!("topic={topic}"));
    case.expect(secret, list(secret), case.refusal());
    if case.caller == Caller::Unpermitted {
        case.expect("absent", list("absent"), case.refusal());
    }

    let offsets = format!(
        "group={} member=m generation=1 offsets=P0:1",
        case.name("g")
    );
    let line = format!("{} topic={secret} {offsets}", transaction.who);
    let sent = caller.ask(Command::SEND_OFFSETS_TO_TXN, &line);
    match case.refusal() {
        Some(refusal) => _ = case.expect("offsets", sent, Some(refusal)),
        None if case.caller == Caller::Administrator => {
            assert_eq!(sent.unwrap_err().code, "NOT_AUTHORIZED_FOR_OPERATION");
        }
        None => assert_eq!(sent.unwrap_err().code, "group_not_found"),
    }
    if case.caller == Caller::Outsider || case.caller.is_admitted() {
        offsets_for_another_topic(case, &transaction.topics);
    }
}

/// The refusal names the topic that the group reads, unless that is closed to the caller.
fn offsets_for_another_topic(case: &Case, [public, secret]: &[String; 2]) {
    let group = case.name("reader");
    let register = format!("group={group} topic={secret}");
    case.wire(Some(ROOT)).ok(Command::REGISTER_GROUP, &register);
    let mut caller = case.wire(case.caller.member());
    let begin = format!("transactional_id={} begin=true", case.name("own"));
    let begun = caller.ok(Command::INIT_PRODUCER_ID, &begin).line;
    let who = begun.strip_prefix("OK ").unwrap();
    let line = format!("{who} topic={public} group={group} member=m generation=1 offsets=P0:1");
    let refused = caller.error(Command::SEND_OFFSETS_TO_TXN, &line);
    if case.caller.is_admitted() {
        assert_eq!(refused.fields["expected"], *secret, "{refused:?}");
    } else {
        assert!(!format!("{refused:?}").contains(secret), "{refused:?}");
        case.expect("offsets", Err::<(), _>(refused), case.refusal());
    }
}

/// ListTransactions names no topic, and TxnOffsetCommit is in the table of permissions.
pub fn kafka(case: &Case) {
    let transaction = Transaction::open(case);
    let ids = vec![TransactionalId(text(&transaction.id))];
    let request = DescribeTransactionsRequest::default().with_transactional_ids(ids);
    let reply = case.kafka(case.caller.member()).call(0, &request);
    if case.caller == Caller::Anonymous {
        return assert_eq!(reply.unwrap_err(), DISCONNECTED);
    }
    let state = reply.unwrap().transaction_states.remove(0);
    let topics = Vec::from_iter(state.topics.iter().map(|it| it.topic.to_string()));
    assert_eq!(topics, transaction.visible_to(case.caller));
}
