//! What needs particular clients, or settings other than their defaults.

use millrace_model::compression::Codec;

use super::driver::{Driver, Library};
use super::stage::{PARTITIONS, Stage, TOPIC};
use crate::support::{Broker, eventually};

fn install<const N: usize>(names: [&'static str; N]) -> Option<[Library; N]> {
    let libraries = names.map(Library::install);
    let all_there = libraries.iter().all(Option::is_some);
    all_there.then(|| libraries.map(Option::unwrap))
}

/// A client that misjudges what the broker takes sends its batches uncompressed, and says nothing.
fn store_each_codec(library: &Library) {
    let mut stage = Stage::new();
    let consumer = &mut stage.consumer(library, &[]);
    for codec in [Codec::Gzip, Codec::Snappy, Codec::Lz4, Codec::Zstd] {
        let setting = format!("compression.type={codec}");
        let producer = &mut stage.producer(library, &[&setting]);
        stage.produce(producer);
        producer.driver.close();
        // librdkafka leaves a batch as it is if that is smaller, so not every batch has the codec.
        let (_, codecs) = stage.stored();
        assert!(codecs.contains(&codec), "{codec} is not in {codecs:?}");
    }
    eventually("every record to be read", || {
        stage.read_by(consumer).len() == stage.acknowledged.len()
    });
    stage.assert_nothing_lost(&mut [consumer]);
}

#[test]
fn librdkafka_gets_each_codec_stored_as_it_sent_it() {
    Library::install("librdkafka").inspect(store_each_codec);
}

/// Its librdkafka is older, and judges a broker by the oldest versions that it offers.
#[test]
fn kcat_gets_each_codec_stored_as_it_sent_it() {
    Library::install("kcat").inspect(store_each_codec);
}

#[test]
fn java_gets_each_codec_stored_as_it_sent_it() {
    Library::install("java").inspect(store_each_codec);
}

#[test]
fn kafka_python_infers_the_release_whose_versions_are_advertised() {
    if let Some(library) = Library::install("kafka-python") {
        let stage = Stage::bare();
        assert_eq!(stage.admin(&library).ask("release"), "ok 3 7");
    }
}

#[test]
fn an_idempotent_producer_stores_each_record_once_through_restarts() {
    let Some(library) = Library::install("librdkafka") else {
        return;
    };
    let mut stage = Stage::new();
    let settings = ["enable.idempotence=true", "batch.num.messages=5"];
    let producer = &mut stage.producer(&library, &settings);
    for end in [Broker::kill, Broker::stop, Broker::kill] {
        stage.produce(producer);
        stage.send(producer, 2000);
        stage = stage.restarted(end);
        stage.send(producer, 100);
    }
    stage.settle(producer);
    stage.assert_stored();
}

#[test]
fn four_libraries_share_one_group_and_leave_it_in_turn() {
    let Some(libraries) = install(["kafka-python", "java", "kcat", "librdkafka"]) else {
        return;
    };
    let mut stage = Stage::new();
    // kcat prints an empty value as a null one, and is the one producer that writes none.
    let producer = &mut stage.producer(&libraries[2], &[]);
    let mut members = libraries.each_ref().map(|it| stage.consumer(it, &[]));
    let mut members = members.each_mut();
    for leaving in 0..members.len() {
        stage.produce_until_shared(producer, &mut members[leaving..]);
        members[leaving].close();
    }
    stage.assert_nothing_lost(&mut members);
}

fn hold_evenly(members: &mut [&mut Driver]) {
    let share = PARTITIONS as usize / members.len();
    eventually("the members to hold equal shares", || {
        members.iter_mut().all(|it| it.assignment().len() == share)
    });
}

#[test]
fn a_cooperative_rebalance_revokes_only_the_partitions_that_move() {
    let Some([java, librdkafka, franz]) = install(["java", "librdkafka", "franz-go"]) else {
        return;
    };
    let assignor = "org.apache.kafka.clients.consumer.CooperativeStickyAssignor";
    let mut stage = Stage::new();
    let producer = &mut stage.producer(&franz, &[]);
    let strategy = |name| format!("partition.assignment.strategy={name}");
    let first = &mut stage.consumer(&java, &[&strategy(assignor)]);
    hold_evenly(&mut [first]);
    let second = &mut stage.consumer(&librdkafka, &[&strategy("cooperative-sticky")]);
    hold_evenly(&mut [first, second]);
    stage.produce_until_shared(producer, &mut [first, second]);
    // This assignor is franz-go's default.
    let third = &mut stage.consumer(&franz, &[]);
    hold_evenly(&mut [first, second, third]);
    stage.produce_until_shared(producer, &mut [first, second, third]);

    let mut members = [first, second, third];
    let revoked = members.each_mut().map(|it| it.said("revoked").len());
    assert_eq!(revoked, [4, 1, 0]);
    stage.assert_nothing_lost(&mut members);
}

fn static_member_returns_without_a_rebalance(library: &Library) {
    let mut stage = Stage::new();
    let producer = &mut stage.producer(library, &[]);
    // On a loaded machine a return can take longer than the default session.
    let session = "session.timeout.ms=120000";
    // By default a client that can reach no broker forgets its topics, and if it leads a group it
    // then asks for a rebalance itself.
    let recovery = "metadata.recovery.strategy=none";
    let start = |stage: &Stage, id| {
        let id = format!("group.instance.id={id}");
        stage.consumer(library, &[&id, session, recovery])
    };
    let (staying, leaving) = (&mut start(&stage, "a"), &mut start(&stage, "b"));
    hold_evenly(&mut [staying, leaving]);
    stage.produce_until_shared(producer, &mut [staying, leaving]);
    let (held, revoked) = (leaving.assignment(), staying.said("revoked"));

    leaving.close();
    stage = stage.restarted(Broker::stop);
    let returned = &mut start(&stage, "b");
    stage.produce_until_shared(producer, &mut [staying, returned]);
    assert_eq!(returned.assignment(), held);
    assert_eq!(staying.said("revoked"), revoked);
    stage.assert_nothing_lost(&mut [staying, leaving, returned]);
}

#[test]
fn a_static_java_member_returns_without_a_rebalance() {
    Library::install("java").inspect(static_member_returns_without_a_rebalance);
}

#[test]
fn a_static_librdkafka_member_returns_without_a_rebalance() {
    Library::install("librdkafka").inspect(static_member_returns_without_a_rebalance);
}

/// What the broker compresses must be read by decoders other than its own.
fn read_each_codec_of_the_broker(library: &Library) {
    let mut stage = Stage::new();
    let consumer = &mut stage.consumer(library, &[]);
    let producer = &mut stage.producer(library, &[]);
    for codec in [Codec::Gzip, Codec::Snappy, Codec::Lz4, Codec::Zstd] {
        let setting = format!("compression.type={codec}");
        let alter = ["topic", "alter", TOPIC, "--set", &setting];
        stage.broker.cli(&alter, b"").success();
        // Enough for batches of several slices.
        stage.send(producer, 1500);
        stage.settle(producer);
        assert!(stage.stored().1.contains(&codec), "{codec}");
    }
    eventually("every record to be read", || {
        stage.read_by(consumer).len() == stage.acknowledged.len()
    });
}

#[test]
fn librdkafka_reads_each_codec_of_the_broker() {
    Library::install("librdkafka").inspect(read_each_codec_of_the_broker);
}

#[test]
fn java_reads_each_codec_of_the_broker() {
    Library::install("java").inspect(read_each_codec_of_the_broker);
}

/// Java and franz-go ask for fetch sessions. librdkafka does not, and has its lists remembered.
fn reads_a_wide_topic_without_its_idle_partitions(library: &Library) {
    let mut stage = Stage::bare();
    stage.broker.client().create(TOPIC, 100);
    let (producer, consumer) = (
        &mut stage.producer(library, &[]),
        &mut stage.consumer(library, &[]),
    );
    for _ in 0..2 {
        eventually("many fetches that read few partitions", || {
            stage.send(producer, 1);
            stage.settle(producer);
            eventually("every record to be read", || {
                stage.read_by(consumer).len() == stage.acknowledged.len()
            });
            let fetches = stage.broker.metric("millrace_session_fetches_total");
            fetches > 30.0
                && stage
                    .broker
                    .metric("millrace_session_partitions_read_total")
                    < 10.0 * fetches
        });
        stage = stage.restarted(Broker::kill);
    }
}

#[test]
fn java_keeps_a_fetch_session() {
    Library::install("java").inspect(reads_a_wide_topic_without_its_idle_partitions);
}

#[test]
fn franz_go_keeps_a_fetch_session() {
    Library::install("franz-go").inspect(reads_a_wide_topic_without_its_idle_partitions);
}

#[test]
fn librdkafka_is_served_from_a_fetch_session() {
    Library::install("librdkafka").inspect(reads_a_wide_topic_without_its_idle_partitions);
}
