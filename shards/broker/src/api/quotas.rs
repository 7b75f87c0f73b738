//! Listing and changing client quotas.

use std::collections::BTreeSet;
use std::rc::Rc;

use millrace_model::acl::AclOperation;
use millrace_model::quota::QuotaKey;
use millrace_runtime::{collect_paced, pace};
use millrace_state::Error;
use millrace_state::access::{Quotas, User, UserEdit};
use millrace_state::quotas::{QuotaChange, QuotaEntity, QuotaEntry, Rate, byte_rate};

use super::access::{Access, Need};
use super::request::Request;
use super::scope::Scope;
use crate::services::catalog::change_quotas;

/// An entity and its rates, as they are listed and as an adapter holds them.
const ENTITY_BYTES: usize = 1024;

/// Asks for the quotas of the entities that `filter` takes, in the entities' order.
pub struct ListQuotas<'a> {
    pub filter: &'a dyn Fn(&QuotaEntity) -> bool,
}

impl Request for ListQuotas<'_> {
    const ACCESS: Access = Access::needs(&[Need::cluster(AclOperation::DescribeConfigs)]);
    type Reply = Vec<QuotaEntry>;
    type Error = Error;

    fn cost(&self, scope: &Scope) -> usize {
        scope.router.catalog().quotas().entities().len() * ENTITY_BYTES
    }

    async fn run(self, scope: &Rc<Scope>) -> Result<Vec<QuotaEntry>, Error> {
        let (catalog, users) = (scope.router.current_catalog().await?, scope.router.users());
        let with_rates = (users.list().into_iter())
            .filter(|user| user.quotas != Quotas::default())
            .map(|user| QuotaEntity::user(&user.name));
        let all = catalog.quotas().entities().cloned().chain(with_rates);
        let mut entries = Vec::new();
        for entity in collect_paced::<_, BTreeSet<_>>(all).await {
            if (self.filter)(&entity) {
                let rates = catalog.quotas().of(&users, &entity);
                entries.push(QuotaEntry { entity, rates });
            }
            pace().await;
        }
        Ok(entries)
    }
}

/// Changes the quotas of some entities, each whole or not at all, and with its own result. Every
/// live node knows by the time it is answered.
pub struct ChangeQuotas<'a> {
    pub changes: &'a [QuotaChange],
    /// Only checks them.
    pub is_dry_run: bool,
}

impl Request for ChangeQuotas<'_> {
    const ACCESS: Access = Access::needs(&[Need::cluster(AclOperation::AlterConfigs)]);
    type Reply = Vec<Result<(), Error>>;
    type Error = Error;

    async fn run(self, scope: &Rc<Scope>) -> Result<Self::Reply, Error> {
        let router = &scope.router;
        let made = change_quotas(router, scope.principal(), self.changes, self.is_dry_run).await;
        for (at, change) in self.changes.iter().enumerate().filter(|_| !self.is_dry_run) {
            let result = made.as_ref().map_err(Error::clone);
            let result = result.and_then(|each| each[at].clone());
            let rate = |(key, rate): &(QuotaKey, Option<Rate>)| match rate {
                Some(rate) => format!("{}={}", key.name(), rate.get()),
                None => format!("{}=none", key.name()),
            };
            let detail = Vec::from_iter(change.rates.iter().map(rate)).join(" ");
            scope.audit_change("quota.change", &change.entity.to_string(), detail, &result);
            pace().await;
        }
        made
    }
}

/// The user's byte rates, whether they were set on the user or as client quotas.
pub(super) fn byte_rates(scope: &Scope, user: &User) -> Quotas {
    let in_table = scope.router.catalog().quotas().byte_rates(&user.name);
    Quotas {
        write: user.quotas.write.or(in_table.write),
        read: user.quotas.read.or(in_table.read),
    }
}

/// Takes out of the table of client quotas the byte rates that `edits` are about to replace.
pub(super) async fn drop_replaced(
    scope: &Scope,
    user: &str,
    edits: &[UserEdit],
) -> Result<(), Error> {
    let in_table = scope.router.catalog().quotas().byte_rates(user);
    let removed = edits.iter().filter_map(|edit| match edit {
        UserEdit::Quota(operation, _) if in_table.of(*operation).is_some() => {
            Some((byte_rate(*operation), None))
        }
        _ => None,
    });
    let change = QuotaChange {
        entity: QuotaEntity::user(user),
        rates: removed.collect(),
    };
    if change.rates.is_empty() {
        return Ok(());
    }
    let made = change_quotas(&scope.router, scope.principal(), &[change], false).await?;
    made.into_iter().collect()
}
