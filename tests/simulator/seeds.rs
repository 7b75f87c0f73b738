//! Runs seeds, and says how to repeat one that fails.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crate::planted::Planted;
use crate::tally::Tally;
use crate::{cluster, scenario};

/// A long run goes on after a failure, up to this many.
const FAILURES_MAX: u64 = 20;

/// What a seed simulates.
#[derive(Clone, Copy, Debug)]
pub enum Scope {
    Node,
    NodeBank,
    ClusterBank,
    Cluster,
    /// A cluster whose nodes have size limits.
    Limits,
    Queues,
    /// Timers and half messages, on a single node or a cluster.
    Held {
        is_single: bool,
    },
    /// Wall clocks that are wrong, likewise.
    Clocks {
        is_single: bool,
    },
    /// Callers with rights, quotas and groups, who hang up, likewise.
    Callers {
        is_single: bool,
    },
    /// A compacted topic, likewise.
    Tables {
        is_single: bool,
    },
}

/// The payload with which `violation!` unwinds.
pub struct Violation(pub String);

#[derive(Debug)]
pub enum Failure {
    Violation(String),
    /// The broker, or the simulator itself, panicked. The panic has printed its own message.
    Panic,
}

/// With `TRACE` set, it prints the broker's logs, every request and every disk operation.
pub fn run_seed(scope: Scope, seed: u64, planted: Option<Planted>) -> Result<Tally, Failure> {
    let _tracing = std::env::var_os("TRACE").map(|_| {
        let logs = tracing_subscriber::fmt().with_max_level(tracing::Level::TRACE);
        tracing::subscriber::set_default(
            logs.without_time()
                .with_target(false)
                .with_test_writer()
                .finish(),
        )
    });
    let run = || match scope {
        Scope::NodeBank => crate::bank::node::run(seed, planted),
        Scope::ClusterBank => cluster::run_bank(seed, planted),
        Scope::Node => scenario::run(seed, planted),
        Scope::Held { is_single } => cluster::held::run(seed, planted, is_single),
        Scope::Clocks { is_single } => cluster::clocks::run(seed, is_single),
        Scope::Tables { is_single } => cluster::tables::run(seed, planted, is_single),
        Scope::Callers { is_single } => crate::callers::run(seed, is_single),
        Scope::Cluster => cluster::run(seed, planted),
        Scope::Limits => cluster::run_limits(seed, planted),
        Scope::Queues => cluster::run_queues(seed, planted),
    };
    catch_unwind(AssertUnwindSafe(run)).map_err(|payload| {
        payload
            .downcast::<Violation>()
            .map_or(Failure::Panic, |found| Failure::Violation(found.0))
    })
}

/// Prints the report, and panics if any seed failed.
pub fn run_many(scope: Scope, seeds: Range<u64>, duration: Duration, jobs: usize) -> Tally {
    let (began, next, failures) = (
        Instant::now(),
        AtomicU64::new(seeds.start),
        AtomicU64::new(0),
    );
    let work = || {
        let mut total = Tally::default();
        while began.elapsed() < duration && failures.load(Relaxed) < FAILURES_MAX {
            let seed = next.fetch_add(1, Relaxed);
            if seed >= seeds.end {
                break;
            }
            match run_seed(scope, seed, None) {
                Ok(tally) => total.absorb(tally),
                Err(failure) => {
                    failures.fetch_add(1, Relaxed);
                    report(scope, seed, failure);
                }
            }
        }
        total
    };
    let mut total = Tally::default();
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..jobs).map(|_| scope.spawn(work)).collect();
        threads
            .into_iter()
            .for_each(|thread| total.absorb(thread.join().unwrap()));
    });
    let (end, failures) = (next.into_inner().min(seeds.end), failures.into_inner());
    println!(
        "{total}\nseeds {}..{end}: {failures} failed, in {:.1?} on {jobs} threads",
        seeds.start,
        began.elapsed()
    );
    assert_eq!(failures, 0, "some seeds failed");
    total
}

fn report(scope: Scope, seed: u64, failure: Failure) {
    let what = match &failure {
        Failure::Violation(what) => what,
        Failure::Panic => "it panicked",
    };
    let prefix = match scope {
        Scope::NodeBank => "BANK=1 ",
        Scope::ClusterBank => "BANK=1 CLUSTER=1 ",
        Scope::Node => "",
        Scope::Cluster => "CLUSTER=1 ",
        Scope::Limits => "LIMITS=1 ",
        Scope::Queues => "QUEUES=1 ",
        Scope::Held { is_single: true } => "HELD=1 ",
        Scope::Held { is_single: false } => "HELD=1 CLUSTER=1 ",
        Scope::Clocks { is_single: true } => "CLOCKS=1 ",
        Scope::Clocks { is_single: false } => "CLOCKS=1 CLUSTER=1 ",
        Scope::Callers { is_single: true } => "CALLERS=1 ",
        Scope::Callers { is_single: false } => "CALLERS=1 CLUSTER=1 ",
        Scope::Tables { is_single: true } => "TABLES=1 ",
        Scope::Tables { is_single: false } => "TABLES=1 CLUSTER=1 ",
    };
    println!(
        "seed {seed} FAILED: {what}\n  repeat it with: \
         {prefix}SEEDS={seed} TRACE=1 cargo test --test simulator soak -- --ignored --nocapture"
    );
}
