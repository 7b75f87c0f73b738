//! RECALL. SCHEDULE_RECORDS is a publish.

use millrace_broker::api::RecallTimer;
use millrace_model::timer::TimerHandle;
use millrace_wire::v2::Fields;

use super::call::Call;
use super::errors::Refusal;
use crate::connection::Step;

pub(super) fn recall(call: &Call, fields: Fields<'_, '_>) -> Result<Step, Refusal> {
    let handle: TimerHandle = fields.required("handle")?;
    let recall = RecallTimer {
        topic: call.session.caller.topic(&*handle.topic)?,
        partition: handle.partition.into(),
        due_ms: handle.due_ms,
        id: handle.id,
    };
    Ok(Step::Query(call.run(async move |call| {
        let has_won = call.session.caller.send(recall).await?;
        Ok(call.line(|line| _ = line.field("recalled", has_won)))
    })))
}
