//! What a user may do.

use millrace_wire::v2::extension::{UserDescription as User, UserList};
use millrace_wire::v2::{Command, RequestWriter};

use crate::error::Error;
use crate::pool::{Pool, Repeat};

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

    pub(crate) fn write(&self, request: &mut RequestWriter<'_>) {
        request
            .optional(
                "permissions",
                self.permissions.as_ref().map(|it| it.join(",")),
            )
            .optional("write_quota", self.write_quota.as_ref())
            .optional("read_quota", self.read_quota.as_ref());
    }
}

pub(crate) async fn list_users(pool: &Pool) -> Result<Vec<User>, Error> {
    let reply = pool
        .call(Command::LIST_USERS, Repeat::Always, |_| ())
        .await?;
    let list: UserList = serde_json::from_slice(&reply).map_err(Error::protocol)?;
    Ok(list.users)
}
