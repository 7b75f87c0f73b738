//! The methods of RocketMQ's gRPC protocol.

use std::io::Write;
use std::time::{SystemTime, UNIX_EPOCH};

use flate2::Compression;
use flate2::write::{GzEncoder, ZlibEncoder};

use super::client::{Command, Remoting};
use super::grpc_client::*;
use crate::support::{
    Batch, Broker, Cluster, Setup, assert_mentions, eventually, json_lines, noise, wait_for,
};

/// With a topic `t`.
pub fn start() -> (Broker, Grpc) {
    start_with(Setup::new())
}

pub fn start_with(setup: Setup) -> (Broker, Grpc) {
    let broker = setup.with_rocketmq().start();
    broker.client().create("t", 4);
    let client = Grpc::to(&broker);
    (broker, client)
}

fn texts(messages: &[Message]) -> Vec<&str> {
    let mut texts = Vec::from_iter(messages.iter().map(|it| str::from_utf8(&it.body).unwrap()));
    texts.sort_unstable();
    texts
}

/// Receives until it has `count`.
pub fn take(client: &mut Grpc, request: &ReceiveMessageRequest, count: usize) -> Vec<Message> {
    let mut all = Vec::new();
    eventually("the messages", || {
        all.extend(client.receive(request));
        all.len() >= count
    });
    assert_eq!(all.len(), count);
    all
}

fn one(client: &mut Grpc, request: &ReceiveMessageRequest) -> Message {
    take(client, request, 1).remove(0)
}

fn pushing(group: &str, lease_ms: i64, attempt: &str) -> ReceiveMessageRequest {
    ReceiveMessageRequest {
        auto_renew: true,
        invisible_duration: Some(Time::from_ms(lease_ms)),
        attempt_id: attempt.into(),
        ..receiving("t", group, 1000)
    }
}

fn producer(topics: &[&str]) -> Settings {
    Settings {
        client_type: Some(ClientType::Producer.into()),
        publishing: Some(Publishing {
            topics: topics.iter().map(|&topic| topic.into()).collect(),
            ..Publishing::default()
        }),
        ..Settings::default()
    }
}

fn consumer(group: &str, language: Language) -> Settings {
    Settings {
        client_type: Some(ClientType::PushConsumer.into()),
        subscription: Some(Subscription {
            group: Some(group.into()),
            ..Subscription::default()
        }),
        user_agent: Some(UserAgent {
            language: language.into(),
        }),
        ..Settings::default()
    }
}

fn half(body: &str) -> Message {
    message_with("t", body, |it| {
        it.set_message_type(MessageType::Transaction);
        it.orphaned_transaction_recovery_duration = Some(Time::from_ms(1000));
    })
}

fn end(client: &mut Grpc, id: &str, resolution: TransactionResolution) -> Code {
    let request = EndTransactionRequest {
        topic: Some("t".into()),
        transaction_id: id.into(),
        resolution: resolution.into(),
    };
    client.status("EndTransaction", &request).code()
}

#[test]
fn a_message_comes_back_whole_after_a_crash_and_other_protocols_read_it() {
    let (broker, mut client) = start();
    let [queue] = &client.route("orders%v1")[..] else {
        panic!("there is one node");
    };
    let endpoints = queue.broker.clone().unwrap().endpoints.unwrap();
    assert_eq!(endpoints.scheme(), AddressScheme::Ipv4);
    assert_eq!(
        endpoints.addresses[0].port,
        i32::from(broker.rocketmq_grpc_address().port())
    );
    let mut sent = message_with("orders%v1", "abc", |it| {
        (it.tag, it.keys) = (Some("paid".into()), vec!["k1".into(), "k2".into()]);
        (it.born_host, it.born_timestamp) = ("till-3".into(), Some(Time::from_ms(1234)));
    });
    sent.user_properties.insert("région".into(), "sud".into());
    assert_eq!(
        client.send(sent.clone()).message_id,
        system(&sent).message_id
    );

    let broker = broker.kill().start();
    let mut client = Grpc::to(&broker);
    let request = receiving("orders%v1", "g", 0);
    let got = one(&mut client, &request);
    assert_eq!((&got.topic, &got.body), (&sent.topic, &sent.body));
    assert_eq!(got.user_properties, sent.user_properties);
    let expected = SystemProperties {
        body_digest: Some(Digest {
            kind: DigestType::Sha1.into(),
            checksum: "A9993E364706816ABA3E25717850C26C9CD0D89D".into(),
        }),
        body_encoding: Encoding::Identity.into(),
        message_type: MessageType::Normal.into(),
        queue_offset: Some(0),
        delivery_attempt: Some(1),
        invisible_duration: request.invisible_duration.clone(),
        queue_id: system(&got).queue_id,
        store_timestamp: system(&got).store_timestamp.clone(),
        receipt_handle: Some(receipt(&got).into()),
        ..system(&sent).clone()
    };
    assert_eq!(*system(&got), expected);
    assert_eq!(client.ack(receipt(&got)), Code::Ok);

    let records = broker
        .cli(&["consume", "orders.v1", "--json"], b"")
        .success();
    let record = &json_lines(&records)[0];
    assert_eq!([&record["key"], &record["value"]], ["k1", "abc"]);
    assert_mentions(
        &record["headers"].to_string(),
        &["millrace-tag", "paid", "sud"],
    );
    broker
        .client()
        .publish(&Batch::of("t", 1, ["from Wire v2"]));
    let got = one(&mut client, &receiving("t", "g", 0));
    assert_eq!(
        (&got.body[..], system(&got).message_id.len()),
        (&b"from Wire v2"[..], 32)
    );
    assert_eq!(
        broker.metric("millrace_rocketmq_grpc_calls_total{method=\"AckMessage\"}"),
        1.0
    );
}

#[test]
fn a_batch_is_stored_whole_or_not_at_all_and_compressed_bodies_are_stored_plain() {
    let (_broker, mut client) = start();
    let good = ["a", "b", "c"].map(|body| message("t", body));
    let mut reserved = message("t", "never");
    reserved
        .user_properties
        .insert("millrace-delay-ms".into(), "1".into());
    let refused = client.status("SendMessage", &sending(&[message("t", "never"), reserved]));
    assert_eq!(refused.code(), Code::BadRequest);
    let reply: SendMessageResponse = client.call("SendMessage", &sending(&good));
    for ((entry, sent), offset) in reply.entries.iter().zip(&good).zip(0..) {
        assert_eq!(
            (&entry.message_id, entry.offset),
            (&system(sent).message_id, offset)
        );
    }

    let packed = |body: Vec<u8>| message_with("t", body, |it| it.set_body_encoding(Encoding::Gzip));
    let gzip = |plain: &[u8]| {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
        encoder.write_all(plain).unwrap();
        packed(encoder.finish().unwrap())
    };
    let mut zlib = ZlibEncoder::new(Vec::new(), Compression::fast());
    zlib.write_all(b"zlib").unwrap();
    let mixed = [
        gzip(b"gzip"),
        packed(zlib.finish().unwrap()),
        gzip(&vec![0; 5 << 20]),
        packed(b"not compressed".into()),
        message("missing", "x"),
    ];
    let reply: SendMessageResponse = client.call("SendMessage", &sending(&mixed));
    let codes = reply.entries.iter().flat_map(|entry| &entry.status);
    assert_eq!(
        Vec::from_iter(reply.status.iter().chain(codes).map(Status::code)),
        [
            Code::MultipleResults,
            Code::Ok,
            Code::Ok,
            Code::MessageBodyTooLarge,
            Code::BadRequest,
            Code::TopicNotFound
        ]
    );
    let got = take(&mut client, &receiving("t", "g", 0), 5);
    assert_eq!(texts(&got), ["a", "b", "c", "gzip", "zlib"]);
}

#[test]
fn a_request_that_cannot_be_served_gets_the_code_of_its_cause() {
    let (_broker, mut client) = start();
    let with_property = |name: &str, value: &str| {
        let mut message = message("t", "x");
        message.user_properties.insert(name.into(), value.into());
        message
    };
    let with = |adjust: fn(&mut SystemProperties)| message_with("t", "x", adjust);
    #[rustfmt::skip]
    let sends = [
        (message("a.b", "x"), Code::IllegalTopic),
        (message("t", noise(0, 5 << 20)), Code::MessageBodyTooLarge),
        (with_property("TRAN_MSG", "true"), Code::IllegalMessagePropertyKey),
        (with_property("a", "1\x02DELAY\x019"), Code::IllegalMessagePropertyKey),
        (with_property("a", &"x".repeat(40_000)), Code::MessagePropertiesTooLarge),
        (with(|it| it.tag = Some("a||b".into())), Code::IllegalMessageTag),
        (with(|it| it.keys = vec![String::new(); 5000]), Code::PayloadTooLarge),
        (with(|it| it.set_message_type(MessageType::Priority)), Code::Unsupported),
        (with(|it| it.delivery_timestamp = Some(Time::from_ms(i64::MAX))), Code::BadRequest),
    ];
    for (message, code) in sends {
        let status = client.status("SendMessage", &sending(&[message]));
        assert_eq!(status.code(), code, "{status:?}");
    }
    for (count, code) in [
        (0, Code::BadRequest),
        (BATCH_MAX + 1, Code::PayloadTooLarge),
    ] {
        let batch = sending(&vec![message("t", "x"); count]);
        assert_eq!(client.status("SendMessage", &batch).code(), code);
    }

    let with = |adjust: fn(&mut ReceiveMessageRequest)| {
        let mut request = receiving("t", "g", 0);
        adjust(&mut request);
        request
    };
    let sql = Some(FilterExpression {
        kind: FilterType::Sql.into(),
        expression: "a >".into(),
    });
    #[rustfmt::skip]
    let receives = [
        (receiving("missing", "g", 0), Code::TopicNotFound),
        (receiving("t", "", 0), Code::IllegalConsumerGroup),
        (receiving("t", "g", -1), Code::IllegalPollingTime),
        (with(|it| it.batch_size = 0), Code::BadRequest),
        (with(|it| it.invisible_duration = None), Code::IllegalInvisibleTime),
        (ReceiveMessageRequest { filter_expression: sql, ..with(|_| {}) }, Code::IllegalFilterExpression),
    ];
    for (request, code) in receives {
        let status = client.status("ReceiveMessage", &request);
        assert_eq!(status.code(), code, "{status:?}");
    }
    assert_eq!(client.ack("not a receipt"), Code::InvalidReceiptHandle);
    let resolution = TransactionResolution::Commit;
    assert_eq!(
        end(&mut client, "7", resolution),
        Code::InvalidTransactionId
    );
    assert_eq!(client.receive(&receiving("t", "g", 0)), []);
}

#[test]
fn a_filter_passes_only_its_messages_and_a_newer_one_replaces_it() {
    let (broker, mut client) = start();
    let filtered = |kind: FilterType, expression: &str| ReceiveMessageRequest {
        filter_expression: Some(FilterExpression {
            kind: kind.into(),
            expression: expression.into(),
        }),
        ..receiving("t", "g", 0)
    };
    let send_all = |client: &mut Grpc| {
        for tag in ["red", "green", "blue"] {
            client.send(message_with("t", tag, |it| it.tag = Some(tag.into())));
        }
    };
    send_all(&mut client);
    let tags = filtered(FilterType::Tag, "red || blue");
    assert_eq!(texts(&take(&mut client, &tags, 2)), ["blue", "red"]);
    assert_eq!(client.receive(&tags), []);

    let (mut newer, sql) = (
        Grpc::to(&broker),
        filtered(FilterType::Sql, "TAGS = 'green'"),
    );
    assert_eq!(newer.receive(&sql), []);
    send_all(&mut client);
    let conflict = client.status("ReceiveMessage", &tags);
    assert_eq!(conflict.code(), Code::IllegalFilterExpression);
    assert_eq!(one(&mut newer, &sql).body, "green");
}

#[test]
fn a_failed_message_comes_again_and_one_that_is_given_up_is_a_dead_letter() {
    let (_broker, mut client) = start();
    client.send(message("t", "poison"));
    let request = receiving("t", "g", 1000);
    let first = one(&mut client, &request);
    let mut change = |receipt: &str, ms| -> ChangeInvisibleDurationResponse {
        let change = ChangeInvisibleDurationRequest {
            receipt_handle: receipt.into(),
            invisible_duration: Some(Time::from_ms(ms)),
            ..ChangeInvisibleDurationRequest::default()
        };
        client.call("ChangeInvisibleDuration", &change)
    };
    let longer = change(receipt(&first), 60_000).receipt_handle;
    let stale = change(receipt(&first), 1);
    assert_eq!(stale.status.unwrap().code(), Code::InvalidReceiptHandle);
    assert_eq!(stale.receipt_handle, receipt(&first));
    assert_eq!(change(&longer, 1).status, Some(Status::ok()));

    let second = one(&mut client, &request);
    assert_eq!(system(&second).delivery_attempt, Some(2));
    let forward = ForwardMessageToDeadLetterQueueRequest {
        receipt_handle: receipt(&second).into(),
        ..ForwardMessageToDeadLetterQueueRequest::default()
    };
    for _ in 0..2 {
        assert_eq!(
            client.status("ForwardMessageToDeadLetterQueue", &forward),
            Status::ok()
        );
    }
    let dead = one(&mut client, &receiving("%DLQ%g", "undertaker", 1000));
    assert_eq!(system(&dead).message_id, system(&first).message_id);
    let both = acking(&[receipt(&dead), receipt(&first)]);
    let reply: AckMessageResponse = client.call("AckMessage", &both);
    let codes = reply.entries.iter().flat_map(|entry| &entry.status);
    assert_eq!(
        Vec::from_iter(reply.status.iter().chain(codes).map(Status::code)),
        [Code::MultipleResults, Code::Ok, Code::InvalidReceiptHandle]
    );
}

#[test]
fn a_push_consumer_keeps_its_messages_only_while_it_lives_and_knows_of_them() {
    let (broker, mut client) = start();
    let mut other = Grpc::to(&broker);
    client.send(message("t", "slow"));
    let slow = one(&mut client, &pushing("g", 2000, "1"));
    assert_eq!(other.receive(&receiving("t", "g", 3000)), []);
    assert!(broker.metric("millrace_rocketmq_grpc_renewals_total") > 0.0);
    assert_eq!(client.ack(receipt(&slow)), Code::Ok);

    let taken_over = |other: &mut Grpc| one(other, &receiving("t", "g", 1000)).body;
    client.send(message("t", "missed"));
    one(&mut client, &pushing("g", 1000, "2"));
    let again = ReceiveMessageRequest {
        long_polling_timeout: None,
        ..pushing("g", 1000, "2")
    };
    assert_eq!(client.receive(&again), []);
    assert_eq!(taken_over(&mut other), "missed");

    client.send(message("t", "orphan"));
    one(&mut client, &pushing("g", 1000, "3"));
    drop(client);
    assert_eq!(taken_over(&mut other), "orphan");
}

#[test]
fn settings_come_back_in_the_form_that_each_sdk_reads() {
    let (_broker, mut client) = start();
    let (mut stream, answer) = client.telemetry(producer(&["t"]));
    assert_eq!(answer.status, Some(Status::ok()));
    let settings = answer.settings.unwrap();
    assert_eq!(settings.publishing.unwrap().max_body_size, 4 << 20);
    assert!(
        settings
            .backoff_policy
            .unwrap()
            .exponential_backoff
            .is_some()
    );
    stream.request.send_data(Vec::new().into(), true).unwrap();
    assert_eq!(client.finish::<TelemetryCommand>(stream), Ok(Vec::new()));

    let mut retries = |language| {
        let settings = client
            .telemetry(consumer("g", language))
            .1
            .settings
            .unwrap();
        assert_eq!(settings.subscription.unwrap().fifo, Some(false));
        settings.backoff_policy.unwrap()
    };
    assert!(retries(Language::NodeJs).exponential_backoff.is_some());
    let listed = retries(Language::Unspecified);
    assert_eq!(listed.max_attempts, 17);
    assert_eq!(listed.customized_backoff.unwrap().next[1].ms(), 5000);

    let (stream, answer) = client.telemetry(Settings::default());
    assert_eq!(answer.status.unwrap().code(), Code::BadRequest);
    assert_eq!(client.finish::<TelemetryCommand>(stream), Ok(Vec::new()));
    assert_eq!(
        client.status("Heartbeat", &HeartbeatRequest::default()),
        Status::ok()
    );
}

#[test]
fn a_fifo_group_gets_each_message_groups_messages_one_at_a_time_and_in_order() {
    let (broker, mut client) = start();
    let body = r#"{"groupName":"g","consumeMessageOrderly":true,"retryMaxTimes":2}"#;
    Remoting::to(&broker).ok(Command::request(200).with_body(body));
    let (_stream, answer) = client.telemetry(consumer("g", Language::Unspecified));
    let settings = answer.settings.unwrap();
    assert_eq!(settings.subscription.unwrap().fifo, Some(true));
    assert_eq!(settings.backoff_policy.unwrap().max_attempts, 3);
    for body in ["a0", "a1", "b0", "a2", "b1", "b2"] {
        client.send(message_with("t", body, |it| {
            it.message_group = Some(body[..1].into())
        }));
    }
    for round in 0..3 {
        let got = take(&mut client, &receiving("t", "g", 1000), 2);
        assert_eq!(texts(&got), [format!("a{round}"), format!("b{round}")]);
        assert_eq!(client.receive(&receiving("t", "g", 0)), []);
        for message in &got {
            assert_eq!(system(message).message_type(), MessageType::Fifo);
            assert_eq!(client.ack(receipt(message)), Code::Ok);
        }
    }
}

#[test]
fn a_delayed_message_comes_at_its_time_unless_it_is_recalled() {
    let (_broker, mut client) = start();
    let now_ms = || {
        SystemTime::now()
            .duration_since(UNIX_EPOCH)
            .unwrap()
            .as_millis() as i64
    };
    let mut send_at = |body, ms| {
        client.send(message_with("t", body, |it| {
            it.delivery_timestamp = Some(Time::from_ms(ms))
        }))
    };
    let due_ms = now_ms() + 1500;
    let (far, _) = (send_at("far", due_ms + 3_600_000), send_at("near", due_ms));
    let recall = RecallMessageRequest {
        topic: Some("t".into()),
        recall_handle: far.recall_handle,
    };
    let recalled: RecallMessageResponse = client.call("RecallMessage", &recall);
    assert_eq!(
        (recalled.status, recalled.message_id),
        (Some(Status::ok()), far.message_id)
    );
    let got = one(&mut client, &receiving("t", "g", 5000));
    assert!(now_ms() >= due_ms && got.body == "near");
    assert_eq!(system(&got).delivery_timestamp, Some(Time::from_ms(due_ms)));
}

#[test]
fn a_transaction_is_ended_by_its_producer_or_after_a_crash_by_another_that_is_asked() {
    use TransactionResolution::{Commit, Rollback};
    let (broker, mut client) = start();
    let [kept, dropped, orphan] = ["kept", "dropped", "orphan"].map(|it| client.send(half(it)));
    assert_eq!(end(&mut client, &kept.transaction_id, Commit), Code::Ok);
    assert_eq!(
        end(&mut client, &dropped.transaction_id, Rollback),
        Code::Ok
    );
    assert_eq!(
        end(&mut client, &dropped.transaction_id, Commit),
        Code::BadRequest
    );
    assert_eq!(one(&mut client, &receiving("t", "g", 0)).body, "kept");

    let broker = broker.kill().start();
    let mut client = Grpc::to(&broker);
    let (mut stream, _) = client.telemetry(producer(&["t"]));
    let command: TelemetryCommand = client.next(&mut stream).unwrap();
    let check = command.recover_orphaned_transaction_command.unwrap();
    assert_eq!(check.transaction_id, orphan.transaction_id);
    assert_eq!(
        system(&check.message.unwrap()).message_id,
        orphan.message_id
    );
    assert_eq!(end(&mut client, &check.transaction_id, Commit), Code::Ok);
    assert_eq!(one(&mut client, &receiving("t", "g", 1000)).body, "orphan");
}

#[test]
fn a_producer_is_asked_about_a_topic_that_its_settings_did_not_name() {
    let (_broker, mut client) = start();
    let (mut stream, _) = client.telemetry(producer(&[]));
    client.send(half("undecided"));
    let command: TelemetryCommand = client.next(&mut stream).unwrap();
    let check = command.recover_orphaned_transaction_command.unwrap();
    assert_eq!(check.message.unwrap().body, "undecided");
}

#[test]
fn clients_that_share_a_connection_keep_their_own_checks_and_leases() {
    let (broker, mut shared) = start();
    let speak_as = |link: &mut Grpc, id: &str| link.metadata = vec![("x-mq-client-id", id.into())];
    speak_as(&mut shared, "producer");
    let (mut checks, _) = shared.telemetry(producer(&["t"]));
    shared.send(message("t", "slow"));
    speak_as(&mut shared, "consumer");
    let _later = shared.telemetry(consumer("g", Language::NodeJs));
    one(&mut shared, &pushing("g", 2000, "1"));
    speak_as(&mut shared, "leaver");
    let farewell = NotifyClientTerminationRequest::default();
    let status = shared.status("NotifyClientTermination", &farewell);
    assert_eq!(status.code(), Code::Ok);

    let mut other = Grpc::to(&broker);
    other.send(half("undecided"));
    assert_eq!(other.receive(&receiving("t", "g", 3000)), []);
    let command: TelemetryCommand = shared.next(&mut checks).unwrap();
    let check = command.recover_orphaned_transaction_command.unwrap();
    assert_eq!(check.message.unwrap().body, "undecided");

    speak_as(&mut shared, "consumer");
    shared.status("NotifyClientTermination", &farewell);
    assert_eq!(one(&mut other, &receiving("t", "g", 1000)).body, "slow");
}

#[test]
fn every_node_serves_every_call_and_a_dead_one_leaves_the_route() {
    let mut cluster = Cluster::start_with_rocketmq(3);
    cluster.create("t", 6, "");
    let mut clients = Vec::from_iter((1..=3).map(|id| Grpc::to(cluster.node(id))));
    let routed = |client: &mut Grpc| {
        let endpoints = client
            .route("t")
            .into_iter()
            .filter_map(|it| it.broker?.endpoints);
        let address = |it: Endpoints| format!("{}:{}", it.addresses[0].host, it.addresses[0].port);
        Vec::from_iter(endpoints.map(address))
    };
    let all = [1, 2, 3].map(|id| cluster.node(id).rocketmq_grpc_address().to_string());
    for client in &mut clients {
        eventually("all nodes in the route", || routed(client) == all);
    }
    let asked = QueryAssignmentRequest {
        topic: Some("t".into()),
        group: Some("g".into()),
    };
    let assigned: QueryAssignmentResponse = clients[0].call("QueryAssignment", &asked);
    assert_eq!(assigned.assignments.len(), 3);

    for number in 0..12 {
        clients[number % 3].send(message("t", format!("{number:02}")));
    }
    let undecided = clients[0].send(half("12"));
    let leased = take(&mut clients[0], &receiving("t", "g", 1000), 12);
    cluster.kill(1);
    for (message, at) in leased.iter().zip([1, 2].into_iter().cycle()) {
        let code = wait_for("a leader", || {
            Some(clients[at].ack(receipt(message))).filter(|it| *it != Code::InternalServerError)
        });
        assert_eq!(code, Code::Ok);
    }
    eventually("the dead node to leave", || {
        routed(&mut clients[1]) == all[1..]
    });
    let (mut stream, _) = clients[1].telemetry(producer(&["t"]));
    let command: TelemetryCommand = clients[1].next(&mut stream).unwrap();
    let id = command
        .recover_orphaned_transaction_command
        .unwrap()
        .transaction_id;
    assert_eq!(id, undecided.transaction_id);
    assert_eq!(
        end(&mut clients[2], &id, TransactionResolution::Commit),
        Code::Ok
    );
    assert_eq!(one(&mut clients[2], &receiving("t", "g", 1000)).body, "12");
}
