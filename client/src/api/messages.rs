//! Calls on single messages: queues, timers, half messages, event streams and search.

use std::time::Duration;

use millrace_model::queue::QueueDescription;
use millrace_model::timer::{HalfHandle, TimerHandle};
use millrace_wire::v2::extension::HalfDescription as Half;
use millrace_wire::v2::{Command, OkLine};

use crate::api::client::Client;
use crate::error::Error;
use crate::find::{self, FindOptions, Matches};
use crate::half::{self, Check, HalfConfig};
use crate::pool::Repeat;
use crate::queue::admin as queue_admin;
use crate::queue::admin::QueueOptions;
use crate::queue::pop::{self, Message, PopOptions};
use crate::queue::settle::{self, QueueReceipt};
use crate::queue::worker::{Worker, WorkerConfig};
use crate::record::Record;
use crate::streams::{self, Appended, Event, ReplayProof, Snapshot, StreamPage};

impl Client {
    /// A worker of `group` on `topic`. It starts one thread.
    pub fn worker(&self, topic: &str, group: &str, config: WorkerConfig) -> Result<Worker, Error> {
        Worker::start(&self.pool, topic, group, config)
    }

    /// Leases messages of `topic` to the caller. It gives none if the wait ends first. The first
    /// call makes the group, which starts at the earliest record.
    ///
    /// If the future is dropped or a reply is lost, any messages come back when their lease ends.
    pub async fn pop(
        &self,
        topic: &str,
        group: &str,
        options: &PopOptions,
    ) -> Result<Vec<Message>, Error> {
        pop::pop(&self.pool, topic, group, options).await
    }

    /// Settles messages for good. Repeating it is harmless. Each receipt counts on its own; the
    /// error is that of the first that was refused, such as `stale_receipt`.
    pub async fn ack(&self, receipts: &[QueueReceipt]) -> Result<(), Error> {
        settle::ack(&self.pool, receipts).await
    }

    /// As [`Client::ack`], with a result for each receipt.
    pub async fn ack_each(
        &self,
        receipts: &[QueueReceipt],
    ) -> Result<Vec<Result<(), Error>>, Error> {
        settle::ack_each(&self.pool, receipts).await
    }

    /// Ends leases now. Each message comes back after its group's back-off, or is dead if this was
    /// its last attempt.
    pub async fn nack(&self, receipts: &[QueueReceipt]) -> Result<(), Error> {
        settle::nack(&self.pool, receipts).await
    }

    /// As [`Client::nack`], with a result for each receipt.
    pub async fn nack_each(
        &self,
        receipts: &[QueueReceipt],
    ) -> Result<Vec<Result<(), Error>>, Error> {
        settle::nack_each(&self.pool, receipts).await
    }

    /// As [`Client::nack`], with a pause of `delay`, up to 12 h, in place of the group's back-off.
    pub async fn nack_delayed(
        &self,
        receipts: &[QueueReceipt],
        delay: Duration,
    ) -> Result<(), Error> {
        self.nack_delayed_each(receipts, delay)
            .await?
            .into_iter()
            .collect()
    }

    /// As [`Client::nack_delayed`], with a result for each receipt.
    pub async fn nack_delayed_each(
        &self,
        receipts: &[QueueReceipt],
        delay: Duration,
    ) -> Result<Vec<Result<(), Error>>, Error> {
        settle::nack_delayed_each(&self.pool, receipts, delay).await
    }

    /// Gives messages up, whatever attempts they have left. They are never delivered again, and reach
    /// the group's dead-letter topic a moment later. Repeating it then is harmless.
    pub async fn dead_letter(&self, receipts: &[QueueReceipt]) -> Result<(), Error> {
        self.dead_letter_each(receipts).await?.into_iter().collect()
    }

    /// As [`Client::dead_letter`], with a result for each receipt.
    pub async fn dead_letter_each(
        &self,
        receipts: &[QueueReceipt],
    ) -> Result<Vec<Result<(), Error>>, Error> {
        settle::dead_letter_each(&self.pool, receipts).await
    }

    /// Makes a lease end `invisible` from now, sooner or later than before. It costs no attempt.
    /// Only the new receipt counts afterwards.
    pub async fn extend(
        &self,
        receipt: QueueReceipt,
        invisible: Duration,
    ) -> Result<QueueReceipt, Error> {
        self.extend_each(&[receipt], invisible).await?.remove(0)
    }

    /// As [`Client::extend`], for several.
    pub async fn extend_each(
        &self,
        receipts: &[QueueReceipt],
        invisible: Duration,
    ) -> Result<Vec<Result<QueueReceipt, Error>>, Error> {
        settle::extend_each(&self.pool, receipts, invisible).await
    }

    /// Changes a queue group on `topic`, making it if need be.
    pub async fn configure_queue(
        &self,
        topic: &str,
        group: &str,
        options: &QueueOptions,
    ) -> Result<QueueDescription, Error> {
        queue_admin::configure_queue(&self.pool, topic, group, options).await
    }

    /// Makes the group's dead letters ready again, for this group only and with all their
    /// attempts, on one topic or on all. Returns how many; none is redriven twice.
    pub async fn redrive(&self, group: &str, topic: Option<&str>) -> Result<u64, Error> {
        queue_admin::redrive(&self.pool, group, topic).await
    }

    /// Withdraws a scheduled record. True means that it will never be delivered, and is also the
    /// answer to a repeat. False means that its time has passed.
    pub async fn recall(&self, timer: &TimerHandle) -> Result<bool, Error> {
        let reply = self.pool.call(Command::RECALL, Repeat::Always, |request| {
            request.field("handle", timer);
        });
        Ok(OkLine::decode(&reply.await?)?.parse("recalled")?)
    }

    /// Stores a record that readers get only if it is committed. Retries store it once.
    pub async fn prepare_half(
        &self,
        topic: &str,
        record: Record<'_>,
        config: &HalfConfig,
    ) -> Result<HalfHandle, Error> {
        half::prepare_half(&self.pool, topic, record, config).await
    }

    /// Delivers a half message, and returns its offset. A repeat gets the same offset; after a
    /// rollback it fails with `half_already_settled`.
    pub async fn commit_half(&self, half: &HalfHandle) -> Result<u64, Error> {
        let reply = half::settle_half(&self.pool, half, "commit").await?;
        Ok(OkLine::decode(&reply)?.parse("offset")?)
    }

    /// Drops a half message. A repeat is harmless; after a commit it fails with
    /// `half_already_settled`.
    pub async fn roll_back_half(&self, half: &HalfHandle) -> Result<(), Error> {
        half::settle_half(&self.pool, half, "rollback")
            .await
            .map(drop)
    }

    /// The checks that are due for `group`, or none if `wait` passes first. It waits at most 30 s,
    /// and at most half of the request timeout.
    pub async fn poll_checks(&self, group: &str, wait: Duration) -> Result<Vec<Check>, Error> {
        half::poll_checks(&self.pool, group, wait).await
    }

    /// The undecided half messages: of one group or of all, and all of them or only the parked.
    pub async fn list_halves(
        &self,
        group: Option<&str>,
        only_parked: bool,
    ) -> Result<Vec<Half>, Error> {
        half::list_halves(&self.pool, group, only_parked).await
    }

    /// Appends `event` as `version` of the stream `key`, whose version must be one less. If it is
    /// not, the error is `version_conflict`, and its field `current` says what it is.
    pub async fn append_event(
        &self,
        topic: &str,
        key: &str,
        version: u64,
        event: Event<'_>,
    ) -> Result<Appended, Error> {
        streams::append_event(&self.pool, topic, key, version, event).await
    }

    /// The version of a stream's last event, or 0 if it has had none.
    pub async fn stream_version(&self, topic: &str, key: &str) -> Result<u64, Error> {
        let reply = self
            .pool
            .call(Command::STREAM_VERSION, Repeat::Always, |request| {
                request.field("topic", topic).field("key", key);
            });
        Ok(OkLine::decode(&reply.await?)?.parse("version")?)
    }

    /// A page of events from `from_version` on, or from after the stream's snapshot if that is later.
    pub async fn read_stream(
        &self,
        topic: &str,
        key: &str,
        from_version: u64,
    ) -> Result<StreamPage, Error> {
        streams::read_stream(&self.pool, topic, key, from_version).await
    }

    /// A page of the events `from_version..=to_version`, whatever snapshot there is.
    pub async fn read_history(
        &self,
        topic: &str,
        key: &str,
        from_version: u64,
        to_version: Option<u64>,
    ) -> Result<StreamPage, Error> {
        streams::read_history(&self.pool, topic, key, from_version, to_version).await
    }

    /// Stores a stream's state as of `version`, in place of any snapshot that is not later.
    pub async fn save_snapshot(
        &self,
        topic: &str,
        key: &str,
        version: u64,
        state: &str,
    ) -> Result<(), Error> {
        let reply = self
            .pool
            .call(Command::SAVE_SNAPSHOT, Repeat::Always, |request| {
                request.field("topic", topic).field("key", key);
                request.field("version", version).field("message", state);
            });
        reply.await.map(drop)
    }

    /// A stream's snapshot, if it has one.
    pub async fn read_snapshot(&self, topic: &str, key: &str) -> Result<Option<Snapshot>, Error> {
        streams::read_snapshot(&self.pool, topic, key).await
    }

    /// On a topic with `aggregate_replay`: proves that a stream can be replayed from its first
    /// event, or fails with a code that starts with `aggregate_proof_`.
    pub async fn prove_stream(&self, topic: &str, key: &str) -> Result<ReplayProof, Error> {
        streams::prove_stream(&self.pool, topic, key).await
    }

    /// A page of the records whose key is exactly `key`. It consumes nothing.
    pub async fn find(
        &self,
        topic: &str,
        key: &[u8],
        options: &FindOptions,
    ) -> Result<Matches, Error> {
        find::find(&self.pool, topic, key, options).await
    }
}
