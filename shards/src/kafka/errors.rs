//! Kafka's code for each of our errors.

pub(super) use kafka_protocol::ResponseError as Code;
use kafka_protocol::protocol::StrBytes;
use millrace_state::{Error, GroupError, Outcome};
use millrace_wire::batch::{BatchError, ErrorKind};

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

fn classify(error: &Error) -> Code {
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
        Error::RevisionConflict { .. } => Code::InvalidRequest,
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
        Error::Timeout { .. } | Error::ShuttingDown { .. } => Code::RequestTimedOut,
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
        let code = match error.kind() {
            ErrorKind::Corrupt => Code::CorruptMessage,
            ErrorKind::Invalid => Code::InvalidRecord,
            ErrorKind::TooLarge => Code::MessageTooLarge,
        };
        Self::new(code, error.to_string())
    }
}
