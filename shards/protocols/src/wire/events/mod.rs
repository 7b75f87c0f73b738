//! The event store's commands. Any node takes them, and asks the leader of the stream's lane.

mod append;
mod proofs;
mod read;

use std::rc::Rc;
use std::sync::Arc;

use millrace_broker::routing::Router;
use millrace_broker::services::events::{Selection, StoredSnapshot, Stream};
use millrace_runtime::Permit;
use millrace_state::settings::Durability;
use millrace_state::streams::StreamError;
use millrace_state::{Error, Operation, Topic};
use millrace_wire::v2::{Command, Fields, Request, TypedError};
use serde_json::{Value, json};

use super::Call;
use super::errors::Refusal;
use super::groups::escape;
use crate::connection::Step;

pub(super) fn is_command(command: Command) -> bool {
    matches!(
        command,
        Command::APPEND_STREAM
            | Command::TXN_APPEND_STREAM
            | Command::STREAM_VERSION
            | Command::SAVE_SNAPSHOT
            | Command::READ_SNAPSHOT
            | Command::READ_STREAM
            | Command::READ_STREAM_HISTORY
            | Command::AGGREGATE_REPLAY_PROOF
            | Command::AGGREGATE_EVENT_RANGE_READ
    )
}

pub(super) async fn serve(
    call: &Call,
    request: &Request<'_>,
    permit: &Rc<Permit>,
) -> Result<Step, Refusal> {
    let fields = request.fields(call.command);
    match call.command {
        Command::APPEND_STREAM => append::append(call, fields, permit).await,
        Command::TXN_APPEND_STREAM => append::in_transaction(call, fields, permit).await,
        Command::STREAM_VERSION => version(call, fields),
        Command::SAVE_SNAPSHOT => save_snapshot(call, fields, permit),
        Command::READ_SNAPSHOT => read_snapshot(call, fields),
        Command::READ_STREAM => read::stream(call, fields),
        Command::READ_STREAM_HISTORY => read::history(call, fields),
        Command::AGGREGATE_REPLAY_PROOF => proofs::proof(call, fields),
        _ => proofs::range(call, fields),
    }
}

/// The stream that a request names.
struct Target {
    topic: Arc<Topic>,
    stream: Stream,
    call: Call,
}

impl Target {
    fn new(
        call: &Call,
        fields: Fields<'_, '_>,
        key_field: &str,
        operation: Operation,
    ) -> Result<Self, Refusal> {
        let (name, key) = (
            fields.required_text("topic")?,
            fields.required_bytes(key_field)?,
        );
        let topic = call.session.topic(name, operation)?;
        let stream = Stream::of(&topic, key)?;
        if operation == Operation::Read {
            call.session.touch(stream.place.lane);
        }
        Ok(Self {
            topic,
            stream,
            call: call.clone(),
        })
    }

    fn shard(&self) -> &Rc<Router> {
        &self.call.session.shard
    }

    /// Runs a read of the stream under its quotas, for as long as the caller has the right.
    async fn read<T>(&self, work: impl Future<Output = Result<T, Refusal>>) -> Result<T, Refusal> {
        let (needs, topics) = (
            self.call.command.permissions(),
            std::iter::once(&*self.topic),
        );
        self.call.session.read(needs, topics, work).await?
    }

    fn refusal(&self, error: Error) -> Refusal {
        Refusal::from_lane(self.shard(), &self.topic.name, error)
    }
}

/// A version, which counts from 1.
fn version_field(fields: Fields<'_, '_>, name: &str) -> Result<Option<u64>, TypedError> {
    match fields.optional(name)? {
        Some(0) => Err(fields.invalid(name)),
        version => Ok(version),
    }
}

fn required_version(fields: Fields<'_, '_>, name: &str) -> Result<u64, TypedError> {
    version_field(fields, name)?.ok_or_else(|| fields.missing(name))
}

fn snapshot_json(snapshot: &StoredSnapshot) -> Value {
    json!({ "version": snapshot.version, "payload": snapshot.payload })
}

fn version(call: &Call, fields: Fields<'_, '_>) -> Result<Step, Refusal> {
    let target = Target::new(call, fields, "key", Operation::Read)?;
    Ok(Step::Query(call.run(|call| async move {
        let version = target.shard().stream_version(target.stream).await;
        let version = version.map_err(|error| target.refusal(error))?;
        Ok(call.line(|line| _ = line.field("version", version)))
    })))
}

fn save_snapshot(
    call: &Call,
    fields: Fields<'_, '_>,
    permit: &Rc<Permit>,
) -> Result<Step, Refusal> {
    let target = Target::new(call, fields, "key", Operation::Write)?;
    let (version, payload) = (
        required_version(fields, "version")?,
        fields.required_text("message")?,
    );
    let sizes = target.shard().options.kafka_sizes(&target.topic.settings);
    let maximum = sizes.record_bytes_max;
    if payload.len() > maximum {
        let error = TypedError::new("record_too_large").with("size", payload.len());
        return Err(error.with("maximum", maximum).into());
    }
    (call.session).charge_write(&target.topic, payload.len(), Durability::Replicated)?;
    let (payload, permit) = (payload.to_owned(), permit.clone());
    Ok(Step::Query(call.run(|call| async move {
        let snapshot = StoredSnapshot { version, payload };
        let saved = target.shard().save_snapshot(target.stream, snapshot).await;
        drop(permit);
        saved.map_err(|error| target.refusal(error))?;
        let partition = target.stream.number;
        Ok(call.line(|line| _ = line.field("version", version).field("partition", partition)))
    })))
}

fn read_snapshot(call: &Call, fields: Fields<'_, '_>) -> Result<Step, Refusal> {
    let target = Target::new(call, fields, "key", Operation::Read)?;
    let selection = Selection {
        from_version: 1,
        to_version: 0,
        events_max: 0,
        bytes_max: 0,
        uses_snapshot: true,
    };
    Ok(Step::Query(call.run(|call| async move {
        let gathered = read::gather(&target, selection).await?;
        let snapshot = gathered
            .snapshot
            .as_ref()
            .map_or(Value::Null, snapshot_json);
        Ok(gathered.covering(call.line(|line| _ = line.field("snapshot", snapshot))))
    })))
}

/// SDKs search an error's text, so those that they act on carry their fields and no prose.
pub(super) fn translate(error: &StreamError, command: Command) -> TypedError {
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
