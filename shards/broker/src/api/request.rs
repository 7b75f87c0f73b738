//! What every request to the broker has.

use std::rc::Rc;

use millrace_state::Error;

use super::access::Access;
use super::scope::Scope;

/// A typed request. [`Caller::send`](super::Caller::send) is the only way to run one, and no other
/// crate can define one, since none can name a [`Scope`].
pub trait Request {
    /// What the caller must be allowed. A topic's own policy is checked through its handle.
    const ACCESS: Access;
    type Reply;
    /// [`Error`] itself, unless the request can fail in ways of its own.
    type Error: From<Error>;

    /// Does the work, for a caller that has [`Request::ACCESS`].
    fn run(self, scope: &Rc<Scope>) -> impl Future<Output = Result<Self::Reply, Self::Error>>;
}
