//! What every link needs of its own node and shard.

use std::cell::{OnceCell, RefCell};
use std::rc::{Rc, Weak};
use std::time::Duration;

use futures_lite::future::or;
use millrace_runtime::{Broadcast, Host};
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
    pub faults: Faults,
    credentials: RefCell<Rc<Credentials>>,
    credentials_changed: Broadcast,
    shard: OnceCell<(Weak<Context>, Weak<dyn Inbox>)>,
}

impl Endpoint {
    pub fn new(host: Rc<dyn Host>, node: NodeId, credentials: Credentials) -> Self {
        Self {
            host,
            node,
            credentials: RefCell::new(Rc::new(credentials)),
            credentials_changed: Broadcast::default(),
            faults: Faults::default(),
            shard: OnceCell::new(),
        }
    }

    pub fn attach(&self, context: &Rc<Context>, inbox: Weak<dyn Inbox>) {
        self.shard.get_or_init(|| (Rc::downgrade(context), inbox));
    }

    pub fn credentials(&self) -> Rc<Credentials> {
        self.credentials.borrow().clone()
    }

    pub fn set_credentials(&self, credentials: Credentials) {
        self.credentials.replace(Rc::new(credentials));
        self.credentials_changed.raise();
    }

    /// Waits until `used` have been replaced, and gives their successors.
    pub async fn credentials_after(&self, used: &Rc<Credentials>) -> Rc<Credentials> {
        if Rc::ptr_eq(used, &self.credentials()) {
            self.credentials_changed.wait_for_next().await;
        }
        self.credentials()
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
