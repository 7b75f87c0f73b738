//! Granting leases, on the lane's leader. Each pick is checked and proposed in one step; the reads
//! that a pick needs come between steps.

use std::rc::Rc;
use std::time::Duration;

use millrace_model::receipt::{LeaseId, Leased};
use millrace_replication::Responder;
use millrace_replication::cluster::Op;
use millrace_runtime::{Permit, run_or_spawn};
use millrace_state::queues::{Demand, Picked, QueueGroupId, Stop};
use millrace_state::settings::Durability;
use millrace_state::{Error, LaneId, Outcome};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::SLICE_PAUSE;
use super::routes::{QueueRoute, Source};
use crate::lane::Lane;
use crate::routing::{Call, Router};
use crate::services::records::Fetcher;

/// How long a lane looks for a first message before it reports back.
const SEARCH_MAX: Duration = Duration::from_millis(500);
/// How long it looks for more, at most, while the leases that it has granted run.
const TOP_UP_MAX: Duration = Duration::from_millis(250);

#[derive(Clone, Serialize, Deserialize)]
pub struct Take {
    pub group: QueueGroupId,
    pub demand: Demand,
    /// For looking, since the POP may have leases from other lanes.
    pub time_left: Duration,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Taken {
    /// As in Wire v2's reply.
    #[serde(serialize_with = "write_bytes", deserialize_with = "read_bytes")]
    pub leased: Vec<u8>,
    /// The count and the bytes still wanted.
    pub left: (u32, usize),
    pub is_unfinished: bool,
    /// Why some queue gave less than it has.
    pub failure: Option<Error>,
}

/// By default serde passes bytes one at a time.
fn write_bytes<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_bytes(bytes)
}

fn read_bytes<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u8>, D::Error> {
    <&[u8]>::deserialize(deserializer).map(<[u8]>::to_vec)
}

impl Call for Take {
    const OP: Op = Op(12);
    type Reply = Taken;

    fn serve(self, shard: &Rc<Router>, lane: LaneId, responder: Responder<Taken>) {
        shard.with_leader(lane, responder, |lane, responder| {
            let (own, lane) = (shard.clone(), lane.clone());
            run_or_spawn(&*shard.host, async move {
                match take(&own, &lane, self).await {
                    Ok((taken, permit)) if !taken.leased.is_empty() => {
                        let release = Responder::calling(move |result| {
                            drop(permit);
                            responder.send(result);
                        });
                        lane.reply_when(Durability::Replicated, release, Ok(taken));
                    }
                    result => responder.send(result.map(|(taken, _)| taken)),
                }
            });
        });
    }
}

struct Taker<'a> {
    shard: &'a Router,
    lane: &'a Rc<Lane>,
    route: &'a QueueRoute,
    demand: Demand,
    taken: Taken,
    /// Covers the messages until they leave the lane.
    permit: Permit,
    term: u64,
    deadline: Duration,
    time_left: Duration,
    /// Retries are judged by when the POP began, so that it never meets its own leases.
    began_ms: i64,
    /// Of the shard's other lanes.
    others_load: u64,
}

async fn take(shard: &Router, lane: &Rc<Lane>, call: Take) -> Result<(Taken, Permit), Error> {
    let permit = shard.service::<Fetcher>().replies.reserve(1).await;
    let route = shard.queue_route(call.group)?;
    // This node's catalog may not have the group's subscription yet.
    route.group.is_ordered.ok_or(Error::NotReady)?;
    let others = shard.lanes().into_iter().filter(|it| it.id != lane.id);
    let search = SEARCH_MAX.min(shard.options.request_timeout / 4);
    let mut taker = Taker {
        shard,
        lane,
        route: &route,
        demand: call.demand,
        taken: Taken::default(),
        permit,
        term: lane.replica.term(),
        deadline: shard.host.now() + search.min(call.time_left),
        time_left: call.time_left,
        began_ms: lane.clock.stamp_ms(),
        others_load: others
            .map(|other| other.proposed_state().queues().load())
            .sum(),
    };
    for source in route.sources_in_turn(lane) {
        taker.take_from(source).await?;
        if taker.demand.is_met() || taker.taken.is_unfinished {
            break;
        }
    }
    taker.check_term()?;
    taker.taken.left = (taker.demand.count, taker.demand.bytes);
    Ok((taker.taken, taker.permit))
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

    async fn take_from(&mut self, source: &Source) -> Result<(), Error> {
        loop {
            self.check_term()?;
            let stop = self.step(source);
            let went_on = match stop {
                Stop::Done => return Ok(()),
                Stop::Capped(error) => Err(error),
                _ if self.shard.host.now() >= self.deadline => {
                    self.taken.is_unfinished = true;
                    return Ok(());
                }
                Stop::Paused => {
                    self.shard.host.sleep(SLICE_PAUSE).await;
                    Ok(())
                }
                Stop::Missing { offset, is_new } => {
                    // A filter or a busy key can make it pass over any number.
                    let group = &self.route.group;
                    let is_choosy = group.is_ordered == Some(true)
                        || group.filter.as_ref().is_some_and(|it| !it.is_all());
                    let ahead = if is_choosy {
                        4096
                    } else {
                        16 * self.demand.count.min(256)
                    };
                    let records = if is_new { ahead } else { 1 };
                    let at = (source.queue.partition, offset);
                    self.shard.shelve(self.lane, at, records).await
                }
            };
            if let Err(error) = went_on {
                self.taken.failure = Some(error);
                return Ok(());
            }
        }
    }

    fn step(&mut self, source: &Source) -> Stop {
        let (shard, lane, group) = (self.shard, self.lane, &*self.route.group);
        let partition = source.queue.partition;
        let Some(offsets) = lane.deliverable(partition) else {
            return Stop::Done;
        };
        let shelf = shard.queues.shelves.of(lane, partition);
        let now_ms = lane.clock.stamp_ms();
        let load = self.others_load + lane.proposed_state().queues().load();
        let Picked {
            change,
            grants,
            until_ms,
            stop,
        } = lane.proposed_state().queues().pick(
            (group, source.queue, offsets),
            &shelf,
            &mut self.demand,
            (self.began_ms.min(now_ms), now_ms),
            (load, shard.options.queue_leases_max.into()),
        );
        change.into_iter().for_each(|it| lane.change_queue(it));
        for grant in grants {
            if self.taken.leased.is_empty() {
                let patience = Duration::from_millis(self.demand.invisible_ms.into()) / 4;
                self.deadline = shard.host.now() + patience.min(TOP_UP_MAX).min(self.time_left);
            }
            if grant.attempt >= group.settings.attempts {
                shard.queues.reaper.expect(lane, until_ms);
            }
            let leased = Leased {
                topic: &source.topic.name,
                partition: source.number,
                lease: group.seal(LeaseId {
                    lane: lane.id.0,
                    partition: partition.0,
                    first: grant.offsets.start,
                    count: (grant.offsets.end - grant.offsets.start) as u32,
                    turn: grant.turn,
                    ..LeaseId::default()
                }),
                attempt: grant.attempt,
                until_ms: lane.clock.wall_ms_of(until_ms),
                batches: &[],
            };
            leased.encode_with(&mut self.taken.leased, |out| {
                shelf.write(grant.offsets, out)
            });
        }
        self.permit.resize(self.taken.leased.capacity());
        stop
    }
}
