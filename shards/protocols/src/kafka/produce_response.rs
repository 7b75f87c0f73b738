//! The response to a Produce, written as its partitions are answered.
//!
//! Only so many of a request's partitions are under way at once, so it holds about as much for
//! 100,000 as for 2,000.

use std::cell::Cell;
use std::collections::VecDeque;
use std::rc::Rc;

use kafka_protocol::messages::produce_response::PartitionProduceResponse;
use kafka_protocol::protocol::Encodable;
use millrace_broker::api::{Publishing, Reservation, steps};
use millrace_model::Offset;
use millrace_model::steps::Steps;
use millrace_runtime::{Permit, Signal, Task};
use millrace_wire::kafka::Writer;

use super::call::Call;
use super::errors::Refusal;
use super::first_batches::{FirstBatchState, FirstBatches};
use crate::connection::Reply;

const UNWRITTEN_MAX: usize = 2048;
/// What a batch that is under way takes beyond its bytes: here, in its lane's queue, and as an entry.
const PENDING_BYTES: usize = 1024;
/// A partition that has no error, in the response.
const ANSWER_BYTES: usize = 40;
/// Further partitions that fail get only their error codes.
const MESSAGES_MAX: usize = 4096;

/// A batch that its lane has yet to answer for.
pub(super) struct Pending {
    pub number: i32,
    pub count: u32,
    pub first_batch: Option<FirstBatchState>,
    pub publishing: Publishing,
}

pub(super) enum Part {
    /// With the number of its partitions.
    Topic(Box<str>, usize),
    Pending(Pending),
    Refused(Box<PartitionProduceResponse>),
    TopicEnd,
}

pub(super) struct Response {
    call: Call,
    acks: i16,
    unwritten: VecDeque<Part>,
    writer: Writer,
    failures: usize,
    /// Why the connection must be closed in place of a reply.
    fatal: Option<String>,
    memory: Reservation,
    /// The part of `memory` that is for `writer`.
    writer_bytes: usize,
    steps: Steps,
}

impl Response {
    /// Waits for the memory of a request that has `elements` topics and partitions together.
    pub async fn begin(call: Call, acks: i16, topics: usize, elements: usize) -> Self {
        let (memory, writer_bytes) = (
            call.session.caller.reservation(),
            64 + elements * ANSWER_BYTES,
        );
        let parts = UNWRITTEN_MAX.min(elements + topics);
        memory.grow(parts * PENDING_BYTES + writer_bytes).await;
        let mut writer =
            Writer::response(call.api, call.version, call.correlation_id, writer_bytes);
        writer.length(topics);
        Self {
            call,
            acks,
            unwritten: VecDeque::with_capacity(parts),
            writer,
            failures: 0,
            fatal: None,
            memory,
            writer_bytes,
            steps: steps(),
        }
    }

    /// Begins a topic. Its name is copied only if earlier parts are unwritten.
    pub async fn push_topic(&mut self, name: &str, partitions: usize) {
        match self.unwritten.is_empty() && self.has_room(name.len()) {
            true => _ = self.writer.text(name).length(partitions),
            false => self.push(Part::Topic(name.into(), partitions)).await,
        }
        self.steps.count(name.len()).await;
    }

    pub async fn push(&mut self, part: Part) {
        if self.unwritten.len() == UNWRITTEN_MAX {
            Box::pin(self.write_next()).await;
        }
        self.unwritten.push_back(part);
        self.steps.count(2 * PENDING_BYTES).await;
    }

    /// Gives the reply once every partition is answered. `permit` is the frame's.
    pub fn end(self, throttle_ms: i32, permit: &Rc<Permit>) -> Task<Reply> {
        if !self.memory.is_large() {
            return Box::pin(self.finish(throttle_ms));
        }
        // Others wait for its memory, so it must not wait for the connection's earlier replies.
        let (done, permit) = (
            Rc::new((Cell::new(Reply::default()), Signal::default())),
            permit.clone(),
        );
        let (own, session) = (done.clone(), self.call.session.clone());
        session.caller.host().spawn(Box::pin(async move {
            let reply = self.finish(throttle_ms).await;
            permit.resize(permit.bytes().max(reply.bytes.capacity()));
            own.0.set(reply);
            own.1.raise();
        }));
        Box::pin(async move {
            done.1.wait().await;
            done.0.take()
        })
    }

    #[expect(
        clippy::manual_async_fn,
        reason = "that would have room for `self` twice"
    )]
    fn finish(mut self, throttle_ms: i32) -> impl Future<Output = Reply> {
        async move {
            while !self.unwritten.is_empty() {
                self.write_next().await;
            }
            if let Some(cause) = &self.fatal {
                return self.call.close(cause);
            } else if self.acks == 0 {
                return Reply::default();
            }
            if self.call.version >= 1 {
                self.writer.i32(throttle_ms);
            }
            self.writer.no_tags();
            self.writer.finish().into()
        }
    }

    /// Whether `writer` can take an answer with `bytes` of names and messages.
    fn has_room(&mut self, bytes: usize) -> bool {
        self.writer.buffer().len() + bytes + ANSWER_BYTES <= self.writer_bytes
    }

    async fn grow(&mut self, bytes: usize) {
        let more = self.writer_bytes + bytes;
        self.writer_bytes += more;
        self.memory.grow(more).await;
        (self
            .steps
            .reallocate(self.writer.buffer(), self.writer_bytes))
        .await;
    }

    async fn write_next(&mut self) {
        let mut stored = None;
        if let Some(Part::Pending(pending)) = self.unwritten.front_mut() {
            match (&mut pending.publishing).await {
                Ok(written) => stored = Some((written.last_offset, written.start_offset)),
                Err(error) => {
                    let partition = refused(pending.number, self.call.failed(error));
                    self.unwritten[0] = Part::Refused(Box::new(partition));
                }
            }
        }
        let bytes = match &self.unwritten[0] {
            Part::Topic(name, _) => name.len(),
            Part::Refused(partition) => partition.compute_size(self.call.version).unwrap_or(0),
            _ => 0,
        };
        if !self.has_room(bytes) {
            Box::pin(self.grow(bytes)).await;
        }
        match (self.unwritten.pop_front(), stored) {
            (Some(Part::Topic(name, partitions)), _) => {
                _ = self.writer.text(&name).length(partitions)
            }
            (Some(Part::Pending(pending)), Some(offsets)) => self.write_stored(&pending, offsets),
            (Some(Part::Refused(partition)), _) => self.write_refused(*partition),
            _ => _ = self.writer.no_tags(),
        }
        self.steps.count(bytes).await;
    }

    /// Only version 3 and later ones get this far.
    fn write_stored(&mut self, pending: &Pending, (last, start): (Offset, Offset)) {
        if let Some(FirstBatchState { key, .. }) = pending.first_batch {
            self.call.session.state::<FirstBatches>().stored(key);
        }
        let base_offset = last.next().0.saturating_sub(pending.count.into());
        let (writer, version) = (&mut self.writer, self.call.version);
        writer.i32(pending.number).i16(0).i64(base_offset as i64);
        writer.i64(pending.publishing.append_ms.unwrap_or(-1));
        if version >= 5 {
            writer.i64(start.0 as i64);
        }
        if version >= 8 {
            // No record errors, and no message.
            writer.length(0).no_text();
        }
        writer.no_tags();
    }

    fn write_refused(&mut self, mut partition: PartitionProduceResponse) {
        self.failures += 1;
        if self.failures > MESSAGES_MAX {
            partition.error_message = None;
        }
        // Closing is the only way to tell such a producer to look its topics up again.
        if self.acks == 0 && self.fatal.is_none() {
            let (code, details) = (
                partition.error_code,
                partition.error_message.as_deref().unwrap_or("no details"),
            );
            self.fatal = Some(format!(
                "a Produce with acks=0 failed with error {code}: {details}"
            ));
        }
        if let Err(error) = partition.encode(self.writer.buffer(), self.call.version) {
            self.fatal = Some(format!("the reply to Produce cannot be encoded: {error}"));
        }
    }
}

pub(super) fn refused(number: i32, refusal: Refusal) -> PartitionProduceResponse {
    let mut partition = PartitionProduceResponse::default().with_index(number);
    (partition.error_code, partition.error_message) = refusal.into_parts();
    (partition.base_offset, partition.log_append_time_ms) = (-1, -1);
    partition
}
