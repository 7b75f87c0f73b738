//! `--streams`: fills a topic with event streams, then times appends against plain publishes, and
//! reads of streams that have not been read before. One connection does it all.

use std::io::{self, BufReader, Read, Write};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use millrace_model::compression::Codec;
use millrace_wire::v2::frame::{self, Envelope, FrameHeader, HEADER_BYTES, Status};
use millrace_wire::v2::{Command, RequestWriter, TypedError, cbv2};
use serde::Serialize;

use super::args::{Compression, Plan, ProtocolName};
use super::error::BenchError;
use super::latency::{Latencies, Percentiles};
use super::protocol;
use super::protocol::traits::{Protocol, bad_reply};
use super::socket::Socket;
use super::supervisor::Supervisor;

/// So many of the streams get this many events, spread over the whole fill. The rest get one.
const LONG_STREAMS_MAX: u64 = 5000;
const LONG_EVENTS: u64 = 10;
/// The fill keeps two windows of this many appends in flight.
const WINDOW: usize = 500;

#[derive(Serialize)]
struct Report {
    streams: u64,
    /// `None` if the topic had its streams already.
    filled_events_per_second: Option<u64>,
    ack_latency_us: Percentiles,
    append_latency_us: Percentiles,
    read_latency_us: Percentiles,
    notices: Vec<String>,
}

struct Link<'a> {
    plan: &'a Plan,
    stream: BufReader<Socket>,
    unsent: Vec<u8>,
    value: Vec<u8>,
}

impl Link<'_> {
    fn queue(
        &mut self,
        command: Command,
        key: &str,
        version: Option<u64>,
    ) -> Result<(), BenchError> {
        let queued = frame::write(
            &mut self.unsent,
            Envelope::request(command, 1),
            Codec::None,
            |out| {
                let mut request = RequestWriter::new(out);
                request.field("topic", &self.plan.topic).field("key", key);
                if let Some(version) = version {
                    request
                        .field("version", version)
                        .bytes("message", &self.value);
                }
            },
        );
        queued.map_err(|error| BenchError::Flags(error.to_string()))
    }

    fn send(&mut self) -> Result<(), BenchError> {
        let sent = self.stream.get_mut().write_all(&self.unsent);
        self.unsent.clear();
        sent.map_err(BenchError::io("send to the broker"))
    }

    fn receive(&mut self) -> Result<Vec<u8>, BenchError> {
        let (mut header, failed) = ([0; HEADER_BYTES], || BenchError::io("read from the broker"));
        self.stream.read_exact(&mut header).map_err(failed())?;
        let header = FrameHeader::decode(&header).map_err(bad_reply)?;
        let mut payload = vec![0; header.encoded_len];
        self.stream.read_exact(&mut payload).map_err(failed())?;
        let payload = header.open(payload).map_err(bad_reply)?;
        match header.status {
            Status::Ok => Ok(payload),
            _ => Err(TypedError::decode(&payload)
                .map_or_else(bad_reply, |error| BenchError::Refused(error.to_string()))),
        }
    }

    /// Sends what is queued, and times it until the last of its reply's frames.
    fn time(&mut self, frames: usize, latencies: &mut Latencies) -> Result<Vec<u8>, BenchError> {
        let began = Instant::now();
        self.send()?;
        let last = (0..frames).try_fold(Vec::new(), |_, _| self.receive())?;
        latencies.record(began.elapsed().as_nanos() as u64);
        Ok(last)
    }

    /// Returns the events a second.
    fn fill(&mut self, streams: u64, supervisor: &mut Supervisor) -> Result<u64, BenchError> {
        let long = streams.min(LONG_STREAMS_MAX);
        let rounds = (1..=LONG_EVENTS).flat_map(|round| {
            // Short streams lie between the long ones' events, so that no two share a disk read.
            (0..long).flat_map(move |stream| {
                let first = long * round + stream;
                let short = (first..streams).step_by((long * LONG_EVENTS) as usize);
                std::iter::once((stream, round)).chain(short.map(|stream| (stream, 1)))
            })
        });
        let (began, mut sent, mut unanswered) = (Instant::now(), 0, 0);
        for (stream, version) in rounds {
            self.queue(Command::APPEND_STREAM, &key_of(stream), Some(version))?;
            (sent, unanswered) = (sent + 1, unanswered + 1);
            if sent % WINDOW == 0 {
                self.send()?;
                (WINDOW..unanswered).try_for_each(|_| self.receive().map(drop))?;
                unanswered = WINDOW;
                supervisor.check()?;
                if supervisor.is_low_on_space()? {
                    return Err(BenchError::Flags(
                        "the streams need more than --min-free leaves".into(),
                    ));
                }
            }
        }
        self.send()?;
        (0..unanswered).try_for_each(|_| self.receive().map(drop))?;
        Ok((sent as f64 / began.elapsed().as_secs_f64()) as u64)
    }

    fn read(&mut self, streams: u64, supervisor: &mut Supervisor) -> Result<Latencies, BenchError> {
        let mut order = Vec::from_iter(0..streams.min(LONG_STREAMS_MAX));
        fastrand::shuffle(&mut order);
        let mut latencies = Latencies::default();
        for stream in order {
            self.queue(Command::READ_STREAM, &key_of(stream), None)?;
            let batch = self.time(2, &mut latencies)?;
            let events = cbv2::Batch::decode(&batch)
                .map_err(bad_reply)?
                .records()
                .flatten();
            if !events
                .map(|event| event.aggregate_version)
                .eq(1..=LONG_EVENTS)
            {
                return Err(bad_reply(format!(
                    "{} lacks versions 1 to {LONG_EVENTS}",
                    key_of(stream)
                )));
            }
            supervisor.check()?;
        }
        Ok(latencies)
    }

    /// Publishes and appends by turns, one in flight. Returns the latencies of each.
    fn append(
        &mut self,
        plain: &dyn Protocol,
        supervisor: &mut Supervisor,
    ) -> Result<[Latencies; 2], BenchError> {
        let (mut publisher, key) = (
            plain.publisher(0, &[&self.value])?,
            format!("hot-{}", self.plan.run),
        );
        let (began, [mut acks, mut appends]) = (Instant::now(), <[Latencies; 2]>::default());
        for version in 1.. {
            publisher.prepare(version, 0, version - 1, &mut |_, _| {})?;
            self.unsent.extend_from_slice(publisher.frame());
            self.time(1, &mut acks)?;
            self.queue(Command::APPEND_STREAM, &key, Some(version))?;
            self.time(1, &mut appends)?;
            supervisor.check()?;
            if began.elapsed() >= self.plan.args.duration {
                break;
            }
        }
        Ok([acks, appends])
    }
}

fn key_of(stream: u64) -> String {
    format!("stream-{stream}")
}

/// The same plan for another topic, or with more settings.
fn vary(plan: &Plan, suffix: &str, settings: &[(&str, &str)]) -> Result<Arc<Plan>, BenchError> {
    let mut args = plan.args.clone();
    args.topic = Some(format!("{}{suffix}", plan.topic));
    (args.set).extend(
        settings
            .iter()
            .map(|(name, value)| (name.to_string(), value.to_string())),
    );
    let allowed_cores = [&plan.cores[..], &plan.broker_cores].concat();
    Ok(Arc::new(Plan::new(args, &allowed_cores)?))
}

fn measure(
    server: SocketAddr,
    streams: u64,
    supervisor: &mut Supervisor,
) -> Result<Report, BenchError> {
    let plan = vary(&supervisor.plan, "", &[("event_sourcing", "true")])?;
    let plain_plan = vary(
        &plan,
        &format!("-plain-{:08x}", plan.run),
        &[("event_sourcing", "false")],
    )?;
    let events = protocol::for_plan(&plan, server, &supervisor.interrupted)?;
    let plain = protocol::for_plan(&plain_plan, server, &supervisor.interrupted)?;
    let is_new = events.offsets()?.is_none();
    if is_new {
        events.create_topic()?;
    }
    let mut work = || {
        plain.create_topic()?;
        let mut link = Link {
            plan: &plan,
            stream: BufReader::with_capacity(64 << 10, events.connect(server)?),
            unsent: Vec::new(),
            value: vec![b'x'; plan.args.size as usize],
        };
        supervisor.show(format!("filling and reading {streams} streams"));
        let filled_events_per_second =
            is_new.then(|| link.fill(streams, supervisor)).transpose()?;
        let reads = link.read(streams, supervisor)?;
        let [acks, appends] = link.append(&*plain, supervisor)?;
        let measured =
            |latencies: Latencies| latencies.percentiles().ok_or(BenchError::NothingMeasured);
        Ok(Report {
            streams,
            filled_events_per_second,
            ack_latency_us: measured(acks)?,
            append_latency_us: measured(appends)?,
            read_latency_us: measured(reads)?,
            notices: supervisor.notices.clone(),
        })
    };
    let report = work();
    let removed = (plain.delete_topic()).and(match is_new && !plan.args.keep {
        true => events.delete_topic(),
        false => Ok(()),
    });
    report.and_then(|report| removed.map(|()| report))
}

pub(super) fn run(
    server: Option<SocketAddr>,
    streams: u64,
    supervisor: &mut Supervisor,
) -> Result<(), BenchError> {
    let args = &supervisor.plan.clone().args;
    if args.protocol != ProtocolName::Wire
        || args.compression != Compression::None
        || args.batch > 1
    {
        return Err(BenchError::Flags(
            "--streams needs plain Wire v2 and --batch 1".into(),
        ));
    }
    let made = || {
        tempfile::Builder::new()
            .prefix("millrace-bench-")
            .disable_cleanup(args.keep)
            .tempdir_in(&args.dir)
    };
    let dir = server
        .is_none()
        .then(made)
        .transpose()
        .map_err(BenchError::io("make a directory"))?;
    let server =
        super::supervisor::reach_broker(server, dir.as_ref().map(|dir| dir.path()), supervisor);
    let mut report = server.and_then(|server| measure(server, streams, supervisor));
    if let Some(broker) = supervisor.broker.take() {
        report = broker.stop_after(report);
    }
    supervisor.progress.finish_and_clear();
    let report = report?;
    let text = match args.json {
        true => serde_json::to_string(&report).expect("its keys are text"),
        false => report.table(),
    };
    writeln!(io::stdout(), "{text}").map_err(BenchError::io("print the result"))
}

impl Report {
    fn table(&self) -> String {
        let fill = self
            .filled_events_per_second
            .map(|rate| format!(", filled at {rate} events/s"));
        let mut text = format!("{} streams{}", self.streams, fill.unwrap_or_default());
        for (name, at) in [
            ("plain ack", self.ack_latency_us),
            ("append", self.append_latency_us),
            ("read of 10 events", self.read_latency_us),
        ] {
            text += &format!(
                "\n{name:<18} p50 {} us, p99 {} us, max {} us",
                at.p50, at.p99, at.max
            );
        }
        text
    }
}
