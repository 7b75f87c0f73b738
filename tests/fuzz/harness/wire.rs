//! Wire v2: frames, every payload in both directions, transcoding and decompression.

use millrace_model::batch::Batch;
use millrace_model::compression::{self, Codec, Decompressor};
use millrace_model::receipt::{LeaseId, Leased};
use millrace_wire::v2::extension::{
    FetchPosition, FetchRecords, FetchReplyWriter, FilterText, HalfCheck, LogRange, PublishRecords,
    SessionFetch, TopicChange, TopicDescription, decode_fetch_reply, decode_settled,
    encode_settled,
};
use millrace_wire::v2::frame::{self, Envelope, FrameHeader, HEADER_BYTES, Status};
use millrace_wire::v2::transcode::{self, SinglePublish, Transcoded};
use millrace_wire::v2::{
    Acks, Command, OkLine, OkWriter, Producer, PublishAck, Request, RequestWriter, TypedError,
    cbv2, negotiation,
};

use super::batch::{self, PLAIN_BYTES_MAX};
use super::input::{join, written};

const OPTIONS: transcode::Options = transcode::Options {
    now_ms: 1,
    record_bytes_max: 1024,
    batch_bytes_max: 256,
};

/// Whether `$decode` takes the input. If so, it must take `$encode`'s bytes for the same value.
macro_rules! round_trip {
    ($input:expr, $decode:expr, |$value:ident, $out:ident| $encode:expr) => {
        $decode($input).is_ok_and(|$value| {
            let encoded = written(|$out| $encode);
            assert_eq!($decode(&encoded).unwrap(), $value);
            true
        })
    };
}

pub fn run(input: &[u8]) -> bool {
    let Some((kind, input)) = input.split_first() else {
        return false;
    };
    match kind % 16 {
        0 => read_frame(input).is_some(),
        1 => decompress(input).is_some(),
        2 => read_request(input).is_some(),
        3 => read_records(input).is_some(),
        4 => round_trip!(input, negotiation::decode_offer, |it, out| {
            negotiation::encode_offer(out, &it)
        }),
        5 => round_trip!(input, negotiation::decode_choice, |it, out| {
            negotiation::encode_choice(out, it)
        }),
        6 => round_trip!(input, TypedError::decode, |it, out| it.encode(out)),
        7 => round_trip!(input, PublishAck::decode, |it, out| it.encode(out)),
        8 if SessionFetch::is_layout_of(input) => {
            round_trip!(input, SessionFetch::decode, |it, out| it.encode(out))
        }
        8 => round_trip!(input, FetchRecords::decode, |it, out| it.encode(out)),
        9 => round_trip!(input, PublishRecords::decode, |it, out| it.encode(out)),
        10 => round_trip!(input, TopicDescription::decode, |it, out| it.encode(out)),
        11 => round_trip!(input, HalfCheck::decode_all, |all, out| {
            all.iter().for_each(|it| it.encode(out))
        }),
        12 => round_trip!(input, Leased::decode_all, |all, out| {
            for it in &all {
                it.encode(out);
            }
        }),
        13 => round_trip!(
            input,
            |bytes: &[u8]| decode_settled(bytes, 3),
            |all, out| { all.iter().for_each(|it| encode_settled(out, it)) }
        ),
        14 => round_trip!(input, decode_fetch_reply, |all, out| {
            let mut writer = FetchReplyWriter::new(out);
            for it in &all {
                match &it.result {
                    Ok(data) => writer.data(it.topic, it.partition, data.range, |out| {
                        out.extend(data.batches);
                    }),
                    Err(error) => writer.error(it.topic, it.partition, error),
                }
            }
        }),
        _ => (OkLine::decode(input).or(OkLine::decode_stream_end(input)))
            .is_ok_and(|line| line.pairs().all(|(key, _)| line.get(key).is_some())),
    }
}

fn read_frame(input: &[u8]) -> Option<()> {
    let (head, encoded) = input.split_first_chunk::<HEADER_BYTES>()?;
    let mut header = FrameHeader::decode(head).ok()?;
    let negotiated = (header.command != Command::NEGOTIATE).then_some(header.codec);
    assert_ne!(
        FrameHeader::decode_from_client(head, negotiated).is_ok(),
        FrameHeader::decode_from_server(head, negotiated).is_ok()
    );
    let encoded = encoded.get(..header.encoded_len)?;
    header.checksum = crc32c::crc32c(encoded);
    let payload = header.open(encoded.to_vec()).ok()?;
    assert_eq!(payload.len(), header.decoded_len);
    Some(())
}

/// The size of the steps must not change what comes out.
fn decompress(input: &[u8]) -> Option<()> {
    let (codec, input) = input.split_first()?;
    let codec = Codec::from_id(*codec)?;
    let whole = compression::decompress(codec, input, PLAIN_BYTES_MAX).ok()?;
    assert!(whole.len() <= PLAIN_BYTES_MAX);
    let mut stepped = Decompressor::new(codec, input, PLAIN_BYTES_MAX).unwrap();
    while !stepped.step(7 + whole.len() / 8).unwrap() {}
    assert!(stepped.finish().unwrap() == whole);
    Some(())
}

fn read_request(input: &[u8]) -> Option<()> {
    let request = Request::decode(input).ok()?;
    let encoded = written(|out| {
        let mut writer = RequestWriter::with_positionals(out, request.positionals());
        for (name, value) in request.all() {
            writer.bytes(name, value);
        }
    });
    assert_eq!(Request::decode(&encoded).unwrap(), request);
    if let Ok(change) = TopicChange::decode(&request, Command::CREATE_TOPIC) {
        let encoded = written(|out| change.encode(out));
        let again = TopicChange::decode(&Request::decode(&encoded).unwrap(), Command::CREATE_TOPIC);
        assert_eq!(again.unwrap(), change);
    }
    if let Ok(publish) = SinglePublish::decode(&request)
        && let Ok(stored) = transcode::store_record(&publish.record, &OPTIONS)
    {
        assert_eq!(payloads(&stored), [publish.record.payload]);
    }
    Some(())
}

fn read_records(input: &[u8]) -> Option<()> {
    let batch = cbv2::Batch::decode(input).ok()?;
    let stored = transcode::store_batch(&batch, &OPTIONS).ok()?;
    let records = Vec::from_iter(batch.records().map(Result::unwrap));
    let sent = Vec::from_iter(records.iter().map(|record| record.payload));
    assert_eq!(payloads(&stored), sent);
    let encoded = encode_records(&records);
    let again = cbv2::Batch::decode(&encoded).unwrap().records();
    assert!(again.map(Result::unwrap).eq(records));
    Some(())
}

fn payloads(stored: &Transcoded<'_>) -> Vec<Vec<u8>> {
    let batches = stored.batches.iter().map(|it| &it.bytes);
    let deliver = |bytes: &Vec<u8>| batch::deliver(&Batch::parse_exact(bytes).unwrap()).unwrap();
    batches.flat_map(deliver).collect()
}

fn encode_records(records: &[cbv2::Record<'_>]) -> Vec<u8> {
    written(|out| {
        let mut writer = cbv2::Writer::publish(out, "t", 0, "all", true);
        records.iter().for_each(|record| writer.push(record));
    })
}

pub fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    let mut add = |kind, write: &dyn Fn(&mut Vec<u8>)| seeds.push(join(kind, &[written(write)]));
    let (text, batch) = (b"again and again and again", batch::sample(Codec::None));
    for codec in Codec::ALL {
        for envelope in [
            Envelope::request(Command::PUBLISH, 1),
            Envelope::reply(Command::STREAM, 1, Status::Ok),
            Envelope::request(Command::NEGOTIATE, 0),
        ] {
            add(0, &|out| {
                frame::write(out, envelope, codec, |out| out.extend(text)).unwrap()
            });
        }
        add(1, &|out| {
            out.push(codec.id());
            compression::compress(codec, text, out);
        });
    }
    // Snappy as Java frames it, and a block so long that our own decoder takes it.
    add(1, &|out| {
        out.extend(b"\x02\x82SNAPPY\0\0\0\0\x01\0\0\0\x01\0\0\0\x03\x01\0a")
    });
    add(1, &|out| {
        out.push(Codec::Snappy.id());
        compression::compress(Codec::Snappy, &vec![0; compression::SLICE_BYTES + 1], out);
    });
    add(2, &|out| {
        RequestWriter::with_positionals(out, &["word"])
            .field("topic", "t")
            .field("message", "m")
            .field("producerId", "p")
            .field("seqNum", 1)
            .field("partitions", 2)
            .field("settings", r#"{"a":"b"}"#);
    });
    let producer = Producer {
        id: "p",
        epoch: 1,
        sequence: 1,
    };
    let plain = cbv2::Record {
        payload: text,
        ..Default::default()
    };
    let event = cbv2::Record {
        producer,
        timestamp: 5,
        key: b"key",
        event_type: b"made",
        schema_version: 1,
        aggregate_version: 2,
        event_id: b"id",
        ..plain
    };
    add(3, &|out| out.extend(encode_records(&[plain, plain, event])));
    add(4, &|out| negotiation::encode_offer(out, &Codec::ALL));
    add(5, &|out| negotiation::encode_choice(out, Codec::Lz4));
    let error = TypedError::new("topic_not_found").with("topic", "t");
    add(6, &|out| error.encode(out));
    add(7, &|out| PublishAck::default().encode(out));
    let (topic, partition) = ("t", 1);
    let fetch = FetchRecords {
        wait_ms: 1,
        bytes_max: 2,
        partitions: vec![FetchPosition {
            topic,
            partition,
            offset: 3,
        }],
        filter: FilterText {
            tags: "A",
            sql: "a",
        },
    };
    add(8, &|out| fetch.encode(out));
    let resumed = SessionFetch {
        id: 7,
        epoch: 1,
        forgotten: vec![(topic, 2)],
        fetch,
    };
    add(8, &|out| resumed.encode(out));
    let publish = PublishRecords {
        topic,
        partition,
        acks: Acks::All,
        idempotent: true,
        producer,
        batch: &batch,
    };
    add(9, &|out| publish.encode(out));
    add(10, &|out| TopicDescription::default().encode(out));
    add(11, &|out| {
        HalfCheck {
            handle: "h",
            checks: 1,
            batch: text,
        }
        .encode(out)
    });
    let lease = LeaseId::default();
    let leased = Leased {
        topic,
        partition,
        lease,
        attempt: 1,
        until_ms: 2,
        batches: text,
    };
    add(12, &|out| leased.encode(out));
    let settled = [Ok(None), Ok(Some((lease, 1))), Err(error.clone())];
    add(13, &|out| {
        settled.iter().for_each(|it| encode_settled(out, it))
    });
    let range = LogRange {
        earliest_offset: 0,
        end_offset: 2,
        next_offset: 2,
    };
    add(14, &|out| {
        let mut writer = FetchReplyWriter::new(out);
        writer.data(topic, 0, range, |out| out.extend(text));
        writer.error(topic, 1, &error);
    });
    add(15, &|out| {
        _ = OkWriter::new(out).field("list", "[1 2]").field("a", 1)
    });
    add(15, &|out| _ = OkWriter::stream_end(out, "done", 1));
    seeds
}
