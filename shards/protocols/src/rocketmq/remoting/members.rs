//! Heartbeats, and the members of consumer groups. The members divide a topic's queues among
//! themselves, so all they need is the same list of ids, and word when it changes.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use millrace_broker::api::{
    self, Caller, ClientSink, ConnectedClient, ConsumerInfo, DescribeClients, GroupClient,
    JoinAsClient, ListClientIds, Names, Request, SubscriptionInfo, Undelivered,
};
use millrace_runtime::pace;
use millrace_state::Error;
use millrace_state::filter::Filter;
use millrace_wire::rocketmq::{Command, code};
use serde::Deserialize;
use serde_json::json;

use super::call::Call;
use super::halves;
use crate::connection::{PushError, Pusher, Session};
use crate::rocketmq::filters;
use crate::rocketmq::names::{client_name, stored_name};
use crate::rocketmq::refusal::Refusal;

const MEMBERS_CHANGED: i32 = 40;
/// The memory that a heartbeat takes for each of its bytes, once its filters are parsed.
const HEARTBEAT_GROWTH: usize = 16;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Heartbeat {
    #[serde(rename = "clientID")]
    client_id: String,
    producer_data_set: Option<Vec<Producer>>,
    consumer_data_set: Option<Vec<Consumer>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Producer {
    group_name: String,
}

/// Clients differ in whether they write an enum, or a long number, as a string.
#[derive(Deserialize)]
#[serde(untagged)]
enum Scalar {
    Text(String),
    Number(i64),
}

/// Its name is required, as a subscription's topic is, or three bytes would make a hundred.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Consumer {
    group_name: String,
    consume_type: Option<Scalar>,
    message_model: Option<Scalar>,
    consume_from_where: Option<Scalar>,
    subscription_data_set: Option<Vec<SubscriptionData>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct SubscriptionData {
    topic: String,
    sub_string: Option<String>,
    expression_type: Option<String>,
    sub_version: Option<Scalar>,
    #[serde(default)]
    class_filter_mode: bool,
}

impl SubscriptionData {
    fn expression(&self) -> &str {
        self.sub_string.as_deref().unwrap_or_default()
    }

    fn expression_type(&self) -> &str {
        let given = self.expression_type.as_deref();
        given.filter(|it| !it.is_empty()).unwrap_or("TAG")
    }

    fn filter(&self) -> Result<Filter, Error> {
        if self.class_filter_mode {
            let reason = "a Java class cannot be a filter".into();
            return Err(Error::InvalidFilter { reason });
        }
        filters::compile(self.expression_type(), self.expression())
    }

    fn version(&self) -> i64 {
        match &self.sub_version {
            Some(Scalar::Number(version)) => *version,
            Some(Scalar::Text(text)) => text.parse().unwrap_or(0),
            None => 0,
        }
    }
}

struct Sink(Pusher, Caller);

impl ClientSink for Sink {
    fn members_changed(&self, group: &str) {
        let notice = Command::oneway(MEMBERS_CHANGED).with("consumerGroup", group);
        _ = self.0.push(notice.encode());
    }

    fn push_reply(&self, frame: &[u8]) -> Result<(), Undelivered> {
        // Its user or its secret may have gone since it asked.
        if self.1.has_authentication() && self.1.user_name().is_none() {
            return Err(Undelivered::NotConnected);
        }
        let pushed = (self.0.check_room()).and_then(|()| self.0.push(frame.to_vec()));
        pushed.map_err(|error| match error {
            PushError::Full => Undelivered::Busy,
            PushError::Closed => Undelivered::NotConnected,
        })
    }
}

/// Enters the connection in the node's table, unless it is there.
pub(super) fn connected(session: &Session) -> Rc<ConnectedClient> {
    let sink = || Sink(session.pusher(), session.caller.clone());
    let connect = || Rc::new(session.caller.connect_client(sink()));
    (session.client.borrow_mut().get_or_insert_with(connect)).clone()
}

/// What a heartbeat said of one group and topic.
#[derive(Clone)]
pub(super) struct Subscription {
    pub filter: Result<Filter, Refusal>,
    pub version: i64,
}

/// From this connection's own heartbeat. `topic` is as the client names it.
pub(super) fn subscription(call: &Call, group: &str, topic: &str) -> Option<Subscription> {
    let found = (call.session.client.borrow().as_ref())?.subscription(group, topic)?;
    Some(Subscription {
        filter: found.filter.map_err(Refusal::from),
        version: found.version,
    })
}

/// The id under which this connection is a member of `group`.
pub(super) fn own_id(call: &Call, group: &str) -> Option<Arc<str>> {
    call.session.client.borrow().as_ref()?.client_id(group)
}

/// The group's members on all live nodes, sorted and each once.
pub(super) async fn member_ids(call: &Call, group: &str) -> Result<Vec<Arc<str>>, Refusal> {
    Ok(call.caller.send(ListClientIds { group }).await?)
}

/// A group that is refused does not keep the client out of its others.
pub(super) async fn heartbeat(call: &Call) -> Result<Command, Refusal> {
    let bytes = call.request.body.len() * HEARTBEAT_GROWTH;
    call.caller.reserve(bytes).await;
    let heartbeat: Heartbeat = call.json()?;
    let producers = heartbeat.producer_data_set.iter().flatten();
    halves::note_producer_groups(call, producers.map(|it| &*it.group_name));

    let peer = call.session.peer;
    let client = GroupClient {
        id: heartbeat.client_id.into(),
        address: std::net::SocketAddr::new(peer.ip().to_canonical(), peer.port()).to_string(),
        language: call.request.language.into(),
        version: call.request.version,
    };
    let mut result = Ok(Command::success());
    for consumer in heartbeat.consumer_data_set.iter().flatten() {
        if let Err(error) = join(call, &client, consumer).await {
            if let Error::Access(_) = error {
                leave_group(call, &consumer.group_name).await?;
            }
            result = result.and(Err(error.into()));
        }
        pace().await;
    }
    result
}

async fn join(call: &Call, client: &GroupClient, consumer: &Consumer) -> Result<(), Error> {
    let (mut subscriptions, mut shown) = (BTreeMap::new(), Vec::new());
    for data in consumer.subscription_data_set.iter().flatten() {
        // No pull can name any other.
        let Ok(topic) = stored_name(&data.topic) else {
            continue;
        };
        let (filter, version) = (data.filter(), data.version());
        subscriptions.insert(data.topic.clone(), api::Subscription { filter, version });
        shown.push(SubscriptionInfo {
            topic: topic.into(),
            expression_type: data.expression_type().into(),
            expression: data.expression().into(),
            is_allowed: false,
            version,
        });
        pace().await;
    }
    let word = |value: &Option<Scalar>| match value {
        Some(Scalar::Text(text)) => text.clone(),
        _ => String::new(),
    };
    let join = JoinAsClient {
        connection: &connected(&call.session),
        group: &consumer.group_name,
        client: client.clone(),
        consumer: ConsumerInfo {
            consume_type: word(&consumer.consume_type),
            message_model: word(&consumer.message_model),
            start: word(&consumer.consume_from_where),
            subscriptions: shown,
        },
        subscriptions,
    };
    call.caller.send(join).await
}

/// It ends only what this connection began, whichever client id it names.
pub(super) async fn leave(call: &Call) -> Result<Command, Refusal> {
    if let Some(group) = call.optional_text("producerGroup") {
        halves::forget_producer_group(call, group);
    }
    if let Some(group) = call.optional_text("consumerGroup") {
        leave_group(call, group).await?;
    }
    Ok(Command::success())
}

async fn leave_group(call: &Call, group: &str) -> Result<(), Error> {
    let client = call.session.client.borrow().clone();
    match client {
        Some(client) => client.leave(group).await,
        None => Ok(()),
    }
}

/// An empty list would have every consumer drop its queues, and an error changes nothing.
pub(super) async fn list(call: &Call) -> Result<Command, Refusal> {
    let ids = member_ids(call, call.text("consumerGroup")?).await?;
    if ids.is_empty() {
        return Err(Refusal::new(code::ERROR, "the group has no members"));
    }
    let bytes = ids.iter().map(|id| 2 * id.len()).sum();
    call.caller.reserve(bytes).await;
    let ids = json_items(ids.iter().map(|id| json!(id).to_string())).await;
    Ok(Command::success().with_body(format!(r#"{{"consumerIdList":[{ids}]}}"#)))
}

/// Joins the items of a long array or object.
pub(super) async fn json_items(items: impl Iterator<Item = String>) -> String {
    let mut text = String::new();
    for item in items {
        text.extend([if text.is_empty() { "" } else { "," }, &item]);
        pace().await;
    }
    text
}

pub(super) async fn check_filter(call: &Call) -> Result<Command, Refusal> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Check {
        group: Option<String>,
        subscription_data: SubscriptionData,
    }
    let check: Check = call.json()?;
    call.caller.check(JoinAsClient::ACCESS, || Names {
        group: check.group.as_deref(),
        ..Names::default()
    })?;
    check.subscription_data.filter()?;
    Ok(Command::success())
}

pub(super) async fn connections(call: &Call) -> Result<Command, Refusal> {
    let group = call.text("consumerGroup")?;
    let found = call.caller.send(DescribeClients { group }).await?;
    if found.clients.is_empty() {
        let remark = "the group has no members";
        return Err(Refusal::new(code::CONSUMER_NOT_ONLINE, remark));
    }
    let (clients, consumer) = (&found.clients, &found.consumer);
    let bytes = (clients.iter().map(|it| it.id.len()))
        .chain(consumer.subscriptions.iter().map(|it| it.expression.len()));
    call.caller
        .reserve(bytes.map(|it| 512 + 4 * it).sum())
        .await;
    let connections = clients.iter().map(|it| {
        json!({"clientId": it.id, "clientAddr": it.address, "language": it.language, "version": it.version})
            .to_string()
    });
    let subscriptions = consumer.subscriptions.iter().filter_map(|it| {
        let topic = json!(client_name(&it.topic)?);
        let filter = filters::compile(&it.expression_type, &it.expression).unwrap_or_default();
        let data = json!({
            "topic": topic,
            "subString": it.expression,
            "expressionType": it.expression_type,
            "subVersion": it.version,
            "tagsSet": Vec::from_iter(filter.tags().iter().flat_map(|it| it.split("||"))),
        });
        Some(format!("{topic}:{data}"))
    });
    let word = |word: &str| json!(Some(word).filter(|it| !it.is_empty()));
    let body = format!(
        r#"{{"connectionSet":[{}],"subscriptionTable":{{{}}},"consumeType":{},"messageModel":{},"consumeFromWhere":{}}}"#,
        json_items(connections).await,
        json_items(subscriptions).await,
        word(&consumer.consume_type),
        word(&consumer.message_model),
        word(&consumer.start),
    );
    Ok(Command::success().with_body(body))
}
