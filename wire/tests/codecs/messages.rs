//! Frames, requests, replies and errors.

use millrace_model::Outcome;
use millrace_model::compression::Codec;
use millrace_model::topic::{fnv1a_64, is_valid_topic_name, partition_for_key};
use millrace_wire::v2::extension::*;
use millrace_wire::v2::frame::{self, Envelope, FrameError, FrameHeader, Status};
use millrace_wire::v2::*;
use proptest::prelude::*;

use crate::hex;
use crate::samples::{bytes, codec, seeded, written};

fn framed(envelope: Envelope, codec: Codec, payload: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    written(|out| frame::write(out, envelope, codec, payload).unwrap())
}

#[test]
fn a_conversation_has_the_bytes_that_the_sdks_expect() {
    let offer = framed(
        Envelope::request(Command::NEGOTIATE, 0),
        Codec::Lz4,
        |out| {
            negotiation::encode_offer(out, &[Codec::None]);
        },
    );
    assert_eq!(offer[..12], hex("43525332 0002 01 00 002e 0000"));
    assert_eq!(
        offer[20..],
        hex("00000007 00000007 cc777158 0002 0002 0001 00")
    );
    let choice = framed(
        Envelope::reply(Command::NEGOTIATE, 0, Status::Ok),
        Codec::None,
        |out| {
            negotiation::encode_choice(out, Codec::None);
        },
    );
    assert_eq!(choice[6..12], hex("02 00 002e 0001"));
    assert_eq!(choice[28..], hex("47219394 0002 00"));
    let request = framed(
        Envelope::request(Command::METADATA, 1),
        Codec::None,
        |out| {
            RequestWriter::new(out).field("topic", "t");
        },
    );
    assert_eq!(
        request[6..32],
        hex("03 01 002c 0000 0000000000000001 00000018 00000018 b9202ba9")
    );
    let refusal = framed(
        Envelope::reply(Command::METADATA, 1, Status::Error),
        Codec::None,
        |out| {
            TypedError::new("topic_not_found")
                .with("topic", "t")
                .encode(out);
        },
    );
    assert_eq!(
        refusal[6..32],
        hex("04 01 002c 0002 0000000000000001 00000029 00000029 e4a91988")
    );
    let keepalive = framed(
        Envelope::reply(Command::STREAM, 1, Status::Ok),
        Codec::None,
        |_| {},
    );
    assert_eq!(
        keepalive[6..],
        hex("05 01 000c 0001 0000000000000001 00000000 00000000 00000000")
    );
}

#[test]
fn a_cbv2_batch_has_the_bytes_that_the_sdks_expect() {
    let mut out = Vec::new();
    cbv2::Writer::reply(&mut out, "t", 0).push(&cbv2::Record {
        payload: b"hi",
        producer: Producer {
            id: "p",
            epoch: 0,
            sequence: 1,
        },
        ..Default::default()
    });
    let head = "43425632 0002 0000 00000001 74 00000000 00000001 31";
    let rest = "0000000000000001 0000000000000001 00000001
        00000036 0002 0000000000000002 00000001 74 00000000 0000000000000000 00000002 6869
        00000001 70 0000000000000001 0000000000000000";
    assert_eq!(out, [hex(head), hex(rest)].concat());
    let empty = written(|out| _ = cbv2::Writer::reply(out, "t", 0));
    assert_eq!(empty, [hex(head), vec![0; 20]].concat());
}

#[test]
fn each_broken_header_rule_is_a_violation_but_an_unknown_command_is_not() {
    let good = framed(Envelope::request(Command::LIST, 1), Codec::None, |_| {});
    let edited = |at: usize, edit: &[u8]| {
        let mut header = *good.first_chunk().unwrap();
        header[at..at + edit.len()].copy_from_slice(edit);
        FrameHeader::decode_from_client(&header, Some(Codec::None))
    };
    let cases = [
        (0, "47455420", "not a Wire v2 frame"),
        (4, "0003", "version"),
        (6, "06", "kind"),
        (6, "04 01 0006 0001", "out of place"),
        (7, "00", "flags"),
        (7, "0b", "flags"),
        (7, "03", "negotiated"),
        (8, "0000", "command"),
        (8, "002e", "command"),
        (10, "0001", "status"),
        (19, "00", "request id"),
        (20, "04000001 04000001", "exceeds"),
        (24, "00000001", "decoded length"),
    ];
    for (at, edit, cause) in cases {
        let error = edited(at, &hex(edit)).unwrap_err().to_string();
        assert!(error.contains(cause), "{edit} at {at}: {error}");
    }
    assert_eq!(edited(8, &[0x7f, 0xff]).unwrap().command.name(), None);
    assert!(edited(28, &[1]).unwrap().verify(&[]).is_err());
    let good = good.first_chunk().unwrap();
    assert!(FrameHeader::decode_from_client(good, None).is_err());
    assert!(FrameHeader::decode_from_server(good, Some(Codec::None)).is_err());
}

#[test]
fn an_oversized_frame_is_taken_back_out_of_the_buffer() {
    let (mut out, envelope) = (vec![7], Envelope::request(Command::PUBLISH, 1));
    let result = frame::write(&mut out, envelope, Codec::None, |out| {
        out.extend_from_slice(&vec![0; frame::PAYLOAD_BYTES_MAX + 1]);
    });
    assert!(matches!(result, Err(FrameError::TooLarge { .. })));
    assert_eq!(out, [7]);
}

#[test]
fn an_offer_needs_version_two_and_distinct_known_codecs() {
    let offer = |text| negotiation::decode_offer(&hex(text));
    assert_eq!(offer("0001 0009 0005 0403020100").unwrap().len(), 5);
    for bad in [
        "0000 0002 0001 00",
        "0003 0004 0001 00",
        "0002 0002 0000",
        "0002 0002 0002 0101",
        "0002 0002 0001 05",
        "0002 0002 0001 0000",
    ] {
        assert!(offer(bad).is_err(), "{bad}");
    }
}

#[test]
fn a_request_refuses_bad_names_and_words() {
    let valid = |words: &[&str], names: &[&str]| {
        let mut out = Vec::new();
        let mut writer = RequestWriter::with_positionals(&mut out, words);
        names.iter().for_each(|name| _ = writer.field(name, 1));
        Request::decode(&out).is_ok()
    };
    assert!(valid(&["P0:1"], &["a", "_B9"]));
    assert!(!valid(&[""], &[]) && !valid(&["a b"], &[]) && !valid(&["a"; 1025], &[]));
    assert!(!valid(&[], &["A"]) && !valid(&[], &["a-b"]) && !valid(&[], &["a", "b", "a"]));
}

#[test]
fn field_errors_are_named_in_snake_case() {
    let payload = written(|out| {
        _ = RequestWriter::new(out)
            .field("seqNum", "x")
            .field("producerId", "")
    });
    let request = Request::decode(&payload).unwrap();
    let fields = request.fields(Command::PUBLISH);
    let missing = fields.required_text("producerId").unwrap_err();
    assert_eq!(missing.to_string(), "missing_producer_id command=PUBLISH");
    assert_eq!(missing.class, ErrorClass::Validation);
    assert_eq!(
        fields.required::<u64>("seqNum").unwrap_err().code,
        "invalid_seq_num"
    );
}

#[test]
fn every_code_has_one_class_and_survives_the_wire() {
    for (class, codes) in CODES {
        for code in *codes {
            let error = TypedError::new(*code).with_outcome(Outcome::Unknown);
            assert_eq!(error.class, *class, "{code}");
            assert_eq!(
                TypedError::decode(&written(|out| error.encode(out))),
                Ok(error)
            );
        }
    }
    assert!(TypedError::new("storage_full").retryable);
    assert_eq!(TypedError::new("unheard_of").class, ErrorClass::Internal);
}

#[test]
fn an_error_echoing_user_text_stays_one_short_line() {
    let error = TypedError::new("topic_not_found").with("topic", "é\n".repeat(9999));
    let line = error.with_reason("a \"b\"").to_string();
    assert!(line.len() < 2048 && !line.contains(['\n', '"']), "{line}");
}

#[test]
fn a_reply_line_keeps_empty_and_bracketed_values() {
    let line = written(|out| {
        _ = OkWriter::new(out)
            .field("a", "")
            .field("b", "[0 1]")
            .field("c", "x=7")
    });
    assert_eq!(line, b"OK a= b=[0 1] c=x=7");
    let pairs: Vec<_> = OkLine::decode(&line).unwrap().pairs().collect();
    assert_eq!(pairs, [("a", ""), ("b", "[0 1]"), ("c", "x=7")]);
    let end = written(|out| _ = OkWriter::stream_end(out, "stopped", 9));
    assert_eq!(
        OkLine::decode_stream_end(&end).unwrap().parse("offset"),
        Ok(9)
    );
}

#[test]
fn keys_and_topic_names_follow_the_servers_rules() {
    assert_eq!(fnv1a_64(b"order-123"), 0x1b96_f9c2_8b5d_5aba);
    assert_eq!(partition_for_key(b"order-123", 16), 0xa);
    assert!(is_valid_topic_name("a.B_c-9=") && is_valid_topic_name(&"x".repeat(249)));
    for bad in ["", ".", "..", "a b", "a/b", "é", &"x".repeat(250)] {
        assert!(!is_valid_topic_name(bad), "{bad}");
    }
}

proptest! {
    #![proptest_config(seeded(128))]

    #[test]
    fn a_frame_returns_its_payload(payload in bytes(300), codec in codec(), id in 1u64..) {
        let frame = framed(Envelope::reply(Command::CONSUME, id, Status::Ok), codec, |out| out.extend(&payload));
        let (header, encoded) = frame.split_first_chunk().unwrap();
        let header = FrameHeader::decode_from_server(header, Some(codec)).unwrap();
        prop_assert_eq!((header.request_id, header.encoded_len), (id, encoded.len()));
        prop_assert_eq!(header.open(encoded.to_vec()).unwrap(), payload);
    }

    #[test]
    fn an_ack_is_json_with_exact_numbers(id in "(?s).{0,20}", epoch: i64, sequence: u64) {
        let ack = PublishAck { last_offset: 4, producer_epoch: epoch, producer_id: id.into(), seq_start: 1, seq_end: sequence };
        let json = written(|out| ack.encode(out));
        prop_assert_eq!(PublishAck::decode(&json).unwrap(), ack);
    }

    #[test]
    fn our_own_commands_round_trip(
        topic in ".{1,20}", partition: u32, offset in 0u64..1 << 63, data in bytes(40),
        settings in prop::collection::btree_map(".{0,9}", ".{0,9}", 0..3),
    ) {
        let producer = Producer { id: &topic, epoch: -3, sequence: offset };
        let publish = PublishRecords { topic: &topic, partition, acks: Acks::All, idempotent: true, producer, batch: &data };
        let payload = written(|out| publish.encode(out));
        prop_assert_eq!(PublishRecords::decode(&payload), Ok(publish));

        let partitions = vec![FetchPosition { topic: &topic, partition, offset }; 2];
        let fetch = FetchRecords { wait_ms: 5, bytes_max: 6, partitions, filter: Default::default() };
        let payload = written(|out| fetch.encode(out));
        prop_assert_eq!(FetchRecords::decode(&payload), Ok(fetch.clone()));
        let resumed = SessionFetch { id: 1, epoch: 2, forgotten: vec![(&topic, partition)], fetch };
        let payload = written(|out| resumed.encode(out));
        prop_assert_eq!(SessionFetch::decode(&payload), Ok(resumed));

        let range = LogRange { earliest_offset: 1, end_offset: offset, next_offset: 2 };
        let (mut payload, error) = (Vec::new(), TypedError::new("partition_not_found"));
        let mut writer = FetchReplyWriter::new(&mut payload);
        writer.error(&topic, 1, &error);
        writer.data(&topic, partition, range, |out| out.extend(&data));
        let results: Vec<_> = decode_fetch_reply(&payload).unwrap().into_iter().map(|p| p.result).collect();
        prop_assert_eq!(results, [Err(error), Ok(FetchedData { range, batches: &data })]);

        let change = TopicChange { topic, partitions: Some(partition), settings };
        let payload = written(|out| change.encode(out));
        let request = Request::decode(&payload).unwrap();
        prop_assert_eq!(TopicChange::decode(&request, Command::ALTER_TOPIC), Ok(change));
    }
}
