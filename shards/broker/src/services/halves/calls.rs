//! What a shard asks of a lane's half messages.

use std::rc::Rc;
use std::sync::Arc;

use millrace_replication::Responder;
use millrace_replication::cluster::Op;
use millrace_replication::inflate::steps;
use millrace_state::PartitionId;
use millrace_state::held::{HalfDecision, HeldId};
use serde::{Deserialize, Serialize};

use super::due::ListDue;
use super::owner::HalfAccess;
use super::store::{DueCheck, HalfStore, ListedHalf, NewHalf};
use crate::lane::{Feature, answer_confirmed, answer_copied};
use crate::routing::{Handler, LaneCall};

/// The half messages in one page of a listing.
pub const PAGE_MAX: usize = 1000;

pub fn calls() -> Vec<Handler> {
    vec![
        Handler::of::<Prepare>(),
        Handler::of::<Settle>(),
        Handler::of::<SettleOwn>(),
        Handler::of::<TakeChecks>(),
        Handler::of::<List>(),
        Handler::of::<ListDue>(),
    ]
}

/// Stores a half message. A repeat of its id changes nothing, and fails if it has another owner. A leader
/// of protocol 2 or older does not check that.
#[derive(Clone, Serialize, Deserialize)]
pub struct Prepare {
    pub partition: PartitionId,
    pub new: Arc<NewHalf>,
}

impl LaneCall for Prepare {
    const OP: Op = Op(23);
    type Feature = HalfStore;
    type Reply = ();

    fn serve(self, store: &Rc<HalfStore>, responder: Responder<()>) {
        let copies = self.new.copies_min.into();
        answer_copied(store, copies, responder, async move |store| {
            let lane = store.lane();
            while lane.replica.has_backpressure() && lane.replica.has_unapplied() {
                lane.caught_up().await?;
            }
            let batch = store.copy_with_room(&self.new.batch).await?;
            store.prepare(self.partition, &self.new, batch)
        });
    }
}

/// Commits anybody's half message, or rolls it back. A repeat gets the same answer, and the opposite fails.
#[derive(Clone, Serialize, Deserialize)]
pub struct Settle {
    pub id: HeldId,
    pub commits: bool,
    /// The topic's `min_in_sync_replicas`.
    pub copies_min: u16,
}

impl LaneCall for Settle {
    const OP: Op = Op(24);
    type Feature = HalfStore;
    type Reply = HalfDecision;

    fn serve(self, store: &Rc<HalfStore>, responder: Responder<HalfDecision>) {
        let (settle, access) = (self, HalfAccess::All);
        SettleOwn { settle, access }.serve(store, responder);
    }
}

/// [`Settle`], if the half message is open to `access`.
#[derive(Clone, Serialize, Deserialize)]
pub struct SettleOwn {
    pub settle: Settle,
    pub access: HalfAccess,
}

impl LaneCall for SettleOwn {
    const OP: Op = Op(104);
    type Feature = HalfStore;
    type Reply = HalfDecision;

    fn serve(self, store: &Rc<HalfStore>, responder: Responder<HalfDecision>) {
        let Self { settle, access } = self;
        // A rollback stores no record, so it needs only a majority.
        let copies = usize::from(if settle.commits { settle.copies_min } else { 1 });
        answer_copied(store, copies, responder, async move |store| {
            store
                .settle(settle.id, settle.commits, copies, &access)
                .await
        });
    }
}

/// Hands out the checks that are due to a group, which is named in its stored form.
#[derive(Clone, Serialize, Deserialize)]
pub struct TakeChecks {
    pub group: Arc<str>,
}

#[derive(Serialize, Deserialize)]
pub struct TakenChecks {
    pub due: Vec<DueCheck>,
    /// If none was due, how far away the next is.
    pub next_in_ms: Option<i64>,
}

impl LaneCall for TakeChecks {
    const OP: Op = Op(25);
    type Feature = HalfStore;
    type Reply = TakenChecks;

    fn serve(self, store: &Rc<HalfStore>, responder: Responder<TakenChecks>) {
        let lane = store.lane();
        let next = lane
            .proposed_state()
            .held()
            .halves
            .upcoming_checks(&self.group)
            .next();
        match next.map(|(at_ms, _)| at_ms - lane.clock.stamp_ms()) {
            Some(..=0) => answer_confirmed(store, responder, async move |store| {
                let due = store.take_checks(&self.group).await?;
                Ok(TakenChecks {
                    due,
                    next_in_ms: None,
                })
            }),
            next_in_ms => responder.send(Ok(TakenChecks {
                due: Vec::new(),
                next_in_ms,
            })),
        }
    }
}

/// Lists everybody's undecided half messages from `first` on: a page, and the first of the next.
#[derive(Clone, Serialize, Deserialize)]
pub struct List {
    pub first: HeldId,
    /// In its stored form.
    pub group: Option<Arc<str>>,
    pub only_parked: bool,
}

impl LaneCall for List {
    const OP: Op = Op(26);
    type Feature = HalfStore;
    type Reply = Vec<ListedHalf>;

    fn serve(self, store: &Rc<HalfStore>, responder: Responder<Vec<ListedHalf>>) {
        answer_confirmed(store, responder, async move |store| {
            let (halves, mut listed) = (
                store.lane().proposed_state().held().halves.clone(),
                Vec::new(),
            );
            let (now_ms, mut steps) = (store.lane().clock.stamp_ms(), steps());
            for (id, half) in halves.starting_at(self.first) {
                if self.group.as_ref().is_none_or(|group| *group == half.group)
                    && (!self.only_parked || half.is_parked(now_ms))
                {
                    listed.extend(store.describe(id));
                }
                if listed.len() > PAGE_MAX {
                    break;
                }
                steps.count(0).await;
            }
            Ok(listed)
        });
    }
}
