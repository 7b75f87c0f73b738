//! Listing and changing ACLs.

use std::collections::BTreeSet;
use std::rc::Rc;

use millrace_model::acl::{Acl, AclOperation, Effect};
use millrace_runtime::pace;
use millrace_state::Error;
use millrace_state::access::{AccessError, AclChange, check_acl};

use super::access::{Access, Names, Need};
use super::request::Request;
use super::scope::Scope;
use crate::services::catalog::change_acls;

/// One that was found, and its encoding beside its name.
const ACL_BYTES: usize = 400;

fn check_enabled(scope: &Scope) -> Result<(), Error> {
    match scope.has_authentication() {
        true => Ok(()),
        false => Err(AccessError::NoUsers.into()),
    }
}

/// The stored ACLs that are wanted, and those that users' permissions stand for.
async fn find(scope: &Scope, is_wanted: impl Fn(&Acl) -> bool) -> Result<BTreeSet<Acl>, Error> {
    scope.router.current_catalog().await?;
    check_enabled(scope)?;
    let (acls, users) = (scope.router.acls(), scope.router.users().list());
    let permitted =
        (users.iter()).flat_map(|user| user.permissions.iter().flat_map(|it| it.acls(&user.name)));
    let mut found = BTreeSet::new();
    for acl in acls.iter().cloned().chain(permitted) {
        if is_wanted(&acl) {
            scope.memory.grow(ACL_BYTES + 2 * acl.name.len()).await;
            found.insert(acl);
        }
        pace().await;
    }
    Ok(found)
}

/// Lists the ACLs that pass a test, with those that users' permissions stand for.
pub struct ListAcls<F>(pub F);

impl<F: Fn(&Acl) -> bool> Request for ListAcls<F> {
    const ACCESS: Access = Access::needs(&[Need::cluster(AclOperation::Describe)]);
    type Reply = BTreeSet<Acl>;
    type Error = Error;

    async fn run(self, scope: &Rc<Scope>) -> Result<Self::Reply, Error> {
        find(scope, self.0).await
    }
}

/// What became of each ACL. Those that share an entry of the catalog fail together.
pub type AclResults = Vec<(Acl, Result<(), Error>)>;

async fn change(scope: &Scope, acls: Vec<Acl>, adds: bool) -> AclResults {
    let mut results = Vec::with_capacity(acls.len());
    for some in acls.chunks(AclChange::ACLS_MAX) {
        let (mut change, action) = (AclChange::default(), ["acl.remove", "acl.add"]);
        match adds {
            true => change.added = some.into(),
            false => change.removed = some.into(),
        }
        let changed = async {
            // A long request can outlast its caller's right.
            scope.admit(AddAcls::ACCESS, Names::default())?;
            change_acls(&scope.router, scope.principal(), change).await
        };
        let result = changed.await;
        for acl in some {
            scope.audit_change(action[usize::from(adds)], &acl.name, acl, &result);
            results.push((acl.clone(), result.clone()));
            pace().await;
        }
    }
    results
}

/// Stores ACLs, or none if one is invalid. Every live node has them by the time it is answered.
pub struct AddAcls(pub Vec<Acl>);

impl Request for AddAcls {
    const ACCESS: Access = Access::needs(&[Need::cluster(AclOperation::Alter)]);
    type Reply = AclResults;
    type Error = Error;

    async fn run(self, scope: &Rc<Scope>) -> Result<AclResults, Error> {
        check_enabled(scope)?;
        for acl in &self.0 {
            check_acl(acl)?;
            pace().await;
        }
        Ok(change(scope, self.0, true).await)
    }
}

/// Removes what [`ListAcls`] would list. A user loses each permission that stands for one of those.
pub struct RemoveAcls<F>(pub F);

impl<F: Fn(&Acl) -> bool> Request for RemoveAcls<F> {
    const ACCESS: Access = AddAcls::ACCESS;
    type Reply = AclResults;
    type Error = Error;

    async fn run(self, scope: &Rc<Scope>) -> Result<AclResults, Error> {
        // No denial is lifted while an allowance that it may hold back is in force.
        let (mut allowances, mut denials) = (Vec::new(), Vec::new());
        for acl in find(scope, self.0).await? {
            match acl.effect {
                Effect::Allow => allowances.push(acl),
                Effect::Deny => denials.push(acl),
            }
            pace().await;
        }
        let mut results = change(scope, allowances, false).await;
        match results.iter().find_map(|(_, it)| it.clone().err()) {
            Some(error) => results.extend(denials.into_iter().map(|it| (it, Err(error.clone())))),
            None => results.append(&mut change(scope, denials, false).await),
        }
        Ok(results)
    }
}
