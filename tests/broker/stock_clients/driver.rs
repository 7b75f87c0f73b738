//! Installs and runs the programs in `tests/clients`, whose README gives the lines they speak.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdin, Command, ExitStatus, Stdio};

use rustix::process::{Pid, Signal, kill_process_group};

use crate::support::{skip, wait_for};

/// How `install.sh` says that a toolchain is absent.
const NO_TOOLCHAIN: i32 = 77;
const LOG_LINES_SHOWN: usize = 40;

/// A client library whose driver is installed.
#[derive(Clone)]
pub struct Library {
    pub name: &'static str,
    program: PathBuf,
}

impl Library {
    /// `None`, having said so, if its toolchain is absent. In CI that is a failure.
    pub fn install(name: &'static str) -> Option<Self> {
        let home = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("clients/{name}"));
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/clients/install.sh");
        let done = Command::new(script).arg(name).arg(&home).output().unwrap();
        let said = String::from_utf8_lossy(&[done.stdout, done.stderr].concat()).into_owned();
        let in_ci = std::env::var("CI").is_ok_and(|value| value == "true");
        if done.status.code() == Some(NO_TOOLCHAIN) && !in_ci {
            skip(format!("no toolchain for {name}: {}", said.trim()));
            return None;
        }
        assert!(done.status.success(), "could not install {name}:\n{said}");
        let program = home.join("driver");
        Some(Self { name, program })
    }

    pub fn start(&self, arguments: &[&str], settings: &[&str]) -> Driver {
        let scratch = || tempfile::tempfile_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let (stdout, stderr) = (scratch(), scratch());
        let mut child = (Command::new(&self.program).args(arguments).args(settings))
            .stdin(Stdio::piped())
            .stdout(stdout.try_clone().unwrap())
            .stderr(stderr.try_clone().unwrap())
            .process_group(0)
            .spawn()
            .unwrap();
        Driver {
            title: format!("{} {}", self.name, arguments.join(" ")),
            stdin: child.stdin.take(),
            child,
            stdout,
            stderr,
            lines_sent: 0,
            bytes_taken: 0,
        }
    }
}

/// A running driver. It is killed when dropped, and shows its log if the test is failing.
pub struct Driver {
    title: String,
    child: Child,
    stdin: Option<ChildStdin>,
    stdout: File,
    stderr: File,
    lines_sent: usize,
    bytes_taken: u64,
}

fn whole_lines(file: &File, from: u64) -> Vec<String> {
    let mut bytes = vec![0; (file.metadata().unwrap().len() - from) as usize];
    file.read_exact_at(&mut bytes, from).unwrap();
    let text = String::from_utf8_lossy(&bytes);
    let lines = text.split_inclusive('\n');
    (lines.filter_map(|line| Some(line.strip_suffix('\n')?.to_owned()))).collect()
}

impl Driver {
    /// Writes a line, and returns its number.
    pub fn send(&mut self, line: &str) -> usize {
        let stdin = self.stdin.as_mut().expect("its input is open");
        stdin.write_all(format!("{line}\n").as_bytes()).unwrap();
        self.lines_sent += 1;
        self.lines_sent - 1
    }

    /// Its output so far. Asserts that it has not ended of its own accord.
    #[track_caller]
    pub fn lines(&mut self) -> Vec<String> {
        self.assert_running();
        whole_lines(&self.stdout, 0)
    }

    /// Its output since the last call of this, which must be UTF-8.
    #[track_caller]
    pub fn new_lines(&mut self) -> Vec<String> {
        self.assert_running();
        let lines = whole_lines(&self.stdout, self.bytes_taken);
        self.bytes_taken += lines.iter().map(|it| it.len() as u64 + 1).sum::<u64>();
        lines
    }

    #[track_caller]
    fn assert_running(&mut self) {
        if self.stdin.is_some() {
            let status = self.child.try_wait().unwrap();
            assert_eq!(status, None, "{} ended", self.title);
        }
    }

    /// What follows the first field, in the lines where that is `kind`.
    #[track_caller]
    pub fn said(&mut self, kind: &str) -> Vec<String> {
        let lines = self.lines();
        let rest = |line: &String| Some(line.strip_prefix(kind)?.strip_prefix('\t')?.to_owned());
        lines.iter().filter_map(rest).collect()
    }

    /// The partitions that a consumer holds, by its own account.
    pub fn assignment(&mut self) -> BTreeSet<u32> {
        let mut held = BTreeSet::new();
        for line in self.lines() {
            match line.split_once('\t') {
                Some(("assigned", partition)) => held.insert(partition.parse().unwrap()),
                Some(("revoked", partition)) => held.remove(&partition.parse().unwrap()),
                _ => continue,
            };
        }
        held
    }

    /// One command of `admin` and its answer, both with spaces for tabs.
    #[track_caller]
    pub fn ask(&mut self, command: &str) -> String {
        let number = self.send(&command.replace(' ', "\t"));
        wait_for(command, || self.lines().into_iter().nth(number)).replace('\t', " ")
    }

    /// Ends its input, and waits for it to close in good order.
    #[track_caller]
    pub fn close(&mut self) {
        let status = self.exit();
        assert!(status.success(), "{}: {status}", self.title);
    }

    /// Ends its input, and waits for it to end in any way.
    #[track_caller]
    pub fn exit(&mut self) -> ExitStatus {
        self.stdin = None;
        let what = format!("{} to close", self.title);
        wait_for(&what, || self.child.try_wait().unwrap())
    }

    pub fn kill(&mut self) {
        if let Ok(None) = self.child.try_wait() {
            let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
            let _ = self.child.wait();
        }
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let log = whole_lines(&self.stderr, 0);
            let tail = &log[log.len().saturating_sub(LOG_LINES_SHOWN)..];
            eprintln!("--- the log of {}:\n{}", self.title, tail.join("\n"));
        }
    }
}
