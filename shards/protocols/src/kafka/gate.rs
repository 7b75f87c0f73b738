//! The permissions that each Kafka request needs, and its reply when the caller lacks one.
//!
//! A refused request never reaches its handler. Its reply has the request's shape, with Kafka's
//! code for the missing right wherever a client looks for one.

use kafka_protocol::messages::*;
use kafka_protocol::protocol::Request;
use millrace_model::Permission;
use millrace_wire::v2::Permission::{
    Admin, Group, Login, TopicRead, TopicUse, TopicWrite, Transaction,
};

use super::errors::Code;

const TRANSACTION_KEY: i8 = 1;
const TOPIC_RESOURCE: i8 = 2;

/// A request that [`Call`](super::Call) will run. There is no other way to a handler.
pub(super) trait Guarded: Request {
    fn needs(&self) -> &'static [Permission];
    fn refused(self, version: i16, code: i16) -> Self::Response;
}

/// Kafka's code for the lack of `permission`.
pub(super) fn code(permission: Permission) -> Code {
    match permission {
        TopicRead | TopicWrite | TopicUse => Code::TopicAuthorizationFailed,
        Group => Code::GroupAuthorizationFailed,
        Transaction => Code::TransactionalIdAuthorizationFailed,
        _ => Code::ClusterAuthorizationFailed,
    }
}

/// Gives `list` one default item for each of `asked`, and lets `fill` set its fields.
fn each<Asked, Item: Default>(
    list: &mut Vec<Item>,
    asked: impl IntoIterator<Item = Asked>,
    fill: impl Fn(&mut Item, Asked),
) {
    list.extend(asked.into_iter().map(|asked| {
        let mut item = Item::default();
        fill(&mut item, asked);
        item
    }));
}

/// Each row is a request, its needs, and the statements that fill in its refusal.
macro_rules! guards {
    (|$request:ident, $reply:ident, $version:ident, $code:ident|
     $($type:ident: $needs:expr => $fill:expr;)*) => {$(
        #[allow(unused_mut, unused_variables, reason = "each row uses only some of them")]
        impl Guarded for $type {
            fn needs(&self) -> &'static [Permission] {
                let $request = self;
                $needs
            }

            fn refused(self, $version: i16, $code: i16) -> Self::Response {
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
        each(&mut $list, $asked, |topic, asked| {
            topic.$name = asked.$asked_name;
            each(&mut topic.$parts, asked.$asked_parts, |part, asked| {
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
    ApiVersionsRequest: &[] => reply.error_code = code;
    MetadataRequest: &[Login] => each(&mut reply.topics, request.topics.unwrap_or_default(), |topic, asked| {
        (topic.name, topic.error_code) = (asked.name.or(Some(TopicName::default())), ON_TOPIC);
    });
    DescribeClusterRequest: &[Login] => reply.error_code = code;
    FindCoordinatorRequest: match request.key_type {
        TRANSACTION_KEY => &[Transaction],
        _ => &[Group],
    } => match version {
        ..4 => (reply.error_code, reply.node_id, reply.port) = (code, BrokerId(-1), -1),
        _ => each(&mut reply.coordinators, request.coordinator_keys, |found, key| {
            (found.key, found.error_code, found.node_id, found.port) = (key, code, BrokerId(-1), -1);
        }),
    };
    InitProducerIdRequest: match request.transactional_id {
        Some(_) => &[Transaction],
        None => &[TopicWrite],
    } => {
        reply.error_code = request.transactional_id.map_or(ON_CLUSTER, |_| code);
        reply.producer_epoch = -1;
    };
    FetchRequest: &[TopicRead] => each(&mut reply.responses, request.topics, |topic, asked| {
        (topic.topic, topic.topic_id) = (asked.topic, asked.topic_id);
        each(&mut topic.partitions, asked.partitions, |part, asked| {
            (part.partition_index, part.error_code) = (asked.partition, code);
            part.high_watermark = -1;
        });
    });
    ListOffsetsRequest: &[TopicUse] => partitions!(reply.topics, request.topics, code;
        name, partitions.partition_index.error_code <= name, partitions.partition_index);
    OffsetForLeaderEpochRequest: &[TopicUse] => partitions!(reply.topics, request.topics, code;
        topic, partitions.partition.error_code <= topic, partitions.partition);
    DescribeProducersRequest: &[TopicRead] => partitions!(reply.topics, request.topics, code;
        name, partitions.partition_index.error_code <= name, partition_indexes);
    DeleteRecordsRequest: &[Admin] => partitions!(reply.topics, request.topics, ON_TOPIC;
        name, partitions.partition_index.error_code <= name, partitions.partition_index);
    DescribeLogDirsRequest: &[Admin] => reply.error_code = if version >= 3 { code } else { 0 };
    CreateTopicsRequest: &[Admin] => each(&mut reply.topics, request.topics, |topic, asked| {
        (topic.name, topic.error_code, topic.error_message) = (asked.name, ON_TOPIC, None);
    });
    DeleteTopicsRequest: &[Admin] => {
        each(&mut reply.responses, request.topic_names, |topic, name| {
            (topic.name, topic.error_code) = (Some(name), ON_TOPIC);
        });
        each(&mut reply.responses, request.topics, |topic, asked| {
            (topic.name, topic.topic_id, topic.error_code) = (asked.name, asked.topic_id, ON_TOPIC);
        });
    };
    CreatePartitionsRequest: &[Admin] => each(&mut reply.results, request.topics, |topic, asked| {
        (topic.name, topic.error_code) = (asked.name, ON_TOPIC);
    });
    DescribeConfigsRequest: &[TopicUse] => each(&mut reply.results, request.resources, |it, asked| {
        (it.resource_type, it.resource_name) = (asked.resource_type, asked.resource_name);
        (it.error_code, it.error_message) = (on_resource(it.resource_type), None);
    });
    AlterConfigsRequest: &[Admin] => each(&mut reply.responses, request.resources, |it, asked| {
        (it.resource_type, it.resource_name) = (asked.resource_type, asked.resource_name);
        (it.error_code, it.error_message) = (on_resource(it.resource_type), None);
    });
    IncrementalAlterConfigsRequest: &[Admin] => each(&mut reply.responses, request.resources, |it, asked| {
        (it.resource_type, it.resource_name) = (asked.resource_type, asked.resource_name);
        (it.error_code, it.error_message) = (on_resource(it.resource_type), None);
    });
    JoinGroupRequest: &[Group] => reply.error_code = code;
    SyncGroupRequest: &[Group] => reply.error_code = code;
    HeartbeatRequest: &[Group] => reply.error_code = code;
    LeaveGroupRequest: &[Group] => reply.error_code = code;
    OffsetCommitRequest: &[Group, TopicRead] => partitions!(reply.topics, request.topics, code;
        name, partitions.partition_index.error_code <= name, partitions.partition_index);
    OffsetFetchRequest: &[Group] => match version {
        ..2 => each(&mut reply.topics, request.topics.unwrap_or_default(), |topic, asked| {
            topic.name = asked.name;
            each(&mut topic.partitions, asked.partition_indexes, |part, number| {
                (part.partition_index, part.committed_offset, part.error_code) = (number, -1, code);
            });
        }),
        2..8 => reply.error_code = code,
        _ => each(&mut reply.groups, request.groups, |group, asked| {
            (group.group_id, group.error_code) = (asked.group_id, code);
        }),
    };
    OffsetDeleteRequest: &[Admin] => reply.error_code = ON_GROUP;
    ListGroupsRequest: &[Group] => reply.error_code = code;
    DescribeGroupsRequest: &[Group] => each(&mut reply.groups, request.groups, |group, name| {
        (group.group_id, group.error_code) = (name, code);
    });
    DeleteGroupsRequest: &[Admin] => each(&mut reply.results, request.groups_names, |group, name| {
        (group.group_id, group.error_code) = (name, ON_GROUP);
    });
    AddPartitionsToTxnRequest: &[Transaction, TopicWrite] =>
        partitions!(reply.results_by_topic_v3_and_below, request.v3_and_below_topics, code;
            name, results_by_partition.partition_index.partition_error_code <= name, partitions);
    AddOffsetsToTxnRequest: &[Transaction, Group] => reply.error_code = code;
    TxnOffsetCommitRequest: &[Transaction, Group, TopicRead] => partitions!(reply.topics, request.topics, code;
        name, partitions.partition_index.error_code <= name, partitions.partition_index);
    EndTxnRequest: &[Transaction] => reply.error_code = code;
    WriteTxnMarkersRequest: &[Admin] => each(&mut reply.markers, request.markers, |marker, asked| {
        marker.producer_id = asked.producer_id;
        partitions!(marker.topics, asked.topics, code;
            name, partitions.partition_index.error_code <= name, partition_indexes);
    });
    DescribeTransactionsRequest: &[Transaction] =>
        each(&mut reply.transaction_states, request.transactional_ids, |state, id| {
            (state.transactional_id, state.error_code) = (id, code);
        });
    ListTransactionsRequest: &[Transaction] => reply.error_code = code;
    DescribeAclsRequest: &[Admin] => reply.error_code = code;
    CreateAclsRequest: &[Admin] => each(&mut reply.results, request.creations, |it, _| it.error_code = code);
    DeleteAclsRequest: &[Admin] => each(&mut reply.filter_results, request.filters, |it, _| it.error_code = code);
}

fn on_resource(resource_type: i8) -> i16 {
    match resource_type {
        TOPIC_RESOURCE => ON_TOPIC,
        _ => ON_CLUSTER,
    }
}
