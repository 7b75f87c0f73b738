//! The internal listener: any shard accepts, and the channel's shard authenticates and delivers.
//!
//! A connection that has not authenticated holds no buffer beyond its handshake's, has a deadline,
//! and gives way to newer ones, so that idle strangers cannot keep a node out.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::net::SocketAddr;
use std::os::fd::{FromRawFd, IntoRawFd, OwnedFd};
use std::rc::Rc;
use std::time::Duration;

use futures_lite::future::{or, yield_now};
use glommio::net::{TcpListener, TcpStream};
use millrace_runtime::Signal;

use super::fault::Fault;
use super::handshake::{self, Greeting};
use super::pipe::{Pipe, Reader};
use super::{Peers, socket};
use crate::cluster::Inbox;

/// For each shard.
const STRANGERS_MAX: usize = 64;
/// After a failed accept, such as one with no descriptor to spare.
const ACCEPT_PAUSE: Duration = Duration::from_millis(20);
const GREETING: (Duration, &str) = (Duration::from_secs(5), "its greeting");
const HANDSHAKE: (Duration, &str) = (Duration::from_secs(5), "the handshake");

/// A connection that has authenticated.
struct Arrival {
    greeting: Greeting,
    ended: Signal,
}

/// One shard's incoming connections, oldest first.
#[derive(Default)]
pub(super) struct Arrivals {
    /// Raising one closes its connection.
    strangers: RefCell<VecDeque<Rc<Signal>>>,
    /// One for each link that a peer has to this shard.
    admitted: RefCell<Vec<Rc<Arrival>>>,
}

impl Arrivals {
    pub fn strangers(&self) -> usize {
        self.strangers.borrow().len()
    }

    pub fn admitted(&self) -> usize {
        self.admitted.borrow().len()
    }

    pub fn end_all(&self) {
        self.strangers.take().iter().for_each(|ended| ended.raise());
        self.admitted
            .take()
            .iter()
            .for_each(|arrival| arrival.ended.raise());
    }

    /// Runs a step of a connection that has yet to authenticate.
    async fn tolerate<T>(&self, step: impl Future<Output = Result<T, Fault>>) -> Result<T, Fault> {
        let ended = Rc::new(Signal::default());
        self.strangers.borrow_mut().push_back(ended.clone());
        if self.strangers() > STRANGERS_MAX {
            self.strangers
                .borrow_mut()
                .pop_front()
                .inspect(|oldest| oldest.raise());
        }
        let displaced = async {
            ended.wait().await;
            Err(Fault::Crowded)
        };
        let result = or(displaced, step).await;
        self.strangers
            .borrow_mut()
            .retain(|other| !Rc::ptr_eq(other, &ended));
        result
    }

    /// Ends the link's earlier connection, whose messages must not follow this one's.
    /// Says whether it had one.
    fn enter(&self, arrival: &Rc<Arrival>) -> bool {
        let link = |arrival: &Arrival| {
            let Greeting {
                node,
                channel,
                link,
                ..
            } = &arrival.greeting;
            (*node, *channel, *link)
        };
        let mut admitted = self.admitted.borrow_mut();
        let earlier = admitted
            .iter()
            .position(|other| link(other) == link(arrival));
        admitted.push(arrival.clone());
        earlier
            .inspect(|&at| admitted.remove(at).ended.raise())
            .is_some()
    }

    /// Says whether this was the newest connection from its node on its channel. The end of an
    /// older one is no news: it is left over from before the node restarted or moved.
    fn leave(&self, arrival: &Rc<Arrival>) -> bool {
        let source = |arrival: &Arrival| (arrival.greeting.node, arrival.greeting.channel);
        let mut admitted = self.admitted.borrow_mut();
        let newest = admitted
            .iter()
            .rfind(|other| source(other) == source(arrival));
        let is_newest = newest.is_some_and(|newest| Rc::ptr_eq(newest, arrival));
        admitted.retain(|other| !Rc::ptr_eq(other, arrival));
        is_newest
    }
}

impl Peers {
    /// Accepts until it is dropped, on a duplicate of one non-blocking listener.
    pub(super) async fn accept(&self, listener: OwnedFd) {
        // SAFETY: the descriptor is a listening socket, and its ownership passes here.
        let listener = unsafe { TcpListener::from_raw_fd(listener.into_raw_fd()) };
        loop {
            match listener.accept().await {
                Ok(stream) => {
                    if let Ok(address) = stream.peer_addr() {
                        self.spawn(async move |peers| {
                            peers.note(address, peers.route(stream, address).await);
                        });
                    }
                }
                Err(error) => {
                    tracing::debug!(%error, "accept failed");
                    self.host.sleep(ACCEPT_PAUSE).await;
                }
            }
            yield_now().await;
        }
    }

    fn note(&self, address: SocketAddr, outcome: Result<(), Fault>) {
        if let Some(fault) = outcome.err().filter(|_| !self.closed.is_raised()) {
            self.faults
                .note(self.host.now(), "from", &address.to_string(), &fault);
        }
    }

    /// Reads the greeting, and passes the connection to its channel's shard.
    async fn route(&self, mut stream: TcpStream, address: SocketAddr) -> Result<(), Fault> {
        socket::tune(&stream)?;
        let greeting = self.within(GREETING, Greeting::read(&mut stream));
        let greeting = self.arrivals.tolerate(greeting).await?;
        let context = self.context().ok_or(Fault::Ended)?;
        // glommio cannot give a stream's descriptor up.
        let moved = socket::descriptor(&stream).try_clone_to_owned()?;
        drop(stream);
        let owner = greeting.channel.shard(context.options.cores.len());
        let arrived = context
            .mesh
            .call(owner, move |peers: &Rc<Self>, responder| {
                if let Some(inbox) = peers.inbox() {
                    peers.spawn(async move |peers| {
                        let served = peers.serve(&*inbox, socket::adopt(moved), greeting).await;
                        peers.note(address, served);
                    });
                }
                responder.send(Ok(()));
            });
        drop(arrived.await);
        Ok(())
    }

    async fn serve(
        &self,
        inbox: &dyn Inbox,
        stream: TcpStream,
        greeting: Greeting,
    ) -> Result<(), Fault> {
        let handshake = self.within(HANDSHAKE, handshake::admit(self, stream, &greeting));
        let pipe = self.arrivals.tolerate(handshake).await?;
        if self.closed.is_raised() {
            return Ok(());
        }
        let (node, channel, ended) = (greeting.node, greeting.channel, Signal::default());
        let arrival = Rc::new(Arrival { greeting, ended });
        if self.arrivals.enter(&arrival) {
            inbox.link_lost(node, channel);
        }
        for ((peer, _), link) in self.links.borrow().iter() {
            if peer.node == Some(node) {
                link.note_peer_is_up();
            }
        }
        let ended = async {
            arrival.ended.wait().await;
            Ok(())
        };
        let outcome = or(ended, deliver(inbox, pipe, &arrival.greeting)).await;
        match (self.arrivals.leave(&arrival), &outcome) {
            (true, Err(Fault::Ended)) => inbox.link_closed(node, channel),
            (true, Err(_)) => inbox.link_lost(node, channel),
            _ => {}
        }
        outcome
    }
}

async fn deliver(inbox: &dyn Inbox, pipe: Pipe, greeting: &Greeting) -> Result<(), Fault> {
    let mut reader = Reader::new(pipe);
    while let Some(message) = reader.next().await? {
        inbox.receive(greeting.channel, message);
        yield_now().await;
    }
    Ok(())
}
