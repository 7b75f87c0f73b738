//! `millrace topic`, and the options that all client commands share.

use serde_json::{Value, json};

use crate::support::{Broker, Setup, assert_mentions, millrace, run};

/// Runs a command that must succeed, and parses each line of its output.
pub fn json_lines(broker: &Broker, arguments: &[&str], input: &[u8]) -> Vec<Value> {
    let output = broker
        .cli(&[arguments, &["--json"]].concat(), input)
        .success();
    output
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

fn setting<'a>(topic: &'a Value, name: &str) -> &'a Value {
    let mut settings = topic["settings"].as_array().unwrap().iter();
    settings.find(|setting| setting["name"] == name).unwrap()
}

#[test]
fn a_topic_is_created_altered_truncated_and_deleted() {
    let broker = Setup::new().start();
    let topic = |arguments: &[&str]| json_lines(&broker, &[&["topic"], arguments].concat(), b"");
    assert!(topic(&["list"]).is_empty());

    let created = &topic(&["create", "t", "--partitions", "2", "--set", "retention=2h"])[0];
    assert_eq!(setting(created, "retention")["is_default"], false);
    assert_ne!(
        created["partitions"][0]["lane"],
        created["partitions"][1]["lane"]
    );
    assert_eq!(broker.cli(&["topic", "create", "a"], b"").success(), "");
    assert_eq!(broker.cli(&["topic", "list"], b"").success(), "a\nt\n");
    let text = broker.cli(&["topic", "describe", "t"], b"").success();
    assert_mentions(
        &text,
        &[
            "retention",
            "2h",
            "durability",
            "replicated",
            "LANE",
            "CORE",
        ],
    );

    let altered = &topic(&[
        "alter",
        "t",
        "--partitions",
        "3",
        "--set",
        "retention=default",
    ])[0];
    assert_eq!(setting(altered, "retention")["is_default"], true);
    broker
        .cli(&["produce", "t", "--partition", "2"], b"x\ny\n")
        .success();
    assert_eq!(topic(&["describe", "t"])[0]["partitions"][2]["end"], 2);

    assert_eq!(
        topic(&["truncate", "t"]),
        [json!({"name": "t", "truncated": true})]
    );
    assert_eq!(topic(&["describe", "t"])[0]["partitions"][2]["end"], 0);
    assert_eq!(
        topic(&["delete", "t"]),
        [json!({"name": "t", "deleted": true})]
    );
    assert_eq!(topic(&["list"]), [json!({"name": "a"})]);
}

#[test]
fn a_mistake_fails_and_names_its_cause() {
    let broker = Setup::new().start();
    broker
        .cli(&["topic", "create", "t", "--partitions", "2"], b"")
        .success();
    for (command, cause) in [
        ("topic create t", "topic_already_exists"),
        ("topic create a/b", "invalid_topic_name"),
        ("topic create u --set retension=1h", "retension"),
        (
            "topic create u --set retention=soon",
            "invalid_topic_setting",
        ),
        ("topic create u --set retention", "NAME=VALUE"),
        ("topic alter t --partitions 1", "partition"),
        ("topic alter t", "nothing to alter"),
        ("topic alter absent --partitions 9", "topic_not_found"),
        ("topic describe absent", "topic_not_found"),
        ("topic delete absent", "topic_not_found"),
        ("produce absent", "topic_not_found"),
        ("produce t --partition 2", "partition_not_found"),
        ("produce t --acks 2", "expected all"),
        ("consume absent", "topic_not_found"),
        ("consume t --partition 2", "partition_not_found"),
        ("consume t --from yesterday", "expected earliest"),
    ] {
        let exit = broker.cli(&command.split(' ').collect::<Vec<_>>(), b"line\n");
        assert_mentions(exit.failure(), &[cause]);
        assert!(exit.stdout.is_empty(), "{command}");
    }
    assert_eq!(broker.cli(&["topic", "list"], b"").success(), "t\n");
}

#[test]
fn a_dead_or_wrong_address_is_named_and_the_next_is_tried() {
    let stopped = Setup::new().start();
    let dead = stopped.address().to_string();
    stopped.kill();
    let broker = Setup::new().start();
    let list = |servers: &str| run(millrace(&["topic", "list", "--server", servers]), b"");

    assert_mentions(list(&dead).failure(), &["cannot connect", &dead]);
    let http = broker.listener("health").unwrap().to_string();
    let wrong = millrace(&["topic", "list", "--timeout", "1s", "--server", &http]);
    assert_mentions(run(wrong, b"").failure(), &["cannot connect", &http]);
    list(&format!("{dead},{}", broker.address())).success();
}
