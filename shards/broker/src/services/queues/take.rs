//! Granting leases, on the lane's leader. Each pick is checked and proposed in one step; the reads
//! that a pick needs come between steps.

use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use bytes::{Buf, Bytes};
use millrace_model::batch::IndexedBatch;
use millrace_model::binary::patch;
use millrace_model::receipt::LeaseId;
use millrace_model::{Offset, QueueGroupId};
use millrace_replication::Responder;
use millrace_replication::cluster::Op;
use millrace_replication::inflate::steps;
use millrace_runtime::{Permit, pace, pace_nth, run_or_spawn};
use millrace_state::footprint::Kind;
use millrace_state::queues::{Demand, MESSAGE_BYTES, PickContext, PickEnd, Picked, QueueId};
use millrace_state::settings::Durability;
use millrace_state::{Error, LaneId, Outcome};
use serde::{Deserialize, Serialize};

use super::lane_queues::{deliverable, propose_change};
use super::leader::{QueueLeader, serve_as_leader};
use super::lease::{Lease, Leases};
use super::ready::ReadyQueues;
use super::routes::{QueueRoute, Source};
use crate::lane::{Feature, Lane};
use crate::routing::{Call, Router};
use crate::services::records::Reader;

/// How long a lane looks for a first message before it reports back.
const SEARCH_MAX: Duration = Duration::from_millis(500);
/// How long it looks for more, at most, while the leases that it has granted run.
const TOP_UP_MAX: Duration = Duration::from_millis(250);
/// What a POP asks for while memory for replies is short, unless one message takes more.
const SMALL_BYTES: usize = 64 << 10;
const FEW_LEASES: u64 = 100;

#[derive(Clone, Serialize, Deserialize)]
pub struct Take {
    pub group: QueueGroupId,
    pub demand: Demand,
    /// How long the lane may look, since leases from other lanes may be running.
    pub time_left: Duration,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Taken {
    pub(super) leases: Leases,
    /// What the POP still wants.
    pub count_left: u32,
    pub bytes_left: usize,
    /// The time ran out before the lane had looked at everything.
    pub is_unfinished: bool,
    /// Why some queue gave less than it has.
    pub failure: Option<Error>,
}

impl Call for Take {
    const OP: Op = Op(12);
    type Reply = Taken;

    fn serve(self, router: &Rc<Router>, lane: LaneId, responder: Responder<Taken>) {
        serve(router, lane, self, false, responder);
    }
}

/// A [`Take`] beside others for the same POP. It leases no message that would take it past its bytes,
/// so that together they overrun a reply no more than one lane can.
#[derive(Clone, Serialize, Deserialize)]
pub struct TakeShare(pub Take);

impl Call for TakeShare {
    const OP: Op = Op(151);
    type Reply = Taken;

    fn serve(self, router: &Rc<Router>, lane: LaneId, responder: Responder<Taken>) {
        serve(router, lane, self.0, true, responder);
    }
}

fn serve(
    router: &Rc<Router>,
    lane: LaneId,
    call: Take,
    is_share: bool,
    responder: Responder<Taken>,
) {
    serve_as_leader(
        router,
        lane,
        responder,
        |leader, reader: Rc<Reader>, responder| {
            run_or_spawn(&*router.host, async move {
                match take(&leader, &reader, call, is_share).await {
                    Ok((taken, permit)) if !taken.leases.0.is_empty() => {
                        let release = Responder::calling(move |result| {
                            drop(permit);
                            responder.send(result);
                        });
                        reader
                            .lane()
                            .reply_when(Durability::Replicated, release, Ok(taken));
                    }
                    result => responder.send(result.map(|(taken, _)| taken)),
                }
            });
        },
    );
}

/// The messages of one lease, until they are copied.
struct Granted {
    offsets: Range<Offset>,
    batches: Vec<Rc<IndexedBatch>>,
}

struct Taker<'a> {
    leader: &'a QueueLeader,
    reader: &'a Rc<Reader>,
    lane: &'a Lane,
    route: &'a QueueRoute,
    demand: Demand,
    is_share: bool,
    taken: Taken,
    /// The batches of each lease in `taken`, behind their length. All share one allocation.
    batches: Vec<u8>,
    /// Covers the messages until they leave the lane.
    permit: Permit,
    /// The last message that was tested against the filter here, and whether it passed.
    verdict: Option<(Offset, bool)>,
    term: u64,
    deadline: Duration,
    time_left: Duration,
    /// Only retries that were due at this time are delivered, so that a POP never gets a message twice.
    began_ms: i64,

    other_lanes_leased: u64,
}

async fn take(
    leader: &QueueLeader,
    reader: &Rc<Reader>,
    call: Take,
    is_share: bool,
) -> Result<(Taken, Permit), Error> {
    let permit = leader.replies.charge(0);
    let (lane, route) = (reader.lane(), leader.routes.get(call.group)?);
    // This node's catalog may not have the group's subscription yet.
    route.group.is_ordered.ok_or(Error::NotReady)?;
    let others = leader
        .router
        .features::<Lane>()
        .into_iter()
        .filter(|it| it.id != lane.id);
    let search = SEARCH_MAX.min(lane.options.request_timeout / 4);
    let mut taker = Taker {
        leader,
        reader,
        lane,
        route: &route,
        demand: call.demand,
        is_share,
        taken: Taken::default(),
        batches: Vec::new(),
        permit,
        verdict: None,
        term: lane.replica.term(),
        deadline: lane.host.now() + search.min(call.time_left),
        time_left: call.time_left,
        began_ms: lane.clock.stamp_ms(),
        other_lanes_leased: others
            .map(|other| other.proposed_state().queues().leased_count())
            .sum(),
    };
    let queues = leader.router.leader::<ReadyQueues>(lane.id)?;
    let (mut walk, mut visited) = (queues.walk(&route), 0);
    walk.note_asked(lane.host.now());
    while let Some(source) = walk.next() {
        if source.is_read_on(lane) {
            let had_none = taker.taken.leases.0.is_empty();
            taker.take_from(&source).await?;
            if had_none {
                walk.pass_turn(&source);
            }
        }
        if taker.demand.is_met() || taker.taken.is_unfinished {
            break;
        }
        walk.examine(&source);
        visited += 1;
        pace_nth(visited).await;
    }
    taker.taken.is_unfinished |= walk.is_outdated();
    taker.check_term()?;
    let Taker {
        mut taken,
        batches,
        demand,
        permit,
        ..
    } = taker;
    (taken.count_left, taken.bytes_left) = (demand.count, demand.bytes);
    let mut batches = Bytes::from(batches);
    for lease in &mut taken.leases.0 {
        let length = batches.get_u32() as usize;
        lease.batches = batches.split_to(length);
    }
    assert!(batches.is_empty(), "every batch belongs to a lease");
    Ok((taken, permit))
}

impl Taker<'_> {
    /// The leases of another term may have been voided, and must not be handed out.
    fn check_term(&self) -> Result<(), Error> {
        let (lane, outcome) = (self.lane.id, Outcome::Unknown);
        match self.lane.replica.term() == self.term {
            true => self.lane.check_running(),
            false => Err(Error::NotLeader { lane, outcome }),
        }
    }

    async fn take_from(&mut self, source: &Source<'_>) -> Result<(), Error> {
        let mut reserved = 0;
        self.verdict = None;
        loop {
            self.check_term()?;
            let (end, grants) = self.step(source, std::mem::take(&mut reserved));
            self.write(grants).await;
            let went_on = match end {
                PickEnd::Done => return Ok(()),
                PickEnd::Capped(error) => Err(error),
                PickEnd::NoRoom => Err(self.lane.refuse_for_memory()),
                PickEnd::Needs { bytes } if self.is_share && bytes > self.demand.bytes => {
                    self.taken.is_unfinished = true;
                    return Ok(());
                }
                PickEnd::Needs { bytes } => {
                    reserved = self.reserve(bytes).await;
                    self.taken.is_unfinished = reserved == 0;
                    if reserved == 0 {
                        return Ok(());
                    }
                    Ok(())
                }
                _ if self.lane.host.now() >= self.deadline => {
                    self.taken.is_unfinished = true;
                    return Ok(());
                }
                PickEnd::Paused => {
                    pace().await;
                    Ok(())
                }
                PickEnd::Untested(offset) => {
                    self.test(source, offset).await;
                    Ok(())
                }
                PickEnd::Missing { offset, is_new } => {
                    // A filter or a busy key can make it pass over any number.
                    let group = &self.route.group;
                    let may_skip = group.is_ordered == Some(true)
                        || group.filter.as_ref().is_some_and(|it| !it.is_all());
                    let ahead = if may_skip {
                        4096
                    } else {
                        16 * self.demand.count.min(256)
                    };
                    let records = if is_new { ahead } else { 1 };
                    let (cache, partition) = (&self.leader.cache, source.queue.partition);
                    cache.load(self.reader, partition, offset, records).await
                }
            };
            if let Err(error) = went_on {
                self.taken.failure = Some(error);
                return Ok(());
            }
        }
    }

    /// Gets room for a message of `bytes` and a few more, and says how much. A POP that has messages
    /// does not wait for it, and may get none.
    async fn reserve(&mut self, bytes: usize) -> usize {
        let replies = &self.leader.replies;
        let bytes = bytes
            .saturating_mul(self.demand.count as usize)
            .min(SMALL_BYTES)
            .max(bytes);
        if self.taken.leases.0.is_empty() {
            self.permit.resize(0);
            self.permit = replies.reserve(bytes).await;
            return bytes;
        }
        if replies.can_reserve(self.permit.bytes() + bytes) {
            bytes
        } else {
            0
        }
    }

    async fn test(&mut self, source: &Source<'_>, offset: Offset) {
        let batch = self
            .leader
            .cache
            .of(self.lane, source.queue.partition)
            .find(offset)
            .and_then(|(batch, _)| batch.cloned());
        if let (Some(batch), Some(filter)) = (&batch, &self.route.group.filter)
            && let Some(record) = batch.records_from(offset.0).next()
        {
            let passes = filter.matches_in_steps(record.headers, &mut steps()).await;
            self.verdict = Some((Offset(record.offset), passes));
        }
    }

    /// Copies the messages that have just been leased.
    async fn write(&mut self, grants: Vec<Granted>) {
        let (out, steps) = (&mut self.batches, &mut steps());
        for Granted { offsets, batches } in grants {
            let length_at = out.len();
            steps.extend(out, &[0; 4]).await;
            for batch in batches {
                batch
                    .write_part_in_steps(offsets.start.0..offsets.end.0, out, steps)
                    .await;
            }
            let length = (out.len() - length_at - 4) as u32;
            patch(out, length_at, length.to_be_bytes());
        }
    }

    /// Picks within the memory that is `reserved` or free.
    fn step(&mut self, source: &Source<'_>, reserved: usize) -> (PickEnd, Vec<Granted>) {
        let (leader, lane, group) = (self.leader, self.lane, &*self.route.group);
        let partition = source.queue.partition;
        let Some(offsets) = deliverable(lane, partition) else {
            return (PickEnd::Done, Vec::new());
        };
        let ample = self.demand.bytes.saturating_add(SMALL_BYTES);
        let reply_room = if leader.replies.can_reserve(ample) {
            ample.max(reserved)
        } else {
            reserved
        };
        let cached = leader.cache.of(lane, partition);
        let now_ms = lane.clock.stamp_ms();
        let context = PickContext {
            group,
            queue: source.queue,
            readable: offsets,
            due_ms: self.began_ms.min(now_ms),
            now_ms,
            shard_load: self.other_lanes_leased + lane.proposed_state().queues().leased_count(),
            shard_load_max: lane.options.queue_leases_max.into(),
            room: room_for_messages(lane, source.queue),
            reply_room: match self.is_share {
                true => reply_room.min(self.demand.bytes),
                false => reply_room,
            },
            verdict: self.verdict,
        };
        let Picked {
            reply_bytes,
            change,
            grants,
            until_ms,
            end,
        } = lane
            .proposed_state()
            .queues()
            .pick(context, &cached, &mut self.demand);
        if let Some(change) = change {
            propose_change(lane, change);
        }
        let mut granted = Vec::with_capacity(grants.len());
        for grant in grants {
            if self.taken.leases.0.is_empty() {
                let top_up = Duration::from_millis(self.demand.invisible_ms.into()) / 4;
                self.deadline = lane.host.now() + top_up.min(TOP_UP_MAX).min(self.time_left);
            }
            if grant.attempt >= group.settings.attempts {
                leader.dead_letters.wake_at(lane, until_ms);
            }
            self.taken.leases.0.push(Lease {
                topic: source.topic_name.clone(),
                partition: source.number,
                id: group.seal(LeaseId {
                    lane: lane.id,
                    partition,
                    first: grant.offsets.start,
                    count: (grant.offsets.end - grant.offsets.start) as u32,
                    version: grant.version,
                    ..LeaseId::default()
                }),
                attempt: grant.attempt,
                until_ms: lane.clock.wall_ms_of(until_ms),
                batches: Bytes::new(),
            });
            granted.push(Granted {
                batches: cached.batches(grant.offsets.clone()).collect(),
                offsets: grant.offsets,
            });
        }
        let lease_bytes = self.taken.leases.0.capacity() * size_of::<Lease>();
        self.permit
            .resize(self.batches.len() + reply_bytes + lease_bytes);
        (end, granted)
    }
}

/// A queue with few leases may overdraw a little, so that an abandoned group blocks no other.
fn room_for_messages(lane: &Lane, queue: QueueId) -> u64 {
    let messages = |bytes: isize| bytes.max(0) as u64 / MESSAGE_BYTES as u64;
    let room = lane.room(Kind::Queues);
    let overdrawn = messages(room + lane.context.state_memory.floor_bytes() as isize);
    let lacking = FEW_LEASES.saturating_sub(lane.proposed_state().queues().leased_in(queue));
    messages(room).max(overdrawn.min(lacking))
}
