//! Kafka's own programs under ACLs: `kafka-acls`, and Streams and Connect as users who have nothing
//! but grants on their prefixes.

use std::collections::BTreeSet;
use std::io::Write;
use std::net::TcpStream;

use kafka_protocol::messages::CreateAclsRequest;
use kafka_protocol::messages::create_acls_request::AclCreation;
use millrace_client::blocking::Client;
use millrace_client::{Record, TopicOptions};
use serde_json::{Value, json};

use super::driver::Library;
use crate::security::kafka::log_in;
use crate::security::{connect, send, token_of, with_users};
use crate::support::kafka::{self, Kafka, new_topic, text};
use crate::support::{Broker, PATIENCE, Setup, assert_mentions, eventually};

const TOPIC_AUTHORIZATION_FAILED: i16 = 29;

/// Kafka's numbers for kinds of resource, and for operations.
const TOPIC: i8 = 2;
const GROUP: i8 = 3;
const TRANSACTIONAL_ID: i8 = 5;
const READ: i8 = 3;
const WRITE: i8 = 4;
const CREATE: i8 = 5;
const DELETE: i8 = 6;
const DESCRIBE_CONFIGS: i8 = 10;

/// Below the range from which the kernel picks.
const REST_PORT: u16 = 18083;

/// `root`, and users with no permissions.
fn start(users: &[&str]) -> Broker {
    let users = users.iter().map(|user| (*user, ""));
    with_users(Setup::new(), &Vec::from_iter(users.chain([("root", "*")]))).start()
}

fn bootstrap(broker: &Broker) -> String {
    broker.listener("kafka").unwrap().to_string()
}

fn session(broker: &Broker, user: &str) -> Kafka {
    let mut client = broker.kafka();
    assert_eq!(log_in(&mut client, user, &token_of(user)), 0);
    client
}

/// The settings with which a Java client logs in.
fn login(user: &str) -> [String; 3] {
    let module = "org.apache.kafka.common.security.plain.PlainLoginModule";
    let token = token_of(user);
    [
        "security.protocol=SASL_PLAINTEXT".into(),
        "sasl.mechanism=PLAIN".into(),
        format!("sasl.jaas.config={module} required username=\"{user}\" password=\"{token}\";"),
    ]
}

fn save(broker: &Broker, name: &str, lines: &[String]) -> String {
    let path = broker.setup().dir().join(name);
    std::fs::write(&path, lines.join("\n") + "\n").unwrap();
    path.display().to_string()
}

fn allow_prefix(broker: &Broker, user: &str, kind: i8, prefix: &str, operations: &[i8]) {
    const PREFIXED: i8 = 4;
    const ALLOW: i8 = 3;
    let creation = |operation: &i8| {
        (AclCreation::default().with_resource_type(kind))
            .with_resource_name(text(prefix))
            .with_resource_pattern_type(PREFIXED)
            .with_principal(text(&format!("User:{user}")))
            .with_host(text("*"))
            .with_operation(*operation)
            .with_permission_type(ALLOW)
    };
    let creations = operations.iter().map(creation).collect();
    let request = CreateAclsRequest::default().with_creations(creations);
    for result in session(broker, "root").call(1, &request).results {
        assert_eq!(result.error_code, 0, "{result:?}");
    }
}

fn create(root: &Client, topics: &[&str]) {
    for topic in topics {
        (root.create_topic(topic, TopicOptions::new().partitions(1))).unwrap();
    }
}

fn topics(broker: &Broker) -> Vec<String> {
    let all = kafka::metadata(&[]).with_topics(None);
    let listed = session(broker, "root").call(4, &all).topics.into_iter();
    let names = BTreeSet::from_iter(listed.map(|topic| topic.name.unwrap().to_string()));
    Vec::from_iter(names)
}

/// The keys and values of a topic's committed records.
fn records(root: &Client, topic: &str) -> Vec<(String, String)> {
    let page = root.browse(topic, 0, 0, 1000).unwrap();
    let shown = |it: Option<bytes::Bytes>| String::from_utf8_lossy(&it.unwrap_or_default()).into();
    Vec::from_iter((page.records.into_iter()).map(|it| (shown(it.key), shown(it.value))))
}

/// The error codes of a write and a read.
fn try_topic(client: &mut Kafka, topic: &str) -> [i16; 2] {
    let written = client.try_produce(topic, 0, &kafka::batch(&["m"]));
    [written.error_code, client.fetch(topic, 0, 0).error_code]
}

fn assert_confined(broker: &Broker, user: &str) {
    create(&connect(broker, "root"), &["other"]);
    let (mut client, refused) = (session(broker, user), TOPIC_AUTHORIZATION_FAILED);
    assert_eq!(try_topic(&mut client, "other"), [refused; 2]);
    let created = client.try_create(new_topic("another", 1, &[]));
    assert_eq!(created.error_code, refused);
}

/// Whether `kafka-acls` succeeded, and what it printed.
fn kafka_acls(tools: &Library, broker: &Broker, user: &str, words: &str) -> (bool, String) {
    let (server, file) = (bootstrap(broker), save(broker, "login", &login(user)));
    let common = [
        "acls",
        "--bootstrap-server",
        &server,
        "--command-config",
        &file,
    ];
    let mut tool = tools.start(&common, &Vec::from_iter(words.split_whitespace()));
    (tool.exit().success(), tool.lines().join("\n"))
}

/// The output of `--list`, with the values of one ACL on each line.
fn listed(output: &str) -> Vec<String> {
    let values = |line: &str| {
        let fields = line.split(['(', ')', ',']);
        Vec::from_iter(fields.filter_map(|field| Some(field.split_once('=')?.1))).join(" ")
    };
    let (mut resource, mut acls) = (String::new(), Vec::new());
    for line in output.lines().filter(|line| line.contains('=')) {
        match line.starts_with("Current ACLs for resource") {
            true => resource = values(line),
            false => acls.push(format!("{resource} {}", values(line))),
        }
    }
    // Those of `root` are its permissions, shown as ACLs.
    acls.retain(|acl| !acl.contains("User:root"));
    acls.sort();
    acls
}

#[test]
fn kafka_acls_adds_lists_and_removes_acls_that_hold() {
    let Some(tools) = Library::install("kafka-tools") else {
        return;
    };
    let broker = start(&["ann", "bob"]);
    let run = |broker: &Broker, words: &str| {
        let (is_ok, output) = kafka_acls(&tools, broker, "root", words);
        assert!(is_ok, "{words}:\n{output}");
        output
    };
    let names = ["orders", "shop-carts", "shop-cards"];
    create(&connect(&broker, "root"), &names);
    let rights = |broker: &Broker, user| {
        let mut client = session(broker, user);
        names.map(|topic| match try_topic(&mut client, topic) {
            [0, 0] => "both",
            [0, TOPIC_AUTHORIZATION_FAILED] => "write",
            [TOPIC_AUTHORIZATION_FAILED, 0] => "read",
            [TOPIC_AUTHORIZATION_FAILED, TOPIC_AUTHORIZATION_FAILED] => "",
            codes => panic!("{user} on {topic}: {codes:?}"),
        })
    };
    assert_eq!(rights(&broker, "ann"), [""; 3]);

    // The second host is only a name in an ACL, from a range that is set aside for documentation.
    let probe = TcpStream::connect(bootstrap(&broker)).unwrap();
    let (here, elsewhere) = (probe.local_addr().unwrap().ip(), "192.0.2.7");
    let producer = "--allow-principal User:ann --producer --topic orders \
        --transactional-id billing --idempotent";
    let denial =
        format!("--deny-principal User:bob --deny-host {here} --operation Read --topic shop-cards");
    for words in [
        producer,
        "--allow-principal User:bob --consumer --topic shop- --group shop- --resource-pattern-type prefixed",
        &denial,
        &format!(
            "--allow-principal User:bob --allow-host {elsewhere} --operation All --topic orders"
        ),
    ] {
        run(&broker, &format!("--add {words}"));
    }
    let broker = broker.kill().start();
    assert_eq!(rights(&broker, "ann"), ["write", "", ""]);
    assert_eq!(rights(&broker, "bob"), ["", "read", ""]);
    let all = [
        "CLUSTER kafka-cluster LITERAL User:ann * IDEMPOTENT_WRITE ALLOW",
        "GROUP shop- PREFIXED User:bob * READ ALLOW",
        "TOPIC orders LITERAL User:ann * CREATE ALLOW",
        "TOPIC orders LITERAL User:ann * DESCRIBE ALLOW",
        "TOPIC orders LITERAL User:ann * WRITE ALLOW",
        &format!("TOPIC orders LITERAL User:bob {elsewhere} ALL ALLOW"),
        "TOPIC shop- PREFIXED User:bob * DESCRIBE ALLOW",
        "TOPIC shop- PREFIXED User:bob * READ ALLOW",
        &format!("TOPIC shop-cards LITERAL User:bob {here} READ DENY"),
        "TRANSACTIONAL_ID billing LITERAL User:ann * DESCRIBE ALLOW",
        "TRANSACTIONAL_ID billing LITERAL User:ann * WRITE ALLOW",
    ];
    assert_eq!(listed(&run(&broker, "--list")), all);
    let matching = "--list --topic shop-cards --resource-pattern-type match";
    assert_eq!(listed(&run(&broker, matching)), all[6..9]);

    let own_grant = "--add --allow-principal User:bob --operation All --cluster";
    let (is_ok, output) = kafka_acls(&tools, &broker, "bob", own_grant);
    assert!(!is_ok);
    assert_mentions(&output, &["ClusterAuthorizationException"]);

    run(&broker, &format!("--remove --force {producer}"));
    run(&broker, &format!("--remove --force {denial}"));
    assert_eq!(rights(&broker, "ann"), [""; 3]);
    assert_eq!(rights(&broker, "bob"), ["", "read", "read"]);
    let left = [1, 5, 6, 7].map(|at| all[at]);
    assert_eq!(listed(&run(&broker, "--list")), left);
}

#[test]
fn kafka_streams_makes_its_topics_and_counts_exactly_with_only_prefix_grants() {
    let Some(library) = Library::install("kafka-streams") else {
        return;
    };
    let broker = start(&["shop"]);
    let on_topics = [READ, WRITE, CREATE, DELETE, DESCRIBE_CONFIGS];
    allow_prefix(&broker, "shop", TOPIC, "shop-", &on_topics);
    allow_prefix(&broker, "shop", GROUP, "shop-", &[READ]);
    allow_prefix(&broker, "shop", TRANSACTIONAL_ID, "shop-", &[WRITE]);
    let root = connect(&broker, "root");
    create(&root, &["shop-in", "shop-out"]);

    let state = broker.setup().dir().join("streams");
    let mut settings = login("shop").to_vec();
    settings.extend([
        format!("state.dir={}", state.display()),
        "repartition.purge.interval.ms=100".into(),
        // So that every count is written.
        "statestore.cache.max.bytes=0".into(),
    ]);
    let arguments = [
        "transform",
        &bootstrap(&broker),
        "shop-in",
        "shop-out",
        "shop-words",
    ];
    let mut streams = library.start(&arguments, &Vec::from_iter(settings.iter().map(|it| &**it)));
    for line in ["a b", "a"] {
        send(&root, "shop-in", Record::new(line)).unwrap();
    }
    let mut wait_until = |what, condition: &dyn Fn() -> bool| {
        eventually(what, || {
            assert_eq!(streams.said("failed"), [""; 0]);
            condition()
        });
    };
    wait_until("the counts", &|| records(&root, "shop-out").len() >= 3);
    let internal = |kind| format!("shop-words-KSTREAM-AGGREGATE-STATE-STORE-0000000003-{kind}");
    let [changelog, repartition] = ["changelog", "repartition"].map(internal);
    wait_until("Streams to purge what it has read", &|| {
        root.partition_offsets(&repartition, 0).unwrap().earliest > 0
    });
    streams.close();

    let counts = [("a", "1"), ("b", "1"), ("a", "2")].map(|(word, n)| (word.into(), n.into()));
    assert_eq!(records(&root, "shop-out"), counts);
    assert_eq!(
        topics(&broker),
        ["shop-in", "shop-out", &changelog, &repartition]
    );
    assert_confined(&broker, "shop");
}

/// The status and body of a request to Connect, if it is listening.
fn rest(address: &str, method: &str, path: &str, body: &Value) -> Option<(u16, String)> {
    let (mut stream, body) = (TcpStream::connect(address).ok()?, body.to_string());
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    let headers = format!(
        "Content-Type: application/json\r\nContent-Length: {}",
        body.len()
    );
    write!(
        stream,
        "{method} {path} HTTP/1.0\r\n{headers}\r\n\r\n{body}"
    )
    .ok()?;
    let response = std::io::read_to_string(stream).ok()?;
    let (head, body) = response.split_once("\r\n\r\n")?;
    Some((head[9..12].parse().unwrap(), body.into()))
}

#[test]
fn kafka_connect_makes_its_topics_and_copies_a_file_with_only_prefix_grants() {
    let Some(tools) = Library::install("kafka-tools") else {
        return;
    };
    let broker = start(&["etl"]);
    let on_topics = [READ, WRITE, CREATE, DESCRIBE_CONFIGS];
    allow_prefix(&broker, "etl", TOPIC, "etl-", &on_topics);
    // A sink's group is its name after `connect-`.
    allow_prefix(&broker, "etl", GROUP, "connect-etl-", &[READ]);

    // By default the REST API listens on every interface, and advertises the machine's name.
    let host = broker.setup().host();
    let address = format!("{host}:{REST_PORT}");
    let converter = "org.apache.kafka.connect.storage.StringConverter";
    let mut settings = vec![
        format!("bootstrap.servers={}", bootstrap(&broker)),
        format!("listeners=http://{address}"),
        format!("rest.advertised.host.name={host}"),
        format!("key.converter={converter}"),
        format!("value.converter={converter}"),
        "group.id=connect-etl-workers".into(),
        "plugin.discovery=service_load".into(),
        "offset.flush.interval.ms=200".into(),
    ];
    for kind in ["config", "offset", "status"] {
        settings.push(format!("{kind}.storage.topic=etl-{kind}"));
        settings.push(format!("{kind}.storage.replication.factor=1"));
    }
    for client in ["", "producer.", "consumer.", "admin."] {
        settings.extend(login("etl").map(|setting| format!("{client}{setting}")));
    }
    let mut worker = tools.start(&["connect", &save(&broker, "worker", &settings)], &[]);

    let lines = Vec::from_iter((0..100).map(|number| format!("line {number}")));
    let (source, sink) = (
        save(&broker, "source", &lines),
        broker.setup().dir().join("sink"),
    );
    let mut wait_until = |what: &str, condition: &dyn Fn() -> bool| {
        eventually(what, || {
            worker.lines();
            condition()
        });
    };
    let mut run = |name: &str, config: Value, is_done: &dyn Fn() -> bool| {
        let path = format!("/connectors/{name}/config");
        wait_until(name, &|| match rest(&address, "PUT", &path, &config) {
            Some((400, refusal)) => panic!("{refusal}"),
            answer => matches!(answer, Some((200 | 201, _))),
        });
        wait_until(&format!("{name} to finish"), is_done);
    };
    let offsets = |name: &str| {
        let path = format!("/connectors/{name}/offsets");
        let (_, body) = rest(&address, "GET", &path, &json!({})).unwrap();
        serde_json::from_str::<Value>(&body).unwrap()["offsets"][0]["offset"].clone()
    };
    let text = std::fs::read_to_string(&source).unwrap();
    let reading = json!({
        "connector.class": "FileStreamSource",
        "file": source,
        "topic": "etl-lines",
        "topic.creation.default.partitions": "1",
        "topic.creation.default.replication.factor": "1",
    });
    run("etl-source", reading, &|| {
        offsets("etl-source")["position"] == text.len()
    });
    let writing = json!({"connector.class": "FileStreamSink", "file": sink, "topics": "etl-lines"});
    run("etl-sink", writing, &|| {
        offsets("etl-sink")["kafka_offset"] == lines.len()
    });
    worker.close();

    assert_eq!(std::fs::read_to_string(sink).unwrap(), text);
    assert_eq!(
        topics(&broker),
        ["etl-config", "etl-lines", "etl-offset", "etl-status"]
    );
    assert_confined(&broker, "etl");
}
