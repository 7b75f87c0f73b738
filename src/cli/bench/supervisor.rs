//! The main thread's part in a run: signals, free space, the temporary broker and progress.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use indicatif::ProgressBar;

use super::args::Plan;
use super::broker::Broker;
use super::error::BenchError;
use super::floor::{Bare, Bounds, Samples};
use super::machine;

pub(super) struct Supervisor {
    pub(super) plan: Arc<Plan>,
    pub(super) interrupted: Arc<AtomicBool>,
    pub(super) broker: Option<Broker>,
    /// Whether the broker is on this host, and so is taken to write to the disk of `--dir`.
    pub(super) local: bool,
    pub(super) progress: ProgressBar,
    pub(super) notices: Vec<String>,
}

impl Supervisor {
    pub(super) fn check(&mut self) -> Result<(), BenchError> {
        if self.interrupted.load(Ordering::Relaxed) {
            return Err(BenchError::Interrupted);
        }
        self.broker.as_mut().map_or(Ok(()), Broker::check)
    }

    pub(super) fn is_low_on_space(&self) -> Result<bool, BenchError> {
        let free_bytes = machine::free_bytes(&self.plan.args.dir)
            .map_err(BenchError::io("read the free space"))?;
        Ok(self.local && free_bytes < self.plan.args.min_free)
    }

    pub(super) fn show(&self, doing: String) {
        self.progress.set_message(doing);
    }

    pub(super) fn notice(&mut self, notice: String) {
        self.progress.suspend(|| {
            let _ = writeln!(io::stderr(), "note: {notice}");
        });
        self.notices.push(notice);
    }

    fn bounds(&self, time: Duration) -> Bounds {
        Bounds {
            broker_core: self.plan.broker_cores[0],
            load_core: self.plan.cores[0],
            shape: self.plan.shape(),
            time,
            min_free_bytes: self.plan.args.min_free,
        }
    }

    pub(super) fn measure_floor(&mut self, path: &Path) -> Result<Samples, BenchError> {
        self.show("measuring the host's floor".to_owned());
        let bounds = self.bounds(self.plan.args.floor_time);
        let samples = Samples::measure(bounds, path, &self.interrupted)
            .map_err(BenchError::io("measure the floor"))?;
        self.check().map(|()| samples)
    }

    pub(super) fn measure_bare(&mut self) -> Result<Bare, BenchError> {
        self.show("measuring the bare server".to_owned());
        let bounds = self.bounds(self.plan.args.duration);
        let bare = Bare::measure(bounds, &self.plan.args.dir, &self.interrupted)
            .map_err(BenchError::io("measure the bare server"))?;
        self.check().map(|()| bare)
    }
}

/// The address to load: `server`, or that of a broker which it starts in `broker_dir`.
pub(super) fn reach_broker(
    server: Option<SocketAddr>,
    broker_dir: Option<&Path>,
    supervisor: &mut Supervisor,
) -> Result<SocketAddr, BenchError> {
    let plan = supervisor.plan.clone();
    if let Some(dir) = broker_dir {
        supervisor.show("starting a broker".to_owned());
        supervisor.broker = Some(Broker::spawn(&plan, dir)?);
    }
    // Only now, since a child inherits the cores of the thread that starts it.
    machine::pin(&plan.cores).map_err(BenchError::io("move to the load's cores"))?;
    loop {
        supervisor.check()?;
        match server.or_else(|| supervisor.broker.as_ref()?.address()) {
            Some(server) => return Ok(server),
            None => std::thread::sleep(Duration::from_millis(10)),
        }
    }
}
