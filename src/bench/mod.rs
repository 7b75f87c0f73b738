//! `millrace bench`, the load generator.
//!
//! A run measures the host's floor, starts a broker unless it was given one, runs the workload,
//! stops that broker, and measures the floor again. Whatever it made is removed on every way out.

mod args;
mod broker;
mod check;
mod connection;
mod consumer;
pub mod floor;
pub mod latency;
mod load;
pub mod machine;
mod page;
mod producer;
mod protocol;
mod report;
mod socket;
mod streams;
mod timers;
mod values;
mod worker;
mod workload;

use std::io::{self, Write};
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

pub use args::BenchArgs as Args;
use args::Plan;
use broker::Broker;
use check::Faults;
use floor::{Bounds, Floor, Samples};
use machine::Machine;
use protocol::queue::Queue;
use report::{Measured, Report};

use crate::scrape::Scrape;

/// Why a run failed.
#[derive(Debug, thiserror::Error)]
pub enum BenchError {
    #[error("{0}")]
    Flags(String),
    #[error("could not {action}: {error}")]
    Io { action: String, error: io::Error },
    #[error(transparent)]
    Host(io::Error),
    #[error("a load core failed: {0}")]
    Executor(String),
    #[error("the temporary broker {what}; its last output was:\n{output}")]
    Broker { what: String, output: String },
    #[error("the broker refused a request: {0}")]
    Refused(String),
    #[error("bad reply from the broker: {0}")]
    Reply(String),
    #[error("the topic {0:?} does not exist")]
    NoTopic(String),
    #[error("no record moved for {0:?}")]
    Stalled(Duration),
    #[error("nothing was measured: the topic is empty, or the run stopped within its warm-up")]
    NothingMeasured,
    #[error(
        "records went wrong: {} lost, {} duplicated, {} reordered, {} corrupt",
        .0.lost, .0.duplicated, .0.reordered, .0.corrupt
    )]
    Faults(Faults),
    #[error("interrupted")]
    Interrupted,
}

impl BenchError {
    fn io(action: impl Into<String>) -> impl FnOnce(io::Error) -> Self {
        |error| Self::Io {
            action: action.into(),
            error,
        }
    }
}

/// What the main thread keeps an eye on during a run, and how it talks to the user.
struct Watch {
    plan: Arc<Plan>,
    interrupted: Arc<AtomicBool>,
    broker: Option<Broker>,
    /// Whether the broker is on this host, and so is taken to write to the disk of `--dir`.
    local: bool,
    progress: ProgressBar,
    notices: Vec<String>,
}

impl Watch {
    fn check(&mut self) -> Result<(), BenchError> {
        if self.interrupted.load(Ordering::Relaxed) {
            return Err(BenchError::Interrupted);
        }
        self.broker.as_mut().map_or(Ok(()), Broker::check)
    }

    fn is_low_on_space(&self) -> Result<bool, BenchError> {
        let free_bytes = machine::free_bytes(&self.plan.args.dir)
            .map_err(BenchError::io("read the free space"))?;
        Ok(self.local && free_bytes < self.plan.args.min_free)
    }

    fn show(&self, doing: String) {
        self.progress.set_message(doing);
    }

    fn notice(&mut self, notice: String) {
        self.progress.suspend(|| {
            let _ = writeln!(io::stderr(), "note: {notice}");
        });
        self.notices.push(notice);
    }

    fn measure_floor(&mut self, path: &Path) -> Result<Samples, BenchError> {
        self.show("measuring the host's floor".to_owned());
        let bounds = Bounds {
            broker_core: self.plan.broker_cores[0],
            load_core: self.plan.cores[0],
            time: self.plan.args.floor_time,
            min_free_bytes: self.plan.args.min_free,
        };
        let samples = Samples::measure(bounds, path, &self.interrupted)
            .map_err(BenchError::io("measure the floor"))?;
        self.check().map(|()| samples)
    }
}

/// Runs the benchmark and prints its result.
pub fn run(args: Args) -> Result<(), BenchError> {
    millrace::prepare_host().map_err(BenchError::Host)?;
    let allowed_cores = machine::allowed_cores().map_err(BenchError::io("list the cores"))?;
    let plan = Arc::new(Plan::new(args, &allowed_cores)?);
    let args = &plan.args;
    let host = Machine::describe(&args.dir, allowed_cores.len())
        .map_err(BenchError::io(format!("use --dir {:?}", args.dir)))?;
    let server = args.server.as_deref().map(resolve).transpose()?;
    let interrupted = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        signal_hook::flag::register(signal, interrupted.clone())
            .map_err(BenchError::io("handle signals"))?;
    }
    let style =
        ProgressStyle::with_template("{spinner} {elapsed} {msg}").expect("the template is valid");
    let mut watch = Watch {
        plan: plan.clone(),
        interrupted,
        broker: None,
        local: server.is_none_or(|server| server.ip().is_loopback()),
        progress: ProgressBar::new_spinner().with_style(style),
        notices: Vec::new(),
    };
    if args.producers > 0 && watch.is_low_on_space()? {
        return Err(BenchError::Flags(format!(
            "{:?} has less free space than --min-free",
            args.dir
        )));
    }
    if watch.local && !host.real_disk {
        watch.notice(format!(
            "{:?} is on {}, not on a real disk: these figures say nothing about durable writes",
            args.dir, host.file_system
        ));
    }
    if watch.local
        && plan
            .cores
            .iter()
            .any(|core| plan.broker_cores.contains(core))
    {
        watch.notice("the load shares a core with the broker".to_owned());
    }
    if cfg!(debug_assertions) {
        watch.notice("this is a debug build, many times slower than a release".to_owned());
    }

    if args.timers.delay.is_some() {
        return timers::run(server, host, watch);
    }
    if let Some(streams) = args.streams {
        return streams::run(server, streams, &mut watch);
    }
    let outcome = measure(server, &mut watch);
    watch.progress.finish_and_clear();
    let (measured, floor) = outcome?;
    let faults = measured.faults;
    let report = Report::new(measured, floor, args.clone(), host, watch.notices);
    if let Some(path) = &args.report {
        std::fs::write(path, page::render(&report))
            .map_err(BenchError::io(format!("write {path:?}")))?;
    }
    let text = if args.json {
        serde_json::to_string(&report).expect("its keys are text")
    } else {
        report.to_string()
    };
    writeln!(io::stdout(), "{text}").map_err(BenchError::io("print the result"))?;
    if faults == Faults::default() {
        Ok(())
    } else {
        Err(BenchError::Faults(faults))
    }
}

fn measure(
    server: Option<SocketAddr>,
    watch: &mut Watch,
) -> Result<(Measured, Option<Floor>), BenchError> {
    let plan = watch.plan.clone();
    let scratch = || {
        let made = tempfile::Builder::new()
            .prefix("millrace-bench-")
            .tempdir_in(&plan.args.dir);
        made.map_err(BenchError::io(format!(
            "make a directory in {:?}",
            plan.args.dir
        )))
    };
    let floor_dir = (watch.local && !plan.args.no_floor)
        .then(scratch)
        .transpose()?;
    let floor_file = |name| floor_dir.as_ref().map(|dir| dir.path().join(name));
    let before = floor_file("before")
        .map(|path| watch.measure_floor(&path))
        .transpose()?;

    let mut broker_dir = server.is_none().then(scratch).transpose()?;
    let mut measured = run_workload(server, broker_dir.as_ref().map(|dir| dir.path()), watch);
    if let Some(broker) = watch.broker.take() {
        measured = broker.stop_after(measured);
    }
    if let Some(dir) = broker_dir.take_if(|_| plan.args.keep) {
        watch.notice(format!(
            "the broker's configuration and data are kept in {:?}",
            dir.keep()
        ));
    }
    let measured = measured?;

    let after = floor_file("after")
        .map(|path| watch.measure_floor(&path))
        .transpose()?;
    Ok((
        measured,
        before
            .zip(after)
            .map(|(before, after)| Floor::new(&before, &after)),
    ))
}

fn run_workload(
    server: Option<SocketAddr>,
    broker_dir: Option<&Path>,
    watch: &mut Watch,
) -> Result<Measured, BenchError> {
    let (plan, server) = (watch.plan.clone(), reach_broker(server, broker_dir, watch)?);
    let protocol = protocol::for_plan(&plan, server, &watch.interrupted)?;
    let metrics = plan.args.metrics.as_deref().map(resolve).transpose()?;
    let metrics = metrics.or_else(|| watch.broker.as_ref()?.metrics);
    let scrape = || {
        metrics
            .map(Scrape::take)
            .transpose()
            .map_err(BenchError::io("read the metrics"))
    };
    let before = scrape()?;
    let measured = workload::run(&plan, &protocol, watch).and_then(|mut measured| {
        if let Some((after, before)) = scrape()?.zip(before) {
            measured.stages = after.stages(&before);
            let busy = "shard_busy_microseconds_total";
            let percent = |(shard, _)| report::round(after.rate(&before, busy, shard) / 1e4);
            measured.shards_busy_percent = after.all(busy).map(percent).collect();
        }
        Ok(measured)
    });
    if plan.args.queue && watch.broker.is_none() && Queue::new(&plan, server).remove().is_err() {
        watch.notice("the queue group and its dead-letter topic could not be removed".to_owned());
    }
    measured
}

/// The address to load: `server`, or that of a broker which it starts in `broker_dir`.
fn reach_broker(
    server: Option<SocketAddr>,
    broker_dir: Option<&Path>,
    watch: &mut Watch,
) -> Result<SocketAddr, BenchError> {
    let plan = watch.plan.clone();
    if let Some(dir) = broker_dir {
        watch.show("starting a broker".to_owned());
        watch.broker = Some(Broker::spawn(&plan, dir)?);
    }
    // Only now, since a child inherits the cores of the thread that starts it.
    machine::pin(&plan.cores).map_err(BenchError::io("move to the load's cores"))?;
    loop {
        watch.check()?;
        match server.or_else(|| watch.broker.as_ref()?.address()) {
            Some(server) => return Ok(server),
            None => std::thread::sleep(Duration::from_millis(10)),
        }
    }
}

pub fn resolve(server: &str) -> Result<SocketAddr, BenchError> {
    // A broker listens on IPv4 unless told otherwise, whatever `localhost` resolves to first.
    let best = |addresses: std::vec::IntoIter<SocketAddr>| {
        addresses
            .min_by_key(SocketAddr::is_ipv6)
            .ok_or(io::ErrorKind::NotFound.into())
    };
    server
        .to_socket_addrs()
        .and_then(best)
        .map_err(BenchError::io(format!("resolve {server:?}")))
}
