//! ListGroups, DescribeGroups and DeleteGroups, over the groups of every protocol.
//!
//! A Wire v2 group is shown as a group of consumers, so that Kafka's tools can read its assignments.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bytes::Bytes;
use kafka_protocol::messages::delete_groups_response::DeletableGroupResult;
use kafka_protocol::messages::describe_groups_response::{DescribedGroup, DescribedGroupMember};
use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::messages::{
    DeleteGroupsRequest, DeleteGroupsResponse, DescribeGroupsRequest, DescribeGroupsResponse,
    ListGroupsRequest, ListGroupsResponse,
};
use millrace_broker::lane::Lane;
use millrace_broker::services::groups::{GroupView, MemberView};
use millrace_state::kafka_groups::{CONSUMER, Description, Member, Phase, Record};
use millrace_state::{Error, GroupProtocol};

use super::errors::{Code, group_code};
use super::{Call, text};

/// The assignor that a Wire v2 group is said to use.
const WIRE_PROTOCOL: &str = "wire";
/// The bits of read, delete and describe: all that can be done to a group.
const ALL_OPERATIONS: i32 = 1 << 3 | 1 << 6 | 1 << 8;

pub(super) async fn list(call: Call, request: ListGroupsRequest) -> ListGroupsResponse {
    let filter = request.states_filter.iter().map(|it| it.to_lowercase());
    let filter: BTreeSet<String> = filter.collect();
    let (listings, error_code) = on_own_lanes(&call, listing).await;
    let mut response = ListGroupsResponse::default().with_error_code(error_code);
    for listing in listings {
        for (name, (phase, protocol_type)) in listing {
            if filter.is_empty() || filter.contains(&phase.name().to_lowercase()) {
                let group = ListedGroup::default()
                    .with_group_id(text(&*name).into())
                    .with_protocol_type(text(&*protocol_type))
                    .with_group_state(text(phase.name()));
                response.groups.push(group);
            }
        }
    }
    response
}

/// The phase and protocol type of each of a lane's groups.
fn listing(lane: &Lane) -> BTreeMap<Arc<str>, (Phase, Arc<str>)> {
    let kafka = lane.kafka_listing().into_iter();
    let mut groups: BTreeMap<_, _> = kafka.map(|(name, phase, it)| (name, (phase, it))).collect();
    for name in lane.group_names() {
        let group = groups.entry(name.as_str().into()).or_default();
        if group.0 == Phase::Empty
            && let Some(view) = wire_group(lane, &name)
        {
            *group = (phase_of(&view), CONSUMER.into());
        }
    }
    groups
}

pub(super) async fn describe(call: Call, request: DescribeGroupsRequest) -> DescribeGroupsResponse {
    let (mut groups, mut seen) = (Vec::new(), BTreeSet::new());
    for name in request.groups.iter().filter(|name| seen.insert(*name)) {
        let found = (call.session.shard).on_group(name, |lane, name| Ok(description(lane, name)));
        let mut group = match found.await {
            Ok(Some(description)) => write_description(description),
            Ok(None) => DescribedGroup::default().with_group_state(text("Dead")),
            Err(error) => DescribedGroup::default().with_error_code(group_code(&error)),
        };
        if request.include_authorized_operations {
            group.authorized_operations = ALL_OPERATIONS;
        }
        groups.push(group.with_group_id(name.clone()));
    }
    DescribeGroupsResponse::default().with_groups(groups)
}

fn description(lane: &Lane, name: &str) -> Option<Description> {
    let Some(view) = wire_group(lane, name) else {
        let has_commits = || lane.proposed_state().offsets().has_group(name);
        let kafka = lane.kafka_description(name);
        return kafka.or_else(|| has_commits().then(Description::default));
    };
    let member =
        |it: &MemberView| Member::consumer(&it.id, WIRE_PROTOCOL, &view.topics, &it.assignment);
    Some(Description {
        phase: phase_of(&view),
        record: Record {
            protocol_type: CONSUMER.into(),
            protocol: WIRE_PROTOCOL.into(),
            members: view.members.iter().map(member).collect(),
            ..Record::default()
        },
    })
}

fn wire_group(lane: &Lane, name: &str) -> Option<GroupView> {
    let view = (!lane.kafka_has_members(name)).then(|| lane.group_view(name))?;
    view.filter(|view| view.protocol == GroupProtocol::Wire)
}

fn phase_of(view: &GroupView) -> Phase {
    match view.rebalancing {
        _ if view.members.is_empty() => Phase::Empty,
        true => Phase::Joining,
        false => Phase::Stable,
    }
}

/// The protocol, and the bytes that go with it, are shown only once they are settled.
fn write_description(Description { phase, record }: Description) -> DescribedGroup {
    let is_stable = phase == Phase::Stable;
    let settled = |bytes: Option<&Arc<[u8]>>| {
        Bytes::from_owner(bytes.filter(|_| is_stable).cloned().unwrap_or_default())
    };
    let member = |member: &Member| {
        DescribedGroupMember::default()
            .with_member_id(text(&*member.id))
            .with_group_instance_id(member.instance.as_deref().map(text))
            .with_client_id(text(&*member.client_id))
            .with_client_host(text(&*member.host))
            .with_member_metadata(settled(member.metadata(&record.protocol)))
            .with_member_assignment(settled(Some(&member.assignment)))
    };
    DescribedGroup::default()
        .with_group_state(text(phase.name()))
        .with_protocol_type(text(&*record.protocol_type))
        .with_protocol_data(text(if is_stable { &*record.protocol } else { "" }))
        .with_members(record.members.iter().map(member).collect())
}

pub(super) async fn delete(call: Call, request: DeleteGroupsRequest) -> DeleteGroupsResponse {
    let (mut results, mut seen) = (Vec::new(), BTreeSet::new());
    for name in request.groups_names.iter().filter(|it| seen.insert(*it)) {
        let deleted = call.session.shard.delete_group(name).await;
        let result = DeletableGroupResult::default().with_group_id(name.clone());
        results.push(result.with_error_code(deleted.as_ref().err().map_or(0, group_code)));
    }
    DeleteGroupsResponse::default().with_results(results)
}

/// What the lanes that this node leads say, and an error code if one may be missing. Clients ask
/// every broker, and join the lists.
pub(super) async fn on_own_lanes<T: Send + 'static>(
    call: &Call,
    list: fn(&Lane) -> T,
) -> (Vec<T>, i16) {
    let (ask_again, routes) = (
        Code::CoordinatorLoadInProgress.code(),
        call.shard().routes(),
    );
    let mut error_code = routes.catalog.lanes().next().map_or(ask_again, |_| 0);
    let is_led_elsewhere =
        |lane| (routes.cluster_status.leader(lane)).is_some_and(|node| node != routes.own);
    let mut lists = Vec::new();
    for answer in call.shard().on_every_lane(move |lane| Ok(list(lane))).await {
        match answer {
            Ok(list) => lists.push(list),
            Err(Error::NotLeader { lane, .. }) if is_led_elsewhere(lane) => {}
            Err(Error::NotLeader { .. }) => error_code = ask_again,
            Err(error) => error_code = group_code(&error),
        }
    }
    (lists, error_code)
}
