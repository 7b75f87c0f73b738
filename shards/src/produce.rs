//! Writing records, as every protocol does it: route an accepted batch to the owning lane.

use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use millrace_runtime::Permit;
use millrace_state::producers::Producer;
use millrace_state::settings::Durability;
use millrace_state::{Error, LaneId, Placement, Topic};

use crate::Shard;
use crate::connection::Session;
use crate::events::check_published;
use crate::lane::{Append, NewBatch, Written};
use crate::mesh::{Answer, Responder};
use crate::stages::{Arrival, LaneTimes, Timeline};

impl NewBatch {
    /// A batch of `count` records, as its producer sent it.
    pub fn new(bytes: Vec<u8>, count: u32, producer: Producer<Box<str>>) -> Self {
        Self {
            bytes,
            count,
            producer,
            unpacked_bytes: None,
            holding: None,
            event: None,
            follows_first: false,
        }
    }
}

impl Shard {
    /// The copies that a replicated write to `topic` waits for, if that is more than a majority.
    pub(crate) fn copies_min(&self, topic: &Topic) -> u16 {
        match topic.settings.min_in_sync_replicas {
            1 => 1,
            _ => self.catalog().copies_min(topic),
        }
    }

    /// Hands an append to `lane`. Calls from one shard keep their order there. If another node
    /// leads the lane, the append goes on to it if it `may_forward`, and is refused otherwise.
    pub fn append(
        self: &Rc<Self>,
        lane: LaneId,
        mut append: Append,
        may_forward: bool,
    ) -> Answer<Written> {
        let origin = self.index;
        self.on_shard(self.owner(lane), move |shard, responder| {
            if shard.index != origin {
                append.queued_at = append.queued_at.map(|_| shard.host.now());
            }
            match shard.seat(lane) {
                Some(seat) => seat.append(append, may_forward, responder),
                None => responder.send(Err(Error::not_leader(lane))),
            }
        })
    }
}

/// A connection's append that is under way. Dropping it does not stop the append.
pub(crate) struct Appending {
    answer: Answer<Written>,
    session: Rc<Session>,
    lane: LaneId,
    /// When it arrived and was admitted, if it is timed.
    times: Option<(Arrival, Duration)>,
}

impl Appending {
    /// See [`Answer::holding`].
    pub fn holding(self, permit: &Rc<Permit>) -> Self {
        let answer = self.answer.holding(permit);
        Self { answer, ..self }
    }
}

impl Future for Appending {
    type Output = Result<Written, Error>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let written = ready!(Pin::new(&mut self.answer).poll(cx))?;
        let Some((arrived, admitted)) = self.times else {
            return Poll::Ready(Ok(written));
        };
        // All the time that it took elsewhere counts as replication.
        let elsewhere = || LaneTimes {
            queued_at: admitted,
            issued: admitted,
            durable: admitted,
            settled: self.session.shard.host.now(),
        };
        self.session.note_write(Timeline {
            lane: self.lane,
            arrived,
            admitted,
            on_lane: written.times.unwrap_or_else(elsewhere),
        });
        Poll::Ready(Ok(written))
    }
}

impl Session {
    /// This connection's append to a partition of `topic`.
    pub fn append(
        self: &Rc<Self>,
        (topic, place): (&Topic, Placement),
        batches: Vec<NewBatch>,
        durability: Durability,
        may_forward: bool,
    ) -> Appending {
        let is_event_sourced = topic.settings.event_sourcing;
        let times = (self.sampler.latest()).map(|arrived| (arrived, self.shard.host.now()));
        let append = Append {
            is_event_sourced,
            copies_min: self.shard.copies_min(topic),
            caller: self.caller(),
            queued_at: times.map(|(_, admitted)| admitted),
            ..Append::new(place.id, batches, durability)
        };
        let checked = match is_event_sourced {
            true => check_published(topic, &append.batches),
            false => Ok(()),
        };
        let answer =
            match checked.and_then(|()| self.charge_write(topic, append.bytes(), durability)) {
                Ok(()) => {
                    self.touch(place.lane);
                    self.shard.append(place.lane, append, may_forward)
                }
                Err(error) => {
                    let (responder, answer) = Responder::local();
                    responder.send(Err(error));
                    answer
                }
            };
        Appending {
            answer,
            session: self.clone(),
            lane: place.lane,
            times,
        }
    }
}
