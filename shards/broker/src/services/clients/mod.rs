//! Clients that the broker knows only by their connections, as RocketMQ's remoting clients are: the
//! groups that they are members of, and the requests for which they await another client's reply.
//!
//! All of it is in memory. A node knows its own connections, and a lookup asks every live node.
//!
//! ```text
//! connection   on a connection's shard: its memberships, and the way to its client
//! members      on a group's home shard: the node's members of it
//! requests     on a client id's home shard: its open requests
//! service      the shard's tables, their sweep, and notices of changes
//! lookup       the calls by which a node asks all nodes
//! ```

mod connection;
mod lookup;
mod members;
mod requests;
mod service;

use crate::routing::Handler;

pub use connection::{ClientConnection, ClientSink, Subscription, Undelivered};
pub use lookup::{Awaited, deliver_reply, describe_members, find_request, group_names, member_ids};
pub use members::{ConsumerInfo, GroupClient, GroupClients, SubscriptionInfo};
pub use requests::RequestKey;
pub use service::Clients;

pub fn calls() -> Vec<Handler> {
    vec![
        Handler::of::<lookup::ListIds>(),
        Handler::of::<lookup::DescribeMembers>(),
        Handler::of::<lookup::ListGroups>(),
        Handler::of::<lookup::FindRequest>(),
        Handler::of::<lookup::DeliverReply>(),
    ]
}
