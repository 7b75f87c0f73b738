//! What a shard has of one lane, whether or not this node has a replica of it now.

use std::cell::RefCell;
use std::rc::Rc;

use millrace_replication::cluster::{Context, ReplicaSupervisor};
use millrace_state::{LaneId, LaneState};

use super::append_queue::{AppendQueue, AppendSink};
use crate::lane::{Feature, Features, Lane};

/// Makes the features of a replica that has opened, and says which of them takes its appends.
pub type AttachFeatures = fn(&Rc<Lane>) -> (Features, Rc<dyn AppendSink>);

pub struct LocalLane {
    pub supervisor: Rc<ReplicaSupervisor<LaneState>>,
    pub appends: Rc<AppendQueue>,
    features: Rc<RefCell<Option<Features>>>,
}

impl LocalLane {
    pub(super) fn new(context: Rc<Context>, id: LaneId, attach: AttachFeatures) -> Self {
        let (appends, features) = (
            AppendQueue::new(context.clone(), id),
            Rc::new(RefCell::default()),
        );
        let (own_context, own_appends, own_features) =
            (context.clone(), appends.clone(), features.clone());
        let on_replica = Box::new(move |replica: Option<_>| {
            let lane = replica.map(|replica| Lane::start(id, &own_context, replica));
            let (new_features, sink) = lane.as_ref().map(attach).unzip();
            // The old features are dropped only once they have been told.
            let _old_features = own_features.replace(new_features);
            own_appends
                .connect(lane.zip(sink))
                .inspect(|old| old.retire());
        });
        Self {
            supervisor: ReplicaSupervisor::new(context, id, on_replica),
            appends,
            features,
        }
    }

    /// Of this node's replica, leading or not.
    pub fn feature<F: Feature>(&self) -> Option<Rc<F>> {
        self.features.borrow().as_ref().map(Features::get)
    }
}
