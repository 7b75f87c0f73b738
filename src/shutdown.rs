//! The components that have started. They are stopped newest first, both after a failed start and
//! at the shutdown of a running broker.

use std::sync::Arc;
use std::time::Instant;

use millrace_shards::{Handle, Node, Security, Store};

use crate::http;
use crate::report::{ComponentReport, ShutdownReport};
use crate::rotation::Rotation;
use crate::status::Status;

/// Something that was started, and must be stopped.
pub(crate) enum Component {
    Security(Security),
    /// The bound sockets. Their users own and close them; this makes the report say so.
    Listeners,
    Http(http::Server),
    Store(Store),
    Shards(Node, Arc<Status>),
    /// The node takes part in its Raft groups, and may lead some.
    Replication(Handle, Arc<Status>),
    Rotation(Rotation),
}

#[derive(Default)]
pub(crate) struct ShutdownStack {
    steps: Vec<Component>,
}

impl ShutdownStack {
    pub fn push(&mut self, step: Component) {
        self.steps.push(step);
    }

    pub fn security(&self) -> Option<&Security> {
        self.steps.iter().find_map(|step| match step {
            Component::Security(security) => Some(security),
            _ => None,
        })
    }

    /// Returns by `deadline`, and leaves the stack empty.
    pub fn stop_all(&mut self, deadline: Instant) -> ShutdownReport {
        let began = Instant::now();
        let mut components: Vec<ComponentReport> = Vec::new();
        while let Some(step) = self.steps.pop() {
            let step_began = Instant::now();
            let shards_may_run = components.iter().any(|c| !c.unfinished.is_empty());
            let (component, unfinished) = match step {
                Component::Replication(shards, status) => {
                    status.set_stopping();
                    components.push(convert(shards.stop_replication(deadline)));
                    continue;
                }
                Component::Rotation(rotation) => {
                    drop(rotation);
                    continue;
                }
                Component::Shards(node, status) => {
                    status.set_stopping();
                    components.extend(node.shutdown(deadline).into_iter().map(convert));
                    continue;
                }
                Component::Security(security) => {
                    components.push(convert(security.stop(deadline)));
                    continue;
                }
                Component::Store(store) if shards_may_run => {
                    // Unlocking would let a second broker in beside a shard that still writes.
                    std::mem::forget(store);
                    ("store", Some("stays locked until the process exits"))
                }
                Component::Store(store) => {
                    drop(store);
                    ("store", None)
                }
                Component::Http(server) => {
                    drop(server);
                    ("http", None)
                }
                Component::Listeners => ("listeners", None),
            };
            components.push(ComponentReport {
                component: component.into(),
                elapsed: step_began.elapsed(),
                unfinished: unfinished.into_iter().map(String::from).collect(),
            });
        }
        ShutdownReport {
            components,
            elapsed: began.elapsed(),
            deadline_exhausted: Instant::now() > deadline,
        }
    }
}

fn convert(report: millrace_shards::ComponentReport) -> ComponentReport {
    ComponentReport {
        component: report.component,
        elapsed: report.elapsed,
        unfinished: report.unfinished,
    }
}
