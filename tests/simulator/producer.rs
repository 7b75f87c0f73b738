//! The clients that publish: pipelined, at every durability, and with idempotent retries.

use std::ops::Range;

use fastrand::Rng;
use millrace_broker::api::{Acks, Written};
use millrace_model::Offset;
use millrace_model::batch::BatchBuilder;
use millrace_runtime::Task;
use millrace_state::producers::Producer;
use millrace_state::settings::Durability;
use millrace_state::{Error, Outcome, Placement};

use crate::client::{Client, Message};
use crate::node::Node;
use crate::partition::{Fate, Record, Status};
use crate::planted::Planted;
use crate::world::World;

const KEYS: u64 = 6;
/// Within what the broker promises to remember of a producer.
const UNACKNOWLEDGED_MAX: usize = 5;

/// A batch as its producer keeps it.
#[derive(Clone)]
pub struct Outgoing {
    numbers: Range<usize>,
    message: Message,
}

/// One append that is under way.
struct Sending {
    numbers: Range<usize>,
    durability: Durability,
    answer: Task<Result<Written, Error>>,
    status: Status,
    /// No earlier attempt can have stored it.
    is_fresh: bool,
}

fn random_value(world: &World) -> Option<Vec<u8>> {
    let bytes_max = match world.number(..200) {
        0..20 => return None,
        20..140 => 100,
        140..190 => 1_500,
        190..199 => 6_000,
        // Larger than a flush, and than some segments.
        _ => 40_000,
    };
    let mut value = vec![world.pick(&[0, b'x']); world.number(..bytes_max) as usize];
    if world.one_in(2) {
        Rng::with_seed(world.number(..)).fill(&mut value);
    }
    Some(value)
}

fn compose(world: &World, place: Placement, idempotent_as: Option<u8>) -> Outgoing {
    let (mut builder, count) = (BatchBuilder::new(), world.pick(&[1, 1, 2, 3, 8]));
    let mut partition = world.partition(place.id);
    let numbers = partition.records.len()..partition.records.len() + count;
    let drafts: Vec<_> = (0..count)
        .map(|_| (world.number(..KEYS) as u8, random_value(world)))
        .collect();
    for (number, (key, value)) in numbers.clone().zip(&drafts) {
        builder.push(number as i64, Some(&[*key]), value.as_deref(), &[]);
    }
    let bytes = builder.finish();
    partition
        .records
        .extend(drafts.into_iter().map(|(key, value)| Record {
            key,
            value,
            bytes: bytes.len().div_ceil(count) as u64,
            sent_at: world.now(),
            fate: Fate::Absent,
            removed_at: None,
        }));
    let producer = idempotent_as.map_or(Producer::Anonymous, |client| {
        let next = partition.sequences.entry(client).or_insert(1);
        Producer::Named {
            name: format!("client-{client}").into(),
            epoch: 1,
            sequence: std::mem::replace(next, *next + count as u64),
            idempotent: world.planted != Some(Planted::NoDeduplication),
        }
    });
    Outgoing {
        numbers,
        message: Message::new(bytes, producer),
    }
}

async fn send(
    world: &World,
    connection: &Client,
    place: Placement,
    outgoing: Outgoing,
    durability: Durability,
) -> Sending {
    let Outgoing { numbers, message } = outgoing;
    tracing::debug!(partition = place.id.0, ?numbers, ?durability, ?message.producer, "publishing");
    world.count("client: batches sent", 1);
    let (is_fresh, status) = {
        let mut partition = world.partition(place.id);
        let records = &mut partition.records[numbers.clone()];
        let is_fresh = records.iter().all(|record| record.fate == Fate::Absent);
        for record in records {
            if matches!(record.fate, Fate::Absent | Fate::Untraced(_)) {
                record.fate = Fate::Unknown;
            }
        }
        (is_fresh, partition.status)
    };
    let acks = match durability {
        _ if world.planted == Some(Planted::AckBeforeSync) && !message.is_idempotent() => {
            Acks::None
        }
        Durability::Accepted => Acks::None,
        Durability::Persisted => Acks::Leader,
        Durability::Replicated => Acks::All,
    };
    let target = world.targets(place.id).write;
    Sending {
        numbers,
        durability,
        answer: connection.start_publish(target, message, acks).await,
        status,
        is_fresh,
    }
}

/// Takes the answers to appends that were sent in this order. Returns how many succeeded in a row.
async fn collect(world: &World, place: Placement, sent: Vec<Sending>) -> usize {
    let (id, mut succeeded, mut next_offset) = (place.id, 0, 0);
    for (
        nth,
        Sending {
            numbers,
            durability,
            answer,
            status,
            is_fresh,
        },
    ) in sent.into_iter().enumerate()
    {
        let result = answer.await;
        tracing::debug!(partition = id.0, ?numbers, ?result, "answered");
        let mut partition = world.partition(id);
        match result {
            Ok(Written {
                last_offset: Offset(last_offset),
                ..
            }) => {
                let first_offset = (last_offset + 1).saturating_sub(numbers.len() as u64);
                ensure!(
                    status != Status::Retired,
                    "partition {id} was deleted, and took records"
                );
                for (number, offset) in numbers.zip(first_offset..) {
                    partition.bind(number, offset, durability != Durability::Accepted);
                }
                ensure!(
                    first_offset >= next_offset,
                    "partition {id}: appends changed their order"
                );
                next_offset = last_offset + 1;
                if durability == Durability::Replicated {
                    partition.must_be_readable_to(next_offset);
                }
                succeeded += usize::from(succeeded == nth);
            }
            Err(error) => {
                match error {
                    Error::PartitionRetired | Error::TopicNotFound { .. }
                        if partition.status != Status::Live => {}
                    Error::SequenceGap { .. } if succeeded < nth => {}
                    _ => world.excuse("an append", &error),
                }
                if is_fresh && error.outcome() == Outcome::NotAccepted {
                    for record in &mut partition.records[numbers] {
                        ensure!(
                            record.fate == Fate::Unknown,
                            "partition {id}: a refused record was read"
                        );
                        record.fate = Fate::Absent;
                    }
                }
            }
        }
    }
    succeeded
}

/// Sends a few batches at once, never to be sent again. Returns whether all were acknowledged.
pub async fn publish(node: &Node, place: Placement, durability: Durability) -> bool {
    let (world, connection) = (&node.world, node.client());
    let (count, mut sent) = (world.pick(&[1, 1, 2, 6]), Vec::new());
    for _ in 0..count {
        let outgoing = compose(world, place, None);

        sent.push(send(world, &connection, place, outgoing, durability).await);
        if world.one_in(2) {
            world.sleep_ms(0..1).await;
        }
    }
    collect(world, place, sent).await == count
}

/// Sends again what `client` has had no acknowledgement for, then some more.
pub async fn publish_idempotently(node: &Node, place: Placement, client: u8) {
    let (world, connection) = (&node.world, node.client());
    let waiting = world
        .partition(place.id)
        .unacknowledged
        .entry(client)
        .or_default()
        .len();
    world.count("client: batches sent again", waiting as u64);
    for _ in waiting..UNACKNOWLEDGED_MAX.min(waiting + world.pick(&[1, 2, 3])) {
        let outgoing = compose(world, place, Some(client));
        world
            .partition(place.id)
            .unacknowledged
            .entry(client)
            .or_default()
            .push_back(outgoing);
    }
    let (queue, mut sent) = (
        world.partition(place.id).unacknowledged[&client].clone(),
        Vec::new(),
    );
    for outgoing in queue {
        sent.push(send(world, &connection, place, outgoing, Durability::Replicated).await);
    }
    let acknowledged = collect(world, place, sent).await;
    // Now and then the acknowledgements are lost on their way.
    if !world.one_in(8) {
        world
            .partition(place.id)
            .unacknowledged
            .entry(client)
            .or_default()
            .drain(..acknowledged);
    }
}
