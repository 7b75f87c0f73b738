//! Reading a topic as a work queue, and looking after its queue groups.

use std::num::NonZeroU64;
use std::ops::RangeInclusive;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};

use millrace_model::queue::{
    INVISIBLE_MS_MAX, INVISIBLE_MS_MIN, POP_WAIT_MS_MAX, QUEUE_BATCH_MAX, QueueDescription,
};
use millrace_model::receipt::{Receipt, Settled};
use millrace_model::{LaneId, Permission};
use millrace_replication::{Answer, Responder};
use millrace_runtime::run_or_spawn;
use millrace_state::filter::Filter;
use millrace_state::queues::{GroupChange, Settlement};
use millrace_state::transactions::Transactor;
use millrace_state::{Error, Operation};

use super::access::Access;
use super::handles::{Describe, Read, TopicHandle};
use super::request::{Request, check_range};
use super::scope::Scope;
use crate::services::queues::{PopOptions, Popped};

/// Leases messages. It waits for the read quotas, and fails once the caller may no longer read the
/// topic. The first POP of a group makes the group and its dead-letter topic.
pub struct Pop<'a> {
    pub topic: &'a TopicHandle<Read>,
    pub options: &'a PopOptions,
}

/// The ranges that a request must keep to.
impl Pop<'_> {
    pub const COUNT: RangeInclusive<u32> = 1..=QUEUE_BATCH_MAX;
    pub const INVISIBLE_MS: RangeInclusive<u32> = INVISIBLE_MS_MIN..=INVISIBLE_MS_MAX;
    pub const WAIT_MS: RangeInclusive<u32> = 0..=POP_WAIT_MS_MAX;
    pub const WORKER_BYTES_MAX: u32 = 128;
}

impl Request for Pop<'_> {
    const ACCESS: Access = Access::needs(&[Permission::TopicRead, Permission::Group]);
    type Reply = Popped;
    type Error = Error;

    async fn run(self, scope: &Rc<Scope>) -> Result<Popped, Error> {
        let Self { topic, options } = self;
        let wait_ms = options.wait.as_millis().try_into().unwrap_or(u32::MAX);
        let worker_bytes = options.worker.len().try_into().unwrap_or(u32::MAX);
        check_range("count", options.count, Self::COUNT)?;
        check_range("invisible_ms", options.invisible_ms, Self::INVISIBLE_MS)?;
        check_range("wait_ms", wait_ms, Self::WAIT_MS)?;
        check_range("worker_bytes", worker_bytes, 0..=Self::WORKER_BYTES_MAX)?;

        // Administrators may make any topic, so theirs count against no limit.
        let owner = scope.user().filter(|_| !scope.has(Permission::Admin));
        let owner = owner.map(|user| user.name.clone());
        let popper = &scope.services().queues.popper;
        let work = popper.pop(&topic.name, options, owner, scope.hangup());
        let topics = std::iter::once(&**topic);
        let popped = scope.read(Self::ACCESS.permissions, topics, work).await??;
        scope.charge_read(topic, popped.permit.bytes());
        touch_lanes(scope, &popped.leases, |lease| lease.id.lane);
        Ok(popped)
    }
}

/// What a worker wants done with its messages.
#[derive(Clone, Copy, Debug)]
pub enum SettleAction {
    Ack,
    /// Ends the lease this long from now; at once if 0. A repeat with the same `nonce` gets the
    /// same answer.
    Renew {
        invisible_ms: u32,
        nonce: Option<NonZeroU64>,
    },
}

/// Acknowledges messages, gives them back or extends their leases. The reply comes at once, with
/// the work under way, so that it shares a flush with the caller's next request.
pub struct Settle {
    pub receipts: Vec<Receipt>,
    pub action: SettleAction,
}

/// Resolves with the result for each receipt of a [`Settle`], in order.
pub struct Settling(Answer<Vec<Settled<Error>>>);

impl Future for Settling {
    type Output = Result<Vec<Settled<Error>>, Error>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.0).poll(cx)
    }
}

impl Request for Settle {
    const ACCESS: Access = Access::needs(&[Permission::TopicRead, Permission::Group]);
    type Reply = Settling;
    type Error = Error;

    async fn run(self, scope: &Rc<Scope>) -> Result<Settling, Error> {
        let (Self { receipts, action }, host) = (self, &*scope.router.host);
        authorize_receipts(scope, &receipts)?;
        touch_lanes(scope, &receipts, |receipt| receipt.lease.lane);
        if let SettleAction::Renew { invisible_ms, .. } = action
            && invisible_ms > 0
        {
            check_range("invisible_ms", invisible_ms, Pop::INVISIBLE_MS)?;
        }
        let settlement = match action {
            SettleAction::Ack => Settlement::Ack,
            SettleAction::Renew {
                invisible_ms,
                nonce,
            } => Settlement::Renew {
                invisible_ms,
                // The broker too may send it twice, through a change of leader.
                nonce: nonce.map_or_else(|| host.random() | 1, NonZeroU64::get),
            },
        };
        let (settler, (responder, answer)) =
            (scope.services().queues.settler.clone(), Responder::local());
        run_or_spawn(host, async move {
            responder.send(Ok(settler.settle(&receipts, settlement).await));
        });
        Ok(Settling(answer))
    }
}

/// Acknowledges messages if the open transaction commits. A refused receipt aborts it.
pub struct AckInTransaction<'a> {
    pub transactor: &'a Transactor,
    pub receipts: &'a [Receipt],
}

impl Request for AckInTransaction<'_> {
    const ACCESS: Access = Access::needs(&[
        Permission::Transaction,
        Permission::TopicRead,
        Permission::Group,
    ]);
    type Reply = ();
    type Error = Error;

    async fn run(self, scope: &Rc<Scope>) -> Result<(), Error> {
        authorize_receipts(scope, self.receipts)?;
        let settler = &scope.services().queues.settler;
        settler
            .ack_in_transaction(self.transactor, self.receipts)
            .await
    }
}

/// Lets the connection of a worker that keeps to one shard's lanes move there.
fn touch_lanes<T>(scope: &Scope, items: &[T], lane: impl Fn(&T) -> LaneId) {
    for alike in items.chunk_by(|one, other| lane(one) == lane(other)) {
        scope.touch(lane(&alike[0]));
    }
}

/// A receipt grants nothing by itself: its holder must be allowed to read its group's topic.
fn authorize_receipts(scope: &Scope, receipts: &[Receipt]) -> Result<(), Error> {
    let catalog = scope.router.catalog();
    for alike in receipts.chunk_by(|one, other| one.lease.group == other.lease.group) {
        let group = catalog.queue_groups().get(alike[0].lease.group);
        match group.and_then(|group| catalog.topic_by_id(group.topic)) {
            Some(topic) => scope.authorize(topic, Operation::Read)?,
            // The group's lane may know what this node does not.
            None if catalog.may_lag => return Err(Error::NotReady),
            None => {}
        }
    }
    Ok(())
}

/// Makes a queue group unless it exists, changes what is given, and describes it.
pub struct ConfigureQueue<'a> {
    /// Its policy must let the caller read it.
    pub topic: &'a TopicHandle<Describe>,
    pub group: String,
    pub filter: Option<Filter>,
    /// Names and values.
    pub settings: Vec<(String, String)>,
}

impl Request for ConfigureQueue<'_> {
    const ACCESS: Access = Access::needs(&[Permission::Admin]);
    type Reply = QueueDescription;
    type Error = Error;

    async fn run(self, scope: &Rc<Scope>) -> Result<QueueDescription, Error> {
        let Self {
            topic,
            group,
            filter,
            settings,
        } = self;
        scope.authorize(topic, Operation::Read)?;
        let change = GroupChange::Configure { filter, settings };
        scope
            .services()
            .queues
            .admin
            .configure(&topic.name, group, change)
            .await
    }
}

/// Gives a group its dead letters again, and says how many.
pub struct Redrive<'a> {
    pub group: &'a str,
    /// `None` for all of the group's topics.
    pub topic: Option<&'a str>,
}

impl Request for Redrive<'_> {
    const ACCESS: Access = Access::needs(&[Permission::Admin]);
    type Reply = u64;
    type Error = Error;

    async fn run(self, scope: &Rc<Scope>) -> Result<u64, Error> {
        let Self { group, topic } = self;
        let count = scope.services().queues.admin.redrive(group, topic).await?;
        tracing::info!(?group, count, "dead letters were redriven");
        Ok(count)
    }
}
