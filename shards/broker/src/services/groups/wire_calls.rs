//! The calls of Wire v2 members. Commits are in `offsets`.

use std::rc::Rc;

use millrace_replication::Responder;
use millrace_replication::cluster::Op;
use millrace_state::Error;
use millrace_state::access::Subject;
use millrace_state::filter::Filter;
use millrace_state::groups::Subscription;
use serde::{Deserialize, Serialize};

use super::feature::Groups;
use super::steps::serve_after;
use super::wire::{Claim, Membership};
use crate::routing::LaneCall;

/// What every call of a member has.
#[derive(Clone, Serialize, Deserialize)]
pub struct MemberCall {
    pub group: String,
    pub claim: Claim,
    /// `None` while authentication is off.
    pub user: Option<Subject>,
}

impl MemberCall {
    fn authorize(&self, groups: &Groups) -> Result<(), Error> {
        groups.wire.authorize(&self.group, self.user.as_ref())
    }
}

/// Creates a group, or makes one that has no members read other topics.
#[derive(Clone, Serialize, Deserialize)]
pub struct RegisterGroup {
    pub group: String,
    pub subscription: Subscription,
    /// `None` while authentication is off.
    pub user: Option<Subject>,
}

impl LaneCall for RegisterGroup {
    const OP: Op = Op(56);
    type Feature = Groups;
    type Reply = ();

    fn serve(self, groups: &Rc<Groups>, responder: Responder<Self::Reply>) {
        groups.lane.step(responder, || {
            let user = self.user.as_ref();
            groups.wire.authorize(&self.group, user)?;
            groups.wire.register(&self.group, self.subscription, user)
        });
    }
}

/// Adds a member, or resumes one.
#[derive(Clone, Serialize, Deserialize)]
pub struct JoinGroup {
    pub member: MemberCall,
    pub filter: Option<Filter>,
}

impl LaneCall for JoinGroup {
    const OP: Op = Op(57);
    const IS_REPEATABLE: bool = false;
    type Feature = Groups;
    type Reply = Membership;

    fn serve(self, groups: &Rc<Groups>, responder: Responder<Self::Reply>) {
        if let Some(ended) = groups.deletions.end_of(&self.member.group) {
            return serve_after(ended, self, groups, responder);
        }
        groups.lane.step(responder, || {
            self.member.authorize(groups)?;
            let MemberCall { group, claim, user } = &self.member;
            groups
                .wire
                .join(group, claim, self.filter.as_ref(), user.as_ref())
        });
    }
}

/// Counts as a heartbeat, and gives the member's assignment.
#[derive(Clone, Serialize, Deserialize)]
pub struct SyncGroup(pub MemberCall);

impl LaneCall for SyncGroup {
    const OP: Op = Op(58);
    type Feature = Groups;
    type Reply = Membership;

    fn serve(self, groups: &Rc<Groups>, responder: Responder<Self::Reply>) {
        groups.lane.step(responder, || {
            self.0.authorize(groups)?;
            let member = groups.wire.check_claim(&self.0.group, &self.0.claim)?;
            Ok(member.membership(true))
        });
    }
}

/// Gives the group's generation.
#[derive(Clone, Serialize, Deserialize)]
pub struct Heartbeat(pub MemberCall);

impl LaneCall for Heartbeat {
    const OP: Op = Op(59);
    type Feature = Groups;
    type Reply = u64;

    fn serve(self, groups: &Rc<Groups>, responder: Responder<Self::Reply>) {
        groups.lane.step(responder, || {
            self.0.authorize(groups)?;
            let member = groups.wire.check_claim(&self.0.group, &self.0.claim)?;
            Ok(member.group.generation())
        });
    }
}

/// Gives the member's partitions to the others.
#[derive(Clone, Serialize, Deserialize)]
pub struct LeaveGroup(pub MemberCall);

impl LaneCall for LeaveGroup {
    const OP: Op = Op(60);
    const IS_REPEATABLE: bool = false;
    type Feature = Groups;
    type Reply = ();

    fn serve(self, groups: &Rc<Groups>, responder: Responder<Self::Reply>) {
        groups.lane.step(responder, || {
            self.0.authorize(groups)?;
            groups.wire.leave(&self.0.group, &self.0.claim)
        });
    }
}

/// Refuses a user who may not read every topic of the group. It changes and waits for nothing.
#[derive(Clone, Serialize, Deserialize)]
pub struct AuthorizeMember {
    pub group: String,
    pub user: Option<Subject>,
}

impl LaneCall for AuthorizeMember {
    const OP: Op = Op(76);
    type Feature = Groups;
    type Reply = ();

    fn serve(self, groups: &Rc<Groups>, responder: Responder<()>) {
        let authorized = groups
            .lane
            .check_running()
            .and_then(|()| groups.wire.authorize(&self.group, self.user.as_ref()));
        responder.send(authorized);
    }
}
