//! A topic's policy: who may read and write its records.
//!
//! A dead-letter topic holds its source's records, and a redrive feeds them back. So a caller must
//! pass the source's policy as well as its own.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::catalog::Definition;
use crate::settings::{AuthPolicy, Settings, invalid};
use crate::{Catalog, Error, Operation, Topic};

/// On an access list, any authenticated caller.
const ANY_USER: &str = "*";
/// Dead letters of dead letters are followed this far. Names that are used again can form a ring.
const LINEAGE_MAX: usize = 16;

/// One statement of a policy, as Kafka's ACL requests see it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Rule {
    /// A principal on an access list.
    Allow(Operation, String),
    /// `deny_read` or `deny_write`.
    DenyAll(Operation),
}

fn list_name(operation: Operation) -> &'static str {
    match operation {
        Operation::Read => "read_acl",
        Operation::Write => "write_acl",
    }
}

impl Settings {
    fn list(&self, operation: Operation) -> &[String] {
        match operation {
            Operation::Read => &self.read_acl,
            Operation::Write => &self.write_acl,
        }
    }

    fn allows(&self, operation: Operation, principal: Option<&str>) -> bool {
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
    pub fn access_rules(&self) -> Vec<Rule> {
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

    /// The changes of settings after which `rule` holds, or no longer does.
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
                let reason = format!("it is {}, which cannot hold this rule too", other.as_str());
                return Err(invalid("auth_policy", reason));
            }
        })
    }
}

impl Catalog {
    /// Applies the policy of `topic` to a caller. `None` is anonymous, and is on no list.
    pub fn authorize(
        &self,
        topic: &Topic,
        operation: Operation,
        principal: Option<&str>,
    ) -> Result<(), Error> {
        match (self.lineage(topic)).all(|it| it.settings.allows(operation, principal)) {
            true => Ok(()),
            false => Err(Error::Denied {
                topic: topic.name.clone(),
                operation,
            }),
        }
    }

    /// A topic, the one whose dead letters it holds, and so on.
    fn lineage<'a>(&'a self, topic: &'a Topic) -> impl Iterator<Item = &'a Topic> {
        let source = |topic: &&'a Topic| {
            let (name, _) = topic.dead_letters_of.as_ref()?;
            self.topic(name).ok().map(Arc::as_ref)
        };
        std::iter::successors(Some(topic), source).take(LINEAGE_MAX)
    }

    /// The dead-letter topics of `source`, each with lists of just those whom it lets in now.
    /// They outlive it, and must not open up when it goes.
    pub(crate) fn seal_dead_letters(&self, source: &Topic) -> Vec<Definition> {
        let is_open = |topic: &Topic| topic.settings.auth_policy == AuthPolicy::Open;
        if self.lineage(source).all(is_open) {
            return Vec::new();
        }
        let seal = |topic: &Arc<Topic>| {
            let mut sealed = topic.definition.clone();
            sealed.revision += 1;
            (sealed.given).insert("auth_policy".into(), AuthPolicy::Acl.as_str().into());
            for operation in [Operation::Read, Operation::Write] {
                let named = (self.lineage(topic)).flat_map(|it| it.settings.list(operation));
                let mut names = BTreeSet::from_iter(named.map(String::as_str).chain([ANY_USER]));
                names.retain(|name| self.authorize(topic, operation, Some(*name)).is_ok());
                (sealed.given).insert(list_name(operation).into(), Vec::from_iter(names).join(","));
            }
            sealed
        };
        let serves_source = |topic: &&Arc<Topic>| {
            (topic.dead_letters_of.as_ref()).is_some_and(|(name, _)| *name == source.name)
        };
        self.topics().filter(serves_source).map(seal).collect()
    }
}
