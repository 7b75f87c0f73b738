//! Waiting for records, on the lanes that will have them.

use std::collections::BTreeMap;
use std::future::{Future, poll_fn};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use millrace_model::Offset;
use millrace_replication::cluster::Op;
use millrace_replication::{Answer, Responder};
use millrace_state::{Error, LaneId, PartitionId, Placement};
use serde::{Deserialize, Serialize};

use super::subscriptions::Subscriptions;
use crate::lane::{Feature, Isolation, Lane, Ticket};
use crate::routing::{Call, LaneCall, Router, Routing};

/// Between nodes a wait or its answer can be lost, so a forwarded one is kept short and made again.
const FORWARDED_WAIT_MAX: Duration = Duration::from_secs(1);

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Wait {
    ticket: Ticket,
    wanted: Vec<(PartitionId, Offset)>,
    timeout: Duration,
    isolation: Isolation,
}

impl LaneCall for Wait {
    const OP: Op = Op(44);
    type Feature = Lane;
    type Reply = ();

    fn wait(&self) -> Duration {
        self.timeout
    }

    fn serve(self, lane: &Rc<Lane>, responder: Responder<()>) {
        let deadline = lane.host.now().saturating_add(self.timeout);
        lane.wait(
            self.ticket,
            self.wanted,
            deadline,
            self.isolation,
            responder,
        );
    }
}

/// Takes back a wait or a subscription, from any replica.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Cancel(Ticket);

impl Call for Cancel {
    const OP: Op = Op(45);
    type Reply = ();

    fn serve(self, router: &Rc<Router>, lane: LaneId, responder: Responder<()>) {
        if let Some(subscriptions) = router.feature::<Subscriptions>(lane) {
            subscriptions.lane().polls.wake(self.0);
            subscriptions.release(self.0);
        }
        responder.send(Ok(()));
    }
}

/// A call that waits on a lane. It resolves when the lane answers; dropping it takes it back.
pub struct Parked {
    router: Rc<Router>,
    lane: LaneId,
    ticket: Ticket,
    routing: Routing,
    answer: Answer<()>,
}

impl Parked {
    pub fn new<C: Call<Reply = ()>>(
        router: &Rc<Router>,
        lane: LaneId,
        routing: Routing,
        call: impl FnOnce(Ticket) -> C,
    ) -> Self {
        let ticket = router.ticket();
        Self {
            router: router.clone(),
            lane,
            ticket,
            routing,
            answer: router.send_once(lane, call(ticket), routing),
        }
    }
}

impl Future for Parked {
    type Output = Result<(), Error>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.answer).poll(cx)
    }
}

impl Drop for Parked {
    fn drop(&mut self) {
        if !self.answer.is_ready() {
            self.router
                .send_once(self.lane, Cancel(self.ticket), self.routing);
        }
    }
}

/// Resolves once any of these partitions has its offset or is deleted, and by `deadline`.
pub(super) async fn wait_for(
    router: &Rc<Router>,
    wanted: impl Iterator<Item = (Placement, Offset)>,
    deadline: Duration,
    isolation: Isolation,
    routing: Routing,
) {
    let mut by_lane: BTreeMap<LaneId, Vec<(PartitionId, Offset)>> = BTreeMap::new();
    for (place, offset) in wanted {
        by_lane
            .entry(place.lane)
            .or_default()
            .push((place.id, offset));
    }
    let mut timeout = deadline.saturating_sub(router.host.now());
    if by_lane.is_empty() {
        return router.host.sleep(timeout).await;
    }
    if routing == Routing::Forward && router.context.is_clustered() {
        timeout = timeout.min(FORWARDED_WAIT_MAX);
    }
    let park = |(lane, wanted)| {
        Parked::new(router, lane, routing, |ticket| Wait {
            ticket,
            wanted,
            timeout,
            isolation,
        })
    };
    let mut waits: Vec<Parked> = by_lane.into_iter().map(park).collect();
    poll_fn(|cx| {
        match waits
            .iter_mut()
            .any(|wait| Pin::new(wait).poll(cx).is_ready())
        {
            true => Poll::Ready(()),
            false => Poll::Pending,
        }
    })
    .await;
}
