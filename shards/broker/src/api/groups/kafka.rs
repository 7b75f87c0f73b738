//! The members of Kafka groups. They assign partitions among themselves, so the right to a topic is checked
//! only when they fetch or commit.

use std::rc::Rc;
use std::sync::Arc;

use futures_lite::future::or;
use millrace_model::acl::AclOperation;
use millrace_runtime::pace;
use millrace_state::kafka_groups::{Caller, Join, Joined, MEMBERS_MAX, Refusal, Sync, Synced};
use millrace_state::offsets::check_group_name;
use millrace_state::{Error, Outcome};

use super::coordinator::send;
use super::error::MemberError;
use crate::api::access::{Access, Names, Need};
use crate::api::request::Request;
use crate::api::scope::Scope;
use crate::services::groups as service;
use crate::services::groups::{join_kafka_group, sync_kafka_group};

/// Waits for the group's next generation, or until the caller hangs up.
pub struct JoinKafkaGroup {
    pub group: Arc<str>,
    pub join: Join,
}

impl Request for JoinKafkaGroup {
    const ACCESS: Access = Access::needs(&[Need::group(AclOperation::Read)]);
    type Reply = Joined;
    type Error = MemberError;

    fn names(&self) -> Names<'_> {
        Names::group(&self.group)
    }

    async fn run(self, scope: &Rc<Scope>) -> Result<Self::Reply, MemberError> {
        check_group_name(&self.group)?;
        let joined = join_kafka_group(
            &scope.router,
            self.group.clone(),
            self.join,
            scope.principal().name,
            scope.routing,
        );
        Ok(wait_for_group(scope, &self.group, joined).await??)
    }
}

/// Waits for the member's assignment, or until the caller hangs up.
pub struct SyncKafkaGroup {
    pub group: Arc<str>,
    pub sync: Sync,
}

impl Request for SyncKafkaGroup {
    const ACCESS: Access = Access::needs(&[Need::group(AclOperation::Read)]);
    type Reply = Synced;
    type Error = MemberError;

    fn names(&self) -> Names<'_> {
        Names::group(&self.group)
    }

    async fn run(self, scope: &Rc<Scope>) -> Result<Self::Reply, MemberError> {
        check_group_name(&self.group)?;
        let synced = sync_kafka_group(
            &scope.router,
            self.group.clone(),
            self.sync,
            scope.principal().name,
            scope.routing,
        );
        Ok(wait_for_group(scope, &self.group, synced).await??)
    }
}

/// It fails as soon as the caller hangs up, or loses its right to the group.
async fn wait_for_group<T>(
    scope: &Scope,
    group: &str,
    work: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    let access = (JoinKafkaGroup::ACCESS, Names::group(group));
    scope
        .while_allowed(access, or(work, fail_on_hangup(scope)))
        .await?
}

async fn fail_on_hangup<T>(scope: &Scope) -> Result<T, Error> {
    scope.hangup().await;
    let outcome = Outcome::Unknown;
    Err(Error::ShuttingDown { outcome })
}

/// Keeps a member in its group.
pub struct KafkaHeartbeat<'a> {
    pub group: &'a str,
    pub member: Caller,
}

impl Request for KafkaHeartbeat<'_> {
    const ACCESS: Access = Access::needs(&[Need::group(AclOperation::Read)]);
    type Reply = ();
    type Error = MemberError;

    fn names(&self) -> Names<'_> {
        Names::group(self.group)
    }

    async fn run(self, scope: &Rc<Scope>) -> Result<Self::Reply, MemberError> {
        check_group_name(self.group)?;
        let call = service::KafkaHeartbeat {
            group: self.group.into(),
            caller: self.member,
        };
        Ok(send(scope, self.group, call).await??)
    }
}

/// Removes members, and gives a result for each.
pub struct LeaveKafkaGroup<'a> {
    pub group: &'a str,
    pub members: Vec<Caller>,
}

impl Request for LeaveKafkaGroup<'_> {
    const ACCESS: Access = Access::needs(&[Need::group(AclOperation::Read)]);
    type Reply = Vec<Result<(), Refusal>>;
    type Error = Error;

    fn names(&self) -> Names<'_> {
        Names::group(self.group)
    }

    async fn run(self, scope: &Rc<Scope>) -> Result<Self::Reply, Error> {
        check_group_name(self.group)?;
        let (mut members, mut results) = (self.members.into_iter(), Vec::new());
        loop {
            // A request may name far more members than a group can have.
            let callers = members.by_ref().take(MEMBERS_MAX).collect();
            let call = service::KafkaLeave {
                group: self.group.into(),
                callers,
            };
            results.extend(send(scope, self.group, call).await?);
            if members.len() == 0 {
                return Ok(results);
            }
            pace().await;
        }
    }
}
