//! Holds changes to topics to their caller's `controller_mutation_rate`.

use millrace_runtime::pace_nth;
use millrace_state::quotas::QuotaKey;
use millrace_state::topics::{Expect, PARTITIONS_DEFAULT, TopicChange};
use millrace_state::{Catalog, Error};

use super::scope::Scope;
use super::throttle::DEBT_MAX;
use super::throttle_state::Feedback;
use crate::services::catalog::{Changed, change_topics};

const KEY: QuotaKey = QuotaKey::ControllerMutationRate;

/// The partitions that `change` would create or delete.
fn count_mutations(catalog: &Catalog, name: &str, change: &TopicChange) -> u64 {
    let existing = (catalog.topic(name).ok()).map(|topic| topic.partitions.len() as u64);
    match (change, existing) {
        (TopicChange::Define { expect, .. }, None) if *expect == Expect::Present => 0,
        (TopicChange::Define { expect, .. }, Some(_)) if *expect == Expect::Absent => 0,
        (TopicChange::Define { partitions, .. }, None) => {
            partitions.unwrap_or(PARTITIONS_DEFAULT).into()
        }
        (TopicChange::Define { partitions, .. }, Some(existing)) => {
            u64::from(partitions.unwrap_or(0)).saturating_sub(existing)
        }
        (TopicChange::Delete | TopicChange::Truncate { .. }, Some(existing)) => existing,
        _ => 0,
    }
}

/// Makes the changes in order, but for those that find the caller's quota spent. As in Kafka, one
/// that finds any of it left is made whatever its size.
pub(super) async fn change_topics_within_quota(
    scope: &Scope,
    changes: &[(&str, TopicChange)],
) -> Vec<Result<Changed, Error>> {
    let (router, meters) = (&scope.router, &scope.shared.meters);
    let Some(quota) = scope.own_quota(KEY) else {
        return change_topics(router, scope.principal(), changes).await;
    };
    let feedback = scope.throttle.feedback.get();
    let mut paid_until = meters.ask_home(&router.context, &quota).await;
    let (now, catalog) = (router.host.now(), router.catalog());
    let allowed_until = match feedback {
        Feedback::Pause => now + quota.burst() + DEBT_MAX,
        Feedback::Refusal | Feedback::PauseAndRefusal => now + quota.burst(),
    };
    // `None` for a change that is refused.
    let (mut counts, mut admitted) = (Vec::new(), Vec::new());
    for (at, (name, change)) in changes.iter().enumerate() {
        let count = count_mutations(&catalog, name, change);
        let is_admitted = count == 0 || paid_until <= allowed_until;
        if is_admitted {
            paid_until = paid_until.max(now) + quota.time_for(count);
            admitted.push((*name, change.clone()));
        }
        counts.push(is_admitted.then_some(count));
        pace_nth(at).await;
    }
    let is_any_refused = admitted.len() < changes.len();
    let mut made = (change_topics(router, scope.principal(), &admitted).await).into_iter();
    let mut total = 0;
    let results = Vec::from_iter(counts.into_iter().map(|count| {
        let count = count.ok_or(Error::OverQuota)?;
        let changed = made.next().unwrap_or(Err(Error::NotReady))?;
        total += count * u64::from(changed.is_changed);
        Ok(changed)
    }));
    let free_at = meters.charge(&router.context, quota, total);
    match feedback {
        Feedback::Refusal if is_any_refused => scope.shared.counters.throttles.count(KEY),
        Feedback::PauseAndRefusal if is_any_refused => scope.throttle.extend(free_at, KEY),
        Feedback::Pause => scope.throttle.extend(free_at, KEY),
        _ => {}
    }
    results
}
