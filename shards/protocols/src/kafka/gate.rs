//! The reply to each Kafka request whose caller lacks the access of the request that it becomes.
//!
//! It has the request's shape, with Kafka's code for the missing right wherever a client looks for one.

use kafka_protocol::messages::*;
use kafka_protocol::protocol::Request;
use millrace_broker::api::{self, Access, Request as _};
use millrace_runtime::pace;

use super::decode::Parent;
use super::encode::Tree;

const TRANSACTION_KEY: i8 = 1;
const TOPIC_RESOURCE: i8 = 2;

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

/// For a reply that lists the request's topics and partitions: names the fields on both sides.
macro_rules! partitions {
    ($list:expr, $asked:expr, $code:expr; $name:ident, $parts:ident.$number:ident.$error:ident
     <= $asked_name:ident, $asked_parts:ident $(.$asked_number:ident)?) => {
        each!(&mut $list, $asked, |topic, asked| {
            topic.$name = asked.$asked_name;
            each!(&mut topic.$parts, asked.$asked_parts, |part, asked| {
                (part.$number, part.$error) = (asked$(.$asked_number)?, $code);
            });
        })
    };
}

/// Kafka refuses a change to a topic with the topic's code, whoever asks.
const ON_TOPIC: i16 = 29;
const ON_GROUP: i16 = 30;
const ON_CLUSTER: i16 = 31;

guards! { |request, reply, version, code|
    ApiVersionsRequest: None => reply.error_code = code;
    MetadataRequest: api::DescribeCluster::ACCESS => each!(&mut reply.topics, request.topics.unwrap_or_default(), |topic, asked| {
        (topic.name, topic.error_code) = (asked.name.or(Some(TopicName::default())), ON_TOPIC);
    });
    DescribeClusterRequest: api::ListNodes::ACCESS => reply.error_code = code;
    FindCoordinatorRequest: match request.key_type {
        TRANSACTION_KEY => api::FindTransactionCoordinator::ACCESS,
        _ => api::FindGroupCoordinator::ACCESS,
    } => match version {
        ..4 => (reply.error_code, reply.node_id, reply.port) = (code, BrokerId(-1), -1),
        _ => each!(&mut reply.coordinators, request.coordinator_keys, |found, key| {
            (found.key, found.error_code, found.node_id, found.port) = (key, code, BrokerId(-1), -1);
        }),
    };
    InitProducerIdRequest: match request.transactional_id {
        Some(_) => api::InitTransactions::ACCESS,
        None => api::InitProducer::ACCESS,
    } => {
        reply.error_code = request.transactional_id.map_or(ON_CLUSTER, |_| code);
        reply.producer_epoch = -1;
    };
    ListOffsetsRequest: api::FindOffsets::ACCESS => partitions!(reply.topics, request.topics, code;
        name, partitions.partition_index.error_code <= name, partitions.partition_index);
    OffsetForLeaderEpochRequest: api::FindEpochEnds::ACCESS => partitions!(reply.topics, request.topics, code;
        topic, partitions.partition.error_code <= topic, partitions.partition);
    DescribeProducersRequest: api::DescribeProducers::ACCESS => partitions!(reply.topics, request.topics, code;
        name, partitions.partition_index.error_code <= name, partition_indexes);
    DeleteRecordsRequest: api::DeleteRecords::ACCESS => partitions!(reply.topics, request.topics, ON_TOPIC;
        name, partitions.partition_index.error_code <= name, partitions.partition_index);
    DescribeLogDirsRequest: api::ListLocalSizes::ACCESS => reply.error_code = if version >= 3 { code } else { 0 };
    CreateTopicsRequest: api::ChangeTopics::ACCESS => each!(&mut reply.topics, request.topics, |topic, asked| {
        (topic.name, topic.error_code, topic.error_message) = (asked.name, ON_TOPIC, None);
    });
    DeleteTopicsRequest: api::ChangeTopics::ACCESS => {
        each!(&mut reply.responses, request.topic_names, |topic, name| {
            (topic.name, topic.error_code) = (Some(name), ON_TOPIC);
        });
        each!(&mut reply.responses, request.topics, |topic, asked| {
            (topic.name, topic.topic_id, topic.error_code) = (asked.name, asked.topic_id, ON_TOPIC);
        });
    };
    CreatePartitionsRequest: api::ChangeTopics::ACCESS => each!(&mut reply.results, request.topics, |topic, asked| {
        (topic.name, topic.error_code) = (asked.name, ON_TOPIC);
    });
    DescribeConfigsRequest: api::DescribeTopicConfigs::ACCESS => each!(&mut reply.results, request.resources, |it, asked| {
        (it.resource_type, it.resource_name) = (asked.resource_type, asked.resource_name);
        (it.error_code, it.error_message) = (on_resource(it.resource_type), None);
    });
    AlterConfigsRequest: api::ChangeTopics::ACCESS => each!(&mut reply.responses, request.resources, |it, asked| {
        (it.resource_type, it.resource_name) = (asked.resource_type, asked.resource_name);
        (it.error_code, it.error_message) = (on_resource(it.resource_type), None);
    });
    IncrementalAlterConfigsRequest: api::ChangeTopics::ACCESS => each!(&mut reply.responses, request.resources, |it, asked| {
        (it.resource_type, it.resource_name) = (asked.resource_type, asked.resource_name);
        (it.error_code, it.error_message) = (on_resource(it.resource_type), None);
    });
    JoinGroupRequest: api::JoinKafkaGroup::ACCESS => reply.error_code = code;
    SyncGroupRequest: api::SyncKafkaGroup::ACCESS => reply.error_code = code;
    HeartbeatRequest: api::KafkaHeartbeat::ACCESS => reply.error_code = code;
    LeaveGroupRequest: api::LeaveKafkaGroup::ACCESS => reply.error_code = code;
    OffsetCommitRequest: api::CommitOffsets::ACCESS => partitions!(reply.topics, request.topics, code;
        name, partitions.partition_index.error_code <= name, partitions.partition_index);
    OffsetFetchRequest: api::FetchOffsets::ACCESS => match version {
        ..2 => each!(&mut reply.topics, request.topics.unwrap_or_default(), |topic, asked| {
            topic.name = asked.name;
            each!(&mut topic.partitions, asked.partition_indexes, |part, number| {
                (part.partition_index, part.committed_offset, part.error_code) = (number, -1, code);
            });
        }),
        2..8 => reply.error_code = code,
        _ => each!(&mut reply.groups, request.groups, |group, asked| {
            (group.group_id, group.error_code) = (asked.group_id, code);
        }),
    };
    OffsetDeleteRequest: api::DeleteOffsets::ACCESS => reply.error_code = ON_GROUP;
    ListGroupsRequest: api::ListCoordinatedGroups::ACCESS => reply.error_code = code;
    DescribeGroupsRequest: api::DescribeKafkaGroup::ACCESS => each!(&mut reply.groups, request.groups, |group, name| {
        (group.group_id, group.error_code) = (name, code);
    });
    DeleteGroupsRequest: api::DeleteGroup::ACCESS => each!(&mut reply.results, request.groups_names, |group, name| {
        (group.group_id, group.error_code) = (name, ON_GROUP);
    });
    AddPartitionsToTxnRequest: api::AddPartitionsToTransaction::ACCESS =>
        partitions!(reply.results_by_topic_v3_and_below, request.v3_and_below_topics, code;
            name, results_by_partition.partition_index.partition_error_code <= name, partitions);
    AddOffsetsToTxnRequest: api::AddGroupToTransaction::ACCESS => reply.error_code = code;
    TxnOffsetCommitRequest: api::StageOffsets::ACCESS => partitions!(reply.topics, request.topics, code;
        name, partitions.partition_index.error_code <= name, partitions.partition_index);
    EndTxnRequest: api::EndTransaction::ACCESS => reply.error_code = code;
    WriteTxnMarkersRequest: api::AbortTransactionAt::ACCESS => each!(&mut reply.markers, request.markers, |marker, asked| {
        marker.producer_id = asked.producer_id;
        partitions!(marker.topics, asked.topics, code;
            name, partitions.partition_index.error_code <= name, partition_indexes);
    });
    DescribeUserScramCredentialsRequest: api::ListUsers::ACCESS => {
        reply.error_code = code;
        each!(&mut reply.results, request.users.unwrap_or_default(), |it, user| (it.user, it.error_code) = (user.name, code));
    };
    AlterUserScramCredentialsRequest: api::SetCredentials::ACCESS => {
        each!(&mut reply.results, request.deletions, |it, asked| (it.user, it.error_code) = (asked.name, code));
        each!(&mut reply.results, request.upsertions, |it, asked| (it.user, it.error_code) = (asked.name, code));
    };
    DescribeTransactionsRequest: api::DescribeTransaction::ACCESS =>
        each!(&mut reply.transaction_states, request.transactional_ids, |state, id| {
            (state.transactional_id, state.error_code) = (id, code);
        });
    ListTransactionsRequest: api::ListLocalTransactions::ACCESS => reply.error_code = code;
    DescribeClientQuotasRequest: api::ListQuotas::ACCESS => (reply.error_code, reply.error_message, reply.entries) = (code, None, None);
    AlterClientQuotasRequest: api::ChangeQuotas::ACCESS => each!(&mut reply.entries, request.entries, |entry, asked| {
        (entry.error_code, entry.error_message) = (code, None);
        each!(&mut entry.entity, asked.entity, |part, asked| *part = super::quotas::echo(asked));
    });
    DescribeAclsRequest: api::ListUsers::ACCESS => reply.error_code = code;
    CreateAclsRequest: api::ChangeUser::ACCESS => each!(&mut reply.results, request.creations, |it, _| it.error_code = code);
    DeleteAclsRequest: api::ChangeUser::ACCESS => each!(&mut reply.filter_results, request.filters, |it, _| it.error_code = code);
}

fn on_resource(resource_type: i8) -> i16 {
    match resource_type {
        TOPIC_RESOURCE => ON_TOPIC,
        _ => ON_CLUSTER,
    }
}
