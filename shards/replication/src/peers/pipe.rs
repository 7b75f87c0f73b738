//! Frames on a connection: a length, the CRC32C of the message, then the message.
//!
//! Both numbers are 32 bits, big-endian. An empty frame says that the sender is closing a
//! connection that it has no use for, and that nothing was lost. The receiver answers with one.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::pin::Pin;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use crc_fast::CrcAlgorithm::Crc32Iscsi;
use crc_fast::Digest;
use futures_lite::future::yield_now;
use futures_lite::{AsyncRead, AsyncWrite};
use millrace_runtime::net::Stream;
use millrace_runtime::pace;
use rustix::net::RecvFlags;

use super::fault::Fault;
use crate::node::MESSAGE_BYTES_MAX;

const HEADER_BYTES: usize = 8;
const READ_BUFFER_BYTES: usize = 32 << 10;
/// A larger part is sent from where it lies.
const COPIED_BYTES_MAX: usize = 4 << 10;
const SLICES_MAX: usize = 256;
/// The kernel copies this much in about a tenth of a millisecond.
const STEP_BYTES_MAX: usize = 320 << 10;

trait ByteStream: AsyncRead + AsyncWrite + Unpin {}
impl<T: AsyncRead + AsyncWrite + Unpin> ByteStream for T {}

/// A connection that one task may read and write at once.
pub(super) struct Pipe {
    stream: RefCell<Box<dyn ByteStream>>,
    /// Without TLS, bulk comes straight from the socket, and `stream` is used to wait.
    plain: Option<RawFd>,
}

impl Pipe {
    pub fn plain(stream: Stream) -> Self {
        Self {
            plain: Some(stream.as_fd().as_raw_fd()),
            stream: RefCell::new(Box::new(stream)),
        }
    }

    pub fn layered(stream: impl AsyncRead + AsyncWrite + Unpin + 'static) -> Self {
        Self {
            plain: None,
            stream: RefCell::new(Box::new(stream)),
        }
    }

    pub fn is_encrypted(&self) -> bool {
        self.plain.is_none()
    }

    fn socket(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: `self.stream` keeps the descriptor open for as long as `self` is borrowed.
        self.plain.map(|raw| unsafe { BorrowedFd::borrow_raw(raw) })
    }

    /// At least one byte.
    pub async fn read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        match poll_fn(|cx| Pin::new(&mut **self.stream.borrow_mut()).poll_read(cx, buffer)).await? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            bytes => Ok(bytes),
        }
    }

    pub async fn read_array<const N: usize>(&self) -> io::Result<[u8; N]> {
        let (mut array, mut filled) = ([0; N], 0);
        while filled < N {
            filled += self.read(&mut array[filled..]).await?;
        }
        Ok(array)
    }

    async fn write(&self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        let write =
            poll_fn(|cx| Pin::new(&mut **self.stream.borrow_mut()).poll_write_vectored(cx, slices));
        match write.await? {
            0 => Err(io::ErrorKind::WriteZero.into()),
            bytes => Ok(bytes),
        }
    }

    async fn flush(&self) -> io::Result<()> {
        poll_fn(|cx| Pin::new(&mut **self.stream.borrow_mut()).poll_flush(cx)).await
    }

    pub async fn write_all(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            bytes.advance(self.write(&[IoSlice::new(bytes)]).await?);
        }
        self.flush().await
    }

    pub async fn say_goodbye(&self) -> io::Result<()> {
        self.write_all(&[0; HEADER_BYTES]).await
    }

    /// Returns once the other end has taken every message.
    pub async fn say_goodbye_and_wait(&self) -> io::Result<()> {
        self.say_goodbye().await?;
        self.read_array::<HEADER_BYTES>().await.map(drop)
    }
}

/// Frames on their way into a pipe whose socket does not block.
#[derive(Default)]
pub(super) struct Writer {
    /// None is empty.
    chunks: VecDeque<Bytes>,
    /// Follows `chunks`.
    gathered: BytesMut,
}

impl Writer {
    /// Adds the message that is `parts` joined, which are `bytes` long.
    pub fn add(&mut self, parts: Vec<Bytes>, bytes: usize) {
        let mut checksum = Digest::new(Crc32Iscsi);
        parts.iter().for_each(|part| checksum.update(part));
        self.gathered.put_u32(bytes as u32);
        self.gathered.put_u32(checksum.finalize() as u32);
        for part in parts {
            if part.len() <= COPIED_BYTES_MAX {
                self.gathered.put_slice(&part);
            } else {
                self.seal();
                self.chunks.push_back(part);
            }
        }
    }

    fn seal(&mut self) {
        if !self.gathered.is_empty() {
            self.chunks.push_back(self.gathered.split().freeze());
        }
    }

    pub async fn flush(&mut self, pipe: &Pipe) -> io::Result<()> {
        self.seal();
        while !self.chunks.is_empty() {
            let mut left = STEP_BYTES_MAX;
            let slices = self.chunks.iter().take(SLICES_MAX).map_while(|chunk| {
                let bytes = left.min(chunk.len());
                left -= bytes;
                (bytes > 0).then(|| IoSlice::new(&chunk[..bytes]))
            });
            let mut written = match &self.chunks[0] {
                only if self.chunks.len() == 1 && only.len() <= STEP_BYTES_MAX => {
                    pipe.write(&[IoSlice::new(only)]).await?
                }
                _ => pipe.write(&Vec::from_iter(slices)).await?,
            };
            while let Some(whole) = self.chunks.pop_front_if(|chunk| chunk.len() <= written) {
                written -= whole.len();
            }
            if let Some(partial) = self.chunks.front_mut() {
                partial.advance(written);
                yield_now().await;
            }
        }
        pipe.flush().await
    }
}

/// Messages out of a pipe. Each has an allocation of its own, so that none holds more than itself.
pub(super) struct Reader {
    pipe: Pipe,
    buffer: Vec<u8>,
    start: usize,
    end: usize,
}

impl Reader {
    pub fn new(pipe: Pipe) -> Self {
        Self {
            pipe,
            buffer: vec![0; READ_BUFFER_BYTES],
            start: 0,
            end: 0,
        }
    }

    /// `None` is the sender's goodbye.
    pub async fn next(&mut self) -> Result<Option<Bytes>, Fault> {
        while self.end - self.start < HEADER_BYTES {
            self.fill().await?;
        }
        let mut header = self.take(HEADER_BYTES);
        let (bytes, expected) = (header.get_u32() as usize, header.get_u32());
        if bytes > MESSAGE_BYTES_MAX {
            return Err(Fault::Malformed("a message over the size limit"));
        }
        let mut message = Vec::with_capacity(bytes);
        message.extend_from_slice(self.take(bytes));
        let mut checksum = Digest::new(Crc32Iscsi);
        checksum.update(&message);
        let mut known = message.len();
        while known < bytes {
            let end = bytes.min(known + STEP_BYTES_MAX);
            message.resize(end.max(message.len()), 0);
            let (room, mut read) = (&mut message[known..end], 0);
            if let Some(socket) = self.pipe.socket() {
                match rustix::net::recv(socket, &mut *room, RecvFlags::DONTWAIT) {
                    Ok((received, _)) => read = received,
                    Err(rustix::io::Errno::AGAIN) => {}
                    Err(error) => return Err(io::Error::from(error).into()),
                }
            } else {
                read = self.pipe.read(room).await?;
            }
            if read == 0 {
                self.fill().await?;
                let buffered = self.take(room.len());
                read = buffered.len();
                room[..read].copy_from_slice(buffered);
            }
            checksum.update(&room[..read]);
            known += read;
            pace().await;
        }
        if checksum.finalize() as u32 != expected {
            return Err(Fault::Malformed("a message with a wrong checksum"));
        }
        Ok((bytes > 0).then(|| message.into()))
    }

    pub async fn answer_goodbye(&self) -> io::Result<()> {
        self.pipe.say_goodbye().await
    }

    fn take(&mut self, bytes_max: usize) -> &[u8] {
        let start = self.start;
        self.start = self.end.min(start + bytes_max);
        &self.buffer[start..self.start]
    }

    async fn fill(&mut self) -> io::Result<()> {
        self.buffer.copy_within(self.start..self.end, 0);
        (self.start, self.end) = (0, self.end - self.start);
        self.end += self.pipe.read(&mut self.buffer[self.end..]).await?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::net::TcpListener;

    use futures_lite::future::zip;
    use millrace_runtime::uring::PREEMPT_NEVER;

    use super::super::socket;
    use super::*;

    fn on_executor(test: impl Future<Output = ()>) {
        let builder = glommio::LocalExecutorBuilder::default().preempt_timer(PREEMPT_NEVER);
        builder.make().unwrap().run(test);
    }

    fn accept(listener: &TcpListener) -> Reader {
        let stream = Stream::from(std::os::fd::OwnedFd::from(listener.accept().unwrap().0));
        Reader::new(Pipe::plain(stream))
    }

    #[test]
    fn messages_of_any_size_and_split_arrive_whole_and_in_order() {
        let sizes = [1, 7, 4096, 4097, 32_760, 32_768, 100_000, 3 << 20];
        let noise: Bytes = (0..4_u32 << 20).map(|n| (n % 251) as u8).collect();
        let pairs = sizes.iter().flat_map(|a| sizes.map(|b| (*a, b)));
        let messages: Vec<_> = pairs
            .map(|(a, b)| vec![noise.slice(..a), Bytes::new(), noise.slice(9..9 + b)])
            .collect();
        on_executor(async {
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            let pipe = Pipe::plain(socket::dial(listener.local_addr().unwrap()).unwrap());
            let mut reader = accept(&listener);
            let writing = async {
                let mut writer = Writer::default();
                for group in messages.chunks(5) {
                    for parts in group {
                        writer.add(parts.clone(), parts.iter().map(Bytes::len).sum());
                    }
                    writer.flush(&pipe).await.unwrap();
                }
                pipe.say_goodbye().await.unwrap();
            };
            let reading = async {
                for parts in &messages {
                    assert!(reader.next().await.unwrap().unwrap() == parts.concat());
                }
                assert_eq!(reader.next().await.unwrap(), None);
            };
            zip(writing, reading).await;
        });
    }

    #[test]
    fn a_damaged_oversized_or_cut_frame_is_an_error() {
        on_executor(async {
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            for (frame, problem) in [
                (&b"\0\0\0\x01\0\0\0\0x"[..], "wrong checksum"),
                (b"\xff\0\0\0\0\0\0\0", "over the size limit"),
                (b"\0\x01\0\0\0\0\0\0x", "ended"),
            ] {
                let sender = std::net::TcpStream::connect(listener.local_addr().unwrap());
                sender.unwrap().write_all(frame).unwrap();
                let fault = accept(&listener).next().await.unwrap_err().to_string();
                assert!(fault.contains(problem), "{fault}");
            }
        });
    }
}
