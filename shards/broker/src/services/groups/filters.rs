//! A Wire v2 group's filter. Its commits pass the records that the filter skips, so all its members
//! must have the same: the first to name one, as it joins or reads, fixes it.

use std::rc::Rc;

use millrace_replication::cluster::Op;
use millrace_replication::{Answer, Responder};
use millrace_state::entry::Change;
use millrace_state::filter::Filter;
use millrace_state::groups::MemberHash;
use millrace_state::queues::QueueError;
use millrace_state::{Error, LaneId, PartitionId};
use serde::{Deserialize, Serialize};

use crate::lane::Lane;
use crate::routing::{Call, Router};

/// The first protocol in which groups have filters.
pub const FILTERS_PROTOCOL: u16 = 3;

/// Checks the filter of a reader that may be a member, and gives the group's commit.
#[derive(Clone, Serialize, Deserialize)]
pub struct StartReading {
    pub group: String,
    pub partition: PartitionId,
    pub member: Option<MemberHash>,
    pub filter: Filter,
}

impl Call for StartReading {
    const OP: Op = Op(37);
    type Reply = Option<u64>;

    fn serve(self, shard: &Rc<Router>, lane: LaneId, responder: Responder<Self::Reply>) {
        shard.with_leader(lane, responder, |lane, responder| {
            lane.step(responder, || {
                let group = lane.proposed_state().groups().get(&self.group).cloned();
                // Nobody else can commit.
                if group.is_ok_and(|group| self.member.is_some_and(|it| group.has_member(it))) {
                    lane.check_group_filter(&self.group, &self.filter)?;
                    lane.store_group_filter(&self.group, &self.filter)?;
                }
                lane.stable_offset(&self.group, self.partition)
            });
        });
    }
}

impl Router {
    /// Replaces the filter of a Wire v2 group that has no members.
    pub fn set_group_filter(self: &Rc<Self>, group: &str, filter: Filter) -> Answer<()> {
        self.on_group(group, move |lane, group| {
            (lane.context.catalog().cluster()).check_protocol(FILTERS_PROTOCOL)?;
            lane.check_idle(group)?;
            lane.proposed_state().groups().get(group)?;
            lane.store_group_filter(group, &filter)
        })
    }
}

impl Lane {
    /// Refuses any filter but the group's, once that is fixed.
    pub fn check_group_filter(&self, group: &str, filter: &Filter) -> Result<(), Error> {
        match self.proposed_state().groups().filter(group) {
            Some(own) if own != filter => {
                let filter = own.to_string();
                Err(QueueError::FilterConflict { filter }.into())
            }
            _ => Ok(()),
        }
    }

    /// Proposes the filter of a stored group, unless it has it or some node could not apply that.
    pub fn store_group_filter(&self, group: &str, filter: &Filter) -> Result<(), Error> {
        if self.proposed_state().groups().filter(group) != Some(filter)
            && self.context.catalog().cluster().protocol() >= FILTERS_PROTOCOL
        {
            self.make_room(group, |proposed| {
                proposed.groups().check_filter_room(group, filter)
            })?;
            let filter = filter.clone();
            self.propose(Change::GroupFilter { group, filter }, Vec::new());
        }
        Ok(())
    }
}
