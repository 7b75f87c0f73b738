//! JoinGroup, SyncGroup, Heartbeat and LeaveGroup.
//!
//! What a group keeps is copied out of its request, so that no frame outlives its budget.

use std::sync::Arc;

use bytes::Bytes;
use kafka_protocol::messages::join_group_response::JoinGroupResponseMember;
use kafka_protocol::messages::leave_group_request::MemberIdentity;
use kafka_protocol::messages::leave_group_response::MemberResponse;
use kafka_protocol::messages::{
    HeartbeatRequest, HeartbeatResponse, JoinGroupRequest, JoinGroupResponse, LeaveGroupRequest,
    LeaveGroupResponse, SyncGroupRequest, SyncGroupResponse,
};
use kafka_protocol::protocol::StrBytes;
use millrace_broker::api::{
    JoinKafkaGroup, KafkaHeartbeat, LeaveKafkaGroup, MemberError, SyncKafkaGroup,
};
use millrace_runtime::collect_paced;
use millrace_state::kafka_groups::{
    Caller, GROUP_BYTES_MAX, Join, Joined, Member, PROTOCOLS_MAX, Protocol, Refusal, Sync,
};
use millrace_state::{Error, GroupError};

use super::call::Call;
use super::errors::{Code, group_code, member_code, refusal_code};
use super::text::text;

/// What a member takes in the leader's reply, beside its metadata.
const MEMBER_BYTES: usize = 1024;

pub(super) async fn join(
    call: Call,
    request: JoinGroupRequest,
) -> impl Future<Output = JoinGroupResponse> {
    let join = read_join(&call, &request).await;
    await_generation(call, copy(&request.group_id), join)
}

async fn await_generation(call: Call, group: Arc<str>, join: Join) -> JoinGroupResponse {
    let member_id = text(&*join.member.id);
    let error = match call.send(JoinKafkaGroup { group, join }).await {
        Ok(joined) => {
            let bytes = |member: &Member| {
                MEMBER_BYTES + member.metadata(&joined.protocol).map_or(0, |it| it.len())
            };
            call.session
                .caller
                .reserve(joined.members.iter().map(bytes).sum())
                .await;
            return write_joined(&joined);
        }
        Err(error) => error,
    };
    let member_id = match &error {
        MemberError::Refused(Refusal::MemberIdRequired { id }) => text(&**id),
        _ => member_id,
    };
    let error_code = match error {
        MemberError::Other(Error::Group(GroupError::InUse { .. })) => {
            Code::InconsistentGroupProtocol.code()
        }
        MemberError::Other(Error::LimitExceeded { .. }) => Code::GroupMaxSizeReached.code(),
        error => member_code(&error),
    };
    JoinGroupResponse::default()
        .with_error_code(error_code)
        .with_member_id(member_id)
        .with_protocol_name((call.version < 7).then(StrBytes::default))
}

async fn read_join(call: &Call, request: &JoinGroupRequest) -> Join {
    let (host, mut bytes_left) = (call.session.caller.host(), GROUP_BYTES_MAX + 1);
    let session_timeout_ms = request.session_timeout_ms.try_into().unwrap_or(0);
    // One too many is enough to be refused.
    let protocols = request
        .protocols
        .iter()
        .take(PROTOCOLS_MAX + 1)
        .map(|protocol| Protocol {
            name: copy(&protocol.name),
            metadata: copy_bytes(&protocol.metadata, &mut bytes_left),
        });
    let member = Member {
        id: copy(&request.member_id),
        instance: request.group_instance_id.as_deref().map(copy),
        client_id: copy(&call.client_id),
        host: format!("/{}", call.session.peer.ip()).into(),
        session_timeout_ms,
        // Version 0 has none.
        rebalance_timeout_ms: (request.rebalance_timeout_ms.try_into())
            .unwrap_or(session_timeout_ms),
        protocols: collect_paced::<_, Vec<_>>(protocols).await.into(),
        assignment: Arc::default(),
    };
    Join {
        member,
        protocol_type: copy(&request.protocol_type),
        takes_id_first: call.version >= 4,
        can_skip_assignment: call.version >= 9,
        random: u128::from(host.random()) << 64 | u128::from(host.random()),
    }
}

fn write_joined(joined: &Joined) -> JoinGroupResponse {
    let member = |member: &Member| {
        let metadata = member.metadata(&joined.protocol).cloned();
        JoinGroupResponseMember::default()
            .with_member_id(text(&*member.id))
            .with_group_instance_id(member.instance.as_deref().map(text))
            .with_metadata(Bytes::from_owner(metadata.unwrap_or_default()))
    };
    JoinGroupResponse::default()
        .with_generation_id(joined.generation)
        .with_protocol_type(Some(text(&*joined.protocol_type)))
        .with_protocol_name(Some(text(&*joined.protocol)))
        .with_leader(text(&*joined.leader))
        .with_skip_assignment(joined.skip_assignment)
        .with_member_id(text(&*joined.member))
        .with_members(joined.members.iter().map(member).collect())
}

pub(super) async fn sync(
    call: Call,
    request: SyncGroupRequest,
) -> impl Future<Output = SyncGroupResponse> {
    let instance = &request.group_instance_id;
    let assignments = (request.assignments.iter()).map(|it| {
        (
            copy(&it.member_id),
            copy_bytes(&it.assignment, &mut (GROUP_BYTES_MAX + 1)),
        )
    });
    let sync = Sync {
        caller: caller(&request.member_id, instance, request.generation_id),
        protocol_type: request.protocol_type.as_deref().map(copy),
        protocol: request.protocol_name.as_deref().map(copy),
        assignments: collect_paced(assignments).await,
    };
    await_assignment(call, copy(&request.group_id), sync)
}

async fn await_assignment(call: Call, group: Arc<str>, sync: Sync) -> SyncGroupResponse {
    let response = SyncGroupResponse::default();

    let synced = call.send(SyncKafkaGroup { group, sync }).await;
    call.session
        .caller
        .reserve(synced.as_ref().map_or(0, |it| it.assignment.len()))
        .await;
    match synced {
        Ok(synced) => response
            .with_protocol_type(Some(text(&*synced.protocol_type)))
            .with_protocol_name(Some(text(&*synced.protocol)))
            .with_assignment(Bytes::from_owner(synced.assignment)),
        Err(MemberError::Other(Error::Group(GroupError::InUse { .. }))) => {
            response.with_error_code(Code::UnknownMemberId.code())
        }
        Err(error) => response.with_error_code(member_code(&error)),
    }
}

pub(super) async fn heartbeat(call: Call, request: HeartbeatRequest) -> HeartbeatResponse {
    let (group, instance) = (&request.group_id, &request.group_instance_id);
    let member = caller(&request.member_id, instance, request.generation_id);
    let result = call.send(KafkaHeartbeat { group, member }).await;
    HeartbeatResponse::default().with_error_code(result.err().map_or(0, |it| member_code(&it)))
}

pub(super) async fn leave(call: Call, request: LeaveGroupRequest) -> LeaveGroupResponse {
    let is_batched = call.version >= 3;
    let named = |it: &MemberIdentity| caller(&it.member_id, &it.group_instance_id, -1);
    let members = match is_batched {
        true => collect_paced(request.members.iter().map(named)).await,
        false => vec![caller(&request.member_id, &None, -1)],
    };
    let group = &request.group_id;
    let verdicts = call.send(LeaveKafkaGroup { group, members }).await;
    let response = LeaveGroupResponse::default();
    let mut codes = match verdicts {
        Ok(verdicts) => verdicts
            .into_iter()
            .map(|it| it.as_ref().err().map_or(0, refusal_code)),
        Err(error) => return response.with_error_code(group_code(&error)),
    };
    if !is_batched {
        return response.with_error_code(codes.next().unwrap_or_default());
    }
    let members = request.members.into_iter().zip(codes);
    let members = members.map(|(member, code)| {
        MemberResponse::default()
            .with_member_id(member.member_id)
            .with_group_instance_id(member.group_instance_id)
            .with_error_code(code)
    });
    response.with_members(collect_paced(members).await)
}

pub(super) fn caller(member: &str, instance: &Option<StrBytes>, generation: i32) -> Caller {
    Caller {
        member: copy(member),
        instance: instance.as_deref().map(copy),
        generation,
    }
}

fn copy(text: &str) -> Arc<str> {
    text.into()
}

/// Cuts `bytes` short only once more than a group may hold has been copied, which it refuses.
fn copy_bytes(bytes: &[u8], bytes_left: &mut usize) -> Arc<[u8]> {
    let length = bytes.len().min(*bytes_left);
    *bytes_left -= length;
    bytes[..length].into()
}
