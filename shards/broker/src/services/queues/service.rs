//! Puts a shard's parts for queues together, and starts their tasks.

use std::rc::Rc;
use std::time::Duration;

use super::admin::QueueAdmin;
use super::batch_cache::BatchCache;
use super::dead_letter::DeadLetterMover;
use super::leader::QueueLeader;
use super::monitor::QueueMonitor;
use super::pop::Popper;
use super::routes::QueueRoutes;
use super::settle::Settler;
use super::wait_list::WaitLists;
use crate::lane::Lane;
use crate::routing::Router;
use crate::services::records::Fetcher;
use crate::services::transactions::Transactions;

/// One for each shard.
pub struct QueueService {
    pub popper: Popper,
    pub settler: Rc<Settler>,
    pub admin: QueueAdmin,
    pub monitor: Rc<QueueMonitor>,
}

impl QueueService {
    pub fn start(router: &Rc<Router>, fetcher: &Fetcher, transactions: Rc<Transactions>) -> Self {
        let routes = Rc::new(QueueRoutes::new(router.context.clone()));
        let cache = Rc::new(BatchCache::new(fetcher.inflater.clone()));
        let leader = Rc::new(QueueLeader {
            router: router.clone(),
            routes: routes.clone(),
            dead_letters: DeadLetterMover::start(router, routes.clone(), cache.clone()),
            cache,
            replies: fetcher.replies.clone(),
        });
        router.context.mesh.register(&leader);
        let wait_lists = WaitLists::new(router.clone(), routes.clone());
        router
            .host
            .spawn(Box::pin(follow_catalog(leader, wait_lists.clone())));
        Self {
            monitor: QueueMonitor::start(router, routes.clone(), wait_lists.clone()),
            popper: Popper {
                router: router.clone(),
                routes: routes.clone(),
                wait_lists,
                replies: fetcher.replies.clone(),
                waits: fetcher.waits.clone(),
            },
            settler: Rc::new(Settler {
                router: router.clone(),
                transactions,
            }),
            admin: QueueAdmin {
                router: router.clone(),
                routes,
            },
        }
    }
}

/// With each new catalog a group may have gained partitions or a dead-letter topic, or be gone.
async fn follow_catalog(leader: Rc<QueueLeader>, wait_lists: Rc<WaitLists>) {
    loop {
        leader.router.catalog_changed.take().await;
        wait_lists.follow_catalog().await;
        for lane in leader.router.features::<Lane>() {
            lane.polls.wake_all_queue_watches();
        }
        leader.dead_letters.wake_by(Duration::ZERO);
    }
}
