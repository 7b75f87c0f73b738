//! FETCH_RECORDS within a fetch session.

use millrace_broker::api::{
    Changes, Declined, FetchChanges, FetchOptions, FetchSession, Opening, RowOutcome, SessionFrom,
    TopicKey,
};
use millrace_model::Offset;
use millrace_runtime::pace_nth;
use millrace_state::Error;
use millrace_wire::splice::Splices;
use millrace_wire::v2::TypedError;
use millrace_wire::v2::extension::{FETCH_PARTITIONS_MAX, FetchReplyWriter, SessionFetch};

use super::call::Call;
use super::errors::Refusal;
use super::fetch_reply::{self, FIELDS_BYTES, page_bytes, put_page, range};
use crate::connection::Reply;

/// The request's session, with its changes made. `None` if a new one is declined.
pub(super) async fn find(
    call: &Call,
    request: &SessionFetch<'_>,
) -> Result<Option<FetchSession>, Refusal> {
    let caller = &call.session.caller;
    let session = match request.id {
        0 => FetchSession::open(
            caller,
            Opening {
                is_asked_for: true,
                has_uuids: false,
            },
        )
        .await
        .ok(),
        id => FetchSession::resume(caller, id, request.epoch, false)
            .await
            .ok(),
    };
    if let Some(mut session) = session
        && fill(&mut session, request).await.is_ok()
        && session.partition_count() <= FETCH_PARTITIONS_MAX
        && !session.is_sparse()
    {
        return Ok(Some(session));
    }
    match request.id {
        0 => Ok(None),
        _ => Err(TypedError::new("fetch_session_not_found")
            .with_reason("open a new session, with every partition")
            .into()),
    }
}

async fn fill(session: &mut FetchSession, request: &SessionFetch<'_>) -> Result<(), Declined> {
    for (at, position) in request.fetch.partitions.iter().enumerate() {
        let topic = session.topic(TopicKey::Name(position.topic))?;
        // The request's limit is for all partitions together.
        let from = SessionFrom {
            offset: Offset(position.offset),
            bytes_max: u32::MAX,
            leader_epoch: -1,
        };
        session.put(topic, position.partition as i32, from)?;
        pace_nth(at).await;
    }
    // A reply to the first request names all that it does.
    for (at, (topic, partition)) in request
        .forgotten
        .iter()
        .filter(|_| request.id != 0)
        .enumerate()
    {
        let topic = session.topic(TopicKey::Name(topic))?;
        session.forget(topic, *partition as i32);
        pace_nth(at).await;
    }
    Ok(())
}

pub(super) async fn answer(
    call: &Call,
    mut session: FetchSession,
    options: &FetchOptions,
) -> Result<Reply, Refusal> {
    let changes = call
        .send(FetchChanges {
            session: &mut session,
            options,
        })
        .await?;
    // Boxed, or a poll would carry room for it while it waits.
    let reply = Box::pin(encode(call, &session, changes)).await?;
    session.keep();
    Ok(reply)
}

fn name_of(key: TopicKey<'_>) -> &str {
    match key {
        TopicKey::Name(name) => name,
        TopicKey::Uuid(_) => unreachable!("Wire v2 names topics only by text"),
    }
}

async fn encode(
    call: &Call,
    session: &FetchSession,
    mut changes: Changes,
) -> Result<Reply, Refusal> {
    let mut bytes = 0;
    for (at, (key, rows)) in session.reported().enumerate() {
        bytes += (FIELDS_BYTES + name_of(key).len()) * rows.len();
        pace_nth(at).await;
    }
    for (at, page) in changes.pages.iter().enumerate() {
        bytes += page_bytes(page);
        pace_nth(at).await;
    }
    let (mut out, mut splices) = (
        fetch_reply::begin(Some(session.id()), bytes),
        Splices::default(),
    );
    let (mut writer, mut steps) = (FetchReplyWriter::new(&mut out), 0);
    for (key, rows) in session.reported() {
        for row in rows {
            let (topic, partition) = (name_of(key), row.number as u32);
            match row.outcome {
                RowOutcome::Idle => writer.data(
                    topic,
                    partition,
                    range(&row.bounds, row.from.offset),
                    |_| {},
                ),
                RowOutcome::Read(page) => {
                    let page = std::mem::replace(
                        &mut changes.pages[page as usize],
                        Err(Error::PartitionRetired),
                    );
                    put_page(call, &mut writer, &mut splices, (topic, partition), page).await;
                }
                RowOutcome::Refused => {
                    writer.error(topic, partition, &call.typed(changes.refusal(row)))
                }
                RowOutcome::WrongEpoch(_) => unreachable!("Wire v2 names no leader epoch"),
            }
            steps += 1;
            pace_nth(steps).await;
        }
    }
    Ok(call
        .finish_spliced(out, splices)
        .await?
        .holding(changes.permit))
}
