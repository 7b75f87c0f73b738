//! Decompression on a shard: in steps, and within a bound on the memory of all that is expanded.
//!
//! Nothing says in advance how far a batch expands. So it starts in the smallest class of size that
//! it may fit, and starts again in the next if it outgrows that. Each class has its own queue, so
//! a small batch never waits behind large ones.

use std::borrow::Cow;
use std::ops::Deref;
use std::rc::Rc;

use bytes::Bytes;
use millrace_model::batch::{Batch, BatchError};
use millrace_model::compression::{Codec, DecompressError, Decompressor, SLICE_BYTES};
use millrace_model::steps::{STEP_BYTES, Steps};
use millrace_runtime::{Budget, Mutex, Permit, is_slice_spent, pace};

const SMALL_BYTES: usize = 256 << 10;
const MEDIUM_BYTES: usize = 2 << 20;
/// Enough for any batch under the default limits.
const LARGE_BYTES: usize = 17 << 20;
/// A guess, which saves most batches a false start.
const RATIO: usize = 3;

/// For work on batches that gives way as [`pace`] does.
pub fn steps() -> Steps {
    Steps::new(is_slice_spent)
}

/// One for each shard.
pub struct Inflater {
    small: Class,
    medium: Class,
    /// It takes turns with `medium`. One that is larger than their budget runs alone.
    large: Class,
    /// For batches that a whole lane waits for. No client decides how long these are held.
    urgent: Class,
}

struct Class {
    budget: Rc<Budget>,
    /// Only the first in line waits for the budget, so classes that share one take turns.
    line: Mutex,
}

/// Expanded bytes, which count until they are dropped.
///
/// Others may be waiting for their room. So their holder must not expand anything else, nor wait
/// for a client, a write or a budget.
pub struct Inflated<'a> {
    plain: Cow<'a, [u8]>,
    _permit: Option<Permit>,
}

impl Deref for Inflated<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.plain
    }
}

impl Inflated<'_> {
    /// As [`Inflated::into_bytes`], for a caller that counts them a little later and holds the permit
    /// until then. Large ones are not copied: the room that they have to spare was never written.
    pub async fn keep(mut self) -> (Bytes, Option<Permit>) {
        let permit = self._permit.take();
        match self.len() > MEDIUM_BYTES {
            true => (self.plain.into_owned().into(), permit),
            false => (self.into_bytes().await, permit),
        }
    }

    /// The bytes with no spare room, for a caller that counts them itself from now on.
    pub async fn into_bytes(self) -> Bytes {
        let mut own = Vec::with_capacity(self.len());
        steps().extend(&mut own, &self).await;
        own.into()
    }
}

/// For a log that is opened outside any shard.
impl Default for Inflater {
    fn default() -> Self {
        Self::new(Budget::new(2 * MEDIUM_BYTES))
    }
}

impl Inflater {
    /// `budget` is for all but the small batches.
    pub fn new(budget: Rc<Budget>) -> Self {
        let class = |budget| Class {
            budget,
            line: Mutex::default(),
        };
        Self {
            small: class(Budget::new(6 * SMALL_BYTES)),
            medium: class(budget.clone()),
            large: class(budget),
            urgent: class(Budget::new(4 * MEDIUM_BYTES)),
        }
    }

    /// The records of a batch. Those of an uncompressed one are only borrowed.
    pub async fn inflate_batch<'a>(
        &self,
        batch: &Batch<'a>,
        bytes_max: usize,
    ) -> Result<Inflated<'a>, BatchError> {
        self.records_of(batch, bytes_max, false).await
    }

    /// As [`Inflater::inflate_batch`], apart from the others: a whole lane waits for this one.
    pub(crate) async fn inflate_urgently<'a>(
        &self,
        batch: &Batch<'a>,
        bytes_max: usize,
    ) -> Result<Inflated<'a>, BatchError> {
        self.records_of(batch, bytes_max, true).await
    }

    async fn records_of<'a>(
        &self,
        batch: &Batch<'a>,
        bytes_max: usize,
        is_urgent: bool,
    ) -> Result<Inflated<'a>, BatchError> {
        let (codec, body) = (batch.codec(), batch.body());
        if codec == Codec::None {
            return Ok(Inflated {
                plain: body.into(),
                _permit: None,
            });
        }
        let start = || Decompressor::new(codec, body, bytes_max);
        let sizes = [SMALL_BYTES, MEDIUM_BYTES, LARGE_BYTES, bytes_max];
        let guess = body
            .len()
            .saturating_mul(RATIO)
            .min(bytes_max)
            .min(LARGE_BYTES);
        for size in sizes.into_iter().filter(|size| *size >= guess) {
            if let Some(inflated) =
                Box::pin(self.attempt(start, size.min(bytes_max), is_urgent)).await?
            {
                return Ok(inflated);
            }
        }
        Err(DecompressError::TooLarge { bytes_max }.into())
    }

    /// A frame's payload, which its request has reserved `declared_bytes` for.
    pub async fn inflate_frame(
        &self,
        codec: Codec,
        payload: &[u8],
        declared_bytes: usize,
    ) -> Result<Vec<u8>, DecompressError> {
        let start = || Decompressor::exact(codec, payload, declared_bytes);
        let inflated = Box::pin(self.attempt(start, declared_bytes, false)).await?;
        let inflated = inflated.expect("the decompressor refuses more than was declared");
        Ok(inflated.plain.into_owned())
    }

    /// What the decompressor that `start` makes gives, if that is at most `bytes_max`.
    pub async fn inflate_within<'a>(
        &self,
        start: impl Fn() -> Result<Decompressor<&'a [u8]>, DecompressError>,
        bytes_max: usize,
    ) -> Result<Inflated<'static>, DecompressError> {
        let inflated = self.attempt(start, bytes_max, false).await?;
        inflated.ok_or(DecompressError::TooLarge { bytes_max })
    }

    /// `None` if the output passes `size`.
    async fn attempt<'a>(
        &self,
        start: impl Fn() -> Result<Decompressor<&'a [u8]>, DecompressError>,
        size: usize,
        is_urgent: bool,
    ) -> Result<Option<Inflated<'static>>, DecompressError> {
        let class = match size {
            _ if is_urgent => &self.urgent,
            ..=SMALL_BYTES => &self.small,
            _ if size <= MEDIUM_BYTES => &self.medium,
            _ => &self.large,
        };
        let first_in_line = class.line.lock().await;
        // A codec's window is no larger than the output.
        let permit = class
            .budget
            .reserve(size.saturating_mul(2).max(STEP_BYTES))
            .await;
        drop(first_in_line);
        let mut decompressor = start()?;
        if size > SMALL_BYTES {
            // Growing would copy megabytes in one step. Pages that are never written cost nothing.
            decompressor.reserve(size + STEP_BYTES + SLICE_BYTES);
        }
        while !decompressor.step(STEP_BYTES)? {
            if decompressor.expanded_bytes() > size {
                return Ok(None);
            }
            pace().await;
        }
        let plain = decompressor.finish()?;
        let written = if size > SMALL_BYTES {
            plain.len()
        } else {
            plain.capacity()
        };
        permit.resize(written.clamp(1, permit.bytes()));
        Ok(Some(Inflated {
            plain: plain.into(),
            _permit: Some(permit),
        }))
    }
}
