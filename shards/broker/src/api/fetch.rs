//! Reading records from partitions.

use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_lite::future::or;
use millrace_model::Offset;
use millrace_model::acl::AclOperation;
use millrace_runtime::{Permit, pace_nth};
use millrace_state::filter::Filter;
use millrace_state::groups::MemberHash;
use millrace_state::{Error, Placement};

use super::access::{Access, Names, Need};
use super::caller::Caller;
use super::handles::{Read, TopicHandle, explain};
use super::request::Request;
use super::scope::Scope;
use crate::lane::Isolation;
use crate::services::groups::{StartReading, start_reading};
use crate::services::records::{
    ClaimPartition, Conversion, FetchFrom, FetchPlan, FetchPosition, Fetched,
    NARROW_PARTITIONS_MAX, Page, Parked, Positions, WideFetch,
};

/// What an adapter may keep with a fetch without asking.
const OTHER_BYTES_FREE: usize = 1024;

/// How a [`Fetch`] reads all its partitions.
#[derive(Clone, Debug)]
pub struct FetchOptions {
    /// The first batch comes whatever its size.
    pub bytes_max: usize,
    /// How much to wait for. It does not count with a filter.
    pub bytes_min: usize,
    /// Until when, on the shard's clock, to wait while there is nothing to report.
    pub deadline: Option<Duration>,
    /// Whether an offset past the end is an error, or only has no records yet.
    pub past_end_fails: bool,
    pub isolation: Isolation,
    pub filter: Filter,
    /// The group that it reads for, to which the caller must have the right too.
    pub group: Option<Arc<str>>,
}

impl FetchOptions {
    /// For the committed records that are there now, unfiltered and for no group.
    pub fn committed(bytes_max: usize) -> Self {
        Self {
            bytes_max,
            bytes_min: 0,
            deadline: None,
            past_end_fails: false,
            isolation: Isolation::Committed,
            filter: Filter::default(),
            group: None,
        }
    }
}

/// Reads some partitions, and gives a result for each in their order. It waits for their read
/// quotas, and fails as a whole once the caller may no longer read one of them.
pub struct Fetch {
    pub(super) plan: FetchPlan,
    bytes_min: usize,
    filter: Filter,
    group: Option<Arc<str>>,
    /// Empty once `wide` has them.
    positions: Positions,
    wide: Option<WideFetch>,
}

impl Fetch {
    pub const ACCESS: Access = Access::needs(&[Need::some_topic(AclOperation::Read)]);

    /// Of no partitions yet.
    pub fn new(caller: &Caller, options: FetchOptions) -> Self {
        let FetchOptions {
            bytes_max,
            bytes_min,
            deadline,
            past_end_fails,
            isolation,
            filter,
            group,
        } = options;
        let plan = FetchPlan {
            bytes_max: caller.0.reply_bytes_max(bytes_max),
            deadline,
            past_end_fails,
            isolation,
            routing: caller.0.routing,
            converted_bytes_min: None,
            is_steady: caller.0.reply_share.is_steady(),
        };
        Self {
            plan,
            bytes_min,
            filter,
            group,
            positions: Positions::default(),
            wide: None,
        }
    }

    pub fn add(&mut self, topic: &TopicHandle<Read>, from: FetchFrom) -> Result<(), Error> {
        assert!(
            self.wide.is_none(),
            "a fetch is whole before it is admitted"
        );
        self.positions.push(&topic.topic, from)
    }

    /// Waits until the shard has the memory to keep this fetch, and `other_bytes` that the adapter
    /// keeps with it. Call it last, for one that may be wide, and hold no other fetch meanwhile.
    pub async fn admit(&mut self, caller: &Caller, other_bytes: usize) {
        if self.positions.len() > NARROW_PARTITIONS_MAX || other_bytes > OTHER_BYTES_FREE {
            // A filter moves on in a copy of the positions.
            let copies = usize::from(!self.filter.is_all());
            let (waits, positions) = (
                &caller.0.services().fetcher.waits,
                std::mem::take(&mut self.positions),
            );
            self.wide =
                Some(Box::pin(waits.admit(positions, |bytes| other_bytes + copies * bytes)).await);
        }
    }

    fn positions(&self) -> &Positions {
        self.wide
            .as_ref()
            .map_or(&self.positions, WideFetch::positions)
    }

    /// Resolves once it must be answered without more waiting.
    async fn interrupted(&self, scope: &Scope) {
        match &self.wide {
            Some(wide) => or(scope.hangup(), wide.must_leave()).await,
            None => scope.hangup().await,
        }
    }

    /// For a request that has a refusal to report.
    pub fn do_not_wait(&mut self) {
        self.plan.deadline = None;
    }

    /// Reads, and charges nothing yet. It awaits `turn` once no quota holds it back.
    pub(super) async fn read(
        &self,
        scope: &Scope,
        plan: &FetchPlan,
        turn: impl Future<Output = ()>,
    ) -> Result<Fetched, Error> {
        let (fetcher, positions) = (&scope.services().fetcher, self.positions());
        let mut last_lane = None;
        for (at, position) in positions.iter().enumerate() {
            let lane = position.want.place.lane;
            if last_lane.replace(lane) != Some(lane) {
                scope.touch(lane);
            }
            pace_nth(at).await;
        }
        let interrupted = || self.interrupted(scope);
        let work = pin!(async {
            turn.await;
            match self.filter.is_all() {
                true if self.bytes_min <= 1 => fetcher.fetch(plan, positions, interrupted).await,
                true => {
                    Box::pin(fetcher.fetch_at_least(plan, positions, self.bytes_min, interrupted))
                        .await
                }
                false => {
                    Box::pin(fetcher.fetch_matching(plan, positions, &self.filter, interrupted))
                        .await
                }
            }
        });
        let access = match &self.group {
            Some(group) => (StartPosition::ACCESS, Names::group(group)),
            None => (Self::ACCESS, Names::default()),
        };
        let mut fetched = scope
            .read_unless(access, positions.topics(), interrupted, work)
            .await?;
        for (at, (position, page)) in positions.iter().zip(&mut fetched.pages).enumerate() {
            if let Err(error) = page {
                *error = explain(scope, position.topic, error.clone());
            }
            pace_nth(at).await;
        }
        scope.reply_share.note_fetched();
        Ok(fetched)
    }

    /// Counts what was read against the quotas.
    pub(super) async fn charge(&self, scope: &Scope, fetched: &Fetched) {
        for (at, (position, page)) in self.partitions().zip(&fetched.pages).enumerate() {
            if let Some(page) = page.as_ref().ok().filter(|page| !page.batches.is_empty()) {
                scope.charge_read(
                    position.topic,
                    page.batches.iter().map(|stored| stored.batch.len()).sum(),
                );
            }
            pace_nth(at).await;
        }
    }

    /// In the order in which they were added.
    pub fn partitions(&self) -> impl Iterator<Item = FetchPosition<'_>> {
        self.positions().iter()
    }
}

impl Request for &Fetch {
    const ACCESS: Access = Fetch::ACCESS;
    type Reply = Fetched;
    type Error = Error;

    async fn run(self, scope: &Rc<Scope>) -> Result<Fetched, Error> {
        let fetched = self.read(scope, &self.plan, async {}).await?;
        self.charge(scope, &fetched).await;
        Ok(fetched)
    }
}

/// A [`Fetch`] of one partition, for a protocol that sends records in a format of its own.
pub struct FetchConverted<'a, F> {
    pub fetch: &'a Fetch,
    pub convert: F,
}

/// What became of a page.
pub enum Converted<T> {
    /// The read quotas are charged for `bytes`.
    Done { value: T, bytes: usize },
    /// Not even one record fits. The page is read again with room for this many bytes.
    Needs(usize),
}

impl<T, F: AsyncFn(Page, &Conversion<'_>) -> Result<Converted<T>, Error>> Request
    for FetchConverted<'_, F>
{
    const ACCESS: Access = Fetch::ACCESS;
    /// With the memory that is reserved for the reply.
    type Reply = (T, Permit);
    type Error = Error;

    async fn run(self, scope: &Rc<Scope>) -> Result<Self::Reply, Error> {
        let position = self.fetch.partitions().next();
        let topic = position.expect("a converted fetch has one partition").topic;
        let mut plan = FetchPlan {
            converted_bytes_min: Some(0),
            ..self.fetch.plan
        };
        let fetcher = &scope.services().fetcher;
        loop {
            let mut second_try = None;
            let turn = async {
                if plan.converted_bytes_min > Some(0) {
                    second_try = Some(fetcher.second_tries.lock().await);
                }
            };
            let Fetched {
                mut pages, permit, ..
            } = self.fetch.read(scope, &plan, turn).await?;
            let page = pages.pop().unwrap_or(Err(Error::PartitionRetired))?;
            let page_bytes = page.batches.iter().map(|stored| stored.batch.len()).sum();
            let conversion = Conversion {
                bytes_max: plan.converted_bytes_max(&permit),
                fetcher,
                host: &*scope.router.host,
                permit: &permit,
                page_bytes: second_try.is_none().then_some(page_bytes),
            };
            // Boxed, or a poll would carry room for it while it waits.
            match Box::pin((self.convert)(page, &conversion)).await? {
                Converted::Done { value, bytes } => {
                    scope.charge_read(topic, bytes);
                    return Ok((value, permit));
                }
                Converted::Needs(bytes) => {
                    (plan.converted_bytes_min, plan.deadline) = (Some(bytes), None);
                }
            }
        }
    }
}

/// Asks where a group's reader of a partition should start: at the group's commit, if it has one.
/// It refuses a member whose filter is not its group's.
pub struct StartPosition<'a> {
    pub topic: &'a TopicHandle<Read>,
    pub partition: i64,
    pub group: &'a str,
    pub member: Option<MemberHash>,
    pub filter: &'a Filter,
}

impl Request for StartPosition<'_> {
    const ACCESS: Access = Access::needs(&[
        Need::some_topic(AclOperation::Read),
        Need::group(AclOperation::Read),
    ]);
    type Reply = Option<Offset>;
    type Error = Error;

    fn names(&self) -> Names<'_> {
        Names::group(self.group)
    }

    async fn run(self, scope: &Rc<Scope>) -> Result<Option<Offset>, Error> {
        let has_filter = *self.filter != Filter::default();
        let call = StartReading {
            group: self.group.to_owned(),
            partition: self.topic.partition(self.partition)?.id,
            member: self.member,
            filter: self.filter.clone(),
            user: has_filter.then(|| scope.principal().name).flatten(),
        };
        start_reading(&scope.router, call).await
    }
}

/// Makes the caller the one subscriber of its group to a partition. The reply resolves when another
/// takes its place, and dropping it gives the place up.
pub struct Subscribe<'a> {
    pub topic: &'a TopicHandle<Read>,
    pub partition: i64,
    pub group: String,
}

impl Request for Subscribe<'_> {
    const ACCESS: Access = Access::needs(&[
        Need::some_topic(AclOperation::Read),
        Need::group(AclOperation::Read),
    ]);
    type Reply = Parked;
    type Error = Error;

    fn names(&self) -> Names<'_> {
        Names::group(&self.group)
    }

    async fn run(self, scope: &Rc<Scope>) -> Result<Parked, Error> {
        let (
            Placement {
                id: partition,
                lane,
            },
            group,
        ) = (self.topic.partition(self.partition)?, self.group);
        Ok(Parked::new(&scope.router, lane, scope.routing, |ticket| {
            ClaimPartition {
                ticket,
                partition,
                group,
            }
        }))
    }
}
