//! A shard's own periodic work.

use std::rc::Rc;
use std::time::Duration;

use millrace_replication::replica::TICK;
use millrace_state::NodeId;

use crate::lane::Lane;
use crate::routing::Router;
use crate::services::catalog::Gossip;

/// Sends the changes in this shard's replicas to shard 0, for the node's status.
pub async fn send_reports(router: Rc<Router>) {
    loop {
        router.context.reported.take().await;
        let reports = router.context.reports.take();
        let noted = router
            .context
            .mesh
            .call(0, |gossip: &Rc<Gossip>, responder| {
                gossip.note(reports);
                responder.send(Ok(()));
            });
        drop(noted.await);
    }
}

/// Names each other node that has run out of space since `known` was last brought up to date.
fn log_full_nodes(router: &Router, known: &mut Vec<NodeId>) {
    let cluster_status = router.cluster_status();
    let others = cluster_status.statuses().map(|status| status.info.id);
    let full = Vec::from_iter(
        others.filter(|id| *id != router.context.node && cluster_status.is_full(*id)),
    );
    for node in full.iter().filter(|node| !known.contains(node)) {
        tracing::warn!(%node, "node is out of space");
    }
    *known = full;
}

/// Times out what waits for a lane or a peer, and lets other lanes use the space and the memory that
/// these have freed.
pub async fn run_periodic_checks(router: Rc<Router>) {
    let period = if router.context.is_clustered() {
        TICK
    } else {
        Duration::from_secs(1)
    };
    let mut full_nodes = Vec::new();
    loop {
        router.context.expire_calls();
        router.review_rights();
        for local_lane in router.local_lanes() {
            local_lane.appends.review();
            local_lane
                .feature::<Lane>()
                .inspect(|lane| lane.review_memory());
            if router.options.store_bytes_max.is_some()
                && let Some(lane) = local_lane.feature::<Lane>()
            {
                router
                    .context
                    .usage
                    .set_lane_bytes(lane.id, lane.log().claimed_bytes());
            }
        }
        if router.index == 0 {
            log_full_nodes(&router, &mut full_nodes);
        }
        router.host.sleep(period).await;
    }
}
