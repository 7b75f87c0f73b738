//! Fetch. Replies are read where they lie, since the codec would copy the records.

use std::ops::RangeInclusive;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic, ForgottenTopic};
use kafka_protocol::messages::{FetchRequest, TopicName};
use millrace_model::batch::{self, BatchError};
use millrace_wire::kafka::{FrameError, LENGTH_BYTES, Reader};

use super::call::{self, check};
use crate::cli::bench::error::BenchError;
use crate::cli::bench::protocol::cursors::{Cursor, Cursors};
use crate::cli::bench::protocol::traits::{
    FETCH_BYTES_MAX, Fetcher, POLL_WAIT_MS, bad_reply, not_asked_for,
};

/// The versions that have record batches and fixed-length sizes.
pub(super) const VERSIONS: RangeInclusive<i16> = 4..=11;
const SESSION_VERSION_MIN: i16 = 7;
const DECOMPRESSED_BYTES_MAX: usize = 256 << 20;

pub(super) struct Poller {
    pub(super) topic: TopicName,
    pub(super) version: i16,
}

/// One partition of a reply.
struct Part<'a> {
    partition: u32,
    error_code: i16,
    batches: &'a [u8],
}

impl Poller {
    /// A reply's own error code, its session, and its partitions that have records or an error.
    fn split<'a>(&self, reply: &'a [u8]) -> Result<(i16, u32, Vec<Part<'a>>), FrameError> {
        let since = |version, bytes| if self.version >= version { bytes } else { 0 };
        let (mut reader, mut parts) = (Reader::new(reply, false), Vec::new());
        reader.take(LENGTH_BYTES + 4 + 4)?; // The correlation id and the throttle time.
        let (error_code, session) = match self.version {
            SESSION_VERSION_MIN.. => (reader.i16()?, reader.i32()? as u32),
            _ => (0, 0),
        };
        for _ in 0..reader.array()? {
            reader.string()?;
            for _ in 0..reader.array()? {
                let (partition, error_code) = (reader.i32()? as u32, reader.i16()?);
                reader.take(8 + 8 + since(5, 8))?; // The high, stable and earliest offsets.
                let aborted = reader.array()?;
                reader.take(aborted * 16 + since(11, 4))?; // Then the preferred replica.
                let batches = reader.bytes()?.unwrap_or_default();
                if error_code != 0 || !batches.is_empty() {
                    parts.push(Part {
                        partition,
                        error_code,
                        batches,
                    });
                }
            }
        }
        Ok((error_code, session, parts))
    }
}

impl Fetcher for Poller {
    fn request(&mut self, cursors: &mut Cursors) -> Result<Vec<u8>, BenchError> {
        let listing = cursors.next_listing();
        let partition = |cursor: &Cursor| {
            FetchPartition::default()
                .with_partition(cursor.partition as i32)
                .with_fetch_offset(cursor.offset as i64)
                .with_partition_max_bytes(FETCH_BYTES_MAX as i32)
        };
        let topic = FetchTopic::default()
            .with_topic(self.topic.clone())
            .with_partitions(listing.cursors.iter().map(partition).collect());
        let mut request = FetchRequest::default()
            .with_max_wait_ms(POLL_WAIT_MS as i32)
            .with_min_bytes(1)
            .with_max_bytes(FETCH_BYTES_MAX as i32)
            .with_topics(Vec::from_iter(
                (!listing.cursors.is_empty()).then_some(topic),
            ));
        if let Some((id, epoch)) = listing
            .session
            .filter(|_| self.version >= SESSION_VERSION_MIN)
        {
            (request.session_id, request.session_epoch) = (id as i32, epoch as i32);
        }
        if !listing.forgotten.is_empty() {
            let numbers = listing.forgotten.iter().map(|partition| *partition as i32);
            let topic = ForgottenTopic::default().with_topic(self.topic.clone());
            request.forgotten_topics_data = vec![topic.with_partitions(numbers.collect())];
        }
        call::encode(self.version, &request)
    }

    fn records(
        &mut self,
        reply: &[u8],
        cursors: &mut Cursors,
        visit: &mut dyn FnMut(u32, &[u8]),
    ) -> Result<(), BenchError> {
        let (error_code, session, parts) = self.split(reply).map_err(bad_reply)?;
        cursors.note_session(session);
        // The next request then asks for a new one.
        if error_code != ResponseError::FetchSessionIdNotFound.code() {
            check(error_code, None)?;
        }
        for part in parts {
            let cursor = cursors.reported(part.partition).ok_or_else(not_asked_for)?;
            check(part.error_code, None)?;
            visit_batches(part.batches, cursor, visit).map_err(bad_reply)?;
        }
        Ok(())
    }
}

fn visit_batches(
    bytes: &[u8],
    cursor: &mut Cursor,
    visit: &mut dyn FnMut(u32, &[u8]),
) -> Result<(), BatchError> {
    // Only the first batch may begin before the offset that was asked for.
    let mut first_wanted = cursor.offset;
    for stored in batch::batches(bytes) {
        let stored = match stored {
            // Kafka cuts a reply at the size limit, also within a batch.
            Err(BatchError::Truncated { .. }) => break,
            stored => stored?,
        };
        stored.verify_checksum()?;
        if !stored.is_control() {
            for record in stored.records(DECOMPRESSED_BYTES_MAX)?.iter() {
                let record = record?;
                if record.offset >= first_wanted {
                    visit(cursor.partition, record.value.unwrap_or_default());
                }
            }
        }
        first_wanted = 0;
        cursor.offset = cursor.offset.max(stored.next_offset());
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::FetchResponse;
    use kafka_protocol::messages::fetch_response::{
        AbortedTransaction, FetchableTopicResponse, PartitionData,
    };
    use kafka_protocol::protocol::Encodable;
    use millrace_model::batch::BatchBuilder;

    use super::*;

    #[test]
    fn every_version_is_read_from_mid_batch_up_to_a_cut_batch() {
        let mut builder = BatchBuilder::new();
        (0..3).for_each(|n| builder.push(0, None, Some(&[n]), &[]));
        let mut records = builder.finish();
        records.extend_from_within(..records.len() - 1);
        let data = PartitionData::default()
            .with_partition_index(4)
            .with_aborted_transactions(Some(vec![AbortedTransaction::default()]))
            .with_records(Some(records.into()));
        let topic = FetchableTopicResponse::default().with_partitions(vec![data]);
        let response = FetchResponse::default().with_responses(vec![topic]);
        for version in VERSIONS {
            let mut reply = vec![0; LENGTH_BYTES + 4];
            response.encode(&mut reply, version).unwrap();
            let topic = TopicName::default();
            let mut poller = Poller { topic, version };
            let cursors = [2, 4].map(|partition| Cursor {
                partition,
                offset: 1,
            });
            let mut cursors = Cursors::new(cursors.into(), true);
            let mut seen = Vec::new();
            let visit = &mut |partition, value: &[u8]| seen.push((partition, value[0]));
            poller.records(&reply, &mut cursors, visit).unwrap();
            let cut = &reply[..reply.len() - 1];
            assert!(poller.records(cut, &mut cursors, visit).is_err());
            assert_eq!(seen, [(4, 1), (4, 2)]);
            assert!(cursors.all().iter().map(|cursor| cursor.offset).eq([1, 3]));
        }
    }
}
