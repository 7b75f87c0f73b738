//! Runs a forced recovery on a store that no broker is using.

use std::path::Path;

use millrace_replication::Options;
use millrace_replication::cluster::{Recovery, recover};
use millrace_replication::replica::ReplicaError;
use millrace_state::NodeId;

use super::stopped::{OfflineError, StoppedStore, offline_setup};

/// Why a forced recovery did not begin, or did not finish. It can be run again.
#[derive(Debug, thiserror::Error)]
pub enum RecoverError {
    #[error("the configuration has no [cluster] section")]
    NoCluster,
    #[error("the survivors must include this node, {0}")]
    OwnNodeMissing(NodeId),
    #[error("node {0} is not a member of this store's cluster")]
    NotMember(NodeId),
    #[error(transparent)]
    Offline(#[from] OfflineError),
    #[error(transparent)]
    Replica(#[from] ReplicaError),
}

/// Locks the store in `(metadata_dir, data_dir)`, and runs [`recover`] on the calling thread.
/// No survivors means this node alone.
pub fn recover_stopped(
    options: Options,
    (metadata_dir, data_dir): (&Path, &Path),
    survivors: &[u32],
    is_forced: bool,
) -> Result<Recovery, RecoverError> {
    let own = options
        .cluster
        .as_ref()
        .ok_or(RecoverError::NoCluster)?
        .node_id;
    let mut survivors = Vec::from_iter(survivors.iter().copied().map(NodeId));
    survivors.extend(survivors.is_empty().then_some(own));
    survivors.sort();
    survivors.dedup();
    if !survivors.contains(&own) {
        return Err(RecoverError::OwnNodeMissing(own));
    }
    let stopped = StoppedStore::open(metadata_dir, data_dir)?;
    // A mistyped id would write off a live node.
    let members = &stopped.catalog.cluster().nodes;
    if let Some(unknown) = survivors.iter().find(|node| !members.contains_key(node)) {
        return Err(RecoverError::NotMember(*unknown));
    }
    Ok(stopped.executor.run(async {
        let setup = offline_setup(options, stopped.store.layout(), stopped.disk.clone());
        recover(&setup, &survivors, is_forced).await
    })?)
}
