//! Guards the publish path: its allocations are few, and do not grow with a request's records.
//!
//! The broker runs in this process, whose allocator counts on every thread but the test's own.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::unix::net::UnixStream;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{ProduceRequest, ProduceResponse, RequestHeader, TopicName};
use kafka_protocol::protocol::{Decodable, Encodable};
use millrace::Broker;
use millrace::client::{Codec, TopicOptions};
use millrace_model::batch::BatchBuilder;
use millrace_wire::v2::frame::{self, Envelope, FrameHeader, HEADER_BYTES, Status};
use millrace_wire::v2::{Command, cbv2, negotiation};

/// For a flush.
const FLUSH_MAX: u64 = 8;
/// For a request that comes alone.
const ALONE_MAX: u64 = 8;
/// For one with 500 records.
const BATCHED_MAX: u64 = 16;
/// For one of many that come together. Nine are its own. The rest is its share of what each turn
/// and each step of Raft allocates, and how many requests fit in one depends on the machine's speed.
const PIPELINED_MAX: u64 = 12;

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

fn publish(stream: &mut UnixStream, count: u64, records: usize) {
    exchange(stream, Command::PUBLISH, count, |out| {
        let mut writer = cbv2::Writer::publish(out, "t", 0, "all", false);
        let record = cbv2::Record {
            payload: &[7; 100],
            ..cbv2::Record::default()
        };
        (0..records).for_each(|_| writer.push(&record));
    });
}

/// As [`publish`], with Kafka's Produce.
fn produce(stream: &mut TcpStream, count: u64, records: usize) {
    const VERSION: i16 = 9;
    let mut batch = BatchBuilder::new();
    (0..records).for_each(|_| batch.push(1, None, Some(&[7; 100]), &[]));
    let partition = PartitionProduceData::default().with_records(Some(batch.finish().into()));
    let topic = TopicProduceData::default()
        .with_name(TopicName("t".into()))
        .with_partition_data(vec![partition]);
    let request = ProduceRequest::default()
        .with_acks(-1)
        .with_topic_data(vec![topic]);
    let header = RequestHeader::default().with_request_api_version(VERSION);
    let mut body = Vec::new();
    header.encode(&mut body, 2).unwrap();
    request.encode(&mut body, VERSION).unwrap();
    let frame = [&(body.len() as u32).to_be_bytes()[..], &body].concat();
    stream.write_all(&frame.repeat(count as usize)).unwrap();
    for _ in 0..count {
        let mut length = [0; 4];
        stream.read_exact(&mut length).unwrap();
        let mut reply = vec![0; u32::from_be_bytes(length) as usize];
        stream.read_exact(&mut reply).unwrap();
        let response = ProduceResponse::decode(&mut &reply[5..], VERSION).unwrap();
        assert_eq!(response.responses[0].partition_responses[0].error_code, 0);
    }
}

/// Checks the allocations of each request in the quietest of many rounds: background work only ever adds.
fn check(protocol: &str, metrics: SocketAddr, mut send: impl FnMut(u64, usize)) {
    let found = [(1, 1), (1, 500), (200, 1)].map(|(in_flight, records)| {
        let round = |_| {
            let (flushed, before) = (flushes(metrics), ALLOCATIONS.load(Relaxed));
            (0..4).for_each(|_| send(in_flight, records));
            let all = ALLOCATIONS.load(Relaxed) - before;
            // How many requests share a flush depends on the machine's speed.
            let of_flushes = FLUSH_MAX * (flushes(metrics) - flushed);
            all.saturating_sub(of_flushes) / (4 * in_flight)
        };
        (0..40).map(round).min().unwrap()
    });
    let [alone, batched, pipelined] = found;
    println!("{protocol}: {found:?}");
    assert!(
        alone <= ALONE_MAX && batched <= BATCHED_MAX && pipelined <= PIPELINED_MAX,
        "{protocol}: {found:?}"
    );
}

#[test]
fn a_publish_makes_few_allocations_and_none_for_each_record() {
    IS_CLIENT.set(true);
    // A sleep allocates inside glommio, and how many there are depends on the machine's speed.
    let config = "observability.metrics_listen = '127.0.0.1:0'\nruntime.spin = '1s'";
    let broker = Broker::temporary_with(config).unwrap();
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
    check("Wire v2", metrics, |count, records| {
        publish(stream, count, records)
    });
    let stream = &mut TcpStream::connect(broker.addresses().kafka.unwrap()).unwrap();
    stream.set_nodelay(true).unwrap();
    check("Kafka", metrics, |count, records| {
        produce(stream, count, records)
    });
}
