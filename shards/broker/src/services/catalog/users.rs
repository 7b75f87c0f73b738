//! Changes to users, and telling the cluster of those in this node's configuration.

use std::rc::Rc;

use millrace_replication::Responder;
use millrace_replication::cluster::Op;
use millrace_state::access::{AccessError, UserChange, UserEntry, Users};
use millrace_state::catalog::CatalogEntry;
use millrace_state::{Error, LaneId};
use serde::{Deserialize, Serialize};

use super::{Controller, RETRY_PAUSE, commit};
use crate::lane::Principal;
use crate::routing::{Call, Router};

#[derive(Clone, Serialize, Deserialize)]
pub struct ChangeUser(UserChange, Principal);

impl Call for ChangeUser {
    const OP: Op = Op(33);
    const IS_FOR_CATALOG: bool = true;
    const IS_REPEATABLE: bool = false;
    type Reply = ();

    fn serve(self, shard: &Rc<Router>, _: LaneId, responder: Responder<()>) {
        let own = shard.clone();
        shard.host.spawn(Box::pin(async move {
            responder.send(own.controller().change_user(&own, self).await);
        }));
    }
}

impl Router {
    /// Every live node has the change by the time it is answered.
    pub async fn change_user(
        self: &Rc<Self>,
        caller: Principal,
        change: UserChange,
    ) -> Result<(), Error> {
        self.ask(LaneId::CATALOG, ChangeUser(change, caller)).await
    }

    /// Returns once the catalog has this node's configured users as they are now.
    pub async fn register_users(self: Rc<Self>) {
        let (node, own) = (self.context.node, self.options.users.list());
        loop {
            let catalog = self.catalog();
            if !catalog.may_lag && catalog.cluster().nodes.contains_key(&node) {
                if catalog.users().configured_on(node).eq(&own) {
                    return;
                }
                let change = UserChange::Configure(node, own.clone());
                if self.change_user(Principal::default(), change).await.is_ok() {
                    return;
                }
            }
            self.host.sleep(RETRY_PAUSE).await;
        }
    }

    /// A node that has yet to hear of the first user passes on anonymous changes to the catalog,
    /// so their leader turns them away.
    pub fn check_known(&self, caller: &Principal) -> Result<(), Error> {
        match caller.name.is_some() || self.users().is_empty() {
            true => Ok(()),
            false => Err(AccessError::LoginRequired.into()),
        }
    }
}

impl Controller {
    async fn change_user(&self, shard: &Rc<Router>, asked: ChangeUser) -> Result<(), Error> {
        let ChangeUser(change, caller) = asked;
        let _turn = self.cluster_turn.lock().await;
        let replica = self.settled().await?;
        if !matches!(change, UserChange::Configure(..)) {
            shard.check_known(&caller)?;
        }
        let stored = Users::clone(replica.state().users());
        let entry = (stored.seen_from(shard.context.node, &shard.options.users)).plan(change)?;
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
        self.spread(shard).await;
        Ok(())
    }
}
