//! The one way into the broker, for every protocol.
//!
//! ```text
//! adapter -> Caller::send(request) -> ACLs -> topic's policy -> quota -> service -> router -> lane
//! ```
//!
//! `entry`, `caller`, `request`, `scope`, `authorize` and `handles` are the mechanism. Most other
//! files hold the requests of one feature.

mod access;
mod audit;
mod audit_lines;
mod authorize;
mod caller;
mod entry;
mod handles;
mod identity;
mod login;
mod meters;
mod mutations;
mod reply_share;
mod request;
mod rights_cache;
mod scope;
mod stages;
mod throttle;
mod throttle_state;
mod traffic;

pub use access::{Access, Names};
pub use audit::AUDIT_TARGET;
pub use caller::Caller;
pub use entry::{Api, CallerControl, Mailbox};
pub use handles::{Alter, Describe, DescribeConfigs, Mode, Read, TopicHandle, TopicKey, Write};
pub use login::Login;
pub use millrace_replication::inflate::{Inflated, Inflater, steps};
pub use millrace_replication::{
    FREE_BYTES, Options, Reservation, STORED_BYTES_MAX, Share, limits, pem,
};
pub use reply_share::SentReply;
pub use request::Request;
pub use stages::{Histogram, STAGES};
pub use throttle_state::{Feedback, Pause};
pub use traffic::TopicTraffic;

pub use crate::lane::FairShare;
pub use crate::routing::{EpochMismatch, Routes, Routing};

// Records.
mod fetch;
mod fetch_changes;
mod fetch_session;
mod publish;

pub use fetch::{Converted, Fetch, FetchConverted, FetchOptions, StartPosition, Subscribe};
pub use fetch_changes::{Changes, FetchChanges};
pub use fetch_session::{Declined, FetchSession, MovedSession, Opening, ResumeError, SessionTopic};
pub use publish::{Acks, Publish, PublishError, Publishing, Records, copies_min};

pub use crate::lane::{Isolation, NewBatch, Written};
pub use crate::services::records::{
    BatchRules, Bounds, Conversion, FetchFrom, FetchPosition, Fetched, Outcome as RowOutcome, Page,
    Parked, Row as SessionRow, SessionFrom, Stored,
};

// Offsets and partitions.
mod partitions;

pub use partitions::{
    CheckEpoch, CheckEpochError, DeleteRecords, DeleteRecordsError, DescribeProducers,
    FindEpochEnds, FindOffsets, FoundOffset, ListLocalSizes, ListOffsets, OffsetQuery,
    PartitionHandle, PartitionSize,
};

pub use crate::services::transactions::ProducerInfo;

// Groups.
mod groups;

pub use groups::{
    CommitOffsets, Committer, CoordinatedGroups, DeleteGroup, DeleteOffsets, DescribeGroup,
    DescribeKafkaGroup, FetchOffsets, FetchedOffset, FetchedOffsets, GetGroupStatus,
    GroupAdminError, GroupDetails, GroupStatus, Heartbeat, JoinGroup, JoinKafkaGroup,
    KafkaHeartbeat, LeaveGroup, LeaveKafkaGroup, ListCoordinatedGroups, ListGroups,
    ListTopicGroups, MemberError, NewOffset, NewOffsets, PendingOffsets, RegisterGroup, ResetGroup,
    ResetTo, SetGroupFilter, SyncGroup, SyncKafkaGroup,
};

pub use crate::services::groups::{
    Claim, GroupSummary, GroupView, MemberView, Membership, Position,
};

// Clients that are known by their connections.
mod clients;

pub use clients::{
    AwaitReply, ConnectedClient, DescribeClients, JoinAsClient, ListClientIds, SendReply,
};

pub use crate::services::clients::{
    ClientSink, ConsumerInfo, GroupClient, GroupClients, RequestKey, Subscription,
    SubscriptionInfo, Undelivered,
};

// Consumers that pull.
mod copies;
mod pulls;

pub use copies::PublishCopy;
pub use groups::ResetGroupOffsets;
pub use pulls::{BeginPull, GroupQueue, Lock, SettleOffset};

pub use crate::services::pulls::{LockAction, Pulling};

// Transactions.
mod transactions;
mod transactions_admin;

pub use transactions::{
    AddGroupToTransaction, AddPartitionsToTransaction, BeginTransaction, CheckTransaction,
    EndTransaction, EndedTransaction, InitProducer, InitTransactions, ProducerEpoch, StageOffsets,
    TransactionProtocol,
};
pub use transactions_admin::{
    AbortTransaction, AbortTransactionAt, DescribeTransaction, ListLocalTransactions,
    ListTopicTransactions, ListTransactions, TransactionInfo, TransactionPartition,
};

pub use crate::services::transactions::{GroupMember, ListedId, kafka_epoch};

// Queues.
mod queues;
mod rocketmq_groups;
mod short_receipts;

pub use queues::{AckInTransaction, ConfigureQueue, Pop, Redrive, Settle, SettleAction, Settling};
pub use rocketmq_groups::{GetRocketMqGroup, RocketMqSetting, SetRocketMqGroup};
pub use short_receipts::{ShortReceipt, ShortReceipts};

pub use crate::services::queues::{Lease, PopOptions, Popped, YOUNG_PARTITION_MS};

// Timers, half messages, event streams and search.
mod events;
mod halves;
mod search;
mod timers;

pub use events::{
    AppendEvent, AppendingEvent, EventId, EventStreamHandle, Events, GetStreamVersion, ProveReplay,
    ReadEvents, ReadReplayRange, ReplayError, ReplayGap, ReplayHandle, ReplayProof, SaveSnapshot,
    SnapshotError,
};
pub use halves::{
    ListHalves, PollChecks, PrepareError, PrepareHalf, Preparing, SettleHalf, UndecidedHalf,
    WaitForChecks,
};
pub use search::FindRecords;
pub use timers::RecallTimer;

pub use crate::services::events::{EventSelection, StoredSnapshot};
pub use crate::services::halves::ProducerGroup;
pub use crate::services::key_search::KeyQuery;

// Topics, users, the cluster and backups.
mod acls;
mod backup;
mod cluster;
mod nodes;
mod quotas;
mod settings;
mod topic_rights;
mod topics;
mod users;

pub use acls::{AclResults, AddAcls, ListAcls, RemoveAcls};
pub use backup::{BeginBackup, OpenBackup, ReadBackup};
pub use cluster::{
    ChangeCluster, ClusterReport, ElectError, ElectLeader, Elected, LaneReport, ListMembers,
    METRICS_ACCESS, MemberReport, PartitionReport, ReportCluster,
};
pub use nodes::{DescribeCluster, FindGroupCoordinator, FindTransactionCoordinator, ListNodes};
pub use quotas::{ChangeQuotas, ListQuotas};
pub use settings::{
    BrokerSettings, DescribeBroker, DescribeTopic, DescribeTopicConfigs, PartitionDetails,
    TopicDetails, TopicSetting,
};
pub use topics::{
    ChangeTopic, ChangeTopicError, ChangeTopics, FindTopicAsReader, ListTopics, ListTopicsAsReader,
    TopicChanged,
};
pub use users::{ChangeUser, ListUsers, ListedUser, SetCredentials, SetToken, UserAction};
