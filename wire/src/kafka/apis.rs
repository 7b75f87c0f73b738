//! The APIs that we advertise, and the layout of each one's request.
//!
//! The version ranges are those of one release, because some clients guess a broker's release from
//! a few of them and assume the rest.

use super::shape::{Field, Kind};

/// The Kafka release whose version ranges we advertise.
pub const RELEASE: &str = "3.7";

/// One kind of request. Its versions start at 0.
#[derive(Debug)]
pub struct Api {
    pub key: i16,
    pub name: &'static str,
    pub version_max: i16,
    flexible_since: i16,
    pub fields: &'static [Field],
}

impl Api {
    /// The API with this key, and its position in [`APIS`].
    pub fn find(key: i16) -> Option<(usize, &'static Self)> {
        APIS.iter().enumerate().find(|(_, api)| api.key == key)
    }

    /// Whether we advertise `version`.
    pub fn has(&self, version: i16) -> bool {
        (0..=self.version_max).contains(&version)
    }

    /// Whether `version` has compact lengths and tagged fields.
    pub fn is_flexible(&self, version: i16) -> bool {
        version >= self.flexible_since
    }
}

const NEVER: i16 = i16::MAX;
const I8: Field = Field::new(Kind::Fixed(1));
const BOOL: Field = I8;
const I16: Field = Field::new(Kind::Fixed(2));
const I32: Field = Field::new(Kind::Fixed(4));
const I64: Field = Field::new(Kind::Fixed(8));
const F64: Field = I64;
const UUID: Field = Field::new(Kind::Fixed(16));
const STRING: Field = Field::new(Kind::String);
const BYTES: Field = Field::new(Kind::Bytes);
const I32S: Field = Field::new(Kind::Values(&Kind::Fixed(4)));
const I64S: Field = Field::new(Kind::Values(&Kind::Fixed(8)));
const STRINGS: Field = Field::new(Kind::Values(&Kind::String));
const TOPIC_PARTITIONS: Field = each(&[STRING, I32S]);
const ACL: &[Field] = &[I8, STRING, I8.since(1), STRING, STRING, I8, I8];

const fn each(fields: &'static [Field]) -> Field {
    Field::new(Kind::Structs(fields))
}

macro_rules! apis {
    ($($constant:ident = $key:literal, $name:literal, to $max:literal, flexible $flexible:expr, $fields:expr;)+) => {
        /// The number of each API.
        pub mod key {
            $(#[doc = $name] pub const $constant: i16 = $key;)+
        }

        /// Every API that we advertise, by key.
        pub const APIS: &[Api] = &[$(Api {
            key: $key,
            name: $name,
            version_max: $max,
            flexible_since: $flexible,
            fields: $fields,
        },)+];
    };
}

apis! {
    PRODUCE = 0, "Produce", to 10, flexible 9,
        &[STRING.since(3), I16, I32, each(&[STRING, each(&[I32, BYTES])])];
    FETCH = 1, "Fetch", to 16, flexible 12, &[
        I32.through(14), I32, I32, I32.since(3), I8.since(4), I32.since(7), I32.since(7),
        each(&[
            STRING.through(12), UUID.since(13),
            each(&[I32, I32.since(9), I64, I32.since(12), I64.since(5), I32]),
        ]),
        each(&[STRING.through(12), UUID.since(13), I32S]).since(7),
        STRING.since(11),
    ];
    LIST_OFFSETS = 2, "ListOffsets", to 8, flexible 6,
        &[I32, I8.since(2), each(&[STRING, each(&[I32, I32.since(4), I64, I32.through(0)])])];
    METADATA = 3, "Metadata", to 12, flexible 9,
        &[each(&[UUID.since(10), STRING]), BOOL.since(4), BOOL.since(8).through(10), BOOL.since(8)];
    OFFSET_COMMIT = 8, "OffsetCommit", to 9, flexible 8, &[
        STRING, I32.since(1), STRING.since(1), STRING.since(7), I64.since(2).through(4),
        each(&[STRING, each(&[I32, I64, I32.since(6), I64.since(1).through(1), STRING])]),
    ];
    OFFSET_FETCH = 9, "OffsetFetch", to 9, flexible 6, &[
        STRING.through(7), TOPIC_PARTITIONS.through(7),
        each(&[STRING, STRING.since(9), I32.since(9), TOPIC_PARTITIONS]).since(8),
        BOOL.since(7),
    ];
    FIND_COORDINATOR = 10, "FindCoordinator", to 4, flexible 3,
        &[STRING.through(3), I8.since(1), STRINGS.since(4)];
    JOIN_GROUP = 11, "JoinGroup", to 9, flexible 6, &[
        STRING, I32, I32.since(1), STRING, STRING.since(5), STRING, each(&[STRING, BYTES]),
        STRING.since(8),
    ];
    HEARTBEAT = 12, "Heartbeat", to 4, flexible 4, &[STRING, I32, STRING, STRING.since(3)];
    LEAVE_GROUP = 13, "LeaveGroup", to 5, flexible 4,
        &[STRING, STRING.through(2), each(&[STRING, STRING, STRING.since(5)]).since(3)];
    SYNC_GROUP = 14, "SyncGroup", to 5, flexible 4, &[
        STRING, I32, STRING, STRING.since(3), STRING.since(5), STRING.since(5),
        each(&[STRING, BYTES]),
    ];
    DESCRIBE_GROUPS = 15, "DescribeGroups", to 5, flexible 5, &[STRINGS, BOOL.since(3)];
    LIST_GROUPS = 16, "ListGroups", to 4, flexible 3, &[STRINGS.since(4)];
    SASL_HANDSHAKE = 17, "SaslHandshake", to 1, flexible NEVER, &[STRING];
    API_VERSIONS = 18, "ApiVersions", to 3, flexible 3, &[STRING.since(3), STRING.since(3)];
    CREATE_TOPICS = 19, "CreateTopics", to 7, flexible 5,
        &[each(&[STRING, I32, I16, each(&[I32, I32S]), each(&[STRING, STRING])]), I32, BOOL.since(1)];
    DELETE_TOPICS = 20, "DeleteTopics", to 6, flexible 4,
        &[each(&[STRING, UUID]).since(6), STRINGS.through(5), I32];
    DELETE_RECORDS = 21, "DeleteRecords", to 2, flexible 2,
        &[each(&[STRING, each(&[I32, I64])]), I32];
    INIT_PRODUCER_ID = 22, "InitProducerId", to 4, flexible 2,
        &[STRING, I32, I64.since(3), I16.since(3)];
    OFFSET_FOR_LEADER_EPOCH = 23, "OffsetForLeaderEpoch", to 4, flexible 4,
        &[I32.since(3), each(&[STRING, each(&[I32, I32.since(2), I32])])];
    // Its version 4 is only for use between Kafka's own brokers.
    ADD_PARTITIONS_TO_TXN = 24, "AddPartitionsToTxn", to 3, flexible 3,
        &[STRING, I64, I16, TOPIC_PARTITIONS];
    ADD_OFFSETS_TO_TXN = 25, "AddOffsetsToTxn", to 3, flexible 3, &[STRING, I64, I16, STRING];
    END_TXN = 26, "EndTxn", to 3, flexible 3, &[STRING, I64, I16, BOOL];
    WRITE_TXN_MARKERS = 27, "WriteTxnMarkers", to 1, flexible 1,
        &[each(&[I64, I16, BOOL, TOPIC_PARTITIONS, I32])];
    TXN_OFFSET_COMMIT = 28, "TxnOffsetCommit", to 3, flexible 3, &[
        STRING, STRING, I64, I16, I32.since(3), STRING.since(3), STRING.since(3),
        each(&[STRING, each(&[I32, I64, I32.since(2), STRING])]),
    ];
    DESCRIBE_ACLS = 29, "DescribeAcls", to 3, flexible 2, ACL;
    CREATE_ACLS = 30, "CreateAcls", to 3, flexible 2, &[each(ACL)];
    DELETE_ACLS = 31, "DeleteAcls", to 3, flexible 2, &[each(ACL)];
    DESCRIBE_CONFIGS = 32, "DescribeConfigs", to 4, flexible 4,
        &[each(&[I8, STRING, STRINGS]), BOOL.since(1), BOOL.since(3)];
    ALTER_CONFIGS = 33, "AlterConfigs", to 2, flexible 2,
        &[each(&[I8, STRING, each(&[STRING, STRING])]), BOOL];
    DESCRIBE_LOG_DIRS = 35, "DescribeLogDirs", to 4, flexible 2, &[TOPIC_PARTITIONS];
    SASL_AUTHENTICATE = 36, "SaslAuthenticate", to 2, flexible 2, &[BYTES];
    CREATE_PARTITIONS = 37, "CreatePartitions", to 3, flexible 2,
        &[each(&[STRING, I32, each(&[I32S])]), I32, BOOL];
    DELETE_GROUPS = 42, "DeleteGroups", to 2, flexible 2, &[STRINGS];
    INCREMENTAL_ALTER_CONFIGS = 44, "IncrementalAlterConfigs", to 1, flexible 1,
        &[each(&[I8, STRING, each(&[STRING, I8, STRING])]), BOOL];
    OFFSET_DELETE = 47, "OffsetDelete", to 0, flexible NEVER,
        &[STRING, each(&[STRING, each(&[I32])])];
    DESCRIBE_CLIENT_QUOTAS = 48, "DescribeClientQuotas", to 1, flexible 1,
        &[each(&[STRING, I8, STRING]), BOOL];
    ALTER_CLIENT_QUOTAS = 49, "AlterClientQuotas", to 1, flexible 1,
        &[each(&[each(&[STRING, STRING]), each(&[STRING, F64, BOOL])]), BOOL];
    DESCRIBE_USER_SCRAM_CREDENTIALS = 50, "DescribeUserScramCredentials", to 0, flexible 0,
        &[each(&[STRING])];
    ALTER_USER_SCRAM_CREDENTIALS = 51, "AlterUserScramCredentials", to 0, flexible 0,
        &[each(&[STRING, I8]), each(&[STRING, I8, I32, BYTES, BYTES])];
    DESCRIBE_CLUSTER = 60, "DescribeCluster", to 1, flexible 0, &[BOOL, I8.since(1)];
    DESCRIBE_PRODUCERS = 61, "DescribeProducers", to 0, flexible 0, &[TOPIC_PARTITIONS];
    DESCRIBE_TRANSACTIONS = 65, "DescribeTransactions", to 0, flexible 0, &[STRINGS];
    LIST_TRANSACTIONS = 66, "ListTransactions", to 0, flexible 0, &[STRINGS, I64S];
}
