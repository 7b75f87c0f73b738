//! Stopping the shards in phases, with a barrier after each, under one deadline.

use std::rc::Rc;
use std::time::{Duration, Instant};

use millrace_protocols::security::ComponentReport;

use crate::executor::Core;
use crate::handle::Handle;

/// Room for a handover that fails and is tried again.
const HANDOVER_MAX: Duration = Duration::from_secs(5);
/// A peer that takes no messages must not hold a shutdown up.
const LINK_FLUSH_MAX: Duration = Duration::from_millis(500);

pub(crate) fn run(handle: &Handle, deadline: Instant) -> Vec<ComponentReport> {
    let shards = handle.inboxes.len();
    // Clients get half of the time, so that a slow one cannot cost the flush and the checkpoint.
    let halfway = Instant::now() + deadline.saturating_duration_since(Instant::now()) / 2;
    let drain = |what: &'static str, count: fn(&Core) -> usize| {
        move |core: Rc<Core>| async move {
            let left = core.drain(halfway, count).await;
            Vec::from_iter((left > 0).then(|| format!("{left} {what}")))
        }
    };
    let phases = Phases { handle, deadline };
    vec![
        phases.run("admission", shards, |core| async move {
            core.stop_admission();
            Vec::new()
        }),
        phases.run(
            "deferred",
            shards,
            drain("long polls or streams unanswered", |core| {
                core.shard.parked_requests()
            }),
        ),
        phases.run(
            "connections",
            shards,
            drain("connections still owed replies", |core| {
                core.connections.count()
            }),
        ),
        phases.run(
            "mesh",
            shards,
            drain("requests to other shards unanswered", |core| {
                core.shard.mesh_requests()
            }),
        ),
        phases.run("lanes", shards, |core| async move {
            let failures = core.shard.close_lanes().await.into_iter();
            failures
                .map(|(id, error)| format!("lane {id}: {error}"))
                .collect()
        }),
        phases.run("catalog", 1, |core| async move {
            let closed = core.shard.close_catalog().await;
            Vec::from_iter(closed.err().map(|error| error.to_string()))
        }),
        phases.run("links", shards, move |core| async move {
            let Some(peers) = &core.peers else {
                return Vec::new();
            };
            // What stays unsent is lost as on any broken link, which the other nodes ride out.
            let give_up = deadline.min(Instant::now() + LINK_FLUSH_MAX);
            core.drain(give_up, |_| peers.unflushed()).await;
            peers.close();
            let left = core.drain(deadline, |_| peers.tasks()).await;
            Vec::from_iter((left > 0).then(|| format!("{left} links to other nodes still open")))
        }),
    ]
}

struct Phases<'a> {
    handle: &'a Handle,
    deadline: Instant,
}

impl Phases<'_> {
    /// Runs `work` on the first `shards` shards, each of which says what it left unfinished.
    fn run<F: Future<Output = Vec<String>> + 'static>(
        &self,
        component: &str,
        shards: usize,
        work: impl FnOnce(Rc<Core>) -> F + Clone + Send + 'static,
    ) -> ComponentReport {
        let began = Instant::now();
        let late = || vec!["not finished by the deadline".to_owned()];
        let results = self.handle.gather(shards, self.deadline, work);
        let unfinished = results.into_iter().enumerate().flat_map(|(shard, left)| {
            let left = left.unwrap_or_else(late).into_iter();
            left.map(move |what| format!("shard {shard}: {what}"))
        });
        ComponentReport {
            component: component.into(),
            unfinished: unfinished.collect(),
            elapsed: began.elapsed(),
        }
    }
}

impl Handle {
    /// Hands over all that this node leads, while its listeners are still open to redirect
    /// clients. It leaves at least half of the time until `deadline` to the rest of the shutdown.
    pub fn stop_replication(&self, deadline: Instant) -> ComponentReport {
        let half = deadline.saturating_duration_since(Instant::now()) / 2;
        let give_up = Instant::now() + half.min(HANDOVER_MAX);
        let (handle, shards) = (self, self.inboxes.len());
        Phases { handle, deadline }.run("replication", shards, move |core| async move {
            core.shard.begin_stopping();
            let left = core
                .drain(give_up, |core| core.shard.handovers_left())
                .await;
            Vec::from_iter((left > 0).then(|| format!("{left} Raft groups not handed over")))
        })
    }
}
