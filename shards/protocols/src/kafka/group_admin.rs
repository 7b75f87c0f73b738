//! ListGroups, DescribeGroups and DeleteGroups, over the groups of every protocol.

use std::collections::BTreeSet;
use std::sync::Arc;

use bytes::Bytes;
use kafka_protocol::messages::delete_groups_response::DeletableGroupResult;
use kafka_protocol::messages::describe_groups_response::{DescribedGroup, DescribedGroupMember};
use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::messages::{
    DeleteGroupsRequest, DeleteGroupsResponse, DescribeGroupsRequest, DescribeGroupsResponse,
    ListGroupsRequest, ListGroupsResponse,
};
use millrace_broker::api::{
    CoordinatedGroups, DeleteGroup, DescribeKafkaGroup, GroupAdminError, ListCoordinatedGroups,
};
use millrace_model::acl::ResourceType;
use millrace_runtime::{collect_paced, pace};
use millrace_state::Error;
use millrace_state::kafka_groups::{Description, Member, Phase};

use super::acls::operation_bits;
use super::call::Call;
use super::errors::{Code, group_code};
use super::listing::Listing;
use super::text::text;
use crate::connection::Reply;

pub(super) async fn list(call: Call, request: ListGroupsRequest) -> ListGroupsResponse {
    let filter = request
        .states_filter
        .into_iter()
        .map(|it| it.to_ascii_lowercase());
    let filter: BTreeSet<String> = collect_paced(filter).await;
    let mut response = ListGroupsResponse::default();
    let CoordinatedGroups { groups, error } = match call.send(ListCoordinatedGroups).await {
        Ok(listed) => listed,
        Err(error) => return response.with_error_code(group_code(&error)),
    };
    response.error_code = match error {
        None => 0,
        Some(Error::NotLeader { .. }) => Code::CoordinatorLoadInProgress.code(),
        Some(error) => group_code(&error),
    };
    for (name, summary) in groups {
        pace().await;
        let state = summary.phase.name();
        if filter.is_empty() || filter.contains(&state.to_lowercase()) {
            let group = ListedGroup::default()
                .with_group_id(text(&*name).into())
                .with_protocol_type(text(&*summary.protocol_type))
                .with_group_state(text(state));
            response.groups.push(group);
        }
    }
    response
}

pub(super) async fn describe(call: Call, request: DescribeGroupsRequest) -> Reply {
    let (mut groups, mut seen) = (Listing::new(&call), BTreeSet::new());
    for name in &request.groups {
        pace().await;
        if !seen.insert(name) {
            continue;
        }
        let found = call.send(DescribeKafkaGroup { group: name });
        let mut group = match found.await {
            Ok(Some(description)) => write_description(description),
            Ok(None) => DescribedGroup::default().with_group_state(text("Dead")),
            Err(error) => DescribedGroup::default().with_error_code(group_code(&error)),
        };
        if request.include_authorized_operations {
            let allowed = call.session.caller.operations(ResourceType::Group, name);
            group.authorized_operations = operation_bits(ResourceType::Group, allowed);
        }
        groups.push(group.with_group_id(name.clone())).await;
    }
    groups.reply(DescribeGroupsResponse::default(), |it| &mut it.groups)
}

/// The protocol, and the bytes that go with it, are shown only while the group is stable.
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
    for name in &request.groups_names {
        pace().await;
        if !seen.insert(name) {
            continue;
        }
        let error_code = match call.send(DeleteGroup { group: name }).await {
            Ok(()) => 0,
            Err(
                GroupAdminError::Other(error)
                | GroupAdminError::Queues(error)
                | GroupAdminError::OffsetOutOfRange { error, .. },
            ) => group_code(&error),
        };
        let result = DeletableGroupResult::default().with_group_id(name.clone());
        results.push(result.with_error_code(error_code));
    }
    DeleteGroupsResponse::default().with_results(results)
}
