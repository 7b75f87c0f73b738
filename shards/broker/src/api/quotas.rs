//! Byte-rate quotas, which hold across a node's shards though they share nothing.
//!
//! Each quota has a home shard, which knows until when its bytes are paid for. The others buy bytes
//! from it a little ahead, and learn with each purchase how long their clients must wait.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use millrace_replication::cluster::Context;
use millrace_runtime::run_or_spawn;
use millrace_state::{Operation, TopicId};
use rustc_hash::FxHashMap;

/// A client that has been quiet may use this much of its rate at once.
const BURST: Duration = Duration::from_secs(1);
const PURCHASES_PER_SECOND: u64 = 200;
/// A meter that is paid up and unused for this long is dropped, which bounds the table.
const IDLE: Duration = Duration::from_secs(10);
const DEBT_SECONDS_MAX: f64 = 3600.0;

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Payer {
    User(Arc<str>),
    Topic(TopicId),
}

/// A changed rate is a new quota, with no debts.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Quota {
    pub payer: Payer,
    pub operation: Operation,
    pub bytes_per_second: u64,
}

impl Quota {
    fn time_for(&self, bytes: u64) -> Duration {
        let seconds = bytes as f64 / self.bytes_per_second.max(1) as f64;
        Duration::from_secs_f64(seconds.min(DEBT_SECONDS_MAX))
    }
}

#[derive(Default)]
struct Meter {
    /// Bought and not yet used.
    credit_bytes: u64,
    /// What this shard knows of `paid_until`: the home's last word, and its own purchases since.
    known_until: Duration,
    /// On the home shard alone.
    paid_until: Duration,
    used_at: Duration,
}

#[derive(Default)]
pub struct Meters(RefCell<FxHashMap<Quota, Meter>>);

impl Meters {
    /// Until when a client under `quota` must wait.
    pub fn free_at(&self, quota: &Quota) -> Duration {
        let known_until = self.0.borrow().get(quota).map(|meter| meter.known_until);
        known_until.unwrap_or_default().saturating_sub(BURST)
    }

    pub fn drop_idle(&self, now: Duration) {
        let last = |meter: &Meter| meter.used_at.max(meter.known_until).max(meter.paid_until);
        (self.0.borrow_mut()).retain(|_, meter| now < last(meter) + IDLE);
    }

    fn with<T>(&self, quota: &Quota, now: Duration, change: impl FnOnce(&mut Meter) -> T) -> T {
        let mut meters = self.0.borrow_mut();
        let meter = meters.entry(quota.clone()).or_default();
        meter.used_at = now;
        change(meter)
    }

    /// The bytes to buy, if the credit does not cover `bytes`.
    fn spend(&self, quota: &Quota, now: Duration, bytes: u64) -> Option<u64> {
        self.with(quota, now, |meter| {
            let missing = bytes.saturating_sub(meter.credit_bytes);
            meter.credit_bytes = match missing {
                0 => meter.credit_bytes - bytes,
                _ => quota.bytes_per_second / PURCHASES_PER_SECOND,
            };
            let bought = (missing > 0).then_some(missing + meter.credit_bytes)?;
            // So that the reply to this very request can say how long its client must wait.
            meter.known_until = meter.known_until.max(now) + quota.time_for(bought);
            Some(bought)
        })
    }

    /// Returns until when the quota is paid for.
    fn sell(&self, quota: &Quota, now: Duration, bytes: u64) -> Duration {
        self.with(quota, now, |meter| {
            meter.paid_until = meter.paid_until.max(now) + quota.time_for(bytes);
            meter.paid_until
        })
    }
}

impl Meters {
    /// Counts `bytes` against `quota`, and returns until when its clients must wait.
    pub fn charge(self: &Rc<Self>, context: &Context, quota: Quota, bytes: usize) -> Duration {
        let now = context.host.now();
        if let Some(bought) = self.spend(&quota, now, bytes as u64) {
            let (asked, known) = (quota.clone(), quota.clone());
            let sold = context.mesh.call(
                context.mesh.home_of(&quota),
                move |home: &Rc<Self>, responder| {
                    responder.send(Ok(home.sell(&asked, now, bought)));
                },
            );
            let meters = self.clone();
            run_or_spawn(&*context.host, async move {
                let until = sold.await.unwrap_or_default();
                let note = |meter: &mut Meter| meter.known_until = meter.known_until.max(until);
                meters.with(&known, now, note);
            });
        }
        self.free_at(&quota)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clients_on_several_shards_get_the_rate_between_them_and_one_burst() {
        let quota = Quota {
            payer: Payer::Topic(TopicId(1)),
            operation: Operation::Write,
            bytes_per_second: 1_000_000,
        };
        for (shards, request_bytes) in [(1, 100), (4, 100), (4, 70_000), (16, 1000)] {
            let meters = Vec::from_iter((0..shards).map(|_| Meters::default()));
            let mut next = vec![Duration::ZERO; shards];
            let mut total = 0;
            loop {
                let (shard, now) = (next.iter().copied().enumerate())
                    .min_by_key(|(_, at)| *at)
                    .unwrap();
                if now >= Duration::from_secs(20) {
                    break;
                }
                total += request_bytes;
                if let Some(bought) = meters[shard].spend(&quota, now, request_bytes) {
                    let paid_until = meters[0].sell(&quota, now, bought);
                    next[shard] = paid_until.saturating_sub(BURST).max(now);
                    assert!(meters[shard].free_at(&quota) <= next[shard]);
                }
                meters[shard].drop_idle(now);
            }
            assert!((20_900_000..21_400_000).contains(&total), "{total}");
        }
    }
}
