//! Consumer groups, on the lanes that coordinate them.
//!
//! ```text
//! state of a lane   feature, which is made of:
//!                   kafka        the members and rebalances of Kafka groups
//!                   directory    the one namespace of all groups
//!                   limits       room for new groups and commits
//!                   wire         the members of Wire v2 groups, with their heartbeats and filters
//! calls             kafka_calls, wire_calls, pullers, offsets, admin
//! background        lag, metrics
//! ```
//!
//! Every call is one step on the group's lane: it is checked against the entries in flight and
//! proposed with no await between. Its reply, a refusal or a read too, waits until all that it
//! depends on is replicated. None of them needs room for records, so all work on a full disk.
//! One that changes very many commits takes several: see `steps`.

mod admin;
mod deletions;
mod directory;
mod feature;
mod filters;
mod heartbeats;
mod kafka;
mod kafka_calls;
mod lag;
mod limits;
mod metrics;
mod offsets;
mod pullers;
mod shares;
mod steps;
mod view;
mod wire;
mod wire_calls;

use std::rc::Rc;

use crate::lane::{Features, Lane};
use crate::routing::Handler;

pub use admin::{
    DeleteGroup, DescribeAsKafka, DescribeGroup, DescribedGroup, SetFilter, SummarizeGroups,
    group_names, live_group_on,
};
pub use feature::Groups;
pub use kafka::GroupSummary;
pub use kafka_calls::{KafkaHeartbeat, KafkaLeave, join_kafka_group, sync_kafka_group};
pub use lag::{Position, measured_positions, monitor_lag};
pub use metrics::metrics;
pub use offsets::{
    CommitOffsets, Committer, DeleteOffsets, FetchOffsets, ResetOffsets, StartReading,
    start_reading, wait_for_stable_offsets,
};
pub use pullers::{PullNews, PullPosition, PullPositions, ReportPulls};
pub use view::{GroupView, MemberView};
pub use wire::{Claim, Membership, UNNAMED_TOPIC};
pub use wire_calls::{
    AuthorizeMember, Heartbeat, JoinGroup, LeaveGroup, MemberCall, RegisterGroup, SyncGroup,
};

/// Adds the features for groups to a lane that has opened.
pub fn attach(lane: &Rc<Lane>, features: &mut Features) -> Rc<Groups> {
    let groups = Groups::start(lane);
    features.add(groups.clone());
    features.add(Rc::new(lag::LagMonitor::new(groups.clone())));
    groups
}

pub fn calls() -> Vec<Handler> {
    vec![
        Handler::of::<CommitOffsets>(),
        Handler::of::<DeleteGroup>(),
        Handler::of::<DeleteOffsets>(),
        Handler::of::<DescribeAsKafka>(),
        Handler::of::<DescribeGroup>(),
        Handler::of::<FetchOffsets>(),
        Handler::of::<AuthorizeMember>(),
        Handler::of::<Heartbeat>(),
        Handler::of::<JoinGroup>(),
        Handler::of::<KafkaHeartbeat>(),
        Handler::of::<KafkaLeave>(),
        Handler::of::<LeaveGroup>(),
        Handler::of::<RegisterGroup>(),
        Handler::of::<ReportPulls>(),
        Handler::of::<ResetOffsets>(),
        Handler::of::<SetFilter>(),
        Handler::of::<StartReading>(),
        Handler::of::<SummarizeGroups>(),
        Handler::of::<SyncGroup>(),
        Handler::of::<admin::GroupNames>(),
        Handler::of::<admin::LiveGroupOn>(),
        Handler::of::<kafka_calls::CancelWait>(),
        Handler::of::<kafka_calls::KafkaJoin>(),
        Handler::of::<kafka_calls::KafkaSync>(),
        Handler::of::<offsets::CommittedOffset>(),
        Handler::of::<offsets::PendingTransactions>(),
    ]
}
