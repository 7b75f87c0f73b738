//! Changes to client quotas.

use std::rc::Rc;

use millrace_replication::Responder;
use millrace_replication::cluster::Op;
use millrace_runtime::pace;
use millrace_state::catalog::CatalogEntry;
use millrace_state::quotas::{PROTOCOL, QuotaChange};
use millrace_state::{Error, LaneId};
use serde::{Deserialize, Serialize};

use super::controller::{Controller, check_logged_in, commit_encoded};
use crate::lane::Principal;
use crate::routing::{Call, Router};

/// The most changes in one call, and so in one entry.
const CALL_CHANGES_MAX: usize = 128;

type Results = Vec<Result<(), Error>>;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct ChangeQuotas {
    changes: Vec<QuotaChange>,
    is_dry_run: bool,
    caller: Principal,
}

impl Call for ChangeQuotas {
    const OP: Op = Op(170);
    const IS_FOR_CATALOG: bool = true;
    /// A late copy could undo a later change.
    const IS_REPEATABLE: bool = false;
    type Reply = Results;

    fn serve(self, router: &Rc<Router>, _: LaneId, responder: Responder<Results>) {
        Controller::serve(router, responder, async |controller| {
            self.apply(controller).await
        });
    }
}

/// Makes the changes in order, and gives a result for each. Every live node has them by the time it
/// returns.
pub async fn change_quotas(
    router: &Router,
    caller: Principal,
    changes: &[QuotaChange],
    is_dry_run: bool,
) -> Result<Results, Error> {
    router.catalog().cluster().check_protocol(PROTOCOL)?;
    let mut results = Vec::with_capacity(changes.len());
    for some in changes.chunks(CALL_CHANGES_MAX) {
        // Only what has been checked is of a bounded size.
        let sound = some.iter().filter(|change| change.check().is_ok());
        let call = ChangeQuotas {
            changes: sound.cloned().collect(),
            is_dry_run,
            caller: caller.clone(),
        };
        let mut made = router.ask(LaneId::CATALOG, call).await.map(Vec::into_iter);
        let mut next = || match &mut made {
            Ok(made) => made.next().unwrap_or(Err(Error::NotReady)),
            Err(error) => Err(error.clone()),
        };
        results.extend(some.iter().map(|it| it.check().and_then(|()| next())));
    }
    Ok(results)
}

impl ChangeQuotas {
    async fn apply(self, controller: &Controller) -> Result<Results, Error> {
        let (router, caller) = (&controller.router, &self.caller);
        let _guard = controller.cluster_lock.lock().await;
        let replica = controller.settled().await?;
        check_logged_in(router, caller)?;
        let (mut catalog, term) = (replica.state().clone(), replica.term());
        catalog.cluster().check_protocol(PROTOCOL)?;
        let (mut results, mut entries, mut of_users) = (Vec::new(), Vec::new(), Vec::new());
        for change in &self.changes {
            pace().await;
            let users = (catalog.users()).seen_from(router.context.node, &router.options.users);
            let (entry, of_user) = match catalog.quotas().plan(&users, change) {
                Ok(plan) => plan,
                Err(error) => {
                    results.push(Err(error));
                    continue;
                }
            };
            let of_user = of_user.map(CatalogEntry::User);
            let planned = [CatalogEntry::Quotas(vec![entry.clone()])];
            for planned in planned.into_iter().chain(of_user.clone()) {
                catalog.apply(planned).map_err(Error::failed)?;
            }
            entries.push(entry);
            of_users.extend(of_user);
            results.push(Ok(()));
        }
        if self.is_dry_run || entries.is_empty() {
            return Ok(results);
        }
        // Planning gave way, so another leader may have come between.
        if replica.term() != term {
            return Err(Error::not_leader(LaneId::CATALOG));
        }
        // A crash between the two leaves the user's record, and so the old rate, in force.
        let all = [CatalogEntry::Quotas(entries.clone())];
        let encoded = all.iter().chain(&of_users).map(CatalogEntry::encode);
        commit_encoded(&replica, encoded.collect()).await?;
        for entry in entries {
            let rates = Vec::from_iter(entry.rates.iter().map(|(key, it)| (key.name(), it.get())));
            tracing::info!(entity = ?entry.entity.to_string(), ?rates, ?caller, "quotas changed");
            pace().await;
        }
        controller.await_propagation().await;
        Ok(results)
    }
}
