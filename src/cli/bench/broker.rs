//! The temporary broker: `millrace serve` as a child process that never outlives this one.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use millrace::logging::FATAL_PREFIX;
use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};
use toml::{Table, Value};

use super::args::{Plan, ProtocolName};
use super::error::BenchError;
use super::socket::BROKER_TIMEOUT;

const TAIL_LINES: usize = 12;

pub(super) struct Broker {
    child: Child,
    started: Instant,
    /// Both of its output streams go here, so that it never waits for a reader.
    log: File,
    partial_line: Vec<u8>,
    tail: Vec<String>,
    listener: &'static str,
    address: Option<SocketAddr>,
    pub(super) metrics: Option<SocketAddr>,
    ready: bool,
    fatal: bool,
}

impl Broker {
    /// Call it on the main thread: the child is killed when the thread that started it ends.
    pub(super) fn spawn(plan: &Plan, dir: &Path) -> Result<Self, BenchError> {
        let dir = dir
            .canonicalize()
            .map_err(BenchError::io("find the broker's directory"))?;
        Self::start(plan, &dir, &config(plan, &dir)?).map_err(BenchError::io("start a broker"))
    }

    fn start(plan: &Plan, dir: &Path, config: &str) -> io::Result<Self> {
        let (config_path, log_path) = (dir.join("millrace.toml"), dir.join("broker.log"));
        fs::write(&config_path, config)?;
        let log = File::options().append(true).create(true).open(&log_path)?;
        let mut command = Command::new(std::env::current_exe()?);
        command.arg("serve").arg("--config").arg(config_path);
        command
            .stdin(Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log);
        // The settings of this host's real broker, its directories too, must not reach this one.
        for (name, _) in std::env::vars_os() {
            if name.as_encoded_bytes().starts_with(b"MILLRACE_") {
                command.env_remove(name);
            }
        }
        // In a group of its own it misses the terminal's Ctrl-C, and is stopped in good order.
        command.process_group(0);
        // SAFETY: the closure makes one system call, and neither allocates nor takes a lock.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        Ok(Self {
            log: File::open(log_path)?,
            child: command.spawn()?,
            started: Instant::now(),
            partial_line: Vec::new(),
            tail: Vec::new(),
            listener: match plan.args.protocol {
                ProtocolName::Wire => "millrace listening wire ",
                ProtocolName::Kafka => "millrace listening kafka ",
            },
            address: None,
            metrics: None,
            ready: false,
            fatal: false,
        })
    }

    pub(super) fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Where it listens, once [`Self::check`] has seen it become ready.
    pub(super) fn address(&self) -> Option<SocketAddr> {
        self.address.filter(|_| self.ready)
    }

    pub(super) fn check(&mut self) -> Result<(), BenchError> {
        match self.poll()? {
            Some(status) => Err(self.failure(format!("ended ({status})"))),
            None if self.address().is_none() && self.started.elapsed() > BROKER_TIMEOUT => {
                Err(self.failure("did not start listening".to_owned()))
            }
            None => Ok(()),
        }
    }

    /// Stops the broker. Its own failure, if it had one, is a better explanation than `outcome`'s.
    pub(super) fn stop_after<T>(mut self, outcome: Result<T, BenchError>) -> Result<T, BenchError> {
        if matches!(
            outcome,
            Err(BenchError::Broker { .. } | BenchError::Interrupted)
        ) {
            return outcome;
        }
        if self.poll()?.is_none() {
            kill_process(Pid::from_child(&self.child), Signal::TERM)
                .map_err(|error| BenchError::io("stop the broker")(error.into()))?;
        }
        let deadline = Instant::now() + BROKER_TIMEOUT;
        loop {
            match self.poll()? {
                Some(status) if status.success() => return outcome,
                Some(status) => return Err(self.failure(format!("ended ({status})"))),
                None if Instant::now() > deadline => {
                    return Err(self.failure("did not stop".to_owned()));
                }
                None => std::thread::sleep(Duration::from_millis(10)),
            }
        }
    }

    /// Takes in its new output, and says whether it has ended.
    fn poll(&mut self) -> Result<Option<ExitStatus>, BenchError> {
        let status = self
            .child
            .try_wait()
            .map_err(BenchError::io("wait for the broker"))?;
        self.log
            .read_to_end(&mut self.partial_line)
            .map_err(BenchError::io("read the broker's output"))?;
        let whole = self
            .partial_line
            .iter()
            .rposition(|byte| *byte == b'\n')
            .map_or(0, |at| at + 1);
        for line in String::from_utf8_lossy(&self.partial_line[..whole]).lines() {
            self.fatal |= line.starts_with(FATAL_PREFIX);
            self.ready |= line == "millrace ready";
            self.address = self
                .address
                .or_else(|| line.strip_prefix(self.listener)?.parse().ok());
            let metrics = || {
                line.strip_prefix("millrace listening metrics ")?
                    .parse()
                    .ok()
            };
            self.metrics = self.metrics.or_else(metrics);
            self.tail.push(line.to_owned());
        }
        self.partial_line.drain(..whole);
        self.tail
            .drain(..self.tail.len().saturating_sub(TAIL_LINES));
        if self.fatal {
            Err(self.failure("failed".to_owned()))
        } else {
            Ok(status)
        }
    }

    fn failure(&self, what: String) -> BenchError {
        BenchError::Broker {
            what,
            output: self.tail.join("\n"),
        }
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// The defaults, but for the place, the ports and the cores; then whatever the user set.
fn config(plan: &Plan, dir: &Path) -> Result<String, BenchError> {
    let path = |name| match dir.join(name).to_str() {
        Some(path) => Ok(Value::from(path)),
        None => Err(BenchError::Flags(format!(
            "the path of --dir is not UTF-8: {dir:?}"
        ))),
    };
    let cores: Vec<i64> = plan.broker_cores.iter().map(|core| *core as i64).collect();
    let ours = [
        ("broker.listen", "127.0.0.1:0".into()),
        ("broker.kafka_listen", "127.0.0.1:0".into()),
        ("broker.metadata_dir", path("metadata")?),
        ("store.data_dir", path("log")?),
        ("runtime.cores", cores.into()),
        ("observability.health_listen", "127.0.0.1:0".into()),
        ("observability.metrics_listen", "127.0.0.1:0".into()),
    ];
    let typed = |text: &str| text.parse().unwrap_or_else(|_| Value::from(text));
    let users = plan
        .args
        .broker_set
        .iter()
        .map(|(key, value)| (key.as_str(), typed(value)));
    let mut sections = BTreeMap::<&str, Table>::new();
    for (key, value) in ours.into_iter().chain(users) {
        let unsectioned =
            || BenchError::Flags(format!("--broker-set needs SECTION.KEY, not {key:?}"));
        let (section, name) = key.split_once('.').ok_or_else(unsectioned)?;
        sections
            .entry(section)
            .or_default()
            .insert(name.to_owned(), value);
    }
    Ok(toml::to_string(&sections).expect("it is a table of tables"))
}
