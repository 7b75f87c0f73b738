//! What survives a kill, a change of cores, a torn tail and a flipped bit.
//!
//! `MILLRACE_KILL_ROUNDS=500` makes the loops that kill the broker under load run longer.

use std::collections::BTreeMap;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use crate::support::command::*;
use crate::support::payload::request_line;
use crate::support::{
    Batch, Broker, Client, Setup, assert_mentions, eventually, files_under, noise,
};

/// The file and position at which `value` is stored.
fn locate(setup: &Setup, value: &[u8]) -> (PathBuf, u64) {
    let found = files_under(&setup.data_dir()).into_iter().find_map(|path| {
        let at = std::fs::read(&path)
            .unwrap()
            .windows(32)
            .position(|window| window == &value[..32])?;
        Some((path, at as u64))
    });
    found.expect("the value is on disk as it was sent")
}

fn overwrite(path: &PathBuf, at: u64, bytes: &[u8]) {
    std::fs::File::options()
        .write(true)
        .open(path)
        .unwrap()
        .write_all_at(bytes, at)
        .unwrap();
}

fn values(client: &mut Client, partition: i32) -> Vec<Vec<u8>> {
    client
        .read_all("t", partition)
        .into_iter()
        .map(|record| record.value)
        .collect()
}

#[test]
fn records_written_on_four_shards_stay_whole_and_in_order_on_two_and_then_six() {
    let mut setup = Setup::new();
    let mut expected = vec![Vec::new(); 8];
    for (round, shards) in (0..).zip([4, 2, 6, 1]) {
        let broker = setup.shards(shards).start();
        let mut client = broker.client();
        client.create("t", 8);
        for (partition, expected) in (0..).zip(&mut expected) {
            assert!(
                values(&mut client, partition) == *expected,
                "{shards} shards, partition {partition}"
            );
            for n in 0..10 {
                expected.push(noise(round * 1000 + partition as u64 * 10 + n, 30_000));
                client.publish(&Batch::of("t", partition, expected.last()));
            }
        }
        setup = if round % 2 == 0 {
            broker.kill()
        } else {
            broker.stop()
        };
    }
}

#[test]
fn a_flipped_bit_in_acknowledged_data_is_never_served_or_taken_for_the_tail() {
    // Early in a sealed segment, and late in the open one.
    for damaged in [3, 37] {
        let broker = Setup::new().shards(1).start();
        let mut client = broker.client();
        client.create("t", 1);
        for n in 0..40 {
            client.publish(&Batch::of("t", 0, [noise(n, 60_000)]));
        }
        let setup = broker.kill();
        let value = noise(damaged, 60_000);
        let (path, at) = locate(&setup, &value);
        overwrite(&path, at + 5, &[value[5] ^ 0x10]);

        let mut broker = setup.spawn(setup.command());
        if broker.becomes_ready() {
            let mut client = broker.client();
            assert_eq!(client.offsets("t", 0), 0..40);
            let error = client.error(
                CONSUME,
                &format!("topic=t partition=0 offset={damaged} member=m"),
            );
            assert!(!error.is_retryable, "{error:?}");
            assert_eq!(
                client.consume("topic=t partition=0 offset=39")[0].value,
                noise(39, 60_000)
            );
        } else {
            assert_mentions(&broker.exit().fatal_line(), &["damage", "cleanup: "]);
        }
    }
}

#[test]
fn a_torn_tail_is_cut_and_the_log_goes_on() {
    let values_sent: Vec<_> = (0..3).map(|n| noise(n, 10_000)).collect();
    for kept_bytes in [1, 4000, 9999] {
        let broker = Setup::new().shards(1).start();
        let mut client = broker.client();
        client.create("t", 1);
        for value in &values_sent {
            client.publish(&Batch::of("t", 0, [value]));
        }
        let setup = broker.kill();
        // As if power had failed during the last record's write: nothing later reached the disk.
        let (path, at) = locate(&setup, &values_sent[2]);
        let rest = path.metadata().unwrap().len() - at - kept_bytes;
        overwrite(&path, at + kept_bytes, &vec![0; rest as usize]);

        let broker = setup.start();
        broker.wait_for_log("torn");
        assert_eq!(broker.client().publish(&Batch::of("t", 0, ["after"])), 2);
        let read = values(&mut broker.kill().start().client(), 0);
        assert!(read == [&values_sent[0][..], &values_sent[1], b"after"]);
    }
}

#[test]
fn a_missing_segment_is_reported_and_not_read_as_an_empty_log() {
    let broker = Setup::new().shards(1).start();
    let mut client = broker.client();
    client.create("t", 1);
    for n in 0..60 {
        client.publish(&Batch::of("t", 0, [noise(n, 60_000)]));
    }
    let setup = broker.stop();
    let (path, _) = locate(&setup, &noise(3, 60_000));
    std::fs::remove_file(&path).unwrap();
    assert_mentions(
        &setup.refusal(),
        &[path.file_name().unwrap().to_str().unwrap()],
    );
}

const PARTITIONS: i32 = 4;
const IN_FLIGHT: u64 = 8;

/// Which record, known by its seed, each offset of a partition was said to hold.
type Promises = BTreeMap<u64, u64>;

fn value_of(seed: u64) -> Vec<u8> {
    [
        &seed.to_be_bytes()[..],
        &noise(seed, (seed * 7919 % 6000) as usize),
    ]
    .concat()
}

fn seed_of(value: &[u8]) -> u64 {
    let seed = u64::from_be_bytes(value[..8].try_into().unwrap());
    assert!(value == value_of(seed), "record {seed} was changed");
    seed
}

/// Publishes until the broker goes away. Returns the acknowledgements.
fn publish_until_cut(
    mut client: Client,
    partition: i32,
    first_seed: u64,
    acks: &AtomicU64,
) -> Promises {
    let mut promises = Promises::new();
    for seed in first_seed.. {
        // After a failed send, acknowledgements may still be waiting to be read.
        let _ = client.try_send(
            PUBLISH,
            Batch::of("t", partition, [value_of(seed)]).encode(),
        );
        if seed - first_seed < IN_FLIGHT {
            continue;
        }
        let Ok(reply) = client.try_receive() else {
            break;
        };
        match reply.outcome() {
            Ok(ack) => {
                let ack: serde_json::Value = serde_json::from_slice(&ack).unwrap();
                promises.insert(ack["last_offset"].as_u64().unwrap(), seed - IN_FLIGHT);
                acks.fetch_add(1, Relaxed);
            }
            Err(error) => assert!(
                error.is_retryable && error.fields.contains_key("outcome"),
                "{error:?}"
            ),
        }
    }
    promises
}

/// Follows a partition until the broker goes away. Returns what it saw.
fn read_until_cut(mut client: Client, partition: i32, mut next: u64) -> Promises {
    let mut promises = Promises::new();
    loop {
        let poll = format!("topic=t partition={partition} offset={next} member=m wait_ms=1000");
        let reply = client
            .try_send(CONSUME, request_line(&poll))
            .and_then(|_| client.try_receive());
        let Ok(Ok(batch)) = reply.map(|reply| reply.outcome()) else {
            return promises;
        };
        for record in Batch::decode(&batch).records {
            promises.insert(record.offset, seed_of(&record.value));
            next = record.offset + 1;
        }
    }
}

/// Ends the broker under load again and again. Whatever a reader saw must stay at its offset,
/// and so must every acknowledged record if `acks_hold`.
fn cut_under_load(durability: &str, acks_hold: bool, cut: fn(Broker) -> Setup) {
    let rounds = std::env::var("MILLRACE_KILL_ROUNDS").map_or(4, |text| text.parse().unwrap());
    let mut broker = Setup::new().start();
    broker
        .client()
        .create_with("t", PARTITIONS, &format!("durability={durability}"));
    let mut held: Vec<Vec<u64>> = vec![Vec::new(); PARTITIONS as usize];
    for round in 0..rounds {
        let mut random = fastrand::Rng::with_seed(round);
        let acks = &AtomicU64::new(0);
        let (setup, promised) = std::thread::scope(|scope| {
            let workers: Vec<_> = (0..PARTITIONS)
                .map(|partition| {
                    let (producer, reader) = (broker.client(), broker.client());
                    let next = held[partition as usize].len() as u64;
                    (
                        scope.spawn(move || {
                            publish_until_cut(producer, partition, round << 32, acks)
                        }),
                        scope.spawn(move || read_until_cut(reader, partition, next)),
                    )
                })
                .collect();
            let wanted = random.u64(1..1500);
            eventually("load", || acks.load(Relaxed) >= wanted);
            let setup = cut(broker);
            let promised = workers
                .into_iter()
                .map(|(acked, seen)| (acked.join().unwrap(), seen.join().unwrap()));
            (setup, promised.collect::<Vec<_>>())
        });
        let setup = setup.shards(random.usize(1..=3));
        if round % 2 == 1 {
            let recovering = setup.spawn(setup.command());
            std::thread::sleep(Duration::from_millis(random.u64(..60)));
            recovering.kill();
        }
        broker = setup.start();

        for ((partition, held), (acked, seen)) in (0..).zip(&mut held).zip(promised) {
            let place = format!("round {round}, partition {partition}");
            let records = broker.client().read_all("t", partition);
            assert!(
                records.iter().map(|r| r.offset).eq(0..records.len() as u64),
                "a gap in {place}"
            );
            let seeds: Vec<_> = records
                .iter()
                .map(|record| seed_of(&record.value))
                .collect();
            assert!(
                seeds.is_sorted_by(|a, b| a < b),
                "repeated or reordered in {place}"
            );
            assert!(seeds.starts_with(held), "earlier rounds changed in {place}");
            for (&offset, seed) in seen.iter().chain(acked.iter().filter(|_| acks_hold)) {
                assert_eq!(
                    seeds.get(offset as usize),
                    Some(seed),
                    "offset {offset} in {place}"
                );
            }
            *held = seeds;
        }
    }
}

#[test]
fn kills_under_load_lose_nothing_acknowledged_as_replicated() {
    cut_under_load("replicated", true, Broker::kill);
}

#[test]
fn kills_under_load_lose_nothing_acknowledged_as_persisted() {
    cut_under_load("persisted", true, Broker::kill);
}

#[test]
fn kills_under_load_lose_nothing_that_was_read_when_acks_mean_accepted() {
    cut_under_load("accepted", false, Broker::kill);
}

#[test]
fn clean_stops_under_load_lose_nothing_acknowledged_as_accepted() {
    cut_under_load("accepted", true, Broker::stop);
}
