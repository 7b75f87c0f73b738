//! Listing and changing users. Tokens arrive hashed, and no reply carries one or a signing secret.

use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;

use millrace_model::acl::AclOperation;
use millrace_state::Error;
use millrace_state::access::{
    AccessError, Credential, Hash, Permission, Permissions, Quotas, Secret, User, UserChange,
    UserEdit, check_user_name,
};

use super::access::{Access, Names, Need};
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
    pub has_signing_secret: bool,
}

impl Request for ListUsers {
    const ACCESS: Access = Access::needs(&[Need::cluster(AclOperation::Describe)]);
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
            has_signing_secret: user.secret.signing.is_some(),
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
    Remove,
}

impl Request for ChangeUser {
    const ACCESS: Access = Access::needs(&[Need::cluster(AclOperation::Alter)]);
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
                change(scope, UserChange::Add(Arc::new(user))).await
            }
            UserAction::Amend(edits) => amend(scope, name, edits).await,
            UserAction::Remove => {
                check_not_configured(scope, &name)?;
                change(scope, UserChange::Remove(name)).await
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
    const ACCESS: Access = Access::LOGIN;
    type Reply = ();
    type Error = Error;

    async fn run(self, scope: &Rc<Scope>) -> Result<(), Error> {
        let authorize = || match scope.has_token_of(&self.name) {
            true => Ok(()),
            false => scope.admit(ChangeUser::ACCESS, Names::default()),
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
        let set = UserChange::SetCredentials {
            name: self.name,
            credentials: self.credentials,
            generation: scope.router.host.random(),
        };
        change(scope, set).await
    }
}

async fn amend(scope: &Scope, name: Arc<str>, edits: Vec<UserEdit>) -> Result<(), Error> {
    check_not_configured(scope, &name)?;
    quotas::drop_replaced(scope, &name, &edits).await?;
    change(scope, UserChange::Amend(name, edits)).await
}

async fn change(scope: &Scope, change: UserChange) -> Result<(), Error> {
    let changed = change_user(&scope.router, scope.principal(), change.clone()).await;
    let permitting = |permissions: &Permissions| {
        let names = Vec::from_iter(permissions.iter().map(Permission::name));
        format!("permissions={}", names.join(","))
    };
    let (action, name, detail) = match &change {
        UserChange::Add(user) => ("user.add", &user.name, permitting(&user.permissions)),
        UserChange::Amend(name, edits) => {
            let describe = |edit: &UserEdit| match edit {
                UserEdit::Permissions(all) => permitting(all),
                UserEdit::Token { .. } => "token".into(),
                UserEdit::SigningSecret(Some(_)) => "signing_secret=set".into(),
                UserEdit::SigningSecret(None) => "signing_secret=removed".into(),
                other => format!("{other:?}"),
            };
            let edits = Vec::from_iter(edits.iter().map(describe));
            ("user.alter", name, edits.join(" "))
        }
        UserChange::SetCredentials { name, .. } => ("user.alter", name, "credentials".into()),
        UserChange::Remove(name) => ("user.remove", name, String::new()),
        UserChange::Configure(..) => unreachable!("only a node that starts sends it"),
    };
    scope.audit_change(action, name, detail, &changed);
    changed
}

/// The catalog's leader checks this too, but may not know this node's configured users yet.
fn check_not_configured(scope: &Scope, name: &str) -> Result<(), Error> {
    match scope.router.users().is_configured(name) {
        true => Err(AccessError::Configured.into()),
        false => Ok(()),
    }
}
