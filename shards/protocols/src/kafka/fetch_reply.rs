//! The reply to a Fetch. It is written by hand, so that stored batches are copied once at most.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use millrace_broker::api::{Bounds, Fetch, FetchPosition, Fetched, Isolation, Page, Stored};
use millrace_model::Offset;
use millrace_model::compression::Codec;
use millrace_runtime::{Permit, pace_nth};
use millrace_state::transactions::{Decision, Visibility};
use millrace_state::{Error, Placement};
use millrace_wire::kafka::Writer;
use millrace_wire::splice::Splices;

use super::call::Call;
use super::errors::Code;
use super::gaps;
use crate::connection::Reply;

const ZSTD_VERSION_MIN: i16 = 10;
pub(super) const TOPIC_ID_VERSION_MIN: i16 = 13;
/// No version's fields of the whole reply, of a topic or of a partition take more.
pub(super) const FIELDS_BYTES_MAX: usize = 48;
const ABORTED_BYTES: usize = 17;
const GAP_BYTES_MAX: usize = 96;

/// A request's partitions: those to read, and among them those that are refused.
pub(super) struct Planned {
    pub fetch: Fetch,
    pub refused: Vec<Refused>,
    /// The memory that `refused` takes.
    pub refused_bytes: usize,
}

pub(super) struct Refused {
    /// How many of the partitions to read come before it.
    pub after: u32,
    pub topic: Rc<TopicName<Box<str>>>,
    pub number: i32,
    pub code: Code,
}

/// A topic as the request's version names it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum TopicName<T> {
    Text(T),
    Id([u8; 16]),
}

impl TopicName<&str> {
    pub fn len(self) -> usize {
        match self {
            Self::Text(name) => name.len(),
            Self::Id(id) => id.len(),
        }
    }

    pub fn to_owned(self) -> TopicName<Box<str>> {
        match self {
            Self::Text(name) => TopicName::Text(name.into()),
            Self::Id(id) => TopicName::Id(id),
        }
    }
}

/// One partition of the request.
#[derive(Clone, Copy)]
pub(super) enum Row<'a> {
    Read(FetchPosition<'a>),
    Refused(&'a Refused),
}

impl<'a> Row<'a> {
    pub fn topic(self, call: &Call) -> TopicName<&'a str> {
        match self {
            Self::Read(position) if call.version < TOPIC_ID_VERSION_MIN => {
                TopicName::Text(&position.topic.name)
            }
            Self::Read(position) => {
                TopicName::Id(call.session.caller.topic_uuid(position.topic).to_be_bytes())
            }
            Self::Refused(refused) => match &*refused.topic {
                TopicName::Text(name) => TopicName::Text(name),
                TopicName::Id(id) => TopicName::Id(*id),
            },
        }
    }

    pub fn number(self) -> i32 {
        match self {
            Self::Read(position) => position.number as i32,
            Self::Refused(refused) => refused.number,
        }
    }
}

impl Planned {
    /// In the request's order.
    pub fn rows(&self) -> impl Iterator<Item = Row<'_>> {
        let (mut read, mut refused, mut count) =
            (self.fetch.partitions(), self.refused.iter().peekable(), 0);
        std::iter::from_fn(move || match refused.next_if(|next| next.after == count) {
            Some(refused) => Some(Row::Refused(refused)),
            None => {
                count += 1;
                read.next().map(Row::Read)
            }
        })
    }
}

/// A reply with no topics.
pub(super) fn empty(call: &Call, error_code: i16) -> Reply {
    let mut out = begin(call, error_code, 0, 0, FIELDS_BYTES_MAX);
    out.no_tags();
    out.finish().into()
}

fn begin(
    call: &Call,
    error_code: i16,
    session_id: u32,
    topics: usize,
    body_bytes: usize,
) -> Writer {
    let mut out = Writer::response(call.api, call.version, call.correlation_id, body_bytes);
    let throttle_ms = call.throttle_ms();
    if call.version >= 1 {
        out.i32(throttle_ms);
    }
    if call.version >= 7 {
        out.i16(error_code).i32(session_id as i32);
    }
    out.length(topics);
    out
}

/// `fetched` is `None` if there was nothing to read.
pub(super) async fn encode(
    call: &Call,
    planned: &Planned,
    fetched: Option<Fetched>,
    isolation: Isolation,
) -> Reply {
    let (pages, permit, _work) = match fetched {
        Some(Fetched {
            pages,
            permit,
            work,
        }) => (pages, Some(permit), Some(work)),
        None => (Vec::new(), None, None),
    };

    // How many partitions each topic has, and room for the reply, so that it is never moved.
    let (mut counts, mut last, mut body_bytes) = (Vec::<u32>::new(), None, FIELDS_BYTES_MAX);
    let mut sized = pages.iter();
    for (at, row) in planned.rows().enumerate() {
        let topic = row.topic(call);
        if last.replace(topic) != Some(topic) {
            counts.push(0);
            body_bytes += 8 + topic.len();
        }
        *counts.last_mut().expect("it has a topic") += 1;
        body_bytes += FIELDS_BYTES_MAX;
        if let Row::Read(_) = row
            && let Some(Ok(page)) = sized.next()
        {
            body_bytes += records_bytes(page);
        }
        pace_nth(at).await;
    }

    let mut reply = Encoder::new(call, 0, counts.len(), body_bytes, isolation);
    let (mut rows, mut pages) = (planned.rows(), pages.into_iter());
    for count in counts {
        for (at, row) in rows.by_ref().take(count as usize).enumerate() {
            if at == 0 {
                reply.begin_topic(row.topic(call), count as usize);
            }
            match row {
                Row::Refused(refused) => reply.put_error(refused.number, refused.code),
                Row::Read(position) => {
                    let page = pages
                        .next()
                        .expect("each partition that was read has a page");
                    let (place, offset) = (position.want.place, position.want.offset);
                    reply.put_result(row.number(), place, offset, page).await;
                }
            }
            reply.pace(0).await;
        }
        reply.end_topic();
    }
    reply.finish(permit)
}

/// The most that a page adds to a reply's buffer, beside its partition's fields.
pub(super) fn records_bytes(page: &Page) -> usize {
    let copied = |stored: &Stored| ABORTED_BYTES + Splices::copied_bytes(&stored.batch);
    GAP_BYTES_MAX + page.batches.iter().map(copied).sum::<usize>()
}

pub(super) struct Encoder<'a> {
    call: &'a Call,
    isolation: Isolation,
    out: Writer,
    splices: Splices,
    steps: usize,
}

/// What a reply says of a partition beside its records.
struct Head {
    number: i32,
    code: i16,
    start: i64,
    stable_end: i64,
    end: i64,
    /// The first offset and the producer of each aborted transaction with a batch here.
    aborted: BTreeSet<(Offset, i64)>,
}

impl<'a> Encoder<'a> {
    pub fn new(
        call: &'a Call,
        session_id: u32,
        topics: usize,
        body_bytes: usize,
        isolation: Isolation,
    ) -> Self {
        Self {
            call,
            isolation,
            out: begin(call, 0, session_id, topics, body_bytes),
            splices: Splices::default(),
            steps: 0,
        }
    }

    pub fn begin_topic(&mut self, name: TopicName<&str>, partitions: usize) {
        match name {
            TopicName::Id(id) => self.out.raw(&id),
            TopicName::Text(name) => self.out.text(name),
        };
        self.out.length(partitions);
    }

    pub fn end_topic(&mut self) {
        self.out.no_tags();
    }

    pub fn finish(mut self, permit: Option<Permit>) -> Reply {
        self.out.no_tags();
        Reply {
            bytes: self.out.finish_spliced(&self.splices),
            splices: self.splices,
            permit,
            ..Reply::default()
        }
    }

    /// A partition with no records. It is written in one piece, as a reply may have thousands.
    #[inline]
    pub fn put_idle(&mut self, number: i32, bounds: &Bounds) {
        // No aborted transactions, no preferred replica, no records, and no tags.
        let (rest, bytes) = match self.call.version {
            12.. => ([1, 255, 255, 255, 255, 1, 0, 0, 0, 0, 0, 0], 37),
            11 => ([0, 0, 0, 0, 255, 255, 255, 255, 0, 0, 0, 0], 42),
            5.. => ([0; 12], 38),
            _ => ([0; 12], 30),
        };
        // Written in place: a copy of fields just put together would wait for each store.
        let out = self.out.buffer();
        let at = out.len();
        out.extend_from_slice(&[0; 42]);
        let fields = &mut out[at..][..42];
        fields[..4].copy_from_slice(&number.to_be_bytes());
        fields[6..14].copy_from_slice(&bounds.end.0.to_be_bytes());
        fields[14..22].copy_from_slice(&bounds.stable_end.0.to_be_bytes());
        if self.call.version >= 5 {
            fields[22..30].copy_from_slice(&bounds.start.0.to_be_bytes());
        }
        fields[30..].copy_from_slice(&rest);
        out.truncate(at + bytes);
    }

    /// After a step that copied `bytes`.
    pub async fn pace(&mut self, bytes: usize) {
        self.steps += 1;
        pace_nth(if bytes > 4096 { 63 } else { self.steps }).await;
    }

    pub async fn put_result(
        &mut self,
        number: i32,
        place: Placement,
        offset: Offset,
        mut page: Result<Page, Error>,
    ) {
        let call = self.call;
        if let Ok(read) = &mut page
            && !read.batches.is_empty()
            && let Err(error) =
                gaps::drop_passed_batches(call.session.caller.inflater(), read, offset).await
        {
            page = Err(error);
        }
        let page = match page {
            Ok(page) => page,
            Err(error) => return self.put_error(number, call.failed(error).code),
        };
        let mut codecs = page.batches.iter().map(|stored| stored.batch().codec());
        if call.version < ZSTD_VERSION_MIN && codecs.any(|codec| codec == Codec::Zstd) {
            return self.put_error(number, call.failed(Code::UnsupportedCompressionType).code);
        }
        // It stands for offsets that hold no record, so that the consumer moves past them.
        let gap = gaps::marker(&page, offset, call.version, || {
            call.brokers().leader_epoch(place)
        });
        let head = Head {
            number,
            code: 0,
            start: page.extent.start.0 as i64,
            stable_end: page.extent.stable_end().0 as i64,
            end: page.extent.end.0 as i64,
            aborted: match self.isolation {
                Isolation::Stable => aborted(&page),
                _ => BTreeSet::new(),
            },
        };
        let sizes = page
            .batches
            .iter()
            .map(|stored| &stored.batch)
            .chain(&gap)
            .map(|batch| batch.len());
        self.put_head(&head, sizes.sum());
        for batch in page
            .batches
            .into_iter()
            .map(|stored| stored.batch)
            .chain(gap)
        {
            self.splices.put(self.out.buffer(), &batch);
            self.pace(Splices::copied_bytes(&batch)).await;
        }
        self.out.no_tags();
    }

    pub fn put_error(&mut self, number: i32, code: Code) {
        let head = Head {
            number,
            code: for_consumer(code).code(),
            start: -1,
            stable_end: -1,
            end: -1,
            aborted: BTreeSet::new(),
        };
        self.put_head(&head, 0);
        self.out.no_tags();
    }

    fn put_head(&mut self, head: &Head, records_bytes: usize) {
        let (out, version, preferred_replica) = (&mut self.out, self.call.version, -1);
        out.i32(head.number).i16(head.code).i64(head.end);
        if version >= 4 {
            out.i64(head.stable_end);
        }
        if version >= 5 {
            out.i64(head.start);
        }
        if version >= 4 {
            out.length(head.aborted.len());
            for &(first_offset, producer) in &head.aborted {
                out.i64(producer).i64(first_offset.0 as i64).no_tags();
            }
        }
        if version >= 11 {
            out.i32(preferred_replica);
        }
        // Never null, which librdkafka rejects.
        out.length(records_bytes);
    }
}

/// Java's consumer fails on these codes in a Fetch, though they only mean "ask elsewhere".
fn for_consumer(code: Code) -> Code {
    match code {
        Code::LeaderNotAvailable | Code::RequestTimedOut => Code::NotLeaderOrFollower,
        code => code,
    }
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
