//! Half messages. With authentication on, a caller reaches only its own and those that have no owner,
//! and the rest are not found. An administrator lists and settles all. To ACLs, a producer group is a
//! transactional id.

use std::ops::RangeInclusive;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_lite::future::or;
use millrace_model::acl::AclOperation;
use millrace_model::batch::Batch;
use millrace_model::timer::HalfHandle;
use millrace_runtime::{Permit, Task};
use millrace_state::access::AccessError;
use millrace_state::held::{HalfDecision, HeldId};
use millrace_state::producers::Producer;
use millrace_state::settings::Durability;
use millrace_state::{Catalog, Error, Operation};

use super::access::{Access, Names, Need};
use super::handles::{TopicHandle, Write};
use super::publish::{PublishError, Records, Validated, copies_min, validate};
use super::request::{Request, check_range};
use super::scope::Scope;
use crate::services::halves::{
    self, HalfAccess, HalfFilter, ListedHalf, NewHalf, ProducerGroup, Settle,
};
use crate::services::records::BatchRules;

/// The caller's name, or `None` while authentication is off. A login can end while a request waits.
fn owner(scope: &Scope) -> Result<Option<Arc<str>>, Error> {
    match scope.must_log_in() {
        true => Err(Error::Access(AccessError::LoginRequired)),
        false => Ok(scope.principal().name),
    }
}

/// The half messages that the caller may list, find and settle.
pub(super) fn half_access(scope: &Scope) -> Result<HalfAccess, Error> {
    let user = owner(scope)?.filter(|_| !scope.rights().is_administrator());
    Ok(user.map_or(HalfAccess::All, HalfAccess::User))
}

/// Stores one record that no reader sees until it is committed. It fails as not found if another user's
/// half message has its id.
pub struct PrepareHalf<'a> {
    pub topic: TopicHandle<Write>,
    pub partition: i64,
    pub batch: Batch<'a>,
    pub rules: BatchRules,
    /// The request's memory, which is held until the record is stored.
    pub permit: &'a Rc<Permit>,
    /// Chosen by its producer, so that a repeat is known.
    pub id: u64,
    pub group: ProducerGroup,
    pub first_check_ms: u32,
    pub check_interval_ms: u32,
}

/// A half message that has passed its topic's rules.
pub struct Preparing {
    /// Whether the batch outgrew the request's memory. If it is stored only once it is polled, nothing
    /// counts the difference, so its connection must start no other request meanwhile.
    pub has_grown: bool,
    /// Stores it, once polled.
    pub stored: Task<Result<(), Error>>,
}

/// Why a half message was refused before it reached its lane.
#[derive(Debug, thiserror::Error)]
pub enum PrepareError {
    /// Prepare each record by itself.
    #[error("a half message is one record")]
    NotOneRecord,
    #[error(transparent)]
    Publish(#[from] PublishError),
}

impl From<Error> for PrepareError {
    fn from(error: Error) -> Self {
        Self::Publish(error.into())
    }
}

impl PrepareHalf<'_> {
    /// The range of the time to the first check, and of the time between checks.
    pub const CHECK_MS: RangeInclusive<u32> = 1..=24 * 3_600_000;
}

impl Request for PrepareHalf<'_> {
    const ACCESS: Access = Access::needs(&[
        Need::some_topic(AclOperation::Write),
        Need::transactional_id(AclOperation::Write),
    ]);
    type Reply = Preparing;
    type Error = PrepareError;

    fn names(&self) -> Names<'_> {
        Names::transactional_id(self.group.name())
    }

    async fn run(self, scope: &Rc<Scope>) -> Result<Preparing, PrepareError> {
        let (topic, group) = (self.topic, self.group.stored(owner(scope)?.as_deref()));
        let place = topic.partition(self.partition)?;
        check_range("first_check_ms", self.first_check_ms, Self::CHECK_MS)?;
        check_range("check_interval_ms", self.check_interval_ms, Self::CHECK_MS)?;
        if self.batch.count() != 1 {
            return Err(PrepareError::NotOneRecord);
        }
        let records = Records::Sent {
            batch: self.batch,
            producer: Producer::Anonymous,
            follows_first: false,
            is_scheduled: false,
            rules: self.rules,
        };
        let Validated {
            mut batches,
            permit,
            ..
        } = validate(scope, &topic, records, self.permit).await?;
        let batch = batches.swap_remove(0);
        if batch.holding.is_some() {
            return Err(Error::invalid_delay("a half message cannot be delayed").into());
        }
        scope.charge_write(&topic, batch.bytes.len(), Durability::Replicated)?;
        let new = NewHalf {
            id: self.id,
            group,
            first_check_ms: self.first_check_ms,
            check_interval_ms: self.check_interval_ms,
            copies_min: copies_min(&scope.router, &topic),
            batch: batch.bytes,
        };
        let (scope, has_grown) = (scope.clone(), !Rc::ptr_eq(&permit, self.permit));
        // The memory for grown batches is shared, and must not wait for the caller's earlier replies.
        let permit = self.permit.clone();
        let stored = Box::pin(async move {
            let prepared = halves::prepare(&scope.router, place, new).await;
            drop(permit);
            prepared.map_err(|error| topic.explain(&scope, error))
        });
        Ok(Preparing { has_grown, stored })
    }
}

/// Commits a half message or rolls it back. A repeat gets the same answer, and the opposite fails.
pub struct SettleHalf {
    pub topic: TopicHandle<Write>,
    pub partition: i64,
    pub id: u64,
    pub commits: bool,
}

impl Request for SettleHalf {
    const ACCESS: Access = Access::needs(&[
        Need::some_topic(AclOperation::Write),
        Need::some_transactional_id(AclOperation::Write),
    ]);
    type Reply = HalfDecision;
    type Error = Error;

    async fn run(self, scope: &Rc<Scope>) -> Result<HalfDecision, Error> {
        let place = self.topic.partition(self.partition)?;
        let settle = Settle {
            id: (place.id, self.id),
            commits: self.commits,
            copies_min: copies_min(&scope.router, &self.topic),
        };
        let decision = halves::settle(&scope.router, place.lane, settle, half_access(scope)?).await;
        decision.map_err(|error| self.topic.explain(scope, error))
    }
}

/// A half message that awaits its decision.
pub struct UndecidedHalf {
    pub handle: HalfHandle,
    pub group: String,
    /// By the wall clock.
    pub prepared_ms: i64,
    /// How many have been handed out.
    pub checks: u32,
    pub is_parked: bool,
}

/// `None` if its topic has been deleted since.
fn describe(catalog: &Catalog, listed: &ListedHalf) -> Option<UndecidedHalf> {
    let (topic, (partition, id)) = (catalog.topic_by_id(listed.topic)?, listed.id);
    let number = topic.partitions.iter().position(|it| it.id == partition)?;
    Some(UndecidedHalf {
        handle: HalfHandle {
            topic: topic.name.as_str().into(),
            partition: number as u32,
            id,
        },
        group: listed.group_name().to_owned(),
        prepared_ms: listed.half.prepared_ms,
        checks: listed.half.checks,
        is_parked: listed.is_parked,
    })
}

fn may_write(scope: &Scope, listed: &ListedHalf) -> bool {
    let catalog = scope.router.catalog();
    let topic = catalog.topic_by_id(listed.topic);
    topic.is_some_and(|topic| scope.may(topic, Operation::Write))
}

/// Takes the checks that are due to one of the caller's own groups.
pub struct PollChecks {
    pub group: ProducerGroup,
    /// Until when, on the shard's clock, to wait while none is due.
    pub deadline: Duration,
}

pub struct Checks {
    /// Each half message with its batch.
    pub due: Vec<(UndecidedHalf, Bytes)>,
    /// The reply's memory. Hold it until the reply is sent.
    pub permit: Permit,
}

impl Request for PollChecks {
    const ACCESS: Access = Access::needs(&[
        Need::some_topic(AclOperation::Write),
        Need::transactional_id(AclOperation::Write),
    ]);
    type Reply = Checks;
    type Error = Error;

    fn names(&self) -> Names<'_> {
        Names::transactional_id(self.group.name())
    }

    async fn run(self, scope: &Rc<Scope>) -> Result<Checks, Error> {
        let group = self.group.stored(owner(scope)?.as_deref());
        // A check is counted as it is taken, so none is taken for a client that has gone.
        let taken = match scope.is_hung_up() {
            true => Vec::new(),
            false => {
                let poll = halves::poll_checks(&scope.router, group, self.deadline, scope.hangup());
                scope
                    .read((Self::ACCESS, self.names()), std::iter::empty(), poll)
                    .await??
            }
        };
        let catalog = scope.router.catalog();
        let open = taken
            .into_iter()
            .filter(|(listed, _)| may_write(scope, listed));
        let due = Vec::from_iter(
            open.filter_map(|(listed, batch)| Some((describe(&catalog, &listed)?, batch))),
        );
        let bytes = due.iter().map(|(_, batch)| batch.len()).sum();
        let permit = scope.services().fetcher.replies.charge(bytes);
        Ok(Checks { due, permit })
    }
}

/// Waits until one of the caller's own groups has checks for [`PollChecks`] to take. The reply is
/// `None` once its client has gone. It costs the broker nothing meanwhile.
pub struct WaitForChecks<'a> {
    pub groups: &'a [ProducerGroup],
}

impl Request for WaitForChecks<'_> {
    /// Every producer names a group, and most never send a half message.
    const ACCESS: Access = Access::LOGIN;
    type Reply = Option<ProducerGroup>;
    type Error = Error;

    async fn run(self, scope: &Rc<Scope>) -> Result<Option<ProducerGroup>, Error> {
        let owner = owner(scope)?;
        let stored = Vec::from_iter(self.groups.iter().map(|it| it.stored(owner.as_deref())));
        let due = async {
            let at = (scope.services().due_checks)
                .wait(&scope.router, &stored)
                .await;
            Some(self.groups[at].clone())
        };
        let gone = async {
            scope.hangup().await;
            None
        };
        Ok(or(gone, due).await)
    }
}

/// Lists a page of undecided half messages. It omits topics that the caller may not write,
/// unless the caller is an administrator.
pub struct ListHalves {
    /// The default, or the `next` of the page before.
    pub first: HeldId,
    /// It matches the group of this name of every owner.
    pub group: Option<ProducerGroup>,
    pub only_parked: bool,
}

pub struct HalfList {
    pub halves: Vec<UndecidedHalf>,
    /// Where the next page starts, if there is one.
    pub next: Option<HeldId>,
}

impl Request for ListHalves {
    const ACCESS: Access = Access::needs(&[Need::some_transactional_id(AclOperation::Describe)]);
    type Reply = HalfList;
    type Error = Error;

    async fn run(self, scope: &Rc<Scope>) -> Result<HalfList, Error> {
        let filter = HalfFilter {
            first: self.first,
            only_parked: self.only_parked,
            access: half_access(scope)?,
        };
        let is_admin = scope.rights().is_administrator();
        let is_wanted = |listed: &ListedHalf| {
            (self.group.as_ref()).is_none_or(|group| group.name() == listed.group_name())
                && (is_admin || may_write(scope, listed))
        };
        let (page, next) = halves::list(&scope.router, filter, is_wanted).await?;
        let catalog = scope.router.catalog();
        let halves = page
            .iter()
            .filter_map(|listed| describe(&catalog, listed))
            .collect();
        Ok(HalfList { halves, next })
    }
}
