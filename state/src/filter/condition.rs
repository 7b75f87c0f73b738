//! A parsed condition, and its value in SQL's logic of true, false and unknown.

use std::cmp::Ordering;
use std::collections::BTreeSet;

use super::number::Number;

/// A record's value for each header that the condition names.
type Values<'a> = [Option<&'a [u8]>];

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
    /// An operand alone, which is true only as a boolean.
    Holds(Operand),
}

impl Operand {
    fn text<'a>(&'a self, values: &Values<'a>) -> Option<&'a [u8]> {
        match self {
            Self::Header(at) => values[*at],
            Self::Text(text) => Some(text),
            _ => None,
        }
    }

    fn number(&self, values: &Values<'_>) -> Option<Number> {
        match self {
            Self::Header(at) => Number::parse(values[*at]?),
            Self::Number(number) => Some(*number),
            _ => None,
        }
    }

    fn boolean(&self, values: &Values<'_>) -> Option<bool> {
        match *self {
            Self::Header(at) => [("true", true), ("false", false)]
                .into_iter()
                .find(|(word, _)| {
                    values[at].is_some_and(|v| v.eq_ignore_ascii_case(word.as_bytes()))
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
            Self::IsNull(Operand::Header(at)) => Some(values[*at].is_none()),
            Self::IsNull(literal) => Some(*literal == Operand::Null),
            Self::In(operand, choices) => Some(choices.contains(operand.text(values)?)),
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
