//! Telling the cluster of the `[[listeners]]` in this node's configuration.

use std::rc::Rc;
use std::sync::Arc;

use millrace_replication::Responder;
use millrace_replication::cluster::Op;
use millrace_state::catalog::CatalogEntry;
use millrace_state::cluster::{LISTENERS_PROTOCOL, Listener};
use millrace_state::{Catalog, LaneId, NodeId};
use serde::{Deserialize, Serialize};

use super::controller::{Controller, RETRY_PAUSE, commit};
use crate::routing::{Call, Router};

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct RegisterListeners(NodeId, Arc<[Listener]>);

impl Call for RegisterListeners {
    const OP: Op = Op(165);
    const IS_FOR_CATALOG: bool = true;
    type Reply = ();

    fn serve(self, router: &Rc<Router>, _: LaneId, responder: Responder<()>) {
        let Self(node, listeners) = self;
        Controller::serve(router, responder, async move |controller| {
            let _guard = controller.cluster_lock.lock().await;
            let replica = controller.settled().await?;
            if replica.state().listeners(node) != &*listeners {
                let count = listeners.len();
                commit(&replica, &CatalogEntry::Listeners(node, listeners)).await?;
                tracing::info!(%node, count, "a node's listeners changed");
            }
            Ok(())
        });
    }
}

/// Whether `catalog` could hold this node's listeners as they are now, and does not.
pub fn are_listeners_unregistered(router: &Router, catalog: &Catalog) -> bool {
    let (node, cluster) = (router.context.node, catalog.cluster());
    router.context.is_clustered()
        && cluster.nodes.contains_key(&node)
        && cluster.protocol() >= LISTENERS_PROTOCOL
        && catalog.listeners(node) != router.options.listeners
}

/// Runs on shard 0 until it stops. Once is not enough: a node that is removed and added again has lost
/// its entry, and a call of its last run may land late.
pub async fn register_listeners(router: Rc<Router>) {
    let (node, own) = (router.context.node, &router.options.listeners);
    let mut should_warn = !own.is_empty();
    while !router.context.is_stopping.get() {
        let catalog = router.catalog();
        let (is_current, is_due) = (
            !catalog.may_lag,
            are_listeners_unregistered(&router, &catalog),
        );
        let held_back = catalog.cluster().check_protocol(LISTENERS_PROTOCOL).err();
        drop(catalog);
        if is_current && is_due {
            let call = RegisterListeners(node, own.as_slice().into());
            if let Err(error) = router.ask(LaneId::CATALOG, call).await {
                tracing::debug!(%error, "cannot register the listeners yet");
            }
        } else if let Some(error) = held_back.filter(|_| is_current && should_warn) {
            should_warn = false;
            tracing::warn!(%error, "other nodes cannot send clients to this node's [[listeners]] yet");
        }
        router.host.sleep(RETRY_PAUSE).await;
    }
}
