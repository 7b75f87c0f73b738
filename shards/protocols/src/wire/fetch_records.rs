//! FETCH_RECORDS: stored batches of many partitions, as they are.

use std::rc::Rc;
use std::time::Duration;

use millrace_broker::api::{
    Fetch, FetchFrom, FetchOptions, FetchSession, Fetched, Isolation, Read, TopicHandle, steps,
};
use millrace_model::Offset;
use millrace_runtime::{Permit, pace_nth};
use millrace_state::Error;
use millrace_state::filter::Filter;
use millrace_wire::splice::Splices;
use millrace_wire::v2::TypedError;
use millrace_wire::v2::extension::{FetchRecords, FetchReplyWriter, SessionFetch};

use super::call::{Call, Handled};
use super::consume::WAIT_MS_MAX;
use super::errors::Refusal;
use super::fetch_reply::{self, ERROR_BYTES, FIELDS_BYTES, page_bytes, put_page};
use super::fetch_session;
use crate::connection::Reply;

/// A larger request keeps its frame's memory until it has that for its wait.
const SMALL_PAYLOAD_BYTES: usize = 8 << 10;

/// A partition that cannot be read.
struct Refused {
    topic: String,
    partition: u32,
    error: Error,
}

pub(super) async fn serve(call: &Call, request: &[u8], frame: &Rc<Permit>) -> Handled {
    let frame = (request.len() > SMALL_PAYLOAD_BYTES).then(|| frame.clone());
    let (mut payload, arrived) = (Vec::new(), call.session.caller.host().now());
    steps().extend(&mut payload, request).await;
    call.query(move |call| async move {
        // Boxed, or a poll would carry room for it while it waits.
        let (mut fetch, refused, session_id) =
            match Box::pin(prepare(&call, payload, arrived)).await? {
                Prepared::Whole {
                    fetch,
                    refused,
                    session_id,
                } => (fetch, refused, session_id),
                Prepared::Session(session, options) => {
                    drop(frame);
                    return fetch_session::answer(&call, session, &options).await;
                }
            };
        let refused_bytes = refused
            .iter()
            .map(|it| ERROR_BYTES + 2 * it.topic.len())
            .sum();
        fetch.admit(&call.session.caller, refused_bytes).await;
        drop(frame);
        let fetched = call.send(&*fetch).await?;
        Box::pin(reply(&call, session_id, &fetch, refused, fetched)).await
    })
}

enum Prepared {
    Session(FetchSession, FetchOptions),
    Whole {
        fetch: Box<Fetch>,
        refused: Vec<Refused>,
        /// 0 if a session was asked for, and declined.
        session_id: Option<u32>,
    },
}

async fn prepare(call: &Call, payload: Vec<u8>, arrived: Duration) -> Result<Prepared, Refusal> {
    let invalid = |error| TypedError::new("invalid_fetch").with_reason(error);
    let (request, options, session_id);
    if SessionFetch::is_layout_of(&payload) {
        let asked = SessionFetch::decode(&payload).map_err(invalid)?;
        options = options_of(&asked.fetch, arrived)?;
        if let Some(session) = fetch_session::find(call, &asked).await? {
            return Ok(Prepared::Session(session, options));
        }
        (request, session_id) = (asked.fetch, Some(0));
    } else {
        (request, session_id) = (FetchRecords::decode(&payload).map_err(invalid)?, None);
        options = options_of(&request, arrived)?;
    }
    let (fetch, refused) = plan(call, &request, options).await;
    Ok(Prepared::Whole {
        fetch: Box::new(fetch),
        refused,
        session_id,
    })
}

fn options_of(request: &FetchRecords<'_>, arrived: Duration) -> Result<FetchOptions, Refusal> {
    let (wait_ms, bytes_max) = (
        u64::from(request.wait_ms).min(WAIT_MS_MAX),
        request.bytes_max as usize,
    );
    Ok(FetchOptions {
        bytes_max,
        bytes_min: 0,
        deadline: Some(arrived + Duration::from_millis(wait_ms)),
        past_end_fails: true,
        isolation: Isolation::Committed,
        filter: Filter::parse(Some(request.filter.tags), Some(request.filter.sql))?,
        group: None,
    })
}

async fn plan(
    call: &Call,
    request: &FetchRecords<'_>,
    options: FetchOptions,
) -> (Fetch, Vec<Refused>) {
    let bytes_max = options.bytes_max;
    let (mut fetch, mut refused) = (Fetch::new(&call.session.caller, options), Vec::new());
    let mut last = None::<TopicHandle<Read>>;
    for (at, position) in request.partitions.iter().enumerate() {
        let from = FetchFrom {
            partition: position.partition.into(),
            offset: Offset(position.offset),
            bytes_max,
            records_max: None,
        };
        let same = last.take().filter(|topic| topic.name == position.topic);
        let topic = same.map_or_else(|| call.topic(position.topic), Ok);
        if let Err(error) = topic.and_then(|topic| fetch.add(last.insert(topic), from)) {
            fetch.do_not_wait();
            refused.push(Refused {
                topic: position.topic.to_owned(),
                partition: position.partition,
                error,
            });
        }
        pace_nth(at).await;
    }
    (fetch, refused)
}

async fn reply(
    call: &Call,
    session_id: Option<u32>,
    fetch: &Fetch,
    refused: Vec<Refused>,
    fetched: Fetched,
) -> Result<Reply, Refusal> {
    let Fetched {
        pages,
        permit,
        work: _work,
    } = fetched;
    let mut bytes = ERROR_BYTES / 2 * refused.len();
    for (at, (position, page)) in fetch.partitions().zip(&pages).enumerate() {
        bytes += FIELDS_BYTES + position.topic.name.len() + page_bytes(page);
        pace_nth(at).await;
    }
    let (mut out, mut splices) = (fetch_reply::begin(session_id, bytes), Splices::default());
    let mut writer = FetchReplyWriter::new(&mut out);
    for (at, refused) in refused.into_iter().enumerate() {
        writer.error(
            &refused.topic,
            refused.partition,
            &call.typed(refused.error),
        );
        pace_nth(at).await;
    }
    for (at, (position, page)) in fetch.partitions().zip(pages).enumerate() {
        let partition = (&*position.topic.name, position.number);
        put_page(call, &mut writer, &mut splices, partition, page).await;
        pace_nth(at).await;
    }
    Ok(call.finish_spliced(out, splices).await?.holding(permit))
}
