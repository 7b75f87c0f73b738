//! HTTP/2 under RocketMQ's gRPC protocol: bad input, deadlines, memory, quotas and shutdown.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::Duration;

use rustix::process::Signal;

use super::grpc_calls::{start, start_with, take};
use super::grpc_client::*;
use crate::support::{Broker, Setup, eventually, metric_sum, noise};

const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";
const INVALID_ARGUMENT: End = End::Status(3);
const DEADLINE_EXCEEDED: End = End::Status(4);
const UNIMPLEMENTED: End = End::Status(12);

fn is_served(client: &mut Grpc) -> bool {
    client.status("Heartbeat", &HeartbeatRequest::default()) == Status::ok()
}

/// Sends `bytes`, and waits until the broker closes the connection.
fn send_until_closed(broker: &Broker, bytes: &[u8]) {
    let mut socket = TcpStream::connect(broker.rocketmq_grpc_address()).unwrap();
    (socket.set_read_timeout(Some(Duration::from_secs(30)))).unwrap();
    socket.write_all(bytes).unwrap();
    socket.read_to_end(&mut Vec::new()).unwrap();
}

/// Sends all of a connection's bytes without reading, and waits until the broker has closed it.
fn send_and_leave(broker: &Broker, bytes: &[u8]) {
    let mut socket = TcpStream::connect(broker.rocketmq_grpc_address()).unwrap();
    // The broker may close it at any point.
    _ = (socket.write_all(bytes), socket.shutdown(Shutdown::Write));
    _ = socket.read_to_end(&mut Vec::new());
}

fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    let length = &(payload.len() as u32).to_be_bytes()[1..];
    [length, &[kind, flags], &stream.to_be_bytes(), payload].concat()
}

/// The HEADERS and DATA frames of a call.
fn raw_call(stream: u32, method: &str, request: &impl prost::Message) -> Vec<u8> {
    let path = format!("{SERVICE_PATH}{method}");
    let (start, content_type) = (
        [0x83, 0x86, 0x04, path.len() as u8],
        b"\x0f\x10\x10application/grpc",
    );
    let headers = [&start, path.as_bytes(), content_type].concat();
    [
        frame(1, 4, stream, &headers),
        frame(0, 1, stream, &framed(request)),
    ]
    .concat()
}

/// Sends a quarter of a message of 200 KB.
fn begin_large_send(client: &mut Grpc) -> Stream {
    let mut partial = client.open(client.head("SendMessage"));
    let start = framed(&sending(&[message("t", noise(1, 200_000))])).slice(..50_000);
    partial.request.send_data(start, false).unwrap();
    client.pump();
    partial
}

fn wait_until_no_memory_is_held(broker: &Broker) {
    eventually("all memory to be given back", || {
        let buffers = broker.metric("millrace_connection_buffer_bytes");
        buffers + broker.metric("millrace_admitted_bytes") == 0.0
    });
}

fn cancelled(broker: &Broker, method: &str) -> f64 {
    let name = format!("millrace_rocketmq_grpc_cancelled_calls_total{{method=\"{method}\"}}");
    metric_sum(&broker.metrics(), &name).unwrap_or(0.0)
}

#[test]
fn a_bad_call_fails_alone_and_a_bad_frame_closes_only_its_connection() {
    let (broker, mut client) = start();
    let (empty, heartbeat) = (&[0; 5][..], || client.head("Heartbeat"));
    let as_json = http::Request::post("http://broker/").header("content-type", "application/json");
    #[rustfmt::skip]
    let calls = [
        (client.head("PullMessage"), empty, UNIMPLEMENTED),
        (heartbeat().uri("http://broker/grpc.health.v1.Health/Check"), empty, UNIMPLEMENTED),
        (heartbeat(), &[1, 0, 0, 0, 0], UNIMPLEMENTED),
        (heartbeat(), &[], INVALID_ARGUMENT),
        (heartbeat(), &[0, 0, 0, 0, 9, 1], INVALID_ARGUMENT),
        (heartbeat(), &[0; 10], INVALID_ARGUMENT),
        (client.head("SendMessage"), &[0, 0, 1, 0, 0, 1], INVALID_ARGUMENT),
        (heartbeat().header("grpc-timeout", "soon"), empty, INVALID_ARGUMENT),
        (heartbeat().header("grpc-timeout", "0n"), empty, DEADLINE_EXCEEDED),
        (heartbeat().header("x-long", "x".repeat(20_000)), empty, End::Http(431)),
        (heartbeat().method("GET"), empty, End::Http(405)),
        (as_json, empty, End::Http(415)),
    ];
    for (at, (head, body, end)) in calls.into_iter().enumerate() {
        let stream = client.start_raw(head, body);
        assert_eq!(client.finish::<StatusResponse>(stream), Err(end), "{at}");
    }
    #[rustfmt::skip]
    let messages = [
        ("Heartbeat", &[0, 0, 0, 0, 2, 0xff, 0xff][..], Code::BadRequest),
        ("Heartbeat", &[0, 0, 0x10, 0, 0], Code::PayloadTooLarge),
        ("SendMessage", &[0, 0xff, 0xff, 0xff, 0xff], Code::PayloadTooLarge),
    ];
    for (method, body, code) in messages {
        let stream = client.start_raw(client.head(method), body);
        let reply: Vec<StatusResponse> = client.finish(stream).unwrap();
        assert_eq!(reply[0].status.as_ref().unwrap().code(), code);
    }

    let frames: [&[u8]; 3] = [
        // DATA on no stream, a frame of 16 MiB, and headers that name no entry of the table.
        b"\0\0\x01\0\0\0\0\0\0x",
        b"\xff\xff\xff\0\0\0\0\0\x01",
        b"\0\0\x01\x01\x04\0\0\0\x01\xfe",
    ];
    for frame in frames {
        send_until_closed(&broker, &[PREFACE, frame].concat());
    }
    send_until_closed(&broker, b"GET / HTTP/1.1\r\nHost: broker\r\n\r\n");
    assert_eq!(broker.metric("millrace_protocol_violations_total"), 4.0);
    assert!(is_served(&mut client));
    assert_eq!(
        broker.metric("millrace_rocketmq_grpc_calls_total{method=\"unknown\"}"),
        4.0
    );
}

#[test]
fn damaged_sessions_and_floods_of_streams_leave_the_broker_serving_and_holding_nothing() {
    let (broker, client) = start();
    drop(client);
    let (long_poll, send) = (
        receiving("t", "g", 200_000),
        sending(&[message("t", noise(1, 9000))]),
    );
    let reset = |stream| frame(3, 0, stream, &[0, 0, 0, 8]);
    let poll = |stream| raw_call(stream, "ReceiveMessage", &long_poll);
    let streams = || (1..10_000).step_by(2);
    let left_open = Vec::from_iter(streams().flat_map(poll));
    let all_reset = Vec::from_iter(streams().flat_map(|it| [poll(it), reset(it)].concat()));
    for flood in [left_open, all_reset] {
        send_and_leave(&broker, &[PREFACE, &flood].concat());
    }
    let polls = broker.metric("millrace_rocketmq_grpc_calls_total{method=\"ReceiveMessage\"}");
    assert!(polls >= 256.0, "{polls}");

    let session = [
        poll(1),
        raw_call(3, "AckMessage", &acking(&["x"])),
        raw_call(5, "Telemetry", &TelemetryCommand::default()),
        frame(8, 0, 1, &[0, 0, 1, 0]),
        reset(1),
        raw_call(7, "SendMessage", &send),
    ];
    let mut random = fastrand::Rng::with_seed(20);
    for _ in 0..300 {
        let mut damaged = session.concat();
        for _ in 0..random.usize(1..4) {
            // All but the end of the last body.
            damaged[random.usize(..500)] = random.u8(..);
        }
        send_and_leave(&broker, &[PREFACE, &damaged].concat());
    }
    assert!(broker.metric("millrace_protocol_violations_total") > 0.0);
    wait_until_no_memory_is_held(&broker);
    assert!(is_served(&mut Grpc::to(&broker)));
}

#[test]
fn a_receive_stops_waiting_when_it_is_cancelled_or_its_deadline_nears() {
    let (broker, mut client) = start();
    let long_poll = receiving("t", "g", 200_000);
    let hurried = client.head("ReceiveMessage").header("grpc-timeout", "1S");
    client.receive(&receiving("t", "g", 0));
    let hurried = client.start_raw(hurried, framed(&long_poll));
    assert_eq!(client.received(hurried), []);

    // More than a connection may have open, so each must free its place.
    for round in 1..=3 {
        let waiting = Vec::from_iter((0..200).map(|_| client.start("ReceiveMessage", &long_poll)));
        assert!(is_served(&mut client));
        drop(waiting);
        eventually("them to be cancelled", || {
            client.pump() && cancelled(&broker, "ReceiveMessage") == f64::from(200 * round)
        });
    }
    let mut leaver = Grpc::to(&broker);
    let left = leaver.start("ReceiveMessage", &long_poll);
    assert!(is_served(&mut leaver));
    drop((leaver, left));
    eventually("it to end", || {
        cancelled(&broker, "ReceiveMessage") == 601.0
    });

    let waiting = client.start("ReceiveMessage", &long_poll);
    client.send(message("t", "for the one that stayed"));
    assert_eq!(
        system(&client.received(waiting)[0]).delivery_attempt,
        Some(1)
    );

    let unfinished = client.open(client.head("SendMessage").header("grpc-timeout", "50m"));
    assert_eq!(
        client.finish::<StatusResponse>(unfinished),
        Err(DEADLINE_EXCEEDED)
    );
}

#[test]
fn more_large_sends_at_once_than_fit_in_memory_are_all_stored() {
    let (broker, mut client) = start_with(Setup::new().shards(1).set("broker.memory", "128MiB"));
    let partial = begin_large_send(&mut client);
    eventually("all of it to be reserved", || {
        client.pump() && broker.metric("millrace_admitted_bytes") > 400_000.0
    });
    drop(partial);
    // Each is over a stream's window, and together they are far over the connection's.
    let sizes = (0..96).map(|at| if at % 16 == 0 { 3 << 20 } else { 100_000 + at });
    let bodies = Vec::from_iter(sizes.map(|bytes| noise(bytes as u64, bytes)));
    let start = |body| client.start("SendMessage", &sending(&[message("t", body)]));
    for stream in Vec::from_iter(bodies.iter().map(start)) {
        let reply: Vec<StatusResponse> = client.finish(stream).unwrap();
        assert_eq!(reply[0].status, Some(Status::ok()));
    }
    let mut got = take(&mut client, &receiving("t", "g", 0), bodies.len());
    got.retain(|message| !bodies.iter().any(|body| *body == message.body));
    assert_eq!(got.len(), 0);
    drop(client);
    wait_until_no_memory_is_held(&broker);
}

#[test]
fn frozen_readers_hold_up_no_other_and_get_their_whole_replies_when_they_wake() {
    let (broker, mut client) = start_with(Setup::new().shards(1).set("broker.memory", "128MiB"));
    let body = noise(1, 3 << 20);
    client.send(message("t", &body));
    let freeze = |number: usize| {
        let mut reader = Grpc::to(&broker);
        let stream = reader.start("ReceiveMessage", &receiving("t", &format!("g{number}"), 0));
        (reader, stream)
    };
    let frozen = Vec::from_iter((0..8).map(freeze));
    eventually("their replies to go to disk", || {
        broker.metric("millrace_spilled_reply_bytes") > f64::from(10 << 20)
    });
    assert!(client.receive(&receiving("t", "lively", 0))[0].body == body);
    for (mut reader, stream) in frozen.into_iter().skip(4) {
        assert!(reader.received(stream)[0].body == body);
    }
    eventually("the spill file to empty", || {
        broker.metric("millrace_spilled_reply_bytes") == 0.0
    });
    assert_eq!(broker.metric("millrace_connections_timed_out_total"), 0.0);
}

#[test]
fn a_connection_that_stalls_or_idles_is_closed_and_one_that_waits_is_not() {
    let keys = ["handshake_timeout", "idle_timeout", "request_timeout"];
    let brief = |setup: Setup, key: &&str| setup.set(&format!("broker.{key}"), "2s");
    let (broker, mut waiting) = start_with(keys.iter().fold(Setup::new(), brief));
    waiting.send(message("t", noise(1, 200_000)));
    waiting.route("quiet");
    let long_poll = waiting.start("ReceiveMessage", &receiving("quiet", "g", 200_000));

    let mut clients = [(); 3].map(|()| Grpc::to(&broker));
    let [idle, sender, reader] = &mut clients;
    let _only_open = idle.open(idle.head("Telemetry"));
    let _partial = begin_large_send(sender);
    let _unread = reader.start("ReceiveMessage", &receiving("t", "g", 0));
    send_until_closed(&broker, &PREFACE[..10]);
    eventually("the others to close", || {
        clients.iter_mut().all(|it| !it.pump())
    });
    assert_eq!(broker.metric("millrace_admitted_bytes"), 0.0);
    for (key, count) in keys.iter().zip([1.0, 1.0, 2.0]) {
        let name = format!("millrace_limit_reached_total{{limit=\"broker.{key}\"}}");
        assert!(broker.metric(&name) >= count, "{key}");
    }
    waiting.send(message("quiet", "at last"));
    assert_eq!(waiting.received(long_poll).len(), 1);
}

#[test]
fn a_write_quota_pauses_the_connection_and_a_send_that_is_given_up_meanwhile_is_not_stored() {
    let broker = Setup::new().with_rocketmq().start();
    broker.client().create_with("t", 1, "write_quota=100KB/s");
    let mut client = Grpc::to(&broker);
    client.send(message("t", noise(1, 400_000)));
    let hurried = client.head("SendMessage").header("grpc-timeout", "100m");
    let hurried = client.start_raw(hurried, framed(&sending(&[message("t", "given up")])));
    assert_eq!(
        client.finish::<StatusResponse>(hurried),
        Err(DEADLINE_EXCEEDED)
    );
    assert!(is_served(&mut Grpc::to(&broker)));
    client.send(message("t", "patient"));
    assert!(broker.metric("millrace_write_throttles_total") >= 1.0);
    let got = take(&mut client, &receiving("t", "g", 0), 2);
    assert!(got.iter().all(|message| message.body != "given up"));
}

#[test]
fn a_shutdown_answers_the_calls_that_wait_and_needs_nothing_of_a_frozen_client() {
    let (mut broker, mut client) = start();
    client.receive(&receiving("t", "g", 0));
    let long_poll = client.start("ReceiveMessage", &receiving("t", "g", 200_000));
    let telemetry = client.open(client.head("Telemetry"));
    let unfinished = client.open(client.head("SendMessage"));
    assert!(is_served(&mut client));
    broker.signal(Signal::TERM);
    broker.exit().success();
    assert_eq!(client.received(long_poll), []);
    assert_eq!(client.finish::<TelemetryCommand>(telemetry), Ok(Vec::new()));
    assert_eq!(client.finish::<StatusResponse>(unfinished), Err(End::Cut));
}
