//! One request on its way through a handler, and the framing of its replies.

use std::rc::Rc;

use millrace_broker::api::limits::RECORD_KEY;
use millrace_broker::api::{Mode, Request, Routes, TopicHandle};
use millrace_model::compression::Codec;
use millrace_model::{LaneId, NodeId, Outcome};
use millrace_runtime::{Task, pace};
use millrace_state::Error;
use millrace_state::cluster::{Address, Listener};
use millrace_wire::splice::Splices;
use millrace_wire::v2::frame::{self, Envelope, Status};
use millrace_wire::v2::{Command, OkWriter, TypedError};

use super::errors::Refusal;
use crate::connection::{PendingReply, Reply, Session};

/// A larger frame is compressed in steps. No frame of this size has a splice.
const COMPRESSED_AT_ONCE_BYTES: usize = 32 << 10;

/// What a handler returns. It refuses at once what it can tell from the fields.
pub(super) type Handled = Result<PendingReply, Refusal>;

/// One request: who asked, and how to frame its replies.
#[derive(Clone)]
pub(super) struct Call {
    pub session: Rc<Session>,
    pub command: Command,
    pub request_id: u64,
    pub codec: Codec,
}

impl Call {
    pub fn send<R: Request>(&self, request: R) -> impl Future<Output = Result<R::Reply, R::Error>> {
        self.session.caller.send(request)
    }

    pub fn topic<M: Mode>(&self, name: &str) -> Result<TopicHandle<M>, Error> {
        self.session.caller.topic(name)
    }

    /// Appends a frame whose payload `payload` appends.
    pub fn frame(&self, out: &mut Vec<u8>, status: Status, payload: impl FnOnce(&mut Vec<u8>)) {
        let start = frame::begin(out);
        payload(out);
        self.finish(out, start, status);
    }

    pub fn finish(&self, out: &mut Vec<u8>, start: usize, status: Status) {
        let envelope = Envelope::reply(self.command, self.request_id, status);
        if let Err(error) = frame::finish(out, start, envelope, self.codec) {
            let refusal = TypedError::new("command_failed").with_reason(error);
            self.frame(out, Status::Error, |out| refusal.encode(out));
        }
    }

    pub fn ok(&self, payload: impl FnOnce(&mut Vec<u8>)) -> Reply {
        let mut out = Vec::with_capacity(256);
        self.frame(&mut out, Status::Ok, payload);
        out.into()
    }

    pub fn line(&self, fields: impl FnOnce(&mut OkWriter<'_>)) -> Reply {
        self.ok(|out| fields(&mut OkWriter::new(out)))
    }

    pub fn json(&self, value: &serde_json::Value) -> Reply {
        self.ok(|out| out.extend_from_slice(value.to_string().as_bytes()))
    }

    pub fn refuse(&self, refusal: impl Into<Refusal>) -> Reply {
        let error = self.typed(refusal);
        self.session.counters().failed_requests.add(1);
        if error.code == "record_too_large" && self.command != Command::BROWSE_MESSAGES {
            self.session.caller.note_limit(RECORD_KEY);
        }
        tracing::debug!(peer = %self.session.peer, command = %self.command, %error, "refused");
        let mut out = Vec::new();
        self.frame(&mut out, Status::Error, |out| error.encode(out));
        out.into()
    }

    pub fn error(&self, code: &str) -> Refusal {
        TypedError::new(code).with("command", self.command).into()
    }

    /// The reply that `work` gives, or its refusal.
    pub fn run<F: Future<Output = Result<Reply, Refusal>> + 'static>(
        &self,
        work: impl FnOnce(Self) -> F + 'static,
    ) -> Task<Reply> {
        let call = self.clone();
        // Begun inside, or the task would have room for its future twice.
        Box::pin(async move {
            work(call.clone())
                .await
                .unwrap_or_else(|refusal| call.refuse(refusal))
        })
    }

    /// As [`Call::run`]. The reply holds the memory that `work` has reserved.
    fn run_query<F: Future<Output = Result<Reply, Refusal>> + 'static>(
        &self,
        work: impl FnOnce(Self) -> F + 'static,
    ) -> Task<Reply> {
        let call = self.clone();
        Box::pin(async move {
            // Begun inside, or the task would have room for its future twice.
            let reply = work(call.clone())
                .await
                .unwrap_or_else(|refusal| call.refuse(refusal));
            reply.ending_query(&call.session.caller)
        })
    }

    /// Runs `work` once the connection's earlier requests are answered.
    pub fn query<F: Future<Output = Result<Reply, Refusal>> + 'static>(
        &self,
        work: impl FnOnce(Self) -> F + 'static,
    ) -> Handled {
        Ok(PendingReply::Query(self.run_query(work)))
    }

    /// Like [`Call::query`], and no later request starts before it is answered.
    pub fn barrier<F: Future<Output = Result<Reply, Refusal>> + 'static>(
        &self,
        work: impl FnOnce(Self) -> F + 'static,
    ) -> Handled {
        Ok(PendingReply::Barrier(self.run_query(work)))
    }

    /// Finishes the one frame in `bytes`, whose payload includes `splices`.
    pub async fn finish_spliced(
        &self,
        mut bytes: Vec<u8>,
        mut splices: Splices,
    ) -> Result<Reply, TypedError> {
        let envelope = Envelope::reply(self.command, self.request_id, Status::Ok);
        let failed = |error| TypedError::new("command_failed").with_reason(error);
        if self.codec == Codec::None {
            (frame::finish_spliced(&mut bytes, &splices, envelope, pace).await).map_err(failed)?;
        } else if bytes.len() + splices.bytes() <= COMPRESSED_AT_ONCE_BYTES {
            self.finish(&mut bytes, 0, Status::Ok);
        } else {
            let finished = frame::finish_compressed(bytes, splices, envelope, self.codec, pace);
            let (header, payload) = Box::pin(finished).await.map_err(failed)?;
            (bytes, splices) = (header, Splices::default());
            splices.put(&mut bytes, &payload.into());
        }
        Ok(Reply {
            splices,
            ..bytes.into()
        })
    }

    /// The error to send. A request that only a lane's leader serves is told where that is.
    pub(super) fn typed(&self, refusal: impl Into<Refusal>) -> TypedError {
        let routes = || self.session.caller.routes();
        match refusal.into() {
            Refusal::Rule(error @ Error::NotLeader { lane, outcome }) => redirect(
                &routes(),
                &self.session.listener,
                self.command,
                lane,
                outcome,
            )
            .unwrap_or_else(|| Refusal::from(error).typed(self.command)),
            // It may have been added since this node's catalog.
            Refusal::Rule(Error::PartitionNotFound { .. }) if routes().may_lag() => {
                Refusal::from(Error::NotReady).typed(self.command)
            }
            refusal => refusal.typed(self.command),
        }
    }
}

fn redirect(
    routes: &Routes,
    listener: &Listener,
    command: Command,
    lane: LaneId,
    outcome: Outcome,
) -> Option<TypedError> {
    // The routes may still name this node, which must not send the client to itself.
    let leader = routes.leader_id(lane).filter(|node| *node != routes.own());
    let to_leader = |there: fn(&Address) -> TypedError, nowhere: TypedError| match leader {
        Some(node) => (routes.address(node, listener))
            .map_or_else(|| lacks_listener(nowhere, node, listener), there),
        None => nowhere,
    };
    let to_coordinator = || {
        let there = |address: &Address| {
            let error = TypedError::new("NOT_COORDINATOR").with("host", &address.host);
            error.with("port", address.port)
        };
        to_leader(there, no_coordinator())
    };
    match command {
        Command::CONSUME
        | Command::STREAM
        | Command::BROWSE_MESSAGES
        | Command::FETCH_RECORDS
        | Command::CHECK_EPOCH => Some(to_leader(
            |address| TypedError::new("NOT_LEADER").with("leader", address),
            TypedError::new("leader_not_found"),
        )),
        Command::SYNC_GROUP
        | Command::HEARTBEAT
        | Command::FETCH_OFFSET
        | Command::GROUP_STATUS
        | Command::DESCRIBE_GROUP => Some(to_coordinator()),
        // A redirect would say that nothing was stored.
        Command::REGISTER_GROUP
        | Command::JOIN_GROUP
        | Command::LEAVE_GROUP
        | Command::COMMIT_OFFSET
        | Command::BATCH_COMMIT
        | Command::RESET_GROUP
        | Command::SET_GROUP_FILTER
        | Command::DELETE_GROUP => (outcome == Outcome::NotAccepted).then(to_coordinator),
        _ => None,
    }
}

/// Adds why the client is not sent to `node`.
pub(super) fn lacks_listener(error: TypedError, node: NodeId, listener: &Listener) -> TypedError {
    let name = &listener.name;
    error.with_reason(format!(
        "node {node} serves this, and has no Wire v2 listener named {name}"
    ))
}

pub(super) fn no_coordinator() -> TypedError {
    TypedError::new("coordinator_not_available").with_outcome(Outcome::NotAccepted)
}
