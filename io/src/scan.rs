//! Reads a segment from front to back, with a few large reads in flight.

use std::io;

use bytes::Bytes;
use millrace_runtime::disk::ReadBuffer;

use crate::api::Entry;
use crate::dir::{BACKGROUND_IO_BYTES, Handle};
use crate::error::IoError;
use crate::format::{FlushHeader, Position};
use crate::in_order::InOrder;
use crate::manifest::Segment;

pub(crate) struct Scanner {
    handle: Handle,
    segment: u64,
    nonce: u64,
    pub bytes: u64,
    read_bytes: u64,
    reads_in_flight: usize,
    /// The last read that completed, and the range that it asked for.
    current: Option<ReadBuffer>,
    start: u64,
    end: u64,
    requested_to: u64,
    reads: InOrder<u64, io::Result<ReadBuffer>>,
}

impl Scanner {
    pub fn new(handle: Handle, segment: &Segment) -> Self {
        Self {
            handle,
            segment: segment.id,
            nonce: segment.nonce,
            bytes: segment.bytes.get(),
            read_bytes: 1 << 20,
            reads_in_flight: 4,
            current: None,
            start: 0,
            end: 0,
            requested_to: 0,
            reads: InOrder::new(),
        }
    }

    /// A scanner with little read-ahead, for a lane that is serving.
    pub fn gentle(handle: Handle, segment: &Segment) -> Self {
        Self {
            read_bytes: BACKGROUND_IO_BYTES as u64,
            reads_in_flight: 2,
            ..Self::new(handle, segment)
        }
    }

    /// Some bytes from `offset`, a block boundary, on. Empty at the end of the file.
    pub async fn peek(&mut self, offset: u64) -> Result<&[u8], IoError> {
        if offset < self.start || offset > self.requested_to {
            self.reads = InOrder::new();
            (self.current, self.start, self.end, self.requested_to) =
                (None, offset, offset, offset);
        }
        while offset >= self.end {
            while self.reads.len() < self.reads_in_flight && self.requested_to < self.bytes {
                let bytes = self.read_bytes.min(self.bytes - self.requested_to);
                self.reads.push(
                    bytes,
                    self.handle.file.read(self.requested_to, bytes as usize),
                );
                self.requested_to += bytes;
            }
            let Some((bytes, result)) = self.reads.next().await else {
                return Ok(&[]);
            };
            (self.current, self.start, self.end) = (None, self.end, self.end + bytes);
            self.current =
                Some((self.handle.finish_read(self.start, bytes as usize, result)).await?);
        }
        let at = (offset - self.start) as usize;
        Ok(self
            .current
            .as_ref()
            .and_then(|buffer| buffer.get(at..))
            .unwrap_or_default())
    }

    pub async fn header(&mut self, offset: u64) -> Result<Option<FlushHeader>, IoError> {
        let (nonce, position) = (
            self.nonce,
            Position {
                segment: self.segment,
                offset,
            },
        );
        Ok(FlushHeader::decode(
            self.peek(offset).await?,
            nonce,
            position,
        ))
    }

    /// The bytes of a flush, or as many as the file has.
    pub async fn body(&mut self, header: &FlushHeader) -> Result<Bytes, IoError> {
        let offset = header.start.position.offset;
        let wanted = u64::from(header.bytes).min(self.bytes - offset) as usize;
        let mut flush = Vec::with_capacity(wanted);
        while flush.len() < wanted {
            let part = self.peek(offset + flush.len() as u64).await?;
            if part.is_empty() {
                break;
            }
            flush.extend_from_slice(&part[..part.len().min(wanted - flush.len())]);
        }
        Ok(flush.into())
    }

    /// The entries of a flush, if it is whole.
    pub async fn entries(
        &mut self,
        header: &FlushHeader,
    ) -> Result<Option<Vec<(Position, Entry)>>, IoError> {
        Ok(header.decode_entries(&self.body(header).await?))
    }
}
