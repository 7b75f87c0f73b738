//! What has been spent of each quota. It holds across a node's shards though they share nothing.
//!
//! Each quota has a home shard, which knows until when its units are paid for: bytes, nanoseconds or
//! partitions. The others buy units from it a little ahead, and learn with each purchase how long
//! their clients must wait.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use millrace_replication::cluster::Context;
use millrace_runtime::run_or_spawn;
use millrace_state::TopicId;
use millrace_state::quotas::{QuotaEntity, QuotaKey, Rate};

/// A client that has been quiet may use this much of its rate at once.
const BURST: Duration = Duration::from_secs(1);
/// The same for changes to topics, as in Kafka.
const MUTATION_BURST: Duration = Duration::from_secs(11);
const PURCHASES_PER_SECOND: f64 = 200.0;
/// A meter that is paid up and unused for this long is dropped.
const IDLE: Duration = Duration::from_secs(10);
const DEBT_SECONDS_MAX: f64 = 3600.0;
/// With this many meters, a shard makes none for client ids that have only a default. Users, topics
/// and the table of quotas bound the others.
const METERS_MAX: usize = 10_000;

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Payer {
    Client(QuotaEntity),
    /// All the client ids of this user for which there was no room.
    OtherClients(Arc<str>),
    Topic(TopicId),
}

/// A changed rate is a new quota, with no debts.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Quota {
    pub payer: Payer,
    pub key: QuotaKey,
    pub rate: Rate,
}

impl Quota {
    fn units_per_second(&self) -> f64 {
        match self.key {
            // One percent of a second, in nanoseconds.
            QuotaKey::RequestPercentage => self.rate.get() * 1e7,
            _ => self.rate.get(),
        }
    }

    pub fn time_for(&self, units: u64) -> Duration {
        let seconds = units as f64 / self.units_per_second();
        Duration::try_from_secs_f64(seconds.min(DEBT_SECONDS_MAX)).unwrap_or_default()
    }

    /// Until when it is paid for after `units` more.
    fn owe(&self, paid_until: Duration, now: Duration, units: u64) -> Duration {
        let latest = now + Duration::from_secs_f64(DEBT_SECONDS_MAX);
        (paid_until.max(now) + self.time_for(units)).min(latest)
    }

    pub fn burst(&self) -> Duration {
        match self.key {
            QuotaKey::ControllerMutationRate => MUTATION_BURST,
            _ => BURST,
        }
    }
}

#[derive(Default)]
struct Meter {
    /// Bought and not yet used.
    credit: u64,
    /// What this shard knows of `paid_until`: the home's last word, and its own purchases since.
    known_until: Duration,
    /// On the home shard alone.
    paid_until: Duration,
    used_at: Duration,
}

/// Clients choose their ids, so its hash is one that they cannot predict.
#[derive(Default)]
pub struct Meters(RefCell<HashMap<Quota, Meter>>);

impl Meters {
    /// Until when a client under `quota` must wait.
    pub fn free_at(&self, quota: &Quota) -> Duration {
        let known_until = self.0.borrow().get(quota).map(|meter| meter.known_until);
        known_until
            .unwrap_or_default()
            .saturating_sub(quota.burst())
    }

    pub fn has_room_for(&self, quota: &Quota) -> bool {
        let meters = self.0.borrow();
        meters.len() < METERS_MAX || meters.contains_key(quota)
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

    /// The units to buy, if the credit does not cover `units`.
    fn spend(&self, quota: &Quota, now: Duration, units: u64) -> Option<u64> {
        self.with(quota, now, |meter| {
            let missing = units.saturating_sub(meter.credit);
            meter.credit = match missing {
                0 => meter.credit - units,
                _ => (quota.units_per_second() / PURCHASES_PER_SECOND) as u64,
            };
            let bought = (missing > 0).then_some(missing.saturating_add(meter.credit))?;
            // So that the reply to this very request can say how long its client must wait.
            meter.known_until = quota.owe(meter.known_until, now, bought);
            Some(bought)
        })
    }

    /// Returns until when the quota is paid for.
    fn sell(&self, quota: &Quota, now: Duration, units: u64) -> Duration {
        self.with(quota, now, |meter| {
            meter.paid_until = quota.owe(meter.paid_until, now, units);
            meter.paid_until
        })
    }
}

impl Meters {
    /// Counts `units` against `quota`, and returns until when its clients must wait.
    pub fn charge(self: &Rc<Self>, context: &Context, quota: Quota, units: u64) -> Duration {
        let now = context.host.now();
        if let Some(bought) = self.spend(&quota, now, units) {
            let bought = self.buy(context, quota.clone(), now, bought);
            run_or_spawn(&*context.host, async move { _ = bought.await });
        }
        self.free_at(&quota)
    }

    /// Until when `quota` is paid for, with what other shards have spent.
    pub async fn ask_home(self: &Rc<Self>, context: &Context, quota: &Quota) -> Duration {
        self.buy(context, quota.clone(), context.host.now(), 0)
            .await
    }

    fn buy(
        self: &Rc<Self>,
        context: &Context,
        quota: Quota,
        now: Duration,
        units: u64,
    ) -> impl Future<Output = Duration> + use<> {
        let (asked, meters) = (quota.clone(), self.clone());
        let sold = context.mesh.call(
            context.mesh.home_of(&quota),
            move |home: &Rc<Self>, responder| responder.send(Ok(home.sell(&asked, now, units))),
        );
        async move {
            let until = sold.await.unwrap_or_default();
            meters.with(&quota, now, |meter| {
                meter.known_until = meter.known_until.max(until);
                meter.known_until
            })
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clients_on_several_shards_get_the_rate_between_them_and_one_burst() {
        let quota = Quota {
            payer: Payer::Topic(TopicId(1)),
            key: QuotaKey::ProducerByteRate,
            rate: Rate::new(1e6),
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
