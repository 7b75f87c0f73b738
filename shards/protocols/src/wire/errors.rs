//! The broker's errors as Wire v2's typed ones.
//!
//! SDKs search an error's text, so the errors that they act on carry their fields and no prose.

use millrace_broker::api::PublishError;
use millrace_model::acl::ResourceType;
use millrace_state::access::{AccessError, Permission};
use millrace_state::held::HeldError;
use millrace_state::queues::QueueError;
use millrace_state::streams::StreamError;
use millrace_state::transactions::TxnError;
use millrace_state::{Error, GroupError, Outcome};
use millrace_wire::v2::extension::invalid_topic_setting;
use millrace_wire::v2::transcode::TranscodeError;
use millrace_wire::v2::{Command, TypedError};

use super::text::escape;

/// Why a request is refused: for its form, or by the rules.
pub(super) enum Refusal {
    Typed(TypedError),
    Rule(Error),
}

impl From<TypedError> for Refusal {
    fn from(error: TypedError) -> Self {
        Self::Typed(error)
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::Rule(error)
    }
}

impl Refusal {
    pub fn typed(self, command: Command) -> TypedError {
        let (error, outcome) = match self {
            Self::Typed(error) => (error, Outcome::NotAccepted),
            Self::Rule(error) => (translate(&error, command), error.outcome()),
        };
        let publishes = matches!(
            command,
            Command::PUBLISH | Command::PUBLISH_RECORDS | Command::SCHEDULE_RECORDS
        );
        match publishes || outcome == Outcome::Unknown {
            true => error.with_outcome(outcome),
            false => error,
        }
    }
}

fn translate(error: &Error, command: Command) -> TypedError {
    let new = TypedError::new;
    let typed = match error {
        Error::TopicNotFound { topic } => return new("topic_not_found").with("topic", topic),
        Error::PartitionNotFound { partition } => {
            return new("partition_not_found").with("partition", partition);
        }
        Error::OffsetOutOfRange {
            requested,
            earliest,
            latest,
        } => {
            let code = match command {
                Command::BROWSE_MESSAGES => "range_error",
                _ => "OFFSET_OUT_OF_RANGE",
            };
            let typed = new(code).with("requested", requested);
            return typed.with("earliest", earliest).with("latest", latest);
        }
        Error::InvalidSetting { setting, reason } => {
            return match (command, setting.as_str()) {
                (Command::CREATE_TOPIC | Command::ALTER_TOPIC, _) => {
                    invalid_topic_setting(setting, reason)
                }
                _ => TypedError::new(format!("invalid_{setting}")).with_reason(reason),
            };
        }
        Error::ImmutableSetting { .. } | Error::TooFewPartitions { minimum: 2.. }
            if command == Command::CREATE =>
        {
            new("create_topic_failed")
        }
        Error::ImmutableSetting { setting } => return invalid_topic_setting(setting, error),
        Error::TooFewPartitions { .. } => new("invalid_partitions"),
        Error::PartitionRetired => new("topic_lifecycle_pending"),
        Error::TopicExists { topic } => new("topic_already_exists").with("topic", topic),
        Error::InvalidTopicName => new("invalid_topic_name"),
        Error::ReservedTopic { topic } => new(match command {
            Command::DELETE => "internal_topic_delete_forbidden",
            Command::TRUNCATE | Command::TRUNCATE_INSTANCE => "internal_topic_truncate_forbidden",
            _ => "internal_topic_write_forbidden",
        })
        .with("topic", topic),
        Error::RevisionConflict { topic, expected } => new("topic_revision_conflict")
            .with("topic", topic)
            .with("expected", expected),
        Error::Denied { topic, operation } => new("NOT_AUTHORIZED_FOR_TOPIC")
            .with("topic", topic)
            .with("operation", operation),
        Error::StaleProducerEpoch { current, got } => new("stale_producer_epoch")
            .with("current", current)
            .with("got", got),
        Error::SequenceGap { expected, got } => new("idempotency_gap")
            .with("expected", expected)
            .with("got", got),
        Error::DuplicateOffsetUnknown { .. } => new("duplicate_offset_unknown"),
        Error::LimitExceeded { limit, maximum } => new("limit_exceeded")
            .with("limit", limit)
            .with("maximum", maximum),
        Error::OverQuota => new("quota_exceeded"),
        Error::StorageFull => new("storage_full"),
        Error::StorageFailed { .. } => new("storage_failed"),
        Error::StorageDamaged { .. } => new("storage_damaged"),
        Error::Timeout { outcome } => new("request_timeout").with_outcome(*outcome),
        Error::ShuttingDown { outcome } => new("shutting_down").with_outcome(*outcome),
        Error::NotLeader {
            outcome: Outcome::Unknown,
            ..
        } => new("request_timeout"),
        Error::NotLeader { lane, outcome } => {
            let reason = format!("{} has no leader that this node can reach", lane.describe());
            return new("leader_not_found")
                .with_outcome(*outcome)
                .with_reason(reason);
        }
        Error::NotReady => new("cluster_not_available").with_outcome(Outcome::NotAccepted),
        Error::TooFewInSync { .. } => new("insufficient_in_sync_replicas"),
        Error::ClusterRejected { .. } => new(match command {
            Command::BACKUP | Command::CHANGE_QUOTAS => "command_failed",
            Command::ELECT_LEADER => "leader_election_rejected",
            Command::REASSIGN_PARTITION => "replica_reassignment_rejected",
            _ => "cluster_change_rejected",
        }),
        Error::Held(HeldError::InvalidDelay { .. }) => new("invalid_delay"),
        Error::Held(HeldError::TimerNotFound) => new("timer_not_found"),
        Error::Held(HeldError::HalfNotFound) => new("half_not_found"),
        Error::Held(HeldError::AlreadySettled(made)) => {
            new("half_already_settled").with("state", made.name())
        }
        Error::InvalidFilter { .. } => new("invalid_filter"),
        Error::Access(error) => return translate_access(error, command),
        Error::Queue(error) => return translate_queue(error),
        Error::Transaction(error) => return translate_transaction(error, command),
        Error::Stream(error) => return translate_stream(error, command),
        Error::Group(error) => return translate_group(error, command),
    };
    typed.with_reason(error)
}

/// The group commands add the fields that name the group and the member.
fn translate_group(error: &GroupError, command: Command) -> TypedError {
    let new = TypedError::new;
    match error {
        GroupError::InvalidName => new("invalid_group").with_reason(error),
        GroupError::NotFound => new("group_not_found"),
        GroupError::InUse { protocol } => new("group_in_use")
            .with("protocol", protocol)
            .with_reason(error),
        GroupError::MetadataTooLarge => new("invalid_metadata").with_reason(error),
        GroupError::TopicRequired => new("missing_topic").with("command", command),
        GroupError::TopicNotAssigned { expected, actual } => new("topic_not_assigned_to_group")
            .with("expected", expected)
            .with("actual", actual),
        GroupError::MemberNotFound => new("member_not_found"),
        GroupError::GenerationMismatch { current, requested } => new("GEN_MISMATCH")
            .with("current", current)
            .with("requested", requested),
        GroupError::NotOwner { partition } => new("NOT_OWNER").with("partition", partition),
        GroupError::OffsetRegression { .. } => new("offset_regression").with_reason(error),
    }
}

fn translate_queue(error: &QueueError) -> TypedError {
    let new = TypedError::new;
    let typed = match error {
        QueueError::InvalidReceipt => new("invalid_receipt"),
        QueueError::StaleReceipt(_) => new("stale_receipt"),
        QueueError::FilterConflict { .. } => new("filter_conflict"),
        QueueError::OrderConflict { .. } => new("order_conflict"),
        QueueError::DeadLetterTopic { topic, .. } => {
            new("invalid_dead_letter_topic").with("topic", topic)
        }
        QueueError::InvalidSetting { setting, reason } => {
            let typed = new("invalid_group_setting").with("setting", setting);
            return typed.with_reason(reason);
        }
    };
    typed.with_reason(error)
}

fn translate_access(error: &AccessError, command: Command) -> TypedError {
    let new = TypedError::new;
    let lacks = |permission: Permission| {
        let typed = new("NOT_AUTHORIZED_FOR_OPERATION").with("command", command);
        typed.with("permission", permission.name())
    };
    match error {
        AccessError::LoginRequired => {
            return new("authentication_required").with("command", command);
        }
        AccessError::NotAllowed {
            resource: ResourceType::Topic,
            operation,
            name: Some(name),
        } => new("NOT_AUTHORIZED_FOR_TOPIC")
            .with("topic", escape(name))
            .with("operation", operation),
        AccessError::NotAllowed {
            resource,
            operation,
            ..
        } => lacks(Permission::including(*resource, *operation)),
        AccessError::OthersTransaction => lacks(Permission::Transaction),
        AccessError::InvalidAcl { .. } => new("invalid_acls"),
        AccessError::NoUsers => new("user_change_rejected"),
        AccessError::InvalidName => new("invalid_name"),
        AccessError::UserExists => new("user_already_exists"),
        AccessError::UserNotFound | AccessError::CredentialNotFound => new("user_not_found"),
        AccessError::Configured | AccessError::NoAdmin => new("user_change_rejected"),
    }
    .with_reason(error)
}

impl From<PublishError> for Refusal {
    fn from(error: PublishError) -> Self {
        match error {
            PublishError::Batch(error) => TypedError::from(error).into(),
            PublishError::NeedsIdempotence => TypedError::new("invalid_producer_id")
                .with_reason(error)
                .into(),
            PublishError::NeedsAcksAll => TypedError::new("invalid_acks").with_reason(error).into(),
            PublishError::Other(error) => error.into(),
        }
    }
}

fn translate_transaction(error: &TxnError, command: Command) -> TypedError {
    let ends = matches!(command, Command::END_TXN | Command::ABORT_TRANSACTION);
    let code = match error {
        TxnError::Fenced { current, requested } => {
            return TypedError::new("producer_fenced")
                .with("current_epoch", current)
                .with("requested_epoch", requested);
        }
        TxnError::EpochUsed { epoch } => {
            return TypedError::new("producer_reinitialization_required").with("epoch", epoch);
        }
        TxnError::InvalidId => "invalid_transactional_id",
        TxnError::InvalidTimeout => "invalid_timeout_ms",
        TxnError::NotFound => "transaction_not_found",
        TxnError::UnknownProducer => "invalid_producer_id",
        TxnError::Revoked if ends => "transaction_aborted",
        TxnError::Revoked | TxnError::NotOpen | TxnError::NotEnlisted => "transaction_not_open",
        TxnError::LateEnd => "request_cancelled",
        TxnError::Concurrent => "init_producer_failed",
        TxnError::Aborted => "transaction_aborted",
        TxnError::Committed => "transaction_already_committed",
        TxnError::Committing => "transaction_not_abortable",
        TxnError::MixedOffsets => "invalid_txn_offsets",
        TxnError::UnstableOffsets => "unstable_offset_commit",
    };
    TypedError::new(code).with_reason(error)
}

fn translate_stream(error: &StreamError, command: Command) -> TypedError {
    let new = TypedError::new;
    let conflict = |code, current, expected| {
        let typed = TypedError::new(code).with("current", current);
        typed.with("expected", expected)
    };
    match error {
        StreamError::NotEnabled { topic } => new("event_sourcing_not_enabled").with("topic", topic),
        StreamError::Policy { .. } => new("invalid_topic_policy").with_reason(error),
        StreamError::VersionConflict { current, expected } => match command {
            Command::TXN_APPEND_STREAM => conflict("stream_version_conflict", current, expected),
            _ => conflict("version_conflict", current, expected),
        },
        StreamError::Reserved { transactional_id } => {
            new("stream_version_reserved").with("transactional_id", escape(transactional_id))
        }
        StreamError::IdentityConflict { current, expected } => {
            conflict("aggregate_identity_conflict", current, expected)
        }
        StreamError::SnapshotAhead { version, current } => new("snapshot_version_exceeds_stream")
            .with("version", version)
            .with("current", current),
        StreamError::AppendOnly => new("aggregate_publish_requires_append_stream"),
        StreamError::ForgedVersion => new("invalid_aggregate_version").with_reason(error),
    }
}

impl From<TranscodeError> for Refusal {
    fn from(error: TranscodeError) -> Self {
        Self::Typed(error.into())
    }
}
