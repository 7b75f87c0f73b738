//! Writing records, as every protocol does it: validate, pack, and route to the owning lane.

use std::rc::Rc;

use futures_lite::future::yield_now;
use millrace_state::producers::Producer;
use millrace_state::settings::{Compression, Durability};
use millrace_state::{Placement, Topic};
use millrace_wire::batch::{self, Batch, BatchError, SPARE_BYTES, Validated};
use millrace_wire::compression::{Codec, DecompressError};

use crate::Shard;
use crate::lane::{Append, NewBatch, Written};
use crate::mesh::Answer;

/// Smaller batches seldom shrink by enough to pay for unpacking them at each read.
const PACK_BYTES_MIN: usize = 256;

impl NewBatch {
    /// A batch of `count` records, as its producer sent it.
    pub fn new(bytes: Vec<u8>, count: u32, producer: Producer<Box<str>>) -> Self {
        Self {
            bytes,
            count,
            producer,
            unpacked_bytes: None,
        }
    }

    /// Compresses the batch if its topic says so, its producer did not, and it shrinks.
    pub async fn pack(&mut self, topic: &Topic) {
        let plain_bytes = self.bytes.len();
        if topic.settings.compression != Compression::Zstd || plain_bytes < PACK_BYTES_MIN {
            return;
        }
        if let Ok(batch) = Batch::parse(&self.bytes)
            && batch.codec() == Codec::None
            && let Ok(packed) = batch.recompress(Codec::Zstd, plain_bytes)
            && packed.len() < plain_bytes
        {
            self.bytes = packed;
            self.unpacked_bytes = Some(plain_bytes as u32);
        }
        yield_now().await;
    }
}

impl Shard {
    /// Checks a batch that a client built, and copies it for storing.
    pub(crate) async fn accept_batch(
        &self,
        batch: &Batch<'_>,
        producer: Producer<Box<str>>,
    ) -> Result<(NewBatch, Validated), BatchError> {
        let record_bytes_max = self.options.record_bytes_max;
        let bytes_max = self.options.record_frame_bytes();
        batch.validate_header()?;
        let found = if batch.codec() == Codec::None {
            batch.validate_records(batch.body(), record_bytes_max)?
        } else {
            let plain = self.inflate_batch(batch, 4 * bytes_max).await?;
            batch.validate_records(&plain, record_bytes_max)?
        };
        if batch.bytes().len() > bytes_max {
            return Err(DecompressError::TooLarge { bytes_max }.into());
        }
        let mut bytes = Vec::with_capacity(batch.bytes().len() + SPARE_BYTES);
        bytes.extend_from_slice(batch.bytes());
        // The time index trusts this field.
        if found.max_timestamp != batch.max_timestamp() {
            batch::set_max_timestamp(&mut bytes, found.max_timestamp);
        }
        Ok((NewBatch::new(bytes, batch.count(), producer), found))
    }

    /// Gives the records the broker's time if their topic says so, and returns that time.
    pub(crate) fn stamp(&self, batch: &mut NewBatch, topic: &Topic) -> Option<i64> {
        let now_ms = topic.settings.stamps_records.then(|| self.host.wall_ms())?;
        batch::set_log_append_time(&mut batch.bytes, now_ms);
        Some(now_ms)
    }

    /// Hands batches to the lane at `place`. Calls from one shard keep their order there.
    pub fn append(
        self: &Rc<Self>,
        place: Placement,
        batches: Vec<NewBatch>,
        durability: Durability,
    ) -> Answer<Written> {
        let append = Append {
            partition: place.id,
            batches,
            durability,
        };
        self.on_lane(place.lane, move |lane, responder| {
            lane.append(append, responder);
        })
    }
}
