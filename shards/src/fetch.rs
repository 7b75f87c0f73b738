//! Reading records, as every protocol does it: reserve reply bytes, ask each lane, and long-poll.

use std::collections::BTreeMap;
use std::future::{Future, poll_fn};
use std::pin::Pin;
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use futures_lite::future::{or, yield_now};
use millrace_runtime::{Permit, join_all};
use millrace_state::partitions::Extent;
use millrace_state::settings::Durability;
use millrace_state::{Error, LaneId, PartitionId, Placement};
use millrace_wire::compression::SLICE_BYTES;
use serde::{Deserialize, Serialize};

use crate::Shard;
use crate::cluster::{Call, Op};
use crate::deferred::Ticket;
use crate::inflate::STORED_BYTES_MAX;
use crate::lane::{Allowance, Isolation, Lane, Page, Want, damaged};
use crate::mesh::{Answer, Responder};

/// The most bytes of batches in one reply, unless its first batch alone is larger.
const REPLY_BYTES_MAX: usize = 4 << 20;
/// Reserved however little is asked for, so that a first batch seldom has to be read twice.
const RESERVE_BYTES_MIN: usize = 256 << 10;
/// Leaves room in a small reply for its other fields.
const UNRESERVED_BYTES: usize = 6 << 10;

/// A read of several partitions.
#[derive(Clone, Debug)]
pub struct Fetch {
    pub wants: Vec<Want>,
    /// For all partitions together. The first batch comes whatever its size.
    pub bytes_max: usize,
    /// Until when, on the shard's clock, to wait while there is nothing to report.
    pub deadline: Option<Duration>,
    /// Whether an offset past the end is an error, or only has no records yet.
    pub past_end_fails: bool,
}

/// The result for each want of a [`Fetch`], in its order.
pub struct Fetched {
    pub pages: Vec<Result<Page, Error>>,
    /// Covers the batches, and may be more. Resize it to the reply that they become.
    pub(crate) permit: Permit,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Extents(Vec<PartitionId>);

impl Call for Extents {
    const OP: Op = Op::Extents;
    type Reply = Vec<Result<Extent, Error>>;

    fn serve(self, shard: &Rc<Shard>, lane: LaneId, responder: Responder<Self::Reply>) {
        shard.with_lane(lane, responder, |lane, responder| {
            let state = lane.state();
            let extent = |id| Ok(state.partitions().get(id)?.extent);
            responder.send(Ok(self.0.into_iter().map(extent).collect()));
        });
    }
}

/// What this node must be to a lane for [`Shard::local_extents`] to answer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Authority {
    /// It has a copy, which may be behind.
    Holder,
    Leader,
    /// A majority has confirmed its leadership since the call, so no reader has seen more.
    ConfirmedLeader,
}

/// Something parked on a lane. It resolves when the lane answers; dropping it takes it back.
pub(crate) struct Parked {
    shard: Rc<Shard>,
    lane: LaneId,
    ticket: Ticket,
    pub answer: Answer<()>,
}

impl Drop for Parked {
    fn drop(&mut self) {
        if !self.answer.is_ready() {
            let ticket = self.ticket;
            let (shard, lane) = (&self.shard, self.lane);
            shard.on_shard(shard.owner(lane), move |shard, responder| {
                shard
                    .seat(lane)
                    .and_then(|seat| seat.lane())
                    .inspect(|lane| lane.cancel(ticket));
                responder.send(Ok(()));
            });
        }
    }
}

impl Shard {
    /// Reads committed records once there is data, an error or a gap to report, at the deadline,
    /// or when `interrupted` resolves.
    pub async fn fetch(
        self: &Rc<Self>,
        fetch: &Fetch,
        interrupted: impl Future<Output = ()>,
    ) -> Fetched {
        self.fetch_as(Isolation::Committed, fetch, interrupted)
            .await
    }

    /// As [`Shard::fetch`], at any isolation.
    pub async fn fetch_as(
        self: &Rc<Self>,
        isolation: Isolation,
        fetch: &Fetch,
        interrupted: impl Future<Output = ()>,
    ) -> Fetched {
        let mut interrupted = std::pin::pin!(interrupted);
        loop {
            let fetched = self.read(fetch, isolation).await;
            let idle = |(want, page): (&Want, &Result<Page, Error>)| {
                page.as_ref()
                    .is_ok_and(|page| page.next_offset == want.offset)
            };
            let waits = |deadline: &Duration| {
                fetch.wants.iter().zip(&fetched.pages).all(idle) && self.host.now() < *deadline
            };
            let Some(deadline) = fetch.deadline.filter(waits) else {
                return fetched;
            };
            fetched.permit.resize(0);
            let wanted = fetch.wants.iter().map(|want| (want.place, want.offset));
            let woken = async {
                self.wait_for(wanted, deadline, isolation).await;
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

    /// Resolves once any of these partitions has its offset or is deleted, or at `deadline`.
    pub(crate) async fn wait_for(
        self: &Rc<Self>,
        wanted: impl Iterator<Item = (Placement, u64)>,
        deadline: Duration,
        isolation: Isolation,
    ) {
        let mut by_lane: BTreeMap<LaneId, Vec<(PartitionId, u64)>> = BTreeMap::new();
        for (place, offset) in wanted {
            by_lane
                .entry(place.lane)
                .or_default()
                .push((place.id, offset));
        }
        if by_lane.is_empty() {
            let rest = deadline.saturating_sub(self.host.now());
            return self.host.sleep(rest).await;
        }
        let park = |(lane, wanted)| {
            self.park(lane, move |lane, ticket, responder| {
                lane.wait(ticket, wanted, deadline, isolation, responder);
            })
        };
        let mut waits: Vec<Parked> = by_lane.into_iter().map(park).collect();
        poll_fn(|cx| {
            let answered = |wait: &mut Parked| Pin::new(&mut wait.answer).poll(cx).is_ready();
            match waits.iter_mut().any(answered) {
                true => Poll::Ready(()),
                false => Poll::Pending,
            }
        })
        .await;
    }

    pub(crate) fn park(
        self: &Rc<Self>,
        lane: LaneId,
        serve: impl FnOnce(&Lane, Ticket, Responder<()>) + Send + 'static,
    ) -> Parked {
        let ticket = self.ticket();
        Parked {
            shard: self.clone(),
            lane,
            ticket,
            answer: self.on_lane(lane, move |lane, responder| serve(lane, ticket, responder)),
        }
    }

    /// The readable offsets of each of `places`, in order, from whichever nodes lead them.
    pub async fn extents(self: &Rc<Self>, places: &[Placement]) -> Vec<Result<Extent, Error>> {
        let lanes = by_lane(places.iter().copied());
        let ask = |(lane, positions): &(LaneId, Vec<usize>)| {
            self.ask(
                *lane,
                Extents(positions.iter().map(|&at| places[at].id).collect()),
            )
        };
        scatter_all(&lanes, join_all(lanes.iter().map(ask)).await)
    }

    /// As [`Shard::extents`], from this node's own copies, and each with its lane's term.
    pub(crate) async fn local_extents(
        self: &Rc<Self>,
        places: &[Placement],
        authority: Authority,
    ) -> Vec<Result<(Extent, u64), Error>> {
        let lanes = by_lane(places.iter().copied());
        let ask = |(id, positions): &(LaneId, Vec<usize>)| {
            let (id, partitions) = (
                *id,
                Vec::from_iter(positions.iter().map(|&at| places[at].id)),
            );
            self.on_shard(self.owner(id), move |shard, responder| {
                let lane = shard.seat(id).and_then(|seat| seat.lane());
                let may_answer = |lane: &Rc<Lane>| {
                    authority == Authority::Holder || lane.replica.check_leading().is_ok()
                };
                let Some(lane) = lane.filter(may_answer) else {
                    return responder.send(Err(Error::not_leader(id)));
                };
                let extent = |id| {
                    Ok((
                        lane.state().partitions().get(id)?.extent,
                        lane.replica.term(),
                    ))
                };
                let extents = Ok(Vec::from_iter(partitions.into_iter().map(extent)));
                if authority != Authority::ConfirmedLeader || !shard.context.is_clustered() {
                    return responder.send(extents);
                }
                match lane.check_running() {
                    Ok(()) => lane.reply_when(Durability::Replicated, responder, extents),
                    Err(error) => responder.send(Err(error)),
                }
            })
        };
        scatter_all(&lanes, join_all(lanes.iter().map(ask)).await)
    }

    async fn read(self: &Rc<Self>, fetch: &Fetch, isolation: Isolation) -> Fetched {
        let wanted = fetch.bytes_max.min(REPLY_BYTES_MAX);
        let lanes = self.lanes_in_turn(&fetch.wants, isolation).await;
        let past_end_fails = fetch.past_end_fails;
        let mut reserved = wanted.max(RESERVE_BYTES_MIN);
        // Readers that have stopped may hold the whole budget. A reply so small that a connection's
        // own buffer takes it need not wait for them.
        let mut tries_small = !self.replies.has_room(reserved);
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
                let answer = self.on_lane(*lane, move |lane, responder| {
                    lane.read(wants, allowance, past_end_fails, isolation, responder);
                });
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
    async fn lanes_in_turn(
        self: &Rc<Self>,
        wants: &[Want],
        isolation: Isolation,
    ) -> Vec<(LaneId, Vec<usize>)> {
        let mut lanes = by_lane(wants.iter().map(|want| want.place));
        // Lanes that take turns in `wants` are the only ones that can be out of order.
        if !lanes
            .iter()
            .flat_map(|(_, positions)| positions)
            .is_sorted()
        {
            let ask = |(lane, positions): &(LaneId, Vec<usize>)| {
                let (lane, call) = (
                    *lane,
                    Extents(positions.iter().map(|&at| wants[at].place.id).collect()),
                );
                self.on_shard(self.owner(lane), move |shard, responder| {
                    call.serve(shard, lane, responder)
                })
            };
            let extents = scatter_all(&lanes, join_all(lanes.iter().map(ask)).await);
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
                let plain = self.inflate_batch(&batch, STORED_BYTES_MAX).await;
                stored.batch = batch.with_plain_body(&plain.map_err(damaged)?).into();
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

/// The positions of `places` on each lane, the lanes in the order in which they first appear.
fn by_lane(places: impl Iterator<Item = Placement>) -> Vec<(LaneId, Vec<usize>)> {
    let mut lanes: Vec<(LaneId, Vec<usize>)> = Vec::new();
    for (at, place) in places.enumerate() {
        match lanes.iter_mut().find(|(lane, _)| *lane == place.lane) {
            Some((_, positions)) => positions.push(at),
            None => lanes.push((place.lane, vec![at])),
        }
    }
    lanes
}

/// Puts the answers of the lanes that [`by_lane`] gave back in the order of its places.
fn scatter_all<T: Clone>(
    lanes: &[(LaneId, Vec<usize>)],
    answers: Vec<Result<Vec<Result<T, Error>>, Error>>,
) -> Vec<Result<T, Error>> {
    let count: usize = lanes.iter().map(|(_, positions)| positions.len()).sum();
    let mut all = vec![Err(Error::PartitionRetired); count];
    for ((_, positions), answer) in lanes.iter().zip(answers) {
        scatter(&mut all, positions, answer);
    }
    all
}

/// Puts one lane's results, or its one error, in their places.
pub(crate) fn scatter<T>(
    all: &mut [Result<T, Error>],
    positions: &[usize],
    answer: Result<Vec<Result<T, Error>>, Error>,
) {
    match answer {
        Ok(results) => (positions.iter().zip(results)).for_each(|(&at, result)| all[at] = result),
        Err(error) => positions
            .iter()
            .for_each(|&at| all[at] = Err(error.clone())),
    }
}
