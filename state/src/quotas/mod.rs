//! Client quotas as Kafka has them: their table, its changes, and which one holds a client.
//!
//! A user's record may have byte rates too. They count as the quotas of that user's entity, and
//! come before those in the table.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;

use imbl::OrdMap;
pub use millrace_model::quota::{QuotaEntity, QuotaKey};
use serde::{Deserialize, Serialize};

use crate::access::{AccessError, Quotas, UserChange, UserEdit, UserEntry, Users};
use crate::error::{Error, Operation};

/// The most entities that have quotas.
pub const ENTITIES_MAX: usize = 20_000;
/// The longest user name or client id of an entity.
pub const NAME_BYTES_MAX: usize = 255;
/// The first protocol in which the catalog keeps client quotas.
pub const PROTOCOL: u16 = 3;
/// Kafka's name for the user of a broker that has none.
pub const ANONYMOUS: &str = "ANONYMOUS";

/// A quota's value. It holds the bits of an `f64`, so that it can be compared and hashed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Rate(u64);

impl Rate {
    pub fn new(value: f64) -> Self {
        Self(value.to_bits())
    }

    pub fn get(self) -> f64 {
        f64::from_bits(self.0)
    }

    fn check(self, key: QuotaKey) -> Result<(), Error> {
        let value = self.get();
        let expected = match key.is_byte_rate() {
            true if value.fract() != 0.0 || !(1.0..=u64::MAX as f64).contains(&value) => {
                "expected a whole number of bytes a second, from 1"
            }
            false if !value.is_finite() || value <= 0.0 => "expected a number above 0",
            _ => return Ok(()),
        };
        Err(invalid(key.name(), expected))
    }
}

/// The quotas of one entity.
pub type Rates = BTreeMap<QuotaKey, Rate>;

/// Sets some of an entity's quotas, and removes those with `None`. The others keep their values.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct QuotaChange {
    pub entity: QuotaEntity,
    pub rates: Vec<(QuotaKey, Option<Rate>)>,
}

/// All that an entity has from now on, as the catalog's log and checkpoints hold it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QuotaEntry {
    pub entity: QuotaEntity,
    pub rates: Rates,
}

/// The quota that holds a client.
#[derive(Clone, Debug, PartialEq)]
pub struct Match {
    pub rate: Rate,
    /// The clients that share it. It has the client's own names in place of defaults.
    pub payer: QuotaEntity,
    /// Whether it is the default for client ids, of which clients can make up any number.
    pub is_for_any_client_id: bool,
}

/// The key of the byte rate that limits `operation`.
pub fn byte_rate(operation: Operation) -> QuotaKey {
    match operation {
        Operation::Write => QuotaKey::ProducerByteRate,
        Operation::Read => QuotaKey::ConsumerByteRate,
    }
}

fn operation_of(key: QuotaKey) -> Option<Operation> {
    [Operation::Write, Operation::Read]
        .into_iter()
        .find(|it| byte_rate(*it) == key)
}

fn invalid(setting: &str, reason: impl Into<String>) -> Error {
    Error::InvalidSetting {
        setting: setting.into(),
        reason: reason.into(),
    }
}

impl QuotaChange {
    /// Refuses what is wrong whatever the table holds.
    pub fn check(&self) -> Result<(), Error> {
        let QuotaEntity { user, client_id } = &self.entity;
        if user.is_none() && client_id.is_none() {
            return Err(invalid("user", "name a user, a client id or both"));
        }
        let is_sound = |name: &str| {
            (1..=NAME_BYTES_MAX).contains(&name.len()) && !name.contains(char::is_control)
        };
        for (setting, name) in [("user", user), ("client_id", client_id)] {
            if !name.as_deref().is_none_or(is_sound) {
                let reason = format!("expected 1 to {NAME_BYTES_MAX} bytes of printable text");
                return Err(invalid(setting, reason));
            }
        }
        for (at, (key, rate)) in self.rates.iter().enumerate() {
            if self.rates[..at].iter().any(|(other, _)| other == key) {
                return Err(invalid(key.name(), "it is named twice"));
            }
            rate.map_or(Ok(()), |rate| rate.check(*key))?;
        }
        Ok(())
    }
}

/// The entities that have quotas. No row is empty.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ClientQuotas(OrdMap<QuotaEntity, Rates>);

/// The byte rates in the record of the entity's user, if the entity is that user alone.
fn recorded(users: &Users, entity: &QuotaEntity) -> Quotas {
    let name = entity.user.as_ref().filter(|_| entity.client_id.is_none());
    (name.and_then(|name| users.find(name))).map_or(Quotas::default(), |user| user.quotas)
}

impl ClientQuotas {
    /// Those in the table. Users' records may add others.
    pub fn entities(&self) -> impl ExactSizeIterator<Item = &QuotaEntity> {
        self.0.keys()
    }

    /// The quotas of exactly this entity.
    pub fn of(&self, users: &Users, entity: &QuotaEntity) -> Rates {
        let mut rates = self.0.get(entity).cloned().unwrap_or_default();
        let own = recorded(users, entity);
        for operation in [Operation::Write, Operation::Read] {
            if let Some(bytes) = own.of(operation) {
                rates.insert(byte_rate(operation), Rate::new(bytes as f64));
            }
        }
        rates
    }

    /// The byte rates that the table has for this user's entity.
    pub fn byte_rates(&self, user: &str) -> Quotas {
        let rates = self.0.get(&QuotaEntity::user(user));
        let bytes = |operation| Some(rates?.get(&byte_rate(operation))?.get() as u64);
        Quotas {
            write: bytes(Operation::Write),
            read: bytes(Operation::Read),
        }
    }

    /// For each of [`QuotaKey::ALL`], the first entity that has it, in Kafka's order: the user, the
    /// default user, no user; and within each, the client id, the default client id, none.
    pub fn resolve(&self, users: &Users, user: &Arc<str>, client_id: &str) -> [Option<Match>; 4] {
        let mut found = [const { None }; QuotaKey::ALL.len()];
        let own = users.find(user).map(|user| user.quotas);
        if self.0.is_empty() && own.unwrap_or_default() == Quotas::default() {
            return found;
        }
        let (default, id) = (Arc::from(QuotaEntity::DEFAULT), Arc::from(client_id));
        for named_user in [Some(user), Some(&default), None] {
            for named_id in [Some(&id), Some(&default), None] {
                let entity = QuotaEntity {
                    user: named_user.cloned(),
                    client_id: named_id.cloned(),
                };
                for (key, rate) in self.of(users, &entity) {
                    // Clients that have no id have nothing in common with those of other users.
                    let is_by_user = named_user.is_some() || client_id.is_empty();
                    found[key as usize].get_or_insert_with(|| Match {
                        rate,
                        payer: QuotaEntity {
                            user: is_by_user.then(|| user.clone()),
                            client_id: named_id.map(|_| id.clone()),
                        },
                        is_for_any_client_id: named_id == Some(&default),
                    });
                }
            }
        }
        found
    }

    /// Checks `change`. The second entry takes out of the user's record the byte rates that the
    /// change replaces, and must follow the first.
    pub fn plan(
        &self,
        users: &Users,
        change: &QuotaChange,
    ) -> Result<(QuotaEntry, Option<UserEntry>), Error> {
        change.check()?;
        let entity = change.entity.clone();
        let (old, own) = (self.0.get(&entity), recorded(users, &entity));
        let (mut rates, mut edits) = (old.cloned().unwrap_or_default(), Vec::new());
        for (key, rate) in change.rates.iter().copied() {
            match rate {
                Some(rate) => rates.insert(key, rate),
                None => rates.remove(&key),
            };
            let replaced = operation_of(key).filter(|it| own.of(*it).is_some());
            edits.extend(replaced.map(|operation| UserEdit::Quota(operation, None)));
        }
        if old.is_none() && !rates.is_empty() && self.0.len() >= ENTITIES_MAX {
            let limit = "the users and client ids that have quotas";
            return Err(Error::limit_exceeded(limit, ENTITIES_MAX));
        }
        let user = match entity.user.clone().filter(|_| !edits.is_empty()) {
            Some(name) if users.is_configured(&name) => return Err(AccessError::Configured.into()),
            Some(name) => Some(users.plan(UserChange::Amend(name, edits))?),
            None => None,
        };
        Ok((QuotaEntry { entity, rates }, user))
    }

    pub fn apply(&mut self, QuotaEntry { entity, rates }: QuotaEntry) {
        match rates.is_empty() {
            true => self.0.remove(&entity),
            false => self.0.insert(entity, rates),
        };
    }

    /// The entries that rebuild this table.
    pub(crate) fn into_entries(self) -> impl Iterator<Item = QuotaEntry> {
        (self.0.into_iter()).map(|(entity, rates)| QuotaEntry { entity, rates })
    }
}
