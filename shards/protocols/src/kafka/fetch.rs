//! Fetch. Without a session, its request is read straight into the packed form in which it waits.

use std::rc::Rc;

use futures_lite::future::yield_now;
use millrace_broker::api::{
    Fetch, FetchFrom, FetchOptions, FetchSession, Read, TopicHandle, steps,
};
use millrace_runtime::{Permit, pace_nth};
use millrace_state::Error;
use millrace_wire::kafka::FrameError;
use uuid::Uuid;

use super::brokers::Brokers;
use super::call::{Call, malformed};
use super::errors::{Code, Refusal};
use super::fetch_reply::{self, Planned, Refused, Row, TopicName};
use super::fetch_request::{self, ANY_EPOCH, Lists};
use super::fetch_session::{self, Choice};
use crate::connection::{PendingReply, Reply};

/// Older versions carry message sets, which we do not store.
const VERSION_MIN: i16 = 4;
/// A larger request keeps its frame's memory until it has that for its wait.
const SMALL_BODY_BYTES: usize = 8 << 10;

pub(super) async fn serve(call: Call, request: &[u8], frame: &Rc<Permit>) -> PendingReply {
    let frame = (request.len() > SMALL_BODY_BYTES).then(|| frame.clone());
    let mut body = Vec::new();
    steps().extend(&mut body, request).await;
    PendingReply::Query(Box::pin(async move {
        // Boxed, or a poll would carry room for it while it waits.
        match Box::pin(prepare(&call, body)).await {
            Ok((Prepared::Session(session), options)) => {
                drop(frame);
                fetch_session::answer(&call, session, &options).await
            }
            Ok((Prepared::Whole(planned), options)) => {
                answer(&call, *planned, options, frame).await
            }
            Ok((Prepared::Empty { error_code }, _)) => fetch_reply::empty(&call, error_code),
            Err(error) => {
                call.session.counters().protocol_violations.add(1);
                call.close(&malformed(call.api, call.version, error).0)
            }
        }
    }))
}

async fn answer(
    call: &Call,
    mut planned: Planned,
    options: FetchOptions,
    mut frame: Option<Rc<Permit>>,
) -> Reply {
    loop {
        let Planned {
            fetch,
            refused,
            refused_bytes,
        } = &mut planned;
        if !refused.is_empty() {
            fetch.do_not_wait();
        }
        fetch.admit(&call.session.caller, *refused_bytes).await;
        drop(frame.take());
        let has_partitions = fetch.partitions().next().is_some();
        let fetched = match has_partitions || refused.is_empty() {
            true => call.send(&*fetch).await.map(Some),
            false => Ok(None),
        };
        match fetched {
            // Boxed, or a poll would carry room for it while it waits.
            Ok(fetched) => {
                let reply = fetch_reply::encode(call, &planned, fetched, options.isolation);
                return Box::pin(reply).await;
            }
            // A permission was revoked meanwhile. The next try refuses its partitions, and does not wait.
            Err(Error::Access(_) | Error::Denied { .. }) if has_partitions => {
                yield_now().await;
                planned = Box::pin(plan_again(call, &planned, &options)).await;
            }
            // A quota holds the read back, for as long as the reply says.
            Err(_) => return fetch_reply::empty(call, 0),
        }
    }
}

enum Prepared {
    Session(FetchSession),
    Whole(Box<Planned>),
    Empty { error_code: i16 },
}

async fn prepare(call: &Call, body: Vec<u8>) -> Result<(Prepared, FetchOptions), FrameError> {
    let (head, lists) = fetch_request::open(call, &body)?;
    let choice = match call.version {
        VERSION_MIN.. => fetch_session::choose(call, &head, lists.clone()).await?,
        _ => Choice::NoSession,
    };
    let prepared = match choice {
        Choice::Session(session) => Prepared::Session(session),
        Choice::NoSession => Prepared::Whole(Box::new(plan(call, &head.options, lists).await?)),
        Choice::Refuse(code) => Prepared::Empty {
            error_code: code.code(),
        },
        Choice::End => Prepared::Empty { error_code: 0 },
    };
    Ok((prepared, head.options))
}

async fn plan(
    call: &Call,
    options: &FetchOptions,
    mut lists: Lists<'_>,
) -> Result<Planned, FrameError> {
    let mut planner = Planner::new(call, options);
    if call.version < VERSION_MIN {
        call.note_refused_version();
    }
    for _ in 0..lists.reader.array()? {
        let mut topic = planner.open(lists.topic()?).await;
        for _ in 0..lists.reader.array()? {
            let partition = lists.partition()?;
            let from = partition.offset.map(|offset| FetchFrom {
                partition: partition.number.into(),
                offset,
                bytes_max: partition.bytes_max as usize,
                records_max: None,
            });
            planner
                .add(&mut topic, partition.number, partition.leader_epoch, from)
                .await;
        }
        lists.reader.skip_tags()?;
    }
    Ok(planner.planned)
}

/// The same request, with each of its topics looked up anew.
async fn plan_again(call: &Call, old: &Planned, options: &FetchOptions) -> Planned {
    let (mut planner, mut last) = (Planner::new(call, options), None::<Asked<'_>>);
    for row in old.rows() {
        let name = row.topic(call);
        let mut topic = match last.take().filter(|last| last.name == name) {
            Some(same) => same,
            None => planner.open(name).await,
        };
        match row {
            Row::Read(position) => {
                let from = Some(position.at(position.want.offset));
                planner.add(&mut topic, row.number(), ANY_EPOCH, from).await;
            }
            Row::Refused(refused) => {
                planner.refuse(&mut topic, refused.number, refused.code);
                planner.pace().await;
            }
        }
        last = Some(topic);
    }
    planner.planned
}

/// Sorts a request's partitions into those to read and those that are refused.
struct Planner<'a> {
    call: &'a Call,
    brokers: Brokers<'a>,
    planned: Planned,
    added: u32,
    steps: usize,
}

/// A topic of the request.
struct Asked<'a> {
    name: TopicName<&'a str>,
    handle: Result<TopicHandle<Read>, Refusal>,
    /// Its name, once a partition of it has been refused.
    kept_name: Option<Rc<TopicName<Box<str>>>>,
}

impl<'a> Planner<'a> {
    fn new(call: &'a Call, options: &FetchOptions) -> Self {
        let caller = &call.session.caller;
        Self {
            call,
            brokers: call.brokers(),
            planned: Planned {
                fetch: Fetch::new(caller, options.clone()),
                refused: Vec::new(),
                refused_bytes: 0,
            },
            added: 0,
            steps: 0,
        }
    }

    async fn pace(&mut self) {
        self.steps += 1;
        pace_nth(self.steps).await;
    }

    async fn open<'n>(&mut self, name: TopicName<&'n str>) -> Asked<'n> {
        self.pace().await;
        let handle = match name {
            _ if self.call.version < VERSION_MIN => Err(Code::UnsupportedVersion.into()),
            TopicName::Id(id) => self.call.topic_with_id(Uuid::from_bytes(id)),
            TopicName::Text(name) => self.call.topic(name).map_err(Refusal::from),
        };
        Asked {
            name,
            handle,
            kept_name: None,
        }
    }

    /// `from` is `None` for a negative offset.
    async fn add(
        &mut self,
        topic: &mut Asked<'_>,
        number: i32,
        leader_epoch: i32,
        from: Option<FetchFrom>,
    ) {
        let added = topic
            .handle
            .as_ref()
            .map_err(Refusal::clone)
            .and_then(|handle| {
                (self.brokers).check_epoch(handle.partition(number.into())?, leader_epoch)?;
                Ok(self
                    .planned
                    .fetch
                    .add(handle, from.ok_or(Code::OffsetOutOfRange)?)?)
            });
        match added.map_err(|refusal| self.call.failed(refusal).code) {
            Ok(()) => self.added += 1,
            Err(code) => self.refuse(topic, number, code),
        }
        self.pace().await;
    }

    fn refuse(&mut self, topic: &mut Asked<'_>, number: i32, code: Code) {
        let planned = &mut self.planned;
        let name = topic.kept_name.get_or_insert_with(|| {
            planned.refused_bytes += 64 + topic.name.len();
            Rc::new(topic.name.to_owned())
        });
        // With the list's spare room, and its fields in the reply.
        planned.refused_bytes += 2 * size_of::<Refused>() + fetch_reply::FIELDS_BYTES_MAX;
        planned.refused.push(Refused {
            after: self.added,
            topic: name.clone(),
            number,
            code,
        });
    }
}
