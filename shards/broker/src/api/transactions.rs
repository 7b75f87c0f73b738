//! The requests of a transactional producer. Its records go in a [`Publish`](super::Publish).

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use millrace_model::ProducerId;
use millrace_model::acl::{AclOperation, ResourceType};
use millrace_state::Error;
use millrace_state::kafka_groups::Refusal;
use millrace_state::offsets::check_group_name;
use millrace_state::transactions::{Decision, Init, Participant, Phase, Transactor, WriteCounts};

use super::access::{Access, Names, Need};
use super::groups::{NewOffsets, hide_subscription, note_closed_topic};
use super::handles::{TopicHandle, Write};
use super::request::Request;
use super::scope::Scope;
use crate::routing::{LaneCall, Routing};
use crate::services::groups::AuthorizeMember;
use crate::services::transactions::{CoordinatorRequest, GroupMember, TransactionStatus};

/// The first protocol in which a producer belongs to the user who began it.
const OWNER_PROTOCOL: u16 = 3;

/// Whose rules a transaction's requests follow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransactionProtocol {
    /// Each transaction has an epoch of its own, so any node can pass its requests on.
    Wire,
    /// One epoch has many transactions, so a late copy of a request could be taken for the next
    /// transaction's. Its requests are never passed on while the client follows redirects.
    Kafka,
}

impl TransactionProtocol {
    pub(super) fn routing(self, scope: &Scope) -> Routing {
        match self {
            Self::Wire => Routing::Forward,
            Self::Kafka => scope.routing,
        }
    }

    pub(super) async fn send(
        self,
        scope: &Scope,
        id: &str,
        request: CoordinatorRequest,
    ) -> Result<TransactionStatus, Error> {
        let service = &scope.services().transactions;
        service.send(id, request, self.routing(scope)).await
    }
}

/// A Kafka producer that has no transactional id.
#[derive(Clone, Copy, Debug)]
pub struct ProducerEpoch {
    pub id: ProducerId,
    pub epoch: i16,
}

/// Gives an idempotent producer its next epoch, or a new id.
pub struct InitProducer {
    /// Negative if it has none.
    pub current: ProducerEpoch,
}

impl Request for InitProducer {
    const ACCESS: Access = Access::LOGIN;
    type Reply = ProducerEpoch;
    type Error = Error;

    /// Ids are 62 random bits, so that no node or restart needs to remember which were given out.
    async fn run(self, scope: &Rc<Scope>) -> Result<ProducerEpoch, Error> {
        if !scope
            .rights()
            .on_some(ResourceType::Topic)
            .has(AclOperation::Write)
        {
            scope.admit_to_some(
                &[Need::cluster(AclOperation::IdempotentWrite)],
                Names::default,
            )?;
        }
        let (id, epoch) = match (self.current.id, self.current.epoch) {
            (id @ ProducerId(0..), epoch @ 0..) if epoch < i16::MAX => (id, epoch + 1),
            _ => (ProducerId::from_random(scope.router.host.random()), 0),
        };
        Ok(ProducerEpoch { id, epoch })
    }
}

/// Starts a new epoch of a transactional id. That fences its last producer, and ends that
/// producer's transaction. Only the caller's user can act as the new one.
pub struct InitTransactions<'a> {
    pub id: &'a str,
    pub init: Init,
    /// Whether to begin a transaction too.
    pub begins: bool,
    pub protocol: TransactionProtocol,
}

impl Request for InitTransactions<'_> {
    const ACCESS: Access = Access::needs(&[Need::transactional_id(AclOperation::Write)]);
    type Reply = Transactor;
    type Error = Error;

    fn names(&self) -> Names<'_> {
        Names::transactional_id(self.id)
    }

    async fn run(self, scope: &Rc<Scope>) -> Result<Transactor, Error> {
        let Self {
            id,
            init,
            begins,
            protocol,
        } = self;
        let has_owners = scope.router.context.protocol.get() >= OWNER_PROTOCOL;
        let request = match scope.principal().name.filter(|_| has_owners) {
            Some(user) => CoordinatorRequest::InitFor { init, begins, user },
            None => CoordinatorRequest::Init { init, begins },
        };
        let status = protocol.send(scope, id, request);
        Ok(status.await?.enlistment.who)
    }
}

/// Begins a Wire v2 transaction. A Kafka transaction begins with the first thing added to it.
pub struct BeginTransaction<'a> {
    pub who: &'a Transactor,
}

impl Request for BeginTransaction<'_> {
    const ACCESS: Access = Access::needs(&[Need::transactional_id(AclOperation::Write)]);
    type Reply = Transactor;
    type Error = Error;

    fn names(&self) -> Names<'_> {
        Names::transactional_id(&self.who.id)
    }

    async fn run(self, scope: &Rc<Scope>) -> Result<Transactor, Error> {
        scope.authorize_producer(self.who)?;
        let request = CoordinatorRequest::Begin(self.who.clone());
        let status = TransactionProtocol::Wire.send(scope, &self.who.id, request);
        Ok(status.await?.enlistment.who)
    }
}

/// Fails unless a Wire v2 transaction is open, and says why. A participant that refuses a write knows
/// only that it has no such transaction.
pub struct CheckTransaction<'a> {
    pub who: &'a Transactor,
}

impl Request for CheckTransaction<'_> {
    const ACCESS: Access = Access::needs(&[Need::transactional_id(AclOperation::Write)]);
    type Reply = ();
    type Error = Error;

    fn names(&self) -> Names<'_> {
        Names::transactional_id(&self.who.id)
    }

    async fn run(self, scope: &Rc<Scope>) -> Result<(), Error> {
        scope.authorize_producer(self.who)?;
        let request = CoordinatorRequest::Check(self.who.clone());
        let status = TransactionProtocol::Wire.send(scope, &self.who.id, request);
        status.await.map(drop)
    }
}

async fn add_to_kafka_transaction(
    scope: &Scope,
    who: Transactor,
    added: Vec<Participant>,
) -> Result<(), Error> {
    scope.authorize_producer(&who)?;
    let (id, request) = (who.id.clone(), CoordinatorRequest::KafkaAdd(who, added));
    let status = TransactionProtocol::Kafka.send(scope, &id, request);
    status.await.map(drop)
}

/// Adds partitions to a Kafka transaction, before it writes to them.
pub struct AddPartitionsToTransaction {
    who: Transactor,
    partitions: Vec<Participant>,
}

impl AddPartitionsToTransaction {
    /// Of no partitions yet.
    pub fn new(who: Transactor) -> Self {
        Self {
            who,
            partitions: Vec::new(),
        }
    }

    pub fn add(&mut self, topic: &TopicHandle<Write>, partition: i64) -> Result<(), Error> {
        self.partitions
            .push(Participant::partition(topic, partition)?);
        Ok(())
    }
}

impl Request for AddPartitionsToTransaction {
    const ACCESS: Access = Access::needs(&[
        Need::transactional_id(AclOperation::Write),
        Need::some_topic(AclOperation::Write),
    ]);
    type Reply = ();
    type Error = Error;

    fn names(&self) -> Names<'_> {
        Names::transactional_id(&self.who.id)
    }

    async fn run(self, scope: &Rc<Scope>) -> Result<(), Error> {
        add_to_kafka_transaction(scope, self.who, self.partitions).await
    }
}

/// Adds a group to a Kafka transaction, before [`StageOffsets`].
pub struct AddGroupToTransaction<'a> {
    pub who: Transactor,
    pub group: &'a str,
}

impl Request for AddGroupToTransaction<'_> {
    const ACCESS: Access = Access::needs(&[
        Need::transactional_id(AclOperation::Write),
        Need::group(AclOperation::Read),
    ]);
    type Reply = ();
    type Error = Error;

    fn names(&self) -> Names<'_> {
        Names::transactional_id(&self.who.id).and_group(self.group)
    }

    async fn run(self, scope: &Rc<Scope>) -> Result<(), Error> {
        check_group_name(self.group)?;
        let lane = scope.services().transactions.coordinator_lane(self.group)?;
        let name = self.group.into();
        add_to_kafka_transaction(scope, self.who, vec![Participant::Group { name, lane }]).await
    }
}

/// Gives a transaction offsets of a group, which are committed with it: all of them, or none. Only
/// a Kafka member can get a [`Refusal`].
pub struct StageOffsets<'a> {
    pub who: Transactor,
    pub group: &'a str,
    pub member: GroupMember,
    /// None of them may delete a commit.
    pub offsets: NewOffsets,
}

impl Request for StageOffsets<'_> {
    const ACCESS: Access = Access::needs(&[
        Need::transactional_id(AclOperation::Write),
        Need::group(AclOperation::Read),
        Need::some_topic(AclOperation::Read),
    ]);
    type Reply = Result<(), Refusal>;
    type Error = Error;

    fn names(&self) -> Names<'_> {
        Names::transactional_id(&self.who.id).and_group(self.group)
    }

    async fn run(self, scope: &Rc<Scope>) -> Result<Self::Reply, Error> {
        let Self {
            who,
            group,
            member,
            offsets,
        } = self;
        scope.authorize_producer(&who)?;
        let (group, NewOffsets { commits, cleared }) = (Arc::<str>::from(group), offsets);
        assert!(
            cleared.is_empty(),
            "an adapter refuses to delete a commit in a transaction"
        );
        let protocol = match member {
            GroupMember::Wire(_) => TransactionProtocol::Wire,
            GroupMember::Kafka(_) => TransactionProtocol::Kafka,
        };
        // The call that stages a Wire v2 member's offsets has a released form, which names no user.
        let catalog = scope.router.catalog();
        if matches!(member, GroupMember::Wire(_))
            && catalog.cluster().protocol() >= AuthorizeMember::OP.protocol()
        {
            let call = AuthorizeMember {
                group: String::from(&*group),
                user: scope.subject()?,
            };
            let authorized = scope.router.ask(catalog.coordinator(&group), call).await;
            authorized.inspect_err(|error| note_closed_topic(scope, error))?;
        }
        let service = &scope.services().transactions;
        let staged = service.stage_offsets(
            who,
            group,
            member,
            commits,
            scope.principal().name,
            protocol.routing(scope),
        );
        match staged.await {
            Err(error) => Err(hide_subscription(scope, error).await),
            staged => staged,
        }
    }
}

/// Commits or aborts a transaction. It is answered once every participant has the decision.
pub struct EndTransaction<'a> {
    pub who: &'a Transactor,
    pub decision: Decision,
    /// For a Kafka producer, when its connection began. A request from an older connection than the
    /// last one's is refused.
    pub kafka_connected_at: Option<Duration>,
}

/// A transaction that has ended.
#[derive(Clone, Copy, Debug)]
pub struct EndedTransaction {
    pub phase: Phase,
    pub write_counts: WriteCounts,
}

impl Request for EndTransaction<'_> {
    const ACCESS: Access = Access::needs(&[Need::transactional_id(AclOperation::Write)]);
    type Reply = EndedTransaction;
    type Error = Error;

    fn names(&self) -> Names<'_> {
        Names::transactional_id(&self.who.id)
    }

    async fn run(self, scope: &Rc<Scope>) -> Result<EndedTransaction, Error> {
        scope.authorize_producer(self.who)?;
        let (who, decision) = (self.who.clone(), self.decision);
        let (protocol, request) = match self.kafka_connected_at {
            None => (
                TransactionProtocol::Wire,
                CoordinatorRequest::End(who, decision),
            ),
            Some(connected_at) => (
                TransactionProtocol::Kafka,
                CoordinatorRequest::KafkaEnd {
                    who,
                    decision,
                    connected_at,
                },
            ),
        };
        let TransactionStatus {
            phase,
            write_counts,
            ..
        } = protocol.send(scope, &self.who.id, request).await?;
        Ok(EndedTransaction {
            phase,
            write_counts,
        })
    }
}
