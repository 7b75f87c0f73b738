//! Where partitions begin and end.

use std::collections::BTreeMap;
use std::rc::Rc;

use millrace_replication::Responder;
use millrace_replication::cluster::Op;
use millrace_runtime::{join_all, pace};
use millrace_state::partitions::Extent;
use millrace_state::{Error, LaneId, PartitionId, Placement};
use serde::{Deserialize, Serialize};

use super::by_lane::{by_lane, scatter_all};
use crate::lane::Lane;
use crate::routing::{Call, LaneCall, Router, Routing};

/// The partitions that are asked about at once, which bounds the work of each call.
const PIECE_MAX: usize = 1024;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Extents(Vec<PartitionId>);

impl LaneCall for Extents {
    const OP: Op = Op(6);
    type Feature = Lane;
    type Reply = Vec<Result<Extent, Error>>;

    fn serve(self, lane: &Rc<Lane>, responder: Responder<Self::Reply>) {
        responder.send(Ok(self.0.into_iter().map(|id| lane.extent(id)).collect()));
    }
}

/// What a node must be to a lane to answer for it.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Authority {
    /// It has a copy, which may be behind.
    Holder,
    Leader,
    /// A majority has confirmed its leadership since the call, so no reader has seen more.
    ConfirmedLeader,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct ExtentsInTerm {
    partitions: Vec<PartitionId>,
    authority: Authority,
}

impl Call for ExtentsInTerm {
    const OP: Op = Op(43);
    type Reply = Vec<Result<(Extent, u64), Error>>;

    fn serve(self, router: &Rc<Router>, id: LaneId, responder: Responder<Self::Reply>) {
        let lane = match self.authority {
            Authority::Holder => router.feature::<Lane>(id).ok_or(Error::not_leader(id)),
            _ => router.leader(id),
        };
        let lane = match lane {
            Ok(lane) => lane,
            Err(error) => return responder.send(Err(error)),
        };
        let extents = || {
            Ok(Vec::from_iter(
                self.partitions
                    .iter()
                    .map(|id| Ok((lane.extent(*id)?, lane.replica.term()))),
            ))
        };
        match self.authority == Authority::ConfirmedLeader && router.context.is_clustered() {
            true => lane.step(responder, extents),
            false => responder.send(extents()),
        }
    }
}

/// The readable offsets of each of `places`, in order, from their leaders.
pub async fn extents(
    router: &Router,
    places: &[Placement],
    routing: Routing,
) -> Vec<Result<Extent, Error>> {
    ask_each(router, places, routing, Extents).await
}

/// As [`extents`], each with its lane's term.
pub async fn extents_in_term(
    router: &Router,
    places: &[Placement],
    authority: Authority,
    routing: Routing,
) -> Vec<Result<(Extent, u64), Error>> {
    ask_each(router, places, routing, |partitions| ExtentsInTerm {
        partitions,
        authority,
    })
    .await
}

async fn ask_each<T: Clone, C: Call<Reply = Vec<Result<T, Error>>>>(
    router: &Router,
    places: &[Placement],
    routing: Routing,
    call: impl Fn(Vec<PartitionId>) -> C,
) -> Vec<Result<T, Error>> {
    let (mut all, mut failed) = (Vec::new(), BTreeMap::<LaneId, Error>::new());
    for piece in places.chunks(PIECE_MAX) {
        let lanes = by_lane(piece.iter().copied());
        // A lane may take seconds to fail, which it must not do for each piece.
        let ask = async |(lane, positions): &(LaneId, Vec<usize>)| match failed.get(lane) {
            Some(error) => Err(error.clone()),
            None => {
                let partitions = positions.iter().map(|&at| piece[at].id).collect();
                router.send(*lane, call(partitions), routing).await
            }
        };
        let answers = join_all(lanes.iter().map(ask)).await;
        if places.len() <= PIECE_MAX {
            return scatter_all(&lanes, answers);
        }
        for ((lane, _), answer) in lanes.iter().zip(&answers) {
            failed.extend(answer.as_ref().err().map(|error| (*lane, error.clone())));
        }
        all.reserve_exact(places.len() - all.len());
        all.extend(scatter_all(&lanes, answers));
        pace().await;
    }
    all
}
