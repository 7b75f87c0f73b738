//! The two ends of a request that is under way: the sender of its result, and the future for it.

use std::any::Any;
use std::cell::Cell;
use std::future::Future;
use std::ops::Range;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use millrace_runtime::{Permit, Signal};
use millrace_state::{Error, Outcome};

pub(crate) struct ResultCell<T> {
    result: Cell<Option<Result<T, Error>>>,
    filled: Signal,
    kept_permit: Cell<Option<Rc<Permit>>>,
    /// For a result that is withheld.
    stamp: Cell<Stamp<T>>,
}

impl<T> ResultCell<T> {
    pub fn new() -> (Rc<Self>, Answer<T>) {
        let cell = Rc::new(Self {
            result: Cell::new(None),
            filled: Signal::default(),
            kept_permit: Cell::new(None),
            stamp: Cell::new(|_, _| {}),
        });
        (cell.clone(), Answer(cell))
    }

    pub fn fill(&self, result: Result<T, Error>) {
        self.result.set(Some(result));
        self.kept_permit.take();
        self.filled.raise();
    }
}

/// The result of a request that is under way. Dropping it does not stop the request.
pub struct Answer<T>(Rc<ResultCell<T>>);

impl<T> Answer<T> {
    /// An answer that has its result already.
    pub fn ready(result: Result<T, Error>) -> Self {
        let (cell, answer) = ResultCell::new();
        cell.fill(result);
        answer
    }

    /// Keeps `permit` until the result is in, whether or not anyone collects it.
    pub fn holding(self, permit: &Rc<Permit>) -> Self {
        if !self.is_ready() {
            self.0.kept_permit.set(Some(permit.clone()));
        }
        self
    }

    /// Whether the result has come. It stays true after the result is collected.
    pub fn is_ready(&self) -> bool {
        self.0.filled.is_raised()
    }
}

impl<T> Future for Answer<T> {
    type Output = Result<T, Error>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        if self.is_ready()
            && let Some(result) = self.0.result.take()
        {
            return Poll::Ready(result);
        }
        self.0.filled.watch(cx);
        Poll::Pending
    }
}

/// Answers one request exactly once. If dropped, it answers that the broker is stopping.
pub struct Responder<T: Send + 'static>(Option<Route<T>>);

/// Sends a result through an outbox. Unlike a [`Callback`], it needs no allocation.
type Post<T> = fn(&dyn Any, u64, Result<T, Error>);
type Callback<T> = Box<dyn FnOnce(Result<T, Error>)>;

enum Route<T> {
    Local(Rc<ResultCell<T>>),
    Remote {
        outbox: Rc<dyn Any>,
        token: u64,
        post: Post<T>,
    },
    Calling(Callback<T>),
}

impl<T: Send + 'static> Responder<T> {
    /// A responder, and the answer that it gives on the same core.
    pub fn local() -> (Self, Answer<T>) {
        let (cell, answer) = ResultCell::new();
        (Self(Some(Route::Local(cell))), answer)
    }

    /// A responder that gives its result to `callback`, within the call that sends it.
    pub fn calling(callback: impl FnOnce(Result<T, Error>) + 'static) -> Self {
        Self(Some(Route::Calling(Box::new(callback))))
    }

    pub(crate) fn remote(outbox: Rc<dyn Any>, token: u64, post: Post<T>) -> Self {
        Self(Some(Route::Remote {
            outbox,
            token,
            post,
        }))
    }

    /// Never waits. An answer for another shard goes to its outbox.
    pub fn send(mut self, result: Result<T, Error>) {
        self.deliver(result);
    }

    /// Keeps `result` back until it is released. On the asker's own core that takes no allocation.
    pub(crate) fn withhold(mut self, result: Result<T, Error>, stamp: Stamp<T>) -> Withheld {
        Withheld(Some(match self.0.take() {
            Some(Route::Local(cell)) => {
                cell.result.set(Some(result));
                cell.stamp.set(stamp);
                cell
            }
            route => Rc::new(Cell::new(Some((Self(route), result, stamp)))),
        }))
    }

    fn deliver(&mut self, result: Result<T, Error>) {
        match self.0.take() {
            Some(Route::Local(cell)) => cell.fill(result),
            Some(Route::Remote {
                outbox,
                token,
                post,
            }) => post(&*outbox, token, result),
            Some(Route::Calling(callback)) => callback(result),
            None => {}
        }
    }
}

impl<T: Send + 'static> Drop for Responder<T> {
    fn drop(&mut self) {
        if self.0.is_some() {
            self.deliver(Err(DROPPED));
        }
    }
}

const DROPPED: Error = Error::ShuttingDown {
    outcome: Outcome::Unknown,
};

/// When the entry that a result rests on got far enough.
pub struct Settled {
    /// When its flush was with this node's disk, if that is over.
    pub flush: Option<Range<Duration>>,
    pub at: Duration,
}

/// Notes those times in a result.
pub type Stamp<T> = fn(&mut T, Settled);

/// A result that waits for its entry. If dropped, it answers that the broker is stopping.
pub(crate) struct Withheld(Option<Rc<dyn Release>>);

impl Withheld {
    /// Sends the result, or the error that takes its place.
    pub fn release(mut self, outcome: Result<Settled, Error>) {
        self.0.take().expect("it is released once").release(outcome);
    }
}

impl Drop for Withheld {
    fn drop(&mut self) {
        if let Some(result) = self.0.take() {
            result.release(Err(DROPPED));
        }
    }
}

trait Release {
    fn release(&self, outcome: Result<Settled, Error>);
}

fn settle<T>(result: &mut Result<T, Error>, stamp: Stamp<T>, outcome: Result<Settled, Error>) {
    match (outcome, &mut *result) {
        (Ok(settled), Ok(value)) => stamp(value, settled),
        (Ok(_), Err(_)) => {}
        (Err(error), _) => *result = Err(error),
    }
}

impl<T> Release for ResultCell<T> {
    fn release(&self, outcome: Result<Settled, Error>) {
        let mut result = self.result.take().expect("it was withheld");
        settle(&mut result, self.stamp.get(), outcome);
        self.fill(result);
    }
}

impl<T: Send + 'static> Release for Cell<Option<(Responder<T>, Result<T, Error>, Stamp<T>)>> {
    fn release(&self, outcome: Result<Settled, Error>) {
        let (responder, mut result, stamp) = self.take().expect("it was withheld");
        settle(&mut result, stamp, outcome);
        responder.send(result);
    }
}

#[cfg(test)]
mod tests {
    use futures_lite::future::{block_on, poll_once};

    use super::*;

    /// The same responder, by a route that is not local.
    fn relayed(responder: Responder<u64>) -> Responder<u64> {
        Responder::calling(|result| responder.send(result))
    }

    #[test]
    fn a_withheld_result_comes_only_when_it_is_released_or_dropped() {
        let settled = || Settled {
            flush: None,
            at: Duration::from_secs(5),
        };
        for route in [|responder| responder, relayed] {
            let cases = [
                (Ok(1), Some(Ok(settled())), Ok(6)),
                (
                    Err(Error::OverQuota),
                    Some(Ok(settled())),
                    Err(Error::OverQuota),
                ),
                (Ok(1), Some(Err(Error::NotReady)), Err(Error::NotReady)),
                (
                    Err(Error::OverQuota),
                    Some(Err(Error::NotReady)),
                    Err(Error::NotReady),
                ),
                (Ok(1), None, Err(DROPPED)),
            ];
            for (result, outcome, expected) in cases {
                let (responder, mut answer) = Responder::<u64>::local();
                let withheld = route(responder)
                    .withhold(result, |value, settled| *value += settled.at.as_secs());
                assert!(!answer.is_ready() && block_on(poll_once(&mut answer)).is_none());
                match outcome {
                    Some(outcome) => withheld.release(outcome),
                    None => drop(withheld),
                }
                assert_eq!(block_on(poll_once(answer)), Some(expected));
            }
        }
    }
}
