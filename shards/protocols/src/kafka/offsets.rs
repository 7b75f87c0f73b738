//! OffsetCommit, OffsetFetch and OffsetDelete, onto the commits that all protocols share.
//!
//! An offset of -1 with no error means that there is no commit, and never that it cannot be read.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use kafka_protocol::messages::offset_commit_request::OffsetCommitRequestPartition;
use kafka_protocol::messages::offset_commit_response::{
    OffsetCommitResponsePartition, OffsetCommitResponseTopic,
};
use kafka_protocol::messages::offset_delete_response::{
    OffsetDeleteResponsePartition, OffsetDeleteResponseTopic,
};
use kafka_protocol::messages::offset_fetch_response::{
    OffsetFetchResponseGroup, OffsetFetchResponsePartition, OffsetFetchResponsePartitions,
    OffsetFetchResponseTopic, OffsetFetchResponseTopics,
};
use kafka_protocol::messages::{
    OffsetCommitRequest, OffsetCommitResponse, OffsetDeleteRequest, OffsetDeleteResponse,
    OffsetFetchRequest, OffsetFetchResponse, TopicName,
};
use kafka_protocol::protocol::StrBytes;
use millrace_broker::lane::Lane;
use millrace_broker::routing::Router;
use millrace_state::kafka_groups::Refusal;
use millrace_state::offsets::{Commit, Committed, METADATA_BYTES_MAX, check_group_name};
use millrace_state::{Catalog, Error, GroupError, GroupProtocol, Operation, PartitionId};

use super::errors::{Code, group_code, verdict_code};
use super::groups::caller;
use super::{Call, text};

/// A commit or none, by topic and partition. One that is asked for twice is listed once.
type Positions = BTreeMap<TopicName, BTreeMap<i32, Option<Committed>>>;
/// The partitions whose commit an open transaction may be about to move.
type Unstable = BTreeSet<(TopicName, i32)>;

pub(super) async fn commit(call: Call, request: OffsetCommitRequest) -> OffsetCommitResponse {
    let shard = &call.session.shard;
    let catalog = shard.catalog();
    let (mut commits, mut cleared, mut topics) = (Vec::new(), Vec::new(), Vec::new());
    for topic in request.topics {
        let mut partitions = Vec::new();
        for partition in &topic.partitions {
            let commit = read_commit(&call, &catalog, &topic.name, partition);
            partitions.push(
                OffsetCommitResponsePartition::default()
                    .with_partition_index(partition.partition_index)
                    .with_error_code(commit.as_ref().err().map_or(0, group_code)),
            );
            match commit {
                // Tools commit a negative offset to send a group back to its reset policy.
                Ok(commit) if partition.committed_offset < 0 => cleared.push(commit.partition),
                Ok(commit) => commits.push(commit),
                Err(_) => {}
            }
        }
        let response = OffsetCommitResponseTopic::default().with_name(topic.name);
        topics.push(response.with_partitions(partitions));
    }

    let generation = request.generation_id_or_member_epoch;
    let caller = caller(&request.member_id, &request.group_instance_id, generation);
    let verdict = shard.on_group(&request.group_id, move |lane, group| {
        check_group_name(group)?;
        let verdict = match lane.check_protocol(group, GroupProtocol::Kafka) {
            Ok(()) => lane.check_kafka_commit(group, &caller),
            Err(_) => Err(Refusal::UnknownMember),
        };
        if verdict.is_ok() {
            lane.commit_offsets(group, commits)?;
            lane.delete_offsets(group, cleared)?;
        }
        Ok(verdict)
    });
    let code = verdict_code(&verdict.await);
    let partitions = topics.iter_mut().flat_map(|topic| &mut topic.partitions);
    for partition in partitions.filter(|partition| partition.error_code == 0) {
        partition.error_code = code;
    }
    OffsetCommitResponse::default().with_topics(topics)
}

fn read_commit(
    call: &Call,
    catalog: &Catalog,
    topic: &str,
    partition: &OffsetCommitRequestPartition,
) -> Result<Commit, Error> {
    let topic = call.topic(catalog, topic, Operation::Read)?;
    let offset = partition.committed_offset.try_into().unwrap_or(0);
    let commit = Commit::new(topic, partition.partition_index.into(), offset)?;
    let metadata = partition.committed_metadata.as_deref().unwrap_or_default();
    if metadata.len() > METADATA_BYTES_MAX {
        return Err(GroupError::MetadataTooLarge.into());
    }
    Ok(Commit {
        leader_epoch: partition.committed_leader_epoch.max(-1),
        metadata: metadata.into(),
        ..commit
    })
}

/// From version 8 the same fields are in other types.
macro_rules! write_positions {
    ($positions:expr, $unstable:expr, $code:expr, $topic:ident, $partition:ident) => {{
        let partition = |name: &TopicName, (number, held): (i32, Option<Committed>)| {
            let is_unstable = $code == 0 && $unstable.contains(&(name.clone(), number));
            let (offset, leader_epoch, metadata) = position(held.filter(|_| !is_unstable));
            $partition::default()
                .with_partition_index(number)
                .with_committed_offset(offset)
                .with_committed_leader_epoch(leader_epoch)
                .with_metadata(Some(metadata))
                .with_error_code(match is_unstable {
                    true => Code::UnstableOffsetCommit.code(),
                    false => $code,
                })
        };
        let topic = |(name, partitions): (TopicName, BTreeMap<_, _>)| {
            let partitions = partitions.into_iter().map(|it| partition(&name, it));
            let partitions = partitions.collect();
            $topic::default()
                .with_name(name)
                .with_partitions(partitions)
        };
        $positions.into_iter().map(topic).collect()
    }};
}

pub(super) async fn fetch(call: Call, request: OffsetFetchRequest) -> OffsetFetchResponse {
    let shard = &call.session.shard;
    if call.version < 8 {
        let topics = request.topics.map(|topics| topics.into_iter());
        let asked = topics.map(|topics| topics.map(|it| (it.name, it.partition_indexes)));
        let (positions, unstable, code) =
            look_up(shard, &request.group_id, asked, request.require_stable).await;
        let topics = write_positions!(
            positions,
            unstable,
            code,
            OffsetFetchResponseTopic,
            OffsetFetchResponsePartition
        );
        let response = OffsetFetchResponse::default().with_topics(topics);
        return response.with_error_code(code);
    }

    let mut by_group: BTreeMap<_, Option<Vec<_>>> = BTreeMap::new();
    for group in request.groups {
        let asked = by_group.entry(group.group_id).or_insert(Some(Vec::new()));
        match (asked.as_mut(), group.topics) {
            (Some(topics), Some(more)) => topics.extend(more),
            _ => *asked = None,
        }
    }
    let mut groups = Vec::new();
    for (group, topics) in by_group {
        let topics = topics.map(|topics| topics.into_iter());
        let asked = topics.map(|topics| topics.map(|it| (it.name, it.partition_indexes)));
        let (positions, unstable, code) =
            look_up(shard, &group, asked, request.require_stable).await;
        let topics = write_positions!(
            positions,
            unstable,
            code,
            OffsetFetchResponseTopics,
            OffsetFetchResponsePartitions
        );
        let response = OffsetFetchResponseGroup::default().with_group_id(group);
        groups.push(response.with_topics(topics).with_error_code(code));
    }
    OffsetFetchResponse::default().with_groups(groups)
}

/// The group's commits for these partitions, or else all that it has, and an error code.
async fn look_up(
    shard: &Rc<Router>,
    group: &str,
    asked: Option<impl Iterator<Item = (TopicName, Vec<i32>)>>,
    requires_stable: bool,
) -> (Positions, Unstable, i16) {
    let (mut positions, wants_all) = (Positions::new(), asked.is_none());
    let mut ids = BTreeSet::new();
    let catalog = shard.catalog();
    for (topic, numbers) in asked.into_iter().flatten() {
        ids.extend(numbers.iter().flat_map(|&it| find(&catalog, &topic, it)));
        let unknown = numbers.into_iter().map(|number| (number, None));
        positions.entry(topic).or_default().extend(unknown);
    }
    // Asked first, so that a transaction which ends in between is seen by one of the two.
    let pending = match requires_stable {
        true => shard.unstable_partitions(group).await,
        false => Ok(Vec::new()),
    };
    let held = match wants_all {
        true => shard.list_offsets(group).await,
        false => {
            let held = shard.fetch_offsets(group, Vec::from_iter(ids)).await;
            held.map(|held| held.into_iter().flatten().collect())
        }
    };
    let mut code = (pending.as_ref().err().or(held.as_ref().err())).map_or(0, group_code);
    let mut is_whole = true;
    for committed in held.unwrap_or_default() {
        is_whole &= catalog.topic_by_id(committed.topic).is_some();
        if let Some(topic) = catalog.topic_by_id(committed.topic) {
            let partitions = positions.entry(text(&*topic.name).into()).or_default();
            partitions.insert(committed.number as i32, Some(committed));
        }
    }
    // The commit may be for a partition that this node has not heard of yet.
    is_whole &= positions
        .values()
        .flat_map(BTreeMap::values)
        .all(Option::is_some);
    if code == 0 && catalog.may_lag && !is_whole {
        code = Code::CoordinatorLoadInProgress.code();
    }
    let mut unstable = Unstable::new();
    for (topic, number) in pending.unwrap_or_default() {
        if let Some(topic) = catalog.topic_by_id(topic) {
            let (name, number) = (TopicName(text(&*topic.name)), number as i32);
            if wants_all {
                positions
                    .entry(name.clone())
                    .or_default()
                    .entry(number)
                    .or_default();
            }
            unstable.insert((name, number));
        }
    }
    (positions, unstable, code)
}

fn position(held: Option<Committed>) -> (i64, i32, StrBytes) {
    match held {
        Some(held) => (
            held.offset.try_into().unwrap_or(i64::MAX),
            held.leader_epoch,
            text(&*held.metadata),
        ),
        None => (-1, -1, StrBytes::default()),
    }
}

pub(super) async fn delete(call: Call, request: OffsetDeleteRequest) -> OffsetDeleteResponse {
    let shard = &call.session.shard;
    let catalog = shard.catalog();
    let mut wanted: BTreeMap<String, Vec<PartitionId>> = BTreeMap::new();
    for topic in &request.topics {
        let numbers = topic.partitions.iter().map(|it| it.partition_index);
        let ids = numbers.flat_map(|number| find(&catalog, &topic.name, number));
        wanted
            .entry(topic.name.to_string())
            .or_default()
            .extend(ids);
    }
    let deleted = shard.on_group(&request.group_id, |lane, group| {
        delete_unsubscribed(lane, group, wanted)
    });
    let kept = match deleted.await {
        Ok(kept) => kept,
        Err(error) => return OffsetDeleteResponse::default().with_error_code(group_code(&error)),
    };
    let topics = request.topics.into_iter().map(|topic| {
        let partitions = topic.partitions.iter().map(|partition| {
            let code = match find(&catalog, &topic.name, partition.partition_index) {
                Err(error) => group_code(&error),
                Ok(_) if kept.contains(topic.name.as_str()) => Code::GroupSubscribedToTopic.code(),
                Ok(_) => 0,
            };
            OffsetDeleteResponsePartition::default()
                .with_partition_index(partition.partition_index)
                .with_error_code(code)
        });
        let response = OffsetDeleteResponseTopic::default().with_partitions(partitions.collect());
        response.with_name(topic.name)
    });
    OffsetDeleteResponse::default().with_topics(topics.collect())
}

/// Returns the topics whose commits stay, because a member may be reading them.
fn delete_unsubscribed(
    lane: &Lane,
    group: &str,
    mut wanted: BTreeMap<String, Vec<PartitionId>>,
) -> Result<BTreeSet<String>, Error> {
    check_group_name(group)?;
    let view = lane.known_group(group)?;
    let live = view.filter(|view| !view.members.is_empty());
    let subscribed = BTreeSet::from_iter(live.into_iter().flat_map(|view| view.topics));
    let mut is_unclear = false;
    if let Some(kafka) = lane.kafka_description(group) {
        if !kafka.is_of_consumers() {
            lane.check_idle(group)?;
        }
        is_unclear = kafka.record.members.iter().any(|it| it.topics().is_none());
    }
    let kept = wanted.extract_if(.., |topic, _| is_unclear || subscribed.contains(topic));
    let kept = kept.map(|(topic, _)| topic).collect();
    lane.delete_offsets(group, wanted.into_values().flatten().collect())?;
    Ok(kept)
}

fn find(catalog: &Catalog, topic: &str, number: i32) -> Result<PartitionId, Error> {
    Ok(catalog.topic(topic)?.partition(number.into())?.id)
}
