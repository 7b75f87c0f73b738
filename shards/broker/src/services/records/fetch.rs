//! Fetching records, as every protocol does it: read, and wait while there is nothing to report.
//!
//! A fetch holds pages and working memory only while it reads. It waits with its packed positions.

use std::future::Future;
use std::rc::Rc;
use std::time::Duration;

use futures_lite::future::{or, poll_once};
use millrace_model::Offset;
use millrace_replication::inflate::Inflater;
use millrace_runtime::{Budget, Mutex, pace_nth};

use super::gather::{FetchPlan, Fetched, Gather};
use super::page::{Page, Want};
use super::positions::Positions;
use super::sessions::Sessions;
use super::wait::Awaited;
use super::wait_memory::{NARROW_PARTITIONS_MAX, WaitMemory};
use crate::routing::Router;

const NEWCOMER_READS_MAX: usize = 2;

/// One for each shard.
pub struct Fetcher {
    router: Rc<Router>,
    pub inflater: Rc<Inflater>,
    /// Records on their way to readers.
    pub replies: Rc<Budget>,
    /// The same for steady readers, while `replies` is full.
    pub steady_replies: Rc<Budget>,
    /// Meanwhile the other readers take turns at long reads, so that a crowd leaves some of the disk.
    newcomer_turns: Rc<Budget>,
    pub waits: Rc<WaitMemory>,
    pub sessions: Sessions,
    /// Pages that are read again with more room are converted one at a time.
    pub second_tries: Mutex,
}

/// How far the partitions of a fetch reach, summed. The sums wrap.
#[derive(Default)]
struct Reach {
    readable_ends: u64,
    end_bytes: u64,
    /// Whether an open transaction holds some records back.
    is_held_back: bool,
}

impl Fetcher {
    pub fn start(router: &Rc<Router>, inflater: Rc<Inflater>) -> Rc<Self> {
        let replies = router.context.memory.budget(router.options.reply_bytes());
        let waits = WaitMemory::new(&router.context);
        let fetcher = Rc::new(Self {
            router: router.clone(),
            inflater,
            replies,
            steady_replies: router.context.memory.budget(router.options.reply_bytes()),
            newcomer_turns: Budget::new(NEWCOMER_READS_MAX),
            sessions: Sessions::new(router, waits.clone()),
            waits,
            second_tries: Mutex::default(),
        });
        router.context.mesh.register(&fetcher);
        fetcher
    }

    fn gather<'a>(&'a self, plan: &'a FetchPlan, positions: &'a Positions) -> Gather<'a> {
        Gather {
            router: &self.router,
            inflater: &self.inflater,
            replies: &self.replies,
            steady_replies: &self.steady_replies,
            newcomer_turns: &self.newcomer_turns,
            plan,
            positions,
        }
    }

    /// Reads once there is data, an error or a gap to report, at the deadline, or when `interrupted`
    /// resolves.
    pub async fn fetch<F: Future<Output = ()>>(
        &self,
        plan: &FetchPlan,
        positions: &Positions,
        interrupted: impl Fn() -> F,
    ) -> Fetched {
        loop {
            // Boxed, or a poll would carry room for it while it waits.
            let fetched = Box::pin(self.gather(plan, positions).read()).await;
            if plan.deadline.is_none() {
                return fetched;
            }
            let idle =
                |want: &Want, page: &Page| Some(want.offset).filter(|at| *at == page.next_offset);
            let Some(awaited) = awaited(positions, &fetched, idle).await else {
                return fetched;
            };
            let Some(deadline) = self.time_to_wait(plan, interrupted()).await else {
                return fetched;
            };
            drop(fetched);
            self.wait(plan, awaited, deadline, interrupted()).await;
        }
    }

    /// Reads once `bytes_min` are there or the deadline has come. Meanwhile it watches only the
    /// partitions' sizes, and holds no records.
    pub async fn fetch_at_least<F: Future<Output = ()>>(
        &self,
        plan: &FetchPlan,
        positions: &Positions,
        bytes_min: usize,
        interrupted: impl Fn() -> F,
    ) -> Fetched {
        let fetched = self.fetch(plan, positions, &interrupted).await;
        let Some(deadline) = self.time_to_wait(plan, interrupted()).await else {
            return fetched;
        };
        let (mut missing, mut known) = (bytes_min.min(plan.bytes_max) as u64, Reach::default());
        let ends = awaited(positions, &fetched, |want, page| {
            let bytes: usize = page.batches.iter().map(|stored| stored.batch.len()).sum();
            missing = missing.saturating_sub(bytes as u64);
            let is_gap = bytes == 0 && page.next_offset > want.offset;
            let end = known.add(plan, page);
            // A reply that leaves records behind would not grow by waiting.
            (missing > 0 && !is_gap && page.next_offset >= end).then_some(end)
        });
        let Some(mut ends) = ends.await else {
            return fetched;
        };
        drop(fetched);
        while missing > 0 {
            self.wait(plan, ends, deadline, interrupted()).await;
            if self.time_to_wait(plan, interrupted()).await.is_none() {
                break;
            }
            let (sizes, mut now) = (
                self.gather(plan, positions).survey().await,
                Reach::default(),
            );
            ends = match awaited(positions, &sizes, |_, page| Some(now.add(plan, page))).await {
                Some(ends) => ends,
                None => break,
            };
            // What an open transaction holds back counts once it can be read.
            if now.readable_ends != known.readable_ends {
                missing = match known.is_held_back {
                    true => 0,
                    false => missing.saturating_sub(now.end_bytes.wrapping_sub(known.end_bytes)),
                };
                known = now;
            }
        }
        self.gather(plan, positions).read().await
    }

    /// The deadline, unless the fetch must be answered now.
    async fn time_to_wait(
        &self,
        plan: &FetchPlan,
        interrupted: impl Future<Output = ()>,
    ) -> Option<Duration> {
        let deadline = plan.deadline.filter(|at| self.router.host.now() < *at)?;
        poll_once(interrupted).await.is_none().then_some(deadline)
    }

    async fn wait(
        &self,
        plan: &FetchPlan,
        awaited: Awaited,
        deadline: Duration,
        interrupted: impl Future<Output = ()>,
    ) {
        let is_narrow = awaited.len() <= NARROW_PARTITIONS_MAX;
        let _counted = is_narrow.then(|| self.waits.count_narrow());
        let woken = awaited.wait(&self.router, deadline, plan.isolation, plan.routing);
        or(interrupted, woken).await;
    }
}

impl Reach {
    /// Adds a partition, and returns its readable end.
    fn add(&mut self, plan: &FetchPlan, page: &Page) -> Offset {
        let end = plan.isolation.end(&page.extent);
        self.readable_ends = self.readable_ends.wrapping_add(end.0);
        self.end_bytes = self.end_bytes.wrapping_add(page.extent.end_bytes);
        self.is_held_back |= end < page.extent.end;
        end
    }
}

/// The offset to wait for in each partition, unless one has failed or `offset` gives it none.
async fn awaited(
    positions: &Positions,
    fetched: &Fetched,
    mut offset: impl FnMut(&Want, &Page) -> Option<Offset>,
) -> Option<Awaited> {
    let mut awaited = Awaited::default();
    for (at, (position, page)) in positions.iter().zip(&fetched.pages).enumerate() {
        awaited.add(
            position.want.place,
            offset(&position.want, page.as_ref().ok()?)?,
        );
        pace_nth(at).await;
    }
    Some(awaited)
}
