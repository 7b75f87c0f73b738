//! Opening connections. Whatever must happen before a connection's first
//! request happens in [`dial`], and nowhere else.

use std::io;
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::time::Duration;

use async_io::Async;
use futures_rustls::TlsConnector;
use millrace_wire::v2::{Command, OkLine, RequestWriter};

use crate::config::{Config, IN_PROCESS};
use crate::connection::{Address, Connection, Transport, exchange};
use crate::error::Error;
use crate::retry::within;

/// Connects to one broker, shakes hands and logs in, within `limit`.
pub(crate) async fn dial(
    config: &Config,
    address: &Address,
    limit: Duration,
) -> Result<Connection, Error> {
    let attempt = async {
        let stream = open_transport(config, address).await?;
        let mut connection = Connection::negotiate(address, stream, config.compression).await?;
        log_in(config, &mut connection).await?;
        Ok(connection)
    };
    within(limit, attempt).await.map_err(|error| {
        let cause = match error {
            Error::Connect { .. } | Error::Broker(_) | Error::Invalid(_) => return error,
            Error::Timeout(_) => io::Error::new(io::ErrorKind::TimedOut, error),
            _ if config.tls.is_some() || **address == *IN_PROCESS => {
                io::Error::other(format!("no Wire v2 handshake ({error})"))
            }
            _ => io::Error::other(format!("no Wire v2 handshake ({error}); does it need TLS?")),
        };
        failure(address, cause)
    })
}

async fn log_in(config: &Config, connection: &mut Connection) -> Result<(), Error> {
    let mut payload = Vec::new();
    match (&config.credentials, &config.jwt) {
        (None, None) => return Ok(()),
        (Some(credentials), None) => {
            RequestWriter::new(&mut payload)
                .field("principal", &credentials.user)
                .field("token", &credentials.token);
        }
        (None, Some(jwt)) => {
            RequestWriter::new(&mut payload)
                .field("mechanism", "OAUTHBEARER")
                .field("token", jwt.current()?);
        }
        (Some(_), Some(_)) => {
            return Err(Error::Invalid("set credentials or jwt, not both".into()));
        }
    }
    let [reply] = exchange(connection, Command::AUTH, &payload).await?;
    let line = OkLine::decode(&reply)?;
    if let Some(left_ms) = line.get("expires_in_ms").and_then(|it| it.parse().ok()) {
        connection.note_login_expiry(Duration::from_millis(left_ms));
    }
    Ok(())
}

fn failure(address: &str, source: io::Error) -> Error {
    Error::Connect {
        address: address.to_owned(),
        source: source.into(),
    }
}

async fn open_transport(config: &Config, address: &str) -> Result<Box<dyn Transport>, Error> {
    if let Some(connector) = config.connector.as_ref().filter(|_| address == IN_PROCESS) {
        return match (connector.0)().await.and_then(Async::new) {
            Ok(stream) => Ok(Box::new(stream)),
            Err(error) if error.kind() == io::ErrorKind::NotConnected => {
                Err(Error::Invalid("the embedded broker has stopped".into()))
            }
            Err(error) => Err(failure(address, error)),
        };
    }
    let socket = (open_socket(address).await).map_err(|error| failure(address, error))?;
    let Some(tls) = &config.tls else {
        return Ok(Box::new(socket));
    };
    let (settings, name) = tls.towards(address)?;
    match TlsConnector::from(settings).connect(name, socket).await {
        Ok(stream) => Ok(Box::new(stream)),
        Err(error) => Err(failure(
            address,
            io::Error::other(format!("no TLS handshake ({error})")),
        )),
    }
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
