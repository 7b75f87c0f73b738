//! What RocketMQ's clients have left in the stores of earlier releases. See `tests/broker/fixture.rs`.

use millrace_client::UserOptions;
use serde_json::json;

use super::client::{Command, Remoting, messages, position_of, send};
use super::members::heartbeat;
use super::pop::{change, pop};
use super::pulls::{lock, pull};
use super::retries::{DEAD_LETTERS, send_back};
use super::signatures::with_root;
use super::signing::{Keys, secret_of};
use crate::fixture::{HALVES, pack, unpack};
use crate::security::connect;
use crate::support::{Broker, Setup, assert_mentions};

fn start(setup: Setup) -> Broker {
    with_root(setup.shards(1)).start()
}

/// A user and a topic of this name, with a lock, a subscription, a lease and a dead letter.
fn fill(broker: &Broker, name: &str) {
    let root = connect(broker, "root");
    (root.add_user_without_token(name, &UserOptions::permitting(["*"]))).unwrap();
    root.set_signing_secret(name, &secret_of(name)).unwrap();
    let (mut client, keys) = (Remoting::to(broker), Keys::of(name));
    let mut call = |request| client.ok(keys.sign(request));
    let settings = json!({"groupName": name, "retryMaxTimes": 2});
    call(Command::request(200).with_body(settings.to_string()));
    let sent = call(send(name, 0, name.as_bytes(), &[("TAGS", "A")]));
    call(heartbeat(name, "g", name, "A"));
    let leased = messages(&call(pop(name, &[("exp", &"A")]))).remove(0);
    call(change(&leased, 7_200_000));
    call(lock(41, name, name, &[0]));
    call(send_back(position_of(&sent), -1));
}

#[test]
#[ignore = "writes a new fixture"]
fn write_rocketmq() {
    let broker = start(Setup::new());
    fill(&broker, HALVES[0]);
    let broker = broker.stop().start();
    fill(&broker, HALVES[1]);
    pack(&broker.kill(), "rocketmq", &["metadata", "log"]);
}

#[test]
fn every_store_of_rocketmqs_clients_has_their_secrets_locks_groups_and_copies() {
    for setup in unpack("rocketmq") {
        let broker = start(setup);
        assert_eq!(broker.metric("millrace_group_locks"), 2.0);
        for name in HALVES {
            let (mut client, keys) = (Remoting::to(&broker), Keys::of(name));
            let mut call = |request| client.call(keys.sign(request));
            assert_mentions(&call(pop(name, &[("exp", &"B")])).remark, &["tags A"]);
            assert_eq!(call(pop(name, &[("exp", &"A")])).code, 210);
            let dead = messages(&call(pull(DEAD_LETTERS, 0, 0)));
            assert!(dead.iter().map(|it| &it.body).eq(HALVES.map(str::as_bytes)));
            call(pop(name, &[("consumerGroup", &name)]));
            let queue = connect(&broker, "root")
                .describe_group(name)
                .unwrap()
                .queues
                .remove(0);
            assert_eq!(queue.attempts, 3);
        }
    }
}
