//! The command table: ids and names.

/// A command id, known or not. The constants work as `match` patterns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Command(pub u16);

macro_rules! commands {
    ($($name:ident = $id:literal ;)*) => {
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

        }
    };
}

// Ids from 0x4000 are Millrace's own.
commands! {
    AUTH = 1;
    CREATE = 2;
    ALTER_TOPIC_CONFIG = 3;
    DELETE = 4;
    TRUNCATE = 5;
    LIST = 6;
    LIST_CLUSTER = 7;
    CLUSTER_STATUS = 8;
    ELECT_LEADER = 9;
    PUBLISH = 10;
    CONSUME = 11;
    STREAM = 12;
    HELP = 13;
    HEARTBEAT = 14;
    JOIN_GROUP = 15;
    SYNC_GROUP = 16;
    LEAVE_GROUP = 17;
    COMMIT_OFFSET = 18;
    BATCH_COMMIT = 19;
    REGISTER_GROUP = 20;
    GROUP_STATUS = 21;
    FETCH_OFFSET = 22;
    LIST_GROUPS = 23;
    LIST_OFFSETS = 24;
    DESCRIBE = 25;
    INIT_PRODUCER_ID = 26;
    BEGIN_TXN = 27;
    TXN_PUBLISH = 28;
    SEND_OFFSETS_TO_TXN = 29;
    END_TXN = 30;
    TXN_STATUS = 31;
    APPEND_STREAM = 32;
    READ_STREAM = 33;
    SAVE_SNAPSHOT = 34;
    READ_SNAPSHOT = 35;
    STREAM_VERSION = 36;
    REPLICATE_MESSAGE = 37;
    REPLICATE_SNAPSHOT = 38;
    LIST_SNAPSHOTS = 39;
    FETCH_SNAPSHOT = 40;
    CATCHUP_SNAPSHOTS = 41;
    FIND_COORDINATOR = 42;
    RAFT_APPLY = 43;
    METADATA = 44;
    INTERNAL_BATCH = 45;
    NEGOTIATE = 46;
    EXIT = 47;
    JOIN_CLUSTER = 48;
    LEAVE_CLUSTER = 49;
    HEARTBEAT_CLUSTER = 50;
    REPLICA_CATCHUP = 51;
    AGGREGATE_REPLAY_PROOF = 52;
    AGGREGATE_EVENT_RANGE_READ = 53;
    TXN_APPEND_STREAM = 54;
    BROWSE_MESSAGES = 55;
    READ_STREAM_HISTORY = 56;
    REASSIGN_PARTITION = 57;
    BOOTSTRAP_BEGIN = 58;
    BOOTSTRAP_CHUNK = 59;
    BOOTSTRAP_RELEASE = 60;
    TRUNCATE_INSTANCE = 61;
    PUBLISH_RECORDS = 0x4000;
    FETCH_RECORDS = 0x4001;
    CREATE_TOPIC = 0x4002;
    ALTER_TOPIC = 0x4003;
    DESCRIBE_TOPIC = 0x4004;
    DESCRIBE_GROUP = 0x4005;
    RESET_GROUP = 0x4006;
    DELETE_GROUP = 0x4007;
    LIST_NODES = 0x4008;
    CHANGE_CLUSTER = 0x4009;
    LOCATE_TOPIC = 0x400a;
    SET_GROUP_FILTER = 0x400b;
    CHECK_EPOCH = 0x400c;
    TXN_PUBLISH_RECORDS = 0x4100;
    LIST_TRANSACTIONS = 0x4101;
    DESCRIBE_TRANSACTION = 0x4102;
    ABORT_TRANSACTION = 0x4103;
    FIND_RECORDS = 0x4200;
    POP = 0x4300;
    ACK = 0x4301;
    NACK = 0x4302;
    EXTEND = 0x4303;
    CONFIGURE_QUEUE = 0x4304;
    REDRIVE = 0x4305;
    TXN_ACK = 0x4306;
    NACK_DELAYED = 0x4307;
    DEAD_LETTER = 0x4308;
    SCHEDULE_RECORDS = 0x4400;
    RECALL = 0x4401;
    PREPARE_HALF = 0x4402;
    SETTLE_HALF = 0x4403;
    POLL_CHECKS = 0x4404;
    LIST_HALVES = 0x4405;
    LIST_USERS = 0x4500;
    CHANGE_USER = 0x4501;
    SET_TOKEN = 0x4502;
    LIST_ACLS = 0x4503;
    CHANGE_ACLS = 0x4504;
    LIST_QUOTAS = 0x4520;
    CHANGE_QUOTAS = 0x4521;
    BACKUP = 0x4600;
    SET_SIGNING_SECRET = 0x4610;
}

impl Command {
    /// Whether only brokers may send it.
    pub fn is_internal(self) -> bool {
        matches!(self.0, 37..=41 | 43 | 45 | 48..=51 | 58..=60)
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
