//! Record batches, which both protocols carry.

use bytes::Bytes;
use millrace_model::batch::{Batch, BatchBuilder, HEADER_BYTES, IndexedBatch, Limits, Retained};
use millrace_model::compression::Codec;
use millrace_model::timer::When;
use millrace_wire::v2::transcode::{ReplyWriter, Window};
use millrace_wire::v2::{Producer, cbv2};

pub const PLAIN_BYTES_MAX: usize = 1 << 19;
const LIMITS: Limits = Limits {
    record_bytes_max: 1 << 16,
    decompressed_bytes_max: PLAIN_BYTES_MAX,
};

/// It has two records.
pub fn sample(codec: Codec) -> Vec<u8> {
    let mut builder = BatchBuilder::new();
    builder.push(1000, Some(b"key"), Some(b"value value value"), &[]);
    builder.push(
        999,
        Some(b"other"),
        None,
        &[(b"millrace-delay-ms", Some(b"5"))],
    );
    builder.finish_compressed(codec)
}

pub fn run(input: &[u8]) -> bool {
    let mut bytes = input.to_vec();
    if bytes.len() >= HEADER_BYTES {
        bytes[8..12].copy_from_slice(&(input.len() as u32 - 12).to_be_bytes());
        bytes[17..21].copy_from_slice(&crc32c::crc32c(&input[21..]).to_be_bytes());
    }
    let as_given = Batch::parse(input).map(|batch| batch.bytes().len());
    assert!(as_given.unwrap_or(0) <= input.len());
    let Ok(batch) = Batch::parse_exact(&bytes) else {
        return false;
    };
    // A stored batch is read without being validated again.
    let delivered = deliver(&batch);
    if batch.validate(&LIMITS).is_err() {
        return false;
    }
    assert!(delivered.is_some(), "a valid batch can be delivered");
    rewrite(&batch);
    true
}

/// The payloads that a Wire v2 consumer gets.
pub fn deliver(batch: &Batch<'_>) -> Option<Vec<Vec<u8>>> {
    let window = Window {
        from_offset: 0,
        end_offset: None,
        records_max: u32::MAX,
        bytes_max: usize::MAX,
        decompressed_bytes_max: PLAIN_BYTES_MAX,
    };
    let mut reply = Vec::new();
    let mut writer = ReplyWriter::new(&mut reply, "t", 0, window);
    writer.push(batch, Producer::default()).ok()?;
    let records = cbv2::Batch::decode(&reply).unwrap().records();
    Some(records.map(|it| it.unwrap().payload.to_vec()).collect())
}

fn rewrite(batch: &Batch<'_>) {
    let count_of = |bytes: &[u8]| {
        let batch = Batch::parse_exact(bytes).unwrap();
        batch.verify_checksum().unwrap();
        let records = batch.records(2 * PLAIN_BYTES_MAX).unwrap();
        records.iter().map(Result::unwrap).count() as u32
    };
    let records = batch.records(PLAIN_BYTES_MAX).unwrap();
    for record in records.iter() {
        if let Ok(Some(when)) = When::of(record.unwrap().headers) {
            assert!(when.due_ms(u64::MAX) > 0);
        }
    }
    let plain = batch.with_plain_body(records.plain());
    assert_eq!(count_of(&plain), batch.count());
    // Compressing again is slow, and is not parsing.
    let batch = Batch::parse_exact(&plain).unwrap();
    if let Ok(rest) = batch.drop_first(1, PLAIN_BYTES_MAX) {
        assert_eq!(count_of(&rest), batch.count() - 1);
    }
    let odd = batch.retain(PLAIN_BYTES_MAX, |record| record.offset_delta % 2 == 1);
    if let Retained::Some(odd) = odd.unwrap() {
        assert_eq!(count_of(&odd), batch.count() / 2);
    }
    let indexed = IndexedBatch::new(&batch, Bytes::copy_from_slice(records.plain())).unwrap();
    assert_eq!(indexed.records_from(0).count() as u32, batch.count());
}
