//! Starts every service on a shard, and every feature on a lane. Each gets only what it needs.

use std::rc::Rc;

use super::backup::Sources;
use super::catalog::CatalogServices;
use super::clients::Clients;
use super::pulls::{LockTable, PullTracker};
use super::queues::QueueService;
use super::records::{Appender, Fetcher, Validator};
use super::transactions::Transactions;
use crate::lane::{Features, Lane};
use crate::routing::{AppendSink, Router};

/// One shard's services.
pub struct Services {
    pub router: Rc<Router>,
    pub validator: Validator,
    pub fetcher: Rc<Fetcher>,
    // groups
    pub clients: Rc<Clients>,
    pub pulls: Rc<PullTracker>,
    pub transactions: Rc<Transactions>,
    // queues
    pub queues: QueueService,
    pub due_checks: Rc<super::halves::DueGroups>,
    /// `None` except on shard 0.
    pub catalog: Option<CatalogServices>,
    /// Held here, and found through the router.
    _backup_sources: Rc<Sources>,
}

impl Services {
    pub fn start(router: &Rc<Router>) -> Self {
        let catalog = CatalogServices::new(router);
        let backup_sources = Sources::new(
            router,
            catalog.as_ref().map(|it| it.gossip.supervisor.clone()),
        );
        let inflater = router.context.inflater.clone();
        let fetcher = Fetcher::start(router, inflater.clone());

        super::groups::monitor_lag(router);

        let transactions = super::transactions::start(router);

        let queues = QueueService::start(router, &fetcher, transactions.clone());

        Self {
            router: router.clone(),
            validator: Validator::new(router.context.clone()),
            fetcher,
            // groups
            clients: Clients::new(&router.context),
            pulls: PullTracker::new(router),
            transactions,
            // queues
            queues,
            due_checks: Rc::default(),
            catalog,
            _backup_sources: backup_sources,
        }
    }
}

/// Makes the features of a replica that has opened, and says which takes its appends.
pub fn attach_features(lane: &Rc<Lane>) -> (Features, Rc<dyn AppendSink>) {
    let mut features = Features::new(lane.clone());
    let reader = super::records::attach(lane, &mut features);

    super::queues::attach(lane, &mut features);
    let timers = super::timers::attach(lane, reader.clone());
    features.add(timers.clone());
    features.add(super::halves::HalfStore::attach(lane, reader.clone()));
    let appender = Appender::new(lane.clone(), timers);
    let events = super::events::attach(lane, &mut features, reader, appender);

    let groups = super::groups::attach(lane, &mut features);

    features.add(LockTable::attach(lane));

    super::transactions::attach(lane, groups, &mut features);

    (features, events)
}
