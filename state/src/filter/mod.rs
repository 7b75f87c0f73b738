//! Filters: which records a reader wants, by tag and by an SQL92 condition on their headers.
//!
//! The limits here bound both the parser's stack and the work for one record, which is one pass
//! over its headers and one test for each comparison. A search within a header is done in steps.

mod condition;
mod number;
mod parse;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::sync::Arc;

use millrace_model::batch::{Header, Headers, TAG_HEADER};
use millrace_model::steps::{Steps, at_once};
use serde::{Deserialize, Serialize};

use crate::error::Error;
use condition::{Values, Whole};

pub use parse::{COMPARISONS_MAX, DEPTH_MAX, NAMES_MAX};

/// For the text of the tags, and of the condition.
pub const TEXT_BYTES_MAX: usize = 4096;

/// A test of a record's headers. The default passes every record. Clones are cheap.
///
/// Two filters are equal if they differ only in spacing, the case of keywords, the spelling of
/// numbers, or the order of tags.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Text", into = "Text")]
pub struct Filter(Option<Arc<Compiled>>);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Text {
    tags: Option<String>,
    sql: Option<String>,
}

#[derive(Debug)]
struct Compiled {
    text: Text,
    tags: Option<BTreeSet<Vec<u8>>>,
    condition: Option<Whole>,
    protocol: u16,
}

impl PartialEq for Compiled {
    fn eq(&self, other: &Self) -> bool {
        self.tags == other.tags && self.condition == other.condition
    }
}

impl Eq for Compiled {}

impl Filter {
    /// A filter that passes the records which have one of `tags` (`A||B`) and meet `sql`. Blank
    /// text, or `*` for the tags, asks for nothing.
    pub fn parse(tags: Option<&str>, sql: Option<&str>) -> Result<Self, Error> {
        if tags.iter().chain(&sql).any(|t| t.len() > TEXT_BYTES_MAX) {
            return Err(invalid(format!("it has more than {TEXT_BYTES_MAX} bytes")));
        }
        let tags = tags.filter(|tags| !matches!(tags.trim(), "" | "*"));
        let sql = sql.filter(|sql| !sql.trim().is_empty());
        if tags.is_none() && sql.is_none() {
            return Ok(Self::default());
        }
        let parsed_tags = tags.map(parse_tags).transpose()?;
        let parsed = sql.map(parse::condition).transpose().map_err(invalid)?;
        let (condition, is_old) = parsed.unzip();
        Ok(Self(Some(Arc::new(Compiled {
            tags: parsed_tags,
            condition,
            protocol: if is_old == Some(false) { 3 } else { 1 },
            text: Text {
                tags: tags.map(str::to_owned),
                sql: sql.map(str::to_owned),
            },
        }))))
    }

    /// Whether it passes every record unread.
    pub fn is_all(&self) -> bool {
        self.0.is_none()
    }

    /// What every node must speak before it is stored or sent to one, since each parses it again.
    pub fn protocol(&self) -> u16 {
        self.0.as_ref().map_or(1, |own| own.protocol)
    }

    /// The tags as they were given.
    pub fn tags(&self) -> Option<&str> {
        self.0.as_ref()?.text.tags.as_deref()
    }

    /// The condition as it was given.
    pub fn sql(&self) -> Option<&str> {
        self.0.as_ref()?.text.sql.as_deref()
    }

    /// As [`Filter::matches`], for a record that may have millions of headers, or long ones.
    pub async fn matches_in_steps(&self, headers: Headers<'_>, steps: &mut Steps) -> bool {
        let Some(compiled) = &self.0 else {
            steps.count(0).await;
            return true;
        };
        let names = compiled.names();
        let is_wanted = |name: &[u8]| {
            name == TAG_HEADER.as_bytes() || names.iter().any(|own| own.as_bytes() == name)
        };
        // A condition can be long.
        let condition = compiled.condition.as_ref();
        steps.count(condition.map_or(0, |_| 4096)).await;
        let values = compiled.pick(headers.narrow(is_wanted, steps).await);
        compiled.holds(values, steps).await
    }

    /// Whether a record with these headers passes. Of a repeated header, the last counts.
    pub fn matches<'a>(&self, headers: impl Iterator<Item = Header<'a>>) -> bool {
        (self.0.as_ref())
            .is_none_or(|own| at_once(async |steps| own.holds(own.pick(headers), steps).await))
    }
}

impl Compiled {
    fn names(&self) -> &[String] {
        self.condition.as_ref().map_or(&[], |own| &own.names)
    }

    /// What the condition needs of a record, unless its tag rules it out.
    fn pick<'a>(&self, headers: impl Iterator<Item = Header<'a>>) -> Option<Values<'a>> {
        let (mut tag, mut values) = (None, Values::default());
        for (name, value) in headers {
            if name == TAG_HEADER.as_bytes() {
                tag = value;
            }
            if let Some(at) = self.names().iter().position(|own| own.as_bytes() == name) {
                values.headers[at] = value;
            }
        }
        let has_tag = |tags: &BTreeSet<Vec<u8>>| tag.is_some_and(|tag| tags.contains(tag));
        self.tags.as_ref().is_none_or(has_tag).then_some(values)
    }

    async fn holds(&self, values: Option<Values<'_>>, steps: &mut Steps) -> bool {
        let Some(mut values) = values else {
            return false;
        };
        let Some(whole) = &self.condition else {
            return true;
        };
        for (at, search) in whole.searches.iter().enumerate() {
            values.found |= u128::from(search.finds(&values, steps).await) << at;
        }
        whole.condition.truth(&values) == Some(true)
    }
}

fn parse_tags(text: &str) -> Result<BTreeSet<Vec<u8>>, Error> {
    let tag = |tag: &str| match tag.trim() {
        "" => Err(invalid("a tag is empty".into())),
        "*" => Err(invalid("* cannot be one of several tags".into())),
        tag => Ok(tag.as_bytes().to_vec()),
    };
    text.split("||").map(tag).collect()
}

fn invalid(reason: String) -> Error {
    Error::InvalidFilter { reason }
}

impl std::fmt::Display for Filter {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match (self.tags(), self.sql()) {
            (Some(tags), Some(sql)) => write!(formatter, "tags {tags} where {sql}"),
            (Some(tags), None) => write!(formatter, "tags {tags}"),
            (None, Some(sql)) => write!(formatter, "where {sql}"),
            (None, None) => formatter.write_str("none"),
        }
    }
}

impl TryFrom<Text> for Filter {
    type Error = Error;

    fn try_from(text: Text) -> Result<Self, Error> {
        Self::parse(text.tags.as_deref(), text.sql.as_deref())
    }
}

impl From<Filter> for Text {
    fn from(filter: Filter) -> Self {
        filter.0.map(|own| own.text.clone()).unwrap_or_default()
    }
}

/// About the memory that a filter takes, parsed.
pub(crate) fn filter_bytes(filter: &Filter) -> usize {
    let texts = [filter.tags(), filter.sql()].into_iter().flatten();
    64 + texts.map(|text| 256 + 8 * text.len()).sum::<usize>()
}
