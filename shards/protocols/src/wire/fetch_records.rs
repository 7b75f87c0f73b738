//! FETCH_RECORDS: stored batches of many partitions, as they are.

use std::rc::Rc;
use std::time::Duration;

use millrace_broker::api::{
    Fetch, FetchFrom, FetchOptions, Fetched, Isolation, Page, Read, TopicHandle, steps,
};
use millrace_model::Offset;
use millrace_runtime::{Permit, pace, pace_nth};
use millrace_state::Error;
use millrace_state::filter::Filter;
use millrace_wire::splice::Splices;
use millrace_wire::v2::extension::{FetchRecords, FetchReplyWriter, LogRange};
use millrace_wire::v2::{TypedError, frame};

use super::call::{Call, Handled};
use super::consume::WAIT_MS_MAX;
use super::errors::Refusal;
use crate::connection::Reply;

/// A larger request keeps its frame's memory until it has that for its wait.
const SMALL_PAYLOAD_BYTES: usize = 8 << 10;
/// A partition's fields in a reply, beside its topic's name.
const FIELDS_BYTES: usize = 40;
/// The same with an error, and that error until it is written.
const ERROR_BYTES: usize = 512;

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
        let (mut fetch, refused) = plan(&call, payload, arrived).await?;
        let refused_bytes = refused
            .iter()
            .map(|it| ERROR_BYTES + 2 * it.topic.len())
            .sum();
        fetch.admit(&call.session.caller, refused_bytes).await;
        drop(frame);
        let fetched = call.send(&fetch).await?;
        // Boxed, or a poll would carry room for it while it waits.
        Box::pin(reply(&call, &fetch, refused, fetched)).await
    })
}

async fn plan(
    call: &Call,
    payload: Vec<u8>,
    arrived: Duration,
) -> Result<(Fetch, Vec<Refused>), Refusal> {
    let request = FetchRecords::decode(&payload)
        .map_err(|error| TypedError::new("invalid_fetch").with_reason(error))?;
    let (wait_ms, bytes_max) = (
        u64::from(request.wait_ms).min(WAIT_MS_MAX),
        request.bytes_max as usize,
    );
    let options = FetchOptions {
        bytes_max,
        bytes_min: 0,
        deadline: Some(arrived + Duration::from_millis(wait_ms)),
        past_end_fails: true,
        isolation: Isolation::Committed,
        filter: Filter::parse(Some(request.filter.tags), Some(request.filter.sql))?,
        is_for_group: false,
    };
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
    Ok((fetch, refused))
}

async fn reply(
    call: &Call,
    fetch: &Fetch,
    refused: Vec<Refused>,
    fetched: Fetched,
) -> Result<Reply, Refusal> {
    let Fetched {
        pages,
        permit,
        work: _work,
    } = fetched;
    let mut bytes = frame::HEADER_BYTES + 4 + ERROR_BYTES / 2 * refused.len();
    for (at, (position, page)) in fetch.partitions().zip(&pages).enumerate() {
        bytes += FIELDS_BYTES
            + position.topic.name.len()
            + match page {
                Ok(page) => page
                    .batches
                    .iter()
                    .map(|it| Splices::copied_bytes(&it.batch))
                    .sum(),
                Err(_) => ERROR_BYTES / 2,
            };
        pace_nth(at).await;
    }
    let (mut out, mut splices) = (Vec::with_capacity(bytes), Splices::default());
    frame::begin(&mut out);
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
        let (topic, partition) = (&position.topic.name, position.number);
        match page {
            Ok(page) => {
                writer.data(topic, partition, range(&page), |_| {});
                for (at, stored) in page.batches.into_iter().enumerate() {
                    writer.add_batch(&stored.batch, &mut splices);
                    if at % 16 == 0 {
                        pace().await;
                    }
                }
            }
            Err(error) => writer.error(topic, partition, &call.typed(error)),
        }
        pace_nth(at).await;
    }
    Ok(call.finish_spliced(out, splices).await?.holding(permit))
}

fn range(page: &Page) -> LogRange {
    LogRange {
        earliest_offset: page.extent.start.0,
        end_offset: page.extent.stable_end().0,
        next_offset: page.next_offset.0,
    }
}
