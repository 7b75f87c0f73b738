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
    self, AddOffsetsToTxnRequest, AddOffsetsToTxnResponse, AddPartitionsToTxnRequest,
    AddPartitionsToTxnResponse, DescribeTransactionsRequest, DescribeTransactionsResponse,
    EndTxnRequest, EndTxnResponse, InitProducerIdRequest, InitProducerIdResponse,
    ListTransactionsRequest, ListTransactionsResponse, TxnOffsetCommitRequest,
    TxnOffsetCommitResponse, WriteTxnMarkersRequest, WriteTxnMarkersResponse,
    describe_transactions_response as described, list_transactions_response as listed,
};
use millrace_broker::api::{
    AbortTransactionAt, AddGroupToTransaction, AddPartitionsToTransaction, DescribeTransaction,
    EndTransaction, GroupMember, InitProducer, InitTransactions, ListLocalTransactions, NewOffset,
    NewOffsets, ProducerEpoch, Read, StageOffsets, TopicHandle, TransactionProtocol, kafka_epoch,
};
use millrace_model::{Offset, ProducerId};
use millrace_runtime::{collect_paced, pace};
use millrace_state::Error;
use millrace_state::transactions::{Decision, Init, Phase, Transactor, TxnError};
use millrace_wire::kafka::key;

use super::call::Call;
use super::errors::{self, Code};
use super::groups::caller;
use super::listing::Listing;
use super::text::text;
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

/// On any failure of a lane, the producer is told to look for its coordinator again, which all retry.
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
        Error::Transaction(_)
        | Error::Group(_)
        | Error::Access(_)
        | Error::LimitExceeded { .. } => {
            return call.error_code(error.clone());
        }
        Error::NotLeader { .. } => Code::NotCoordinator,
        _ => Code::CoordinatorNotAvailable,
    };
    call.error_code(code)
}

fn transactor(id: &str, producer: messages::ProducerId, epoch: i16) -> Transactor {
    Transactor {
        id: id.into(),
        producer: ProducerId(producer.0),
        epoch: epoch.into(),
    }
}

pub(super) async fn init_producer_id(
    call: Call,
    request: InitProducerIdRequest,
) -> InitProducerIdResponse {
    let (id, epoch) = (ProducerId(request.producer_id.0), request.producer_epoch);
    let caller = &call.session.caller;
    let result = match &request.transactional_id {
        None => {
            let query = InitProducer {
                current: ProducerEpoch { id, epoch },
            };
            caller.send(query).await
        }
        Some(transactional_id) => {
            let init = Init {
                timeout_ms: request.transaction_timeout_ms.into(),
                current: (id.0 >= 0).then_some((id, epoch.into())),
                epoch_max: i64::from(i16::MAX) - 1,
            };
            let request = InitTransactions {
                id: transactional_id,
                init,
                begins: false,
                protocol: TransactionProtocol::Kafka,
            };
            (caller.send(request).await).map(|who| ProducerEpoch {
                id: who.producer,
                epoch: kafka_epoch(who.epoch),
            })
        }
    };
    let response = InitProducerIdResponse::default().with_error_code(code(&call, &result));
    let ProducerEpoch { id, epoch } = result.unwrap_or(ProducerEpoch {
        id: ProducerId(-1),
        epoch: -1,
    });
    response
        .with_producer_id(id.0.into())
        .with_producer_epoch(epoch)
}

pub(super) async fn add_partitions(
    call: Call,
    request: AddPartitionsToTxnRequest,
) -> AddPartitionsToTxnResponse {
    let who = transactor(
        &request.v3_and_below_transactional_id,
        request.v3_and_below_producer_id,
        request.v3_and_below_producer_epoch,
    );
    let (mut added, mut topics, mut is_whole) =
        (AddPartitionsToTransaction::new(who), Vec::new(), true);
    for asked in request.v3_and_below_topics {
        pace().await;
        let (topic, mut partitions) = (call.topic(&asked.name), Vec::new());
        for number in asked.partitions {
            pace().await;
            let topic = topic.as_ref().map_err(Error::clone);
            let code = match topic.and_then(|topic| added.add(topic, number.into())) {
                Ok(()) => 0,
                // The topic may be newer than this node's catalog, and that code is retried.
                Err(Error::NotReady) => Code::UnknownTopicOrPartition.code(),
                Err(Error::ReservedTopic { .. }) => call.error_code(Code::UnknownTopicOrPartition),
                Err(error) => call.error_code(error),
            };
            is_whole &= code == 0;
            let partition = AddPartitionsToTxnPartitionResult::default();
            partitions
                .push((partition.with_partition_index(number)).with_partition_error_code(code));
        }
        let topic = AddPartitionsToTxnTopicResult::default().with_name(asked.name);
        topics.push(topic.with_results_by_partition(partitions));
    }

    let code = match is_whole {
        true => code(&call, &call.send(added).await),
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
    let (group, id) = (request.group_id.as_str(), &request.transactional_id);
    let who = transactor(id, request.producer_id, request.producer_epoch);
    let added = call.send(AddGroupToTransaction { who, group }).await;
    AddOffsetsToTxnResponse::default().with_error_code(code(&call, &added))
}

pub(super) async fn end(call: Call, request: EndTxnRequest) -> Reply {
    let id = &request.transactional_id;
    let who = transactor(id, request.producer_id, request.producer_epoch);
    let decision = match request.committed {
        true => Decision::Commit,
        false => Decision::Abort,
    };
    let ended = call.send(EndTransaction {
        who: &who,
        decision,
        kafka_connected_at: Some(call.connected),
    });
    match ended.await {
        // If the producer is still there after all, it asks again on a new connection.
        Err(error @ Error::Transaction(TxnError::LateEnd)) => call.close(&error.to_string()),
        ended => call.reply(&EndTxnResponse::default().with_error_code(code(&call, &ended))),
    }
}

/// The error is the partition's code.
fn read_offset(
    offsets: &mut NewOffsets,
    topic: &Result<TopicHandle<Read>, Error>,
    asked: &TxnOffsetCommitRequestPartition,
) -> Result<(), i16> {
    let topic = topic.as_ref().map_err(errors::group_code)?;
    let offset =
        u64::try_from(asked.committed_offset).map_err(|_| Code::OffsetOutOfRange.code())?;
    let new = NewOffset {
        partition: asked.partition_index.into(),
        offset: Some(Offset(offset)),
        leader_epoch: asked.committed_leader_epoch,
        metadata: asked.committed_metadata.as_deref().unwrap_or_default(),
    };
    let added = offsets.add(topic, new);
    added.map(drop).map_err(|error| errors::group_code(&error))
}

pub(super) async fn commit_offsets(
    call: Call,
    request: TxnOffsetCommitRequest,
) -> TxnOffsetCommitResponse {
    let id = &request.transactional_id;
    let who = transactor(id, request.producer_id, request.producer_epoch);
    let member = caller(
        &request.member_id,
        &request.group_instance_id,
        request.generation_id,
    );
    let mut offsets = NewOffsets::default();
    let mut topics = Vec::new();
    for topic in request.topics {
        pace().await;
        let handle = call.topic(&topic.name);
        let read = |asked: &TxnOffsetCommitRequestPartition| {
            let read = read_offset(&mut offsets, &handle, asked);
            TxnOffsetCommitResponsePartition::default()
                .with_partition_index(asked.partition_index)
                .with_error_code(read.err().unwrap_or(0))
        };
        let partitions = collect_paced(topic.partitions.iter().map(read)).await;
        let response = TxnOffsetCommitResponseTopic::default().with_name(topic.name);
        topics.push(response.with_partitions(partitions));
    }
    let staged = StageOffsets {
        who,
        group: &request.group_id,
        member: GroupMember::Kafka(member),
        offsets,
    };
    let code = match call.send(staged).await {
        Err(error @ Error::Transaction(_)) => call.error_code(error),
        Err(error) => errors::group_code(&error),
        Ok(verdict) => verdict.err().map_or(0, |it| errors::refusal_code(&it)),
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
        pace().await;
        let mut topics = Vec::new();
        for topic in marker.topics {
            pace().await;
            let mut partitions = Vec::new();
            for number in topic.partition_indexes {
                pace().await;
                let code = match marker.transaction_result {
                    true => Code::InvalidRequest.code(),
                    false => {
                        let abort = AbortTransactionAt {
                            topic: &topic.name,
                            partition: number.into(),
                            producer: ProducerId(marker.producer_id.0),
                            epoch: marker.producer_epoch,
                        };
                        call.outcome(call.send(abort).await).0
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

pub(super) async fn describe(call: Call, request: DescribeTransactionsRequest) -> Reply {
    let mut states = Listing::new(&call);
    for id in collect_paced::<_, BTreeSet<_>>(request.transactional_ids).await {
        pace().await;
        let query = DescribeTransaction {
            id: &id,
            protocol: TransactionProtocol::Kafka,
            with_first_offsets: false,
        };
        let found = call.send(query).await;
        let described = described::TransactionState::default().with_transactional_id(id);
        let status = match found {
            Ok(status) => status,
            Err(Error::Transaction(TxnError::NotFound)) => {
                states
                    .push(described.with_error_code(Code::TransactionalIdNotFound.code()))
                    .await;
                continue;
            }
            refused => {
                states
                    .push(described.with_error_code(code(&call, &refused)))
                    .await;
                continue;
            }
        };
        let mut by_topic = BTreeMap::<_, Vec<i32>>::new();
        for joined in &status.partitions {
            pace().await;
            let numbers = by_topic.entry(joined.topic.name.as_str()).or_default();
            numbers.push(joined.partition as i32);
        }
        let topics = by_topic.into_iter().map(|(name, numbers)| {
            let topic = described::TopicData::default().with_topic(text(name).into());
            topic.with_partitions(numbers)
        });

        states
            .push(
                described
                    .with_transaction_state(text(state(status.phase)))
                    .with_transaction_timeout_ms(status.timeout_ms as i32)
                    .with_transaction_start_time_ms(status.started_ms.unwrap_or(-1))
                    .with_producer_id(status.who.producer.0.into())
                    .with_producer_epoch(kafka_epoch(status.who.epoch))
                    .with_topics(collect_paced(topics).await),
            )
            .await;
    }
    states.reply(DescribeTransactionsResponse::default(), |it| {
        &mut it.transaction_states
    })
}

/// Those that this node coordinates: clients ask every node.
pub(super) async fn list(call: Call, request: ListTransactionsRequest) -> ListTransactionsResponse {
    let states: BTreeSet<_> =
        collect_paced(request.state_filters.iter().map(|it| it.as_str())).await;
    let producers = request.producer_id_filters.iter();
    let producers: BTreeSet<_> = collect_paced(producers.map(|id| ProducerId(id.0))).await;
    let lanes = call.send(ListLocalTransactions).await;
    let lanes = lanes.unwrap_or_else(|error| vec![Err(error)]);
    let error_code = match lanes.iter().rev().find_map(|lane| lane.as_ref().err()) {
        None => 0,
        Some(Error::NotLeader { .. }) => Code::CoordinatorLoadInProgress.code(),
        Some(error) => errors::group_code(error),
    };
    let mut found = Vec::new();
    for it in lanes.into_iter().flatten().flatten() {
        if (producers.is_empty() || producers.contains(&it.producer))
            && (states.is_empty() || states.contains(state(it.phase)))
        {
            found.push(
                listed::TransactionState::default()
                    .with_transactional_id(text(&*it.id).into())
                    .with_producer_id(it.producer.0.into())
                    .with_transaction_state(text(state(it.phase))),
            );
        }
        pace().await;
    }
    let is_known =
        |name: &str| OTHER_STATES.contains(&name) || PHASES.iter().any(|it| it.1 == name);
    let unknown = states.iter().filter(|name| !is_known(name));
    ListTransactionsResponse::default()
        .with_error_code(error_code)
        .with_unknown_state_filters(collect_paced(unknown.map(|name| text(*name))).await)
        .with_transaction_states(found)
}
