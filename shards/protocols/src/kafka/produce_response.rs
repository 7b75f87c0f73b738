//! The response to a Produce, written as its partitions are answered.
//!
//! Only so many of a request's partitions are under way at once, so it holds about as much for
//! 100,000 as for 2,000.

use std::cell::Cell;
use std::collections::VecDeque;
use std::rc::Rc;

use kafka_protocol::messages::produce_response::PartitionProduceResponse;
use kafka_protocol::protocol::{Encodable, StrBytes};
use millrace_broker::api::{Publishing, Reservation, steps};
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
    pub count: u32,
    pub first_batch: Option<FirstBatchState>,
    pub publishing: Publishing,
}

#[expect(clippy::large_enum_variant, reason = "nearly all are partitions")]
pub(super) enum Part {
    /// With the number of its partitions.
    Topic(StrBytes, usize),
    Partition(PartitionProduceResponse, Option<Pending>),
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

    async fn finish(mut self, throttle_ms: i32) -> Reply {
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

    async fn write_next(&mut self) {
        let bytes = match self.unwritten.front_mut() {
            Some(Part::Topic(name, _)) => name.len(),
            Some(Part::Partition(partition, pending)) => {
                if let Some(pending) = pending {
                    settle(&self.call, partition, pending).await;
                }
                match partition.error_code {
                    0 => 0,
                    _ => partition.compute_size(self.call.version).unwrap_or(0),
                }
            }
            _ => 0,
        };
        let out = self.writer.buffer();
        if out.len() + bytes + ANSWER_BYTES > self.writer_bytes {
            let more = self.writer_bytes + bytes;
            self.writer_bytes += more;
            self.memory.grow(more).await;
            Box::pin(self.steps.reallocate(out, self.writer_bytes)).await;
        }
        match self.unwritten.pop_front() {
            Some(Part::Topic(name, partitions)) => _ = self.writer.text(&name).length(partitions),
            Some(Part::Partition(partition, _)) => self.write_partition(partition),
            _ => _ = self.writer.no_tags(),
        }
        self.steps.count(bytes).await;
    }

    fn write_partition(&mut self, mut partition: PartitionProduceResponse) {
        self.failures += usize::from(partition.error_code != 0);
        if self.failures > MESSAGES_MAX {
            partition.error_message = None;
        }
        // Closing is the only way to tell such a producer to look its topics up again.
        if self.acks == 0 && partition.error_code != 0 && self.fatal.is_none() {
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

async fn settle(call: &Call, partition: &mut PartitionProduceResponse, pending: &mut Pending) {
    match (&mut pending.publishing).await {
        Ok(written) => {
            partition.base_offset = written
                .last_offset
                .next()
                .0
                .saturating_sub(pending.count.into()) as i64;
            partition.log_start_offset = written.start_offset.0 as i64;
            if let Some(FirstBatchState { key, .. }) = pending.first_batch {
                call.session.state::<FirstBatches>().stored(key);
            }
        }
        Err(error) => fail(partition, call.failed(error)),
    }
}

pub(super) fn fail(partition: &mut PartitionProduceResponse, refusal: Refusal) {
    (partition.error_code, partition.error_message) = refusal.into_parts();
    (partition.base_offset, partition.log_append_time_ms) = (-1, -1);
}
