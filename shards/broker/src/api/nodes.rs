//! How clients find the nodes, and the coordinators of their groups and transactions.

use std::rc::Rc;

use millrace_model::acl::AclOperation;
use millrace_state::Error;
use millrace_state::cluster::NodeInfo;

use super::access::{Access, Names, Need};
use super::request::Request;
use super::scope::Scope;
use crate::routing::Routes;

/// Asks for the nodes. It waits for nothing, so clients can also tell by it that this one is alive.
pub struct ListNodes;

impl Request for ListNodes {
    const ACCESS: Access = Access::LOGIN.even_while_fenced();
    type Reply = Routes;
    type Error = Error;

    async fn run(self, scope: &Rc<Scope>) -> Result<Routes, Error> {
        Ok(scope.router.routes())
    }
}

/// Asks for the nodes, for a client that believes the cluster's id too. It fails on a node that is
/// copying the catalog anew, and has none.
pub struct DescribeCluster;

impl Request for DescribeCluster {
    const ACCESS: Access = Access::LOGIN;
    type Reply = Routes;
    type Error = Error;

    async fn run(self, scope: &Rc<Scope>) -> Result<Routes, Error> {
        if scope.router.routes().cluster_id() == 0 {
            scope.router.current_catalog().await?;
        }
        Ok(scope.router.routes())
    }
}

/// Asks which node coordinates a group. None does while its lane has no leader.
pub struct FindGroupCoordinator<'a> {
    pub group: &'a str,
}

impl Request for FindGroupCoordinator<'_> {
    const ACCESS: Access = Access::needs(&[Need::group(AclOperation::Describe)]);
    type Reply = Option<NodeInfo>;
    type Error = Error;

    fn names(&self) -> Names<'_> {
        Names::group(self.group)
    }

    async fn run(self, scope: &Rc<Scope>) -> Result<Option<NodeInfo>, Error> {
        Ok(scope.router.routes().coordinator(self.group).cloned())
    }
}

/// Asks which node coordinates a transactional id. None does while its lane has no leader.
pub struct FindTransactionCoordinator<'a> {
    pub id: &'a str,
}

impl Request for FindTransactionCoordinator<'_> {
    const ACCESS: Access = Access::needs(&[Need::transactional_id(AclOperation::Describe)]);
    type Reply = Option<NodeInfo>;
    type Error = Error;

    fn names(&self) -> Names<'_> {
        Names::transactional_id(self.id)
    }

    async fn run(self, scope: &Rc<Scope>) -> Result<Option<NodeInfo>, Error> {
        Ok(scope.router.routes().coordinator(self.id).cloned())
    }
}
