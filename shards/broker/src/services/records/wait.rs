//! Waiting for records, on the lanes that will have them.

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
pub(super) struct Cancel(pub Ticket);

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

/// For each lane, some partitions and the offset to wait for in each.
#[derive(Default)]
pub(super) struct Awaited(Vec<(LaneId, Vec<(PartitionId, Offset)>)>);

impl Awaited {
    pub fn add(&mut self, place: Placement, offset: Offset) {
        match self.0.iter_mut().find(|(lane, _)| *lane == place.lane) {
            Some((_, wanted)) => wanted.push((place.id, offset)),
            None => self.0.push((place.lane, vec![(place.id, offset)])),
        }
    }

    pub fn len(&self) -> usize {
        self.0.iter().map(|(_, wanted)| wanted.len()).sum()
    }

    /// Resolves once any of the partitions has its offset or is deleted, and by `deadline`. Only the
    /// lanes know of them meanwhile.
    pub async fn wait(
        self,
        router: &Rc<Router>,
        deadline: Duration,
        isolation: Isolation,
        routing: Routing,
    ) {
        let mut timeout = deadline.saturating_sub(router.host.now());
        if self.0.is_empty() {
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
        let mut waits: Vec<Parked> = self.0.into_iter().map(park).collect();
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
}
