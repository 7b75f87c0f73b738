//! What a Wire v2 group reads.

use serde::{Deserialize, Serialize};
use wildmatch::WildMatch;

use crate::error::{Error, GroupError};

/// The topics that a group reads, by name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Subscription {
    Topic(String),
    /// Sorted, and distinct.
    Topics(Vec<String>),
    /// With `*` for any text and `?` for one character.
    Pattern(String),
}

impl Subscription {
    /// The names that it spells out.
    pub fn names(&self) -> &[String] {
        match self {
            Self::Topic(name) => std::slice::from_ref(name),
            Self::Topics(names) => names,
            Self::Pattern(_) => &[],
        }
    }

    /// What every topic that a pattern covers begins with.
    pub fn prefix(&self) -> &str {
        match self {
            Self::Pattern(pattern) => pattern.split(['*', '?']).next().unwrap_or_default(),
            _ => "",
        }
    }

    /// A test of whether it covers a topic.
    pub fn matcher(&self) -> impl Fn(&str) -> bool {
        let pattern = match self {
            Self::Pattern(pattern) => Some(WildMatch::new(pattern)),
            _ => None,
        };
        move |topic| match &pattern {
            Some(pattern) => pattern.matches(topic),
            None => self
                .names()
                .binary_search_by(|name| name.as_str().cmp(topic))
                .is_ok(),
        }
    }

    /// The refusal of a request that asks for `actual` instead.
    pub fn mismatch(&self, actual: impl ToString) -> Error {
        Error::Group(GroupError::TopicNotAssigned {
            expected: self.to_string(),
            actual: actual.to_string(),
        })
    }
}

impl std::fmt::Display for Subscription {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Pattern(pattern) => formatter.write_str(pattern),
            _ => formatter.write_str(&self.names().join(",")),
        }
    }
}
