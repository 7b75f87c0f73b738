//! What a lane reports of transactions.

use millrace_runtime::Metric;

use super::coordinator::TransactionCoordinator;
use super::participant::TransactionParticipant;
use crate::lane::Lane;
use crate::routing::Router;

#[rustfmt::skip]
pub fn metrics(router: &Router, lane: &Lane) -> Vec<Metric> {
    let features = router.feature::<TransactionCoordinator>(lane.id).zip(router.feature::<TransactionParticipant>(lane.id));
    let Some((coordinator, participant)) = features else { return Vec::new() };
    let state = lane.state();
    let (ids, participants) = (state.transactions(), state.participants());
    let oldest_ms = participants.iter().map(|(_, open)| open.since_ms).min();
    let age_ms = oldest_ms.map_or(0, |since_ms| lane.clock.stamp_ms().saturating_sub(since_ms).max(0));
    vec![
        Metric::gauge("transactional_ids", "Transactional ids that the lane coordinates", ids.count() as u64),
        Metric::gauge("transactions_unfinished", "Transactional ids with a transaction that is open or ending", ids.unfinished_count() as u64),
        Metric::counter("transactions_committed", "Transactions that the lane decided to commit", coordinator.committed.get()),
        Metric::counter("transactions_aborted", "Transactions that the lane decided to abort, for any cause", coordinator.aborted.get()),
        Metric::counter("transactions_timed_out", "Transactions aborted because their time was up", coordinator.timed_out.get()),
        Metric::counter("transactions_orphaned", "Transactions aborted on the lane because their coordinator did not know them", participant.orphaned.get()),
        Metric::gauge("transactions_joined", "Open transactions that touch the lane", participants.iter().len() as u64),
        Metric::gauge("transaction_oldest_age_milliseconds", "How long the oldest transaction has been open on the lane", age_ms as u64),
        Metric::gauge("transaction_aborts_indexed", "Pairs of aborted transaction and partition held in memory", participants.aborts().count() as u64),
    ]
}
