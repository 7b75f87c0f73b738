//! Client quotas.

use millrace_model::quota::{QuotaEntity, QuotaKey};
use millrace_wire::v2::extension::{QuotaDescription, QuotaList};
use millrace_wire::v2::{Command, RequestWriter};

use crate::api::client::Client;
use crate::error::Error;
use crate::pool::Repeat;

fn write_entity(request: &mut RequestWriter<'_>, entity: &QuotaEntity) {
    request
        .optional("user", entity.user.as_ref())
        .optional("client_id", entity.client_id.as_ref());
}

impl Client {
    /// Sets these quotas of an entity, and leaves its others. A value is a number, or for bytes a
    /// rate such as `10MiB/s`. Open connections are held to it from their next request.
    pub async fn set_quotas(
        &self,
        entity: &QuotaEntity,
        rates: &[(QuotaKey, &str)],
    ) -> Result<(), Error> {
        let reply = self
            .pool
            .call(Command::CHANGE_QUOTAS, Repeat::IfNotAccepted, |request| {
                write_entity(request, entity);
                for (key, value) in rates {
                    request.field(key.name(), value);
                }
            });
        reply.await.map(drop)
    }

    /// Removes these quotas of an entity, if it has them. The next that match then apply.
    pub async fn remove_quotas(
        &self,
        entity: &QuotaEntity,
        keys: &[QuotaKey],
    ) -> Result<(), Error> {
        let names = Vec::from_iter(keys.iter().map(|key| key.name())).join(",");
        let reply = self
            .pool
            .call(Command::CHANGE_QUOTAS, Repeat::IfNotAccepted, |request| {
                write_entity(request.field("remove", &names), entity);
            });
        reply.await.map(drop)
    }

    /// Every user and client id that has quotas, and the defaults.
    pub async fn list_quotas(&self) -> Result<Vec<QuotaDescription>, Error> {
        let reply = self.pool.call(Command::LIST_QUOTAS, Repeat::Always, |_| ());
        let list: QuotaList = serde_json::from_slice(&reply.await?).map_err(Error::protocol)?;
        Ok(list.quotas)
    }
}
