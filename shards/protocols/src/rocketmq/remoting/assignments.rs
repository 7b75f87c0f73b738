//! What a client reads if it leaves that to the broker, and whether it POPs or pulls.

use millrace_broker::api::{Describe, GetRocketMqGroup, RocketMqSetting, SetRocketMqGroup};
use millrace_wire::rocketmq::{Command, code};
use serde::Deserialize;
use serde_json::{Value, json};

use super::call::Call;
use super::members;
use crate::rocketmq::names::BROKER;
use crate::rocketmq::refusal::Refusal;
use crate::rocketmq::{retry, topics};

/// What a queue takes as a value and as text, beside its topic's name.
const ASSIGNMENT_BYTES: usize = 128;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Query {
    topic: String,
    consumer_group: String,
    client_id: String,
    strategy_name: Option<String>,
    message_model: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct SetMode {
    topic: String,
    consumer_group: String,
    mode: Mode,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "UPPERCASE")]
enum Mode {
    Pop,
    Pull,
}

/// The queues of the member at `place`, as the client's own strategies would divide them.
fn share(queues: usize, place: usize, members: usize, is_circular: bool) -> Vec<usize> {
    if is_circular {
        return (place..queues).step_by(members).collect();
    }
    let first = |place: usize| place * (queues / members) + place.min(queues % members);
    (first(place)..first(place + 1)).collect()
}

/// 400.
pub(super) async fn query(call: &Call) -> Result<Command, Refusal> {
    let query: Query = call.json()?;
    let (group, is_retry) = (
        &*query.consumer_group,
        query.topic.starts_with(retry::TOPIC_PREFIX),
    );
    let settings = call.caller.send(GetRocketMqGroup { group }).await?;
    let (count, is_pulled) = match topics::find::<Describe>(&call.caller, &query.topic) {
        Ok(it) => (
            it.partitions.len(),
            is_retry || settings.pulled.contains(&it.id),
        ),
        // It has a route, and an empty queue, before its first retry.
        Err(refusal) if is_retry && refusal.code == code::NO_TOPIC => (1, true),
        Err(refusal) => return Err(refusal),
    };
    let assign = |id: Value, mode| {
        let queue = json!({ "topic": query.topic, "brokerName": BROKER, "queueId": id });
        json!({ "messageQueue": queue, "mode": mode }).to_string()
    };
    let reply = |list: &str| {
        Command::success().with_body(format!("{{\"messageQueueAssignments\":{list}}}"))
    };
    let queues = if query.message_model.as_deref() == Some("BROADCASTING") {
        share(count, 0, 1, false)
    } else if is_pulled {
        let ids = members::member_ids(call, group).await?;
        let Some(place) = ids.iter().position(|id| **id == *query.client_id) else {
            // The client then keeps what it has, and asks again.
            return Ok(reply("null"));
        };
        let is_circular = query.strategy_name.as_deref() == Some("AVG_BY_CIRCLE");
        share(count, place, ids.len(), is_circular)
    } else {
        return Ok(reply(&format!("[{}]", assign((-1).into(), "POP"))));
    };
    let bytes = queues.len() * (ASSIGNMENT_BYTES + query.topic.len());
    call.caller.reserve(3 * bytes).await;
    let mut list = Vec::with_capacity(queues.len());
    for id in queues {
        list.push(assign(id.into(), "PULL"));
        millrace_runtime::pace().await;
    }
    Ok(reply(&format!("[{}]", list.join(","))))
}

/// 401.
pub(super) async fn set_mode(call: &Call) -> Result<Command, Refusal> {
    let request: SetMode = call.json()?;
    if request.topic.starts_with(retry::TOPIC_PREFIX) {
        let remark = "a retry topic is always pulled";
        return Err(Refusal::new(code::NO_PERMISSION, remark));
    }
    let to = RocketMqSetting::Mode {
        topic: &topics::find(&call.caller, &request.topic)?,
        is_pulled: request.mode == Mode::Pull,
    };
    let group = &request.consumer_group;
    call.caller.send(SetRocketMqGroup { group, to }).await?;
    Ok(Command::success())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_queue_goes_to_exactly_one_member_and_shares_are_even() {
        for (queues, members) in (1..20).flat_map(|queues| (1..9).map(move |it| (queues, it))) {
            for is_circular in [false, true] {
                let of = |place| share(queues, place, members, is_circular);
                assert!((0..members).all(|place| of(place).len() <= queues.div_ceil(members)));
                let mut all = Vec::from_iter((0..members).flat_map(of));
                all.sort_unstable();
                assert_eq!(all, Vec::from_iter(0..queues));
            }
        }
    }
}
