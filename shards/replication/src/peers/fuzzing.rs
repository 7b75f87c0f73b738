//! The receiving end of a link, over bytes in memory.

use bytes::Bytes;
use futures_lite::future::block_on;
use futures_lite::io::Cursor;

use super::handshake::Greeting;
use super::pipe::{Pipe, Reader};

/// The messages that follow a greeting, up to the first fault. The proofs between are left out.
pub fn read_link(bytes: &[u8]) -> Option<Vec<Bytes>> {
    block_on(async {
        let mut stream = Cursor::new(bytes.to_vec());
        let greeting = Greeting::read(&mut stream).await.ok()?;
        assert!(bytes.starts_with(&greeting.encode()));
        let (mut reader, mut messages) = (Reader::new(Pipe::layered(stream)), Vec::new());
        while let Ok(Some(message)) = reader.next().await {
            messages.push(message);
        }
        Some(messages)
    })
}
