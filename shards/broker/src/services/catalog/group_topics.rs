//! Making a group's retry or dead-letter topic, and adding a source to it.

use std::rc::Rc;

use millrace_replication::Responder;
use millrace_replication::cluster::Op;
use millrace_state::group_topics::{GroupTopic, GroupTopicRequest};
use millrace_state::{Error, LaneId, Topic, TopicId};
use serde::{Deserialize, Serialize};

use super::controller::{Controller, carry_out, check_topic_limit, commit};
use super::queue_groups::QueueUser;
use crate::routing::{Call, Router};

/// Every live node has the topic, and holds its readers to `source`, by the time this is answered.
#[derive(Clone, Serialize, Deserialize)]
pub struct PrepareGroupTopic {
    pub kind: GroupTopic,
    pub group: String,
    pub source: TopicId,
    pub user: Option<QueueUser>,
}

impl Call for PrepareGroupTopic {
    const OP: Op = Op(192);
    const IS_FOR_CATALOG: bool = true;
    type Reply = ();

    fn serve(self, router: &Rc<Router>, _: LaneId, responder: Responder<()>) {
        Controller::serve(router, responder, async move |controller| {
            controller.prepare_group_topic(&self).await
        });
    }
}

impl Controller {
    async fn prepare_group_topic(&self, asked: &PrepareGroupTopic) -> Result<(), Error> {
        let (router, user) = (&self.router, asked.user.as_ref());
        let guard = self.topics_lock.lock().await;
        let replica = self.finish_changes().await?;
        let catalog = replica.state().clone();
        let request = GroupTopicRequest {
            kind: asked.kind,
            group: &asked.group,
            source: (catalog.topic_by_id(asked.source)).ok_or(Error::PartitionRetired)?,
            owner: user.filter(|it| it.owns_topics).map(|it| &it.name),
            owned_topics_max: router.options.user_dead_letter_topics_max,
            partitions_max: router.options.partitions_max,
        };
        let planned = catalog.plan_group_topic(request);
        if let Some(entry) = planned.inspect_err(|error| router.context.limits.note_error(error))? {
            let definition = entry.definition().expect("it defines a topic");
            check_topic_limit(router, &catalog, &entry)?;
            let (topic, user) = (Topic::new(definition.clone())?, user.map(|it| &*it.name));
            self.shares.admit(&router.context, &catalog, user, &topic)?;
            commit(&replica, &entry).await?;
            let carried_out = carry_out(router, &replica).await;
            self.changed.raise();
            carried_out.map_err(Error::with_unknown_outcome)?;
            let source = &request.source.name;
            tracing::info!(group = ?asked.group, topic = topic.name, source, "group's topic defined");
        }
        drop(guard);
        self.await_propagation().await;
        Ok(())
    }
}
