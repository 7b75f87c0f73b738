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

use millrace_runtime::join_all;
use millrace_state::Error;
use millrace_state::settings::Durability;

use crate::cluster::Call;
use crate::{Answer, Lane, Responder, Shard};

pub(crate) use directory::{GroupNames, LiveGroupOn};
pub use directory::{GroupView, MemberView};
pub(crate) use filters::StartReading;
pub(crate) use heartbeats::Heartbeats;
pub(crate) use kafka::KafkaGroups;
pub use lag::Position;
pub(crate) use lag::Survey;
pub(crate) use limits::IdleGroups;
pub use members::{Claim, MemberStatus};
pub(crate) use offsets::CommittedOffset;

impl Shard {
    /// Starts the tasks that look after groups. They end when the shard is dropped.
    pub(crate) fn watch_groups(self: &Rc<Self>) {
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
    pub(crate) async fn on_every_lane<T: Send + 'static>(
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

    /// Has the leader of every lane serve `call`, wherever it is.
    pub(crate) async fn ask_every_lane<C: Call>(
        self: &Rc<Self>,
        call: C,
    ) -> Result<Vec<C::Reply>, Error> {
        let catalog = self.current_catalog().await?;
        let asked = catalog.lanes().map(|lane| self.ask(lane, call.clone()));
        join_all(asked).await.into_iter().collect()
    }
}

impl Lane {
    pub(crate) fn step<T: Send + 'static>(
        &self,
        responder: Responder<T>,
        step: impl FnOnce() -> Result<T, Error>,
    ) {
        match self.check_running() {
            Ok(()) => self.reply_when(Durability::Replicated, responder, step()),
            Err(error) => responder.send(Err(error)),
        }
    }
}
