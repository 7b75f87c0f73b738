//! A Wire v2 group's filter. Its commits pass the records that the filter skips, so all its members
//! must have the same: the first to name one, as it joins or reads, fixes it.

use millrace_state::Error;
use millrace_state::entry::Change;
use millrace_state::filter::Filter;
use millrace_state::queues::QueueError;

use super::limits::GroupLimits;
use crate::lane::Lane;

/// The first protocol in which groups have filters.
pub const FILTERS_PROTOCOL: u16 = 3;

/// Refuses any filter but the group's, once that is fixed.
pub fn check_filter(lane: &Lane, group: &str, filter: &Filter) -> Result<(), Error> {
    match lane.proposed_state().groups().filter(group) {
        Some(own) if own != filter => {
            let filter = own.to_string();
            Err(QueueError::FilterConflict { filter }.into())
        }
        _ => Ok(()),
    }
}

/// Proposes the filter of a stored group, unless it has it or some node could not apply that.
pub fn store_filter(
    lane: &Lane,
    limits: &GroupLimits,
    user: Option<&str>,
    group: &str,
    filter: &Filter,
) -> Result<(), Error> {
    if lane.proposed_state().groups().filter(group) != Some(filter)
        && lane.context.catalog().cluster().protocol() >= FILTERS_PROTOCOL
    {
        let growth = lane.proposed_state().groups().filter_growth(group, filter);
        limits.make_room_for_wire_group(user, group, growth)?;
        let filter = filter.clone();
        lane.propose(Change::GroupFilter { group, filter }, Vec::new());
    }
    Ok(())
}
