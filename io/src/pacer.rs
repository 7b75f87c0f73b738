//! Keeps background work from delaying requests.

use std::time::Duration;

use crate::error::JobError;
use crate::shared::{Phase, Shared};

/// Cuts background work into slices, between which the reactor polls for I/O.
pub(crate) struct Pacer<'a> {
    shared: &'a Shared,
    spent_ns: usize,
}

impl<'a> Pacer<'a> {
    const SLICE_NS: usize = 60_000;

    pub fn new(shared: &'a Shared) -> Self {
        Self {
            shared,
            spent_ns: 0,
        }
    }

    /// Accounts for handling this many index items.
    pub async fn items(&mut self, items: usize) -> Result<(), JobError> {
        self.spend(items * 40).await
    }

    /// Accounts for an estimate of CPU time. Estimates keep a simulated run repeatable.
    pub async fn spend(&mut self, ns: usize) -> Result<(), JobError> {
        self.spent_ns += ns;
        if self.spent_ns >= Self::SLICE_NS {
            self.spent_ns = 0;
            if self.shared.phase.get() == Phase::Running {
                self.shared.host.sleep(Duration::from_micros(20)).await;
            }
            self.shared.check_running()?;
        }
        Ok(())
    }
}
