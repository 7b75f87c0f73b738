//! The name server's requests.
//!
//! Every node serves every request, so a route lists each live node with all of the topic's queues.
//! Consumers must see a queue once, under a name that never changes. So one node is named [`BROKER`],
//! and the others take only sends: they are where a producer tries again when that one fails.

use std::net::IpAddr;

use millrace_broker::api::{Describe, DescribeCluster, ListTopics, Routes};
use millrace_model::topic::fnv1a_64;
use millrace_runtime::pace;
use millrace_state::cluster::Address;
use millrace_wire::rocketmq::{Command, code};
use serde_json::{Map, Value, json};

use super::call::Call;
use crate::connection::Session;
use crate::rocketmq::names::{
    BROKER, CLUSTER, REPLY_TOPIC, TEMPLATE_QUEUES, TEMPLATE_TOPIC, client_name, sending_broker,
};
use crate::rocketmq::refusal::Refusal;
use crate::rocketmq::retry;

const READ: u8 = 4;
const WRITE: u8 = 2;
const TEMPLATE: u8 = 1;

pub(super) struct Broker<'a> {
    pub name: String,
    pub address: &'a Address,
}

impl Broker<'_> {
    fn describe(&self) -> Value {
        let addresses = json!({"0": self.address.to_string()});
        json!({"cluster": CLUSTER, "brokerName": self.name, "brokerAddrs": addresses})
    }
}

/// The nodes as this client is told of them, with [`BROKER`] first.
pub(super) fn brokers<'a>(routes: &'a Routes, session: &'a Session) -> Vec<Broker<'a>> {
    let mut nodes = routes.serving(&session.listener);
    // All nodes choose alike, and the loss of one moves only its own clients.
    let client = match session.peer.ip().to_canonical() {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    };
    nodes.sort_by_key(|(node, _)| {
        let hash = fnv1a_64(&(client ^ (u128::from(node.0) << 96)).to_be_bytes());
        fnv1a_64(&hash.to_be_bytes())
    });
    let broker = |(at, (node, address))| Broker {
        name: match at {
            0 => BROKER.into(),
            _ => sending_broker(node),
        },
        address,
    };
    nodes.into_iter().enumerate().map(broker).collect()
}

pub(super) async fn route(call: &Call) -> Result<Command, Refusal> {
    let routes = call.caller.send(DescribeCluster).await?;
    let (queues, extra) = match call.text("topic")? {
        TEMPLATE_TOPIC if call.caller.rocketmq_creates_topics() => (TEMPLATE_QUEUES, TEMPLATE),
        TEMPLATE_TOPIC => {
            let remark = "broker.rocketmq_auto_create_topics is off";
            return Err(Refusal::new(code::NO_TOPIC, remark));
        }
        REPLY_TOPIC => (1, 0),
        name => {
            let topic = retry::find::<Describe>(&call.caller, name)?;
            (topic.map_or(1, |topic| topic.partitions.len() as u32), 0)
        }
    };
    let brokers = brokers(&routes, &call.session);
    let queue_data = brokers.iter().map(|broker| {
        let read = if broker.name == BROKER { READ } else { 0 };
        json!({
            "brokerName": broker.name,
            "readQueueNums": queues,
            "writeQueueNums": queues,
            "perm": read | WRITE | extra,
            "topicSysFlag": 0,
        })
    });
    let route = json!({
        "brokerDatas": Vec::from_iter(brokers.iter().map(Broker::describe)),
        "filterServerTable": {},
        "queueDatas": Vec::from_iter(queue_data),
    });
    Ok(Command::success().with_body(route.to_string()))
}

pub(super) async fn cluster(call: &Call) -> Result<Command, Refusal> {
    let routes = call.caller.send(DescribeCluster).await?;
    let brokers = brokers(&routes, &call.session);
    let table = Map::from_iter(brokers.iter().map(|it| (it.name.clone(), it.describe())));
    let names = Vec::from_iter(brokers.iter().map(|it| &it.name));
    let cluster = json!({"brokerAddrTable": table, "clusterAddrTable": {CLUSTER: names}});
    Ok(Command::success().with_body(cluster.to_string()))
}

pub(super) async fn topics(call: &Call) -> Result<Command, Refusal> {
    let topics = call.caller.send(ListTopics).await?;
    let bytes = topics.iter().map(|topic| topic.name.len() + 3).sum();
    call.caller.reserve(bytes).await;
    let mut body = String::with_capacity(bytes + 16);
    body.push_str("{\"topicList\":[");
    let names = topics.iter().filter_map(|topic| client_name(&topic.name));
    for (at, name) in names.enumerate() {
        // No letter of a topic's name needs an escape.
        body.extend([if at > 0 { ",\"" } else { "\"" }, &name, "\""]);
        pace().await;
    }
    body.push_str("]}");
    Ok(Command::success().with_body(body))
}
