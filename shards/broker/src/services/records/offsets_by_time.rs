//! Finding a record by its time.

use std::rc::Rc;

use millrace_io::{Find, Found};
use millrace_model::Offset;
use millrace_replication::cluster::Op;
use millrace_replication::inflate::{Inflater, steps};
use millrace_replication::{Responder, STORED_BYTES_MAX};
use millrace_runtime::{pace, run_or_spawn};
use millrace_state::{Error, LaneId, PartitionId};
use serde::{Deserialize, Serialize};

use super::fetch::Fetcher;
use super::page::Stored;
use super::reader::Reader;
use crate::routing::{Call, Router};

/// A record that a search by time found.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct TimedOffset {
    pub offset: Offset,
    pub timestamp_ms: i64,
}

/// Asks for a partition's first record at or after a time, or with `None` for its newest.
#[derive(Clone, Serialize, Deserialize)]
pub struct FindByTime {
    pub partition: PartitionId,
    pub timestamp_ms: Option<i64>,
}

impl Call for FindByTime {
    const OP: Op = Op(46);
    type Reply = Option<TimedOffset>;

    fn serve(self, router: &Rc<Router>, lane: LaneId, responder: Responder<Self::Reply>) {
        let (reader, inflater) = (
            router.leader::<Reader>(lane),
            router.service::<Fetcher>().inflater.clone(),
        );
        let search = async move {
            let search = Search {
                reader: reader?,
                inflater,
                partition: self.partition,
            };
            let start = search.reader.lane.extent(self.partition)?.start;
            match self.timestamp_ms {
                Some(timestamp_ms) => search.first_since(start, timestamp_ms).await,
                None => search.newest(start).await,
            }
        };
        run_or_spawn(&*router.host, async move { responder.send(search.await) });
    }
}

struct Search {
    reader: Rc<Reader>,
    inflater: Rc<Inflater>,
    partition: PartitionId,
}

impl Search {
    /// The first record from `offset` on whose time is `timestamp_ms` or later.
    async fn first_since(
        &self,
        mut offset: Offset,
        timestamp_ms: i64,
    ) -> Result<Option<TimedOffset>, Error> {
        // The index remembers times of records that trimming or compaction has since removed.
        while let Some(batch) = (self.find(offset, Find::Timestamp(timestamp_ms)).await?).at {
            let mut first = None;
            let visit = |record: TimedOffset| {
                if record.offset >= offset && record.timestamp_ms >= timestamp_ms {
                    first.get_or_insert(record);
                }
            };
            self.visit_batch(Offset(batch.last_offset), visit).await?;
            if first.is_some() {
                return Ok(first);
            }
            offset = Offset(batch.last_offset).next();
            pace().await;
        }
        Ok(None)
    }

    /// The first record with the greatest time from `start` on.
    async fn newest(&self, start: Offset) -> Result<Option<TimedOffset>, Error> {
        let Some(batch) = self.find(start, Find::TimestampMax).await?.at else {
            return Ok(None);
        };
        let (mut low, mut high) = (0, batch.timestamp_max);
        if let Some(newest) = self.first_since(start, high).await? {
            return Ok(Some(newest));
        }
        // That record has been removed. Bisect for the greatest time that a record still has.
        let mut newest = None;
        while low < high {
            let middle = low + (high - low) / 2;
            match self.first_since(start, middle).await? {
                Some(found) => (newest, low) = (Some(found), found.timestamp_ms.saturating_add(1)),
                None => high = middle,
            }
        }
        Ok(newest)
    }

    async fn find(&self, offset: Offset, query: Find) -> Result<Found, Error> {
        let found = self
            .reader
            .lane
            .log()
            .find(self.partition.0, offset.0, query);
        found.await.map_err(Error::damaged)
    }

    /// Visits the records of the batch that ends at `last_offset`, if it is still there.
    async fn visit_batch(
        &self,
        last_offset: Offset,
        mut visit: impl FnMut(TimedOffset),
    ) -> Result<(), Error> {
        let entry = self
            .reader
            .load(self.partition, last_offset, 1)
            .await?
            .into_iter()
            .next();
        let stored = entry.map(|data| Stored::new(data, None)).transpose()?;
        let start = self.reader.lane.extent(self.partition)?.start;
        let batch = stored
            .as_ref()
            .filter(|_| last_offset >= start)
            .map(Stored::batch);
        let Some(batch) =
            batch.filter(|batch| batch.base_offset() <= last_offset.0 && !batch.is_control())
        else {
            return Ok(());
        };
        let (plain, mut steps) = (
            self.inflater.inflate_batch(&batch, STORED_BYTES_MAX).await,
            steps(),
        );
        for record in batch.records_in(&plain.map_err(Error::damaged)?) {
            steps.count(0).await;
            let record = record.map_err(Error::damaged)?;
            visit(TimedOffset {
                offset: Offset(record.offset),
                timestamp_ms: record.timestamp,
            });
        }
        Ok(())
    }
}
