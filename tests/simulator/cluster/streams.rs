//! Clients that race to append to a few event streams. Versions have no gap or repeat, and one that
//! was acknowledged or read never changes, on any replica.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;

use futures_lite::future::zip;
use millrace_broker::api::NewBatch;
use millrace_broker::lane::{Append, Lane};
use millrace_broker::services::events::{
    EventSelection, EventStream, ReadEventPage, StoreSnapshot, StoredSnapshot,
};
use millrace_state::entry::{Change, Entry};
use millrace_state::producers::Producer;
use millrace_state::settings::Durability;
use millrace_state::streams::StreamError;
use millrace_state::{Error, Outcome, Placement, Topic};
use millrace_wire::batch::{Batch, BatchBuilder};

use super::Cluster;
use super::clients::define;
use crate::direct::Direct;

/// More than the smallest cache of heads holds.
const KEYS: u8 = 8;

/// Which topic, and which key.
type Name = (usize, u8);

/// Each event's value starts with a number that no other has.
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
            let create = async || {
                let change = define(2, &settings);
                let plan = cluster
                    .on_any_node(|shard| async move { shard.change_topic(name, change).await });
                plan.await.map_err(|error| error.to_string())
            };
            topics.push(cluster.eventually("creating a topic", create).await.topic);
        }
        Rc::new(Self {
            cluster: cluster.clone(),
            topics,
            known: RefCell::default(),
            refused: RefCell::default(),
            last_number: Cell::new(0),
        })
    }

    fn stream(&self, (topic, key): Name) -> EventStream {
        EventStream::of(&self.topics[topic], &[key]).unwrap()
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
        let (world, stream) = (&self.cluster.world, self.stream(name));
        let floor = self.known(name, |known| known.head);
        let (count, first_number) = (world.number(1..4), self.last_number.get());
        self.last_number.set(first_number + count);
        let append = |more: u64| {
            let (mut builder, mut value) = (
                BatchBuilder::new(),
                (first_number + more).to_le_bytes().to_vec(),
            );
            value.resize(world.pick(&[8, 500]), 7);
            builder.push(1, Some(&[name.1]), Some(&value), &[]);
            let mut batch = NewBatch::new(builder.finish(), 1, Producer::Anonymous);
            batch.event = Some(stream.event(floor + more, None));
            Append::new(stream.place.id, vec![batch], Durability::Replicated)
        };
        let appends = Vec::from_iter((1..=count).map(append));
        let sent = self.cluster.on_any_node(move |shard| async move {
            let send = |append| shard.append(stream.place.lane, append, true);
            let mut results = Vec::new();
            for answer in Vec::from_iter(appends.into_iter().map(send)) {
                results.push(answer.await);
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
        let (stream, version) = (self.stream(name), self.known(name, |known| known.head));
        let saved = self.cluster.on_any_node(move |shard| async move {
            let save = |version| {
                let payload = format!("{name:?} at {version}");
                let call = StoreSnapshot {
                    stream: stream.id(),
                    snapshot: StoredSnapshot { version, payload },
                };
                shard.ask(stream.place.lane, call)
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
        let (stream, mut from_version) = (self.stream(name), 1);
        let (floor, snapshot_floor) = self.known(name, |known| (known.head, known.snapshot));
        while from_version <= floor.max(1) {
            let selection = EventSelection {
                from_version,
                to_version: u64::MAX,
                events_max: 40,
                bytes_max: 8000,
                uses_snapshot: uses_snapshot && from_version == 1,
            };
            let read = self.cluster.on_any_node(move |shard| async move {
                let call = ReadEventPage {
                    stream: stream.id(),
                    selection,
                };
                shard.ask(stream.place.lane, call).await
            });
            let mut page = read.await?;
            self.see_head(name, floor, page.head);
            if let Some(StoredSnapshot { version, payload }) = &page.snapshot {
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
            for event in page.events() {
                let (version, stored) = event?;
                ensure!(
                    version == from_version || (name.0 == 1 && version > from_version),
                    "events are lost or repeated: {name:?} has {version} in place of {from_version}"
                );
                self.see(name, version, number_of(&stored.batch()));
                from_version = version + 1;
            }
            ensure!(
                page.next_version == from_version || name.0 == 1,
                "events are lost from {from_version} of {name:?}"
            );
            from_version = page.next_version.max(2);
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
        lane: &Lane,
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
                .read(place.id.0, offset, 1 << 20)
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
                self.see((topic, key), event.version, number_of(&batch));
                let rows =
                    lane.log()
                        .key_rows(place.id.0, event.stream, event.version..=event.version, 9);
                let rows = rows.await.map_err(|error| error.to_string())?;
                ensure!(
                    topic == 1 || rows.iter().map(|row| row.offset).eq([records.base_offset]),
                    "a replica's key index has {rows:?} for offset {}",
                    records.base_offset
                );
                self.cluster.world.count("streams: events verified", 1);
                offset = batch.next_offset();
            }
        }
        for name in (0..KEYS)
            .map(|key| (topic, key))
            .filter(|name| self.stream(*name).place == place)
        {
            let last = lane
                .log()
                .last_key_row(place.id.0, self.stream(name).event(0, None).stream);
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

fn number_of(batch: &Batch<'_>) -> u64 {
    let record = batch.records_in(batch.body()).next().unwrap().unwrap();
    u64::from_le_bytes(*record.value.unwrap().first_chunk().unwrap())
}
