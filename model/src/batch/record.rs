//! Reading the records of a batch. Each is checked as it is reached, but for its headers, of which
//! there may be millions. Validation checks those.

use super::error::BatchError;
use super::varint;
use crate::steps::Steps;

/// The header that holds a record's tag.
pub const TAG_HEADER: &str = "millrace-tag";

/// A header's name and value. The value may be null.
pub type Header<'a> = (&'a [u8], Option<&'a [u8]>);

/// One record, borrowed from its batch.
#[derive(Clone, Debug)]
pub struct Record<'a> {
    /// Its place in the partition.
    pub offset: u64,
    /// Its place in the batch as first written.
    pub offset_delta: u32,
    /// Milliseconds since the Unix epoch.
    pub timestamp: i64,
    /// `None` is no key, which differs from an empty one.
    pub key: Option<&'a [u8]>,
    /// `None` is a tombstone.
    pub value: Option<&'a [u8]>,
    /// In the order written. Names may repeat.
    pub headers: Headers<'a>,
    pub(super) timestamp_delta: i64,
    /// The encoded key, value and headers.
    pub(super) content: &'a [u8],
}

impl Record<'_> {
    /// Key, value and headers as they are encoded. Unlike [`Record::size`], it walks nothing.
    pub fn encoded_bytes(&self) -> usize {
        self.content.len()
    }

    /// Key, value and headers together: what the record size limit counts.
    #[inline]
    pub fn size(&self) -> usize {
        let length = |bytes: Option<&[u8]>| bytes.map_or(0, <[u8]>::len);
        let headers = self.headers.clone();
        let headers: usize = headers.map(|(name, v)| name.len() + length(v)).sum();
        length(self.key) + length(self.value) + headers
    }
}

/// The headers of one record.
#[derive(Clone, Debug)]
pub struct Headers<'a> {
    bytes: &'a [u8],
    left: usize,
}

impl<'a> Headers<'a> {
    /// Whether one step can walk them all.
    pub fn are_few(&self) -> bool {
        self.left <= 256
    }

    /// Headers that one step can walk, and that have the same last value for each of the few names
    /// that `is_wanted` picks. They are all of them if they are few.
    pub async fn narrow(
        mut self,
        is_wanted: impl Fn(&[u8]) -> bool,
        steps: &mut Steps,
    ) -> impl Iterator<Item = Header<'a>> + Clone {
        let mut picked = Vec::<Header<'a>>::new();
        if self.are_few() {
            steps.count(self.left * 64).await;
        } else {
            for header in self.by_ref() {
                if is_wanted(header.0) {
                    picked.retain(|earlier| earlier.0 != header.0);
                    picked.push(header);
                }
                if steps.add(0) {
                    steps.end_step().await;
                }
            }
        }
        self.chain(picked)
    }

    /// Whether nothing follows those that were read.
    pub(super) fn is_used_up(&self) -> bool {
        self.bytes.is_empty()
    }
}

impl<'a> Iterator for Headers<'a> {
    type Item = Header<'a>;

    #[inline]
    fn next(&mut self) -> Option<Header<'a>> {
        let left = std::mem::take(&mut self.left).checked_sub(1)?;
        let name = varint::take_bytes(&mut self.bytes)??;
        let value = varint::take_bytes(&mut self.bytes)?;
        self.left = left;
        Some((name, value))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.left, Some(self.left))
    }
}

impl ExactSizeIterator for Headers<'_> {}

/// Yields exactly the declared number of records, or ends with an error.
#[derive(Clone, Debug)]
pub struct RecordIter<'a> {
    pub(super) rest: &'a [u8],
    pub(super) index: u32,
    pub(super) count: u32,
    pub(super) base_offset: u64,
    pub(super) base_timestamp: i64,
    pub(super) append_time: Option<i64>,
}

impl<'a> RecordIter<'a> {
    #[inline]
    fn decode(&mut self) -> Option<Record<'a>> {
        let (_attributes, mut body) = varint::take_bytes(&mut self.rest)??.split_first()?;
        let timestamp_delta = varint::take_i64(&mut body)?;
        let offset_delta = u32::try_from(varint::take_i32(&mut body)?).ok()?;
        let content = body;
        let key = varint::take_bytes(&mut body)?;
        let value = varint::take_bytes(&mut body)?;
        let left = usize::try_from(varint::take_i32(&mut body)?).ok()?;
        let headers = Headers { bytes: body, left };
        // A header takes two bytes at least.
        let may_be_whole = left <= body.len() / 2 && (left > 0 || body.is_empty());
        let own_time = self.base_timestamp.wrapping_add(timestamp_delta);
        may_be_whole.then_some(Record {
            offset: self.base_offset.saturating_add(offset_delta.into()),
            offset_delta,
            timestamp: self.append_time.unwrap_or(own_time),
            key,
            value,
            headers,
            timestamp_delta,
            content,
        })
    }
}

impl<'a> Iterator for RecordIter<'a> {
    type Item = Result<Record<'a>, BatchError>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        let error = match (self.index == self.count, self.rest.is_empty()) {
            (true, true) => return None,
            (false, false) => match self.decode() {
                Some(record) => {
                    self.index += 1;
                    return Some(Ok(record));
                }
                None => BatchError::Record { index: self.index },
            },
            _ => BatchError::Count {
                declared: self.count,
            },
        };
        (self.index, self.rest) = (self.count, &[]);
        Some(Err(error))
    }
}
