//! What a caller can learn of topics that it may not describe.

use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::{DescribeConfigsRequest, MetadataRequest};
use millrace_client::TopicOptions;

use super::kafka::log_in;
use super::{assert_refused, connect, listing, token_of, with_users};
use crate::support::kafka::{Kafka, metadata, text};
use crate::support::{Broker, Setup};

const TOPIC_AUTHORIZATION_FAILED: i16 = 29;
const NAMES: [&str; 4] = ["open", "closed", "absent", "not a name"];

fn start() -> Broker {
    let users = [("root", "*"), ("member", "group"), ("reader", "topic.read")];
    let broker = with_users(Setup::new(), &users).start();
    let root = connect(&broker, "root");
    root.create_topic("open", TopicOptions::new()).unwrap();
    root.create_topic("closed", listing("root", "root"))
        .unwrap();
    broker
}

fn session(broker: &Broker, user: &str) -> Kafka {
    let mut client = broker.kafka();
    assert_eq!(log_in(&mut client, user, &token_of(user)), 0);
    client
}

/// Asks for the ids of `closed` and of no topic.
fn by_id(broker: &Broker) -> MetadataRequest {
    let closed = session(broker, "root").topic("closed").topic_id;
    let absent = (closed.as_u128() + 1000).to_be_bytes();
    let mut asked = vec![MetadataRequestTopic::default().with_name(None); 2];
    asked[0].topic_id = closed;
    asked[1].topic_id = uuid::Uuid::from_bytes(absent);
    MetadataRequest::default().with_topics(Some(asked))
}

#[test]
fn without_a_topic_permission_every_name_and_id_gets_the_same_refusal() {
    let broker = start();
    let mut member = session(&broker, "member");
    for (request, count) in [(metadata(&NAMES), NAMES.len()), (by_id(&broker), 2)] {
        let topics = member.call(12, &request).topics;
        let codes = Vec::from_iter(topics.iter().map(|it| it.error_code));
        assert_eq!(codes, vec![TOPIC_AUTHORIZATION_FAILED; count]);
    }
    let all = MetadataRequest::default().with_topics(None);
    assert!(member.call(12, &all).topics.is_empty());

    for name in NAMES {
        let resource = DescribeConfigsResource::default()
            .with_resource_type(2)
            .with_resource_name(text(name));
        let request = DescribeConfigsRequest::default().with_resources(vec![resource]);
        let result = &member.call(4, &request).results[0];
        assert_eq!(
            (result.error_code, &result.error_message),
            (TOPIC_AUTHORIZATION_FAILED, &None)
        );
    }
    let member = connect(&broker, "member");
    for name in &NAMES[..3] {
        assert_refused(member.describe_topic(name), "NOT_AUTHORIZED_FOR_OPERATION");
    }
}

#[test]
fn a_closed_topic_is_named_neither_by_its_id_nor_in_a_listing() {
    let broker = start();
    let mut reader = session(&broker, "reader");
    let closed = &reader.call(12, &by_id(&broker)).topics[0];
    assert_eq!(
        (closed.error_code, &closed.name),
        (TOPIC_AUTHORIZATION_FAILED, &None)
    );

    let listed = reader
        .call(12, &MetadataRequest::default().with_topics(None))
        .topics;
    let names = Vec::from_iter(listed.iter().map(|it| it.name.as_ref().unwrap().as_str()));
    assert_eq!(names, ["open"]);
    let topics = reader.call(12, &metadata(&NAMES)).topics;
    assert_eq!(
        Vec::from_iter(topics.iter().map(|it| it.error_code)),
        [0, TOPIC_AUTHORIZATION_FAILED, 3, 17]
    );
}
