//! Child processes: a broker, and commands run to their end.
//!
//! A broker is killed when dropped. A fatal line that the test did not ask for fails the test,
//! and a failing test prints the end of the broker's log.

use std::fs::File;
use std::io::{Seek, Write};
use std::net::SocketAddr;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};

use super::{Client, Setup, eventually, http_get, metric_sum, wait_for};

pub const FATAL_PREFIX: &str = "millrace fatal: ";

pub(super) const LISTENERS: [(&str, &str); 4] = [
    ("wire", "broker.listen"),
    ("kafka", "broker.kafka_listen"),
    ("health", "observability.health_listen"),
    ("metrics", "observability.metrics_listen"),
];

/// Those that are off until [`Setup::with_rocketmq`].
pub(super) const ROCKETMQ_LISTENERS: [(&str, &str); 2] = [
    ("rocketmq", "broker.rocketmq_listen"),
    ("rocketmq-grpc", "broker.rocketmq_grpc_listen"),
];

/// The one that cargo built, unless `MILLRACE_BINARY` names another.
pub fn binary() -> PathBuf {
    std::env::var_os("MILLRACE_BINARY").map_or(env!("CARGO_BIN_EXE_millrace").into(), PathBuf::from)
}

/// The binary under test, with these arguments.
pub fn millrace(arguments: &[&str]) -> Command {
    let mut command = Command::new(binary());
    command.args(arguments);
    command
}

/// Runs a command to its end, with `input` on its standard input.
#[track_caller]
pub fn run(mut command: Command, input: &[u8]) -> Exit {
    let mut stdin = scratch_file();
    stdin
        .write_all(input)
        .and_then(|()| stdin.rewind())
        .unwrap();
    command.stdin(stdin);
    let exit = Process::spawn(command, None).wait();
    assert!(!exit.stderr.contains(FATAL_PREFIX), "{}", exit.stderr);
    exit
}

/// How a process ended, and all that it wrote.
#[derive(Debug)]
pub struct Exit {
    pub status: ExitStatus,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

impl Exit {
    /// Asserts success, and returns standard output.
    #[track_caller]
    pub fn success(&self) -> String {
        assert!(self.status.success(), "{}: {}", self.status, self.stderr);
        String::from_utf8_lossy(&self.stdout).into()
    }

    /// Asserts failure, and returns standard error.
    #[track_caller]
    pub fn failure(&self) -> &str {
        assert!(
            self.status.code().is_some_and(|code| code != 0),
            "{}: {}",
            self.status,
            self.stderr
        );
        &self.stderr
    }

    /// Asserts that the process ended on a fatal error that is no panic, and returns that line.
    #[track_caller]
    pub fn fatal_line(&self) -> String {
        let line = self
            .failure()
            .lines()
            .find(|line| line.starts_with(FATAL_PREFIX));
        let line = line.unwrap_or_else(|| panic!("no fatal line in:\n{}", self.stderr));
        assert!(
            !line.starts_with("millrace fatal: panic"),
            "{}",
            self.stderr
        );
        line.into()
    }

    /// A broker's shutdown report.
    #[track_caller]
    pub fn report(&self) -> serde_json::Value {
        let stdout = String::from_utf8_lossy(&self.stdout);
        let report = stdout
            .lines()
            .find_map(|line| line.strip_prefix("millrace stopped "));
        serde_json::from_str(report.expect("a shutdown report")).unwrap()
    }
}

/// Output goes to files, so a child never waits for the test to read.
struct Process {
    child: Child,
    stdout: File,
    stderr: File,
}

impl Process {
    fn spawn(mut command: Command, other_stderr: Option<Stdio>) -> Self {
        let (stdout, stderr) = (scratch_file(), scratch_file());
        command.stdout(stdout.try_clone().unwrap());
        command.stderr(other_stderr.unwrap_or_else(|| stderr.try_clone().unwrap().into()));
        Self {
            child: command.spawn().unwrap(),
            stdout,
            stderr,
        }
    }

    #[track_caller]
    fn wait(&mut self) -> Exit {
        let status = wait_for("the process to exit", || self.child.try_wait().unwrap());
        Exit {
            status,
            stdout: contents(&self.stdout),
            stderr: text(&self.stderr),
        }
    }

    fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

fn scratch_file() -> File {
    tempfile::tempfile_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

fn contents(file: &File) -> Vec<u8> {
    let mut bytes = vec![0; file.metadata().unwrap().len() as usize];
    file.read_exact_at(&mut bytes, 0).unwrap();
    bytes
}

fn text(file: &File) -> String {
    String::from_utf8_lossy(&contents(file)).into()
}

/// A `millrace serve` process.
pub struct Broker {
    process: Process,
    setup: Setup,
    may_be_fatal: bool,
}

impl Broker {
    pub(super) fn spawn(setup: Setup, mut command: Command) -> Self {
        command.stdin(Stdio::null());
        Self {
            process: Process::spawn(command, None),
            setup,
            may_be_fatal: false,
        }
    }

    /// Starts a broker whose logs go to `stderr` and are not captured.
    pub fn with_stderr(setup: &Setup, stderr: impl Into<Stdio>) -> Self {
        let process = Process::spawn(setup.command(), Some(stderr.into()));
        Self {
            process,
            setup: setup.clone(),
            may_be_fatal: false,
        }
    }

    /// Waits for the ready line.
    #[track_caller]
    pub fn ready(mut self) -> Self {
        assert!(
            self.becomes_ready(),
            "the broker exited before it was ready"
        );
        self
    }

    /// Waits for a start that must fail, and returns the fatal line.
    #[track_caller]
    pub fn refusal(mut self) -> String {
        assert!(!self.becomes_ready(), "the broker started");
        self.exit().fatal_line()
    }

    /// Waits for the ready line or the exit, whichever comes.
    #[track_caller]
    pub fn becomes_ready(&mut self) -> bool {
        eventually("the broker to start", || {
            !self.is_running() || self.stdout().contains("millrace ready\n")
        });
        self.stdout().contains("millrace ready\n")
    }

    pub fn is_running(&mut self) -> bool {
        self.process.child.try_wait().unwrap().is_none()
    }

    pub fn pid(&self) -> u32 {
        self.process.child.id()
    }

    pub fn stdout(&self) -> String {
        text(&self.process.stdout)
    }

    /// Standard error so far.
    pub fn logs(&self) -> String {
        text(&self.process.stderr)
    }

    /// Waits until the logs hold `part`.
    #[track_caller]
    pub fn wait_for_log(&self, part: &str) {
        eventually(part, || self.logs().contains(part));
    }

    /// The address printed for `wire`, `kafka`, `health` or `metrics`.
    pub fn listener(&self, name: &str) -> Option<SocketAddr> {
        let prefix = format!("millrace listening {name} ");
        self.stdout()
            .lines()
            .find_map(|line| line.strip_prefix(&prefix)?.parse().ok())
    }

    /// The Wire v2 address.
    pub fn address(&self) -> SocketAddr {
        self.listener("wire").unwrap()
    }

    /// The address of RocketMQ's remoting protocol; see [`Setup::with_rocketmq`].
    pub fn rocketmq_address(&self) -> SocketAddr {
        self.listener("rocketmq").unwrap()
    }

    /// The address of RocketMQ's gRPC protocol.
    pub fn rocketmq_grpc_address(&self) -> SocketAddr {
        self.listener("rocketmq-grpc").unwrap()
    }

    /// A negotiated connection without compression.
    #[track_caller]
    pub fn client(&self) -> Client {
        Client::connect(self.address())
    }

    /// Runs `millrace ARGUMENTS --server ADDRESS` to its end.
    #[track_caller]
    pub fn cli(&self, arguments: &[&str], input: &[u8]) -> Exit {
        let mut command = millrace(arguments);
        command.args(["--server", &self.address().to_string()]);
        run(command, input)
    }

    /// The status and body of a health route.
    #[track_caller]
    pub fn probe(&self, path: &str) -> (u16, String) {
        http_get(self.listener("health").unwrap(), path)
    }

    /// One scrape.
    #[track_caller]
    pub fn metrics(&self) -> String {
        let (status, body) = http_get(self.listener("metrics").unwrap(), "/metrics");
        assert_eq!(status, 200);
        body
    }

    /// The sum of a metric's samples; see [`metric_sum`].
    #[track_caller]
    pub fn metric(&self, selector: &str) -> f64 {
        let metrics = self.metrics();
        metric_sum(&metrics, selector).unwrap_or_else(|| panic!("no {selector} in:\n{metrics}"))
    }

    /// This broker's setup, fixed to the ports it has now.
    pub fn setup(&self) -> Setup {
        LISTENERS.iter().chain(&ROCKETMQ_LISTENERS).fold(
            self.setup.clone(),
            |setup, (name, key)| match self.listener(name) {
                Some(address) => setup.set(key, address),
                None => setup,
            },
        )
    }

    pub fn signal(&self, signal: Signal) {
        let pid = Pid::from_child(&self.process.child);
        kill_process(pid, signal).unwrap();
        // Its threads run on until the one that takes the signal is scheduled.
        if signal == Signal::STOP {
            let events = WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
            waitid(WaitId::Pid(pid), events).unwrap();
        }
    }

    /// Waits for the exit. The caller judges any fatal line.
    #[track_caller]
    pub fn exit(&mut self) -> Exit {
        self.may_be_fatal = true;
        self.process.wait()
    }

    /// SIGKILL. Returns the setup from which to start again on the same ports.
    #[track_caller]
    pub fn kill(mut self) -> Setup {
        assert!(self.is_running(), "the broker had already exited");
        self.setup()
    }

    /// SIGTERM, which must lead to a complete shutdown. Returns the setup, as `kill` does.
    #[track_caller]
    pub fn stop(mut self) -> Setup {
        self.signal(Signal::TERM);
        let exit = self.exit();
        exit.success();
        assert_eq!(exit.report()["complete"], true);
        self.setup()
    }
}

impl Drop for Broker {
    fn drop(&mut self) {
        let exited = self.process.child.try_wait().unwrap();
        self.process.kill();
        let logs = self.logs();
        if std::thread::panicking() {
            let lines: Vec<_> = logs.lines().collect();
            let tail = lines[lines.len().saturating_sub(40)..].join("\n");
            eprintln!("--- the broker's last logs (exit: {exited:?}) ---\n{tail}");
        } else if !self.may_be_fatal {
            let is_fatal = logs.lines().any(|line| line.starts_with(FATAL_PREFIX));
            assert!(
                !is_fatal && exited.is_none(),
                "the broker died ({exited:?}):\n{logs}"
            );
        }
    }
}
