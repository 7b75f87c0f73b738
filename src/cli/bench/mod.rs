//! `millrace bench`, the load generator.
//!
//! A run measures the host's floor, starts a broker unless it was given one, runs the workload,
//! stops that broker, and measures the floor again. Whatever it made is removed on every way out.

mod args;
mod bare;
mod broker;
mod check;
mod connection;
mod consumer;
mod error;
pub mod floor;
pub mod latency;
mod load;
pub mod machine;
mod page;
mod phase;
mod plot;
mod producer;
mod protocol;
mod reactor;
mod report;
mod socket;
mod streams;
mod supervisor;
mod timers;
mod values;
mod worker;
mod workload;

use std::io::{self, Write};
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use indicatif::{ProgressBar, ProgressStyle};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use crate::cli::metrics_port::MetricsPort;
use crate::cli::scrape::Scrape;
use args::Plan;
use check::Faults;
use error::BenchError;
use floor::Floor;
use machine::Machine;
use protocol::queue::Queue;
use report::{Measured, Report};
use socket::resolve;
use supervisor::{Supervisor, reach_broker};

pub use args::BenchArgs as Args;

/// Runs the benchmark and prints its result.
pub fn run(args: Args) -> Result<(), BenchError> {
    if let Some(chart) = &args.plot {
        return print_chart(chart);
    }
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
    let mut supervisor = Supervisor {
        plan: plan.clone(),
        interrupted,
        broker: None,
        local: server.is_none_or(|server| server.ip().is_loopback()),
        progress: ProgressBar::new_spinner().with_style(style),
        notices: Vec::new(),
    };
    if args.producers > 0 && supervisor.is_low_on_space()? {
        return Err(BenchError::Flags(format!(
            "{:?} has less free space than --min-free",
            args.dir
        )));
    }
    if supervisor.local && !host.real_disk {
        supervisor.notice(format!(
            "{:?} is on {}, not on a real disk: these figures say nothing about durable writes",
            args.dir, host.file_system
        ));
    }
    if supervisor.local
        && plan
            .cores
            .iter()
            .any(|core| plan.broker_cores.contains(core))
    {
        supervisor.notice("the load shares a core with the broker".to_owned());
    }
    if cfg!(debug_assertions) {
        supervisor.notice("this is a debug build, many times slower than a release".to_owned());
    }

    if args.bare {
        return print_bare(&mut supervisor);
    }
    if args.timers.delay.is_some() {
        return timers::run(server, host, supervisor);
    }
    if let Some(streams) = args.streams {
        return streams::run(server, streams, &mut supervisor);
    }
    let outcome = measure(server, &mut supervisor);
    supervisor.progress.finish_and_clear();
    let (measured, floor) = outcome?;
    let faults = measured.faults;
    let report = Report::new(measured, floor, args.clone(), host, supervisor.notices);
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
    supervisor: &mut Supervisor,
) -> Result<(Measured, Option<Floor>), BenchError> {
    let plan = supervisor.plan.clone();
    let scratch = || {
        let made = tempfile::Builder::new()
            .prefix("millrace-bench-")
            .tempdir_in(&plan.args.dir);
        made.map_err(BenchError::io(format!(
            "make a directory in {:?}",
            plan.args.dir
        )))
    };
    let floor_dir = (supervisor.local && !plan.args.no_floor)
        .then(scratch)
        .transpose()?;
    let floor_file = |name| floor_dir.as_ref().map(|dir| dir.path().join(name));
    let before = floor_file("before")
        .map(|path| supervisor.measure_floor(&path))
        .transpose()?;

    let mut broker_dir = server.is_none().then(scratch).transpose()?;
    let mut measured = run_workload(
        server,
        broker_dir.as_ref().map(|dir| dir.path()),
        supervisor,
    );
    if let Some(broker) = supervisor.broker.take() {
        measured = broker.stop_after(measured);
    }
    if let Some(dir) = broker_dir.take_if(|_| plan.args.keep) {
        supervisor.notice(format!(
            "the broker's configuration and data are kept in {:?}",
            dir.keep()
        ));
    }
    let measured = measured?;

    let after = floor_file("after")
        .map(|path| supervisor.measure_floor(&path))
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
    supervisor: &mut Supervisor,
) -> Result<Measured, BenchError> {
    let (plan, server) = (
        supervisor.plan.clone(),
        reach_broker(server, broker_dir, supervisor)?,
    );
    let protocol = protocol::for_plan(&plan, server, &supervisor.interrupted)?;
    let own = || Some(supervisor.broker.as_ref()?.metrics?.to_string());
    let (credentials, tls) = (plan.access.credentials.as_ref(), plan.access.tls.as_ref());
    let metrics = (plan.args.metrics.clone().or_else(own))
        .map(|target| MetricsPort::new(&target, credentials, tls))
        .transpose()
        .map_err(BenchError::Flags)?;
    let scrape = || {
        metrics
            .as_ref()
            .map(Scrape::take)
            .transpose()
            .map_err(BenchError::io("read the metrics"))
    };
    let before = scrape()?;
    let measured = workload::run(&plan, &protocol, supervisor).and_then(|mut measured| {
        if let Some((after, before)) = scrape()?.zip(before) {
            measured.stages = after.stages(&before);
            let busy = "shard_busy_microseconds_total";
            let percent = |(shard, _)| report::round(after.rate(&before, busy, shard) / 1e4);
            measured.shards_busy_percent = after.all(busy).map(percent).collect();
        }
        Ok(measured)
    });
    if plan.args.queue && supervisor.broker.is_none() && Queue::new(&plan, server).remove().is_err()
    {
        supervisor
            .notice("the queue group and its dead-letter topic could not be removed".to_owned());
    }
    measured
}

fn print_chart(json: &str) -> Result<(), BenchError> {
    let refuse = |problem| BenchError::Flags(format!("--plot: {problem}"));
    let chart: plot::LineChart =
        serde_json::from_str(json).map_err(|error| refuse(error.to_string()))?;
    let drawing = chart
        .draw()
        .ok_or_else(|| refuse("it needs points, all above zero".into()))?;
    write!(io::stdout(), "{}", drawing.standalone()).map_err(BenchError::io("print the chart"))
}

/// The bare server alone, under the keys that a run has for the same figures.
fn print_bare(supervisor: &mut Supervisor) -> Result<(), BenchError> {
    let bare = supervisor.measure_bare();
    supervisor.progress.finish_and_clear();
    let bare = bare?;
    let latency = bare.latency_us.ok_or(BenchError::NothingMeasured)?;
    let text = match supervisor.plan.args.json {
        true => serde_json::json!({
            "records_per_second": bare.records_per_second,
            "megabytes_per_second": bare.megabytes_per_second,
            "ack_latency_us": latency,
        })
        .to_string(),
        false => format!(
            "the bare server: {:.0} records/s, {:.1} MB/s, ack p50 {} us, p99 {} us",
            bare.records_per_second, bare.megabytes_per_second, latency.p50, latency.p99
        ),
    };
    writeln!(io::stdout(), "{text}").map_err(BenchError::io("print the result"))
}
