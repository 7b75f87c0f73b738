//! Receipts for a client that keeps only three numbers of one, beside its topic and group.

use std::sync::Arc;

use millrace_model::Offset;
use millrace_model::acl::{AclOperation, ResourceType};
use millrace_model::receipt::{LeaseId, Receipt};
use millrace_state::queues::{QueueError, QueueGroup, Staleness};
use millrace_state::{Catalog, Error, PartitionId};

use super::caller::Caller;
use super::handles::{Read, TopicHandle};

/// Names one delivery of one message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ShortReceipt {
    /// The partition's number. For a message that was redriven it is negative, and made of the id.
    pub queue: i32,
    pub offset: Offset,
    /// The lease's version under [`QueueGroup::mask`].
    pub code: u32,
}

/// Turns one queue group's receipts into short ones, and back.
pub struct ShortReceipts<'a> {
    catalog: Arc<Catalog>,
    topic: &'a TopicHandle<Read>,
    group: Arc<QueueGroup>,
}

impl Caller {
    /// It needs the rights that a POP does.
    pub fn short_receipts<'a>(
        &self,
        topic: &'a TopicHandle<Read>,
        group: &str,
    ) -> Result<ShortReceipts<'a>, Error> {
        (self.0).authorize_name(ResourceType::Group, group, AclOperation::Read)?;
        let catalog = self.0.router.catalog();
        match catalog.queue_groups().find(topic.id, group).cloned() {
            Some(group) => Ok(ShortReceipts {
                catalog,
                topic,
                group,
            }),
            None if catalog.may_lag => Err(Error::NotReady),
            None => Err(Staleness::Deleted.into()),
        }
    }
}

fn redriven_queue(partition: PartitionId) -> i32 {
    partition.0 as i32 | i32::MIN
}

impl ShortReceipts<'_> {
    /// `receipt` is for one message, which is in the partition with this `number`.
    pub fn shorten(&self, receipt: &Receipt, number: u32) -> Result<ShortReceipt, Error> {
        let LeaseId { partition, .. } = receipt.lease;
        let offset = receipt.offsets().ok_or(QueueError::InvalidReceipt)?.start;
        // The topic may have grown while the POP waited.
        let topic = self.catalog.topic_by_id(self.topic.id);
        let topic = topic.filter(|_| receipt.lease.group == self.group.id);
        let place = topic.ok_or(Staleness::Deleted)?.partition(number.into());
        Ok(ShortReceipt {
            queue: match place.is_ok_and(|place| place.id == partition) {
                true => number as i32,
                false => redriven_queue(partition),
            },
            offset,
            code: receipt.lease.version ^ self.group.mask(partition, offset),
        })
    }

    /// One that was altered, or is of an earlier life of the group or the partition, gives a lease
    /// version that the message does not have.
    pub fn expand(&self, short: ShortReceipt) -> Result<Receipt, Error> {
        let (catalog, group) = (&self.catalog, &self.group);
        let place = match short.queue {
            number @ 0.. => self.topic.partition(number.into())?,
            queue => {
                let former = group.former_dead_letter_topics.iter();
                let former = former.filter_map(|id| catalog.topic_by_id(*id));
                let topics = catalog.dead_letter_topic(group).into_iter().chain(former);
                let mut places = topics.flat_map(|topic| &topic.partitions);
                let found = places.find(|place| redriven_queue(place.id) == queue);
                *found.ok_or(Staleness::Deleted)?
            }
        };
        let lease = LeaseId {
            lane: place.lane,
            partition: place.id,
            first: short.offset,
            count: 1,
            version: short.code ^ group.mask(place.id, short.offset),
            ..LeaseId::default()
        };
        Ok(group.seal(lease).receipt())
    }
}
