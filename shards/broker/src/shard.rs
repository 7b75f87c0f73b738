//! Puts one core's share of the broker together: its router, its services and its lanes' features.

use std::rc::Rc;

use millrace_replication::cluster::{Context, Inbox, Setup};
use millrace_replication::{Message, Outbox};
use millrace_runtime::Metric;
use millrace_state::LaneId;

use crate::api::{Api, Histogram, STAGES};
use crate::inbox::PeerInbox;
use crate::lane::Feature;
use crate::lifecycle::StartError;
use crate::routing::Router;
use crate::services::records::Subscriptions;
use crate::services::{Services, attach_features};
use crate::upkeep;

/// The part of a broker that one core owns.
///
/// To run one: [`Shard::open`] each, carry every [`Shard::outbox`] to its shard's [`Shard::deliver`],
/// and call [`Shard::start`] on shard 0.
pub struct Shard {
    pub router: Rc<Router>,
    /// The way in for clients.
    pub api: Rc<Api>,
    /// The way in for other nodes.
    pub inbox: Rc<dyn Inbox>,
}

impl Shard {
    /// Recovers this shard's lanes, and on shard 0 the catalog.
    pub async fn open(setup: Setup) -> Result<Rc<Self>, StartError> {
        let router = Router::new(Context::new(&setup), attach_features);
        let services = Services::start(&router);
        let shard = Rc::new(Self {
            api: Api::start(services),
            inbox: Rc::new(PeerInbox::new(router.clone())),
            router: router.clone(),
        });
        if router.index == 0 {
            router.open_catalog().await?;
        }
        let (shards, lanes) = (setup.options.cores.len(), setup.layout.identity.lanes);
        for lane in (router.index as u32..lanes).step_by(shards).map(LaneId) {
            let opened = router.local_lane_or_new(lane).supervisor.open(false).await;
            opened.map_err(|error| StartError::Lane { lane, error })?;
        }
        router
            .host
            .spawn(Box::pin(upkeep::pass_reports_on(router.clone())));
        router
            .host
            .spawn(Box::pin(upkeep::keep_time(router.clone())));
        Ok(shard)
    }

    pub fn metrics(&self) -> Vec<Metric> {
        crate::metrics::sample(&self.api)
    }

    /// The times of this shard's writes, in the order of [`STAGES`].
    pub fn stage_histograms(&self) -> [Histogram; STAGES.len()] {
        *self.api.0.stages.histograms.borrow()
    }

    /// Long polls and subscriptions that this shard's lanes have yet to answer.
    pub fn parked_requests(&self) -> usize {
        let lanes = self.router.features::<Subscriptions>();
        lanes
            .iter()
            .map(|it| it.lane().polls.count() + it.count())
            .sum()
    }

    /// Requests that other shards have yet to answer.
    pub fn mesh_requests(&self) -> usize {
        self.router.context.mesh.awaited()
    }

    /// The messages for shard `to`.
    pub fn outbox(&self, to: usize) -> Rc<Outbox> {
        self.router.context.mesh.outbox(to).clone()
    }

    /// Takes messages from another shard's outbox.
    pub fn deliver(&self, messages: Vec<Message>) {
        messages
            .into_iter()
            .for_each(|message| message(&self.router.context.mesh));
    }
}

// TRANSITIONAL
impl std::ops::Deref for Shard {
    type Target = Rc<Router>;
    fn deref(&self) -> &Rc<Router> {
        &self.router
    }
}
