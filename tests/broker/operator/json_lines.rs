//! `produce --input json`.

use serde_json::{Value, json};

use crate::support::{Broker, Exit, Setup, assert_mentions, json_lines};

fn start(partitions: i32) -> Broker {
    let broker = Setup::new().start();
    for topic in ["t", "copy"] {
        broker.client().create(topic, partitions);
    }
    broker
}

fn produce(broker: &Broker, words: &str, input: &[u8]) -> Exit {
    let words = format!("produce --input json {words}");
    broker.cli(&Vec::from_iter(words.split(' ')), input)
}

#[test]
fn headers_keep_their_order() {
    let broker = start(1);
    let headers = r#""headers":{"z":"1","a":["2","3"],"m":null}"#;
    produce(
        &broker,
        "t",
        format!(r#"{{"value":"v",{headers}}}"#).as_bytes(),
    )
    .success();
    let printed = broker.cli(&["consume", "t", "--json"], b"").success();
    assert_mentions(&printed, &[headers]);
}

#[test]
fn keys_headers_and_binary_values_survive_a_round_trip() {
    let broker = start(3);
    let records = [
        json!({"partition": 0, "offset": 0, "timestamp": 1, "key": "k", "value": "two\r\nlines é", "headers": {}}),
        json!({"partition": 0, "offset": 1, "timestamp": 2, "key": "", "value": null, "headers": {"a": ["1", null, ""]}}),
        json!({"partition": 2, "offset": 0, "timestamp": 3, "key": {"base64": "/w=="}, "value": {"base64": "AP8K"}, "headers": {"b": {"base64": "gA=="}, "c": null}}),
        json!({"partition": 2, "offset": 1, "timestamp": 4, "key": null, "value": "", "headers": {}}),
    ];
    let mut lines = String::from_iter(records.iter().map(|record| format!("{record}\n")));
    for topic in ["t", "copy"] {
        produce(
            &broker,
            &format!("{topic} --keep-partitions"),
            lines.as_bytes(),
        )
        .success();
        lines = broker.cli(&["consume", topic, "--json"], b"").success();
        let mut read = json_lines(&lines);
        read.sort_by_key(|record| record["timestamp"].as_i64());
        assert_eq!(read, records);
    }
    assert_eq!(
        broker
            .cli(&["consume", "copy", "--partition", "2"], b"")
            .stdout,
        b"\0\xff\n\n\n"
    );
}

#[test]
fn a_file_from_windows_is_read_and_its_lines_keep_their_numbers() {
    let broker = start(1);
    let input = "\u{feff}{\"value\":\"one\"}\r\n\r\n{\"value\":\"two\",\"partition\":7}\r\n";
    let receipts = json_lines(&produce(&broker, "t --json", input.as_bytes()).success());
    assert_eq!(
        Value::from_iter(receipts.iter().map(|it| it["line"].clone())),
        json!([1, 3])
    );
    assert_eq!(broker.cli(&["consume", "t"], b"").success(), "one\ntwo\n");
}

#[test]
fn a_bad_line_stops_the_input_with_its_number_and_its_cause() {
    let broker = start(1);
    let bad: [(&[u8], &str); 8] = [
        (b"\xff\xfe{\0", "UTF-16"),
        (b"[{\"value\":\"a\"}]", "one object on each line"),
        (b"{\"valeu\":\"a\"}", "unknown field `valeu`"),
        (b"{\"key\":\"a\"}", "missing field `value`"),
        (b"{\"value\":{\"a\":1}}", "put it in a string"),
        (b"{\"value\":{\"base64\":\"!\"}}", "not base64"),
        (b"{\"value\":\"a\"", "at column 12"),
        (b"{\"value\":\"0123456789a\"}", "--max-record-size"),
    ];
    for (line, cause) in bad {
        let input = [
            b"{\"value\":\"good\"}\n",
            line,
            b"\n{\"value\":\"never\"}\n",
        ]
        .concat();
        let exit = produce(&broker, "t --max-record-size 10B", &input);
        assert_mentions(
            exit.failure(),
            &["line 2: ", cause, "1 record acknowledged"],
        );
    }
    assert_eq!(
        broker.cli(&["consume", "t"], b"").success(),
        "good\n".repeat(bad.len())
    );
}
