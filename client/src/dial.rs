//! Opening connections. Whatever must happen before a connection's first
//! request happens in [`dial`], and nowhere else.

use std::io;
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::time::Duration;

use async_io::Async;

use crate::connection::Connection;
use crate::nodes::Address;
use crate::retry::within;
use crate::{Config, Error};

/// Connects to one broker and shakes hands, within `limit`.
pub(crate) async fn dial(
    config: &Config,
    address: &Address,
    limit: Duration,
) -> Result<Connection, Error> {
    let failed = |source: io::Error| Error::Connect {
        address: address.to_string(),
        source: source.into(),
    };
    let attempt = async {
        let stream = Box::new(open_socket(address).await.map_err(failed)?);
        Connection::negotiate(address, stream, config.compression).await
    };
    within(limit, attempt).await.map_err(|error| match error {
        Error::Connect { .. } | Error::Broker(_) => error,
        Error::Timeout(_) => failed(io::Error::new(io::ErrorKind::TimedOut, error)),
        _ => failed(io::Error::other(format!("no Wire v2 handshake ({error})"))),
    })
}

async fn open_socket(address: &str) -> io::Result<Async<TcpStream>> {
    let mut result = Err(io::Error::other("the name has no address"));
    for candidate in resolve(address).await? {
        result = Async::<TcpStream>::connect(candidate).await;
        if let Ok(stream) = &result {
            stream.get_ref().set_nodelay(true)?;
            break;
        }
    }
    result
}

async fn resolve(address: &str) -> io::Result<Vec<SocketAddr>> {
    if let Ok(literal) = address.parse() {
        return Ok(vec![literal]);
    }
    // The system's resolver blocks, so it gets a thread to itself.
    let (address, (sender, receiver)) = (address.to_owned(), async_channel::bounded(1));
    std::thread::Builder::new()
        .name("millrace-resolve".into())
        .spawn(move || _ = sender.try_send(address.to_socket_addrs().map(Vec::from_iter)))?;
    receiver.recv().await.map_err(io::Error::other)?
}
