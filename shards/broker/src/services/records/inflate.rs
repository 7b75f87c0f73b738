//! Decompression that gives the core back between slices.

use futures_lite::future::yield_now;
use millrace_model::batch::{Batch, BatchError};
use millrace_model::compression::{DecompressError, Decompressor, SLICE_BYTES};
use millrace_runtime::Mutex;

/// One for each shard.
#[derive(Default)]
pub struct Inflater {
    inflating: Mutex,
}

impl Inflater {
    /// Runs `decompressor` to its end. Only one large output grows at a time on a shard.
    pub async fn inflate<B: AsRef<[u8]>>(
        &self,
        start: impl Fn() -> Result<Decompressor<B>, DecompressError>,
    ) -> Result<Vec<u8>, DecompressError> {
        let mut decompressor = start()?;
        if !decompressor.step(SLICE_BYTES)? {
            let Some(_guard) = self.inflating.try_lock() else {
                // A waiter keeps no window, and starts again once it has the lock.
                drop(decompressor);
                let _guard = self.inflating.lock().await;
                return finish(start()?).await;
            };
            return finish(decompressor).await;
        }
        decompressor.finish()
    }

    /// The records of a compressed batch.
    pub async fn inflate_batch(
        &self,
        batch: &Batch<'_>,
        bytes_max: usize,
    ) -> Result<Vec<u8>, BatchError> {
        let start = || Decompressor::new(batch.codec(), batch.body(), bytes_max);
        Ok(self.inflate(start).await?)
    }
}

async fn finish<B: AsRef<[u8]>>(
    mut decompressor: Decompressor<B>,
) -> Result<Vec<u8>, DecompressError> {
    while !decompressor.step(SLICE_BYTES)? {
        yield_now().await;
    }
    decompressor.finish()
}
