//! Requests between shards, and their answers.
//!
//! A shard owns one [`Outbox`] for each shard; whoever runs it carries their messages over a
//! bounded channel, in order. Delivering a message never waits, so two full channels cannot
//! deadlock, and nothing is dropped. An outbox is bounded by admission: each message stands for a
//! request that holds a place in its connection's pipeline and bytes of its shard's budget.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::future::Future;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};

use millrace_runtime::{Permit, Signal};
use millrace_state::{Error, Outcome};
use rustc_hash::FxHashMap;

use crate::Shard;

/// Work for another shard. Calling it there delivers it.
pub type Message = Box<dyn FnOnce(&Rc<Shard>) + Send>;

/// Messages on their way to one shard.
#[derive(Default)]
pub struct Outbox {
    messages: RefCell<Vec<Message>>,
    filled: Signal,
}

impl Outbox {
    /// Waits for messages and takes them all. One task may wait at a time.
    pub async fn take(&self) -> Vec<Message> {
        self.filled.take().await;
        self.messages.take()
    }

    fn push(&self, message: Message) {
        self.messages.borrow_mut().push(message);
        self.filled.raise();
    }
}

struct Slot<T> {
    result: Cell<Option<Result<T, Error>>>,
    filled: Signal,
    held: Cell<Option<Rc<Permit>>>,
}

impl<T> Slot<T> {
    fn fill(&self, result: Result<T, Error>) {
        self.result.set(Some(result));
        self.held.take();
        self.filled.raise();
    }
}

/// The result of a request that is under way. Dropping it does not stop the request.
pub struct Answer<T>(Rc<Slot<T>>);

impl<T> Answer<T> {
    /// Keeps `permit` until the result is in, whether or not anyone collects it.
    pub fn holding(self, permit: &Rc<Permit>) -> Self {
        if !self.is_ready() {
            self.0.held.set(Some(permit.clone()));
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
        match self.0.result.take() {
            Some(result) => Poll::Ready(result),
            None => {
                self.0.filled.watch(cx);
                Poll::Pending
            }
        }
    }
}

/// The duty to answer one request. It answers exactly once: if dropped, that the broker is stopping.
pub struct Responder<T: Send + 'static>(Option<Route<T>>);

type Callback<T> = Box<dyn FnOnce(Result<T, Error>)>;

enum Route<T> {
    Local(Rc<Slot<T>>),
    Remote { outbox: Rc<Outbox>, token: u64 },
    Calling(Callback<T>),
}

impl<T: Send + 'static> Responder<T> {
    /// A responder, and the answer that it gives on the same core.
    pub fn local() -> (Self, Answer<T>) {
        let slot = Self::slot();
        (Self(Some(Route::Local(slot.clone()))), Answer(slot))
    }

    /// A responder that gives its result to `callback`, within the call that sends it.
    pub(crate) fn calling(callback: impl FnOnce(Result<T, Error>) + 'static) -> Self {
        Self(Some(Route::Calling(Box::new(callback))))
    }

    /// Never waits. An answer for another shard goes to its outbox.
    pub fn send(mut self, result: Result<T, Error>) {
        self.deliver(result);
    }

    fn slot() -> Rc<Slot<T>> {
        Rc::new(Slot {
            result: Cell::new(None),
            filled: Signal::default(),
            held: Cell::new(None),
        })
    }

    fn deliver(&mut self, result: Result<T, Error>) {
        match self.0.take() {
            Some(Route::Local(slot)) => slot.fill(result),
            Some(Route::Remote { outbox, token }) => {
                outbox.push(Box::new(move |origin| origin.mesh.complete(token, result)));
            }
            Some(Route::Calling(callback)) => callback(result),
            None => {}
        }
    }
}

impl<T: Send + 'static> Drop for Responder<T> {
    fn drop(&mut self) {
        self.deliver(Err(Error::ShuttingDown {
            outcome: Outcome::Unknown,
        }));
    }
}

/// One shard's end of the mesh.
pub(crate) struct Mesh {
    outboxes: Vec<Rc<Outbox>>,
    awaited: RefCell<FxHashMap<u64, Rc<dyn Any>>>,
    calls: Cell<u64>,
}

impl Mesh {
    pub(crate) fn new(shards: usize) -> Self {
        Self {
            outboxes: (0..shards).map(|_| Rc::default()).collect(),
            awaited: RefCell::default(),
            calls: Cell::new(0),
        }
    }

    pub(crate) fn outbox(&self, to: usize) -> &Rc<Outbox> {
        &self.outboxes[to]
    }

    pub(crate) fn call<T: Send + 'static>(
        &self,
        (from, to): (usize, usize),
        serve: impl FnOnce(&Rc<Shard>, Responder<T>) + Send + 'static,
    ) -> Answer<T> {
        let token = self.calls.replace(self.calls.get() + 1);
        let slot = Responder::slot();
        self.awaited.borrow_mut().insert(token, slot.clone());
        self.outboxes[to].push(Box::new(move |shard| {
            let outbox = shard.mesh.outboxes[from].clone();
            serve(shard, Responder(Some(Route::Remote { outbox, token })));
        }));
        Answer(slot)
    }

    /// Requests ever sent to other shards.
    pub(crate) fn calls(&self) -> u64 {
        self.calls.get()
    }

    /// Requests that other shards have yet to answer.
    pub(crate) fn awaited(&self) -> usize {
        self.awaited.borrow().len()
    }

    fn complete<T: 'static>(&self, token: u64, result: Result<T, Error>) {
        let slot = self.awaited.borrow_mut().remove(&token);
        let slot = slot.and_then(|slot| slot.downcast::<Slot<T>>().ok());
        slot.expect("an answer matches its request").fill(result);
    }
}
