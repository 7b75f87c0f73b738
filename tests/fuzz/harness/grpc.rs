//! RocketMQ's gRPC protocol: each method's request, and the headers that the broker reads.

use bytes::Bytes;
use millrace_shards::rocketmq::signatures::{Authorization, signed_time_ms};
use millrace_wire::rocketmq::grpc::*;
use prost::Message as _;

use super::allocator;
use super::input::join;

/// Fields are counted before they are decoded, so no list can outgrow this.
const DECODED_BYTES_MAX: usize = 1 << 20;

fn reads<R: Request>(input: &[u8]) -> Option<R> {
    let request = R::read(Bytes::copy_from_slice(input)).ok()?;
    assert!(allocator::take_largest() <= 2 * input.len() + DECODED_BYTES_MAX);
    Some(request)
}

pub fn run(input: &[u8]) -> bool {
    let Some((kind, input)) = input.split_first() else {
        return false;
    };
    let text = String::from_utf8_lossy(input);
    let read_message = |bytes: Bytes| decode_message(bytes).is_ok();
    match kind % 16 {
        0 => reads::<SendMessageRequest>(input)
            .is_some_and(|it| it.messages.into_iter().all(read_message)),
        1 => read_message(Bytes::copy_from_slice(input)),
        2 => reads::<TelemetryCommand>(input).is_some(),
        3 => reads::<ReceiveMessageRequest>(input).is_some(),
        4 => reads::<AckMessageRequest>(input).is_some(),
        5 => reads::<ChangeInvisibleDurationRequest>(input).is_some(),
        6 => reads::<ForwardMessageToDeadLetterQueueRequest>(input).is_some(),
        7 => reads::<EndTransactionRequest>(input).is_some(),
        8 => reads::<RecallMessageRequest>(input).is_some(),
        9 => reads::<QueryRouteRequest>(input).is_some(),
        10 => reads::<QueryAssignmentRequest>(input).is_some(),
        11 => reads::<HeartbeatRequest>(input).is_some(),
        12 => reads::<NotifyClientTerminationRequest>(input).is_some(),
        13 => parse_timeout(input).is_some(),
        14 => Authorization::parse(&text).is_some(),
        _ => signed_time_ms(&text).is_some(),
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let (name, time) = (|| Some(Resource::from("t")), || Some(Time::from_ms(1500)));
    let message = Message {
        topic: name(),
        user_properties: [("name".into(), "value".into())].into(),
        system_properties: Some(SystemProperties {
            tag: Some("a".into()),
            keys: vec!["k".into(); 2],
            message_id: "01".into(),
            delivery_timestamp: time(),
            ..SystemProperties::default()
        }),
        body: Bytes::from_static(b"body"),
    };
    let send = SendMessageRequest {
        messages: vec![message.encode_to_vec().into(); 2],
    };
    let settings = Settings {
        backoff_policy: Some(RetryPolicy {
            customized_backoff: Some(CustomizedBackoff {
                next: Vec::from_iter(time()),
            }),
            ..RetryPolicy::default()
        }),
        publishing: Some(Publishing {
            topics: Vec::from_iter(name()),
            ..Publishing::default()
        }),
        ..Settings::default()
    };
    let telemetry = TelemetryCommand {
        settings: Some(settings),
        ..TelemetryCommand::default()
    };
    let receive = ReceiveMessageRequest {
        group: name(),
        message_queue: Some(QueueOfTopic { topic: name() }),
        invisible_duration: time(),
        ..ReceiveMessageRequest::default()
    };
    let ack = AckMessageRequest {
        entries: vec![AckMessageEntry::default(); 2],
        ..AckMessageRequest::default()
    };
    let mut seeds = vec![
        join(0, &[send.encode_to_vec()]),
        join(1, &[message.encode_to_vec()]),
        join(2, &[telemetry.encode_to_vec()]),
        join(3, &[receive.encode_to_vec()]),
        join(4, &[ack.encode_to_vec()]),
        join(13, &["1500m"]),
        join(
            14,
            &[
                "MQv2-HMAC-SHA1 Credential=k//Rocketmq, SignedHeaders=x-mq-date-time, Signature=0aF1",
            ],
        ),
        join(15, &["20270102T150405Z"]),
        join(15, &["2027-01-02T15:04:05.25+08:00"]),
    ];
    // Each of the others begins with a name.
    let named = QueryRouteRequest { topic: name() }.encode_to_vec();
    seeds.extend((5..=12).map(|kind| join(kind, &[&named])));
    seeds
}
