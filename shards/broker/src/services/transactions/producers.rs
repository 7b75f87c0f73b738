//! The producers of a partition, each with the start of its open transaction.

use std::collections::BTreeMap;
use std::rc::Rc;

use millrace_model::{Offset, ProducerId};
use millrace_replication::Responder;
use millrace_replication::cluster::Op;
use millrace_runtime::{collect_paced, pace, run_or_spawn};
use millrace_state::PartitionId;
use millrace_state::producers::History;
use serde::{Deserialize, Serialize};

use super::participant::kafka_epoch;
use crate::lane::Lane;
use crate::routing::LaneCall;

/// A producer, in the terms of Kafka's DescribeProducers.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ProducerInfo {
    pub id: ProducerId,
    pub epoch: i32,
    /// `None` for a Wire v2 producer.
    pub last_sequence: Option<i32>,
    /// Since 1970.
    pub last_written_ms: i64,
    /// The first offset of its open transaction.
    pub transaction_start: Option<Offset>,
}

/// Asks for up to `count_max` producers, and one more if there are more. Those of Wire v2 are listed
/// only while they have records in an open transaction.
#[derive(Clone, Serialize, Deserialize)]
pub struct ListProducers {
    pub partition: PartitionId,
    pub count_max: usize,
}

impl LaneCall for ListProducers {
    const OP: Op = Op(48);
    type Feature = Lane;
    type Reply = Vec<ProducerInfo>;

    fn serve(self, lane: &Rc<Lane>, responder: Responder<Self::Reply>) {
        if let Err(error) = lane.extent(self.partition) {
            return responder.send(Err(error));
        }
        let own = lane.clone();
        run_or_spawn(&*lane.host, async move {
            responder.send(Ok(self.list(&own).await))
        });
    }
}

impl ListProducers {
    async fn list(&self, lane: &Lane) -> Vec<ProducerInfo> {
        let (state, count) = (lane.state().clone(), self.count_max.saturating_add(1));
        let describe = |(id, history): (ProducerId, &History)| ProducerInfo {
            id,
            epoch: history.epoch as i32,
            last_sequence: Some(history.next_sequence.wrapping_sub(1) as i32 & i32::MAX),
            last_written_ms: lane.clock.wall_ms_of(history.written_ms),
            transaction_start: None,
        };
        let numbered = state.producers().numbered(self.partition).take(count);
        let mut producers: BTreeMap<_, _> =
            collect_paced(numbered.map(|it| (it.0, describe(it)))).await;
        for (offset, id) in state.participants().first_open_offsets(self.partition) {
            let open = state.participants().get(id);
            let producer = producers.entry(id).or_insert_with(|| ProducerInfo {
                id,
                epoch: open.map_or(-1, |it| kafka_epoch(it.epoch).into()),
                last_sequence: None,
                last_written_ms: open.map_or(-1, |it| lane.clock.wall_ms_of(it.since_ms)),
                transaction_start: None,
            });
            producer.transaction_start = Some(offset);
            pace().await;
        }
        collect_paced(producers.into_values().take(count)).await
    }
}
