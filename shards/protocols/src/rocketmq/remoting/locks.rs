//! The locks by which an orderly consumer has a queue to itself.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_channel::Receiver;
use millrace_broker::api::{Lock, LockAction, Read};
use millrace_runtime::pace;
use millrace_wire::rocketmq::{Command, code};
use serde::{Deserialize, Serialize};

use super::call::Call;
use super::offsets::unmade_queue;
use super::state::State;
use crate::rocketmq::refusal::Refusal;
use crate::rocketmq::retry;

/// What a request holds for each byte of its body, with its reply.
const GROWTH: usize = 6;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Asked {
    consumer_group: String,
    client_id: String,
    mq_set: Vec<Queue>,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct Queue {
    topic: String,
    /// It means nothing, but the client knows its queue by it.
    #[serde(default)]
    broker_name: String,
    queue_id: i64,
}

#[derive(Serialize)]
struct Granted {
    #[serde(rename = "lockOKMQSet")]
    queues: Vec<Queue>,
}

/// A client does not wait for its unlocks. A lock that overtook one would be granted, and then freed.
pub(super) async fn lock(call: &Call) -> Result<Command, Refusal> {
    let earlier = call.session.state::<State>().unlocking.clone();
    end_of(earlier).await;
    let queues = change(call, LockAction::Take).await?;
    let body = serde_json::to_vec(&Granted { queues }).expect("it has only text and numbers");
    Ok(Command::success().with_body(body))
}

pub(super) async fn unlock(call: &Call) -> Result<Command, Refusal> {
    let (_running, own) = async_channel::bounded(1);
    let earlier = call.session.state::<State>().unlocking.replace(own);
    let freed = change(call, LockAction::Free).await.map(drop);
    // The earlier ones may be waiting for it.
    drop(call.caller.take_memory());
    end_of(earlier).await;
    freed.map(|()| Command::success())
}

async fn end_of(unlocks: Option<Receiver<()>>) {
    if let Some(unlocks) = unlocks {
        _ = unlocks.recv().await;
    }
}

/// The queues for which `action` held. One that fails must not cost a consumer its other locks, so
/// its refusal is given only if none held.
async fn change(call: &Call, action: fn(Arc<str>) -> LockAction) -> Result<Vec<Queue>, Refusal> {
    call.caller.reserve(call.request.body.len() * GROWTH).await;
    let asked: Asked = call.json()?;
    let mut topics = BTreeMap::new();
    for Queue { topic, .. } in &asked.mq_set {
        (topics.entry(topic)).or_insert_with(|| retry::find::<Read>(&call.caller, topic));
        pace().await;
    }
    let found = |queue: &Queue| {
        Some((
            topics[&queue.topic].as_ref().ok()?.as_ref()?,
            queue.queue_id,
        ))
    };
    let lock = Lock {
        group: &asked.consumer_group,
        partitions: asked.mq_set.iter().filter_map(found).collect(),
        action: action(asked.client_id.as_str().into()),
    };
    let mut answers = call.caller.send(lock).await?.into_iter();
    let (mut held, mut refusal) = (Vec::new(), None);
    for queue in &asked.mq_set {
        let answer = match &topics[&queue.topic] {
            Ok(Some(_)) => answers
                .next()
                .expect("each has an answer")
                .map_err(Refusal::from),
            // It has nothing to read. Its lock is really taken at the first renewal after it is made.
            Ok(None) => Ok(unmade_queue(queue.queue_id).is_ok()),
            Err(refusal) if refusal.code == code::NO_TOPIC => Ok(false),
            Err(refusal) => Err(refusal.clone()),
        };
        held.push(matches!(answer, Ok(true)));
        refusal = refusal.or(answer.err());
    }
    if let Some(refusal) = refusal.filter(|_| !held.contains(&true)) {
        return Err(refusal);
    }
    let queues = asked.mq_set.into_iter().zip(held);
    Ok(queues
        .filter_map(|(queue, is_held)| is_held.then_some(queue))
        .collect())
}
