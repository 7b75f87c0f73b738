//! A configuration fitted to its host: defaults filled in, addresses resolved, and every
//! combination that cannot work refused by key, before anything is bound or created.

use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use bytesize::ByteSize;
use millrace_runtime::Spin;
use millrace_shards::{LoginSettings, Options};
use tracing::warn;

use crate::config::{Cluster, Config, ConfigError};
use crate::host::Host;
use crate::listeners::ListenerPlan;

const SHARD_MEMORY_BYTES_DEFAULT: u64 = 256 << 20;
const MEMORY_BYTES_DEFAULT_MIN: u64 = 1 << 30;
/// Descriptors kept from clients, so that a crowd of them cannot stop the log opening a file.
const DESCRIPTORS_RESERVED: u64 = 192;
const DESCRIPTORS_RESERVED_PER_LANE: u64 = 128;
/// For links with other nodes, and for connections that have yet to authenticate as one.
const DESCRIPTORS_RESERVED_PER_CLUSTER_SHARD: u64 = 256;

#[derive(Debug)]
pub(crate) struct Plan {
    pub options: Options,
    pub listeners: ListenerPlan,
    pub logins: LoginSettings,
    /// `None` on a single node.
    pub cluster: Option<Cluster>,
}

impl Plan {
    pub fn new(config: &Config, host: &Host) -> Result<Self, ConfigError> {
        check_roots(config)?;
        let listeners = ListenerPlan::new(config)?;
        let takes_certificates = (listeners.certificates.iter()).any(|it| {
            it.settings()
                .is_some_and(|it| it.client_authority.is_some())
        });
        let (security, origins) = (&config.security, &config.origins);
        let logins = security.logins.load(origins, takes_certificates)?;
        let users = security.load_users(origins, security.logins.external(takes_certificates))?;
        Ok(Self {
            cluster: (listeners.internal.as_ref())
                .map(|internal| config.check_cluster(internal.address))
                .transpose()?,
            options: Options {
                users,
                ..fit_options(config, host)?
            },
            logins,
            listeners,
        })
    }
}

fn fit_options(config: &Config, host: &Host) -> Result<Options, ConfigError> {
    let mut options = config.options.clone();
    options.cores = config.cores.clone().unwrap_or_else(|| host.default_cores());
    if let Some(core) = options.cores.iter().find(|core| !host.cores.contains(core)) {
        let problem = format!(
            "core {core} is not among the cores this process may use, {:?}; choose from those, \
             or widen its CPU affinity or cpuset",
            host.cores
        );
        return Err(config.refuse("runtime.cores", problem));
    }
    for core in &host.cores {
        let shards = options
            .cores
            .iter()
            .filter(|&listed| listed == core)
            .count();
        if shards > 1 {
            warn!(
                core,
                shards, "runtime.cores lists a core more than once; its shards will compete"
            );
        }
    }

    if let Some(bytes) = config.record_bytes_max {
        (options.record_bytes_max, options.topic_record_bytes_max) = (bytes, bytes);
    }

    if let Some(quota) = host.cpu_quota.filter(|quota| *quota < options.cores.len()) {
        if options.cores.len() > 1 {
            warn!(
                quota,
                "runtime.cores has more shards than the CPU quota has cores; they will stall"
            );
        }
        // Polling would use the quota up, and the shard would then wait out the rest of each period.
        if options.spin == Spin::Auto {
            options.spin = Spin::For(Duration::ZERO);
        }
    }

    let shards = options.cores.len() as u64;
    // A quarter is left for the kernel's socket buffers, which a cgroup counts too.
    options.memory_bytes = config.memory_bytes.unwrap_or_else(|| {
        (shards * SHARD_MEMORY_BYTES_DEFAULT)
            .max(MEMORY_BYTES_DEFAULT_MIN)
            .min(host.memory_bytes / 4 * 3)
    });
    let (memory, available) = (ByteSize(options.memory_bytes), ByteSize(host.memory_bytes));
    if options.memory_bytes < options.memory_bytes_min() {
        let origin = match config.memory_bytes {
            Some(_) => String::new(),
            None => format!(" (the default, where RAM and cgroup allow {available})"),
        };
        let problem = format!(
            "{memory}{origin} is too little for {shards} shard(s), which need {}MiB; raise it, \
             or lower runtime.cores, store.lanes or broker.max_record_size",
            options.memory_bytes_min().div_ceil(1 << 20)
        );
        return Err(config.refuse("broker.memory", problem));
    }
    options.flush_bytes_max =
        (config.flush_bytes_max).unwrap_or_else(|| options.flush_bytes_default());
    if memory > available {
        warn!(%memory, %available, "broker.memory is more than RAM and cgroup allow; the kernel may kill the broker");
    }

    if let Some(bytes) = options
        .store_bytes_max
        .filter(|&bytes| bytes < options.store_bytes_min())
    {
        let problem = format!(
            "{} is too little for these lanes and segments, which need {}MiB; raise it, or \
             lower store.segment_size or store.max_flush_size",
            ByteSize(bytes),
            options.store_bytes_min().div_ceil(1 << 20)
        );
        return Err(config.refuse("store.max_size", problem));
    }

    let (mut lanes, mut reserved) = (shards.max(options.lanes_min.into()), DESCRIPTORS_RESERVED);
    if config.cluster_listen()?.is_some() {
        // A node also holds copies of the lanes that others lead.
        lanes = lanes.max(shards * u64::from(config.cluster.replication_factor()));
        reserved += shards * DESCRIPTORS_RESERVED_PER_CLUSTER_SHARD;
    }
    // Each shard has a duplicate of each listener.
    reserved += shards * config.listeners.len() as u64;
    reserved += lanes * DESCRIPTORS_RESERVED_PER_LANE;
    let room = host
        .descriptors
        .saturating_sub(reserved)
        .max(host.descriptors / 4);
    if room < options.connections_max as u64 {
        warn!(
            descriptors = host.descriptors,
            connections = room,
            "broker.max_connections is lowered to fit the descriptor limit; raise `ulimit -n`"
        );
        options.connections_max = room as usize;
    }
    Ok(options)
}

fn check_roots(config: &Config) -> Result<(), ConfigError> {
    let real = |key, path: &Path| {
        real_path(path, 0).map_err(|error| config.refuse(key, format!("{path:?}: {error}")))
    };
    let metadata = real("broker.metadata_dir", config.metadata_dir())?;
    let data = real("store.data_dir", config.data_dir())?;
    if data.starts_with(&metadata) || metadata.starts_with(&data) {
        let problem = format!(
            "{data:?} overlaps broker.metadata_dir, {metadata:?}; use two directories, neither \
             inside the other"
        );
        return Err(config.refuse("store.data_dir", problem));
    }
    Ok(())
}

/// Like `canonicalize`, for a path whose end, or whose link's target, may not exist yet.
fn real_path(path: &Path, links_followed: u32) -> std::io::Result<PathBuf> {
    if links_followed > 40 {
        return Err(rustix::io::Errno::LOOP.into());
    }
    let mut real = PathBuf::new();
    for component in std::path::absolute(path)?.components() {
        if component == Component::ParentDir {
            real.pop();
        } else if let Ok(target) = real.join(component).read_link() {
            real = real_path(&real.join(target), links_followed + 1)?;
        } else {
            real.push(component);
        }
    }
    Ok(real)
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;

    fn plan(text: &str, cores: &[usize], memory_bytes: u64) -> Result<Plan, String> {
        let host = Host {
            cores: cores.to_vec(),
            cpu_quota: None,
            current_core: 0,
            memory_bytes,
            descriptors: 1024,
        };
        Plan::new(&text.parse().unwrap(), &host).map_err(|error| error.to_string())
    }

    #[test]
    fn defaults_come_from_the_allowed_cores_memory_and_descriptors() {
        let options = plan("", &[2, 5], 64 * GIB).unwrap().options;
        assert_eq!((options.cores, options.memory_bytes), (vec![2, 5], GIB));
        assert_eq!(options.connections_max, 1024 - 192 - 2 * 128);
        let eight: Vec<_> = (0..8).collect();
        assert_eq!(
            plan("", &eight, 64 * GIB).unwrap().options.memory_bytes,
            2 * GIB
        );
        assert_eq!(
            plan("", &[0], GIB).unwrap().options.memory_bytes,
            GIB / 4 * 3
        );
        assert!(
            plan("", &eight, 8 << 20)
                .unwrap_err()
                .contains("cgroup allow 8.0 MiB")
        );
    }

    #[test]
    fn listeners_clash_only_where_their_addresses_meet() {
        let with = |health: &str, metrics: &str| {
            let text =
                format!("[observability]\nhealth_listen='{health}'\nmetrics_listen='{metrics}'");
            plan(&text, &[0], 4 * GIB).is_ok()
        };
        assert!(with("127.0.0.1:0", "127.0.0.1:0"));
        assert!(with("127.0.0.1:1", "127.0.0.2:1"));
        assert!(with("0.0.0.0:1", "[::1]:1"));
        assert!(!with("127.0.0.1:1", "0.0.0.0:1"));
        assert!(!with("[::]:1", "127.0.0.1:1"));
        assert!(!with("localhost:1", "127.0.0.1:1"));
    }

    #[test]
    fn nested_roots_are_found_through_links_and_dots() {
        let dir = tempfile::tempdir().unwrap();
        std::os::unix::fs::symlink("unmade", dir.path().join("link")).unwrap();
        std::os::unix::fs::symlink("loop", dir.path().join("loop")).unwrap();
        let with = |metadata: &str, data: &str| {
            let (metadata, data) = (dir.path().join(metadata), dir.path().join(data));
            let text = format!("broker.metadata_dir={metadata:?}\nstore.data_dir={data:?}");
            plan(&text, &[0], 4 * GIB).err().unwrap_or_default()
        };
        assert_eq!(with("log", "log2"), "");
        for (metadata, data) in [
            ("a", "a"),
            ("a/b", "a"),
            ("a", "b/../a/./c"),
            ("unmade", "link/log"),
        ] {
            assert!(
                with(metadata, data).contains("overlaps"),
                "{metadata} {data}"
            );
        }
        assert!(with("a", "loop/log").contains("symbolic links"));
    }
}
