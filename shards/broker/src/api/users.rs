//! Listing and changing users. Tokens arrive hashed, and no reply carries one.

use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;

use millrace_model::Permission;
use millrace_state::Error;
use millrace_state::access::{
    AccessError, Credential, Hash, Permissions, Quotas, Secret, User, UserChange, UserEdit,
    check_user_name,
};

use super::access::Access;
use super::quotas;
use super::request::Request;
use super::scope::Scope;
use crate::services::catalog::change_user;

/// Asks for every user, in the order of their names.
pub struct ListUsers;

pub struct ListedUser {
    pub name: Arc<str>,
    pub permissions: Permissions,
    pub quotas: Quotas,
    /// It is in some node's configuration file, and can be changed only there.
    pub is_configured: bool,
    /// The mechanism and the iterations of each of its credentials.
    pub credentials: Vec<(Hash, u32)>,
}

impl Request for ListUsers {
    const ACCESS: Access = Access::needs(&[Permission::Admin]);
    type Reply = Vec<ListedUser>;
    type Error = Error;

    async fn run(self, scope: &Rc<Scope>) -> Result<Vec<ListedUser>, Error> {
        scope.router.current_catalog().await?;
        let users = scope.router.users();
        let describe = |user: Arc<User>| ListedUser {
            name: user.name.clone(),
            permissions: user.permissions,
            quotas: quotas::byte_rates(scope, &user),
            is_configured: users.is_configured(&user.name),
            credentials: Vec::from_iter(user.secret.iter().map(|(hash, it)| (hash, it.iterations))),
        };
        Ok(users.list().into_iter().map(describe).collect())
    }
}

/// Adds, alters or removes a user. Every live node knows by the time it is answered.
pub struct ChangeUser {
    pub name: Arc<str>,
    pub action: UserAction,
}

pub enum UserAction {
    Add {
        permissions: Permissions,
        quotas: Quotas,
        secret: Box<Secret>,
    },
    Amend(Vec<UserEdit>),
    /// It succeeds with no change if that is so already, even for a configured user.
    SetPermission {
        permission: Permission,
        is_granted: bool,
    },
    Remove,
}

impl Request for ChangeUser {
    const ACCESS: Access = Access::needs(&[Permission::Admin]);
    type Reply = ();
    type Error = Error;

    async fn run(self, scope: &Rc<Scope>) -> Result<(), Error> {
        let (router, Self { name, action }) = (&scope.router, self);
        match action {
            UserAction::Add {
                permissions,
                quotas,
                secret,
            } => {
                check_user_name(&name)?;
                let user = User {
                    name,
                    permissions,
                    quotas,
                    secret: *secret,
                    generation: router.host.random(),
                };
                change_user(router, scope.principal(), UserChange::Add(Arc::new(user))).await
            }
            UserAction::Amend(edits) => amend(scope, name, edits).await,
            UserAction::SetPermission {
                permission,
                is_granted,
            } => {
                let has = router
                    .users()
                    .find(&name)
                    .map(|user| user.permissions.meets(permission));
                let edit = if is_granted {
                    UserEdit::Grant
                } else {
                    UserEdit::Revoke
                };
                match has == Some(is_granted) {
                    true => Ok(()),
                    false => {
                        amend(
                            scope,
                            name,
                            vec![edit(Permissions::default().with(permission, true))],
                        )
                        .await
                    }
                }
            }
            UserAction::Remove => {
                check_not_configured(scope, &name)?;
                change_user(router, scope.principal(), UserChange::Remove(name)).await
            }
        }
    }
}

/// Gives a user a new token, which ends every login made with the old one. Administrators may set
/// anybody's. Users may set their own if they logged in with it, so that a JWT that expires cannot be
/// traded for a token that does not.
pub struct SetToken<'a> {
    pub name: Arc<str>,
    /// Hashes the token. That is slow, so it runs only for a caller who is allowed.
    pub secret: Pin<Box<dyn Future<Output = Result<Secret, Error>> + 'a>>,
}

impl Request for SetToken<'_> {
    const ACCESS: Access = Access::needs(&[Permission::Login]);
    type Reply = ();
    type Error = Error;

    async fn run(self, scope: &Rc<Scope>) -> Result<(), Error> {
        let authorize = || match scope.has_token_of(&self.name) {
            true => Ok(()),
            false => scope.admit(&[Permission::Admin]),
        };
        authorize()?;
        let secret = self.secret.await?;
        authorize()?;
        let generation = scope.router.host.random();
        amend(
            scope,
            self.name,
            vec![UserEdit::Token { secret, generation }],
        )
        .await
    }
}

/// Sets or deletes a user's SCRAM credentials, together. A user that is absent is made, with no
/// permissions.
pub struct SetCredentials {
    pub name: Arc<str>,
    /// `None` deletes.
    pub credentials: Vec<(Hash, Option<Credential>)>,
}

impl Request for SetCredentials {
    const ACCESS: Access = ChangeUser::ACCESS;
    type Reply = ();
    type Error = Error;

    async fn run(self, scope: &Rc<Scope>) -> Result<(), Error> {
        check_not_configured(scope, &self.name)?;
        let change = UserChange::SetCredentials {
            name: self.name,
            credentials: self.credentials,
            generation: scope.router.host.random(),
        };
        change_user(&scope.router, scope.principal(), change).await
    }
}

async fn amend(scope: &Scope, name: Arc<str>, edits: Vec<UserEdit>) -> Result<(), Error> {
    check_not_configured(scope, &name)?;
    quotas::drop_replaced(scope, &name, &edits).await?;
    change_user(
        &scope.router,
        scope.principal(),
        UserChange::Amend(name, edits),
    )
    .await
}

/// The catalog's leader checks this too, but may not know this node's configured users yet.
fn check_not_configured(scope: &Scope, name: &str) -> Result<(), Error> {
    match scope.router.users().is_configured(name) {
        true => Err(AccessError::Configured.into()),
        false => Ok(()),
    }
}
