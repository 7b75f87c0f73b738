//! Changes to more commits than one entry may hold. They are made in pieces, with other work between.

use std::rc::Rc;

use millrace_replication::Responder;
use millrace_runtime::Broadcast;
use millrace_state::Error;

use super::feature::Groups;
use crate::lane::answer_confirmed;
use crate::routing::LaneCall;

/// The most commits that one entry stores or deletes.
pub const PIECE_COMMITS: usize = 512;

/// As [`Lane::step`](crate::lane::Lane::step), for `work` that may give way. It is given the lane's
/// term, for [`Lane::pace_in`](crate::lane::Lane::pace_in).
pub fn change_in_steps<T: Send + 'static>(
    groups: &Rc<Groups>,
    responder: Responder<T>,
    work: impl AsyncFnOnce(&Groups, u64) -> Result<T, Error> + 'static,
) {
    if let Err(error) = groups.lane.check_running() {
        return responder.send(Err(error));
    }
    let term = groups.lane.replica.term();
    answer_confirmed(groups, responder, async move |groups| {
        work(groups, term).await
    });
}

/// Serves `call` again once `ended` is raised.
pub(super) fn serve_after<C: LaneCall<Feature = Groups>>(
    ended: Rc<Broadcast>,
    call: C,
    groups: &Rc<Groups>,
    responder: Responder<C::Reply>,
) {
    let own = groups.clone();
    groups.lane.host.spawn(Box::pin(async move {
        ended.wait().await;
        call.serve(&own, responder);
    }));
}
