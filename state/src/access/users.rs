//! The users of a cluster: those that commands made, and those in each node's configuration.

use std::sync::Arc;

use imbl::OrdMap;
use millrace_model::NodeId;
use serde::{Deserialize, Serialize};

use super::permissions::{Permission, Permissions};
use super::secret::{CREDENTIALS_PROTOCOL, Credential, Hash, Secret, SigningSecret};
use crate::error::{AccessError, Error, Operation};

/// The most users that commands may create. A configuration file may define as many again.
pub const USERS_MAX: usize = 10_000;
/// The longest token that can be set, or used to log in.
pub const TOKEN_BYTES_MAX: usize = 1024;
const NAME_BYTES_MAX: usize = 128;

/// Bytes a second through each node. `None` is no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Quotas {
    pub write: Option<u64>,
    pub read: Option<u64>,
}

impl Quotas {
    pub fn of(self, operation: Operation) -> Option<u64> {
        match operation {
            Operation::Write => self.write,
            Operation::Read => self.read,
        }
    }
}

/// A principal that can log in. Only hashes of its token are kept.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct User {
    pub name: Arc<str>,
    pub permissions: Permissions,
    pub quotas: Quotas,
    pub secret: Secret,
    /// Changes with each new token, which ends the logins made with the old one.
    pub generation: u64,
}

/// Refuses a name that is not 1 to 128 of `A-Z a-z 0-9 . _ - @ + / : |`.
pub fn check_user_name(name: &str) -> Result<(), AccessError> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-@+/:|".contains(&byte);
    // As the value of an access list, it would reset that setting.
    let is_reserved = name == millrace_model::topic::DEFAULT_SETTING;
    match (1..=NAME_BYTES_MAX).contains(&name.len()) && name.bytes().all(is_allowed) && !is_reserved
    {
        true => Ok(()),
        false => Err(AccessError::InvalidName),
    }
}

/// The token in a file's text, or what is wrong with that file.
pub fn token_in(text: &str) -> Result<&str, String> {
    match text.trim_ascii() {
        "" => Err("holds no token".into()),
        token if token.contains(['\r', '\n']) => Err("holds several lines".into()),
        token if token.len() > TOKEN_BYTES_MAX || token.contains('\0') => Err(format!(
            "must hold one line of UTF-8 text, of 1 to {TOKEN_BYTES_MAX} bytes"
        )),
        token => Ok(token),
    }
}

/// One change to an existing user.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum UserEdit {
    Permissions(Permissions),
    Grant(Permissions),
    Revoke(Permissions),
    Quota(Operation, Option<u64>),
    /// It leaves the signing secret as it is.
    Token {
        secret: Secret,
        generation: u64,
    },
    SigningSecret(Option<SigningSecret>),
}

/// A change that a client, or a node that has started, asks for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum UserChange {
    Add(Arc<User>),
    Amend(Arc<str>, Vec<UserEdit>),
    Remove(Arc<str>),
    /// The users in this node's configuration are now these.
    Configure(NodeId, Vec<Arc<User>>),
    /// Sets or deletes credentials, one for each mechanism. It makes a user that is absent, and
    /// removes one that is left with nothing. Replacing or deleting one starts `generation`.
    SetCredentials {
        name: Arc<str>,
        credentials: Vec<(Hash, Option<Credential>)>,
        generation: u64,
    },
}

impl UserChange {
    /// What every node must speak before this is sent to one.
    pub fn protocol(&self) -> u16 {
        match self {
            Self::Add(user) => user.secret.protocol(),
            Self::Configure(_, users) => protocol_of(users),
            Self::SetCredentials { .. } => CREDENTIALS_PROTOCOL,
            Self::Amend(_, edits)
                if edits
                    .iter()
                    .any(|it| matches!(it, UserEdit::SigningSecret(_))) =>
            {
                CREDENTIALS_PROTOCOL
            }
            Self::Amend(..) | Self::Remove(_) => 1,
        }
    }
}

fn protocol_of(users: &[Arc<User>]) -> u16 {
    let each = users.iter().map(|user| user.secret.protocol());
    each.max().unwrap_or(1)
}

/// A change as the catalog's log and checkpoints hold it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum UserEntry {
    Put(Arc<User>),
    Remove(Arc<str>),
    Configure(NodeId, Vec<Arc<User>>),
}

impl UserEntry {
    /// What every node must speak before this is written.
    pub fn protocol(&self) -> u16 {
        match self {
            Self::Put(user) => user.secret.protocol(),
            Self::Configure(_, users) => protocol_of(users),
            Self::Remove(_) => 1,
        }
    }
}

/// What a node's configuration says of client certificates and JWTs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ExternalLogins {
    #[default]
    Off,
    /// Certificates admit connections, and name nobody. Authentication is on all the same.
    Nameless,
    /// A certificate or a JWT names a user.
    On,
}

type ByName = OrdMap<Arc<str>, Arc<User>>;

/// A configured user hides a stored one of the same name.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Users {
    stored: ByName,
    /// No node has an empty table.
    configured: OrdMap<NodeId, ByName>,
    /// Not stored: it is of the node that [sees](Users::seen_from) them.
    external: ExternalLogins,
}

impl Users {
    pub fn is_empty(&self) -> bool {
        self.stored.is_empty() && self.configured.is_empty()
    }

    /// Whether every caller must say who it is.
    pub fn has_authentication(&self) -> bool {
        self.external != ExternalLogins::Off || !self.is_empty()
    }

    /// The user in force under this name: the lowest node's configured one, or else the stored.
    pub fn find(&self, name: &str) -> Option<&Arc<User>> {
        let mut tables = self.configured.values().chain([&self.stored]);
        tables.find_map(|table| table.get(name))
    }

    /// An arbitrary credential. Nodes that have the same users return the same one.
    pub fn any_credential(&self) -> Option<&Credential> {
        let tables = [&self.stored].into_iter().chain(self.configured.values());
        let mut users = tables.flat_map(ByName::values);
        users.find_map(|user| Some(user.secret.iter().last()?.1))
    }

    /// Whether some node's configuration defines the name, so that no command can change it.
    pub fn is_configured(&self, name: &str) -> bool {
        (self.configured.values()).any(|table| table.contains_key(name))
    }

    /// In the order of their names.
    pub fn configured_on(&self, node: NodeId) -> impl Iterator<Item = &Arc<User>> {
        self.configured
            .get(&node)
            .into_iter()
            .flat_map(ByName::values)
    }

    /// Each name once, in order.
    pub fn list(&self) -> Vec<Arc<User>> {
        let tables = self.configured.values().chain([&self.stored]);
        let mut users = Vec::from_iter(tables.flat_map(ByName::values).cloned());
        users.sort_by(|one, other| one.name.cmp(&other.name));
        users.dedup_by(|later, first| later.name == first.name);
        users
    }

    /// The users as `node` sees them. `own`, from its current configuration file, replaces what it
    /// registered earlier and overrides other nodes' files.
    pub fn seen_from(&self, node: NodeId, own: &Self) -> Self {
        Self {
            stored: self.stored.clone(),
            configured: own.configured.clone().union(self.configured.without(&node)),
            external: own.external,
        }
    }

    /// The users of this process's configuration, for [`Users::seen_from`].
    pub fn own(users: impl IntoIterator<Item = Arc<User>>) -> Self {
        let mut own = Self::default();
        // No node has id 0, which sorts first.
        own.apply(UserEntry::Configure(NodeId(0), Vec::from_iter(users)));
        own
    }

    pub fn external(&self) -> ExternalLogins {
        self.external
    }

    pub fn with_external(self, external: ExternalLogins) -> Self {
        Self { external, ..self }
    }

    /// Checks `change`. No command may leave a broker that has users without an administrator who
    /// can log in.
    pub fn plan(&self, change: UserChange) -> Result<UserEntry, Error> {
        let changeable = |name: &str| match self.stored.get(name) {
            _ if self.is_configured(name) => Err(AccessError::Configured),
            found => found.ok_or(AccessError::UserNotFound),
        };
        let entry = match change {
            UserChange::Configure(node, users) => return Ok(UserEntry::Configure(node, users)),
            UserChange::Add(user) => {
                self.check_new(&user.name)?;
                UserEntry::Put(user)
            }
            UserChange::Amend(name, amendments) => {
                let mut user = User::clone(changeable(&name)?);
                amendments.into_iter().for_each(|it| user.amend(it));
                UserEntry::Put(Arc::new(user))
            }
            UserChange::Remove(name) => UserEntry::Remove(changeable(&name)?.name.clone()),
            UserChange::SetCredentials {
                name,
                credentials,
                generation,
            } => {
                let user = match self.find(&name) {
                    Some(_) => User::clone(changeable(&name)?),
                    None => {
                        self.check_new(&name)?;
                        User {
                            generation,
                            ..User::unlisted(name)
                        }
                    }
                };
                user.with_credentials(credentials, generation)?
            }
        };
        let mut after = self.clone();
        after.apply(entry.clone());
        match after.has_admin() || !(self.has_admin() || self.is_empty()) {
            true => Ok(entry),
            false => Err(AccessError::NoAdmin.into()),
        }
    }

    fn check_new(&self, name: &str) -> Result<(), Error> {
        check_user_name(name)?;
        if self.find(name).is_some() {
            return Err(AccessError::UserExists.into());
        }
        match self.stored.len() < USERS_MAX {
            true => Ok(()),
            false => Err(Error::limit_exceeded("users", USERS_MAX)),
        }
    }

    /// Whether some user has the permission `admin`, and a way to log in.
    pub fn has_admin(&self) -> bool {
        let tables = self.configured.values().chain([&self.stored]);
        tables.flat_map(ByName::values).any(|user| {
            user.permissions.meets(Permission::Admin)
                && (self.external == ExternalLogins::On || user.secret.has_token())
                && self.find(&user.name) == Some(user)
        })
    }

    pub(crate) fn apply(&mut self, entry: UserEntry) {
        match entry {
            UserEntry::Put(user) => drop(self.stored.insert(user.name.clone(), user)),
            UserEntry::Remove(name) => drop(self.stored.remove(&name)),
            UserEntry::Configure(node, users) if users.is_empty() => {
                self.configured.remove(&node);
            }
            UserEntry::Configure(node, users) => {
                let named = users.into_iter().map(|user| (user.name.clone(), user));
                self.configured.insert(node, named.collect());
            }
        }
    }

    /// Stores the users that only a removed node's file defined, because dropping them could turn
    /// authentication off. Returns whether anything changed.
    pub(crate) fn adopt_from_departed(&mut self, is_member: impl Fn(NodeId) -> bool) -> bool {
        let nodes = self.configured.keys().copied();
        let departed = Vec::from_iter(nodes.filter(|node| !is_member(*node)));
        for node in &departed {
            for (name, user) in self.configured.remove(node).unwrap_or_default() {
                if !self.is_configured(&name) {
                    self.stored.insert(name, user);
                }
            }
        }
        !departed.is_empty()
    }

    /// The entries that rebuild this table.
    pub(crate) fn into_entries(self) -> impl Iterator<Item = UserEntry> {
        let stored = self.stored.into_iter().map(|(_, it)| UserEntry::Put(it));
        stored.chain(
            self.configured
                .into_iter()
                .map(|(node, table)| UserEntry::Configure(node, table.values().cloned().collect())),
        )
    }
}

impl User {
    /// A name that a certificate or a JWT gave, and that no table has.
    pub fn unlisted(name: Arc<str>) -> Self {
        Self {
            name,
            permissions: Permissions::default(),
            quotas: Quotas::default(),
            secret: Secret::default(),
            generation: 0,
        }
    }

    fn with_credentials(
        mut self,
        credentials: Vec<(Hash, Option<Credential>)>,
        generation: u64,
    ) -> Result<UserEntry, AccessError> {
        for (hash, new) in credentials {
            let is_deletion = new.is_none();
            match self.secret.replace(hash, new) {
                Some(_) => self.generation = generation,
                None if is_deletion => return Err(AccessError::CredentialNotFound),
                None => {}
            }
        }
        let has_nothing = self.secret == Secret::default()
            && (self.permissions, self.quotas) == (Permissions::default(), Quotas::default());
        Ok(match has_nothing {
            true => UserEntry::Remove(self.name),
            false => UserEntry::Put(Arc::new(self)),
        })
    }

    fn amend(&mut self, amendment: UserEdit) {
        let old = self.permissions;
        match amendment {
            UserEdit::Permissions(all) => self.permissions = all,
            UserEdit::Grant(more) => {
                self.permissions = more.iter().fold(old, |set, it| set.with(it, true));
            }
            UserEdit::Revoke(fewer) => {
                self.permissions = fewer.iter().fold(old, |set, it| set.with(it, false));
            }
            UserEdit::Quota(Operation::Write, rate) => self.quotas.write = rate,
            UserEdit::Quota(Operation::Read, rate) => self.quotas.read = rate,
            UserEdit::Token { secret, generation } => {
                let signing = self.secret.signing.take();
                (self.secret, self.generation) = (Secret { signing, ..secret }, generation);
            }
            UserEdit::SigningSecret(new) => self.secret.signing = new,
        }
    }
}
