//! LIST_QUOTAS and CHANGE_QUOTAS.

use std::sync::Arc;

use millrace_broker::api::{ChangeQuotas, ListQuotas};
use millrace_state::quotas::{QuotaChange, QuotaEntity, QuotaEntry, QuotaKey, Rate};
use millrace_state::{Error, settings};
use millrace_wire::v2::extension::{QuotaDescription, QuotaList};
use millrace_wire::v2::{Fields, TypedError};

use super::call::{Call, Handled};
use super::errors::Refusal;
use super::fields::shortened;
use super::payload::Payload;

pub(super) fn list(call: &Call) -> Handled {
    call.query(async |call| {
        let describe = |QuotaEntry { entity, rates }| QuotaDescription {
            entity,
            rates: rates.into_iter().map(|(key, it)| (key, it.get())).collect(),
        };
        let listed = call.send(ListQuotas { filter: &|_| true }).await?;
        let outline = QuotaList { quotas: Vec::new() };
        Payload::new(&call)
            .json_reply(&outline, "quotas", listed.into_iter().map(describe))
            .await
    })
}

fn parse_rate(key: QuotaKey, text: &str) -> Result<f64, &'static str> {
    match key.is_byte_rate() {
        true => (settings::rate(text)
            .ok()
            .flatten()
            .map(|bytes| bytes as f64))
        .ok_or("expected bytes a second, such as 10MiB/s"),
        false => text.parse().map_err(|_| "expected a number above 0"),
    }
}

fn parse_change(fields: Fields<'_, '_>) -> Result<QuotaChange, TypedError> {
    let name = |field| Ok::<_, TypedError>(fields.text(field)?.map(|it| Arc::from(shortened(it))));
    let entity = QuotaEntity {
        user: name("user")?,
        client_id: name("client_id")?,
    };
    let mut rates = Vec::new();
    for key in QuotaKey::ALL {
        if let Some(text) = fields.text(key.name())? {
            let value = parse_rate(key, text);
            let value = value.map_err(|reason| fields.invalid(key.name()).with_reason(reason))?;
            rates.push((key, Some(Rate::new(value))));
        }
    }
    let removed = (fields.text("remove")?.unwrap_or_default()).split_terminator(',');
    // One more than there are keys is sure to be refused.
    for name in removed.take(QuotaKey::ALL.len() + 1) {
        let invalid = |reason: String| fields.invalid("remove").with_reason(reason);
        rates.push((name.parse().map_err(invalid)?, None));
    }
    match rates.is_empty() {
        true => Err((fields.missing("remove")).with_reason("name a quota to set or to remove")),
        false => Ok(QuotaChange { entity, rates }),
    }
}

pub(super) fn change(call: &Call, fields: Fields<'_, '_>) -> Handled {
    let change = parse_change(fields)?;
    change.check().map_err(|error| match error {
        Error::InvalidSetting { setting, reason } => {
            Refusal::from(fields.invalid(&setting).with_reason(reason))
        }
        error => error.into(),
    })?;
    call.barrier(async move |call| {
        let request = ChangeQuotas {
            changes: &[change],
            is_dry_run: false,
        };
        call.send(request).await?.remove(0)?;
        Ok(call.line(|_| ()))
    })
}
