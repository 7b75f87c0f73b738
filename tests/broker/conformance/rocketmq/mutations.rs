//! Every request with each of its values replaced by awkward ones. The broker must answer them all.

use std::net::Shutdown;

use fastrand::Rng;
use millrace_client::TopicOptions;
use serde_json::{Value, json};

use super::super::deployment::Protocol;
use super::super::teams::Names;
use super::rows::{Handles, rows};
use super::rules::make_handles;
use super::session::{Request, Session, framed};
use crate::rocketmq::client::{Command, Remoting};
use crate::rocketmq::grpc_client::{End, Grpc};
use crate::security::config;
use crate::support::{Broker, Setup};

#[path = "../../../fuzz/mutate.rs"]
mod mutate;

const NAMES: Names = Names {
    topic: "t",
    changed_topic: "changed",
    group: "g",
    id: "x",
};

fn start() -> (Broker, Handles) {
    let broker = Setup::new().with_rocketmq().start();
    let client = millrace_client::blocking::Client::connect(config(&broker, None)).unwrap();
    (client.create_topic("t", TopicOptions::new().partitions(1))).unwrap();
    let mut session = Session::open(&broker, Protocol::RocketMq, None);
    let handles = make_handles(&client, &mut session, "t");
    (broker, handles)
}

fn awkward_values() -> Vec<Value> {
    let numbers = [
        -1,
        0,
        i32::MIN.into(),
        i32::MAX.into(),
        u32::MAX.into(),
        i64::MIN,
        i64::MAX,
    ];
    let texts = ["", "%RETRY%", "é\u{1}\u{2} %", &"é".repeat(200)].map(Value::from);
    (numbers
        .map(Value::from)
        .into_iter()
        .chain([json!(u64::MAX)]))
    .chain(texts)
    .collect()
}

fn text_of(value: &Value) -> String {
    value
        .as_str()
        .map_or_else(|| value.to_string(), String::from)
}

/// `whole` with `new` in place of each of its parts in turn.
fn with_each_part(whole: &Value, new: &Value) -> Vec<Value> {
    let parts = match whole {
        Value::Object(map) => Vec::from_iter(map.keys().cloned()),
        Value::Array(items) => Vec::from_iter((0..items.len()).map(|at| at.to_string())),
        _ => Vec::new(),
    };
    let mut all = vec![new.clone()];
    for pointer in parts.iter().map(|part| format!("/{part}")) {
        for changed in with_each_part(whole.pointer(&pointer).unwrap(), new) {
            all.push(whole.clone());
            *all.last_mut().unwrap().pointer_mut(&pointer).unwrap() = changed;
        }
    }
    all
}

/// A field of several values, such as the properties or a receipt, has each replaced too.
fn with_each_word(whole: &str, new: &str) -> Vec<String> {
    let words = Vec::from_iter(whole.split_inclusive(['\x01', '\x02', ' ']));
    let replace = |at: usize| {
        let end = words[at].trim_start_matches(|it| !matches!(it, '\x01' | '\x02' | ' '));
        [&words[..at], &[new, end], &words[at + 1..]]
            .concat()
            .concat()
    };
    (0..words.len()).map(replace).collect()
}

fn variants(request: &Command) -> Vec<Command> {
    let (mut all, json) = (Vec::new(), serde_json::from_slice::<Value>(&request.body));
    for new in awkward_values() {
        for (changed, old) in request.fields.iter() {
            for text in with_each_word(old, &text_of(&new)) {
                let bare = Command::request(request.code).with_body(request.body.clone());
                all.push(request.fields.iter().fold(bare, |it, (name, value)| {
                    it.with(name, if name == changed { &text } else { value })
                }));
            }
        }
        let bodies = json.iter().flat_map(|body| with_each_part(body, &new));
        all.extend(bodies.map(|body| request.clone().with_body(body.to_string())));
    }
    all
}

#[test]
fn every_remoting_request_is_answered_whatever_its_values() {
    let (broker, handles) = start();
    let (mut served, mut refused) = (0, 0);
    for row in rows(Protocol::RocketMq, NAMES, &handles) {
        let Request::Remoting(request) = row.request else {
            unreachable!()
        };
        let mut client = Remoting::to(&broker);
        let started = Vec::from_iter(variants(&request).into_iter().map(|it| client.start(it)));
        // Those that wait are now answered at once.
        client.stream.shutdown(Shutdown::Write).unwrap();
        for opaque in started {
            match client.reply_to(opaque).code {
                0 => served += 1,
                _ => refused += 1,
            }
        }
    }
    assert!(served > 200 && refused > 200, "{served} and {refused}");
}

#[test]
fn every_grpc_call_is_answered_whatever_its_bytes() {
    let (broker, handles) = start();
    let (mut client, mut rng) = (Grpc::to(&broker), Rng::with_seed(1));
    for row in rows(Protocol::RocketMqGrpc, NAMES, &handles) {
        let Request::Grpc(method, message) = row.request else {
            unreachable!()
        };
        let seeds = [message.to_vec()];
        let start = |_| {
            let head = client.head(method).header("grpc-timeout", "500m");
            client.start_raw(head, framed(&mutate::mutant(&seeds, &mut rng)))
        };
        for mut stream in Vec::from_iter((0..100).map(start)) {
            let end = loop {
                if let Err(end) = client.next_bytes(&mut stream) {
                    break end;
                }
            };
            assert!(matches!(end, End::Status(0 | 4)), "{method}: {end:?}");
        }
    }
}
