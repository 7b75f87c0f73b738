//! The audit log: each denial and each administrative change, with who, what and from where.
//!
//! Each user has a rate of its own for each of the two, so no flood hides another's lines.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use millrace_runtime::Counter;

/// The target of its events, which are logged at any level.
pub const AUDIT_TARGET: &str = "millrace::audit";

/// Users beyond this many at once share the rates of anonymous callers.
const RATES_MAX: usize = 1024;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Kind {
    Denial,
    Change,
}

impl Kind {
    /// The time that a line costs, and how many may come at once.
    fn rate(self) -> (Duration, u32) {
        match self {
            Self::Denial => (Duration::from_millis(100), 100),
            Self::Change => (Duration::from_millis(1), 20_000),
        }
    }
}

#[derive(Default)]
struct Rate {
    paid_until: Duration,
    /// Since that was last logged.
    skipped: u64,
}

type Rates = BTreeMap<(Option<Arc<str>>, Kind), Rate>;

/// One shard's part of the log.
#[derive(Default)]
pub struct Audit {
    rates: RefCell<Rates>,
    pub lines: Counter,
    pub skipped_lines: Counter,
}

impl Audit {
    /// Whether there is room for one more line now.
    pub(super) fn admits(&self, user: Option<Arc<str>>, kind: Kind, now: Duration) -> bool {
        let (mut rates, mut key) = (self.rates.borrow_mut(), (user, kind));
        if rates.len() >= RATES_MAX && !rates.contains_key(&key) {
            key.0 = None;
        }
        let (rate, (cost, burst)) = (rates.entry(key).or_default(), kind.rate());
        if rate.paid_until >= now + cost * burst {
            rate.skipped += 1;
            self.skipped_lines.add(1);
            return false;
        }
        rate.paid_until = rate.paid_until.max(now) + cost;
        self.lines.add(1);
        true
    }

    /// Logs how many lines were skipped, and forgets the users who are paid up.
    pub fn sweep(&self, now: Duration) {
        self.rates.borrow_mut().retain(|(user, kind), rate| {
            if let lines @ 1.. = std::mem::take(&mut rate.skipped) {
                let (user, kind) = (user.as_deref(), ["denied", "changed"][*kind as usize]);
                tracing::warn!(target: AUDIT_TARGET, user, kind, lines, "skipped");
            }
            now < rate.paid_until
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_denials_is_held_to_its_rate_and_hides_nobody_else() {
        let (audit, flooder) = (Audit::default(), Some(Arc::from("flooder")));
        let at = Duration::from_millis;
        let logged = (0..10_000).filter(|ms| audit.admits(flooder.clone(), Kind::Denial, at(*ms)));
        assert_eq!(logged.count(), 200);
        assert_eq!(audit.skipped_lines.get(), 9800);
        assert!(audit.admits(flooder, Kind::Change, at(10_000)));
        assert!(audit.admits(Some("other".into()), Kind::Denial, at(10_000)));

        for user in 0..5000 {
            audit.admits(Some(user.to_string().into()), Kind::Denial, at(10_000));
        }
        assert_eq!(audit.rates.borrow().len(), RATES_MAX + 1);
        audit.sweep(at(30_000));
        assert!(audit.rates.borrow().is_empty());
    }
}
