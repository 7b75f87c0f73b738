//! A well-formed request of each kind, and the permissions that it needs.

use serde_json::json;

use super::super::callers::USE;
use super::super::deployment::Protocol;
use super::super::teams::Names;
use super::session::Request;
use crate::rocketmq::client::{Command, joined};
use crate::rocketmq::grpc_client::{self as grpc, Time};

/// What marks the position of a timer or a half message.
pub const HELD: u64 = 1 << 62;
pub const OFFSET_BITS: u32 = 40;

/// What requests name a message by.
#[derive(Clone, Default)]
pub struct Handles {
    pub position: u64,
    pub receipt: String,
    pub half_id: u64,
    /// The same half message, as gRPC names it.
    pub transaction_id: String,
    pub recall_handle: String,
}

pub struct Row {
    pub request: Request,
    /// With these, it is not denied.
    pub needs: &'static str,
    /// Without any one of these, it is.
    pub demands: &'static str,
    /// Whether the policy of its topic holds for it.
    pub obeys_policy: bool,
}

fn open(needs: &'static str, request: impl Into<Request>) -> Row {
    Row {
        request: request.into(),
        needs,
        demands: needs,
        obeys_policy: false,
    }
}

fn guarded(needs: &'static str, request: impl Into<Request>) -> Row {
    Row {
        obeys_policy: true,
        ..open(needs, request)
    }
}

/// As RocketMQ's clients spell it.
pub fn respell(topic: &str) -> String {
    topic.replace('.', "%")
}

/// `fields` are `NAME=VALUE`, with spaces between.
pub fn request(code: i32, fields: &str) -> Command {
    let pairs = fields
        .split_whitespace()
        .filter_map(|it| it.split_once('='));
    pairs.fold(Command::request(code), |it, (name, value)| {
        it.with(name, value)
    })
}

fn with_json(code: i32, body: serde_json::Value) -> Command {
    Command::request(code).with_body(body.to_string())
}

/// Request 10, 310 or 320, or a reply as 324 or 325.
pub fn send(code: i32, topic: &str, body: &[u8], properties: &[(&str, &str)]) -> Command {
    let (topic, properties) = (respell(topic), joined(properties));
    let short = format!("a=p b={topic} c=TBW102 d=1 e=0 f=0 g=1 h=0 j=0 l=16");
    let long = format!(
        "producerGroup=p topic={topic} queueId=0 sysFlag=0 bornTimestamp=1 flag=0 reconsumeTimes=0"
    );
    match code {
        10 | 324 => request(code, &long)
            .with("properties", properties)
            .with_body(body.to_vec()),
        320 => {
            let lengths = (
                (body.len() as u32).to_be_bytes(),
                (properties.len() as u16).to_be_bytes(),
            );
            let item = [
                &[0; 16][..],
                &lengths.0,
                body,
                &lengths.1,
                properties.as_bytes(),
            ];
            request(code, &short).with_body(item.concat())
        }
        _ => request(code, &short)
            .with("i", properties)
            .with_body(body.to_vec()),
    }
}

/// From the start of the first queue, with no wait and no commit.
pub fn pull(code: i32, topic: &str, group: &str) -> Command {
    let fields = "queueId=0 queueOffset=0 maxMsgNums=32 maxMsgBytes=100000 sysFlag=4 commitOffset=0 \
        suspendTimeoutMillis=0 subscription=* expressionType=TAG subVersion=1";
    (request(code, fields).with("topic", respell(topic))).with("consumerGroup", group)
}

/// POP or ReceiveMessage, with no wait.
pub fn receive(protocol: Protocol, topic: &str, group: &str) -> Request {
    if protocol == Protocol::RocketMqGrpc {
        return Request::grpc("ReceiveMessage", grpc::receiving(&respell(topic), group, 0));
    }
    let fields = "queueId=-1 maxMsgNums=1 invisibleTime=60000 pollTime=0 initMode=0 expType=TAG \
        exp=* order=false";
    let pop = request(200_050, fields).with("topic", respell(topic));
    pop.with("consumerGroup", group).into()
}

pub fn send_back(group: &str, position: u64, level: i32) -> Command {
    let fields = format!("group={group} offset={position} delayLevel={level} maxReconsumeTimes=16");
    request(36, &fields)
}

pub fn view(position: u64) -> Command {
    request(33, &format!("offset={position}"))
}

pub fn search(topic: &str) -> Command {
    let fields = format!("key=k maxNum=32 beginTimestamp=0 endTimestamp={}", i64::MAX);
    request(12, &fields).with("topic", respell(topic))
}

/// Commits a half message.
pub fn end_half(position: u64, id: u64) -> Command {
    let fields = format!("commitLogOffset={position} tranStateTableOffset={id} commitOrRollback=8");
    request(37, &fields)
}

pub fn end_transaction(topic: &str, id: &str) -> Request {
    let end = grpc::EndTransactionRequest {
        topic: Some(respell(topic).as_str().into()),
        transaction_id: id.into(),
        resolution: grpc::TransactionResolution::Commit.into(),
    };
    Request::grpc("EndTransaction", end)
}

pub fn heartbeat(group: &str, topic: &str) -> Command {
    let subscription =
        json!({"topic": topic, "subString": "*", "expressionType": "TAG", "subVersion": 1});
    let consumer = json!({"groupName": group, "subscriptionDataSet": [subscription]});
    let producers = json!([{"groupName": "p"}]);
    with_json(
        34,
        json!({"clientID": "c", "producerDataSet": producers, "consumerDataSet": [consumer]}),
    )
}

/// Has the key `key`. Its id is always the same, so that equal names make equal requests.
pub fn message(topic: &str, body: &[u8], key: &str, kind: grpc::MessageType) -> grpc::Message {
    grpc::message_with(&respell(topic), body, |system| {
        (system.message_id, system.keys) = ("0123".into(), vec![key.into()]);
        system.message_type = kind.into();
        system.delivery_timestamp = (kind == grpc::MessageType::Delay).then(|| Time::from_ms(1));
    })
}

pub fn rows(protocol: Protocol, names: Names<'_>, handles: &Handles) -> Vec<Row> {
    match protocol {
        Protocol::RocketMq => remoting(names, handles),
        _ => calls(names, handles),
    }
}

#[rustfmt::skip]
fn remoting(names: Names<'_>, handles: &Handles) -> Vec<Row> {
    let (topic, changed, group) = (&respell(names.topic), respell(names.changed_topic), names.group);
    let Handles { position, half_id, recall_handle, .. } = handles;
    let of_topic = |code| request(code, &format!("topic={topic} queueId=0 timestamp=1"));
    let of_group = |code| request(code, &format!("consumerGroup={group} clientID=c"));
    let of_both = |code, fields| request(code, fields).with("topic", topic).with("consumerGroup", group);
    let settle = |code| of_both(code, "queueId=0 offset=0 invisibleTime=1000").with("extraInfo", "0 1 1000 7 0 millrace 0 0");
    let lock = |code| {
        let queue = json!({"topic": topic, "brokerName": "millrace", "queueId": 0});
        with_json(code, json!({"consumerGroup": group, "clientId": "c", "mqSet": [queue]}))
    };
    let reply = |code| send(code, "DefaultCluster_REPLY_TOPIC", b"m", &[("REPLY_TO_CLIENT", "c"), ("CORRELATION_ID", "1")]);
    let filter = json!({"topic": "t", "subString": "a > 1", "expressionType": "SQL92"});
    let assignment = json!({
        "topic": topic, "consumerGroup": group, "clientId": "c", "strategyName": "AVG", "messageModel": "CLUSTERING",
    });
    let retry_topic = format!("%RETRY%{group}");
    vec![
        guarded(USE, of_topic(105)),
        open("", Command::request(106)),
        open("", Command::request(206)),

        guarded("w", send(10, topic, b"m", &[("KEYS", "k"), ("TAGS", "a")])),
        guarded("w", send(310, topic, b"m", &[("TIMER_DELAY_SEC", "1000")])),
        guarded("w", send(310, topic, b"m", &[("REPLY_TO_CLIENT", "c"), ("CORRELATION_ID", "2"), ("TTL", "1")])),
        guarded("w", send(320, topic, b"m", &[("DELAY", "0")])),
        guarded("wt", send(310, topic, b"m", &[("TRAN_MSG", "true"), ("PGROUP", names.id), ("CHECK_IMMUNITY_TIME_IN_SECONDS", "1000")])),
        guarded("wt", end_half(position | HELD, *half_id)),
        guarded("w", request(370, &format!("topic={topic} recallHandle={recall_handle}"))),
        open("w", reply(324)),
        open("w", reply(325)),

        open("g", heartbeat(group, "t")),
        open("", of_group(35)),
        open("g", of_group(38)),
        open("g", with_json(46, json!({"group": "g", "subscriptionData": filter}))),
        open("g", of_group(203)),

        guarded("rg", pull(11, topic, group)),
        guarded("rg", pull(361, topic, group)),
        guarded("rg", of_both(14, "queueId=0")),
        guarded("rg", of_both(15, "queueId=0 commitOffset=0")),
        guarded(USE, of_topic(29)),
        guarded(USE, of_topic(30)),
        guarded(USE, of_topic(31)),
        guarded(USE, of_topic(32)),
        guarded("rg", send_back(group, *position, 0)),
        guarded("rg", send(310, &retry_topic, b"m", &[("RETRY_TOPIC", topic), ("DELAY", "18")])),
        guarded("rg", lock(41)),
        guarded("rg", lock(42)),
        open("g", of_group(208)),
        open("a", request(222, &format!("topic={topic} group={group} timestamp=0 queueId=0 offset=0"))),

        Row { demands: "g", ..guarded("rg", with_json(400, assignment)) },
        open("a", with_json(401, json!({"topic": topic, "consumerGroup": group, "mode": "POP"}))),
        guarded("rg", receive(Protocol::RocketMq, topic, group)),
        guarded("rg", settle(200_051)),
        guarded("rg", settle(200_053)),

        open("", Command::request(28)),
        guarded(USE, of_topic(202)),
        guarded(USE, of_topic(351)),
        guarded(USE, of_topic(300)),
        guarded("r", search(topic)),
        guarded("r", view(*position)),
        open("a", request(17, &format!("topic={changed} readQueueNums=1 writeQueueNums=1 perm=6 attributes=+reserve.time=1"))),
        open("a", request(215, &format!("topic={changed}"))),
        open("", request(216, &format!("topic={changed}"))),
        open("a", with_json(200, json!({"groupName": group, "retryMaxTimes": 16, "consumeMessageOrderly": false}))),
        open("a", request(207, &format!("groupName={group} cleanOffset=true"))),
        open("", request(100, "namespace=ORDER_TOPIC_CONFIG key=t value=v")),
        open("", request(101, "namespace=ORDER_TOPIC_CONFIG key=t value=v")),
        open("", request(102, "namespace=ORDER_TOPIC_CONFIG key=t value=v")),
    ]
}

#[rustfmt::skip]
fn calls(names: Names<'_>, handles: &Handles) -> Vec<Row> {
    use grpc::MessageType::{Delay, Normal, Transaction};
    let topic = || Some(grpc::Resource::from(respell(names.topic).as_str()));
    let group = || Some(grpc::Resource::from(names.group));
    let send = |kinds: &[grpc::MessageType]| {
        let messages = Vec::from_iter(kinds.iter().map(|kind| message(names.topic, b"m", "k", *kind)));
        Request::grpc("SendMessage", grpc::sending(&messages))
    };
    let telemetry = |settings| Request::grpc("Telemetry", grpc::TelemetryCommand { settings: Some(settings), ..Default::default() });
    let publishing = grpc::Publishing { topics: Vec::from_iter(topic()), ..Default::default() };
    let subscription = grpc::Subscription { group: group(), ..Default::default() };
    let change = grpc::ChangeInvisibleDurationRequest {
        receipt_handle: handles.receipt.clone(),
        invisible_duration: Some(Time::from_ms(1000)),
        ..Default::default()
    };
    let give_up = grpc::ForwardMessageToDeadLetterQueueRequest { receipt_handle: handles.receipt.clone(), ..Default::default() };
    let recall = grpc::RecallMessageRequest { topic: topic(), recall_handle: handles.recall_handle.clone() };
    vec![
        guarded(USE, Request::grpc("QueryRoute", grpc::QueryRouteRequest { topic: topic() })),
        guarded(USE, Request::grpc("QueryAssignment", grpc::QueryAssignmentRequest { topic: topic(), group: None })),
        open("", Request::grpc("Heartbeat", grpc::HeartbeatRequest { group: group(), client_type: 3 })),
        open("", Request::grpc("NotifyClientTermination", grpc::NotifyClientTerminationRequest { group: group() })),
        open("", telemetry(grpc::Settings { publishing: Some(publishing), ..Default::default() })),
        open("", telemetry(grpc::Settings { subscription: Some(subscription), ..Default::default() })),
        guarded("w", send(&[Normal])),
        guarded("w", send(&[Normal, Normal])),
        guarded("w", send(&[Delay])),
        guarded("wt", send(&[Transaction])),
        guarded("wt", end_transaction(names.topic, &handles.transaction_id)),
        guarded("w", Request::grpc("RecallMessage", recall)),
        guarded("rg", receive(Protocol::RocketMqGrpc, names.topic, names.group)),
        guarded("rg", Request::grpc("ChangeInvisibleDuration", change)),
        guarded("rg", Request::grpc("AckMessage", grpc::acking(&[&handles.receipt]))),
        guarded("rg", Request::grpc("ForwardMessageToDeadLetterQueue", give_up)),
    ]
}
