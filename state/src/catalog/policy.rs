//! A topic's access policy, which a dead-letter topic shares with its sources.

use std::collections::BTreeSet;
use std::sync::Arc;

use millrace_model::TopicId;

use super::{Catalog, Definition, Topic};
use crate::error::{Error, Operation};
use crate::settings::{ANY_USER, AuthPolicy, list_name};

/// The most sources of a dead-letter topic, and of those in turn, that are followed. Its own come
/// first, and always fit.
const SOURCE_CHAIN_MAX: usize = 256;

impl Catalog {
    /// Checks the policy of `topic` for a caller. `None` is anonymous, and is on no list.
    ///
    /// A dead-letter topic holds its source's records, and a redrive feeds them back. So a caller
    /// must pass the source's policy too.
    pub fn authorize(
        &self,
        topic: &Topic,
        operation: Operation,
        principal: Option<&str>,
    ) -> Result<(), Error> {
        match (self.source_chain(topic)).all(|it| it.settings.allows(operation, principal)) {
            true => Ok(()),
            false => Err(Error::Denied {
                topic: topic.name.clone(),
                operation,
            }),
        }
    }

    /// `topic`, then its sources if it is a dead-letter topic, and so on.
    pub(crate) fn source_chain<'a>(&'a self, topic: &'a Topic) -> impl Iterator<Item = &'a Topic> {
        let sources = topic.dead_letters_of.as_ref();
        let sources = sources.map_or_else(Vec::new, |_| self.sources_of(topic));
        std::iter::once(topic).chain(sources)
    }

    fn sources_of<'a>(&'a self, topic: &'a Topic) -> Vec<&'a Topic> {
        let (mut found, mut next, mut followed) = (Vec::new(), Some(topic), 0);
        // Reused names can form a cycle.
        let mut seen = BTreeSet::from([&*topic.name]);
        while let Some(copies) = next.filter(|_| seen.len() < SOURCE_CHAIN_MAX) {
            let new = copies.sources().filter(|name| seen.insert(name));
            found.extend(new.filter_map(|name| self.by_name.get(name).map(Arc::as_ref)));
            next = found.get(followed).copied();
            followed += 1;
        }
        found
    }

    /// The dead-letter topics of `source`, with access lists that allow exactly the users who are
    /// allowed now. They outlive `source`, and must not become open when it is deleted.
    pub(super) fn restrict_dead_letter_topics(&self, source: &Topic) -> Vec<Definition> {
        let is_open = |topic: &Topic| topic.settings.auth_policy == AuthPolicy::Open;
        if self.source_chain(source).all(is_open) {
            return Vec::new();
        }
        let restrict = |topic: &Arc<Topic>| {
            let mut restricted = topic.definition.clone();
            restricted.revision += 1;
            Arc::make_mut(&mut restricted.given)
                .insert("auth_policy".into(), AuthPolicy::Acl.as_str().into());
            for operation in [Operation::Read, Operation::Write] {
                let named = (self.source_chain(topic)).flat_map(|it| it.settings.list(operation));
                let mut names = BTreeSet::from_iter(named.map(String::as_str).chain([ANY_USER]));
                names.retain(|name| self.authorize(topic, operation, Some(*name)).is_ok());
                Arc::make_mut(&mut restricted.given)
                    .insert(list_name(operation).into(), Vec::from_iter(names).join(","));
            }
            restricted
        };
        let name: Arc<str> = source.name.as_str().into();
        let served = self
            .by_source
            .range((name.clone(), TopicId(0))..=(name, TopicId(u64::MAX)));
        served
            .filter_map(|(_, id)| self.by_id.get(id))
            .map(restrict)
            .collect()
    }
}
