//! What the load generator needs from a protocol. Only setting up does I/O, and it blocks;
//! publishers and fetchers turn requests into bytes and bytes into answers.

use std::fmt::Display;
use std::net::SocketAddr;
use std::ops::Range;

use super::cursors::Cursors;
use crate::cli::bench::error::BenchError;
use crate::cli::bench::socket::Socket;

/// How long a fetch waits for records, and so how soon an idle consumer sees that the run is over.
pub(super) const POLL_WAIT_MS: u32 = 200;
pub(super) const FETCH_BYTES_MAX: u32 = 4 << 20;

/// The length of the frame at the start of some bytes, once its header is there.
pub type FrameBytes = fn(&[u8]) -> Result<Option<usize>, BenchError>;

pub trait Protocol: Send + Sync {
    /// The offsets that each partition of the plan's topic holds, or `None` if there is no topic.
    fn offsets(&self) -> Result<Option<Vec<Range<u64>>>, BenchError>;
    fn create_topic(&self) -> Result<(), BenchError>;
    fn delete_topic(&self) -> Result<(), BenchError>;
    /// The broker that serves each of the first `partitions`.
    fn leaders(&self, partitions: usize) -> Result<Vec<SocketAddr>, BenchError>;
    /// A connection that is ready for requests.
    fn connect(&self, leader: SocketAddr) -> Result<Socket, BenchError>;
    fn frame_bytes(&self) -> FrameBytes;
    /// Every request of this publisher holds `values`.
    fn publisher(&self, producer: u32, values: &[&[u8]]) -> Result<Box<dyn Publisher>, BenchError>;
    fn fetcher(&self) -> Result<Box<dyn Fetcher>, BenchError>;
}

/// The frames that begin and commit one producer's transactions.
pub trait Transactor {
    fn coordinator(&self) -> SocketAddr;
    fn begin(&self, partitions: &[usize]) -> Result<Vec<u8>, BenchError>;
    /// False if the request must be sent again.
    fn has_begun(&self, reply: &[u8]) -> Result<bool, BenchError>;
    fn commit(&self) -> Result<Vec<u8>, BenchError>;
    fn check_committed(&self, reply: &[u8]) -> Result<(), BenchError>;
}

pub trait Publisher {
    /// Gives up its transactions' frames, if its records belong in transactions.
    fn take_transactor(&mut self) -> Option<Box<dyn Transactor>> {
        None
    }
    /// Readies the next request. `first_sequence` counts from 0 in each partition, and `stamp`
    /// changes each value in place, given its position in the batch.
    fn prepare(
        &mut self,
        request: u64,
        partition: u32,
        first_sequence: u64,
        stamp: &mut dyn FnMut(u32, &mut [u8]),
    ) -> Result<(), BenchError>;
    /// The frame that was last prepared.
    fn frame(&self) -> &[u8];
    /// The request that a reply acknowledges.
    fn acknowledged(&mut self, reply: &[u8]) -> Result<u64, BenchError>;
}

pub trait Fetcher {
    /// A long poll for whatever follows `cursors`.
    fn request(&mut self, cursors: &mut Cursors) -> Result<Vec<u8>, BenchError>;
    /// Passes each value of a reply to `visit`, and moves `cursors` past them.
    fn records(
        &mut self,
        reply: &[u8],
        cursors: &mut Cursors,
        visit: &mut dyn FnMut(u32, &[u8]),
    ) -> Result<(), BenchError>;
}

pub fn bad_reply(error: impl Display) -> BenchError {
    BenchError::Reply(error.to_string())
}

pub(super) fn patch<const N: usize>(bytes: &mut [u8], at: usize, value: [u8; N]) {
    bytes[at..at + N].copy_from_slice(&value);
}

pub(super) const KEY_BYTES: usize = 8;

/// The key of a producer's record at `sequence`, if each partition has `keys`.
pub(super) fn key(keys: u64, sequence: u64) -> [u8; KEY_BYTES] {
    (sequence % keys).to_be_bytes()
}

pub(super) fn not_asked_for() -> BenchError {
    bad_reply("it holds a partition that was not asked for")
}
