//! What each Wire v2 command and each Kafka API needs, and which of them obey a topic's policy.

use std::fmt::Debug;

use kafka_protocol::messages::*;
use kafka_protocol::protocol::Request;
use millrace_wire::kafka::Api;
use millrace_wire::v2::extension::{FetchPosition, FetchRecords, FilterText, PublishRecords};
use millrace_wire::v2::{Acks, Command, Producer};

use super::callers::{Caller, IDEMPOTENT, USE};
use super::case::Case;
use super::deployment::LOCKED;
use super::sessions::{open_kafka, try_call};
use super::teams::Names;
use crate::security::AUTHORIZATION;
use crate::support::kafka::{Kafka, batch, name, text};
use crate::support::payload::request_line;
use crate::support::{Client, kafka};

/// For anonymous callers too.
const OPEN: &str = "-";
/// For no client.
const INTERNAL: &str = "!";

/// Anonymous callers need these to log in, as each other row does.
pub const KAFKA_LOGIN: [i16; 3] = [
    ApiVersionsRequest::KEY,
    SaslHandshakeRequest::KEY,
    SaslAuthenticateRequest::KEY,
];

const GROUP: &str = "topic=absent group=g member=m generation=1 partition=0 offset=0";
const MEMBER: &str = "topic=locked group=g member=m generation=1 partition=0 offset=0 offsets=P0:0";
const TXN: &str = "transactional_id=x producerId=1 epoch=0";
const STREAM: &str =
    "topic=locked key=k match_id=k version=1 from_version=1 to_version=1 message=m";
const READ: &str = "topic=locked partition=0 offset=0 from_offset=0 group=g member=m key=k";
const WRITE: &str = "topic=locked partition=0 message=m producerId=1 seqNum=1 epoch=0 group=g";
const TXN_WRITE: &str = "topic=locked partition=0 message=m producerId=1 seqNum=1 epoch=0 \
    transactional_id=x key=k version=1";

/// Names, what they need, and their fields.
#[rustfmt::skip]
const WIRE: &[(&str, &str, &str)] = &[
    ("AUTH HELP EXIT NEGOTIATE", OPEN, ""),
    ("LIST_NODES SET_TOKEN", "", ""),
    ("CREATE CREATE_TOPIC", "a", "topic=/"),
    ("ALTER_TOPIC_CONFIG ALTER_TOPIC DELETE TRUNCATE TRUNCATE_INSTANCE", "a", "topic=absent"),
    ("LIST_CLUSTER CLUSTER_STATUS ELECT_LEADER REASSIGN_PARTITION CHANGE_CLUSTER", "a", ""),
    ("RESET_GROUP SET_GROUP_FILTER DELETE_GROUP CONFIGURE_QUEUE REDRIVE", "a", GROUP),
    ("ABORT_TRANSACTION LIST_USERS CHANGE_USER SET_SIGNING_SECRET BACKUP", "a", TXN),
    ("LIST_QUOTAS CHANGE_QUOTAS", "a", ""),
    ("LIST_ACLS CHANGE_ACLS", "a", ""),
    ("LIST", "r", ""),
    ("DESCRIBE_TOPIC LOCATE_TOPIC", USE, READ),
    ("METADATA DESCRIBE LIST_OFFSETS BROWSE_MESSAGES FIND_RECORDS FETCH_RECORDS", "r", READ),
    ("CHECK_EPOCH", "r", READ),
    ("READ_STREAM READ_SNAPSHOT STREAM_VERSION READ_STREAM_HISTORY", "r", STREAM),
    ("AGGREGATE_REPLAY_PROOF AGGREGATE_EVENT_RANGE_READ", "r", STREAM),
    ("CONSUME STREAM POP", "rg", READ),
    ("PUBLISH PUBLISH_RECORDS SCHEDULE_RECORDS", "w", WRITE),
    ("APPEND_STREAM SAVE_SNAPSHOT", "w", STREAM),
    ("HEARTBEAT JOIN_GROUP SYNC_GROUP LEAVE_GROUP COMMIT_OFFSET BATCH_COMMIT", "rg", MEMBER),
    ("REGISTER_GROUP", "rg", MEMBER),
    ("GROUP_STATUS LIST_GROUPS DESCRIBE_GROUP", "g", GROUP),
    ("FETCH_OFFSET", "g", "group=g"),
    ("FIND_COORDINATOR", "g", GROUP),
    ("FIND_COORDINATOR INIT_PRODUCER_ID BEGIN_TXN END_TXN TXN_STATUS", "t", TXN),
    ("LIST_TRANSACTIONS DESCRIBE_TRANSACTION LIST_HALVES", "t", TXN),
    ("SEND_OFFSETS_TO_TXN", "rgt", TXN),
    ("TXN_PUBLISH TXN_APPEND_STREAM TXN_PUBLISH_RECORDS PREPARE_HALF", "wt", TXN_WRITE),
    // These name a topic through a receipt or a handle, which `security::policies` tries.
    ("ACK NACK NACK_DELAYED DEAD_LETTER EXTEND", "rg", ""),
    ("TXN_ACK", "rgt", TXN),
    ("RECALL", "w", ""),
    ("SETTLE_HALF POLL_CHECKS", "wt", ""),
    ("REPLICATE_MESSAGE REPLICATE_SNAPSHOT LIST_SNAPSHOTS FETCH_SNAPSHOT", INTERNAL, ""),
    ("CATCHUP_SNAPSHOTS RAFT_APPLY INTERNAL_BATCH JOIN_CLUSTER LEAVE_CLUSTER", INTERNAL, ""),
    ("HEARTBEAT_CLUSTER REPLICA_CATCHUP BOOTSTRAP_BEGIN BOOTSTRAP_CHUNK", INTERNAL, ""),
    ("BOOTSTRAP_RELEASE", INTERNAL, ""),
];

pub struct WireRow {
    pub command: Command,
    pub needs: &'static str,
    pub line: &'static str,
}

pub fn wire_rows() -> impl Iterator<Item = WireRow> {
    WIRE.iter().flat_map(|&(names, needs, line)| {
        names.split(' ').map(move |name| WireRow {
            command: command(name),
            needs,
            line,
        })
    })
}

pub fn command(name: &str) -> Command {
    let found = Command::ALL.iter().find(|it| it.name() == Some(name));
    *found.unwrap_or_else(|| panic!("{name} is no command"))
}

/// The request with the fields of `line`, or for a binary command one to `topic`.
pub fn payload(command: Command, topic: &str, line: &str) -> Vec<u8> {
    let mut out = Vec::new();
    match command {
        Command::FETCH_RECORDS => FetchRecords {
            wait_ms: 0,
            bytes_max: 1024,
            partitions: vec![FetchPosition {
                topic,
                partition: 0,
                offset: 0,
            }],
            filter: FilterText::default(),
        }
        .encode(&mut out),
        Command::PUBLISH_RECORDS | Command::SCHEDULE_RECORDS | Command::TXN_PUBLISH_RECORDS => {
            PublishRecords {
                topic,
                partition: 0,
                acks: Acks::All,
                idempotent: command == Command::TXN_PUBLISH_RECORDS,
                producer: Producer {
                    id: "p",
                    epoch: 0,
                    sequence: 1,
                },
                batch: &batch(&["m"]),
            }
            .encode(&mut out);
        }
        Command::PREPARE_HALF => out = request_line(&WRITE.replace(LOCKED, topic)),
        _ => out = request_line(line),
    }
    out
}

/// The refusal for lack of a right, if that is the answer.
fn wire_refusal(mut client: Client, command: Command, line: &str) -> Option<&'static str> {
    client
        .try_send(command.0, payload(command, LOCKED, line))
        .unwrap();
    if command == Command::EXIT {
        client.assert_closed("as it asked");
        return None;
    }
    // FETCH_RECORDS has a result for each partition, inside a success.
    let reply = String::from_utf8_lossy(&client.receive().payload).into_owned();
    AUTHORIZATION.into_iter().find(|code| reply.contains(code))
}

/// At each node, without following redirects: the node that is asked makes the check.
pub fn wire(case: &Case) {
    let [anonymous, internal, unpermitted, unlisted] = AUTHORIZATION.map(Some);
    let mut wrong = Vec::new();
    for WireRow {
        command,
        needs,
        line,
    } in wire_rows()
    {
        let (needs, expected) = match (needs, case.caller) {
            // Opening the connection has sent it, and a second one would end that.
            (OPEN, _) if command == Command::NEGOTIATE => continue,
            (OPEN, _) => ("", None),
            (INTERNAL, _) => ("a", internal),
            (_, Caller::Anonymous) => (needs, anonymous),
            (_, Caller::Unpermitted) => (needs, unpermitted),
            (_, Caller::Outsider) if line.contains(LOCKED) => (needs, unlisted),
            (_, Caller::Outsider) => continue,
            (_, Caller::Permitted | Caller::Administrator) => (needs, None),
        };
        for user in case.caller.users(needs) {
            for node in 0..case.deployment.size() {
                let client = case.deployment.open(node, user.as_deref());
                let found = wire_refusal(client, command, line);
                if found != expected {
                    wrong.push(format!(
                        "{command} as {user:?}: {found:?}, not {expected:?}"
                    ));
                }
            }
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

fn one<T: Default>(list: &mut Vec<T>) -> &mut T {
    list.push(T::default());
    &mut list[0]
}

/// Sends a request, and returns its reply as text, or `None` if the connection closes.
type SendRequest = Box<dyn Fn(&mut Kafka) -> Option<String>>;

pub struct KafkaRow {
    pub api: &'static Api,
    pub needs: &'static str,
    pub names_topic: bool,
    /// As text.
    pub request: String,
    pub send: SendRequest,
}

fn kafka_row<R>(needs: &'static str, topic: &str, fill: impl FnOnce(&mut R)) -> KafkaRow
where
    R: Request<Response: Debug> + Default + Debug + 'static,
{
    let (api, mut request) = (Api::find(R::KEY).unwrap().1, R::default());
    // The versions that name topics, one group and one key.
    let version = match api.name {
        "Fetch" | "Metadata" | "Produce" => 9,
        _ => api.version_max.min(3).max(R::VERSIONS.min),
    };
    fill(&mut request);
    KafkaRow {
        api,
        needs,
        names_topic: format!("{request:?}").contains(topic),
        request: format!("{request:?}"),
        send: Box::new(move |client| Some(format!("{:?}", try_call(client, version, &request)?))),
    }
}

/// The requests that obey a topic's policy name `topic`.
pub fn kafka_rows(topic: &str) -> Vec<KafkaRow> {
    kafka_rows_naming(Names {
        topic,
        changed_topic: "absent",
        group: "g",
        id: "x",
    })
}

#[rustfmt::skip]
pub fn kafka_rows_naming(names: Names) -> Vec<KafkaRow> {
    let Names { topic, changed_topic: changed, .. } = names;
    macro_rules! rows {
        ($r:ident; $($type:ident $needs:expr => $fill:expr;)*) => {
            vec![$(kafka_row($needs, topic, |$r: &mut $type| { _ = &$r; $fill; })),*]
        };
    }
    macro_rules! topic {
        ($list:expr, $name:ident = $topic:expr, $parts:ident) => {{
            let item = one(&mut $list);
            item.$name = name($topic);
            one(&mut item.$parts);
        }};
    }
    let (id, group) = (|| TransactionalId(text(names.id)), || GroupId(text(names.group)));
    rows! { r;
        ProduceRequest "w" => *r = kafka::produce(topic, 0, &batch(&["m"]));
        FetchRequest "r" => *r = kafka::fetch(topic, &[(0, 0)]).with_max_wait_ms(0);
        ListOffsetsRequest USE => *r = kafka::list_offsets(topic, 0, -1);
        OffsetForLeaderEpochRequest USE => topic!(r.topics, topic = topic, partitions);
        MetadataRequest "" => r.topics = Some(Vec::new());
        MetadataRequest USE => *r = kafka::metadata(&[topic]);
        DescribeClusterRequest "" => {};
        DescribeProducersRequest "r" => topic!(r.topics, name = topic, partition_indexes);
        DescribeConfigsRequest USE => {
            let resource = one(&mut r.resources);
            (resource.resource_type, resource.resource_name) = (2, text(topic));
        };
        CreateTopicsRequest "a" => one(&mut r.topics).name = name(changed);
        DeleteTopicsRequest "a" => r.topic_names = vec![name(changed)];
        CreatePartitionsRequest "a" => {
            let grown = one(&mut r.topics);
            (grown.name, grown.count) = (name(changed), 9);
        };
        DeleteRecordsRequest "a" => topic!(r.topics, name = changed, partitions);
        DescribeLogDirsRequest "a" => {};
        DescribeClientQuotasRequest "a" => {};
        AlterClientQuotasRequest "a" => one(&mut r.entries);
        AlterConfigsRequest "a" => {
            let resource = one(&mut r.resources);
            (resource.resource_type, resource.resource_name) = (2, text(changed));
        };
        IncrementalAlterConfigsRequest "a" => {
            let resource = one(&mut r.resources);
            (resource.resource_type, resource.resource_name) = (2, text(changed));
        };
        DescribeAclsRequest "a" => {};
        CreateAclsRequest "a" => one(&mut r.creations);
        DeleteAclsRequest "a" => one(&mut r.filters);
        DescribeUserScramCredentialsRequest "a" => {};
        AlterUserScramCredentialsRequest "a" => one(&mut r.upsertions);
        DeleteGroupsRequest "a" => r.groups_names = vec![group()];
        OffsetDeleteRequest "a" => r.group_id = group();
        WriteTxnMarkersRequest "a" => topic!(one(&mut r.markers).topics, name = changed, partition_indexes);
        FindCoordinatorRequest "g" => r.key = text(names.group);
        JoinGroupRequest "g" => r.group_id = group();
        SyncGroupRequest "g" => r.group_id = group();
        HeartbeatRequest "g" => r.group_id = group();
        LeaveGroupRequest "g" => r.group_id = group();
        ListGroupsRequest "" => {};
        DescribeGroupsRequest "g" => r.groups = vec![group()];
        OffsetFetchRequest "g" => r.group_id = group();
        OffsetCommitRequest "rg" => { r.group_id = group(); topic!(r.topics, name = topic, partitions) };
        InitProducerIdRequest IDEMPOTENT => r.transactional_id = None;
        InitProducerIdRequest "t" => r.transactional_id = Some(id());
        FindCoordinatorRequest "t" => (r.key, r.key_type) = (text(names.id), 1);
        EndTxnRequest "t" => r.transactional_id = id();
        ListTransactionsRequest "" => {};
        DescribeTransactionsRequest "t" => r.transactional_ids = vec![id()];
        AddOffsetsToTxnRequest "gt" => (r.transactional_id, r.group_id) = (id(), group());
        AddPartitionsToTxnRequest "wt" => {
            r.v3_and_below_transactional_id = id();
            topic!(r.v3_and_below_topics, name = topic, partitions)
        };
        TxnOffsetCommitRequest "rgt" => {
            (r.transactional_id, r.group_id) = (id(), group());
            topic!(r.topics, name = topic, partitions)
        };
    }
}

/// At each node, as [`wire`].
pub fn kafka(case: &Case) {
    let mut wrong = Vec::new();
    for node in case.deployment.nodes() {
        assert_eq!(
            node.kafka()
                .call(3, &ApiVersionsRequest::default())
                .error_code,
            0
        );
        let rows = kafka_rows(LOCKED).into_iter();
        for row in rows.filter(|row| row.names_topic || case.caller != Caller::Outsider) {
            for user in case.caller.users(row.needs) {
                let reply = (row.send)(&mut open_kafka(node, user.as_deref()));
                let is_right = match (&reply, case.caller) {
                    (reply, Caller::Anonymous) => reply.is_none(),
                    (Some(reply), caller) => is_unauthorized(reply) != caller.is_admitted(),
                    (None, _) => false,
                };
                if !is_right {
                    wrong.push(format!("{} as {user:?}: {reply:?}", row.api.name));
                }
            }
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

pub fn is_unauthorized(reply: &str) -> bool {
    let has = |code| {
        [',', ' ']
            .iter()
            .any(|end| reply.contains(&format!("error_code: {code}{end}")))
    };
    [29, 30, 31, 53].into_iter().any(has)
}
