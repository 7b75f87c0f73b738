//! The memory for a page that is being converted into a protocol's own format.

use std::cell::Cell;
use std::future::pending;
use std::time::Duration;

use futures_lite::future::or;
use millrace_model::batch::Batch;
use millrace_replication::STORED_BYTES_MAX;
use millrace_replication::inflate::Inflated;
use millrace_runtime::{Host, Permit};
use millrace_state::Error;

use super::fetch::Fetcher;

/// Large batches are expanded one at a time. Those in line for longer hold no more than they use.
const HOLD_MAX: Duration = Duration::from_millis(2);

pub struct Conversion<'a> {
    /// The most that may be made of the page.
    pub bytes_max: usize,
    pub(crate) fetcher: &'a Fetcher,
    pub(crate) host: &'a dyn Host,
    pub(crate) permit: &'a Permit,
    /// `None` if it keeps its memory however long it waits.
    pub(crate) page_bytes: Option<usize>,
}

impl Conversion<'_> {
    /// The records of `batch`, when `made_bytes` have been made so far. `None` if its memory went
    /// to other readers while it waited, so that it must make no more.
    pub async fn inflate<'b>(
        &self,
        batch: &Batch<'b>,
        made_bytes: usize,
    ) -> Result<Option<Inflated<'b>>, Error> {
        let (held, lent) = (self.permit.bytes(), Cell::new(0));
        let lend = async {
            if let Some(page_bytes) = self.page_bytes {
                self.host.sleep(HOLD_MAX).await;
                lent.set(held.saturating_sub(page_bytes + made_bytes));
                self.permit.resize(held - lent.get());
            }
            pending().await
        };
        let inflated = self.fetcher.inflater.inflate_batch(batch, STORED_BYTES_MAX);
        let plain = or(inflated, lend).await.map_err(Error::damaged)?;
        if lent.get() > 0 {
            if !self.fetcher.replies.can_reserve(lent.get()) {
                return Ok(None);
            }
            self.permit.resize(held);
        }
        Ok(Some(plain))
    }
}
