//! Which producer groups have checks due, for producers that are connected all day.
//!
//! A shard asks each lane once for all of them, so a waiting producer costs nothing.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use millrace_replication::Responder;
use millrace_replication::cluster::Op;
use millrace_runtime::{Signal, pace};
use millrace_state::LaneId;
use serde::{Deserialize, Serialize};

use super::store::HalfStore;
use crate::lane::Feature;
use crate::routing::{LaneCall, Router, Routing};

const PAUSE: Duration = Duration::from_millis(500);
/// How many of a lane's groups one call looks at.
const PAGE_MAX: usize = 256;

/// Looks at the stored groups that come after one, or at the first.
#[derive(Clone, Serialize, Deserialize)]
pub struct ListDue {
    after: Option<Arc<str>>,
}

#[derive(Serialize, Deserialize)]
pub struct DuePage {
    groups: Vec<Arc<str>>,
    /// The last one looked at, if there may be more.
    last: Option<Arc<str>>,
}

impl LaneCall for ListDue {
    const OP: Op = Op(185);
    type Feature = HalfStore;
    type Reply = DuePage;

    fn serve(self, store: &Rc<HalfStore>, responder: Responder<DuePage>) {
        let (lane, mut groups, mut last) = (store.lane(), Vec::new(), self.after);
        let (proposed, now_ms) = (lane.proposed_state(), lane.clock.stamp_ms());
        for _ in 0..PAGE_MAX {
            let Some((group, check_ms)) = proposed.held().halves.group_after(last.take()) else {
                break;
            };
            groups.extend((check_ms <= now_ms).then(|| group.clone()));
            last = Some(group);
        }
        drop(proposed);
        responder.send(Ok(DuePage { groups, last }));
    }
}

#[derive(Default)]
struct Waiter {
    /// Which of its groups has checks.
    due: Cell<usize>,
    woken: Signal,
}

/// By stored group and ticket, each with the group's place in its waiter's list.
type Waiters = BTreeMap<(Arc<str>, u64), (Rc<Waiter>, usize)>;

/// One for each shard. Connections bound it, each with a limit on its groups.
#[derive(Default)]
pub struct DueGroups {
    waiters: RefCell<Waiters>,
    next_ticket: Cell<u64>,
    /// The lanes that a task is asking.
    watched: RefCell<BTreeSet<LaneId>>,
    is_running: Cell<bool>,
}

struct Registration<'a> {
    table: &'a DueGroups,
    groups: &'a [Arc<str>],
    ticket: u64,
}

impl Drop for Registration<'_> {
    fn drop(&mut self) {
        let mut waiters = self.table.waiters.borrow_mut();
        for group in self.groups {
            waiters.remove(&(group.clone(), self.ticket));
        }
    }
}

impl DueGroups {
    /// The place in `groups` of one that has checks due. Of its waiters, the oldest is told.
    pub async fn wait(self: &Rc<Self>, router: &Rc<Router>, groups: &[Arc<str>]) -> usize {
        let waiter = Rc::new(Waiter::default());
        let ticket = self.next_ticket.replace(self.next_ticket.get() + 1);
        let _registration = Registration {
            table: self,
            groups,
            ticket,
        };
        let rows = groups.iter().enumerate();
        (self.waiters.borrow_mut())
            .extend(rows.map(|(at, group)| ((group.clone(), ticket), (waiter.clone(), at))));
        if !self.is_running.replace(true) {
            (router.host).spawn(Box::pin(self.clone().run(router.clone())));
        }
        waiter.woken.take().await;
        waiter.due.get()
    }

    async fn run(self: Rc<Self>, router: Rc<Router>) {
        while !self.waiters.borrow().is_empty() && !router.context.is_stopping.get() {
            for lane in Vec::from_iter(router.catalog().lanes()) {
                // Each has its own task, so a lane whose leader does not answer delays no other.
                if self.watched.borrow_mut().insert(lane) {
                    (router.host).spawn(Box::pin(self.clone().ask(router.clone(), lane)));
                }
            }
            router.host.sleep(PAUSE).await;
        }
        self.is_running.set(false);
    }

    async fn ask(self: Rc<Self>, router: Rc<Router>, lane: LaneId) {
        let mut next = Some(ListDue { after: None });
        while let Some(call) = next.take()
            && let Ok(page) = router.send_once(lane, call, Routing::Forward).await
        {
            page.groups.into_iter().for_each(|group| self.wake(group));
            next = page.last.map(|last| ListDue { after: Some(last) });
            pace().await;
        }
        self.watched.borrow_mut().remove(&lane);
    }

    fn wake(&self, group: Arc<str>) {
        let waiters = self.waiters.borrow();
        let mut oldest_first = waiters.range((group.clone(), 0)..=(group, u64::MAX));
        if let Some((_, (waiter, at))) = oldest_first.next() {
            waiter.due.set(*at);
            waiter.woken.raise();
        }
    }
}
