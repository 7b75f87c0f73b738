//! Heartbeats, and the members of groups.

use serde_json::{Value, json};

use super::client::{Command, Remoting, field};
use crate::support::{Broker, Cluster, Setup, assert_mentions, eventually, json_lines};

/// Of a push consumer with one subscription.
pub fn heartbeat(id: &str, group: &str, topic: &str, expression: &str) -> Command {
    let subscription =
        json!({"topic": topic, "subString": expression, "expressionType": "TAG", "subVersion": 7});
    let consumer = json!({
        "groupName": group,
        "consumeType": "CONSUME_PASSIVELY",
        "messageModel": "CLUSTERING",
        "consumeFromWhere": "CONSUME_FROM_LAST_OFFSET",
        "subscriptionDataSet": [subscription],
    });
    let body = json!({"clientID": id, "producerDataSet": null, "consumerDataSet": [consumer]});
    Command::request(34).with_body(body.to_string())
}

fn member(broker: &Broker, id: &str, group: &str) -> Remoting {
    let mut client = Remoting::to(broker);
    client.ok(heartbeat(id, group, "orders%v1", "A || B"));
    client
}

fn of_group(code: i32, group: &str) -> Command {
    Command::request(code).with("consumerGroup", group)
}

fn ids(client: &mut Remoting, group: &str) -> Value {
    let reply = client.call(of_group(38, group));
    let body = serde_json::from_slice::<Value>(&reply.body);
    body.map_or(json!(reply.code), |body| body["consumerIdList"].clone())
}

/// Reads notices until one is followed by this list.
#[track_caller]
fn is_told(client: &mut Remoting, group: &str, wanted: Value) {
    loop {
        let notice = client.pushed(40);
        assert!(notice.is_oneway());
        assert_eq!(field::<String>(&notice, "consumerGroup"), group);
        if ids(client, group) == wanted {
            return;
        }
    }
}

#[test]
fn members_are_listed_once_and_are_told_who_comes_and_goes() {
    let broker = Setup::new().with_rocketmq().start();
    let mut asker = Remoting::to(&broker);
    // Enough groups and connections to have homes, and clients, on every shard.
    for group in ["g1", "g2", "g3", "g4"] {
        assert_eq!(ids(&mut asker, group), 1);
        let mut first = member(&broker, "b", group);
        is_told(&mut first, group, json!(["b"]));
        let mut second = member(&broker, "a", group);
        is_told(&mut first, group, json!(["a", "b"]));
        let again = member(&broker, "a", group);
        assert_eq!(ids(&mut asker, group), json!(["a", "b"]));

        asker.ok(of_group(35, group).with("clientID", "b"));
        second.ok(of_group(35, group).with("clientID", "a"));
        assert_eq!(ids(&mut asker, group), json!(["a", "b"]));
        drop(again);
        is_told(&mut first, group, json!(["b"]));
        first.ok(of_group(35, group).with("clientID", "b"));
        assert_eq!(ids(&mut asker, group), 1);
    }
}

#[test]
fn operators_see_a_groups_members_and_subscriptions() {
    let broker = Setup::new().with_rocketmq().start();
    let mut client = member(&broker, "10.0.0.1@\"7\"", "billing");
    let shown = client.json(of_group(203, "billing"));
    let address = client.stream.local_addr().unwrap().to_string();
    assert_eq!(shown["connectionSet"][0]["clientId"], "10.0.0.1@\"7\"");
    assert_eq!(shown["connectionSet"][0]["clientAddr"], address);
    assert_eq!(shown["messageModel"], "CLUSTERING");
    let subscription = &shown["subscriptionTable"]["orders%v1"];
    assert_eq!(subscription["subString"], "A || B");
    assert_eq!(subscription["tagsSet"], json!(["A", "B"]));
    assert_eq!(client.call(of_group(203, "other")).code, 206);

    let listed = broker.cli(&["group", "list"], b"").success();
    assert_mentions(&listed, &["billing"]);
    let described = broker.cli(&["group", "describe", "billing", "--json"], b"");
    let described = &json_lines(&described.success())[0];
    assert_eq!(described["state"], "stable");
    assert_eq!(described["protocol"], "rocketmq");
    broker.cli(&["topic", "create", "orders.v1"], b"").success();
    for command in [
        ["group", "delete", "billing"],
        ["topic", "delete", "orders.v1"],
    ] {
        assert_mentions(broker.cli(&command, b"").failure(), &["member"]);
    }
    assert_eq!(described["members"][0]["id"], "10.0.0.1@\"7\"");
    drop(client);
    eventually("the group to go", || {
        !(broker.cli(&["group", "list"], b"").success()).contains("billing")
    });
}

#[test]
fn a_filter_is_checked_and_a_bad_heartbeat_is_refused() {
    let broker = Setup::new().with_rocketmq().start();
    let mut client = Remoting::to(&broker);
    for (kind, expression, code) in [
        ("SQL92", "TAGS = 'a' AND $b NOT CONTAINS 'c'", 0),
        ("TAG", "A || || B||", 0),
        ("SQL92", "a >", 23),
        ("SQL92", " ", 23),
        ("REGEX", "a", 23),
    ] {
        let data = json!({"topic": "t", "subString": expression, "expressionType": kind});
        let body = json!({"group": "g", "subscriptionData": data}).to_string();
        let reply = client.call(Command::request(46).with_body(body));
        assert_eq!(reply.code, code, "{expression}: {}", reply.remark);
    }
    for (request, cause) in [
        (Command::request(34).with_body("{"), "the body is invalid"),
        (heartbeat("", "g", "t", "*"), "client id"),
        (heartbeat(&"c".repeat(256), "g", "t", "*"), "client id"),
        (heartbeat("c", "", "t", "*"), "group name"),
    ] {
        let reply = client.call(request);
        assert_eq!(reply.code, 29);
        assert_mentions(&reply.remark, &[cause]);
    }
    assert_eq!(ids(&mut client, "g"), 1);
}

#[test]
fn memberships_take_bounded_memory_which_comes_back() {
    let broker = Setup::new().with_rocketmq().start();
    let (mut client, tags) = (Remoting::to(&broker), "t".repeat(50 << 10));
    let mut replies =
        (0..1000).map(|at| client.call(heartbeat("c", &format!("g{at}"), "t", &tags)));
    let refused = replies.position(|it| it.remark.contains("broker.memory"));
    let group = format!("g{}", refused.expect("a refusal"));
    assert_eq!(ids(&mut client, &group), 1);
    drop(client);
    let mut client = Remoting::to(&broker);
    eventually("room", || {
        client.call(heartbeat("c", &group, "t", &tags)).code == 0
    });
}

#[test]
fn every_node_lists_the_members_that_any_node_has_heard_from() {
    let mut cluster = Cluster::start_with_rocketmq(3);
    let _members = [(1, "a"), (2, "b"), (3, "b"), (3, "c")]
        .map(|(node, id)| member(cluster.node(node), id, "g"));
    for node in cluster.ids() {
        let mut client = Remoting::to(cluster.node(node));
        eventually("all members", || {
            ids(&mut client, "g") == json!(["a", "b", "c"])
        });
    }
    cluster.kill(3);
    assert_eq!(
        ids(&mut Remoting::to(cluster.node(1)), "g"),
        json!(["a", "b"])
    );
    cluster.boot(3);
    let mut client = Remoting::to(cluster.node(3));
    eventually("the others' members", || {
        ids(&mut client, "g") == json!(["a", "b"])
    });
}
