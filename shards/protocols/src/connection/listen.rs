//! Taking connections in, and handing one to another shard.

use std::cell::RefCell;
use std::io::ErrorKind;
use std::marker::PhantomData;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_lite::future::{or, yield_now};
use millrace_broker::api::Routing;
use millrace_broker::api::limits::ADDRESS_CONNECTIONS_KEY;
use millrace_runtime::net::{self, Stream};
use millrace_state::cluster::{ClientProtocol, Listener};

use super::adapter::Adapter;
use super::connections::{Connections, Registration};
use super::http2::{self, Service};
use super::input::Input;
use super::serve::serve;
use super::session::{ClientInfo, Session, Transport};
use super::socket::Socket;
use crate::security::{self, Certificates, HANDSHAKE_RECORD, Tls, Worker};

/// After a failed accept, such as one with no descriptor to spare.
const ACCEPT_PAUSE: Duration = Duration::from_millis(20);
/// Stands for the broker's own process. No packet comes from this address.
const EMBEDDED_PEER: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::UNSPECIFIED), 0);

/// All of a connection that is not its socket.
struct MovableConnection<A> {
    adapter: A,
    input: Input,
    tls: Option<Box<RefCell<Tls>>>,
}

/// How a connection is served once it has been admitted.
trait Protocol: 'static {
    const ROUTING: Routing;

    fn spawn(self, registration: Registration, stream: Stream, tls: Option<Box<RefCell<Tls>>>);
}

struct Frames<A>(A);

impl<A: Adapter> Protocol for Frames<A> {
    const ROUTING: Routing = A::ROUTING;

    fn spawn(self, registration: Registration, stream: Stream, tls: Option<Box<RefCell<Tls>>>) {
        let movable = MovableConnection {
            adapter: self.0,
            input: Input::default(),
            tls,
        };
        spawn_connection(registration, stream, movable);
    }
}

struct Streams<S>(PhantomData<S>);

impl<S: Service> Protocol for Streams<S> {
    const ROUTING: Routing = S::ROUTING;

    fn spawn(self, registration: Registration, stream: Stream, tls: Option<Box<RefCell<Tls>>>) {
        let host = registration.connections.api().host().clone();
        host.spawn(Box::pin(async move {
            let (connections, session) = (&registration.connections, &registration.session);
            let _held = connections.hold_for_tls(session, tls.is_some());
            http2::serve::<S>(connections, session, &Socket::new(stream, tls)).await;
            connections.count_address(session.peer.ip(), -1).await;
        }));
    }
}

/// Accepts until it is dropped. Every shard does so on a duplicate of one non-blocking socket.
/// `tls` does the handshakes. If the listener has it without demanding TLS, each client chooses.
pub async fn accept<A: Adapter + Default>(
    connections: Rc<Connections>,
    socket: OwnedFd,
    listener: Arc<Listener>,
    tls: Option<Worker<Certificates>>,
) {
    accept_with(connections, socket, listener, tls, || Frames(A::default())).await;
}

/// As [`accept`], for a protocol over HTTP/2.
pub async fn accept_http2<S: Service>(
    connections: Rc<Connections>,
    socket: OwnedFd,
    listener: Arc<Listener>,
    tls: Option<Worker<Certificates>>,
) {
    accept_with(connections, socket, listener, tls, || {
        Streams::<S>(PhantomData)
    })
    .await;
}

async fn accept_with<P: Protocol>(
    connections: Rc<Connections>,
    socket: OwnedFd,
    listener: Arc<Listener>,
    tls: Option<Worker<Certificates>>,
    protocol: impl Fn() -> P,
) {
    let socket = net::Listener::from(socket);
    connections.has_tls.update(|has| has || listener.has_tls);
    loop {
        match socket.accept().await {
            Ok((stream, peer)) => {
                if rustix::net::sockopt::set_tcp_nodelay(&stream, true).is_ok() {
                    let mut client = ClientInfo::new(peer, Transport::Plain, listener.clone());
                    if listener.protocol == ClientProtocol::RocketMq
                        && let Ok(Ok(local)) =
                            rustix::net::getsockname(&stream).map(SocketAddr::try_from)
                    {
                        client.local_address = local.ip();
                    }
                    admit(&connections, stream, peer, client, tls.clone(), protocol());
                }
                yield_now().await;
            }
            Err(error) => {
                tracing::debug!(%error, "accept failed");
                connections.api().host().sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}

/// Serves one end of a socket pair, whose other end is in this process.
pub fn accept_embedded(
    connections: &Rc<Connections>,
    end: OwnedFd,
    listener: Arc<Listener>,
    adapter: impl Adapter,
) {
    let client = ClientInfo::new(EMBEDDED_PEER, Transport::Embedded, listener);
    admit(
        connections,
        end.into(),
        EMBEDDED_PEER,
        client,
        None,
        Frames(adapter),
    );
}

fn admit<P: Protocol>(
    connections: &Rc<Connections>,
    mut stream: Stream,
    peer: SocketAddr,
    client: ClientInfo,
    handshakes: Option<Worker<Certificates>>,
    protocol: P,
) {
    if let Some(limit) = connections.reached_limit() {
        return refuse(connections, peer, limit);
    }
    let registration = connections.register(client, P::ROUTING);
    connections.api().host().spawn(Box::pin(async move {
        let (connections, session) = (&registration.connections, &registration.session);
        if !connections.count_address(peer.ip(), 1).await {
            return refuse(connections, peer, ADDRESS_CONNECTIONS_KEY);
        }
        session.counters().connections_accepted.add(1);
        let mut tls = None;
        if let Some(worker) = &handshakes {
            match Box::pin(accept_tls(session, worker, &mut stream)).await {
                Handshake::Done(accepted) => tls = Some(accepted),
                Handshake::Skipped => {}
                Handshake::Failed => {
                    connections.count_address(peer.ip(), -1).await;
                    return;
                }
            }
        }
        protocol.spawn(registration, stream, tls);
    }));
}

fn refuse(connections: &Connections, peer: SocketAddr, limit: &str) {
    connections.resources.counters.connections_refused.add(1);
    if connections.api().limits().note(limit).is_power_of_two() {
        tracing::warn!(%peer, "refusing connections at {limit}");
    }
}

enum Handshake {
    Done(Box<RefCell<Tls>>),
    /// The client does without TLS, where it may.
    Skipped,
    /// Or it timed out, or the broker stopped first.
    Failed,
}

async fn accept_tls(
    session: &Session,
    worker: &Worker<Certificates>,
    stream: &mut Stream,
) -> Handshake {
    let (counters, timeouts) = (session.counters(), &session.timeouts);
    timeouts.handshake_since.set(session.now());
    let interrupted = async {
        or(session.control.stop().wait(), timeouts.expired.wait()).await;
        None
    };
    let alpn = (session.listener.protocol == ClientProtocol::RocketMqGrpc).then_some(&b"h2"[..]);
    let handshake = async {
        // No frame is so large that its length begins with that byte, and HTTP/2 begins with a P.
        if !session.listener.has_tls && stream.peek().await.ok()?? != HANDSHAKE_RECORD {
            return Some(Ok(None));
        }
        Some(security::accept(worker, alpn, stream).await.map(Some))
    };
    let Some(result) = or(interrupted, handshake).await else {
        return Handshake::Failed;
    };
    match result {
        Ok(None) => return Handshake::Skipped,
        Ok(Some(tls)) => {
            session.transport.set(Transport::Tls);
            counters.tls_handshakes.add(1);
            if let Some(certificate) = tls.peer_certificate() {
                session.log_in_by_certificate(certificate);
            }
            return Handshake::Done(Box::new(RefCell::new(tls)));
        }
        // Health checks connect and leave.
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => {}
        Err(error) => {
            let count = counters.failed_tls_handshakes.add(1);
            if count <= 8 || count.is_power_of_two() {
                let listener = &session.listener.name;
                tracing::warn!(peer = %session.peer, listener, %error, count, "a TLS handshake failed");
            }
        }
    }
    Handshake::Failed
}

/// Serves a connection on this shard, and then closes it or hands it to another.
fn spawn_connection<A: Adapter>(
    registration: Registration,
    stream: Stream,
    mut movable: MovableConnection<A>,
) {
    let socket = Socket::new(stream, movable.tls.take());
    let host = registration.connections.api().host().clone();
    host.spawn(Box::pin(async move {
        let (connections, session) = (&registration.connections, &registration.session);
        let _held = connections.hold_for_tls(session, socket.has_tls());
        let moving = serve(
            connections,
            session,
            &socket,
            &mut movable.adapter,
            &mut movable.input,
        )
        .await;
        let Some(to) = moving else {
            drop(socket);
            connections.count_address(session.peer.ip(), -1).await;
            return;
        };
        let moved;
        (moved, movable.tls) = socket.into_parts();
        let client = session.take_client();
        session.counters().connections_moved.add(1);
        let arrived = connections.mailbox.call(to, move |there| {
            spawn_connection(there.register(client, A::ROUTING), moved.into(), movable);
        });
        // It counts against the connection limit here until the other shard counts it.
        arrived.await;
        drop(registration);
    }));
}
