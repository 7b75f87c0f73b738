//! The limit on the dead-letter topics that one user's POPs make.

use millrace_client::PopOptions;

use super::*;
use crate::support::{Cluster, eventually};

const KEY: &str = "broker.max_dead_letter_topics_per_user";
const USERS: [(&str, &str); 3] = [
    ("root", "*"),
    ("ann", "topic.read,group"),
    ("bob", "topic.read,group"),
];

fn limited(setup: Setup) -> Setup {
    with_users(setup, &USERS).set(KEY, 2)
}

fn create_topic(client: &Client) {
    client
        .create_topic("t", TopicOptions::new().partitions(1))
        .unwrap();
}

fn pop(client: &Client, group: &str) -> Result<usize, Error> {
    client
        .pop("t", group, &PopOptions::default())
        .map(|it| it.len())
}

#[track_caller]
fn assert_at_limit(client: &Client, group: &str) {
    let error = pop(client, group).unwrap_err();
    assert_eq!(error.code(), Some("limit_exceeded"), "{error}");
    assert_eq!(error.broker().unwrap().field("limit"), Some(KEY));
}

#[test]
fn a_user_has_a_bounded_number_until_one_is_deleted() {
    let mut broker = limited(Setup::new()).start();
    let [root, ann, bob] = USERS.map(|(name, _)| connect(&broker, name));
    create_topic(&root);
    pop(&ann, "a").unwrap();
    pop(&ann, "b").unwrap();
    assert_at_limit(&ann, "c");
    assert_eq!(root.list_groups().unwrap(), ["a", "b"]);
    assert_refused(root.delete_topic("t.c.dlq"), "topic_not_found");
    let reached = format!("millrace_limit_reached_total{{limit=\"{KEY}\"}}");
    eventually("the metric", || broker.metric(&reached) == 1.0);

    // Her own groups work, and so do those that others make.
    send(&root, "t", Record::new("job")).unwrap();
    assert_eq!(pop(&ann, "a").unwrap(), 1);
    pop(&bob, "c").unwrap();
    assert_eq!(pop(&ann, "c").unwrap(), 0);
    for group in ["x", "y", "z"] {
        pop(&root, group).unwrap();
    }

    // The topic outlives its group, and a group of the same name takes it over.
    root.delete_group("b").unwrap();
    assert_at_limit(&ann, "d");
    pop(&ann, "b").unwrap();

    broker = broker.kill().start();
    assert_at_limit(&connect(&broker, "ann"), "d");
    broker = broker.stop().start();
    let ann = connect(&broker, "ann");
    assert_at_limit(&ann, "d");
    connect(&broker, "root").delete_topic("t.a.dlq").unwrap();
    pop(&ann, "d").unwrap();
    assert_at_limit(&ann, "e");
    pop(&ann, "a").unwrap();
}

#[test]
fn there_is_no_limit_without_authentication() {
    let broker = Setup::new().set(KEY, 0).start();
    let client = Client::connect(config(&broker, None)).unwrap();
    create_topic(&client);
    pop(&client, "a").unwrap();
}

#[test]
fn the_limit_holds_on_every_node_and_whichever_one_fails() {
    let mut cluster = Cluster::start_with(3, |_, setup| limited(setup));
    create_topic(&connect(cluster.node(1), "root"));
    pop(&connect(cluster.node(1), "ann"), "a").unwrap();
    pop(&connect(cluster.node(2), "ann"), "b").unwrap();
    assert_at_limit(&connect(cluster.node(3), "ann"), "c");
    for id in 1..=3 {
        cluster.kill(id);
        assert_at_limit(&connect(cluster.node(id % 3 + 1), "ann"), "c");
        cluster.boot(id);
        cluster.wait_writable();
    }
}

#[test]
fn a_cluster_that_is_held_at_an_older_protocol_makes_groups_as_before() {
    let held_back = |_, setup| limited(setup).set("cluster.max_protocol", 2);
    let cluster = Cluster::start_with(3, held_back);
    create_topic(&connect(cluster.node(1), "root"));
    for id in 1..=3 {
        pop(&connect(cluster.node(id), "ann"), &format!("g{id}")).unwrap();
    }
}
