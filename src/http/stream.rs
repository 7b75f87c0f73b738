//! A non-blocking socket, with or without TLS.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;

use futures_rustls::rustls::{self, ServerConfig, ServerConnection};

pub(super) struct Stream {
    pub socket: TcpStream,
    tls: Option<Box<ServerConnection>>,
}

impl Stream {
    pub fn new(socket: TcpStream, tls: Option<Arc<ServerConfig>>) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        let tls = tls.map(|config| ServerConnection::new(config).map(Box::new));
        let tls = tls.transpose().map_err(io::Error::other)?;
        Ok(Self { socket, tls })
    }

    pub fn has_tls(&self) -> bool {
        self.tls.is_some()
    }

    /// Whether TLS has bytes that the socket has yet to take.
    pub fn has_unsent(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.wants_write())
    }

    pub fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match &mut self.tls {
            Some(tls) => rustls::Stream::new(&mut **tls, &mut self.socket).read(buffer),
            None => self.socket.read(buffer),
        }
    }

    pub fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match &mut self.tls {
            Some(tls) => rustls::Stream::new(&mut **tls, &mut self.socket).write(bytes),
            None => self.socket.write(bytes),
        }
    }

    /// Sends what is left, and ends the writing. After `WouldBlock`, call it again.
    pub fn finish(&mut self) -> io::Result<()> {
        if let Some(tls) = &mut self.tls {
            tls.send_close_notify();
            while tls.wants_write() {
                tls.write_tls(&mut self.socket)?;
            }
        }
        self.socket.shutdown(Shutdown::Write)
    }
}
