//! A STREAM: the broker pushes one partition's records as they arrive.
//!
//! The position moves only when records are handed to the caller, and a
//! broken stream is opened again from there.

use millrace_wire::v2::frame::Status;
use millrace_wire::v2::{Command, OkLine, RequestWriter, TypedError};

use crate::connection::Connection;
use crate::error::Error;
use crate::filter::Filter;
use crate::nodes::Route;
use crate::pool::Pool;
use crate::record::ConsumedRecord;
use crate::retry::{Retries, within};

/// One partition's records, as the stock SDKs see them: a null value is empty,
/// and the application's headers are left out. A [`Consumer`](crate::Consumer)
/// has neither limit.
pub struct Subscription {
    pool: Pool,
    topic: String,
    partition: u32,
    group: String,
    next_offset: u64,
    filter: Filter,
    /// The leader, once a node has named it.
    route: Route,
    /// The connection, and the id of its STREAM request.
    stream: Option<(Connection, u64)>,
}

impl Subscription {
    pub(crate) fn new(pool: &Pool, topic: &str, partition: u32, group: &str, offset: u64) -> Self {
        Subscription {
            pool: pool.clone(),
            topic: topic.to_owned(),
            partition,
            group: group.to_owned(),
            next_offset: offset,
            filter: Filter::default(),
            route: None,
            stream: None,
        }
    }

    /// Asks only for the records that pass `filter`, from the position on.
    #[must_use]
    pub fn filter(mut self, filter: Filter) -> Self {
        (self.filter, self.stream) = (filter, None);
        self
    }

    /// The offset after everything returned so far.
    pub fn position(&self) -> u64 {
        self.next_offset
    }

    /// Waits for at least one record. It reconnects for up to the request
    /// timeout, and loses nothing if it is dropped.
    pub async fn receive(&mut self) -> Result<Vec<ConsumedRecord>, Error> {
        let mut retries = None;
        loop {
            match within(self.pool.config().request_timeout, self.next_frame()).await {
                Ok(records) if records.is_empty() => retries = None,
                Ok(records) => return Ok(records),
                Err(error) => {
                    if let Some((connection, _)) = self.stream.take() {
                        self.pool.note_failure(connection.address(), &error);
                    }
                    self.route = self.pool.follow(&error);
                    let retries = retries.get_or_insert_with(|| Retries::new(self.pool.config()));
                    retries.before_retry(error, &self.route).await?;
                }
            }
        }
    }

    /// The records of one frame; a keepalive has none.
    async fn next_frame(&mut self) -> Result<Vec<ConsumedRecord>, Error> {
        let (connection, id) = match &mut self.stream {
            Some(stream) => stream,
            closed => {
                let mut connection = self.pool.connection(&self.route).await?;
                let id = connection.enqueue(Command::STREAM, |out| {
                    RequestWriter::new(out)
                        .field("topic", &self.topic)
                        .field("partition", self.partition)
                        .field("group", &self.group)
                        .field("offset", self.next_offset)
                        .optional("tags", self.filter.tags.as_ref())
                        .optional("where", self.filter.sql.as_ref());
                })?;
                closed.insert((connection, id))
            }
        };
        let address = connection.address().clone();
        let reply = self
            .pool
            .with_failover(&address, connection.receive(*id))
            .await?;
        let (status, payload) = (reply.status, reply.into_result()?);
        if status == Status::StreamEnd {
            return Err(ending(OkLine::decode_stream_end(&payload)?));
        }
        if payload.is_empty() {
            return Ok(Vec::new());
        }
        let records = ConsumedRecord::from_cbv2(&payload)?;
        if let Some(last) = records.last() {
            self.next_offset = last.offset.saturating_add(1);
        }
        Ok(records)
    }
}

/// The error for a stream's last frame; retryable if it should be reopened.
fn ending(line: OkLine<'_>) -> Error {
    match line.get("reason").unwrap_or_default() {
        "offset_out_of_range" => {
            let facts = line.pairs().filter(|(key, _)| *key != "reason");
            let error = TypedError::new("OFFSET_OUT_OF_RANGE");
            facts
                .fold(error, |error, (key, value)| error.with(key, value))
                .into()
        }
        passing @ ("stopped" | "timeout" | "error") => TypedError::new("request_cancelled")
            .with_reason(format_args!("the stream ended: {passing}"))
            .into(),
        reason => Error::StreamEnded(reason.to_owned()),
    }
}

impl std::fmt::Debug for Subscription {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Subscription({:?}, {})", self.topic, self.partition)
    }
}
