//! The reply to each Kafka request that needs a right on the cluster, for a caller who lacks it.
//!
//! It has the request's shape, with Kafka's code for the missing right wherever a client looks for one.

use kafka_protocol::messages::*;
use kafka_protocol::protocol::Request;
use millrace_broker::api::{self, Access, Request as _};
use millrace_runtime::pace;

use super::decode::Parent;
use super::encode::Tree;

/// A part of a quota's entity, as the reply repeats it.
pub(super) fn echo_entity(
    part: alter_client_quotas_request::EntityData,
) -> alter_client_quotas_response::EntityData {
    alter_client_quotas_response::EntityData::default()
        .with_entity_type(part.entity_type)
        .with_entity_name(part.entity_name)
}

/// A request that can be refused as a whole.
pub(super) trait Refusable: Request<Response: Tree> + Parent {
    fn access(&self) -> Option<Access>;
    async fn refused(self, version: i16, code: i16) -> Self::Response;
}

/// Gives a list one default item for each that was asked, and runs the statements that set its fields.
macro_rules! each {
    (&mut $list:expr, $all:expr, |$item:ident, $asked:pat_param| $fill:expr) => {
        for $asked in $all {
            let $item = push_default(&mut $list);
            $fill;
            pace().await;
        }
    };
}

fn push_default<T: Default>(list: &mut Vec<T>) -> &mut T {
    list.push(T::default());
    list.last_mut().expect("it has just been added")
}

/// Each row is a request, its access, and the statements that fill in its refusal.
macro_rules! guards {
    (|$request:ident, $reply:ident, $version:ident, $code:ident|
     $($type:ident: $access:expr => $fill:expr;)*) => {$(
        #[allow(unused_mut, unused_variables, reason = "each row uses only some of them")]
        impl Refusable for $type {
            fn access(&self) -> Option<Access> {
                let $request = self;
                $access.into()
            }

            async fn refused(self, $version: i16, $code: i16) -> Self::Response {
                let ($request, mut $reply) = (self, <Self as Request>::Response::default());
                $fill;
                $reply
            }
        }
    )*};
}

/// For requests that are refused resource by resource, as they run.
macro_rules! unguarded {
    ($($type:ident),*) => {
        guards! { |request, reply, version, code| $($type: None => {};)* }
    };
}

unguarded! {
    ApiVersionsRequest, MetadataRequest, DescribeClusterRequest, FindCoordinatorRequest,
    InitProducerIdRequest, ListOffsetsRequest, OffsetForLeaderEpochRequest,
    DescribeProducersRequest, DeleteRecordsRequest, DescribeLogDirsRequest, CreateTopicsRequest,
    DeleteTopicsRequest, CreatePartitionsRequest, DescribeConfigsRequest, AlterConfigsRequest,
    IncrementalAlterConfigsRequest, JoinGroupRequest, SyncGroupRequest, HeartbeatRequest,
    LeaveGroupRequest, OffsetCommitRequest, OffsetFetchRequest, OffsetDeleteRequest,
    ListGroupsRequest, DescribeGroupsRequest, DeleteGroupsRequest, AddPartitionsToTxnRequest,
    AddOffsetsToTxnRequest, TxnOffsetCommitRequest, EndTxnRequest, WriteTxnMarkersRequest,
    DescribeTransactionsRequest, ListTransactionsRequest
}

guards! { |request, reply, version, code|
    DescribeUserScramCredentialsRequest: api::ListUsers::ACCESS => {
        reply.error_code = code;
        each!(&mut reply.results, request.users.unwrap_or_default(), |it, user| (it.user, it.error_code) = (user.name, code));
    };
    AlterUserScramCredentialsRequest: api::SetCredentials::ACCESS => {
        each!(&mut reply.results, request.deletions, |it, asked| (it.user, it.error_code) = (asked.name, code));
        each!(&mut reply.results, request.upsertions, |it, asked| (it.user, it.error_code) = (asked.name, code));
    };
    DescribeClientQuotasRequest: api::ListQuotas::ACCESS => (reply.error_code, reply.error_message, reply.entries) = (code, None, None);
    AlterClientQuotasRequest: api::ChangeQuotas::ACCESS => each!(&mut reply.entries, request.entries, |entry, asked| {
        (entry.error_code, entry.error_message) = (code, None);
        each!(&mut entry.entity, asked.entity, |part, asked| *part = echo_entity(asked));
    });
    DescribeAclsRequest: api::ListUsers::ACCESS => reply.error_code = code;
    CreateAclsRequest: api::AddAcls::ACCESS => each!(&mut reply.results, request.creations, |it, _| it.error_code = code);
    DeleteAclsRequest: api::AddAcls::ACCESS => each!(&mut reply.filter_results, request.filters, |it, _| it.error_code = code);
}
