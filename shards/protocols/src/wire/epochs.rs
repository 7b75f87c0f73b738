//! CHECK_EPOCH: whether the offsets that a reader has passed were cut off and used again.

use millrace_broker::api::Routing;
use millrace_broker::services::records::{Authority, FindEpochEnd, extents_in_term};
use millrace_state::{Error, Operation};
use millrace_wire::v2::Fields;

use super::Call;
use super::errors::Refusal;
use crate::connection::Step;

/// The reader's last batch had `epoch`, and ended before `offset`.
pub(super) fn check(call: &Call, fields: Fields<'_, '_>) -> Result<Step, Refusal> {
    let topic = (call.session).topic(fields.required_text("topic")?, Operation::Read)?;
    let place = topic.partition(fields.required("partition")?)?;
    let (epoch, offset): (i32, u64) = (fields.required("epoch")?, fields.required("offset")?);
    Ok(Step::Query(call.run(async move |call| {
        let shard = &call.session.shard;
        let refusal = |error: Error| Refusal::from_lane(shard, &topic.name, error);
        let places = [place];
        let mut found = (extents_in_term(
            shard,
            &places,
            Authority::ConfirmedLeader,
            Routing::Redirect,
        ))
        .await;
        let (extent, _) = found.remove(0).map_err(refusal)?;
        let end = (shard
            .send(
                place.lane,
                FindEpochEnd {
                    partition: place.id,
                    extent,
                    epoch,
                },
                Routing::Redirect,
            )
            .await)
            .map_err(refusal)?;
        if end < offset {
            let error = call.typed(extent.out_of_range(offset));
            return Err(error.with("cut_at", end).into());
        }
        Ok(call.line(|line| _ = line.field("end", end)))
    })))
}
