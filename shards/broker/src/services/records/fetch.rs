//! Reading records, as every protocol does it: reserve reply bytes, ask each lane, and long-poll.

use std::future::Future;
use std::rc::Rc;
use std::time::Duration;

use futures_lite::future::{or, poll_once, yield_now};
use millrace_model::compression::SLICE_BYTES;
use millrace_replication::STORED_BYTES_MAX;
use millrace_replication::inflate::Inflater;
use millrace_runtime::{Budget, Permit};
use millrace_state::{Error, LaneId, Placement};

use super::by_lane::{by_lane, scatter};
use super::extents::extents;
use super::page::{Allowance, Page, Want};
use super::read::ReadPages;
use super::wait::wait_for;
use crate::lane::Isolation;
use crate::routing::{Router, Routing};

/// The most bytes of batches in one reply, unless its first batch alone is larger.
const REPLY_BYTES_MAX: usize = 4 << 20;
/// Reserved however little is asked for, so that a first batch seldom has to be read twice.
const RESERVE_BYTES_MIN: usize = 256 << 10;
/// Leaves room in a small reply for its other fields.
const UNRESERVED_BYTES: usize = 6 << 10;

/// A read of several partitions.
#[derive(Clone, Debug)]
pub struct FetchPlan {
    pub wants: Vec<Want>,
    /// For all partitions together. The first batch comes whatever its size.
    pub bytes_max: usize,
    /// Until when, on the shard's clock, to wait while there is nothing to report.
    pub deadline: Option<Duration>,
    /// Whether an offset past the end is an error, or only has no records yet.
    pub past_end_fails: bool,
    pub isolation: Isolation,
    pub routing: Routing,
}

/// The result for each want of a [`FetchPlan`], in its order.
pub struct Fetched {
    pub pages: Vec<Result<Page, Error>>,
    /// Covers the batches, and may be more. Resize it to the reply that they become.
    pub permit: Permit,
}

/// One for each shard.
pub struct Fetcher {
    router: Rc<Router>,
    pub inflater: Rc<Inflater>,
    /// Records on their way to readers.
    pub replies: Rc<Budget>,
}

impl Fetcher {
    pub fn start(router: &Rc<Router>, inflater: Rc<Inflater>) -> Rc<Self> {
        let replies = router.context.memory.budget(router.options.reply_bytes());
        let fetcher = Rc::new(Self {
            router: router.clone(),
            inflater,
            replies,
        });
        router.context.mesh.register(&fetcher);
        fetcher
    }

    /// Reads once there is data, an error or a gap to report, at the deadline, or when `interrupted`
    /// resolves.
    pub async fn fetch(&self, fetch: &FetchPlan, interrupted: impl Future<Output = ()>) -> Fetched {
        let mut interrupted = std::pin::pin!(interrupted);
        loop {
            let fetched = self.read(fetch).await;
            let idle = |(want, page): (&Want, &Result<Page, Error>)| {
                page.as_ref()
                    .is_ok_and(|page| page.next_offset == want.offset)
            };
            let waits = |deadline: &Duration| {
                fetch.wants.iter().zip(&fetched.pages).all(idle)
                    && self.router.host.now() < *deadline
            };
            let Some(deadline) = fetch.deadline.filter(waits) else {
                return fetched;
            };
            fetched.permit.resize(0);
            let wanted = fetch.wants.iter().map(|want| (want.place, want.offset));
            let woken = async {
                wait_for(
                    &self.router,
                    wanted,
                    deadline,
                    fetch.isolation,
                    fetch.routing,
                )
                .await;
                true
            };
            let stopped = async {
                interrupted.as_mut().await;
                false
            };
            if !or(stopped, woken).await {
                return fetched;
            }
        }
    }

    /// Reads once `bytes_min` are there or the deadline has come. Meanwhile it watches only the
    /// partitions' sizes, and holds no records.
    pub async fn fetch_at_least<F: Future<Output = ()>>(
        &self,
        fetch: &FetchPlan,
        bytes_min: usize,
        interrupted: impl Fn() -> F,
    ) -> Fetched {
        let FetchPlan {
            isolation, routing, ..
        } = *fetch;
        let fetched = self.fetch(fetch, interrupted()).await;
        let may_wait = async |deadline| {
            self.router.host.now() < deadline && poll_once(interrupted()).await.is_none()
        };
        let Some(deadline) = fetch.deadline else {
            return fetched;
        };
        let mut missing = bytes_min.min(fetch.bytes_max) as u64;
        let mut known_extents = Vec::new();
        for (want, page) in fetch.wants.iter().zip(&fetched.pages) {
            let Ok(page) = page else { return fetched };
            let bytes: usize = page.batches.iter().map(|stored| stored.batch.len()).sum();
            missing = missing.saturating_sub(bytes as u64);
            let is_gap = bytes == 0 && page.next_offset > want.offset;
            // A reply that leaves records behind would not grow by waiting.
            if missing == 0 || is_gap || page.next_offset < isolation.end(&page.extent) {
                return fetched;
            }
            known_extents.push(page.extent);
        }
        if !may_wait(deadline).await {
            return fetched;
        }
        drop(fetched);
        let places: Vec<Placement> = fetch.wants.iter().map(|want| want.place).collect();
        while missing > 0 && may_wait(deadline).await {
            let ends = places.iter().zip(&known_extents);
            let grown = wait_for(
                &self.router,
                ends.map(|(place, extent)| (*place, isolation.end(extent))),
                deadline,
                isolation,
                routing,
            );
            or(interrupted(), grown).await;
            for (known, now) in known_extents
                .iter_mut()
                .zip(extents(&self.router, &places, Routing::Forward).await)
            {
                match now {
                    // What an open transaction holds back counts once it can be read.
                    Ok(now) if isolation.end(&now) == isolation.end(known) => {}
                    Ok(_) if isolation.end(known) < known.end => missing = 0,
                    Ok(now) => {
                        missing =
                            missing.saturating_sub(now.end_bytes.saturating_sub(known.end_bytes));
                        *known = now;
                    }
                    Err(_) => missing = 0,
                }
            }
        }
        self.read(fetch).await
    }

    async fn read(&self, fetch: &FetchPlan) -> Fetched {
        let wanted = fetch.bytes_max.min(REPLY_BYTES_MAX);
        let lanes = self.lanes_in_turn(fetch).await;
        let FetchPlan {
            past_end_fails,
            isolation,
            routing,
            ..
        } = *fetch;
        let mut reserved = wanted.max(RESERVE_BYTES_MIN);
        // Readers that have stopped may hold the whole budget. A reply so small that a connection's
        // own buffer takes it need not wait for them.
        let mut tries_small = !self.replies.can_reserve(reserved);
        loop {
            let (permit, first_max) = match std::mem::take(&mut tries_small) {
                true => (self.replies.charge(0), UNRESERVED_BYTES),
                false => (self.replies.reserve(reserved).await, reserved),
            };
            let mut pages = vec![Err(Error::PartitionRetired); fetch.wants.len()];
            let mut allowance = Allowance {
                wanted: wanted.min(first_max),
                first_max: Some(first_max),
                needed: None,
                taken: 0,
            };
            for (lane, positions) in &lanes {
                let wants = positions.iter().map(|&at| fetch.wants[at]).collect();
                let call = ReadPages {
                    wants,
                    allowance,
                    past_end_fails,
                    isolation,
                };
                let answer = self.router.send(*lane, call, routing);
                let read = answer.await.map(|(read, left)| {
                    allowance = left;
                    read
                });
                scatter(&mut pages, positions, read);
            }
            if let Some(needed) = allowance.needed {
                reserved = reserved.max(needed);
                continue;
            }
            for (want, result) in fetch.wants.iter().zip(&mut pages) {
                let Ok(page) = result else { continue };
                if fetch.past_end_fails && want.offset > page.extent.end {
                    *result = Err(page.extent.out_of_range(want.offset));
                } else if let Err(error) = self.unpack(page).await {
                    *result = Err(error);
                }
            }
            return Fetched { pages, permit };
        }
    }

    /// The positions of `wants` on each lane. The lane of the first that has records is read first:
    /// clients rotate their partitions to share a reply fairly, and an idle one stays at the front.
    async fn lanes_in_turn(&self, fetch: &FetchPlan) -> Vec<(LaneId, Vec<usize>)> {
        let FetchPlan {
            wants, isolation, ..
        } = fetch;
        let mut lanes = by_lane(wants.iter().map(|want| want.place));
        // Lanes that take turns in `wants` are the only ones that can be out of order.
        if !lanes
            .iter()
            .flat_map(|(_, positions)| positions)
            .is_sorted()
        {
            let places = Vec::from_iter(wants.iter().map(|want| want.place));
            let extents = extents(&self.router, &places, fetch.routing).await;
            let has_records = |at: &usize| {
                (extents[*at].as_ref()).is_ok_and(|extent| {
                    (extent.start..isolation.end(extent)).contains(&wants[*at].offset)
                })
            };
            lanes.sort_by_cached_key(|(_, positions)| {
                positions
                    .iter()
                    .copied()
                    .find(has_records)
                    .unwrap_or(usize::MAX)
            });
        }
        lanes
    }

    /// Undoes compression at rest, which readers never see.
    async fn unpack(&self, page: &mut Page) -> Result<(), Error> {
        let mut since_yield = 0;
        for stored in &mut page.batches {
            if stored.unpacked_bytes.take().is_some() {
                let batch = stored.batch();
                let plain = self.inflater.inflate_batch(&batch, STORED_BYTES_MAX).await;
                stored.batch = batch
                    .with_plain_body(&plain.map_err(Error::damaged)?)
                    .into();
                since_yield += stored.batch.len();
            }
            if since_yield >= SLICE_BYTES {
                since_yield = 0;
                yield_now().await;
            }
        }
        Ok(())
    }
}
