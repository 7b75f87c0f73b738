//! RocketMQ's remoting: frames in both encodings, what travels in them, and any record as a message.

use std::net::Ipv4Addr;

use base64::prelude::{BASE64_URL_SAFE, Engine};
use millrace_model::PartitionId;
use millrace_model::batch::{Batch, BatchBuilder};
use millrace_shards::rocketmq::message::{Message, OWN_HEADER, Queue};
use millrace_shards::rocketmq::{filters, names};
use millrace_wire::rocketmq::{
    Command, PROPERTIES_BYTES_MAX, Properties, RecallHandle, batch_items, measure,
};

use super::input::{join, split, written};

pub fn run(input: &[u8]) -> bool {
    let Some((kind, input)) = input.split_first() else {
        return false;
    };
    let (parts, text) = (split(input), String::from_utf8_lossy(input));
    match kind % 8 {
        0 => read_frame(input),
        encoding @ (1 | 2) => read_frame(&framed(encoding - 1, parts[0], &parts[1..].concat())),
        3 => read_properties(&text),
        4 => batch_items(input).all(|item| {
            item.is_some_and(|it| read_properties(&String::from_utf8_lossy(it.properties)))
        }),
        5 => read_recall_handle(&text) | read_recall_handle(&BASE64_URL_SAFE.encode(input)),
        6 => filters::parse("TAG", &text).is_ok() | filters::parse("SQL92", &text).is_ok(),
        _ => deliver(&parts),
    }
}

fn framed(encoding: u8, header: &[u8], body: &[u8]) -> Vec<u8> {
    let rest = (4 + header.len() + body.len()) as u32;
    let prefix = u32::from(encoding) << 24 | header.len() as u32;
    [&rest.to_be_bytes(), &prefix.to_be_bytes(), header, body].concat()
}

fn read_frame(bytes: &[u8]) -> bool {
    let Ok(Some(frame_bytes)) = measure(bytes) else {
        return false;
    };
    // A connection also reads the header of a frame that it will not keep.
    let Ok(command) = Command::decode(&bytes[..frame_bytes.min(bytes.len())]) else {
        return false;
    };
    assert_eq!(Command::decode(&command.encode()).unwrap(), command);
    for (_, value) in command.fields.iter() {
        read_properties(value);
        if let Ok(stored) = names::stored_name(value) {
            assert_eq!(names::client_name(&stored).as_deref(), Some(value));
        }
    }
    true
}

fn read_properties(text: &str) -> bool {
    let Some(mut properties) = Properties::parse(text) else {
        return false;
    };
    let others = |it: &Properties| {
        let kept = it.iter().filter(|(name, _)| *name != "KEYS");
        Vec::from_iter(kept.map(|(name, value)| format!("{name}={value}")))
    };
    let before = others(&properties);
    if properties.set("KEYS", "k") {
        assert_eq!(properties.get("KEYS"), Some("k"));
    }
    assert_eq!(others(&properties), before);
    assert!(properties.as_str().len() <= PROPERTIES_BYTES_MAX);
    true
}

fn read_recall_handle(text: &str) -> bool {
    RecallHandle::decode(text).is_some_and(|handle| {
        assert_eq!(RecallHandle::decode(&handle.encode()), Some(handle));
        true
    })
}

/// The parts are a record's key, and then the names and values of its headers.
fn deliver(parts: &[&[u8]]) -> bool {
    let headers = Vec::from_iter(parts[1..].chunks(2).map(|it| (it[0], it.get(1).copied())));
    let mut builder = BatchBuilder::new();
    builder.push(1, Some(parts[0]), Some(b"value"), &headers);
    let bytes = builder.finish();
    let batch = Batch::parse_exact(&bytes).unwrap();
    let record = batch.records_in(batch.body()).next().unwrap().unwrap();
    let queue = Queue {
        topic: "t",
        id: 0,
        partition: PartitionId(1),
        store_host: (Ipv4Addr::LOCALHOST, 1).into(),
    };
    let message = Message::from_record(&record);
    let stored = message.stored(queue, 0, 1);
    // Java drops a message whose size is wrong, and all that follow it.
    assert_eq!(written(|out| stored.write(out)).len(), stored.bytes());
    let text = message.properties.as_str();
    assert_eq!(
        text.matches('\x01').count(),
        message.properties.iter().count()
    );
    true
}

pub fn seeds() -> Vec<Vec<u8>> {
    let properties = "KEYS\x01a b\x02TAGS\x01t\x02DELAY\x013";
    let send = Command::request(310)
        .with("b", "%RETRY%g|1")
        .with("i", properties);
    let json = br#"{"code":11,"language":"GO","version":317,"opaque":7,"flag":2,"remark":null,
        "extFields":{"topic":"t","queueId":3,"order":true}}"#;
    let binary =
        b"\0\x0a\x09\x01\x3d\0\0\0\x07\0\0\0\x02\0\0\0\x01r\0\0\0\x0e\0\x07queueId\0\0\0\x013";
    let item = [&[0; 16][..], b"\0\0\0\x02hi\0\x04a\x01b\x02"].concat();
    let own = "5 [::1]:80 1 2";
    vec![
        join(0, &[send.with_body("body").encode()]),
        join(0, &[framed(1, binary, b"body")]),
        join(1, &[&json[..], b"body"]),
        join(2, &[&binary[..], b"body"]),
        join(3, &[properties]),
        join(4, &[item.repeat(2)]),
        join(5, &["v1 t millrace 1700000000000 KEY 3 77"]),
        join(6, &["a || b"]),
        join(
            6,
            &["TAGS = 'a' AND n BETWEEN 1 AND 2 OR s NOT STARTSWITH 'x'"],
        ),
        join(
            7,
            &["key", OWN_HEADER, own, "millrace-tag", "a", "name", "value"],
        ),
    ]
}
