//! A lane's state as the rows of a checkpoint.

use std::iter::once;
use std::sync::Arc;

use millrace_model::PartitionId;
use serde::{Deserialize, Serialize};

use super::LaneState;
use crate::clock::Clock;
use crate::codec::{self, DecodeError};
use crate::compaction::Compacted;
use crate::filter::Filter;
use crate::groups::Group;
use crate::held::{self, HeldRecords};
use crate::locks::LockKey;
use crate::offsets::{self, Offsets};
use crate::partitions::Partition;
use crate::producers::{History, Pair};
use crate::streams::{self, Streams};
use crate::{kafka_groups, queues, transactions};

#[derive(Serialize, Deserialize)]
enum Row {
    Lane {
        time_ms: i64,
        partition_change_sequence: u64,
        partition_id_max: PartitionId,
    },
    Partition(PartitionId, Partition),
    Producer(Pair, History),
    Offsets(offsets::Row),
    KafkaGroup(kafka_groups::Row),
    Group(String, Arc<Group>),
    Queue(queues::Row),
    Transaction(transactions::Row),
    Held(held::Row),
    Streams(streams::Row),
    /// The newest partition at the upgrade.
    Upgraded(PartitionId),
    GroupFilter(String, Filter),
    Clock(Arc<Clock>),
    Compacted(PartitionId, Compacted),
    /// With its owner.
    Lock(LockKey, Arc<str>),
}

impl LaneState {
    /// This state as checkpoint chunks, encoded as they are taken.
    pub fn into_chunks(self) -> impl Iterator<Item = Vec<u8>> {
        let lane = Row::Lane {
            time_ms: self.time_ms,
            partition_change_sequence: self.partition_change_sequence,
            partition_id_max: self.partitions.id_max,
        };
        let partitions = self.partitions.by_id.into_rows();
        let producers = self.producers.by_pair.into_rows();
        let compactions = self.compactions.by_partition.into_rows();
        let groups = once(self.groups.by_name).flatten();
        let filters = once(self.groups.filters).flatten();
        // Beginning to walk a table takes time, so each waits for its turn.
        let transactions = once((self.transactions, self.participants))
            .flat_map(|(ids, participants)| transactions::into_rows(ids, participants));
        codec::chunks(
            once(lane)
                .chain(self.producers.upgraded_after.map(Row::Upgraded))
                .chain(self.clock.map(Row::Clock))
                .chain(partitions.map(|(id, partition)| Row::Partition(id, partition)))
                .chain(producers.map(|(pair, history)| Row::Producer(pair, history)))
                .chain(compactions.map(|(id, compacted)| Row::Compacted(id, compacted)))
                .chain(transactions.map(Row::Transaction))
                .chain(
                    once(self.held)
                        .flat_map(HeldRecords::into_rows)
                        .map(Row::Held),
                )
                .chain(
                    once(self.kafka_groups)
                        .flat_map(kafka_groups::Records::into_rows)
                        .map(Row::KafkaGroup),
                )
                .chain(groups.map(|(name, group)| Row::Group(name.to_string(), group)))
                .chain(filters.map(|(name, filter)| Row::GroupFilter(name.to_string(), filter)))
                .chain(self.queues.into_rows().map(Row::Queue))
                .chain((self.locks.into_rows()).map(|(key, owner)| Row::Lock(key, owner)))
                .chain(
                    once(self.streams)
                        .flat_map(Streams::into_rows)
                        .map(Row::Streams),
                )
                .chain(
                    once(self.offsets)
                        .flat_map(Offsets::into_rows)
                        .map(Row::Offsets),
                ),
        )
    }

    /// Loads one chunk of a checkpoint.
    pub fn restore(&mut self, chunk: &[u8]) -> Result<(), DecodeError> {
        for row in codec::rows(chunk)? {
            match row {
                Row::Lane {
                    time_ms,
                    partition_change_sequence,
                    partition_id_max,
                } => {
                    self.time_ms = time_ms;
                    self.partition_change_sequence = partition_change_sequence;
                    self.partitions.id_max = partition_id_max;
                }
                Row::Partition(id, partition) => {
                    self.partitions.by_id.insert(id, partition);
                }
                Row::Clock(clock) => self.clock = Some(clock),
                Row::Compacted(id, compacted) => {
                    self.compactions.by_partition.insert(id, compacted);
                }
                Row::Held(row) => self.held.restore(row, self.time_ms),
                Row::Producer(pair, history) => self.producers.insert(pair, history),
                Row::KafkaGroup(row) => {
                    let name = row.0.clone();
                    self.change_groups(&[name], |own| own.kafka_groups.restore(row))
                }
                Row::Group(name, group) => {
                    self.change_groups(&[&name], |own| own.groups.put(&name, group))
                }
                Row::GroupFilter(name, filter) => self.groups.put_filter(&name, filter),
                Row::Queue(row) => self.queues.restore(row)?,
                Row::Transaction(row) => {
                    row.restore(&mut self.transactions, &mut self.participants)?;
                }
                Row::Lock((id, group), owner) => self.locks.apply(&group, Some(&owner), &[id]),
                Row::Streams(row) => self.streams.restore(row),
                Row::Upgraded(id) => self.producers.upgraded_after = Some(id),
                Row::Offsets(row) => {
                    let group = row.group().map(str::to_owned);
                    self.change_groups(group.as_slice(), |own| own.offsets.restore(row));
                }
            }
        }
        Ok(())
    }
}
