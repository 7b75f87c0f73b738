//! Writing records, as every protocol does it: validate, pack, and route to the owning lane.

use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_lite::future::yield_now;
use millrace_state::producers::Producer;
use millrace_state::settings::{Compression, Durability};
use millrace_state::{Error, LaneId, Placement, Topic};
use millrace_wire::batch::{self, Batch, BatchError, ErrorKind, SPARE_BYTES, Validated};
use millrace_wire::compression::{Codec, DecompressError};

use crate::Shard;
use crate::budget::Permit;
use crate::connection::Session;
use crate::events::check_published;
use crate::lane::{Append, NewBatch, Written};
use crate::limits::DECOMPRESSED_KEY;
use crate::mesh::{Answer, Responder};
use crate::stages::{Arrival, LaneTimes, Timeline};

/// Smaller batches seldom shrink by enough to pay for unpacking them at each read.
const PACK_BYTES_MIN: usize = 256;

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
        }
    }

    /// Compresses the batch if its topic says so, its producer did not, and it shrinks.
    pub async fn pack(&mut self, topic: &Topic) {
        let plain_bytes = self.bytes.len();
        if topic.settings.compression != Compression::Zstd
            || plain_bytes < PACK_BYTES_MIN
            || self.holding.is_some()
        {
            return;
        }
        if let Ok(batch) = Batch::parse(&self.bytes)
            && batch.codec() == Codec::None
            && let Ok(packed) = batch.recompress(Codec::Zstd, plain_bytes)
            && packed.len() < plain_bytes
        {
            self.bytes = packed;
            self.unpacked_bytes = Some(plain_bytes as u32);
        }
        yield_now().await;
    }
}

impl Shard {
    /// Checks a batch that a client built, and copies it for storing.
    pub(crate) async fn accept_batch(
        &self,
        batch: &Batch<'_>,
        producer: Producer<Box<str>>,
    ) -> Result<(NewBatch, Validated), BatchError> {
        let record_bytes_max = self.options.record_bytes_max;
        let bytes_max = self.options.record_frame_bytes();
        batch.validate_header()?;
        let found = if batch.codec() == Codec::None {
            batch.validate_records(batch.body(), record_bytes_max)?
        } else {
            let plain_bytes_max = self.options.decompressed_bytes_max.unwrap_or(4 * bytes_max);
            let plain = self.inflate_batch(batch, plain_bytes_max).await;
            let plain = plain.inspect_err(|error| {
                if error.kind() == ErrorKind::TooLarge {
                    self.context.limits.note(DECOMPRESSED_KEY);
                }
            })?;
            batch.validate_records(&plain, record_bytes_max)?
        };
        if batch.bytes().len() > bytes_max {
            return Err(DecompressError::TooLarge { bytes_max }.into());
        }
        let mut bytes = Vec::with_capacity(batch.bytes().len() + SPARE_BYTES);
        bytes.extend_from_slice(batch.bytes());
        // The time index trusts this field.
        if found.max_timestamp != batch.max_timestamp() {
            batch::set_max_timestamp(&mut bytes, found.max_timestamp);
        }
        Ok((NewBatch::new(bytes, batch.count(), producer), found))
    }

    /// Gives the records the broker's time if their topic says so, and returns that time.
    pub(crate) fn stamp(&self, batch: &mut NewBatch, topic: &Topic) -> Option<i64> {
        let now_ms = topic.settings.stamps_records.then(|| self.host.wall_ms())?;
        batch::set_log_append_time(&mut batch.bytes, now_ms);
        Some(now_ms)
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
                append.seated = append.seated.map(|_| shard.host.now());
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
            seated: admitted,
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
            copies_min: topic.settings.min_in_sync_replicas,
            caller: self.caller(),
            seated: times.map(|(_, admitted)| admitted),
            ..Append::new(place.id, batches, durability)
        };
        let checked = match is_event_sourced {
            true => check_published(topic, &append.batches),
            false => Ok(()),
        };
        let answer = match checked.and_then(|()| self.charge_write(topic, append.bytes())) {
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
