//! Changes to ACLs.

use std::rc::Rc;

use millrace_replication::Responder;
use millrace_replication::cluster::Op;
use millrace_state::access::{AclChange, Users};
use millrace_state::catalog::{ACL_PROTOCOL, CatalogEntry};
use millrace_state::{Error, LaneId};
use serde::{Deserialize, Serialize};

use super::controller::{Controller, check_logged_in, check_topic_limit, commit_encoded};
use crate::lane::Principal;
use crate::routing::{Call, Router};

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct ChangeAcls(AclChange, Principal);

impl Call for ChangeAcls {
    const OP: Op = Op(180);
    const IS_FOR_CATALOG: bool = true;
    /// A late copy could undo a later change.
    const IS_REPEATABLE: bool = false;
    type Reply = ();

    fn serve(self, router: &Rc<Router>, _: LaneId, responder: Responder<()>) {
        Controller::serve(router, responder, async |controller| {
            apply(controller, self).await
        });
    }
}

/// Every live node has the change by the time it returns.
pub async fn change_acls(
    router: &Router,
    caller: Principal,
    change: AclChange,
) -> Result<(), Error> {
    router.catalog().cluster().check_protocol(ACL_PROTOCOL)?;
    let call = ChangeAcls(change, caller);
    router.ask(LaneId::CATALOG, call).await
}

async fn apply(controller: &Controller, asked: ChangeAcls) -> Result<(), Error> {
    let (ChangeAcls(change, caller), router) = (asked, &controller.router);
    let _guard = controller.cluster_lock.lock().await;
    let replica = controller.settled().await?;
    check_logged_in(router, &caller)?;
    let entries = {
        let catalog = replica.state();
        catalog.cluster().check_protocol(ACL_PROTOCOL)?;
        let users = Users::seen_from(catalog.users(), router.context.node, &router.options.users);
        let entries = catalog.acls().plan(&users, change)?;
        (entries.iter()).try_for_each(|entry| check_topic_limit(router, &catalog, entry))?;
        entries
    };
    commit_encoded(&replica, entries.iter().map(CatalogEntry::encode).collect()).await?;
    controller.await_propagation().await;
    Ok(())
}
