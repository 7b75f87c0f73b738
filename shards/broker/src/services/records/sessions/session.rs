//! One fetch session on its shard: its table, and its watches on the lanes.
//!
//! - A lane gives each change once, so every answer is taken, even one to a wait that was cancelled.
//! - If a lane fails, for whatever reason, all its rows are read the ordinary way.

use std::future::{Future, poll_fn};
use std::pin::Pin;
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use futures_lite::future::or;
use millrace_replication::Answer;
use millrace_runtime::{Permit, pace, run_or_spawn};
use millrace_state::{Error, LaneId};

use super::super::wait::Cancel;
use super::table::Table;
use super::watch::{Bounds, CALL_ROWS_MAX, Ready, TakeReady, Unwatch};
use crate::lane::{Isolation, Ticket, Watched};
use crate::routing::{Router, Routing};

pub struct Session {
    pub table: Table,
    /// Covers the table and the watches.
    pub(super) permit: Permit,
    /// One of the shard's count of sessions.
    _counted: Permit,
    router: Rc<Router>,
    ticket: Ticket,
    links: Vec<Link>,
}

/// The session's business with one lane.
struct Link {
    lane: LaneId,
    /// Whether the lane has a ready set for it.
    has_set: bool,
    /// Whether that set may hold more than the last answer gave.
    has_more: bool,
    /// For the next call.
    unsent: Vec<(Watched, Bounds)>,
    answer: Option<Answer<Ready>>,
}

impl Link {
    fn is_in_use(&self) -> bool {
        self.has_set || !self.unsent.is_empty()
    }

    fn ask(&mut self, router: &Router, ticket: Ticket, timeout: Duration) {
        assert!(
            self.answer.is_none(),
            "a lane's last answer is taken before it is asked again"
        );
        let watches = match self.unsent.len().checked_sub(CALL_ROWS_MAX) {
            Some(rest @ 1..) => self.unsent.split_off(rest),
            _ => std::mem::take(&mut self.unsent),
        };
        let is_first = !std::mem::replace(&mut self.has_set, true);
        let call = TakeReady {
            ticket,
            is_first,
            watches,
            timeout,
        };
        self.answer = Some(router.send_once(self.lane, call, Routing::Redirect));
    }
}

impl Session {
    pub(super) fn new(router: &Rc<Router>, table: Table, permit: Permit, counted: Permit) -> Self {
        Self {
            table,
            permit,
            _counted: counted,
            router: router.clone(),
            ticket: router.ticket(),
            links: Vec::new(),
        }
    }

    /// The lanes that watch for it.
    pub fn lanes(&self) -> impl Iterator<Item = LaneId> {
        self.links
            .iter()
            .filter(|link| link.is_in_use())
            .map(|link| link.lane)
    }

    /// See [`Table::sort`]. The lanes learn of the new watches with their next call.
    pub async fn sort(&mut self, isolation: Isolation, holds_back: bool) {
        let links = &mut self.links;
        let sorted = self
            .table
            .sort(isolation, holds_back, |place, row, bounds| {
                let at = links.iter().position(|link| link.lane == place.lane);
                let at = at.unwrap_or_else(|| {
                    links.push(Link {
                        lane: place.lane,
                        has_set: false,
                        has_more: false,
                        unsent: Vec::new(),
                        answer: None,
                    });
                    links.len() - 1
                });
                links[at].unsent.push(((place.id, row), bounds));
            });
        sorted.await;
    }

    /// Waits for the calls that are under way, none of which is parked. Says whether there were any.
    pub async fn take_answers(&mut self, isolation: Isolation) -> bool {
        let mut has_taken = false;
        for at in 0..self.links.len() {
            if let Some(answer) = self.links[at].answer.take() {
                self.note(at, answer.await, isolation).await;
                has_taken = true;
            }
        }
        has_taken
    }

    async fn note(&mut self, at: usize, answer: Result<Ready, Error>, isolation: Isolation) {
        let link = &mut self.links[at];
        let Ok(ready) = answer else {
            (link.has_set, link.has_more, link.unsent) = (false, false, Vec::new());
            return self.table.distrust(Some(link.lane)).await;
        };
        link.has_more = ready.len() == CALL_ROWS_MAX;
        for (watched, bounds) in ready {
            self.table.note_ready(watched, bounds, isolation);
        }
    }

    /// Sends every new watch, and queues every row that had changed before this call.
    pub async fn collect(&mut self, isolation: Isolation) {
        self.links
            .iter_mut()
            .for_each(|link| link.has_more = link.has_set);
        let is_due = |link: &Link| link.has_more || !link.unsent.is_empty();
        loop {
            for link in self.links.iter_mut().filter(|link| is_due(link)) {
                link.ask(&self.router, self.ticket, Duration::ZERO);
            }
            self.take_answers(isolation).await;
            if !self.links.iter().any(is_due) {
                return;
            }
            pace().await;
        }
    }

    /// Returns once a row has changed, after `timeout`, or when `interrupted` resolves. It may
    /// return sooner.
    pub async fn wait(
        &mut self,
        isolation: Isolation,
        timeout: Duration,
        interrupted: impl Future<Output = ()>,
    ) {
        if self.take_answers(isolation).await && !self.table.queue().is_empty() {
            return;
        }
        if self
            .links
            .iter()
            .any(|link| link.unsent.len() > CALL_ROWS_MAX)
        {
            return self.collect(isolation).await;
        }
        if self.lanes().next().is_none() {
            return or(interrupted, self.router.host.sleep(timeout)).await;
        }
        for link in self.links.iter_mut().filter(|link| link.is_in_use()) {
            link.ask(&self.router, self.ticket, timeout);
        }
        let first = poll_fn(|cx| {
            for (at, link) in self.links.iter_mut().enumerate() {
                if let Some(answer) = &mut link.answer
                    && let Poll::Ready(answer) = Pin::new(answer).poll(cx)
                {
                    link.answer = None;
                    return Poll::Ready(Some((at, answer)));
                }
            }
            Poll::Pending
        });
        let none = async {
            interrupted.await;
            None
        };
        if let Some((at, answer)) = or(first, none).await {
            self.note(at, answer, isolation).await;
            // It answered at the first change. Here the rest of that flush is one function call away.
            let link = &mut self.links[at];
            if link.has_set && self.router.owner(link.lane) == self.router.index {
                link.ask(&self.router, self.ticket, Duration::ZERO);
            }
        }
        // The answers of other shards are left for the next call, so that no reply waits for them.
        for at in 0..self.links.len() {
            let link = &mut self.links[at];
            if link
                .answer
                .as_ref()
                .is_some_and(|answer| !answer.is_ready())
            {
                self.router
                    .send_once(link.lane, Cancel(self.ticket), Routing::Redirect);
            }
            if let Some(answer) = link.answer.take_if(|answer| answer.is_ready()) {
                self.note(at, answer.await, isolation).await;
            }
        }
    }

    /// Gives up the watches, and keeps what the client has said.
    pub fn into_table(mut self) -> Table {
        self.unwatch();
        self.table.forget_checks();
        std::mem::take(&mut self.table)
    }

    fn unwatch(&mut self) {
        let mut watched = self.table.watched_by_lane();
        for Link { lane, .. } in std::mem::take(&mut self.links) {
            let watches = watched.remove(&lane).unwrap_or_default();
            let (router, ticket) = (self.router.clone(), self.ticket);
            run_or_spawn(&*self.router.host, async move {
                // One call even if there are none, to end the set.
                for some in watches
                    .chunks(CALL_ROWS_MAX)
                    .chain(watches.is_empty().then_some(&[][..]))
                {
                    let call = Unwatch {
                        ticket,
                        watches: some.to_vec(),
                    };
                    router.send_once(lane, call, Routing::Redirect);
                    pace().await;
                }
            });
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.unwatch();
    }
}
