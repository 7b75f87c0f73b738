//! CHECK_EPOCH: whether the offsets that a reader has passed were cut off and used again.

use millrace_broker::api::{CheckEpoch, CheckEpochError, Read};
use millrace_wire::v2::Fields;

use super::call::Call;
use super::errors::Refusal;
use crate::connection::Step;

/// The reader's last batch had `epoch`, and ended before `offset`.
pub(super) fn check(call: &Call, fields: Fields<'_, '_>) -> Result<Step, Refusal> {
    let topic = (call.session.caller).topic::<Read>(fields.required_text("topic")?)?;
    let partition = fields.required("partition")?;
    topic.partition(partition)?;
    let (epoch, offset) = (fields.required("epoch")?, fields.required("offset")?);
    Ok(Step::Query(call.run(async move |call| {
        let request = CheckEpoch {
            topic: &topic,
            partition,
            epoch,
            offset,
        };
        match call.session.caller.send(request).await {
            Ok(end) => Ok(call.line(|line| _ = line.field("end", end))),
            Err(CheckEpochError::Cut { cut_at, extent }) => {
                let error = call.typed(extent.out_of_range(offset));
                Err(error.with("cut_at", cut_at).into())
            }
            Err(CheckEpochError::Other(error)) => Err(error.into()),
        }
    })))
}
