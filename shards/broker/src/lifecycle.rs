//! A node's start, its health, and its part of a shutdown, apart from threads and sockets.

use std::rc::Rc;
use std::time::Duration;

use millrace_replication::cluster::{PROTOCOL_MAX, ShardSetup};
use millrace_replication::replica::ReplicaError;
use millrace_runtime::{Class, join_all};
use millrace_state::cluster::{Address, NodeInfo};
use millrace_state::{Error, LaneId};

use crate::lane::Lane;
use crate::routing::LocalLane;
use crate::services::catalog::{
    CatalogServices, Gossip, apply_replication_factor, are_listeners_unregistered, check_for_admin,
    register_listeners, register_users,
};
use crate::shard::Shard;
use crate::upkeep;

const POLL: Duration = Duration::from_millis(1);

/// Why the shards did not start.
#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("lane {lane} cannot be opened: {error}")]
    Lane { lane: LaneId, error: ReplicaError },
    #[error("the catalog cannot be opened: {0}")]
    Catalog(ReplicaError),
    #[error("the store does not fit the configuration: {0}")]
    Mismatch(String),
    #[error("the store cannot be brought into service: {0}")]
    Service(String),
    #[error("shard {shard} on core {core} did not start: {reason}")]
    Executor {
        shard: usize,
        core: usize,
        reason: String,
    },
}

/// Why the broker is not ready or not writable. Both are empty when all is well.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Health {
    /// A ready node is a member, has the current catalog, and has every copy that it should.
    pub not_ready: Vec<String>,
    /// On a writable node, every lane has a leader and a majority with room for records.
    pub not_writable: Vec<String>,
}

impl Shard {
    /// Recovers this shard's lanes, and on shard 0 the catalog.
    pub async fn open(setup: ShardSetup) -> Result<Rc<Self>, StartError> {
        let shard = Rc::new(Self::new(&setup));
        let router = &shard.router;
        if router.index == 0 {
            shard.open_catalog().await?;
        }
        let (shards, lanes) = (setup.options.cores.len(), setup.layout.identity.lanes);
        for lane in (router.index as u32..lanes).step_by(shards).map(LaneId) {
            let opened = router.local_lane_or_new(lane).supervisor.open(false).await;
            opened.map_err(|error| StartError::Lane { lane, error })?;
        }
        let host = &router.host;
        host.spawn(Box::pin(upkeep::send_reports(router.clone())));
        host.spawn(Box::pin(upkeep::run_periodic_checks(router.clone())));
        Ok(shard)
    }

    fn catalog_services(&self) -> &CatalogServices {
        let catalog = self.api.0.services.catalog.as_ref();
        catalog.expect("only shard 0 has the catalog's services")
    }

    fn gossip(&self) -> &Gossip {
        &self.catalog_services().gossip
    }

    fn protocol(&self) -> u16 {
        let cluster = self.router.options.cluster.as_ref();
        cluster.map_or(PROTOCOL_MAX, |cluster| cluster.protocol_max)
    }

    async fn open_catalog(&self) -> Result<(), StartError> {
        let (supervisor, node) = (&self.gossip().supervisor, self.router.context.node);
        let is_used = self.router.context.layout.identity.lanes > 0;
        supervisor
            .open(is_used)
            .await
            .map_err(StartError::Catalog)?;
        let Some(replica) = supervisor.replica() else {
            return Ok(());
        };
        let (cluster, own) = (replica.state().cluster().clone(), replica.id.node());
        self.gossip().remember(cluster.clone());
        let (spoken, needed) = (self.protocol(), cluster.protocol());
        let mismatch = match &self.router.options.cluster {
            _ if spoken < needed => format!(
                "it has moved on to protocol {needed}, and this node speaks {spoken}; run a newer \
                 Millrace, or unset cluster.max_protocol"
            ),
            None if cluster.nodes.len() > 1 || own != node => {
                format!("it is node {own} of a cluster, and there is no [cluster] section")
            }
            Some(_) if own != node => format!("it is node {own}, and cluster.node_id is {node}"),
            Some(options) if cluster.id != 0 && cluster.replication_factor == 0 && options.peers.len() != 1 => {
                "it holds a single node's data, so it can neither join a cluster nor found one with \
                 others; list only this node in cluster.peers, and have the others join it"
                    .into()
            }
            _ => return Ok(()),
        };
        Err(StartError::Mismatch(mismatch))
    }

    /// On shard 0, once all are open: takes the node's place in its cluster, under these addresses.
    /// A single node serves once this returns. A node of a cluster is fenced until
    /// [`Shard::health`] says otherwise.
    pub async fn start(&self, wire: Address, kafka: Option<Address>) -> Result<(), StartError> {
        let cluster = self.router.options.cluster.as_ref();
        let info = NodeInfo {
            id: self.router.context.node,
            incarnation: self.router.context.layout.identity.store_id as u32,
            cores: self.router.options.cores.len() as u32,
            peer: cluster
                .map(|cluster| cluster.advertise.clone())
                .unwrap_or_default(),
            wire,
            kafka,
            protocol: self.protocol(),
        };
        let (router, host) = (&self.router, self.host());
        let CatalogServices {
            gossip, controller, ..
        } = self.catalog_services().clone();
        host.spawn_in(Class::Raft, Box::pin(gossip.run(info.clone())));
        host.spawn(Box::pin(controller.manage_cluster()));
        host.spawn(Box::pin(check_for_admin(router.clone())));
        if cluster.is_some() {
            host.spawn(Box::pin(register_users(router.clone())));
            host.spawn(Box::pin(register_listeners(router.clone())));
            host.spawn(Box::pin(apply_replication_factor(router.clone())));
        }

        while cluster.is_none() && !self.has_started(&info) {
            if let Some(problem) = self.problems().next() {
                return Err(StartError::Service(problem));
            }
            self.router.host.sleep(POLL).await;
        }
        Ok(())
    }

    /// Whether every shard has a catalog that is up to date with this start, and every lane leads.
    fn has_started(&self, info: &NodeInfo) -> bool {
        let (catalog, cluster_status) = (self.catalog(), self.cluster_status());
        let member = catalog.cluster().nodes.get(&info.id);
        let replica = self.gossip().supervisor.replica();
        let lanes = catalog.lanes().count();
        let missing = (self.router.options.lanes(0) as usize).saturating_sub(lanes);
        let awaits_lanes =
            lanes == 0 || (missing > 0 && self.router.context.has_room_for_lanes(missing));
        !catalog.may_lag
            && replica.is_some_and(|replica| replica.state().version() == catalog.version())
            && !catalog.has_intent()
            && member.is_some_and(|member| member.info == *info)
            && !awaits_lanes
            && catalog
                .lanes()
                .all(|lane| cluster_status.leader(lane).is_some())
            && self.gossip().is_published()
    }

    /// What is wrong with this node's own replicas.
    fn problems(&self) -> impl Iterator<Item = String> {
        let (cluster_status, node) = (self.cluster_status(), self.router.context.node);
        let reports = cluster_status
            .status(node)
            .into_iter()
            .flat_map(|status| &status.reports);
        let problems: Vec<String> = reports
            .filter_map(|(_, report)| report.problem.clone())
            .collect();
        let following = self.gossip().problem();
        following.into_iter().chain(problems)
    }

    /// On shard 0: the node's health as it was last published.
    pub fn health(&self) -> Health {
        let (catalog, cluster_status, node) = (
            self.catalog(),
            self.cluster_status(),
            self.router.context.node,
        );
        let cluster = catalog.cluster();
        let is_removed = cluster_status
            .statuses()
            .any(|status| status.removed.contains(&node));
        let fence = [
            (self.router.context.is_stopping.get(), "shutting down"),
            (
                is_removed,
                "this node was removed; run `millrace cluster add` to let it join again",
            ),
            (
                cluster_status.leader(LaneId::CATALOG).is_none(),
                "the catalog has no leader: this node cannot reach a majority",
            ),
            (catalog.may_lag, "this node's catalog is catching up"),
            (
                !cluster.nodes.contains_key(&node),
                "this node has not joined the cluster yet",
            ),
            (
                cluster.lanes.is_empty(),
                "the cluster is waiting for all its founding peers",
            ),
            (
                are_listeners_unregistered(&self.router, &catalog),
                "this node's listeners are not in the catalog yet",
            ),
        ];
        let fence = fence
            .into_iter()
            .find(|(holds, _)| *holds)
            .map(|(_, reason)| reason.to_owned());
        let not_ready: Vec<String> = fence.iter().cloned().chain(self.problems()).collect();

        let unwritable = |lane: LaneId| {
            let reason = match cluster_status
                .leader(lane)
                .and_then(|leader| cluster_status.report(leader, lane))
            {
                None => "it has no leader".into(),
                Some(_) if cluster_status.lacks_space(lane) => Error::StorageFull.to_string(),
                Some(report) => return report.problem.clone(),
            };
            Some(format!("lane {lane}: {reason}"))
        };
        Health {
            not_writable: fence
                .into_iter()
                .chain(catalog.lanes().filter_map(unwritable))
                .collect(),
            not_ready,
        }
    }

    /// Begins to pass on everything that this shard leads. [`Shard::handovers_left`] tells when it has.
    pub fn begin_stopping(&self) {
        self.router.context.is_stopping.set(true);
        self.router.wake_supervisors();
        if self.router.index == 0 {
            self.gossip().begin_stopping();
        }
    }

    /// The groups that this shard still leads, though another node could.
    pub fn handovers_left(&self) -> usize {
        let lanes = self
            .router
            .local_lanes()
            .into_iter()
            .filter(|local_lane| local_lane.supervisor.can_hand_over());
        lanes.count()
            + usize::from(self.router.index == 0 && self.gossip().supervisor.can_hand_over())
    }

    /// Makes every accepted write durable, and closes each lane with a checkpoint.
    /// Returns the lanes that failed.
    pub async fn close_lanes(&self) -> Vec<(LaneId, Error)> {
        self.begin_stopping();
        let close = async |local_lane: Rc<LocalLane>| {
            while local_lane.appends.backlog() > 0 {
                self.router.host.sleep(POLL).await;
            }
            let closed = local_lane.supervisor.close()?.close().await;
            local_lane.feature::<Lane>().inspect(|lane| lane.retire());
            Some((local_lane.supervisor.group, closed.err()?))
        };
        join_all(self.router.local_lanes().into_iter().map(close))
            .await
            .into_iter()
            .flatten()
            .collect()
    }

    /// On shard 0, after every lane has closed.
    pub async fn close_catalog(&self) -> Result<(), Error> {
        match self.catalog_services().controller.close().await? {
            true => self.gossip().raise_generation(0).await,
            false => Ok(()),
        }
    }
}
