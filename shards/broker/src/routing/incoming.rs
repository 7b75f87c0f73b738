//! Calls that arrive from other nodes.

use std::rc::Rc;

use bytes::Bytes;
use millrace_replication::Responder;
use millrace_replication::cluster::{Body, Channel, Op, decode, encode};
use millrace_state::{Error, LaneId, NodeId};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::forwarded::decode_forwarded;
use super::router::{Call, Router};
use crate::lane::Written;

/// One call from another node, and the way back to it.
pub struct Incoming<'a> {
    pub router: &'a Rc<Router>,
    pub from: NodeId,
    pub channel: Channel,
    pub token: u64,
}

/// Serves one kind of call for other nodes. Each service lists its own.
#[derive(Clone, Copy)]
pub struct Handler {
    pub op: Op,
    /// `None` if the request is malformed.
    pub serve: fn(&Incoming<'_>, &Bytes) -> Option<()>,
    /// Only decodes, as a request and as a reply, for fuzzing.
    pub decode: fn(&Bytes) -> bool,
}

impl Handler {
    pub fn of<C: Call>() -> Self {
        Self {
            op: C::OP,
            serve: |incoming, request| {
                let lane = incoming.channel.group;
                let (call, _) = decode::<C>(request)
                    .filter(|_| !C::IS_FOR_CATALOG || lane == LaneId::CATALOG)?;
                call.serve(incoming.router, lane, incoming.responder());
                Some(())
            },
            decode: |bytes| {
                round_trip::<Result<C::Reply, Error>>(bytes);
                round_trip::<C>(bytes).is_some()
            },
        }
    }

    pub fn of_appends() -> Self {
        Self {
            op: Op::APPEND,
            serve: |incoming, request| {
                let ((term, append, bodies), lane) =
                    (decode_forwarded(request)?, incoming.channel.group);
                match incoming.router.local_lane(lane) {
                    Some(local) => {
                        local
                            .appends
                            .append_forwarded(term, append, bodies, incoming.responder())
                    }
                    None => incoming
                        .responder::<Written>()
                        .send(Err(Error::not_leader(lane))),
                }
                Some(())
            },
            decode: |bytes| decode_forwarded(bytes).is_some(),
        }
    }
}

impl Incoming<'_> {
    pub fn responder<T: Serialize + Send + 'static>(&self) -> Responder<T> {
        self.responder_with(|value| (value, None))
    }

    /// `split` parts a result into its value and raw bytes to send behind that.
    pub fn responder_with<T: Send + 'static, V: Serialize + 'static>(
        &self,
        split: fn(T) -> (V, Option<Bytes>),
    ) -> Responder<T> {
        let context = self.router.context.clone();
        let (from, channel, token) = (self.from, self.channel, self.token);
        Responder::calling(move |result| {
            let (result, raw) = match result.map(split) {
                Ok((value, raw)) => (Ok(value), raw),
                // To the caller this is one more way for a leader to go.
                Err(Error::ShuttingDown { outcome }) => {
                    let lane = channel.group;
                    (Err(Error::NotLeader { lane, outcome }), None)
                }
                Err(error) => (Err(error), None),
            };
            let tail = std::iter::once(encode(&result)).chain(raw);
            context.send(from, channel, &Body::Reply { token }, tail);
        })
    }
}

/// Decodes, and asserts that the value survives our own encoding.
/// Encodings are compared, since a number may come with more bytes than it needs.
pub fn round_trip<T: Serialize + DeserializeOwned>(bytes: &Bytes) -> Option<(T, Bytes)> {
    let (value, tail) = decode::<T>(bytes)?;
    let encoded = encode(&value);
    let (again, _) = decode::<T>(&encoded).expect("our own encoding decodes");
    assert_eq!(encode(&again), encoded);
    Some((value, tail))
}
