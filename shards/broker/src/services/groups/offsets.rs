//! Committing, reading and deleting offsets, for every protocol.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use millrace_model::{Offset, ProducerId};
use millrace_replication::Responder;
use millrace_replication::cluster::Op;
use millrace_runtime::{collect_paced, pace};
use millrace_state::access::Subject;
use millrace_state::entry::Change;
use millrace_state::filter::Filter;
use millrace_state::groups::MemberHash;
use millrace_state::kafka_groups::Caller;
use millrace_state::offsets::{Commit, Committed, OffsetChange, check_group_name};
use millrace_state::transactions::TxnError;
use millrace_state::{Error, LaneId, PartitionId, TopicId};
use serde::{Deserialize, Serialize};

use super::feature::Groups;
use super::filters::{FILTERS_PROTOCOL, check_filter, store_filter};
use super::kafka::Verdict;
use super::steps::{PIECE_COMMITS, change_in_steps};
use super::wire::Claim;
use crate::lane::Lane;
use crate::routing::{Call, LaneCall, Router, Routing};

/// How long a Wire v2 reader of offsets waits for a transaction. SDKs give up after five seconds.
const STABLE_TIMEOUT: Duration = Duration::from_secs(3);
const STABLE_POLL: Duration = Duration::from_millis(5);

const ENTRY_COMMITS_MAX: usize = 10_000;
const ENTRY_METADATA_BYTES_MAX: usize = 256 << 10;

/// Who commits, which decides the rules.
#[derive(Clone, Serialize, Deserialize)]
pub enum Committer {
    /// A Wire v2 member. It must own each partition, and no offset may fall.
    Wire(Claim),
    /// A Kafka member, or with no generation any client of a group that has no members.
    Kafka(Caller),
}

/// Stores all of `commits` or none, unless they are too many for [`is_one_entry`].
#[derive(Clone, Serialize, Deserialize)]
pub struct CommitOffsets {
    pub group: String,
    pub committer: Committer,
    /// `None` while authentication is off.
    pub user: Option<Subject>,
    pub commits: Vec<Commit>,
    /// The partitions whose commits are deleted.
    pub cleared: Vec<PartitionId>,
}

impl LaneCall for CommitOffsets {
    const OP: Op = Op(66);
    const IS_REPEATABLE: bool = false;
    type Feature = Groups;
    type Reply = Verdict<()>;

    fn serve(self, groups: &Rc<Groups>, responder: Responder<Self::Reply>) {
        if self.commits.len().max(self.cleared.len()) > PIECE_COMMITS {
            return change_in_steps(groups, responder, async move |groups, term| {
                let check = |commits: &[Commit]| self.check(groups, commits);
                change_wide(
                    groups,
                    term,
                    (self.user.as_ref().map(|user| &*user.name), &self.group),
                    (&self.commits, &self.cleared),
                    is_one_entry(&self.commits),
                    check,
                )
                .await
            });
        }
        groups.lane.step(responder, || {
            if let Err(refusal) = self.check(groups, &self.commits)? {
                return Ok(Err(refusal));
            }
            let user = self.user.as_ref().map(|user| &*user.name);
            store(groups, user, &self.group, self.commits)?;
            delete(&groups.lane, &self.group, self.cleared)?;
            Ok(Ok(()))
        });
    }
}

impl CommitOffsets {
    fn check(&self, groups: &Groups, commits: &[Commit]) -> Result<Verdict<()>, Error> {
        let group = &self.group;
        check_group_name(group)?;
        match &self.committer {
            Committer::Wire(claim) => {
                groups.wire.authorize(group, self.user.as_ref())?;
                groups
                    .wire
                    .check_member_commit(group, claim, commits)
                    .map(Ok)
            }
            Committer::Kafka(caller) => Ok(groups.check_kafka_commit(group, caller)),
        }
    }
}

/// Wire v2's commits, which promise all or none, always are.
fn is_one_entry(commits: &[Commit]) -> bool {
    commits.len() <= ENTRY_COMMITS_MAX
        && commits.iter().map(|it| it.metadata.len()).sum::<usize>() <= ENTRY_METADATA_BYTES_MAX
}

/// Stores and deletes commits, if all pass `check`. What takes several entries is checked again for
/// each.
async fn change_wide(
    groups: &Groups,
    term: u64,
    (user, group): (Option<&str>, &str),
    (commits, cleared): (&[Commit], &[PartitionId]),
    is_one_entry: bool,
    check: impl Fn(&[Commit]) -> Result<Verdict<()>, Error>,
) -> Result<Verdict<()>, Error> {
    let (lane, mut growth) = (&groups.lane, 0);

    for piece in commits.chunks(PIECE_COMMITS) {
        if let Err(refusal) = check(piece)? {
            return Ok(Err(refusal));
        }
        growth += lane.proposed_state().offsets().growth(group, piece)?;
        lane.pace_in(term).await?;
    }
    let _promise = groups.limits.promise_commit_bytes(group, growth)?;
    let mut commits = commits;
    let is_begun = commits.len() > PIECE_COMMITS && is_one_entry;
    if is_begun {
        if let Err(refusal) = check(commits)? {
            return Ok(Err(refusal));
        }
        groups.limits.make_share_room(user, group, growth)?;
        groups.limits.make_group_room(user, group)?;
        let change = OffsetChange::Commit(std::mem::take(&mut commits).to_vec());
        lane.propose(Change::Offsets { group, change }, Vec::new());
        lane.file_commits().await;
        lane.check_term(term).map_err(Error::with_unknown_outcome)?;
    }
    let stored = commits.chunks(PIECE_COMMITS).map(|piece| (piece, &[][..]));
    let deleted = cleared.chunks(PIECE_COMMITS).map(|piece| (&[][..], piece));
    for (at, (commits, cleared)) in stored.chain(deleted).enumerate() {
        // A refusal would say that nothing was changed.
        let fail = |error: Error| {
            if at == 0 && !is_begun {
                error
            } else {
                error.with_unknown_outcome()
            }
        };
        lane.pace_in(term).await.map_err(fail)?;
        if let Err(refusal) = check(commits).map_err(fail)? {
            return Ok(Err(refusal));
        }
        store(groups, user, group, commits.to_vec()).map_err(fail)?;
        delete(lane, group, cleared.to_vec()).map_err(fail)?;
    }
    Ok(Ok(()))
}

/// Moves the commits, in one topic, of a group that has no members.
#[derive(Clone, Serialize, Deserialize)]
pub struct ResetOffsets {
    pub group: String,
    pub topic: TopicId,
    pub topic_name: String,
    pub commits: Vec<Commit>,
    /// Leaves alone a group that does not read the topic, and creates none.
    pub only_if_consumed: bool,
    /// Whom the commits, and a new group, count against.
    pub user: Option<Arc<str>>,
}

impl LaneCall for ResetOffsets {
    const OP: Op = Op(67);
    const IS_REPEATABLE: bool = false;
    type Feature = Groups;
    type Reply = ();

    fn serve(self, groups: &Rc<Groups>, responder: Responder<Self::Reply>) {
        change_in_steps(groups, responder, async move |groups, term| {
            let (directory, group) = (&groups.directory, &self.group);
            if self.only_if_consumed && !directory.consumes(group, self.topic, &self.topic_name) {
                return Ok(());
            }
            directory.check_empty(group)?;
            check_group_name(group)?;
            let check = |_: &[Commit]| directory.check_empty(group).map(Ok);
            // A reset promises all or none, however wide.
            change_wide(
                groups,
                term,
                (self.user.as_deref(), group),
                (&self.commits, &[]),
                true,
                check,
            )
            .await
            .map(drop)
        });
    }
}

/// Deletes commits. Gives the topics whose commits stay, because a member may be reading them.
#[derive(Clone, Serialize, Deserialize)]
pub struct DeleteOffsets {
    pub group: String,
    pub by_topic: BTreeMap<String, Vec<PartitionId>>,
}

impl LaneCall for DeleteOffsets {
    const OP: Op = Op(68);
    const IS_REPEATABLE: bool = false;
    type Feature = Groups;
    type Reply = BTreeSet<String>;

    fn serve(self, groups: &Rc<Groups>, responder: Responder<Self::Reply>) {
        change_in_steps(groups, responder, async move |groups, term| {
            let Self { group, by_topic } = self;
            check_group_name(&group)?;
            groups.directory.check_known(&group)?;
            let _deletion = groups.deletions.begin(&group);
            let live = groups.directory.live_protocol(&group);
            let subscribed = live
                .map(|_| groups.directory.topics(&group))
                .unwrap_or_default();
            let mut is_unclear = false;
            if let Some(kafka) = groups.kafka.description(&group) {
                if !kafka.is_of_consumers() {
                    groups.directory.check_empty(&group)?;
                }
                is_unclear = kafka.record.members.iter().any(|it| it.topics().is_none());
            }
            let (mut kept, mut cleared) = (BTreeSet::new(), Vec::new());
            for (topic, partitions) in by_topic {
                match is_unclear || subscribed.contains(&topic) {
                    true => _ = kept.insert(topic),
                    false => cleared.extend(partitions),
                }
                pace().await;
            }
            change_wide(groups, term, (None, &group), (&[], &cleared), false, |_| {
                Ok(Ok(()))
            })
            .await
            .map(|_| kept)
        });
    }
}

pub(super) fn store(
    groups: &Groups,
    user: Option<&str>,
    group: &str,
    commits: Vec<Commit>,
) -> Result<(), Error> {
    groups.lane.check_running()?;
    groups.limits.make_room_for_commits(user, group, &commits)?;
    if !commits.is_empty() {
        let change = OffsetChange::Commit(commits);
        groups
            .lane
            .propose(Change::Offsets { group, change }, Vec::new());
    }
    Ok(())
}

fn delete(lane: &Lane, group: &str, mut partitions: Vec<PartitionId>) -> Result<(), Error> {
    partitions.retain(|&id| lane.proposed_state().offsets().get(group, id).is_some());
    if !partitions.is_empty() {
        lane.check_running()?;
        let change = OffsetChange::Delete(partitions);
        lane.propose(Change::Offsets { group, change }, Vec::new());
    }
    Ok(())
}

/// A group's offsets at one moment.
#[derive(Serialize, Deserialize)]
pub struct GroupOffsets {
    pub committed: Vec<Committed>,
    /// Those that open transactions hold, if they were asked for.
    pub pending: Vec<Commit>,
}

/// Reads a group's commits.
#[derive(Clone, Serialize, Deserialize)]
pub struct FetchOffsets {
    pub group: String,
    /// `None` is all.
    pub partitions: Option<BTreeSet<PartitionId>>,
    pub with_pending: bool,
}

impl LaneCall for FetchOffsets {
    const OP: Op = Op(69);
    type Feature = Groups;
    type Reply = GroupOffsets;

    fn serve(self, groups: &Rc<Groups>, responder: Responder<Self::Reply>) {
        groups.lane.read(responder, async move |state| {
            let (offsets, group, mut committed) = (state.offsets(), &self.group, Vec::new());
            match &self.partitions {
                Some(ids) => {
                    for &id in ids {
                        committed.extend(offsets.get(group, id).cloned());
                        pace().await;
                    }
                }
                None => committed = collect_paced(offsets.of_group(group).cloned()).await,
            }
            let mut pending = Vec::new();
            if self.with_pending {
                let held = state.participants().pending_offsets(group, true);
                for commit in held.flat_map(|(_, commits)| commits.values()) {
                    if (self.partitions.as_ref()).is_none_or(|ids| ids.contains(&commit.partition))
                    {
                        pending.push(commit.clone());
                    }
                    pace().await;
                }
            }
            Ok(GroupOffsets { committed, pending })
        });
    }
}

/// Gives the producer and number of each transaction that can now commit an offset of the group,
/// whatever becomes of its member.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct PendingTransactions {
    group: String,
    /// `None` is any.
    partition: Option<PartitionId>,
}

impl LaneCall for PendingTransactions {
    const OP: Op = Op(70);
    type Feature = Groups;
    type Reply = BTreeSet<(ProducerId, u64)>;

    fn serve(self, groups: &Rc<Groups>, responder: Responder<Self::Reply>) {
        let proposed = groups.lane.proposed_state();
        let pending = (proposed.participants().pending_offsets(&self.group, false))
            .filter(|(_, it)| self.partition.is_none_or(|id| it.contains_key(&id)));
        let keys = pending.map(|(key, _)| key).collect();
        drop(proposed);
        // The entry that ended a transaction could still be lost.
        groups.lane.step(responder, || Ok(keys));
    }
}

/// Waits for the transactions that are now about to move an offset of `group`: in one partition, or
/// in any.
pub async fn wait_for_stable_offsets(
    router: &Router,
    group: &str,
    partition: Option<PartitionId>,
    routing: Routing,
) -> Result<(), Error> {
    let (deadline, lane) = (
        router.host.now() + STABLE_TIMEOUT,
        router.catalog().coordinator(group),
    );
    if lane == LaneId::UNKNOWN {
        return Err(Error::NotReady);
    }
    let ask = || {
        let group = group.to_owned();
        router.send(lane, PendingTransactions { group, partition }, routing)
    };
    let mut awaited = ask().await?;
    while !awaited.is_empty() {
        if router.host.now() >= deadline {
            return Err(TxnError::UnstableOffsets.into());
        }
        router.host.sleep(STABLE_POLL).await;
        awaited = &awaited & &ask().await?;
    }
    Ok(())
}

/// [`StartReading`] for a cluster that has no filters yet.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct CommittedOffset {
    group: String,
    partition: PartitionId,
}

impl LaneCall for CommittedOffset {
    const OP: Op = Op(9);
    type Feature = Groups;
    type Reply = Option<Offset>;

    fn serve(self, groups: &Rc<Groups>, responder: Responder<Self::Reply>) {
        groups.lane.step(responder, || {
            stable_offset(&groups.lane, &self.group, self.partition)
        });
    }
}

/// Checks the filter of a reader that may be a member, and gives the group's commit.
#[derive(Clone, Serialize, Deserialize)]
pub struct StartReading {
    pub group: String,
    pub partition: PartitionId,
    pub member: Option<MemberHash>,
    pub filter: Filter,
    /// Whom the filter counts against, if this fixes it.
    pub user: Option<Arc<str>>,
}

impl LaneCall for StartReading {
    const OP: Op = Op(37);
    type Feature = Groups;
    type Reply = Option<Offset>;

    fn serve(self, groups: &Rc<Groups>, responder: Responder<Self::Reply>) {
        groups.lane.step(responder, || {
            let lane = &groups.lane;
            let group = lane.proposed_state().groups().get(&self.group).cloned();
            // Only members can commit, so the filters of other readers do not matter.
            if group.is_ok_and(|group| self.member.is_some_and(|it| group.has_member(it))) {
                check_filter(lane, &self.group, &self.filter)?;
                store_filter(
                    lane,
                    &groups.limits,
                    self.user.as_deref(),
                    &self.group,
                    &self.filter,
                )?;
            }
            stable_offset(lane, &self.group, self.partition)
        });
    }
}

/// The group's commit, unless a transaction may be about to move it.
fn stable_offset(
    lane: &Lane,
    group: &str,
    partition: PartitionId,
) -> Result<Option<Offset>, Error> {
    let proposed = lane.proposed_state();
    let mut pending = proposed.participants().pending_offsets(group, false);
    if pending.any(|(_, commits)| commits.contains_key(&partition)) {
        return Err(TxnError::UnstableOffsets.into());
    }
    let commit = proposed.offsets().get(group, partition);
    Ok(commit.map(|commit| commit.offset))
}

/// Sends `call` to whichever node coordinates the group, and waits for a transaction that may be
/// about to move the commit.
pub async fn start_reading(router: &Router, call: StartReading) -> Result<Option<Offset>, Error> {
    let lane = router.catalog().coordinator(&call.group);
    if router.catalog().cluster().protocol() >= FILTERS_PROTOCOL {
        return ask_until_stable(router, lane, call).await;
    }
    let StartReading {
        group, partition, ..
    } = call;
    ask_until_stable(router, lane, CommittedOffset { group, partition }).await
}

async fn ask_until_stable<C: Call>(
    router: &Router,
    lane: LaneId,
    call: C,
) -> Result<C::Reply, Error> {
    let deadline = router.host.now() + STABLE_TIMEOUT;
    loop {
        match router.ask(lane, call.clone()).await {
            Err(Error::Transaction(_)) if router.host.now() < deadline => {
                router.host.sleep(STABLE_POLL).await
            }
            result => return result,
        }
    }
}
