//! What a caller can learn of topics that it may not describe.

use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::{DescribeConfigsRequest, MetadataRequest};
use millrace_wire::v2::Command;

use super::callers::{Caller, ROOT};
use super::case::{Case, Refusal};
use super::deployment::{LOCKED, OPEN};
use super::permissions::{kafka_rows, payload, wire_rows};
use super::sessions::open_kafka;
use crate::support::kafka::{metadata, text};

const TOPIC_AUTHORIZATION_FAILED: i16 = 29;
const ABSENT: &str = "missing";
const NAMES: [&str; 4] = [OPEN, LOCKED, ABSENT, "not a name"];

fn has_no_topic_permission(case: &Case) -> bool {
    matches!(case.caller, Caller::Anonymous | Caller::Unpermitted)
}

#[track_caller]
fn assert_listing(case: &Case, names: &[String]) {
    let has = |topic: &str| names.iter().any(|name| name == topic);
    // The open topic's dead-letter topics are open too.
    let is_open = |name: &String| {
        name.split('.').next() == Some(OPEN)
            || ["-public", "-open"].iter().any(|it| name.contains(it))
    };
    let is_right = match case.caller {
        Caller::Anonymous | Caller::Unpermitted => names.is_empty(),
        Caller::Outsider => has(OPEN) && names.iter().all(is_open),
        Caller::Permitted | Caller::Administrator => has(OPEN) && has(LOCKED),
    };
    assert!(is_right, "{names:?}");
}

pub fn wire(case: &Case) {
    let user = case.caller.member();
    if !has_no_topic_permission(case) {
        return assert_listing(case, &case.client(user.unwrap()).list_topics().unwrap());
    }
    case.expect(
        "a list",
        case.wire(user).ask(Command::LIST, ""),
        case.refusal(),
    );
    for row in wire_rows().filter(|row| row.line.contains(LOCKED)) {
        let [closed, absent] = [LOCKED, ABSENT].map(|topic| {
            let request = payload(row.command, topic, &row.line.replace(LOCKED, topic));
            format!("{:?}", case.wire(user).call(row.command, request))
        });
        assert_eq!(closed.replace(LOCKED, ABSENT), absent, "{}", row.command);
    }
    if let Some(user) = user {
        for name in &NAMES[..3] {
            let described = case.client(user).describe_topic(name);
            case.expect(name, described, Some(Refusal::NoPermission));
        }
    }
}

/// Asks for the ids of the closed topic and of no topic.
fn by_id(case: &Case) -> MetadataRequest {
    let closed = case.kafka(Some(ROOT)).client.topic(LOCKED).topic_id;
    let mut asked = vec![MetadataRequestTopic::default().with_name(None); 2];
    asked[0].topic_id = closed;
    asked[1].topic_id = uuid::Uuid::from_u128(closed.as_u128() + 100_000);
    MetadataRequest::default().with_topics(Some(asked))
}

pub fn kafka(case: &Case) {
    let user = case.caller.member();
    if has_no_topic_permission(case) {
        for (closed, absent) in kafka_rows(LOCKED).iter().zip(kafka_rows(ABSENT)) {
            let node = case.deployment.nodes()[0];
            if closed.names_topic {
                let [about_closed, about_absent] =
                    [closed, &absent].map(|row| (row.send)(&mut open_kafka(node, user)));
                let about_closed = about_closed.map(|reply| reply.replace(LOCKED, ABSENT));
                assert_eq!(about_closed, about_absent);
            }
        }
    }
    let mut session = case.kafka(user);
    let Some(all) = session.reply(12, &MetadataRequest::default().with_topics(None)) else {
        return assert_eq!(case.caller, Caller::Anonymous);
    };
    let names = all
        .topics
        .into_iter()
        .map(|it| it.name.unwrap().to_string());
    // A group's retry topic goes with the right to the group.
    let names = names.filter(|name| !name.starts_with(".RETRY."));
    assert_listing(case, &Vec::from_iter(names));

    let client = &mut session.client;
    let mut codes = |request: MetadataRequest| {
        let topics = client.call(12, &request).topics;
        Vec::from_iter(topics.iter().map(|it| it.error_code))
    };
    match case.caller {
        Caller::Unpermitted => {
            assert_eq!(codes(metadata(&NAMES)), [TOPIC_AUTHORIZATION_FAILED; 4]);
            assert_eq!(codes(by_id(case)), [TOPIC_AUTHORIZATION_FAILED; 2]);
            for name in NAMES {
                let resource = DescribeConfigsResource::default()
                    .with_resource_type(2)
                    .with_resource_name(text(name));
                let request = DescribeConfigsRequest::default().with_resources(vec![resource]);
                let result = &client.call(4, &request).results[0];
                assert_eq!(
                    (result.error_code, result.error_message.as_deref()),
                    (
                        TOPIC_AUTHORIZATION_FAILED,
                        Some("the user may not describe-configs any topic")
                    )
                );
            }
        }
        Caller::Outsider => {
            let expected = [0, TOPIC_AUTHORIZATION_FAILED, 3, 17];
            assert_eq!(codes(metadata(&NAMES)), expected);
            let closed = &client.call(12, &by_id(case)).topics[0];
            assert_eq!(
                (closed.error_code, &closed.name),
                (TOPIC_AUTHORIZATION_FAILED, &None)
            );
        }
        _ => assert_eq!(codes(metadata(&[OPEN, LOCKED])), [0, 0]),
    }
}
