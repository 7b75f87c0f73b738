//! The id that a client gives in each call.

use http::HeaderMap;
use millrace_model::topic::fnv1a_64;

/// Tells apart the producers and consumers of one connection.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct ClientId(u64);

impl ClientId {
    pub const HEADER: &str = "x-mq-client-id";

    pub fn of(headers: &HeaderMap) -> Self {
        let id = headers.get(Self::HEADER);
        Self(fnv1a_64(id.map_or(&[], |id| id.as_bytes())))
    }
}
