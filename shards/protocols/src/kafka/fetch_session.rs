//! Fetch sessions (KIP-227). A client that asks for none, and keeps naming many partitions, is
//! served from one all the same.

use millrace_broker::api::{
    Changes, Declined, FetchChanges, FetchOptions, FetchSession, Opening, ResumeError, RowOutcome,
    SessionFrom, SessionTopic, TopicKey,
};
use millrace_model::Offset;
use millrace_runtime::{pace, pace_nth};
use millrace_state::Error;
use millrace_wire::kafka::FrameError;

use super::call::Call;
use super::errors::{Code, epoch_code};
use super::fetch_reply::{self, Encoder, FIELDS_BYTES_MAX, TOPIC_ID_VERSION_MIN, TopicName};
use super::fetch_request::{Head, Lists};
use crate::connection::Reply;

/// Lists of about a dozen partitions. Shorter ones cost too little to be worth remembering.
const REMEMBERED_BYTES_MIN: usize = 400;
/// How many partitions are read or written between two looks at the clock.
const STEP_PARTITIONS: usize = 256;

/// How a request is to be served.
pub(super) enum Choice {
    Session(FetchSession),
    NoSession,
    /// Its client then starts again with all its partitions.
    Refuse(Code),
    /// It has ended its session, and has nothing to read.
    End,
}

enum Failure {
    Malformed(FrameError),
    Declined,
}

impl From<FrameError> for Failure {
    fn from(error: FrameError) -> Self {
        Self::Malformed(error)
    }
}

impl From<Declined> for Failure {
    fn from(_: Declined) -> Self {
        Self::Declined
    }
}

/// Finds or opens the request's session, and puts the request's partitions in it.
pub(super) async fn choose(
    call: &Call,
    head: &Head,
    mut lists: Lists<'_>,
) -> Result<Choice, FrameError> {
    let (caller, id) = (&call.session.caller, head.session_id as u32);
    let (is_resumed, has_uuids) = (head.session_epoch > 0, call.version >= TOPIC_ID_VERSION_MIN);
    let without = match is_resumed {
        true => Choice::Refuse(Code::FetchSessionIdNotFound),
        false => Choice::NoSession,
    };
    let may_read = caller.may_read_some_topic();
    if id != 0 && !(is_resumed && may_read) {
        FetchSession::close(caller, id);
    }
    let is_asked_for = head.session_epoch == 0;
    let mut session = if !may_read {
        return Ok(without);
    } else if is_resumed {
        match FetchSession::resume(caller, id, head.session_epoch as u32, has_uuids).await {
            Ok(session) => session,
            Err(ResumeError::NotFound) => return Ok(without),
            Err(ResumeError::WrongEpoch) => {
                return Ok(Choice::Refuse(Code::InvalidFetchSessionEpoch));
            }
            Err(ResumeError::WrongNaming) => {
                return Ok(Choice::Refuse(Code::FetchSessionTopicIdError));
            }
        }
    } else if (is_asked_for || lists.reader.rest().len() >= REMEMBERED_BYTES_MIN)
        && let Ok(session) = FetchSession::open(
            caller,
            Opening {
                is_asked_for,
                has_uuids,
            },
        )
        .await
    {
        session
    } else {
        return Ok(without);
    };
    match fill(&mut session, &mut lists, is_resumed).await {
        Ok(()) if session.partition_count() > 0 && !session.is_sparse() => {
            Ok(Choice::Session(session))
        }
        // As in Kafka, a session ends with its last partition.
        Ok(()) if is_resumed && session.partition_count() == 0 => Ok(Choice::End),
        Ok(()) | Err(Failure::Declined) => Ok(without),
        Err(Failure::Malformed(error)) => Err(error),
    }
}

async fn fill(
    session: &mut FetchSession,
    lists: &mut Lists<'_>,
    is_resumed: bool,
) -> Result<(), Failure> {
    let mut steps = 0;
    for _ in 0..lists.reader.array()? {
        let topic = session.topic(key_of(lists.topic()?))?;
        let mut left = lists.reader.array()?;
        loop {
            let count = left.min(STEP_PARTITIONS);
            put_some(session, lists, topic, count)?;
            (left, steps) = (left - count, steps + count + 4);
            if steps >= STEP_PARTITIONS {
                steps = 0;
                pace().await;
            }
            if left == 0 {
                break;
            }
        }
        lists.reader.skip_tags()?;
    }
    if !is_resumed {
        return Ok(());
    }
    for at in 0..lists.reader.array()? {
        let topic = session.topic(key_of(lists.topic()?))?;
        for _ in 0..lists.reader.array()? {
            session.forget(topic, lists.reader.i32()?);
            steps += 1;
            pace_nth(steps).await;
        }
        lists.reader.skip_tags()?;
        pace_nth(at).await;
    }
    Ok(())
}

fn put_some(
    session: &mut FetchSession,
    lists: &mut Lists<'_>,
    topic: SessionTopic,
    count: usize,
) -> Result<(), Failure> {
    for _ in 0..count {
        let partition = lists.partition()?;
        let from = SessionFrom {
            // A negative one is as far out of range.
            offset: partition.offset.unwrap_or(Offset::MAX),
            bytes_max: partition.bytes_max,
            leader_epoch: partition.leader_epoch,
        };
        session.put(topic, partition.number, from)?;
    }
    Ok(())
}

fn key_of(name: TopicName<&str>) -> TopicKey<'_> {
    match name {
        TopicName::Text(text) => TopicKey::Name(text),
        TopicName::Id(id) => TopicKey::Uuid(u128::from_be_bytes(id)),
    }
}

pub(super) async fn answer(
    call: &Call,
    mut session: FetchSession,
    options: &FetchOptions,
) -> Reply {
    let request = FetchChanges {
        session: &mut session,
        options,
    };
    match call.send(request).await {
        Ok(changes) => {
            // Boxed, or a poll would carry room for it while it waits.
            let reply = Box::pin(encode(call, &session, changes, options)).await;
            session.keep();
            reply
        }
        // A quota holds the read back, for as long as the reply says.
        Err(_) => fetch_reply::empty(call, 0),
    }
}

async fn encode(
    call: &Call,
    session: &FetchSession,
    mut changes: Changes,
    options: &FetchOptions,
) -> Reply {
    let (mut topics, mut body_bytes) = (0, FIELDS_BYTES_MAX);
    for (key, rows) in session.reported() {
        let name_bytes = match key {
            TopicKey::Name(name) => name.len(),
            TopicKey::Uuid(_) => 16,
        };
        body_bytes += 8 + name_bytes + FIELDS_BYTES_MAX * rows.len();
        topics += 1;
        pace_nth(topics).await;
    }
    for (at, page) in changes.pages.iter().flatten().enumerate() {
        body_bytes += fetch_reply::records_bytes(page);
        pace_nth(at).await;
    }

    let mut reply = Encoder::new(call, session.id(), topics, body_bytes, options.isolation);
    for (key, rows) in session.reported() {
        let name = match key {
            TopicKey::Name(name) => TopicName::Text(name),
            TopicKey::Uuid(id) => TopicName::Id(id.to_be_bytes()),
        };
        reply.begin_topic(name, rows.len());
        for (at, row) in rows.enumerate() {
            match row.outcome {
                RowOutcome::Idle => reply.put_idle(row.number, &row.bounds),
                RowOutcome::Read(page) => {
                    let page = std::mem::replace(
                        &mut changes.pages[page as usize],
                        Err(Error::PartitionRetired),
                    );
                    let place = row.place.expect("a row that was read has a place");
                    reply
                        .put_result(row.number, place, row.from.offset, page)
                        .await;
                    reply.pace(0).await;
                }
                RowOutcome::Refused => {
                    let refusal = match (name, changes.refusal(row)) {
                        (TopicName::Id(_), Error::TopicNotFound { .. }) => {
                            call.failed(Code::UnknownTopicId)
                        }
                        (_, error) => call.failed(error),
                    };
                    reply.put_error(row.number, refusal.code);
                }
                RowOutcome::WrongEpoch(mismatch) => {
                    reply.put_error(row.number, call.failed(epoch_code(mismatch)).code)
                }
            }
            if at % STEP_PARTITIONS == STEP_PARTITIONS - 1 {
                pace().await;
            }
        }
        reply.end_topic();
        reply.pace(0).await;
    }
    reply.finish(Some(changes.permit))
}
