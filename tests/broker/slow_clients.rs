//! Clients that do not read, or do not finish sending, and the memory that they may hold.

use std::io::Write;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::support::command::*;
use crate::support::frame::{Codec, Frame};
use crate::support::kafka::{batch, fetch, metadata};
use crate::support::{Batch, Client, Setup, eventually, files_under, noise};

#[test]
fn frozen_readers_hold_up_no_other_and_get_their_whole_replies_when_they_wake() {
    let setup = Setup::new().shards(1).set("broker.memory", "128MiB");
    let broker = setup.start();
    let mut client = broker.client();
    client.create("t", 3);
    // Of sizes that end inside a page of the spill file.
    let values = [0, 1, 2].map(|seed| noise(seed, (3 << 20) - 70_001 * seed as usize));
    for (partition, value) in (0..).zip(&values) {
        client.publish(&Batch::of("t", partition, [value.clone()]));
    }
    let freeze = |number: usize| {
        let mut reader = broker.client();
        for partition in [number % 3, (number + 1) % 3] {
            reader.send(
                CONSUME,
                &format!("topic=t partition={partition} offset=0 member=m"),
            );
        }
        reader
    };
    let mut frozen = Vec::from_iter((0..24).map(freeze));
    for reader in &frozen {
        reader.stream.peek(&mut [0]).unwrap();
    }
    assert!(client.consume("topic=t partition=0 offset=0")[0].value == values[0]);
    assert!(broker.metric("millrace_spilled_reply_bytes") > f64::from(20 << 20));

    // One that leaves gives its pages to the others.
    frozen.truncate(22);
    for (number, reader) in frozen.iter_mut().enumerate().rev() {
        for partition in [number % 3, (number + 1) % 3] {
            assert!(reader.receive_records()[0].value == values[partition]);
        }
    }
    eventually("the spill file to empty", || {
        broker.metric("millrace_spilled_reply_bytes") == 0.0
    });
    assert_eq!(broker.metric("millrace_connections_timed_out_total"), 0.0);
    let is_left = |file: &std::path::PathBuf| file.extension().is_some_and(|it| it == "tmp");
    assert!(!files_under(&setup.data_dir()).iter().any(is_left));
}

#[test]
fn connections_and_their_unfinished_frames_are_held_to_the_memory() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(
        Resource::Nofile,
        Rlimit {
            current: maximum,
            maximum,
        },
    )
    .unwrap();
    // Listeners on which TLS is optional must not make plain connections cost more.
    let setup = Setup::new().with_rocketmq().shards(1);
    let broker = setup.set("broker.memory", "64MiB").start();
    let mut client = broker.client();
    client.create("t", 1);
    let refusals = || broker.metric("millrace_limit_reached_total{limit=\"broker.memory\"}");
    let connect = || Client::try_connect(broker.address(), Codec::None).ok();
    let mut crowd = Vec::from_iter(std::iter::from_fn(connect).take(3000));
    assert!((1500..2500).contains(&crowd.len()), "{}", crowd.len());
    assert_eq!(refusals(), 1.0);
    broker.wait_for_log("refusing connections at broker.memory");

    let frame = Frame::request(PUBLISH, 1, vec![0; 8000]).encode(Codec::None);
    for other in &mut crowd {
        other.stream.write_all(&frame[..7000]).unwrap();
    }
    eventually("those that do not fit to be closed", || refusals() > 500.0);
    assert_eq!(client.publish(&Batch::of("t", 0, [noise(0, 4 << 20)])), 0);
    drop(crowd);
    eventually("their buffers to go", || {
        broker.metric("millrace_connection_buffer_bytes") == 0.0
    });
}

#[test]
fn large_requests_behind_long_polls_hold_up_no_write_and_are_answered_in_the_end() {
    let broker = Setup::new()
        .shards(1)
        .set("broker.memory", "256MiB")
        .start();
    let mut client = broker.kafka();
    client.create("t", 1, &[]);
    let poll = fetch("t", &[(0, 0)])
        .with_min_bytes(1)
        .with_max_wait_ms(i32::MAX);
    let long_name = "n".repeat(240);
    client.create(&long_name, 1, &[]);
    let large = metadata(&vec![&*long_name; 31_000]);
    let mut waiting = [broker.kafka(), broker.kafka()];
    let sent = waiting
        .each_mut()
        .map(|it| (it.send(12, &poll), it.send(12, &large)));
    eventually("both to be read", || {
        let admitted = broker.metric("millrace_admitted_bytes");
        admitted + broker.metric("millrace_connection_buffer_bytes") > f64::from(14 << 20)
    });

    assert_eq!(client.produce("t", 0, &batch(&[noise(0, 4_000_000)])), 0);
    for (waiting, (poll, large)) in waiting.iter_mut().zip(sent) {
        assert_eq!(waiting.receive(poll).responses.len(), 1);
        assert_eq!(waiting.receive(large).topics[0].error_code, 0);
    }
}
