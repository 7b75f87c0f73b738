//! The queues against a model that keeps every message by itself.

use std::ops::Range;

use millrace_model::batch::{Batch, BatchBuilder, IndexedBatch, Record, TAG_HEADER};
use millrace_model::queue::{MessageState, QueueCounts};
use millrace_model::receipt::{LeaseId, Receipt};
use millrace_model::{Offset, ProducerId, QueueGroupId};
use proptest::prelude::*;

use super::*;
use crate::filter::Filter;
use crate::partitions::{Partitions, Trim};
use crate::settings::Settings;
use crate::{Error, PartitionId, TopicId, codec};

const QUEUE: QueueId = QueueId {
    partition: PartitionId(1),
    group: QueueGroupId(7),
};
const ATTEMPTS: u32 = 3;
const PAUSE_MS: i64 = 5;
const PRODUCER: ProducerId = ProducerId(9);

fn offsets(range: Range<u64>) -> Range<Offset> {
    Offset(range.start)..Offset(range.end)
}

impl BatchSource for Vec<(IndexedBatch, u64)> {
    fn at(&self, Offset(offset): Offset) -> Option<(impl Iterator<Item = Record<'_>>, Offset)> {
        let (batch, end) = self.iter().find(|(_, end)| offset < *end)?;
        Some((batch.records_from(offset), Offset(*end)))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum End {
    #[default]
    Open,
    Acked,
    Dead,
    Skipped,
    Expired,
}

#[derive(Clone, Debug, Default)]
struct Message {
    key: u8,
    end: End,
    attempt: u32,
    version: u32,
    until_ms: i64,
    /// After its lease. `None` if it is then dead.
    pause_ms: Option<i64>,
    is_acked_in_transaction: bool,
}

struct Rig {
    group: QueueGroup,
    queues: Queues,
    partitions: Partitions,
    batches: Vec<(IndexedBatch, u64)>,
    model: Vec<Message>,
    receipts: Vec<Receipt>,
    now_ms: i64,
}

impl Rig {
    fn new(is_ordered: bool) -> Self {
        let mut settings = QueueSettings::new("t", "g");
        settings.set("attempts", "3").unwrap();
        settings.set("backoff", "5ms").unwrap();
        let mut partitions = Partitions::default();
        partitions.define(QUEUE.partition, TopicId(1), Settings::default().rules());
        Self {
            group: QueueGroup {
                id: QUEUE.group,
                name: "g".into(),
                topic: TopicId(1),
                filter: Some(Filter::parse(Some("yes"), None).unwrap()),
                is_ordered: Some(is_ordered),
                settings,
                former_dead_letter_topics: Vec::new(),
                secret: (1, 2),
            },
            queues: Queues::default(),
            partitions,
            batches: Vec::new(),
            model: Vec::new(),
            receipts: Vec::new(),
            now_ms: 0,
        }
    }

    fn readable(&self) -> Range<Offset> {
        let extent = self.partitions.get(QUEUE.partition).unwrap().extent;
        extent.start..extent.end
    }

    /// Key 0 is no key, and the filter skips key 1.
    fn append(&mut self, keys: &[u8]) {
        let (mut builder, base) = (BatchBuilder::new(), self.model.len() as u64);
        for &key in keys {
            let (tag, end) = match key {
                1 => ("no", End::Skipped),
                _ => ("yes", End::Open),
            };
            let headers = [(TAG_HEADER.as_bytes(), Some(tag.as_bytes()))];
            builder.push(0, Some(&[key][..key.min(1).into()]), Some(b"v"), &headers);
            self.model.push(Message {
                key,
                end,
                ..Message::default()
            });
        }
        let mut bytes = builder.finish();
        millrace_model::batch::set_base_offset(&mut bytes, base);
        let batch = Batch::parse(&bytes).unwrap();
        let indexed = IndexedBatch::new(&batch, batch.body().to_vec().into()).unwrap();
        self.batches.push((indexed, batch.next_offset()));
        self.partitions
            .extend(QUEUE.partition, Offset(batch.next_offset()), 0);
    }

    fn is_available(&self, at: usize) -> bool {
        let message = &self.model[at];
        let blocks = |earlier: &Message| earlier.key == message.key && earlier.end == End::Open;
        let is_ordered = self.group.is_ordered == Some(true) && message.key != 0;
        (message.end == End::Open && !message.is_acked_in_transaction)
            && (message.attempt == 0
                || message
                    .pause_ms
                    .is_some_and(|pause_ms| message.until_ms + pause_ms <= self.now_ms))
            && !(is_ordered && self.model[..at].iter().any(blocks))
    }

    fn pick(&mut self, count: u32, invisible_ms: u32) -> Picked {
        let mut demand = Demand {
            count,
            bytes: usize::MAX,
            invisible_ms,
            worker: "w".into(),
        };
        let context = PickContext {
            reply_room: usize::MAX,
            verdict: None,
            group: &self.group,
            queue: QUEUE,
            readable: self.readable(),
            due_ms: self.now_ms,
            now_ms: self.now_ms,
            shard_load: 0,
            shard_load_max: u64::MAX,
            room: u64::MAX,
        };
        let picked = self.queues.pick(context, &self.batches, &mut demand);
        if let Some(change) = &picked.change {
            self.queues.apply(change, &self.partitions);
        }
        picked
    }

    fn pop(&mut self, count: u32, invisible_ms: u32) {
        let available = (0..self.model.len()).filter(|&at| self.is_available(at));
        let available = available.count();
        let estimate_ready = self
            .queues
            .estimate_ready(QUEUE, self.readable(), self.now_ms);
        assert!(
            available == 0 || estimate_ready.ready > 0,
            "a waiter would sleep on"
        );
        let mut got = 0;
        for grant in self.pick(count, invisible_ms).grants {
            for at in Offset::each(grant.offsets.clone()).map(|offset| offset.0 as usize) {
                assert!(self.is_available(at), "{at}: {:?}", self.model[at]);
                let message = &mut self.model[at];
                (message.attempt, message.version) = (message.attempt + 1, message.version + 1);
                message.until_ms = self.now_ms + i64::from(invisible_ms);
                message.pause_ms = (message.attempt < ATTEMPTS).then_some(PAUSE_MS);
                assert_eq!(
                    (grant.attempt, grant.version),
                    (message.attempt, message.version)
                );
                got += 1;
            }
            let lease = self.group.seal(LeaseId {
                partition: QUEUE.partition,
                first: grant.offsets.start,
                count: Offset::each(grant.offsets).count() as u32,
                version: grant.version,
                ..LeaseId::default()
            });
            self.receipts.push(lease.receipt());
        }
        assert_eq!(got, available.min(count as usize));
        let estimate_ready = self
            .queues
            .estimate_ready(QUEUE, self.readable(), self.now_ms);
        assert!(
            got == count as usize || estimate_ready.ready == 0,
            "a waiter would spin"
        );
    }

    fn settle(&mut self, receipt: Receipt, settlement: Settlement) {
        let offsets = receipt.offsets().unwrap();
        let (now_ms, start) = (self.now_ms, self.readable().start);
        let messages = &mut self.model[offsets.start.0 as usize..offsets.end.0 as usize];
        let gives_up = matches!(
            settlement,
            Settlement::Release {
                retry: Retry::Never,
                ..
            }
        );
        let allows = |message: &Message| match message.end {
            End::Dead => gives_up,
            _ if message.version != receipt.lease.version => false,
            End::Open if message.is_acked_in_transaction => {
                matches!(settlement, Settlement::TransactionalAck { .. })
            }
            End::Open => now_ms < message.until_ms,
            end => end == End::Acked && settlement == Settlement::Ack,
        };
        let is_allowed = messages.iter().all(allows);
        let Ok((change, renewed)) =
            self.queues
                .check_receipt(&self.group, &receipt, settlement, now_ms)
        else {
            // What has been trimmed may be forgotten.
            return assert!(
                !is_allowed || offsets.start < start,
                "{receipt:?} {settlement:?}"
            );
        };
        assert!(is_allowed, "{receipt:?} {settlement:?} {messages:?}");
        for message in messages.iter_mut().filter(|it| it.end == End::Open) {
            match settlement {
                Settlement::Prolong { invisible_ms } => {
                    message.until_ms = now_ms + i64::from(invisible_ms)
                }
                Settlement::Release { retry, .. } => {
                    (message.version, message.until_ms) = (message.version + 1, now_ms);
                    message.pause_ms = match retry {
                        Retry::After { delay_ms } if message.attempt < ATTEMPTS => {
                            Some(delay_ms.into())
                        }
                        _ => None,
                    };
                }
                Settlement::Ack => message.end = End::Acked,
                Settlement::TransactionalAck { .. } => message.is_acked_in_transaction = true,
                Settlement::Renew { invisible_ms, .. } => {
                    message.version += 1;
                    message.until_ms = now_ms + i64::from(invisible_ms);
                }
            }
        }
        change.inspect(|change| self.queues.apply(change, &self.partitions));
        self.receipts
            .extend(renewed.map(|(lease, _)| lease.receipt()));
    }

    fn end_transaction(&mut self, commits: bool) {
        self.queues.end_transaction(PRODUCER, commits);
        for message in &mut self.model {
            if std::mem::take(&mut message.is_acked_in_transaction)
                && commits
                && message.end == End::Open
            {
                message.end = End::Acked;
            }
        }
    }

    fn move_dead_letters(&mut self) {
        let due = self.queues.exhausted(i64::MIN);
        for Exhausted { offsets, .. } in Vec::from_iter(due.filter(|it| it.until_ms <= self.now_ms))
        {
            self.queues.dead_letter(DeadLettering {
                queue: QUEUE,
                first: offsets.start,
                count: Offset::each(offsets).count() as u32,
            });
        }
        for message in self.model.iter_mut().filter(|it| it.end == End::Open) {
            if message.attempt > 0
                && message.pause_ms.is_none()
                && message.until_ms <= self.now_ms
                && !message.is_acked_in_transaction
            {
                message.end = End::Dead;
            }
        }
    }

    fn trim(&mut self, start: u64) {
        let cursor = self.queues.progress[&QUEUE].cursor.0 as usize;
        self.partitions.trim(&Trim {
            partition: QUEUE.partition,
            start: Offset(start),
            start_bytes: 0,
        });
        self.queues.trim(QUEUE.partition, &self.partitions);
        for (at, message) in self.model.iter_mut().enumerate().take(start as usize) {
            if message.end == End::Open || at >= cursor {
                message.end = End::Expired;
            }
        }
    }

    fn check(&self) {
        let mut counts = QueueCounts::default();
        (self.queues.counts(QUEUE, self.readable(), self.now_ms)).for_each(|more| counts += more);
        let total = |end| self.model.iter().filter(|it| it.end == end).count() as u64;
        assert_eq!(
            [counts.acked, counts.dead, counts.expired],
            [End::Acked, End::Dead, End::Expired].map(total)
        );
        assert_eq!(
            counts.ready + counts.leased + counts.retrying + counts.held_back + counts.skipped,
            total(End::Open) + total(End::Skipped)
        );
        for Offset(offset) in Offset::each(self.readable()) {
            let record = self.batches.at(Offset(offset)).unwrap().0.next().unwrap();
            let message_status = (self.queues).message_status(
                &self.group,
                QUEUE.partition,
                &record,
                self.group.passes(&record),
                self.now_ms,
            );
            let message = &self.model[offset as usize];
            let expected = match message.end {
                End::Acked => MessageState::Acked,
                End::Dead => MessageState::Dead,
                End::Skipped => MessageState::Skipped,
                _ if self.is_available(offset as usize) => MessageState::Ready,
                _ if message.is_acked_in_transaction || self.now_ms < message.until_ms => {
                    MessageState::Leased
                }
                _ => continue,
            };
            assert_eq!(message_status.state, expected, "{offset}: {message:?}");
        }
    }

    fn restart(&mut self) {
        let mut restored = Queues::default();
        for chunk in codec::chunks(self.queues.clone().into_rows()) {
            let rows = codec::rows(&chunk).unwrap();
            rows.into_iter()
                .for_each(|row| restored.restore(row).unwrap());
        }
        assert_eq!(restored, self.queues);
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(96))]

    #[test]
    fn queues_do_what_a_model_of_single_messages_does(
        is_ordered: bool,
        steps in prop::collection::vec((0..24_u8, any::<[u16; 3]>()), 1..150),
    ) {
        let mut rig = Rig::new(is_ordered);
        rig.pop(1, 10);
        for (kind, numbers) in steps {
            let [a, b, c] = numbers.map(u32::from);
            let recent = rig.receipts.iter().rev().nth(a as usize % 6).copied();
            let receipt = recent.map(|whole| {
                let skip = if b % 2 == 0 { 0 } else { b / 2 % whole.count };
                let count = if c % 2 == 0 { whole.count - skip } else { 1 };
                Receipt { skip, count, ..whole }
            });
            let renew = Settlement::Renew { invisible_ms: c % 3 * 10, nonce: 0 };
            let release = |retry| Settlement::Release { retry, nonce: 0 };
            match (kind, receipt) {
                (0..3, _) => rig.append(&Vec::from_iter((0..=a % 7).map(|at| (b >> at) as u8 % 5))),
                (3..8, _) => rig.pop(1 + a % 8, 10 + b % 10),
                (8..11, Some(receipt)) => rig.settle(receipt, Settlement::Ack),
                (11..13, Some(receipt)) => rig.settle(receipt, renew),
                (13, Some(receipt)) => rig.settle(receipt, Settlement::TransactionalAck { producer: PRODUCER }),
                (14, _) => rig.end_transaction(a % 2 == 0),
                (15, _) => rig.move_dead_letters(),
                (16, _) if a % 4 == 0 => rig.trim(u64::from(b) % (rig.readable().end.0 + 1)),
                (16, _) => rig.restart(),
                (17, Some(receipt)) => rig.settle(receipt, Settlement::Prolong { invisible_ms: 5 + c % 30 }),
                (18, Some(receipt)) => rig.settle(receipt, release(Retry::After { delay_ms: c % 40 })),
                (19, Some(receipt)) => rig.settle(receipt, release(Retry::Never)),
                _ => rig.now_ms += i64::from(a % 25),
            }
            rig.check();
        }
        rig.queues.retire(QUEUE.partition, usize::MAX);
        prop_assert_eq!(rig.queues, Queues::default());
    }
}

#[test]
fn a_batch_that_is_leased_and_acknowledged_whole_takes_one_row_and_then_none() {
    let mut rig = Rig::new(false);
    (0..10).for_each(|_| rig.append(&[0; 100]));
    rig.pop(1000, 10);
    assert_eq!((rig.queues.spans.len(), rig.receipts.len()), (1, 1));
    rig.settle(rig.receipts[0], Settlement::Ack);
    assert_eq!(rig.queues.clone().into_rows().count(), 1);
    rig.settle(rig.receipts[0], Settlement::Ack);
}

#[test]
fn a_receipt_with_any_field_altered_is_invalid() {
    let mut rig = Rig::new(false);
    rig.append(&[0; 4]);
    rig.pop(2, 10);
    rig.pop(2, 10);
    let edits: [fn(&mut Receipt); 8] = [
        |it| it.lease.first += 2,
        |it| it.lease.count += 2,
        |it| it.lease.version += 1,
        |it| it.lease.lane.0 += 1,
        |it| it.lease.partition.0 += 1,
        |it| it.lease.seal ^= 1,
        |it| it.skip = u32::MAX,
        |it| it.count += 1,
    ];
    for edit in edits {
        let mut forged = rig.receipts[0];
        edit(&mut forged);
        let verdict = rig
            .queues
            .check_receipt(&rig.group, &forged, Settlement::Ack, 0);
        assert_eq!(verdict, Err(QueueError::InvalidReceipt.into()));
    }
}

#[test]
fn only_a_retry_with_the_same_nonce_gets_an_extension_again() {
    let mut rig = Rig::new(false);
    rig.append(&[0]);
    rig.pop(1, 10);
    let extend = |rig: &Rig, nonce, now_ms| {
        let invisible_ms = 50;
        let settlement = Settlement::Renew {
            invisible_ms,
            nonce,
        };
        rig.queues
            .check_receipt(&rig.group, &rig.receipts[0], settlement, now_ms)
    };
    let (change, renewed) = extend(&rig, 5, 0).unwrap();
    rig.queues.apply(&change.unwrap(), &rig.partitions);
    assert_eq!(extend(&rig, 5, 20), Ok((None, renewed)));
    assert_eq!(extend(&rig, 6, 20), Err(Staleness::Superseded.into()));
}

#[test]
fn only_a_retry_with_the_same_nonce_gets_a_release_again() {
    for retry in [Retry::After { delay_ms: 50 }, Retry::Never] {
        let mut rig = Rig::new(false);
        rig.append(&[0]);
        rig.pop(1, 10);
        let release = |rig: &Rig, nonce, now_ms| {
            let settlement = Settlement::Release { retry, nonce };
            (rig.queues).check_receipt(&rig.group, &rig.receipts[0], settlement, now_ms)
        };
        let (change, answer) = release(&rig, 5, 0).unwrap();
        rig.queues.apply(&change.unwrap(), &rig.partitions);
        assert_eq!(release(&rig, 5, 20), Ok((None, answer)));
        assert_eq!(release(&rig, 6, 20), Err(Staleness::Superseded.into()));
    }
}

#[test]
fn a_retry_that_compaction_removed_is_counted_and_frees_its_key() {
    let mut rig = Rig::new(true);
    rig.append(&[2]);
    rig.append(&[2, 2]);
    rig.pop(3, 10);
    rig.batches.remove(0);
    rig.now_ms = 100;
    assert_eq!(rig.pick(3, 10).end, PickEnd::Paused);
    assert_eq!(rig.pick(3, 10).grants[0].offsets, offsets(1..2));
    assert_eq!(rig.queues.progress[&QUEUE].expired, 1);
}

#[test]
fn the_cap_on_leases_stops_new_messages_and_never_retries() {
    let mut rig = Rig::new(false);
    rig.group.settings.leases_max = 2;
    rig.append(&[0; 5]);
    for now_ms in [0, 100] {
        rig.now_ms = now_ms;
        let picked = rig.pick(5, 10);
        assert_eq!(picked.grants[0].offsets, offsets(0..2));
        assert!(matches!(
            picked.end,
            PickEnd::Capped(Error::LimitExceeded { .. })
        ));
    }
}

#[test]
fn memory_is_bounded_and_what_it_forgets_is_below_its_floor() {
    let mut history = history::History::default();
    (0..20_000).for_each(|run| history.record(QUEUE, Offset(2 * run)..Offset(2 * run + 1), 2));
    assert!(history.clone().into_rows().count() <= 16_385);
    for offset in (0..40_000).step_by(2) {
        let is_remembered = history.version_of(QUEUE, Offset(offset)) == Some(2);
        assert_ne!(is_remembered, offset < history.floor(QUEUE).0);
    }
}

#[test]
fn a_repeated_ack_that_is_no_longer_remembered_is_answered_as_unknown() {
    let mut rig = Rig::new(false);
    rig.append(&[0]);
    rig.pop(1, 10);
    let ack =
        |rig: &Rig| (rig.queues).check_receipt(&rig.group, &rig.receipts[0], Settlement::Ack, 0);
    let change = ack(&rig).unwrap().0.unwrap();
    rig.queues.apply(&change, &rig.partitions);
    assert_eq!(ack(&rig), Ok((None, None)));
    (1..20_000).for_each(|run| {
        rig.queues
            .acks
            .record(QUEUE, Offset(2 * run)..Offset(2 * run + 1), 2)
    });
    assert_eq!(ack(&rig), Err(Staleness::Forgotten.into()));
}

#[test]
fn with_no_room_to_hold_back_a_queue_waits_for_its_key_and_wakes_nobody() {
    let mut rig = Rig::new(true);
    rig.append(&[2, 2, 3]);
    rig.queues.load.held_spans = 1 << 20;
    let ready = |rig: &Rig| rig.queues.estimate_ready(QUEUE, rig.readable(), 0).ready;
    let picked = rig.pick(3, 10);
    assert_eq!(
        (&picked.grants[0].offsets, picked.end),
        (&offsets(0..1), PickEnd::Done)
    );
    assert_eq!(ready(&rig), 0);
    rig.queues.dead_letter(DeadLettering {
        queue: QUEUE,
        first: Offset::ZERO,
        count: 1,
    });
    assert_eq!(ready(&rig), 2);
    assert_eq!(rig.pick(3, 10).grants[0].offsets, offsets(1..3));
}

#[test]
fn entries_that_a_repair_has_lost_make_a_group_pass_over_nothing() {
    let (mut whole, mut repaired) = (Rig::new(false), Rig::new(false));
    whole.append(&[0; 6]);
    repaired.append(&[0; 4]);
    whole.pick(2, 10);
    let surviving = whole.pick(4, 10).change.unwrap();
    repaired.queues.apply(&surviving, &repaired.partitions);
    repaired.append(&[0; 2]);
    let grants = repaired.pick(9, 10).grants.into_iter();
    assert_eq!(
        Vec::from_iter(grants.map(|it| it.offsets)),
        [offsets(0..2), offsets(4..6)]
    );
}

#[test]
fn a_shard_at_its_cap_still_gives_each_queue_a_few_leases() {
    let mut rig = Rig::new(false);
    rig.append(&[0; 5]);
    for (shard_load, granted) in [(4000, 2), (8000, 0)] {
        let mut demand = Demand {
            count: 5,
            bytes: usize::MAX,
            invisible_ms: 10,
            worker: "w".into(),
        };
        let context = PickContext {
            reply_room: usize::MAX,
            verdict: None,
            group: &rig.group,
            queue: QUEUE,
            readable: rig.readable(),
            due_ms: 0,
            now_ms: 0,
            shard_load,
            shard_load_max: 4000,
            room: u64::MAX,
        };
        rig.queues.pick(context, &rig.batches, &mut demand);
        assert_eq!(5 - demand.count, granted);
    }
}

#[test]
fn a_reset_makes_messages_new_and_no_earlier_receipt_fits_them() {
    for is_ordered in [false, true] {
        let mut rig = Rig::new(is_ordered);
        rig.append(&[2, 2, 0, 3, 3, 0]);
        rig.pop(6, 10);
        rig.settle(rig.receipts[0], Settlement::Ack);
        let mut old = rig.receipts.clone();
        for offset in [1, 4, 0] {
            rig.queues.reset(QUEUE, Offset(offset), &rig.partitions);
            rig.restart();
            assert_eq!(rig.queues.leased_count(), 0);
            let grant = rig.pick(1, 10).grants.remove(0);
            assert_eq!((grant.offsets.start, grant.attempt), (Offset(offset), 1));
            let check_receipt = |receipt| {
                rig.queues
                    .check_receipt(&rig.group, receipt, Settlement::Ack, 0)
            };
            assert!(
                old.iter()
                    .all(|it| check_receipt(it) == Err(Staleness::Reset.into()))
            );
            let lease = rig.group.seal(LeaseId {
                partition: QUEUE.partition,
                first: Offset(offset),
                count: 1,
                version: grant.version,
                ..LeaseId::default()
            });
            let receipt = lease.receipt();
            assert!(check_receipt(&receipt).is_ok());
            old.push(receipt);
        }
        rig.queues.retire(QUEUE.partition, usize::MAX);
        assert_eq!(rig.queues, Queues::default());
    }
}
