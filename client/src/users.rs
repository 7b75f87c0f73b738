//! Managing the users that log in to a broker.

use millrace_wire::v2::extension::UserList;
use millrace_wire::v2::{Command, RequestWriter};

use crate::client::Repeat;
use crate::{Client, Error, User};

/// What a user may do. In a change, what is not named keeps its value.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct UserOptions {
    /// Of `admin`, `topic.read`, `topic.write`, `group` and `transaction`, or `*`. At first: none.
    pub permissions: Option<Vec<String>>,
    /// For writing through each node, such as `10MiB/s`. At first: `unlimited`.
    pub write_quota: Option<String>,
    /// As `write_quota`, for reading.
    pub read_quota: Option<String>,
}

impl UserOptions {
    /// These permissions, and no word on quotas.
    pub fn permitting(permissions: impl IntoIterator<Item = impl ToString>) -> Self {
        Self {
            permissions: Some(permissions.into_iter().map(|it| it.to_string()).collect()),
            ..Self::default()
        }
    }

    fn write(&self, request: &mut RequestWriter<'_>) {
        request
            .optional(
                "permissions",
                self.permissions.as_ref().map(|it| it.join(",")),
            )
            .optional("write_quota", self.write_quota.as_ref())
            .optional("read_quota", self.read_quota.as_ref());
    }
}

impl Client {
    /// Adds a user. The first one turns authentication on, and must have `admin`.
    pub async fn add_user(
        &self,
        name: &str,
        token: &str,
        options: &UserOptions,
    ) -> Result<(), Error> {
        let reply = self.call(Command::CHANGE_USER, Repeat::IfNotAccepted, |request| {
            request.field("action", "add").field("name", name);
            options.write(request.field("new_token", token));
        });
        reply.await.map(drop)
    }

    /// Changes a user's permissions or quotas. Its open connections feel that at once.
    pub async fn alter_user(&self, name: &str, options: &UserOptions) -> Result<(), Error> {
        let reply = self.call(Command::CHANGE_USER, Repeat::Always, |request| {
            options.write(request.field("action", "alter").field("name", name));
        });
        reply.await.map(drop)
    }

    /// Replaces a user's token, which ends every login made with the old one. Users may replace
    /// their own, and then need a new client.
    pub async fn set_user_token(&self, name: &str, token: &str) -> Result<(), Error> {
        let reply = self.call(Command::SET_TOKEN, Repeat::IfNotAccepted, |request| {
            request.field("name", name).field("new_token", token);
        });
        reply.await.map(drop)
    }

    /// Removes a user, and ends its logins.
    pub async fn remove_user(&self, name: &str) -> Result<(), Error> {
        let reply = self.call(Command::CHANGE_USER, Repeat::IfNotAccepted, |request| {
            request.field("action", "remove").field("name", name);
        });
        reply.await.map(drop)
    }

    /// Every user, in the order of their names.
    pub async fn list_users(&self) -> Result<Vec<User>, Error> {
        let reply = self
            .call(Command::LIST_USERS, Repeat::Always, |_| ())
            .await?;
        let list: UserList = serde_json::from_slice(&reply).map_err(Error::protocol)?;
        Ok(list.users)
    }
}
