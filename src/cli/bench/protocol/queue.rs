//! The requests of a queue worker, over Wire v2.

use std::net::SocketAddr;
use std::sync::Arc;

use millrace_model::batch::{self, Record};
use millrace_model::queue::QUEUE_BATCH_MAX;
use millrace_model::receipt::Leased;
use millrace_wire::v2::extension::decode_settled;
use millrace_wire::v2::{Command, RequestWriter};

use super::traits::{POLL_WAIT_MS, Protocol, bad_reply};
use super::wire::{Wire, open, refused};
use crate::cli::bench::args::Plan;
use crate::cli::bench::error::BenchError;
use crate::cli::bench::socket::BROKER_TIMEOUT;

pub(in crate::cli::bench) struct Queue {
    wire: Wire,
    group: String,
}

/// The receipts of one reply, encoded.
#[derive(Default)]
pub(in crate::cli::bench) struct Receipts {
    bytes: Vec<u8>,
    pub count: usize,
}

impl Queue {
    pub fn new(plan: &Arc<Plan>, server: SocketAddr) -> Self {
        Self {
            group: format!("bench-{:08x}", plan.run),
            wire: Wire {
                plan: plan.clone(),
                server,
            },
        }
    }

    /// An ACK of `done`, unless that is empty, and behind it a POP.
    pub fn requests(&self, done: &Receipts) -> Result<Vec<u8>, BenchError> {
        let (plan, mut frames) = (&self.wire.plan, Vec::new());
        if done.count > 0 {
            frames = self.wire.encode(Command::ACK, |out| {
                RequestWriter::new(out).bytes("receipts", &done.bytes);
            })?;
        }
        frames.extend(self.wire.encode(Command::POP, |out| {
            RequestWriter::new(out)
                .field("topic", &plan.topic)
                .field("group", &self.group)
                .field("count", plan.args.batch.min(QUEUE_BATCH_MAX))
                .field("invisible_ms", BROKER_TIMEOUT.as_millis())
                .field("wait_ms", POLL_WAIT_MS);
        })?);
        Ok(frames)
    }

    pub fn check_acked(reply: &[u8], done: &Receipts) -> Result<(), BenchError> {
        let results = decode_settled(&open(reply)?.1, done.count).map_err(bad_reply)?;
        let mut results = results.into_iter();
        results.try_for_each(|result| result.map(drop).map_err(refused))
    }

    /// Passes each message of a reply to `visit`, with its partition.
    pub fn messages(
        reply: &[u8],
        mut visit: impl FnMut(u32, Record<'_>),
    ) -> Result<Receipts, BenchError> {
        let (payload, mut receipts) = (open(reply)?.1, Receipts::default());
        for leased in Leased::decode_all(&payload).map_err(bad_reply)? {
            for batch in batch::batches(leased.batches) {
                let batch = batch.map_err(bad_reply)?;
                for record in batch.records_in(batch.body()) {
                    visit(leased.partition, record.map_err(bad_reply)?);
                }
            }
            leased.lease.receipt().encode(&mut receipts.bytes);
            receipts.count += 1;
        }
        Ok(receipts)
    }

    /// Removes the run's group, and the dead-letter topic that came with it.
    pub fn remove(&self) -> Result<(), BenchError> {
        let (wire, mut server) = (&self.wire, self.wire.server);
        let dead_letters = format!("{}.{}.dlq", wire.plan.topic, self.group);
        let call = |server, command, name, value: &str| {
            wire.call(&mut wire.connect(server)?, command, |out| {
                RequestWriter::new(out).field(name, value);
            })
        };
        let found = call(server, Command::FIND_COORDINATOR, "group", &self.group)?;
        let line = millrace_wire::v2::OkLine::decode(&found).map_err(bad_reply)?;
        if line.get("coordinator_id") != Some("standalone")
            && let Some((host, port)) = line.get("host").zip(line.get("port"))
        {
            server = crate::cli::bench::socket::resolve(&format!("{host}:{port}"))?;
        }
        match call(server, Command::DELETE_GROUP, "group", &self.group) {
            // It has gone with its topic.
            Err(BenchError::Refused(why)) if why.starts_with("group_not_found") => {}
            deleted => drop(deleted?),
        }
        call(server, Command::DELETE, "topic", &dead_letters).map(drop)
    }
}
