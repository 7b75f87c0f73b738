//! The conformance vectors that the cursus project publishes. They are not
//! part of this repository: each test skips when `../shared` lacks them.

use millrace_model::compression::Codec;
use millrace_wire::v2::frame::{self, Envelope, FrameHeader};
use millrace_wire::v2::{Command, ErrorClass, Request, TypedError, cbv2, negotiation};
use serde_json::Value;

use crate::hex;
use crate::samples::written;

fn published() -> Option<Value> {
    let path = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../../shared/wire-v2-vectors.json"
    );
    let text = std::fs::read(path).inspect_err(|_| eprintln!("skipped: {path} is absent"));
    Some(serde_json::from_slice(&text.ok()?).unwrap())
}

fn vector(all: &Value, name: &str) -> Vec<u8> {
    let mut vectors = all["vectors"].as_array().unwrap().iter();
    hex(vectors.find(|v| v["name"] == name).unwrap()["hex"]
        .as_str()
        .unwrap())
}

#[test]
fn ids_and_limits_match_the_published_tables() {
    let Some(all) = published() else { return };
    for (name, id) in all["command_ids"].as_object().unwrap() {
        assert_eq!(Command(id.as_u64().unwrap() as u16).name(), Some(&**name));
    }
    for (name, id) in all["compression_ids"].as_object().unwrap() {
        assert_eq!(*id, Codec::from_name(name).unwrap().id());
    }
    assert_eq!(all["max_payload"], frame::PAYLOAD_BYTES_MAX);
}

#[test]
fn the_published_handshake_is_reproduced() {
    let Some(all) = published() else { return };
    let offer = vector(&all, "negotiation_request_all_compressions");
    let codecs = [Codec::Gzip, Codec::Snappy, Codec::Lz4, Codec::None];
    assert_eq!(negotiation::decode_offer(&offer).unwrap(), codecs);
    assert_eq!(
        written(|out| negotiation::encode_offer(out, &codecs)),
        offer
    );
    let choice = vector(&all, "negotiation_response_lz4");
    assert_eq!(negotiation::decode_choice(&choice), Ok(Codec::Lz4));
    assert_eq!(
        written(|out| negotiation::encode_choice(out, Codec::Lz4)),
        choice
    );
}

#[test]
fn the_published_frames_open_under_every_codec() {
    let Some(all) = published() else { return };
    let open = |name: &str, codec| {
        let bytes = vector(&all, &format!("{name}_publish_frame"));
        let (header, payload) = bytes.split_first_chunk().unwrap();
        let header = FrameHeader::decode_from_client(header, Some(codec)).unwrap();
        header.open(payload.to_vec()).unwrap()
    };
    let gzip = open("gzip", Codec::Gzip);
    assert!(gzip.len() == 80 && gzip.starts_with(b"cross-language"));
    assert_eq!(open("snappy", Codec::Snappy), gzip);
    assert_eq!(open("lz4", Codec::Lz4), gzip);

    let (plain, mut out) = (open("uncompressed", Codec::None), Vec::new());
    let envelope = Envelope::request(Command::PUBLISH, 42);
    frame::write(&mut out, envelope, Codec::None, |out| out.extend(plain)).unwrap();
    assert_eq!(out, vector(&all, "uncompressed_publish_frame"));
}

#[test]
fn the_published_request_keeps_spaces_in_its_values() {
    let Some(all) = published() else { return };
    let bytes = vector(&all, "append_stream_command_payload");
    let request = Request::decode(&bytes).unwrap();
    let fields = request.fields(Command::APPEND_STREAM);
    assert_eq!(request.all().len(), 7);
    assert_eq!(fields.required("expectedVersion"), Ok(3));
    assert!(fields.required_text("metadata").unwrap().contains("a b"));
}

#[test]
fn the_published_batch_and_error_are_reproduced() {
    let Some(all) = published() else { return };
    let bytes = vector(&all, "full_record_batch");
    let batch = cbv2::Batch::decode(&bytes).unwrap();
    let records: Vec<_> = batch.records().map(Result::unwrap).collect();
    assert_eq!(
        (records[0].timestamp, records[0].producer.epoch),
        (-123, -2)
    );
    assert_eq!(records[0].transaction.unwrap().marker, "abort");
    let mut out = Vec::new();
    let mut writer = cbv2::Writer::publish(
        &mut out,
        batch.topic,
        batch.partition,
        batch.acks,
        batch.idempotent,
    );
    writer.always_version_3();
    writer.push(&records[0]);
    assert_eq!(out, bytes);

    let bytes = vector(&all, "structured_availability_error");
    let error = TypedError::decode(&bytes).unwrap();
    assert_eq!(
        (error.class, error.retryable),
        (ErrorClass::Availability, true)
    );
    assert_eq!(written(|out| error.encode(out)), bytes);
}
