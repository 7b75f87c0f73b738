//! The command table: ids, names, and what a caller must be allowed to do.

use millrace_model::Permission;

/// A command id, known or not. The constants work as `match` patterns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Command(pub u16);

macro_rules! commands {
    ($($name:ident = $id:literal [$($permission:ident)*];)*) => {
        impl Command {
            $(
                #[doc = concat!("Command id ", stringify!($id), ".")]
                pub const $name: Self = Self($id);
            )*

            /// Every known command, in the order of their ids.
            pub const ALL: &[Self] = &[$(Self::$name),*];

            /// The name that HELP lists, or `None` for an unknown id.
            pub fn name(self) -> Option<&'static str> {
                match self.0 {
                    $($id => Some(stringify!($name)),)*
                    _ => None,
                }
            }

            /// All that a caller needs. FIND_COORDINATOR for a transaction needs
            /// [`Permission::Transaction`] in place of what is listed.
            pub fn permissions(self) -> &'static [Permission] {
                match self.0 {
                    $($id => &[$(Permission::$permission),*],)*
                    _ => &[],
                }
            }
        }
    };
}

// Ids from 0x4000 are Millrace's own.
commands! {
    AUTH = 1 [];
    CREATE = 2 [Admin];
    ALTER_TOPIC_CONFIG = 3 [Admin];
    DELETE = 4 [Admin];
    TRUNCATE = 5 [Admin];
    LIST = 6 [TopicRead];
    LIST_CLUSTER = 7 [Admin];
    CLUSTER_STATUS = 8 [Admin];
    ELECT_LEADER = 9 [Admin];
    PUBLISH = 10 [TopicWrite];
    CONSUME = 11 [TopicRead Group];
    STREAM = 12 [TopicRead Group];
    HELP = 13 [];
    HEARTBEAT = 14 [Group TopicRead];
    JOIN_GROUP = 15 [Group TopicRead];
    SYNC_GROUP = 16 [Group TopicRead];
    LEAVE_GROUP = 17 [Group TopicRead];
    COMMIT_OFFSET = 18 [Group TopicRead];
    BATCH_COMMIT = 19 [Group TopicRead];
    REGISTER_GROUP = 20 [Group TopicRead];
    GROUP_STATUS = 21 [Group];
    FETCH_OFFSET = 22 [Group];
    LIST_GROUPS = 23 [Group];
    LIST_OFFSETS = 24 [TopicRead];
    DESCRIBE = 25 [TopicRead];
    INIT_PRODUCER_ID = 26 [Transaction];
    BEGIN_TXN = 27 [Transaction];
    TXN_PUBLISH = 28 [Transaction TopicWrite];
    SEND_OFFSETS_TO_TXN = 29 [Transaction Group TopicRead];
    END_TXN = 30 [Transaction];
    TXN_STATUS = 31 [Transaction];
    APPEND_STREAM = 32 [TopicWrite];
    READ_STREAM = 33 [TopicRead];
    SAVE_SNAPSHOT = 34 [TopicWrite];
    READ_SNAPSHOT = 35 [TopicRead];
    STREAM_VERSION = 36 [TopicRead];
    REPLICATE_MESSAGE = 37 [Internal];
    REPLICATE_SNAPSHOT = 38 [Internal];
    LIST_SNAPSHOTS = 39 [Internal];
    FETCH_SNAPSHOT = 40 [Internal];
    CATCHUP_SNAPSHOTS = 41 [Internal];
    FIND_COORDINATOR = 42 [Group];
    RAFT_APPLY = 43 [Internal];
    METADATA = 44 [TopicRead];
    INTERNAL_BATCH = 45 [Internal];
    NEGOTIATE = 46 [];
    EXIT = 47 [];
    JOIN_CLUSTER = 48 [Internal];
    LEAVE_CLUSTER = 49 [Internal];
    HEARTBEAT_CLUSTER = 50 [Internal];
    REPLICA_CATCHUP = 51 [Internal];
    AGGREGATE_REPLAY_PROOF = 52 [TopicRead];
    AGGREGATE_EVENT_RANGE_READ = 53 [TopicRead];
    TXN_APPEND_STREAM = 54 [Transaction TopicWrite];
    BROWSE_MESSAGES = 55 [TopicRead];
    READ_STREAM_HISTORY = 56 [TopicRead];
    REASSIGN_PARTITION = 57 [Admin];
    BOOTSTRAP_BEGIN = 58 [Internal];
    BOOTSTRAP_CHUNK = 59 [Internal];
    BOOTSTRAP_RELEASE = 60 [Internal];
    TRUNCATE_INSTANCE = 61 [Admin];
    PUBLISH_RECORDS = 0x4000 [TopicWrite];
    FETCH_RECORDS = 0x4001 [TopicRead];
    CREATE_TOPIC = 0x4002 [Admin];
    ALTER_TOPIC = 0x4003 [Admin];
    DESCRIBE_TOPIC = 0x4004 [TopicUse];
    DESCRIBE_GROUP = 0x4005 [Group];
    RESET_GROUP = 0x4006 [Admin];
    DELETE_GROUP = 0x4007 [Admin];
    LIST_NODES = 0x4008 [Login];
    CHANGE_CLUSTER = 0x4009 [Admin];
    LOCATE_TOPIC = 0x400a [TopicUse];
    SET_GROUP_FILTER = 0x400b [Admin];
    CHECK_EPOCH = 0x400c [TopicRead];
    TXN_PUBLISH_RECORDS = 0x4100 [Transaction TopicWrite];
    LIST_TRANSACTIONS = 0x4101 [Transaction];
    DESCRIBE_TRANSACTION = 0x4102 [Transaction];
    ABORT_TRANSACTION = 0x4103 [Admin];
    FIND_RECORDS = 0x4200 [TopicRead];
    POP = 0x4300 [TopicRead Group];
    ACK = 0x4301 [TopicRead Group];
    NACK = 0x4302 [TopicRead Group];
    EXTEND = 0x4303 [TopicRead Group];
    CONFIGURE_QUEUE = 0x4304 [Admin];
    REDRIVE = 0x4305 [Admin];
    TXN_ACK = 0x4306 [Transaction TopicRead Group];
    SCHEDULE_RECORDS = 0x4400 [TopicWrite];
    RECALL = 0x4401 [TopicWrite];
    PREPARE_HALF = 0x4402 [TopicWrite Transaction];
    SETTLE_HALF = 0x4403 [TopicWrite Transaction];
    POLL_CHECKS = 0x4404 [TopicWrite Transaction];
    LIST_HALVES = 0x4405 [Transaction];
    LIST_USERS = 0x4500 [Admin];
    CHANGE_USER = 0x4501 [Admin];
    SET_TOKEN = 0x4502 [Login];
    BACKUP = 0x4600 [Admin];
}

impl Command {
    /// Whether only brokers may send it.
    pub fn is_internal(self) -> bool {
        self.permissions().contains(&Permission::Internal)
    }
}

impl std::fmt::Display for Command {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.name() {
            Some(name) => f.write_str(name),
            None => write!(f, "{}", self.0),
        }
    }
}
