//! Changes to users, and telling the cluster of those in this node's configuration.

use std::rc::Rc;

use millrace_replication::Responder;
use millrace_replication::cluster::Op;
use millrace_state::access::{UserChange, UserEntry, Users};
use millrace_state::catalog::CatalogEntry;
use millrace_state::{Error, LaneId};
use serde::{Deserialize, Serialize};

use super::controller::{Controller, RETRY_PAUSE, check_logged_in, commit};
use crate::lane::Principal;
use crate::routing::{Call, Router};

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct ChangeUser(UserChange, Principal);

impl Call for ChangeUser {
    const OP: Op = Op(33);
    const IS_FOR_CATALOG: bool = true;
    const IS_REPEATABLE: bool = false;
    type Reply = ();

    fn serve(self, router: &Rc<Router>, _: LaneId, responder: Responder<()>) {
        Controller::serve(router, responder, async |controller| {
            apply(controller, self).await
        });
    }
}

/// Every live node has the change by the time it returns.
pub async fn change_user(
    router: &Router,
    caller: Principal,
    change: UserChange,
) -> Result<(), Error> {
    router
        .catalog()
        .cluster()
        .check_protocol(change.protocol())?;
    router
        .ask(LaneId::CATALOG, ChangeUser(change, caller))
        .await
}

/// Returns once the catalog has this node's configured users as they are now.
pub async fn register_users(router: Rc<Router>) {
    let (node, own) = (router.context.node, router.options.users.list());
    loop {
        let catalog = router.catalog();
        if !catalog.may_lag && catalog.cluster().nodes.contains_key(&node) {
            if catalog.users().configured_on(node).eq(&own) {
                return;
            }
            let change = UserChange::Configure(node, own.clone());
            if change_user(&router, Principal::default(), change)
                .await
                .is_ok()
            {
                return;
            }
        }
        router.host.sleep(RETRY_PAUSE).await;
    }
}

/// Says so if, once the node knows the users, none of them could administer it.
pub async fn check_for_admin(router: Rc<Router>) {
    while !router.knows_rights.get() {
        router.host.sleep(RETRY_PAUSE).await;
    }
    let users = router.users();
    if users.has_authentication() && !users.has_admin() {
        tracing::error!(
            "authentication is on, and no user who can log in has the permission admin; add one to \
             security.users"
        );
    }
}

async fn apply(controller: &Controller, asked: ChangeUser) -> Result<(), Error> {
    let ChangeUser(change, caller) = asked;
    let router = &controller.router;
    let _guard = controller.cluster_lock.lock().await;
    let replica = controller.settled().await?;
    if !matches!(change, UserChange::Configure(..)) {
        check_logged_in(router, &caller)?;
    }
    let stored = Users::clone(replica.state().users());
    let entry = (stored.seen_from(router.context.node, &router.options.users)).plan(change)?;
    commit(&replica, &CatalogEntry::User(entry.clone())).await?;
    match entry {
        UserEntry::Put(user) => {
            let permissions = Vec::from_iter(user.permissions.iter().map(|it| it.name()));
            tracing::info!(user = &*user.name, ?permissions, ?caller, "user defined");
        }
        UserEntry::Remove(name) => tracing::info!(user = &*name, ?caller, "user removed"),
        UserEntry::Configure(node, users) => {
            tracing::info!(%node, count = users.len(), "a node's configured users changed");
        }
    }
    controller.await_propagation().await;
    Ok(())
}
