//! The set of coarse permissions that a user has.

use millrace_model::Permission;
use serde::{Deserialize, Serialize};

/// Each one's position is its stored bit, so new ones go at the end.
const GRANTABLE: [Permission; 5] = [
    Permission::Admin,
    Permission::TopicRead,
    Permission::TopicWrite,
    Permission::Group,
    Permission::Transaction,
];

/// A set of the permissions that can be granted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Permissions(u32);

fn bit(permission: Permission) -> u32 {
    let position = GRANTABLE.iter().position(|known| *known == permission);
    position.map_or(0, |position| 1 << position)
}

impl Permissions {
    /// Parses permission names. `*` means all.
    pub fn parse<'a>(names: impl IntoIterator<Item = &'a str>) -> Result<Self, String> {
        let mut set = Self::default();
        for name in names.into_iter().map(str::trim) {
            let is_meant = |known: &Permission| name == "*" || name == known.name();
            let meant = GRANTABLE.into_iter().filter(is_meant);
            match meant.fold(0, |bits, permission| bits | bit(permission)) {
                0 => {
                    let known = GRANTABLE.map(Permission::name).join(", ");
                    return Err(format!("a permission is one of {known}, or *"));
                }
                bits => set.0 |= bits,
            }
        }
        Ok(set)
    }

    /// Whether a user with this set meets `need`.
    pub fn meets(self, need: Permission) -> bool {
        use Permission::{Admin, Login, TopicRead, TopicUse, TopicWrite};
        match need {
            Login => true,
            TopicUse => self.0 & (bit(Admin) | bit(TopicRead) | bit(TopicWrite)) != 0,
            _ => self.0 & bit(need) != 0,
        }
    }

    /// The set with or without `permission`.
    pub fn with(self, permission: Permission, is_granted: bool) -> Self {
        match is_granted {
            true => Self(self.0 | bit(permission)),
            false => Self(self.0 & !bit(permission)),
        }
    }

    pub fn iter(self) -> impl Iterator<Item = Permission> {
        GRANTABLE.into_iter().filter(move |it| self.meets(*it))
    }
}
