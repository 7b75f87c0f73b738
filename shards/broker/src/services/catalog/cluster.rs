//! An operator's changes to the plan for nodes and lanes.

use std::rc::Rc;

use millrace_replication::Responder;
use millrace_replication::cluster::Op;
use millrace_state::cluster::{Cluster, ClusterChange};
use millrace_state::{Error, LaneId};
use serde::{Deserialize, Serialize};

use super::controller::{Controller, check_logged_in};
use crate::lane::Principal;
use crate::routing::{Call, Router};

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct ChangeCluster(ClusterChange, Principal);

impl Call for ChangeCluster {
    const OP: Op = Op(4);
    const IS_FOR_CATALOG: bool = true;
    /// A late copy could undo a later change.
    const IS_REPEATABLE: bool = false;
    type Reply = ();

    fn serve(self, router: &Rc<Router>, _: LaneId, responder: Responder<()>) {
        let Self(change, caller) = self;
        Controller::serve(router, responder, async move |controller| {
            let edit = |cluster: &mut Cluster| {
                check_logged_in(&controller.router, &caller)?;
                cluster.change(&change)
            };
            controller.edit_cluster(edit).await?;
            tracing::info!(?change, ?caller, "cluster changed");
            controller.await_propagation().await;
            Ok(())
        });
    }
}

/// Returns once the plan is committed. The lanes follow it afterwards.
pub async fn change_cluster(
    router: &Router,
    caller: Principal,
    change: ClusterChange,
) -> Result<(), Error> {
    router
        .ask(LaneId::CATALOG, ChangeCluster(change, caller))
        .await
}
