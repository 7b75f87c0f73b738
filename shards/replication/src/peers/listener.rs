//! The internal listener: any shard accepts, and the channel's shard authenticates and delivers.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::Duration;

use futures_lite::future::{or, yield_now};
use millrace_runtime::net::{Listener, Stream};
use millrace_runtime::{Class, Signal, pace};

use super::endpoint::Timeout;
use super::fault::Fault;
use super::handshake::{self, Greeting};
use super::incoming::Connection;
use super::pipe::{Pipe, Reader};
use super::socket;
use super::tcp_network::TcpNetwork;
use crate::node::Inbox;

/// After a failed accept, such as one with no descriptor to spare.
const ACCEPT_PAUSE: Duration = Duration::from_millis(20);
const GREETING: Timeout = Timeout::seconds(5, "its greeting");
const HANDSHAKE: Timeout = Timeout::seconds(5, "the handshake");

impl TcpNetwork {
    /// Accepts other nodes until [`TcpNetwork::close`].
    pub fn listen(self: &Rc<Self>, listener: OwnedFd) {
        self.spawn(Class::Request, async move |peers| {
            or(peers.closed.wait(), peers.accept(listener)).await
        });
    }

    /// Accepts until it is dropped, on a duplicate of one non-blocking listener.
    async fn accept(&self, listener: OwnedFd) {
        let listener = Listener::from(listener);
        loop {
            match listener.accept().await {
                Ok((stream, address)) => self.spawn(Class::Request, async move |peers| {
                    peers.note(address, peers.route(stream, address).await);
                }),
                Err(error) => {
                    tracing::debug!(%error, "accept failed");
                    self.endpoint.host.sleep(ACCEPT_PAUSE).await;
                }
            }
            yield_now().await;
        }
    }

    fn note(&self, address: SocketAddr, outcome: Result<(), Fault>) {
        if let Some(fault) = outcome.err().filter(|_| !self.closed.is_raised()) {
            self.endpoint.faults.note(
                self.endpoint.host.now(),
                "from",
                &address.to_string(),
                &fault,
            );
        }
    }

    /// Reads the greeting, and passes the connection to its channel's shard.
    async fn route(&self, mut stream: Stream, address: SocketAddr) -> Result<(), Fault> {
        socket::tune(&stream)?;
        let greeting = self.endpoint.within(GREETING, Greeting::read(&mut stream));
        let greeting = self.incoming.run_unauthenticated(greeting).await?;
        let context = self.endpoint.context().ok_or(Fault::Ended)?;
        let moved = OwnedFd::from(stream);
        let owner = greeting.channel.shard(context.options.cores.len());
        let arrived = context
            .mesh
            .call(owner, move |peers: &Rc<Self>, responder| {
                if let Some(inbox) = peers.endpoint.inbox() {
                    peers.spawn(greeting.channel.traffic.class(), async move |peers| {
                        let served = peers.serve(&*inbox, moved.into(), greeting).await;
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
        stream: Stream,
        greeting: Greeting,
    ) -> Result<(), Fault> {
        let handshake = self.endpoint.within(
            HANDSHAKE,
            handshake::as_listener(&self.endpoint, stream, &greeting),
        );
        let (pipe, evidence) = self.incoming.run_unauthenticated(handshake).await?;
        if self.closed.is_raised() {
            return Ok(());
        }
        let (node, channel, ended) = (greeting.node, greeting.channel, Signal::default());
        let connection = Rc::new(Connection {
            greeting,
            is_encrypted: pipe.is_encrypted(),
            ended,
        });
        if self.incoming.insert(&connection) {
            inbox.link_lost(node, channel);
        }
        self.links.note_peer_is_up(node);
        let ended = async {
            connection.ended.wait().await;
            Ok(())
        };
        let revoked = async { Err(evidence.revoked(&self.endpoint).await) };
        let delivering = deliver(inbox, pipe, &connection.greeting);
        let outcome = or(or(ended, revoked), delivering).await;
        match (self.incoming.remove(&connection), &outcome) {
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
        pace().await;
    }
    // The dialler may have gone without waiting for it.
    drop(reader.answer_goodbye().await);
    Ok(())
}
