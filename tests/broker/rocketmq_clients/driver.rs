//! A driver's process, which many scenarios share, and the clients in it.
//! `tests/clients/rocketmq.md` has the lines. Here the keys of a command are joined by `, `.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Index;
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{SystemTime, UNIX_EPOCH};

use tempfile::TempDir;

use crate::stock_clients::driver::{self, Library};
use crate::support::namespaces::Loopback;
use crate::support::{files_under, wait_for};

const LOG_LINES_SHOWN: usize = 30;

pub fn now_ms() -> u64 {
    let since = SystemTime::now().duration_since(UNIX_EPOCH);
    since.unwrap().as_millis() as u64
}

/// A line that a driver wrote. A key that it lacks reads as empty.
#[derive(Clone, Debug)]
pub struct Line {
    kind: String,
    fields: BTreeMap<String, String>,
    /// Its place among all the lines of its driver.
    pub number: usize,
    /// No earlier than when it was written.
    pub read_at_ms: u64,
}

impl Index<&str> for Line {
    type Output = str;

    fn index(&self, key: &str) -> &str {
        self.fields.get(key).map_or("", String::as_str)
    }
}

/// A directory that stands in for a program's home. A failing test shows the logs in it.
pub struct Home(TempDir);

impl Home {
    pub fn new() -> Self {
        Self(TempDir::with_prefix_in("rocketmq-", env!("CARGO_TARGET_TMPDIR")).unwrap())
    }

    pub fn path(&self) -> &str {
        self.0.path().to_str().unwrap()
    }
}

impl Drop for Home {
    fn drop(&mut self) {
        let is_log = |file: &Path| file.extension().is_some_and(|it| it == "log");
        for file in files_under(self.0.path()) {
            if std::thread::panicking() && is_log(&file) {
                let text = std::fs::read_to_string(&file).unwrap_or_default();
                let lines = Vec::from_iter(text.lines().filter(|it| !it.starts_with('\t')));
                let tail = &lines[lines.len().saturating_sub(LOG_LINES_SHOWN)..];
                eprintln!("--- {}:\n{}", file.display(), tail.join("\n"));
            }
        }
    }
}

pub struct Driver {
    state: Mutex<State>,
    _home: Home,
}

struct State {
    process: driver::Driver,
    commands_sent: usize,
    lines_read: usize,
    /// By the id of their command.
    lines: BTreeMap<usize, Vec<Line>>,
}

impl Driver {
    /// Some libraries look for hosts on the internet, so none starts outside a namespace.
    pub fn start(library: &Library, _inside: &Loopback) -> Self {
        let home = Home::new();
        let state = State {
            process: library.start(&[home.path()], &[]),
            commands_sent: 0,
            lines_read: 0,
            lines: BTreeMap::new(),
        };
        Self {
            state: Mutex::new(state),
            _home: home,
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns the command's id.
    fn begin(&self, command: &str, keys: &str) -> usize {
        let mut state = self.state();
        state.commands_sent += 1;
        let id = state.commands_sent;
        let keys = Vec::from_iter(keys.split(", ").filter(|it| !it.is_empty())).join("\t");
        state.process.send(&format!("{id}\t{command}\t{keys}"));
        id
    }

    fn lines(&self, id: usize, kinds: &[&str]) -> Vec<Line> {
        let mut state = self.state();
        for text in state.process.new_lines() {
            let mut words = text.split('\t');
            let id = words.next().unwrap().parse().expect(&text);
            let pair = |word: &str| word.split_once('=').map(|(k, v)| (k.into(), v.into()));
            let line = Line {
                kind: words.next().expect(&text).into(),
                fields: words.map(|it| pair(it).expect(&text)).collect(),
                number: state.lines_read,
                read_at_ms: now_ms(),
            };
            state.lines_read += 1;
            state.lines.entry(id).or_default().push(line);
        }
        let lines = state.lines.get(&id).into_iter().flatten();
        Vec::from_iter(lines.filter(|it| kinds.contains(&&*it.kind)).cloned())
    }

    /// Returns the command's id and its answer, or why it failed.
    #[track_caller]
    pub fn run(&self, command: &str, keys: &str) -> Result<(usize, Line), String> {
        let id = self.begin(command, keys);
        let what = format!("an answer to {command} {keys:.300}");
        let answer = wait_for(&what, || self.lines(id, &["ok", "failed"]).pop());
        match &*answer.kind {
            "ok" => Ok((id, answer)),
            _ => Err(answer["why"].to_owned()),
        }
    }

    /// Starts a `producer` or a `consumer`.
    #[track_caller]
    pub fn client(&self, command: &str, topic: &str, keys: &str) -> Result<Client<'_>, String> {
        let (id, _) = self.run(command, &format!("topic={topic}, {keys}"))?;
        Ok(Client {
            driver: self,
            id,
            topic: topic.to_owned(),
        })
    }
}

/// A producer or a consumer of one topic. It is told to close when dropped.
pub struct Client<'a> {
    driver: &'a Driver,
    id: usize,
    topic: String,
}

impl Client<'_> {
    #[track_caller]
    pub fn run(&self, command: &str, keys: &str) -> Result<Line, String> {
        let keys = format!("client={}, topic={}, {keys}", self.id, self.topic);
        Ok(self.driver.run(command, &keys)?.1)
    }

    #[track_caller]
    pub fn send(&self, keys: &str) -> Line {
        self.run("send", keys).unwrap()
    }

    /// Sends a message for each body, and returns the bodies.
    #[track_caller]
    pub fn send_each(&self, bodies: impl IntoIterator<Item: ToString>) -> BTreeSet<String> {
        let bodies = Vec::from_iter(bodies.into_iter().map(|it| it.to_string()));
        for body in &bodies {
            self.send(&format!("body={body}"));
        }
        bodies.into_iter().collect()
    }

    /// Every delivery so far.
    pub fn messages(&self) -> Vec<Line> {
        self.driver.lines(self.id, &["message"])
    }

    pub fn checks(&self) -> Vec<Line> {
        self.driver.lines(self.id, &["check"])
    }

    pub fn bodies(&self) -> BTreeSet<String> {
        BTreeSet::from_iter(self.messages().iter().map(|it| it["body"].to_owned()))
    }

    /// Waits for the first delivery of a body.
    #[track_caller]
    pub fn receive(&self, body: &str) -> Line {
        let what = format!("{body:.40} from {}", self.topic);
        wait_for(&what, || {
            self.messages().into_iter().find(|it| &it["body"] == body)
        })
    }

    /// Waits for these bodies, and asserts that no other has come.
    #[track_caller]
    pub fn receive_only(&self, bodies: impl IntoIterator<Item: ToString>) {
        let bodies = BTreeSet::from_iter(bodies.into_iter().map(|it| it.to_string()));
        for body in &bodies {
            self.receive(body);
        }
        assert_eq!(self.bodies(), bodies);
    }

    /// The attempts at which a body has been delivered.
    pub fn attempts(&self, body: &str) -> BTreeSet<u32> {
        let deliveries = self.messages().into_iter().filter(|it| &it["body"] == body);
        BTreeSet::from_iter(deliveries.map(|it| it["attempt"].parse().unwrap()))
    }

    /// Waits until it has shut down in good order.
    #[track_caller]
    pub fn close(mut self) {
        let keys = format!("client={}", std::mem::take(&mut self.id));
        self.driver.run("close", &keys).unwrap();
    }
}

impl Drop for Client<'_> {
    fn drop(&mut self) {
        // Ids count from 1.
        if self.id != 0 && !std::thread::panicking() {
            self.driver.begin("close", &format!("client={}", self.id));
        }
    }
}
