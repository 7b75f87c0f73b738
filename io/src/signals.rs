//! How a log's tasks wake each other.

use millrace_runtime::Signal;

/// One signal for each task that waits.
#[derive(Default)]
pub(crate) struct Signals {
    /// The caller of `poll_durable`.
    pub owner: Signal,
    /// The caller of `close` or `abandon`.
    pub closer: Signal,
    pub writer: Signal,
    pub space: Signal,
    pub zeroer: Signal,
    pub checkpointer: Signal,
    pub cleaner: Signal,
    /// For the task that merges small runs, then for the one that merges large runs.
    pub index_mergers: [Signal; 2],
    pub key_mergers: [Signal; 2],
}

impl Signals {
    pub fn notify_background(&self) {
        let tasks = [
            &self.writer,
            &self.space,
            &self.zeroer,
            &self.checkpointer,
            &self.cleaner,
        ];
        tasks.into_iter().for_each(Signal::raise);
        self.notify_mergers();
    }

    pub fn notify_mergers(&self) {
        let mergers = self.index_mergers.iter().chain(&self.key_mergers);
        mergers.for_each(Signal::raise);
    }
}
