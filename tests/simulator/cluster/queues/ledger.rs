//! What the workers of one group were told, and the promises that it must keep.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use millrace_model::Offset;
use millrace_model::batch::{self, TAG_HEADER};
use millrace_model::queue::QueueCounts;
use millrace_model::receipt::{LeaseId, Leased, Receipt};
use millrace_state::queues::Settlement;

use super::{ATTEMPTS, Kind};

/// A partition's id and an offset.
type Place = (u64, u64);

struct Delivery {
    /// From the POP to its reply.
    times: Range<Duration>,
    granted_ms: i64,
    /// The version of its latest receipt.
    version: u32,
    /// When that receipt's lease ends, unless a request to change that is in doubt.
    until_ms: Option<i64>,
    /// The true time before which it cannot end, unless it was extended or given back.
    earliest_end: Option<Duration>,
}

#[derive(Default)]
struct Message {
    key: Option<Vec<u8>>,
    by_attempt: BTreeMap<u32, Delivery>,
    first_ack_sent: Option<Duration>,
    /// Of the receipt whose ack was confirmed.
    acked_version: Option<u32>,
    is_given_up: bool,
    /// Its ack waited for a commit, so retention may have counted it first.
    was_transacted: bool,
}

#[derive(Default)]
pub struct Ledger(BTreeMap<Place, Message>);

impl Ledger {
    pub fn delivered(
        &mut self,
        leased: &Leased<'_>,
        invisible_ms: u32,
        times: Range<Duration>,
        kind: Kind,
    ) {
        let Leased { lease, attempt, .. } = *leased;
        let batches = batch::batches(leased.batches).map(Result::unwrap);
        let mut offsets = Offset::each(lease.receipt().offsets().unwrap());
        for mut record in
            batches.flat_map(|batch| batch.records_in(batch.body()).map(Result::unwrap))
        {
            let place = (lease.partition.0, record.offset);
            ensure!(
                offsets.next() == Some(Offset(record.offset)),
                "{place:?} is not in its lease"
            );
            ensure!(attempt <= ATTEMPTS, "{place:?} has had {attempt} attempts");
            let is_wanted = record
                .headers
                .any(|it| it == (TAG_HEADER.as_bytes(), Some(b"yes")));
            ensure!(
                is_wanted || kind != Kind::Picky,
                "{place:?} has passed the filter"
            );
            let message = self.0.entry(place).or_default();
            message.key = record.key.map(Vec::from);
            let delivery = Delivery {
                times: times.clone(),
                granted_ms: leased.until_ms - i64::from(invisible_ms),
                version: lease.version,
                until_ms: Some(leased.until_ms),
                earliest_end: Some(times.start + Duration::from_millis(invisible_ms.into())),
            };
            let is_new = message.by_attempt.insert(attempt, delivery).is_none();
            ensure!(
                is_new,
                "a lease is lost: {place:?} has had attempt {attempt} twice"
            );
        }
        ensure!(offsets.next().is_none(), "{lease:?} lacks messages");
    }

    fn messages(&mut self, receipt: &Receipt) -> impl Iterator<Item = (&Place, &mut Message)> {
        let (partition, offsets) = (receipt.lease.partition.0, receipt.offsets().unwrap());
        self.0
            .range_mut((partition, offsets.start.0)..(partition, offsets.end.0))
    }

    pub fn sent(&mut self, receipt: &Receipt, settlement: Settlement, now: Duration) {
        for (_, message) in self.messages(receipt) {
            match (settlement, message.holder(receipt)) {
                (Settlement::Ack | Settlement::TransactionalAck { .. }, _) => {
                    message.first_ack_sent.get_or_insert(now);
                }
                (_, Some(delivery)) => (delivery.until_ms, delivery.earliest_end) = (None, None),
                (_, None) => {}
            }
        }
    }

    pub fn confirmed(&mut self, receipt: &Receipt, renewed: Option<(LeaseId, i64)>) {
        for (place, message) in self.messages(receipt) {
            let Some(delivery) = message.holder(receipt) else {
                violation!("{place:?}: a receipt that was replaced is accepted");
            };
            if let Some((lease, until_ms)) = renewed {
                (delivery.version, delivery.until_ms) = (lease.version, Some(until_ms));
                continue;
            }
            let version = *message.acked_version.get_or_insert(receipt.lease.version);
            ensure!(
                version == receipt.lease.version,
                "{place:?} was acknowledged by two receipts"
            );
        }
    }

    /// A message that is dead already can be given up with any of its receipts.
    pub fn gave_up(&mut self, receipt: &Receipt) {
        (self.messages(receipt)).for_each(|(_, message)| message.is_given_up = true);
    }

    pub fn committed(&mut self, receipt: &Receipt) {
        self.confirmed(receipt, None);
        (self.messages(receipt)).for_each(|(_, message)| message.was_transacted = true);
    }

    /// The times that workers are told are those of the leader's wall clock.
    pub fn verify_leases(&self, has_true_clock: bool) {
        for (place, message) in &self.0 {
            let deliveries = || message.by_attempt.values();
            for (one, next) in deliveries().zip(deliveries().skip(1)) {
                // The broker counts whole milliseconds.
                let received = next.times.end + Duration::from_millis(1);
                let told_ms = one.until_ms.filter(|_| has_true_clock);
                ensure!(
                    one.earliest_end.is_none_or(|end| end <= received)
                        && told_ms.is_none_or(|until_ms| until_ms <= next.granted_ms)
                        && one.version < next.version,
                    "{place:?} has had two live leases"
                );
            }
        }
    }

    /// `kept` has the offsets that each partition of the topic still holds.
    pub fn verify(
        &self,
        kind: Kind,
        kept: &[(u64, Range<u64>)],
        dead: &BTreeSet<Place>,
        counts: &QueueCounts,
    ) {
        let is_kept =
            |&(id, offset): &Place| kept.iter().any(|it| it.0 == id && it.1.contains(&offset));
        let mut last_of_key: BTreeMap<_, (&Place, &Message)> = BTreeMap::new();
        for (place, message) in &self.0 {
            message.verify(place, dead.contains(place));
            let key = message.key.as_ref().filter(|_| kind == Kind::Ordered);
            let before = key.and_then(|key| last_of_key.insert((place.0, key), (place, message)));
            if let Some((earlier, before)) = before {
                let seen = message
                    .by_attempt
                    .values()
                    .map(|it| it.times.end)
                    .min()
                    .unwrap();
                let is_settled = before.first_ack_sent.is_some_and(|sent| sent < seen)
                    || dead.contains(earlier)
                    || !is_kept(earlier);
                ensure!(
                    is_settled && before.by_attempt.values().all(|it| it.times.start <= seen),
                    "{place:?} has overtaken {earlier:?}, which has its key"
                );
            }
        }
        for (id, offsets) in kept.iter().filter(|_| kind != Kind::Picky) {
            for place in offsets.clone().map(|offset| (*id, offset)) {
                let may_be_acked = self
                    .0
                    .get(&place)
                    .is_some_and(|it| it.first_ack_sent.is_some());
                ensure!(
                    may_be_acked || dead.contains(&place),
                    "{place:?} is neither acked nor dead"
                );
            }
        }
        let counted = (self.0.iter()).filter(|(place, it)| {
            it.acked_version.is_some() && (is_kept(place) || !it.was_transacted)
        });
        let sent = self.0.values().filter(|it| it.first_ack_sent.is_some());
        let allowed = counted.count() as u64..=sent.count() as u64;
        ensure!(
            allowed.contains(&counts.acked),
            "an ack is lost, or made up: {counts:?}, {allowed:?}"
        );
    }
}

impl Message {
    /// The delivery whose latest receipt this is.
    fn holder(&mut self, receipt: &Receipt) -> Option<&mut Delivery> {
        let mut deliveries = self.by_attempt.values_mut();
        deliveries.find(|delivery| delivery.version == receipt.lease.version)
    }

    fn verify(&self, place: &Place, is_dead: bool) {
        let deliveries = || self.by_attempt.values();
        if self.is_given_up {
            ensure!(
                self.acked_version.is_none(),
                "{place:?} was given up, and acknowledged"
            );
        }
        if let Some(version) = self.acked_version {
            ensure!(
                !is_dead && deliveries().all(|delivery| delivery.version <= version),
                "an ack is lost: {place:?} came back, or died"
            );
        }
    }
}
