//! Fetch. Its reply is written by hand, so that stored batches are copied once at most.
//!
//! Fetch sessions are declined, so every request names all its partitions.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytes::Bytes;
use futures_lite::future::yield_now;
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::FetchTopic;
use millrace_broker::api::{Fetch, FetchFrom, FetchOptions, Fetched, Isolation, Page, Read};
use millrace_model::Offset;
use millrace_model::compression::Codec;
use millrace_state::filter::Filter;
use millrace_state::transactions::{Decision, Visibility};
use millrace_state::{Error, Placement};
use millrace_wire::kafka::Writer;
use millrace_wire::splice::Splices;

use super::call::Call;
use super::errors::{Code, Refusal};
use super::gaps;
use crate::connection::Reply;

/// Older versions carry message sets, which we do not store.
const VERSION_MIN: i16 = 4;
const ZSTD_VERSION_MIN: i16 = 10;
const TOPIC_ID_VERSION_MIN: i16 = 13;
/// The longest wait of a request that holds budget which others may need.
const WAIT_LARGE_MAX: Duration = Duration::from_secs(1);
/// No version's fields of the whole reply, of a topic or of a partition take more.
const FIELDS_BYTES_MAX: usize = 48;
const ABORTED_BYTES: usize = 17;

/// What one partition of the reply holds.
struct Part<'a> {
    page: &'a Page,
    /// Stands for offsets that hold no record, so that the consumer moves past them.
    gap: Option<Bytes>,
    /// The first offset and the producer of each aborted transaction with a batch here.
    aborted: BTreeSet<(Offset, i64)>,
}

impl Part<'_> {
    fn batches(&self) -> impl Iterator<Item = &Bytes> {
        let stored = self.page.batches.iter().map(|stored| &stored.batch);
        stored.chain(&self.gap)
    }

    fn bytes(&self) -> usize {
        self.batches().map(Bytes::len).sum()
    }
}

/// From the field `isolation_level`.
pub(super) fn isolation(level: i8) -> Isolation {
    match level {
        0 => Isolation::Uncommitted,
        _ => Isolation::Stable,
    }
}

pub(super) async fn fetch(call: Call, request: FetchRequest) -> Reply {
    loop {
        match try_fetch(&call, &request).await {
            Ok(reply) => return reply,
            // A permission was revoked meanwhile. The next try refuses its partitions, and does not wait.
            Err(Error::Access(_) | Error::Denied { .. })
                if request.topics.iter().any(|it| !it.partitions.is_empty()) =>
            {
                yield_now().await
            }
            // The client went, or the broker began to stop, while a quota held the read back.
            Err(_) => return encode(&call, 0, &[], &[]),
        }
    }
}

async fn try_fetch(call: &Call, request: &FetchRequest) -> Result<Reply, Error> {
    if request.session_epoch > 0 {
        let code = Code::FetchSessionIdNotFound.code();
        return Ok(encode(call, code, &[], &[]));
    }
    let (fetch, refusals) = plan(call, request);
    let (mut pages, permit) = match fetch.partitions().next() {
        None if !refusals.is_empty() => (Vec::new(), None),
        _ => {
            let Fetched { pages, permit } = call.send(&fetch).await?;
            (pages, Some(permit))
        }
    };
    for ((.., offset), result) in fetch.partitions().zip(&mut pages) {
        if let Ok(page) = result
            && let Err(error) =
                gaps::drop_passed_batches(call.session.caller.inflater(), page, offset).await
        {
            *result = Err(error);
        }
    }
    let isolation = isolation(request.isolation_level);
    let mut read = fetch.partitions().zip(&pages);
    let part = |refusal: Option<Code>| match refusal {
        Some(code) => Err(code),
        None => match read
            .next()
            .expect("each partition that was read has a page")
        {
            ((_, place, offset), Ok(page)) => part(call, place, offset, page, isolation),
            (_, Err(error)) => Err(call.failed(error.clone()).code),
        },
    };
    let parts = refusals.into_iter().map(part);
    let parts: Vec<_> = parts.map(|part| part.map_err(for_consumer)).collect();
    Ok(Reply {
        permit,
        ..encode(call, 0, &request.topics, &parts)
    })
}

/// Java's consumer fails on these codes in a Fetch, though they only mean "ask elsewhere".
fn for_consumer(code: Code) -> Code {
    match code {
        Code::LeaderNotAvailable | Code::RequestTimedOut => Code::NotLeaderOrFollower,
        code => code,
    }
}

/// What to read, and for each partition of the request the reason why not, if there is one.
fn plan(call: &Call, request: &FetchRequest) -> (Fetch, Vec<Option<Code>>) {
    if call.version < VERSION_MIN {
        call.note_refused_version();
    }
    let (caller, brokers) = (&call.session.caller, call.brokers());
    let mut wait = Duration::from_millis(request.max_wait_ms.max(0) as u64);
    if call.session.caller.holds_memory() {
        wait = wait.min(WAIT_LARGE_MAX);
    }
    let options = FetchOptions {
        bytes_max: request.max_bytes.max(0) as usize,
        bytes_min: request.min_bytes.max(0) as usize,
        deadline: (request.min_bytes > 0).then(|| caller.host().now() + wait),
        past_end_fails: true,
        isolation: isolation(request.isolation_level),
        filter: Filter::default(),
        is_for_group: false,
    };
    let (mut fetch, mut refusals) = (Fetch::new(caller, options), Vec::new());
    for asked in &request.topics {
        let topic = match call.version {
            ..VERSION_MIN => Err(Code::UnsupportedVersion.into()),
            TOPIC_ID_VERSION_MIN.. => call.topic_with_id::<Read>(asked.topic_id),
            _ => caller.topic(asked.topic.as_str()).map_err(Refusal::from),
        };
        for asked in &asked.partitions {
            let added = topic.as_ref().map_err(Refusal::clone).and_then(|topic| {
                let partition = asked.partition.into();
                brokers.check_epoch(topic.partition(partition)?, asked.current_leader_epoch)?;
                let offset =
                    u64::try_from(asked.fetch_offset).map_err(|_| Code::OffsetOutOfRange)?;
                Ok(fetch.add(
                    topic,
                    FetchFrom {
                        partition,
                        offset: Offset(offset),
                        bytes_max: asked.partition_max_bytes.max(0) as usize,
                        records_max: None,
                    },
                )?)
            });
            refusals.push(added.err().map(|refusal| call.failed(refusal).code));
        }
    }
    if refusals.iter().any(Option::is_some) {
        fetch.do_not_wait();
    }
    (fetch, refusals)
}

fn part<'a>(
    call: &Call,
    place: Placement,
    offset: Offset,
    page: &'a Page,
    isolation: Isolation,
) -> Result<Part<'a>, Code> {
    let mut codecs = page.batches.iter().map(|stored| stored.batch().codec());
    if call.version < ZSTD_VERSION_MIN && codecs.any(|codec| codec == Codec::Zstd) {
        return Err(call.failed(Code::UnsupportedCompressionType).code);
    }
    let leader_epoch = || call.brokers().leader_epoch(place);
    let gap = gaps::marker(page, offset, call.version, leader_epoch);
    Ok(Part {
        page,
        gap,
        aborted: match isolation {
            Isolation::Stable => aborted(page),
            _ => BTreeSet::new(),
        },
    })
}

/// KafkaJS takes up one abort at each record, and so gets them wrong unless each begins at a batch
/// of its own. All but that of the first batch are therefore listed from their first batch here,
/// which after compaction may be their marker.
fn aborted(page: &Page) -> BTreeSet<(Offset, i64)> {
    let mut by_first = BTreeMap::new();
    for (at, stored) in page.batches.iter().enumerate() {
        if let Visibility::Aborted { first_offset }
        | Visibility::Marker {
            decision: Decision::Abort,
            first_offset,
        } = stored.visibility
        {
            let batch = stored.batch();
            let listed = if at == 0 {
                first_offset
            } else {
                Offset(batch.base_offset())
            };
            (by_first.entry(first_offset)).or_insert((listed, batch.producer_id()));
        }
    }
    by_first.into_values().collect()
}

/// `parts` has an item for each partition of `topics`.
fn encode(
    call: &Call,
    error_code: i16,
    topics: &[FetchTopic],
    parts: &[Result<Part<'_>, Code>],
) -> Reply {
    let (version, mut splices) = (call.version, Splices::default());
    let batches = parts.iter().flatten().flat_map(Part::batches);
    let body_bytes = FIELDS_BYTES_MAX * (1 + topics.len() + parts.len())
        + ABORTED_BYTES
            * parts
                .iter()
                .flatten()
                .map(|part| part.aborted.len())
                .sum::<usize>()
        + topics.iter().map(|topic| topic.topic.len()).sum::<usize>()
        + batches
            .map(|batch| Splices::copied_bytes(batch))
            .sum::<usize>();
    let mut out = Writer::response(call.api, version, call.correlation_id, body_bytes);
    let (throttle_ms, session_id) = (0, 0);
    if version >= 1 {
        out.i32(throttle_ms);
    }
    if version >= 7 {
        out.i16(error_code).i32(session_id);
    }
    out.length(topics.len());
    let mut parts = parts.iter();
    for topic in topics {
        match version {
            TOPIC_ID_VERSION_MIN.. => out.raw(topic.topic_id.as_bytes()),
            _ => out.text(&topic.topic),
        };
        out.length(topic.partitions.len());
        for (asked, part) in topic.partitions.iter().zip(&mut parts) {
            encode_partition(&mut out, &mut splices, version, asked.partition, part);
        }
        out.no_tags();
    }
    out.no_tags();
    Reply {
        bytes: out.finish_spliced(&splices),
        splices,
        ..Reply::default()
    }
}

fn encode_partition(
    out: &mut Writer,
    splices: &mut Splices,
    version: i16,
    number: i32,
    part: &Result<Part<'_>, Code>,
) {
    let (code, start, end) = match part {
        Ok(Part { page, .. }) => (0, page.extent.start.0 as i64, page.extent.end.0 as i64),
        Err(code) => (code.code(), -1, -1),
    };
    let stable_end = part
        .as_ref()
        .map_or(-1, |part| part.page.extent.stable_end().0 as i64);
    let preferred_replica = -1;
    out.i32(number).i16(code).i64(end);
    if version >= 4 {
        out.i64(stable_end);
    }
    if version >= 5 {
        out.i64(start);
    }
    if version >= 4 {
        out.length(part.as_ref().map_or(0, |part| part.aborted.len()));
        for &(first_offset, producer) in part.iter().flat_map(|part| &part.aborted) {
            out.i64(producer).i64(first_offset.0 as i64).no_tags();
        }
    }
    if version >= 11 {
        out.i32(preferred_replica);
    }
    // Never null, which librdkafka rejects.
    out.length(part.as_ref().map_or(0, Part::bytes));
    for batch in part.iter().flat_map(Part::batches) {
        splices.put(out.buffer(), batch);
    }
    out.no_tags();
}
