//! A parsed condition, and its value in SQL's logic of true, false and unknown.

use std::cmp::Ordering;
use std::collections::BTreeSet;

use millrace_model::steps::{STEP_BYTES, Steps};

use super::number::Number;
use super::{COMPARISONS_MAX, NAMES_MAX};

/// What a condition needs of one record.
#[derive(Default)]
pub(super) struct Values<'a> {
    /// For each header that the condition names.
    pub headers: [Option<&'a [u8]>; NAMES_MAX],
    /// A bit for each of [`Whole::searches`] that found its text.
    pub found: u128,
}

const _: () = assert!(COMPARISONS_MAX <= u128::BITS as usize);

/// A whole condition, which refers to its headers and its searches by position.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Whole {
    pub condition: Condition,
    pub names: Vec<String>,
    pub searches: Vec<Search>,
}

/// One `CONTAINS`. It is done beforehand, since it reads all of a header, which may be long.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Search {
    pub header: usize,
    pub text: Vec<u8>,
}

impl Search {
    pub async fn finds(&self, values: &Values<'_>, steps: &mut Steps) -> bool {
        let value = values.headers[self.header].unwrap_or_default();
        for start in (0..value.len()).step_by(STEP_BYTES) {
            let part = &value[start..value.len().min(start + STEP_BYTES + self.text.len())];
            if memchr::memmem::find(part, &self.text).is_some() {
                return true;
            }
            steps.count(part.len()).await;
        }
        false
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Operand {
    Header(usize),
    Text(Vec<u8>),
    Number(Number),
    Boolean(bool),
    Null,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Condition {
    Any(Vec<Self>),
    All(Vec<Self>),
    Not(Box<Self>),
    Equal(Operand, Operand),
    /// Of numbers only.
    Less(Operand, Operand),
    IsNull(Operand),
    In(Operand, BTreeSet<Vec<u8>>),
    StartsWith(usize, Vec<u8>),
    EndsWith(usize, Vec<u8>),
    Contains {
        header: usize,
        search: usize,
    },
    /// An operand alone, which is true only as a boolean.
    Holds(Operand),
}

impl Operand {
    fn text<'a>(&'a self, values: &Values<'a>) -> Option<&'a [u8]> {
        match self {
            Self::Header(at) => values.headers[*at],
            Self::Text(text) => Some(text),
            _ => None,
        }
    }

    fn number(&self, values: &Values<'_>) -> Option<Number> {
        match self {
            Self::Header(at) => Number::parse(values.headers[*at]?),
            Self::Number(number) => Some(*number),
            _ => None,
        }
    }

    fn boolean(&self, values: &Values<'_>) -> Option<bool> {
        match *self {
            Self::Header(at) => [("true", true), ("false", false)]
                .into_iter()
                .find(|(word, _)| {
                    values.headers[at].is_some_and(|v| v.eq_ignore_ascii_case(word.as_bytes()))
                })
                .map(|(_, value)| value),
            Self::Boolean(value) => Some(value),
            _ => None,
        }
    }
}

impl Condition {
    pub fn negated_if(self, is_negated: bool) -> Self {
        match is_negated {
            true => Self::Not(Box::new(self)),
            false => self,
        }
    }

    /// `None` is unknown: a header is absent, or is not of the type that it is compared with.
    pub fn truth(&self, values: &Values<'_>) -> Option<bool> {
        match self {
            Self::Any(parts) => decide(parts, values, true),
            Self::All(parts) => decide(parts, values, false),
            Self::Not(inner) => inner.truth(values).map(|truth| !truth),
            Self::Equal(one, other) => equal(one, other, values),
            Self::Less(one, other) => order(one, other, values).map(Ordering::is_lt),
            Self::IsNull(Operand::Header(at)) => Some(values.headers[*at].is_none()),
            Self::IsNull(literal) => Some(*literal == Operand::Null),
            Self::In(operand, choices) => Some(choices.contains(operand.text(values)?)),
            Self::StartsWith(at, text) => Some(values.headers[*at]?.starts_with(text)),
            Self::EndsWith(at, text) => Some(values.headers[*at]?.ends_with(text)),
            Self::Contains { header, search } => {
                values.headers[*header].map(|_| values.found >> search & 1 == 1)
            }
            Self::Holds(operand) => operand.boolean(values),
        }
    }
}

/// One part that is `decisive` settles the whole, even beside unknown ones.
fn decide(parts: &[Condition], values: &Values<'_>, decisive: bool) -> Option<bool> {
    let mut whole = Some(!decisive);
    for part in parts {
        match part.truth(values) {
            Some(truth) if truth == decisive => return Some(decisive),
            Some(_) => {}
            None => whole = None,
        }
    }
    whole
}

fn order(one: &Operand, other: &Operand, values: &Values<'_>) -> Option<Ordering> {
    Some(one.number(values)?.compare(other.number(values)?))
}

fn equal(one: &Operand, other: &Operand, values: &Values<'_>) -> Option<bool> {
    match (one, other) {
        (Operand::Boolean(_), _) | (_, Operand::Boolean(_)) => {
            Some(one.boolean(values)? == other.boolean(values)?)
        }
        (Operand::Text(_), _) | (_, Operand::Text(_)) => {
            Some(one.text(values)? == other.text(values)?)
        }
        _ => (order(one, other, values).map(Ordering::is_eq))
            .or_else(|| Some(one.text(values)? == other.text(values)?)),
    }
}
