//! Taking connections in, and handing one to another shard.

use std::cell::RefCell;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::{FromRawFd, IntoRawFd, OwnedFd};
use std::rc::Rc;
use std::time::Duration;

use glommio::net::{TcpListener, TcpStream};
use millrace_broker::api::Mailbox;
use millrace_broker::api::limits::{ADDRESS_CONNECTIONS_KEY, CONNECTIONS_KEY};

use super::session::ClientInfo;
use crate::connection::{Adapter, Connections, Input, Session, Socket, Transport};
use crate::security::{self, Tls};

/// After a failed accept, such as one with no descriptor to spare.
pub(super) const ACCEPT_PAUSE: Duration = Duration::from_millis(20);
/// Stands for the broker's own process. No packet comes from this address.
const EMBEDDED_PEER: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::UNSPECIFIED), 0);

/// All of a connection that is not its socket.
struct MovableConnection<A> {
    adapter: A,
    input: Input,
    tls: Option<Box<RefCell<Tls>>>,
}

/// Accepts until it is dropped. Every shard does so on a duplicate of one non-blocking listener.
pub async fn accept<A: Adapter>(
    connections: Rc<Connections>,
    listener: OwnedFd,
    adapter: impl Fn() -> A,
) {
    // SAFETY: the descriptor is a listening socket, and its ownership passes here.
    let listener = unsafe { TcpListener::from_raw_fd(listener.into_raw_fd()) };
    let transport = match connections.tls {
        Some(_) => Transport::Tls,
        None => Transport::Plain,
    };
    loop {
        match listener.accept().await {
            Ok(stream) => {
                if let (Ok(peer), Ok(())) = (stream.peer_addr(), stream.set_nodelay(true)) {
                    admit(&connections, stream, (peer, transport), adapter());
                }
                futures_lite::future::yield_now().await;
            }
            Err(error) => {
                tracing::debug!(%error, "accept failed");
                connections.api.host().sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}

/// Serves one end of a socket pair, whose other end is in this process.
pub fn accept_embedded(connections: &Rc<Connections>, end: OwnedFd, adapter: impl Adapter) {
    admit(
        connections,
        adopt(end),
        (EMBEDDED_PEER, Transport::Embedded),
        adapter,
    );
}

fn admit(
    connections: &Rc<Connections>,
    mut stream: TcpStream,
    (peer, transport): (SocketAddr, Transport),
    adapter: impl Adapter,
) {
    let own = connections.clone();
    if !connections.has_room() {
        return refuse(&own, peer, CONNECTIONS_KEY);
    }
    let session = connections.register(ClientInfo::new(peer, transport));
    let worker = connections
        .tls
        .clone()
        .filter(|_| transport == Transport::Tls);
    connections.api.host().spawn(Box::pin(async move {
        if !count_address(&own, peer, 1).await {
            return refuse(&own, peer, ADDRESS_CONNECTIONS_KEY);
        }
        own.counters.connections_accepted.add(1);
        let mut tls = None;
        if let Some(worker) = worker {
            let handshake = Box::pin(security::accept(&worker, &mut stream));
            tls = note_handshake(&session, session.before_serving(handshake).await);
            if tls.is_none() {
                count_address(&own, peer, -1).await;
                return;
            }
        }
        let movable = MovableConnection {
            adapter,
            input: Input::default(),
            tls,
        };
        host(session, stream, movable);
    }));
}

fn refuse(connections: &Connections, peer: SocketAddr, limit: &str) {
    connections.counters.connections_refused.add(1);
    if connections.api.limits().note(limit).is_power_of_two() {
        tracing::warn!(%peer, "refusing connections at {limit}");
    }
}

fn mailbox(connections: &Connections) -> &Mailbox<Connections> {
    connections.mailbox.get().expect("it is set at the start")
}

/// Changes the count of `peer`'s address on its home shard. False if it may not rise.
async fn count_address(connections: &Connections, peer: SocketAddr, change: isize) -> bool {
    let (address, maximum) = (
        peer.ip().to_canonical(),
        connections.api.options().address_connections_max,
    );
    if maximum >= connections.api.options().connections_max {
        return true;
    }
    let counted = mailbox(connections).call(mailbox(connections).home_of(&address), move |home| {
        let mut addresses = home.addresses.borrow_mut();
        let count = (addresses.get(&address).unwrap_or(&0)).saturating_add_signed(change);
        match count {
            0 => drop(addresses.remove(&address)),
            _ if count <= maximum => drop(addresses.insert(address, count)),
            _ => {}
        }
        count <= maximum
    });
    counted.await.unwrap_or(false)
}

fn note_handshake(session: &Session, ended: Option<io::Result<Tls>>) -> Option<Box<RefCell<Tls>>> {
    let counters = session.counters();
    match ended? {
        Ok(tls) => {
            counters.tls_handshakes.add(1);
            return Some(Box::new(RefCell::new(tls)));
        }
        // Health checks connect and leave.
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => {}
        Err(error) => {
            let count = counters.failed_tls_handshakes.add(1);
            if count <= 8 || count.is_power_of_two() {
                tracing::warn!(peer = %session.peer, %error, count, "a TLS handshake failed");
            }
        }
    }
    None
}

fn host<A: Adapter>(session: Rc<Session>, stream: TcpStream, mut movable: MovableConnection<A>) {
    let socket = Socket::new(stream, movable.tls.take());
    session
        .connections
        .api
        .host()
        .clone()
        .spawn(Box::pin(async move {
            let MovableConnection { adapter, input, .. } = &mut movable;
            let moving = super::serve(&session, &socket, adapter, input).await;
            let moved = moving.and_then(|_| duplicate(&session, &socket));
            movable.tls = socket.into_tls();
            let Some((to, moved)) = moving.zip(moved) else {
                count_address(&session.connections, session.peer, -1).await;
                return;
            };
            let client = session.take_client();
            session.counters().connections_moved.add(1);
            let arrived = mailbox(&session.connections).call(to, move |connections| {
                host(connections.register(client), adopt(moved), movable);
            });
            // The session counts against the connection limit until the other shard's does.
            arrived.await;
        }));
}

fn adopt(socket: OwnedFd) -> TcpStream {
    // SAFETY: the descriptor is a connected stream socket, and its ownership passes here.
    unsafe { TcpStream::from_raw_fd(socket.into_raw_fd()) }
}

/// glommio cannot give a stream's descriptor up.
fn duplicate(session: &Session, socket: &Socket) -> Option<OwnedFd> {
    let duplicate = socket.descriptor().try_clone_to_owned();
    if duplicate.is_err() {
        tracing::warn!(peer = %session.peer, "no descriptor to move a connection; closing it");
    }
    duplicate.ok()
}
