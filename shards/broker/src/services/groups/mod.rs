//! Consumer groups, on the lanes that coordinate them.
//!
//! ```text
//! offsets     commits, for the groups of every protocol
//! kafka       the members and rebalances of Kafka groups
//! directory   the one namespace that those groups share
//! members     the requests of Wire v2 members ...
//! heartbeats  ... and their timeouts
//! filters     the one filter that those members read through
//! lag         how far groups are behind
//! limits      room for new groups and commits
//! ```
//!
//! Every request is one step on the group's lane: it is checked against the entries in flight and
//! proposed with no await between. Its answer, a refusal or a read too, waits until all that it
//! rests on is replicated. None of them needs room for records, so all work on a full disk.

mod directory;
mod filters;
mod heartbeats;
mod kafka;
mod lag;
mod limits;
mod members;
mod offsets;

use std::rc::Rc;

use millrace_replication::Answer;
use millrace_state::Error;

use crate::lane::Lane;
use crate::routing::{Handler, Router};

pub use directory::{GroupNames, LiveGroupOn};
pub use directory::{GroupView, MemberView};
pub use filters::StartReading;
pub use heartbeats::Heartbeats;
pub use kafka::KafkaGroups;
pub use lag::Position;
pub use lag::Survey;
pub use limits::IdleGroups;
pub use members::{Claim, MemberStatus};
pub use offsets::CommittedOffset;

impl Router {
    /// Starts the tasks that look after groups. They end when the shard is dropped.
    pub fn watch_groups(self: &Rc<Self>) {
        let (shard, host) = (Rc::downgrade(self), &self.host);
        let timeout = self.options.group_session_timeout;
        host.spawn(Box::pin(heartbeats::run(
            shard.clone(),
            host.clone(),
            timeout,
        )));
        host.spawn(Box::pin(lag::run(shard, host.clone())));
    }

    /// Runs `step` on the lane that coordinates `group`, and gives it the group's name.
    pub fn on_group<T: Send + 'static>(
        self: &Rc<Self>,
        group: &str,
        step: impl FnOnce(&Rc<Lane>, &str) -> Result<T, Error> + Send + 'static,
    ) -> Answer<T> {
        let (lane, group) = (self.catalog().coordinator(group), group.to_owned());
        self.on_lane(lane, move |lane, responder| {
            lane.step(responder, || step(lane, &group));
        })
    }

    /// Runs `step` on every lane, and gives their answers in the lanes' order. Those that this node
    /// does not lead refuse.
    pub async fn on_every_lane<T: Send + 'static>(
        self: &Rc<Self>,
        step: impl FnOnce(&Rc<Lane>) -> Result<T, Error> + Clone + Send + 'static,
    ) -> Vec<Result<T, Error>> {
        let ask = |lane| {
            let step = step.clone();
            self.on_lane(lane, |lane, responder| lane.step(responder, || step(lane)))
        };
        let asked: Vec<Answer<T>> = self.catalog().lanes().map(ask).collect();
        let mut answers = Vec::new();
        for answer in asked {
            answers.push(answer.await);
        }
        answers
    }
}

pub fn calls() -> Vec<Handler> {
    vec![
        Handler::of::<GroupNames>(),
        Handler::of::<LiveGroupOn>(),
        Handler::of::<CommittedOffset>(),
        Handler::of::<StartReading>(),
    ]
}
