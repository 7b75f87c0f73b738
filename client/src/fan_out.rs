//! Subscribers: callbacks that each get every record of a topic.

use std::time::{Duration, Instant};

use async_channel::{Receiver, Sender, bounded};
use async_io::{Timer, block_on};
use futures_lite::future::or;

use crate::client::spawn;
use crate::{Client, ConsumedRecord, Consumer, ConsumerConfig, Error, Start};

/// How often a subscriber looks for partitions that were added to its topic.
const LOOK_PERIOD: Duration = Duration::from_secs(5);

/// A registered callback. Dropping it ends the calls too, without waiting for the last.
#[derive(Debug)]
#[must_use = "a subscriber ends when it is dropped"]
pub struct Subscriber {
    /// Closed to ask for the end.
    stop: Sender<()>,
    ended: Receiver<Result<(), Error>>,
}

impl Client {
    /// Calls `handler` with every record of `topic` from `start` on, in each partition's order.
    ///
    /// Each subscriber has a thread and a position of its own, so a slow one holds up nobody, and
    /// misses nothing that the topic retains. Positions are not stored: a group does that.
    pub async fn register_subscriber(
        &self,
        topic: &str,
        start: Start,
        mut handler: impl FnMut(ConsumedRecord) + Send + 'static,
    ) -> Result<Subscriber, Error> {
        let mut consumer = self.consumer(ConsumerConfig::default());
        consumer.assign_topic(topic, start).await?;
        let ((stop, stopped), (end, ended)) = (bounded(1), bounded(1));
        let (client, topic) = (self.clone(), topic.to_owned());
        let run = move || {
            let mut handle = |record| {
                if !stopped.is_closed() {
                    handler(record);
                }
            };
            let asked = async { stopped.recv().await.or(Ok(())) };
            let work = deliver(&client, &topic, consumer, &mut handle);
            _ = end.try_send(block_on(or(asked, work)));
        };
        spawn("millrace-subscriber", run)?;
        Ok(Subscriber { stop, ended })
    }
}

async fn deliver(
    client: &Client,
    topic: &str,
    mut consumer: Consumer,
    handler: &mut impl FnMut(ConsumedRecord),
) -> Result<(), Error> {
    let mut looked_at = Instant::now();
    loop {
        let round = async {
            if looked_at.elapsed() >= LOOK_PERIOD {
                for partition in 0..client.partition_count(topic).await? {
                    if consumer.position(topic, partition).is_none() {
                        let range = client.partition_offsets(topic, partition).await?;
                        consumer.assign(topic, partition, range.earliest);
                    }
                }
                looked_at = Instant::now();
            }
            consumer.fetch().await
        };
        match round.await {
            Ok(records) => records.into_iter().for_each(&mut *handler),
            Err(error) if error.is_retryable() => {
                _ = Timer::after(client.config().backoff_max).await
            }
            Err(error) => return Err(error),
        }
        // A busy topic must not keep the request to stop from being seen.
        futures_lite::future::yield_now().await;
    }
}

impl Subscriber {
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
