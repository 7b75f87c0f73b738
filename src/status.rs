//! The broker's health and metrics, as the HTTP server reports them. No shard touches this.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

use millrace_shards::{Admission, Handle, Health, Scraper};
use prometheus_client::encoding::text::{encode_eof, encode_registry};
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::info::Info;
use prometheus_client::registry::Registry;
use rustix::time::{ClockId, clock_gettime};

use crate::{http, logging};

/// How long a shard may take to answer before it counts as stuck.
const SHARD_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) struct Status {
    started: SystemTime,
    /// Set once recovery has ended.
    running: OnceLock<(Handle, Registry)>,
    stopping: AtomicBool,
}

impl Status {
    pub fn new() -> Self {
        Self {
            started: SystemTime::now(),
            running: OnceLock::new(),
            stopping: AtomicBool::new(false),
        }
    }

    pub fn set_running(&self, handle: Handle, registry: Registry) {
        self.running.get_or_init(|| (handle, registry));
    }

    pub fn set_stopping(&self) {
        self.stopping.store(true, Ordering::Relaxed);
    }

    /// The shards, or the reason why they cannot be asked.
    fn shards(&self) -> Result<&Handle, &'static str> {
        match self.running.get() {
            _ if self.stopping.load(Ordering::Relaxed) => Err("shutting down"),
            Some((handle, _)) => Ok(handle),
            None => Err("recovering the store"),
        }
    }

    fn health(&self) -> Health {
        match self.shards() {
            Ok(shards) => shards.health(SHARD_TIMEOUT),
            Err(reason) => Health {
                not_ready: vec![reason.into()],
                not_writable: Vec::new(),
            },
        }
    }

    /// The metrics that exist with or without shards, as of now.
    fn process_registry(&self) -> Registry {
        let mut registry = Registry::default();
        let version = Info::new([("version", env!("CARGO_PKG_VERSION"))]);
        registry.register("millrace_build", "The running release", version);
        let dropped = ConstCounter::new(logging::lines_dropped());
        registry.register(
            "millrace_log_lines_dropped",
            "Log lines lost to a full queue",
            dropped,
        );

        let cpu = Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap_or_default();
        let cpu = ConstCounter::new(cpu.as_secs_f64());
        registry.register("process_cpu_seconds", "User and system CPU time", cpu);
        let started = self
            .started
            .duration_since(SystemTime::UNIX_EPOCH)
            .unwrap_or_default();
        let started = ConstGauge::new(started.as_secs_f64());
        registry.register(
            "process_start_time_seconds",
            "When the broker started",
            started,
        );
        let descriptors = std::fs::read_dir("/proc/self/fd").map(|entries| entries.count() as u64);
        for (name, help, value) in [
            (
                "process_resident_memory_bytes",
                "Memory in use",
                resident_bytes(),
            ),
            ("process_open_fds", "Open descriptors", descriptors.ok()),
        ] {
            if let Some(value) = value {
                let gauge = Gauge::<u64, AtomicU64>::default();
                gauge.set(value);
                registry.register(name, help, gauge);
            }
        }
        registry
    }
}

impl http::Source for Status {
    fn not_ready(&self) -> Vec<String> {
        self.health().not_ready
    }

    fn not_writable(&self) -> Vec<String> {
        let Health {
            not_ready,
            mut not_writable,
        } = self.health();
        not_writable.retain(|reason| !not_ready.contains(reason));
        [not_ready, not_writable].concat()
    }

    fn admit(&self, scraper: Scraper) -> http::Admitting {
        match self.shards() {
            Ok(shards) => Box::pin(shards.admit_scraper(scraper)),
            Err(_) => Box::pin(std::future::ready(Some(Admission::WithoutNames))),
        }
    }

    fn metrics(&self, with_names: bool) -> Result<String, std::fmt::Error> {
        let refresh = |shards: &Handle| shards.refresh_metrics(SHARD_TIMEOUT, with_names);
        let is_refreshed = self.shards().map(refresh).is_ok();
        let mut text = String::new();
        encode_registry(&mut text, &self.process_registry())?;
        // The readings of an earlier scrape may have names.
        if let Some((_, registry)) = self.running.get().filter(|_| is_refreshed || with_names) {
            encode_registry(&mut text, registry)?;
        }
        encode_eof(&mut text)?;
        Ok(text)
    }
}

fn resident_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix("VmRSS:"))?;
    Some(line.split_whitespace().next()?.parse::<u64>().ok()? << 10)
}
