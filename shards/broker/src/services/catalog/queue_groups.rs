//! Changes to queue groups. They make topics too, so they take the lock of topic changes.

use std::rc::Rc;
use std::sync::Arc;

use millrace_model::QueueGroupId;
use millrace_replication::Responder;
use millrace_replication::cluster::Op;
use millrace_state::catalog::{CatalogEntry, TOPIC_OWNER_PROTOCOL};
use millrace_state::queue_plan::{QueueGroupRequest, QueuePlan};
use millrace_state::queues::GroupChange;
use millrace_state::{Catalog, Error, LaneId, Topic};
use serde::{Deserialize, Serialize};

use super::controller::{Controller, carry_out, check_topic_limit, commit};
use super::queue_starts::start_queues;
use crate::routing::{Call, Router};

#[derive(Clone, Serialize, Deserialize)]
pub struct ChangeQueueGroup {
    pub topic: String,
    pub group: String,
    pub change: GroupChange,
}

/// The user whom a queue group, its dead-letter topic and a waiting POP count against.
#[derive(Clone, Serialize, Deserialize)]
pub struct QueueUser {
    pub name: Arc<str>,
    /// Whether it is held to the limit on each user's dead-letter topics.
    pub owns_topics: bool,
}

impl ChangeQueueGroup {
    pub async fn send(
        self,
        router: &Router,
        user: Option<QueueUser>,
    ) -> Result<QueueGroupId, Error> {
        match user.filter(|_| router.catalog().cluster().protocol() >= TOPIC_OWNER_PROTOCOL) {
            Some(user) => {
                let call = ChangeQueueGroupForUser { call: self, user };
                router.ask(LaneId::CATALOG, call).await
            }
            None => router.ask(LaneId::CATALOG, self).await,
        }
    }
}

impl Call for ChangeQueueGroup {
    const OP: Op = Op(10);
    const IS_FOR_CATALOG: bool = true;
    type Reply = QueueGroupId;

    /// A late copy of an operator's change could undo a later one.
    fn is_repeatable(&self) -> bool {
        !matches!(self.change, GroupChange::Configure { .. })
    }

    fn serve(self, router: &Rc<Router>, _: LaneId, responder: Responder<QueueGroupId>) {
        Controller::serve(router, responder, async move |controller| {
            controller.change_queue_group(&self, None).await
        });
    }
}

/// As [`ChangeQueueGroup`], but what it makes counts against `user`.
#[derive(Clone, Serialize, Deserialize)]
pub struct ChangeQueueGroupForUser {
    pub call: ChangeQueueGroup,
    pub user: QueueUser,
}

impl Call for ChangeQueueGroupForUser {
    const OP: Op = Op(96);
    const IS_FOR_CATALOG: bool = true;
    type Reply = QueueGroupId;

    fn is_repeatable(&self) -> bool {
        self.call.is_repeatable()
    }

    fn serve(self, router: &Rc<Router>, _: LaneId, responder: Responder<QueueGroupId>) {
        Controller::serve(router, responder, async move |controller| {
            controller
                .change_queue_group(&self.call, Some(&self.user))
                .await
        });
    }
}

/// Deletes the groups of this name, on every topic, and says whether there were any.
#[derive(Clone, Serialize, Deserialize)]
pub struct DeleteQueueGroups(pub String);

impl Call for DeleteQueueGroups {
    const OP: Op = Op(11);
    const IS_FOR_CATALOG: bool = true;
    const IS_REPEATABLE: bool = false;
    type Reply = bool;

    fn serve(self, router: &Rc<Router>, _: LaneId, responder: Responder<bool>) {
        Controller::serve(router, responder, async move |controller| {
            controller.delete_queue_groups(self.0).await
        });
    }
}

impl Controller {
    async fn change_queue_group(
        &self,
        asked: &ChangeQueueGroup,
        user: Option<&QueueUser>,
    ) -> Result<QueueGroupId, Error> {
        let router = &self.router;
        let guard = self.topics_lock.lock().await;
        let replica = self.finish_changes().await?;
        let request = QueueGroupRequest {
            topic: &asked.topic,
            group: &asked.group,
            change: &asked.change,
            owner: user.filter(|it| it.owns_topics).map(|it| &it.name),
            owned_topics_max: router.options.user_dead_letter_topics_max,
            partitions_max: router.options.partitions_max,
        };
        let random = std::array::from_fn(|_| router.host.random());
        let plan = replica.state().plan_queue_group(request, random);
        let plan = plan.inspect_err(|error| router.context.limits.note_error(error))?;
        if let Some(user) = user {
            self.admit_plan(&replica.state(), &user.name, &plan)?;
        }
        let term = replica.term();
        let catalog = replica.state().clone();
        let old = catalog.queue_groups().get(plan.group.id);
        if let GroupChange::Join { starts, .. } = &asked.change
            && old.is_none_or(|old| old.is_ordered.is_none())
        {
            start_queues(router, catalog.topic(&asked.topic)?, plan.group.id, starts).await?;
        }
        for entry in &plan.entries {
            // Another leader may have changed what the plan rests on.
            if replica.term() != term {
                return Err(Error::not_leader(LaneId::CATALOG));
            }
            check_topic_limit(router, &replica.state(), entry)?;
            commit(&replica, entry).await?;
            if entry.definition().is_some() {
                let carried_out = carry_out(router, &replica).await;
                self.changed.raise();
                carried_out.map_err(Error::with_unknown_outcome)?;
            }
        }
        if !plan.entries.is_empty() {
            let (group, topic, settings) = (&asked.group, &asked.topic, &plan.group.settings);
            tracing::info!(?group, topic, ?settings, "queue group defined");
        }
        drop(guard);
        self.await_propagation().await;
        Ok(plan.group.id)
    }

    /// Checks the whole plan first, so that a refused group leaves no dead-letter topic behind.
    fn admit_plan(&self, catalog: &Catalog, user: &str, plan: &QueuePlan) -> Result<(), Error> {
        let (context, user) = (&self.router.context, Some(user));
        for entry in &plan.entries {
            check_topic_limit(&self.router, catalog, entry)?;
            if let Some(definition) = entry.definition() {
                let topic = Topic::new(definition.clone())?;
                self.shares.admit(context, catalog, user, &topic)?;
            }
        }
        (self.shares).admit_queue_group(context, catalog, user, &plan.group)
    }

    async fn delete_queue_groups(&self, name: String) -> Result<bool, Error> {
        let guard = self.topics_lock.lock().await;
        let replica = self.finish_changes().await?;
        if !replica.state().queue_groups().has_name(&name) {
            return Ok(false);
        }
        commit(&replica, &CatalogEntry::DeleteQueueGroups(name.clone())).await?;
        tracing::info!(group = ?name, "queue group deleted");
        drop(guard);
        self.await_propagation().await;
        Ok(true)
    }
}
