//! The handle through which callers add records to the buffer.

use std::future::poll_fn;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Mutex};

use millrace_model::timer::{When, WhenError};
use millrace_wire::v2::frame::PAYLOAD_BYTES_MAX;
use millrace_wire::v2::{Acks, TypedError};

use super::buffer::Buffer;
use super::delivery::Delivery;
use super::driver::Driver;
use super::link::Shared;
use crate::error::{Error, SendError};
use crate::pool::Pool;
use crate::producer::config::ProducerConfig;
use crate::record::{Record, now_ms};
use crate::retry::Backoff;
use crate::sync::{lock, spawn};
use crate::topics;

/// What a frame can hold, less room for the request's own fields.
const BATCH_BYTES_LIMIT: usize = PAYLOAD_BYTES_MAX - 4096;

/// Sends records to any topic. Clones share one buffer and thread, and its connections.
///
/// Dropping the last clone lets the thread finish in the background; call
/// [`Producer::flush`] before the process exits.
#[derive(Clone)]
pub struct Producer(Arc<Handle>);

struct Handle {
    pool: Pool,
    buffer: Arc<Mutex<Buffer>>,
}

impl Drop for Handle {
    fn drop(&mut self) {
        lock(&self.buffer).close();
    }
}

impl Producer {
    pub(crate) fn start(pool: &Pool, mut config: ProducerConfig) -> Result<Self, Error> {
        if config.idempotent && config.acks != Acks::All {
            return Err(Error::Invalid(
                "an idempotent producer needs acks=all".into(),
            ));
        }
        config.batch_bytes_max = config.batch_bytes_max.min(BATCH_BYTES_LIMIT);
        // Two producers with one id would drop each other's records, so the id
        // comes from keys that the operating system supplied.
        let random = RandomState::new();
        let [high, low] = [0, 1].map(|half| random.hash_one((half, std::process::id())));
        let id = format!("{high:016x}{low:016x}");

        let buffer = Buffer::new(config.clone(), Backoff::new(pool.config()));
        let buffer = Arc::new(Mutex::new(buffer));
        let driver = Driver::new(Shared {
            pool: pool.clone(),
            config,
            producer_id: id,
            buffer: buffer.clone(),
        });
        spawn("millrace-producer", || driver.run())?;
        let pool = pool.clone();
        Ok(Producer(Arc::new(Handle { pool, buffer })))
    }

    /// Resolves once the record is **buffered**, waiting while the buffer is
    /// full. The [`Delivery`] resolves once it is **acknowledged**.
    ///
    /// If this future is dropped before it resolves, the record is not sent.
    pub async fn send(&self, topic: &str, record: Record<'_>) -> Result<Delivery, SendError> {
        let bytes = record.encoded_bytes_max();
        check_size(bytes).map_err(|why| SendError::not_accepted(Error::Invalid(why)))?;
        if let Some(Err(why)) = record.when.map(|when| check_timer(&record, when)) {
            return Err(SendError::not_accepted(
                TypedError::new("invalid_delay").with_reason(why),
            ));
        }
        let Handle { pool, buffer } = &*self.0;
        let push = || poll_fn(|cx| lock(buffer).poll_push(cx, topic, &record, bytes));
        if let Some(delivery) = push().await {
            return Ok(delivery);
        }
        // Boxed, to keep the common path's future small.
        let leaders = Box::pin(topics::leaders(pool, topic)).await;
        lock(buffer).set_leaders(topic, leaders.map_err(SendError::not_accepted)?);
        push().await.ok_or_else(|| {
            let error = TypedError::new("partition_not_found").with("topic", topic);
            SendError::not_accepted(error.with("partition", record.partition.unwrap_or(0)))
        })
    }

    /// Waits until every record sent so far is acknowledged or has failed.
    /// An error is the first failure since the previous flush.
    pub async fn flush(&self) -> Result<(), SendError> {
        let pending = lock(&self.0.buffer).pending();
        let mut failure = None;
        for delivery in pending {
            failure = failure.or(delivery.await.err());
        }
        let first = lock(&self.0.buffer).take_failure();
        first.or(failure).map_or(Ok(()), Err)
    }
}

/// Refuses here what would make the broker refuse the record's whole batch.
pub(crate) fn check_size(bytes: usize) -> Result<(), String> {
    if bytes > BATCH_BYTES_LIMIT {
        return Err(format!("a record of {bytes} bytes does not fit in a frame"));
    }
    Ok(())
}

/// The same for a timer. A header that also names a time would make its handle wrong.
fn check_timer(record: &Record<'_>, when: When) -> Result<(), WhenError> {
    match When::of(record.headers.iter().copied())? {
        Some(_) => Err(WhenError::Ambiguous),
        None => when.delay_ms(now_ms()).map(drop),
    }
}

impl std::fmt::Debug for Producer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Producer").field(&self.0.pool).finish()
    }
}
