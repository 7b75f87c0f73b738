//! Work on the store of a stopped node, from its configuration.

use std::error::Error;
use std::io::Read;

use millrace_shards::{BackupContents, Options, Recovery};

use crate::config::Config;
use crate::host::Host;
use crate::plan::Plan;

type Cause = Box<dyn Error + Send + Sync>;

/// Says what going on with only `survivors` keeps of a stopped node's store, and if `is_forced`
/// prepares the store for that. No survivors means this node alone. It blocks.
pub fn recover(config: &Config, survivors: &[u32], is_forced: bool) -> Result<Recovery, Cause> {
    let roots = (config.metadata_dir(), config.data_dir());
    Ok(millrace_shards::recover_stopped(
        options(config)?,
        roots,
        survivors,
        is_forced,
    )?)
}

/// Makes a new store of the bytes of a [backup](crate::client::Client::backup), in the two
/// directories of `config`, which must be empty or absent. It blocks.
pub fn restore(config: &Config, mut backup: impl Read) -> Result<BackupContents, Cause> {
    let roots = (config.metadata_dir(), config.data_dir());
    Ok(millrace_shards::restore(
        options(config)?,
        roots,
        &mut backup,
    )?)
}

fn options(config: &Config) -> Result<Options, Cause> {
    let plan = Plan::new(config, &Host::prepare()?)?;
    Ok(Options {
        // Nothing listens, so there is no port to advertise.
        cluster: plan.cluster.map(|cluster| cluster.options(0)),
        ..plan.options
    })
}
