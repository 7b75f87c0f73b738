//! What a protocol supplies to a connection.

use std::rc::Rc;

use millrace_broker::api::Routing;
use millrace_runtime::{Permit, Task};

use super::reply::Reply;
use super::session::Session;
use crate::security::{Signature, SignatureError};

/// One connection's protocol. It moves between cores with its connection.
pub trait Adapter: Send + 'static {
    /// Whether the protocol's clients follow redirects, or need their requests forwarded.
    const ROUTING: Routing;

    /// The size of the next frame, or `None` until `unread` holds enough of it to tell.
    fn measure(&self, unread: &[u8]) -> Result<Option<Frame>, Violation>;

    /// Whether the protocol's own handshake is over, or it has none.
    fn is_handshake_done(&self) -> bool;

    /// The answer to a frame whose body is discarded. `unread` holds its first 8 KiB, or all of it.
    fn refuse(&self, unread: &[u8], why: FrameRejection) -> Result<Reply, Violation>;

    /// For a protocol whose clients log in by signing each frame, however large.
    fn signed_frames(&self) -> Option<&'static dyn SignedFrames> {
        None
    }

    /// Starts on one whole frame. The next is not read until this returns.
    fn serve(
        &mut self,
        session: &Rc<Session>,
        frame: &[u8],
        permit: &Rc<Permit>,
    ) -> impl Future<Output = Result<PendingReply, Violation>>;
}

/// How a protocol's large frames log their client in. `start` is a frame's first 8 KiB or more.
pub trait SignedFrames {
    /// The frame's signature, fed up to the returned place in `start`. It covers all that follows.
    fn begin_signature(
        &self,
        session: &Session,
        start: &[u8],
    ) -> Result<(Signature, usize), SignatureError>;

    /// What makes the frame's answer, should it be refused once its bytes are gone.
    fn prepare_refusal(&self, start: &[u8]) -> Result<Refuse, Violation>;
}

pub type Refuse = Box<dyn FnOnce(SignatureError) -> Reply>;

/// The size of the frame at the front of the input.
#[derive(Clone, Copy)]
pub struct Frame {
    /// With its header.
    pub bytes: usize,
    /// The memory that decoding it takes beyond that.
    pub expanded_bytes: usize,
}

/// The reply to a request, and when it runs. Except for [`PendingReply::Unordered`], replies are polled and
/// sent in the order of their requests.
pub enum PendingReply {
    /// Already handed to its lanes, whose answers hold the request's permit.
    Write(Task<Reply>),
    /// Starts when its reply is polled. Later writes do not wait for it.
    Query(Task<Reply>),
    /// Like a query, but no later request starts before it is answered.
    Barrier(Task<Reply>),
    /// Runs at once as a task of its own, and is sent as soon as it is ready. It begins after those
    /// of earlier requests have begun, but neither waits for other replies nor holds them up. A frame
    /// over 8 KiB keeps its budget until then.
    Unordered(Task<Reply>),
}

/// Why a frame's body is discarded.
#[derive(Clone, Copy)]
pub enum FrameRejection {
    /// It could never fit in this many bytes. The key names the limit.
    TooLarge(&'static str, usize),
    /// It is not small, and its client has yet to log in.
    Anonymous,
}

/// A breach of the protocol, which closes the connection. It is logged, never sent.
#[derive(Debug)]
pub struct Violation(pub String);

impl<E: std::error::Error> From<E> for Violation {
    fn from(error: E) -> Self {
        Self(error.to_string())
    }
}
