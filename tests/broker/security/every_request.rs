//! Every request type, on every way in, as each kind of caller. A new one needs a row here.

use std::collections::BTreeSet;
use std::net::TcpStream;
use std::os::fd::OwnedFd;

use kafka_protocol::messages::*;
use kafka_protocol::protocol::Request;
use millrace_client::blocking;
use millrace_wire::kafka::{APIS, Api};
use millrace_wire::v2::extension::{FetchPosition, FetchRecords, FilterText, PublishRecords};
use millrace_wire::v2::{Acks, Command, Producer};

use super::kafka::log_in as kafka_log_in;
use super::{AUTHORIZATION, connect, listing, log_in, token_of, with_users};
use crate::support::frame::Codec;
use crate::support::kafka::{Kafka, batch, name, text};
use crate::support::payload::request_line;
use crate::support::{Broker, Client, Cluster, Setup, eventually, kafka};

/// A row spells the permissions with these letters, and a user is named after those that it has.
const PERMISSIONS: [(char, &str); 5] = [
    ('a', "admin"),
    ('r', "topic.read"),
    ('w', "topic.write"),
    ('g', "group"),
    ('t', "transaction"),
];
/// Any one of `a`, `r` and `w`.
const USE: &str = "u";
/// For anonymous callers too.
const OPEN: &str = "-";
/// For no client.
const INTERNAL: &str = "!";
/// Has all but `admin`, and is on no access list.
const OUTSIDER: &str = "outsider";
/// The requests that obey the policy of this topic name it, and no others do.
const LOCKED: &str = "locked";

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
    ("ABORT_TRANSACTION LIST_USERS CHANGE_USER BACKUP", "a", TXN),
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
    // These name a topic through a receipt or a handle, which `policies` tries.
    ("ACK NACK EXTEND", "rg", ""),
    ("TXN_ACK", "rgt", TXN),
    ("RECALL", "w", ""),
    ("SETTLE_HALF POLL_CHECKS", "wt", ""),
    ("REPLICATE_MESSAGE REPLICATE_SNAPSHOT LIST_SNAPSHOTS FETCH_SNAPSHOT", INTERNAL, ""),
    ("CATCHUP_SNAPSHOTS RAFT_APPLY INTERNAL_BATCH JOIN_CLUSTER LEAVE_CLUSTER", INTERNAL, ""),
    ("HEARTBEAT_CLUSTER REPLICA_CATCHUP BOOTSTRAP_BEGIN BOOTSTRAP_CHUNK", INTERNAL, ""),
    ("BOOTSTRAP_RELEASE", INTERNAL, ""),
];

/// The user with the permissions for which `has` holds.
fn user(has: impl Fn(char) -> bool) -> String {
    let letters = PERMISSIONS.iter().map(|it| it.0).filter(|it| has(*it));
    std::iter::once('_').chain(letters).collect()
}

/// The users that have just enough for `needs`, and those that have all else but lack one thing.
fn callers(needs: &str) -> (Vec<String>, Vec<String>) {
    match needs {
        USE => (
            ["_a", "_r", "_w"].map(String::from).into(),
            vec!["_gt".into()],
        ),
        _ => (
            vec![user(|it| needs.contains(it))],
            needs
                .chars()
                .map(|lacked| user(|it| it != lacked))
                .collect(),
        ),
    }
}

fn secure(setup: Setup) -> Setup {
    with_users(setup, &[("root", "*")])
}

fn populate(root: &blocking::Client) {
    let rows = WIRE.iter().map(|row| row.1).chain(["rgt", "rg"]);
    let rows = rows.filter(|needs| ![OPEN, INTERNAL].contains(needs));
    let names = BTreeSet::from_iter(rows.flat_map(|needs| <[_; 2]>::from(callers(needs)).concat()));
    let add = |name: &str, letters: &str| {
        let granted = PERMISSIONS.iter().filter(|it| letters.contains(it.0));
        let options = millrace_client::UserOptions::permitting(granted.map(|it| it.1));
        root.add_user(name, &token_of(name), &options).unwrap();
    };
    names.iter().for_each(|name| add(name, name));
    add(OUTSIDER, "rwgt");
    let listed = Vec::from_iter(names).join(",");
    root.create_topic(LOCKED, listing(&listed, &listed))
        .unwrap();
}

fn payload(command: Command, line: &str) -> Vec<u8> {
    let mut out = Vec::new();
    match command {
        Command::FETCH_RECORDS => FetchRecords {
            wait_ms: 0,
            bytes_max: 1024,
            partitions: vec![FetchPosition {
                topic: LOCKED,
                partition: 0,
                offset: 0,
            }],
            filter: FilterText::default(),
        }
        .encode(&mut out),
        Command::PUBLISH_RECORDS | Command::SCHEDULE_RECORDS | Command::TXN_PUBLISH_RECORDS => {
            PublishRecords {
                topic: LOCKED,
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
        Command::PREPARE_HALF => out = request_line(WRITE),
        _ => out = request_line(line),
    }
    out
}

/// The refusal for lack of a right, if that is the answer.
fn wire_refusal(mut client: Client, command: Command, line: &str) -> Option<&'static str> {
    client.try_send(command.0, payload(command, line)).unwrap();
    if command == Command::EXIT {
        client.assert_closed("as it asked");
        return None;
    }
    // FETCH_RECORDS has a result for each partition, inside a success.
    let reply = String::from_utf8_lossy(&client.receive().payload).into_owned();
    AUTHORIZATION.into_iter().find(|code| reply.contains(code))
}

fn walk_wire(open: impl Fn() -> Client) {
    let [anonymous, internal, unpermitted, unlisted] = AUTHORIZATION.map(Some);
    let mut wrong = Vec::new();
    for &command in Command::ALL {
        let is_its = |row: &&(&str, _, _)| row.0.split(' ').any(|it| Some(it) == command.name());
        assert!(WIRE.iter().any(|row| is_its(&row)), "{command} has no row");
        for &(_, needs, line) in WIRE.iter().filter(is_its) {
            let mut expect = |user: Option<&str>, expected| {
                let client = user.into_iter().fold(open(), log_in);
                let found = wire_refusal(client, command, line);
                if found != expected {
                    wrong.push(format!(
                        "{command} as {user:?}: {found:?}, not {expected:?}"
                    ));
                }
            };
            match needs {
                // Opening the connection has sent it, and a second one would end that.
                OPEN if command == Command::NEGOTIATE => {}
                OPEN => expect(None, None),
                INTERNAL => [None, Some("root")]
                    .into_iter()
                    .for_each(|it| expect(it, internal)),
                _ => {
                    let (permitted, lacking) = callers(needs);
                    expect(None, anonymous);
                    lacking
                        .iter()
                        .for_each(|user| expect(Some(user), unpermitted));
                    permitted.iter().for_each(|user| expect(Some(user), None));
                    if line.contains(LOCKED) {
                        expect(Some(OUTSIDER), unlisted);
                    }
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

struct KafkaWalk<'a> {
    broker: &'a Broker,
    seen: BTreeSet<i16>,
    wrong: Vec<String>,
}

impl KafkaWalk<'_> {
    fn row<R>(&mut self, needs: &str, fill: impl FnOnce(&mut R))
    where
        R: Request<Response: std::fmt::Debug> + Default + std::fmt::Debug,
    {
        let (api, mut request) = (Api::find(R::KEY).unwrap().1, R::default());
        // The versions that name topics, one group and one key.
        let version = match api.name {
            "Fetch" | "Metadata" | "Produce" => 9,
            _ => api.version_max.min(3).max(R::VERSIONS.min),
        };
        fill(&mut request);
        self.seen.insert(R::KEY);
        let mut anonymous = self.broker.kafka();
        drop(anonymous.send(version, &request));
        anonymous.assert_closed();
        let mut expect = |user: &str, is_refused| {
            let mut client: Kafka = self.broker.kafka();
            assert_eq!(kafka_log_in(&mut client, user, &token_of(user)), 0);
            let reply = format!("{:?}", client.call(version, &request));
            let has = |code| {
                [',', ' ']
                    .iter()
                    .any(|end| reply.contains(&format!("error_code: {code}{end}")))
            };
            if [29, 30, 31, 53].into_iter().any(has) != is_refused {
                self.wrong.push(format!("{} as {user}: {reply}", api.name));
            }
        };
        let (permitted, lacking) = callers(needs);
        lacking.iter().for_each(|user| expect(user, true));
        permitted.iter().for_each(|user| expect(user, false));
        if format!("{request:?}").contains(LOCKED) {
            expect(OUTSIDER, true);
        }
    }
}

#[rustfmt::skip]
fn walk_kafka(broker: &Broker) {
    // Anonymous callers need these three to log in, as each row below does.
    let seen = [ApiVersionsRequest::KEY, SaslHandshakeRequest::KEY, SaslAuthenticateRequest::KEY];
    let mut walk = KafkaWalk { broker, seen: seen.into(), wrong: Vec::new() };
    assert_eq!(broker.kafka().call(3, &ApiVersionsRequest::default()).error_code, 0);
    macro_rules! rows {
        ($r:ident; $($type:ident $needs:expr => $fill:expr;)*) => {
            $(walk.row($needs, |$r: &mut $type| { _ = &$r; $fill; });)*
        };
    }
    macro_rules! topic {
        ($list:expr, $name:ident = $topic:expr, $parts:ident) => {{
            let topic = one(&mut $list);
            topic.$name = name($topic);
            one(&mut topic.$parts);
        }};
    }
    let (id, group) = (|| TransactionalId(text("x")), || GroupId(text("g")));
    rows! { r;
        ProduceRequest "w" => *r = kafka::produce(LOCKED, 0, &batch(&["m"]));
        FetchRequest "r" => *r = kafka::fetch(LOCKED, &[(0, 0)]).with_max_wait_ms(0);
        ListOffsetsRequest USE => *r = kafka::list_offsets(LOCKED, 0, -1);
        OffsetForLeaderEpochRequest USE => topic!(r.topics, topic = LOCKED, partitions);
        MetadataRequest "" => r.topics = Some(Vec::new());
        MetadataRequest USE => *r = kafka::metadata(&[LOCKED]);
        DescribeClusterRequest "" => {};
        DescribeProducersRequest "r" => topic!(r.topics, name = LOCKED, partition_indexes);
        DescribeConfigsRequest USE => {
            let resource = one(&mut r.resources);
            (resource.resource_type, resource.resource_name) = (2, text(LOCKED));
        };
        CreateTopicsRequest "a" => one(&mut r.topics);
        DeleteTopicsRequest "a" => r.topic_names = vec![name("absent")];
        CreatePartitionsRequest "a" => one(&mut r.topics);
        DeleteRecordsRequest "a" => topic!(r.topics, name = "absent", partitions);
        DescribeLogDirsRequest "a" => {};
        AlterConfigsRequest "a" => one(&mut r.resources);
        IncrementalAlterConfigsRequest "a" => one(&mut r.resources);
        DescribeAclsRequest "a" => {};
        CreateAclsRequest "a" => one(&mut r.creations);
        DeleteAclsRequest "a" => one(&mut r.filters);
        DeleteGroupsRequest "a" => r.groups_names = vec![group()];
        OffsetDeleteRequest "a" => r.group_id = group();
        WriteTxnMarkersRequest "a" => topic!(one(&mut r.markers).topics, name = "absent", partition_indexes);
        FindCoordinatorRequest "g" => r.key = text("g");
        JoinGroupRequest "g" => {};
        SyncGroupRequest "g" => r.group_id = group();
        HeartbeatRequest "g" => r.group_id = group();
        LeaveGroupRequest "g" => r.group_id = group();
        ListGroupsRequest "g" => {};
        DescribeGroupsRequest "g" => r.groups = vec![group()];
        OffsetFetchRequest "g" => r.group_id = group();
        OffsetCommitRequest "rg" => { r.group_id = group(); topic!(r.topics, name = LOCKED, partitions) };
        InitProducerIdRequest "w" => r.transactional_id = None;
        InitProducerIdRequest "t" => r.transactional_id = Some(id());
        FindCoordinatorRequest "t" => (r.key, r.key_type) = (text("x"), 1);
        EndTxnRequest "t" => r.transactional_id = id();
        ListTransactionsRequest "t" => {};
        DescribeTransactionsRequest "t" => r.transactional_ids = vec![id()];
        AddOffsetsToTxnRequest "gt" => (r.transactional_id, r.group_id) = (id(), group());
        AddPartitionsToTxnRequest "wt" => {
            r.v3_and_below_transactional_id = id();
            topic!(r.v3_and_below_topics, name = LOCKED, partitions)
        };
        TxnOffsetCommitRequest "rgt" => {
            (r.transactional_id, r.group_id) = (id(), group());
            topic!(r.topics, name = LOCKED, partitions)
        };
    }
    for api in APIS {
        assert!(walk.seen.contains(&api.key), "{} has no row", api.name);
    }
    assert!(walk.wrong.is_empty(), "{:#?}", walk.wrong);
}

#[test]
fn on_the_wire_v2_and_kafka_listeners() {
    let broker = secure(Setup::new()).start();
    populate(&connect(&broker, "root"));
    walk_wire(|| broker.client());
    walk_kafka(&broker);
}

#[test]
fn inside_the_brokers_process() {
    let setup = secure(Setup::new())
        .set("broker.listen", "off")
        .set("broker.kafka_listen", "off");
    let broker = millrace::Broker::start(&crate::library::config(&setup)).unwrap();
    let mut config = broker.client_config();
    config.credentials = Some(millrace_client::Credentials::new("root", token_of("root")));
    populate(&blocking::Client::connect(config).unwrap());
    walk_wire(|| {
        let socket = TcpStream::from(OwnedFd::from(broker.connect().unwrap()));
        Client::over(socket, Codec::None).unwrap()
    });
}

/// Two of the three lead neither the topic nor the catalog, and so forward or redirect.
#[test]
fn on_each_node_of_a_cluster() {
    let mut cluster = Cluster::plan(3, |_, setup| secure(setup));
    (1..=3).for_each(|id| cluster.boot(id));
    cluster.wait_writable();
    populate(&connect(cluster.any(), "root"));
    for node in cluster.ids().into_iter().map(|id| cluster.node(id)) {
        let root = &mut log_in(node.client(), "root");
        eventually("the topic to be known", || {
            root.call(Command::LOCATE_TOPIC.0, request_line(READ))
                .is_ok()
        });
        walk_wire(|| node.client());
        walk_kafka(node);
    }
}
