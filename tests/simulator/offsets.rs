//! Commits and reads of offsets, as a Kafka client that is no member of its group makes them.

use millrace_broker::routing::{Router, Routing};
use millrace_broker::services::groups::{CommitOffsets, Committer, FetchOffsets};
use millrace_state::kafka_groups::Caller;
use millrace_state::offsets::{Commit, Committed};
use millrace_state::{Error, PartitionId};

/// Stores `commits`, and deletes those of `cleared`.
pub async fn commit(
    router: &Router,
    group: &str,
    commits: Vec<Commit>,
    cleared: Vec<PartitionId>,
) -> Result<(), Error> {
    let committer = Committer::Kafka(Caller {
        generation: -1,
        ..Caller::default()
    });
    let call = CommitOffsets {
        group: group.into(),
        committer,
        user: None,
        commits,
        cleared,
    };
    let lane = router.catalog().coordinator(group);
    let verdict = router.send(lane, call, Routing::Redirect).await?;
    verdict.expect("the group has no members");
    Ok(())
}

/// The group's commit in one partition, or all its commits.
pub async fn fetch(
    router: &Router,
    group: &str,
    partition: Option<PartitionId>,
) -> Result<Vec<Committed>, Error> {
    let call = FetchOffsets {
        group: group.into(),
        partitions: partition.map(|id| [id].into()),
        with_pending: false,
    };
    let lane = router.catalog().coordinator(group);
    Ok(router.send(lane, call, Routing::Redirect).await?.committed)
}
