//! The stored form: building, reading, validating and rewriting.

use kafka_protocol::records::RecordBatchDecoder;
use millrace_model::batch::{self, *};
use millrace_model::compression::Codec;
use proptest::prelude::*;

use crate::samples::*;

fn read(bytes: &[u8]) -> Vec<(u64, Plain)> {
    let batch = Batch::parse_exact(bytes).unwrap();
    batch.verify_checksum().unwrap();
    let owned = |bytes: Option<&[u8]>| bytes.map(<[u8]>::to_vec);
    let plain = |record: Record<'_>| {
        let headers = record
            .headers
            .map(|(n, v)| (n.to_vec(), owned(v)))
            .collect();
        let (key, value) = (owned(record.key), owned(record.value));
        (
            record.offset,
            Plain {
                timestamp: record.timestamp,
                key,
                value,
                headers,
            },
        )
    };
    batch
        .records(NO_LIMIT)
        .unwrap()
        .iter()
        .map(|r| plain(r.unwrap()))
        .collect()
}

#[test]
fn an_independent_kafka_decoder_reads_what_the_builder_writes() {
    let mut builder = BatchBuilder::new();
    builder.set_producer(7, 3, 20);
    builder.push(1000, None, Some(&[9; 300]), &[]);
    builder.push(900, Some(b"k"), None, &[(b"h", Some(b"v"))]);
    let mut stored = builder.finish();
    batch::set_base_offset(&mut stored, 50);
    batch::set_leader_epoch(&mut stored, 4);

    let theirs = RecordBatchDecoder::decode(&mut bytes::Bytes::from(stored))
        .unwrap()
        .records;
    let places: Vec<_> = theirs
        .iter()
        .map(|r| (r.offset, r.timestamp, r.sequence))
        .collect();
    assert_eq!(places, [(50, 1000, 20), (51, 900, 21)]);
    assert_eq!(theirs[0].value.as_deref(), Some(&[9; 300][..]));
    let last = &theirs[1];
    assert_eq!(
        (
            last.producer_id,
            last.producer_epoch,
            last.partition_leader_epoch
        ),
        (7, 3, 4)
    );
    assert_eq!(
        (last.key.as_deref(), &last.value, last.headers.len()),
        (Some(&b"k"[..]), &None, 1)
    );
}

#[test]
fn each_fault_in_a_clients_batch_has_its_own_error() {
    let made = |value_bytes: usize, name: &[u8], codec| {
        let mut builder = BatchBuilder::new();
        builder.push(1, None, Some(&vec![0; value_bytes]), &[(name, None)]);
        builder.push(1, None, None, &[]);
        builder.finish_compressed(codec)
    };
    let edited = |edits: &[(usize, u8)]| {
        let mut bytes = made(1, b"h", Codec::None);
        edits.iter().for_each(|(at, byte)| bytes[*at] = *byte);
        reseal(&mut bytes);
        bytes
    };
    let check = |bytes: &[u8]| Batch::parse_exact(bytes)?.validate(&LIMITS);
    assert!(
        check(&made(999, b"h", Codec::None))
            .unwrap()
            .has_keyless_record
    );

    let mut flipped = edited(&[]);
    flipped[30] ^= 1;
    let cases = [
        (flipped, ErrorKind::Corrupt, "checksum"),
        (edited(&[(11, 200)]), ErrorKind::Corrupt, "needs"),
        (edited(&[(11, 1)]), ErrorKind::Corrupt, "length"),
        (edited(&[(22, 5)]), ErrorKind::Corrupt, "codec"),
        (edited(&[(22, 1)]), ErrorKind::Corrupt, "gzip"),
        (edited(&[(16, 1)]), ErrorKind::Invalid, "magic"),
        (edited(&[(22, 0x20)]), ErrorKind::Invalid, "control"),
        (edited(&[(26, 9)]), ErrorKind::Invalid, "declares"),
        (edited(&[(26, 2), (60, 3)]), ErrorKind::Invalid, "declares"),
        (edited(&[(26, 0), (60, 1)]), ErrorKind::Invalid, "declares"),
        (edited(&[(64, 2)]), ErrorKind::Invalid, "consecutive"),
        (edited(&[(65, 100)]), ErrorKind::Invalid, "malformed"),
        (
            BatchBuilder::new().finish(),
            ErrorKind::Invalid,
            "no records",
        ),
        (edited(&[(22, 0x08)]), ErrorKind::Invalid, "LogAppendTime"),
        (made(1, b"\xff", Codec::None), ErrorKind::Invalid, "UTF-8"),
        (
            made(1000, b"h", Codec::None),
            ErrorKind::TooLarge,
            "1001 bytes",
        ),
        (
            made(1 << 20, b"h", Codec::Zstd),
            ErrorKind::TooLarge,
            "decompressed",
        ),
    ];
    for (bytes, kind, cause) in cases {
        let error = check(&bytes).unwrap_err();
        assert!(
            error.kind() == kind && error.to_string().contains(cause),
            "{cause}: {error}"
        );
    }
}

proptest! {
    #![proptest_config(seeded(128))]

    #[test]
    fn a_built_batch_is_valid_and_returns_its_records(records in records(), codec in codec()) {
        let mut bytes = build(&records, codec);
        prop_assert!(bytes.capacity() - bytes.len() >= SPARE_BYTES);
        batch::set_base_offset(&mut bytes, 100);
        let batch = Batch::parse(&bytes).unwrap();
        let latest = records.iter().map(|r| r.timestamp).max().unwrap();
        prop_assert_eq!((batch.validate(&LIMITS).unwrap().max_timestamp, batch.max_timestamp()), (latest, latest));
        prop_assert_eq!(batch.next_offset(), 100 + records.len() as u64);
        prop_assert_eq!(read(&bytes), (100..).zip(records).collect::<Vec<_>>());

        let joined = [&bytes[..], &bytes, &bytes[..30]].concat();
        let sound: Vec<_> = batch::batches(&joined).map(|batch| batch.is_ok()).collect();
        prop_assert_eq!(sound, [true, true, false]);
        batch::set_log_append_time(&mut bytes, 5);
        prop_assert!(read(&bytes).iter().all(|(_, record)| record.timestamp == 5));
    }

    #[test]
    fn compaction_keeps_offsets_producer_and_codec(records in records(), codec in codec(), mask: u16) {
        let bytes = build(&records, codec);
        let before = Batch::parse(&bytes).unwrap();
        let mut expected = read(&bytes);
        expected.retain(|(offset, _)| mask >> offset & 1 == 1);
        match before.retain(NO_LIMIT, |record| mask >> record.offset & 1 == 1).unwrap() {
            Retained::All => prop_assert_eq!(expected.len(), records.len()),
            Retained::Nothing => prop_assert!(expected.is_empty()),
            Retained::Some(kept) => {
                let facts = |b: Batch<'_>| (b.next_offset(), b.codec(), b.producer_id(), b.base_sequence());
                prop_assert_eq!(facts(Batch::parse(&kept).unwrap()), facts(before));
                prop_assert_eq!(read(&kept), expected);
            }
        }
    }

    #[test]
    fn compression_at_rest_is_undone_exactly(records in records()) {
        let plain = build(&records, Codec::None);
        let at_rest = Batch::parse(&plain).unwrap().recompress(Codec::Zstd, NO_LIMIT).unwrap();
        let at_rest = Batch::parse(&at_rest).unwrap();
        prop_assert_eq!(at_rest.codec(), Codec::Zstd);
        prop_assert_eq!(at_rest.recompress(Codec::None, NO_LIMIT).unwrap(), plain);
    }

    #[test]
    fn dropping_duplicates_leaves_a_valid_batch_of_the_rest(records in records(), codec in codec(), dropped in 1u32..6) {
        let rest = Batch::parse(&build(&records, codec)).unwrap().drop_first(dropped, NO_LIMIT);
        if dropped as usize >= records.len() {
            prop_assert_eq!(rest, Err(BatchError::Empty));
        } else {
            let rest = rest.unwrap();
            let batch = Batch::parse(&rest).unwrap();
            prop_assert_eq!(batch.validate(&LIMITS).unwrap().max_timestamp, batch.max_timestamp());
            prop_assert_eq!(batch.base_sequence(), dropped as i32 - 1, "the sequence wraps");
            let expected: Vec<_> = (0..).zip(records.into_iter().skip(dropped as usize)).collect();
            prop_assert_eq!(read(&rest), expected);
        }
    }
}
