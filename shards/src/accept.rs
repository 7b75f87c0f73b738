//! What happens to a client's batch before its lane sees it: it is held to its topic's rules, and
//! gets the topic's time and codec.

use std::rc::Rc;

use futures_lite::future::yield_now;
use millrace_runtime::{Permit, Task};
use millrace_state::Topic;
use millrace_state::producers::Producer;
use millrace_state::settings::Compression;
use millrace_wire::batch::{self, Batch, BatchError, ErrorKind, RecordRules, SPARE_BYTES};
use millrace_wire::compression::{Codec, Compressor, Levels};

use crate::Shard;
use crate::connection::{Reply, Step};
use crate::lane::NewBatch;
use crate::limits::DECOMPRESSED_KEY;
use crate::options::Sizes;

/// Smaller batches seldom shrink by enough to pay for unpacking them at each read.
const PACK_BYTES_MIN: usize = 256;
/// A larger batch is packed in slices.
const PACK_AT_ONCE_BYTES_MAX: usize = 2 << 20;

/// The protocol that a batch came by. Only Kafka's refuses a keyless record on a compacted topic,
/// and they count a topic's size limit differently.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Protocol {
    Kafka,
    Wire,
}

/// A batch that its topic takes. It has no producer yet.
pub(crate) struct Accepted {
    pub batch: NewBatch,
    /// The latest record time.
    pub max_timestamp: i64,
    /// To hold until it is stored: its request's, unless it has outgrown that.
    pub permit: Rc<Permit>,
}

impl Accepted {
    /// For a batch that is stored only after its connection's earlier replies. The budget for
    /// grown batches is shared, and must not wait for those, so such a batch is a barrier instead.
    pub fn for_query(self, request: &Rc<Permit>) -> (NewBatch, fn(Task<Reply>) -> Step) {
        match Rc::ptr_eq(&self.permit, request) {
            true => (self.batch, Step::Query),
            false => (self.batch, Step::Barrier),
        }
    }
}

impl Shard {
    /// Checks a batch that a client built, and copies it for storing, in its topic's codec.
    pub(crate) async fn accept_batch(
        &self,
        sent: &Batch<'_>,
        topic: &Topic,
        protocol: Protocol,
        permit: &Rc<Permit>,
    ) -> Result<Accepted, BatchError> {
        let settings = &topic.settings;
        let sizes = match protocol {
            Protocol::Kafka => self.options.kafka_sizes(settings),
            Protocol::Wire => self.options.wire_sizes(settings),
        };
        sizes.check_batch(sent.bytes())?;
        sent.validate_header()?;
        let codec = settings.codec.filter(|codec| *codec != sent.codec());
        // Taken first, so that no batch waits for it expanded.
        let _turn = match codec {
            Some(_) => Some(self.recoding.lock().await),
            None => None,
        };
        let expanded = match sent.codec() {
            Codec::None => None,
            _ => Some(self.expand(sent, sizes).await?),
        };
        let plain = expanded.as_deref().unwrap_or(sent.body());
        let found = sent.validate_records(plain, sizes.record_bytes_max)?;
        let rules = RecordRules {
            needs_key: protocol == Protocol::Kafka && settings.cleanup_policy.compacts(),
            expanded_bytes_max: settings.expanded_record_bytes_max,
            ..self.time_rules(topic)
        };
        sent.check_rules(plain, &found, &rules)?;

        let mut permit = permit.clone();
        let mut bytes = match codec {
            Some(codec) => {
                let bytes = Box::pin(encode(sent, plain, codec, settings.levels)).await;
                sizes.check_batch(&bytes)?;
                if bytes.len() > sent.bytes().len() {
                    permit = Rc::new(self.regrown.reserve(bytes.len()).await);
                }
                bytes
            }
            None => {
                let mut bytes = Vec::with_capacity(sent.bytes().len() + SPARE_BYTES);
                bytes.extend_from_slice(sent.bytes());
                bytes
            }
        };
        // The time index trusts this field.
        if found.max_timestamp != sent.max_timestamp() {
            batch::set_max_timestamp(&mut bytes, found.max_timestamp);
        }
        Ok(Accepted {
            batch: NewBatch::new(bytes, sent.count(), Producer::Anonymous),
            max_timestamp: found.max_timestamp,
            permit,
        })
    }

    async fn expand(&self, batch: &Batch<'_>, sizes: Sizes) -> Result<Vec<u8>, BatchError> {
        let largest = sizes.batch_bytes_max.max(self.options.record_frame_bytes());
        let bytes_max = self.options.decompressed_bytes_max.unwrap_or(4 * largest);
        let plain = self.inflate_batch(batch, bytes_max).await;
        plain.inspect_err(|error| {
            if error.kind() == ErrorKind::TooLarge {
                self.context.limits.note(DECOMPRESSED_KEY);
            }
        })
    }

    /// The times that `topic` lets a record have now.
    pub(crate) fn time_rules(&self, topic: &Topic) -> RecordRules {
        let (settings, bounds) = (&topic.settings, topic.settings.time_bounds);
        if settings.stamps_records || bounds == Default::default() {
            return RecordRules::default();
        }
        let now_ms = self.host.wall_ms();
        RecordRules {
            earliest_ms: bounds.before_ms.map(|bound| now_ms.saturating_sub(bound)),
            latest_ms: bounds.after_ms.map(|bound| now_ms.saturating_add(bound)),
            ..RecordRules::default()
        }
    }

    /// Gives the records the broker's time if their topic says so, and returns that time.
    pub(crate) fn stamp(&self, batch: &mut NewBatch, topic: &Topic) -> Option<i64> {
        let now_ms = topic.settings.stamps_records.then(|| self.host.wall_ms())?;
        batch::set_log_append_time(&mut batch.bytes, now_ms);
        Some(now_ms)
    }

    /// Compresses a batch that is not compressed yet: with the codec that its topic gives readers,
    /// or else for the disk alone, if the topic says so and it shrinks.
    pub async fn pack(&self, new: &mut NewBatch, topic: &Topic) {
        let (settings, plain_bytes) = (&topic.settings, new.bytes.len());
        let served = settings.codec.filter(|codec| *codec != Codec::None);
        let packs = settings.compression == Compression::Zstd && plain_bytes >= PACK_BYTES_MIN;
        if (served.is_none() && !packs) || new.holding.is_some() {
            return;
        }
        let batch = Batch::parse(&new.bytes).ok();
        let Some(batch) = batch.filter(|batch| batch.codec() == Codec::None) else {
            return;
        };
        let packed = if served.is_none() && plain_bytes <= PACK_AT_ONCE_BYTES_MAX {
            batch.recompress(Codec::Zstd, plain_bytes).ok()
        } else {
            let _turn = self.packing.lock().await;
            let codec = served.unwrap_or(Codec::Zstd);
            Some(Box::pin(encode(&batch, batch.body(), codec, settings.levels)).await)
        };
        if let Some(packed) = packed.filter(|it| served.is_some() || it.len() < plain_bytes) {
            new.bytes = packed;
            new.unpacked_bytes = served.is_none().then_some(plain_bytes as u32);
        }
        yield_now().await;
    }
}

/// `batch`, whose records are `plain`, in `codec`. Callers box it, to keep their own futures small.
async fn encode(batch: &Batch<'_>, plain: &[u8], codec: Codec, levels: Levels) -> Vec<u8> {
    let mut compressor = Compressor::new(codec, levels, plain);
    while !compressor.step() {
        yield_now().await;
    }
    batch.with_body(codec, &compressor.finish())
}
