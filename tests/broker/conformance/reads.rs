//! The read quota, on every way to read records.

use millrace_client::QueueOptions;
use millrace_wire::v2::Command;

use super::callers::{Caller, ROOT, closed};
use super::case::Case;
use super::permissions::payload;
use crate::support::{eventually, kafka};

pub const THROTTLES: &str = "millrace_read_throttles_total";

/// Each command that returns records, what it needs, and whether its topic has event streams.
pub const WIRE: [(Command, &str, bool); 10] = [
    (Command::CONSUME, "rg", false),
    (Command::STREAM, "rg", false),
    (Command::POP, "rg", false),
    (Command::BROWSE_MESSAGES, "r", false),
    (Command::FETCH_RECORDS, "r", false),
    (Command::FIND_RECORDS, "r", false),
    (Command::READ_STREAM, "r", true),
    (Command::READ_STREAM_HISTORY, "r", true),
    (Command::READ_SNAPSHOT, "r", true),
    (Command::AGGREGATE_EVENT_RANGE_READ, "r", true),
];

/// A topic whose records with the key `k` spend its quota for most of a minute. The permitted caller
/// finds that quota whole, after all who were refused.
pub fn topic(case: &Case, label: &str, has_events: bool) -> String {
    let mut options = closed().set("read_quota", "1KB/s");
    for setting in ["event_sourcing", "idempotent", "aggregate_replay"] {
        options = options.set(setting, has_events.to_string());
    }
    let label = format!("{label}-{}", case.caller == Caller::Administrator);
    case.topic(&label, options, |topic| {
        let (mut root, large) = (case.wire(Some(ROOT)), "v".repeat(50_000));
        let mut write = |command, number, value: &str| {
            let fields = format!("version={number} event_id={number} producerId=p seqNum={number}");
            let line = format!("topic={topic} key=k {fields} acks=all message={value}");
            root.ask(command, &line).unwrap();
        };
        if has_events {
            // A replay's proof reads the first and the last event before the range.
            for (version, value) in [(1, "first"), (2, &large), (3, "last")] {
                write(Command::APPEND_STREAM, version, value);
            }
            write(Command::SAVE_SNAPSHOT, 1, &large);
        } else {
            write(Command::PUBLISH, 1, &large);
        }
    })
}

pub fn wire_quota(case: &Case) {
    for (command, needs, has_events) in WIRE {
        let topic = topic(case, &command.to_string(), has_events);
        let group = case.name(&command.to_string());
        if command == Command::POP {
            let options = QueueOptions::default();
            (case.root().configure_queue(&topic, &group, &options)).unwrap();
        }
        let line = format!(
            "topic={topic} partition=0 offset=0 from_offset=0 group={group} member=m key=k \
             match_id=k from_version=1 from_sequence=1 to_sequence=3"
        );
        let request = || payload(command, &topic, &line);
        let mut session = case.wire(case.caller.user(needs).as_deref());
        let before = case.deployment.metric(THROTTLES);
        let outcome = session.call(command, request());
        if case
            .expect(command.name(), outcome, case.refusal())
            .is_some()
        {
            // A stream reads on by itself.
            if command != Command::STREAM {
                session.client.try_send(command.0, request()).unwrap();
            }
            let what = format!("a second {command} to wait");
            eventually(&what, || case.deployment.metric(THROTTLES) > before);
        }
    }
}

pub fn kafka_quota(case: &Case) {
    let request = kafka::fetch(&topic(case, "t", false), &[(0, 0)]);
    let mut session = case.kafka(case.caller.user("r").as_deref());
    let before = case.deployment.metric(THROTTLES);
    if let Some(reply) = case.expect("Fetch", session.call(12, &request), case.refusal()) {
        assert_eq!(kafka::records(&reply.responses[0].partitions[0]).len(), 1);
        let _unanswered = session.client.send(12, &request);
        eventually("a second Fetch to wait", || {
            case.deployment.metric(THROTTLES) > before
        });
    }
}
