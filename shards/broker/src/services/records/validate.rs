//! What happens to a client's batch before its lane sees it: it is held to its topic's rules, and
//! gets the topic's time and codec.

use std::rc::Rc;

use futures_lite::future::yield_now;
use millrace_model::batch::{self, Batch, BatchError, ErrorKind, RecordRules, SPARE_BYTES};
use millrace_model::compression::{Codec, Compressor, Levels};
use millrace_replication::Sizes;
use millrace_replication::cluster::Context;
use millrace_replication::limits::DECOMPRESSED_KEY;
use millrace_runtime::{Budget, Mutex, Permit};
use millrace_state::Topic;
use millrace_state::producers::Producer;
use millrace_state::settings::Compression;

use super::inflate::Inflater;
use crate::lane::NewBatch;

/// Smaller batches seldom shrink by enough to pay for unpacking them at each read.
const PACK_BYTES_MIN: usize = 256;
/// A larger batch is packed in slices.
const PACK_AT_ONCE_BYTES_MAX: usize = 2 << 20;

/// Where protocols differ on what a topic takes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum BatchRules {
    /// The topic's size limit is on each batch, and a compacted topic refuses a record with no key.
    Kafka,
    /// The topic's size limit is on each record.
    Wire,
}

/// A batch that its topic takes. It has no producer yet.
pub struct Accepted {
    pub batch: NewBatch,

    /// To hold until it is stored: its request's, unless it has outgrown that.
    pub permit: Rc<Permit>,
}

/// One for each shard.
pub struct Validator {
    context: Rc<Context>,
    inflater: Rc<Inflater>,
    /// One batch at a time changes its codec, and one is packed, which bounds the compressors'
    /// memory. The first may wait for `regrown`, whose holders may wait for the second.
    recoding: Mutex,
    packing: Mutex,
    /// Batches that grew as they changed their codec, on their way to their lanes.
    regrown: Rc<Budget>,
}

impl Validator {
    pub fn new(context: Rc<Context>, inflater: Rc<Inflater>) -> Self {
        let regrown = Budget::new(context.options.record_frame_bytes());
        Self {
            context,
            inflater,
            recoding: Mutex::default(),
            packing: Mutex::default(),
            regrown,
        }
    }

    /// Checks a batch that a client built, and copies it for storing, in its topic's codec.
    pub async fn accept_batch(
        &self,
        sent: &Batch<'_>,
        topic: &Topic,
        batch_rules: BatchRules,
        permit: &Rc<Permit>,
    ) -> Result<Accepted, BatchError> {
        let settings = &topic.settings;
        let sizes = match batch_rules {
            BatchRules::Kafka => self.context.options.kafka_sizes(settings),
            BatchRules::Wire => self.context.options.wire_sizes(settings),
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
            needs_key: batch_rules == BatchRules::Kafka && settings.cleanup_policy.compacts(),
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
            permit,
        })
    }

    async fn expand(&self, batch: &Batch<'_>, sizes: Sizes) -> Result<Vec<u8>, BatchError> {
        let largest = sizes
            .batch_bytes_max
            .max(self.context.options.record_frame_bytes());
        let bytes_max = self
            .context
            .options
            .decompressed_bytes_max
            .unwrap_or(4 * largest);
        let plain = self.inflater.inflate_batch(batch, bytes_max).await;
        plain.inspect_err(|error| {
            if error.kind() == ErrorKind::TooLarge {
                self.context.limits.note(DECOMPRESSED_KEY);
            }
        })
    }

    /// The times that `topic` lets a record have now.
    fn time_rules(&self, topic: &Topic) -> RecordRules {
        let (settings, bounds) = (&topic.settings, topic.settings.time_bounds);
        if settings.stamps_records || bounds == Default::default() {
            return RecordRules::default();
        }
        let now_ms = self.context.host.wall_ms();
        RecordRules {
            earliest_ms: bounds.before_ms.map(|bound| now_ms.saturating_sub(bound)),
            latest_ms: bounds.after_ms.map(|bound| now_ms.saturating_add(bound)),
            ..RecordRules::default()
        }
    }

    /// Holds batches that an adapter built to their topic's times.
    pub fn check_built(&self, batches: &[NewBatch], topic: &Topic) -> Result<(), BatchError> {
        let rules = self.time_rules(topic);
        for new in batches.iter().filter(|_| rules != RecordRules::default()) {
            let batch = Batch::parse(&new.bytes)?;
            batch.check_rules(
                batch.body(),
                &batch.validate_records(batch.body(), usize::MAX)?,
                &rules,
            )?;
        }
        Ok(())
    }

    /// Gives the records the broker's time if their topic says so or they have none, and returns it.
    pub fn stamp(&self, new: &mut NewBatch, topic: &Topic) -> Option<i64> {
        let lacks_time = || Batch::parse(&new.bytes).is_ok_and(|batch| batch.max_timestamp() < 0);
        let now_ms =
            (topic.settings.stamps_records || lacks_time()).then(|| self.context.host.wall_ms())?;
        batch::set_log_append_time(&mut new.bytes, now_ms);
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
