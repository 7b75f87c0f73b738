//! The audit log.

use millrace_client::{Acl, AclOperation, Record, ResourceType, Start, TopicOptions};
use serde_json::{Value, json};

use super::acls::stage;
use super::kafka::session;
use super::{log_in, send, token_of, with_users};
use crate::support::{Broker, Setup, command, eventually, json_lines};

fn setup() -> Setup {
    let quiet = Setup::new().shards(1).set("logging.level", "error");
    with_users(quiet.set("logging.format", "json"), &[("root", "*")])
}

fn lines(broker: &Broker) -> Vec<Value> {
    let logs = broker.logs();
    let whole = &logs[..logs.rfind('\n').unwrap_or(0)];
    Vec::from_iter((json_lines(whole).into_iter()).filter(|it| it["target"] == "millrace::audit"))
}

#[test]
fn each_denial_and_change_is_logged_at_any_level_with_who_what_and_from_where() {
    let broker = setup().start();
    let [root, ann] = stage(&broker);
    let acl = [Acl::allow(
        "ann",
        AclOperation::Write,
        ResourceType::Topic,
        "a",
    )];
    root.add_acls(&acl).unwrap();
    send(&ann, "a", Record::new("allowed, and so not logged")).unwrap();
    assert_ne!(session(&broker, "ann").fetch("b", 0, 0).error_code, 0);
    ann.describe_group("two\nlines").unwrap_err();
    ann.delete_topic("a").unwrap_err();
    root.alter_topic("a", TopicOptions::new().set("retention", "1h"))
        .unwrap();
    root.reset_group("g", "a", None, Start::Earliest).unwrap();
    root.set_user_token("ann", "s3cret-again").unwrap();
    root.remove_acls(&acl).unwrap();
    root.delete_topic("absent").unwrap_err();
    root.delete_topic("b").unwrap();
    eventually("the last line", || broker.logs().contains("topic.delete"));

    let summarize = |line: &Value| {
        assert!(line["from"].as_str().unwrap().starts_with("127."), "{line}");
        match line["message"].as_str().unwrap() {
            "denied" => json!([
                line["user"],
                line["operation"],
                line["resource"],
                line["name"]
            ]),
            _ => json!([line["user"], line["action"], line["name"], line["detail"]]),
        }
    };
    let granted = r#"allow write on topic "a" to ann from *"#;
    assert_eq!(
        Value::from_iter(lines(&broker).iter().map(summarize)),
        json!([
            ["root", "user.add", "ann", "permissions="],
            ["root", "topic.create", "a", "partitions=1"],
            ["root", "topic.create", "b", "partitions=1"],
            ["root", "acl.add", "a", granted],
            ["ann", "read", "topic", "b"],
            ["ann", "describe", "group", "two\nlines"],
            ["ann", "create", "topic", "a"],
            ["root", "topic.alter", "a", "retention=1h"],
            ["root", "group.reset", "g", "topic=a to=Earliest"],
            ["root", "user.alter", "ann", "token"],
            ["root", "acl.remove", "a", granted],
            ["root", "topic.delete", "b", null],
        ])
    );
    assert!(!broker.logs().contains("s3cret"));
}

#[test]
fn a_flood_of_denials_is_counted_in_place_of_being_logged() {
    let broker = setup().start();
    stage(&broker);
    let mut ann = log_in(broker.client(), "ann");
    for _ in 0..20 {
        (0..100).for_each(|_| _ = ann.send(command::METADATA, "topic=a"));
        (0..100).for_each(|_| _ = ann.receive());
    }
    eventually("every denial to be accounted for", || {
        let of_ann = lines(&broker).into_iter().filter(|it| it["user"] == "ann");
        of_ann
            .map(|it| it["lines"].as_u64().unwrap_or(1))
            .sum::<u64>()
            == 2000
    });
    assert!(broker.metric("millrace_skipped_audit_lines_total") > 0.0);
}

#[test]
fn a_failed_login_is_a_denial() {
    let broker = setup().start();
    let line = format!("principal=root token={}", token_of("other"));
    broker.client().error(command::AUTH, &line);
    eventually("the line", || !lines(&broker).is_empty());
    let line = lines(&broker).remove(0);
    assert_eq!(
        json!([line["operation"], line["name"]]),
        json!(["login", "root"])
    );
}

#[test]
fn it_is_off_without_users_or_when_it_is_turned_off() {
    let silent = setup().set("logging.audit", false).start();
    stage(&silent)[1].delete_topic("a").unwrap_err();
    let open = Setup::new().start();
    open.client().create("t", 1);
    for broker in [silent, open] {
        assert_eq!(broker.metric("millrace_audit_lines_total"), 0.0);
    }
}
