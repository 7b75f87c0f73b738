//! One request on its way through a handler: decoding it within a budget, and framing its reply.

use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::protocol::{Encodable, StrBytes};
use millrace_broker::api::limits::RECORD_KEY;
use millrace_broker::api::{Mode, Names, Request, TopicHandle, TopicKey};
use millrace_runtime::{Permit, Task, pace};
use millrace_state::Error;
use millrace_wire::kafka::{self, Api, ELEMENT_BYTES, Writer};
use uuid::Uuid;

use super::brokers::Brokers;
use super::counters::Counters;
use super::decode::{Form, decode};
use super::encode::{Encoded, Steps, Tree};
use super::errors::{Code, Refusal, code};
use super::gate::Refusable;
use crate::chunks::Chunks;
use crate::connection::{PendingReply, Reply, SMALL_BYTES, Session, Violation};

/// In one step.
const COPIED_BYTES_MAX: usize = 256 << 10;

/// Who asked, and how to frame the reply.
#[derive(Clone)]
pub(super) struct Call {
    pub session: Rc<Session>,
    pub api: &'static Api,
    pub version: i16,
    pub correlation_id: i32,
    pub client_id: StrBytes,
    /// When the connection's first request came, on the clock that the node's shards share.
    pub connected: Duration,
}

/// A request's body whose lengths are sound. It is decoded when its turn comes.
pub(super) struct Body {
    bytes: Bytes,
    decoded_bytes: usize,
    /// Counts a large copy for as long as it waits for its memory.
    frame_permit: Option<Rc<Permit>>,
}

impl Body {
    pub async fn copy(request: &kafka::Request<'_>, permit: &Rc<Permit>) -> Self {
        let mut bytes = Vec::with_capacity(request.body.len());
        for piece in request.body.chunks(COPIED_BYTES_MAX) {
            if !bytes.is_empty() {
                pace().await;
            }
            bytes.extend_from_slice(piece);
        }
        Self {
            bytes: bytes.into(),
            decoded_bytes: request.body.len() + request.elements * ELEMENT_BYTES,
            frame_permit: (request.body.len() > SMALL_BYTES).then(|| permit.clone()),
        }
    }
}

impl Call {
    pub fn send<R: Request>(&self, request: R) -> impl Future<Output = Result<R::Reply, R::Error>> {
        self.session.caller.send(request)
    }

    pub fn topic<M: Mode>(&self, name: &str) -> Result<TopicHandle<M>, Error> {
        self.session.caller.topic(name)
    }

    pub fn brokers(&self) -> Brokers<'_> {
        Brokers(self.session.caller.routes(), &self.session.listener)
    }

    /// Runs `handler` once the requests before this one are answered.
    pub fn query<R: Refusable + 'static>(
        self,
        body: Body,
        handler: impl AsyncFnOnce(Self, R) -> R::Response + 'static,
    ) -> PendingReply {
        PendingReply::Query(self.answer(body, handler))
    }

    /// Like [`Call::query`], for a handler that frames its own reply.
    pub fn query_framed<R: Refusable + 'static>(
        self,
        body: Body,
        handler: impl AsyncFnOnce(Self, R) -> Reply + 'static,
    ) -> PendingReply {
        PendingReply::Query(self.start(body, handler))
    }

    /// Like [`Call::query`], and no later request starts before it is answered.
    pub fn barrier<R: Refusable + 'static>(
        self,
        body: Body,
        handler: impl AsyncFnOnce(Self, R) -> R::Response + 'static,
    ) -> PendingReply {
        PendingReply::Barrier(self.answer(body, handler))
    }

    fn answer<R: Refusable + 'static>(
        self,
        body: Body,
        handler: impl AsyncFnOnce(Self, R) -> R::Response + 'static,
    ) -> Task<Reply> {
        self.start(body, async |call: Self, request| {
            let response = handler(call.clone(), request).await;
            call.respond(response).await
        })
    }

    /// Like [`Call::query`], for a request that waits for other clients, whose own requests may
    /// need its budget. `handler` takes what it needs, and the budget is freed before the wait.
    pub fn parked<R: Refusable + 'static, F: Future<Output = R::Response>>(
        self,
        body: Body,
        handler: impl AsyncFnOnce(Self, R) -> F + 'static,
    ) -> PendingReply {
        PendingReply::Query(Box::pin(async move {
            let caller = &self.session.caller;
            let wait = match self.decode(body).await {
                Ok(request) => handler(self.clone(), request).await,
                Err(reply) => return reply.ending_query(caller),
            };
            drop(caller.take_memory());
            self.respond(wait.await).await.ending_query(caller)
        }))
    }

    /// Decodes `body` for a handler that frames its own reply.
    pub fn start<R: Refusable + 'static>(
        self,
        body: Body,
        handler: impl AsyncFnOnce(Self, R) -> Reply + 'static,
    ) -> Task<Reply> {
        Box::pin(async move {
            let caller = self.session.caller.clone();
            let reply = match self.decode(body).await {
                Ok(request) => handler(self, request).await,
                Err(reply) => reply,
            };
            reply.ending_query(&caller)
        })
    }

    /// The error is the reply to a request that is malformed, or not the caller's to make.
    async fn decode<R: Refusable>(&self, body: Body) -> Result<R, Reply> {
        self.session.caller.reserve(body.decoded_bytes).await;
        drop(body.frame_permit);
        let request: R = decode(self.api, self.version, body.bytes)
            .await
            .map_err(|error| {
                self.session.counters().protocol_violations.add(1);
                self.close(&malformed(self.api, self.version, error).0)
            })?;
        match request.access().map_or(Ok(()), |access| {
            self.session.caller.check(access, Names::default)
        }) {
            Ok(()) => Ok(request),
            Err(error) => {
                let refusal = Box::pin(request.refused(self.version, code(&error))).await;
                Err(self.respond(refusal).await)
            }
        }
    }

    pub fn form(&self) -> Form {
        Form::new(self.api, self.version)
    }

    /// For a response that is always small.
    pub fn reply(&self, response: &impl Encodable) -> Reply {
        let put_throttle = |body: &mut [u8]| self.put_throttle(body);
        encode(
            self.api,
            self.version,
            self.correlation_id,
            response,
            put_throttle,
        )
        .unwrap_or_else(|error| self.close_unencodable(error))
    }

    /// For a response of any size.
    pub async fn respond(&self, response: impl Tree) -> Reply {
        if response.is_small(self.version) {
            return self.reply(&response);
        }
        let mut chunks = Chunks::default();
        // Boxed, or every request would carry room for it.
        let written = Box::pin(async {
            let steps = Steps::start(response, &mut chunks.tail, self.form())?;
            self.put_throttle(&mut chunks.tail);
            self.write_rest(steps, &mut chunks).await
        });
        if let Err(error) = written.await {
            return self.close_unencodable(error);
        }
        let room = chunks.tail.len();
        let mut writer = Writer::response(self.api, self.version, self.correlation_id, room);
        let splices = chunks.finish(writer.buffer());
        let bytes = writer.finish_spliced(&splices);
        Reply {
            splices,
            ..bytes.into()
        }
    }

    pub async fn write(&self, tree: impl Tree, chunks: &mut Chunks) -> Encoded<()> {
        let steps = Steps::start(tree, &mut chunks.tail, self.form())?;
        self.write_rest(steps, chunks).await
    }

    async fn write_rest(&self, mut steps: Steps, chunks: &mut Chunks) -> Encoded<()> {
        while steps.write_more(&mut chunks.tail)? {
            chunks.step(&self.session.caller).await;
        }
        Ok(())
    }

    pub fn close_unencodable(&self, error: impl std::fmt::Display) -> Reply {
        let name = self.api.name;
        self.close(&format!("the reply to {name} cannot be encoded: {error}"))
    }

    /// Closes the connection in place of a reply.
    pub fn close(&self, cause: &str) -> Reply {
        tracing::warn!(peer = %self.session.peer, cause, "closing a connection");
        Reply::close()
    }

    /// Notes a version that gets an error in place of service. The log gets ever fewer of them.
    pub fn note_refused_version(&self) {
        let (position, _) = Api::find(self.api.key).expect("a call is of an advertised API");
        let count = self.session.counters().of::<Counters>().refused_versions[position].add(1);
        if count.is_power_of_two() {
            let (api, key, version) = (self.api.name, self.api.key, self.version);
            let peer = self.session.peer;
            tracing::info!(%peer, api, key, version, count, "refused a Kafka API version");
        }
    }

    pub fn topic_with_id<M: Mode>(&self, id: Uuid) -> Result<TopicHandle<M>, Refusal> {
        let found = self.session.caller.topic(TopicKey::Uuid(id.as_u128()));
        found.map_err(|error| match error {
            Error::TopicNotFound { .. } => Code::UnknownTopicId.into(),
            error => error.into(),
        })
    }

    /// Counts a part of this request that failed, and passes the reason on.
    pub fn failed(&self, refusal: impl Into<Refusal>) -> Refusal {
        let refusal = refusal.into();
        self.session.counters().of::<Counters>().errors.add(1);
        if refusal.code == Code::MessageTooLarge {
            self.session.caller.note_limit(RECORD_KEY);
        }
        tracing::debug!(peer = %self.session.peer, api = self.api.name, ?refusal, "refused");
        refusal
    }

    /// Like [`Call::failed`], for a reply that has no field for a message.
    pub fn error_code(&self, refusal: impl Into<Refusal>) -> i16 {
        self.failed(refusal).code.code()
    }

    /// The error code and message for `result`.
    pub fn outcome<T>(&self, result: Result<T, impl Into<Refusal>>) -> (i16, Option<StrBytes>) {
        match result {
            Ok(_) => (0, None),
            Err(refusal) => self.failed(refusal).into_parts(),
        }
    }
}

pub(super) fn encode(
    api: &Api,
    version: i16,
    correlation_id: i32,
    response: &impl Encodable,
    amend_body: impl FnOnce(&mut [u8]),
) -> Result<Reply, String> {
    let framed = response.compute_size(version).and_then(|body_bytes| {
        let mut writer = Writer::response(api, version, correlation_id, body_bytes);
        let start = writer.buffer().len();
        response.encode(writer.buffer(), version)?;
        amend_body(&mut writer.buffer()[start..]);
        Ok(writer.finish().into())
    });
    framed.map_err(|error| error.to_string())
}

pub(super) fn malformed(api: &Api, version: i16, cause: impl std::fmt::Display) -> Violation {
    let name = api.name;
    Violation(format!("malformed {name} version {version}: {cause}"))
}
