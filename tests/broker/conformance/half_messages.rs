//! A half message belongs to the user who prepared it.

use std::time::Duration;

use millrace_client::blocking::Client;
use millrace_client::{FindOptions, HalfConfig, HalfHandle, Record, TopicOptions};
use millrace_model::batch::BatchBuilder;
use millrace_wire::v2::{Command, RequestWriter};

use super::callers::{Caller, ROOT, closed};
use super::case::Case;
use crate::security::{assert_refused, config, connect, log_in, with_users};
use crate::support::{self, Setup};

const NOT_FOUND: &str = "half_not_found";
/// Two users who may each read and write the topic, and use transactions.
const ANN: &str = "_rwt";
const EVE: &str = "_rwgt";

/// A topic of one partition, and a producer group of the same name.
struct Halves(String);

impl Halves {
    fn handle(&self, id: u64) -> HalfHandle {
        HalfHandle {
            topic: self.0.as_str().into(),
            partition: 0,
            id,
        }
    }

    /// PREPARE_HALF for a record with the key `k`, whose first check is due at once.
    fn prepare(&self, client: &mut support::Client, id: u64, value: &str) -> Result<(), String> {
        let (mut batch, mut request) = (BatchBuilder::new(), Vec::new());
        batch.push(1, Some(b"k"), Some(value.as_bytes()), &[]);
        RequestWriter::new(&mut request)
            .field("topic", &self.0)
            .field("partition", 0)
            .field("id", id)
            .field("group", &self.0)
            .field("first_check_ms", 1)
            .bytes("batch", &batch.finish());
        let reply = client.call(Command::PREPARE_HALF.0, request);
        reply.map(drop).map_err(|error| error.code)
    }

    /// The ids that `client` lists, which are the same whether or not it names the group.
    fn listed(&self, client: &Client) -> Vec<u64> {
        let [of_all, of_group] = [None, Some(&*self.0)].map(|group| {
            let halves = client.list_halves(group, false).unwrap().into_iter();
            let handles = halves.map(|half| half.handle.parse::<HalfHandle>().unwrap());
            Vec::from_iter(handles.filter(|it| *it.topic == self.0).map(|it| it.id))
        });
        assert_eq!(of_all, of_group);
        of_all
    }

    /// The ids of the half messages with the key `k`, found one at a time, and the cursors on the way.
    fn found(&self, client: &Client) -> (Vec<u64>, Vec<String>) {
        let (mut ids, mut cursors, mut options) = (Vec::new(), Vec::new(), FindOptions::default());
        options.records_max = Some(1);
        loop {
            let page = client.find(&self.0, b"k", &options).unwrap();
            let halves = page.matches.into_iter().filter_map(|it| it.held);
            ids.extend(halves.map(|it| it.handle.parse::<HalfHandle>().unwrap().id));
            let Some(cursor) = page.cursor else {
                return (ids, cursors);
            };
            cursors.push(cursor.clone());
            options.cursor = Some(cursor);
        }
    }
}

pub fn ownership(case: &Case) {
    let halves = Halves(case.topic(&format!("{:?}", case.caller), closed(), |_| ()));
    match case.caller {
        Caller::Permitted => lists_finds_and_is_asked_about_only_its_own(case, &halves),
        Caller::Administrator => only_its_owner_or_an_administrator_settles_one(case, &halves),
        Caller::Anonymous | Caller::Unpermitted | Caller::Outsider => {
            halves
                .prepare(&mut case.wire(Some(ANN)).client, 1, "ann's")
                .unwrap();
            let mut caller = case.wire(case.caller.member());
            for decision in ["commit", "rollback"] {
                let line = format!("handle={} decision={decision}", halves.handle(1));
                case.expect(
                    decision,
                    caller.ask(Command::SETTLE_HALF, &line),
                    case.refusal(),
                );
            }
            if let Some(user) = case.caller.member() {
                assert_eq!(halves.listed(&case.client(user)), [0; 0]);
            }
            assert_eq!(halves.listed(&case.client(ANN)), [1]);
        }
    }
}

fn lists_finds_and_is_asked_about_only_its_own(case: &Case, halves: &Halves) {
    for (id, user) in [(1, ANN), (2, EVE), (3, ANN), (4, EVE), (5, ANN)] {
        halves
            .prepare(&mut case.wire(Some(user)).client, id, user)
            .unwrap();
    }
    let [root, ann, eve] = [ROOT, ANN, EVE].map(|user| case.client(user));
    for (client, own) in [
        (&root, &[1, 2, 3, 4, 5][..]),
        (&ann, &[1, 3, 5]),
        (&eve, &[2, 4]),
    ] {
        assert_eq!(halves.listed(client), own);
        let (ids, cursors) = halves.found(client);
        assert_eq!(ids, own);
        for id in cursors.iter().filter_map(|it| it.strip_prefix("0h")) {
            assert!(own.contains(&id.parse().unwrap()), "{cursors:?}");
        }
    }
    let mut checked = Vec::new();
    while checked.len() < 2 {
        let checks = eve.poll_checks(&halves.0, Duration::from_secs(10)).unwrap();
        assert!(!checks.is_empty());
        checked.extend(checks.iter().map(|check| check.handle.id));
    }
    assert_eq!(checked, [2, 4]);
}

fn only_its_owner_or_an_administrator_settles_one(case: &Case, halves: &Halves) {
    let [mut as_root, mut as_ann, mut as_eve] =
        [ROOT, ANN, EVE].map(|user| case.wire(Some(user)).client);
    let [root, ann, eve] = [ROOT, ANN, EVE].map(|user| case.client(user));
    let protocol =
        case.deployment.metric("millrace_cluster_protocol") / case.deployment.size() as f64;
    (1..=2).for_each(|id| halves.prepare(&mut as_ann, id, "ann's").unwrap());
    assert_refused(eve.commit_half(&halves.handle(1)), NOT_FOUND);
    assert_refused(eve.roll_back_half(&halves.handle(1)), NOT_FOUND);
    for other in [&mut as_eve, &mut as_root] {
        assert_eq!(
            halves.prepare(other, 1, "another's").unwrap_err(),
            NOT_FOUND
        );
    }
    halves.prepare(&mut as_ann, 1, "ann's").unwrap();
    assert_eq!(halves.listed(&ann), [1, 2]);

    assert_eq!(ann.commit_half(&halves.handle(1)).unwrap(), 0);
    assert_eq!(root.commit_half(&halves.handle(2)).unwrap(), 1);
    for id in 1..=2 {
        assert_eq!(ann.commit_half(&halves.handle(id)).unwrap(), id - 1);
        halves.prepare(&mut as_ann, id, "ann's").unwrap();
        assert_eq!(
            halves.prepare(&mut as_eve, id, "eve's").unwrap_err(),
            NOT_FOUND
        );
        if protocol >= 3.0 {
            assert_refused(eve.commit_half(&halves.handle(id)), NOT_FOUND);
            assert_refused(eve.roll_back_half(&halves.handle(id)), NOT_FOUND);
        }
    }

    let stored = root.browse(&halves.0, 0, 0, 9).unwrap().records;
    let values = Vec::from_iter(stored.into_iter().map(|it| it.value.unwrap()));
    assert_eq!(values, ["ann's", "ann's"]);
}

const MEMBER: &str = "topic.read,topic.write,transaction";
/// For the tests that need a broker of their own.
const USERS: [(&str, &str); 3] = [("root", "*"), ("ann", MEMBER), ("eve", MEMBER)];

#[test]
fn paging_reaches_all_of_a_users_own_among_those_of_others() {
    let broker = with_users(Setup::new(), &USERS).start();
    let (halves, options) = (Halves("t".into()), TopicOptions::new().partitions(1));
    connect(&broker, "root").create_topic("t", options).unwrap();
    let of_eve = Vec::from_iter((1100..2150).chain([4000]));
    let of_ann = Vec::from_iter((0..1100).chain(2150..2200));
    for (user, ids) in [("ann", &of_ann), ("eve", &of_eve)] {
        let mut client = log_in(broker.client(), user);
        ids.iter()
            .for_each(|id| halves.prepare(&mut client, *id, user).unwrap());
    }
    assert_eq!(halves.listed(&connect(&broker, "ann")), of_ann);
    assert_eq!(halves.listed(&connect(&broker, "eve")), of_eve);
}

#[test]
fn one_stored_with_authentication_off_is_open_to_the_topics_writers() {
    let broker = Setup::new().start();
    let client = Client::connect(config(&broker, None)).unwrap();
    client
        .create_topic("t", TopicOptions::new().partitions(1))
        .unwrap();
    let half = client
        .prepare_half("t", Record::new("m"), &HalfConfig::new("t"))
        .unwrap();
    let broker = with_users(broker.stop(), &USERS).start();
    let eve = connect(&broker, "eve");
    assert_eq!(Halves("t".into()).listed(&eve), [half.id]);
    assert_eq!(eve.commit_half(&half).unwrap(), 0);
}
