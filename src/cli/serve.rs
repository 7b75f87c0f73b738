//! `millrace serve`: runs a broker until SIGTERM or SIGINT.
//!
//! Standard output carries only the lines listed in `docs/operations.md`, which programs parse.
//! Every failure ends in a fatal line.

use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use millrace::{Addresses, Broker, Config, logging};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use super::{Outcome, describe};

/// The time, past the deadline, in which to print the report and the last logs.
const REPORT_GRACE: Duration = Duration::from_secs(5);
/// Supervisors such as `timeout` signal a process and then its group. That is one request.
const SIGNAL_ECHO: Duration = Duration::from_millis(250);

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A TOML configuration file; without one, the defaults apply
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

pub fn run(args: Args) -> Outcome {
    serve(args).or_else(|error| logging::fatal(describe(&*error)))
}

fn serve(args: Args) -> Outcome {
    let config = args
        .config
        .map(Config::from_file)
        .transpose()?
        .unwrap_or_default();
    let _logs = logging::init(&config)?;
    let stop = watch_signals(config.shutdown_deadline())?;
    let broker = Broker::start_with(&config, announce)?;
    say("ready");

    let report = broker.shutdown_by(stop.recv()?);
    say(&format!("stopped {}", report.to_json()));
    if !report.is_complete() {
        return Err(format!("incomplete shutdown: {report}").into());
    }
    tracing::info!(elapsed = ?report.elapsed, "stopped");
    Ok(())
}

fn announce(addresses: Addresses) {
    for (name, address) in [
        ("wire", addresses.wire),
        ("kafka", addresses.kafka),
        ("cluster", addresses.cluster),
        ("health", addresses.health),
        ("metrics", addresses.metrics),
    ] {
        if let Some(address) = address {
            tracing::info!(listener = name, %address, "listening");
            say(&format!("listening {name} {address}"));
        }
    }
}

fn say(line: &str) {
    // The broker outlives whoever was reading.
    let _ = io::stdout().write_all(format!("millrace {line}\n").as_bytes());
}

/// Yields the shutdown's deadline at the first signal. From then on, that deadline or a second
/// signal ends the process, wherever the main thread is.
fn watch_signals(time_allowed: Duration) -> io::Result<mpsc::Receiver<Instant>> {
    let mut signals = Signals::new([SIGTERM, SIGINT])?;
    let (stop, stopped) = mpsc::sync_channel(1);
    thread::Builder::new()
        .name("signals".into())
        .spawn(move || {
            let mut signals = signals.forever();
            let signal = signals.next().and_then(signal_hook::low_level::signal_name);
            tracing::info!(signal, deadline = ?time_allowed, "shutting down");
            let first = Instant::now();
            let _ = stop.send(first + time_allowed);
            thread::spawn(move || {
                thread::sleep(time_allowed + REPORT_GRACE);
                logging::fatal(
                    "incomplete shutdown: deadline exhausted, with startup or a component stuck",
                )
            });
            signals.find(|_| first.elapsed() > SIGNAL_ECHO);
            logging::fatal("incomplete shutdown: a second signal cut it short")
        })?;
    Ok(stopped)
}
