//! What Wire v2 clients are told about nodes: their names, their addresses, and FIND_COORDINATOR.

use millrace_broker::api::{FindGroupCoordinator, FindTransactionCoordinator, Routes};
use millrace_state::cluster::{Address, Listener};
use millrace_state::{LaneId, NodeId};
use millrace_wire::v2::{Fields, OkWriter};

use super::call::{Call, Handled, lacks_listener, no_coordinator};

/// What clients call a node.
pub(super) fn name(routes: &Routes, node: NodeId) -> String {
    match routes.is_clustered() {
        true => node.to_string(),
        false => "standalone".into(),
    }
}

/// The leader's address. A lane without one gets this node's, which holds writes until there is.
/// So does one whose leader lacks the listener, and this node forwards its writes.
pub(super) fn address<'a>(routes: &'a Routes, lane: LaneId, listener: &'a Listener) -> &'a Address {
    let leader = routes.leader_id(lane);
    (leader.and_then(|node| routes.address(node, listener))).unwrap_or(&listener.address)
}

/// Adds the addresses of the members that have the listener, the live ones first. A single node
/// lists none.
pub(super) fn write_nodes(line: &mut OkWriter<'_>, routes: &Routes, listener: &Listener) {
    let mut members = routes.members();
    members.retain(|_| routes.is_clustered());
    members.sort_by_key(|info| !routes.is_live(info.id));
    let addresses = members
        .iter()
        .filter_map(|info| routes.address(info.id, listener));
    line.field(
        "nodes",
        Vec::from_iter(addresses.map(Address::to_string)).join(","),
    );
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
        let (routes, listener) = (caller.routes(), &call.session.listener);
        let address = (routes.address(node.id, listener))
            .ok_or_else(|| lacks_listener(no_coordinator(), node.id, listener))?;
        Ok(call.line(|line| {
            line.field("coordinator_id", name(&routes, node.id));
            line.field("coordinator_type", kind);
            line.field("host", &address.host)
                .field("port", address.port);
        }))
    })
}
