//! One read of a fetch's partitions: reserve memory for what there is, and ask each lane for it.

use std::rc::Rc;
use std::time::Duration;

use futures_lite::future::or;
use millrace_io::SHORT_READ_BYTES;
use millrace_model::compression::{Codec, Levels};
use millrace_replication::inflate::{Inflater, steps};
use millrace_replication::{Reservation, STORED_BYTES_MAX};
use millrace_runtime::{Budget, Permit, join_all, pace, pace_nth};
use millrace_state::{Error, LaneId};

use super::by_lane::{by_lane, scatter};
use super::page::{Allowance, Page, Pages, Want};
use super::positions::Positions;
use super::read::ReadPages;
use crate::lane::Isolation;
use crate::routing::{Router, Routing};

/// The most bytes of batches in one reply, unless its first batch alone is larger.
const REPLY_BYTES_MAX: usize = 4 << 20;
/// Reserved however little is asked for, so that a first batch seldom has to be read twice.
const RESERVE_BYTES_MIN: usize = 256 << 10;
/// Leaves room in a small reply for its other fields.
const UNRESERVED_BYTES: usize = 6 << 10;
/// The most partitions in one call to a lane.
const CALL_PARTITIONS_MAX: usize = 256;
/// The same when they all have records, since the partitions of one call share reads of the disk.
const READ_PARTITIONS_MAX: usize = 1024;
/// A partition's page, and its place in the list of those to read or to wait for.
const WORK_BYTES: usize = size_of::<Result<Page, Error>>() + size_of::<Want>() + 32;
/// A partition's fields in a reply, in any protocol.
const FIELDS_BYTES: usize = 48;

/// How to read some partitions.
#[derive(Clone, Debug)]
pub struct FetchPlan {
    /// For all partitions together. The first batch comes whatever its size.
    pub bytes_max: usize,
    /// Until when, on the shard's clock, to wait while there is nothing to report.
    pub deadline: Option<Duration>,
    /// Whether an offset past the end is an error, or only has no records yet.
    pub past_end_fails: bool,
    pub isolation: Isolation,
    pub routing: Routing,
    /// Set if the batches will be converted. As much again is then reserved, and at least this.
    pub converted_bytes_min: Option<usize>,
    /// Whether the reader has been taking its replies and asking again.
    pub is_steady: bool,
}

impl FetchPlan {
    /// What to reserve to read `bytes` of batches.
    fn reservation(&self, bytes: usize) -> usize {
        bytes + self.converted_bytes_min.map_or(0, |least| least.max(bytes))
    }

    /// How large the conversion of what was read under `permit` may be.
    pub fn converted_bytes_max(&self, permit: &Permit) -> usize {
        (permit.bytes() / 2).max(self.converted_bytes_min.unwrap_or(0)) + UNRESERVED_BYTES
    }
}

/// The result for each position of a fetch, in its order.
pub struct Fetched {
    pub pages: Vec<Result<Page, Error>>,
    /// Covers the batches, and may be more. Resize it to the reply that they become.
    pub permit: Permit,
    /// Covers the list of pages. Keep it as long as that.
    pub work: Reservation,
}

pub(super) struct Gather<'a> {
    pub router: &'a Router,
    pub inflater: &'a Inflater,
    pub replies: &'a Rc<Budget>,
    pub steady_replies: &'a Rc<Budget>,
    pub newcomer_turns: &'a Rc<Budget>,
    pub plan: &'a FetchPlan,
    pub positions: &'a Positions,
}

/// Some of a fetch's partitions, each with its place among the pages.
type Wants = Vec<(usize, Want)>;

impl Gather<'_> {
    pub async fn read(&self) -> Fetched {
        let mut fetched = match self.read_in_one_pass().await {
            Some(fetched) => fetched,
            // Boxed, or every fetch would carry room for it.
            None => Box::pin(self.read_by_estimate()).await,
        };
        let pages = self.positions.iter().zip(&mut fetched.pages);
        for (at, (position, result)) in pages.enumerate() {
            let Ok(page) = result else { continue };
            if self.plan.past_end_fails && position.want.offset > page.extent.end {
                *result = Err(page.extent.out_of_range(position.want.offset));
            } else if page.batches.iter().any(|it| it.unpacked_bytes.is_some())
                && let Err(error) = Box::pin(self.unpack(page)).await
            {
                *result = Err(error);
            }
            pace_nth(at).await;
        }
        fetched
    }

    /// Reads a few partitions without a survey, if memory for the largest reply is to be had.
    async fn read_in_one_pass(&self) -> Option<Fetched> {
        if self.positions.len() > CALL_PARTITIONS_MAX / 2 {
            return None;
        }
        let wants = Wants::from_iter(self.positions.iter().map(|it| it.want).enumerate());
        // Of lanes that take turns in the list, only a survey can tell which to read first.
        let lanes = by_lane(wants.iter().map(|(_, want)| want.place));
        if !lanes.iter().flat_map(|(_, at)| at).is_sorted() {
            return None;
        }
        let asked = wants
            .iter()
            .map(|(_, want)| want.bytes_max.min(REPLY_BYTES_MAX));
        let wanted = self.wanted().min(asked.sum::<usize>().saturating_mul(2));
        let room = wanted.max(RESERVE_BYTES_MIN);
        let mut fetched = Fetched {
            permit: self.replies.try_reserve(self.plan.reservation(room))?,
            pages: vec![Err(Error::PartitionRetired); wants.len()],
            work: self.router.context.work_memory.reservation(),
        };
        let mut allowance = self.allowance(room);
        for (lane, places) in &lanes {
            let answer = self.ask(*lane, &wants, places, allowance).await;
            allowance = answer.as_ref().map_or(allowance, |(_, left)| *left);
            scatter(&mut fetched.pages, places, answer.map(|(pages, _)| pages));
        }
        allowance.needed.is_none().then_some(fetched)
    }

    /// Reads only the partitions that a survey finds records in. The first of them is read first:
    /// clients rotate their partitions to share a reply fairly, and an idle one stays at the front.
    async fn read_by_estimate(&self) -> Fetched {
        let mut fetched = self.survey().await;
        let (mut wants, mut likely, mut room) = (Wants::new(), 0_usize, 0_usize);
        for (at, (position, page)) in self.positions.iter().zip(&fetched.pages).enumerate() {
            if let Ok(page) = page
                && position.want.offset < self.plan.isolation.end(&page.extent)
            {
                let estimate = position.want.estimate(&page.extent, self.wanted());
                likely = likely.saturating_add(estimate.likely);
                // Twice the estimate, as records differ in size.
                room = room.saturating_add(
                    estimate
                        .likely
                        .saturating_mul(2)
                        .min(estimate.bytes_max)
                        .max(estimate.likely),
                );
                wants.push((at, position.want));
            }
            pace_nth(at).await;
        }
        let fields_bytes = FIELDS_BYTES * self.positions.len();
        let ample = self.wanted().max(RESERVE_BYTES_MIN);
        room = room.min(ample);
        if likely > 0
            && self
                .replies
                .can_reserve(self.plan.reservation(ample) + fields_bytes)
        {
            room = ample;
        }
        let is_steady = self.plan.is_steady && self.positions.len() <= CALL_PARTITIONS_MAX;
        loop {
            fetched.permit.resize(0);
            // Readers that have stopped may hold the whole budget. A reply so small that a connection's
            // own buffer takes it need not wait for them.
            match self.plan.reservation(room) + fields_bytes {
                ..=UNRESERVED_BYTES => room = UNRESERVED_BYTES,
                bytes if is_steady && !self.replies.can_reserve(bytes) => {
                    // Whichever has room first.
                    fetched.permit = or(
                        self.steady_replies.reserve(bytes),
                        self.replies.reserve(bytes),
                    )
                    .await;
                }
                bytes => fetched.permit = self.replies.reserve(bytes).await,
            }
            let _turn = match !is_steady && likely > SHORT_READ_BYTES && self.replies.is_contended()
            {
                true => Some(self.newcomer_turns.reserve(1).await),
                false => None,
            };
            let allowance = self.read_wants(&wants, &mut fetched.pages, room).await;
            match allowance.needed {
                Some(needed) => room = needed.saturating_add(room).min(ample).max(needed),
                None => return fetched,
            }
        }
    }

    async fn read_wants(
        &self,
        wants: &[(usize, Want)],
        pages: &mut [Result<Page, Error>],
        room: usize,
    ) -> Allowance {
        let mut allowance = self.allowance(room);
        for some in wants.chunks(READ_PARTITIONS_MAX) {
            for (lane, places) in by_lane(some.iter().map(|(_, want)| want.place)) {
                if allowance.is_spent() {
                    return allowance;
                }
                let answer = self.ask(lane, some, &places, allowance).await;
                allowance = answer.as_ref().map_or(allowance, |(_, left)| *left);
                let places = Vec::from_iter(places.iter().map(|&at| some[at].0));
                scatter(pages, &places, answer.map(|(pages, _)| pages));
                pace().await;
            }
        }
        allowance
    }

    /// Each partition's extent, in a page with no batches.
    pub async fn survey(&self) -> Fetched {
        let work = self.router.context.work_memory.reservation();
        work.grow(WORK_BYTES * self.positions.len()).await;
        let mut pages = Vec::with_capacity(self.positions.len());
        let mut rest = self.positions.iter().map(|it| it.want).enumerate();
        while pages.len() < self.positions.len() {
            let wants = Wants::from_iter(rest.by_ref().take(CALL_PARTITIONS_MAX));
            let lanes = by_lane(wants.iter().map(|(_, want)| want.place));
            let ask = lanes
                .iter()
                .map(|(lane, places)| self.ask(*lane, &wants, places, Allowance::NONE));
            let (answers, first) = (join_all(ask).await, pages.len());
            pages.resize(first + wants.len(), Err(Error::PartitionRetired));
            for ((_, places), answer) in lanes.iter().zip(answers) {
                scatter(&mut pages[first..], places, answer.map(|(pages, _)| pages));
            }
            pace().await;
        }
        Fetched {
            pages,
            permit: self.replies.charge(0),
            work,
        }
    }

    async fn ask(
        &self,
        lane: LaneId,
        wants: &[(usize, Want)],
        places: &[usize],
        allowance: Allowance,
    ) -> Result<Pages, Error> {
        let call = ReadPages {
            wants: places.iter().map(|&at| wants[at].1).collect(),
            allowance,
            past_end_fails: self.plan.past_end_fails,
            isolation: self.plan.isolation,
        };
        self.router.send(lane, call, self.plan.routing).await
    }

    fn wanted(&self) -> usize {
        self.plan.bytes_max.min(REPLY_BYTES_MAX)
    }

    fn allowance(&self, room: usize) -> Allowance {
        Allowance {
            wanted: self.wanted().min(room),
            first_max: Some(room),
            needed: None,
            taken: 0,
        }
    }

    /// Undoes compression at rest, which readers never see.
    async fn unpack(&self, page: &mut Page) -> Result<(), Error> {
        let steps = &mut steps();
        for stored in &mut page.batches {
            if stored.unpacked_bytes.take().is_some() {
                let batch = stored.batch();
                let plain = self
                    .inflater
                    .inflate_batch(&batch, STORED_BYTES_MAX)
                    .await
                    .map_err(Error::damaged)?;
                let unpacked = batch.recode(&plain, Codec::None, Levels::FAST, steps).await;
                drop(plain);
                stored.batch = unpacked.into();
            }
        }
        Ok(())
    }
}
