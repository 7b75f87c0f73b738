//! A blocking connection to a broker, in clear or with TLS.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::time::Duration;

use futures_rustls::rustls::{ClientConnection, Stream};

use super::args::Plan;
use super::error::BenchError;

pub(super) struct Socket {
    pub(super) tcp: TcpStream,
    /// Its handshake is over.
    pub(super) tls: Option<ClientConnection>,
}

impl Socket {
    pub(super) fn dial(plan: &Plan, server: SocketAddr) -> Result<Self, BenchError> {
        let connect = || {
            let mut tcp = TcpStream::connect_timeout(&server, Duration::from_secs(10))?;
            tcp.set_nodelay(true)?;
            tcp.set_read_timeout(Some(BROKER_TIMEOUT))?;
            tcp.set_write_timeout(Some(BROKER_TIMEOUT))?;
            let tls = tls_handshake(plan, server, &mut tcp)?;
            Ok(Self { tcp, tls })
        };
        connect().map_err(BenchError::io(format!("connect to {server}")))
    }
}

fn tls_handshake(
    plan: &Plan,
    server: SocketAddr,
    tcp: &mut TcpStream,
) -> io::Result<Option<ClientConnection>> {
    let Some(tls) = &plan.access.tls else {
        return Ok(None);
    };
    let is_this_one = |named: &String| resolve(named).is_ok_and(|found| found.ip() == server.ip());
    let address = (plan.args.server.clone().filter(is_this_one)).unwrap_or(server.to_string());
    let (settings, name) = tls.towards(&address).map_err(io::Error::other)?;
    let mut connection = ClientConnection::new(settings, name).map_err(io::Error::other)?;
    while connection.is_handshaking() {
        connection.complete_io(tcp)?;
    }
    Ok(Some(connection))
}

impl Read for Socket {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        match &mut self.tls {
            Some(tls) => Stream::new(tls, &mut self.tcp).read(out),
            None => self.tcp.read(out),
        }
    }
}

impl Write for Socket {
    /// Returns once the bytes have left.
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let Some(tls) = &mut self.tls else {
            return self.tcp.write(bytes);
        };
        let mut stream = Stream::new(tls, &mut self.tcp);
        let taken = stream.write(bytes)?;
        stream.flush().map(|()| taken)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn resolve(server: &str) -> Result<SocketAddr, BenchError> {
    // A broker listens on IPv4 unless told otherwise, whatever `localhost` resolves to first.
    let best = |addresses: std::vec::IntoIter<SocketAddr>| {
        addresses
            .min_by_key(SocketAddr::is_ipv6)
            .ok_or(io::ErrorKind::NotFound.into())
    };
    server
        .to_socket_addrs()
        .and_then(best)
        .map_err(BenchError::io(format!("resolve {server:?}")))
}

/// How long a broker may keep the load generator waiting.
pub(super) const BROKER_TIMEOUT: Duration = Duration::from_secs(60);
