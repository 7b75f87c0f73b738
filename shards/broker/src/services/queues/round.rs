//! One try of a POP to lease messages from a group's lanes.
//!
//! It asks them all at once what they have ready, and divides its demand among them, so that their
//! leases are flushed side by side. The shares never add up to more than the POP can return. What is
//! then missing, it asks of one lane after another.

use std::cell::RefCell;
use std::future::pending;
use std::time::Duration;

use futures_lite::future::or;
use millrace_model::LaneId;
use millrace_runtime::join_all;
use millrace_state::Error;
use millrace_state::queues::Demand;

use super::lease::{Lease, total_bytes};
use super::routes::QueueRoute;
use super::take::{Take, TakeShare};
use super::wait_list::is_transient;
use super::watch::CountReady;
use crate::routing::{Call, Router, Routing};

/// How long a POP that has some messages goes on to other lanes, at most.
const GATHER_MAX: Duration = Duration::from_secs(5);
/// How much longer it waits for such a lane to answer. Leases that come later cost an attempt.
const SILENCE_MAX: Duration = Duration::from_secs(1);
/// A lane on another node that has not said by then what it has ready is asked last.
const COUNT_SILENCE_MAX: Duration = Duration::from_millis(50);

/// What came of a round.
#[derive(Default)]
pub struct Gathered {
    pub leases: Vec<Lease>,
    /// A lane has more to look through.
    pub is_unfinished: bool,
    /// One that is not transient, if there was any.
    pub failure: Option<Error>,
    leased_at: Option<Duration>,
}

pub struct Round<'a> {
    router: &'a Router,
    route: &'a QueueRoute,
    /// Once a lane has granted leases they are running, so the others get only a part of that time.
    gather_max: Duration,
    /// What no lane has granted yet.
    demand: RefCell<Demand>,
    gathered: RefCell<Gathered>,
}

impl<'a> Round<'a> {
    pub fn new(router: &'a Router, route: &'a QueueRoute, demand: Demand) -> Self {
        Self {
            router,
            route,
            gather_max: (Duration::from_millis(demand.invisible_ms.into()) / 4).min(GATHER_MAX),
            demand: RefCell::new(demand),
            gathered: RefCell::default(),
        }
    }

    /// Asks the `hinted` lane, or else all of them.
    pub async fn run(self, hinted: Option<LaneId>) -> Gathered {
        let mut lanes = hinted.map_or_else(|| self.route.lanes_in_turn(), |lane| vec![lane]);
        if lanes.len() > 1 && self.router.context.protocol.get() >= CountReady::OP.protocol() {
            // While any lane can fill a POP, counting would only add a round trip.
            if self.route.has_backlog.get() {
                self.ask_in_turn(lanes.remove(0)).await;
                self.route.has_backlog.set(self.demand.borrow().is_met());
            } else {
                // Boxed, or every waiting POP would carry the room for it.
                lanes = Box::pin(self.ask_together(lanes)).await;
            }
        }
        for lane in lanes {
            self.ask_in_turn(lane).await;
        }
        self.gathered.into_inner()
    }

    async fn ask_in_turn(&self, lane: LaneId) {
        let (demand, leased_at) = (
            self.demand.borrow().clone(),
            self.gathered.borrow().leased_at,
        );
        let time_left =
            leased_at.map(|at| self.gather_max.saturating_sub(self.router.host.now() - at));
        if !demand.is_met() && time_left != Some(Duration::ZERO) {
            self.take(lane, demand, time_left, false).await;
        }
    }

    /// Returns the lanes that may have more.
    async fn ask_together(&self, lanes: Vec<LaneId>) -> Vec<LaneId> {
        let demand = self.demand.borrow().clone();
        let counted = lanes
            .iter()
            .map(|lane| self.count_ready(*lane, demand.count, *lane == lanes[0]));
        let counts = join_all(counted).await;
        self.route
            .has_backlog
            .set(counts.iter().all(|count| *count == Some(demand.count)));
        let (mut offers, mut unknown, mut left) = (Vec::new(), Vec::new(), demand.count);
        for (&lane, count) in lanes.iter().zip(counts) {
            match count {
                None => unknown.push(lane),
                Some(0) => {}
                Some(ready) => {
                    let share = ready.min(left);
                    left -= share;
                    offers.push(Offer { lane, ready, share });
                }
            }
        }
        let sharing = offers.iter().filter(|offer| offer.share > 0).count();
        if sharing > 1 {
            let (demand, first) = (&demand, offers[0].lane);
            let take = |offer: &Offer| {
                let share = Demand {
                    count: offer.share,
                    bytes: demand.bytes / sharing,
                    ..demand.clone()
                };
                // The first may overrun its bytes, so that no message is too large for every share.
                self.take(
                    offer.lane,
                    share,
                    Some(self.gather_max),
                    offer.lane != first,
                )
            };
            let granted = join_all(offers[..sharing].iter().map(take)).await;
            for (offer, granted) in offers.iter_mut().zip(granted) {
                offer.ready = granted.map_or(0, |count| offer.ready.saturating_sub(count));
            }
        }
        let with_more = offers.iter().filter(|offer| offer.ready > 0);
        with_more.map(|offer| offer.lane).chain(unknown).collect()
    }

    /// The lane whose turn it is to be first is always waited for, so that a distant one is served too.
    async fn count_ready(&self, lane: LaneId, wanted: u32, is_first: bool) -> Option<u32> {
        let call = CountReady {
            group: self.route.group.id,
            wanted,
        };
        let answer = self.router.send_once(lane, call, Routing::Forward);
        let silent = async {
            match self.router.context.is_clustered() && !is_first {
                true => self.router.host.sleep(COUNT_SILENCE_MAX).await,
                false => pending().await,
            }
            None
        };
        or(async { answer.await.ok() }, silent).await
    }

    /// Returns how many messages the lane granted, unless it failed. There is a `time_left` if other lanes'
    /// leases may be running.
    async fn take(
        &self,
        lane: LaneId,
        demand: Demand,
        time_left: Option<Duration>,
        is_share: bool,
    ) -> Option<u32> {
        let (router, count, bytes) = (self.router, demand.count, demand.bytes);
        let call = Take {
            group: self.route.group.id,
            demand,
            time_left: time_left.unwrap_or(Duration::MAX),
        };
        let answer = match is_share {
            true => router.send_once(lane, TakeShare(call), Routing::Forward),
            false => router.send_once(lane, call, Routing::Forward),
        };
        let silent = async {
            let Some(time_left) = time_left.filter(|_| router.context.is_clustered()) else {
                return pending().await;
            };
            loop {
                router.host.sleep(time_left + SILENCE_MAX).await;
                if self.gathered.borrow().leased_at.is_some() {
                    return Err(Error::not_leader(lane));
                }
            }
        };
        let taken = match or(answer, silent).await {
            Ok(taken) => taken,
            Err(error) => {
                self.gathered.borrow_mut().note_failure(error);
                return None;
            }
        };
        let (mut demand, mut gathered) = (self.demand.borrow_mut(), self.gathered.borrow_mut());
        let granted = count.saturating_sub(taken.count_left);
        // `bytes_left` does not say by how much the last message overran.
        let used_bytes = match taken.bytes_left {
            0 => bytes.max(total_bytes(&taken.leases.0)),
            left => bytes.saturating_sub(left),
        };
        demand.count = demand.count.saturating_sub(granted);
        demand.bytes = demand.bytes.saturating_sub(used_bytes);
        gathered.is_unfinished |= taken.is_unfinished;
        match gathered.leases.is_empty() {
            true => gathered.leases = taken.leases.0,
            false => gathered.leases.extend(taken.leases.0),
        }
        if !gathered.leases.is_empty() {
            gathered.leased_at.get_or_insert_with(|| router.host.now());
        }
        if let Some(error) = taken.failure {
            router.context.limits.note_error(&error);
            gathered.note_failure(error);
            return None;
        }
        Some(granted)
    }
}

/// What a lane has ready, and how much of that it is asked for.
struct Offer {
    lane: LaneId,
    ready: u32,
    share: u32,
}

impl Gathered {
    fn note_failure(&mut self, error: Error) {
        if self.failure.as_ref().is_none_or(is_transient) {
            self.failure = Some(error);
        }
    }
}
