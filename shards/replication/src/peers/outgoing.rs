//! The queue and the connection for one channel to one peer.
//!
//! A link dials only when it has something to send. Whenever it drops a message it also drops the
//! connection and all that is queued, and tells the shard before it takes any more.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use futures_lite::AsyncWriteExt;
use futures_lite::future::{or, yield_now};
use millrace_runtime::Signal;
use millrace_state::NodeId;
use rustc_hash::FxHashMap;

use super::endpoint::{Endpoint, Timeout};
use super::fault::Fault;
use super::handshake::{self, Greeting};
use super::pipe::{Pipe, Writer};
use super::socket::{self, Lookup};
use crate::node::{Channel, MESSAGE_BYTES_MAX, Peer};

/// Not counting the largest message, which may be larger than this by itself.
const QUEUE_BYTES_MAX: usize = 64 << 20;
const MESSAGE_OVERHEAD_BYTES: usize = 128;
/// Messages are taken for one write until they reach this.
const WRITE_BYTES: usize = 256 << 10;
const PAUSE_MIN: Duration = Duration::from_millis(5);
const PAUSE_MAX: Duration = Duration::from_millis(100);
const LOOKUP: Timeout = Timeout::seconds(5, "looking up the host name");
const CONNECT: Timeout = Timeout::seconds(1, "connecting");
const HANDSHAKE: Timeout = Timeout::seconds(5, "the handshake");
const GOODBYE: Timeout = Timeout::seconds(1, "closing");
/// A link goes once it has had no message for a whole period.
const IDLE_PERIOD: Duration = Duration::from_secs(300);

#[derive(Default)]
struct Queue {
    /// Each with its length.
    messages: VecDeque<(Vec<Bytes>, usize)>,
    bytes: usize,
    /// The largest message since the queue was last empty.
    largest_bytes: usize,
}

impl Queue {
    /// Says whether the queue is still within its bounds.
    fn push(&mut self, parts: Vec<Bytes>) -> bool {
        let bytes = parts.iter().map(Bytes::len).sum();
        if self.messages.is_empty() {
            self.largest_bytes = 0;
        }
        self.messages.push_back((parts, bytes));
        self.bytes += bytes + MESSAGE_OVERHEAD_BYTES;
        self.largest_bytes = self.largest_bytes.max(bytes);
        bytes <= MESSAGE_BYTES_MAX && self.bytes <= QUEUE_BYTES_MAX + self.largest_bytes
    }

    /// Says whether there was anything to move.
    fn feed(&mut self, writer: &mut Writer) -> bool {
        let before = self.bytes;
        while before - self.bytes < WRITE_BYTES
            && let Some((parts, bytes)) = self.messages.pop_front()
        {
            self.bytes -= bytes + MESSAGE_OVERHEAD_BYTES;
            writer.add(parts, bytes);
        }
        self.bytes < before
    }
}

/// At most one link for each channel of this shard and address that it used in the last minutes.
#[derive(Default)]
pub(super) struct Links(RefCell<FxHashMap<(Peer, Channel), Rc<Link>>>);

impl Links {
    /// Queues a message. `open` makes the link if there is none.
    pub fn push(
        &self,
        to: &Peer,
        channel: Channel,
        parts: Vec<Bytes>,
        open: impl FnOnce() -> Rc<Link>,
    ) {
        let mut links = self.0.borrow_mut();
        links
            .entry((to.clone(), channel))
            .or_insert_with(open)
            .push(parts);
    }

    pub fn sending(&self) -> usize {
        self.0
            .borrow()
            .values()
            .filter(|link| link.is_sending())
            .count()
    }

    pub fn connected(&self) -> usize {
        self.0
            .borrow()
            .values()
            .filter(|link| link.is_connected())
            .count()
    }

    pub fn queued_bytes(&self) -> usize {
        self.0
            .borrow()
            .values()
            .map(|link| link.queued_bytes())
            .sum()
    }

    /// Has the links to `node` dial again without their pause.
    pub fn note_peer_is_up(&self, node: NodeId) {
        for link in self
            .0
            .borrow()
            .values()
            .filter(|link| link.peer.node == Some(node))
        {
            link.heard.raise();
        }
    }

    pub fn end_all(&self) {
        self.0.take().values().for_each(|link| link.ended.raise());
    }

    fn is_connected(&self, node: Option<NodeId>, channel: Channel) -> bool {
        let is_same = |link: &Link| (link.peer.node, link.channel) == (node, channel);
        self.0
            .borrow()
            .values()
            .any(|link| is_same(link) && link.is_connected())
    }
}

pub(super) struct Link {
    peer: Peer,
    channel: Channel,
    id: u64,
    queue: RefCell<Queue>,
    /// Set while it is connected.
    pipe: RefCell<Option<Rc<Pipe>>>,
    is_writing: Cell<bool>,
    is_used: Cell<bool>,
    filled: Signal,
    overflowed: Signal,
    /// The peer has connected to this node, so it is up.
    heard: Signal,
    ended: Signal,
}

impl Link {
    pub fn new(peer: Peer, channel: Channel, id: u64) -> Self {
        Self {
            peer,
            channel,
            id,
            queue: RefCell::default(),
            pipe: RefCell::default(),
            is_writing: Cell::new(false),
            is_used: Cell::new(false),
            filled: Signal::default(),
            overflowed: Signal::default(),
            heard: Signal::default(),
            ended: Signal::default(),
        }
    }

    fn push(&self, parts: Vec<Bytes>) {
        self.is_used.set(true);
        if self.overflowed.is_raised() {
            return;
        }
        if self.queue.borrow_mut().push(parts) {
            self.filled.raise();
        } else {
            self.queue.take();
            self.overflowed.raise();
        }
    }

    fn is_connected(&self) -> bool {
        self.pipe.borrow().is_some()
    }

    fn is_sending(&self) -> bool {
        self.is_connected() && (self.is_writing.get() || self.queued_bytes() > 0)
    }

    fn queued_bytes(&self) -> usize {
        self.queue.borrow().bytes
    }

    /// Runs until the link is ended, or falls idle.
    pub async fn run(&self, endpoint: &Endpoint, links: &Links) {
        let idle = async {
            while self.is_used.replace(false) {
                endpoint.host.sleep(IDLE_PERIOD).await;
            }
            links
                .0
                .borrow_mut()
                .remove(&(self.peer.clone(), self.channel));
        };
        or(
            self.ended.wait(),
            or(self.stay_connected(endpoint, links), idle),
        )
        .await;
        if let Some(pipe) = self.pipe.take().filter(|_| !self.ended.is_raised()) {
            drop(
                endpoint
                    .within(GOODBYE, async { Ok(pipe.say_goodbye().await?) })
                    .await,
            );
        }
    }

    async fn stay_connected(&self, endpoint: &Endpoint, links: &Links) {
        let (mut lookup, mut pause) = (Lookup::new(self.peer.address.clone()), PAUSE_MIN);
        loop {
            let overflow = async {
                self.overflowed.wait().await;
                Fault::Overflow
            };
            let fault = or(overflow, self.connect_and_send(endpoint, &mut lookup)).await;
            let was_connected = self.pipe.take().is_some();
            if was_connected {
                pause = PAUSE_MIN;
            }
            self.is_writing.set(false);
            self.queue.take();
            self.overflowed.lower();
            self.heard.lower();
            endpoint
                .faults
                .note(endpoint.host.now(), "to", &self.peer.address, &fault);
            // A node that has moved is also tried at addresses where it no longer is.
            if was_connected || !links.is_connected(self.peer.node, self.channel) {
                endpoint.tell_lost(self.peer.node, self.channel);
            }
            or(self.heard.wait(), endpoint.host.sleep(pause)).await;
            pause = PAUSE_MAX.min(2 * pause);
        }
    }

    async fn connect_and_send(&self, endpoint: &Endpoint, lookup: &mut Lookup) -> Fault {
        while self.queued_bytes() == 0 {
            self.filled.take().await;
        }
        let pipe = loop {
            self.heard.lower();
            match self.connect(endpoint, lookup).await {
                Ok(pipe) => break Rc::new(pipe),
                // The peer came up during this try, so its failure says nothing.
                Err(_) if self.heard.is_raised() => {}
                Err(fault) => return fault,
            }
        };
        self.pipe.replace(Some(pipe.clone()));
        let watch = async {
            match pipe.read(&mut [0]).await {
                Ok(_) => Fault::Malformed("bytes against the direction of a link"),
                Err(error) => error.into(),
            }
        };
        or(self.send(&pipe), watch).await
    }

    async fn connect(&self, endpoint: &Endpoint, lookup: &mut Lookup) -> Result<Pipe, Fault> {
        let address = async {
            lookup
                .next(endpoint.host.now())
                .await
                .map_err(Fault::Unreachable)
        };
        let address = endpoint.within(LOOKUP, address).await?;
        let greeting = Greeting::new(endpoint, self.channel, self.id)?;
        let connect = async {
            let mut stream = socket::dial(address).map_err(Fault::Unreachable)?;
            let greeted = stream.write_all(&greeting.encode()).await;
            greeted.map(|()| stream).map_err(Fault::Unreachable)
        };
        let stream = endpoint.within(CONNECT, connect).await?;
        let handshake = handshake::as_dialler(endpoint, stream, &greeting, &self.peer);
        endpoint.within(HANDSHAKE, handshake).await
    }

    async fn send(&self, pipe: &Pipe) -> Fault {
        let mut writer = Writer::default();
        loop {
            self.filled.lower();
            self.is_writing
                .set(self.queue.borrow_mut().feed(&mut writer));
            if !self.is_writing.get() {
                self.filled.wait().await;
            } else if let Err(error) = writer.flush(pipe).await {
                return error.into();
            } else if self.queued_bytes() > 0 {
                yield_now().await;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_queue_holds_its_bound_and_one_message_of_any_allowed_size() {
        let mebibyte = Bytes::from(vec![0; 1 << 20]);
        let message = |bytes: usize| vec![mebibyte.clone(); bytes >> 20];
        let mut queue = Queue::default();
        assert!(queue.push(message(MESSAGE_BYTES_MAX)));
        let taken = (0..).take_while(|_| queue.push(message(1 << 20))).count();
        assert_eq!(taken, (QUEUE_BYTES_MAX >> 20) - 1);
        assert!(!Queue::default().push(message(MESSAGE_BYTES_MAX + (1 << 20))));
    }
}
