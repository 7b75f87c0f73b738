//! Changes to users, and telling the cluster of those in this node's configuration.

use std::rc::Rc;

use millrace_state::access::{AccessError, UserChange, UserEntry, Users};
use millrace_state::catalog::CatalogEntry;
use millrace_state::{Error, LaneId};
use serde::{Deserialize, Serialize};

use super::{Controller, RETRY_PAUSE, commit};
use crate::cluster::{Call, Op};
use crate::mesh::Responder;
use crate::{Caller, Shard};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ChangeUser(UserChange, Caller);

impl Call for ChangeUser {
    const OP: Op = Op::ChangeUser;
    const IS_REPEATABLE: bool = false;
    type Reply = ();

    fn serve(self, shard: &Rc<Shard>, _: LaneId, responder: Responder<()>) {
        let own = shard.clone();
        shard.host.spawn(Box::pin(async move {
            responder.send(own.controller().change_user(&own, self).await);
        }));
    }
}

impl Shard {
    /// Every live node has the change by the time it is answered.
    pub async fn change_user(
        self: &Rc<Self>,
        caller: Caller,
        change: UserChange,
    ) -> Result<(), Error> {
        self.ask(LaneId::CATALOG, ChangeUser(change, caller)).await
    }

    /// Returns once the catalog has this node's configured users as they are now.
    pub(crate) async fn register_users(self: Rc<Self>) {
        let (node, own) = (self.context.node, self.options.users.list());
        loop {
            let catalog = self.catalog();
            if !catalog.may_lag && catalog.cluster().nodes.contains_key(&node) {
                if catalog.users().configured_on(node).eq(&own) {
                    return;
                }
                let change = UserChange::Configure(node, own.clone());
                if self.change_user(Caller::default(), change).await.is_ok() {
                    return;
                }
            }
            self.host.sleep(RETRY_PAUSE).await;
        }
    }

    /// A node that has yet to hear of the first user passes on anonymous changes to the catalog,
    /// so their leader turns them away.
    pub(super) fn check_known(&self, caller: &Caller) -> Result<(), Error> {
        match caller.principal.is_some() || self.users().is_empty() {
            true => Ok(()),
            false => Err(AccessError::LoginRequired.into()),
        }
    }
}

impl Controller {
    async fn change_user(&self, shard: &Rc<Shard>, asked: ChangeUser) -> Result<(), Error> {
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
