//! A directory and a configuration, from which brokers are started one after another.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use tempfile::TempDir;

use super::process::{Broker, Exit, LISTENERS, ROCKETMQ_LISTENERS, millrace};

/// Clones share the directory, which goes when the last of them does.
#[derive(Clone)]
pub struct Setup {
    dir: Arc<TempDir>,
    /// TOML values by dotted key.
    settings: BTreeMap<String, String>,
}

impl Default for Setup {
    fn default() -> Self {
        Self::new()
    }
}

impl Setup {
    /// Two shards, 1 MiB segments, little memory, and free ports.
    ///
    /// The directory is under the build's, since /tmp may lack direct I/O. Each setup listens on
    /// a loopback address of its own, so that nobody takes its ports during a restart.
    pub fn new() -> Self {
        static SETUPS: AtomicU32 = AtomicU32::new(0);
        let number = SETUPS.fetch_add(1, Ordering::Relaxed);
        let process = std::process::id();
        let address = format!(
            "127.{}.{}.{}:0",
            1 + process % 250,
            process / 250 % 64 * 4 + number / 250 % 4,
            1 + number % 250
        );
        let dir = TempDir::with_prefix_in("broker-", env!("CARGO_TARGET_TMPDIR")).unwrap();
        Self {
            dir: Arc::new(dir),
            settings: BTreeMap::new(),
        }
        .set("broker.listen", &address)
        .set("broker.kafka_listen", &address)
        .set("observability.health_listen", &address)
        .set("observability.metrics_listen", &address)
        .set("broker.metadata_dir", "metadata")
        .set("store.data_dir", "log")
        .set("store.segment_size", "1MiB")
        .set("broker.shutdown_deadline", "100s")
        .set("broker.request_timeout", "100s")
        .set("broker.handshake_timeout", "100s")
        .shards(2)
    }

    /// Sets a dotted key to a string, a number, a boolean or a list.
    pub fn set(mut self, key: &str, value: impl serde::Serialize) -> Self {
        // These kinds of value are spelled alike in JSON and TOML.
        self.settings
            .insert(key.into(), serde_json::to_string(&value).unwrap());
        self
    }

    /// Sets a dotted key to a value in TOML's own spelling.
    pub fn set_toml(mut self, key: &str, value: &str) -> Self {
        self.settings.insert(key.into(), value.into());
        self
    }

    /// Sets a dotted key to a file that holds `contents`, and is named after the key.
    pub fn with_file(self, key: &str, contents: &str) -> Self {
        std::fs::write(self.dir().join(key), contents).unwrap();
        self.set(key, key)
    }

    /// Moves every listener to a fixed port of `host`, which nothing else may use.
    pub fn on_host(self, host: &str) -> Self {
        let keys = LISTENERS.iter().zip(9000..);
        keys.fold(self, |setup, ((_, key), port)| {
            setup.set(key, format!("{host}:{port}"))
        })
    }

    /// Turns on both of RocketMQ's listeners, at free ports of the host that it has now.
    pub fn with_rocketmq(self) -> Self {
        let address = format!("{}:0", self.host());
        (ROCKETMQ_LISTENERS.iter()).fold(self, |setup, (_, key)| setup.set(key, &address))
    }

    /// The host of `broker.listen`.
    pub fn host(&self) -> String {
        let listen: String = serde_json::from_str(&self.settings["broker.listen"]).unwrap();
        listen.rsplit_once(':').unwrap().0.into()
    }

    /// Leaves a key to the broker's default.
    pub fn unset(mut self, key: &str) -> Self {
        self.settings.remove(key);
        self
    }

    /// Runs this many shards, sharing cores if need be, with memory to match.
    pub fn shards(self, count: usize) -> Self {
        let cores: Vec<_> = allowed_cores().into_iter().cycle().take(count).collect();
        self.set("runtime.cores", cores)
            .set("broker.memory", format!("{}MiB", 64 + 64 * count))
    }

    /// The broker's working directory.
    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    pub fn metadata_dir(&self) -> PathBuf {
        self.root("broker.metadata_dir")
    }

    pub fn data_dir(&self) -> PathBuf {
        self.root("store.data_dir")
    }

    fn root(&self, key: &str) -> PathBuf {
        self.dir()
            .join(serde_json::from_str::<String>(&self.settings[key]).unwrap())
    }

    /// Writes the configuration, and returns its path.
    pub fn config_file(&self) -> PathBuf {
        let path = self.dir().join("millrace.toml");
        let lines = self
            .settings
            .iter()
            .map(|(key, value)| format!("{key} = {value}\n"));
        std::fs::write(&path, lines.collect::<String>()).unwrap();
        path
    }

    /// `millrace serve`, to adjust and pass to [`Setup::spawn`].
    pub fn command(&self) -> Command {
        let mut command = millrace(&["serve", "--config"]);
        command.arg(self.config_file()).current_dir(self.dir());
        command
    }

    /// Runs `command` as this setup's broker, without waiting for it.
    pub fn spawn(&self, command: Command) -> Broker {
        Broker::spawn(self.clone(), command)
    }

    /// Starts a broker and waits until it is ready.
    #[track_caller]
    pub fn start(&self) -> Broker {
        self.spawn(self.command()).ready()
    }

    /// Starts a broker that must refuse to run, and returns its fatal line.
    #[track_caller]
    pub fn refusal(&self) -> String {
        self.spawn(self.command()).refusal()
    }

    /// Runs `millrace ARGUMENTS --config FILE` to its end.
    pub fn offline(&self, arguments: &[&str]) -> Exit {
        let mut command = millrace(arguments);
        command
            .arg("--config")
            .arg(self.config_file())
            .current_dir(self.dir());
        super::run(command, b"")
    }

    /// The sum of the lengths of the files in the data root.
    pub fn data_bytes(&self) -> u64 {
        let files = files_under(&self.data_dir());
        files
            .iter()
            .filter_map(|file| file.metadata().ok())
            .map(|file| file.len())
            .sum()
    }
}

/// The cores that the tests may use.
pub fn allowed_cores() -> Vec<usize> {
    let allowed = rustix::thread::sched_getaffinity(None).unwrap();
    (0..rustix::thread::CpuSet::MAX_CPU)
        .filter(|&core| allowed.is_set(core))
        .collect()
}

/// Every file below `dir`, sorted. Tolerates a broker that is changing them.
pub fn files_under(dir: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in dir.read_dir().into_iter().flatten().flatten() {
        match entry.path() {
            path if path.is_dir() => files.extend(files_under(&path)),
            path => files.push(path),
        }
    }
    files.sort();
    files
}
