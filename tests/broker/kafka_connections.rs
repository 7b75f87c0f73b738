//! Kafka connections: versions, metadata, the order of replies, and bad frames.

use std::io::Write;

use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::*;
use kafka_protocol::protocol::Decodable;

use crate::support::kafka::{self, batch, text, values};
use crate::support::{Broker, Setup, assert_mentions};

/// The keys that we serve, and the last version of each that a Kafka 3.7 broker offers clients.
#[rustfmt::skip]
const KAFKA_3_7: [(i16, i16); 44] = [
    (0, 10), (1, 16), (2, 8), (3, 12), (8, 9), (9, 9), (10, 4), (11, 9), (12, 4), (13, 5), (14, 5),
    (15, 5), (16, 4), (17, 1), (18, 3), (19, 7), (20, 6), (21, 2), (22, 4), (23, 4), (24, 3),
    (25, 3), (26, 3), (27, 1), (28, 3), (29, 3), (30, 3), (31, 3), (32, 4), (33, 2), (35, 4),
    (36, 2), (37, 3), (42, 2), (44, 1), (47, 0), (48, 1), (49, 1), (50, 0), (51, 0),
    (60, 1), (61, 0), (65, 0), (66, 0),
];

fn ranges(response: &ApiVersionsResponse) -> Vec<(i16, i16)> {
    assert!(response.api_keys.iter().all(|api| api.min_version == 0));
    let ranges = response.api_keys.iter();
    ranges.map(|api| (api.api_key, api.max_version)).collect()
}

fn names(response: MetadataResponse) -> Vec<String> {
    let topics = response.topics.into_iter();
    topics
        .map(|topic| topic.name.unwrap().to_string())
        .collect()
}

/// A frame with no client id.
fn raw(key: i16, version: i16, rest: &[u8]) -> Vec<u8> {
    let length = (10 + rest.len() as u32).to_be_bytes();
    let (key, version) = (key.to_be_bytes(), version.to_be_bytes());
    [&length[..], &key, &version, &[0, 0, 0, 7, 0xff, 0xff], rest].concat()
}

#[track_caller]
fn assert_closes(broker: &Broker, bytes: &[u8], logged: &str) {
    let mut client = broker.kafka();
    client.stream.write_all(bytes).unwrap();
    client.assert_closed();
    broker.wait_for_log(logged);
}

#[test]
fn the_advertised_ranges_are_those_of_one_release_and_start_at_zero() {
    let broker = Setup::new().start();
    let mut client = broker.kafka();
    for version in 0..=3 {
        let response = client.call(version, &ApiVersionsRequest::default());
        assert_eq!(
            (response.error_code, ranges(&response)),
            (0, KAFKA_3_7.into())
        );
    }
    assert_eq!(broker.metric("millrace_kafka_requests_total"), 4.0);
    assert_mentions(&broker.metrics(), &["api=\"ApiVersions\""]);
}

#[test]
fn a_newer_api_versions_gets_a_version_0_refusal_and_the_connection_stays() {
    let broker = Setup::new().start();
    let mut client = broker.kafka();
    client.stream.write_all(&raw(18, 99, b"unknown")).unwrap();
    let mut reply = client.try_receive_frame().unwrap();
    assert_eq!(reply.split_to(4)[..], [0, 0, 0, 7]);
    let response = ApiVersionsResponse::decode(&mut reply, 0).unwrap();
    assert_eq!(
        (response.error_code, ranges(&response)),
        (35, KAFKA_3_7.into())
    );
    assert!(reply.is_empty());
    broker.wait_for_log("version=99");

    // The body is flexible and the header is not: the error code follows the correlation id.
    client
        .stream
        .write_all(&raw(18, 3, b"\0\x02a\x021\0"))
        .unwrap();
    assert_eq!(
        client.try_receive_frame().unwrap()[..7],
        [0, 0, 0, 7, 0, 0, KAFKA_3_7.len() as u8 + 1]
    );
}

#[test]
fn a_key_or_version_that_is_not_advertised_is_logged_and_closes() {
    let broker = Setup::new().start();
    assert_closes(&broker, &raw(3, 13, b""), "key 3 (Metadata) version 13");
    assert_closes(&broker, &raw(0, -1, b""), "key 0 (Produce) version -1");
    assert_closes(&broker, &raw(4, 0, b""), "key 4 (LeaderAndIsr) version 0");
    assert_closes(&broker, &raw(999, 0, b""), "key 999 (unknown)");
}

#[test]
fn a_client_at_the_wrong_port_is_named_in_the_log() {
    let broker = Setup::new().start();
    let hello = crate::support::frame::Frame::negotiation(2, 2, &[0]);
    let hello = hello.encode(crate::support::frame::Codec::None);
    assert_closes(&broker, &hello, "speaks Wire v2 (it has its own port");
    assert_closes(&broker, &[0x16, 3, 1, 2, 0], "speaks TLS, not Kafka");
    assert_closes(&broker, b"GET / HTTP/1.1\r\n\r\n", "speaks HTTP, not Kafka");

    let mut lost = kafka::Kafka::connect(broker.address());
    let _ = lost.send(3, &ApiVersionsRequest::default());
    lost.assert_closed();
    broker.wait_for_log("speaks Kafka (it has its own port");
}

#[test]
fn a_length_that_lies_closes_the_connection_and_harms_nobody_else() {
    let broker = Setup::new().start();
    let mut bystander = broker.kafka();
    bystander.create("t", 1, &[]);
    let huge = [0x7f, 0xff, 0xff, 0xff];
    let nested = [&b"\xff\xff\xff\xff\0\0\0\x01\0\x01t"[..], &huge].concat();
    let produce = [&b"\xff\xff\0\x01\0\0\0\0"[..], &huge].concat();
    let many = [&200_000u32.to_be_bytes()[..], &[0; 400_000]].concat();
    for (frame, logged) in [
        (
            raw(3, 1, &huge),
            "Metadata version 1: an array of 2147483647",
        ),
        (
            raw(3, 9, b"\0\xff\xff\xff\xff\x0f"),
            "Metadata version 9: an array of 4294967294",
        ),
        (raw(2, 1, &nested), "ListOffsets version 1: an array of"),
        (raw(0, 3, &produce), "Produce version 3: an array of"),
        (raw(3, 1, &many), "more than 131072 array elements"),
        (
            raw(10, 0, b"\0\x09a"),
            "FindCoordinator version 0: a field runs past",
        ),
        (
            raw(10, 1, b"\0\x01\xff\0"),
            "malformed FindCoordinator version 1",
        ),
        (vec![0, 0, 0, 1, 0], "cannot have 5 bytes"),
        (
            vec![1, 0, 0, 0, 0, 3, 0, 1, 0, 0, 0, 7],
            "the limit is 8388608",
        ),
    ] {
        assert_closes(&broker, &frame, logged);
    }
    assert_eq!(bystander.produce("t", 0, &batch(&["alive"])), 0);
}

#[test]
fn replies_leave_in_the_order_of_their_requests() {
    let broker = Setup::new().start();
    let mut client = broker.kafka();
    client.create("t", 2, &[]);
    client.create("late", 1, &[]);
    let waiting = kafka::fetch("late", &[(0, 0)])
        .with_min_bytes(1)
        .with_max_wait_ms(100_000);
    let waiting = client.send(12, &waiting);
    let send = |n| client.send(10, &kafka::produce("t", n % 2, &batch(&["v"])));
    let produced: Vec<_> = (0..40).map(send).collect();
    let metadata = client.send(12, &kafka::metadata(&["t"]));

    broker.kafka().produce("late", 0, &batch(&["woken"]));
    assert_eq!(
        values(&client.receive(waiting).responses[0].partitions[0]),
        ["woken"]
    );
    for (n, sent) in (0..).zip(produced) {
        assert_eq!(
            client.receive(sent).responses[0].partition_responses[0].base_offset,
            n / 2
        );
    }
    assert_eq!(names(client.receive(metadata)), ["t"]);
}

#[test]
fn metadata_names_this_broker_as_leader_in_every_version() {
    let broker = Setup::new()
        .set("broker.kafka_advertise", "example.test:19092")
        .start();
    let mut client = broker.kafka();
    client.create("t", 3, &[]);
    for version in 0..=12 {
        let request = kafka::metadata(&["t"])
            .with_include_topic_authorized_operations(version >= 8)
            .with_include_cluster_authorized_operations((8..=10).contains(&version));
        let response = client.call(version, &request);
        let [node] = &response.brokers[..] else {
            panic!("{response:?}")
        };
        assert_eq!(
            (node.node_id.0, node.host.as_str(), node.port),
            (1, "example.test", 19092)
        );
        assert_eq!(response.controller_id, if version >= 1 { 1 } else { -1 });
        let topic = &response.topics[0];
        assert_eq!((topic.error_code, topic.partitions.len()), (0, 3));
        assert_eq!(topic.topic_id.is_nil(), version < 10);
        assert_eq!(topic.topic_authorized_operations == 3576, version >= 8);
        for (number, partition) in (0..).zip(&topic.partitions) {
            assert_eq!(
                (partition.partition_index, partition.leader_id),
                (number, node.node_id)
            );
            assert_eq!(partition.isr_nodes, [node.node_id]);
        }
    }
    let cluster_id = client.call(12, &kafka::metadata(&[])).cluster_id.unwrap();
    for version in 0..=1 {
        let cluster = client.call(version, &DescribeClusterRequest::default());
        assert_eq!((cluster.error_code, &cluster.cluster_id), (0, &cluster_id));
        assert_eq!(
            (cluster.controller_id.0, cluster.brokers[0].port),
            (1, 19092)
        );
    }
    let controllers = DescribeClusterRequest::default().with_endpoint_type(2);
    assert_eq!(client.call(1, &controllers).error_code, 114);
    for version in 0..=3 {
        let found = client.call(
            version,
            &FindCoordinatorRequest::default().with_key(text("g")),
        );
        assert_eq!(
            (found.error_code, found.node_id.0, found.port),
            (0, 1, 19092)
        );
    }
    let request =
        FindCoordinatorRequest::default().with_coordinator_keys(vec![text("a"), text("b")]);
    let found = client.call(4, &request).coordinators;
    let found: Vec<_> = found
        .iter()
        .map(|one| (one.key.as_str(), one.node_id.0))
        .collect();
    assert_eq!(found, [("a", 1), ("b", 1)]);
}

#[test]
fn an_empty_topic_list_means_all_only_in_version_0_and_repeats_are_described_once() {
    let broker = Setup::new().start();
    let mut client = broker.kafka();
    client.create("a", 100, &[]);
    client.create("b", 1, &[]);
    assert_eq!(names(client.call(0, &kafka::metadata(&[]))), ["a", "b"]);
    for version in 1..=12 {
        assert!(names(client.call(version, &kafka::metadata(&[]))).is_empty());
        let all = MetadataRequest::default().with_topics(None);
        assert_eq!(names(client.call(version, &all)), ["a", "b"]);
    }
    assert_eq!(
        names(client.call(1, &kafka::metadata(&["a"; 50_000]))),
        ["a"]
    );

    let by_id = |id| {
        let topic = MetadataRequestTopic::default()
            .with_name(None)
            .with_topic_id(id);
        MetadataRequest::default().with_topics(Some(vec![topic]))
    };
    let id = client.topic("b").topic_id;
    assert_eq!(names(client.call(12, &by_id(id))), ["b"]);
    let foreign = uuid::Uuid::from_u128(id.as_u128() ^ 1 << 100);
    assert_eq!(client.call(12, &by_id(foreign)).topics[0].error_code, 100);
}

#[test]
fn a_topic_is_created_on_first_use_only_if_client_and_broker_allow_it() {
    let broker = Setup::new().start();
    let mut client = broker.kafka();
    assert_eq!(client.topic("new").error_code, 3);
    let asked = kafka::metadata(&["new", "no/such", "__consumer_offsets"]);
    let topics = client.call(12, &asked).topics;
    let found: Vec<_> = topics
        .iter()
        .map(|one| (one.error_code, one.partitions.len()))
        .collect();
    assert_eq!(found, [(0, 4), (17, 0), (3, 0)]);

    let many: Vec<String> = (0..40).map(|n| format!("many-{n}")).collect();
    let many = kafka::metadata(&many.iter().map(String::as_str).collect::<Vec<_>>());
    let topics = client.call(12, &many).topics;
    assert_eq!(topics.iter().filter(|one| one.error_code == 0).count(), 40);

    let broker = broker
        .stop()
        .set("broker.kafka_auto_create_topics", false)
        .start();
    assert_eq!(
        broker.kafka().call(12, &kafka::metadata(&["other"])).topics[0].error_code,
        3
    );
}

#[test]
fn sasl_and_acls_get_errors_that_clients_do_not_retry() {
    let broker = Setup::new().start();
    let mut client = broker.kafka();
    for version in 0..=1 {
        let request = SaslHandshakeRequest::default().with_mechanism(text("PLAIN"));
        assert_eq!(client.call(version, &request).error_code, 34);
    }
    for version in 0..=2 {
        assert_eq!(
            client
                .call(version, &SaslAuthenticateRequest::default())
                .error_code,
            34
        );
    }
    for version in 0..=3 {
        assert_eq!(
            client
                .call(version, &DescribeAclsRequest::default())
                .error_code,
            54
        );
        let create = CreateAclsRequest::default().with_creations(vec![Default::default()]);
        assert_eq!(client.call(version, &create).results[0].error_code, 54);
        let delete = DeleteAclsRequest::default().with_filters(vec![Default::default()]);
        assert_eq!(
            client.call(version, &delete).filter_results[0].error_code,
            54
        );
    }
}
