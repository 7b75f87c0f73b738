//! Forced recovery of a stopped node, from its configuration.

use std::error::Error;

use millrace_shards::Recovery;

use crate::Config;
use crate::host::Host;
use crate::plan::Plan;

/// Says what going on with only `survivors` keeps of a stopped node's store, and if `is_forced`
/// prepares the store for that. No survivors means this node alone. It blocks.
pub fn recover(
    config: &Config,
    survivors: &[u32],
    is_forced: bool,
) -> Result<Recovery, Box<dyn Error + Send + Sync>> {
    let plan = Plan::new(config, &Host::prepare()?)?;
    let mut options = plan.options;
    // Nothing listens, so there is no port to advertise.
    options.cluster = plan.cluster.map(|cluster| cluster.options(0));
    let roots = (config.metadata_dir(), config.data_dir());
    Ok(millrace_shards::recover_stopped(
        options, roots, survivors, is_forced,
    )?)
}
