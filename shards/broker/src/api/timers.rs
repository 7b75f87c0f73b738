//! Timers. A [`Publish`](super::Publish) schedules them.

use std::rc::Rc;

use millrace_model::acl::AclOperation;
use millrace_state::Error;

use super::access::{Access, Need};
use super::handles::{TopicHandle, Write};
use super::request::Request;
use super::scope::Scope;
use crate::services::timers::Recall;

/// Withdraws a timer. True means that it never fires, and is also the answer to a repeat.
/// False means that it has fired. If the lane no longer knows which, it fails.
pub struct RecallTimer {
    pub topic: TopicHandle<Write>,
    pub partition: i64,
    pub due_ms: i64,
    pub id: u64,
}

impl Request for RecallTimer {
    const ACCESS: Access = Access::needs(&[Need::some_topic(AclOperation::Write)]);
    type Reply = bool;
    type Error = Error;

    async fn run(self, scope: &Rc<Scope>) -> Result<bool, Error> {
        let place = self.topic.partition(self.partition)?;
        let recall = Recall {
            timer: (place.id, self.id),
            due_ms: self.due_ms,
        };
        let recalled = scope.router.ask(place.lane, recall).await;
        recalled.map_err(|error| self.topic.explain(scope, error))
    }
}
