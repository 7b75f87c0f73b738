//! TCP as the links need it: quick to notice a dead peer, and never blocking on a host name.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use millrace_runtime::net::Stream;
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};

/// A connection is given up when the other host acknowledges nothing for this long. Without it,
/// TCP's own back-off would keep a link down for long after a partition has healed.
const SILENCE_MAX_MS: u32 = 2000;
const PROBE_PERIOD: Duration = Duration::from_secs(1);
/// How long a host name's addresses are used before it is looked up again.
const LOOKUP_PERIOD: Duration = Duration::from_secs(1);

/// Begins to connect. The first write waits for the outcome.
pub(super) fn dial(address: SocketAddr) -> io::Result<Stream> {
    let family = match address {
        SocketAddr::V4(_) => AddressFamily::INET,
        SocketAddr::V6(_) => AddressFamily::INET6,
    };
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    let socket = rustix::net::socket_with(family, SocketType::STREAM, flags, None)?;
    let stream = match rustix::net::connect(&socket, &address) {
        Ok(()) | Err(Errno::INPROGRESS) => Stream::from(socket),
        Err(error) => return Err(error.into()),
    };
    tune(&stream)?;
    Ok(stream)
}

pub(super) fn tune(socket: &Stream) -> io::Result<()> {
    sockopt::set_tcp_nodelay(socket, true)?;
    sockopt::set_tcp_user_timeout(socket, SILENCE_MAX_MS)?;
    sockopt::set_tcp_keepidle(socket, PROBE_PERIOD)?;
    sockopt::set_tcp_keepintvl(socket, PROBE_PERIOD)?;
    Ok(sockopt::set_socket_keepalive(socket, true)?)
}

/// The addresses behind one `host:port`, which take turns.
pub(super) struct Lookup {
    name: Arc<str>,
    found: Result<Vec<SocketAddr>, String>,
    stale_at: Duration,
    /// It outlives a caller that gives up, so a slow resolver costs one thread at most.
    running: Option<async_channel::Receiver<io::Result<Vec<SocketAddr>>>>,
    turn: usize,
}

impl Lookup {
    pub fn new(name: Arc<str>) -> Self {
        Self {
            name,
            found: Ok(Vec::new()),
            stale_at: Duration::ZERO,
            running: None,
            turn: 0,
        }
    }

    pub async fn next(&mut self, now: Duration) -> io::Result<SocketAddr> {
        if let Ok(address) = self.name.parse() {
            return Ok(address);
        }
        if self.running.is_none() && now >= self.stale_at {
            let ((sender, receiver), name) = (async_channel::bounded(1), self.name.clone());
            // Not glommio's one blocking thread: the log's renames would wait behind the resolver.
            std::thread::Builder::new()
                .name("resolver".into())
                .spawn(move || {
                    drop(sender.try_send(name.to_socket_addrs().map(Vec::from_iter)));
                })?;
            self.running = Some(receiver);
        }
        if let Some(running) = &self.running {
            let found = running.recv().await.map_err(io::Error::other).flatten();
            self.found = found.map_err(|error| error.to_string());
            (self.running, self.stale_at) = (None, now + LOOKUP_PERIOD);
        }
        let mut found = self.found.clone().map_err(io::Error::other)?;
        // As a listener does, prefer IPv4.
        found.sort_by_key(|address| (address.is_ipv6(), *address));
        let address = found.get(self.turn % found.len().max(1)).copied();
        self.turn += 1;
        address.ok_or_else(|| io::Error::other("the host name has no address"))
    }
}
