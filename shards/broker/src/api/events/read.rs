//! Reading an event stream's version, events and snapshot.

use std::rc::Rc;

use millrace_model::acl::AclOperation;
use millrace_runtime::{Permit, pace};
use millrace_state::Error;

use super::handle::EventStreamHandle;
use crate::api::access::{Access, Names, Need};
use crate::api::handles::Read;
use crate::api::request::Request;
use crate::api::scope::Scope;
use crate::services::events::{EventSelection, ReadEventPage, ReadHeadVersion, StoredSnapshot};
use crate::services::records::Stored;

/// Reserved at first, since most streams are short. A longer one is read again.
const SMALL_BYTES: usize = 256 << 10;
/// Each try reserves this many times the last, so that none holds other readers up for nothing.
const GROWTH: usize = 4;
/// A reply may exceed its reservation by this much, and is not read again.
const SLACK_BYTES: usize = 1024;
/// The memory for a byte that is sent in a JSON string, as snapshots and replayed events are.
pub(super) const JSON_RATIO: usize = 7;

/// Asks for a stream's version, which is 0 before its first event.
pub struct GetStreamVersion<'a> {
    pub stream: &'a EventStreamHandle<Read>,
}

impl Request for GetStreamVersion<'_> {
    const ACCESS: Access = Access::needs(&[Need::some_topic(AclOperation::Read)]);
    type Reply = u64;
    type Error = Error;

    async fn run(self, scope: &Rc<Scope>) -> Result<u64, Error> {
        scope.touch(self.stream.location.place.lane);
        let stream = self.stream.location.id();
        self.stream.ask(scope, ReadHeadVersion { stream }).await
    }
}

/// Reads as much of `selection` as fits its limits and the shard's memory for replies. The snapshot and
/// the first event come whatever their size.
pub struct ReadEvents<'a, F> {
    pub stream: &'a EventStreamHandle<Read>,
    pub selection: EventSelection,
    /// An event's size in the adapter's reply, which is what `bytes_max` and the quotas count.
    pub size_of: F,
}

/// The events of one reply.
pub struct Events {
    /// The stream's version.
    pub head: u64,
    pub snapshot: Option<StoredSnapshot>,
    /// One for each event.
    pub batches: Vec<Stored>,
    /// Where the next read starts.
    pub next_version: u64,
    pub has_more: bool,
    /// Whether no version before `next_version` was passed over.
    pub is_complete: bool,
    /// The reply's memory. Hold it until the reply is sent.
    pub permit: Permit,
    /// The sum of what `size_of` gave.
    pub event_bytes: usize,
}

impl<F: AsyncFnMut(&Stored) -> Result<usize, Error>> Request for ReadEvents<'_, F> {
    const ACCESS: Access = Access::needs(&[Need::some_topic(AclOperation::Read)]);
    type Reply = Events;
    type Error = Error;

    async fn run(self, scope: &Rc<Scope>) -> Result<Events, Error> {
        self.read(scope, 1).await
    }
}

impl Events {
    fn snapshot_bytes(&self) -> usize {
        self.snapshot.as_ref().map_or(0, |it| it.payload.len())
    }
}

impl<F: AsyncFnMut(&Stored) -> Result<usize, Error>> ReadEvents<'_, F> {
    /// For a reply in which the events take up to `ratio` times their size.
    pub(super) async fn read(mut self, scope: &Scope, ratio: usize) -> Result<Events, Error> {
        let topic = &*self.stream.topic;
        scope.touch(self.stream.location.place.lane);
        let work = self.read_in_budget(scope, ratio);
        let events = scope
            .read(
                (Self::ACCESS, Names::default()),
                std::iter::once(topic),
                work,
            )
            .await??;
        scope.charge_read(topic, events.event_bytes + events.snapshot_bytes());
        Ok(events)
    }

    async fn read_in_budget(&mut self, scope: &Scope, ratio: usize) -> Result<Events, Error> {
        let replies = &scope.services().fetcher.replies;
        let bytes_max = self
            .selection
            .bytes_max
            .min(scope.router.options.stream_reply_bytes());
        let mut reserved = SMALL_BYTES;
        loop {
            let permit = replies.reserve(reserved).await;
            let events = self
                .read_pages(scope, bytes_max.min(reserved), permit)
                .await?;
            let is_whole = !events.has_more || events.batches.len() >= self.selection.events_max;
            let wanted = if is_whole { 0 } else { bytes_max };
            let taken = ratio * events.event_bytes + JSON_RATIO * events.snapshot_bytes();
            if wanted <= reserved && taken > reserved && replies.can_reserve(taken - reserved) {
                events.permit.resize(taken);
                return Ok(events);
            }
            match next_reservation(reserved, taken, wanted) {
                Some(more) => reserved = more,
                None => return Ok(events),
            }
        }
    }

    async fn read_pages(
        &mut self,
        scope: &Scope,
        bytes_max: usize,
        permit: Permit,
    ) -> Result<Events, Error> {
        let (handle, stream) = (self.stream, self.stream.location.id());
        let read = |selection| handle.ask(scope, ReadEventPage { stream, selection });
        let mut rest = EventSelection {
            bytes_max,
            ..self.selection
        };
        let mut page = read(rest).await?;
        let (head, snapshot) = (page.head, page.snapshot.take());
        let first =
            (snapshot.as_ref()).map_or(rest.from_version, |it| it.version.saturating_add(1));
        (rest.to_version, rest.uses_snapshot) = (rest.to_version.min(head), false);
        let (mut batches, mut bytes) = (Vec::new(), 0);
        'pages: loop {
            for event in page.events() {
                let (version, stored) = event?;
                let size = (self.size_of)(&stored).await?;
                pace().await;
                if rest.events_max == 0 || (bytes + size > bytes_max && !batches.is_empty()) {
                    rest.from_version = version;
                    break 'pages;
                }
                batches.push(stored);
                (bytes, rest.events_max) = (bytes + size, rest.events_max - 1);
            }
            rest.from_version = page.next_version;
            if rest.events_max == 0 || rest.from_version > rest.to_version {
                break;
            }
            page = read(rest).await?;
        }
        Ok(Events {
            head,
            next_version: rest.from_version,
            has_more: rest.from_version <= rest.to_version,
            is_complete: rest.from_version.saturating_sub(first) == batches.len() as u64,
            event_bytes: bytes,
            snapshot,
            batches,
            permit,
        })
    }
}

/// What to read again with, if `reserved` held the events back from `wanted` bytes or did not cover
/// the result. A snapshot and the first event are `taken` whatever their size.
fn next_reservation(reserved: usize, taken: usize, wanted: usize) -> Option<usize> {
    let is_enough = wanted <= reserved && taken <= reserved + SLACK_BYTES;
    (!is_enough).then(|| wanted.min(GROWTH * reserved).max(taken))
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    #[test]
    fn a_reservation_grows_in_steps_and_covers_what_was_read() {
        let cut_short = |reserved: &usize| next_reservation(*reserved, *reserved, 10 * MIB);
        let steps = Vec::from_iter(std::iter::successors(Some(SMALL_BYTES), cut_short));
        assert_eq!(steps, [SMALL_BYTES, MIB, 4 * MIB, 10 * MIB]);
        for wanted in [0, 1024, 10 * MIB] {
            assert_eq!(
                next_reservation(SMALL_BYTES, 3 * MIB, wanted),
                Some(3 * MIB)
            );
        }
        assert_eq!(next_reservation(3 * MIB, 3 * MIB, 0), None);
    }
}
