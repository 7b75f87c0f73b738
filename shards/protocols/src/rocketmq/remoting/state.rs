//! What a remoting connection remembers between its requests.

use async_channel::{Receiver, Sender};
use millrace_broker::api::ProducerGroup;

use super::origins::Origins;
use super::questions::Questions;

/// Reached through `Session::state`.
#[derive(Default)]
pub(super) struct State {
    /// The groups whose half messages its client can decide.
    pub producer_groups: Vec<ProducerGroup>,
    /// Tells the task that sends their checks that the groups have changed.
    pub producer_groups_changed: Option<Sender<()>>,
    /// How many of its pulls may wait for as long as they ask.
    pub long_pulls: usize,
    /// Closes when its latest unlock, and all before that, have ended.
    pub unlocking: Option<Receiver<()>>,
    pub origins: Origins,
    pub questions: Questions,
}
