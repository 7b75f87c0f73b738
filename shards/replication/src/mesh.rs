//! Requests between a node's shards, and their answers.
//!
//! A shard owns one [`Outbox`] for each shard; whoever runs it carries their messages over a
//! bounded channel, in order. Delivering a message never waits, so two full channels cannot
//! deadlock, and nothing is dropped. An outbox is bounded by admission: each message stands for a
//! request that holds a place in its connection's pipeline and bytes of its shard's budget.

use std::any::{Any, TypeId};
use std::cell::{Cell, RefCell};
use std::hash::{BuildHasher, Hash};
use std::rc::{Rc, Weak};

use millrace_runtime::Signal;
use millrace_state::Error;
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::responder::{Answer, Responder, ResultCell};

/// Work for another shard. Calling it with that shard's mesh delivers it.
pub type Message = Box<dyn FnOnce(&Mesh) + Send>;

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

/// One shard's end of the mesh. A request names its receiver by type.
pub struct Mesh {
    index: usize,
    outboxes: Vec<Rc<Outbox>>,
    receivers: RefCell<Vec<(TypeId, Weak<dyn Any>)>>,
    awaited: RefCell<FxHashMap<u64, Rc<dyn Any>>>,
    calls: Cell<u64>,
}

impl Mesh {
    pub fn new(index: usize, shards: usize) -> Self {
        Self {
            index,
            outboxes: (0..shards).map(|_| Rc::default()).collect(),
            receivers: RefCell::default(),
            awaited: RefCell::default(),
            calls: Cell::new(0),
        }
    }

    /// Makes `receiver` the one of its type on this shard. The mesh does not keep it alive.
    pub fn register<R: 'static>(&self, receiver: &Rc<R>) {
        assert!(
            self.receiver::<R>().is_none(),
            "a shard has one receiver of each type"
        );
        let receiver: Weak<R> = Rc::downgrade(receiver);
        self.receivers
            .borrow_mut()
            .push((TypeId::of::<R>(), receiver));
    }

    /// `None` before it is registered, and once the shard is being dropped.
    pub fn receiver<R: 'static>(&self) -> Option<Rc<R>> {
        let receivers = self.receivers.borrow();
        let (_, found) = receivers.iter().find(|(id, _)| *id == TypeId::of::<R>())?;
        found.upgrade()?.downcast().ok()
    }

    /// The shard that keeps the node's one count for `key`.
    pub fn home_of(&self, key: &impl Hash) -> usize {
        FxBuildHasher.hash_one(key) as usize % self.outboxes.len()
    }

    pub fn outbox(&self, to: usize) -> &Rc<Outbox> {
        &self.outboxes[to]
    }

    /// Runs `serve` with the receiver of shard `to`: within this call, if that is this shard.
    /// Calls from one shard to another keep their order.
    pub fn call<R: 'static, T: Send + 'static>(
        &self,
        to: usize,
        serve: impl FnOnce(&Rc<R>, Responder<T>) + Send + 'static,
    ) -> Answer<T> {
        let serve = move |mesh: &Self, responder| {
            if let Some(receiver) = mesh.receiver() {
                serve(&receiver, responder);
            }
        };
        if to == self.index {
            let (responder, answer) = Responder::local();
            serve(self, responder);
            return answer;
        }
        let (from, token) = (self.index, self.calls.replace(self.calls.get() + 1));
        let (cell, answer) = ResultCell::new();
        self.awaited.borrow_mut().insert(token, cell);
        self.outboxes[to].push(Box::new(move |mesh| {
            serve(
                mesh,
                Responder::remote(mesh.outboxes[from].clone(), token, post_answer),
            );
        }));
        answer
    }

    /// Requests ever sent to other shards.
    pub fn calls(&self) -> u64 {
        self.calls.get()
    }

    /// Requests that other shards have yet to answer.
    pub fn awaited(&self) -> usize {
        self.awaited.borrow().len()
    }

    fn complete<T: 'static>(&self, token: u64, result: Result<T, Error>) {
        let cell = self.awaited.borrow_mut().remove(&token);
        let cell = cell.and_then(|cell| cell.downcast::<ResultCell<T>>().ok());
        cell.expect("an answer matches its request").fill(result);
    }
}

fn post_answer<T: Send + 'static>(outbox: &dyn Any, token: u64, result: Result<T, Error>) {
    let outbox: &Outbox = outbox.downcast_ref().expect("the mesh made the responder");
    outbox.push(Box::new(move |origin| origin.complete(token, result)));
}
