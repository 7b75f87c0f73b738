//! Discovery: ApiVersions, DescribeCluster and FindCoordinator.

use kafka_protocol::messages::api_versions_response::ApiVersion;
use kafka_protocol::messages::describe_cluster_response::DescribeClusterBroker;
use kafka_protocol::messages::find_coordinator_response::Coordinator;
use kafka_protocol::messages::{
    ApiVersionsRequest, ApiVersionsResponse, BrokerId, DescribeClusterRequest,
    DescribeClusterResponse, FindCoordinatorRequest, FindCoordinatorResponse,
};
use kafka_protocol::protocol::StrBytes;
use millrace_broker::api::{FindGroupCoordinator, FindTransactionCoordinator, ListNodes};
use millrace_model::acl::{CLUSTER_NAME, ResourceType};
use millrace_wire::kafka::APIS;

use super::acls::operation_bits;
use super::brokers::{Broker, Brokers};
use super::call::Call;
use super::errors::{self, Code, Refusal};
use super::listing::Listing;
use crate::connection::{PendingReply, Reply};

pub(super) const NO_NODE: BrokerId = BrokerId(-1);

/// The field `cluster_authorized_operations`.
pub(super) fn cluster_operations(call: &Call) -> i32 {
    let allowed = (call.session.caller).operations(ResourceType::Cluster, CLUSTER_NAME);
    operation_bits(ResourceType::Cluster, allowed)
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

pub(super) async fn describe(
    call: Call,
    request: DescribeClusterRequest,
) -> DescribeClusterResponse {
    const BROKERS: i8 = 1;
    const MISMATCHED_ENDPOINT_TYPE: Code = Code::Unknown(114);
    let brokers = match call.send(ListNodes).await {
        Ok(routes) => Brokers(routes, &call.session.listener),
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
        response.cluster_authorized_operations = cluster_operations(&call);
    }
    let broker = |Broker { id, host, port }| {
        DescribeClusterBroker::default()
            .with_broker_id(id)
            .with_host(host)
            .with_port(port)
    };
    response.with_brokers(brokers.brokers().into_iter().map(broker).collect())
}

pub(super) async fn find_coordinator(call: Call, request: FindCoordinatorRequest) -> Reply {
    const GROUP: i8 = 0;
    const TRANSACTION: i8 = 1;
    let (caller, key_type) = (&call.session.caller, request.key_type);
    let locate = async |key: &str| {
        let node = match key_type {
            GROUP => caller.send(FindGroupCoordinator { group: key }).await?,
            TRANSACTION => caller.send(FindTransactionCoordinator { id: key }).await?,
            _ => return Err(Refusal::new(Code::InvalidRequest, "unknown key type")),
        };
        let broker = node.and_then(|node| call.brokers().broker(node.id));
        broker.ok_or(Code::CoordinatorNotAvailable.into())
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
        let mut coordinators = Listing::new(&call);
        for key in request.coordinator_keys {
            coordinators.push_leaf(find(key).await).await;
        }
        return coordinators.reply(response, |it| &mut it.coordinators);
    }
    let found = find(request.key).await;
    call.reply(
        &response
            .with_error_code(found.error_code)
            .with_error_message(found.error_message)
            .with_node_id(found.node_id)
            .with_host(found.host)
            .with_port(found.port),
    )
}
