//! Discovery: ApiVersions, Metadata, DescribeCluster and FindCoordinator.

use std::collections::BTreeSet;

use kafka_protocol::messages::api_versions_response::ApiVersion;
use kafka_protocol::messages::describe_cluster_response::DescribeClusterBroker;
use kafka_protocol::messages::find_coordinator_response::Coordinator;
use kafka_protocol::messages::metadata_response::{
    MetadataResponseBroker, MetadataResponsePartition, MetadataResponseTopic,
};
use kafka_protocol::messages::{
    ApiVersionsRequest, ApiVersionsResponse, BrokerId, DescribeClusterRequest,
    DescribeClusterResponse, FindCoordinatorRequest, FindCoordinatorResponse, MetadataRequest,
    MetadataResponse, TopicName,
};
use kafka_protocol::protocol::StrBytes;
use millrace_broker::api::{
    Describe, DescribeBroker, DescribeCluster, FindGroupCoordinator, FindTransactionCoordinator,
    ListNodes, ListTopics, TopicHandle,
};
use millrace_model::Permission;
use millrace_model::topic::is_valid_topic_name;
use millrace_state::topics::{Expect, RESERVED_NAME, TopicChange};
use millrace_state::{Error, Operation, Placement};
use millrace_wire::kafka::APIS;
use uuid::Uuid;

use super::brokers::{Broker, Brokers};
use super::call::Call;
use super::errors::{self, Code, Refusal};
use super::text::text;
use super::topic_change;
use crate::connection::{PendingReply, Reply};

/// One Metadata request creates no more topics. The client is told to ask again for the rest.
const CREATIONS_MAX: usize = 32;
const NO_NODE: BrokerId = BrokerId(-1);

/// Kafka's ACL operations, as bits.
mod operations {
    pub const READ: i32 = 1 << 3;
    pub const WRITE: i32 = 1 << 4;
    /// Create, alter and describe, configs too.
    const ADMINISTER: i32 = 1 << 5 | 1 << 7 | 1 << 8 | 1 << 10 | 1 << 11;
    /// With delete.
    pub const ON_ANY_TOPIC: i32 = ADMINISTER | 1 << 6;
    /// With cluster actions and idempotent writes.
    pub const ON_CLUSTER: i32 = ADMINISTER | 1 << 9 | 1 << 12;
    pub const DESCRIBE: i32 = 1 << 8 | 1 << 10;

    pub fn if_admin(call: &crate::kafka::call::Call, bits: i32) -> i32 {
        bits * i32::from(call.session.caller.has(millrace_model::Permission::Admin))
    }
}

fn advertised() -> ApiVersionsResponse {
    let ranges = APIS.iter().map(|api| {
        ApiVersion::default()
            .with_api_key(api.key)
            .with_max_version(api.version_max)
    });
    ApiVersionsResponse::default().with_api_keys(ranges.collect())
}

pub(super) async fn api_versions(_: Call, _: ApiVersionsRequest) -> ApiVersionsResponse {
    advertised()
}

/// A newer client gets the one version that all can read, and asks again.
pub(super) fn refuse_api_versions(mut call: Call) -> PendingReply {
    call.note_refused_version();
    call.version = 0;
    let reply = call.reply(&advertised().with_error_code(Code::UnsupportedVersion.code()));
    PendingReply::Query(reply.ready())
}

pub(super) async fn metadata(call: Call, request: MetadataRequest) -> Reply {
    // Without the cluster's id, clients would take this for another cluster and forget their nodes.
    let caller = &call.session.caller;
    if let Err(error) = caller.send(DescribeCluster).await {
        return call.close(&format!("metadata was asked for, and {error}"));
    }
    let mut topics = Vec::new();
    match request
        .topics
        .filter(|asked| call.version > 0 || !asked.is_empty())
    {
        None => match caller.send(ListTopics).await {
            Ok(all) => topics.extend(all.into_iter().map(Ok)),
            // The reply has no field for an error, and clients would believe a shorter list.
            Err(error) => return call.close(&format!("all topics were asked for, and {error}")),
        },
        Some(asked) => {
            let may_create = request.allow_auto_topic_creation
                && caller.has(Permission::Admin)
                && (caller.send(DescribeBroker).await).is_ok_and(|it| it.auto_creates_topics);
            let mut creations_left = may_create.then_some(CREATIONS_MAX);
            // Each topic is described once, so no reply is much larger than the one for all.
            let mut described = BTreeSet::new();
            for asked in asked {
                let found = match &asked.name {
                    Some(name) if asked.topic_id.is_nil() => {
                        find_or_create(&call, name, &mut creations_left).await
                    }
                    _ => call
                        .topic_with_id(asked.topic_id)
                        .map_err(|refusal| refusal.code.code()),
                };
                // Before version 12 a name cannot be null.
                let name = asked.name.or((call.version < 12).then(TopicName::default));
                match found {
                    Ok(topic) if described.insert(topic.id) => topics.push(Ok(topic)),
                    Ok(_) => {}
                    Err(code) => topics.push(Err(MetadataResponseTopic::default()
                        .with_error_code(code)
                        .with_name(name)
                        .with_topic_id(asked.topic_id))),
                }
            }
        }
    }
    // One moment's routes, so that every leader is among the brokers.
    let (brokers, with_operations) = (call.brokers(), request.include_topic_authorized_operations);
    let describe = |found: Result<TopicHandle<Describe>, _>| match found {
        Ok(topic) => describe_topic(&call, &brokers, &topic, with_operations),
        Err(refused) => refused,
    };
    let broker = |Broker { id, host, port }| {
        MetadataResponseBroker::default()
            .with_node_id(id)
            .with_host(host)
            .with_port(port)
    };
    let mut response = MetadataResponse::default()
        .with_brokers(brokers.brokers().into_iter().map(broker).collect())
        .with_cluster_id(Some(brokers.cluster_id()))
        .with_controller_id(brokers.controller())
        .with_topics(topics.into_iter().map(describe).collect());
    if request.include_cluster_authorized_operations {
        response.cluster_authorized_operations =
            operations::if_admin(&call, operations::ON_CLUSTER);
    }
    call.reply(&response)
}

async fn find_or_create(
    call: &Call,
    name: &str,
    creations_left: &mut Option<usize>,
) -> Result<TopicHandle<Describe>, i16> {
    let left = match (call.topic(name), creations_left) {
        // As in Kafka, a caller who may describe no topic gets the same answer for every name.
        (Err(Error::TopicNotFound { .. } | Error::NotReady), _) if !is_valid_topic_name(name) => {
            return Err(errors::code(&Error::InvalidTopicName));
        }
        (Err(Error::TopicNotFound { .. }), Some(left)) if name != RESERVED_NAME => left,
        (found, _) => return found.map_err(|error| errors::code(&error)),
    };
    let ask_again = Code::LeaderNotAvailable.code();
    *left = left.checked_sub(1).ok_or(ask_again)?;
    let change = TopicChange::Define {
        expect: Expect::Either,
        partitions: None,
        settings: Vec::new(),
    };
    let created = topic_change::change(call, name, change, false).await;
    created.map_err(|refusal| match call.failed(refusal).code {
        code if code.is_retriable() => ask_again,
        code => code.code(),
    })
}

fn describe_topic(
    call: &Call,
    brokers: &Brokers,
    topic: &TopicHandle<Describe>,
    with_operations: bool,
) -> MetadataResponseTopic {
    let partition = |(number, place): (i32, &Placement)| {
        let replicas = brokers.replicas(place.lane);
        MetadataResponsePartition::default()
            .with_error_code(
                replicas
                    .leader
                    .map_or(Code::LeaderNotAvailable.code(), |_| 0),
            )
            .with_partition_index(number)
            .with_leader_id(replicas.leader.unwrap_or(NO_NODE))
            .with_leader_epoch(brokers.leader_epoch(*place))
            .with_replica_nodes(replicas.all)
            .with_isr_nodes(replicas.in_sync)
            .with_offline_replicas(replicas.offline)
    };
    let mut described = MetadataResponseTopic::default()
        .with_name(Some(TopicName(text(&topic.name))))
        .with_topic_id(Uuid::from_u128(topic.uuid()))
        .with_partitions((0..).zip(&topic.partitions).map(partition).collect());
    if with_operations {
        let allowed = |operation, bit| bit * i32::from(call.session.caller.may(topic, operation));
        described.topic_authorized_operations = operations::DESCRIBE
            | operations::if_admin(call, operations::ON_ANY_TOPIC)
            | allowed(Operation::Read, operations::READ)
            | allowed(Operation::Write, operations::WRITE);
    }
    described
}

pub(super) async fn describe(
    call: Call,
    request: DescribeClusterRequest,
) -> DescribeClusterResponse {
    const BROKERS: i8 = 1;
    const MISMATCHED_ENDPOINT_TYPE: Code = Code::Unknown(114);
    let brokers = match call.send(ListNodes).await {
        Ok(routes) => Brokers(routes),
        Err(error) => {
            return DescribeClusterResponse::default().with_error_code(errors::code(&error));
        }
    };
    let mut response = DescribeClusterResponse::default()
        .with_cluster_id(brokers.cluster_id())
        .with_controller_id(brokers.controller());
    if request.endpoint_type != BROKERS {
        let reason = "Millrace has only broker endpoints";
        (response.error_code, response.error_message) =
            Refusal::new(MISMATCHED_ENDPOINT_TYPE, reason).into_parts();
        return response;
    }
    if request.include_cluster_authorized_operations {
        response.cluster_authorized_operations =
            operations::if_admin(&call, operations::ON_CLUSTER);
    }
    let broker = |Broker { id, host, port }| {
        DescribeClusterBroker::default()
            .with_broker_id(id)
            .with_host(host)
            .with_port(port)
    };
    response.with_brokers(brokers.brokers().into_iter().map(broker).collect())
}

pub(super) async fn find_coordinator(
    call: Call,
    request: FindCoordinatorRequest,
) -> FindCoordinatorResponse {
    const GROUP: i8 = 0;
    const TRANSACTION: i8 = 1;
    let (caller, key_type) = (&call.session.caller, request.key_type);
    let locate = async |key: &str| {
        let node = match key_type {
            GROUP => caller.send(FindGroupCoordinator { group: key }).await?,
            TRANSACTION => caller.send(FindTransactionCoordinator { id: key }).await?,
            _ => return Err(Refusal::new(Code::InvalidRequest, "unknown key type")),
        };
        (node.as_ref().and_then(Broker::of)).ok_or(Code::CoordinatorNotAvailable.into())
    };
    let find = async |key: StrBytes| {
        let found = locate(&key).await;
        let mut coordinator = Coordinator::default().with_key(key);
        match found {
            Ok(Broker { id, host, port }) => {
                coordinator.error_message = None;
                coordinator.with_node_id(id).with_host(host).with_port(port)
            }
            Err(refusal) => {
                (coordinator.error_code, coordinator.error_message) =
                    call.failed(refusal).into_parts();
                coordinator.with_node_id(NO_NODE).with_port(-1)
            }
        }
    };
    let response = FindCoordinatorResponse::default();
    if call.version >= 4 {
        let mut coordinators = Vec::new();
        for key in request.coordinator_keys {
            coordinators.push(find(key).await);
        }
        return response.with_coordinators(coordinators);
    }
    let found = find(request.key).await;
    response
        .with_error_code(found.error_code)
        .with_error_message(found.error_message)
        .with_node_id(found.node_id)
        .with_host(found.host)
        .with_port(found.port)
}
