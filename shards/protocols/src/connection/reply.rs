//! What an adapter gives its connection to send.

use millrace_broker::api::Caller;
use millrace_runtime::{Permit, Task};
use millrace_wire::splice::Splices;

/// Whole frames to send, which may be none, and what follows them. Nothing else is sent among them.
#[derive(Default)]
pub struct Reply {
    pub bytes: Vec<u8>,
    /// Shared buffers that are sent at their places in `bytes`, without a copy.
    pub splices: Splices,
    /// Held until the bytes are sent.
    pub permit: Option<Permit>,
    pub then: AfterReply,
}

#[derive(Default)]
pub enum AfterReply {
    /// The request is answered.
    #[default]
    Done,
    /// The same request has more to send.
    More(Task<Reply>),
    Close,
}

impl From<Vec<u8>> for Reply {
    fn from(bytes: Vec<u8>) -> Self {
        Self {
            bytes,
            ..Self::default()
        }
    }
}

impl Reply {
    /// Sends nothing, and closes the connection.
    pub fn close() -> Self {
        Self::default().then(AfterReply::Close)
    }

    pub fn then(self, then: AfterReply) -> Self {
        Self { then, ..self }
    }

    /// With the frames of `next` behind its own.
    pub fn followed_by(mut self, next: Self) -> Self {
        self.splices
            .append(&mut self.bytes, next.bytes, next.splices);
        self
    }

    /// Holds `permit` until the bytes are sent.
    pub fn holding(mut self, permit: Permit) -> Self {
        self.permit = Some(permit);
        self
    }

    /// Ends the running query of `caller`. The reply holds that memory, unless it has a permit.
    pub fn ending_query(mut self, caller: &Caller) -> Self {
        self.permit = self.permit.or(caller.take_memory());
        self
    }

    /// A task that gives this reply at once.
    pub fn ready(self) -> Task<Self> {
        Box::pin(std::future::ready(self))
    }
}
