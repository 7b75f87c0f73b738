//! The answer to one record. The records of a batch share one result.

use std::pin::Pin;
use std::sync::{Arc, Mutex, OnceLock};
use std::task::{Context, Poll, Waker};

use millrace_model::timer::{TimerHandle, When};

use crate::error::SendError;
use crate::sync::lock;

/// Where an acknowledged record is.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Receipt {
    /// Its partition.
    pub partition: u32,
    /// Its offset. `None` with `Acks::None`, and when a retry finds it stored
    /// so long ago that the broker no longer knows where.
    pub offset: Option<u64>,
    /// For a delayed record, which has no offset yet: its due time, and the means to recall it.
    /// `None` in the same cases.
    pub timer: Option<TimerHandle>,
}

/// A future for a record's acknowledgement. Dropping it does not stop the record.
#[derive(Debug)]
pub struct Delivery {
    batch: Arc<BatchResult>,
    index: u32,
    when: Option<When>,
}

#[derive(Debug)]
pub(super) struct BatchResult {
    topic: Arc<str>,
    partition: u32,
    /// The offset of the batch's first record, or the id of its first timer.
    result: OnceLock<Result<Option<u64>, SendError>>,
    wakers: Mutex<Vec<Waker>>,
}

impl BatchResult {
    pub fn new(topic: Arc<str>, partition: u32) -> Arc<Self> {
        Arc::new(Self {
            topic,
            partition,
            result: OnceLock::new(),
            wakers: Mutex::default(),
        })
    }

    pub fn delivery(self: &Arc<Self>, index: u32, when: Option<When>) -> Delivery {
        let batch = self.clone();
        Delivery { batch, index, when }
    }

    pub fn resolve(&self, result: Result<Option<u64>, SendError>) {
        assert!(self.result.set(result).is_ok(), "a batch is answered once");
        let wakers = std::mem::take(&mut *lock(&self.wakers));
        wakers.into_iter().for_each(Waker::wake);
    }
}

/// Adds a task to those waiting, unless it has just been added.
pub(super) fn register(wakers: &mut Vec<Waker>, waker: &Waker) {
    if !wakers.iter().rev().take(8).any(|w| w.will_wake(waker)) {
        wakers.push(waker.clone());
    }
}

impl Delivery {
    /// The result, if it is known already.
    pub fn result(&self) -> Option<Result<Receipt, SendError>> {
        let (partition, index) = (self.batch.partition, u64::from(self.index));
        let receipt = |first: Option<u64>| match self.when {
            None => Receipt {
                partition,
                offset: first.map(|first| first + index),
                timer: None,
            },
            Some(when) => Receipt {
                partition,
                offset: None,
                timer: first.map(|first| TimerHandle {
                    topic: self.batch.topic.clone(),
                    partition,
                    due_ms: when.due_ms(first),
                    id: first + index,
                }),
            },
        };
        Some(self.batch.result.get()?.clone().map(receipt))
    }

    /// Blocks the thread until the result is known.
    pub fn wait(self) -> Result<Receipt, SendError> {
        futures_lite::future::block_on(self)
    }
}

impl Future for Delivery {
    type Output = Result<Receipt, SendError>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        if self.batch.result.get().is_none() {
            register(&mut lock(&self.batch.wakers), cx.waker());
        }
        self.result().map_or(Poll::Pending, Poll::Ready)
    }
}
