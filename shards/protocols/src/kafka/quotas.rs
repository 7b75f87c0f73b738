//! DescribeClientQuotas and AlterClientQuotas.

use std::collections::BTreeMap;
use std::sync::Arc;

use kafka_protocol::messages::describe_client_quotas_request::ComponentData;
use kafka_protocol::messages::describe_client_quotas_response::{EntityData, EntryData, ValueData};
use kafka_protocol::messages::{
    AlterClientQuotasRequest, AlterClientQuotasResponse, DescribeClientQuotasRequest,
    DescribeClientQuotasResponse, alter_client_quotas_request as asked,
    alter_client_quotas_response as altered,
};
use millrace_broker::api::{ChangeQuotas, ListQuotas};
use millrace_runtime::{collect_paced, pace};
use millrace_state::Error;
use millrace_state::quotas::{QuotaChange, QuotaEntity, QuotaEntry, QuotaKey, Rate};

use super::call::Call;
use super::errors::{Code, Refusal};
use super::gate::echo_entity;
use super::listing::Listing;
use super::text::text;
use crate::connection::Reply;

const USER: &str = "user";
const CLIENT_ID: &str = "client-id";
const IP: &str = "ip";

const MATCH_EXACT: i8 = 0;
const MATCH_DEFAULT: i8 = 1;
const MATCH_ANY: i8 = 2;

fn invalid(reason: impl Into<String>) -> Refusal {
    Refusal::new(Code::InvalidRequest, reason.into())
}

fn refusal(error: Error) -> Refusal {
    match error {
        Error::InvalidSetting { .. } => invalid(error.to_string()),
        error => error.into(),
    }
}

/// What a filter asks of one part of an entity.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Wanted<'a> {
    Unmentioned,
    Any,
    Name(&'a str),
}

struct Filter<'a> {
    user: Wanted<'a>,
    client_id: Wanted<'a>,
    /// No entity has one.
    ip: Wanted<'a>,
    /// Whether an entity must lack the parts that are not mentioned.
    is_strict: bool,
}

impl<'a> Filter<'a> {
    fn new(components: &'a [ComponentData], is_strict: bool) -> Result<Self, Refusal> {
        let [mut user, mut client_id, mut ip] = [Wanted::Unmentioned; 3];
        for component in components {
            let part = match &*component.entity_type {
                USER => &mut user,
                CLIENT_ID => &mut client_id,
                IP => &mut ip,
                _ => {
                    let reason = "an entity's type is user, client-id or ip";
                    return Err(Refusal::new(Code::UnsupportedVersion, reason));
                }
            };
            let wanted = match (component.match_type, component._match.as_deref()) {
                (MATCH_EXACT, Some(name)) => Wanted::Name(name),
                (MATCH_DEFAULT, None) => Wanted::Name(QuotaEntity::DEFAULT),
                (MATCH_ANY, None) => Wanted::Any,
                _ => return Err(invalid("match type 0 needs a name, and 1 and 2 take none")),
            };
            if std::mem::replace(part, wanted) != Wanted::Unmentioned {
                return Err(invalid("the filter has an entity's type twice"));
            }
        }
        if ip != Wanted::Unmentioned && components.len() > 1 {
            return Err(invalid("ip goes with neither user nor client-id"));
        }
        Ok(Self {
            user,
            client_id,
            ip,
            is_strict,
        })
    }

    fn takes(&self, entity: &QuotaEntity) -> bool {
        let matches = |wanted, name: Option<&str>| match wanted {
            Wanted::Unmentioned => name.is_none() || !self.is_strict,
            Wanted::Any => name.is_some(),
            Wanted::Name(wanted) => name == Some(wanted),
        };
        matches(self.user, entity.user.as_deref())
            && matches(self.client_id, entity.client_id.as_deref())
            && matches(self.ip, None)
    }
}

fn described(QuotaEntry { entity, rates }: QuotaEntry) -> EntryData {
    let part = |(kind, name): (&'static str, Option<Arc<str>>)| {
        let name = Some(name?).filter(|name| **name != *QuotaEntity::DEFAULT);
        let part = EntityData::default().with_entity_type(kind.into());
        Some(part.with_entity_name(name.map(|name| text(&*name))))
    };
    let value = |(key, rate): (QuotaKey, Rate)| {
        (ValueData::default().with_key(key.name().into())).with_value(rate.get())
    };
    let parts = [(USER, entity.user), (CLIENT_ID, entity.client_id)];
    EntryData::default()
        .with_entity(parts.into_iter().filter_map(part).collect())
        .with_values(rates.into_iter().map(value).collect())
}

pub(super) async fn describe(call: Call, request: DescribeClientQuotasRequest) -> Reply {
    let listed = async {
        let filter = Filter::new(&request.components, request.strict)?;
        let filter = &|entity: &QuotaEntity| filter.takes(entity);
        call.send(ListQuotas { filter }).await.map_err(refusal)
    };
    let mut response = DescribeClientQuotasResponse::default().with_error_message(None);
    match listed.await {
        Ok(entries) => {
            let mut listing = Listing::new(&call);
            for entry in entries {
                listing.push_leaf(described(entry)).await;
            }
            let response = response.with_entries(Some(Vec::new()));
            listing.reply(response, |it| it.entries.get_or_insert_default())
        }
        Err(refusal) => {
            (response.error_code, response.error_message) = call.failed(refusal).into_parts();
            call.reply(&response.with_entries(None))
        }
    }
}

fn change(entry: &asked::EntryData) -> Result<QuotaChange, Refusal> {
    let mut entity = QuotaEntity::default();
    for part in &entry.entity {
        let slot = match &*part.entity_type {
            USER => &mut entity.user,
            CLIENT_ID => &mut entity.client_id,
            _ => return Err(invalid("Millrace has quotas for user and client-id only")),
        };
        let name = match part.entity_name.as_deref() {
            Some(QuotaEntity::DEFAULT) => return Err(invalid("give a null name for the default")),
            name => name.unwrap_or(QuotaEntity::DEFAULT),
        };
        if slot.replace(name.into()).is_some() {
            return Err(invalid("the entity has a type twice"));
        }
    }
    // One more than there are keys is sure to be refused.
    let rates = entry.ops.iter().take(QuotaKey::ALL.len() + 1).map(|op| {
        let rate = (!op.remove).then_some(Rate::new(op.value));
        Ok((op.key.parse().map_err(invalid)?, rate))
    });
    let rates = rates.collect::<Result<_, Refusal>>()?;
    Ok(QuotaChange { entity, rates })
}

pub(super) async fn alter(
    call: Call,
    request: AlterClientQuotasRequest,
) -> AlterClientQuotasResponse {
    let parsed: Vec<_> = collect_paced(request.entries.iter().map(change)).await;
    let mut counts = BTreeMap::<QuotaEntity, usize>::new();
    for change in parsed.iter().flatten() {
        *counts.entry(change.entity.clone()).or_default() += 1;
        pace().await;
    }
    let (mut changes, mut checks) = (Vec::new(), Vec::new());
    for change in parsed {
        checks.push(change.and_then(|change| {
            if counts[&change.entity] > 1 {
                return Err(invalid("the entity is named twice"));
            }
            changes.push(change);
            Ok(())
        }));
        pace().await;
    }
    let sent = call.send(ChangeQuotas {
        changes: &changes,
        is_dry_run: request.validate_only,
    });
    let mut made = sent.await.map(Vec::into_iter);
    let mut next = || match &mut made {
        Ok(results) => results.next().expect("each change has a result"),
        Err(error) => Err(error.clone()),
    };
    let mut entries = Vec::new();
    for (asked, check) in request.entries.into_iter().zip(checks) {
        let mut entry = altered::EntryData::default();
        entry.entity = collect_paced(asked.entity.into_iter().map(echo_entity)).await;
        let result = check.and_then(|()| next().map_err(refusal));
        (entry.error_code, entry.error_message) = call.outcome(result);
        entries.push(entry);
        pace().await;
    }
    AlterClientQuotasResponse::default().with_entries(entries)
}
