//! The kinds of caller, and the users that stand for them.

use std::collections::BTreeSet;

use millrace_client::{TopicOptions, UserOptions, blocking};

use crate::rocketmq::signing::secret_of;
use crate::security::{listing, token_of};

/// Rows spell the permissions with these letters, and a user is named after those that it has.
const PERMISSIONS: [(char, &str); 5] = [
    ('a', "admin"),
    ('r', "topic.read"),
    ('w', "topic.write"),
    ('g', "group"),
    ('t', "transaction"),
];
/// Any one of `a`, `r` and `w`.
pub const USE: &str = "u";
/// Either `a` or `w`.
pub const IDEMPOTENT: &str = "i";
pub const ROOT: &str = "root";
/// Has all but `admin`, and is on no access list.
pub const OUTSIDER: &str = "outsider";

/// All that any row needs.
#[rustfmt::skip]
const NEEDS: [&str; 14] =
    ["", USE, "a", "r", "w", "g", "t", "rg", "gt", "wt", "rgt", "rwt", "rwg", "rwgt"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Caller {
    Anonymous,
    /// Lacks a permission.
    Unpermitted,
    /// Has the permissions, but the topic's policy does not list it.
    Outsider,
    /// Has just the permissions.
    Permitted,
    Administrator,
}

impl Caller {
    /// Those who are refused come first, so that a rule can check that they left no trace.
    pub const ALL: [Self; 5] = [
        Self::Anonymous,
        Self::Unpermitted,
        Self::Outsider,
        Self::Permitted,
        Self::Administrator,
    ];

    pub fn is_admitted(self) -> bool {
        matches!(self, Self::Permitted | Self::Administrator)
    }

    /// Its users for a request that has these `needs`; `None` does not log in. Each unpermitted one
    /// has all else but lacks one of them, in their order.
    pub fn users(self, needs: &str) -> Vec<Option<String>> {
        let names = match (self, needs) {
            (Self::Anonymous, _) => return vec![None],
            (Self::Unpermitted, USE) => vec!["_gt".into()],
            (Self::Unpermitted, IDEMPOTENT) => vec!["_rgt".into()],
            (Self::Unpermitted, _) => {
                Vec::from_iter(needs.chars().map(|lacked| user(|it| it != lacked)))
            }
            (Self::Outsider, _) => vec![OUTSIDER.into()],
            (Self::Permitted, USE) => ["_a", "_r", "_w"].map(String::from).into(),
            (Self::Permitted, IDEMPOTENT) => ["_a", "_w"].map(String::from).into(),
            (Self::Permitted, _) => vec![user(|it| needs.contains(it))],
            (Self::Administrator, _) => vec![ROOT.into()],
        };
        names.into_iter().map(Some).collect()
    }

    /// The first of [`Caller::users`].
    pub fn user(self, needs: &str) -> Option<String> {
        self.users(needs).remove(0)
    }

    /// Its user where a group or a transaction leads to a topic. The unpermitted one may use groups
    /// and transactions, but no topic.
    pub fn member(self) -> Option<&'static str> {
        match self {
            Self::Anonymous => None,
            Self::Unpermitted => Some("_gt"),
            Self::Outsider => Some(OUTSIDER),
            Self::Permitted => Some("_rgt"),
            Self::Administrator => Some(ROOT),
        }
    }
}

/// The user with the permissions for which `has` holds.
fn user(has: impl Fn(char) -> bool) -> String {
    let letters = PERMISSIONS.iter().map(|it| it.0).filter(|it| has(*it));
    std::iter::once('_').chain(letters).collect()
}

fn lettered_users() -> BTreeSet<String> {
    let kinds = [Caller::Permitted, Caller::Unpermitted];
    let of_needs = |needs| kinds.into_iter().flat_map(move |it| it.users(needs));
    NEEDS.into_iter().flat_map(of_needs).flatten().collect()
}

pub fn add_user(root: &blocking::Client, name: &str, letters: &str) {
    let granted = PERMISSIONS.iter().filter(|it| letters.contains(it.0));
    let options = UserOptions::permitting(granted.map(|it| it.1));
    root.add_user(name, &token_of(name), &options).unwrap();
}

pub fn add_users(root: &blocking::Client) {
    for name in lettered_users() {
        add_user(root, &name, &name);
    }
    add_user(root, OUTSIDER, "rwgt");
}

pub fn add_signing_secrets(root: &blocking::Client) {
    for name in lettered_users().into_iter().chain([OUTSIDER.into()]) {
        root.set_signing_secret(&name, &secret_of(&name)).unwrap();
    }
}

/// An access list of everybody but the outsider.
pub fn insiders() -> String {
    Vec::from_iter(lettered_users().into_iter().chain([ROOT.into()])).join(",")
}

/// A topic of one partition that is closed to the outsider.
pub fn closed() -> TopicOptions {
    listing(&insiders(), &insiders())
}
