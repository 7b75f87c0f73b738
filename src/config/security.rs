//! The `[security]` section. No error quotes a value that could be a token.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use millrace_shards::{fingerprint, hash_token};
use millrace_state::access::{
    ExternalLogins, Permissions, Quotas, SigningSecret, USERS_MAX, User, Users, check_user_name,
    token_in,
};
use millrace_state::settings;
use toml::de::DeValue;

use super::logins::Logins;
use super::origins::{ConfigError, Origins};
use super::values::{self, Parsed};
use crate::encoding::decode_text;

const USERS_KEY: &str = "security.users";
const USER_FORM: &str = r#"{ name = "admin", token_file = "admin.token", permissions = ["*"] }"#;
const EXTERNAL_USER_FORM: &str =
    r#"{ name = "the-name-in-your-certificate-or-JWT", permissions = ["*"] }"#;

/// The section as it was written.
#[derive(Clone, Debug, Default)]
pub(crate) struct Section {
    pub tls_cert: Option<PathBuf>,
    pub tls_key: Option<PathBuf>,
    pub tls_client_ca: Option<PathBuf>,
    pub is_client_certificate_optional: Option<bool>,
    pub users: Vec<Entry>,
    pub logins: Logins,
}

#[derive(Clone, Debug)]
pub(crate) struct Entry {
    name: Arc<str>,
    token_file: Option<PathBuf>,
    signing_secret_file: Option<PathBuf>,
    permissions: Permissions,
    quotas: Quotas,
}

impl Section {
    /// The error for a broker that has no users, if its settings turn authentication on.
    pub(crate) fn refuse_without_users(
        &self,
        origins: &Origins,
        users: &Users,
    ) -> Option<ConfigError> {
        let (cause, example) = match users.external() {
            ExternalLogins::Off => return None,
            ExternalLogins::Nameless => ("tls_client_ca", USER_FORM),
            ExternalLogins::On if self.logins.has_oauth() => ("OAuth", EXTERNAL_USER_FORM),
            ExternalLogins::On => ("tls_client_ca", EXTERNAL_USER_FORM),
        };
        let problem = format!(
            "{cause} turns authentication on, and there is no user, so nobody could administer this \
             broker; add one such as {example}"
        );
        Some(origins.refuse(USERS_KEY, problem))
    }

    /// Reads each user's token, of which it keeps only hashes, and its signing secret.
    pub(crate) fn load_users(
        &self,
        origins: &Origins,
        external: ExternalLogins,
    ) -> Result<Users, ConfigError> {
        let load = |entry: &Entry| {
            let refuse = |problem| origins.refuse(USERS_KEY, format!("{}: {problem}", entry.name));
            let mut user = User {
                permissions: entry.permissions,
                quotas: entry.quotas,
                ..User::unlisted(entry.name.clone())
            };
            let read = |field: &str, path: &Option<PathBuf>| {
                let bytes = origins.read_file(USERS_KEY, path);
                let bytes = bytes.map_err(|error| refuse(format!("{field}: {}", error.problem)))?;
                let Some(bytes) = bytes else {
                    return Ok::<_, ConfigError>(None);
                };
                let text = decode_text(&bytes).map_err(|it| refuse(format!("{field} {it}")))?;
                let line = token_in(&text).map_err(|it| refuse(format!("{field} {it}")))?;
                Ok(Some(line.as_bytes().to_vec()))
            };
            let signing = read("signing_secret_file", &entry.signing_secret_file)?;
            match read("token_file", &entry.token_file)? {
                Some(token) => {
                    user.secret = hash_token(&token);
                    user.generation = fingerprint(&entry.name, &token).into();
                }
                None if external == ExternalLogins::On || signing.is_some() => {}
                None => {
                    let problem =
                        "token_file is required, unless client certificates or OAuth name users";
                    return Err(refuse(problem.into()));
                }
            }
            user.secret.signing = signing.as_deref().map(SigningSecret::new);
            Ok(Arc::new(user))
        };
        let users = Result::<Vec<_>, _>::from_iter(self.users.iter().map(load));
        Ok(Users::own(users?).with_external(external))
    }
}

pub(super) fn users(value: &DeValue) -> Parsed<Vec<Entry>> {
    let items = value.as_array().filter(|items| items.len() <= USERS_MAX);
    let items = items.ok_or(format!(
        "expected a list of up to {USERS_MAX} of {USER_FORM}"
    ))?;
    let mut names = BTreeSet::new();
    let numbered = (1..).zip(items.iter()).map(|(number, item)| {
        let entry = user(item.get_ref()).map_err(|problem| format!("user {number}: {problem}"))?;
        match names.insert(entry.name.clone()) {
            true => Ok(entry),
            false => Err(format!("lists {} twice", entry.name)),
        }
    });
    numbered.collect()
}

fn user(value: &DeValue) -> Parsed<Entry> {
    let table = value.as_table().ok_or(format!("expected {USER_FORM}"))?;
    let (mut name, mut token_file, mut granted) = (None, None, None);
    let (mut quotas, mut signing_secret_file) = (Quotas::default(), None);
    for (field, value) in table {
        let (field, value) = (&**field.get_ref(), value.get_ref());
        let text = value.as_str().unwrap_or_default();
        let parsed = match field {
            "name" => (check_user_name(text).map_err(|error| error.to_string()))
                .map(|()| name = Some(text.into())),
            "token_file" | "signing_secret_file" if text.is_empty() => Err("expected a path".into()),
            "token_file" => values::path(value).map(|path| token_file = Some(path)),
            "signing_secret_file" => values::path(value).map(|path| signing_secret_file = Some(path)),
            "permissions" => permissions(value).map(|set| granted = Some(set)),
            "write_quota" => settings::rate(text).map(|rate| quotas.write = rate),
            "read_quota" => settings::rate(text).map(|rate| quotas.read = rate),
            "token" | "password" => Err("put the secret in a file, and set token_file".into()),
            "secret" | "secret_key" | "signing_secret" => Err("put the secret in a file, and set signing_secret_file".into()),
            _ => Err("expected name, token_file, signing_secret_file, permissions, write_quota or read_quota".into()),
        };
        parsed.map_err(|problem| format!("{field:?}: {problem}"))?;
    }
    Ok(Entry {
        name: name.ok_or("name is required")?,
        token_file,
        signing_secret_file,
        permissions: granted.ok_or("permissions is required")?,
        quotas,
    })
}

fn permissions(value: &DeValue) -> Parsed<Permissions> {
    let names = (value.as_array()).ok_or(r#"expected a list, such as ["topic.read", "group"]"#)?;
    Permissions::parse((names.iter()).map(|name| name.get_ref().as_str().unwrap_or_default()))
}
