//! Writing needs only the right to write, through every command and client.

use std::time::Duration;

use millrace_client::{Event, HalfConfig, Record, TopicOptions, TransactionConfig};

use super::{assert_refused, connect, listing, send, with_users};
use crate::support::{Broker, Setup};

/// `writer` and `transactor` lack `topic.read`. `unlisted` has it, but no topic lists it as a reader.
const USERS: [(&str, &str); 4] = [
    ("root", "*"),
    ("writer", "topic.write"),
    ("transactor", "topic.write,transaction"),
    ("unlisted", "topic.read,topic.write,transaction"),
];

/// A broker with the topics `t` and `events`, and the directory of its users' tokens.
struct Fixture {
    broker: Broker,
    tokens: std::path::PathBuf,
}

impl Fixture {
    fn start() -> Self {
        let setup = with_users(Setup::new(), &USERS);
        let tokens = setup.dir().to_owned();
        let broker = setup.start();
        let root = connect(&broker, "root");
        let options = || listing("root", "root,writer,transactor,unlisted");
        let events: TopicOptions = options().set("event_sourcing", "true");
        root.create_topic("t", options()).unwrap();
        root.create_topic("events", events).unwrap();
        Self { broker, tokens }
    }

    fn cli(&self, user: &str, line: &str, input: &str) -> crate::support::Exit {
        let token = self.tokens.join(format!("{user}.token"));
        let login = ["--user", user, "--token-file", token.to_str().unwrap()];
        let words = Vec::from_iter(line.split(' ').chain(login));
        self.broker.cli(&words, input.as_bytes())
    }
}

#[test]
fn produce_and_recall_need_no_right_to_read() {
    let it = Fixture::start();
    for user in ["writer", "unlisted"] {
        it.cli(user, "produce t --key k", user).success();
        let handle = it.cli(user, "produce t --delay 1h", "later").success();
        it.cli(user, &format!("recall {}", handle.trim()), "")
            .success();
        assert!(
            it.cli(user, "consume t", "")
                .failure()
                .contains("NOT_AUTHORIZED")
        );
    }
    assert_eq!(
        it.cli("root", "consume t", "").success(),
        "writer\nunlisted\n"
    );
}

#[test]
fn stream_append_needs_no_right_to_read() {
    let it = Fixture::start();
    for user in ["writer", "unlisted"] {
        let append = |flags: &str, input| {
            it.cli(
                user,
                &format!("stream append events --key {user}{flags}"),
                input,
            )
        };
        assert_eq!(append("", "a\nb\n").success(), "1\n2\n");
        assert_eq!(append(" --id first", "c\n").success(), "3\n");
        assert_eq!(append(" --expect 3", "d\n").success(), "4\n");
        assert!(
            append(" --expect 3", "e\n")
                .failure()
                .contains("version_conflict")
        );
        it.cli(
            user,
            &format!("stream snapshot events --key {user} --save 4"),
            "state",
        )
        .success();
        let read = it.cli("root", &format!("stream read events --key {user}"), "");
        assert_eq!(read.success().lines().count(), 4);
    }
    let absent = it.cli("writer", "stream append absent --key k --expect 0", "");
    assert!(absent.failure().contains("topic_not_found"));
}

#[test]
fn half_messages_need_no_right_to_read() {
    let it = Fixture::start();
    for user in ["transactor", "unlisted"] {
        let handle = it
            .cli(user, &format!("txn prepare t {user} --group g"), "")
            .success();
        it.cli(user, &format!("txn commit {}", handle.trim()), "")
            .success();
    }
    assert_eq!(
        it.cli("root", "consume t", "").success(),
        "transactor\nunlisted\n"
    );
}

#[test]
fn the_rust_producers_need_no_right_to_read() {
    let it = Fixture::start();
    let writer = connect(&it.broker, "writer");
    send(&writer, "t", Record::new("now")).unwrap();
    send(
        &writer,
        "t",
        Record::new("later").delay(Duration::from_secs(3600)),
    )
    .unwrap();
    assert_refused(writer.list_offsets("t"), "NOT_AUTHORIZED_FOR_OPERATION");

    let client = connect(&it.broker, "transactor");
    let mut producer = client
        .transactional_producer("id", TransactionConfig::default())
        .unwrap();
    let mut transaction = producer.begin().unwrap();
    transaction.send("t", Record::new("committed")).unwrap();
    transaction
        .append_event("events", "k", 1, Event::new("e"))
        .unwrap();
    transaction.commit().unwrap();
    let half = client.prepare_half("t", Record::new("dropped"), &HalfConfig::new("g"));
    client.roll_back_half(&half.unwrap()).unwrap();
    assert_eq!(
        it.cli("root", "consume t", "").success(),
        "now\ncommitted\n"
    );
}

#[test]
fn a_token_file_saved_on_windows_is_read() {
    let it = Fixture::start();
    let (path, text) = (
        it.tokens.join("writer.token"),
        format!("\u{feff}{}\r\n", super::token_of("writer")),
    );
    let utf16 = Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
    for bytes in [text.as_bytes(), &utf16] {
        std::fs::write(&path, bytes).unwrap();
        it.cli("writer", "produce t", "m").success();
    }
    std::fs::write(&path, &utf16[2..]).unwrap();
    assert!(
        it.cli("writer", "produce t", "m")
            .failure()
            .contains("save it as UTF-8")
    );
}
