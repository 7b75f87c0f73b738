//! What every link needs of its own node and shard.

use std::cell::OnceCell;
use std::rc::{Rc, Weak};
use std::time::Duration;

use futures_lite::future::or;
use millrace_runtime::Host;
use millrace_state::NodeId;

use super::credentials::Credentials;
use super::fault::{Fault, Faults};
use crate::node::{Channel, Context, Inbox};

/// How long one step of a connection may take, and its name in the log.
pub(super) struct Timeout {
    step: &'static str,
    limit: Duration,
}

impl Timeout {
    pub const fn seconds(seconds: u64, step: &'static str) -> Self {
        let limit = Duration::from_secs(seconds);
        Self { step, limit }
    }
}

pub(super) struct Endpoint {
    pub host: Rc<dyn Host>,
    pub node: NodeId,
    pub credentials: Credentials,
    pub faults: Faults,
    shard: OnceCell<(Weak<Context>, Weak<dyn Inbox>)>,
}

impl Endpoint {
    pub fn new(host: Rc<dyn Host>, node: NodeId, credentials: Credentials) -> Self {
        Self {
            host,
            node,
            credentials,
            faults: Faults::default(),
            shard: OnceCell::new(),
        }
    }

    pub fn attach(&self, context: &Rc<Context>, inbox: Weak<dyn Inbox>) {
        self.shard.get_or_init(|| (Rc::downgrade(context), inbox));
    }

    pub fn context(&self) -> Option<Rc<Context>> {
        self.shard.get()?.0.upgrade()
    }

    pub fn inbox(&self) -> Option<Rc<dyn Inbox>> {
        self.shard.get()?.1.upgrade()
    }

    pub async fn within<T>(
        &self,
        Timeout { step, limit }: Timeout,
        work: impl Future<Output = Result<T, Fault>>,
    ) -> Result<T, Fault> {
        let late = async {
            self.host.sleep(limit).await;
            Err(Fault::TimedOut { step, limit })
        };
        or(work, late).await
    }

    pub fn tell_lost(&self, node: Option<NodeId>, channel: Channel) {
        if let (Some(inbox), Some(node)) = (self.inbox(), node) {
            inbox.link_lost(node, channel);
        }
    }
}
