//! The cleaner's loop, which chooses its next job.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use super::compact::Compactor;
use super::ledger::Ledger;
use super::pass::Pass;
use super::rewrite;
use crate::error::JobError;
use crate::format::Position;
use crate::manifest::Origin;
use crate::shared::Shared;

/// A lane is quiet when no stream has grown for this long.
const QUIET: Duration = Duration::from_secs(3);
/// A segment that lost entries within this time may soon lose the rest, so its rewrite waits.
const DRAINING: Duration = Duration::from_secs(8);
/// The least time between early rolls that free little space.
const ROLL_PAUSE: Duration = Duration::from_secs(10);
const DRAINING_SEGMENTS_MAX: usize = 3;
const DEBT_SEGMENTS_MAX: u64 = 4;
const TINY_SEGMENTS_MIN: usize = 8;
const BATCH_SEGMENTS_MAX: usize = 256;

struct Cleaner<'a> {
    shared: &'a Shared,
    ledger: Ledger,
    compactor: Compactor,
    /// The last entry of any stream, and when it was first seen.
    last_growth: (Position, Duration),
    /// The checkpoint by which the active segment was last examined.
    examined: u64,
    /// An active segment that is worth ending, and from when.
    roll: Option<(u64, Duration)>,
    /// Bytes written and bytes freed when the debt passed its limit.
    over_limit_at: Option<(u64, u64)>,
}

impl Cleaner<'_> {
    fn is_quiet(&self) -> bool {
        self.shared.host.now() >= self.last_growth.1 + QUIET
    }

    /// As many of `candidates`, from the front, as one rewrite should take.
    fn batch(&self, candidates: impl IntoIterator<Item = u64>) -> BTreeSet<u64> {
        let segment_bytes = self.shared.limits.segment_bytes;
        let (mut batch, mut live_bytes, mut bytes) = (BTreeSet::new(), 0, 0);
        for id in candidates.into_iter().take(BATCH_SEGMENTS_MAX) {
            let account = &self.ledger.accounts[&id];
            (live_bytes, bytes) = (live_bytes + account.live_bytes, bytes + account.bytes);
            if !batch.is_empty() && (live_bytes > segment_bytes || bytes > 8 * segment_bytes) {
                break;
            }
            batch.insert(id);
        }
        batch
    }

    async fn rewrite(
        &mut self,
        inputs: &BTreeSet<u64>,
        pass: Option<&mut Pass>,
    ) -> Result<(), JobError> {
        rewrite::rewrite(self.shared, &mut self.ledger, inputs, pass).await
    }

    /// Brings the ledger up to date, and frees the segments that hold nothing live.
    async fn free_dead(&mut self) -> Result<(), JobError> {
        self.ledger.update(self.shared).await?;
        let usable = self.ledger.usable(self.shared.host.now());
        let dead: BTreeSet<_> = usable
            .filter(|(_, account)| account.live_bytes == 0)
            .map(|(id, _)| id)
            .collect();
        if dead.is_empty() {
            Ok(())
        } else {
            self.rewrite(&dead, None).await
        }
    }

    /// The segments that should be rewritten now, emptiest first.
    fn sparse(&self) -> Vec<u64> {
        let now = self.shared.host.now();
        let mut sparse: Vec<_> = self
            .ledger
            .usable(now)
            .filter(|(_, account)| account.is_sparse())
            .collect();
        let may_wait = !self.is_quiet() && !self.shared.space.borrow().is_full;
        let mut waiting = 0..if may_wait { DRAINING_SEGMENTS_MAX } else { 0 };
        sparse.retain(|(_, account)| {
            !(account.drained_at.is_some_and(|at| now < at + DRAINING) && waiting.next().is_some())
        });
        sparse.sort_by_key(|(_, account)| account.live_bytes * 1024 / account.bytes);
        sparse.into_iter().map(|(id, _)| id).collect()
    }

    /// Small outputs of one class, once there are enough to be worth joining.
    fn tiny(&self) -> Vec<u64> {
        let usable = self.ledger.usable(self.shared.host.now());
        let mut tiny: Vec<_> = usable
            .filter(|(_, account)| account.bytes < self.shared.limits.segment_bytes / 8)
            .filter_map(|(id, account)| match account.origin {
                Origin::Cleaner { class } => Some((class, id)),
                Origin::Log => None,
            })
            .collect();
        tiny.sort_unstable();
        let enough = tiny
            .chunk_by(|a, b| a.0 == b.0)
            .find(|class| class.len() >= TINY_SEGMENTS_MIN);
        enough
            .unwrap_or_default()
            .iter()
            .map(|(_, id)| *id)
            .collect()
    }

    /// Debt is the dead bytes in segments that await a rewrite. Past its limit, the writer is
    /// slowed to the cleaner's pace. It is not stopped, since clearing the debt of one large
    /// deletion could take long.
    fn set_debt(&mut self, sparse: &[u64]) {
        let (shared, accounts) = (self.shared, &self.ledger.accounts);
        let debt_bytes = sparse
            .iter()
            .map(|id| accounts[id].bytes - accounts[id].live_bytes)
            .sum();
        let limit_bytes = DEBT_SEGMENTS_MAX * shared.limits.segment_bytes;
        let mut stats = shared.stats.borrow_mut();
        stats.cleaner_debt_bytes = debt_bytes;
        let now = (
            shared.writer.borrow().written_bytes,
            stats.cleaner_freed_bytes,
        );
        self.over_limit_at = (debt_bytes > limit_bytes).then(|| self.over_limit_at.unwrap_or(now));
        let lag = |then: (u64, u64)| (now.0 - then.0).saturating_sub(now.1 - then.1);
        let lag_bytes = self.over_limit_at.map_or(0, lag);
        shared.cleaner_lag_bytes.set(lag_bytes);
        let is_behind = lag_bytes > limit_bytes / 2;
        if shared.is_cleaner_behind.replace(is_behind) && !is_behind {
            shared.signals.owner.raise();
        }
    }

    /// Ends the active segment if compaction waits for it, or if the lane is quiet or full and much
    /// of the segment is dead.
    async fn consider_roll(&mut self) -> Result<(), JobError> {
        let shared = self.shared;
        let (active, rolled_at) = {
            let writer = shared.writer.borrow();
            (writer.active.segment.id, writer.rolled_at)
        };
        let is_full = shared.space.borrow().is_full;
        if self.compactor.awaited_segment == Some(active) {
            self.roll = Some((active, rolled_at + ROLL_PAUSE));
        } else if !(self.is_quiet() || is_full)
            || self.ledger.checkpoint.replay.position.segment != active
        {
            return Ok(());
        } else if self.examined != self.ledger.checkpoint.id {
            let found = self.ledger.examine(shared, active).await?;
            self.examined = self.ledger.checkpoint.id;
            let is_mostly_dead = found.dead_bytes >= found.live_bytes.max(1);
            let is_urgent = is_mostly_dead
                && (is_full || found.dead_bytes >= shared.limits.segment_bytes / 128);
            let not_before = rolled_at + ROLL_PAUSE * u32::from(!is_urgent);
            self.roll = (is_mostly_dead || found.needs_compaction).then_some((active, not_before));
        }
        let is_due = |(segment, not_before): &mut (u64, Duration)| {
            *segment == active && shared.host.now() >= *not_before
        };
        if self.roll.take_if(is_due).is_some() {
            shared.writer.borrow_mut().request_roll(active);
            shared.signals.writer.raise();
        }
        Ok(())
    }

    async fn compact(&mut self, mut pass: Pass) -> Result<(), JobError> {
        loop {
            // A pass can be long, and retention must not wait for it.
            self.free_dead().await?;
            pass.inputs
                .retain(|id| self.ledger.accounts.contains_key(id));
            let inputs = self.batch(pass.inputs.iter().copied());
            if inputs.is_empty() {
                return self
                    .compactor
                    .finish(self.shared, &mut self.ledger, pass)
                    .await;
            }
            self.rewrite(&inputs, Some(&mut pass)).await?;
        }
    }

    /// Does the most pressing job. Returns whether there was one.
    async fn step(&mut self) -> Result<bool, JobError> {
        let last_position = self.shared.recent.borrow().last_position;
        if last_position != self.last_growth.0 {
            self.last_growth = (last_position, self.shared.host.now());
        }
        self.free_dead().await?;
        let sparse = self.sparse();
        self.set_debt(&sparse);
        // Compaction copies segments anyway, but may free less and needs more space.
        let needs_space = self.over_limit_at.is_some() || self.shared.space.borrow().is_full;
        if sparse.is_empty() || !needs_space {
            let is_quiet = self.is_quiet();
            if let Some(pass) = self
                .compactor
                .plan(self.shared, &mut self.ledger, is_quiet)
                .await?
            {
                self.compact(pass).await?;
                let sparse = self.sparse();
                self.set_debt(&sparse);
                return Ok(true);
            }
        }
        let inputs = self.batch(if sparse.is_empty() {
            self.tiny()
        } else {
            sparse
        });
        if inputs.is_empty() {
            self.consider_roll().await?;
            return Ok(false);
        }
        self.rewrite(&inputs, None).await?;
        Ok(true)
    }
}

pub(crate) async fn run(shared: Rc<Shared>) {
    let mut cleaner = Cleaner {
        shared: &shared,
        ledger: Ledger::default(),
        compactor: Compactor::default(),
        last_growth: (Position::default(), shared.host.now()),
        examined: 0,
        roll: None,
        over_limit_at: None,
    };
    while !shared.is_halted() {
        match cleaner.step().await {
            Ok(true) => {}
            Ok(false) => shared.signals.cleaner.take().await,
            Err(error) => {
                cleaner.set_debt(&[]);
                shared.back_off("clean segments", error).await;
            }
        }
    }
}
