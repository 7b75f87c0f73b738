//! The rules, where RocketMQ's requests need steps of their own.

use std::time::Duration;

use millrace_client::{HalfConfig, PopOptions, Record, TopicOptions, blocking};
use prost::Message as _;

use super::super::callers::{Caller, ROOT, add_user, closed};
use super::super::case::{Case, Code};
use super::super::deployment::{DEAD_LETTER_TOPICS_KEY, OPEN, Protocol, SECRET};
use super::super::reads::{self, THROTTLES};
use super::super::teams::Names;
use super::rows::{self, HELD, Handles, pull, receive, request, rows, send, send_back};
use super::session::{Request, Session};
use crate::rocketmq::client::{field, messages, position_of};
use crate::rocketmq::grpc_client::{self as grpc, MessageType};
use crate::rocketmq::signing::secret_of;
use crate::support::{assert_mentions, eventually};

/// Gives `topic` a message, a lease, a half message and a timer. `session` is a remoting one.
pub fn make_handles(client: &blocking::Client, session: &mut Session, topic: &str) -> Handles {
    let sent = session.ok(send(310, topic, b"m", &[])).reply;
    let timer = session.ok(send(310, topic, b"m", &[("TIMER_DELAY_SEC", "1000")]));
    let mut pop = PopOptions::default();
    (pop.invisible, pop.wait) = (Duration::from_secs(3600), Duration::from_secs(30));
    let leases = client.pop(topic, topic, &pop).unwrap();
    let half = client.prepare_half(topic, Record::new("m"), &HalfConfig::new(topic));
    let half = half.unwrap();
    Handles {
        position: position_of(&sent),
        receipt: leases[0].receipt.to_string(),
        half_id: half.id,
        transaction_id: half.to_string(),
        recall_handle: field(&timer.reply, "recallHandle"),
    }
}

fn as_root(case: &Case) -> Session {
    Session::open(case.deployment.nodes()[0], Protocol::RocketMq, Some(ROOT))
}

/// Through the node that clients come to, which makes the check.
pub fn permissions(case: &Case) {
    let topic = &case.topic("closed", closed(), |_| ());
    let handles = make_handles(case.root(), &mut as_root(case), topic);
    let names = Names {
        topic,
        changed_topic: &case.name("changed"),
        group: &case.name("g"),
        id: &case.name("x"),
    };
    let mut wrong = Vec::new();
    for row in rows(case.protocol, names, &handles) {
        let (users, is_denied) = match case.caller {
            Caller::Outsider if !row.obeys_policy => continue,
            Caller::Unpermitted => (case.caller.users(row.demands), true),
            caller => (caller.users(row.needs), !caller.is_admitted()),
        };
        for user in users {
            let answer = case.rocketmq(user.as_deref()).call(row.request.clone());
            if answer.is_denial() != is_denied {
                wrong.push(format!(
                    "{} as {user:?}: {}",
                    row.request.kind(),
                    answer.text
                ));
            }
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

/// What is special about a message that is sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sent {
    Plain,
    Batch,
    Timer,
    Half,
}

/// Sends a message with request `code` or over gRPC. A half message is left undecided, and the
/// request that commits it is returned.
pub fn start_write(
    session: &mut Session,
    (code, sent): (i32, Sent),
    topic: &str,
    (key, value): (&str, &str),
) -> Result<Option<Request>, Code> {
    if let Session::Grpc(_) = session {
        let (kind, count) = match sent {
            Sent::Plain => (MessageType::Normal, 1),
            Sent::Batch => (MessageType::Normal, 2),
            Sent::Timer => (MessageType::Delay, 1),
            Sent::Half => (MessageType::Transaction, 1),
        };
        let messages = vec![rows::message(topic, value.as_bytes(), key, kind); count];
        let request = Request::grpc("SendMessage", grpc::sending(&messages));
        let reply = grpc::SendMessageResponse::decode(session.call(request).outcome()?.body);
        let id = reply.unwrap().entries.remove(0).transaction_id;
        return Ok((sent == Sent::Half).then(|| rows::end_transaction(topic, &id)));
    }
    let mut properties = vec![("KEYS", key)];
    properties.extend(match sent {
        Sent::Plain | Sent::Batch => &[][..],
        Sent::Timer => &[("TIMER_DELAY_MS", "1")],
        Sent::Half => &[("TRAN_MSG", "true"), ("PGROUP", "writers")],
    });
    let reply = session.call(send(code, topic, value.as_bytes(), &properties));
    let reply = reply.outcome()?.reply;
    let end = || rows::end_half(position_of(&reply), field(&reply, "queueOffset")).into();
    Ok((sent == Sent::Half).then(end))
}

/// Each request that returns records, and what it needs.
pub const READS: [(&str, &str); 6] = [
    ("11", "rg"),
    ("361", "rg"),
    ("200050", "rg"),
    ("12", "r"),
    ("33", "r"),
    ("ReceiveMessage", "rg"),
];

pub fn read_quota(case: &Case) {
    let is_grpc = case.protocol == Protocol::RocketMqGrpc;
    for (kind, needs) in READS {
        if kind.parse::<i32>().is_ok() == is_grpc {
            continue;
        }
        let (topic, group) = (&reads::topic(case, kind, false), &case.name(kind));
        let request: Request = match kind {
            "11" | "361" => pull(kind.parse().unwrap(), topic, group).into(),
            "12" => rows::search(topic).into(),
            "33" => {
                // A later message is in the same partition, and a read would use up the quota.
                let later = as_root(case).ok(send(310, topic, b"m", &[])).reply;
                rows::view(position_of(&later) >> rows::OFFSET_BITS << rows::OFFSET_BITS).into()
            }
            _ => {
                let options = millrace_client::QueueOptions::default();
                case.root().configure_queue(topic, group, &options).unwrap();
                receive(case.protocol, topic, group)
            }
        };
        // Each node answers a search only for the partitions that it leads.
        let mut nodes = case.deployment.nodes();
        nodes.truncate(if kind == "12" { usize::MAX } else { 1 });
        let (user, before) = (case.caller.user(needs), case.deployment.metric(THROTTLES));
        let mut answers = nodes.iter().map(|node| {
            let mut session = Session::open(node, case.protocol, user.as_deref());
            (session.call(request.clone()), session)
        });
        let (answer, mut session) = answers.find(|(answer, _)| answer.code != 22).unwrap();
        if let Some(answer) = case.expect(kind, answer.outcome(), case.refusal()) {
            assert!(answer.text.len() > 50_000, "{kind}");
            let _unanswered = session.start(request.clone());
            eventually(&format!("a second {kind} to wait"), || {
                if let Session::Grpc(client) = &mut session {
                    client.pump();
                }
                case.deployment.metric(THROTTLES) > before
            });
        }
    }
}

/// A group that reads a closed topic and an open one, with the connection that keeps it in being.
fn group_of_both(case: &Case) -> (String, Session) {
    let (group, mut root) = (case.name("g"), as_root(case));
    for topic in [OPEN, SECRET] {
        let commit = format!("topic={topic} consumerGroup={group} queueId=0 commitOffset=0");
        root.ok(request(15, &commit));
    }
    root.ok(rows::heartbeat(&group, SECRET));
    (group, root)
}

/// Asserts that the answer to `request` names the closed topic only for those whom it lets in.
fn assert_left_out(case: &Case, request: impl Into<Request>) {
    let answer = case.rocketmq(case.caller.member()).call(request);
    assert_eq!(
        answer.is_denial(),
        case.caller == Caller::Anonymous,
        "{answer:?}"
    );
    assert_eq!(
        answer.text.contains(SECRET),
        case.caller.is_admitted(),
        "{answer:?}"
    );
}

pub fn commits(case: &Case) {
    let group = case.name("g");
    let commit = format!("topic={SECRET} consumerGroup={group} queueId=0 commitOffset=0");
    let answer = case
        .rocketmq(case.caller.member())
        .call(request(15, &commit));
    case.expect("15", answer.outcome(), case.refusal());
    let is_stored = case.root().list_groups().unwrap().contains(&group);
    assert_eq!(is_stored, case.caller.is_admitted());
}

pub fn queue_groups(case: &Case) {
    let (topic, group) = (&case.topic("t", closed(), |_| ()), case.name("g"));
    as_root(case).call(receive(Protocol::RocketMq, topic, &group));
    let is_listed = || case.root().list_groups().unwrap().contains(&group);
    assert!(is_listed());
    let delete = request(207, &format!("groupName={group} cleanOffset=true"));
    let answer = case.rocketmq(case.caller.member()).call(delete);
    let is_administrator = case.caller == Caller::Administrator;
    assert_eq!(answer.is_denial(), !is_administrator, "{answer:?}");
    assert_eq!(is_listed(), !is_administrator);
}

pub fn offsets(case: &Case) {
    let (group, _member) = group_of_both(case);
    let read = request(
        14,
        &format!("topic={SECRET} consumerGroup={group} queueId=0"),
    );
    let answer = case.rocketmq(case.caller.member()).call(read);
    case.expect("14", answer.outcome(), case.refusal());
    assert_left_out(case, request(208, &format!("consumerGroup={group}")));
}

pub fn description(case: &Case) {
    let (group, _member) = group_of_both(case);
    assert_left_out(case, request(203, &format!("consumerGroup={group}")));
}

pub fn hidden_topics(case: &Case) {
    if case.protocol == Protocol::RocketMq {
        assert_left_out(case, request(206, ""));
    }
    if case.caller == Caller::Unpermitted {
        let [closed, absent] = [SECRET, "t-absent"].map(|topic| {
            let route = grpc::QueryRouteRequest {
                topic: Some(topic.into()),
            };
            let request = match case.protocol {
                Protocol::RocketMq => request(105, &format!("topic={topic}")).into(),
                _ => Request::grpc("QueryRoute", route),
            };
            let answer = case.rocketmq(case.caller.member()).call(request);
            assert!(answer.is_denial());
            answer.text.replace(topic, "")
        });
        assert_eq!(closed, absent);
    }
}

/// The owner has every permission but `admin`, and so the permitted caller is another user.
pub fn half_messages(case: &Case) {
    let (topic, key) = (&case.topic("t", closed(), |_| ()), &case.name("key"));
    let mut owner = case.rocketmq(Some("_rwgt"));
    let end = start_write(&mut owner, (310, Sent::Half), topic, (key, "v"));
    let end = end.unwrap().unwrap();
    let is_stored = || {
        let page = case.root().browse(topic, 0, 0, 100).unwrap();
        (page.records.iter()).any(|it| it.key.as_deref() == Some(key.as_bytes()))
    };
    let answer = case
        .rocketmq(case.caller.user("wt").as_deref())
        .call(end.clone());
    let is_administrator = case.caller == Caller::Administrator;
    assert_eq!(answer.outcome().is_ok(), is_administrator);
    assert_eq!(is_stored(), is_administrator);
    owner.ok(end);
    assert!(is_stored());
}

/// The deployment allows each user two, whichever request makes them.
pub fn dead_letter_topics(case: &Case) {
    if case.caller != Caller::Permitted {
        return;
    }
    let (user, topic) = (
        &case.name("user"),
        &case.topic("t", TopicOptions::new().partitions(1), |_| ()),
    );
    add_user(case.root(), user, "rg");
    case.root()
        .set_signing_secret(user, &secret_of(user))
        .unwrap();
    let position = position_of(&as_root(case).ok(send(310, topic, b"m", &[])).reply);
    let mut session = case.rocketmq(Some(user));
    for group in ["a", "b"] {
        session.ok(receive(case.protocol, topic, &case.name(group)));
    }
    let mut refused = vec![receive(case.protocol, topic, &case.name("c"))];
    if case.protocol == Protocol::RocketMq {
        refused.extend([0, -1].map(|level| send_back(&case.name("d"), position, level).into()));
    }
    for request in refused {
        assert_mentions(&session.call(request).text, &[DEAD_LETTER_TOPICS_KEY]);
    }
}

/// The copies are of a closed topic's message, and their own topics have no policy.
pub fn copies(case: &Case) {
    let group = &case.shared_name("g");
    let [retries, dead_letters] = &["RETRY", "DLQ"].map(|kind| format!("%{kind}%{group}"));
    let source = case.topic("source", closed(), |topic| {
        let mut root = as_root(case);
        let position = position_of(
            &root
                .ok(send(310, topic, b"classified", &[("KEYS", "k")]))
                .reply,
        );
        for level in [1, -1] {
            root.ok(send_back(group, position, level));
        }
        eventually("the retry", || {
            root.call(pull(11, retries, group)).code == 0
        });
    });
    let mut session = case.rocketmq(case.caller.user("rg").as_deref());
    for topic in [retries, dead_letters] {
        let found = messages(&as_root(case).ok(pull(11, topic, group)).reply).remove(0);
        assert_eq!(found.properties["RETRY_TOPIC"], source);
        let reader = &case.name("reader");
        let reads = match (case.protocol, case.caller) {
            (Protocol::RocketMq, _) => {
                vec![
                    pull(11, topic, group).into(),
                    rows::view(found.position).into(),
                ]
            }
            // This one has used up its dead-letter topics.
            (_, Caller::Permitted) => Vec::new(),
            _ => vec![receive(case.protocol, topic, reader)],
        };
        for read in reads {
            let what = format!("{} of {topic}", read.kind());
            if let Some(answer) = case.expect(what, session.call(read).outcome(), case.refusal()) {
                assert_mentions(&answer.text, &["classified"]);
            }
        }
        if case.protocol == Protocol::RocketMq && !case.caller.is_admitted() {
            let held = rows::view(found.position | HELD);
            for other in [
                send_back(reader, found.position, -1),
                rows::search(topic),
                held,
            ] {
                assert!(session.call(other).is_denial());
            }
        }
    }
}
