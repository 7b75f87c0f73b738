//! What every request to the broker has.

use std::ops::RangeInclusive;
use std::rc::Rc;

use millrace_runtime::pace;
use millrace_state::Error;

use super::access::{Access, Names};
use super::scope::Scope;

/// A typed request. [`Caller::send`](super::Caller::send) is the only way to run one, and no other
/// crate can define one, since none can name a [`Scope`].
pub trait Request {
    /// What the caller must be allowed. Each topic is checked through its handle.
    const ACCESS: Access;
    type Reply;
    /// [`Error`] itself, unless the request can fail in ways of its own.
    type Error: From<Error>;

    /// The group and the transactional id on which it needs [`Request::ACCESS`].
    fn names(&self) -> Names<'_> {
        Names::default()
    }

    /// The memory that it holds while it runs, with its typed reply and the encoding of that.
    /// Only a connection's running query may have any: see [`Caller::reserve`](super::Caller::reserve).
    fn cost(&self, _scope: &Scope) -> usize {
        0
    }

    /// Does the work, for a caller that has [`Request::ACCESS`].
    fn run(self, scope: &Rc<Scope>) -> impl Future<Output = Result<Self::Reply, Self::Error>>;
}

/// Refuses a number outside `allowed`. An adapter may check it earlier, to name its own field.
pub(super) fn check_range(
    name: &str,
    value: u32,
    allowed: RangeInclusive<u32>,
) -> Result<(), Error> {
    if allowed.contains(&value) {
        return Ok(());
    }
    let (least, most) = allowed.into_inner();
    Err(Error::InvalidSetting {
        setting: name.into(),
        reason: format!("expected a whole number from {least} to {most}"),
    })
}

pub(super) async fn retain_paced<T>(items: &mut Vec<T>, keeps: impl Fn(&T) -> bool) {
    let mut kept = 0;
    for at in 0..items.len() {
        if keeps(&items[at]) {
            items.swap(kept, at);
            kept += 1;
        }
        pace().await;
    }
    items.truncate(kept);
}
