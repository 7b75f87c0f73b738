//! Guards the publish path: its allocations are few, and do not grow with a request's records.
//!
//! The broker runs in this process, whose allocator counts on every thread but the test's own.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use millrace::Broker;
use millrace::client::{Codec, TopicOptions};
use millrace_wire::v2::frame::{self, Envelope, FrameHeader, HEADER_BYTES, Status};
use millrace_wire::v2::{Command, cbv2, negotiation};

/// For a flush, and the reactor's passes for it.
const FLUSH_MAX: u64 = 40;
/// For a request that the reactor wakes for.
const ALONE_MAX: u64 = 30;
/// For one with 500 records.
const BATCHED_MAX: u64 = 100;
/// For one of many that come together.
const PIPELINED_MAX: u64 = 14;

static ALLOCATIONS: AtomicU64 = AtomicU64::new(0);
thread_local!(static IS_CLIENT: Cell<bool> = const { Cell::new(false) });

struct Counting;

// SAFETY: both calls go to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(u64::from(!IS_CLIENT.get()), Relaxed);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are passed on.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Sends `count` copies of a request at once, and reads their replies.
fn exchange(stream: &mut UnixStream, command: Command, count: u64, payload: impl Fn(&mut Vec<u8>)) {
    let (mut out, id) = (Vec::new(), u64::from(command != Command::NEGOTIATE));
    frame::write(
        &mut out,
        Envelope::request(command, id),
        Codec::None,
        payload,
    )
    .unwrap();
    stream.write_all(&out.repeat(count as usize)).unwrap();
    for _ in 0..count {
        let mut header = [0; HEADER_BYTES];
        stream.read_exact(&mut header).unwrap();
        let header = FrameHeader::decode(&header).unwrap();
        assert_eq!(header.status, Status::Ok);
        stream.read_exact(&mut vec![0; header.encoded_len]).unwrap();
    }
}

fn flushes(metrics: SocketAddr) -> u64 {
    let mut stream = TcpStream::connect(metrics).unwrap();
    stream
        .write_all(b"GET /metrics HTTP/1.1\r\nConnection: close\r\n\r\n")
        .unwrap();
    let page = std::io::read_to_string(stream).unwrap();
    let samples = (page.lines()).filter(|line| line.starts_with("millrace_flushes_total{"));
    let counts = samples.map(|line| line.rsplit_once(' ').unwrap().1.parse::<u64>().unwrap());
    counts.reduce(|a, b| a + b).unwrap()
}

/// For each request, without those of flushes, in the quietest of many rounds: background work only ever adds.
fn allocations(
    stream: &mut UnixStream,
    metrics: SocketAddr,
    in_flight: u64,
    records: usize,
) -> u64 {
    let publish = |out: &mut Vec<u8>| {
        let mut writer = cbv2::Writer::publish(out, "t", 0, "all", false);
        let record = cbv2::Record {
            payload: &[7; 100],
            ..cbv2::Record::default()
        };
        (0..records).for_each(|_| writer.push(&record));
    };
    let round = |_| {
        let (flushed, before) = (flushes(metrics), ALLOCATIONS.load(Relaxed));
        (0..4).for_each(|_| exchange(stream, Command::PUBLISH, in_flight, publish));
        let all = ALLOCATIONS.load(Relaxed) - before;
        // How many requests share a flush depends on the machine's speed.
        let of_flushes = FLUSH_MAX * (flushes(metrics) - flushed);
        all.saturating_sub(of_flushes) / (4 * in_flight)
    };
    (0..40).map(round).min().unwrap()
}

#[test]
fn a_publish_makes_few_allocations_and_none_for_each_record() {
    IS_CLIENT.set(true);
    let broker = Broker::temporary_with("observability.metrics_listen = '127.0.0.1:0'").unwrap();
    broker
        .client()
        .unwrap()
        .create_topic("t", TopicOptions::new().partitions(1))
        .unwrap();
    let stream = &mut broker.connect().unwrap();
    exchange(stream, Command::NEGOTIATE, 1, |out| {
        negotiation::encode_offer(out, &[Codec::None])
    });
    let metrics = broker.addresses().metrics.unwrap();
    let found = [(1, 1), (1, 500), (200, 1)]
        .map(|(in_flight, records)| allocations(stream, metrics, in_flight, records));
    let [alone, batched, pipelined] = found;
    println!("{found:?}");
    assert!(
        alone <= ALONE_MAX && batched <= BATCHED_MAX && pipelined <= PIPELINED_MAX,
        "{found:?}"
    );
}
