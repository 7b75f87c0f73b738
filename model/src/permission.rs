//! The rights that requests need and users are granted.

/// A right that a request needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Permission {
    /// Changing topics and the cluster.
    Admin,
    /// Reading records and topic metadata.
    TopicRead,
    /// Writing records.
    TopicWrite,
    /// Group membership and offsets.
    Group,
    /// Transactions.
    Transaction,
    /// Any of `Admin`, `TopicRead` and `TopicWrite`: enough to find out where a topic is.
    TopicUse,
    /// Held by every user, and by no anonymous caller while authentication is on.
    Login,
}

impl Permission {
    /// The name used in configuration and in errors.
    pub fn name(self) -> &'static str {
        match self {
            Self::Admin => "admin",
            Self::TopicRead | Self::TopicUse => "topic.read",
            Self::TopicWrite => "topic.write",
            Self::Group => "group",
            Self::Transaction => "transaction",
            Self::Login => "login",
        }
    }
}
