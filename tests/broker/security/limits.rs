//! Each limit gives its error, counts in its metric, and leaves others served.

use std::io::Write;
use std::time::Instant;

use millrace_client::{Record, TopicOptions, UserOptions};
use millrace_wire::v2::Command;

use super::{connect, log_in, send, start, token_of, with_users};
use crate::support::command::{CREATE, JOIN_GROUP, PUBLISH};
use crate::support::frame::Codec;
use crate::support::{Batch, Broker, Client, Setup, eventually, noise};

/// One lane, so that a limit on each is a limit on all.
fn limited(key: &str, value: impl serde::Serialize) -> Broker {
    Setup::new().shards(1).set(key, value).start()
}

#[track_caller]
fn assert_reached(broker: &Broker, key: &str) {
    let selector = format!("millrace_limit_reached_total{{limit=\"{key}\"}}");
    eventually(key, || broker.metric(&selector) >= 1.0);
}

#[test]
fn connections_from_one_address() {
    let key = "broker.max_connections_per_address";
    let broker = Setup::new().set(key, 3).start();
    let mut held = Vec::from_iter((0..3).map(|_| broker.client()));
    assert!(Client::try_connect(broker.address(), Codec::None).is_err());
    assert_reached(&broker, key);
    held.pop();
    eventually("room", || {
        Client::try_connect(broker.address(), Codec::None).is_ok()
    });
    held[0].assert_usable();
}

#[test]
fn the_time_to_shake_hands_and_log_in() {
    let key = "broker.handshake_timeout";
    let broker = with_users(Setup::new(), &[("root", "*")])
        .set(key, "200ms")
        .start();
    Client::raw(broker.address())
        .unwrap()
        .assert_closed("for its silence");
    broker.kafka().assert_closed();
    // Talking is not logging in.
    eventually("a talker to be closed", || {
        let Ok(mut talker) = Client::try_connect(broker.address(), Codec::None) else {
            return false;
        };
        let help = crate::support::payload::request_line("");
        eventually("its end", || {
            talker.try_send(Command::HELP.0, help.clone()).is_err() || talker.try_receive().is_err()
        });
        true
    });
    assert_reached(&broker, key);
}

#[test]
fn only_small_frames_come_before_a_login() {
    let broker = start();
    let large = Batch::of("t", 0, [noise(1, 100_000)]);
    let mut client = broker.client();
    assert_eq!(
        client.try_publish(&large).unwrap_err().code,
        "authentication_required"
    );
    let mut client = log_in(broker.client(), "root");
    client.create("t", 1);
    assert_eq!(client.publish(&large), 0);
    let mut kafka = broker.kafka();
    kafka
        .stream
        .write_all(&[0, 1, 0, 0, 0, 0, 0, 9, 0, 0, 0, 1])
        .unwrap();
    _ = kafka.stream.write_all(&[0; 9000]);
    kafka.assert_closed();
}

#[test]
fn the_sizes_of_frames_and_records() {
    for (key, codec, code) in [
        ("broker.max_frame_size", Codec::None, "request_too_large"),
        (
            "broker.max_decompressed_size",
            Codec::Gzip,
            "request_too_large",
        ),
        ("broker.max_record_size", Codec::None, "record_too_large"),
    ] {
        let broker = limited(key, "64KiB");
        let mut client = Client::try_connect(broker.address(), codec).unwrap();
        client.create("t", 1);
        let refusal = client
            .call(PUBLISH, Batch::of("t", 0, [[7; 70_000]]).encode())
            .unwrap_err();
        assert_eq!(refusal.code, code, "{key}");
        assert_reached(&broker, key);
        assert_eq!(client.publish(&Batch::of("t", 0, [[7; 60_000]])), 0);
    }
}

#[test]
fn topics_partitions_and_groups() {
    for (key, command, line) in [
        ("broker.max_topics", CREATE, "topic=# partitions=1"),
        ("broker.max_partitions", CREATE, "topic=# partitions=1"),
        ("broker.max_groups", JOIN_GROUP, "topic=t group=# member=m"),
    ] {
        let broker = limited(key, 2);
        let mut client = broker.client();
        client.create("t", 1);
        if command != CREATE {
            client.ok(command, &line.replace('#', "a"));
        }
        client.ok(command, &line.replace('#', "b"));
        let refusal = client.error(command, &line.replace('#', "c"));
        assert!(format!("{refusal:?}").contains(key), "{refusal:?}");
        assert_reached(&broker, key);
    }
}

/// A quota only ever slows, so these lower bounds hold on any machine.
#[test]
fn quotas_pace_their_user_or_topic_and_nobody_else() {
    let broker = start();
    let root = connect(&broker, "root");
    let mut rights = UserOptions::permitting(["*"]);
    (rights.write_quota, rights.read_quota) = (Some("100KB/s".into()), Some("100KB/s".into()));
    root.add_user("ann", &token_of("ann"), &rights).unwrap();
    let free = TopicOptions::new().partitions(1);
    let paced = free
        .clone()
        .set("write_quota", "100KB/s")
        .set("read_quota", "100KB/s");
    root.create_topic("free", free).unwrap();
    root.create_topic("paced", paced).unwrap();
    let value = noise(1, 100_000);
    let work = |user: &str, topic: &str| {
        let (client, mut wire) = (connect(&broker, user), log_in(broker.client(), user));
        let began = Instant::now();
        (0..4).for_each(|_| _ = wire.publish(&Batch::of(topic, 0, [&value])));
        let written = began.elapsed();
        (0..4).for_each(|offset| drop(client.browse(topic, 0, offset, 1).unwrap()));
        [written, began.elapsed() - written].map(|time| time.as_millis())
    };
    work("root", "free");
    let throttles = |kind| broker.metric(&format!("millrace_{kind}_throttles_total"));
    assert_eq!(["write", "read"].map(throttles), [0.0; 2]);
    for (user, topic) in [("ann", "free"), ("root", "paced")] {
        let times = work(user, topic);
        assert!(times.iter().all(|ms| *ms >= 1000), "{user}: {times:?}");
    }
    send(&root, "free", Record::new("m")).unwrap();
}

#[test]
fn a_new_connection_for_each_write_gets_no_further_than_the_quota() {
    let broker = Setup::new().shards(1).start();
    let mut reader = broker.client();
    reader.create_with("t", 1, "write_quota=1KB/s");
    let (batch, mut first) = (Batch::of("t", 0, [noise(1, 500_000)]), broker.client());
    first.send_batch(&batch);
    eventually("the first write", || reader.offsets("t", 0).end == 1);
    assert_eq!(
        broker.client().try_publish(&batch).unwrap_err().code,
        "quota_exceeded"
    );
    assert_eq!(reader.offsets("t", 0).end, 1);
}

#[test]
fn a_stream_that_logged_in_by_itself_outlives_the_time_to_log_in() {
    let setup = with_users(Setup::new(), &[("root", "*")]);
    let broker = setup.start();
    log_in(broker.client(), "root").create("t", 1);
    let broker = broker.stop().set("broker.handshake_timeout", "5s").start();
    let mut streamer = broker.client();
    let credentials = format!("principal=root auth_token={}", token_of("root"));
    streamer.open_stream(&format!(
        "topic=t partition=0 offset=0 group=s {credentials}"
    ));
    for _ in 0..2 {
        Client::raw(broker.address())
            .unwrap()
            .assert_closed("for its silence");
    }
    log_in(broker.client(), "root").publish(&Batch::of("t", 0, ["m"]));
    assert_eq!(
        Batch::decode(&streamer.stream_event().payload)
            .records
            .len(),
        1
    );
}

#[test]
fn open_transactions() {
    let key = "broker.max_transactions";
    let broker = limited(key, 2);
    let mut client = broker.client();
    let [a, b, c] = ["a", "b", "c"].map(|id| {
        let init = client.ok(
            Command::INIT_PRODUCER_ID.0,
            &format!("transactional_id={id}"),
        );
        format!(
            "transactional_id={id} producerId={} epoch=0",
            &init["producerId"]
        )
    });
    client.ok(Command::BEGIN_TXN.0, &a);
    client.ok(Command::BEGIN_TXN.0, &b);
    assert_eq!(client.error(Command::BEGIN_TXN.0, &c).fields["limit"], key);
    assert_reached(&broker, key);
    client.ok(Command::END_TXN.0, &format!("{a} result=abort"));
    let begin = crate::support::payload::request_line(&c);
    eventually("room", || {
        client.call(Command::BEGIN_TXN.0, begin.clone()).is_ok()
    });
}
