//! The fields that several of the event store's commands have.

use std::ops::RangeInclusive;

use millrace_broker::api::{EventStreamHandle, Mode};
use millrace_wire::v2::{Fields, TypedError};

use crate::wire::call::Call;
use crate::wire::errors::Refusal;

/// The stream that `topic` and `key_field` name.
pub(super) fn event_stream<M: Mode>(
    call: &Call,
    fields: Fields<'_, '_>,
    key_field: &str,
) -> Result<EventStreamHandle<M>, Refusal> {
    let (name, key) = (
        fields.required_text("topic")?,
        fields.required_bytes(key_field)?,
    );
    Ok(EventStreamHandle::new(
        call.session.caller.topic(name)?,
        key,
    )?)
}

/// A version, which counts from 1.
pub(super) fn version_field(fields: Fields<'_, '_>, name: &str) -> Result<Option<u64>, TypedError> {
    match fields.optional(name)? {
        Some(0) => Err(fields.invalid(name)),
        version => Ok(version),
    }
}

pub(super) fn required_version(fields: Fields<'_, '_>, name: &str) -> Result<u64, TypedError> {
    version_field(fields, name)?.ok_or_else(|| fields.missing(name))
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
