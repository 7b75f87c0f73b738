//! Creating, altering, truncating and deleting topics.

use std::rc::Rc;

use millrace_replication::Responder;
use millrace_replication::cluster::Op;
use millrace_state::kafka_configs::{self, BATCH_BYTES_MAX};
use millrace_state::topics::{Plan, TopicChange};
use millrace_state::{Catalog, Error, LaneId};
use serde::{Deserialize, Serialize};

use super::controller::{Controller, carry_out, check_logged_in, check_topic_limit, commit};
use crate::lane::Principal;
use crate::routing::{Call, Router};

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct ChangeTopic {
    name: String,
    change: TopicChange,
    caller: Principal,
}

impl Call for ChangeTopic {
    const OP: Op = Op(3);
    const IS_FOR_CATALOG: bool = true;
    const IS_REPEATABLE: bool = false;
    type Reply = Plan;

    fn serve(self, router: &Rc<Router>, _: LaneId, responder: Responder<Plan>) {
        Controller::serve(router, responder, async move |controller| {
            apply(controller, &self).await
        });
    }
}

/// Every live node has the new catalog by the time it returns.
pub async fn change_topic(
    router: &Router,
    caller: Principal,
    name: &str,
    change: TopicChange,
) -> Result<Plan, Error> {
    // Long enough to be refused as a name, and short enough to queue.
    let name = name.chars().take(256).collect();
    router
        .ask(
            LaneId::CATALOG,
            ChangeTopic {
                name,
                change,
                caller,
            },
        )
        .await
}

/// Checks a topic change against `catalog` and this node's limits.
pub fn plan_topic(
    router: &Router,
    catalog: &Catalog,
    name: &str,
    change: &TopicChange,
) -> Result<Plan, Error> {
    let plan = catalog.plan(name, change, router.options.partitions_max)?;
    let (asked, most) = (
        plan.topic.settings.batch_bytes_max,
        router.options.topic_frame_bytes(),
    );
    let had = (catalog.topic(name).ok()).and_then(|old| old.settings.batch_bytes_max);
    if asked != had && asked.is_some_and(|bytes| bytes > most) {
        return Err(Error::InvalidSetting {
            setting: BATCH_BYTES_MAX.into(),
            reason: format!(
                "the most is {most}: a record has at most 16 MiB, and less if \
                     broker.max_record_size is set or broker.memory is small"
            ),
        });
    }
    // An older node would refuse what the others store.
    if asked != had && asked.is_some_and(|bytes| bytes > router.options.record_frame_bytes()) {
        catalog.cluster().check_protocol(kafka_configs::PROTOCOL)?;
    }
    Ok(plan)
}

async fn apply(controller: &Controller, asked: &ChangeTopic) -> Result<Plan, Error> {
    let ChangeTopic {
        name,
        change,
        caller,
    } = asked;
    let router = &controller.router;
    let _guard = controller.topics_lock.lock().await;
    let replica = controller.finish_changes().await?;
    if replica.state().lanes().next().is_none() {
        return Err(Error::NotReady);
    }
    check_logged_in(router, caller)?;
    let plan = plan_topic(router, &replica.state(), name, change);
    let plan = plan.inspect_err(|error| router.context.limits.note_error(error))?;
    let Some(entry) = &plan.entry else {
        return Ok(plan);
    };
    check_topic_limit(router, &replica.state(), entry)?;
    commit(&replica, entry).await?;
    if *change == TopicChange::Delete {
        // Clients that the deletion interrupts must then find the topic gone.
        controller.await_propagation().await;
    }
    let carried_out = carry_out(router, &replica).await;
    controller.changed.raise();
    // A committed intent is carried out sooner or later, so no failure is a clean refusal now.
    carried_out.map_err(Error::with_unknown_outcome)?;
    controller.await_propagation().await;
    let (partitions, revision) = (plan.topic.partitions.len(), plan.topic.revision);
    let action = match change {
        TopicChange::Define { .. } | TopicChange::Access { .. } => "defined",
        TopicChange::Truncate { .. } => "truncated",
        TopicChange::Delete => "deleted",
    };
    tracing::info!(
        topic = name,
        partitions,
        revision,
        ?caller,
        "topic {action}"
    );
    Ok(plan)
}
