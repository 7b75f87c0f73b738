//! Logs and fatal errors on standard error, for a process that is the broker. A program that
//! embeds the broker may install its own `tracing` subscriber instead.
//!
//! - Logging never waits: a line joins a bounded queue or is dropped and counted. One ordinary
//!   thread does the writing.
//! - An event is one line: control characters in it are escaped.

use std::backtrace::{Backtrace, BacktraceStatus};
use std::fmt::{Display, Write as _};
use std::io::{self, Write};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use millrace_shards::AUDIT_TARGET;
use tracing::level_filters::LevelFilter;
use tracing::{Level, Metadata, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use crate::config::{Config, LEVELS, LogFormat};

/// Begins the line that reports a panic or a fatal error. The process then exits with status 1.
pub const FATAL_PREFIX: &str = "millrace fatal: ";

const QUEUE_BYTES_MAX: usize = 1 << 20;
/// How long an exit waits for a reader of standard error that may be stuck.
const EXIT_FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

static QUEUE: OnceLock<Arc<Queue>> = OnceLock::new();
/// A place in [`LEVELS`].
static LEVEL: AtomicUsize = AtomicUsize::new(0);

/// Writes out the queued log lines when dropped.
#[derive(Debug)]
#[must_use = "hold it until the process ends"]
pub struct FlushGuard(());

impl Drop for FlushGuard {
    fn drop(&mut self) {
        flush();
    }
}

/// Sends the process's logs to standard error, as the `[logging]` section says.
///
/// Fails if the process already has a subscriber.
pub fn init(config: &Config) -> io::Result<FlushGuard> {
    let queue = Queue::start(io::stderr())?;
    let lines = tracing_subscriber::fmt::layer()
        .with_thread_names(true)
        .with_writer(queue.clone());
    let lines = match config.log_format {
        LogFormat::Text => lines.boxed(),
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
    };
    set_level(config);
    let subscriber = tracing_subscriber::registry().with(lines).with(ByLevel);
    tracing::subscriber::set_global_default(subscriber).map_err(io::Error::other)?;
    QUEUE.get_or_init(|| queue);
    Ok(FlushGuard(()))
}

/// Changes the level of the logs that [`init`] began to the `logging.level` of `config`.
pub fn set_level(config: &Config) {
    let at = LEVELS
        .iter()
        .position(|(_, level)| *level == config.log_level);
    LEVEL.store(at.unwrap_or_default(), Relaxed);
    tracing::callsite::rebuild_interest_cache();
}

/// Lets libraries through only from `warn` up, and the audit log always. Unlike `tracing`'s own
/// reloading, it takes no lock.
struct ByLevel;

impl<S: Subscriber> Layer<S> for ByLevel {
    fn enabled(&self, event: &Metadata<'_>, _: Context<'_, S>) -> bool {
        let level = *event.level();
        event.target() == AUDIT_TARGET
            || (level <= LEVELS[LEVEL.load(Relaxed)].1
                && (level <= Level::WARN || event.target().starts_with("millrace")))
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(LEVELS[LEVEL.load(Relaxed)].1.max(LevelFilter::INFO))
    }
}

/// Makes a panic on any thread [`fatal`]. A broker that has lost a shard must not go on.
pub fn exit_on_panic() {
    std::panic::set_hook(Box::new(|panic| {
        let thread = thread::current();
        let mut text = fatal_line(format_args!(
            "panic on thread {} at {}: {}",
            thread.name().unwrap_or("?"),
            panic
                .location()
                .map(ToString::to_string)
                .unwrap_or_default(),
            panic.payload_as_str().unwrap_or("no message"),
        ));
        let backtrace = Backtrace::capture();
        if backtrace.status() == BacktraceStatus::Captured {
            text += &backtrace.to_string();
        }
        exit_with(text)
    }));
}

/// Writes out the logs, then one line with [`FATAL_PREFIX`], and ends the process with status 1,
/// whatever its other threads are doing.
pub fn fatal(message: impl Display) -> ! {
    exit_with(fatal_line(message))
}

pub(crate) fn lines_dropped() -> u64 {
    QUEUE
        .get()
        .map_or(0, |queue| queue.counts.lines_dropped.load(Relaxed))
}

fn fatal_line(message: impl Display) -> String {
    one_line(&format!("{FATAL_PREFIX}{message}"))
}

fn exit_with(text: String) -> ! {
    let exit = || signal_hook::low_level::exit(1);
    // Ends the process even if the write below never returns.
    let _ = thread::Builder::new().spawn(move || {
        thread::sleep(2 * EXIT_FLUSH_TIMEOUT);
        exit()
    });
    flush();
    let _ = io::stderr().write_all(text.as_bytes());
    exit()
}

fn flush() {
    if let Some(queue) = QUEUE.get() {
        queue.flush(Instant::now() + EXIT_FLUSH_TIMEOUT);
    }
}

/// Escapes what could end the line or steer a terminal, in a way that is also valid in JSON.
fn one_line(text: &str) -> String {
    let mut line = String::with_capacity(text.len() + 1);
    for character in text.strip_suffix('\n').unwrap_or(text).chars() {
        match character {
            '\n' => line.push_str("\\n"),
            c if c.is_control() || matches!(c, '\u{2028}'..='\u{202e}') => {
                let _ = write!(line, "\\u{:04x}", u32::from(c));
            }
            c => line.push(c),
        }
    }
    line + "\n"
}

#[derive(Default)]
struct Counts {
    /// Of lines queued or being written. This is the channel's bound.
    bytes_queued: AtomicUsize,
    lines_dropped: AtomicU64,
}

struct Queue {
    lines: mpsc::Sender<String>,
    counts: Arc<Counts>,
}

impl Queue {
    fn start(mut sink: impl Write + Send + 'static) -> io::Result<Arc<Self>> {
        let (lines, queued) = mpsc::channel::<String>();
        let queue = Self {
            lines,
            counts: Arc::default(),
        };
        let counts = queue.counts.clone();
        thread::Builder::new()
            .name("logger".into())
            .spawn(move || {
                let mut reported = 0;
                for line in queued {
                    // There is nowhere to report a failure to log.
                    let _ = sink.write_all(line.as_bytes());
                    let dropped = counts.lines_dropped.load(Relaxed);
                    if dropped > reported && counts.bytes_queued.load(Relaxed) < QUEUE_BYTES_MAX / 2
                    {
                        tracing::warn!(lines = dropped - reported, "log lines were dropped");
                        reported = dropped;
                    }
                    counts.bytes_queued.fetch_sub(line.len(), Relaxed);
                }
            })?;
        Ok(Arc::new(queue))
    }

    fn flush(&self, deadline: Instant) {
        while self.counts.bytes_queued.load(Relaxed) > 0 && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(1));
        }
    }
}

/// The subscriber hands over each event in one write.
impl Write for &Queue {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        let line = one_line(&String::from_utf8_lossy(event));
        let grown = |bytes| Some(bytes + line.len()).filter(|&bytes| bytes <= QUEUE_BYTES_MAX);
        if self
            .counts
            .bytes_queued
            .fetch_update(Relaxed, Relaxed, grown)
            .is_ok()
        {
            let _ = self.lines.send(line);
        } else {
            self.counts.lines_dropped.fetch_add(1, Relaxed);
        }
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn users_text_cannot_forge_a_line_or_steer_a_terminal() {
        let line = one_line("topic=a\nmillrace fatal: \r\u{1b}[2J\u{9b}é\n");
        assert_eq!(
            line,
            "topic=a\\nmillrace fatal: \\u000d\\u001b[2J\\u009bé\n"
        );
    }

    #[test]
    fn with_a_stuck_reader_every_line_is_written_later_or_counted_as_dropped() {
        let (reader, writer) = io::pipe().unwrap();
        let queue = Queue::start(writer).unwrap();
        for _ in 0..4000 {
            (&*queue).write_all(&[b'x'; 1000]).unwrap();
        }
        let dropped = queue.counts.lines_dropped.load(Relaxed);
        drop(queue);
        let written = io::read_to_string(reader).unwrap().lines().count() as u64;
        assert!(dropped > 0);
        assert_eq!(written + dropped, 4000);
    }

    #[test]
    fn a_panic_on_any_thread_prints_the_prefix_after_the_logs_and_ends_the_process() {
        const IN_CHILD: &str = "MILLRACE_TEST_PANIC";
        if std::env::var_os(IN_CHILD).is_some() {
            let _guard = init(&Config::default()).unwrap();
            exit_on_panic();
            tracing::info!("last words");
            let _ = thread::spawn(|| panic!("two\nlines")).join();
            return;
        }
        let output = Command::new(std::env::current_exe().unwrap())
            .args(["--exact", thread::current().name().unwrap()])
            .env(IN_CHILD, "1")
            .output()
            .unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        let lines: Vec<_> = stderr.lines().collect();
        assert_eq!(output.status.code(), Some(1));
        assert!(lines[0].ends_with("last words"), "{stderr}");
        assert!(lines[1].starts_with("millrace fatal: panic") && lines[1].ends_with("two\\nlines"));
    }
}
