//! What RocketMQ keeps for a group's name, whichever topics the group reads.

use std::rc::Rc;

use millrace_model::acl::AclOperation;
use millrace_state::offsets::check_group_name;
use millrace_state::queues::{GroupSettings, QUEUE_VERBS_PROTOCOL, RocketMqChange, RocketMqGroup};
use millrace_state::{Error, LaneId};

use super::access::{Access, Names, Need};
use super::handles::{Describe, TopicHandle};
use super::request::Request;
use super::scope::Scope;
use crate::services::catalog::ChangeRocketMqGroup;

/// The settings that a group's RocketMQ clients must follow. They are always there, and reflect what
/// an operator or another protocol's worker has made of the group's queue groups.
pub struct GetRocketMqGroup<'a> {
    pub group: &'a str,
}

impl Request for GetRocketMqGroup<'_> {
    const ACCESS: Access =
        Access::needs(&[Need::group(AclOperation::Describe).or(&[AclOperation::Read])]);
    type Reply = RocketMqGroup;
    type Error = Error;

    fn names(&self) -> Names<'_> {
        Names::group(self.group)
    }

    async fn run(self, scope: &Rc<Scope>) -> Result<RocketMqGroup, Error> {
        check_group_name(self.group)?;
        let catalog = scope.router.current_catalog().await?;
        let groups = catalog.queue_groups();
        let mut found = groups.rocketmq(self.group).cloned().unwrap_or_default();
        let settings = found.settings.get_or_insert_default();
        let mut attempts = None;
        for group in groups.named(self.group) {
            settings.is_fifo |= group.is_ordered == Some(true);
            attempts = attempts.max(Some(group.settings.attempts));
        }
        settings.retries_max = attempts.map_or(settings.retries_max, |it| it.saturating_sub(1));
        Ok(found)
    }
}

/// Changes a group's settings, on the topics that it reads and on those that it will.
pub struct SetRocketMqGroup<'a> {
    pub group: &'a str,
    pub to: RocketMqSetting<'a>,
}

pub enum RocketMqSetting<'a> {
    Settings(GroupSettings),
    /// Whether clients that ask are told to pull the topic, and not to POP.
    Mode {
        topic: &'a TopicHandle<Describe>,
        is_pulled: bool,
    },
}

impl Request for SetRocketMqGroup<'_> {
    const ACCESS: Access = Access::needs(&[Need::group(AclOperation::AlterConfigs)]);
    type Reply = ();
    type Error = Error;

    fn names(&self) -> Names<'_> {
        Names::group(self.group)
    }

    async fn run(self, scope: &Rc<Scope>) -> Result<(), Error> {
        check_group_name(self.group)?;
        (scope.router.catalog().cluster()).check_protocol(QUEUE_VERBS_PROTOCOL)?;
        let (change, detail) = match self.to {
            RocketMqSetting::Settings(new) => (
                RocketMqChange::Settings(new),
                format!("fifo={} retries={}", new.is_fifo, new.retries_max),
            ),
            RocketMqSetting::Mode { topic, is_pulled } => (
                RocketMqChange::Mode {
                    topic: topic.id,
                    is_pulled,
                },
                format!("topic={} pull={is_pulled}", topic.name),
            ),
        };
        let call = ChangeRocketMqGroup {
            group: self.group.into(),
            change,
            user: scope.principal().name,
        };
        let changed = scope.router.ask(LaneId::CATALOG, call).await;
        scope.audit_change("group.configure", self.group, detail, &changed);
        changed
    }
}
