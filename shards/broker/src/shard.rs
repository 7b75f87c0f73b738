//! Puts one core's share of the broker together: its router, its services and its lanes' features.

use std::rc::Rc;
use std::sync::Arc;

use millrace_replication::cluster::{ClusterStatus, Context, Inbox, ShardSetup};
use millrace_replication::peers::TcpNetwork;
use millrace_replication::{Message, Outbox};
use millrace_runtime::{Host, Metric};
use millrace_state::Catalog;

use crate::api::{Api, Histogram, STAGES};
use crate::inbox::PeerInbox;
use crate::lane::Feature;
use crate::lane_view::LaneView;
use crate::routing::Router;
use crate::services::records::Subscriptions;
use crate::services::{Services, attach_features};
use crate::topic_reading::{self, TopicReading};

/// The part of a broker that one core owns.
///
/// To run one: [`Shard::open`] each, carry every [`Shard::outbox`] to its shard's [`Shard::deliver`],
/// and call [`Shard::start`] on shard 0. To stop: [`Shard::begin_stopping`] and [`Shard::close_lanes`]
/// on each, then [`Shard::close_catalog`] on shard 0.
pub struct Shard {
    pub(crate) router: Rc<Router>,
    pub(crate) api: Rc<Api>,
    inbox: Rc<dyn Inbox>,
}

impl Shard {
    pub(crate) fn new(setup: &ShardSetup) -> Self {
        let router = Router::new(Context::new(setup), attach_features);
        Self {
            api: Api::start(Services::start(&router)),
            inbox: Rc::new(PeerInbox::new(router.clone())),
            router,
        }
    }

    pub fn index(&self) -> usize {
        self.router.index
    }

    pub fn host(&self) -> &Rc<dyn Host> {
        &self.router.host
    }

    /// The way in for clients.
    pub fn api(&self) -> &Rc<Api> {
        &self.api
    }

    /// The way in for other nodes.
    pub fn inbox(&self) -> &dyn Inbox {
        &*self.inbox
    }

    /// Has `peers` deliver to [`Shard::inbox`].
    pub fn attach(&self, peers: &Rc<TcpNetwork>) {
        peers.attach(&self.router.context, Rc::downgrade(&self.inbox));
    }

    /// The topics and nodes as last published, for checks from outside.
    pub fn catalog(&self) -> Arc<Catalog> {
        self.router.catalog()
    }

    /// Who is live and who leads as last published, for checks from outside.
    pub fn cluster_status(&self) -> Arc<ClusterStatus> {
        self.router.cluster_status()
    }

    /// This shard's replicas, leading or not, for checks from outside.
    pub fn lanes(&self) -> Vec<LaneView> {
        self.router
            .features()
            .into_iter()
            .map(LaneView::new)
            .collect()
    }

    /// Transactions that this shard's lanes coordinate and have not finished.
    pub fn unfinished_transactions(&self) -> usize {
        let count = |lane: &LaneView| lane.state().transactions().unfinished_count();
        self.lanes().iter().map(count).sum()
    }

    pub fn metrics(&self) -> Vec<Metric> {
        crate::metrics::sample(&self.api)
    }

    /// What the metrics of topics are made from. It takes the core in slices.
    pub async fn read_topics(&self) -> TopicReading {
        topic_reading::read(&self.api).await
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
    pub fn deliver(&self, messages: impl IntoIterator<Item = Message>) {
        messages
            .into_iter()
            .for_each(|message| message(&self.router.context.mesh));
    }
}
