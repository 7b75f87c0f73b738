//! From the SDKs' records to stored batches and back.

use millrace_model::batch::{self, Batch, BatchBuilder, Retained, SPARE_BYTES};
use millrace_model::steps::at_once;
use millrace_wire::v2::cbv2::{self, Record, Transaction};
use millrace_wire::v2::transcode::*;
use millrace_wire::v2::{Acks, Producer, Request, RequestWriter, TypedError};
use proptest::prelude::*;

use crate::samples::{NO_LIMIT, bytes, seeded, written};

pub const OPTIONS: Options = Options {
    now_ms: 777,
    record_bytes_max: 1000,
    batch_bytes_max: 1 << 20,
};
pub const EVERYTHING: Window = Window {
    from_offset: 0,
    end_offset: None,
    records_max: u32::MAX,
    bytes_max: NO_LIMIT,
    decompressed_bytes_max: 1 << 16,
};

pub fn publish(records: &[Record<'_>]) -> Vec<u8> {
    written(|out| {
        let mut writer = cbv2::Writer::publish(out, "t", 1, "all", true);
        records.iter().for_each(|record| writer.push(record));
    })
}

fn store<'a>(payload: &'a [u8], options: &Options) -> Result<Transcoded<'a>, TranscodeError> {
    store_batch(&cbv2::Batch::decode(payload)?, options)
}

fn read(reply: &[u8]) -> Vec<Record<'_>> {
    cbv2::Batch::decode(reply)
        .unwrap()
        .records()
        .map(Result::unwrap)
        .collect()
}

fn from(id: &str, epoch: i64, sequence: u64) -> Record<'_> {
    Record {
        producer: Producer {
            id,
            epoch,
            sequence,
        },
        ..Record::default()
    }
}

#[test]
fn a_publish_splits_only_where_its_producer_or_numbering_changes() {
    let payload = publish(&[
        from("a", 1, 1),
        from("a", 1, 2),
        from("a", 1, 4),
        from("a", 2, 5),
        from("b", 2, 6),
        from("b", 2, 0),
        from("b", 2, 0),
        from("b", 2, 1),
        from("b", 2, u64::MAX),
        from("b", 2, 0),
    ]);
    let stored = store(&payload, &OPTIONS).unwrap();
    let runs: Vec<_> = stored
        .batches
        .iter()
        .map(|b| (b.producer.sequence, b.count))
        .collect();
    assert_eq!(
        runs,
        [
            (1, 2),
            (4, 1),
            (5, 1),
            (6, 1),
            (0, 2),
            (1, 1),
            (u64::MAX, 1),
            (0, 1)
        ]
    );
    assert_eq!(
        (
            &*stored.ack.producer_id,
            stored.ack.seq_start,
            stored.ack.seq_end
        ),
        ("a", 1, 0)
    );
}

#[test]
fn one_bad_record_refuses_the_whole_publish() {
    let code = |bad: Record<'_>| {
        let error = store(&publish(&[from("p", 0, 1), bad]), &OPTIONS).unwrap_err();
        TypedError::from(error).code
    };
    let transaction = Some(Transaction {
        id: "x",
        ..Transaction::default()
    });
    assert_eq!(
        code(Record {
            transaction,
            ..Record::default()
        }),
        "transaction_metadata_forbidden"
    );
    let large = Record {
        payload: &[0; 900],
        metadata: &[0; 90],
        ..Record::default()
    };
    assert_eq!(code(large), "record_too_large");
    assert_eq!(code(from(&"p".repeat(256), 0, 1)), "invalid_producer_id");
    assert_eq!(store(&publish(&[]), &OPTIONS), Err(TranscodeError::Empty));
}

#[test]
fn a_single_record_publish_becomes_one_batch() {
    let payload = written(|out| {
        let mut writer = RequestWriter::new(out);
        writer
            .field("topic", "t")
            .field("producerId", "p")
            .field("partition", -1);
        writer.bytes("message", b" \xff ");
    });
    let single = SinglePublish::decode(&Request::decode(&payload).unwrap()).unwrap();
    assert_eq!((single.partition, single.acks), (None, Acks::Leader));
    let stored = store_record(&single.record, &OPTIONS).unwrap();
    let records = Batch::parse(&stored.batches[0].bytes)
        .unwrap()
        .records(0)
        .unwrap();
    let record = records.iter().next().unwrap().unwrap();
    assert_eq!(
        (record.key, record.value, record.timestamp),
        (None, Some(&b" \xff "[..]), 777)
    );
}

#[test]
fn a_reply_keeps_to_its_window_and_steps_over_gaps_and_markers() {
    let mut data = BatchBuilder::new();
    (0..6).for_each(|_| data.push(1, Some(b"\xff"), None, &[(b"user", None)]));
    let data = data.finish();
    let compacted = Batch::parse(&data)
        .unwrap()
        .retain(0, |r| r.offset != 2 && r.offset != 5);
    let Ok(Retained::Some(data)) = compacted else {
        panic!()
    };
    let mut marker = BatchBuilder::new();
    marker.set_control();
    marker.push(1, None, None, &[]);
    let mut marker = marker.finish();
    batch::set_base_offset(&mut marker, 6);

    let deliver = |window| {
        let mut out = Vec::new();
        let mut reply = ReplyWriter::new(&mut out, "t", 0, window);
        for bytes in [&data, &marker] {
            reply
                .push(&Batch::parse(bytes).unwrap(), Producer::default())
                .unwrap();
        }
        let next_offset = reply.finish().next_offset;
        let records = read(&out);
        assert!(
            records
                .iter()
                .all(|r| r.key == b"\xff" && r.payload.is_empty())
        );
        (
            records.iter().map(|r| r.offset).collect::<Vec<_>>(),
            next_offset,
        )
    };
    assert_eq!(deliver(EVERYTHING), (vec![0, 1, 3, 4], 7));
    assert_eq!(
        deliver(Window {
            from_offset: 2,
            ..EVERYTHING
        }),
        (vec![3, 4], 7)
    );
    assert_eq!(
        deliver(Window {
            from_offset: 9,
            ..EVERYTHING
        }),
        (vec![], 9)
    );
    assert_eq!(
        deliver(Window {
            end_offset: Some(3),
            ..EVERYTHING
        }),
        (vec![0, 1], 3)
    );
    assert_eq!(
        deliver(Window {
            records_max: 3,
            ..EVERYTHING
        }),
        (vec![0, 1, 3], 4)
    );
    assert_eq!(
        deliver(Window {
            bytes_max: 96,
            ..EVERYTHING
        }),
        (vec![0, 1], 2)
    );
    assert_eq!(
        deliver(Window {
            bytes_max: 1,
            ..EVERYTHING
        }),
        (vec![0], 1)
    );
}

proptest! {
    #![proptest_config(seeded(128))]

    #[test]
    fn what_an_sdk_publishes_is_what_it_consumes(
        seeds in prop::collection::vec((bytes(200), any::<u16>(), any::<i64>()), 1..30),
        batch_bytes_max in 1usize..3000,
    ) {
        let sent: Vec<_> = seeds.iter().zip(0..).map(|((payload, bits, number), offset)| {
            let text = |bit: u32| &payload[..payload.len().min(9) * usize::from(bits >> bit & 1)];
            let number = |bit: u32| number * i64::from(bits >> bit & 1);
            Record {
                offset, payload, timestamp: number(0),
                key: text(1), event_type: text(2), metadata: text(3), event_id: text(4), payload_digest: text(5),
                schema_version: number(6) as u32, aggregate_version: number(7) as u64,
                ..from(if bits >> 8 < 30 { "other" } else { "p" }, -1, offset + 1)
            }
        }).collect();
        let payload = publish(&sent);
        prop_assert_eq!(&read(&payload), &sent);

        let (mut out, mut offset) = (Vec::new(), 0);
        let mut reply = ReplyWriter::new(&mut out, "t", 1, EVERYTHING);
        for mut stored in store(&payload, &Options { batch_bytes_max, ..OPTIONS }).unwrap().batches {
            prop_assert!(stored.count == 1 || stored.bytes.len() <= batch_bytes_max);
            prop_assert!(stored.bytes.capacity() - stored.bytes.len() >= SPARE_BYTES);
            batch::set_base_offset(&mut stored.bytes, offset);
            offset += u64::from(stored.count);
            let batch = Batch::parse_exact(&stored.bytes).unwrap();
            at_once(async |steps| batch.validate_header(steps).await).unwrap();
            prop_assert!(reply.push(&batch, stored.producer).unwrap());
        }
        prop_assert_eq!(reply.finish().next_offset, offset);
        let stamped = |r: &Record<'_>| if r.timestamp == 0 { 777 } else { r.timestamp };
        let expected: Vec<_> = sent.iter().map(|r| Record { timestamp: stamped(r), ..*r }).collect();
        prop_assert_eq!(read(&out), expected);
    }
}
