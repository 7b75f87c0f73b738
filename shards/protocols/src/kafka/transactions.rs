//! The requests of a transactional producer, and the admin requests about transactions.

use std::collections::{BTreeMap, BTreeSet};

use kafka_protocol::messages::add_partitions_to_txn_response::{
    AddPartitionsToTxnPartitionResult, AddPartitionsToTxnTopicResult,
};
use kafka_protocol::messages::txn_offset_commit_request::TxnOffsetCommitRequestPartition;
use kafka_protocol::messages::txn_offset_commit_response::{
    TxnOffsetCommitResponsePartition, TxnOffsetCommitResponseTopic,
};
use kafka_protocol::messages::write_txn_markers_response::{
    WritableTxnMarkerPartitionResult, WritableTxnMarkerResult, WritableTxnMarkerTopicResult,
};
use kafka_protocol::messages::{
    AddOffsetsToTxnRequest, AddOffsetsToTxnResponse, AddPartitionsToTxnRequest,
    AddPartitionsToTxnResponse, DescribeTransactionsRequest, DescribeTransactionsResponse,
    EndTxnRequest, EndTxnResponse, InitProducerIdRequest, InitProducerIdResponse,
    ListTransactionsRequest, ListTransactionsResponse, ProducerId, TxnOffsetCommitRequest,
    TxnOffsetCommitResponse, WriteTxnMarkersRequest, WriteTxnMarkersResponse,
    describe_transactions_response as described, list_transactions_response as listed,
};
use millrace_broker::lane::Lane;
use millrace_broker::services::transactions::{Request, kafka_epoch};
use millrace_state::kafka_groups::Refusal as GroupRefusal;
use millrace_state::offsets::{Commit, METADATA_BYTES_MAX, check_group_name};
use millrace_state::transactions::{Decision, Init, Participant, Phase, Transactor, TxnError};
use millrace_state::{Catalog, Error, GroupError, GroupProtocol, Operation};
use millrace_wire::kafka::key;

use super::errors::{self, Code, verdict_code};
use super::group_admin::on_own_lanes;
use super::groups::caller;
use super::{Call, text};
use crate::connection::Reply;

/// The states that Kafka has and we never reach.
const OTHER_STATES: [&str; 2] = ["Dead", "PrepareEpochFence"];
const PHASES: [(Phase, &str); 6] = [
    (Phase::Ready, "Empty"),
    (Phase::Open, "Ongoing"),
    (Phase::Ending(Decision::Commit), "PrepareCommit"),
    (Phase::Ending(Decision::Abort), "PrepareAbort"),
    (Phase::Ended(Decision::Commit), "CompleteCommit"),
    (Phase::Ended(Decision::Abort), "CompleteAbort"),
];

fn state(phase: Phase) -> &'static str {
    let found = PHASES.iter().find(|(known, _)| *known == phase);
    found.map_or("Unknown", |(_, name)| name)
}

/// As a partition or a group says it. Only a coordinator uses `PRODUCER_FENCED`.
pub(super) fn classify(error: &TxnError) -> Code {
    match error {
        TxnError::InvalidId => Code::InvalidRequest,
        TxnError::InvalidTimeout => Code::InvalidTransactionTimeout,
        TxnError::NotFound | TxnError::UnknownProducer => Code::InvalidProducerIdMapping,
        TxnError::Fenced { .. } | TxnError::Revoked => Code::InvalidProducerEpoch,
        TxnError::LateEnd => Code::NotCoordinator,
        TxnError::Concurrent => Code::ConcurrentTransactions,
        TxnError::UnstableOffsets => Code::UnstableOffsetCommit,
        TxnError::NotOpen
        | TxnError::NotEnlisted
        | TxnError::EpochUsed { .. }
        | TxnError::Aborted
        | TxnError::Committed
        | TxnError::Committing
        | TxnError::MixedOffsets => Code::InvalidTxnState,
    }
}

/// Whatever ails a lane, the producer is told to look for its coordinator again, which all retry.
fn code<T>(call: &Call, result: &Result<T, Error>) -> i16 {
    let Err(error) = result else { return 0 };
    let knows_fenced = call.version
        >= if call.api.key == key::INIT_PRODUCER_ID {
            4
        } else {
            2
        };
    let code = match error {
        Error::Transaction(TxnError::Fenced { .. } | TxnError::Revoked) if knows_fenced => {
            Code::ProducerFenced
        }
        Error::Transaction(_) | Error::Group(_) | Error::LimitExceeded { .. } => {
            return call.failed(error.clone()).code.code();
        }
        Error::NotLeader { .. } => Code::NotCoordinator,
        _ => Code::CoordinatorNotAvailable,
    };
    call.failed(code).code.code()
}

fn transactor(id: &str, ProducerId(producer): ProducerId, epoch: i16) -> Transactor {
    Transactor {
        id: id.into(),
        producer,
        epoch: epoch.into(),
    }
}

pub(super) async fn init(
    call: &Call,
    id: &str,
    request: &InitProducerIdRequest,
) -> InitProducerIdResponse {
    let (ProducerId(producer), epoch) = (request.producer_id, request.producer_epoch);
    let init = Init {
        timeout_ms: request.transaction_timeout_ms.into(),
        held: (producer >= 0).then_some((producer, epoch.into())),
        epoch_max: i64::from(i16::MAX) - 1,
    };
    let result = (call.shard().transact_here(id, Request::Init(init, false))).await;
    let who = result.as_ref().map(|status| status.who());
    InitProducerIdResponse::default()
        .with_error_code(code(call, &result))
        .with_producer_id(ProducerId(who.map_or(-1, |who| who.producer)))
        .with_producer_epoch(who.map_or(-1, |who| kafka_epoch(who.epoch)))
}

async fn add(call: &Call, who: Transactor, added: Vec<Participant>) -> i16 {
    let (id, request) = (who.id.clone(), Request::KafkaAdd(who, added));
    code(call, &call.shard().transact_here(&id, request).await)
}

pub(super) async fn add_partitions(
    call: Call,
    request: AddPartitionsToTxnRequest,
) -> AddPartitionsToTxnResponse {
    let catalog = call.shard().catalog();
    let (mut added, mut topics, mut is_whole) = (Vec::new(), Vec::new(), true);
    for asked in request.v3_and_below_topics {
        let mut partitions = Vec::new();
        for number in asked.partitions {
            let found = call
                .topic(&catalog, &asked.name, Operation::Write)
                .and_then(|topic| Participant::partition(topic, number.into()));
            let code = match found.map(|participant| added.push(participant)) {
                Ok(()) => 0,
                // The topic may be newer than this node's catalog, and that code is retried.
                Err(Error::NotReady) => Code::UnknownTopicOrPartition.code(),
                Err(error) => call.failed(error).code.code(),
            };
            is_whole &= code == 0;
            let partition = AddPartitionsToTxnPartitionResult::default();
            partitions
                .push((partition.with_partition_index(number)).with_partition_error_code(code));
        }
        let topic = AddPartitionsToTxnTopicResult::default().with_name(asked.name);
        topics.push(topic.with_results_by_partition(partitions));
    }
    let who = transactor(
        &request.v3_and_below_transactional_id,
        request.v3_and_below_producer_id,
        request.v3_and_below_producer_epoch,
    );
    let code = match is_whole {
        true => add(&call, who, added).await,
        false => Code::OperationNotAttempted.code(),
    };
    let partitions = topics
        .iter_mut()
        .flat_map(|it| &mut it.results_by_partition);
    for partition in partitions.filter(|it| it.partition_error_code == 0) {
        partition.partition_error_code = code;
    }
    AddPartitionsToTxnResponse::default().with_results_by_topic_v3_and_below(topics)
}

pub(super) async fn add_offsets(
    call: Call,
    request: AddOffsetsToTxnRequest,
) -> AddOffsetsToTxnResponse {
    let (name, id) = (request.group_id.as_str(), &request.transactional_id);
    let who = transactor(id, request.producer_id, request.producer_epoch);
    let code = match check_group_name(name).and_then(|()| call.shard().transaction_lane(name)) {
        Ok(lane) => {
            let name = name.into();
            add(&call, who, vec![Participant::Group { name, lane }]).await
        }
        refused => code(&call, &refused),
    };
    AddOffsetsToTxnResponse::default().with_error_code(code)
}

pub(super) async fn end(call: Call, request: EndTxnRequest) -> Reply {
    let id = &request.transactional_id;
    let who = transactor(id, request.producer_id, request.producer_epoch);
    let decision = match request.committed {
        true => Decision::Commit,
        false => Decision::Abort,
    };
    let ended = (call.shard()).transact_here(id, Request::KafkaEnd(who, decision, call.connected));
    match ended.await {
        // If the producer is still there after all, it asks again on a new connection.
        Err(error @ Error::Transaction(TxnError::LateEnd)) => call.close(&error.to_string()),
        ended => call.reply(&EndTxnResponse::default().with_error_code(code(&call, &ended))),
    }
}

fn read_commit(
    call: &Call,
    catalog: &Catalog,
    topic: &str,
    asked: &TxnOffsetCommitRequestPartition,
) -> Result<Commit, i16> {
    let refuse = |error| errors::group_code(&error);
    let topic = call
        .topic(catalog, topic, Operation::Read)
        .map_err(refuse)?;
    let offset = u64::try_from(asked.committed_offset);
    let offset = offset.map_err(|_| Code::OffsetOutOfRange.code())?;
    let metadata = asked.committed_metadata.as_deref().unwrap_or_default();
    if metadata.len() > METADATA_BYTES_MAX {
        return Err(refuse(GroupError::MetadataTooLarge.into()));
    }
    Ok(Commit {
        leader_epoch: asked.committed_leader_epoch.max(-1),
        metadata: metadata.into(),
        ..Commit::new(topic, asked.partition_index.into(), offset).map_err(refuse)?
    })
}

pub(super) async fn commit_offsets(
    call: Call,
    request: TxnOffsetCommitRequest,
) -> TxnOffsetCommitResponse {
    let (catalog, mut commits, mut topics) = (call.shard().catalog(), Vec::new(), Vec::new());
    for topic in request.topics {
        let read = |asked: &TxnOffsetCommitRequestPartition| {
            let read = read_commit(&call, &catalog, &topic.name, asked).map(|it| commits.push(it));
            TxnOffsetCommitResponsePartition::default()
                .with_partition_index(asked.partition_index)
                .with_error_code(read.err().unwrap_or(0))
        };
        let partitions = topic.partitions.iter().map(read).collect();
        let response = TxnOffsetCommitResponseTopic::default().with_name(topic.name);
        topics.push(response.with_partitions(partitions));
    }
    let id = &request.transactional_id;
    let who = transactor(id, request.producer_id, request.producer_epoch);
    let (member, generation) = (&request.member_id, request.generation_id);
    let caller = caller(member, &request.group_instance_id, generation);
    let verdict = call
        .shard()
        .on_group(&request.group_id, move |lane, group| {
            check_group_name(group)?;
            let verdict = match lane.check_protocol(group, GroupProtocol::Kafka) {
                Err(_) => Err(GroupRefusal::UnknownMember),
                // Older producers cannot name a member, and rely on their epoch alone.
                Ok(()) if generation < 0 && caller.member.is_empty() => Ok(()),
                Ok(()) => match lane.check_kafka_commit(group, &caller) {
                    Err(GroupRefusal::Rebalancing) => Ok(()),
                    verdict => verdict,
                },
            };
            if verdict.is_ok() {
                lane.stage_offsets(&who, group.into(), None, commits)?;
            }
            Ok(verdict)
        });
    let code = match verdict.await {
        Err(error @ Error::Transaction(_)) => call.failed(error).code.code(),
        verdict => verdict_code(&verdict),
    };
    let partitions = topics.iter_mut().flat_map(|topic| &mut topic.partitions);
    for partition in partitions.filter(|partition| partition.error_code == 0) {
        partition.error_code = code;
    }
    TxnOffsetCommitResponse::default().with_topics(topics)
}

/// Tools send this to abort a transaction that holds a partition back. All of it is aborted.
pub(super) async fn write_markers(
    call: Call,
    request: WriteTxnMarkersRequest,
) -> WriteTxnMarkersResponse {
    let mut markers = Vec::new();
    for marker in request.markers {
        let holder = (marker.producer_id.0, marker.producer_epoch);
        let mut topics = Vec::new();
        for topic in marker.topics {
            let mut partitions = Vec::new();
            for number in topic.partition_indexes {
                let code = match marker.transaction_result {
                    true => Code::InvalidRequest.code(),
                    false => {
                        call.outcome(abort(&call, holder, &topic.name, number).await)
                            .0
                    }
                };
                let partition = WritableTxnMarkerPartitionResult::default();
                partitions.push(partition.with_partition_index(number).with_error_code(code));
            }
            let result = WritableTxnMarkerTopicResult::default().with_name(topic.name);
            topics.push(result.with_partitions(partitions));
        }
        let result = WritableTxnMarkerResult::default().with_producer_id(marker.producer_id);
        markers.push(result.with_topics(topics));
    }
    WriteTxnMarkersResponse::default().with_markers(markers)
}

async fn abort(call: &Call, holder: (i64, i16), topic: &str, number: i32) -> Result<(), Error> {
    let (shard, (producer, epoch)) = (call.shard(), holder);
    let place = call
        .topic(&shard.catalog(), topic, Operation::Write)?
        .partition(number.into())?;
    let id = shard.on_lane(place.lane, move |lane, responder| {
        let state = lane.state();
        responder.send(match state.participants().get(producer) {
            Some(open) if kafka_epoch(open.epoch) != epoch => Err(TxnError::Revoked.into()),
            open => Ok(open.map(|open| open.id.clone())),
        });
    });
    match id.await? {
        Some(id) => shard.transact(&id, Request::Abort).await.map(drop),
        None => Ok(()),
    }
}

pub(super) async fn describe(
    call: Call,
    request: DescribeTransactionsRequest,
) -> DescribeTransactionsResponse {
    let mut states = Vec::new();
    for id in BTreeSet::from_iter(request.transactional_ids) {
        let found = call.shard().transact_here(&id, Request::Describe).await;
        let described = described::TransactionState::default().with_transactional_id(id);
        let status = match found {
            Ok(status) => status,
            Err(Error::Transaction(TxnError::NotFound)) => {
                states.push(described.with_error_code(Code::TransactionalIdNotFound.code()));
                continue;
            }
            refused => {
                states.push(described.with_error_code(code(&call, &refused)));
                continue;
            }
        };
        let (catalog, mut by_topic) = (call.shard().catalog(), BTreeMap::<_, Vec<i32>>::new());
        for participant in &status.participants {
            if let Participant::Partition { topic, number, .. } = participant
                && let Some(topic) = catalog.topic_by_id(*topic)
            {
                let numbers = by_topic.entry(topic.name.as_str()).or_default();
                numbers.push(*number as i32);
            }
        }
        let topics = by_topic.into_iter().map(|(name, numbers)| {
            let topic = described::TopicData::default().with_topic(text(name).into());
            topic.with_partitions(numbers)
        });
        let is_unfinished = matches!(status.phase, Phase::Open | Phase::Ending(_));
        states.push(
            described
                .with_transaction_state(text(state(status.phase)))
                .with_transaction_timeout_ms(status.timeout_ms as i32)
                .with_transaction_start_time_ms(if is_unfinished { status.started_ms } else { -1 })
                .with_producer_id(ProducerId(status.who().producer))
                .with_producer_epoch(kafka_epoch(status.who().epoch))
                .with_topics(topics.collect()),
        );
    }
    DescribeTransactionsResponse::default().with_transaction_states(states)
}

/// Those that this node coordinates: clients ask every node.
pub(super) async fn list(call: Call, request: ListTransactionsRequest) -> ListTransactionsResponse {
    let states = BTreeSet::from_iter(request.state_filters.iter().map(|state| state.as_str()));
    let producers = BTreeSet::from_iter(request.producer_id_filters.iter().map(|id| id.0));
    let (lists, error_code) = on_own_lanes(&call, Lane::listed_transactions).await;
    let found = (lists.into_iter().flatten())
        .filter(|(_, producer, _)| producers.is_empty() || producers.contains(producer))
        .filter(|(.., phase)| states.is_empty() || states.contains(state(*phase)))
        .map(|(id, producer, phase)| {
            listed::TransactionState::default()
                .with_transactional_id(text(&*id).into())
                .with_producer_id(ProducerId(producer))
                .with_transaction_state(text(state(phase)))
        });
    let is_known =
        |name: &str| OTHER_STATES.contains(&name) || PHASES.iter().any(|it| it.1 == name);
    let unknown = states.iter().filter(|name| !is_known(name));
    ListTransactionsResponse::default()
        .with_error_code(error_code)
        .with_unknown_state_filters(unknown.map(|name| text(*name)).collect())
        .with_transaction_states(found.collect())
}
