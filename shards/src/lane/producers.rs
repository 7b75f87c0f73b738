//! The leader's upkeep of the producer table: it forgets idle producers, and old decisions on half
//! messages. Both are entries, so replicas agree.

use millrace_state::Error;
use millrace_state::entry::Change;

use super::Lane;
use crate::limits::PRODUCERS_KEY;
use crate::mesh::Responder;

impl Lane {
    /// One pass. Nothing expires by age unless `now_ms` is given.
    pub(super) async fn forget_producers(&self, now_ms: Option<i64>) -> Result<(), Error> {
        let expiry_ms = self.options.producer_expiry.as_millis() as i64;
        if let Some(before_ms) = now_ms.map(|now_ms| now_ms.saturating_sub(expiry_ms)) {
            while self.state().has_expired(before_ms) {
                self.forget(Change::ExpireProducers { before_ms }).await?;
            }
        }
        let excess =
            || (self.state().producers().count()).saturating_sub(self.options.producers_max);
        while let count @ 1.. = excess() as u32 {
            self.forget(Change::ForgetProducers { count }).await?;
            self.context.limits.note(PRODUCERS_KEY);
        }
        Ok(())
    }

    async fn forget(&self, change: Change<'_>) -> Result<(), Error> {
        let (responder, answer) = Responder::local();
        self.commit(change, responder);
        answer.await
    }
}
