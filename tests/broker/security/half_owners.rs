//! A half message belongs to the user who prepared it.

use std::time::Duration;

use millrace_client::blocking::Client;
use millrace_client::{FindOptions, HalfConfig, HalfHandle, Record, TopicOptions};
use millrace_model::batch::BatchBuilder;
use millrace_wire::v2::{Command, RequestWriter};

use super::{assert_refused, config, connect, log_in, with_users};
use crate::support::payload::request_line;
use crate::support::{self, Broker, Cluster, Setup, eventually};

const NOT_FOUND: &str = "half_not_found";
const MEMBER: &str = "topic.read,topic.write,transaction";
const USERS: [(&str, &str); 3] = [("root", "*"), ("ann", MEMBER), ("eve", MEMBER)];

/// Below protocol 3 the owner is looked up first, and from then on the lane checks it.
fn in_each_protocol(test: impl Fn(&Broker)) {
    let held_back = |_, setup: Setup| with_users(setup.set("cluster.max_protocol", 2), &USERS);
    let mut cluster = Cluster::plan(3, held_back);
    (1..=3).for_each(|id| cluster.boot(id));
    cluster.wait_writable();
    create_topic(cluster.any());
    for node in cluster.ids().into_iter().map(|id| cluster.node(id)) {
        let root = &mut log_in(node.client(), "root");
        eventually("the topic to be known", || {
            root.call(Command::LOCATE_TOPIC.0, request_line("topic=t"))
                .is_ok()
        });
    }
    assert_eq!(cluster.any().metric("millrace_cluster_protocol"), 2.0);
    test(cluster.any());
    drop(cluster);
    test(&start());
}

fn start() -> Broker {
    let broker = with_users(Setup::new(), &USERS).start();
    create_topic(&broker);
    broker
}

fn create_topic(broker: &Broker) {
    let options = TopicOptions::new().partitions(1);
    connect(broker, "root").create_topic("t", options).unwrap();
}

fn handle(id: u64) -> HalfHandle {
    HalfHandle {
        topic: "t".into(),
        partition: 0,
        id,
    }
}

/// PREPARE_HALF for a record with the key `k`, whose first check is due at once.
fn prepare_request(id: u64, value: &str) -> Vec<u8> {
    let (mut batch, mut request) = (BatchBuilder::new(), Vec::new());
    batch.push(1, Some(b"k"), Some(value.as_bytes()), &[]);
    RequestWriter::new(&mut request)
        .field("topic", "t")
        .field("partition", 0)
        .field("id", id)
        .field("group", "shop")
        .field("first_check_ms", 1)
        .bytes("batch", &batch.finish());
    request
}

fn prepare(client: &mut support::Client, id: u64, value: &str) -> Result<(), String> {
    let reply = client.call(Command::PREPARE_HALF.0, prepare_request(id, value));
    reply.map(drop).map_err(|error| error.code)
}

fn listed(client: &Client, group: Option<&str>) -> Vec<u64> {
    let halves = client.list_halves(group, false).unwrap();
    let id = |handle: &str| handle.parse::<HalfHandle>().unwrap().id;
    halves.iter().map(|half| id(&half.handle)).collect()
}

/// The ids of the half messages with the key `k`, found one at a time, and the cursors on the way.
fn found(client: &Client) -> (Vec<u64>, Vec<String>) {
    let (mut ids, mut cursors, mut options) = (Vec::new(), Vec::new(), FindOptions::default());
    options.records_max = Some(1);
    loop {
        let page = client.find("t", b"k", &options).unwrap();
        let halves = page.matches.into_iter().filter_map(|it| it.held);
        ids.extend(halves.map(|it| it.handle.parse::<HalfHandle>().unwrap().id));
        let Some(cursor) = page.cursor else {
            return (ids, cursors);
        };
        cursors.push(cursor.clone());
        options.cursor = Some(cursor);
    }
}

#[test]
fn a_user_lists_finds_and_is_asked_about_only_its_own() {
    in_each_protocol(|broker| {
        for (id, user) in [(1, "ann"), (2, "eve"), (3, "ann"), (4, "eve"), (5, "ann")] {
            prepare(&mut log_in(broker.client(), user), id, user).unwrap();
        }
        let [root, ann, eve] = USERS.map(|(user, _)| connect(broker, user));
        for (client, own) in [
            (&root, &[1, 2, 3, 4, 5][..]),
            (&ann, &[1, 3, 5]),
            (&eve, &[2, 4]),
        ] {
            assert_eq!(listed(client, None), own);
            assert_eq!(listed(client, Some("shop")), own);
            let (ids, cursors) = found(client);
            assert_eq!(ids, own);
            for id in cursors.iter().filter_map(|it| it.strip_prefix("0h")) {
                assert!(own.contains(&id.parse().unwrap()), "{cursors:?}");
            }
        }
        let mut checked = Vec::new();
        while checked.len() < 2 {
            let checks = eve.poll_checks("shop", Duration::from_secs(10)).unwrap();
            assert!(!checks.is_empty());
            checked.extend(checks.iter().map(|check| check.handle.id));
        }
        assert_eq!(checked, [2, 4]);
    });
}

#[test]
fn only_its_owner_or_an_administrator_settles_one() {
    in_each_protocol(|broker| {
        let [mut as_root, mut as_ann, mut as_eve] =
            USERS.map(|(user, _)| log_in(broker.client(), user));
        let [root, ann, eve] = USERS.map(|(user, _)| connect(broker, user));
        (1..=2).for_each(|id| prepare(&mut as_ann, id, "ann's").unwrap());
        assert_refused(eve.commit_half(&handle(1)), NOT_FOUND);
        assert_refused(eve.roll_back_half(&handle(1)), NOT_FOUND);
        for other in [&mut as_eve, &mut as_root] {
            assert_eq!(prepare(other, 1, "another's").unwrap_err(), NOT_FOUND);
        }
        prepare(&mut as_ann, 1, "ann's").unwrap();
        assert_eq!(listed(&ann, None), [1, 2]);

        assert_eq!(ann.commit_half(&handle(1)).unwrap(), 0);
        assert_eq!(root.commit_half(&handle(2)).unwrap(), 1);
        for id in 1..=2 {
            assert_eq!(ann.commit_half(&handle(id)).unwrap(), id - 1);
            prepare(&mut as_ann, id, "ann's").unwrap();
            assert_eq!(prepare(&mut as_eve, id, "eve's").unwrap_err(), NOT_FOUND);
            if broker.metric("millrace_cluster_protocol") >= 3.0 {
                assert_refused(eve.commit_half(&handle(id)), NOT_FOUND);
                assert_refused(eve.roll_back_half(&handle(id)), NOT_FOUND);
            }
        }
        let stored = root.find("t", b"k", &FindOptions::default()).unwrap();
        let values = stored.matches.iter().map(|it| it.record.value.as_deref());
        assert_eq!(Vec::from_iter(values), [Some(&b"ann's"[..]); 2]);
    });
}

#[test]
fn paging_reaches_all_of_a_users_own_among_those_of_others() {
    let broker = &start();
    let of_eve = Vec::from_iter((1100..2150).chain([4000]));
    let of_ann = Vec::from_iter((0..1100).chain(2150..2200));
    for (user, ids) in [("ann", &of_ann), ("eve", &of_eve)] {
        let mut client = log_in(broker.client(), user);
        ids.iter()
            .for_each(|id| prepare(&mut client, *id, user).unwrap());
    }
    assert_eq!(listed(&connect(broker, "ann"), None), of_ann);
    assert_eq!(listed(&connect(broker, "eve"), None), of_eve);
}

#[test]
fn one_stored_with_authentication_off_is_open_to_the_topics_writers() {
    let broker = Setup::new().start();
    let client = Client::connect(config(&broker, None)).unwrap();
    client
        .create_topic("t", TopicOptions::new().partitions(1))
        .unwrap();
    let half = client
        .prepare_half("t", Record::new("m"), &HalfConfig::new("shop"))
        .unwrap();
    let broker = with_users(broker.stop(), &USERS).start();
    let eve = connect(&broker, "eve");
    assert_eq!(listed(&eve, Some("shop")), [half.id]);
    assert_eq!(eve.commit_half(&half).unwrap(), 0);
}
