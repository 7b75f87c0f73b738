//! The topic changes that wait for the controller. All that fit are made in one round, whichever
//! connections they came from, so a round's disk writes and messages are shared.
//!
//! - A round has only definitions or only deletions, each for a different topic.
//! - A call is answered for those of its changes that the round took. Its sender asks again for the
//!   rest, and so goes behind the other calls.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, VecDeque};
use std::rc::Rc;
use std::sync::Arc;

use futures_lite::future::yield_now;
use millrace_model::Outcome;
use millrace_replication::Responder;
use millrace_replication::replica::Replica;
use millrace_runtime::pace;
use millrace_state::catalog::{BATCH_PROTOCOL, CatalogEntry, Intended};
use millrace_state::kafka_configs::{self, BATCH_BYTES_MAX};
use millrace_state::topics::{Plan, TopicChange};
use millrace_state::{Catalog, Error, LaneId};

use super::controller::{
    Controller, carry_out, check_logged_in, check_topic_limit, commit_encoded, entry_lengths,
};
use crate::lane::Principal;
use crate::routing::Router;

/// The [`Topic::weight`](millrace_state::Topic::weight) at which a round takes no more from one call. It bounds the reply.
const CALL_WEIGHT_MAX: usize = 3072;
/// The same for all its calls together.
const ROUND_WEIGHT_MAX: usize = 2 * CALL_WEIGHT_MAX;
/// Each answer wakes a task, so the core is given back after this many.
const ANSWERS_MAX: usize = 32;

/// Topics' names, and what to do to them.
pub(super) type Changes = Arc<[(String, TopicChange)]>;
/// The results of some of a call's changes, from its first on.
pub(super) type Plans = Vec<Result<Plan, Error>>;

struct Waiting {
    changes: Changes,
    caller: Principal,
    responder: Responder<Plans>,
}

pub(super) struct Rounds {
    controller: Rc<Controller>,
    /// A connection has one call here at a time.
    waiting: RefCell<VecDeque<Waiting>>,
    is_running: Cell<bool>,
}

impl Rounds {
    pub fn new(controller: &Rc<Controller>) -> Rc<Self> {
        let rounds = Rc::new(Self {
            controller: controller.clone(),
            waiting: RefCell::default(),
            is_running: Cell::new(false),
        });
        controller.router.context.mesh.register(&rounds);
        rounds
    }

    /// The changes are made even if the caller has gone by then.
    pub fn add(self: Rc<Self>, changes: Changes, caller: Principal, responder: Responder<Plans>) {
        if changes.is_empty() {
            return responder.send(Ok(Vec::new()));
        }
        self.waiting.borrow_mut().push_back(Waiting {
            changes,
            caller,
            responder,
        });
        if !self.is_running.replace(true) {
            self.controller
                .router
                .host
                .spawn(Box::pin(self.clone().run()));
        }
    }

    async fn run(self: Rc<Self>) {
        while !self.waiting.borrow().is_empty() {
            let _guard = self.controller.topics_lock.lock().await;
            match self.controller.finish_changes().await {
                Ok(replica) => self.run_round(&replica).await,
                Err(error) => {
                    let answers = self.waiting.take().into_iter();
                    answer(answers.map(|call| (call.responder, Err(error.clone())))).await;
                }
            }
        }
        self.is_running.set(false);
    }

    async fn run_round(&self, replica: &Replica<Catalog>) {
        let mut round = Round::new(replica);
        let (mut taken, mut left) = (Vec::new(), Vec::new());
        let next = || self.waiting.borrow_mut().pop_front();
        while !round.is_full()
            && let Some(call) = next()
        {
            let plans = round.take_from(&self.controller.router, &call).await;
            match plans.is_empty() {
                true => left.push(call),
                false => taken.push((call, plans)),
            }
        }
        for call in left.into_iter().rev() {
            self.waiting.borrow_mut().push_front(call);
        }
        let made = round.make(&self.controller, replica).await;
        for (call, plans) in taken.iter().filter(|_| made.is_ok()) {
            log_changes(call, plans).await;
        }
        let answers = taken
            .into_iter()
            .map(|(call, plans)| (call.responder, conclude(plans, &made)));
        answer(answers).await;
    }
}

/// A call's reply, given what became of its round.
fn conclude(mut plans: Plans, made: &Result<(), Error>) -> Result<Plans, Error> {
    if let Err(error) = made {
        // As the failure of the whole call, it makes the sender look for another leader.
        if error.outcome() == Outcome::NotAccepted {
            return Err(error.clone());
        }
        let has_entry =
            |plan: &&mut Result<Plan, Error>| plan.as_ref().is_ok_and(|it| it.entry.is_some());
        plans
            .iter_mut()
            .filter(has_entry)
            .for_each(|plan| *plan = Err(error.clone()));
    }
    Ok(plans)
}

async fn answer(answers: impl Iterator<Item = (Responder<Plans>, Result<Plans, Error>)>) {
    for (count, (responder, result)) in (1..).zip(answers) {
        responder.send(result);
        match count % ANSWERS_MAX {
            0 => yield_now().await,
            _ => pace().await,
        }
    }
}

async fn log_changes(call: &Waiting, plans: &Plans) {
    for ((name, change), plan) in call.changes.iter().zip(plans) {
        let Ok(Plan {
            entry: Some(_),
            topic,
        }) = plan
        else {
            continue;
        };
        let (partitions, revision, caller) = (topic.partitions.len(), topic.revision, &call.caller);
        let action = match change {
            TopicChange::Define { .. } | TopicChange::Access { .. } => "defined",
            TopicChange::Truncate { .. } => "truncated",
            TopicChange::Delete => "deleted",
        };
        tracing::info!(
            topic = name,
            partitions,
            revision,
            ?caller,
            "topic {action}"
        );
        pace().await;
    }
}

/// The changes of one round, as they are planned.
struct Round {
    /// The replica's term and the catalog's sequence, on which the plans rest.
    base: (u64, u64),
    /// As it will be after the changes so far.
    catalog: Catalog,
    has_batches: bool,
    names: BTreeSet<String>,
    /// Each with its weight.
    intended: Vec<(Intended, usize)>,
    /// Refusals count too, so that a round ends however many come.
    weight: usize,
}

impl Round {
    fn new(replica: &Replica<Catalog>) -> Self {
        let catalog = replica.state().clone();
        Self {
            base: (replica.term(), catalog.sequence()),
            has_batches: catalog.cluster().protocol() >= BATCH_PROTOCOL,
            catalog,
            names: BTreeSet::new(),
            intended: Vec::new(),
            weight: 0,
        }
    }

    fn is_full(&self) -> bool {
        self.weight >= ROUND_WEIGHT_MAX || !(self.has_batches || self.intended.is_empty())
    }

    fn deletes(&self) -> bool {
        matches!(self.intended.first(), Some((Intended::Delete(_), _)))
    }

    /// Plans the call's changes up to the first that does not fit. An empty round takes any.
    async fn take_from(&mut self, router: &Router, call: &Waiting) -> Plans {
        let (mut plans, weight_max) = (Vec::new(), self.weight + CALL_WEIGHT_MAX);
        for (name, change) in call.changes.iter() {
            pace().await;
            let is_alike =
                self.intended.is_empty() || self.deletes() == (*change == TopicChange::Delete);
            if self.is_full() || self.weight >= weight_max || !is_alike || self.names.contains(name)
            {
                self.weight += 1;
                break;
            }
            let plan = self.plan(router, &call.caller, name, change);
            let weight = plan.as_ref().map_or(1, |plan| plan.topic.weight());
            self.weight += weight;
            pace().await;
            plans.push(plan.and_then(|plan| self.add(&plan, weight).map(|()| plan)));
        }
        plans
    }

    fn plan(
        &self,
        router: &Router,
        caller: &Principal,
        name: &str,
        change: &TopicChange,
    ) -> Result<Plan, Error> {
        self.catalog.lanes().next().ok_or(Error::NotReady)?;
        check_logged_in(router, caller)?;
        let plan = plan_topic(router, &self.catalog, name, change);
        let plan = plan.inspect_err(|error| router.context.limits.note_error(error))?;
        if let Some(entry) = &plan.entry {
            check_topic_limit(router, &self.catalog, entry)?;
            self.catalog.cluster().check_protocol(entry.protocol())?;
            let shares = &router.service::<Controller>().shares;
            let user = caller.name.as_deref();
            shares.admit(&router.context, &self.catalog, user, &plan.topic)?;
        }
        Ok(plan)
    }

    fn add(&mut self, plan: &Plan, weight: usize) -> Result<(), Error> {
        let Some(intended) = plan.intended() else {
            return Ok(());
        };
        for entry in [
            CatalogEntry::Intend(vec![intended.clone()]),
            CatalogEntry::Confirm,
        ] {
            self.catalog.apply(entry).map_err(Error::failed)?;
        }
        self.names.insert(plan.topic.name.clone());
        self.intended.push((intended, weight));
        Ok(())
    }

    async fn encode(&self) -> Vec<Vec<u8>> {
        let (mut entries, mut rest) = (Vec::new(), self.intended.iter());
        for length in entry_lengths(self.intended.iter().map(|(_, weight)| *weight)) {
            pace().await;
            let changes = Vec::from_iter(rest.by_ref().take(length).map(|(it, _)| it.clone()));
            let entry = match (self.has_batches, &changes[0]) {
                (true, _) => CatalogEntry::Intend(changes),
                (false, Intended::Define(topic)) => CatalogEntry::Define(topic.definition.clone()),
                (false, Intended::Delete(name)) => CatalogEntry::Delete { name: name.clone() },
            };
            entries.push(entry.encode());
        }
        pace().await;
        entries
    }

    async fn make(self, controller: &Controller, replica: &Replica<Catalog>) -> Result<(), Error> {
        let (entries, deletes) = (self.encode().await, self.deletes());
        // Planning gave way, so another leader or a forced recovery may have come between.
        controller.settled().await?;
        if (replica.term(), replica.state().sequence()) != self.base {
            return Err(Error::not_leader(LaneId::CATALOG));
        }
        drop(self);
        if entries.is_empty() {
            return Ok(());
        }
        commit_encoded(replica, entries).await?;
        if deletes {
            // Clients that the deletions interrupt must then find the topics gone.
            controller.await_propagation().await;
        }
        let carried_out = carry_out(&controller.router, replica).await;
        controller.changed.raise();
        // A committed intent is carried out sooner or later, so no failure is a clean refusal now.
        carried_out.map_err(Error::with_unknown_outcome)?;
        controller.await_propagation().await;
        Ok(())
    }
}

/// Checks a topic change against `catalog` and this node's limits.
pub fn plan_topic(
    router: &Router,
    catalog: &Catalog,
    name: &str,
    change: &TopicChange,
) -> Result<Plan, Error> {
    let plan = catalog.plan(name, change, router.options.partitions_max)?;
    let (asked, most) = (
        plan.topic.settings.batch_bytes_max,
        router.options.topic_frame_bytes(),
    );
    let had = (catalog.topic(name).ok()).and_then(|old| old.settings.batch_bytes_max);
    if asked != had && asked.is_some_and(|bytes| bytes > most) {
        return Err(Error::InvalidSetting {
            setting: BATCH_BYTES_MAX.into(),
            reason: format!(
                "the most is {most}: a record has at most 16 MiB, and less if \
                     broker.max_record_size is set or broker.memory is small"
            ),
        });
    }
    // An older node would refuse what the others store.
    if asked != had && asked.is_some_and(|bytes| bytes > router.options.record_frame_bytes()) {
        catalog.cluster().check_protocol(kafka_configs::PROTOCOL)?;
    }
    Ok(plan)
}
