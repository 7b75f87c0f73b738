//! Asking a node for `/metrics`, with TLS and a login where it needs them.

use std::cell::Cell;
use std::io::{self, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use futures_rustls::rustls::{ClientConnection, StreamOwned};
use millrace_client::{Credentials, Tls, TlsOptions};

const TIMEOUT: Duration = Duration::from_secs(5);
const BYTES_MAX: u64 = 64 << 20;

pub struct MetricsPort {
    /// `HOST:PORT`.
    address: String,
    tls: Option<Tls>,
    /// The value of the Authorization header, or what to do for lack of one.
    login: Result<String, &'static str>,
    /// The token is not sent before the port has asked for it.
    wants_login: Cell<bool>,
}

impl MetricsPort {
    /// `target` is `HOST:PORT`, alone or after `http://` or `https://`. The options for TLS are often in
    /// the environment for the client listeners' sake, so they do not turn it on here.
    pub fn new(
        target: &str,
        credentials: Option<&Credentials>,
        tls: Option<&Tls>,
    ) -> Result<Self, String> {
        let (scheme, address) = target.split_once("://").unwrap_or(("", target));
        let login = match credentials {
            None => Err("it needs a login: give --user and --token-file"),
            Some(_) if scheme.is_empty() && tls.is_some() => Err(
                "it needs a login, and has no TLS: set observability.metrics_tls and write https:// \
                 before the address, or write http:// to send the token in clear",
            ),
            Some(Credentials { user, token, .. }) => {
                Ok(BASE64_STANDARD.encode(format!("{user}:{token}")))
            }
        };
        let tls = match (scheme, tls) {
            ("" | "http", _) => None,
            ("https", Some(tls)) => Some(tls.clone()),
            ("https", None) => {
                Some(Tls::load(&TlsOptions::default()).map_err(|it| it.to_string())?)
            }
            _ => {
                return Err("--metrics takes HOST:PORT, alone or after http:// or https://".into());
            }
        };
        Ok(Self {
            address: address
                .trim_end_matches("/metrics")
                .trim_end_matches('/')
                .into(),
            tls,
            login,
            wants_login: Cell::new(false),
        })
    }

    /// The body of the page.
    pub fn read(&self) -> io::Result<String> {
        let reply = self.request()?;
        let (head, body) = reply.split_once("\r\n\r\n").unwrap_or_default();
        let problem = match (head.split(' ').nth(1), &self.login) {
            (Some("401"), Err(advice)) => advice,
            (Some("401"), Ok(_)) if !self.wants_login.replace(true) => return self.read(),
            (Some("401"), Ok(_)) => "the user or the token is wrong",
            (Some("403"), _) => "this user may not describe the cluster",
            // A TLS alert.
            (None, _) if reply.starts_with('\x15') => {
                "it has TLS: write https:// before the address"
            }
            _ => return Ok(body.into()),
        };
        Err(io::Error::other(problem))
    }

    fn request(&self) -> io::Result<String> {
        let address = self
            .address
            .to_socket_addrs()?
            .min_by_key(|it| it.is_ipv6());
        let socket =
            TcpStream::connect_timeout(&address.ok_or(io::ErrorKind::AddrNotAvailable)?, TIMEOUT)?;
        socket.set_read_timeout(Some(TIMEOUT))?;
        let Some(tls) = &self.tls else {
            return self.exchange(socket);
        };
        let (config, name) = tls.towards(&self.address).map_err(io::Error::other)?;
        let connection = ClientConnection::new(config, name).map_err(io::Error::other)?;
        self.exchange(StreamOwned::new(connection, socket))
    }

    fn exchange(&self, mut stream: impl Read + Write) -> io::Result<String> {
        let mut request = format!("GET /metrics HTTP/1.1\r\nHost: {}\r\n", self.address);
        if let (Ok(login), true) = (&self.login, self.wants_login.get()) {
            request += &format!("Authorization: Basic {login}\r\n");
        }
        stream.write_all((request + "Connection: close\r\n\r\n").as_bytes())?;
        let mut reply = Vec::new();
        stream.take(BYTES_MAX).read_to_end(&mut reply)?;
        Ok(String::from_utf8_lossy(&reply).into())
    }
}
