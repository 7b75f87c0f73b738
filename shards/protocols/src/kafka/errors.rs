//! Kafka's code for each of our errors.

pub(super) use kafka_protocol::ResponseError as Code;
use kafka_protocol::protocol::StrBytes;
use millrace_broker::api::{EpochMismatch, MemberError};
use millrace_model::acl::ResourceType;
use millrace_model::batch::{BatchError, ErrorKind, Rule, Violation};
use millrace_state::access::AccessError;
use millrace_state::kafka_groups::Refusal as GroupRefusal;
use millrace_state::streams::StreamError;
use millrace_state::transactions::TxnError;
use millrace_state::{Error, GroupError, Outcome};

/// Why one topic or partition of a request failed. Clones share the message.
#[derive(Clone, Debug)]
pub(super) struct Refusal {
    pub code: Code,
    pub message: Option<StrBytes>,
}

impl Refusal {
    pub fn new(code: Code, message: impl Into<StrBytes>) -> Self {
        Self {
            code,
            message: Some(message.into()),
        }
    }

    /// The fields `error_code` and `error_message`.
    pub fn into_parts(self) -> (i16, Option<StrBytes>) {
        (self.code.code(), self.message)
    }
}

/// Clients take a timeout or a storage error to mean that a write may have been stored, so every
/// unknown outcome gets one of those.
pub(super) fn code(error: &Error) -> i16 {
    classify(error).code()
}

/// Group clients know few codes. On any failure of the lane, they are told to look for the coordinator
/// again, which all of them retry.
pub(super) fn group_code(error: &Error) -> i16 {
    match error {
        Error::Group(_)
        | Error::TopicNotFound { .. }
        | Error::PartitionNotFound { .. }
        | Error::PartitionRetired
        | Error::Access(_)
        | Error::Denied { .. } => code(error),
        Error::LimitExceeded { .. } => Code::InvalidCommitOffsetSize.code(),
        _ => Code::NotCoordinator.code(),
    }
}

pub(super) fn member_code(error: &MemberError) -> i16 {
    match error {
        MemberError::Refused(refusal) => refusal_code(refusal),
        MemberError::Other(error) => group_code(error),
    }
}

/// The code for a group's refusal of a member.
pub(super) fn refusal_code(refusal: &GroupRefusal) -> i16 {
    let code = match refusal {
        GroupRefusal::MemberIdRequired { .. } => Code::MemberIdRequired,
        GroupRefusal::UnknownMember => Code::UnknownMemberId,
        GroupRefusal::IllegalGeneration => Code::IllegalGeneration,
        GroupRefusal::Rebalancing => Code::RebalanceInProgress,
        GroupRefusal::FencedInstance => Code::FencedInstanceId,
        GroupRefusal::InconsistentProtocol => Code::InconsistentGroupProtocol,
        GroupRefusal::InvalidSessionTimeout => Code::InvalidSessionTimeout,
        GroupRefusal::InvalidRequest => Code::InvalidRequest,
        GroupRefusal::GroupFull => Code::GroupMaxSizeReached,
        GroupRefusal::CoordinatorFull => {
            // Clients retry this code in silence.
            tracing::warn!(%refusal, "refusing a Kafka group member");
            Code::CoordinatorNotAvailable
        }
    };
    code.code()
}

pub(super) fn classify(error: &Error) -> Code {
    match error {
        Error::TopicNotFound { .. } | Error::PartitionNotFound { .. } | Error::PartitionRetired => {
            Code::UnknownTopicOrPartition
        }
        Error::TopicExists { .. } => Code::TopicAlreadyExists,
        Error::InvalidTopicName | Error::ReservedTopic { .. } => Code::InvalidTopicException,
        Error::InvalidSetting { setting, .. } if setting == "replication_factor" => {
            Code::InvalidReplicationFactor
        }
        Error::InvalidSetting { .. } | Error::ImmutableSetting { .. } => Code::InvalidConfig,
        Error::TooFewPartitions { .. } => Code::InvalidPartitions,
        Error::RevisionConflict { .. } | Error::InvalidFilter { .. } => Code::InvalidRequest,
        Error::Access(AccessError::NotAllowed { resource, .. }) => match resource {
            ResourceType::Topic => Code::TopicAuthorizationFailed,
            ResourceType::Group => Code::GroupAuthorizationFailed,
            ResourceType::TransactionalId => Code::TransactionalIdAuthorizationFailed,
            ResourceType::Cluster => Code::ClusterAuthorizationFailed,
        },
        Error::Access(AccessError::OthersTransaction) => Code::TransactionalIdAuthorizationFailed,
        Error::Access(AccessError::NoUsers) => Code::SecurityDisabled,
        Error::Access(AccessError::LoginRequired) => Code::ClusterAuthorizationFailed,
        Error::Access(_) => Code::InvalidRequest,
        Error::Held(_) => Code::InvalidRecord,
        Error::Denied { .. } => Code::TopicAuthorizationFailed,
        Error::OffsetOutOfRange { .. } => Code::OffsetOutOfRange,
        Error::StaleProducerEpoch { .. } => Code::InvalidProducerEpoch,
        Error::SequenceGap { .. } => Code::OutOfOrderSequenceNumber,
        Error::DuplicateOffsetUnknown { .. } => Code::DuplicateSequenceNumber,
        Error::LimitExceeded { .. } => Code::PolicyViolation,
        Error::StorageFull | Error::StorageFailed { .. } => Code::KafkaStorageError,
        // Consumers retry a storage error in silence, and for ever.
        Error::StorageDamaged { .. } => Code::CorruptMessage,
        Error::ShuttingDown {
            outcome: Outcome::NotAccepted,
        } => Code::NotLeaderOrFollower,
        Error::NotLeader {
            outcome: Outcome::NotAccepted,
            ..
        } => Code::NotLeaderOrFollower,
        Error::Timeout { .. } | Error::ShuttingDown { .. } | Error::NotLeader { .. } => {
            Code::RequestTimedOut
        }
        // Older clients do not know Kafka's own code for it, and would not retry.
        Error::OverQuota => Code::RequestTimedOut,
        Error::NotReady => Code::LeaderNotAvailable,
        Error::TooFewInSync { .. } => Code::NotEnoughReplicas,
        Error::ClusterRejected { .. } | Error::Queue(_) => Code::InvalidRequest,
        Error::Transaction(error) => classify_transaction(error),
        Error::Stream(StreamError::Policy { .. }) => Code::InvalidConfig,
        Error::Stream(_) => Code::InvalidRecord,
        Error::Group(error) => match error {
            GroupError::InvalidName => Code::InvalidGroupId,
            GroupError::NotFound => Code::GroupIdNotFound,
            GroupError::InUse { .. } => Code::NonEmptyGroup,
            GroupError::MetadataTooLarge => Code::OffsetMetadataTooLarge,
            GroupError::MemberNotFound => Code::UnknownMemberId,
            GroupError::GenerationMismatch { .. } => Code::IllegalGeneration,
            // Rules that only Wire v2 has.
            GroupError::TopicNotAssigned { .. }
            | GroupError::NotOwner { .. }
            | GroupError::TopicRequired
            | GroupError::OffsetRegression { .. } => Code::InvalidRequest,
        },
    }
}

impl From<Code> for Refusal {
    fn from(code: Code) -> Self {
        Self {
            code,
            message: None,
        }
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::new(classify(&error), error.to_string())
    }
}

impl From<BatchError> for Refusal {
    fn from(error: BatchError) -> Self {
        let is_of_time = |it: &Violation| matches!(it.rule, Rule::TooEarly(_) | Rule::TooLate(_));
        let is_of_time = match &error {
            BatchError::Violations(violations) => violations.iter().any(is_of_time),
            error => *error == BatchError::LogAppendTime,
        };
        let code = match error.kind() {
            _ if is_of_time => Code::InvalidTimestamp,
            ErrorKind::Corrupt => Code::CorruptMessage,
            ErrorKind::Invalid => Code::InvalidRecord,
            ErrorKind::TooLarge => Code::MessageTooLarge,
        };
        Self::new(code, error.to_string())
    }
}

/// The code that a partition or a group returns. Only a coordinator uses `PRODUCER_FENCED`.
fn classify_transaction(error: &TxnError) -> Code {
    match error {
        TxnError::InvalidId => Code::InvalidRequest,
        TxnError::InvalidTimeout => Code::InvalidTransactionTimeout,
        TxnError::NotFound | TxnError::UnknownProducer => Code::InvalidProducerIdMapping,
        TxnError::Fenced { .. } | TxnError::Revoked => Code::InvalidProducerEpoch,
        TxnError::LateEnd => Code::NotCoordinator,
        TxnError::Concurrent => Code::ConcurrentTransactions,
        TxnError::UnstableOffsets => Code::UnstableOffsetCommit,
        TxnError::NotOpen
        | TxnError::NotEnlisted
        | TxnError::EpochUsed { .. }
        | TxnError::Aborted
        | TxnError::Committed
        | TxnError::Committing
        | TxnError::MixedOffsets => Code::InvalidTxnState,
    }
}

pub(super) fn epoch_code(mismatch: EpochMismatch) -> Code {
    match mismatch {
        EpochMismatch::Fenced => Code::FencedLeaderEpoch,
        EpochMismatch::Unknown => Code::UnknownLeaderEpoch,
    }
}
