//! `millrace serve`: runs a broker until SIGTERM or SIGINT.
//!
//! Standard output carries only the lines listed in `docs/operations.md`, which programs parse.
//! Every failure ends in a fatal line.

use std::io::{self, Write};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use millrace::{BoundListener, Broker, Config, logging};
use sd_notify::NotifyState;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use super::config::ConfigArgs;
use super::output::{Outcome, describe};

/// The time, past the deadline, in which to print the report and the last logs.
const REPORT_GRACE: Duration = Duration::from_secs(5);
/// Supervisors such as `timeout` signal a process and then its group. That is one request.
const SIGNAL_ECHO: Duration = Duration::from_millis(250);

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    config: ConfigArgs,
}

pub fn run(args: Args) -> Outcome {
    serve(args).or_else(|error| logging::fatal(describe(&*error)))
}

fn serve(args: Args) -> Outcome {
    let config = args.config.load()?;
    let _logs = logging::init(&config)?;
    let stop = watch_signals(config.shutdown_deadline())?;
    watch_hangups(args.config, config.clone())?;
    let broker = Broker::start_with(&config, announce, disable_huge_pages)?;
    say("ready");
    notify(NotifyState::Ready);

    let deadline = stop.recv()?;
    notify(NotifyState::Stopping);
    let report = broker.shutdown_by(deadline);
    say(&format!("stopped {}", report.to_json()));
    if !report.is_complete() {
        return Err(format!("incomplete shutdown: {report}").into());
    }
    tracing::info!(elapsed = ?report.elapsed, "stopped");
    Ok(())
}

/// The first touch of a huge page can keep a shard for 5 ms. The buffers for flushes, which gain the
/// most from them, have theirs by now.
fn disable_huge_pages() {
    if let Err(error) = rustix::thread::disable_transparent_huge_pages(true) {
        tracing::warn!(%error, "transparent huge pages stay on, and may stall a shard");
    }
}

fn announce(listeners: &[BoundListener]) {
    for BoundListener { name, address, .. } in listeners {
        say(&format!("listening {name} {address}"));
    }
}

fn say(line: &str) {
    // The broker outlives whoever was reading.
    let _ = io::stdout().write_all(format!("millrace {line}\n").as_bytes());
}

/// Tells systemd, if that is who started the process.
fn notify(state: NotifyState<'_>) {
    if let Err(error) = sd_notify::notify(false, &[state]) {
        tracing::warn!(%error, "the service manager cannot be notified");
    }
}

/// At each SIGHUP, reads the configuration again for its log level.
fn watch_hangups(source: ConfigArgs, started: Config) -> io::Result<()> {
    let mut signals = Signals::new([SIGHUP])?;
    let reload = move || match source.load() {
        Ok(config) => {
            logging::set_level(&config);
            let mut keys = config.differences(&started);
            keys.retain(|key| *key != "logging.level");
            tracing::info!("logging.level was read again");
            if !keys.is_empty() {
                tracing::warn!(?keys, "these settings have changed, and take a restart");
            }
        }
        Err(error) => tracing::error!(%error, "the configuration is refused; nothing has changed"),
    };
    let thread = thread::Builder::new().name("reload".into());
    thread
        .spawn(move || signals.forever().for_each(|_| reload()))
        .map(drop)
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
