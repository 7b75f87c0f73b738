//! Reading records from partitions.

use std::rc::Rc;
use std::time::Duration;

use millrace_model::{Offset, Permission};
use millrace_runtime::Permit;
use millrace_state::filter::Filter;
use millrace_state::groups::MemberHash;
use millrace_state::{Error, Placement};

use super::access::Access;
use super::caller::Caller;
use super::handles::{Read, TopicHandle};
use super::request::Request;
use super::scope::Scope;
use crate::lane::Isolation;
use crate::services::groups::{StartReading, start_reading};
use crate::services::records::{ClaimPartition, FetchPlan, Fetched, Page, Parked, Want};

/// Where to read one partition from, and how much.
#[derive(Clone, Copy, Debug)]
pub struct FetchFrom {
    pub partition: i64,
    pub offset: Offset,
    pub bytes_max: usize,
    /// How many records the adapter will pass on. It may get more.
    pub records_max: Option<u32>,
}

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
    /// Whether it reads for a group, and so ends if the caller loses the permission for groups.
    pub is_for_group: bool,
}

/// Reads some partitions, and gives a result for each in their order. It waits for their read
/// quotas, and fails as a whole once the caller may no longer read one of them.
pub struct Fetch {
    plan: FetchPlan,
    bytes_min: usize,
    filter: Filter,
    access: Access,
    /// One for each of the plan's partitions.
    topics: Vec<TopicHandle<Read>>,
}

impl Fetch {
    pub const ACCESS: Access = Access::needs(&[Permission::TopicRead]);

    /// Of no partitions yet.
    pub fn new(caller: &Caller, options: FetchOptions) -> Self {
        let FetchOptions {
            bytes_max,
            bytes_min,
            deadline,
            past_end_fails,
            isolation,
            filter,
            is_for_group,
        } = options;
        let access = if is_for_group {
            StartPosition::ACCESS
        } else {
            Self::ACCESS
        };
        let plan = FetchPlan {
            wants: Vec::new(),
            bytes_max: caller.0.reply_bytes_max(bytes_max),
            deadline,
            past_end_fails,
            isolation,
            routing: caller.0.routing,
        };
        Self {
            plan,
            bytes_min,
            filter,
            access,
            topics: Vec::new(),
        }
    }

    pub fn add(&mut self, topic: &TopicHandle<Read>, from: FetchFrom) -> Result<(), Error> {
        let FetchFrom {
            partition,
            offset,
            bytes_max,
            records_max,
        } = from;
        self.plan.wants.push(Want {
            place: topic.partition(partition)?,
            offset,
            bytes_max,
            records_max,
        });
        self.topics.push(topic.clone());
        Ok(())
    }

    /// For a request that has a refusal to report.
    pub fn do_not_wait(&mut self) {
        self.plan.deadline = None;
    }

    /// Reads, and charges nothing yet.
    async fn read(&self, scope: &Scope) -> Result<Fetched, Error> {
        let (fetcher, plan) = (&scope.services().fetcher, &self.plan);
        for on_lane in plan
            .wants
            .chunk_by(|one, next| one.place.lane == next.place.lane)
        {
            scope.touch(on_lane[0].place.lane);
        }
        let work = async {
            match self.filter.is_all() {
                true if self.bytes_min <= 1 => fetcher.fetch(plan, scope.hangup()).await,
                true => {
                    fetcher
                        .fetch_at_least(plan, self.bytes_min, || scope.hangup())
                        .await
                }
                false => {
                    Box::pin(fetcher.fetch_matching(plan.clone(), &self.filter, || scope.hangup()))
                        .await
                }
            }
        };
        let distinct = self
            .topics
            .chunk_by(|one, next| one.id == next.id)
            .map(|alike| &*alike[0]);
        let mut fetched = scope.read(self.access.permissions, distinct, work).await?;
        for (topic, page) in self.topics.iter().zip(&mut fetched.pages) {
            if let Err(error) = page {
                *error = topic.explain(scope, error.clone());
            }
        }
        Ok(fetched)
    }

    /// Each partition's topic, place and offset.
    pub fn partitions(&self) -> impl Iterator<Item = (&TopicHandle<Read>, Placement, Offset)> {
        (self.topics.iter().zip(&self.plan.wants))
            .map(|(topic, want)| (topic, want.place, want.offset))
    }
}

impl Request for &Fetch {
    const ACCESS: Access = Fetch::ACCESS;
    type Reply = Fetched;
    type Error = Error;

    async fn run(self, scope: &Rc<Scope>) -> Result<Fetched, Error> {
        let fetched = self.read(scope).await?;
        for (topic, page) in self.topics.iter().zip(&fetched.pages) {
            let batches = page.iter().flat_map(|page| &page.batches);
            scope.charge_read(topic, batches.map(|stored| stored.batch.len()).sum());
        }
        Ok(fetched)
    }
}

/// A [`Fetch`] of one partition, for a protocol that sends records in a format of its own. The read
/// quotas are charged for the bytes that `convert` says that it made of the page.
pub struct FetchConverted<'a, F> {
    pub fetch: &'a Fetch,
    pub convert: F,
}

impl<T, F: AsyncFnOnce(&Page) -> Result<(T, usize), Error>> Request for FetchConverted<'_, F> {
    const ACCESS: Access = Fetch::ACCESS;
    /// With the page, and the memory that is reserved for the reply.
    type Reply = (T, Page, Permit);
    type Error = Error;

    async fn run(self, scope: &Rc<Scope>) -> Result<Self::Reply, Error> {
        let [topic] = &self.fetch.topics[..] else {
            unreachable!("a converted fetch has one partition")
        };
        let Fetched { mut pages, permit } = self.fetch.read(scope).await?;
        let page = pages.pop().unwrap_or(Err(Error::PartitionRetired))?;
        let (converted, bytes) = (self.convert)(&page).await?;
        scope.charge_read(topic, bytes);
        Ok((converted, page, permit))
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
    const ACCESS: Access = Access::needs(&[Permission::TopicRead, Permission::Group]);
    type Reply = Option<Offset>;
    type Error = Error;

    async fn run(self, scope: &Rc<Scope>) -> Result<Option<Offset>, Error> {
        let call = StartReading {
            group: self.group.to_owned(),
            partition: self.topic.partition(self.partition)?.id,
            member: self.member,
            filter: self.filter.clone(),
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
    const ACCESS: Access = Access::needs(&[Permission::TopicRead, Permission::Group]);
    type Reply = Parked;
    type Error = Error;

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
