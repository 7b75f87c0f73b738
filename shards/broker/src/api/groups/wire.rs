//! The members of Wire v2 groups. The broker assigns their partitions, so each request needs the
//! right to read every topic of the group.

use std::rc::Rc;

use millrace_model::acl::{AclOperation, ResourceType};
use millrace_state::Error;
use millrace_state::filter::Filter;
use millrace_state::groups::Subscription;

use super::coordinator::send_as_reader;
use crate::api::access::{Access, Names, Need};
use crate::api::handles::{Read, TopicHandle};
use crate::api::request::Request;
use crate::api::scope::Scope;
use crate::services::groups as service;
use crate::services::groups::{Claim, MemberCall, Membership};

/// Creates a group, or makes one that has no members read other topics.
pub struct RegisterGroup<'a> {
    pub group: &'a str,
    /// The names of a list may come in any order, and more than once.
    pub subscription: Subscription,
}

impl Request for RegisterGroup<'_> {
    const ACCESS: Access = Access::needs(&[
        Need::group(AclOperation::Read),
        Need::some_topic(AclOperation::Read),
    ]);
    type Reply = Subscription;
    type Error = Error;

    fn names(&self) -> Names<'_> {
        Names::group(self.group)
    }

    async fn run(self, scope: &Rc<Scope>) -> Result<Self::Reply, Error> {
        let Self {
            group,
            mut subscription,
        } = self;
        for name in subscription.names() {
            TopicHandle::<Read>::open(scope, name.as_str().into())?;
        }
        // Otherwise the refusals of patterns would spell out the names of closed topics.
        if let Subscription::Pattern(pattern) = &subscription {
            let (resource, read) = (ResourceType::Topic, AclOperation::Read);
            if !scope
                .rights()
                .under(resource, subscription.prefix())
                .has(read)
            {
                return Err(scope.refuse(resource, read, pattern));
            }
        }
        if let Subscription::Topics(names) = &mut subscription {
            names.sort_unstable();
            names.dedup();
        }
        let call = service::RegisterGroup {
            group: group.to_owned(),
            subscription: subscription.clone(),
            user: scope.subject()?,
        };
        send_as_reader(scope, group, None, call).await?;
        Ok(subscription)
    }
}

/// Adds a member, unless the claim has a generation or names a live member.
pub struct JoinGroup<'a> {
    pub group: &'a str,
    pub claim: &'a Claim,
    /// It must be the group's, or becomes it.
    pub filter: Option<Filter>,
}

impl Request for JoinGroup<'_> {
    const ACCESS: Access = Access::needs(&[
        Need::group(AclOperation::Read),
        Need::some_topic(AclOperation::Read),
    ]);
    type Reply = Membership;
    type Error = Error;

    fn names(&self) -> Names<'_> {
        Names::group(self.group)
    }

    async fn run(self, scope: &Rc<Scope>) -> Result<Self::Reply, Error> {
        let Self {
            group,
            claim,
            filter,
        } = self;
        scope.check_filter(filter.as_ref())?;
        let member = member_call(scope, group, claim)?;
        let call = service::JoinGroup { member, filter };
        send_as_reader(scope, group, claim.topic.as_deref(), call).await
    }
}

/// Counts as a heartbeat, and gives the member's assignment.
pub struct SyncGroup<'a> {
    pub group: &'a str,
    pub claim: &'a Claim,
}

impl Request for SyncGroup<'_> {
    const ACCESS: Access = Access::needs(&[
        Need::group(AclOperation::Read),
        Need::some_topic(AclOperation::Read),
    ]);
    type Reply = Membership;
    type Error = Error;

    fn names(&self) -> Names<'_> {
        Names::group(self.group)
    }

    async fn run(self, scope: &Rc<Scope>) -> Result<Self::Reply, Error> {
        let Self { group, claim } = self;
        let call = service::SyncGroup(member_call(scope, group, claim)?);
        send_as_reader(scope, group, claim.topic.as_deref(), call).await
    }
}

/// Keeps a member in its group, and gives the group's generation.
pub struct Heartbeat<'a> {
    pub group: &'a str,
    pub claim: &'a Claim,
}

impl Request for Heartbeat<'_> {
    const ACCESS: Access = Access::needs(&[
        Need::group(AclOperation::Read),
        Need::some_topic(AclOperation::Read),
    ]);
    type Reply = u64;
    type Error = Error;

    fn names(&self) -> Names<'_> {
        Names::group(self.group)
    }

    async fn run(self, scope: &Rc<Scope>) -> Result<Self::Reply, Error> {
        let Self { group, claim } = self;
        let call = service::Heartbeat(member_call(scope, group, claim)?);
        send_as_reader(scope, group, claim.topic.as_deref(), call).await
    }
}

/// Gives a member's partitions to the others.
pub struct LeaveGroup<'a> {
    pub group: &'a str,
    pub claim: &'a Claim,
}

impl Request for LeaveGroup<'_> {
    const ACCESS: Access = Access::needs(&[
        Need::group(AclOperation::Read),
        Need::some_topic(AclOperation::Read),
    ]);
    type Reply = ();
    type Error = Error;

    fn names(&self) -> Names<'_> {
        Names::group(self.group)
    }

    async fn run(self, scope: &Rc<Scope>) -> Result<Self::Reply, Error> {
        let Self { group, claim } = self;
        let call = service::LeaveGroup(member_call(scope, group, claim)?);
        send_as_reader(scope, group, claim.topic.as_deref(), call).await
    }
}

fn member_call(scope: &Scope, group: &str, claim: &Claim) -> Result<MemberCall, Error> {
    Ok(MemberCall {
        group: group.to_owned(),
        claim: claim.clone(),
        user: scope.subject()?,
    })
}
