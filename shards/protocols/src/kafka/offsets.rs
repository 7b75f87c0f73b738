//! OffsetCommit, OffsetFetch and OffsetDelete, onto the commits that all protocols share.
//!
//! An offset of -1 with no error means that there is no commit, and never that it cannot be read.

use std::collections::BTreeMap;

use kafka_protocol::messages::offset_commit_request::OffsetCommitRequestPartition;
use kafka_protocol::messages::offset_commit_response::{
    OffsetCommitResponsePartition, OffsetCommitResponseTopic,
};
use kafka_protocol::messages::offset_delete_request::OffsetDeleteRequestTopic;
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
use millrace_broker::api::{
    CommitOffsets, Committer, DeleteOffsets, FetchOffsets, FetchedOffset, NewOffset, NewOffsets,
    PendingOffsets,
};
use millrace_model::Offset;
use millrace_runtime::{collect_paced, pace};
use millrace_state::Error;
use millrace_state::offsets::Committed;

use super::call::Call;
use super::errors::{Code, group_code, member_code};
use super::groups::caller;
use super::listing::Listing;
use super::text::text;
use crate::connection::Reply;

/// A commit or none, or an error code.
type Found = Result<Option<Committed>, i16>;

/// What was found, by topic and partition. One that is asked for twice is listed once.
#[derive(Default)]
struct Positions {
    /// The number of each topic in `found`.
    topics: BTreeMap<TopicName, u32>,
    found: BTreeMap<(u32, i32), Found>,
}

impl Positions {
    async fn add(&mut self, topic: TopicName, partitions: impl Iterator<Item = (i32, Found)>) {
        let next = self.topics.len() as u32;
        let topic = *self.topics.entry(topic).or_insert(next);
        for (number, found) in partitions {
            self.found.insert((topic, number), found);
            pace().await;
        }
        pace().await;
    }
}

pub(super) async fn commit(call: Call, request: OffsetCommitRequest) -> OffsetCommitResponse {
    let (mut offsets, mut topics) = (NewOffsets::default(), Vec::new());
    for topic in request.topics {
        pace().await;
        let handle = call.topic(&topic.name);
        let mut partitions = Vec::with_capacity(topic.partitions.len());
        for partition in &topic.partitions {
            pace().await;
            let added = (handle.as_ref().map_err(Error::clone))
                .and_then(|topic| offsets.add(topic, read_offset(partition)));
            partitions.push(
                OffsetCommitResponsePartition::default()
                    .with_partition_index(partition.partition_index)
                    .with_error_code(added.as_ref().err().map_or(0, group_code)),
            );
        }
        let response = OffsetCommitResponseTopic::default().with_name(topic.name);
        topics.push(response.with_partitions(partitions));
    }

    let generation = request.generation_id_or_member_epoch;
    let member = caller(&request.member_id, &request.group_instance_id, generation);
    let committed = call.send(CommitOffsets {
        group: &request.group_id,
        committer: Committer::Kafka(member),
        offsets,
    });
    let code = committed.await.err().map_or(0, |it| member_code(&it));
    let partitions = topics.iter_mut().flat_map(|topic| &mut topic.partitions);
    for partition in partitions.filter(|partition| partition.error_code == 0) {
        partition.error_code = code;
    }
    OffsetCommitResponse::default().with_topics(topics)
}

fn read_offset(partition: &OffsetCommitRequestPartition) -> NewOffset<'_> {
    NewOffset {
        partition: partition.partition_index.into(),
        // Tools commit a negative offset to send a group back to its reset policy.
        offset: partition.committed_offset.try_into().ok().map(Offset),
        leader_epoch: partition.committed_leader_epoch,
        metadata: partition.committed_metadata.as_deref().unwrap_or_default(),
    }
}

/// Gives a [`Listing`] of topics. From version 8 the same fields are in other types.
macro_rules! write_positions {
    ($call:expr, $positions:expr, $code:expr, $topic:ident, $partition:ident) => {{
        let (mut topics, mut all) = (Listing::new($call), $positions.found);
        for (name, topic) in $positions.topics {
            let mut partitions = Listing::new($call);
            let of_topic = (topic, i32::MIN)..=(topic, i32::MAX);
            for ((_, number), found) in all.extract_if(of_topic, |_, _| true) {
                let error_code = found.as_ref().err().copied().unwrap_or($code);
                let (offset, leader_epoch, metadata) = position(found.ok().flatten());
                let partition = $partition::default()
                    .with_partition_index(number)
                    .with_committed_offset(offset)
                    .with_committed_leader_epoch(leader_epoch)
                    .with_metadata(Some(metadata));
                partitions
                    .push_leaf(partition.with_error_code(error_code))
                    .await;
            }
            let shell = $topic::default().with_name(name);
            topics
                .push_listing(shell, |it| &mut it.partitions, partitions)
                .await;
        }
        topics
    }};
}

pub(super) async fn fetch(call: Call, request: OffsetFetchRequest) -> Reply {
    let (call, response) = (&call, OffsetFetchResponse::default());
    if call.version < 8 {
        let topics = request.topics.map(|topics| topics.into_iter());
        let asked = topics.map(|topics| topics.map(|it| (it.name, it.partition_indexes)));
        let (positions, code) =
            look_up(call, &request.group_id, asked, request.require_stable).await;
        let topics = write_positions!(
            call,
            positions,
            code,
            OffsetFetchResponseTopic,
            OffsetFetchResponsePartition
        );
        return topics.reply(response.with_error_code(code), |it| &mut it.topics);
    }
    let mut by_group: BTreeMap<_, Option<Vec<_>>> = BTreeMap::new();
    for group in request.groups {
        let asked = by_group.entry(group.group_id).or_insert(Some(Vec::new()));
        match (asked.as_mut(), group.topics) {
            (Some(topics), Some(more)) if topics.is_empty() => *topics = more,
            (Some(topics), Some(more)) => topics.extend(more),
            _ => *asked = None,
        }
        pace().await;
    }
    let mut groups = Listing::new(call);
    for (group, topics) in by_group {
        let topics = topics.map(|topics| topics.into_iter());
        let asked = topics.map(|topics| topics.map(|it| (it.name, it.partition_indexes)));
        let (positions, code) = look_up(call, &group, asked, request.require_stable).await;
        let topics = write_positions!(
            call,
            positions,
            code,
            OffsetFetchResponseTopics,
            OffsetFetchResponsePartitions
        );
        let shell = OffsetFetchResponseGroup::default()
            .with_group_id(group)
            .with_error_code(code);
        groups
            .push_listing(shell, |it| &mut it.topics, topics)
            .await;
    }
    groups.reply(response, |it| &mut it.groups)
}

/// The group's commits for these partitions, or else all that it has, and an error code.
async fn look_up(
    call: &Call,
    group: &str,
    asked: Option<impl Iterator<Item = (TopicName, Vec<i32>)>>,
    requires_stable: bool,
) -> (Positions, i16) {
    let (mut positions, wants_all) = (Positions::default(), asked.is_none());
    let (mut topics, mut may_be_incomplete) = (Vec::new(), false);
    for (name, numbers) in asked.into_iter().flatten() {
        let topic = call.topic(&name);
        may_be_incomplete |= matches!(topic, Err(Error::NotReady));
        let initial = match &topic {
            Err(error @ (Error::Access(_) | Error::Denied { .. })) => Err(group_code(error)),
            _ => Ok(None),
        };
        positions
            .add(name, numbers.iter().map(|&it| (it, initial.clone())))
            .await;
        topics.extend(topic.map(|topic| (topic, numbers)));
    }
    let partitions = topics
        .iter()
        .flat_map(|(topic, numbers)| numbers.iter().map(move |&it| (topic, it.into())));
    let partitions: Vec<_> = collect_paced(partitions).await;
    let fetched = call.send(FetchOffsets {
        group,
        partitions: (!wants_all).then_some(partitions),
        pending: match requires_stable {
            true => PendingOffsets::Report,
            false => PendingOffsets::Ignore,
        },
    });
    let fetched = match fetched.await {
        Ok(fetched) => fetched,
        Err(error) => return (positions, fetch_code(&error)),
    };
    for (topic, offsets) in fetched.offsets {
        let partitions = offsets.into_iter().map(|(number, offset)| {
            let found = match offset {
                FetchedOffset::Committed(committed) => Ok(Some(committed)),
                FetchedOffset::Unstable => Err(Code::UnstableOffsetCommit.code()),
            };
            (number as i32, found)
        });
        positions.add(text(topic).into(), partitions).await;
    }
    match may_be_incomplete || fetched.may_be_incomplete {
        true => (positions, Code::CoordinatorLoadInProgress.code()),
        false => (positions, 0),
    }
}

/// Only a redirect sends the client away. After any other failure of the lane it asks here again.
fn fetch_code(error: &Error) -> i16 {
    let code = group_code(error);
    match code == Code::NotCoordinator.code() && !matches!(error, Error::NotLeader { .. }) {
        true => Code::CoordinatorLoadInProgress.code(),
        false => code,
    }
}

fn position(committed: Option<Committed>) -> (i64, i32, StrBytes) {
    match committed {
        Some(committed) => (
            committed.offset.0.try_into().unwrap_or(i64::MAX),
            committed.leader_epoch.max(-1),
            text(&*committed.metadata),
        ),
        None => (-1, -1, StrBytes::default()),
    }
}

pub(super) async fn delete(call: Call, request: OffsetDeleteRequest) -> OffsetDeleteResponse {
    let open = |topic: &OffsetDeleteRequestTopic| call.topic(&topic.name);
    let handles: Vec<_> = collect_paced(request.topics.iter().map(open)).await;
    let mut partitions = Vec::new();
    for (topic, handle) in request.topics.iter().zip(&handles) {
        if let Ok(handle) = handle {
            partitions.extend(
                topic
                    .partitions
                    .iter()
                    .map(|it| (handle, it.partition_index.into())),
            );
        }
        pace().await;
    }
    let group = &request.group_id;
    let deleted = call.send(DeleteOffsets { group, partitions });
    let kept = match deleted.await {
        Ok(kept) => kept,
        Err(error) => return OffsetDeleteResponse::default().with_error_code(group_code(&error)),
    };
    let mut topics = Vec::new();
    for (topic, handle) in request.topics.into_iter().zip(handles) {
        let partitions = topic.partitions.iter().map(|partition| {
            let found = handle.as_ref().map_err(Error::clone);
            let code = match found.and_then(|it| it.partition(partition.partition_index.into())) {
                Err(error) => group_code(&error),
                Ok(_) if kept.contains(topic.name.as_str()) => Code::GroupSubscribedToTopic.code(),
                Ok(_) => 0,
            };
            OffsetDeleteResponsePartition::default()
                .with_partition_index(partition.partition_index)
                .with_error_code(code)
        });
        let response =
            OffsetDeleteResponseTopic::default().with_partitions(collect_paced(partitions).await);
        topics.push(response.with_name(topic.name));
        pace().await;
    }
    OffsetDeleteResponse::default().with_topics(topics)
}
