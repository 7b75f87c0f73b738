//! A lane's part of a topic change.

use std::rc::Rc;

use millrace_replication::Responder;
use millrace_replication::cluster::Op;
use millrace_state::partitions::PartitionChange;
use serde::{Deserialize, Serialize};

use crate::lane::Lane;
use crate::routing::LaneCall;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct ChangePartitions(pub PartitionChange);

impl LaneCall for ChangePartitions {
    const OP: Op = Op(5);
    type Feature = Lane;
    type Reply = ();

    fn serve(self, lane: &Rc<Lane>, responder: Responder<()>) {
        lane.change_partitions(self.0, responder);
    }
}
