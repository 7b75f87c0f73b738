//! [`Client`](client::Client) and its methods, by subject. All but the simplest
//! call into their feature's module, which works on a [`Pool`](crate::pool::Pool).

mod acls;
mod admin;
pub(crate) mod client;
mod messages;
mod quotas;

pub use acls::AclFilter;
