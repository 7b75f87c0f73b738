//! The topic commands of Wire v2, with every key that stock clients look for.

use serde_json::json;

use crate::support::command::*;
use crate::support::payload::{class, request};
use crate::support::{Batch, Setup};

const DEFAULTS: &str = "revision=1 replication_factor=1 idempotent=false event_sourcing=false \
    cleanup_policy=delete partitioner=hash_key auth_policy=open read_acl= write_acl= \
    retention_hours=0 retention_bytes=0 lifecycle_epoch=1";

#[test]
fn create_and_metadata_give_every_key_with_its_default() {
    let broker = Setup::new().start();
    let mut client = broker.client();
    let created = client.ok(CREATE, "topic=t");
    created.assert_has(DEFAULTS);
    created.assert_has(
        "topic=t partitions=4 min_in_sync_replicas=default effective_min_in_sync_replicas=1",
    );
    assert!(!created["instance_id"].is_empty());

    let metadata = broker.client().ok(METADATA, "topic=t");
    metadata.assert_has(DEFAULTS);
    let leaders = vec![broker.address().to_string(); 4].join(",");
    metadata.assert_has(&format!("topic=t partitions=4 leaders={leaders}"));
    assert_eq!(
        metadata["epochs"]
            .split(',')
            .flat_map(str::parse::<u64>)
            .count(),
        4
    );
}

#[test]
fn clients_are_told_the_advertised_address() {
    let broker = Setup::new()
        .set("broker.advertise", "broker.example:19000")
        .start();
    let mut client = broker.client();
    client.create("t", 1);
    client
        .ok(METADATA, "topic=t")
        .assert_has("leaders=broker.example:19000");
    for (line, kind) in [("group=g", "group"), ("transactional_id=x", "transaction")] {
        let coordinator = client.ok(FIND_COORDINATOR, line);
        coordinator.assert_has("coordinator_id=standalone host=broker.example port=19000");
        assert_eq!(&coordinator["coordinator_type"], kind);
    }
    let broker = broker
        .stop()
        .set("broker.advertise", "other.example")
        .start();
    let leader = format!("leaders=other.example:{}", broker.address().port());
    broker.client().ok(METADATA, "topic=t").assert_has(&leader);
}

#[test]
fn create_on_an_existing_topic_is_a_patch_that_survives_a_kill() {
    let broker = Setup::new().start();
    let mut client = broker.client();
    client.ok(
        CREATE,
        "topic=t partitions=2 retention_hours=48 retention_bytes=5000000",
    );
    client.publish(&Batch::of("t", 1, ["kept"]));
    client.ok(CREATE, "topic=t auth_policy=acl read_acl=a,b");
    client
        .ok(CREATE, "topic=t")
        .assert_has("revision=2 partitions=2 retention_hours=48 read_acl=a,b");
    let patched =
        "partitions=5 retention_hours=0 auth_policy=open read_acl= partitioner=round_robin";
    client
        .ok(CREATE, &format!("topic=t {patched}"))
        .assert_has("revision=3");
    client.publish(&Batch::of("t", 4, ["new"]));
    for forbidden in ["partitions=4", "idempotent=true", "replication_factor=2"] {
        assert!(
            !client
                .error(CREATE, &format!("topic=t {forbidden}"))
                .is_retryable
        );
    }

    let broker = broker.kill().start();
    let mut client = broker.client();
    client
        .ok(METADATA, "topic=t")
        .assert_has(&format!("{patched} revision=3 retention_bytes=5000000"));
    assert_eq!(
        [client.read_text("t", 1), client.read_text("t", 4)],
        [["kept"], ["new"]]
    );
}

#[test]
fn bad_names_and_values_are_refused_and_create_nothing() {
    let broker = Setup::new().set("broker.max_partitions", 10).start();
    let mut client = broker.client();
    for name in [
        ".",
        "..",
        "a/b",
        "a b",
        "é",
        "a\nb",
        "a,b",
        &"x".repeat(250),
    ] {
        let error = client
            .call(CREATE, request(&[], &[("topic", name)]))
            .unwrap_err();
        error.assert_is(class::VALIDATION, "invalid_topic_name");
    }
    client
        .error(CREATE, "")
        .assert_is(class::VALIDATION, "missing_topic command=CREATE");
    client
        .error(CREATE, "topic=")
        .assert_is(class::VALIDATION, "missing_topic");
    client
        .error(CREATE, "topic=t partitions=many")
        .assert_is(class::VALIDATION, "invalid_partitions");
    for field in [
        "partitions=0",
        "partitions=-1",
        "partitions=11",
        "cleanup_policy=x",
        "retention_hours=-1",
        "idempotent=maybe",
    ] {
        assert!(
            !client
                .error(CREATE, &format!("topic=t {field}"))
                .is_retryable,
            "{field}"
        );
    }
    let unknown = client.error(CREATE_TOPIC, r#"topic=t settings={"retension":"1h"}"#);
    unknown.assert_is(class::VALIDATION, "invalid_topic_setting setting=retension");
    assert_eq!(client.ok(LIST, "").line, "OK count=0 topics=");

    let longest = "x".repeat(249);
    client.create(&longest, 1);
    client.create("A-z_0.9=", 1);
    assert_eq!(
        client.ok(LIST, "topic=ignored").line,
        format!("OK count=2 topics=A-z_0.9=,{longest}")
    );
}

#[test]
fn the_offsets_topic_is_reserved() {
    let broker = Setup::new().start();
    let mut client = broker.client();
    for (command, verb) in [
        (CREATE, "write"),
        (PUBLISH, "write"),
        (DELETE, "delete"),
        (TRUNCATE, "truncate"),
    ] {
        let line = "topic=__consumer_offsets expected_revision=1 producerId=p message=m";
        let code = format!("internal_topic_{verb}_forbidden");
        client
            .error(command, line)
            .assert_is(class::AUTHORIZATION, &code);
    }
}

#[test]
fn an_absent_topic_or_partition_is_not_found_and_never_created() {
    let broker = Setup::new().start();
    let mut client = broker.client();
    client.create("t", 1);
    let rest = "offset=0 from_offset=0 member=m producerId=p message=m expected_revision=1 min_in_sync_replicas=1";
    for command in [
        METADATA,
        DESCRIBE,
        LIST_OFFSETS,
        ALTER_TOPIC_CONFIG,
        DELETE,
        TRUNCATE,
        PUBLISH,
        CONSUME,
        BROWSE_MESSAGES,
    ] {
        let error = client.error(command, &format!("topic=absent partition=0 {rest}"));
        error.assert_is(class::NOT_FOUND, "topic_not_found topic=absent");
    }
    for command in [LIST_OFFSETS, PUBLISH, CONSUME, BROWSE_MESSAGES] {
        let error = client.error(command, &format!("topic=t partition=1 {rest}"));
        error.assert_is(class::NOT_FOUND, "partition_not_found partition=1");
    }
    assert_eq!(client.ok(LIST, "").line, "OK count=1 topics=t");
}

#[test]
fn list_offsets_and_describe_report_each_partition() {
    let broker = Setup::new().start();
    let mut client = broker.client();
    client.create("t", 2);
    client.publish(&Batch::of("t", 1, ["a", "b", "c"]));
    let (p0, p1) = (
        "P0:earliest=0:latest=0:leo=0:hwm=0",
        "P1:earliest=0:latest=3:leo=3:hwm=3",
    );
    client
        .ok(LIST_OFFSETS, "topic=t")
        .assert_has(&format!("topic=t partitions=2 offsets={p0},{p1}"));
    client
        .ok(LIST_OFFSETS, "topic=t partition=1")
        .assert_has(&format!("partitions=1 offsets={p1}"));

    let described = client.json(DESCRIBE, "topic=t");
    for (pointer, expected) in [
        ("/status", json!("OK")),
        ("/topic", json!("t")),
        ("/definition/name", json!("t")),
        ("/definition/revision", json!(1)),
        ("/definition/partitions", json!(2)),
        ("/definition/replication_factor", json!(1)),
        ("/definition/idempotent", json!(false)),
        ("/definition/event_sourcing", json!(false)),
        ("/definition/policy/cleanup_policy", json!("delete")),
        ("/definition/policy/partitioner", json!("hash_key")),
        ("/definition/policy/auth_policy", json!("open")),
        ("/partitions/1/id", json!(1)),
        ("/partitions/1/leader", json!(broker.address())),
        ("/partitions/1/leo", json!(3)),
        ("/partitions/1/hwm", json!(3)),
    ] {
        assert_eq!(described.pointer(pointer), Some(&expected), "{pointer}");
    }
    let partition = &described["partitions"][0];
    assert!(partition["replicas"][0].is_string() && partition["replicas"] == partition["isr"]);
}

#[test]
fn min_in_sync_replicas_can_be_set_and_returned_to_its_default() {
    let broker = Setup::new().start();
    let mut client = broker.client();
    client.create("t", 1);
    for value in ["1", "9", "default"] {
        let change = format!("topic=t min_in_sync_replicas={value}");
        let reply = client.ok(ALTER_TOPIC_CONFIG, &change);
        reply.assert_has(&format!("{change} effective_min_in_sync_replicas=1"));
    }
    for value in ["0", "some"] {
        let error = client.error(
            ALTER_TOPIC_CONFIG,
            &format!("topic=t min_in_sync_replicas={value}"),
        );
        assert_eq!(error.class, class::VALIDATION, "{error:?}");
    }
}

#[test]
fn a_deleted_topic_made_again_starts_empty_also_after_a_kill() {
    let broker = Setup::new().start();
    let mut client = broker.client();
    let first = client.ok(CREATE, "topic=t partitions=1");
    client.publish(&Batch::of("t", 0, ["old", "older"]).idempotent("p", 1, 1));
    client
        .ok(DELETE, "topic=t")
        .assert_has("topic=t deleted=true");
    client
        .ok(DELETE, "topic=t if_exists=true")
        .assert_has("topic=t deleted=false");
    assert_ne!(
        client.ok(CREATE, "topic=t partitions=1")["instance_id"],
        first["instance_id"]
    );
    assert_eq!(
        client.publish(&Batch::of("t", 0, ["new"]).idempotent("p", 1, 1)),
        0
    );
    assert_eq!(broker.kill().start().client().read_text("t", 0), ["new"]);
}

#[test]
fn truncate_checks_the_revision_and_restarts_offsets_and_sequences() {
    let broker = Setup::new().start();
    let mut client = broker.client();
    client.create("t", 2);
    client.publish(&Batch::of("t", 1, ["old", "older"]).idempotent("p", 1, 1));
    let conflict = client.error(TRUNCATE, "topic=t expected_revision=7");
    conflict.assert_is(
        class::CONFLICT,
        "topic_revision_conflict topic=t expected=7",
    );
    client
        .error(TRUNCATE, "topic=t")
        .assert_is(class::VALIDATION, "missing_expected_revision");
    let truncated = client.ok(TRUNCATE, "topic=t expected_revision=1");
    truncated.assert_has("topic=t truncated=true revision=2 lifecycle_epoch=2 leo=0 hwm=0");
    assert_eq!(
        client.publish(&Batch::of("t", 1, ["new"]).idempotent("p", 1, 1)),
        0
    );
    assert_eq!(broker.kill().start().client().read_text("t", 1), ["new"]);
}

#[test]
fn a_retried_truncate_instance_is_replayed_and_destroys_nothing_new() {
    let broker = Setup::new().start();
    let mut client = broker.client();
    let instance = client.ok(CREATE, "topic=t partitions=1")["instance_id"].to_owned();
    let wrong = client.error(
        TRUNCATE_INSTANCE,
        "topic=t expected_revision=1 expected_instance=999",
    );
    assert!(!wrong.is_retryable);
    let line = format!("topic=t expected_revision=1 expected_instance={instance}");
    let receipt = format!("truncated=true revision=2 lifecycle_epoch=2 instance_id={instance}");
    client
        .ok(TRUNCATE_INSTANCE, &line)
        .assert_has(&format!("{receipt} replayed=false"));
    client.publish(&Batch::of("t", 0, ["new"]));
    client
        .ok(TRUNCATE_INSTANCE, &line)
        .assert_has(&format!("{receipt} replayed=true"));
    assert_eq!(client.read_text("t", 0), ["new"]);
}

#[test]
fn cluster_commands_say_that_there_is_no_cluster() {
    let broker = Setup::new().start();
    let mut client = broker.client();
    client.create("t", 1);
    for command in [
        LIST_CLUSTER,
        CLUSTER_STATUS,
        ELECT_LEADER,
        REASSIGN_PARTITION,
    ] {
        let error = client.error(command, "topic=t partition=0 broker=b replicas=b");
        assert!(
            error.code.starts_with("distribution_") && error.class == class::VALIDATION,
            "{error:?}"
        );
    }
}

#[test]
fn a_topics_policy_holds_with_authentication_off() {
    let broker = Setup::new().start();
    let mut client = broker.client();
    let consume = "topic=t partition=0 offset=0 from_offset=0 member=m";
    client.ok(CREATE, "topic=t partitions=1 auth_policy=deny_read");
    client.publish(&Batch::of("t", 0, ["a"]));
    for command in [CONSUME, BROWSE_MESSAGES] {
        let error = client.error(command, consume);
        error.assert_is(
            class::AUTHORIZATION,
            "NOT_AUTHORIZED_FOR_TOPIC topic=t operation=read",
        );
    }
    for policy in ["acl write_acl=*", "deny_write"] {
        client.ok(CREATE, &format!("topic=t auth_policy={policy}"));
        let error = client.try_publish(&Batch::of("t", 0, ["b"])).unwrap_err();
        error.assert_is(
            class::AUTHORIZATION,
            "NOT_AUTHORIZED_FOR_TOPIC topic=t operation=write",
        );
    }
    assert_eq!(client.read_text("t", 0), ["a"]);
}

#[test]
fn topics_created_at_once_from_many_connections_are_each_usable_when_confirmed() {
    let broker = Setup::new().shards(4).start();
    std::thread::scope(|scope| {
        for worker in 0..6 {
            let (mut admin, mut producer) = (broker.client(), broker.client());
            scope.spawn(move || {
                for round in 0..5 {
                    for topic in [format!("own-{worker}-{round}"), format!("shared-{round}")] {
                        admin.create(&topic, 6);
                        assert_eq!(producer.publish(&Batch::of(&topic, worker, ["x"])), 0);
                    }
                }
            });
        }
    });
    broker.client().ok(LIST, "").assert_has("count=35");
}
