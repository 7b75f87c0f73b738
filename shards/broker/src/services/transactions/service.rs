//! The way to transactions from the shard that took a request.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;

use millrace_runtime::{join_all, pace};
use millrace_state::kafka_groups::Refusal;
use millrace_state::offsets::Commit;
use millrace_state::transactions::{Participant, Transactor, TxnError};
use millrace_state::{Error, LaneId, Topic};

use super::coordinate::{Coordinate, CoordinatorRequest};
use super::listing::{
    ListIds, ListOpenPartitions, ListStatuses, ListedId, OpenPartition, STATUSES_MAX,
};
use super::offsets::{GroupMember, Stage, StageWireOffsetsFor};
use super::participant::{Participate, names_users};
use super::status::TransactionStatus;
use crate::routing::{Router, Routing};

/// One shard's service.
pub struct Transactions {
    pub(super) router: Rc<Router>,
}

impl Transactions {
    pub(super) fn new(router: Rc<Router>) -> Self {
        Self { router }
    }

    /// The lane that coordinates a transactional id or a group.
    pub fn coordinator_lane(&self, name: &str) -> Result<LaneId, Error> {
        let catalog = self.router.catalog();
        let has_lanes = catalog.lanes().next().is_some();
        (has_lanes.then(|| catalog.coordinator(name))).ok_or(Error::NotReady)
    }

    /// Has the coordinator of `id` serve `request`.
    pub async fn send(
        &self,
        id: &str,
        request: CoordinatorRequest,
        routing: Routing,
    ) -> Result<TransactionStatus, Error> {
        let (lane, id) = (self.coordinator_lane(id)?, id.into());
        self.router
            .send(lane, Coordinate { id, request }, routing)
            .await
    }

    /// [`Transactions::send`] to whichever node coordinates `id`.
    pub async fn transact(
        &self,
        id: &str,
        request: CoordinatorRequest,
    ) -> Result<TransactionStatus, Error> {
        self.send(id, request, Routing::Forward).await
    }

    /// Makes `participant` part of the open Wire v2 transaction of `who`, unless it is already.
    pub async fn join_transaction(
        &self,
        who: &Transactor,
        participant: Participant,
    ) -> Result<(), Error> {
        let known = Participate::Check(who.clone(), participant.clone());
        match self.router.ask(participant.lane(), known).await {
            Err(Error::Transaction(_)) => self.add(who, participant).await,
            result => result.map(drop),
        }
    }

    async fn add(&self, who: &Transactor, participant: Participant) -> Result<(), Error> {
        let request = CoordinatorRequest::Add(who.clone(), vec![participant]);
        self.transact(&who.id, request).await.map(drop)
    }

    /// Adds a member's offsets to the open transaction of `who`. A Kafka producer has added the group
    /// already, and only its member can get a [`Refusal`].
    pub async fn stage_offsets(
        &self,
        who: Transactor,
        group: Arc<str>,
        member: GroupMember,
        commits: Vec<Commit>,
        user: Option<Arc<str>>,
        routing: Routing,
    ) -> Result<Result<(), Refusal>, Error> {
        let (router, lane) = (&self.router, self.coordinator_lane(&group)?);
        let call = match member {
            GroupMember::Kafka(member) => {
                let call = Stage {
                    who,
                    group,
                    member,
                    commits,
                    user,
                };
                return router.send(lane, call, routing).await;
            }
            GroupMember::Wire(member) => Stage {
                who,
                group,
                member,
                commits,
                user,
            },
        };
        let send = async || match call.user.clone().filter(|_| names_users(router)) {
            Some(user) => {
                router
                    .send(lane, StageWireOffsetsFor(call.clone(), user), routing)
                    .await
            }
            None => router.send(lane, call.clone(), routing).await,
        };
        // The group is tried first, so that offsets which it refuses leave no trace.
        match send().await {
            Err(Error::Transaction(TxnError::NotEnlisted)) => {
                let name = call.group.clone();
                self.add(&call.who, Participant::Group { name, lane })
                    .await?;
                send().await.map(Ok)
            }
            result => result.map(Ok),
        }
    }

    /// The first ids after `after` in the whole cluster, in order. Empty once there are no more.
    pub async fn list(
        &self,
        after: &str,
        only_unfinished: bool,
    ) -> Result<Vec<TransactionStatus>, Error> {
        let call = ListStatuses {
            after: after.into(),
            only_unfinished,
        };
        let mut first = BTreeMap::new();
        for status in self
            .router
            .ask_every_lane(call)
            .await?
            .into_iter()
            .flatten()
        {
            first.insert(status.who().id.clone(), status);
            if first.len() > STATUSES_MAX {
                first.pop_last();
            }
            pace().await;
        }
        Ok(first.into_values().collect())
    }

    /// The ids of each lane, or its error, but for the lanes that another node is known to lead.
    pub async fn list_local(&self) -> Vec<Result<Vec<ListedId>, Error>> {
        let (router, status) = (&self.router, self.router.cluster_status());
        let is_led_elsewhere =
            |lane| (status.leader(lane)).is_some_and(|node| node != router.context.node);
        let catalog = router.catalog();
        if catalog.lanes().next().is_none() {
            return vec![Err(Error::not_leader(LaneId::CATALOG))];
        }
        let ask = |lane| router.send_once(lane, ListIds, Routing::Redirect);
        let mut answers = join_all(catalog.lanes().map(ask)).await;
        answers.retain(
            |it| !matches!(it, Err(Error::NotLeader { lane, .. }) if is_led_elsewhere(*lane)),
        );
        answers
    }

    /// The partitions of `topic` that open transactions have joined, once for each transaction.
    pub async fn open_in_topic(&self, topic: &Topic) -> Result<Vec<OpenPartition>, Error> {
        let mut lanes = BTreeMap::<LaneId, BTreeSet<_>>::new();
        for place in &topic.partitions {
            lanes.entry(place.lane).or_default().insert(place.id);
            pace().await;
        }
        let ask = |(lane, ids)| self.router.ask(lane, ListOpenPartitions::Among(ids));
        let asked = join_all(lanes.into_iter().map(ask)).await;
        Ok(asked.into_iter().collect::<Result<Vec<_>, _>>()?.concat())
    }

    /// The partitions that one transaction has joined, on the lanes that answer.
    pub async fn partitions_of(&self, status: &TransactionStatus) -> Vec<OpenPartition> {
        let call = ListOpenPartitions::OfProducer(status.who().producer);
        let ask = |lane| self.router.ask(lane, call.clone());
        let asked = join_all(status.lanes(|_| true).into_iter().map(ask)).await;
        asked.into_iter().flatten().flatten().collect()
    }
}
