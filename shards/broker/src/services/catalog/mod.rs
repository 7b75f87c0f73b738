//! The catalog of topics, nodes and users: changing it, and telling every shard and node of it.
//!
//! ```text
//! gossip, clocks                  the nodes' statuses; publishes the catalog to this node's shards
//! controller                      the catalog's one writer, with membership and partitions
//! rounds                          the topic changes that wait for it, made many at a time
//! topics, cluster, users,         the changes that can be asked of the controller
//! queue_groups, backups, quotas,
//! replication_factor, listeners,
//! group_topics, rocketmq_groups
//! queue_starts                    where a new queue group starts, which its lanes store
//! health                          what keeps the cluster from being settled
//! ```

mod acls;
mod backups;
mod clocks;
mod cluster;
mod controller;
mod gossip;
mod group_topics;
pub mod health;
mod listeners;
mod membership;
mod partitions;
mod queue_groups;
mod queue_starts;
mod quotas;
mod replication_factor;
mod rocketmq_groups;
mod rounds;
mod topic_shares;
mod topics;
mod users;

use std::rc::Rc;

use millrace_runtime::Signal;

use crate::routing::{Handler, Router};

pub use acls::change_acls;
pub use backups::NoteBackup;
pub use cluster::change_cluster;
pub use controller::Controller;
pub use gossip::Gossip;
pub use group_topics::PrepareGroupTopic;
pub use listeners::{are_listeners_unregistered, register_listeners};
pub use queue_groups::{ChangeQueueGroup, DeleteQueueGroups, QueueUser};
pub use quotas::change_quotas;
pub use replication_factor::apply_replication_factor;
pub use rocketmq_groups::ChangeRocketMqGroup;
pub use rounds::plan_topic;
pub use topics::{CALL_TOPICS_MAX, Changed, change_topics};
pub use users::{change_user, check_for_admin, register_users};

/// The services that only shard 0 has.
#[derive(Clone)]
pub struct CatalogServices {
    pub gossip: Rc<Gossip>,
    pub controller: Rc<Controller>,
    /// Calls find it through the router, which does not keep it alive.
    _rounds: Rc<rounds::Rounds>,
}

impl CatalogServices {
    /// `None` on every other shard.
    pub fn new(router: &Rc<Router>) -> Option<Self> {
        (router.index == 0).then(|| {
            let published = Rc::new(Signal::default());
            let gossip = Gossip::new(router, published.clone());
            let controller = Controller::new(router, gossip.supervisor.clone(), published);
            let _rounds = rounds::Rounds::new(&controller);
            Self {
                gossip,
                controller,
                _rounds,
            }
        })
    }
}

pub fn calls() -> Vec<Handler> {
    vec![
        Handler::of::<topics::ChangeTopic>(),
        Handler::of::<topics::ChangeTopics>(),
        Handler::of::<partitions::ChangeManyPartitions>(),
        Handler::of::<acls::ChangeAcls>(),
        Handler::of::<cluster::ChangeCluster>(),
        Handler::of::<partitions::ChangePartitions>(),
        Handler::of::<ChangeQueueGroup>(),
        Handler::of::<queue_groups::ChangeQueueGroupForUser>(),
        Handler::of::<DeleteQueueGroups>(),
        Handler::of::<queue_starts::StartQueues>(),
        Handler::of::<ChangeRocketMqGroup>(),
        Handler::of::<users::ChangeUser>(),
        Handler::of::<NoteBackup>(),
        Handler::of::<PrepareGroupTopic>(),
        Handler::of::<listeners::RegisterListeners>(),
        Handler::of::<quotas::ChangeQuotas>(),
        Handler::of::<replication_factor::ConfiguredFactor>(),
    ]
}
