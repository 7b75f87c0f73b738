//! Half messages on the shard that took the request, which asks the leaders of their lanes.
//!
//! A leader checks the owner in the same step as it decides. Until every node can, the half message is
//! looked up first.

use std::collections::BTreeSet;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_lite::future::{or, yield_now};
use millrace_runtime::join_all;
use millrace_state::held::{HalfDecision, HeldError, HeldId};
use millrace_state::{Error, LaneId, Placement};

use super::calls::{List, PAGE_MAX, Prepare, Settle, SettleOwn, TakeChecks};
use super::owner::HalfAccess;
use super::store::{DueCheck, ListedHalf, NewHalf};
use crate::routing::{LaneCall, Router};

/// How soon a waiting poll notices a half message that is newer than its last look.
const POLL_PAUSE: Duration = Duration::from_millis(500);

fn leaders_check_owners(router: &Router) -> bool {
    router.context.protocol.get() >= SettleOwn::OP.protocol()
}

fn list_from(first: HeldId) -> List {
    List {
        first,
        group: None,
        only_parked: false,
    }
}

/// Fails if `id` names an undecided half message that is closed to `access`.
async fn look_up_owner(
    router: &Router,
    lane: LaneId,
    id: HeldId,
    access: &HalfAccess,
) -> Result<(), Error> {
    if *access == HalfAccess::All {
        return Ok(());
    }
    match router.ask(lane, list_from(id)).await?.first() {
        Some(listed) if listed.id == id && !listed.is_open_to(access) => {
            Err(HeldError::HalfNotFound.into())
        }
        _ => Ok(()),
    }
}

/// Stores a half message. A repeat of its id changes nothing, and fails if it has another owner.
pub async fn prepare(router: &Router, place: Placement, new: NewHalf) -> Result<(), Error> {
    let (partition, new) = (place.id, Arc::new(new));
    if !leaders_check_owners(router) {
        let access = HalfAccess::of_group(&new.group);
        look_up_owner(router, place.lane, (partition, new.id), &access).await?;
    }
    router.ask(place.lane, Prepare { partition, new }).await
}

/// Commits a half message or rolls it back, if it is open to `access`.
pub async fn settle(
    router: &Router,
    lane: LaneId,
    settle: Settle,
    access: HalfAccess,
) -> Result<HalfDecision, Error> {
    if leaders_check_owners(router) {
        return router.ask(lane, SettleOwn { settle, access }).await;
    }
    look_up_owner(router, lane, settle.id, &access).await?;
    router.ask(lane, settle).await
}

/// A stored group's due checks. It waits for some until `deadline`, or until `interrupted` resolves.
pub async fn poll_checks(
    router: &Router,
    group: Arc<str>,
    deadline: Duration,
    interrupted: impl Future<Output = ()>,
) -> Result<Vec<DueCheck>, Error> {
    let (call, mut interrupted) = (TakeChecks { group }, pin!(interrupted));
    loop {
        let lanes = Vec::from_iter(router.catalog().lanes());
        let asked = lanes.iter().map(|lane| router.ask(*lane, call.clone()));
        let (mut checks, mut pause, mut failure) = (Vec::new(), POLL_PAUSE, None);
        for answer in join_all(asked).await {
            match answer {
                Ok(taken) => {
                    checks.extend(taken.due);
                    if let Some(next_in_ms) = taken.next_in_ms {
                        pause = pause.min(Duration::from_millis(next_in_ms.unsigned_abs()));
                    }
                }
                Err(error) => failure = Some(error),
            }
        }
        let left = deadline.saturating_sub(router.host.now());
        match failure {
            Some(error) if checks.is_empty() => return Err(error),
            _ if !checks.is_empty() || left.is_zero() => return Ok(checks),
            _ => {}
        }
        let stopped = async {
            interrupted.as_mut().await;
            true
        };
        let rested = async {
            router.host.sleep(pause.min(left)).await;
            false
        };
        if or(stopped, rested).await {
            return Ok(checks);
        }
    }
}

/// Shows `visit` one lane's half messages in the order of their ids, until it returns false.
async fn walk(
    router: &Router,
    lane: LaneId,
    mut call: List,
    mut visit: impl FnMut(ListedHalf) -> bool,
) -> Result<(), Error> {
    loop {
        let page = router.ask(lane, call.clone()).await?;
        let next = page.get(PAGE_MAX).map(|listed| listed.id);
        let goes_on = page.into_iter().take(PAGE_MAX).all(&mut visit);
        match next {
            Some(next) if goes_on && next > call.first => call.first = next,
            _ => return Ok(()),
        }
        yield_now().await;
    }
}

/// Which undecided half messages to list.
pub struct HalfFilter {
    pub first: HeldId,
    pub only_parked: bool,
    pub access: HalfAccess,
}

/// A page of the half messages that pass `filter` and `is_wanted`, and the id of the next that does.
pub async fn list(
    router: &Router,
    filter: HalfFilter,
    is_wanted: impl Fn(&ListedHalf) -> bool,
) -> Result<(Vec<ListedHalf>, Option<HeldId>), Error> {
    let call = List {
        only_parked: filter.only_parked,
        ..list_from(filter.first)
    };
    let mut page = Vec::new();
    for lane in Vec::from_iter(router.catalog().lanes()) {
        let full = page.len() + PAGE_MAX + 1;
        let visit = |listed: ListedHalf| {
            if listed.is_open_to(&filter.access) && is_wanted(&listed) {
                page.push(listed);
            }
            page.len() < full
        };
        walk(router, lane, call.clone(), visit).await?;
        page.sort_unstable_by_key(|listed| listed.id);
        page.truncate(PAGE_MAX + 1);
    }
    let next = page.get(PAGE_MAX).map(|listed| listed.id);
    page.truncate(PAGE_MAX);
    Ok((page, next))
}

/// The ids, from `first` on, of a partition's undecided half messages that are open to `access`.
pub async fn open_ids(
    router: &Router,
    place: Placement,
    first: u64,
    access: &HalfAccess,
) -> Result<BTreeSet<u64>, Error> {
    let mut ids = BTreeSet::new();
    let visit = |listed: ListedHalf| {
        let (partition, id) = listed.id;
        if partition == place.id && listed.is_open_to(access) {
            ids.insert(id);
        }
        partition == place.id
    };
    walk(router, place.lane, list_from((place.id, first)), visit).await?;
    Ok(ids)
}
