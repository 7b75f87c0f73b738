//! Listing, describing and aborting transactions, whichever protocol their producers speak.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use millrace_broker::routing::Router;
use millrace_broker::services::transactions::{Request, TransactionStatus};
use millrace_state::transactions::{Participant, Phase, Revocation};
use millrace_state::{Error, Topic};
use millrace_wire::v2::extension::{TransactionDescription, TransactionPartition};
use millrace_wire::v2::{Command, Fields};
use serde_json::json;

use super::Call;
use super::errors::Refusal;
use super::transactions::{id, named, state};
use crate::connection::Step;

/// The transactions in an answer about one topic.
const HOLDERS_MAX: usize = 256;

fn summarize(shard: &Router, status: &TransactionStatus) -> TransactionDescription {
    let is_unfinished = matches!(status.phase, Phase::Open | Phase::Ending(_));
    let cause = |revocation| match revocation {
        Revocation::Timeout => "timeout",
        Revocation::Operator => "operator",
        Revocation::Replaced => "fenced",
    };
    let age_ms = shard.host.wall_ms().saturating_sub(status.started_ms);
    TransactionDescription {
        id: status.who().id.to_string(),
        producer_id: status.who().producer,
        epoch: status.who().epoch,
        state: state(status.phase).into(),
        aborted_by: status.revocation.map(|it| cause(it).into()),
        timeout_ms: status.timeout_ms,
        age_ms: is_unfinished.then_some(age_ms.max(0)),
        records: status.tally.records,
        offsets: status.tally.offsets,
        partitions: Vec::new(),
        groups: Vec::new(),
    }
}

pub(super) fn list(call: &Call, fields: Fields<'_, '_>) -> Result<Step, Refusal> {
    let catalog = call.session.shard.catalog();
    let topic = fields.text("topic")?.map(|name| catalog.topic(name));
    let topic = topic.transpose()?.cloned();
    (topic.iter()).try_for_each(|topic| call.session.authorize_description(topic))?;
    let after = fields.text("after")?.unwrap_or_default();
    let after: String = after.chars().take(256).collect();
    let all = fields.optional("all")?.unwrap_or(false);
    Ok(Step::Query(call.run(async move |call| {
        let shard = &call.session.shard;
        let transactions = match topic {
            Some(topic) => holders(shard, &topic, &after).await?,
            None => {
                let page = shard.list_transactions(&after, !all).await?;
                page.iter().map(|it| summarize(shard, it)).collect()
            }
        };
        Ok(call.json(&json!({ "transactions": transactions })))
    })))
}

/// The transactions that are open in a topic's partitions.
async fn holders(
    shard: &Rc<Router>,
    topic: &Topic,
    after: &str,
) -> Result<Vec<TransactionDescription>, Error> {
    let numbers = BTreeMap::from_iter(topic.partitions.iter().map(|place| place.id).zip(0..));
    let mut by_id: BTreeMap<Arc<str>, Vec<TransactionPartition>> = BTreeMap::new();
    for hold in shard.holds_on(topic).await? {
        if let Some(&partition) = numbers.get(&hold.partition).filter(|_| *hold.id > *after) {
            by_id
                .entry(hold.id)
                .or_default()
                .push(TransactionPartition {
                    topic: topic.name.clone(),
                    partition,
                    first_offset: hold.first_offset,
                });
        }
    }
    let mut holders = Vec::new();
    for (id, mut partitions) in by_id.into_iter().take(HOLDERS_MAX) {
        partitions.sort_by_key(|it| it.partition);
        match shard.transact(&id, Request::Describe).await {
            Ok(status) => holders.push(TransactionDescription {
                partitions,
                ..summarize(shard, &status)
            }),
            // Its lane is about to find that out too.
            Err(Error::Transaction(_)) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(holders)
}

/// DESCRIBE_TRANSACTION and ABORT_TRANSACTION.
pub(super) fn describe(call: &Call, fields: Fields<'_, '_>) -> Result<Step, Refusal> {
    let id = id(fields)?;
    Ok(Step::Query(call.run(async move |call| {
        let shard = &call.session.shard;
        let request = match call.command {
            Command::ABORT_TRANSACTION => Request::Abort,
            _ => Request::Describe,
        };
        let status = shard.transact(&id, request).await;
        let status = status.map_err(|error| named(&call, &id, error))?;
        let holds = shard.holds_of(&status).await.into_iter();
        let holds = BTreeMap::from_iter(holds.map(|hold| (hold.partition, hold.first_offset)));
        let (catalog, mut description) = (shard.catalog(), summarize(shard, &status));
        for participant in &status.participants {
            match participant {
                Participant::Partition {
                    topic, number, id, ..
                } => {
                    let partition = |topic: &Arc<Topic>| TransactionPartition {
                        topic: topic.name.clone(),
                        partition: *number,
                        first_offset: holds.get(id).copied().flatten(),
                    };
                    (description.partitions).extend(catalog.topic_by_id(*topic).map(partition));
                }
                Participant::Group { name, .. } => description.groups.push(name.to_string()),
                Participant::Lane(_) => {}
            }
        }
        Ok(call.json(&json!(description)))
    })))
}
