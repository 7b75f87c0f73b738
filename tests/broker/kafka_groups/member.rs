//! A group member and an administrator that make one request at a time, as a test tells them.

use bytes::{BufMut, Bytes, BytesMut};
use kafka_protocol::messages::describe_groups_response::DescribedGroup;
use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::offset_delete_request::{
    OffsetDeleteRequestPartition, OffsetDeleteRequestTopic,
};
use kafka_protocol::messages::offset_fetch_request::{
    OffsetFetchRequestGroup, OffsetFetchRequestTopic, OffsetFetchRequestTopics,
};
use kafka_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::{Encodable, StrBytes};

use crate::support::kafka::{Kafka, Sent};
use crate::support::{Broker, eventually};

pub const UNKNOWN_TOPIC_OR_PARTITION: i16 = 3;
pub const OFFSET_METADATA_TOO_LARGE: i16 = 12;
pub const NOT_COORDINATOR: i16 = 16;
pub const ILLEGAL_GENERATION: i16 = 22;
pub const INCONSISTENT_GROUP_PROTOCOL: i16 = 23;
pub const INVALID_GROUP_ID: i16 = 24;
pub const UNKNOWN_MEMBER_ID: i16 = 25;
pub const INVALID_SESSION_TIMEOUT: i16 = 26;
pub const REBALANCE_IN_PROGRESS: i16 = 27;
pub const INVALID_REQUEST: i16 = 42;
pub const NON_EMPTY_GROUP: i16 = 68;
pub const GROUP_ID_NOT_FOUND: i16 = 69;
pub const MEMBER_ID_REQUIRED: i16 = 79;
pub const GROUP_MAX_SIZE_REACHED: i16 = 81;
pub const FENCED_INSTANCE_ID: i16 = 82;
pub const GROUP_SUBSCRIBED_TO_TOPIC: i16 = 86;

/// Longer than any test, so that only the timeouts that a test sets run out.
const LONG_MS: i32 = 600_000;

pub fn text<T: From<StrBytes>>(text: &str) -> T {
    StrBytes::from_string(text.to_owned()).into()
}

fn versioned(message: impl Encodable) -> Bytes {
    let mut bytes = BytesMut::new();
    bytes.put_i16(1);
    message.encode(&mut bytes, 1).unwrap();
    bytes.freeze()
}

pub fn subscription(topic: &str) -> Bytes {
    versioned(ConsumerProtocolSubscription::default().with_topics(vec![text(topic)]))
}

pub fn assignment(topic: &str, partitions: &[i32]) -> Bytes {
    let topic = consumer_protocol_assignment::TopicPartition::default()
        .with_topic(text(topic))
        .with_partitions(partitions.to_vec());
    versioned(ConsumerProtocolAssignment::default().with_assigned_partitions(vec![topic]))
}

pub fn protocol(name: &str, metadata: Bytes) -> JoinGroupRequestProtocol {
    let protocol = JoinGroupRequestProtocol::default().with_name(text(name));
    protocol.with_metadata(metadata)
}

/// A commit as it is fetched: topic, partition, offset, leader epoch and metadata.
pub type Position = (String, i32, i64, i32, String);

pub fn position(topic: &str, partition: i32, offset: i64, epoch: i32, metadata: &str) -> Position {
    (topic.into(), partition, offset, epoch, metadata.into())
}

/// A consumer of topic `t`. Until it joins it is an administrator of its group.
pub struct Member {
    pub kafka: Kafka,
    /// Each request goes at this version, or at the highest that it has.
    pub version: i16,
    /// Holds its group, its ids and what it offers.
    pub request: JoinGroupRequest,
    pub generation: i32,
    joining: Option<Sent<JoinGroupRequest>>,
    syncing: Option<Sent<SyncGroupRequest>>,
}

impl Member {
    pub fn new(broker: &Broker, group: &str) -> Self {
        Self {
            kafka: broker.kafka(),
            version: 9,
            request: JoinGroupRequest::default()
                .with_group_id(text(group))
                .with_session_timeout_ms(LONG_MS)
                .with_rebalance_timeout_ms(LONG_MS)
                .with_protocol_type(text("consumer"))
                .with_protocols(vec![protocol("range", subscription("t"))]),
            generation: -1,
            joining: None,
            syncing: None,
        }
    }

    pub fn at(self, version: i16) -> Self {
        Self { version, ..self }
    }

    pub fn instance(mut self, instance: &str) -> Self {
        self.request.group_instance_id = Some(text(instance));
        self
    }

    pub fn offering(mut self, name: &str, metadata: Bytes) -> Self {
        self.request.protocols = vec![protocol(name, metadata)];
        self
    }

    pub fn reconnect(&mut self, broker: &Broker) {
        self.kafka = broker.kafka();
    }

    pub fn id(&self) -> StrBytes {
        self.request.member_id.clone()
    }

    fn group(&self) -> GroupId {
        self.request.group_id.clone()
    }

    /// Gets an id first, where the version calls for that.
    pub fn begin_join(&mut self) {
        if self.version >= 4 && self.id().is_empty() && self.request.group_instance_id.is_none() {
            assert_eq!(self.join_once().error_code, MEMBER_ID_REQUIRED);
        }
        self.joining = Some(self.kafka.send(self.version, &self.request));
    }

    pub fn end_join(&mut self) -> JoinGroupResponse {
        let response = self.kafka.receive(self.joining.take().unwrap());
        if matches!(response.error_code, 0 | MEMBER_ID_REQUIRED) {
            self.request.member_id = response.member_id.clone();
            self.generation = response.generation_id;
        }
        response
    }

    pub fn join_once(&mut self) -> JoinGroupResponse {
        self.joining = Some(self.kafka.send(self.version, &self.request));
        self.end_join()
    }

    pub fn join(&mut self) -> JoinGroupResponse {
        self.begin_join();
        self.end_join()
    }

    pub fn begin_sync(&mut self, assignments: &[(StrBytes, Bytes)]) {
        let assign = |(member, bytes): &(StrBytes, Bytes)| {
            let assignment = SyncGroupRequestAssignment::default().with_member_id(member.clone());
            assignment.with_assignment(bytes.clone())
        };
        let request = SyncGroupRequest::default()
            .with_group_id(self.group())
            .with_member_id(self.id())
            .with_group_instance_id(self.request.group_instance_id.clone())
            .with_generation_id(self.generation)
            .with_assignments(assignments.iter().map(assign).collect());
        self.syncing = Some(self.kafka.send(self.version.min(5), &request));
    }

    pub fn end_sync(&mut self) -> Result<Bytes, i16> {
        let response = self.kafka.receive(self.syncing.take().unwrap());
        match response.error_code {
            0 => Ok(response.assignment),
            code => Err(code),
        }
    }

    pub fn sync(&mut self, assignments: &[(StrBytes, Bytes)]) -> Result<Bytes, i16> {
        self.begin_sync(assignments);
        self.end_sync()
    }

    /// Becomes the only member, with partitions 0 and 1.
    pub fn alone(mut self) -> Self {
        let joined = self.join();
        assert_eq!((joined.error_code, joined.members.len()), (0, 1));
        let all = assignment("t", &[0, 1]);
        assert_eq!(self.sync(&[(self.id(), all.clone())]), Ok(all));
        self
    }

    /// As the only member, takes `other` into the next generation, which it has yet to assign.
    pub fn admit(&mut self, other: &mut Self) -> JoinGroupResponse {
        other.begin_join();
        self.await_rebalance();
        let (led, followed) = (self.join(), other.end_join());
        assert_eq!((led.error_code, followed.error_code), (0, 0));
        assert_eq!((&led.leader, &followed.leader), (&self.id(), &self.id()));
        assert_eq!((led.members.len(), followed.members.len()), (2, 0));
        led
    }

    /// Admits `other` and gives it partition 1.
    pub fn share_with(&mut self, mut other: Self) -> Self {
        self.admit(&mut other);
        other.begin_sync(&[]);
        let (own, given) = (assignment("t", &[0]), assignment("t", &[1]));
        let assignments = [(self.id(), own.clone()), (other.id(), given.clone())];
        assert_eq!(self.sync(&assignments), Ok(own));
        assert_eq!(other.end_sync(), Ok(given));
        other
    }

    pub fn heartbeat(&mut self) -> i16 {
        let request = HeartbeatRequest::default()
            .with_group_id(self.group())
            .with_member_id(self.id())
            .with_group_instance_id(self.request.group_instance_id.clone())
            .with_generation_id(self.generation);
        self.kafka.call(self.version.min(4), &request).error_code
    }

    pub fn await_rebalance(&mut self) {
        eventually("a rebalance", || self.heartbeat() == REBALANCE_IN_PROGRESS);
    }

    pub fn leave(&mut self) -> i16 {
        let request = LeaveGroupRequest::default().with_group_id(self.group());
        if self.version < 3 {
            let request = request.with_member_id(self.id());
            return self.kafka.call(self.version, &request).error_code;
        }
        let member = MemberIdentity::default()
            .with_member_id(self.id())
            .with_group_instance_id(self.request.group_instance_id.clone());
        let response = (self.kafka).call(self.version.min(5), &request.with_members(vec![member]));
        assert_eq!(response.error_code, 0);
        assert_eq!(response.members[0].member_id, self.id());
        response.members[0].error_code
    }

    pub fn commit_all(&mut self, positions: &[Position]) -> Vec<i16> {
        let topic = |(topic, number, offset, epoch, metadata): &Position| {
            let partition = OffsetCommitRequestPartition::default()
                .with_partition_index(*number)
                .with_committed_offset(*offset)
                .with_committed_leader_epoch(*epoch)
                .with_committed_metadata(Some(text(metadata)));
            let topic = OffsetCommitRequestTopic::default().with_name(text(topic));
            topic.with_partitions(vec![partition])
        };
        let request = OffsetCommitRequest::default()
            .with_group_id(self.group())
            .with_member_id(self.id())
            .with_group_instance_id(self.request.group_instance_id.clone())
            .with_generation_id_or_member_epoch(self.generation)
            .with_topics(positions.iter().map(topic).collect());
        let topics = self.kafka.call(self.version, &request).topics.into_iter();
        topics.map(|topic| topic.partitions[0].error_code).collect()
    }

    /// To partition 0.
    pub fn commit(&mut self, offset: i64) -> i16 {
        self.commit_all(&[position("t", 0, offset, -1, "")])[0]
    }

    /// These partitions of one topic, or all commits. No error is expected.
    pub fn fetch(&mut self, wanted: Option<(&str, &[i32])>) -> Vec<Position> {
        macro_rules! ask {
            ($topic:ident) => {
                wanted.map(|(name, numbers)| {
                    let topic = $topic::default().with_name(text(name));
                    vec![topic.with_partition_indexes(numbers.to_vec())]
                })
            };
        }
        macro_rules! read {
            ($response:expr) => {{
                assert_eq!($response.error_code, 0);
                let mut found = Vec::new();
                for topic in &$response.topics {
                    for it in &topic.partitions {
                        assert_eq!(it.error_code, 0);
                        let (number, offset) = (it.partition_index, it.committed_offset);
                        let (epoch, metadata) = (it.committed_leader_epoch, it.metadata.as_ref());
                        found.push(position(
                            &topic.name,
                            number,
                            offset,
                            epoch,
                            metadata.unwrap(),
                        ));
                    }
                }
                found
            }};
        }
        let request = OffsetFetchRequest::default();
        if self.version < 8 {
            let request = request.with_group_id(self.group());
            let request = request.with_topics(ask!(OffsetFetchRequestTopic));
            let response = self.kafka.call(self.version, &request);
            return read!(response);
        }
        let group = OffsetFetchRequestGroup::default().with_group_id(self.group());
        let request = request.with_groups(vec![group.with_topics(ask!(OffsetFetchRequestTopics))]);
        let response = self.kafka.call(self.version, &request);
        read!(response.groups[0])
    }

    /// Of partition 0.
    pub fn committed(&mut self) -> i64 {
        self.fetch(Some(("t", &[0])))[0].2
    }

    /// Of partition 0 of each topic.
    pub fn delete_offsets(&mut self, topics: &[&str]) -> Result<Vec<i16>, i16> {
        let topic = |name: &&str| {
            let topic = OffsetDeleteRequestTopic::default().with_name(text(name));
            topic.with_partitions(vec![OffsetDeleteRequestPartition::default()])
        };
        let request = OffsetDeleteRequest::default()
            .with_group_id(self.group())
            .with_topics(topics.iter().map(topic).collect());
        let response = self.kafka.call(0, &request);
        let codes = response.topics.iter().map(|it| it.partitions[0].error_code);
        match response.error_code {
            0 => Ok(codes.collect()),
            code => Err(code),
        }
    }

    pub fn describe(&mut self) -> DescribedGroup {
        let request = DescribeGroupsRequest::default().with_groups(vec![self.group()]);
        let mut response = self.kafka.call(self.version.min(5), &request);
        assert_eq!(response.groups[0].error_code, 0);
        response.groups.remove(0)
    }

    pub fn state(&mut self) -> String {
        self.describe().group_state.to_string()
    }

    /// Each group in these states as `name/protocol type/state`, sorted.
    pub fn list(&mut self, states: &[&str]) -> Vec<String> {
        let states = states.iter().map(|state| text(state)).collect();
        let request = ListGroupsRequest::default().with_states_filter(states);
        let response = self.kafka.call(self.version.min(4), &request);
        assert_eq!(response.error_code, 0);
        let mut groups: Vec<_> = (response.groups.iter())
            .map(|it| format!("{}/{}/{}", *it.group_id, it.protocol_type, it.group_state))
            .collect();
        groups.sort();
        groups
    }

    pub fn delete_group(&mut self) -> i16 {
        let request = DeleteGroupsRequest::default().with_groups_names(vec![self.group()]);
        self.kafka.call(self.version.min(2), &request).results[0].error_code
    }
}
