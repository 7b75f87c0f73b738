//! The replies to POLL_CHECKS and LIST_HALVES.

use serde::{Deserialize, Serialize};

use millrace_model::binary::{DecodeError, Reader, put_bytes};

/// The broker's question to a producer: should this half message be delivered?
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HalfCheck<'a> {
    /// The text of its handle.
    pub handle: &'a str,
    /// How often it has been asked about, this time included.
    pub checks: u32,
    /// The record batch as it was prepared.
    pub batch: &'a [u8],
}

impl<'a> HalfCheck<'a> {
    /// Appends it to a reply, which is any number of these.
    pub fn encode(&self, out: &mut Vec<u8>) {
        put_bytes(out, self.handle);
        out.extend_from_slice(&self.checks.to_be_bytes());
        put_bytes(out, self.batch);
    }

    /// Reads a whole reply.
    pub fn decode_all(payload: &'a [u8]) -> Result<Vec<Self>, DecodeError> {
        let (mut reader, mut checks) = (Reader(payload), Vec::new());
        while !reader.0.is_empty() {
            checks.push(Self {
                handle: reader.text("handle")?,
                checks: reader.u32("check count")?,
                batch: reader.bytes("batch")?,
            });
        }
        Ok(checks)
    }
}

/// A half message that awaits its decision.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HalfDescription {
    /// The text of its handle.
    pub handle: String,
    /// The topic.
    pub topic: String,
    /// The partition.
    pub partition: u32,
    /// The producer group that is asked to decide it.
    pub group: String,
    /// When the broker took it, in milliseconds since the Unix epoch.
    pub prepared_at: i64,
    /// How often producers have been asked about it.
    pub checks: u32,
    /// Whether the broker has given up asking.
    pub parked: bool,
}

/// One page of half messages.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HalfPage {
    /// In no particular order.
    pub halves: Vec<HalfDescription>,
    /// The `after` field of the next request, unless this is the last page.
    pub next: Option<String>,
}
