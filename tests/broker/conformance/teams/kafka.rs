//! Blue's tries over Kafka.

use kafka_protocol::messages::delete_topics_request::DeleteTopicState;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::*;

use super::super::deployment::Deployment;
use super::super::permissions::{is_unauthorized, kafka_rows_naming};
use super::super::sessions::{KafkaSession, error_code, open_kafka};
use super::{BLUE, MARK, OWN, RED, SHARED, Team, assert_tells_nothing, intrusions};
use crate::support::kafka::{self, text};

/// They name nothing of a team's, or need a right on the cluster whatever they name.
const OPEN_TO_USERS: [&str; 5] = [
    "Metadata",
    "DescribeCluster",
    "ListGroups",
    "ListTransactions",
    "InitProducerId",
];

pub fn intrude(deployment: &Deployment, red: &Team) {
    let mut listed = String::new();
    for node in deployment.nodes() {
        let mut blue = open_kafka(node, Some(BLUE));
        for row in kafka_rows_naming(OWN) {
            let reply = (row.send)(&mut blue).unwrap();
            let is_allowed = (row.request.contains("blue.") && row.api.name != "WriteTxnMarkers")
                || OPEN_TO_USERS.contains(&row.api.name);
            assert_eq!(
                is_unauthorized(&reply),
                !is_allowed,
                "{}: {reply}",
                row.request
            );
            listed += &reply;
        }
        for (name, names, absent) in intrusions() {
            let rows = kafka_rows_naming(names)
                .into_iter()
                .zip(kafka_rows_naming(absent));
            for (row, if_absent) in rows.filter(|(row, _)| row.request.contains(name)) {
                let [reply, if_absent] = [&row, &if_absent].map(|it| (it.send)(&mut blue).unwrap());
                assert!(is_unauthorized(&reply), "{}: {reply}", row.request);
                assert_tells_nothing(row.api.name, name, &reply, &if_absent);
            }
        }
        listed += &format!(
            "{:?}",
            blue.call(12, &MetadataRequest::default().with_topics(None))
        );
    }
    assert!(!listed.contains(MARK), "{listed}");
    for own in ["blue.events", "blue.group", "blue.queue", "blue.id"] {
        assert!(listed.contains(own), "{own} is not listed");
    }
    by_topic_id(deployment);
    as_reds_producer(deployment, red);
}

fn by_topic_id(deployment: &Deployment) {
    let node = deployment.nodes()[0];
    let id = open_kafka(node, Some(RED)).topic("red.topic").topic_id;
    let mut fetch = kafka::fetch("", &[(0, 0)]);
    fetch.topics[0].topic_id = id;
    let described = MetadataRequestTopic::default().with_name(None);
    let metadata = MetadataRequest::default().with_topics(Some(vec![described.with_topic_id(id)]));
    let deleted = DeleteTopicState::default()
        .with_name(None)
        .with_topic_id(id);
    let delete = DeleteTopicsRequest::default().with_topics(vec![deleted]);
    let mut blue = open_kafka(node, Some(BLUE));
    for reply in [
        format!("{:?}", blue.call(13, &fetch)),
        format!("{:?}", blue.call(12, &metadata)),
        format!("{:?}", blue.call(6, &delete)),
    ] {
        assert!(is_unauthorized(&reply) && !reply.contains(MARK), "{reply}");
    }
}

/// Every reader of the shared topic can learn the id of red's producer.
fn as_reds_producer(deployment: &Deployment, red: &Team) {
    const TRANSACTIONAL_ID_AUTHORIZATION_FAILED: i16 = 53;
    let (producer, epoch) = (red.producer.0, red.producer.1 as i16);
    let mut joining = kafka::builder(&["m"]);
    joining.set_producer(producer, epoch, 0);
    joining.set_transactional();
    let mut fencing = kafka::builder(&["m"]);
    fencing.set_producer(producer, i16::MAX, 0);
    for (id, records) in [
        (Some("blue.id"), joining.finish()),
        (None, fencing.finish()),
    ] {
        let produce = kafka::produce(SHARED, 0, &records);
        let produce = produce.with_transactional_id(id.map(|id| text(id).into()));
        let reply = KafkaSession::new(deployment, Some(BLUE)).reply(9, &produce);
        assert_eq!(
            error_code(&reply),
            Some(TRANSACTIONAL_ID_AUTHORIZATION_FAILED)
        );
    }
}
