//! Requests about partitions that carry no records: their offsets, sizes and producers.

use std::collections::{BTreeMap, BTreeSet};

use futures_lite::future::yield_now;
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
    OffsetForLeaderEpochRequest, OffsetForLeaderEpochResponse, ProducerId, TopicName,
};
use millrace_broker::api::Routing;
use millrace_broker::lane::{Isolation, Lane};
use millrace_broker::services::records::{
    Authority, FindByTime, FindEpochEnd, TrimBefore, extents_in_term,
};
use millrace_broker::services::transactions::kafka_epoch;
use millrace_state::partitions::Extent;
use millrace_state::producers::History;
use millrace_state::settings::CleanupPolicy;
use millrace_state::{Error, LaneId, Operation, Placement};

use super::errors::{Code, Refusal};
use super::{Call, text};

/// In one DescribeProducers reply.
const PRODUCERS_MAX: usize = 65_536;

/// The timestamps by which ListOffsets names an offset.
mod time {
    pub const LATEST: i64 = -1;
    pub const EARLIEST: i64 = -2;
    pub const GREATEST: i64 = -3;
    pub const EARLIEST_LOCAL: i64 = -4;
}

/// A partition that this node leads, with its leader epoch.
type Located = Result<(Placement, Extent, i32), Refusal>;

/// Finds each topic, partition number and believed leader epoch, asking every lane once.
async fn locate<'a>(
    call: &Call,
    (operation, authority): (Option<Operation>, Authority),
    asked: impl Iterator<Item = (&'a TopicName, i32, i32)>,
) -> impl Iterator<Item = Located> {
    let (catalog, brokers) = (call.shard().catalog(), call.brokers());
    let place = |(name, number, epoch): (&TopicName, i32, i32)| -> Result<_, Refusal> {
        let topic = match operation {
            Some(operation) => call.topic(&catalog, name, operation)?,
            None => call.described(&catalog, name)?,
        };
        let place = topic.partition(number.into())?;
        brokers.check_epoch(place, epoch)?;
        Ok(place)
    };
    // Without their messages, which would repeat a topic's name for each of its partitions.
    let places: Vec<Result<Placement, Code>> = asked
        .map(|asked| place(asked).map_err(|refusal| refusal.code))
        .collect();
    let found: Vec<Placement> = places.iter().flatten().copied().collect();
    let mut extents = extents_in_term(call.shard(), &found, authority, Routing::Redirect)
        .await
        .into_iter();
    places.into_iter().map(move |place| {
        let place = place?;
        match extents.next().expect("each place has an extent") {
            Ok((extent, term)) => Ok((place, extent, brokers.epoch_in(term, place))),
            // Nothing was written, whenever the leadership went.
            Err(Error::NotLeader { lane, .. }) => Err(Error::not_leader(lane).into()),
            Err(error) => Err(error.into()),
        }
    })
}

pub(super) async fn list_offsets(call: Call, request: ListOffsetsRequest) -> ListOffsetsResponse {
    let asked = request.topics.iter().flat_map(|topic| {
        let partitions = topic.partitions.iter();
        partitions.map(|asked| {
            (
                &topic.name,
                asked.partition_index,
                asked.current_leader_epoch,
            )
        })
    });
    let mut located = locate(&call, (None, Authority::Leader), asked).await;
    let isolation = super::fetch::isolation(request.isolation_level);
    let mut topics = Vec::new();
    for topic in &request.topics {
        let mut partitions = Vec::new();
        for (asked, located) in topic.partitions.iter().zip(&mut located) {
            let mut partition =
                ListOffsetsPartitionResponse::default().with_partition_index(asked.partition_index);
            match offset_at(&call, located, asked.timestamp, isolation).await {
                Ok(None) => {}
                Ok(Some((_, offset, _))) if call.version == 0 => {
                    let wanted = asked.max_num_offsets > 0;
                    partition
                        .old_style_offsets
                        .extend(wanted.then_some(offset as i64));
                }
                Ok(Some((epoch, offset, timestamp_ms))) => {
                    (partition.offset, partition.timestamp) = (offset as i64, timestamp_ms);
                    if call.version >= 4 {
                        partition.leader_epoch = epoch;
                    }
                }
                Err(refusal) => partition.error_code = call.failed(refusal).code.code(),
            }
            partitions.push(partition);
        }
        let response = ListOffsetsTopicResponse::default().with_name(topic.name.clone());
        topics.push(response.with_partitions(partitions));
    }
    ListOffsetsResponse::default().with_topics(topics)
}

/// The leader epoch, the offset, and its record's time or -1.
async fn offset_at(
    call: &Call,
    located: Located,
    timestamp_ms: i64,
    isolation: Isolation,
) -> Result<Option<(i32, u64, i64)>, Refusal> {
    let ((place, extent, epoch), shard) = (located?, call.shard());
    let found = match timestamp_ms {
        time::LATEST => return Ok(Some((epoch, isolation.end(&extent), -1))),
        time::EARLIEST | time::EARLIEST_LOCAL => return Ok(Some((epoch, extent.start, -1))),
        time::GREATEST => {
            shard
                .send(
                    place.lane,
                    FindByTime {
                        partition: place.id,
                        timestamp_ms: None,
                    },
                    Routing::Redirect,
                )
                .await
        }
        0.. => {
            shard
                .send(
                    place.lane,
                    FindByTime {
                        partition: place.id,
                        timestamp_ms: Some(timestamp_ms),
                    },
                    Routing::Redirect,
                )
                .await
        }
        _ => return Err(Code::UnsupportedVersion.into()),
    };
    yield_now().await;
    let is_readable = |offset| isolation == Isolation::Uncommitted || offset < extent.stable_end();
    Ok(found?
        .filter(|found| is_readable(found.offset))
        .map(|found| (epoch, found.offset, found.timestamp_ms)))
}

pub(super) async fn epoch_ends(
    call: Call,
    request: OffsetForLeaderEpochRequest,
) -> OffsetForLeaderEpochResponse {
    let asked = request.topics.iter().flat_map(|topic| {
        let partitions = topic.partitions.iter();
        partitions.map(|asked| (&topic.topic, asked.partition, asked.current_leader_epoch))
    });
    let mut located = locate(&call, (None, Authority::ConfirmedLeader), asked).await;
    let mut topics = Vec::new();
    for topic in &request.topics {
        let mut partitions = Vec::new();
        for (asked, located) in topic.partitions.iter().zip(&mut located) {
            let mut end = EpochEndOffset::default().with_partition(asked.partition);
            match epoch_end(&call, located, asked.leader_epoch).await {
                Ok(None) => {}
                Ok(Some(offset)) => {
                    (end.leader_epoch, end.end_offset) = (asked.leader_epoch, offset as i64);
                }
                Err(refusal) => end.error_code = call.failed(refusal).code.code(),
            }
            partitions.push(end);
        }
        let result = OffsetForLeaderTopicResult::default().with_topic(topic.topic.clone());
        topics.push(result.with_partitions(partitions));
    }
    OffsetForLeaderEpochResponse::default().with_topics(topics)
}

/// `None` for an epoch that has not begun.
async fn epoch_end(call: &Call, located: Located, epoch: i32) -> Result<Option<u64>, Refusal> {
    let (place, extent, current) = located?;
    if !(0..current).contains(&epoch) {
        return Ok((epoch == current).then_some(extent.end));
    }
    yield_now().await;
    Ok(Some(
        call.shard()
            .send(
                place.lane,
                FindEpochEnd {
                    partition: place.id,
                    extent,
                    epoch,
                },
                Routing::Redirect,
            )
            .await?,
    ))
}

pub(super) async fn delete_records(
    call: Call,
    request: DeleteRecordsRequest,
) -> DeleteRecordsResponse {
    let asked = request.topics.iter().flat_map(|topic| {
        (topic.partitions.iter()).map(|asked| (&topic.name, asked.partition_index, -1))
    });
    let mut located = locate(&call, (Some(Operation::Write), Authority::Leader), asked).await;
    let mut topics = Vec::new();
    for topic in &request.topics {
        let only_compacts = (call.shard().catalog().topic(&topic.name))
            .is_ok_and(|topic| topic.settings.cleanup_policy == CleanupPolicy::Compact);
        let mut partitions = Vec::new();
        for (asked, located) in topic.partitions.iter().zip(&mut located) {
            let start = match located {
                Ok(_) if only_compacts => Err(Code::PolicyViolation.into()),
                located => delete_before(&call, located, asked.offset).await,
            };
            partitions.push(
                DeleteRecordsPartitionResult::default()
                    .with_partition_index(asked.partition_index)
                    .with_low_watermark(start.as_ref().map_or(-1, |start| *start as i64))
                    .with_error_code(call.outcome(start).0),
            );
        }
        let result = DeleteRecordsTopicResult::default().with_name(topic.name.clone());
        topics.push(result.with_partitions(partitions));
    }
    DeleteRecordsResponse::default().with_topics(topics)
}

/// Returns the partition's new start.
async fn delete_before(call: &Call, located: Located, offset: i64) -> Result<u64, Refusal> {
    let (place, extent, _) = located?;
    let offset = match offset {
        time::LATEST => extent.end,
        0.. if offset as u64 <= extent.end => offset as u64,
        _ => return Err(Code::OffsetOutOfRange.into()),
    };
    if offset > extent.start {
        call.shard()
            .send(
                place.lane,
                TrimBefore {
                    partition: place.id,
                    offset,
                },
                Routing::Redirect,
            )
            .await?;
    }
    Ok(offset.max(extent.start))
}

/// Each lane of which this node has a copy stands for a directory.
pub(super) async fn log_dirs(
    call: Call,
    request: DescribeLogDirsRequest,
) -> DescribeLogDirsResponse {
    let catalog = call.shard().catalog();
    let mut wanted = BTreeSet::new();
    match &request.topics {
        Some(topics) => wanted.extend(topics.iter().flat_map(|asked| {
            (asked.partitions.iter()).map(|&number| (asked.topic.as_str(), number))
        })),
        None => wanted.extend(catalog.topics().flat_map(|topic| {
            (0..topic.partitions.len() as i32).map(|number| (topic.name.as_str(), number))
        })),
    }
    let find = |(name, number): (_, i32)| {
        let place = catalog.topic(name).ok()?.partition(number.into()).ok()?;
        Some(((name, number), place))
    };
    let (names, places): (Vec<_>, Vec<_>) = wanted.into_iter().filter_map(find).unzip();
    let extents =
        extents_in_term(call.shard(), &places, Authority::Holder, Routing::Redirect).await;
    let routes = call.shard().routes();

    let mut lanes: BTreeMap<LaneId, Vec<DescribeLogDirsTopic>> = catalog
        .lanes()
        .filter(|lane| routes.holds(*lane))
        .map(|lane| (lane, Vec::new()))
        .collect();
    for (((name, number), place), extent) in names.into_iter().zip(places).zip(extents) {
        let Ok((extent, _)) = extent else { continue };
        let partition = DescribeLogDirsPartition::default()
            .with_partition_index(number)
            .with_partition_size(extent.bytes() as i64);
        let topics = lanes.entry(place.lane).or_default();
        match topics.last_mut().filter(|last| last.name.as_str() == name) {
            Some(topic) => topic.partitions.push(partition),
            None => topics.push(
                DescribeLogDirsTopic::default()
                    .with_name(TopicName(text(name)))
                    .with_partitions(vec![partition]),
            ),
        }
    }
    let dir = |(lane, topics)| {
        DescribeLogDirsResult::default()
            .with_log_dir(text(format!("lane-{lane}")))
            .with_topics(topics)
    };
    DescribeLogDirsResponse::default().with_results(lanes.into_iter().map(dir).collect())
}

pub(super) async fn producers(
    call: Call,
    request: DescribeProducersRequest,
) -> DescribeProducersResponse {
    let asked = request.topics.iter().flat_map(|topic| {
        (topic.partition_indexes.iter()).map(|&number| (&topic.name, number, -1))
    });
    let mut located = locate(&call, (Some(Operation::Read), Authority::Leader), asked).await;
    let mut room = PRODUCERS_MAX;
    let mut topics = Vec::new();
    for topic in &request.topics {
        let mut partitions = Vec::new();
        for (&number, located) in topic.partition_indexes.iter().zip(&mut located) {
            let mut partition = PartitionResponse::default().with_partition_index(number);
            let found = producers_of(&call, located, &mut room).await;
            (partition.error_code, partition.error_message) =
                call.outcome(found.map(|found| partition.active_producers = found));
            partitions.push(partition);
        }
        let response = TopicResponse::default().with_name(topic.name.clone());
        topics.push(response.with_partitions(partitions));
    }
    DescribeProducersResponse::default().with_topics(topics)
}

async fn producers_of(
    call: &Call,
    located: Located,
    room: &mut usize,
) -> Result<Vec<ProducerState>, Refusal> {
    let ((place, ..), count_max) = (located?, *room + 1);
    let describe = |lane: &Lane, (id, history): (i64, &History)| {
        ProducerState::default()
            .with_producer_id(ProducerId(id))
            .with_producer_epoch(history.epoch as i32)
            .with_last_sequence(history.next_sequence.wrapping_sub(1) as i32 & i32::MAX)
            .with_last_timestamp(lane.clock.wall_ms_of(history.written_ms))
            .with_coordinator_epoch(-1)
    };
    let found = call.shard().on_lane(place.lane, move |lane, responder| {
        let state = lane.state();
        let producers = state.producers().numbered(place.id).take(count_max);
        let mut producers = BTreeMap::from_iter(producers.map(|it| (it.0, describe(lane, it))));
        for (offset, id) in state.participants().holds(place.id) {
            // Wire v2 producers are listed only while they hold the partition back.
            let wire_producer = || {
                let open = state.participants().get(id);
                ProducerState::default()
                    .with_producer_id(ProducerId(id))
                    .with_producer_epoch(open.map_or(-1, |it| kafka_epoch(it.epoch).into()))
                    .with_last_timestamp(open.map_or(-1, |it| lane.clock.wall_ms_of(it.since_ms)))
                    .with_coordinator_epoch(-1)
            };
            producers
                .entry(id)
                .or_insert_with(wire_producer)
                .current_txn_start_offset = offset as i64;
        }
        responder.send(Ok(Vec::from_iter(producers.into_values().take(count_max))));
    });
    let found = found.await?;
    *room = room.saturating_sub(found.len());
    if found.len() == count_max {
        let reason = "too many producers for one reply";
        return Err(Refusal::new(Code::PolicyViolation, reason));
    }
    Ok(found)
}
