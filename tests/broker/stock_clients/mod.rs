//! Stock Kafka clients against the real binary. Here are the scenarios that every client runs, on
//! its default settings; `features` has those that need particular clients or settings.

mod acls;
mod configs;
pub mod driver;
mod exactly_once;
mod features;
mod gaps;
mod quotas;
mod stage;
mod streams;

use self::driver::{Driver, Library};
use self::stage::{GROUP, PARTITIONS, Stage, TOPIC};
use crate::support::{Batch, Broker, Record, eventually};

const TOPIC_ALREADY_EXISTS: &str = "refused 36";
const INVALID_CONFIG: &str = "refused 40";

macro_rules! for_each_client {
    ($($module:ident: $name:literal),*) => {$(
        mod $module {
            use super::Library;

            #[test]
            fn loses_nothing_in_a_group_through_rebalances_and_a_crash() {
                Library::install($name).inspect(super::group_through_rebalances_and_a_crash);
            }

            #[test]
            fn gets_past_gaps_and_rests_at_the_end() {
                Library::install($name).inspect(super::gaps::pass_gaps_and_rest);
            }

            #[test]
            fn administers_topics() {
                Library::install($name).inspect(super::administer_topics);
            }

            #[test]
            fn reads_what_wire_v2_writes_and_the_reverse() {
                Library::install($name).inspect(super::exchange_with_wire_v2);
            }
        }
    )*};
}

for_each_client!(
    librdkafka: "librdkafka",
    kcat: "kcat",
    java: "java",
    franz_go: "franz-go",
    kafka_go: "kafka-go",
    kafka_python: "kafka-python",
    kafkajs: "kafkajs"
);

fn lists(admin: &mut Driver, command: &str, name: &str) -> bool {
    let answer = admin.ask(command);
    assert!(answer.starts_with("ok"), "{command}: {answer}");
    answer.split(' ').any(|listed| listed == name)
}

fn group_through_rebalances_and_a_crash(library: &Library) {
    let mut stage = Stage::new();
    let producer = &mut stage.producer(library, &[]);
    let first = &mut stage.consumer(library, &[]);
    stage.produce_until_shared(producer, &mut [first]);
    let second = &mut stage.consumer(library, &[]);
    stage.produce_until_shared(producer, &mut [first, second]);

    stage = stage.restarted(Broker::kill);
    stage.produce_until_shared(producer, &mut [first, second]);
    let mut admin = (library.name != "kcat").then(|| stage.admin(library));
    if let Some(admin) = &mut admin {
        assert!(lists(admin, "groups", GROUP));
        eventually("two members to be described", || {
            admin.ask(&format!("members {GROUP}")) == "ok 2"
        });
    }

    first.close();
    stage.produce_until_shared(producer, &mut [second]);
    second.close();
    stage.assert_nothing_lost(&mut [first, second]);

    // A later member starts where those two committed.
    let (round, third) = (stage.produce(producer), &mut stage.consumer(library, &[]));
    eventually("the last round to be read", || {
        stage.read_by(third).is_superset(&round)
    });
    third.close();
    producer.driver.close();
    assert_eq!(stage.read_by(third), round);

    if let Some(admin) = &mut admin {
        let committed = admin.ask(&format!("committed {GROUP} {TOPIC}"));
        assert_eq!(committed, format!("ok {}", stage.acknowledged.len()));
        assert_eq!(admin.ask(&format!("delete-group {GROUP}")), "ok");
        assert!(!lists(admin, "groups", GROUP));
    }
}

fn administer_topics(library: &Library) {
    if library.name == "kcat" {
        // It only lists.
        let stage = Stage::new();
        let admin = &mut stage.admin(library);
        assert_eq!(admin.ask("topics"), format!("ok {TOPIC}"));
        let partitions = admin.ask(&format!("partitions {TOPIC}"));
        return assert_eq!(partitions, format!("ok {PARTITIONS}"));
    }
    let stage = Stage::bare();
    let admin = &mut stage.admin(library);
    for (command, answer) in [
        ("create a 2 retention.ms 3600000", "ok"),
        ("create b 1 segment.bytes 52428800", "ok"),
        ("create a 2 retention.ms 1000", TOPIC_ALREADY_EXISTS),
        ("create c 1 retention.ms soon", INVALID_CONFIG),
        ("partitions a", "ok 2"),
        ("config a retention.ms", "ok 3600000"),
        ("config b segment.bytes", "ok 52428800"),
        ("set a retention.ms 7200000", "ok"),
        ("config a retention.ms", "ok 7200000"),
        ("grow a 5", "ok"),
        ("delete b", "ok"),
    ] {
        assert_eq!(admin.ask(command), answer, "{command}");
    }
    // Some clients answer these from a cache.
    eventually("the new partitions", || admin.ask("partitions a") == "ok 5");
    eventually("one topic to be left", || admin.ask("topics") == "ok a");
    admin.close();
    assert_eq!(stage.broker.client().offsets("a", 4), 0..0);
}

fn exchange_with_wire_v2(library: &Library) {
    let mut stage = Stage::new();
    let (consumer, mut wire) = (&mut stage.consumer(library, &[]), stage.broker.client());
    let producer = &mut stage.producer(library, &[]);
    stage.produce(producer);
    producer.driver.close();

    // Wire v2's records have no nulls and no headers.
    let plain = |record: &String| {
        let fields: Vec<_> = record.split('\t').take(3).collect();
        fields.join("\t").replace("NULL", "")
    };
    for partition in 0..PARTITIONS {
        let places = (partition, 0)..(partition + 1, 0);
        let written = stage.acknowledged.range(places).map(|(_, it)| plain(it));
        let read = wire
            .read_all(TOPIC, partition as i32)
            .into_iter()
            .map(|it| {
                let [key, value] = [it.key, it.value].map(|text| String::from_utf8(text).unwrap());
                format!("{}\t{key}\t{value}", it.timestamp)
            });
        assert_eq!(read.collect::<Vec<_>>(), written.collect::<Vec<_>>());

        let record = Record {
            timestamp: 1_700_000_000_123,
            event_type: "placed".to_owned(),
            ..Record::keyed("order", "from Wire v2")
        };
        let offset = wire.publish(&Batch::new(TOPIC, partition as i32, [record]));
        let spelled = "1700000000123\torder\tfrom Wire v2\tmillrace.v2.event_type=placed";
        (stage.acknowledged).insert((partition, offset), spelled.to_owned());
    }
    eventually("every record to be read", || {
        stage.read_by(consumer).len() == stage.acknowledged.len()
    });
    stage.assert_nothing_lost(&mut [consumer]);
}
