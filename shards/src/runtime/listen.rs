//! Accepting TCP connections, and handing one to another shard.

use std::cell::RefCell;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::rc::Rc;
use std::time::Duration;

use glommio::net::{TcpListener, TcpStream};

use crate::connection::{self, Adapter, Affinity, Connections, Input, Socket};

/// After a failed accept, such as one with no descriptor to spare.
pub(super) const ACCEPT_PAUSE: Duration = Duration::from_millis(20);

thread_local! {
    /// Lets a message from another shard find this one's connections.
    pub(super) static CONNECTIONS: RefCell<Option<Rc<Connections>>> = const { RefCell::new(None) };
}

/// All of a connection that is not its socket.
struct Visitor<A> {
    peer: SocketAddr,
    adapter: A,
    input: Input,
    affinity: Affinity,
}

/// Accepts until it is dropped. Every shard does so on a duplicate of one non-blocking listener.
pub(super) async fn accept<A: Adapter>(
    connections: Rc<Connections>,
    listener: OwnedFd,
    adapter: impl Fn() -> A,
) {
    // SAFETY: the descriptor is a listening socket, and its ownership passes here.
    let listener = unsafe { TcpListener::from_raw_fd(listener.into_raw_fd()) };
    let shard = &connections.shard;
    loop {
        let stream = match listener.accept().await {
            Ok(stream) => stream,
            Err(error) => {
                tracing::debug!(%error, "accept failed");
                shard.host.sleep(ACCEPT_PAUSE).await;
                continue;
            }
        };
        if !connections.has_room() {
            if shard.counters.connections_refused.add(1).is_power_of_two() {
                let limit = shard.options.connections_max;
                tracing::warn!(limit, "refusing connections at broker.max_connections");
            }
        } else if let (Ok(peer), Ok(())) = (stream.peer_addr(), stream.set_nodelay(true)) {
            shard.counters.connections_accepted.add(1);
            let visitor = Visitor {
                peer,
                adapter: adapter(),
                input: Input::default(),
                affinity: Affinity::default(),
            };
            host(&connections, stream, visitor);
        }
        futures_lite::future::yield_now().await;
    }
}

fn host<A: Adapter>(connections: &Rc<Connections>, stream: TcpStream, mut visitor: Visitor<A>) {
    let session = connections.register(visitor.peer, visitor.affinity);
    let descriptor = stream.as_raw_fd();
    let socket = Socket(RefCell::new(Box::new(stream)));
    connections.shard.host.spawn(Box::pin(async move {
        let Visitor { adapter, input, .. } = &mut visitor;
        let Some((to, affinity)) = connection::serve(&session, &socket, adapter, input).await
        else {
            return;
        };
        visitor.affinity = affinity;
        let Some(moved) = duplicate(descriptor, &socket) else {
            tracing::warn!(peer = %visitor.peer, "no descriptor to move a connection; closing it");
            return;
        };
        drop(socket);
        session.shard.counters.connections_moved.add(1);
        let arrived = session.shard.on_shard(to, move |_, responder| {
            if let Some(connections) = CONNECTIONS.with_borrow(Clone::clone) {
                // SAFETY: the descriptor is a connected socket, and its ownership passes here.
                let stream = unsafe { TcpStream::from_raw_fd(moved.into_raw_fd()) };
                host(&connections, stream, visitor);
            }
            responder.send(Ok(()));
        });
        // The session counts against the connection limit until the other shard's does.
        drop(arrived.await);
    }));
}

/// glommio cannot give a stream's descriptor up.
fn duplicate(descriptor: RawFd, _owner: &Socket) -> Option<OwnedFd> {
    // SAFETY: `_owner` keeps the descriptor open for the whole call.
    let borrowed = unsafe { BorrowedFd::borrow_raw(descriptor) };
    borrowed.try_clone_to_owned().ok()
}
