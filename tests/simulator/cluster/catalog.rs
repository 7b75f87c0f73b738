//! When a node takes its catalog for current, and so judges rights and absent topics by it.

use std::rc::Rc;
use std::time::Duration;

use millrace_runtime::Host;
use millrace_runtime::sim::Crash;

use super::machine::Machine;
use super::{Cluster, RECOVERY_MAX, run_with};

const POLL: Duration = Duration::from_micros(200);

impl Cluster {
    /// Watches the members start, and gives the oldest catalog that any took for current.
    async fn oldest_current_version(&self) -> u64 {
        let (deadline, mut oldest) = (self.now() + RECOVERY_MAX, u64::MAX);
        loop {
            let mut is_over = true;
            for shards in self.members().iter().map(Machine::shards) {
                is_over &= !shards.is_empty();
                for catalog in shards.iter().map(|shard| shard.catalog()) {
                    match catalog.may_lag {
                        true => is_over = false,
                        false => oldest = oldest.min(catalog.version()),
                    }
                }
            }
            if is_over {
                return oldest;
            }
            assert!(self.now() < deadline, "some catalog never became current");
            self.process.sleep(POLL).await;
        }
    }
}

/// A log may not know that its last entries were committed, so a new leader applies them late.
#[test]
fn after_every_node_restarts_none_takes_a_catalog_without_the_last_change_for_current() {
    for seed in 0..12 {
        run_with(seed, None, async |cluster: Rc<Cluster>, _| {
            cluster.form().await;
            let shards = cluster.members().iter().flat_map(Machine::shards);
            let answered = shards.map(|shard| shard.catalog().version()).min().unwrap();
            (cluster.members().iter()).for_each(|machine| machine.crash(Crash::PowerLoss));
            cluster.members().iter().for_each(Machine::boot);
            let oldest = cluster.oldest_current_version().await;
            assert!(oldest >= answered, "seed {seed}: {oldest} of {answered}");
        });
    }
}
