//! The features of one lane. Each is a struct that owns its state, and is found by its type.

use std::any::{Any, TypeId};
use std::rc::Rc;

use millrace_replication::Responder;
use millrace_replication::replica::Stage;
use millrace_runtime::run_or_spawn;
use millrace_state::Error;

use super::handle::Lane;

/// State that lives as long as one replica of a lane.
pub trait Feature: 'static {
    fn lane(&self) -> &Lane;
}

impl Feature for Lane {
    fn lane(&self) -> &Lane {
        self
    }
}

/// One of each type, the lane itself among them.
pub struct Features(Vec<(TypeId, Rc<dyn Any>)>);

impl Features {
    pub fn new(lane: Rc<Lane>) -> Self {
        Self(vec![(TypeId::of::<Lane>(), lane)])
    }

    pub fn add<F: Feature>(&mut self, feature: Rc<F>) {
        let id = TypeId::of::<F>();
        assert!(
            self.0.iter().all(|(other, _)| *other != id),
            "a lane has one feature of each type"
        );
        self.0.push((id, feature));
    }

    pub fn get<F: Feature>(&self) -> Rc<F> {
        let found = self.0.iter().find(|(id, _)| *id == TypeId::of::<F>());
        let found = found.and_then(|(_, feature)| feature.clone().downcast().ok());
        found.expect("every feature is added when its lane opens")
    }
}

/// Answers with what `work` gives, once all that the lane had proposed by then is replicated and
/// it has proved that it still leads.
pub fn answer_confirmed<F: Feature, T: Send + 'static>(
    feature: &Rc<F>,
    responder: Responder<T>,
    work: impl AsyncFnOnce(&F) -> Result<T, Error> + 'static,
) {
    answer_copied(feature, 1, responder, work);
}

/// As [`answer_confirmed`], but a success also waits until it is on `copies` disks.
pub fn answer_copied<F: Feature, T: Send + 'static>(
    feature: &Rc<F>,
    copies: usize,
    responder: Responder<T>,
    work: impl AsyncFnOnce(&F) -> Result<T, Error> + 'static,
) {
    let own = feature.clone();
    run_or_spawn(&*feature.lane().host, async move {
        let result = work(&own).await;
        let copies = if result.is_ok() { copies } else { 1 };
        own.lane()
            .replica
            .reply_when(Stage::Copied(copies), responder, result);
    });
}
