//! Fails when the broker gains a request type, an adapter, a command or an API that has no row.

use std::collections::BTreeSet;

use millrace_shards::rocketmq::{grpc, remoting};
use millrace_wire::kafka::APIS;
use millrace_wire::v2::Command;

use super::deployment::{LOCKED, Protocol};
use super::permissions::{KAFKA_LOGIN, kafka_rows, wire_rows};
use super::reads;
use super::rocketmq::rows::{Handles, rows};
use super::rocketmq::rules::READS;
use super::teams::OWN;
use super::writes::Path;
use crate::support::{files_under, project_file};

/// Each type that implements `Request`, and the Wire v2 commands, Kafka APIs, remoting codes and gRPC
/// methods that reach it.
#[rustfmt::skip]
const REQUESTS: &[(&str, &str)] = &[
    ("AbortTransaction", "ABORT_TRANSACTION"),
    ("AbortTransactionAt", "WriteTxnMarkers"),
    ("AckInTransaction", "TXN_ACK"),
    ("AddAcls", "CHANGE_ACLS CreateAcls"),
    ("AddGroupToTransaction", "AddOffsetsToTxn"),
    ("AddPartitionsToTransaction", "AddPartitionsToTxn"),
    ("AppendEvent", "APPEND_STREAM TXN_APPEND_STREAM"),
    ("AwaitReply", "310"),
    ("BeginBackup", "BACKUP"),
    ("BeginPull", "11 361"),
    ("BeginTransaction", "BEGIN_TXN"),
    ("ChangeCluster", "REASSIGN_PARTITION CHANGE_CLUSTER"),
    ("ChangeQuotas", "CHANGE_QUOTAS AlterClientQuotas"),
    ("ChangeTopic", "CREATE ALTER_TOPIC_CONFIG CREATE_TOPIC ALTER_TOPIC DELETE TRUNCATE \
        TRUNCATE_INSTANCE 17 215 310 QueryRoute"),
    ("ChangeTopics", "CreateTopics DeleteTopics CreatePartitions AlterConfigs \
        IncrementalAlterConfigs"),
    ("ChangeUser", "CHANGE_USER SET_SIGNING_SECRET"),
    ("CheckEpoch", "CHECK_EPOCH"),
    ("CheckTransaction", "TXN_PUBLISH TXN_PUBLISH_RECORDS"),
    ("CommitOffsets", "COMMIT_OFFSET BATCH_COMMIT OffsetCommit"),
    ("ConfigureQueue", "CONFIGURE_QUEUE"),
    ("DeleteGroup", "DELETE_GROUP DeleteGroups 207"),
    ("DeleteOffsets", "OffsetDelete"),
    ("DeleteRecords", "DeleteRecords"),
    ("DescribeBroker", "DescribeConfigs"),
    ("DescribeClients", "203"),
    ("DescribeCluster", "Metadata 105 106 28 216 100 101 102 QueryRoute QueryAssignment"),
    ("DescribeGroup", "DESCRIBE_GROUP 208"),
    ("DescribeKafkaGroup", "DescribeGroups"),
    ("DescribeProducers", "DescribeProducers"),
    ("DescribeTopic", "DESCRIBE_TOPIC LOCATE_TOPIC"),
    ("DescribeTopicConfigs", "DescribeConfigs"),
    ("DescribeTransaction", "TXN_STATUS DESCRIBE_TRANSACTION DescribeTransactions"),
    ("ElectLeader", "ELECT_LEADER"),
    ("EndTransaction", "END_TXN EndTxn"),
    ("Fetch", "FETCH_RECORDS CONSUME STREAM BROWSE_MESSAGES Fetch"),
    ("FetchChanges", "FETCH_RECORDS Fetch"),
    ("FetchConverted", "CONSUME STREAM BROWSE_MESSAGES 11 361 12 33"),
    ("FetchOffsets", "FETCH_OFFSET OffsetFetch"),
    ("FindEpochEnds", "OffsetForLeaderEpoch"),
    ("FindGroupCoordinator", "FIND_COORDINATOR FindCoordinator"),
    ("FindOffsets", "ListOffsets 29 32 202"),
    ("FindRecords", "FIND_RECORDS 12"),
    ("FindTopicAsReader", "LIST_OFFSETS DESCRIBE METADATA"),
    ("FindTransactionCoordinator", "FIND_COORDINATOR FindCoordinator"),
    ("GetGroupStatus", "GROUP_STATUS"),
    ("GetRocketMqGroup", "400 Telemetry"),
    ("GetStreamVersion", "STREAM_VERSION"),
    ("Heartbeat", "HEARTBEAT"),
    ("InitProducer", "InitProducerId"),
    ("InitTransactions", "INIT_PRODUCER_ID InitProducerId"),
    ("JoinAsClient", "34"),
    ("JoinGroup", "JOIN_GROUP"),
    ("JoinKafkaGroup", "JoinGroup"),
    ("KafkaHeartbeat", "Heartbeat"),
    ("LeaveGroup", "LEAVE_GROUP"),
    ("LeaveKafkaGroup", "LeaveGroup"),
    ("ListAcls", "LIST_ACLS DescribeAcls"),
    ("ListClientIds", "38"),
    ("ListCoordinatedGroups", "ListGroups"),
    ("ListGroups", "LIST_GROUPS"),
    ("ListHalves", "LIST_HALVES"),
    ("ListLocalSizes", "DescribeLogDirs"),
    ("ListLocalTransactions", "ListTransactions"),
    ("ListMembers", "LIST_CLUSTER"),
    ("ListNodes", "LIST_NODES DescribeCluster"),
    ("ListOffsets", "CONSUME LIST_OFFSETS DESCRIBE 30 31 202"),
    ("ListQuotas", "LIST_QUOTAS DescribeClientQuotas"),
    ("ListTopicGroups", "300"),
    ("ListTopicTransactions", "LIST_TRANSACTIONS"),
    ("ListTopics", "Metadata 206"),
    ("ListTopicsAsReader", "LIST"),
    ("ListTransactions", "LIST_TRANSACTIONS"),
    ("ListUsers", "LIST_USERS DescribeUserScramCredentials"),
    ("Lock", "41 42"),
    ("PollChecks", "POLL_CHECKS 34 Telemetry"),
    ("Pop", "POP 200050 ReceiveMessage"),
    ("PrepareHalf", "PREPARE_HALF 310 SendMessage"),
    ("ProveReplay", "AGGREGATE_REPLAY_PROOF"),
    ("Publish", "PUBLISH PUBLISH_RECORDS SCHEDULE_RECORDS Produce TXN_PUBLISH TXN_PUBLISH_RECORDS \
        10 310 320 SendMessage"),
    ("PublishCopy", "36 310"),
    ("ReadBackup", "BACKUP"),
    ("ReadEvents", "READ_SNAPSHOT READ_STREAM READ_STREAM_HISTORY"),
    ("ReadReplayRange", "AGGREGATE_EVENT_RANGE_READ"),
    ("RecallTimer", "RECALL 370 RecallMessage"),
    ("Redrive", "REDRIVE"),
    ("RegisterGroup", "REGISTER_GROUP"),
    ("RemoveAcls", "CHANGE_ACLS DeleteAcls"),
    ("ReportCluster", "CLUSTER_STATUS"),
    ("ResetGroup", "RESET_GROUP"),
    ("ResetGroupOffsets", "222"),
    ("SaveSnapshot", "SAVE_SNAPSHOT"),
    ("SendReply", "324 325"),
    ("SetCredentials", "AlterUserScramCredentials"),
    ("SetGroupFilter", "SET_GROUP_FILTER"),
    ("SetRocketMqGroup", "200 401"),
    ("SetToken", "SET_TOKEN"),
    ("Settle", "ACK NACK NACK_DELAYED DEAD_LETTER EXTEND 200051 200053 AckMessage \
        ChangeInvisibleDuration ForwardMessageToDeadLetterQueue"),
    ("SettleHalf", "SETTLE_HALF 37 EndTransaction"),
    ("SettleOffset", "14 15"),
    ("StageOffsets", "SEND_OFFSETS_TO_TXN TxnOffsetCommit"),
    ("StartPosition", "CONSUME STREAM"),
    ("Subscribe", "STREAM"),
    ("SyncGroup", "SYNC_GROUP"),
    ("SyncKafkaGroup", "SyncGroup"),
    ("WaitForChecks", "34 Telemetry"),
];

/// The types that implement a trait in the source under `folder`.
fn implementors(folder: &str, trait_name: &str) -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    for file in files_under(&project_file(folder)) {
        let source = std::fs::read_to_string(file).unwrap();
        let code = source
            .lines()
            .filter(|line| !line.trim_start().starts_with("//"));
        let words = Vec::from_iter(code.flat_map(str::split_whitespace));
        for found in words.windows(3) {
            if found[0].rsplit("::").next() == Some(trait_name) && found[1] == "for" {
                let name = found[2].trim_start_matches('&').split('<').next();
                names.extend(name.map(String::from));
            }
        }
    }
    names
}

#[track_caller]
fn assert_rows<'a>(table: &str, rows: impl IntoIterator<Item = &'a str>, all: BTreeSet<String>) {
    let rows = BTreeSet::from_iter(rows.into_iter().map(String::from));
    let missing = Vec::from_iter(all.difference(&rows));
    assert!(missing.is_empty(), "{table} has no row for {missing:?}");
    let stale = Vec::from_iter(rows.difference(&all));
    assert!(stale.is_empty(), "{table} has stale rows for {stale:?}");
}

fn rocketmq_kinds(protocol: Protocol) -> Vec<String> {
    let rows = rows(protocol, OWN, &Handles::default());
    rows.iter().map(|row| row.request.kind()).collect()
}

#[test]
fn every_request_type_has_a_row_with_commands_that_are_tried() {
    let types = implementors("shards/broker/src/api", "Request");
    assert_rows("REQUESTS", REQUESTS.iter().map(|row| row.0), types);
    let wire = wire_rows().map(|row| row.command.name().unwrap());
    let tried = wire.chain(kafka_rows(LOCKED).into_iter().map(|row| row.api.name));
    let rocketmq = [Protocol::RocketMq, Protocol::RocketMqGrpc].map(rocketmq_kinds);
    let tried = BTreeSet::from_iter(tried.map(String::from).chain(rocketmq.concat()));
    for (request, commands) in REQUESTS {
        for command in commands.split(' ') {
            assert!(
                tried.contains(command),
                "{request}: nothing tries {command:?}"
            );
        }
    }
}

#[test]
fn every_adapter_is_a_protocol() {
    let adapters = ["Adapter", "Service"].map(|it| implementors("shards/protocols/src", it));
    let adapters = adapters.into_iter().flatten().collect();
    assert_rows("Protocol", Protocol::ALL.map(Protocol::adapter), adapters);
}

#[test]
fn every_command_and_api_has_a_row_of_permissions() {
    let commands = Command::ALL.iter().map(Command::to_string).collect();
    assert_rows(
        "WIRE",
        wire_rows().map(|row| row.command.name().unwrap()),
        commands,
    );
    let apis = APIS.iter().filter(|api| !KAFKA_LOGIN.contains(&api.key));
    let names = kafka_rows(LOCKED).into_iter().map(|row| row.api.name);
    assert_rows(
        "kafka_rows",
        names,
        apis.map(|api| api.name.into()).collect(),
    );
}

#[test]
fn every_remoting_request_and_grpc_method_has_a_row() {
    let codes = remoting::REQUESTS.iter().map(|(code, _)| code.to_string());
    let methods = grpc::method_names().map(String::from);
    for (protocol, all) in [
        (Protocol::RocketMq, codes.collect()),
        (Protocol::RocketMqGrpc, methods.collect()),
    ] {
        let kinds = rocketmq_kinds(protocol);
        assert_rows("rocketmq::rows", kinds.iter().map(String::as_str), all);
    }
}

fn commands_of(requests: &[&str]) -> BTreeSet<String> {
    let rows = REQUESTS.iter().filter(|row| requests.contains(&row.0));
    rows.flat_map(|row| row.1.split(' '))
        .map(String::from)
        .collect()
}

#[test]
fn every_command_that_moves_records_meets_the_rules_for_them() {
    let paths = Protocol::ALL.into_iter().flat_map(Path::all);
    let writes = commands_of(&["Publish", "AppendEvent", "SaveSnapshot", "PrepareHalf"]);
    assert_rows("writes::Path", paths.map(|path| path.command()), writes);
    let tried = reads::WIRE.iter().map(|row| row.0.name().unwrap());
    let reads = commands_of(&[
        "Fetch",
        "FetchChanges",
        "FetchConverted",
        "Pop",
        "FindRecords",
        "ReadEvents",
        "ReadReplayRange",
    ]);
    assert_rows(
        "reads::WIRE",
        tried.chain(["Fetch"]).chain(READS.map(|row| row.0)),
        reads,
    );
}
