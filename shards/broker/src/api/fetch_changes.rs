//! A fetch within a session. It reads, with an ordinary [`Fetch`], only the partitions that may have
//! something to report, and leaves the others to their lanes' watches.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use futures_lite::future::{or, yield_now};
use millrace_replication::Reservation;
use millrace_runtime::{Permit, pace, pace_nth};
use millrace_state::Error;

use super::access::Access;
use super::caller::Caller;
use super::fetch::{Fetch, FetchOptions};
use super::fetch_session::{FetchSession, key_of};
use super::handles::{Read, TopicHandle};
use super::request::Request;
use super::scope::Scope;
use crate::services::records::{Bounds, FetchFrom, Fetched, Outcome, Page, Row, Table};

/// A partition's fields in a reply, in any protocol.
const FIELDS_BYTES: usize = 48;

/// Waits as a [`Fetch`] of all the session's partitions would. [`FetchSession::reported`] then gives
/// those with records, an error or new bounds, or all of them if the request named them all.
/// An offset past the end always fails. After an error of the whole request, drop the session.
pub struct FetchChanges<'a> {
    pub session: &'a mut FetchSession,
    pub options: &'a FetchOptions,
}

/// What a session's rows refer to, until its next request.
pub struct Changes {
    /// For the rows with [`Outcome::Read`].
    pub pages: Vec<Result<Page, Error>>,
    /// Covers the reply.
    pub permit: Permit,
    /// Covers the list of pages.
    _work: Option<Reservation>,
    topics: Topics,
}

/// The topics of one read, by their numbers in the session.
type Topics = BTreeMap<u32, Result<TopicHandle<Read>, Error>>;

impl Changes {
    /// The error of a row with [`Outcome::Refused`].
    pub fn refusal(&self, row: &Row) -> Error {
        match &self.topics[&row.topic] {
            Ok(topic) => topic
                .partition(row.number.into())
                .expect_err("the row was refused"),
            Err(error) => error.clone(),
        }
    }
}

/// What the pages of one read call for.
#[derive(Default)]
struct Verdict {
    /// There is an error or a gap, or records were left behind: waiting would gain nothing.
    is_final: bool,
    /// Of batches.
    bytes: usize,
}

impl Request for FetchChanges<'_> {
    const ACCESS: Access = Fetch::ACCESS;
    type Reply = Changes;
    type Error = Error;

    async fn run(self, scope: &Rc<Scope>) -> Result<Changes, Error> {
        let (session, options) = (&mut *self.session.session, self.options);
        let (fetcher, isolation) = (&scope.services().fetcher, options.isolation);
        let bytes_min = match options.filter.is_all() {
            true => options
                .bytes_min
                .min(scope.reply_bytes_max(options.bytes_max)),
            false => 0,
        };
        let mut deadline = options.deadline;
        // While some records are there, and it waits for this many more bytes.
        let mut missing_bytes = None;
        let mut has_collected = false;
        fetcher.sessions.fetches.add(1);

        let found = loop {
            let access_changed = scope.shared.access_changed.wait_for_next();
            scope.router.check_rights_known()?;
            let access_version = scope.router.context.catalog.borrow().access_version();
            session.table.check_under(access_version, isolation).await;
            if !std::mem::replace(&mut has_collected, true) {
                session.take_answers(isolation).await;
                session.sort(isolation, false).await;
                session.collect(isolation).await;
            }
            session.sort(isolation, missing_bytes.is_some()).await;
            let must_read = !session.table.queue().is_empty();

            if let Some(missing) = missing_bytes {
                if must_read
                    || session.table.grown_bytes >= missing
                    || time_left(scope, deadline).is_none()
                {
                    session.table.release().await;
                    (missing_bytes, deadline, has_collected) = (None, None, false);
                    continue;
                }
            } else if must_read {
                // Boxed, or a poll would carry room for it while it waits.
                let (verdict, read) = match Box::pin(read(scope, &mut session.table, options)).await
                {
                    // A right was revoked meanwhile. The next try refuses its partitions.
                    Err(Error::Access(_) | Error::Denied { .. }) => {
                        yield_now().await;
                        continue;
                    }
                    result => result?,
                };
                let is_enough = verdict.bytes >= bytes_min.max(1);
                if verdict.is_final || is_enough || time_left(scope, deadline).is_none() {
                    read.fetch.charge(scope, &read.fetched).await;
                    break Some(read);
                }
                if verdict.bytes > 0 {
                    missing_bytes = Some((bytes_min - verdict.bytes) as u64);
                    session.table.grown_bytes = 0;
                }
                continue;
            }
            let Some(timeout) = time_left(scope, deadline) else {
                match missing_bytes {
                    Some(_) => continue,
                    None => break None,
                }
            };
            session
                .wait(isolation, timeout, or(scope.hangup(), access_changed))
                .await;
            pace().await;
        };

        session.lanes().for_each(|lane| scope.touch(lane));
        session.table.drop_unwanted_reports();
        scope.reply_share.note_fetched();
        let changes = match found.map(|read| (read.fetched, read.topics)) {
            Some((
                Fetched {
                    pages,
                    permit,
                    work,
                },
                topics,
            )) => Changes {
                pages,
                permit,
                _work: Some(work),
                topics,
            },
            None => Changes {
                pages: Vec::new(),
                permit: fetcher.replies.charge(0),
                _work: None,
                topics: Topics::new(),
            },
        };
        let pages = &changes.pages;
        (session.table).rotate(|at| {
            pages[at as usize]
                .as_ref()
                .is_ok_and(|page| !page.batches.is_empty())
        });
        let reported = session.table.reported().len();
        let fields = FIELDS_BYTES * reported.saturating_sub(pages.len());
        let names = session.table.name_bytes_max * reported;
        changes
            .permit
            .resize(changes.permit.bytes() + fields + names);
        Ok(changes)
    }
}

/// `None` if the fetch must be answered now.
fn time_left(scope: &Scope, deadline: Option<Duration>) -> Option<Duration> {
    let left = deadline?.saturating_sub(scope.router.host.now());
    (!left.is_zero() && !scope.is_hung_up()).then_some(left)
}

/// One read of a session's queued rows. Its quotas are not charged yet.
struct QueuedRead {
    fetch: Fetch,
    fetched: Fetched,
    topics: Topics,
}

async fn read(
    scope: &Rc<Scope>,
    table: &mut Table,
    options: &FetchOptions,
) -> Result<(Verdict, Box<QueuedRead>), Error> {
    table.order_queue().await;
    let (fetch, topics) = plan(scope, table, options).await;
    let fetched = match fetch.partitions().next() {
        Some(_) => fetch.read(scope, &fetch.plan, async {}).await?,
        None => Fetched {
            pages: Vec::new(),
            permit: scope.services().fetcher.replies.charge(0),
            work: scope.router.context.work_memory.reservation(),
        },
    };
    let sessions = &scope.services().fetcher.sessions;
    sessions.partitions_read.add(fetched.pages.len() as u64);

    let mut verdict = Verdict::default();
    for at in 0..table.queue().len() {
        pace_nth(at).await;
        let row = table.queue()[at];
        let page = match table.row(row).outcome {
            Outcome::Read(page) => fetched.pages[page as usize].as_ref().ok(),
            _ => None,
        };
        table.note_read(row, page.map(|page| Bounds::of(&page.extent)));
        let Some(page) = page else {
            verdict.is_final = true;
            continue;
        };
        let has_moved = page.next_offset > table.row(row).from.offset;
        verdict.is_final |= page.next_offset < options.isolation.end(&page.extent);
        verdict.bytes += page
            .batches
            .iter()
            .map(|stored| stored.batch.len())
            .sum::<usize>();
        if has_moved || !page.batches.is_empty() {
            table.report(row);
        }
        if has_moved && page.batches.is_empty() {
            match options.filter.is_all() {
                true => verdict.is_final = true,
                false => table.skip_to(row, page.next_offset),
            }
        }
    }
    Ok((
        verdict,
        Box::new(QueuedRead {
            fetch,
            fetched,
            topics,
        }),
    ))
}

/// Authorizes and finds the queued rows.
async fn plan(scope: &Rc<Scope>, table: &mut Table, options: &FetchOptions) -> (Fetch, Topics) {
    let mut fetch = Fetch::new(
        &Caller(scope.clone()),
        FetchOptions {
            bytes_min: 0,
            past_end_fails: true,
            ..options.clone()
        },
    );
    fetch.do_not_wait();
    let (routes, mut topics, mut pages) = (scope.router.routes(), Topics::new(), 0);
    for at in 0..table.queue().len() {
        pace_nth(at).await;
        let at = table.queue()[at];
        let row = table.row(at);
        let open = || TopicHandle::open(scope, key_of(table.topic_name(row.topic)));
        let topic = topics.entry(row.topic).or_insert_with(open).as_ref().ok();
        let place = topic.and_then(|topic| topic.partition(row.number.into()).ok());
        let Some((topic, place)) = topic.zip(place) else {
            table.note_plan(at, Outcome::Refused, None);
            continue;
        };
        if let Err(mismatch) = routes.check_epoch(place, row.from.leader_epoch) {
            table.note_plan(at, Outcome::WrongEpoch(mismatch), None);
            continue;
        }
        let from = FetchFrom {
            partition: row.number.into(),
            offset: row.from.offset,
            bytes_max: row.from.bytes_max as usize,
            records_max: None,
        };
        fetch
            .add(topic, from)
            .expect("its topic has this partition");
        table.note_plan(at, Outcome::Read(pages), Some(place));
        pages += 1;
    }
    (fetch, topics)
}
