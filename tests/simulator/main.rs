//! Whole nodes on a simulated disk that fails, checked against a model. See `docs/testing.md`.
//!
//! A seed decides everything: the workload, the faults, the order of tasks and each I/O's latency.

/// Ends the seed: the broker broke a promise.
macro_rules! violation {
    ($($message:tt)*) => {
        std::panic::resume_unwind(Box::new($crate::seeds::Violation(format!($($message)*))))
    };
}

macro_rules! ensure {
    ($promise:expr, $($message:tt)*) => {
        if !$promise {
            violation!($($message)*)
        }
    };
}

mod admin;
mod bank;
mod callers;
mod client;
mod cluster;
mod committer;
mod faults;
mod founding;
mod limits;
mod node;
mod partition;
mod planted;
mod producer;
mod reader;
mod scenario;
mod seeds;
mod tally;
mod topics;
mod world;

use std::time::Duration;

use planted::Planted;
use seeds::{Failure, Scope, run_seed};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const QUICK_SEEDS: u64 = 60;
const SLICE: Duration = Duration::from_secs(60);

#[test]
fn a_quick_set_of_seeds_breaks_no_promise_and_meets_every_kind_of_fault() {
    let tally = seeds::run_many(Scope::Node, 0..QUICK_SEEDS, Duration::MAX, 1);
    for event in [
        "disk: power losses",
        "disk: kills",
        "disk: writes torn",
        "disk: writes dropped",
        "disk: I/O errors",
        "disk: refusals for lack of space",
        "disk: overwrites refused",
        "disk: short transfers",
        "disk: bits flipped",
        "crash: during a start",
        "log: checkpoints",
        "log: index merges",
        "client: records verified",
        "client: batches sent again",
        "client: commits verified",
        "log: segments recycled",
        "log: KiB rewritten by the cleaner",
        "seen: records trimmed",
        "seen: records compacted away",
    ] {
        assert!(tally.count(event) > 0, "no seed reached {event:?}");
    }
}

#[test]
fn a_quick_set_of_clusters_breaks_no_promise_and_meets_every_kind_of_fault() {
    // The longest test by far, which on one thread would end alone.
    let tally = seeds::run_many(Scope::Cluster, 0..QUICK_SEEDS, Duration::MAX, 2);
    for event in [
        "network: messages lost",
        "network: messages repeated",
        "network: messages delayed",
        "fault: one-way partition",
        "fault: node paused",
        "fault: clock jumped",
        "fault: power lost on all nodes",
        "fault: I/O error",
        "fault: disk stuck",
        "fault: node wiped",
        "fault: bit flipped",
        "fault: links reset",
        "fault: last flush damaged in an entry",
        "fault: last flush damaged in its header",
        "fault: last flush lost its first sector",
        "fault: a bare majority killed",
        "fault: power lost on all nodes during writes",
        "change: node joined",
        "cluster: grown from a single node",
        "cluster: snapshots installed",
        "cluster: forced recoveries",
        "client: batches of unknown outcome",
        "streams: races lost",
        "streams: snapshots read",
        "streams: events verified",
        "client: records verified",
        "client: commits verified",
    ] {
        assert!(tally.count(event) > 0, "no seed reached {event:?}");
    }
}

#[test]
fn a_full_node_keeps_its_limit_holds_nobody_up_and_catches_up() {
    let tally = seeds::run_many(Scope::Limits, 0..4, Duration::MAX, 1);
    for event in [
        "limits: outgrown while away",
        "limits: every node full",
        "limits: caught up after a deletion",
        "limits: caught up under a higher limit",
    ] {
        assert!(tally.count(event) > 0, "no seed reached {event:?}");
    }
}

#[test]
fn a_quick_set_of_queues_breaks_no_promise_and_ends_messages_in_every_way() {
    let tally = seeds::run_many(Scope::Queues, 0..14, Duration::MAX, 1);
    for event in [
        "queues: single nodes",
        "queues: retries",
        "queues: stale receipts",
        "queues: receipts sent again",
        "queues: messages acked",
        "queues: acks committed",
        "queues: messages expired",
        "queues: messages skipped",
        "queues: messages redriven",
        "queues: dead letters",
    ] {
        assert!(tally.count(event) > 0, "no seed reached {event:?}");
    }
}

#[test]
fn held_records_fire_once_and_never_early_and_their_recalls_and_decisions_hold() {
    for is_single in [true, false] {
        let tally = seeds::run_many(Scope::Held { is_single }, 0..5, Duration::MAX, 1);
        for event in [
            "held: timers verified",
            "held: batches sent again",
            "held: recalls won",
            "held: recalls lost",
            "held: checks",
            "held: decisions refused",
            "log: KiB rewritten by the cleaner",
        ] {
            assert!(tally.count(event) > 0, "no seed reached {event:?}");
        }
    }
}

#[test]
fn wrong_clocks_end_nothing_early_and_right_ones_end_everything_on_time() {
    let run =
        |is_single, seeds| seeds::run_many(Scope::Clocks { is_single }, seeds, Duration::MAX, 1);
    let mut tally = run(true, 0..8);
    tally.absorb(run(false, 0..1));
    for event in [
        "clocks: steps",
        "clocks: changed across a restart",
        "clocks: restarts while wrong",
        "clocks: records expired",
        "clocks: timers fired",
        "clocks: transactions timed out",
        "clocks: leases ended",
        "clocks: downtimes counted",
    ] {
        assert!(tally.count(event) > 0, "no seed reached {event:?}");
    }
}

#[test]
fn a_table_is_rebuilt_right_while_it_is_compacted_and_its_limit_counts_what_is_stored() {
    for (is_single, seeds) in [(true, 0..12), (false, 0..6)] {
        let tally = seeds::run_many(Scope::Tables { is_single }, seeds, Duration::MAX, 1);
        for event in [
            "tables: rebuilt",
            "tables: records compacted away",
            "tables: large values compacted away",
            "tables: replicas compared",
            "tables: limits reached",
        ] {
            assert!(tally.count(event) > 0, "no seed reached {event:?}");
        }
    }
}

#[test]
fn callers_are_held_to_their_rights_quotas_and_groups_and_leave_nothing_when_they_hang_up() {
    for is_single in [true, false] {
        let tally = seeds::run_many(Scope::Callers { is_single }, 0..12, Duration::MAX, 1);
        for event in callers::EVENTS {
            assert!(tally.count(event) > 0, "no seed reached {event:?}");
        }
        assert!(is_single || tally.count("requests: to a node that does not lead") > 0);
    }
}

#[test]
fn a_queue_message_that_overtakes_its_key_is_caught() {
    assert_caught(Scope::Queues, Planted::NoKeyOrder, &["has overtaken"]);
}

#[test]
fn a_retried_batch_of_timers_that_is_scheduled_twice_is_caught() {
    let scope = Scope::Held { is_single: true };
    assert_caught(scope, Planted::NoDeduplication, &["is stored twice"]);
}

/// `docs/testing.md` has the variables that choose what it simulates.
/// `SEEDS` is one seed or a range, `DURATION` ends the run early, and `JOBS` is the thread count.
#[test]
#[ignore = "runs for as long as it is told to"]
fn soak() {
    let setting = |name| std::env::var(name).ok();
    let duration =
        setting("DURATION").map(|text| humantime::parse_duration(&text).expect("DURATION"));
    if let Some(duration) = duration.filter(|it| *it > SLICE && setting("SEEDS").is_none()) {
        return run_in_slices(duration);
    }
    let number = |text: &str| text.parse::<u64>().expect("SEEDS is N or N..M");
    let seeds = match setting("SEEDS")
        .as_deref()
        .map(|text| (text, text.split_once("..")))
    {
        Some((_, Some((first, end)))) => number(first)..number(end),
        Some((only, None)) => number(only)..number(only) + 1,
        None if duration.is_some() => fastrand::u64(..1 << 48)..u64::MAX,
        None => 0..10_000,
    };
    let cores = || std::thread::available_parallelism().map_or(1, usize::from);
    let jobs = setting("JOBS").map_or_else(cores, |text| text.parse().expect("JOBS"));
    let scope = setting("CLUSTER").map_or(Scope::Node, |_| Scope::Cluster);
    let scope = setting("QUEUES").map_or(scope, |_| Scope::Queues);
    let scope = setting("LIMITS").map_or(scope, |_| Scope::Limits);
    let is_single = setting("CLUSTER").is_none();
    let scope = setting("HELD").map_or(scope, |_| Scope::Held { is_single });
    let scope = setting("CLOCKS").map_or(scope, |_| Scope::Clocks { is_single });
    let scope = setting("TABLES").map_or(scope, |_| Scope::Tables { is_single });
    let scope = setting("CALLERS").map_or(scope, |_| Scope::Callers { is_single });
    let scope = match (setting("BANK"), scope) {
        (None, _) => scope,
        (Some(_), Scope::Node) => Scope::NodeBank,
        (Some(_), _) => Scope::ClusterBank,
    };
    seeds::run_many(scope, seeds, duration.unwrap_or(Duration::MAX), jobs);
}

/// A simulated kill leaks what its requests in flight held, about 100 KB a seed, so each slice of
/// a long run has a process of its own.
fn run_in_slices(mut left: Duration) {
    while !left.is_zero() {
        let slice = left.min(SLICE);
        let status = std::process::Command::new(std::env::current_exe().unwrap())
            .args(["soak", "--ignored", "--nocapture"])
            .env("DURATION", humantime::format_duration(slice).to_string())
            .status();
        assert!(status.unwrap().success(), "some seeds failed");
        left -= slice;
    }
}

#[test]
fn a_seed_repeats_exactly() {
    for seed in 0..3 {
        for scope in [Scope::Node, Scope::Cluster, Scope::Queues] {
            let run = || run_seed(scope, seed, None).unwrap();
            assert_eq!(run(), run());
        }
    }
}

/// Some seed that passes without the fault must fail with it, and for one of these reasons.
#[track_caller]
fn assert_caught(scope: Scope, planted: Planted, reasons: &[&str]) {
    let caught = (0..500).find(|seed| match run_seed(scope, *seed, Some(planted)) {
        Err(Failure::Violation(found)) => reasons.iter().any(|reason| found.contains(reason)),
        _ => false,
    });
    let seed = caught.unwrap_or_else(|| panic!("500 seeds missed {planted:?}"));
    run_seed(scope, seed, None).unwrap();
}

#[test]
fn a_bank_keeps_its_total_with_no_aborted_read_and_no_hanging_transaction() {
    for (scope, seeds) in [(Scope::NodeBank, 0..8), (Scope::ClusterBank, 0..6)] {
        let tally = seeds::run_many(scope, seeds, Duration::MAX, 1);
        for event in [
            "disk: power losses",
            "bank: commits",
            "bank: aborts",
            "bank: tellers fenced",
            "bank: transactions revoked",
            "bank: transfers verified",
            "bank: journal records compacted away",
        ] {
            assert!(
                tally.count(event) > 0,
                "no seed of {scope:?} reached {event:?}"
            );
        }
    }
}

#[test]
fn an_aborted_read_is_caught() {
    assert_caught(Scope::NodeBank, Planted::DirtyRead, &["an aborted read"]);
}

const LOSS: &[&str] = &["records are lost", "has changed"];

#[test]
fn an_acknowledgement_before_the_sync_is_caught() {
    assert_caught(Scope::Node, Planted::AckBeforeSync, LOSS);
}

#[test]
fn a_flush_that_is_never_made_durable_is_caught() {
    assert_caught(Scope::Node, Planted::FlushWithoutDsync, LOSS);
}

#[test]
fn a_missing_directory_sync_is_caught() {
    assert_caught(Scope::Node, Planted::NoDirectorySync, &["refused to start"]);
}

#[test]
fn an_ignored_write_error_is_caught() {
    assert_caught(
        Scope::Node,
        Planted::IgnoredWriteError,
        &["refused to start", "records are lost"],
    );
}

#[test]
fn a_retry_that_is_stored_twice_is_caught() {
    assert_caught(Scope::Node, Planted::NoDeduplication, &["is stored twice"]);
}

const CLUSTER_LOSS: &[&str] = &["are lost", "has changed", "has moved"];

#[test]
fn an_acknowledgement_before_replication_is_caught() {
    assert_caught(Scope::Cluster, Planted::AckBeforeReplication, CLUSTER_LOSS);
}

#[test]
fn replicas_that_never_sync_are_caught() {
    // Mostly every copy notices its own gap, and the cluster stays down rather than serve.
    let reasons = [CLUSTER_LOSS, &["recovering never succeeded"]].concat();
    assert_caught(Scope::Cluster, Planted::FlushWithoutDsync, &reasons);
}

#[test]
fn a_retry_that_is_stored_twice_after_a_failover_is_caught() {
    assert_caught(
        Scope::Cluster,
        Planted::NoDeduplication,
        &["is stored twice"],
    );
}
