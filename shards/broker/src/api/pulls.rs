//! The requests of consumers that divide a topic's partitions among themselves, as RocketMQ's do.
//! They read with a [`Fetch`](super::Fetch), and commit to the offsets that all groups share.

use std::collections::BTreeMap;
use std::rc::Rc;

use millrace_model::Offset;
use millrace_model::acl::AclOperation;
use millrace_runtime::{join_all, pace};
use millrace_state::locks::OWNER_BYTES_MAX;
use millrace_state::offsets::check_group_name;
use millrace_state::{Error, LaneId};

use super::access::{Access, Names, Need};
use super::handles::{Read, TopicHandle};
use super::request::{Request, check_range};
use super::scope::Scope;
use crate::services::pulls::{ChangeLocks, GroupPartition, LockAction, Pulling};

pub(super) const CONSUME: Access = Access::needs(&[
    Need::some_topic(AclOperation::Read),
    Need::group(AclOperation::Read),
]);

/// One partition, as one group reads it.
#[derive(Clone, Copy)]
pub struct GroupQueue<'a> {
    pub group: &'a str,
    pub topic: &'a TopicHandle<Read>,
    pub partition: i64,
}

impl<'a> GroupQueue<'a> {
    fn place(self, scope: &Scope) -> Result<GroupPartition<'a>, Error> {
        check_group_name(self.group)?;
        Ok(GroupPartition {
            group: self.group,
            topic: self.topic,
            partition: self.partition,
            user: scope.principal().name,
        })
    }
}

/// Announces a fetch, and never waits. Keep the reply while the fetch runs: it tells of a reset.
pub struct BeginPull<'a> {
    pub queue: GroupQueue<'a>,
    pub offset: Offset,
    /// Stored within about a second.
    pub commit: Option<Offset>,
}

impl Request for BeginPull<'_> {
    const ACCESS: Access = CONSUME;
    type Reply = Pulling;
    type Error = Error;

    fn names(&self) -> Names<'_> {
        Names::group(self.queue.group)
    }

    async fn run(self, scope: &Rc<Scope>) -> Result<Pulling, Error> {
        let (tracker, place) = (&scope.services().pulls, self.queue.place(scope)?);
        tracker.begin_pull(&place, self.offset, self.commit)
    }
}

/// Stores a commit, if one is given, and gives the group's commit after it and after those of the
/// caller's pulls. A commit may fall. It is ignored while a reset waits for a consumer to pull from
/// it, and refused while the group has members of another protocol.
pub struct SettleOffset<'a> {
    pub queue: GroupQueue<'a>,
    pub commit: Option<Offset>,
}

impl Request for SettleOffset<'_> {
    const ACCESS: Access = CONSUME;
    type Reply = Option<Offset>;
    type Error = Error;

    fn names(&self) -> Names<'_> {
        Names::group(self.queue.group)
    }

    async fn run(self, scope: &Rc<Scope>) -> Result<Option<Offset>, Error> {
        let place = self.queue.place(scope)?;
        scope.services().pulls.settle(place, self.commit).await
    }
}

/// Takes, renews, frees or inspects a group's locks, and has an answer for each partition in turn.
/// A partition that does not exist has no lock.
pub struct Lock<'a> {
    pub group: &'a str,
    pub partitions: Vec<(&'a TopicHandle<Read>, i64)>,
    pub action: LockAction,
}

impl Request for Lock<'_> {
    const ACCESS: Access = CONSUME;
    type Reply = Vec<Result<bool, Error>>;
    type Error = Error;

    fn names(&self) -> Names<'_> {
        Names::group(self.group)
    }

    fn cost(&self, _: &Scope) -> usize {
        self.partitions.len() * 256
    }

    async fn run(self, scope: &Rc<Scope>) -> Result<Self::Reply, Error> {
        check_group_name(self.group)?;
        if let LockAction::Take(owner) = &self.action {
            let bytes = owner.len().try_into().unwrap_or(u32::MAX);
            check_range("client_id_bytes", bytes, 1..=OWNER_BYTES_MAX as u32)?;
        }
        let mut by_lane = BTreeMap::<LaneId, Vec<_>>::new();
        for (at, (topic, number)) in self.partitions.iter().enumerate() {
            if let Ok(place) = topic.partition(*number) {
                by_lane.entry(place.lane).or_default().push((at, place.id));
            }
            pace().await;
        }
        let ask = async |lane: LaneId, some: &[(usize, _)]| {
            if let LockAction::Free(_) = self.action {
                // The next owner starts from the commit that this one sent just before.
                let settle = |&(at, _): &(usize, _)| {
                    let ((topic, partition), group) = (self.partitions[at], self.group);
                    let queue = GroupQueue {
                        group,
                        topic,
                        partition,
                    };
                    SettleOffset {
                        queue,
                        commit: None,
                    }
                    .run(scope)
                };
                join_all(some.iter().map(settle)).await;
            }
            let call = ChangeLocks {
                group: self.group.into(),
                user: scope.principal().name,
                partitions: some.iter().map(|(_, id)| *id).collect(),
                action: self.action.clone(),
            };
            scope.router.ask(lane, call).await
        };
        let ask_all = async |(lane, all): (&LaneId, &Vec<_>)| {
            let mut answers = Vec::new();
            for some in all.chunks(ChangeLocks::PARTITIONS_MAX) {
                answers.extend(ask(*lane, some).await?);
            }
            Ok::<_, Error>(answers)
        };
        let answers = join_all(by_lane.iter().map(ask_all)).await;
        let mut results = vec![Ok(false); self.partitions.len()];
        for (asked, answer) in by_lane.values().zip(answers) {
            for (nth, (at, _)) in asked.iter().enumerate() {
                results[*at] = match &answer {
                    Ok(answers) => Ok(answers.get(nth) == Some(&true)),
                    Err(error) => Err(error.clone()),
                };
            }
        }
        Ok(results)
    }
}
