//! Typed errors: the payload of status ERROR, and the registry of codes.

use std::collections::BTreeMap;
use std::fmt;

use millrace_model::Outcome;
use millrace_model::batch::{BatchError, ErrorKind};
use millrace_model::binary::{DecodeError, Reader, put_bytes, require};

const FIELDS_MAX: usize = 256;
/// Errors echo what clients sent, so [`TypedError::with`] cuts values here.
const VALUE_BYTES_MAX: usize = 1024;

/// The family of an error, which tells a client what to do about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ErrorClass {
    /// The request is wrong in itself.
    Validation = 1,
    /// The caller may not do this.
    Authorization = 2,
    /// Ask another node.
    Routing = 3,
    /// Ask again later.
    Availability = 4,
    /// The request does not fit the current state.
    Conflict = 5,
    /// Another member or producer has taken over.
    Fencing = 6,
    /// Something named does not exist.
    NotFound = 7,
    /// The broker failed.
    Internal = 8,
}

/// Every code by class, in the order of the classes' ids. Besides these,
/// whatever starts with `missing_` or `invalid_` is a validation error.
pub const CODES: &[(ErrorClass, &[&str])] = &[
    (
        ErrorClass::Validation,
        &[
            "unknown_command",
            "batch_decode_failed",
            "fetch_batch_too_large",
            "fetch_wait_too_large",
            "no_valid_offsets",
            "duplicate_partition",
            "event_sourcing_not_enabled",
            "aggregate_replay_not_enabled",
            "stream_requires_pagination",
            "unsupported_topic_policy",
            "transaction_not_open",
            "distribution_required",
            "distribution_not_enabled",
            "aggregate_publish_requires_append_stream",
            "record_too_large",
            "request_too_large",
            "limit_exceeded",
            "create_topic_failed",
            "range_error",
        ],
    ),
    (
        ErrorClass::Authorization,
        &[
            "authentication_required",
            "authentication_failed",
            "NOT_AUTHORIZED_FOR_OPERATION",
            "NOT_AUTHORIZED_FOR_TOPIC",
            "NOT_AUTHORIZED_FOR_PARTITION",
            "internal_command_unauthorized",
            "internal_topic_write_forbidden",
            "internal_topic_delete_forbidden",
            "internal_topic_truncate_forbidden",
            "transaction_metadata_forbidden",
        ],
    ),
    (ErrorClass::Routing, &["NOT_LEADER", "NOT_COORDINATOR"]),
    (
        ErrorClass::Availability,
        &[
            "coordinator_not_available",
            "leader_not_found",
            "no_raft_leader",
            "cluster_not_available",
            "insufficient_in_sync_replicas",
            "replication_unavailable",
            "request_timeout",
            "request_cancelled",
            "unstable_offset_commit",
            "transaction_commit_failed",
            "transaction_sync_failed",
            "init_producer_failed",
            "login_expired",
            "quota_exceeded",
            "storage_full",
            "shutting_down",
        ],
    ),
    (
        ErrorClass::Conflict,
        &[
            "OFFSET_OUT_OF_RANGE",
            "offset_regression",
            "version_conflict",
            "stream_version_conflict",
            "stream_version_reserved",
            "snapshot_version_exceeds_stream",
            "aggregate_identity_conflict",
            "aggregate_proof_retention_gap",
            "aggregate_proof_sequence_gap",
            "aggregate_proof_proof_unavailable",
            "aggregate_range_incomplete",
            "producer_reinitialization_required",
            "transaction_aborted",
            "transaction_already_committed",
            "transaction_not_abortable",
            "topic_not_assigned_to_group",
            "topic_delete_blocked",
            "topic_truncate_blocked",
            "topic_revision_conflict",
            "topic_lifecycle_pending",
            "leader_election_rejected",
            "replica_reassignment_rejected",
            "idempotency_gap",
            "duplicate_offset_unknown",
            "topic_already_exists",
            "group_in_use",
            "filter_conflict",
            "order_conflict",
            "half_already_settled",
            "cluster_change_rejected",
            "user_already_exists",
            "user_change_rejected",
        ],
    ),
    (
        ErrorClass::Fencing,
        &[
            "GEN_MISMATCH",
            "NOT_OWNER",
            "member_not_found",
            "stale_receipt",
            "producer_fenced",
            "stale_producer_epoch",
        ],
    ),
    (
        ErrorClass::NotFound,
        &[
            "topic_not_found",
            "partition_not_found",
            "timer_not_found",
            "half_not_found",
            "group_not_found",
            "transaction_not_found",
            "user_not_found",
            "fetch_session_not_found",
        ],
    ),
    (
        ErrorClass::Internal,
        &[
            "broker_error",
            "command_failed",
            "storage_failed",
            "storage_damaged",
        ],
    ),
];

impl ErrorClass {
    /// The class registered for `code`.
    pub fn of(code: &str) -> Option<Self> {
        if code.starts_with("missing_") || code.starts_with("invalid_") {
            return Some(Self::Validation);
        }
        let entry = CODES.iter().find(|(_, codes)| codes.contains(&code));
        entry.map(|(class, _)| *class)
    }

    /// Whether the same request may succeed later or elsewhere.
    pub fn is_retryable(self) -> bool {
        matches!(self, Self::Routing | Self::Availability)
    }

    fn from_id(id: u8) -> Option<Self> {
        let mut classes = CODES.iter().map(|(class, _)| *class);
        classes.find(|class| *class as u8 == id)
    }
}

/// A refusal by the broker. The connection stays usable.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TypedError {
    /// What went wrong, such as `topic_not_found`. Case matters.
    pub code: String,
    /// Its family.
    pub class: ErrorClass,
    /// Whether the same request may succeed later or elsewhere.
    pub retryable: bool,
    /// Millrace leaves this empty and explains in the field `reason`.
    pub message: String,
    /// The facts of the case.
    pub fields: BTreeMap<String, String>,
}

impl TypedError {
    /// An error with its registered class; an unregistered code is internal.
    pub fn new(code: impl Into<String>) -> Self {
        let code = code.into();
        let class = ErrorClass::of(&code).unwrap_or(ErrorClass::Internal);
        Self {
            code,
            class,
            retryable: class.is_retryable(),
            message: String::new(),
            fields: BTreeMap::new(),
        }
    }

    /// Adds or replaces a field.
    #[must_use]
    pub fn with(mut self, name: &str, value: impl fmt::Display) -> Self {
        let mut value = value.to_string();
        value.truncate(value.floor_char_boundary(VALUE_BYTES_MAX));
        self.fields.insert(name.to_owned(), value);
        self
    }

    /// Adds prose, without the quotes that confuse some SDKs' parsers.
    #[must_use]
    pub fn with_reason(self, reason: impl fmt::Display) -> Self {
        self.with("reason", reason.to_string().replace(['"', '\''], "`"))
    }

    /// Says what became of the write.
    #[must_use]
    pub fn with_outcome(self, outcome: Outcome) -> Self {
        self.with("outcome", outcome)
    }

    /// The value of a field.
    pub fn field(&self, name: &str) -> Option<&str> {
        self.fields.get(name).map(String::as_str)
    }

    /// What became of the write, if the error says.
    pub fn outcome(&self) -> Option<Outcome> {
        self.field("outcome").map(|outcome| match outcome {
            "not_accepted" => Outcome::NotAccepted,
            _ => Outcome::Unknown,
        })
    }

    /// Appends the payload.
    pub fn encode(&self, out: &mut Vec<u8>) {
        put_bytes(out, &self.code);
        out.extend_from_slice(&[self.class as u8, u8::from(self.retryable)]);
        put_bytes(out, &self.message);
        out.extend_from_slice(&(self.fields.len().min(FIELDS_MAX) as u16).to_be_bytes());
        for (name, value) in self.fields.iter().take(FIELDS_MAX) {
            put_bytes(out, name);
            put_bytes(out, value);
        }
    }

    /// Reads a whole payload.
    pub fn decode(payload: &[u8]) -> Result<Self, DecodeError> {
        let mut reader = Reader(payload);
        let code = reader.text("error code")?.to_owned();
        require(!code.is_empty(), "error code")?;
        let class = ErrorClass::from_id(reader.u8("error class")?)
            .ok_or(DecodeError::Invalid("error class"))?;
        let retryable = reader.u8("retry flag")?;
        require(retryable <= 1, "retry flag")?;
        let message = reader.text("error message")?.to_owned();
        let count = reader.u16("field count")?;
        require(usize::from(count) <= FIELDS_MAX, "field count")?;
        let mut fields = BTreeMap::new();
        for _ in 0..count {
            let (name, value) = (reader.text("field name")?, reader.text("field value")?);
            let repeated = fields.insert(name.to_owned(), value.to_owned()).is_some();
            require(!name.is_empty() && !repeated, "field name")?;
        }
        reader.end("the error")?;
        Ok(Self {
            code,
            class,
            retryable: retryable == 1,
            message,
            fields,
        })
    }
}

/// One line, with control characters escaped: `code k=v k=v: reason`.
impl fmt::Display for TypedError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.code.escape_debug())?;
        for (name, value) in self.fields.iter().filter(|(name, _)| *name != "reason") {
            write!(f, " {}={}", name.escape_debug(), value.escape_debug())?;
        }
        match self.field("reason").unwrap_or(&self.message) {
            "" => Ok(()),
            reason => write!(f, ": {}", reason.escape_debug()),
        }
    }
}

impl std::error::Error for TypedError {}

/// The refusal of a batch sent with PUBLISH_RECORDS.
impl From<BatchError> for TypedError {
    fn from(error: BatchError) -> Self {
        let typed = match (&error, error.kind()) {
            (
                BatchError::RecordTooLarge {
                    bytes, bytes_max, ..
                },
                _,
            ) => Self::new("record_too_large")
                .with("size", bytes)
                .with("maximum", bytes_max),
            (_, ErrorKind::TooLarge) => Self::new("request_too_large"),
            (_, ErrorKind::Invalid) => Self::new("invalid_record"),
            (_, ErrorKind::Corrupt) => Self::new("batch_decode_failed"),
        };
        typed.with_reason(error).with_outcome(Outcome::NotAccepted)
    }
}
