//! Listing, describing and aborting transactions, whichever protocol their producers speak.

use millrace_broker::api::{
    AbortTransaction, DescribeTransaction, ListTopicTransactions, ListTransactions,
    TransactionInfo, TransactionProtocol,
};
use millrace_state::transactions::Revocation;
use millrace_wire::v2::extension::{TransactionDescription, TransactionPartition};
use millrace_wire::v2::{Command, Fields};
use serde_json::json;

use super::call::{Call, Handled};
use super::fields::shortened;
use super::payload::Payload;
use super::transactions::{id, refusal_with_id, state};

fn encode(call: &Call, info: TransactionInfo) -> TransactionDescription {
    let cause = |revocation| match revocation {
        Revocation::Timeout => "timeout",
        Revocation::Operator => "operator",
        Revocation::Replaced => "fenced",
    };
    let now_ms = call.session.caller.host().wall_ms();
    let partitions = info.partitions.iter().map(|it| TransactionPartition {
        topic: it.topic.name.clone(),
        partition: it.partition,
        first_offset: it.first_offset.map(u64::from),
    });
    TransactionDescription {
        id: info.who.id.to_string(),
        producer_id: info.who.producer.0,
        epoch: info.who.epoch,
        state: state(info.phase).into(),
        aborted_by: info.revocation.map(|it| cause(it).into()),
        timeout_ms: info.timeout_ms,
        age_ms: info.started_ms.map(|ms| now_ms.saturating_sub(ms).max(0)),
        records: info.write_counts.records,
        offsets: info.write_counts.offsets,
        partitions: partitions.collect(),
        groups: info.groups.iter().map(|name| name.to_string()).collect(),
    }
}

pub(super) fn list(call: &Call, fields: Fields<'_, '_>) -> Handled {
    let topic = fields.text("topic")?.map(|name| call.topic(name));
    let topic = topic.transpose()?;
    let after = shortened(fields.text("after")?.unwrap_or_default());
    let only_unfinished = !fields.optional("all")?.unwrap_or(false);
    call.query(async move |call| {
        let (caller, after) = (&call.session.caller, &*after);
        let found = match &topic {
            Some(topic) => caller.send(ListTopicTransactions { topic, after }).await?,
            None => {
                let request = ListTransactions {
                    after,
                    only_unfinished,
                };
                caller.send(request).await?
            }
        };
        let transactions = found.into_iter().map(|it| encode(&call, it));
        Payload::new(&call)
            .json_reply(&json!({ "transactions": [] }), "transactions", transactions)
            .await
    })
}

/// DESCRIBE_TRANSACTION and ABORT_TRANSACTION.
pub(super) fn describe(call: &Call, fields: Fields<'_, '_>) -> Handled {
    let id = id(fields)?;
    call.query(async move |call| {
        let (caller, id) = (&call.session.caller, &*id);
        let info = match call.command {
            Command::ABORT_TRANSACTION => caller.send(AbortTransaction { id }).await,
            _ => {
                let request = DescribeTransaction {
                    id,
                    protocol: TransactionProtocol::Wire,
                    with_first_offsets: true,
                };
                caller.send(request).await
            }
        };
        let info = info.map_err(|error| refusal_with_id(&call, id, error))?;
        let mut description = encode(&call, info);
        let partitions = std::mem::take(&mut description.partitions).into_iter();
        Payload::new(&call)
            .json_reply(&description, "partitions", partitions)
            .await
    })
}
