//! Pipelining, limits on connections, and clients that stall.

use std::io::Write;

use crate::support::command::*;
use crate::support::frame::{Codec, Frame};
use crate::support::{Batch, Broker, Client, Setup, eventually, noise, offsets_of, wait_for};

fn admitted(broker: &Broker) -> Client {
    wait_for("a free connection", || {
        Client::try_connect(broker.address(), Codec::None).ok()
    })
}

#[test]
fn pipelined_requests_across_shards_are_answered_in_order_and_appended_in_order() {
    let broker = Setup::new().shards(4).start();
    let mut client = broker.client();
    client.create("t", 4);
    // Long runs to one partition tempt the connection to move; the mixed part keeps it in place.
    let partition_of = |n: usize| (if n < 2000 { n / 250 } else { n } % 4) as i32;
    let mut reader = client.stream.try_clone().unwrap();
    let replies = std::thread::spawn(move || {
        (0..3000)
            .map(|_| Frame::read(&mut reader, Codec::None).unwrap())
            .collect::<Vec<_>>()
    });
    let mut expected = vec![Vec::new(); 4];
    let sent: Vec<_> = (0..3000)
        .map(|n| match n % 100 {
            7 => client.send(METADATA, "topic=t"),
            9 => client.send(
                CONSUME,
                "topic=t partition=0 offset=99999 member=m wait_ms=1",
            ),
            _ => {
                expected[partition_of(n) as usize].push(n.to_string());
                client.send_batch(&Batch::of("t", partition_of(n), [n.to_string()]))
            }
        })
        .collect();
    let replies = replies.join().unwrap();
    assert!(replies.iter().map(|reply| reply.id).eq(sent));
    replies
        .into_iter()
        .for_each(|reply| drop(reply.outcome().unwrap()));
    for (partition, expected) in (0..).zip(expected) {
        assert_eq!(client.read_text("t", partition), expected);
    }
}

#[test]
fn a_publish_pipelined_behind_its_topics_creation_finds_the_topic() {
    let broker = Setup::new().start();
    let mut client = broker.client();
    client.send(CREATE, "topic=t partitions=1");
    client.send_batch(&Batch::of("t", 0, ["a"]));
    client.send(
        CONSUME,
        "topic=t partition=0 offset=0 member=m wait_ms=30000",
    );
    for _ in 0..2 {
        client.receive().outcome().unwrap();
    }
    assert_eq!(offsets_of(&client.receive_records()), [0]);
}

#[test]
fn the_connection_limit_holds_across_shards_and_a_closed_long_poll_frees_its_place() {
    let broker = Setup::new().set("broker.max_connections", 5).start();
    let mut clients: Vec<_> = (0..5).map(|_| broker.client()).collect();
    clients[0].create("t", 2);
    for _ in 0..10 {
        assert!(Client::try_connect(broker.address(), Codec::None).is_err());
    }
    assert_eq!(broker.probe("/ready").0, 200);
    // Places held until the polls' deadlines would make this outlast the test's patience.
    let began = std::time::Instant::now();
    for round in 0..6 {
        for (index, client) in clients.iter_mut().enumerate() {
            match index % 2 {
                0 => client.send(
                    CONSUME,
                    "topic=t partition=0 offset=0 member=m wait_ms=30000",
                ),
                _ => client.send(
                    STREAM,
                    &format!("topic=t partition=1 group=g{round}-{index}"),
                ),
            };
        }
        clients.clear();
        clients.extend((0..5).map(|_| admitted(&broker)));
    }
    assert!(began.elapsed() < crate::support::PATIENCE);
}

#[test]
fn an_idle_connection_is_closed_but_one_that_waits_is_not() {
    let broker = Setup::new().start();
    broker.client().create("t", 1);
    let broker = broker.stop().set("broker.idle_timeout", "2s").start();
    let mut silent = Client::raw(broker.address()).unwrap();
    let mut idle = broker.client();
    assert_eq!(
        broker
            .client()
            .consume("topic=t partition=0 offset=0 wait_ms=4000"),
        []
    );
    silent.assert_closed("no handshake");
    idle.assert_closed("no request");
}

#[test]
fn a_frame_that_stalls_is_closed_at_the_request_timeout() {
    let broker = Setup::new().set("broker.request_timeout", "1s").start();
    let frame = Frame::request(PUBLISH, 1, vec![0; 100_000]).encode(Codec::None);
    for sent in [40, 90_000] {
        let mut client = broker.client();
        client.stream.write_all(&frame[..sent]).unwrap();
        client.assert_closed("a stalled body");
    }
}

#[test]
fn stalled_partial_frames_do_not_starve_small_requests() {
    let broker = Setup::new()
        .shards(1)
        .set("broker.request_timeout", "1h")
        .start();
    let mut client = broker.client();
    client.create("t", 1);
    let mut stalled = Vec::new();
    // Together they announce far more than the broker's memory, down to its last crumbs.
    for (count, bytes) in [(60, 4 << 20), (40, 128 << 10), (100, 2000)] {
        let frame = Frame::request(PUBLISH, 1, vec![0; bytes]).encode(Codec::None);
        for _ in 0..count {
            let mut client = broker.client();
            client.stream.write_all(&frame[..100]).unwrap();
            stalled.push(client);
        }
    }
    for offset in 0..20 {
        assert_eq!(
            broker.client().publish(&Batch::of("t", 0, ["small"])),
            offset
        );
    }
    assert_eq!(client.read_all("t", 0).len(), 20);
    drop(stalled);
    assert_eq!(client.publish(&Batch::of("t", 0, [noise(0, 4 << 20)])), 20);
}

#[test]
fn clients_that_never_read_do_not_starve_the_others() {
    let broker = Setup::new()
        .shards(1)
        .set("broker.request_timeout", "1h")
        .start();
    let mut client = broker.client();
    client.create("t", 2);
    for seed in 0..64 {
        client.publish(&Batch::of("t", 0, [noise(seed, 256 << 10)]));
    }
    let mut deaf: Vec<_> = (0..4).map(|_| broker.client()).collect();
    deaf[0].send(STREAM, "topic=t partition=0 group=g");
    for client in &mut deaf[1..] {
        for _ in 0..200 {
            client.send(CONSUME, "topic=t partition=0 offset=0 member=m");
        }
    }
    for client in &deaf {
        client.stream.peek(&mut [0]).unwrap();
    }
    for offset in 0..50 {
        assert_eq!(client.publish(&Batch::of("t", 1, ["small"])), offset);
        assert_eq!(
            client
                .consume(&format!("topic=t partition=1 offset={offset}"))
                .len(),
            1
        );
    }
    assert_eq!(client.read_all("t", 0).len(), 64);
}

#[test]
fn a_crowd_that_never_reads_is_dropped_and_gives_its_memory_back() {
    let broker = Setup::new().shards(1).start();
    let mut client = broker.client();
    client.create("t", 1);
    client.publish(&Batch::of("t", 0, [noise(0, 3 << 20)]));
    let broker = broker.stop().set("broker.request_timeout", "1s").start();
    let mut deaf: Vec<_> = (0..8).map(|_| broker.client()).collect();
    for client in &mut deaf {
        for _ in 0..20 {
            client.send(CONSUME, "topic=t partition=0 offset=0 member=m");
        }
    }
    for client in &mut deaf {
        eventually("the broker to give up", || {
            client
                .try_send(HELP, crate::support::payload::request_line(""))
                .is_err()
        });
    }
    assert_eq!(broker.client().read_all("t", 0).len(), 1);
}
