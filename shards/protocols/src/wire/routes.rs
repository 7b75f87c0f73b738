//! What Wire v2 clients are told about nodes: their names, their addresses, and FIND_COORDINATOR.

use millrace_broker::api::{FindGroupCoordinator, FindTransactionCoordinator, Routes};
use millrace_state::cluster::Address;
use millrace_state::{LaneId, NodeId};
use millrace_wire::v2::{Fields, OkWriter};

use super::call::{Call, Handled, no_coordinator};

/// What clients call a node.
pub(super) fn name(routes: &Routes, node: NodeId) -> String {
    match routes.is_clustered() {
        true => node.to_string(),
        false => "standalone".into(),
    }
}

/// The leader's address. A lane without one gets this node's, which holds writes until there is.
pub(super) fn address<'a>(routes: &'a Routes, lane: LaneId, own: &'a Address) -> &'a Address {
    routes.leader(lane).map_or(own, |info| &info.wire)
}

/// Adds the members' addresses, the live ones first. A single node lists none.
pub(super) fn write_nodes(line: &mut OkWriter<'_>, routes: &Routes) {
    let mut members = routes.members();
    members.retain(|_| routes.is_clustered());
    members.sort_by_key(|info| !routes.is_live(info.id));
    let addresses = members.iter().map(|info| info.wire.to_string());
    line.field("nodes", Vec::from_iter(addresses).join(","));
}

pub(super) fn find_coordinator(call: &Call, fields: Fields<'_, '_>) -> Handled {
    let (is_transaction, key) = match fields.required_bytes("transactional_id") {
        Ok(id) => (true, id),
        Err(_) => (false, fields.required_bytes("group")?),
    };
    let key = String::from_utf8_lossy(key).into_owned();
    call.query(async move |call| {
        let caller = &call.session.caller;
        let (kind, found) = match is_transaction {
            true => (
                "transaction",
                caller.send(FindTransactionCoordinator { id: &key }).await?,
            ),
            false => (
                "group",
                caller.send(FindGroupCoordinator { group: &key }).await?,
            ),
        };
        let node = found.ok_or_else(no_coordinator)?;
        Ok(call.line(|line| {
            line.field("coordinator_id", name(&caller.routes(), node.id));
            line.field("coordinator_type", kind);
            line.field("host", &node.wire.host)
                .field("port", node.wire.port);
        }))
    })
}
