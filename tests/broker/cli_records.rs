//! `millrace produce` and `millrace consume`.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, Stdio};

use serde_json::json;

use crate::cli_topics::json_lines;
use crate::support::{Broker, Setup, assert_mentions, eventually, millrace, noise, wait_for};

fn with_topic(setup: Setup, partitions: &str) -> Broker {
    let broker = setup.start();
    broker
        .cli(&["topic", "create", "t", "--partitions", partitions], b"")
        .success();
    broker
}

/// A client command that the test talks to through pipes.
pub struct Piped(pub Child);

impl Piped {
    pub fn spawn(broker: &Broker, arguments: &[&str]) -> Self {
        let mut command = millrace(arguments);
        command.args(["--server", &broker.address().to_string()]);
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        Self(command.spawn().unwrap())
    }

    pub fn write(&mut self, input: &[u8]) {
        self.0.stdin.as_mut().unwrap().write_all(input).unwrap();
    }

    pub fn lines(&mut self) -> impl Iterator<Item = String> + use<> {
        BufReader::new(self.0.stdout.take().unwrap())
            .lines()
            .map(Result::unwrap)
    }

    /// Whether it succeeded, and its standard error.
    pub fn exit(&mut self) -> (bool, String) {
        let status = wait_for("the command to exit", || self.0.try_wait().unwrap());
        let mut stderr = String::new();
        self.0
            .stderr
            .take()
            .unwrap()
            .read_to_string(&mut stderr)
            .unwrap();
        (status.success(), stderr)
    }
}

impl Drop for Piped {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

#[test]
fn a_large_file_comes_back_exactly_after_a_kill_and_on_fewer_cores() {
    let mut file = b"\n\nplain\r\n\xff\xfe\0\n\n".to_vec();
    file.extend(noise(1, 24 << 20));
    file.push(b'\n');
    file.extend(vec![b'x'; 4 << 20]);
    file.extend(b"\n\n");
    let lines = file.iter().filter(|byte| **byte == b'\n').count();

    let broker = with_topic(Setup::new().shards(2), "1");
    let produced = broker.cli(&["produce", "t", "--timeout", "100s"], &file);
    produced.success();
    assert_eq!(produced.stderr, format!("{lines} records acknowledged\n"));

    let broker = broker.kill().shards(1).start();
    let consumed = broker.cli(&["consume", "t", "--timeout", "100s"], b"");
    consumed.success();
    assert!(
        consumed.stdout == file,
        "{} of {} bytes",
        consumed.stdout.len(),
        file.len()
    );
}

#[test]
fn json_shows_keys_headers_nulls_and_binary_without_loss() {
    let broker = with_topic(Setup::new(), "1");
    let options = "produce t --key k --tag red --header a=1 --header b=x=y --header a=";
    let receipts = json_lines(
        &broker,
        &options.split(' ').collect::<Vec<_>>(),
        b"\"\r\n\xff\0",
    );
    assert_eq!(receipts[1], json!({"line": 2, "partition": 0, "offset": 1}));
    broker
        .cli(&["produce", "t", "--key", "k", "--null"], b"unread\n")
        .success();
    broker.cli(&["produce", "t"], b"\n").success();

    let mut records = json_lines(&broker, &["consume", "t"], b"");
    assert!(records[0]["timestamp"].take().as_i64().unwrap() > 1_600_000_000_000);
    let headers = json!({"a": ["1", ""], "b": "x=y", "millrace-tag": "red"});
    assert_eq!(
        records[0],
        json!({"partition": 0, "offset": 0, "timestamp": null, "key": "k", "value": "\"\r", "headers": headers})
    );
    let rest: Vec<_> = records[1..]
        .iter()
        .map(|r| json!([r["key"], r["value"]]))
        .collect();
    assert_eq!(
        rest,
        [
            json!(["k", {"base64": "/wA="}]),
            json!(["k", null]),
            json!([null, ""])
        ]
    );
}

#[test]
fn consume_starts_stops_and_chooses_partitions_as_told() {
    let broker = with_topic(Setup::new(), "3");
    broker
        .cli(&["produce", "t", "--partition", "0"], b"a\nb\nc\n")
        .success();
    broker
        .cli(
            &["produce", "t", "--partition", "2", "--acks", "1"],
            b"d\ne",
        )
        .success();
    for (options, expected) in [
        ("--from earliest", "abcde"),
        ("--from 1", "bce"),
        ("--from 99", ""),
        ("--from latest", ""),
        ("--count 0", ""),
        ("--partition 2", "de"),
        ("--partition 0 --from 1 --count 1 --follow", "b"),
        ("--partition 1,2 --compression zstd", "de"),
    ] {
        let arguments: Vec<_> = ["consume", "t"]
            .into_iter()
            .chain(options.split(' '))
            .collect();
        let output = broker.cli(&arguments, b"").success();
        let mut lines: Vec<_> = output.lines().collect();
        lines.sort();
        assert_eq!(lines.concat(), expected, "{options}");
    }
}

#[test]
fn records_sent_without_acks_arrive() {
    let broker = with_topic(Setup::new(), "1");
    let input: String = (0..5000).map(|n| format!("{n}\n")).collect();
    let produced = broker.cli(&["produce", "t", "--acks", "0"], input.as_bytes());
    assert_eq!(produced.stderr, "5000 records sent\n");
    eventually("all records", || {
        broker.cli(&["consume", "t"], b"").success() == input
    });
}

#[test]
fn an_over_long_line_stops_produce_with_the_lines_before_it_stored() {
    let broker = with_topic(Setup::new(), "1");
    for length in [(4 << 20) + 1, 9 << 20] {
        let input = [&b"a\nb\n"[..], &vec![b'x'; length], b"\nc\n"].concat();
        let exit = broker.cli(&["produce", "t"], &input);
        assert_mentions(
            exit.failure(),
            &["line 3: too long", "2 records acknowledged"],
        );
    }
    assert_eq!(broker.cli(&["consume", "t"], b"").success(), "a\nb\na\nb\n");
}

#[test]
fn produce_gives_up_on_a_dead_broker_even_while_its_input_stays_open() {
    let broker = with_topic(Setup::new(), "1");
    let mut producer = Piped::spawn(&broker, &["produce", "t", "--json", "--timeout", "8s"]);
    let mut receipts = producer.lines();
    producer.write(b"a\n");
    assert_mentions(&receipts.next().unwrap(), &[r#""offset":0"#]);
    broker.kill();
    producer.write(b"b\n");
    assert_mentions(&receipts.next().unwrap(), &[r#""line":2"#, "outcome"]);
    let (succeeded, stderr) = producer.exit();
    assert!(!succeeded);
    assert_mentions(
        &stderr,
        &["line 2", "cannot connect", "1 record acknowledged"],
    );
}

#[test]
fn a_follower_outlasts_a_restart_finds_new_partitions_and_ends_with_its_reader() {
    let broker = with_topic(Setup::new(), "1");
    let mut follower = Piped::spawn(&broker, &["consume", "t", "--follow"]);
    let mut lines = follower.lines();
    broker.cli(&["produce", "t"], b"before\n").success();
    assert_eq!(lines.next().unwrap(), "before");

    let broker = broker.kill().start();
    broker.cli(&["produce", "t"], b"after\n").success();
    assert_eq!(lines.next().unwrap(), "after");
    broker
        .cli(&["topic", "alter", "t", "--partitions", "2"], b"")
        .success();
    broker
        .cli(&["produce", "t", "--partition", "1"], b"added\n")
        .success();
    assert_eq!(lines.next().unwrap(), "added");

    drop(lines);
    assert!(follower.exit().0);
}

#[test]
fn consume_stops_at_the_end_it_first_saw_or_quietly_at_a_closed_pipe() {
    let broker = with_topic(Setup::new(), "1");
    let input = ("x".repeat(999) + "\n").repeat(8000);
    broker.cli(&["produce", "t"], input.as_bytes()).success();

    let mut consumer = Piped::spawn(&broker, &["consume", "t"]);
    let mut lines = consumer.lines();
    lines.next().unwrap();
    broker.cli(&["produce", "t"], b"later\n").success();
    assert_eq!(lines.count(), 7999);
    assert_eq!(consumer.exit(), (true, String::new()));

    let mut consumer = Piped::spawn(&broker, &["consume", "t"]);
    consumer.lines().next().unwrap();
    assert_eq!(consumer.exit(), (true, String::new()));
}
