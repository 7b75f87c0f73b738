//! A topic's access policy: the settings `auth_policy`, `read_acl` and `write_acl`.

use super::Given;
use super::values::{AuthPolicy, Settings, invalid};
use crate::access::{Rule, check_user_name};
use crate::error::{Error, Operation};

/// On an access list, any authenticated caller.
pub(crate) const ANY_USER: &str = "*";

pub(crate) fn list_name(operation: Operation) -> &'static str {
    match operation {
        Operation::Read => "read_acl",
        Operation::Write => "write_acl",
    }
}

/// Refuses a list among `changes` that would not do what it seems to. `given` includes them.
pub(crate) fn check_access_lists(given: &Given, changes: &[(String, String)]) -> Result<(), Error> {
    for operation in [Operation::Read, Operation::Write] {
        let setting = list_name(operation);
        if !changes.iter().any(|(name, _)| name == setting) {
            continue;
        }
        let settings = Settings::from_given(given)?;
        let names = settings.list(operation);
        if !names.is_empty() && settings.auth_policy != AuthPolicy::Acl {
            return Err(invalid(
                setting,
                "it holds only with auth_policy=acl".into(),
            ));
        }
        if (names.iter()).any(|name| name != ANY_USER && check_user_name(name).is_err()) {
            return Err(invalid(
                setting,
                "it lists whole names of users, or * for all".into(),
            ));
        }
    }
    Ok(())
}

impl Settings {
    pub(crate) fn list(&self, operation: Operation) -> &[String] {
        match operation {
            Operation::Read => &self.read_acl,
            Operation::Write => &self.write_acl,
        }
    }

    pub(crate) fn allows(&self, operation: Operation, principal: Option<&str>) -> bool {
        match self.auth_policy {
            AuthPolicy::Open => true,
            AuthPolicy::DenyRead => operation != Operation::Read,
            AuthPolicy::DenyWrite => operation != Operation::Write,
            AuthPolicy::Acl => principal.is_some_and(|principal| {
                (self.list(operation).iter()).any(|name| name == principal || name == ANY_USER)
            }),
        }
    }

    /// The rules that are in force.
    fn access_rules(&self) -> Vec<Rule> {
        let listed = |operation| {
            (self.list(operation).iter()).map(move |name| Rule::Allow(operation, name.clone()))
        };
        match self.auth_policy {
            AuthPolicy::Open => Vec::new(),
            AuthPolicy::DenyRead => vec![Rule::DenyAll(Operation::Read)],
            AuthPolicy::DenyWrite => vec![Rule::DenyAll(Operation::Write)],
            AuthPolicy::Acl => (listed(Operation::Read).chain(listed(Operation::Write))).collect(),
        }
    }

    /// The changes to settings that add `rule`, or remove it unless it `holds`.
    pub(crate) fn changes_for(
        &self,
        rule: &Rule,
        holds: bool,
    ) -> Result<Vec<(String, String)>, Error> {
        if self.access_rules().contains(rule) == holds {
            return Ok(Vec::new());
        }
        let policy = |policy: AuthPolicy| ("auth_policy".to_owned(), policy.as_str().to_owned());
        Ok(match (rule, self.auth_policy) {
            (Rule::DenyAll(_), _) if !holds => vec![policy(AuthPolicy::Open)],
            (Rule::DenyAll(Operation::Read), AuthPolicy::Open) => {
                vec![policy(AuthPolicy::DenyRead)]
            }
            (Rule::DenyAll(_), AuthPolicy::Open) => vec![policy(AuthPolicy::DenyWrite)],
            (Rule::Allow(operation, name), AuthPolicy::Open | AuthPolicy::Acl) => {
                let others = self.list(*operation).iter().filter(|other| *other != name);
                let names = Vec::from_iter(others.chain(holds.then_some(name)).map(String::as_str));
                let list = (list_name(*operation).to_owned(), names.join(","));
                vec![policy(AuthPolicy::Acl), list]
            }
            (_, other) => {
                let reason = format!(
                    "it is {}, which cannot be combined with this rule",
                    other.as_str()
                );
                return Err(invalid("auth_policy", reason));
            }
        })
    }
}
