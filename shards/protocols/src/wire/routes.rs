//! What Wire v2 clients are told about nodes: where a lane is served, and where to go instead.

use millrace_broker::api::{FindGroupCoordinator, FindTransactionCoordinator, Routes};
use millrace_state::cluster::Address;
use millrace_state::{Error, LaneId, NodeId, Outcome};
use millrace_wire::v2::{Command, Fields, OkWriter, TypedError};

use super::Call;
use super::errors::Refusal;
use crate::connection::Step;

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

pub(super) fn find_coordinator(call: &Call, fields: Fields<'_, '_>) -> Result<Step, Refusal> {
    let (is_transaction, key) = match fields.required_bytes("transactional_id") {
        Ok(id) => (true, id),
        Err(_) => (false, fields.required_bytes("group")?),
    };
    let key = String::from_utf8_lossy(key).into_owned();
    Ok(Step::Query(call.run(async move |call| {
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
    })))
}

pub(super) fn no_coordinator() -> TypedError {
    TypedError::new("coordinator_not_available").with_outcome(Outcome::NotAccepted)
}

impl Call {
    /// The error to send. A request that only a lane's leader serves is told where that is.
    pub(super) fn typed(&self, refusal: impl Into<Refusal>) -> TypedError {
        let routes = || self.session.caller.routes();
        match refusal.into() {
            Refusal::Rule(error @ Error::NotLeader { lane, outcome }) => {
                redirect(&routes(), self.command, lane, outcome)
                    .unwrap_or_else(|| Refusal::from(error).typed(self.command))
            }
            // It may have been added since this node's catalog.
            Refusal::Rule(Error::PartitionNotFound { .. }) if routes().may_lag() => {
                Refusal::from(Error::NotReady).typed(self.command)
            }
            refusal => refusal.typed(self.command),
        }
    }
}

fn redirect(
    routes: &Routes,
    command: Command,
    lane: LaneId,
    outcome: Outcome,
) -> Option<TypedError> {
    // The routes may still name this node, which must not send the client to itself.
    let leader = routes.leader(lane).filter(|info| info.id != routes.own());
    let to_coordinator = || {
        leader.map_or_else(no_coordinator, |info| {
            let error = TypedError::new("NOT_COORDINATOR").with("host", &info.wire.host);
            error.with("port", info.wire.port)
        })
    };
    match command {
        Command::CONSUME
        | Command::STREAM
        | Command::BROWSE_MESSAGES
        | Command::FETCH_RECORDS
        | Command::CHECK_EPOCH => Some(leader.map_or_else(
            || TypedError::new("leader_not_found"),
            |info| TypedError::new("NOT_LEADER").with("leader", &info.wire),
        )),
        Command::SYNC_GROUP
        | Command::HEARTBEAT
        | Command::FETCH_OFFSET
        | Command::GROUP_STATUS
        | Command::DESCRIBE_GROUP => Some(to_coordinator()),
        // A redirect would say that nothing was stored.
        Command::REGISTER_GROUP
        | Command::JOIN_GROUP
        | Command::LEAVE_GROUP
        | Command::COMMIT_OFFSET
        | Command::BATCH_COMMIT
        | Command::RESET_GROUP
        | Command::SET_GROUP_FILTER
        | Command::DELETE_GROUP => (outcome == Outcome::NotAccepted).then(to_coordinator),
        _ => None,
    }
}
