//! Deleting the records before an offset, on request.

use std::rc::Rc;

use millrace_io::Find;
use millrace_model::Offset;
use millrace_replication::Responder;
use millrace_replication::cluster::Op;
use millrace_runtime::run_or_spawn;
use millrace_state::entry::Change;
use millrace_state::partitions::Trim;
use millrace_state::{Error, PartitionId};
use serde::{Deserialize, Serialize};

use crate::lane::Lane;
use crate::routing::LaneCall;

/// Moves a partition's start to `offset`, unless it is there already.
#[derive(Clone, Serialize, Deserialize)]
pub struct TrimBefore {
    pub partition: PartitionId,
    pub offset: Offset,
}

impl LaneCall for TrimBefore {
    const OP: Op = Op(47);
    type Feature = Lane;
    type Reply = ();

    fn serve(self, lane: &Rc<Lane>, responder: Responder<()>) {
        let own = lane.clone();
        run_or_spawn(&*lane.host, async move {
            let planned = async {
                let trim = self.plan(&own).await?;
                approach(&own, trim, || true).await.map(|()| trim)
            };
            match planned.await {
                Ok(trim) => own.commit(Change::Trim(vec![trim]), responder),
                Err(error) => responder.send(Err(error)),
            }
        });
    }
}

/// Proposes smaller trims, while `trim` `is_wanted` and would drop many leases at once.
pub(super) async fn approach(
    lane: &Lane,
    trim: Trim,
    is_wanted: impl Fn() -> bool,
) -> Result<(), Error> {
    let (term, mut reached) = (lane.replica.term(), Offset::ZERO);
    loop {
        lane.pace_in(term).await?;
        let step = lane
            .proposed_state()
            .queues()
            .trim_step(trim.partition, trim.start);
        let Some(start) = step.filter(|start| *start > reached && is_wanted()) else {
            return Ok(());
        };
        lane.propose(
            Change::Trim(vec![Trim {
                start,
                start_bytes: 0,
                ..trim
            }]),
            Vec::new(),
        );
        reached = start;
    }
}

impl TrimBefore {
    async fn plan(self, lane: &Lane) -> Result<Trim, Error> {
        let Self { partition, offset } = self;
        let extent = lane.extent(partition)?;
        if offset > extent.end {
            return Err(extent.out_of_range(offset));
        }
        let find = async |Offset(from), stream_bytes_min| {
            let query = Find::Retained {
                append_ms_min: i64::MIN,
                stream_bytes_min,
            };
            lane.log()
                .find(partition.0, from, query)
                .await
                .map_err(Error::damaged)
        };
        // The bytes that go are those before the batch that holds the new start.
        let start_bytes = match find(offset, 0).await?.at {
            Some(kept) => {
                let before = find(extent.start, kept.stream_bytes.saturating_sub(1))
                    .await?
                    .before;
                before.map_or(extent.start_bytes, |before| before.stream_bytes)
            }
            None => extent.end_bytes,
        };
        Ok(Trim {
            partition,
            start: offset,
            start_bytes,
        })
    }
}
