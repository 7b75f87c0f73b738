//! The limit on the dead-letter topics that one user's POPs make.

use millrace_client::blocking::Client;
use millrace_client::{Error, PopOptions, Record, TopicOptions};
use millrace_wire::v2::Command;

use super::callers::{Caller, add_user, closed};
use super::case::Case;
use super::deployment::DEAD_LETTER_TOPICS_KEY as KEY;
use crate::security::{assert_refused, config, connect, send, with_users};
use crate::support::{Cluster, Setup, eventually};

/// For the tests that stop their brokers, and so need their own.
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

fn pop(client: &Client, topic: &str, group: &str) -> Result<usize, Error> {
    client
        .pop(topic, group, &PopOptions::default())
        .map(|it| it.len())
}

#[track_caller]
fn assert_at_limit(client: &Client, topic: &str, group: &str) {
    let error = pop(client, topic, group).unwrap_err();
    assert_eq!(error.code(), Some("limit_exceeded"), "{error}");
    assert_eq!(error.broker().unwrap().field("limit"), Some(KEY));
}

/// The deployment allows each user two.
pub fn bounded(case: &Case) {
    match case.caller {
        Caller::Permitted => until_one_is_deleted(case),
        caller => {
            let topic = case.topic("closed", closed(), |_| ());
            for group in ["x", "y", "z"].map(|it| case.name(it)) {
                let mut session = case.wire(caller.user("rg").as_deref());
                let popped = session.ask(Command::POP, &format!("topic={topic} group={group}"));
                case.expect(&group, popped, case.refusal());
                let dead_letters = format!("{topic}.{group}.dlq");
                match caller.is_admitted() {
                    true => case.deployment.wait_for_topic(&dead_letters),
                    false => {
                        assert_refused(case.root().describe_topic(&dead_letters), "topic_not_found")
                    }
                }
            }
        }
    }
}

fn until_one_is_deleted(case: &Case) {
    let root = case.root();
    for user in ["ann", "bob"] {
        add_user(root, user, "rg");
    }
    let topic = &case.topic("open", TopicOptions::new().partitions(1), |_| ());
    let [ann, bob] = ["ann", "bob"].map(|user| case.client(user));
    let [a, b, c, d, e] = &["a", "b", "c", "d", "e"].map(|it| case.name(it));
    let reached = format!("millrace_limit_reached_total{{limit=\"{KEY}\"}}");
    let before = case.deployment.metric(&reached);
    pop(&ann, topic, a).unwrap();
    pop(&ann, topic, b).unwrap();
    assert_at_limit(&ann, topic, c);
    let mut groups = root.list_groups().unwrap();
    groups.retain(|group| group.starts_with(&case.name("")));
    assert_eq!(groups, [a.as_str(), b]);
    assert_refused(
        root.delete_topic(&format!("{topic}.{c}.dlq")),
        "topic_not_found",
    );
    eventually("the metric", || {
        case.deployment.metric(&reached) == before + 1.0
    });

    // Her own groups work, and so do those that others make.
    send(root, topic, Record::new("job")).unwrap();
    assert_eq!(pop(&ann, topic, a).unwrap(), 1);
    pop(&bob, topic, c).unwrap();
    assert_eq!(pop(&ann, topic, c).unwrap(), 0);

    // The topic outlives its group, and a group of the same name takes it over.
    root.delete_group(b).unwrap();
    assert_at_limit(&ann, topic, d);
    pop(&ann, topic, b).unwrap();

    root.delete_topic(&format!("{topic}.{a}.dlq")).unwrap();
    pop(&ann, topic, d).unwrap();
    assert_at_limit(&ann, topic, e);
}

#[test]
fn the_count_survives_a_crash_and_a_restart() {
    let mut broker = limited(Setup::new()).start();
    let [root, ann, _] = USERS.map(|(name, _)| connect(&broker, name));
    create_topic(&root);
    pop(&ann, "t", "a").unwrap();
    pop(&ann, "t", "b").unwrap();
    root.delete_group("b").unwrap();
    pop(&ann, "t", "b").unwrap();

    broker = broker.kill().start();
    assert_at_limit(&connect(&broker, "ann"), "t", "d");
    broker = broker.stop().start();
    let ann = connect(&broker, "ann");
    assert_at_limit(&ann, "t", "d");
    connect(&broker, "root").delete_topic("t.a.dlq").unwrap();
    pop(&ann, "t", "d").unwrap();
    assert_at_limit(&ann, "t", "e");
    pop(&ann, "t", "a").unwrap();
}

#[test]
fn there_is_no_limit_without_authentication() {
    let broker = Setup::new().set(KEY, 0).start();
    let client = Client::connect(config(&broker, None)).unwrap();
    create_topic(&client);
    pop(&client, "t", "a").unwrap();
}

#[test]
fn the_limit_holds_on_every_node_and_whichever_one_fails() {
    let mut cluster = Cluster::start_with(3, |_, setup| limited(setup));
    create_topic(&connect(cluster.node(1), "root"));
    pop(&connect(cluster.node(1), "ann"), "t", "a").unwrap();
    pop(&connect(cluster.node(2), "ann"), "t", "b").unwrap();
    assert_at_limit(&connect(cluster.node(3), "ann"), "t", "c");
    for id in 1..=3 {
        cluster.kill(id);
        assert_at_limit(&connect(cluster.node(id % 3 + 1), "ann"), "t", "c");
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
        pop(&connect(cluster.node(id), "ann"), "t", &format!("g{id}")).unwrap();
    }
}
