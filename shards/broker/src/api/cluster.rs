//! What operators ask of a cluster: its status, and changes to its nodes and leaders.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use millrace_model::Offset;
use millrace_model::acl::AclOperation;
use millrace_runtime::collect_paced;
use millrace_state::cluster::{ClusterChange, Member, NodeInfo, NodeState};
use millrace_state::{Error, LaneId, NodeId, Placement, Topic};

use super::access::{Access, Need};
use super::handles::{Describe, TopicHandle};
use super::request::Request;
use super::scope::Scope;
use crate::routing::{Routes, Routing};
use crate::services::catalog::{change_cluster, health};
use crate::services::records::extents;

const ELECTION_TIMEOUT: Duration = Duration::from_secs(5);
const ELECTION_POLL: Duration = Duration::from_millis(5);

/// A partition's report, and its encoding.
const PARTITION_BYTES: usize = 448;

/// What a scraper of the metrics needs, unless it is on this host.
pub const METRICS_ACCESS: Access = ReportCluster::ACCESS;

/// Asks for the cluster's nodes, live or not.
pub struct ListMembers;

pub struct MemberReport {
    pub info: NodeInfo,
    pub state: NodeState,
    pub is_live: bool,
    /// It is out of space for some lane.
    pub is_full: bool,
    pub lanes_led: usize,
    pub lanes_held: usize,
}

impl Request for ListMembers {
    const ACCESS: Access =
        Access::needs(&[Need::cluster(AclOperation::Describe)]).even_while_fenced();
    type Reply = Vec<MemberReport>;
    type Error = Error;

    async fn run(self, scope: &Rc<Scope>) -> Result<Vec<MemberReport>, Error> {
        scope.router.current_catalog().await?;
        Ok(members(&scope.router.routes()))
    }
}

fn members(routes: &Routes) -> Vec<MemberReport> {
    let report = |(&node, member): (&NodeId, &Member)| MemberReport {
        info: routes.info(node).unwrap_or(&member.info).clone(),
        state: member.standing,
        is_live: routes.is_live(node),
        is_full: routes.cluster_status.is_full(node),
        lanes_led: routes
            .lanes()
            .filter(|lane| routes.leader_id(*lane) == Some(node))
            .count(),
        lanes_held: routes
            .lanes()
            .filter(|lane| routes.replicas(*lane).contains(&node))
            .count(),
    };
    routes.catalog.cluster().nodes.iter().map(report).collect()
}

/// Asks how the cluster is. A fenced node answers too, with what it knows.
pub struct ReportCluster {
    /// How many partitions to list.
    pub partitions_max: usize,
}

pub struct ClusterReport {
    /// Of the same moment as the rest.
    pub routes: Routes,
    pub members: Vec<MemberReport>,
    /// The nodes that may not join again until they are added.
    pub removed: Vec<NodeId>,
    /// More than [`Routes::copies`] while there are too few nodes.
    pub replication_factor_wanted: u8,
    /// In words, what stands between the cluster and its plan.
    pub pending: Vec<String>,
    /// In words, other reasons why no node should stop now.
    pub risks: Vec<String>,
    pub lanes: Vec<LaneReport>,
    pub partitions: Vec<PartitionReport>,
}

pub struct LaneReport {
    pub lane: LaneId,
    pub partition_count: usize,
    /// It is where its plan puts it, and can lose any one copy.
    pub is_settled: bool,
}

pub struct PartitionReport {
    pub topic: TopicHandle<Describe>,
    pub number: usize,
    pub lane: LaneId,
    /// `None` if no leader answers.
    pub end_offset: Option<Offset>,
}

impl Request for ReportCluster {
    const ACCESS: Access =
        Access::needs(&[Need::cluster(AclOperation::Describe)]).even_while_fenced();
    type Reply = ClusterReport;
    type Error = Error;

    fn cost(&self, scope: &Scope) -> usize {
        self.partitions_max
            .min(scope.router.catalog().partition_count())
            * PARTITION_BYTES
    }

    async fn run(self, scope: &Rc<Scope>) -> Result<ClusterReport, Error> {
        let routes = scope.router.routes();
        let cluster = routes.catalog.cluster().clone();
        Ok(ClusterReport {
            members: members(&routes),
            removed: cluster.removed.iter().copied().collect(),
            replication_factor_wanted: cluster.replication_factor,
            pending: health::pending(&routes),
            risks: health::risks(&routes),
            lanes: lanes(&routes),
            partitions: partitions(scope, &routes, self.partitions_max).await,
            routes,
        })
    }
}

fn lanes(routes: &Routes) -> Vec<LaneReport> {
    let report = |lane| LaneReport {
        lane,
        partition_count: routes.catalog.partition_count_on(lane),
        is_settled: health::unsettled(routes, lane).is_none()
            && health::can_spare_a_copy(routes, lane),
    };
    routes.lanes().map(report).collect()
}

async fn partitions(scope: &Scope, routes: &Routes, count: usize) -> Vec<PartitionReport> {
    let all = routes.catalog.topics().flat_map(|topic| {
        let numbered = topic.partitions.iter().enumerate();
        numbered.map(move |(number, place)| (topic, number, *place))
    });
    let listed: Vec<_> = collect_paced(all.take(count)).await;
    let is_led = |place: &Placement| routes.leader_id(place.lane).is_some();
    let led = Vec::from_iter(listed.iter().map(|(_, _, place)| *place).filter(is_led));
    let mut extents = extents(&scope.router, &led, Routing::Forward)
        .await
        .into_iter();
    let report = |(topic, number, place): (&Arc<Topic>, usize, Placement)| PartitionReport {
        topic: TopicHandle::authorized(scope, topic.clone()),
        number,
        lane: place.lane,
        end_offset: routes
            .leader_id(place.lane)
            .and_then(|_| Some(extents.next()?.ok()?.end)),
    };
    collect_paced(listed.into_iter().map(report)).await
}

/// Changes the plan for nodes and lanes. It is answered once that is committed, and the lanes follow.
pub struct ChangeCluster(pub ClusterChange);

impl Request for ChangeCluster {
    const ACCESS: Access = Access::needs(&[Need::cluster(AclOperation::Alter)]);
    type Reply = ();
    type Error = Error;

    async fn run(self, scope: &Rc<Scope>) -> Result<(), Error> {
        if !scope.router.context.is_clustered() {
            let reason = "this broker is a single node".into();
            return Err(Error::ClusterRejected { reason });
        }
        let changed = change_cluster(&scope.router, scope.principal(), self.0.clone()).await;
        scope.audit_change("cluster.change", "", format_args!("{:?}", self.0), &changed);
        changed
    }
}

/// Makes a node with a copy in sync the leader of a lane, and waits until it leads.
pub struct ElectLeader {
    pub lane: LaneId,
    pub node: NodeId,
}

pub struct Elected {
    pub previous: NodeId,
    pub term: u64,
}

#[derive(Debug, thiserror::Error)]
pub enum ElectError {
    /// The plan is committed, so there is no need to ask again.
    #[error("node {node} will lead lane {lane} once it can")]
    Pending { lane: LaneId, node: NodeId },
    #[error(transparent)]
    Other(#[from] Error),
}

impl Request for ElectLeader {
    const ACCESS: Access = Access::needs(&[Need::cluster(AclOperation::Alter)]);
    type Reply = Elected;
    type Error = ElectError;

    async fn run(self, scope: &Rc<Scope>) -> Result<Elected, ElectError> {
        let (router, Self { lane, node }) = (&scope.router, self);
        let previous = router
            .routes()
            .leader_id(lane)
            .ok_or(Error::not_leader(lane))?;
        if !router.routes().in_sync(lane).contains(&node) {
            let reason = format!("node {node} has no copy of lane {lane} that is in sync");
            return Err(Error::ClusterRejected { reason }.into());
        }
        ChangeCluster(ClusterChange::Elect { lane, node })
            .run(scope)
            .await?;
        let deadline = router.host.now() + ELECTION_TIMEOUT;
        while router.routes().leader_id(lane) != Some(node) {
            if router.host.now() >= deadline || scope.is_hung_up() {
                return Err(ElectError::Pending { lane, node });
            }
            router.host.sleep(ELECTION_POLL).await;
        }
        let term = router.routes().term(lane);
        Ok(Elected { previous, term })
    }
}
