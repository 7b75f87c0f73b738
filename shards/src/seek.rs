//! Finding a record by its time, and deleting the records before an offset.

use std::future::pending;
use std::rc::Rc;

use millrace_io::{Find, Found};
use millrace_runtime::run_or_spawn;
use millrace_state::entry::Change;
use millrace_state::partitions::{Extent, Trim};
use millrace_state::{Error, Placement};
use millrace_wire::compression::Codec;

use crate::inflate::STORED_BYTES_MAX;
use crate::lane::{Isolation, Want, damaged};
use crate::{Fetch, Shard};

/// A record that a search by time found.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sighting {
    pub offset: u64,
    pub timestamp_ms: i64,
}

impl Shard {
    /// The first record from `offset` on whose time is `timestamp_ms` or later.
    pub(crate) async fn first_since(
        self: &Rc<Self>,
        place: Placement,
        mut offset: u64,
        timestamp_ms: i64,
    ) -> Result<Option<Sighting>, Error> {
        // The index remembers times of records that trimming or compaction has since removed.
        while let Some(batch) = (self
            .find(place, offset, Find::Timestamp(timestamp_ms))
            .await?)
            .at
        {
            let mut first = None;
            let visit = |record: Sighting| {
                if record.offset >= offset && record.timestamp_ms >= timestamp_ms {
                    first.get_or_insert(record);
                }
            };
            self.visit_batch(place, batch.last_offset, visit).await?;
            if first.is_some() {
                return Ok(first);
            }
            offset = batch.last_offset + 1;
        }
        Ok(None)
    }

    /// The first record with the greatest time from `start` on.
    pub(crate) async fn newest(
        self: &Rc<Self>,
        place: Placement,
        start: u64,
    ) -> Result<Option<Sighting>, Error> {
        let Some(batch) = self.find(place, start, Find::TimestampMax).await?.at else {
            return Ok(None);
        };
        let (mut low, mut high) = (0, batch.timestamp_max);
        if let Some(newest) = self.first_since(place, start, high).await? {
            return Ok(Some(newest));
        }
        // That record has been removed. Bisect for the greatest time that a record still has.
        let mut newest = None;
        while low < high {
            let middle = low + (high - low) / 2;
            match self.first_since(place, start, middle).await? {
                Some(found) => (newest, low) = (Some(found), found.timestamp_ms.saturating_add(1)),
                None => high = middle,
            }
        }
        Ok(newest)
    }

    /// Deletes the records before `offset`, which is within `extent` or at its end.
    pub(crate) async fn trim(
        self: &Rc<Self>,
        place: Placement,
        extent: Extent,
        offset: u64,
    ) -> Result<(), Error> {
        let beyond = |stream_bytes_min| Find::Retained {
            append_ms_min: i64::MIN,
            stream_bytes_min,
        };
        // The bytes that go are those before the batch that holds the new start.
        let start_bytes = match self.find(place, offset, beyond(0)).await?.at {
            Some(kept) => {
                let query = beyond(kept.stream_bytes.saturating_sub(1));
                let before = self.find(place, extent.start, query).await?.before;
                before.map_or(extent.start_bytes, |before| before.stream_bytes)
            }
            None => extent.end_bytes,
        };
        let trim = Trim {
            partition: place.id,
            start: offset,
            start_bytes,
        };
        self.on_lane(place.lane, move |lane, responder| {
            lane.commit(Change::Trim(vec![trim]), responder);
        })
        .await
    }

    async fn find(
        self: &Rc<Self>,
        place: Placement,
        offset: u64,
        query: Find,
    ) -> Result<Found, Error> {
        self.on_lane(place.lane, move |lane, responder| {
            let searched = lane.clone();
            run_or_spawn(&*lane.host, async move {
                let found = searched.log().find(place.id.0, offset, query).await;
                responder.send(found.map_err(damaged));
            });
        })
        .await
    }

    /// Visits the records of the batch that ends at `last_offset`, if it is still there.
    async fn visit_batch(
        self: &Rc<Self>,
        place: Placement,
        last_offset: u64,
        mut visit: impl FnMut(Sighting),
    ) -> Result<(), Error> {
        let fetch = Fetch {
            wants: vec![Want {
                place,
                offset: last_offset,
                bytes_max: 1,
                records_max: Some(1),
            }],
            bytes_max: 1,
            deadline: None,
            past_end_fails: false,
        };
        let mut fetched = self
            .fetch_as(Isolation::Uncommitted, &fetch, pending())
            .await;
        let page = match fetched.pages.remove(0) {
            Err(Error::OffsetOutOfRange { .. }) => return Ok(()),
            page => page?,
        };
        let batch = page.batches.first().map(|stored| stored.batch());
        let Some(batch) =
            batch.filter(|batch| batch.base_offset() <= last_offset && !batch.is_control())
        else {
            return Ok(());
        };
        let inflated;
        let mut plain = batch.body();
        if batch.codec() != Codec::None {
            inflated = (self.inflate_batch(&batch, STORED_BYTES_MAX).await).map_err(damaged)?;
            plain = &inflated;
        }
        for record in batch.records_in(plain) {
            let record = record.map_err(damaged)?;
            visit(Sighting {
                offset: record.offset,
                timestamp_ms: record.timestamp,
            });
        }
        Ok(())
    }
}
