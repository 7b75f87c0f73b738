//! The client's calls for ACLs.

use millrace_model::acl::{Acl, ResourceType};
use millrace_wire::v2::extension::{ACLS_TEXT_BYTES_MAX, AclList};
use millrace_wire::v2::{Command, OkLine};

use super::client::Client;
use crate::error::Error;
use crate::pool::Repeat;

/// Which ACLs to list. The default is all.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct AclFilter {
    /// Those that name this user, or `*`.
    pub user: Option<String>,
    /// Those on this type of resource.
    pub resource: Option<ResourceType>,
    /// Those that apply to this name: literally, by a prefix, or as `*`.
    pub name: Option<String>,
}

impl Client {
    /// Adds ACLs. One that is there already is no error. Hundreds at once are added in several steps.
    pub async fn add_acls(&self, acls: &[Acl]) -> Result<(), Error> {
        self.change_acls("add", acls).await.map(drop)
    }

    /// Removes exactly these ACLs, and says how many were there.
    pub async fn remove_acls(&self, acls: &[Acl]) -> Result<usize, Error> {
        self.change_acls("remove", acls).await
    }

    /// The stored ACLs, and those that users' permissions stand for.
    pub async fn list_acls(&self, filter: &AclFilter) -> Result<Vec<Acl>, Error> {
        let reply = self
            .pool
            .call(Command::LIST_ACLS, Repeat::Always, |request| {
                request
                    .optional("user", filter.user.as_ref())
                    .optional("resource", filter.resource)
                    .optional("name", filter.name.as_ref());
            });
        let list: AclList = serde_json::from_slice(&reply.await?).map_err(Error::protocol)?;
        Ok(list.acls)
    }

    async fn change_acls(&self, action: &str, acls: &[Acl]) -> Result<usize, Error> {
        let mut texts = (acls.iter())
            .map(|acl| serde_json::to_string(acl).expect("an ACL is text and flags"))
            .peekable();
        let mut count = 0;
        while let Some(mut list) = texts.next() {
            while let Some(next) =
                texts.next_if(|it| list.len() + it.len() + 3 <= ACLS_TEXT_BYTES_MAX)
            {
                list.extend([",", &next]);
            }
            let reply = self
                .pool
                .call(Command::CHANGE_ACLS, Repeat::IfNotAccepted, |request| {
                    request.field("action", action);
                    request.field("acls", format_args!("[{list}]"));
                });
            count += OkLine::decode(&reply.await?)?.parse::<usize>("count")?;
        }
        Ok(count)
    }
}
