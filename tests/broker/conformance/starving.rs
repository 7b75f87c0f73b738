//! One team takes all that it can of something, and the other is still served.

use millrace_client::{QuotaEntity, QuotaKey};

use super::sessions::try_call;
use crate::security::{self, connect, log_in, token_of, with_users};
use crate::support::kafka::{self, Kafka, batch};
use crate::support::payload::WireError;
use crate::support::{Batch, Broker, Client, Setup, assert_mentions, eventually, noise};

const GREEDY: &str = "greedy";
const MODEST: &str = "modest";
const RESERVE_KEY: &str = "broker.reserve_percent";

/// Each limit in these tests. A quarter is the reserve, of which one user gets half.
const LIMIT: usize = 16;
const MOST_FOR_ONE: usize = 14;

/// With a topic of one partition for each team, named after it.
fn start(limit: Option<&str>) -> Broker {
    let team = "topic.read,topic.write,group,transaction";
    let users = [("root", "*"), (GREEDY, team), (MODEST, team)];
    let setup = with_users(Setup::new().shards(1), &users);
    let broker = limit
        .iter()
        .fold(setup, |it, key| it.set(key, LIMIT))
        .start();
    for team in [GREEDY, MODEST] {
        wire(&broker, "root").create(team, 1);
    }
    broker
}

fn wire(broker: &Broker, user: &str) -> Client {
    log_in(broker.client(), user)
}

fn kafka(broker: &Broker, user: &str) -> Kafka {
    let mut client = broker.kafka();
    assert_eq!(
        security::kafka::log_in(&mut client, user, &token_of(user)),
        0
    );
    client
}

/// Has the greedy team `add` numbered things until it is refused, and then the modest one add one.
/// Returns how many the first got.
fn fill(broker: &Broker, add: impl Fn(&mut Client, &str, usize) -> Result<(), WireError>) -> usize {
    let mut greedy = wire(broker, GREEDY);
    let refused = (0..=LIMIT).find_map(|at| Some((at, add(&mut greedy, GREEDY, at).err()?)));
    let (count, refusal) = refused.unwrap();
    assert_mentions(&format!("{refusal:?}"), &["limit_exceeded", RESERVE_KEY]);
    let selector = format!("millrace_limit_reached_total{{limit=\"{RESERVE_KEY}\"}}");
    assert_eq!(broker.metric(&selector), 1.0);
    add(&mut wire(broker, MODEST), MODEST, 0).unwrap();
    count
}

#[test]
fn a_team_far_over_its_quotas_holds_back_only_itself() {
    let broker = start(None);
    wire(&broker, "root").publish(&Batch::of(GREEDY, 0, [noise(1, 500_000)]));
    let rates = [
        (QuotaKey::ProducerByteRate, "1KB/s"),
        (QuotaKey::ConsumerByteRate, "1KB/s"),
        (QuotaKey::RequestPercentage, "50"),
    ];
    let each = QuotaEntity::user(QuotaEntity::DEFAULT);
    connect(&broker, "root").set_quotas(&each, &rates).unwrap();
    let produce = |team, bytes| kafka::produce(team, 0, &batch(&[noise(2, bytes)]));
    let fetch = |team| kafka::fetch(team, &[(0, 0)]);

    // Its connections stay open, each with a request that waits.
    let [mut writer, mut reader] = [GREEDY; 2].map(|user| kafka(&broker, user));
    assert!(reader.call(12, &fetch(GREEDY)).throttle_time_ms > 400_000);
    assert!(writer.call(10, &produce(GREEDY, 500_000)).throttle_time_ms > 400_000);
    let _waiting = (
        writer.send(10, &produce(GREEDY, 100)),
        reader.send(12, &fetch(GREEDY)),
    );
    let refusal = wire(&broker, GREEDY).try_publish(&Batch::of(GREEDY, 0, ["m"]));
    assert_eq!(refusal.unwrap_err().code, "quota_exceeded");

    let mut modest = kafka(&broker, MODEST);
    assert_eq!(modest.call(10, &produce(MODEST, 100)).throttle_time_ms, 0);
    let fetched = modest.call(12, &fetch(MODEST));
    let records = kafka::records(&fetched.responses[0].partitions[0]);
    assert_eq!((fetched.throttle_time_ms, records.len()), (0, 1));
    assert_eq!(
        wire(&broker, MODEST).publish(&Batch::of(MODEST, 0, ["m"])),
        1
    );
}

#[test]
fn a_team_cannot_take_all_the_producers_and_those_that_it_has_go_on() {
    let broker = start(Some("broker.max_producers"));
    let numbered = |team: &str, number: usize, sequence| {
        Batch::of(team, 0, ["m"]).idempotent(&format!("{team}-{number}"), 0, sequence)
    };
    let count = fill(&broker, |client, team, number| {
        client.try_publish(&numbered(team, number, 1)).map(drop)
    });
    assert_eq!(count, MOST_FOR_ONE);
    wire(&broker, GREEDY).publish(&numbered(GREEDY, count - 1, 2));
}

#[test]
fn a_team_cannot_take_all_the_connections_and_gets_back_those_that_it_closes() {
    let broker = start(Some("broker.max_connections"));
    let open = |count: usize| {
        eventually("connections to close", || {
            broker.metric("millrace_connections") == count as f64
        });
    };
    let is_served = |client: &mut Kafka| {
        let request = kafka::metadata(&[]);
        try_call(client, 12, &request).is_some()
    };
    open(0);
    let mut held = Vec::from_iter((0..MOST_FOR_ONE).map(|_| kafka(&broker, GREEDY)));
    assert!(held.iter_mut().all(is_served));
    assert!(!is_served(&mut kafka(&broker, GREEDY)));
    open(MOST_FOR_ONE);
    assert!(is_served(&mut kafka(&broker, MODEST)));
    held.pop();
    open(MOST_FOR_ONE - 1);
    assert!(is_served(&mut kafka(&broker, GREEDY)));
}
