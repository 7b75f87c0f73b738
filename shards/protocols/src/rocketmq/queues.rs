//! A RocketMQ group's work on queue groups, for both protocols.
//!
//! Nothing is kept here, so a [`Receipt`] works through any connection and node. As text it is one
//! word. A refused one is an [`Error::Queue`].

use std::time::Duration;

use millrace_broker::api::{
    Caller, GetRocketMqGroup, Lease, Pop, PopOptions, Popped, Read, RocketMqSetting,
    SetRocketMqGroup, Settle, SettleAction, TopicHandle,
};
use millrace_model::queue::QueueStart;
use millrace_model::receipt::{Receipt, Settled};
use millrace_model::{Offset, batch};
use millrace_runtime::Permit;
use millrace_state::Error;
use millrace_state::filter::Filter;
pub use millrace_state::queues::GroupSettings;
use millrace_state::queues::{Retry, RocketMqSubscription};

use super::message::Message;

/// Moves a message to the dead-letter topic, whatever attempts it has left.
pub const GIVE_UP: SettleAction = SettleAction::Release {
    retry: Retry::Never,
    nonce: None,
};

pub struct Receive<'a> {
    pub topic: &'a TopicHandle<Read>,
    pub group: &'a str,
    pub filter: Filter,
    /// When the client subscribed with this filter, or 0 if that is unknown. It replaces the filter
    /// of an older subscription. That of a newer one refuses it, for as long as it is in use.
    pub subscribed_ms: i64,
    /// Where a new group starts.
    pub start: QueueStart,
    /// Whether the request itself asks for order. The group's `fifo` setting holds either way.
    pub needs_order: bool,
    pub count: u32,
    pub invisible_ms: u32,
    pub wait: Duration,
    /// Shown as the holder of the leases. A long one is cut.
    pub worker: &'a str,
}

/// One message under a lease.
pub struct Delivery<'a> {
    /// Its `reconsume_times` counts this group's earlier deliveries.
    pub message: Message<'a>,
    pub receipt: Receipt,
    pub partition: u32,
    pub offset: Offset,
    pub stored_ms: i64,
    /// From 1.
    pub attempt: u32,
    /// When the lease ends, by the broker's clock.
    pub until_ms: i64,
}

pub struct Received {
    leases: Vec<Lease>,
    /// Covers the messages. The reply holds it until it is sent.
    pub permit: Permit,
}

impl Received {
    pub fn len(&self) -> usize {
        self.leases.iter().map(|it| it.id.count as usize).sum()
    }

    /// Whether the wait ended first.
    pub fn is_empty(&self) -> bool {
        self.leases.is_empty()
    }

    /// Whether any message has been delivered before.
    pub fn has_retries(&self) -> bool {
        self.leases.iter().any(|lease| lease.attempt > 1)
    }

    /// Each is decoded as it is taken, so give way between them.
    pub fn deliveries(&self) -> impl Iterator<Item = Delivery<'_>> {
        self.leases.iter().flat_map(|lease| {
            let batches = batch::batches(&lease.batches).map_while(Result::ok);
            let records =
                batches.flat_map(|batch| batch.records_in(batch.body()).map_while(Result::ok));
            records.zip(0..).map(|(record, skip)| Delivery {
                message: Message {
                    reconsume_times: lease.attempt.saturating_sub(1) as i32,
                    ..Message::from_record(&record)
                },
                receipt: Receipt {
                    lease: lease.id,
                    skip,
                    count: 1,
                },
                partition: lease.partition,
                offset: Offset(record.offset),
                stored_ms: record.timestamp,
                attempt: lease.attempt,
                until_ms: lease.until_ms,
            })
        })
    }
}

/// Leases messages. A group's first request makes its queue group on the topic.
pub async fn receive(caller: &Caller, request: Receive<'_>) -> Result<Received, Error> {
    let (topic, worker) = (request.topic, request.worker);
    let options = &PopOptions {
        group: request.group.into(),
        filter: request.filter,
        is_ordered: request.needs_order,
        count: request.count,
        invisible_ms: request.invisible_ms,
        wait: request.wait,
        worker: worker[..worker.floor_char_boundary(Pop::WORKER_BYTES_MAX as usize)].into(),
        start: request.start,
        rocketmq: Some(RocketMqSubscription {
            // A client whose clock is ahead must not outrank those that come after it.
            since_ms: request.subscribed_ms.min(caller.host().wall_ms()),
            is_guest: false,
        }),
    };
    let Popped { leases, permit } = caller.send(Pop { topic, options }).await?;
    Ok(Received { leases, permit })
}

/// Does `action` to each receipt's message, and gives their results in order.
pub async fn settle(
    caller: &Caller,
    receipts: Vec<Receipt>,
    action: SettleAction,
) -> Result<Vec<Result<(), Error>>, Error> {
    let results = caller.send(Settle { receipts, action }).await?.await?;
    Ok(results.into_iter().map(|result| result.map(drop)).collect())
}

/// Does `action` to one message.
pub async fn settle_one(caller: &Caller, receipt: Receipt, action: SettleAction) -> Settled<Error> {
    let receipts = vec![receipt];
    let mut results = caller.send(Settle { receipts, action }).await?.await?;
    results.pop().expect("each receipt has a result")
}

/// Gives a result for each receipt, in order.
pub async fn ack(caller: &Caller, receipts: Vec<Receipt>) -> Result<Vec<Result<(), Error>>, Error> {
    settle(caller, receipts, SettleAction::Ack).await
}

/// Ends the leases `invisible_ms` from now, and keeps their receipts valid. A receipt is refused once
/// its message is acknowledged, changed, dead or delivered again, through whichever node.
pub async fn renew(
    caller: &Caller,
    receipts: Vec<Receipt>,
    invisible_ms: u32,
) -> Result<Vec<Result<(), Error>>, Error> {
    settle(caller, receipts, SettleAction::Prolong { invisible_ms }).await
}

/// Ends the lease `invisible_ms` from now, or at once if that is 0. It replaces the receipt, so a
/// [`renew`] of the old one cannot undo it.
pub async fn change_invisible(
    caller: &Caller,
    receipt: Receipt,
    invisible_ms: u32,
) -> Result<Receipt, Error> {
    let action = SettleAction::Renew {
        invisible_ms,
        nonce: None,
    };
    let renewed = settle_one(caller, receipt, action).await?;
    Ok(renewed.map_or(receipt, |(lease, _)| lease.receipt()))
}

/// Moves the message to the dead-letter topic, whatever attempts it has left.
pub async fn dead_now(caller: &Caller, receipt: Receipt) -> Result<(), Error> {
    settle_one(caller, receipt, GIVE_UP).await.map(drop)
}

/// A group that nobody has set up has the default.
pub async fn group_settings(caller: &Caller, group: &str) -> Result<GroupSettings, Error> {
    let found = caller.send(GetRocketMqGroup { group }).await?;
    Ok(found.settings.unwrap_or_default())
}

/// It can be repeated. Deleting the group forgets them.
pub async fn set_group_settings(
    caller: &Caller,
    group: &str,
    settings: GroupSettings,
) -> Result<(), Error> {
    let to = RocketMqSetting::Settings(settings);
    caller.send(SetRocketMqGroup { group, to }).await
}
