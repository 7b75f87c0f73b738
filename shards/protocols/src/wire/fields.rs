//! The fields that several commands have.

use std::num::NonZeroU64;
use std::ops::RangeInclusive;

use millrace_broker::api::{EventStreamHandle, Mode};
use millrace_state::filter::Filter;
use millrace_state::offsets::check_group_name;
use millrace_wire::v2::{Fields, TypedError};

use crate::wire::call::Call;
use crate::wire::errors::Refusal;

/// The stream that `topic` and `key_field` name.
pub(super) fn event_stream<M: Mode>(
    call: &Call,
    fields: Fields<'_, '_>,
    key_field: &str,
) -> Result<EventStreamHandle<M>, Refusal> {
    let name = fields.required_text("topic")?;
    let key = fields.required_bytes(key_field)?;
    Ok(EventStreamHandle::new(call.topic(name)?, key)?)
}

/// A number that must not be 0 if it is there.
pub(super) fn positive(fields: Fields<'_, '_>, name: &str) -> Result<Option<u64>, TypedError> {
    Ok(fields.optional(name)?.map(NonZeroU64::get))
}

/// An event's version, which counts from 1.
pub(super) fn required_version(fields: Fields<'_, '_>, name: &str) -> Result<u64, TypedError> {
    fields.required(name).map(NonZeroU64::get)
}

/// A field that must be in `allowed` if it is there.
pub(super) fn within(
    fields: Fields<'_, '_>,
    name: &str,
    allowed: RangeInclusive<usize>,
) -> Result<Option<usize>, TypedError> {
    match fields.optional(name)? {
        Some(value) if !allowed.contains(&value) => {
            let error = fields.invalid(name).with("minimum", allowed.start());
            Err(error.with("maximum", allowed.end()))
        }
        value => Ok(value),
    }
}

/// The `group` field.
pub(super) fn group_name(fields: Fields<'_, '_>) -> Result<String, Refusal> {
    let group = fields.required_text("group")?;
    check_group_name(group)?;
    Ok(group.to_owned())
}

/// The fields `tags` and `where`, or `None` if neither is there.
pub(super) fn filter(fields: Fields<'_, '_>) -> Result<Option<Filter>, Refusal> {
    match (fields.text("tags")?, fields.text("where")?) {
        (None, None) => Ok(None),
        (tags, sql) => Ok(Some(Filter::parse(tags, sql)?)),
    }
}

/// Cuts a name to a length that is small enough to queue, and still too long to be valid.
pub(super) fn shortened(name: &str) -> String {
    name.chars().take(256).collect()
}
