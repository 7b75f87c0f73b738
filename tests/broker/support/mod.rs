//! What the tests share: a broker process, a Wire v2 client and an HTTP client.
//!
//! Everything here panics on the unexpected, and waits long enough for a heavily loaded machine.

mod authority;
mod client;
pub mod cluster;
pub mod frame;
mod http;
pub mod issuer;
pub mod kafka;
pub mod namespaces;
pub mod payload;
mod process;
pub mod relay;
mod setup;

use std::time::{Duration, Instant};

pub use authority::Authority;
pub use client::{Client, Fields, command};
pub use cluster::Cluster;
pub use http::{http_get, metric_sum};
pub use payload::{Batch, Record, WireError};
pub use process::{Broker, Exit, FATAL_PREFIX, binary, millrace, run};
pub use setup::{Setup, allowed_cores, files_under};

/// How long anything that should happen may take.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// Polls until `probe` yields a value.
#[track_caller]
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(value) = probe() {
            return value;
        }
        assert!(began.elapsed() < PATIENCE, "gave up waiting for: {what}");
        std::thread::sleep(
            (began.elapsed() / 10).clamp(Duration::from_millis(2), Duration::from_millis(200)),
        );
    }
}

/// Polls until `condition` holds.
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for(what, || condition().then_some(()));
}

/// The offsets of `records`.
pub fn offsets_of(records: &[Record]) -> Vec<u64> {
    records.iter().map(|record| record.offset).collect()
}

/// Incompressible bytes, the same for the same seed.
pub fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// Says that the current test cannot run on this host. Bypasses the capture of test output.
pub fn skip(reason: impl std::fmt::Display) {
    use std::io::Write;
    let test = std::thread::current();
    let _ = writeln!(
        std::io::stderr(),
        "SKIPPED {}: {reason}",
        test.name().unwrap_or("?")
    );
}

/// Whether a program is installed. If it is not, the test is skipped, or in CI fails.
pub fn has_tool(name: &str) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let is_there = std::env::split_paths(&path).any(|dir| dir.join(name).is_file());
    assert!(
        is_there || std::env::var_os("CI").is_none(),
        "{name} is not installed"
    );
    if !is_there {
        skip(format_args!("{name} is not installed"));
    }
    is_there
}

/// A file of the project.
pub fn project_file(name: &str) -> std::path::PathBuf {
    std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join(name)
}

/// The objects of JSON lines.
#[track_caller]
pub fn json_lines(text: &str) -> Vec<serde_json::Value> {
    Vec::from_iter(text.lines().map(|line| serde_json::from_str(line).unwrap()))
}

/// Asserts that `text` holds each of `parts`.
#[track_caller]
pub fn assert_mentions(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}
