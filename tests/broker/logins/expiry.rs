//! Logins that expire, and logging in again.

use std::sync::Arc;
use std::time::Duration;

use kafka_protocol::messages::MetadataRequest;
use millrace_client::blocking::Client;
use millrace_client::{Jwt, ProducerConfig, Record, TopicOptions};

use super::{
    SASL_AUTHENTICATION_FAILED, handshake, kafka_login, sasl_message, wire_login, with_names,
};
use crate::security::kafka::log_in;
use crate::security::{config, token_of, with_users};
use crate::support::command::{LIST, STREAM};
use crate::support::issuer::{Key, claims};
use crate::support::kafka::{batch, fetch};
use crate::support::payload::request_line;
use crate::support::{Broker, Setup, assert_mentions, eventually, frame};

const UNSUPPORTED_SASL_MECHANISM: i16 = 33;

/// With the topic `t`.
fn start(key: &Key) -> Broker {
    let broker = with_names(key.trusted_by(Setup::new()), &[("root", "*")]).start();
    let mut client = broker.client();
    wire_login(&mut client, &key.jwt("root")).unwrap();
    client.create("t", 2);
    broker
}

/// Tries ever longer JWTs, since on a busy machine one may expire before `scenario` has begun.
fn with_brief_jwt(key: &Key, mut scenario: impl FnMut(&str) -> Option<()>) {
    let mut jwts = [1, 4, 16, 64]
        .into_iter()
        .map(|seconds| key.sign(&claims("root", seconds)));
    assert!(jwts.any(|jwt| scenario(&jwt).is_some()));
}

#[test]
fn expiry_ends_a_stream() {
    let key = Key::ec("k");
    let broker = start(&key);
    with_brief_jwt(&key, |jwt| {
        let mut client = broker.client();
        wire_login(&mut client, jwt).ok()?;
        client.send(STREAM, "topic=t partition=0 offset=0 group=g member=m");
        let first = client.try_receive().ok()?;
        (first.kind == frame::STREAM && first.payload.is_empty()).then_some(())?;
        assert_mentions(&client.stream_end(), &["stopped"]);
        Some(())
    });
    assert!(broker.metric("millrace_expired_logins_total") >= 1.0);
}

#[test]
fn expiry_ends_a_waiting_fetch_with_no_error_that_a_client_would_give_up_on() {
    let key = Key::ec("k");
    let broker = start(&key);
    with_brief_jwt(&key, |jwt| {
        let mut client = broker.kafka();
        (kafka_login(&mut client, jwt).error_code == 0).then_some(())?;
        let request = fetch("t", &[(0, 0)])
            .with_min_bytes(1)
            .with_max_wait_ms(300_000);
        let waiting = client.send(11, &request);
        (client.stream.peek(&mut [0]).unwrap() > 0).then_some(())?;
        assert_eq!(
            client.receive(waiting).responses[0].partitions[0].error_code,
            0
        );
        client.assert_closed();
        Some(())
    });
}

#[test]
fn expiry_follows_a_connection_to_another_shard() {
    let key = Key::ec("k");
    let broker = start(&key);
    let moves = || broker.metric("millrace_connections_moved_total");
    with_brief_jwt(&key, |jwt| {
        let (mut client, before) = (broker.client(), moves());
        wire_login(&mut client, jwt).ok()?;
        let mut partitions = [0, 1]
            .into_iter()
            .flat_map(|it| [it; 20])
            .chain(std::iter::repeat(1));
        eventually("the login to expire", || {
            partitions.by_ref().take(40).any(|partition| {
                let batch = crate::support::Batch::of("t", partition, ["m"]).encode();
                let sent = client.try_send(crate::support::command::PUBLISH, batch);
                let reply = sent.and_then(|_| client.try_receive());
                reply.map_or(true, |it| {
                    it.outcome()
                        .inspect_err(|it| assert_eq!(it.code, "login_expired"))
                        .is_err()
                })
            })
        });
        (moves() > before).then_some(())
    });
}

#[test]
fn an_idle_connection_may_only_log_in_again_once_its_login_has_expired() {
    let key = Key::ec("k");
    let broker = start(&key);
    with_brief_jwt(&key, |jwt| {
        let (mut kafka, mut wire) = (
            [(); 2].map(|()| broker.kafka()),
            [(); 2].map(|()| broker.client()),
        );
        let mut left_ms = 0;
        for (kafka, wire) in kafka.iter_mut().zip(&mut wire) {
            wire_login(wire, jwt).ok()?["expires_in_ms"]
                .parse::<u64>()
                .unwrap();
            left_ms = Some(kafka_login(kafka, jwt).session_lifetime_ms).filter(|it| *it > 500)?;
        }
        std::thread::sleep(Duration::from_millis(left_ms as u64 + 500));
        _ = kafka[0].send(9, &MetadataRequest::default());
        kafka[0].assert_closed();
        let error = wire[0].call(LIST, request_line("")).unwrap_err();
        assert_eq!((&*error.code, error.is_retryable), ("login_expired", true));
        wire[0].assert_closed("after its login expired");

        let renewed = kafka_login(&mut kafka[1], &key.jwt("root"));
        assert!((3_000_000..=3_601_000).contains(&renewed.session_lifetime_ms));
        kafka[1].produce("t", 0, &batch(&["m"]));
        wire_login(&mut wire[1], &key.jwt("root")).unwrap();
        wire[1].ok(LIST, "");
        Some(())
    });
}

#[test]
fn a_second_login_keeps_its_user_and_its_mechanism() {
    let setup = with_users(Setup::new(), &[("root", "*"), ("ann", "group")]);
    let broker = setup.set("security.max_login_time", "1h").start();
    let mut client = broker.kafka();
    assert_eq!(log_in(&mut client, "ann", &token_of("ann")), 0);
    assert_eq!(
        handshake(&mut client, "SCRAM-SHA-256"),
        UNSUPPORTED_SASL_MECHANISM
    );
    assert_eq!(handshake(&mut client, "PLAIN"), 0);
    let renewed = sasl_message(&mut client, format!("\0ann\0{}", token_of("ann")));
    assert!((3_000_000..=3_600_000).contains(&renewed.session_lifetime_ms));
    assert_eq!(
        log_in(&mut client, "root", &token_of("root")),
        SASL_AUTHENTICATION_FAILED
    );
    client.assert_closed();
    assert_eq!(broker.metric("millrace_renewed_logins_total"), 1.0);
}

#[test]
fn the_rust_client_outlives_its_logins_and_repeats_nothing() {
    let key = Arc::new(Key::ec("k"));
    let setup = with_names(key.trusted_by(Setup::new()), &[("root", "*")]);
    let broker = setup.set("security.max_login_time", "1s").start();
    let mut config = config(&broker, None);
    config.jwt = Some(Jwt::from_fn(move || Ok(key.jwt("root"))));
    let client = Client::connect(config).unwrap();
    client
        .create_topic("t", TopicOptions::new().partitions(1))
        .unwrap();
    let (producer, mut sent) = (client.producer(ProducerConfig::default()).unwrap(), 0);
    eventually("two logins to expire", || {
        producer
            .send("t", Record::new("m"))
            .unwrap()
            .wait()
            .unwrap();
        sent += 1;
        assert_eq!(
            client.browse("t", 0, sent - 1, 10).unwrap().records.len(),
            1
        );
        broker.metric("millrace_expired_logins_total") >= 2.0
    });
}
