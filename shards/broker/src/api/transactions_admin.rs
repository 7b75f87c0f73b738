//! Listing, describing and aborting transactions, whichever protocol their producers speak. No reply
//! names an id, a topic or a group that the caller may not describe.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use millrace_model::acl::{AclOperation, ResourceType};
use millrace_model::{Offset, ProducerId};
use millrace_runtime::{collect_paced, pace};
use millrace_state::transactions::{Participant, Phase, Revocation, Transactor, WriteCounts};
use millrace_state::{Error, Operation};

use super::access::{Access, Names, Need};
use super::handles::{Describe, TopicHandle};
use super::request::{Request, retain_paced};
use super::scope::Scope;
use super::transactions::TransactionProtocol;
use crate::services::transactions::{
    CoordinatorRequest, FindTransactionalId, ListedId, TransactionStatus,
};

/// In one answer about a topic.
const TOPIC_TRANSACTIONS_MAX: usize = 256;

/// An id or a partition in a list, and its encoding.
const LISTED_BYTES: usize = 192;
/// A page of ids from one lane.
const PAGE_BYTES: usize = 256 << 10;

/// A transactional id and its latest transaction.
#[derive(Clone, Debug)]
pub struct TransactionInfo {
    pub who: Transactor,
    pub phase: Phase,
    /// Why it was aborted, unless its producer did that.
    pub revocation: Option<Revocation>,
    pub timeout_ms: i64,
    /// Since 1970. `None` unless it is open or ending.
    pub started_ms: Option<i64>,
    pub write_counts: WriteCounts,
    /// With those that the lists below leave out.
    pub participant_count: usize,
    pub partitions: Vec<TransactionPartition>,
    pub groups: Vec<Arc<str>>,
}

/// A partition that a transaction has joined.
#[derive(Clone, Debug)]
pub struct TransactionPartition {
    pub topic: TopicHandle<Describe>,
    pub partition: u32,
    /// Readers of committed records stop here. `None` if it has written nothing, or was not asked.
    pub first_offset: Option<Offset>,
}

fn is_visible(scope: &Scope, id: &str) -> bool {
    scope.may_on(ResourceType::TransactionalId, id, AclOperation::Describe)
}

async fn abort(scope: &Scope, id: &str) -> Result<TransactionStatus, Error> {
    let service = &scope.services().transactions;
    let aborted = service.transact(id, CoordinatorRequest::Abort).await;
    scope.audit_change("transaction.abort", id, "", &aborted);
    aborted
}

/// Without partitions and groups.
fn summarize(status: &TransactionStatus) -> TransactionInfo {
    let is_unfinished = matches!(status.phase, Phase::Open | Phase::Ending(_));
    TransactionInfo {
        who: status.who().clone(),
        phase: status.phase,
        revocation: status.revocation,
        timeout_ms: status.timeout_ms,
        started_ms: is_unfinished.then_some(status.started_ms),
        write_counts: status.write_counts,
        participant_count: status.participant_count,
        partitions: Vec::new(),
        groups: Vec::new(),
    }
}

async fn describe(
    scope: &Scope,
    status: &TransactionStatus,
    with_first_offsets: bool,
) -> TransactionInfo {
    let open = match with_first_offsets {
        true => scope.services().transactions.partitions_of(status).await,
        false => Vec::new(),
    };
    let first_offsets: BTreeMap<_, _> =
        collect_paced(open.iter().map(|it| (it.partition, it.first_offset))).await;
    scope
        .reserve_cost(status.participants.len() * LISTED_BYTES)
        .await;
    let (catalog, mut info) = (scope.router.catalog(), summarize(status));
    for participant in &status.participants {
        pace().await;
        match participant {
            Participant::Partition {
                topic, number, id, ..
            } => {
                let topic = catalog
                    .topic_by_id(*topic)
                    .filter(|topic| scope.may_describe(topic));
                info.partitions
                    .extend(topic.map(|topic| TransactionPartition {
                        topic: TopicHandle::authorized(scope, topic.clone()),
                        partition: *number,
                        first_offset: first_offsets.get(id).copied().flatten(),
                    }));
            }
            Participant::Group { name, .. }
                if scope.may_on(ResourceType::Group, name, AclOperation::Describe) =>
            {
                info.groups.push(name.clone());
            }
            Participant::Group { .. } | Participant::Lane(_) => {}
        }
    }
    info
}

/// Describes one transactional id.
pub struct DescribeTransaction<'a> {
    pub id: &'a str,
    /// The asker's, which need not be the producer's.
    pub protocol: TransactionProtocol,
    /// Whether to ask the partitions where its records begin.
    pub with_first_offsets: bool,
}

impl Request for DescribeTransaction<'_> {
    const ACCESS: Access = Access::needs(&[Need::transactional_id(AclOperation::Describe)]);
    type Reply = TransactionInfo;
    type Error = Error;

    fn names(&self) -> Names<'_> {
        Names::transactional_id(self.id)
    }

    async fn run(self, scope: &Rc<Scope>) -> Result<TransactionInfo, Error> {
        let status = (self
            .protocol
            .send(scope, self.id, CoordinatorRequest::Describe))
        .await?;
        Ok(describe(scope, &status, self.with_first_offsets).await)
    }
}

/// Aborts an id's open transaction, and describes it.
pub struct AbortTransaction<'a> {
    pub id: &'a str,
}

impl Request for AbortTransaction<'_> {
    const ACCESS: Access = Access::needs(&[Need::cluster(AclOperation::Alter)]);
    type Reply = TransactionInfo;
    type Error = Error;

    async fn run(self, scope: &Rc<Scope>) -> Result<TransactionInfo, Error> {
        let status = abort(scope, self.id).await?;
        Ok(describe(scope, &status, true).await)
    }
}

/// Aborts the whole of a producer's transaction, if that is open on a partition's lane. The topic's
/// policy must let the caller write.
pub struct AbortTransactionAt<'a> {
    pub topic: &'a str,
    pub partition: i64,
    pub producer: ProducerId,
    pub epoch: i16,
}

impl Request for AbortTransactionAt<'_> {
    const ACCESS: Access = Access::needs(&[Need::cluster(AclOperation::Alter)]);
    type Reply = ();
    type Error = Error;

    async fn run(self, scope: &Rc<Scope>) -> Result<(), Error> {
        let Self {
            producer, epoch, ..
        } = self;
        let topic = scope.router.catalog().topic(self.topic)?.clone();
        scope.authorize_by_policy(&topic, Operation::Write)?;
        let (lane, call) = (
            topic.partition(self.partition)?.lane,
            FindTransactionalId { producer, epoch },
        );
        if let Some(id) = scope.router.send(lane, call, scope.routing).await? {
            abort(scope, &id).await?;
        }
        Ok(())
    }
}

/// Lists the cluster's first ids after `after`, in order, without their partitions and groups. The
/// reply is empty once there are no more.
pub struct ListTransactions<'a> {
    pub after: &'a str,
    pub only_unfinished: bool,
}

impl Request for ListTransactions<'_> {
    const ACCESS: Access = Access::needs(&[Need::some_transactional_id(AclOperation::Describe)]);
    type Reply = Vec<TransactionInfo>;
    type Error = Error;

    fn cost(&self, scope: &Scope) -> usize {
        scope.router.catalog().lanes().count() * PAGE_BYTES
    }

    async fn run(self, scope: &Rc<Scope>) -> Result<Vec<TransactionInfo>, Error> {
        let (service, mut after) = (&scope.services().transactions, Arc::from(self.after));
        loop {
            let page = service.list(&after, self.only_unfinished).await?;
            let visible = page.iter().filter(|it| is_visible(scope, &it.who().id));
            let visible = Vec::from_iter(visible.map(summarize));
            match page.last() {
                Some(last) if visible.is_empty() => after = last.who().id.clone(),
                _ => return Ok(visible),
            }
            pace().await;
        }
    }
}

/// As [`ListTransactions`], for those that are open in a topic, each with its partitions there.
pub struct ListTopicTransactions<'a> {
    pub topic: &'a TopicHandle<Describe>,
    pub after: &'a str,
}

impl Request for ListTopicTransactions<'_> {
    const ACCESS: Access = Access::needs(&[Need::some_transactional_id(AclOperation::Describe)]);
    type Reply = Vec<TransactionInfo>;
    type Error = Error;

    fn cost(&self, _: &Scope) -> usize {
        self.topic.partitions.len() * LISTED_BYTES + PAGE_BYTES
    }

    async fn run(self, scope: &Rc<Scope>) -> Result<Vec<TransactionInfo>, Error> {
        let (service, topic) = (&scope.services().transactions, self.topic);
        let numbers: BTreeMap<_, _> =
            collect_paced(topic.partitions.iter().map(|place| place.id).zip(0..)).await;
        let mut by_id: BTreeMap<Arc<str>, Vec<TransactionPartition>> = BTreeMap::new();
        for open in service.open_in_topic(topic).await? {
            pace().await;
            if let Some(&partition) = numbers
                .get(&open.partition)
                .filter(|_| *open.id > *self.after && is_visible(scope, &open.id))
            {
                by_id
                    .entry(open.id)
                    .or_default()
                    .push(TransactionPartition {
                        topic: topic.clone(),
                        partition,
                        first_offset: open.first_offset,
                    });
            }
        }
        let mut found = Vec::new();
        for (id, mut partitions) in by_id.into_iter().take(TOPIC_TRANSACTIONS_MAX) {
            pace().await;
            partitions.sort_by_key(|it| it.partition);
            match service.transact(&id, CoordinatorRequest::Describe).await {
                Ok(status) => found.push(TransactionInfo {
                    partitions,
                    ..summarize(&status)
                }),
                // Its coordinator does not know it, so its lane will soon abort it.
                Err(Error::Transaction(_)) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(found)
    }
}

/// Lists the ids that this node coordinates, for clients that ask every node. The reply has a result
/// for each lane: [`Error::NotLeader`] if that has no known leader yet.
pub struct ListLocalTransactions;

impl Request for ListLocalTransactions {
    const ACCESS: Access = Access::LOGIN;
    type Reply = Vec<Result<Vec<ListedId>, Error>>;
    type Error = Error;

    fn cost(&self, scope: &Scope) -> usize {
        2 * scope.router.options.transactions_max * LISTED_BYTES
    }

    async fn run(self, scope: &Rc<Scope>) -> Result<Self::Reply, Error> {
        let mut lanes = scope.services().transactions.list_local().await;
        for ids in lanes.iter_mut().flatten() {
            retain_paced(ids, |listed| is_visible(scope, &listed.id)).await;
        }
        Ok(lanes)
    }
}
