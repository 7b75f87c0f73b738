//! Counts what the seeds did and reached, so that a run shows how much it has proved.

use std::collections::BTreeMap;
use std::fmt;

use millrace_io::{RecoveryCase, Stats};
use millrace_runtime::sim::Counters;

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Tally {
    seeds: u64,
    /// For each event, how often it happened and in how many seeds.
    events: BTreeMap<&'static str, (u64, u64)>,
}

impl Tally {
    pub fn for_one_seed() -> Self {
        Self {
            seeds: 1,
            ..Self::default()
        }
    }

    pub fn add(&mut self, event: &'static str, count: u64) {
        let (total, seeds) = self.events.entry(event).or_default();
        *total += count;
        *seeds = u64::from(*total > 0);
    }

    pub fn count(&self, event: &str) -> u64 {
        self.events.get(event).map_or(0, |(total, _)| *total)
    }

    pub fn absorb(&mut self, other: Self) {
        self.seeds += other.seeds;
        for (event, (total, seeds)) in other.events {
            let sums = self.events.entry(event).or_default();
            *sums = (sums.0 + total, sums.1 + seeds);
        }
    }

    pub fn add_disk(&mut self, disk: Counters) {
        self.add("disk: operations", disk.operations);
        self.add("disk: power losses", disk.power_losses);
        self.add("disk: kills", disk.kills);
        self.add("disk: I/O errors", disk.io_errors);
        self.add("disk: refusals for lack of space", disk.full_errors);
        self.add("disk: overwrites refused", disk.overwrites_refused);
        self.add("disk: short transfers", disk.short_transfers);
        self.add("disk: bits flipped", disk.bits_flipped);
        self.add("disk: writes dropped", disk.writes_dropped);
        self.add("disk: writes torn", disk.writes_torn);
        self.add("disk: writes landed after a kill", disk.writes_orphaned);
        self.add("disk: directory changes undone", disk.names_dropped);
    }

    /// One lane's life, from its recovery on.
    pub fn add_log(&mut self, log: Stats) {
        for (event, case) in [
            ("recovery: new log", RecoveryCase::Created),
            ("recovery: every flush vouched for", RecoveryCase::Proven),
            (
                "recovery: last flush whole, unproven",
                RecoveryCase::Unproven,
            ),
            ("recovery: torn flush cut", RecoveryCase::TornEntries),
            (
                "recovery: flushes out of order cut",
                RecoveryCase::TornOutOfOrder,
            ),
        ] {
            self.add(event, (log.recovery == case).into());
        }
        self.add(
            "recovery: older checkpoint used",
            log.used_older_checkpoint.into(),
        );
        self.add("recovery: manifest copy mended", log.mended_manifest.into());
        self.add("recovery: leftover files removed", log.leftovers_removed);
        self.add("log: flushes", log.flushes);
        self.add("log: checkpoints", log.checkpoints);
        self.add("log: index merges", log.merges);
        self.add("log: segments recycled", log.recycled_segments);
        self.add(
            "log: KiB freed by the cleaner",
            log.cleaner_freed_bytes >> 10,
        );
        self.add(
            "log: KiB rewritten by the cleaner",
            log.cleaner_rewritten_bytes >> 10,
        );
        self.add("log: compaction passes", log.compaction_passes);
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            out,
            "{:<46}{:>12}{:>10}{:>10}",
            "", "total", "per seed", "in seeds"
        )?;
        for (event, (total, seeds)) in &self.events {
            let mean = *total as f64 / self.seeds as f64;
            writeln!(out, "{event:<46}{total:>12}{mean:>10.2}{seeds:>10}")?;
        }
        Ok(())
    }
}
