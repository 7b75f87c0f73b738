//! A bounded channel from one task to one on another thread. Neither end takes a lock.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;

use atomic_waker::AtomicWaker;
use concurrent_queue::{ConcurrentQueue, PopError, PushError};

struct Shared<T> {
    queue: ConcurrentQueue<T>,
    sender: AtomicWaker,
    receiver: AtomicWaker,
}

impl<T> Shared<T> {
    fn close(&self) {
        self.queue.close();
        self.sender.wake();
        self.receiver.wake();
    }
}

pub struct Sender<T>(Arc<Shared<T>>);
pub struct Receiver<T>(Arc<Shared<T>>);

pub fn bounded<T>(capacity: usize) -> (Sender<T>, Receiver<T>) {
    let shared = Arc::new(Shared {
        queue: ConcurrentQueue::bounded(capacity),
        sender: AtomicWaker::new(),
        receiver: AtomicWaker::new(),
    });
    (Sender(shared.clone()), Receiver(shared))
}

impl<T> Sender<T> {
    /// Waits for room. Gives the item back if the receiver has gone.
    pub async fn send(&mut self, item: T) -> Result<(), T> {
        let (mut unsent, mut is_registered) = (Some(item), false);
        poll_fn(|cx| {
            loop {
                match self.0.queue.push(unsent.take().expect("it is sent once")) {
                    Ok(()) => {
                        self.0.receiver.wake();
                        return Poll::Ready(Ok(()));
                    }
                    Err(PushError::Closed(item)) => return Poll::Ready(Err(item)),
                    Err(PushError::Full(item)) => unsent = Some(item),
                }
                if std::mem::take(&mut is_registered) {
                    return Poll::Pending;
                }
                self.0.sender.register(cx.waker());
                is_registered = true;
            }
        })
        .await
    }
}

impl<T> Receiver<T> {
    /// `None` once the sender has gone, and all that it sent was received.
    pub async fn recv(&mut self) -> Option<T> {
        poll_fn(|cx| {
            let popped = self.0.queue.pop().or_else(|_| {
                self.0.receiver.register(cx.waker());
                self.0.queue.pop()
            });
            match popped {
                Ok(item) => {
                    self.0.sender.wake();
                    Poll::Ready(Some(item))
                }
                Err(PopError::Closed) => Poll::Ready(None),
                Err(PopError::Empty) => Poll::Pending,
            }
        })
        .await
    }
}

impl<T> Drop for Sender<T> {
    fn drop(&mut self) {
        self.0.close();
    }
}

impl<T> Drop for Receiver<T> {
    fn drop(&mut self) {
        self.0.close();
    }
}
