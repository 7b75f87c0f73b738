//! A changed `cluster.replication_factor`. It takes effect once every node runs with the same new
//! value, so that neither a rolling restart nor one node's mistake moves any copy.

use std::rc::Rc;
use std::time::Duration;

use millrace_replication::Responder;
use millrace_replication::cluster::{Channel, Op, Traffic, encode};
use millrace_state::cluster::{Cluster, ClusterChange, NodeState};
use millrace_state::{Error, LaneId};
use serde::{Deserialize, Serialize};

use super::cluster::change_cluster;
use crate::lane::Principal;
use crate::routing::{Call, Router};

/// The first in which nodes know [`ConfiguredFactor`].
const PROTOCOL: u16 = 3;
const PAUSE: Duration = Duration::from_secs(1);

/// Asks one node, whether or not it leads anything, what its configuration says.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct ConfiguredFactor;

impl Call for ConfiguredFactor {
    const OP: Op = Op(36);
    type Reply = Option<u8>;

    fn serve(self, router: &Rc<Router>, _: LaneId, responder: Responder<Option<u8>>) {
        responder.send(Ok(configured_factor(router)));
    }
}

fn configured_factor(router: &Router) -> Option<u8> {
    router.options.cluster.as_ref()?.replication_factor
}

/// Runs on shard 0 until the cluster has the factor that this node was started with.
pub async fn apply_replication_factor(router: Rc<Router>) {
    let Some(configured) = configured_factor(&router) else {
        return;
    };
    let mut is_logged = false;
    while !router.context.is_stopping.get() {
        let catalog = router.catalog();
        let (cluster, is_current) = (catalog.cluster().clone(), !catalog.may_lag);
        drop(catalog);
        let in_effect = cluster.replication_factor;
        if is_current && in_effect == configured {
            return;
        }
        if is_current && in_effect != 0 {
            if !std::mem::replace(&mut is_logged, true) {
                tracing::warn!(
                    configured,
                    in_effect,
                    "cluster.replication_factor takes effect once every node runs with it"
                );
            }
            if let Err(error) = change_factor_if_agreed(&router, &cluster, configured).await {
                tracing::debug!(%error, "cannot change the replication factor yet");
            }
        }
        router.host.sleep(PAUSE).await;
    }
}

async fn change_factor_if_agreed(
    router: &Router,
    cluster: &Cluster,
    factor: u8,
) -> Result<(), Error> {
    cluster.check_protocol(PROTOCOL)?;
    let channel = Channel {
        group: LaneId::CATALOG,
        traffic: Traffic::Calls,
    };
    let staying = cluster.members(|state| state != NodeState::Leaving);
    for node in staying.filter(|node| *node != router.context.node) {
        let request = vec![encode(&ConfiguredFactor)];
        let asked = (router.context).call((node, channel), ConfiguredFactor::OP, request, PAUSE);
        let (theirs, _): (Option<u8>, _) = asked.await?;
        if theirs != Some(factor) {
            return Ok(());
        }
    }
    let change = ClusterChange::ReplicationFactor(factor);
    change_cluster(router, Principal::default(), change).await
}
