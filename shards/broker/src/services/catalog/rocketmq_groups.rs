//! Changes to what RocketMQ keeps for a group's name.

use std::rc::Rc;
use std::sync::Arc;

use millrace_replication::Responder;
use millrace_replication::cluster::Op;
use millrace_state::queues::RocketMqChange;
use millrace_state::{Error, LaneId};
use serde::{Deserialize, Serialize};

use super::controller::{Controller, check_topic_limit, commit};
use crate::routing::{Call, Router};

#[derive(Clone, Serialize, Deserialize)]
pub struct ChangeRocketMqGroup {
    pub group: String,
    pub change: RocketMqChange,
    /// Whom it counts against.
    pub user: Option<Arc<str>>,
}

impl Call for ChangeRocketMqGroup {
    const OP: Op = Op(206);
    const IS_FOR_CATALOG: bool = true;
    /// A late copy could undo a later change.
    const IS_REPEATABLE: bool = false;
    type Reply = ();

    fn serve(self, router: &Rc<Router>, _: LaneId, responder: Responder<()>) {
        Controller::serve(router, responder, async |controller| {
            self.apply(controller).await
        });
    }
}

impl ChangeRocketMqGroup {
    async fn apply(self, controller: &Controller) -> Result<(), Error> {
        let (router, Self { group, change, .. }) = (&controller.router, &self);
        let guard = controller.topics_lock.lock().await;
        let replica = controller.finish_changes().await?;
        let entry = replica.state().plan_rocketmq_group(group, *change)?;
        let (shares, user) = (&controller.shares, self.user.as_deref());
        shares.admit_rocketmq_group(&router.context, &replica.state(), user, group)?;
        check_topic_limit(router, &replica.state(), &entry)?;
        commit(&replica, &entry).await?;
        tracing::info!(?group, ?change, "a RocketMQ group was changed");
        drop(guard);
        controller.await_propagation().await;
        Ok(())
    }
}
