//! Reading a topic as a work queue, and looking after its queue groups.

use std::num::NonZeroU64;
use std::ops::RangeInclusive;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};

use millrace_model::LaneId;
use millrace_model::acl::{AclOperation, EVERY, ResourceType};
use millrace_model::queue::{
    INVISIBLE_MS_MAX, INVISIBLE_MS_MIN, POP_WAIT_MS_MAX, QUEUE_BATCH_MAX, QueueDescription,
};
use millrace_model::receipt::{Receipt, Settled};
use millrace_replication::{Answer, Responder};
use millrace_runtime::run_or_spawn;
use millrace_state::filter::Filter;
use millrace_state::offsets::check_group_name;
use millrace_state::queues::{GroupChange, QueueSettings, Retry, Settlement};
use millrace_state::transactions::Transactor;
use millrace_state::{Catalog, Error, Operation, Topic};

use super::access::{Access, Names, Need};
use super::authorize::refusal;
use super::handles::{Describe, Read, TopicHandle};
use super::request::{Request, check_range};
use super::scope::Scope;
use crate::services::catalog::QueueUser;
use crate::services::queues::{PopOptions, Popped};

const DEAD_LETTER_TOPIC: &str = "dead_letter_topic";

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
    const ACCESS: Access = Access::needs(&[
        Need::some_topic(AclOperation::Read),
        Need::group(AclOperation::Read),
    ]);
    type Reply = Popped;
    type Error = Error;

    fn names(&self) -> Names<'_> {
        Names::group(&self.options.group)
    }

    async fn run(self, scope: &Rc<Scope>) -> Result<Popped, Error> {
        let Self { topic, options } = self;
        let wait_ms = options.wait.as_millis().try_into().unwrap_or(u32::MAX);
        let worker_bytes = options.worker.len().try_into().unwrap_or(u32::MAX);
        check_range("count", options.count, Self::COUNT)?;
        check_range("invisible_ms", options.invisible_ms, Self::INVISIBLE_MS)?;
        check_range("wait_ms", wait_ms, Self::WAIT_MS)?;
        check_range("worker_bytes", worker_bytes, 0..=Self::WORKER_BYTES_MAX)?;
        scope.check_filter(Some(&options.filter))?;

        let (user, group) = (queue_user(scope), &options.group);
        let is_limited = user.as_ref().is_some_and(|it| it.owns_topics);
        let mut as_guest = None;
        if is_limited && !has_group(&scope.router.catalog(), topic, group) {
            // Boxed, or every POP would carry room for it.
            as_guest = Box::pin(prepare_group(scope, topic, options)).await?;
        }
        let options = as_guest.as_deref().unwrap_or(options);
        let popper = &scope.services().queues.popper;
        let work = popper.pop(&topic.name, options, user, scope.hangup());
        let topics = std::iter::once(&**topic);
        let popped = scope
            .read((Self::ACCESS, self.names()), topics, work)
            .await??;
        scope.charge_read(topic, popped.permit.bytes());
        touch_lanes(scope, &popped.leases, |lease| lease.id.lane);
        Ok(popped)
    }
}

/// One who may create any topic has no limit of its own on dead-letter topics.
pub(super) fn queue_user(scope: &Scope) -> Option<QueueUser> {
    Some(QueueUser {
        name: scope.principal().name?,
        owns_topics: !scope.rights().on_cluster().has(AclOperation::Create),
    })
}

fn has_group(catalog: &Catalog, topic: &Topic, group: &str) -> bool {
    catalog.queue_groups().find(topic.id, group).is_some()
}

/// The setting that names a new group's dead-letter topic after the group, if that is needed. The
/// default name begins with the topic's, and so would be in the hands of whoever has that prefix.
async fn own_dead_letters(
    scope: &Scope,
    topic: &Topic,
    group: &str,
) -> Result<Option<(String, String)>, Error> {
    check_group_name(group)?;
    if has_group(&*scope.router.current_catalog().await?, topic, group) {
        return Ok(None);
    }
    let (rights, read) = (scope.rights(), AclOperation::Read);
    let may_read = |name: &str| rights.on(ResourceType::Topic, name).has(read);
    let usual = QueueSettings::new(&topic.name, group).dead_letter_topic;
    let own = format!("{group}.{}.dlq", topic.name);
    // A user who may use any group could otherwise pick the name of anybody's prefix.
    let is_own = may_read(&own) || !rights.under(ResourceType::Group, "").has(read);
    let is_needed = !may_read(&usual) && !rights.is_administrator();
    Ok((is_needed && is_own).then(|| (DEAD_LETTER_TOPIC.into(), own)))
}

/// Makes the group of a first POP, if its defaults will not do. A RocketMQ group's dead letters are
/// named as it is made, so it gets other options instead.
async fn prepare_group(
    scope: &Scope,
    topic: &Topic,
    options: &PopOptions,
) -> Result<Option<Box<PopOptions>>, Error> {
    let Some(setting) = own_dead_letters(scope, topic, &options.group).await? else {
        return Ok(None);
    };
    let mut options = Box::new(options.clone());
    match &mut options.rocketmq {
        Some(subscription) => subscription.is_guest = true,
        None => drop(configure(scope, topic, &options.group, None, vec![setting]).await?),
    }
    Ok(Some(options))
}

async fn configure(
    scope: &Scope,
    topic: &Topic,
    group: &str,
    filter: Option<Filter>,
    settings: Vec<(String, String)>,
) -> Result<QueueDescription, Error> {
    let mut detail = format!("topic={}", topic.name);
    detail.extend(filter.iter().map(|filter| format!(" filter={filter}")));
    detail.extend(settings.iter().map(|(name, it)| format!(" {name}={it}")));
    let (admin, change) = (
        &scope.services().queues.admin,
        GroupChange::Configure { filter, settings },
    );
    let configured = admin
        .configure(&topic.name, group.into(), change, queue_user(scope))
        .await;
    scope.audit_change("group.configure", group, detail, &configured);
    configured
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
    /// Ends the lease this long from now, and keeps its receipt valid.
    Prolong {
        invisible_ms: u32,
    },
    /// Ends the lease now, and says when the message comes again. `nonce` is as for `Renew`.
    Release {
        retry: Retry,
        nonce: Option<NonZeroU64>,
    },
}

impl Settle {
    pub const DELAY_MS: RangeInclusive<u32> = 0..=INVISIBLE_MS_MAX;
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
    const ACCESS: Access = Access::needs(&[
        Need::some_topic(AclOperation::Read),
        Need::some_group(AclOperation::Read),
    ]);
    type Reply = Settling;
    type Error = Error;

    async fn run(self, scope: &Rc<Scope>) -> Result<Settling, Error> {
        let (Self { receipts, action }, host) = (self, &*scope.router.host);
        authorize_receipts(scope, &receipts)?;
        touch_lanes(scope, &receipts, |receipt| receipt.lease.lane);
        // The broker too may send it twice, through a change of leader.
        let or_new = |nonce: Option<_>| nonce.map_or_else(|| host.random() | 1, NonZeroU64::get);
        let settlement = match action {
            SettleAction::Ack => Settlement::Ack,
            SettleAction::Renew {
                invisible_ms,
                nonce,
            } => {
                if invisible_ms > 0 {
                    check_range("invisible_ms", invisible_ms, Pop::INVISIBLE_MS)?;
                }
                Settlement::Renew {
                    invisible_ms,
                    nonce: or_new(nonce),
                }
            }
            SettleAction::Prolong { invisible_ms } => {
                check_range("invisible_ms", invisible_ms, Pop::INVISIBLE_MS)?;
                Settlement::Prolong { invisible_ms }
            }
            SettleAction::Release { retry, nonce } => {
                if let Retry::After { delay_ms } = retry {
                    check_range("delay_ms", delay_ms, Self::DELAY_MS)?;
                }
                let nonce = or_new(nonce);
                Settlement::Release { retry, nonce }
            }
        };
        if let protocol @ 2.. = settlement.protocol() {
            scope.router.catalog().cluster().check_protocol(protocol)?;
        }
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
        Need::transactional_id(AclOperation::Write),
        Need::some_topic(AclOperation::Read),
        Need::some_group(AclOperation::Read),
    ]);
    type Reply = ();
    type Error = Error;

    fn names(&self) -> Names<'_> {
        Names::transactional_id(&self.transactor.id)
    }

    async fn run(self, scope: &Rc<Scope>) -> Result<(), Error> {
        scope.authorize_producer(self.transactor)?;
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

/// A receipt grants nothing by itself: its holder must be allowed to read its group and topic.
fn authorize_receipts(scope: &Scope, receipts: &[Receipt]) -> Result<(), Error> {
    let catalog = scope.router.catalog();
    for alike in receipts.chunk_by(|one, other| one.lease.group == other.lease.group) {
        let group = catalog.queue_groups().get(alike[0].lease.group);
        match group.and_then(|group| Some((group, catalog.topic_by_id(group.topic)?))) {
            Some((group, topic)) => {
                let (resource, read) = (ResourceType::Group, AclOperation::Read);
                // A receipt has no names in it, and its refusal must give none away.
                (scope.authorize_name(resource, &group.name, read))
                    .map_err(|_| refusal(resource, read, EVERY))?;
                (scope.authorize(topic, Operation::Read))
                    .map_err(|_| refusal(ResourceType::Topic, read, EVERY))?;
            }
            // The group's lane may know what this node does not.
            None if catalog.may_lag => return Err(Error::NotReady),
            None => {}
        }
    }
    Ok(())
}

/// Makes a queue group unless it exists, changes what is given, and describes it.
pub struct ConfigureQueue<'a> {
    /// The caller must be able to read it, or be an administrator whom its policy lets read.
    pub topic: &'a TopicHandle<Describe>,
    pub group: String,
    pub filter: Option<Filter>,
    /// Names and values.
    pub settings: Vec<(String, String)>,
}

impl Request for ConfigureQueue<'_> {
    const ACCESS: Access = Access::needs(&[Need::group(AclOperation::AlterConfigs)]);
    type Reply = QueueDescription;
    type Error = Error;

    fn names(&self) -> Names<'_> {
        Names::group(&self.group)
    }

    async fn run(self, scope: &Rc<Scope>) -> Result<QueueDescription, Error> {
        let Self {
            topic,
            group,
            filter,
            mut settings,
        } = self;
        scope.check_filter(filter.as_ref())?;
        match scope.rights().is_administrator() {
            true => scope.authorize_by_policy(topic, Operation::Read)?,
            false => scope.authorize(topic, Operation::Read)?,
        }
        let mut named = settings
            .iter()
            .filter(|it| it.0 == DEAD_LETTER_TOPIC)
            .peekable();
        if named.peek().is_none() {
            settings.extend(own_dead_letters(scope, topic, &group).await?);
        } else {
            named.try_for_each(|(_, name)| {
                scope.authorize_name(ResourceType::Topic, name, AclOperation::Create)
            })?;
        }
        configure(scope, topic, &group, filter, settings).await
    }
}

/// Gives a group its dead letters again, and says how many.
pub struct Redrive<'a> {
    pub group: &'a str,
    /// `None` for all of the group's topics.
    pub topic: Option<&'a str>,
}

impl Request for Redrive<'_> {
    const ACCESS: Access = Access::needs(&[Need::group(AclOperation::AlterConfigs)]);
    type Reply = u64;
    type Error = Error;

    fn names(&self) -> Names<'_> {
        Names::group(self.group)
    }

    async fn run(self, scope: &Rc<Scope>) -> Result<u64, Error> {
        let Self { group, topic } = self;
        if let Some(name) = topic {
            scope.authorize_name(ResourceType::Topic, name, AclOperation::Describe)?;
        }
        let count = scope.services().queues.admin.redrive(group, topic).await;
        scope.audit_change("group.redrive", group, topic.unwrap_or_default(), &count);
        let count = count?;
        tracing::info!(?group, count, "dead letters were redriven");
        Ok(count)
    }
}
