//! Where a topic's clients should go.
//!
//! The broker picks the partition of a send, and a receive takes from any. So a queue stands for a node,
//! and a route has one for each that is live.

use std::net::IpAddr;

use millrace_broker::api::{Describe, DescribeCluster};
use millrace_model::NodeId;
use millrace_state::cluster;
use millrace_wire::rocketmq::grpc::{
    Address, AddressScheme, Assignment, Broker, Endpoints, MessageQueue, MessageType, Permission,
    QueryAssignmentRequest, QueryAssignmentResponse, QueryRouteRequest, QueryRouteResponse,
    Resource, Status,
};

use super::call::{Answer, Call, topic_name};
use super::status::Failure;
use crate::rocketmq::names::sending_broker;
use crate::rocketmq::topics;

/// Python's client checks these even when it is told not to.
const MESSAGE_TYPES: [MessageType; 4] = [
    MessageType::Normal,
    MessageType::Fifo,
    MessageType::Delay,
    MessageType::Transaction,
];

pub(super) async fn route(call: &Call, request: QueryRouteRequest) -> Result<Answer, Failure> {
    let reply = QueryRouteResponse {
        status: Some(Status::ok()),
        message_queues: queues(call, &request.topic).await?,
    };
    Ok(Answer::new(&reply, &reply.status))
}

/// Every push consumer reads at every node, so it goes on while one is down.
pub(super) async fn assignment(
    call: &Call,
    request: QueryAssignmentRequest,
) -> Result<Answer, Failure> {
    let assign = |queue| Assignment {
        message_queue: Some(queue),
    };
    let queues = queues(call, &request.topic).await?;
    let reply = QueryAssignmentResponse {
        status: Some(Status::ok()),
        assignments: queues.into_iter().map(assign).collect(),
    };
    Ok(Answer::new(&reply, &reply.status))
}

async fn queues(call: &Call, topic: &Option<Resource>) -> Result<Vec<MessageQueue>, Failure> {
    let routes = call.caller.send(DescribeCluster).await?;
    topics::find_or_create::<Describe>(&call.caller, topic_name(topic)?, None).await?;
    let listener = &call.client.session().listener;
    let queue = |(node, address)| MessageQueue {
        topic: topic.clone(),
        id: 0,
        permission: Permission::ReadWrite.into(),
        broker: Some(broker(node, address)),
        accept_message_types: MESSAGE_TYPES.map(i32::from).into(),
    };
    Ok(routes.serving(listener).into_iter().map(queue).collect())
}

fn broker(node: NodeId, address: &cluster::Address) -> Broker {
    let (scheme, host) = match address.host.parse() {
        Ok(IpAddr::V4(_)) => (AddressScheme::Ipv4, address.host.clone()),
        // The SDKs join it to its port with a colon.
        Ok(IpAddr::V6(host)) => (AddressScheme::Ipv6, format!("[{host}]")),
        Err(_) => (AddressScheme::DomainName, address.host.clone()),
    };
    let port = address.port.into();
    Broker {
        name: sending_broker(node),
        endpoints: Some(Endpoints {
            scheme: scheme.into(),
            addresses: vec![Address { host, port }],
        }),
    }
}
