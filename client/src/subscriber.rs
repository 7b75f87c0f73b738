//! Subscribers: callbacks that each get every record of a topic.

use std::time::{Duration, Instant};

use async_channel::{Receiver, Sender, bounded};
use async_io::{Timer, block_on};
use futures_lite::future::or;

use crate::consumer::{Consumer, ConsumerConfig, Start};
use crate::error::Error;
use crate::pool::Pool;
use crate::record::ConsumedRecord;
use crate::sync::spawn;
use crate::topics;

/// How often a subscriber looks for partitions that were added to its topic.
const REFRESH_INTERVAL: Duration = Duration::from_secs(5);

/// A registered callback. Dropping it ends the calls too, without waiting for the last.
#[derive(Debug)]
#[must_use = "a subscriber ends when it is dropped"]
pub struct Subscriber {
    /// Closed to ask for the end.
    stop: Sender<()>,
    ended: Receiver<Result<(), Error>>,
}

async fn deliver(
    pool: &Pool,
    topic: &str,
    mut consumer: Consumer,
    handler: &mut impl FnMut(ConsumedRecord),
) -> Result<(), Error> {
    let mut refreshed_at = Instant::now();
    loop {
        let round = async {
            if refreshed_at.elapsed() >= REFRESH_INTERVAL {
                for partition in 0..topics::partition_count(pool, topic).await? {
                    if consumer.position(topic, partition).is_none() {
                        let range = topics::partition_offsets(pool, topic, partition).await?;
                        consumer.assign(topic, partition, range.earliest);
                    }
                }
                refreshed_at = Instant::now();
            }
            consumer.fetch().await
        };
        match round.await {
            Ok(records) => records.into_iter().for_each(&mut *handler),
            Err(error) if error.is_retryable() => _ = Timer::after(pool.config().backoff_max).await,
            Err(error) => return Err(error),
        }
        // A busy topic must not keep the request to stop from being seen.
        futures_lite::future::yield_now().await;
    }
}

impl Subscriber {
    pub(crate) async fn start(
        pool: &Pool,
        topic: &str,
        start: Start,
        mut handler: impl FnMut(ConsumedRecord) + Send + 'static,
    ) -> Result<Self, Error> {
        let mut consumer = Consumer::new(pool, ConsumerConfig::default());
        consumer.assign_topic(topic, start).await?;
        let ((stop, stopped), (end, ended)) = (bounded(1), bounded(1));
        let (pool, topic) = (pool.clone(), topic.to_owned());
        let run = move || {
            let mut handle = |record| {
                if !stopped.is_closed() {
                    handler(record);
                }
            };
            let asked = async { stopped.recv().await.or(Ok(())) };
            let work = deliver(&pool, &topic, consumer, &mut handle);
            _ = end.try_send(block_on(or(asked, work)));
        };
        spawn("millrace-subscriber", run)?;
        Ok(Subscriber { stop, ended })
    }

    /// False once it has ended by itself: its broker stopped, its topic or its right went, or
    /// retention overtook it. [`Subscriber::stop`] then says why.
    pub fn is_running(&self) -> bool {
        !self.ended.is_closed()
    }

    /// Ends the calls, and blocks until the last has returned. Never call it from the handler.
    pub fn stop(self) -> Result<(), Error> {
        self.stop.close();
        let panicked = |_| Error::Invalid("the subscriber's handler panicked".into());
        self.ended.recv_blocking().map_err(panicked)?
    }
}
