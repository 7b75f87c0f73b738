//! Metadata: the nodes, and the leader of each partition.

use std::collections::{BTreeMap, BTreeSet};

use bytes::BufMut;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::metadata_response::{
    MetadataResponseBroker, MetadataResponsePartition, MetadataResponseTopic,
};
use kafka_protocol::messages::{MetadataRequest, MetadataResponse, TopicName};
use kafka_protocol::protocol::Encodable;
use millrace_broker::api::{Describe, DescribeCluster, ListTopics, TopicHandle};
use millrace_model::LaneId;
use millrace_model::acl::ResourceType;
use millrace_model::topic::is_valid_topic_name;
use millrace_runtime::pace;
use millrace_state::Error;
use millrace_state::topics::RESERVED_NAME;
use millrace_wire::kafka::put_length;

use super::acls::operation_bits;
use super::brokers::{Broker, Brokers};
use super::call::Call;
use super::cluster::{NO_NODE, cluster_operations};
use super::decode::Form;
use super::encode::Encoded;
use super::errors::{self, Code};
use super::listing::Listing;
use super::topic_change;
use crate::chunks::Chunks;
use crate::connection::Reply;

/// In the reply, with three replicas.
const PARTITION_BYTES: usize = 48;

/// A topic to describe, or what is wrong with it.
type Found = Result<TopicHandle<Describe>, (i16, MetadataRequestTopic)>;

pub(super) async fn metadata(call: Call, mut request: MetadataRequest) -> Reply {
    // Without the cluster's id, clients would take this for another cluster and forget their nodes.
    if let Err(error) = call.send(DescribeCluster).await {
        return call.close(&format!("metadata was asked for, and {error}"));
    }
    let asked = request.topics.take();
    let (mut all, mut named) = (Vec::new(), Vec::new());
    match asked.filter(|asked| call.version > 0 || !asked.is_empty()) {
        None => match call.send(ListTopics).await {
            Ok(topics) => all = topics,
            // The reply has no field for an error, and clients would believe a shorter list.
            Err(error) => return call.close(&format!("all topics were asked for, and {error}")),
        },
        Some(asked) => named = find_each(&call, asked, request.allow_auto_topic_creation).await,
    }

    // One moment's routes, so that every leader is among the brokers.
    let mut writer = TopicWriter {
        call: &call,
        brokers: call.brokers(),
        with_operations: request.include_topic_authorized_operations,
        lanes: BTreeMap::new(),
    };
    let mut topics = Listing::new(&call);
    for found in all.into_iter().map(Ok).chain(named) {
        match found {
            Ok(topic) => {
                let written = writer.write(&topic, &mut topics.chunks).await;
                topics.end_element(written).await;
            }
            Err((code, asked)) => {
                // Before version 12 a name cannot be null.
                let name = asked.name.or((call.version < 12).then(TopicName::default));
                let refused = MetadataResponseTopic::default().with_error_code(code);
                topics
                    .push_leaf(refused.with_name(name).with_topic_id(asked.topic_id))
                    .await;
            }
        }
    }
    let broker = |Broker { id, host, port }| {
        MetadataResponseBroker::default()
            .with_node_id(id)
            .with_host(host)
            .with_port(port)
    };
    let brokers = writer.brokers;
    let mut response = MetadataResponse::default()
        .with_brokers(brokers.brokers().into_iter().map(broker).collect())
        .with_cluster_id(Some(brokers.cluster_id()))
        .with_controller_id(brokers.controller());
    if request.include_cluster_authorized_operations {
        response.cluster_authorized_operations = cluster_operations(&call);
    }
    topics.reply(response, |it| &mut it.topics)
}

/// Each topic is found once, so no reply is much larger than the one for all.
async fn find_each(
    call: &Call,
    asked: Vec<MetadataRequestTopic>,
    wants_creation: bool,
) -> Vec<Found> {
    let caller = &call.session.caller;
    let may_create = wants_creation && caller.auto_creates_topics();
    let named = asked
        .iter()
        .filter(|it| it.topic_id.is_nil())
        .filter_map(|it| it.name.as_ref());
    let refused = match may_create {
        true => Some(topic_change::create_missing(call, named).await),
        false => None,
    };
    let (mut topics, mut seen, mut partitions) =
        (Vec::with_capacity(asked.len()), BTreeSet::new(), 0);
    for asked in asked {
        pace().await;
        let found = match &asked.name {
            Some(name) if asked.topic_id.is_nil() => find(call, name, refused.as_ref()),
            _ => call
                .topic_with_id(asked.topic_id)
                .map_err(|refusal| refusal.code.code()),
        };
        match found {
            Ok(topic) if seen.insert(topic.id) => {
                partitions += topic.partitions.len();
                topics.push(Ok(topic));
            }
            Ok(_) => {}
            Err(code) => topics.push(Err((code, asked))),
        }
    }
    caller.reserve(partitions * PARTITION_BYTES).await;
    topics
}

/// `refused` is set if missing topics were to be created.
fn find(
    call: &Call,
    name: &TopicName,
    refused: Option<&BTreeMap<TopicName, Code>>,
) -> Result<TopicHandle<Describe>, i16> {
    match (call.topic(name), refused) {
        // As in Kafka, a name that the caller may not describe is refused before all else.
        (Err(Error::TopicNotFound { .. } | Error::NotReady), _) if !is_valid_topic_name(name) => {
            Err(errors::code(&Error::InvalidTopicName))
        }
        (Err(Error::TopicNotFound { .. }), Some(refused)) if name.as_str() != RESERVED_NAME => {
            let code = refused.get(name).copied();
            Err(code.unwrap_or(Code::LeaderNotAvailable).code())
        }
        (found, _) => found.map_err(|error| errors::code(&error)),
    }
}

struct TopicWriter<'a> {
    call: &'a Call,
    brokers: Brokers<'a>,
    with_operations: bool,
    /// A partition of each lane met so far. The others differ only in their number and epoch.
    lanes: BTreeMap<LaneId, MetadataResponsePartition>,
}

impl TopicWriter<'_> {
    /// Writes a `MetadataResponseTopic`, without making one.
    async fn write(&mut self, topic: &TopicHandle<Describe>, chunks: &mut Chunks) -> Encoded<()> {
        let Form {
            version,
            is_flexible,
        } = self.call.form();
        let (out, error_code, is_internal, tag_count) = (&mut chunks.tail, 0, 0, 0);
        out.put_i16(error_code);
        match is_flexible {
            true => put_length(out, true, topic.name.len()),
            false => out.put_i16(topic.name.len() as i16),
        }
        out.put_slice(topic.name.as_bytes());
        if version >= 10 {
            out.put_u128(topic.uuid());
        }
        if version >= 1 {
            out.put_u8(is_internal);
        }
        put_length(out, is_flexible, topic.partitions.len());
        for (number, place) in (0..).zip(&topic.partitions) {
            let partition = (self.lanes.entry(place.lane))
                .or_insert_with(|| partition_on(&self.brokers, place.lane));
            partition.partition_index = number;
            partition.leader_epoch = self.brokers.leader_epoch(*place);
            partition.encode(&mut chunks.tail, version)?;
            chunks.step(&self.call.session.caller).await;
        }
        if version >= 8 {
            chunks.tail.put_i32(self.operations(topic));
        }
        if is_flexible {
            chunks.tail.put_u8(tag_count);
        }
        Ok(())
    }

    fn operations(&self, topic: &TopicHandle<Describe>) -> i32 {
        const NOT_ASKED: i32 = i32::MIN;
        if !self.with_operations {
            return NOT_ASKED;
        }
        let allowed = self.call.session.caller.operations_on(topic);
        operation_bits(ResourceType::Topic, allowed)
    }
}

fn partition_on(brokers: &Brokers<'_>, lane: LaneId) -> MetadataResponsePartition {
    let replicas = brokers.replicas(lane);
    MetadataResponsePartition::default()
        .with_error_code(
            replicas
                .leader
                .map_or(Code::LeaderNotAvailable.code(), |_| 0),
        )
        .with_leader_id(replicas.leader.unwrap_or(NO_NODE))
        .with_replica_nodes(replicas.all)
        .with_isr_nodes(replicas.in_sync)
        .with_offline_replicas(replicas.offline)
}
