//! Clients that race to append to a few event streams. Versions have no gap or repeat, and one that
//! was acknowledged or read never changes, on any replica.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;

use futures_lite::future::zip;
use millrace_broker::LaneView;
use millrace_broker::api::{
    AppendEvent, EventSelection, EventStreamHandle, ReadEvents, SaveSnapshot, SnapshotError,
    Stored, StoredSnapshot,
};
use millrace_model::Offset;
use millrace_model::batch::{Batch, BatchBuilder};
use millrace_model::topic::partition_for_key;
use millrace_replication::key_index::stream_key;
use millrace_state::entry::{Change, Entry};
use millrace_state::producers::Producer;
use millrace_state::streams::StreamError;
use millrace_state::{Error, Outcome, Placement, Topic};

use super::Cluster;
use super::clients::define;
use crate::client::publish_error;

/// More than the smallest cache of heads holds.
const KEYS: u8 = 8;

/// Which topic, and which key.
type Name = (usize, u8);

/// Each event's value starts with a number that no other has, and then the version that it was sent as.
#[derive(Default)]
struct Known {
    /// By version: every event that was acknowledged or read.
    events: BTreeMap<u64, u64>,
    /// The greatest version, and the greatest of a snapshot, that anyone was told of.
    head: u64,
    snapshot: u64,
}

pub struct Streams {
    cluster: Rc<Cluster>,
    /// The second loses its events to retention.
    topics: Vec<Arc<Topic>>,
    known: RefCell<BTreeMap<Name, Known>>,
    refused: RefCell<BTreeSet<u64>>,
    last_number: Cell<u64>,
}

impl Streams {
    pub async fn create(cluster: &Rc<Cluster>) -> Rc<Self> {
        let mut topics = Vec::new();
        for (name, bytes) in [("events", "unlimited"), ("brief-events", "2048")] {
            let settings = [("event_sourcing", "true"), ("retention_bytes", bytes)];
            topics.push(cluster.define_topic(name, define(2, &settings)).await);
        }
        Rc::new(Self {
            cluster: cluster.clone(),
            topics,
            known: RefCell::default(),
            refused: RefCell::default(),
            last_number: Cell::new(0),
        })
    }

    fn place(&self, (topic, key): Name) -> Placement {
        let partitions = &self.topics[topic].partitions;
        partitions[partition_for_key(&[key], partitions.len() as u32) as usize]
    }

    fn known<T>(&self, name: Name, visit: impl FnOnce(&mut Known) -> T) -> T {
        visit(self.known.borrow_mut().entry(name).or_default())
    }

    /// Notes a version that was reported to a request made when `floor` was known.
    fn see_head(&self, name: Name, floor: u64, head: u64) {
        ensure!(
            head >= floor,
            "events are lost: {name:?} fell from version {floor} to {head}"
        );
        self.known(name, |known| known.head = known.head.max(head));
    }

    fn see(&self, name: Name, version: u64, number: u64) {
        let first = self.known(name, |known| *known.events.entry(version).or_insert(number));
        ensure!(
            first == number,
            "version {version} of {name:?} has changed from {first} to {number}"
        );
        ensure!(
            !self.refused.borrow().contains(&number),
            "event {number} was refused, and is in {name:?}"
        );
        self.see_head(name, 0, version);
    }

    pub async fn run_client(self: Rc<Self>) {
        let world = &self.cluster.world;
        loop {
            let name = (
                world.pick(&[0, 0, 1]),
                world.number(..world.pick(&[1, KEYS.into()])) as u8,
            );
            match world.number(..10) {
                0 => self.save_snapshot(name).await,
                1 | 2 => _ = self.read(name, world.one_in(2)).await,
                _ => self.append(name).await,
            }
            world.sleep_ms(0..world.pick(&[1, 20, 80])).await;
        }
    }

    /// Pipelines a few events from the version last heard of, and never retries.
    async fn append(&self, name: Name) {
        let (world, topic) = (&self.cluster.world, self.topics[name.0].clone());
        let floor = self.known(name, |known| known.head);
        let (count, first_number) = (world.number(1..4), self.last_number.get());
        self.last_number.set(first_number + count);
        let event = |more: u64| {
            let (mut builder, version) = (BatchBuilder::new(), floor + more);
            let mut value = [first_number + more, version]
                .map(u64::to_le_bytes)
                .concat();
            value.resize(world.pick(&[16, 500]), 7);
            builder.push(1, Some(&[name.1]), Some(&value), &[]);
            (version, builder.finish())
        };
        let events = Vec::from_iter((1..=count).map(event));
        let sent = self.cluster.as_any_client(async move |client| {
            let (topic, mut answers) = (client.caller.topic(&*topic.name)?, Vec::new());
            for (version, batch) in events {
                let append = AppendEvent {
                    topic: topic.clone(),
                    key: &[name.1],
                    version,
                    id: None,
                    batch,
                    producer: Producer::Anonymous,
                    permit: &client.permit,
                };
                answers.push(client.caller.send(append).await.map_err(publish_error));
            }
            let mut results = Vec::new();
            for answer in answers {
                results.push(async { answer?.offset().await }.await);
            }
            Ok(results)
        });
        for (more, result) in (1..).zip(sent.await.unwrap_or_default()) {
            let (version, number) = (floor + more, first_number + more);
            let Err(error) = result else {
                world.count("streams: events acknowledged", 1);
                self.see(name, version, number);
                continue;
            };
            if let Error::Stream(StreamError::VersionConflict { current, .. }) = error {
                world.count("streams: races lost", 1);
                ensure!(
                    current + 1 != version,
                    "version {version} of {name:?} was refused in its turn"
                );
                self.see_head(name, floor, current);
            }
            if error.outcome() == Outcome::NotAccepted {
                let is_seen = self.known(name, |known| known.events.get(&version) == Some(&number));
                ensure!(!is_seen, "a stored event was refused: {error}");
                self.refused.borrow_mut().insert(number);
            }
        }
    }

    /// Saves one at the last version heard of, with an older one on its heels.
    async fn save_snapshot(&self, name: Name) {
        let (topic, version) = (
            self.topics[name.0].clone(),
            self.known(name, |known| known.head),
        );
        let saved = self.cluster.as_any_client(async move |client| {
            let stream = EventStreamHandle::new(client.caller.topic(&*topic.name)?, &[name.1])?;
            let save = async |version| {
                let save = SaveSnapshot {
                    stream: stream.clone(),
                    version,
                    payload: &format!("{name:?} at {version}"),
                    permit: &client.permit,
                };
                match client.caller.send(save).await {
                    Ok(saving) => saving.await,
                    Err(SnapshotError::Other(error)) => Err(error),
                    Err(error) => violation!("a small snapshot was refused: {error}"),
                }
            };
            zip(save(version), save(version / 2)).await.0
        });
        match saved.await {
            Ok(()) => self.known(name, |known| known.snapshot = known.snapshot.max(version)),
            Err(error) => ensure!(
                !matches!(error, Error::Stream(_)),
                "events are lost: {error}"
            ),
        }
    }

    async fn read(&self, name: Name, uses_snapshot: bool) -> Result<(), Error> {
        let mut from_version = 1;
        let (floor, snapshot_floor) = self.known(name, |known| (known.head, known.snapshot));
        while from_version <= floor.max(1) {
            let selection = EventSelection {
                from_version,
                to_version: u64::MAX,
                events_max: 40,
                bytes_max: 8000,
                uses_snapshot: uses_snapshot && from_version == 1,
            };
            let topic = self.topics[name.0].clone();
            let read = self.cluster.as_any_client(async move |client| {
                let stream =
                    &EventStreamHandle::new(client.caller.topic(&*topic.name)?, &[name.1])?;
                let size_of = async |stored: &Stored| Ok(stored.batch.len());
                let page = client
                    .caller
                    .send(ReadEvents {
                        stream,
                        selection,
                        size_of,
                    })
                    .await?;
                Ok((page.head, page.snapshot, page.batches, page.next_version))
            });
            let (head, snapshot, events, next_version) = read.await?;
            self.see_head(name, floor, head);
            if let Some(StoredSnapshot { version, payload }) = &snapshot {
                ensure!(
                    *payload == format!("{name:?} at {version}"),
                    "a snapshot has changed"
                );
                ensure!(
                    *version >= snapshot_floor,
                    "the snapshot of {name:?} fell from version {snapshot_floor} to {version}"
                );
                self.cluster.world.count("streams: snapshots read", 1);
                from_version = version + 1;
            } else {
                ensure!(
                    !selection.uses_snapshot || snapshot_floor == 0,
                    "the snapshots of {name:?} are lost"
                );
            }
            for stored in events {
                let [number, version] = number_and_version(&stored.batch());
                ensure!(
                    version == from_version || (name.0 == 1 && version > from_version),
                    "events are lost or repeated: {name:?} has {version} in place of {from_version}"
                );
                self.see(name, version, number);
                from_version = version + 1;
            }
            ensure!(
                next_version == from_version || name.0 == 1,
                "events are lost from {from_version} of {name:?}"
            );
            from_version = next_version.max(2);
        }
        Ok(())
    }

    /// Reads every stream through its leader, then checks each replica's own log and key index.
    pub async fn verify(&self) {
        let cluster = &self.cluster;
        for name in (0..2).flat_map(|topic| (0..KEYS).map(move |key| (topic, key))) {
            let read = async || {
                self.read(name, false)
                    .await
                    .map_err(|error| error.to_string())
            };
            cluster.eventually("reading a stream", read).await;
        }
        let check = async || {
            let shards = cluster
                .serving()
                .into_iter()
                .flat_map(|(machine, _)| machine.shards());
            for lane in Vec::from_iter(shards.flat_map(|shard| shard.lanes())) {
                for (at, topic) in self.topics.iter().enumerate() {
                    for place in topic
                        .partitions
                        .iter()
                        .filter(|place| place.lane == lane.id)
                    {
                        self.check_replica(&lane, at, *place).await?;
                    }
                }
            }
            Ok(())
        };
        cluster
            .eventually("finding every event on every replica", check)
            .await;
    }

    async fn check_replica(
        &self,
        lane: &LaneView,
        topic: usize,
        place: Placement,
    ) -> Result<(), String> {
        let extent = lane
            .state()
            .partitions()
            .get(place.id)
            .map_err(|error| error.to_string())?
            .extent;
        let (mut offset, mut heads) = (extent.start, BTreeMap::new());
        while offset < extent.end {
            let entries = lane
                .log()
                .read(place.id.0, offset.0, 1 << 20)
                .await
                .map_err(|error| error.to_string())?;
            entries.first().ok_or("retention passed the read")?;
            for data in &entries {
                let (entry, body) = Entry::decode(data).unwrap();
                let Change::Records(records) = entry.change else {
                    unreachable!()
                };
                let (event, batch) = (records.event.unwrap(), Batch::parse(body).unwrap());
                let key = batch
                    .records_in(batch.body())
                    .next()
                    .unwrap()
                    .unwrap()
                    .key
                    .unwrap()[0];
                let before = heads
                    .insert(key, event.version)
                    .or((topic == 0).then_some(0));
                ensure!(
                    before.is_none_or(|before| before + 1 == event.version),
                    "a replica has version {} of key {key} after {before:?}",
                    event.version
                );
                let [number, version] = number_and_version(&batch);
                ensure!(
                    version == event.version,
                    "event {number} was sent as version {version}, and is {}",
                    event.version
                );
                self.see((topic, key), version, number);
                let rows =
                    lane.log()
                        .key_rows(place.id.0, event.stream, event.version..=event.version, 9);
                let rows = rows.await.map_err(|error| error.to_string())?;
                ensure!(
                    topic == 1
                        || rows
                            .iter()
                            .map(|row| row.offset)
                            .eq([records.base_offset.0]),
                    "a replica's key index has {rows:?} for offset {}",
                    records.base_offset
                );
                self.cluster.world.count("streams: events verified", 1);
                offset = Offset(batch.next_offset());
            }
        }
        for name in (0..KEYS)
            .map(|key| (topic, key))
            .filter(|name| self.place(*name) == place)
        {
            let last = lane.log().last_key_row(place.id.0, stream_key(&[name.1]));
            let head = last
                .await
                .map_err(|error| error.to_string())?
                .map_or(0, |row| row.order);
            if head < self.known(name, |known| known.head) {
                return Err(format!("a replica has {name:?} only to version {head}"));
            }
        }
        Ok(())
    }
}

fn number_and_version(batch: &Batch<'_>) -> [u64; 2] {
    let record = batch.records_in(batch.body()).next().unwrap().unwrap();
    [0, 8].map(|at| u64::from_le_bytes(*record.value.unwrap()[at..].first_chunk().unwrap()))
}
