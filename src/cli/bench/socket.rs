//! A blocking connection to a broker, in clear or with TLS.

use std::future::poll_fn;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::time::Duration;

use futures_lite::future::block_on;
use futures_lite::io::AssertAsync;
use millrace_shards::Tls;

use super::args::Plan;
use super::error::BenchError;

pub(super) struct Socket {
    pub(super) tcp: TcpStream,
    /// Its handshake is over.
    pub(super) tls: Option<Tls>,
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

fn tls_handshake(plan: &Plan, server: SocketAddr, tcp: &mut TcpStream) -> io::Result<Option<Tls>> {
    let Some(tls) = &plan.access.tls else {
        return Ok(None);
    };
    let is_this_one = |named: &String| resolve(named).is_ok_and(|found| found.ip() == server.ip());
    let address = (plan.args.server.clone().filter(is_this_one)).unwrap_or(server.to_string());
    let (settings, name) = tls.towards(&address).map_err(io::Error::other)?;
    block_on(Tls::connect(settings, name, &mut AssertAsync::new(tcp))).map(Some)
}

impl Read for Socket {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        match &mut self.tls {
            Some(tls) => block_on(poll_fn(|cx| {
                tls.poll_read(cx, &mut AssertAsync::new(&self.tcp), out)
            })),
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
        let tcp = &mut AssertAsync::new(&self.tcp);
        let taken = block_on(poll_fn(|cx| tls.poll_write(cx, tcp, bytes)))?;
        block_on(poll_fn(|cx| tls.poll_flush(cx, tcp))).map(|()| taken)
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
