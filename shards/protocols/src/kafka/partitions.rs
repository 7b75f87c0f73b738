//! Requests about partitions that carry no records: their offsets, sizes and producers.

use std::collections::BTreeSet;

use kafka_protocol::messages::delete_records_response::{
    DeleteRecordsPartitionResult, DeleteRecordsTopicResult,
};
use kafka_protocol::messages::describe_log_dirs_response::{
    DescribeLogDirsPartition, DescribeLogDirsResult, DescribeLogDirsTopic,
};
use kafka_protocol::messages::describe_producers_response::{
    PartitionResponse, ProducerState, TopicResponse,
};
use kafka_protocol::messages::list_offsets_response::{
    ListOffsetsPartitionResponse, ListOffsetsTopicResponse,
};
use kafka_protocol::messages::offset_for_leader_epoch_response::{
    EpochEndOffset, OffsetForLeaderTopicResult,
};
use kafka_protocol::messages::{
    DeleteRecordsRequest, DeleteRecordsResponse, DescribeLogDirsRequest, DescribeLogDirsResponse,
    DescribeProducersRequest, DescribeProducersResponse, ListOffsetsRequest, ListOffsetsResponse,
    OffsetForLeaderEpochRequest, OffsetForLeaderEpochResponse, TopicName,
};
use millrace_broker::api::{
    DeleteRecords, DeleteRecordsError, DescribeProducers, FindEpochEnds, FindOffsets,
    ListLocalSizes, OffsetQuery, PartitionHandle, ProducerInfo, Read, TopicHandle,
};
use millrace_model::Offset;
use millrace_runtime::{collect_paced, pace};
use millrace_state::Error;

use super::call::Call;
use super::errors::{self, Code, Refusal};
use super::listing::Listing;
use super::text::text;
use crate::connection::Reply;

/// The timestamps by which ListOffsets names an offset.
mod time {
    pub const LATEST: i64 = -1;
    pub const EARLIEST: i64 = -2;
    pub const GREATEST: i64 = -3;
    pub const EARLIEST_LOCAL: i64 = -4;
}

/// Looks up the partitions of a request. It keeps only the codes of those that fail, since messages
/// would repeat a topic's name for each of its partitions.
struct Lookup<Q> {
    queries: Vec<(PartitionHandle, Q)>,
    results: Vec<Result<(), Code>>,
}

/// One partition of a request.
struct Asked<Q> {
    partition: i32,
    /// The leader epoch that the client believes in.
    current_epoch: i32,
    query: Q,
}

impl<Q> Lookup<Q> {
    async fn new<'a, P: Iterator<Item = Asked<Q>>>(
        call: &Call,
        topics: impl Iterator<Item = (&'a TopicName, P)>,
    ) -> Self {
        let (brokers, mut queries, mut results) = (call.brokers(), Vec::new(), Vec::new());
        for (name, partitions) in topics {
            let topic = call.topic(name).map_err(code_of);
            let mut look_up = |asked: Asked<Q>| {
                let topic = topic.as_ref().map_err(|code| *code)?;
                let partition =
                    PartitionHandle::new(topic, asked.partition.into()).map_err(code_of)?;
                brokers.check_epoch(partition.place(), asked.current_epoch)?;
                queries.push((partition, asked.query));
                Ok(())
            };
            for asked in partitions {
                results.push(look_up(asked));
                pace().await;
            }
            pace().await;
        }
        Self { queries, results }
    }
}

/// Gives each partition that was looked up its code, or else the next of `answers`.
fn merge<T>(
    results: Vec<Result<(), Code>>,
    answers: Result<Vec<Result<T, Error>>, Error>,
) -> impl Iterator<Item = Result<T, Code>> {
    let mut answers = answers.map(Vec::into_iter).map_err(code_of);
    results.into_iter().map(move |result| {
        result?;
        let answer = answers.as_mut().map_err(|code| *code)?.next();
        answer.expect("each query has an answer").map_err(code_of)
    })
}

fn code_of(error: Error) -> Code {
    errors::classify(&error)
}

fn offset_query(timestamp: i64) -> Option<OffsetQuery> {
    match timestamp {
        time::LATEST => Some(OffsetQuery::Latest),
        time::EARLIEST | time::EARLIEST_LOCAL => Some(OffsetQuery::Earliest),
        time::GREATEST => Some(OffsetQuery::Newest),
        0.. => Some(OffsetQuery::AtTime(timestamp)),
        _ => None,
    }
}

pub(super) async fn list_offsets(call: Call, request: ListOffsetsRequest) -> ListOffsetsResponse {
    let asked = request.topics.iter().map(|topic| {
        let partitions = topic.partitions.iter().map(|asked| Asked {
            partition: asked.partition_index,
            current_epoch: asked.current_leader_epoch,
            // It is refused below, unless its partition has another error.
            query: offset_query(asked.timestamp).unwrap_or(OffsetQuery::Earliest),
        });
        (&topic.name, partitions)
    });
    let Lookup { queries, results } = Lookup::new(&call, asked).await;
    let isolation = super::fetch_request::isolation(request.isolation_level);
    let found = call.send(FindOffsets { queries, isolation }).await;
    let mut found = merge(results, found);
    let mut topics = Vec::new();
    for topic in request.topics {
        pace().await;
        let mut partitions = Vec::with_capacity(topic.partitions.len());
        for (asked, found) in topic.partitions.iter().zip(&mut found) {
            pace().await;
            let mut partition =
                ListOffsetsPartitionResponse::default().with_partition_index(asked.partition_index);
            let known = offset_query(asked.timestamp).ok_or(Code::UnsupportedVersion);
            match found.and_then(|found| known.map(|_| found)) {
                Ok(None) => {}
                Ok(Some(found)) if call.version == 0 => {
                    let wanted = asked.max_num_offsets > 0;
                    (partition.old_style_offsets).extend(wanted.then_some(found.offset.0 as i64));
                }
                Ok(Some(found)) => {
                    partition.offset = found.offset.0 as i64;
                    partition.timestamp = found.timestamp_ms.unwrap_or(-1);
                    if call.version >= 4 {
                        partition.leader_epoch = found.leader_epoch;
                    }
                }
                Err(code) => partition.error_code = call.error_code(code),
            }
            partitions.push(partition);
        }
        let response = ListOffsetsTopicResponse::default().with_name(topic.name);
        topics.push(response.with_partitions(partitions));
    }
    ListOffsetsResponse::default().with_topics(topics)
}

pub(super) async fn epoch_ends(
    call: Call,
    request: OffsetForLeaderEpochRequest,
) -> OffsetForLeaderEpochResponse {
    let asked = request.topics.iter().map(|topic| {
        let partitions = topic.partitions.iter().map(|asked| Asked {
            partition: asked.partition,
            current_epoch: asked.current_leader_epoch,
            query: asked.leader_epoch,
        });
        (&topic.topic, partitions)
    });
    let Lookup { queries, results } = Lookup::new(&call, asked).await;
    let mut found = merge(results, call.send(FindEpochEnds { queries }).await);
    let mut topics = Vec::new();
    for topic in request.topics {
        pace().await;
        let mut partitions = Vec::with_capacity(topic.partitions.len());
        for (asked, found) in topic.partitions.iter().zip(&mut found) {
            pace().await;
            let mut end = EpochEndOffset::default().with_partition(asked.partition);
            match found {
                Ok(None) => {}
                Ok(Some(offset)) => {
                    (end.leader_epoch, end.end_offset) = (asked.leader_epoch, offset.0 as i64);
                }
                Err(code) => end.error_code = call.error_code(code),
            }
            partitions.push(end);
        }
        let result = OffsetForLeaderTopicResult::default().with_topic(topic.topic);
        topics.push(result.with_partitions(partitions));
    }
    OffsetForLeaderEpochResponse::default().with_topics(topics)
}

pub(super) async fn delete_records(
    call: Call,
    request: DeleteRecordsRequest,
) -> DeleteRecordsResponse {
    let mut topics = Vec::new();
    for topic in request.topics {
        pace().await;
        let mut partitions = Vec::with_capacity(topic.partitions.len());
        for asked in &topic.partitions {
            pace().await;
            let delete = DeleteRecords {
                topic: &topic.name,
                partition: asked.partition_index.into(),
                // Other negative offsets are out of range.
                before: (asked.offset != time::LATEST)
                    .then(|| asked.offset.try_into().map_or(Offset::MAX, Offset)),
            };
            let start = (call.send(delete).await).map_err(|error| match error {
                DeleteRecordsError::OnlyCompacts => Code::PolicyViolation,
                DeleteRecordsError::Other(error) => code_of(error),
            });
            partitions.push(
                DeleteRecordsPartitionResult::default()
                    .with_partition_index(asked.partition_index)
                    .with_low_watermark(start.as_ref().map_or(-1, |start| start.0 as i64))
                    .with_error_code(call.outcome(start).0),
            );
        }
        let result = DeleteRecordsTopicResult::default().with_name(topic.name);
        topics.push(result.with_partitions(partitions));
    }
    DeleteRecordsResponse::default().with_topics(topics)
}

/// Each lane of which this node has a copy is shown as a directory.
pub(super) async fn log_dirs(
    call: Call,
    request: DescribeLogDirsRequest,
) -> DescribeLogDirsResponse {
    let mut named = BTreeSet::new();
    for asked in request.topics.iter().flatten() {
        for &number in &asked.partitions {
            named.insert((asked.topic.as_str(), number.into()));
            pace().await;
        }
    }
    let partitions = request.topics.is_some().then_some(named);
    let mut response = DescribeLogDirsResponse::default();
    let lanes = match call.send(ListLocalSizes { partitions }).await {
        Ok(lanes) => lanes,
        Err(error) if call.version >= 3 => return response.with_error_code(call.error_code(error)),
        Err(_) => return response,
    };
    for (lane, sizes) in lanes {
        let mut dir = DescribeLogDirsResult::default().with_log_dir(text(format!("lane-{lane}")));
        for size in sizes {
            if dir
                .topics
                .last()
                .is_none_or(|it| it.name.as_str() != size.topic.name)
            {
                let topic =
                    DescribeLogDirsTopic::default().with_name(TopicName(text(&size.topic.name)));
                dir.topics
                    .push(topic.with_partitions(Vec::with_capacity(1)));
            }
            let partition = DescribeLogDirsPartition::default()
                .with_partition_index(size.partition as i32)
                .with_partition_size(size.bytes as i64);
            let topic = dir
                .topics
                .last_mut()
                .expect("the partition's topic is the last");
            topic.partitions.push(partition);
            pace().await;
        }
        response.results.push(dir);
    }
    response
}

/// A partition that is named twice is described once.
pub(super) async fn producers(call: Call, request: DescribeProducersRequest) -> Reply {
    let (mut topics, mut seen) = (Listing::new(&call), BTreeSet::new());
    for topic in request.topics {
        let handle = call.topic(&topic.name).map_err(code_of);
        let mut partitions = Listing::new(&call);
        for number in topic.partition_indexes {
            pace().await;
            if handle
                .as_ref()
                .is_ok_and(|it| !seen.insert((it.id, number)))
            {
                continue;
            }
            let mut partition = PartitionResponse::default().with_partition_index(number);
            let found = producers_of(&call, &handle, number.into()).await;
            (partition.error_code, partition.error_message) =
                call.outcome(found.map(|found| partition.active_producers = found));
            partitions.push(partition).await;
        }
        let shell = TopicResponse::default().with_name(topic.name);
        topics
            .push_listing(shell, |it| &mut it.partitions, partitions)
            .await;
    }
    topics.reply(DescribeProducersResponse::default(), |it| &mut it.topics)
}

async fn producers_of(
    call: &Call,
    topic: &Result<TopicHandle<Read>, Code>,
    partition: i64,
) -> Result<Vec<ProducerState>, Refusal> {
    let topic = topic.as_ref().map_err(|code| *code)?;
    topic.partition(partition).map_err(code_of)?;
    let found = call.send(DescribeProducers { topic, partition }).await?;
    let encode = |producer: ProducerInfo| {
        ProducerState::default()
            .with_producer_id(producer.id.0.into())
            .with_producer_epoch(producer.epoch)
            .with_last_sequence(producer.last_sequence.unwrap_or(-1))
            .with_last_timestamp(producer.last_written_ms)
            .with_coordinator_epoch(-1)
            .with_current_txn_start_offset(producer.transaction_start.map_or(-1, |it| it.0 as i64))
    };
    Ok(collect_paced(found.into_iter().map(encode)).await)
}
