//! Finding and changing topics.

use std::rc::Rc;
use std::sync::Arc;

use millrace_model::acl::{AclOperation, EVERY, ResourceType};
use millrace_runtime::pace;
use millrace_state::Error;
use millrace_state::topics::{Plan, TopicChange};

use super::access::{Access, Need};
use super::handles::{Describe, Read, TopicHandle};
use super::mutations::change_topics_within_quota;
use super::publish::copies_min;
use super::request::Request;
use super::scope::Scope;
use super::topic_rights;
use crate::services::catalog::{CALL_TOPICS_MAX, Changed, plan_topic};
use crate::services::clients;
use crate::services::groups::live_group_on;

/// In a list of all topics: a handle and a name, and the nodes of a partition.
const TOPIC_BYTES: usize = 96;
const PARTITION_BYTES: usize = 48;

/// Asks for every topic that the caller may describe, in the order of their names.
pub struct ListTopics;

impl Request for ListTopics {
    const ACCESS: Access = Access::LOGIN;
    type Reply = Vec<TopicHandle<Describe>>;
    type Error = Error;

    fn cost(&self, scope: &Scope) -> usize {
        let catalog = scope.router.catalog();
        catalog.topics().len() * TOPIC_BYTES + catalog.partition_count() * PARTITION_BYTES
    }

    async fn run(self, scope: &Rc<Scope>) -> Result<Self::Reply, Error> {
        let catalog = scope.router.current_catalog().await?;
        let mut visible = Vec::with_capacity(catalog.topics().len());
        for topic in catalog.topics() {
            if scope.may_describe(topic) {
                visible.push(TopicHandle::authorized(scope, topic.clone()));
            }
            pace().await;
        }
        Ok(visible)
    }
}

/// [`ListTopics`], where a protocol's specification keeps it for readers.
pub struct ListTopicsAsReader;

impl Request for ListTopicsAsReader {
    const ACCESS: Access = Access::needs(&[Need::some_topic(AclOperation::Read)]);
    type Reply = Vec<TopicHandle<Describe>>;
    type Error = Error;

    fn cost(&self, scope: &Scope) -> usize {
        scope.router.catalog().topics().len() * TOPIC_BYTES
    }

    async fn run(self, scope: &Rc<Scope>) -> Result<Self::Reply, Error> {
        ListTopics.run(scope).await
    }
}

/// Finds a topic to describe, where a protocol's specification keeps that for its readers. While
/// authentication is off, the topic's policy hides only its records.
pub struct FindTopicAsReader<'a> {
    pub name: &'a str,
}

impl Request for FindTopicAsReader<'_> {
    const ACCESS: Access = Access::needs(&[Need::some_topic(AclOperation::Read)]);
    type Reply = TopicHandle<Describe>;
    type Error = Error;

    async fn run(self, scope: &Rc<Scope>) -> Result<TopicHandle<Describe>, Error> {
        match scope.has_authentication() {
            true => Ok(TopicHandle::<Read>::open(scope, self.name.into())?.to_describe()),
            false => TopicHandle::open(scope, self.name.into()),
        }
    }
}

/// Creates, alters, truncates or deletes a topic. Every live node knows by the time it is answered.
pub struct ChangeTopic<'a> {
    pub name: &'a str,
    pub change: TopicChange,
    /// Only checks the change.
    pub is_dry_run: bool,
    /// Refuses to delete or truncate a topic that a group is reading or a transaction has joined.
    /// One that starts between that check and the change is interrupted, as it is without this.
    pub only_if_unused: bool,
}

impl<'a> ChangeTopic<'a> {
    pub fn new(name: &'a str, change: TopicChange) -> Self {
        Self {
            name,
            change,
            is_dry_run: false,
            only_if_unused: false,
        }
    }

    async fn check_unused(&self, scope: &Scope) -> Result<(), ChangeTopicError> {
        let (router, name) = (&scope.router, self.name);
        let catalog = router.current_catalog().await?;
        // Other refusals come first, and so does the receipt for a retry.
        let Ok(Plan { entry: Some(_), .. }) = plan_topic(router, &catalog, name, &self.change)
        else {
            return Ok(());
        };
        let shown =
            |resource, name: &str| match scope.may_on(resource, name, AclOperation::Describe) {
                true => name.to_owned(),
                false => EVERY.to_owned(),
            };
        let transactions = &scope.services().transactions;
        if let Some(open) = transactions
            .open_in_topic(catalog.topic(name)?)
            .await?
            .first()
        {
            let transactional_id = shown(ResourceType::TransactionalId, &open.id).into();
            return Err(ChangeTopicError::InTransaction { transactional_id });
        }
        let connected = clients::group_names(router, Some(name)).await?;
        let connected = connected.first().map(|group| group.to_string());
        match live_group_on(router, name).await?.or(connected) {
            Some(group) => Err(ChangeTopicError::BeingRead {
                group: shown(ResourceType::Group, &group),
            }),
            None => Ok(()),
        }
    }
}

pub struct TopicChanged {
    /// As it is or would be after the change, or as it was before a deletion.
    pub topic: TopicHandle<Describe>,
    /// False if the topic was as asked already.
    pub is_changed: bool,
    /// The copies that a replicated write to it must reach.
    pub copies_min: u16,
}

/// A name that the caller may not describe is given as `*`.
#[derive(Debug, thiserror::Error)]
pub enum ChangeTopicError {
    /// Ask again once the transaction has ended.
    #[error("an unfinished transaction touches the topic")]
    InTransaction { transactional_id: Arc<str> },
    /// Ask again once the group's members have left.
    #[error("a group on the topic has live members")]
    BeingRead { group: String },
    #[error(transparent)]
    Other(#[from] Error),
}

impl Request for ChangeTopic<'_> {
    const ACCESS: Access = Access::needs(&[Need::some_topic(AclOperation::Create).or(&[
        AclOperation::Delete,
        AclOperation::Alter,
        AclOperation::AlterConfigs,
    ])]);
    type Reply = TopicChanged;
    type Error = ChangeTopicError;

    async fn run(self, scope: &Rc<Scope>) -> Result<TopicChanged, ChangeTopicError> {
        let destroys = matches!(
            self.change,
            TopicChange::Truncate { .. } | TopicChange::Delete
        );
        if self.only_if_unused && destroys {
            scope.authorize_name(ResourceType::Topic, self.name, AclOperation::Delete)?;
            self.check_unused(scope).await?;
        }
        let changes = vec![(self.name, self.change)];
        let is_dry_run = self.is_dry_run;
        Ok(ChangeTopics {
            changes,
            is_dry_run,
        }
        .run(scope)
        .await?
        .remove(0)?)
    }
}

/// Changes many topics, each with its own result. It takes about as long as changing one.
pub struct ChangeTopics<'a> {
    /// They are made in order.
    pub changes: Vec<(&'a str, TopicChange)>,
    /// Only checks each change, as if it were the only one.
    pub is_dry_run: bool,
}

impl ChangeTopics<'_> {
    /// Sending more than this many at once saves no time.
    pub const BATCH: usize = CALL_TOPICS_MAX;
}

impl Request for ChangeTopics<'_> {
    const ACCESS: Access = Access::LOGIN;
    type Reply = Vec<Result<TopicChanged, Error>>;
    type Error = Error;

    async fn run(self, scope: &Rc<Scope>) -> Result<Self::Reply, Error> {
        let (router, mut verdicts, mut changes) = (&scope.router, Vec::new(), Vec::new());
        for (name, change) in self.changes {
            let verdict = topic_rights::authorize(scope, name, change);
            changes.extend(verdict.iter().map(|it| (name, it.change.clone())));
            verdicts.push((name, verdict));
            pace().await;
        }
        let mut made = Vec::new();
        if self.is_dry_run {
            let catalog = router.current_catalog().await?;
            for (name, change) in &changes {
                made.push(plan_topic(router, &catalog, name, change).map(Changed::from));
                pace().await;
            }
        } else {
            made = change_topics_within_quota(scope, &changes).await;
        }
        let (mut made, mut results) = (made.into_iter(), Vec::new());
        for (name, verdict) in verdicts {
            results.push(verdict.and_then(|authorized| {
                let result = made.next().expect("each change has a result");
                if !self.is_dry_run {
                    authorized.audit(scope, name, &result);
                }
                authorized.finish(scope, name, result)
            }));
            pace().await;
        }
        let reply = |Changed { topic, is_changed }| TopicChanged {
            is_changed,
            copies_min: copies_min(router, &topic),
            topic: TopicHandle::authorized(scope, topic),
        };
        Ok(results
            .into_iter()
            .map(|changed| changed.map(reply))
            .collect())
    }
}
