//! What happens to a client's batch before its lane sees it: it is held to its topic's rules, and
//! gets the topic's time and codec.

use std::rc::Rc;

use millrace_model::batch::{self, Batch, BatchError, ErrorKind, RecordRules, SPARE_BYTES};
use millrace_model::compression::{Codec, Levels};
use millrace_replication::Sizes;
use millrace_replication::cluster::Context;
use millrace_replication::inflate::{Inflated, steps};
use millrace_replication::limits::DECOMPRESSED_KEY;
use millrace_runtime::{Budget, Mutex, Permit, pace};
use millrace_state::Topic;
use millrace_state::producers::Producer;
use millrace_state::settings::Compression;

use crate::lane::NewBatch;

/// Smaller batches seldom shrink by enough to pay for unpacking them at each read.
const PACK_BYTES_MIN: usize = 256;
/// A larger batch takes several steps to compress.
const SMALL_BYTES_MAX: usize = 128 << 10;

/// Where protocols differ on what a topic takes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum BatchRules {
    /// The topic's size limit is on each batch, and a compacted topic refuses a record with no key.
    Kafka,
    /// The topic's size limit is on each record.
    Wire,
    /// The topic's size limit is on each value, and the adapter has checked it. Headers add 64 KiB
    /// at most, for which a batch has room.
    RocketMq,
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
    /// One small batch and one large one are compressed at a time, which bounds the compressors'
    /// memory. A holder waits for nothing.
    compressing_small: Mutex,
    compressing_large: Mutex,
    /// Batches that grew as they changed their codec, on their way to their lanes.
    regrown: Rc<Budget>,
}

impl Validator {
    pub fn new(context: Rc<Context>) -> Self {
        let regrown = Budget::new(context.options.record_frame_bytes());
        Self {
            context,
            compressing_small: Mutex::default(),
            compressing_large: Mutex::default(),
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
            BatchRules::RocketMq => {
                let wire = self.context.options.wire_sizes(settings);
                Sizes {
                    record_bytes_max: wire.batch_bytes_max,
                    ..wire
                }
            }
        };
        sizes.check_batch(sent.bytes())?;
        let steps = &mut steps();
        sent.validate_header(steps).await?;
        let rules = RecordRules {
            needs_key: batch_rules == BatchRules::Kafka && settings.cleanup_policy.compacts(),
            expanded_bytes_max: settings.expanded_record_bytes_max,
            ..self.time_rules(topic)
        };
        let plain = self.expand(sent, sizes).await?;
        let found = sent
            .validate_records(&plain, sizes.record_bytes_max, &rules, steps)
            .await?;
        let (mut bytes, grown) = match settings.codec.filter(|codec| *codec != sent.codec()) {
            Some(codec) => {
                Box::pin(self.recode(sent, plain, codec, settings.levels, sizes)).await?
            }
            None => {
                drop(plain);
                let mut bytes = Vec::with_capacity(sent.bytes().len() + SPARE_BYTES);
                steps.extend(&mut bytes, sent.bytes()).await;
                (bytes, None)
            }
        };
        let permit = grown.map_or_else(|| permit.clone(), Rc::new);
        // The time index trusts this field.
        if found.max_timestamp != sent.max_timestamp() {
            batch::set_max_timestamp(&mut bytes, found.max_timestamp);
            pace().await;
        }
        Ok(Accepted {
            batch: NewBatch::new(bytes, sent.count(), Producer::Anonymous),
            permit,
        })
    }

    /// `sent` in `codec`, and the memory for it if it has grown.
    async fn recode(
        &self,
        sent: &Batch<'_>,
        plain: Inflated<'_>,
        codec: Codec,
        levels: Levels,
        sizes: Sizes,
    ) -> Result<(Vec<u8>, Option<Permit>), BatchError> {
        let bytes = self.encode(sent, &plain, codec, levels).await;
        drop(plain);
        sizes.check_batch(&bytes)?;
        let size = bytes.len();
        if size <= sent.bytes().len() {
            return Ok((bytes, None));
        } else if self.regrown.can_reserve(size) {
            return Ok((bytes, Some(self.regrown.charge(size))));
        }
        // Nothing counts it while it waits, so it is made again afterwards.
        drop(bytes);
        let permit = self.regrown.reserve(size).await;
        let plain = self.expand(sent, sizes).await?;
        Ok((self.encode(sent, &plain, codec, levels).await, Some(permit)))
    }

    /// `batch`, whose records are `plain`, in `codec`. Callers box it, to keep their own futures small.
    async fn encode(
        &self,
        batch: &Batch<'_>,
        plain: &[u8],
        codec: Codec,
        levels: Levels,
    ) -> Vec<u8> {
        let _turn = match plain.len() {
            ..=SMALL_BYTES_MAX if levels == Levels::FAST => None,
            ..=SMALL_BYTES_MAX => Some(self.compressing_small.lock().await),
            _ => Some(self.compressing_large.lock().await),
        };
        batch.recode(plain, codec, levels, &mut steps()).await
    }

    async fn expand<'a>(
        &self,
        batch: &Batch<'a>,
        sizes: Sizes,
    ) -> Result<Inflated<'a>, BatchError> {
        let largest = sizes
            .batch_bytes_max
            .max(self.context.options.record_frame_bytes());
        let bytes_max = self
            .context
            .options
            .decompressed_bytes_max
            .unwrap_or(4 * largest);
        let plain = self.context.inflater.inflate_batch(batch, bytes_max).await;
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
    pub async fn check_built(&self, batches: &[NewBatch], topic: &Topic) -> Result<(), BatchError> {
        let (rules, steps) = (self.time_rules(topic), &mut steps());
        for new in batches.iter().filter(|_| rules != RecordRules::default()) {
            let batch = Batch::parse(&new.bytes)?;
            batch
                .validate_records(batch.body(), usize::MAX, &rules, steps)
                .await?;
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
        let (codec, levels) = served.map_or((Codec::Zstd, Levels::FAST), |codec| {
            (codec, settings.levels)
        });
        let packed = Box::pin(self.encode(&batch, batch.body(), codec, levels)).await;
        if served.is_some() || packed.len() < plain_bytes {
            new.bytes = packed;
            new.unpacked_bytes = served.is_none().then_some(plain_bytes as u32);
        }
    }
}
