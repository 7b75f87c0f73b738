//! A consumer's expression as a filter.

use millrace_state::Error;
use millrace_state::filter::{Filter, TEXT_BYTES_MAX};

use super::refusal::Refusal;

/// About the memory of a filter, for each byte of its text.
pub const GROWTH: usize = 10;

/// `expression_type` is `TAG`, `SQL92`, or empty for tags. In SQL, `TAGS` is the tag.
pub fn parse(expression_type: &str, expression: &str) -> Result<Filter, Refusal> {
    Ok(compile(expression_type, expression)?)
}

pub(super) fn compile(expression_type: &str, expression: &str) -> Result<Filter, Error> {
    let invalid = |reason: &str| {
        let reason = reason.into();
        Err(Error::InvalidFilter { reason })
    };
    match expression_type {
        "" | "TAG" if expression.len() > TEXT_BYTES_MAX => Filter::parse(Some(expression), None),
        "" | "TAG" => {
            // RocketMQ skips empty tags, and among others a star stands only for itself.
            let tags = expression.split("||").map(str::trim);
            let tags = Vec::from_iter(tags.filter(|tag| !matches!(*tag, "" | "*")));
            Filter::parse(Some(&tags.join("||")), None)
        }
        "SQL92" if expression.trim().is_empty() => invalid("the condition is empty"),
        "SQL92" => Filter::parse(None, Some(expression)),
        _ => invalid("its type must be TAG or SQL92"),
    }
}
