//! The queue and the connection for one channel to one peer.
//!
//! A link dials only when it has something to send. Whenever it drops a message it also drops the
//! connection and all that is queued, and tells the shard before it takes any more.
//!
//! When the node's credentials change, a link makes a second connection with them, and moves to it
//! once the peer has all that went on the first. Nothing is lost, so the shard is not told.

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

use super::credentials::Credentials;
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
const HANDOVER: Timeout = Timeout::seconds(5, "moving to a new connection");
/// Each try comes after a random pause, so that a peer does not get all its handshakes at once.
const RENEWAL_TRIES: u32 = 3;
const RENEWAL_PAUSE_MAX_MS: u64 = 200;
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

/// A connection that has passed the handshake.
struct Dialled {
    pipe: Rc<Pipe>,
    id: u64,
    credentials: Rc<Credentials>,
}

pub(super) struct Link {
    peer: Peer,
    channel: Channel,
    /// A connection with the same id ends an earlier one at the peer.
    id: Cell<u64>,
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
            id: Cell::new(id),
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
        let mut dialled = loop {
            self.heard.lower();
            match self.connect(endpoint, lookup, self.id.get()).await {
                Ok(dialled) => break dialled,
                // The peer came up during this try, so its failure says nothing.
                Err(_) if self.heard.is_raised() => {}
                Err(fault) => return fault,
            }
        };
        loop {
            self.pipe.replace(Some(dialled.pipe.clone()));
            self.id.set(dialled.id);
            match self.send_until_renewed(endpoint, lookup, &dialled).await {
                Ok(successor) => dialled = successor,
                Err(fault) => return fault,
            }
        }
    }

    async fn send_until_renewed(
        &self,
        endpoint: &Endpoint,
        lookup: &mut Lookup,
        Dialled {
            pipe, credentials, ..
        }: &Dialled,
    ) -> Result<Dialled, Fault> {
        let successor = Cell::new(None);
        let watch = async {
            pipe.read(&mut [0]).await?;
            Err(Fault::Malformed("bytes against the direction of a link"))
        };
        let renew = async {
            endpoint.credentials_after(credentials).await;
            // Boxed, or every link would carry room for a second handshake.
            successor.set(Some(Box::pin(self.renew(endpoint, lookup)).await?));
            self.filled.raise();
            std::future::pending().await
        };
        let successor = or(self.send(pipe, &successor), or(watch, renew)).await?;
        let goodbye = async { Ok(pipe.say_goodbye_and_wait().await?) };
        endpoint.within(HANDOVER, goodbye).await?;
        Ok(successor)
    }

    async fn renew(&self, endpoint: &Endpoint, lookup: &mut Lookup) -> Result<Dialled, Fault> {
        let mut tries = 0;
        loop {
            let pause_ms = endpoint.host.random() % RENEWAL_PAUSE_MAX_MS;
            endpoint.host.sleep(Duration::from_millis(pause_ms)).await;
            let dialled = self.connect(endpoint, lookup, endpoint.host.random()).await;
            tries += 1;
            if dialled.is_ok() || tries == RENEWAL_TRIES {
                return dialled;
            }
        }
    }

    async fn connect(
        &self,
        endpoint: &Endpoint,
        lookup: &mut Lookup,
        id: u64,
    ) -> Result<Dialled, Fault> {
        let address = async {
            lookup
                .next(endpoint.host.now())
                .await
                .map_err(Fault::Unreachable)
        };
        let address = endpoint.within(LOOKUP, address).await?;
        let greeting = Greeting::new(endpoint, self.channel, id)?;
        let connect = async {
            let mut stream = socket::dial(address).map_err(Fault::Unreachable)?;
            let greeted = stream.write_all(&greeting.encode()).await;
            greeted.map(|()| stream).map_err(Fault::Unreachable)
        };
        let stream = endpoint.within(CONNECT, connect).await?;
        let credentials = endpoint.credentials();
        let handshake = handshake::as_dialler(&credentials, stream, &greeting, &self.peer);
        let pipe = Rc::new(endpoint.within(HANDSHAKE, handshake).await?);
        Ok(Dialled {
            pipe,
            id,
            credentials,
        })
    }

    /// Stops between two messages once there is a `successor`.
    async fn send(&self, pipe: &Pipe, successor: &Cell<Option<Dialled>>) -> Result<Dialled, Fault> {
        let mut writer = Writer::default();
        loop {
            if let Some(successor) = successor.take() {
                return Ok(successor);
            }
            self.filled.lower();
            self.is_writing
                .set(self.queue.borrow_mut().feed(&mut writer));
            if !self.is_writing.get() {
                self.filled.wait().await;
            } else if let Err(error) = writer.flush(pipe).await {
                return Err(error.into());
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
