//! A compacted topic, on a single node or a cluster, under its faults.
//!
//! A reader that rebuilds the table while compaction runs ends with the right one, the newest
//! records are left alone, a size limit counts only what is stored, and in the end every replica
//! holds the table and nothing else.

mod model;

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use millrace_broker::LaneView;
use millrace_broker::api::Page;
use millrace_model::Offset;
use millrace_model::batch::{Batch, BatchBuilder};
use millrace_runtime::Host;
use millrace_runtime::sim::Process;
use millrace_state::entry::Entry;
use millrace_state::producers::Producer;
use millrace_state::{Error, Placement};

use super::clients::define;
use super::{Cluster, faults};
use crate::client::{Message, fetch_options};
use crate::planted::Planted;
use crate::tally::Tally;
use model::{Model, Rebuild, Write};

const TOMBSTONE_RETENTION: Duration = Duration::from_secs(12);
const BYTES_MAX: u64 = 20_000;
/// Each is over half the limit.
const LARGE_BYTES: usize = 12_000;
/// More than a stored batch takes beside its values.
const BATCH_BYTES: u64 = 250;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Compacted,
    /// It becomes compacted when its first tombstones are old.
    Switched,
    /// It has a size limit, which its table is within.
    Limited,
}

struct Table {
    cluster: Rc<Cluster>,
    place: Placement,
    kind: Kind,
    model: RefCell<Model>,
}

pub fn run(seed: u64, planted: Option<Planted>, is_single: bool) -> Tally {
    super::run_with(seed, planted, async move |cluster: Rc<Cluster>, process| {
        let kinds = [Kind::Compacted, Kind::Switched, Kind::Limited];
        live(cluster, process, kinds[seed as usize % 3], is_single).await;
    })
}

async fn live(cluster: Rc<Cluster>, process: Process, kind: Kind, is_single: bool) {
    let world = &cluster.world;
    if is_single {
        cluster.machines[0].disk.set_latency(faults::DISK_LATENCY);
        cluster.member_count.set(1);
        cluster.machines[0].boot();
        cluster.create_topics().await;
    } else {
        cluster.form().await;
    }
    let table = Table::create(&cluster, kind).await;
    process.spawn(Box::pin(table.clone().run_writer()));
    for _ in 0..4 {
        process.spawn(Box::pin(table.clone().run_reader()));
    }
    if world.one_in(2) {
        process.spawn(Box::pin(table.clone().run_neighbour()));
    }
    if kind == Kind::Switched {
        world.sleep_ms(13_000..15_000).await;
        configure(&cluster, &[("cleanup_policy", "compact")]).await;
    }
    for _ in 0..world.number(2..6) {
        world.sleep_ms(0..world.pick(&[700, 5000, 20_000])).await;
        match is_single {
            true => cluster.strike_single().await,
            false => cluster.strike().await,
        }
    }
    cluster.heal();
    world.sleep_ms(0..10_000).await;
    process.kill();
    cluster.heal();
    table.verify().await;
}

async fn configure(cluster: &Cluster, settings: &[(&str, &str)]) -> Placement {
    cluster
        .define_topic("table", define(1, settings))
        .await
        .partitions[0]
}

impl Table {
    async fn create(cluster: &Rc<Cluster>, kind: Kind) -> Rc<Self> {
        let (policy, segment_ms) = match kind {
            Kind::Compacted => ("compact", cluster.world.pick(&[100, 20_000])),
            Kind::Switched => ("delete", 100),
            Kind::Limited => ("delete,compact", 100),
        };
        let bytes_max = if kind == Kind::Limited { BYTES_MAX } else { 0 };
        let tombstone_retention = format!("{}s", TOMBSTONE_RETENTION.as_secs());
        let settings = [
            ("cleanup_policy", policy),
            ("retention", "forever"),
            ("retention_bytes", &bytes_max.to_string()),
            ("tombstone_retention", &tombstone_retention),
            ("segment.ms", &segment_ms.to_string()),
            ("min.cleanable.dirty.ratio", "0"),
        ];
        Rc::new(Self {
            place: configure(cluster, &settings).await,
            cluster: cluster.clone(),
            kind,
            model: RefCell::new(Model::new(Duration::from_millis(segment_ms))),
        })
    }

    /// Sends the model's last batch until it is acknowledged.
    async fn flush(&self) -> Result<(), String> {
        let Some((first, writes)) = self.model.borrow().unacknowledged() else {
            return Ok(());
        };
        let mut builder = BatchBuilder::new();
        for write in &writes {
            let value = write.value_bytes.map(|bytes| vec![7; bytes]);
            builder.push(1, Some(&[write.key]), value.as_deref(), &[]);
        }
        let producer = Producer::Named {
            name: "table".into(),
            epoch: 1,
            sequence: first + 1,
            idempotent: true,
        };
        let sent = self
            .cluster
            .publish(self.place, Message::new(builder.finish(), producer));
        let last_offset = sent.await.map_err(|error| error.to_string())?;
        self.model.borrow_mut().acknowledge(last_offset);
        Ok(())
    }

    async fn write(&self, records: &[(u8, Option<usize>)]) {
        let sent_at = self.cluster.now();
        let write = |&(key, value_bytes)| Write {
            key,
            value_bytes,
            sent_at,
        };
        self.model.borrow_mut().send(records.iter().map(write));
        while self.flush().await.is_err() {
            self.cluster.world.sleep_ms(20..200).await;
        }
    }

    async fn run_writer(self: Rc<Self>) {
        let world = &self.cluster.world;
        // A key that is never written again.
        self.write(&[(u8::MAX, Some(10))]).await;
        if self.kind == Kind::Limited {
            self.replace_large_values().await
        }
        for round in 0.. {
            // Keys go out of use, so that some end as tombstones.
            let record = |_| {
                let key = (round / 3 + world.number(..3)) % 200;
                let value = world.pick(&[None, Some(10), Some(1500)]);
                (key as u8, value)
            };
            let records = Vec::from_iter((0..world.pick(&[1, 1, 3])).map(record));
            self.write(&records).await;
            world.sleep_ms(0..world.pick(&[10, 1000, 4000])).await;
        }
    }

    /// Stores far more than the limit, but never at once.
    async fn replace_large_values(&self) -> ! {
        let world = &self.cluster.world;
        loop {
            self.write(&[(0, Some(LARGE_BYTES))]).await;
            self.write(&[(0, Some(10))]).await;
            while self.served_bytes().await > BYTES_MAX / 4 {
                world.sleep_ms(300..600).await;
            }
            world.count("tables: large values compacted away", 1);
        }
    }

    /// Keeps the lanes from ever being quiet.
    async fn run_neighbour(self: Rc<Self>) {
        loop {
            for place in self.cluster.places() {
                self.cluster.publish_once(place, true).await;
            }
            self.cluster.world.sleep_ms(1000..2500).await;
        }
    }

    async fn fetch(&self, offset: u64, bytes_max: usize) -> Result<Page, Error> {
        let (place, options) = (self.place, fetch_options(bytes_max));
        self.cluster
            .as_any_client(async move |client| client.fetch(place, offset, options).await)
            .await
    }

    /// Rebuilds the table again and again, pausing once for nearly as long as it may.
    async fn run_reader(self: Rc<Self>) {
        let world = &self.cluster.world;
        loop {
            world.sleep_ms(0..3000).await;
            let mut rebuild = Rebuild::default();
            let mut pause_at = Some(world.number(..=self.model.borrow().end()));
            loop {
                let bytes_max = if pause_at.is_some() { 1500 } else { 1 << 20 };
                let began = self.cluster.now();
                let page = match self.fetch(rebuild.position, bytes_max).await {
                    Ok(page) => page,
                    Err(Error::OffsetOutOfRange { earliest, .. }) => {
                        violation!(
                            "live keys are lost: a table within its limit starts at {earliest}"
                        )
                    }
                    Err(_) => {
                        world.sleep_ms(10..50).await;
                        continue;
                    }
                };
                let model = self.model.borrow().clone();
                let offsets = page.batches.iter().flat_map(|it| offsets(&it.batch()));
                let passed = rebuild.read(
                    &model,
                    offsets,
                    page.next_offset.0,
                    began..self.cluster.now(),
                );
                world.count("tables: records compacted away", passed);
                if rebuild.position >= page.extent.end.0 {
                    let is_judged = rebuild.check(&model, self.cluster.now(), TOMBSTONE_RETENTION);
                    world.count("tables: rebuilt", is_judged.into());
                    break;
                }
                if pause_at.take_if(|at| *at < rebuild.position).is_some() {
                    world.sleep_ms(3000..11_000).await;
                }
            }
        }
    }

    /// The offsets on one replica's own disk, and the size of their batches.
    async fn stored(&self, lane: &LaneView) -> Result<(Vec<u64>, u64), String> {
        let id = self.place.id;
        let partition = lane.state().partitions().get(id).copied();
        let mut offset = partition.map_err(|error| error.to_string())?.extent.start;
        let (mut found, mut bytes) = (Vec::new(), 0);
        loop {
            let entries = lane.log().read(id.0, offset.0, 1 << 20).await;
            let entries = entries.map_err(|error| error.to_string())?;
            if entries.is_empty() {
                return Ok((found, bytes));
            }
            for data in &entries {
                let batch = Batch::parse(Entry::decode(data).unwrap().1).unwrap();
                found.extend(offsets(&batch));
                bytes += batch.bytes().len() as u64;
                offset = Offset(batch.next_offset());
            }
        }
    }

    /// The size of all that a reader finds.
    async fn served_bytes(&self) -> u64 {
        let page = self.fetch(0, 1 << 20).await;
        let size = |page: Page| page.batches.iter().map(|it| it.batch().bytes().len()).sum();
        page.map_or(usize::MAX, size) as u64
    }

    async fn verify(&self) {
        let (cluster, world) = (&self.cluster, &self.cluster.world);
        cluster
            .eventually("writing", async || self.flush().await)
            .await;
        if cluster.member_count.get() > 1 {
            cluster.settle().await;
        }
        let expected = self.model.borrow().live_offsets();
        let batches = expected.len() as u64;
        self.until_every_replica("compacting", |lane, (found, bytes)| {
            let shown = lane.state().partitions().get(self.place.id).unwrap().extent;
            let is_right = (bytes..=bytes + BATCH_BYTES * batches).contains(&shown.bytes());
            match found == expected {
                true if is_right => Ok(()),
                true => Err(format!("{bytes} bytes are shown as {}", shown.bytes())),
                false => Err(format!("a replica has {found:?}, not {expected:?}")),
            }
        })
        .await;
        world.count("tables: replicas compared", 1);
        if self.kind != Kind::Limited {
            return;
        }
        for key in 1..20 {
            self.write(&[(key, Some(3000))]).await;
        }
        self.until_every_replica("trimming", |_, (found, bytes)| {
            let least = BYTES_MAX - BATCH_BYTES * found.len() as u64;
            let has_all = found.last() == Some(&(self.model.borrow().end() - 1));
            ensure!(
                bytes >= least || !has_all,
                "live keys are lost: only {bytes} bytes are left"
            );
            let is_within = has_all && bytes <= BYTES_MAX + BYTES_MAX / 7 + 3000 + BATCH_BYTES;
            is_within.then_some(()).ok_or(format!("{bytes} bytes"))
        })
        .await;
        world.count("tables: limits reached", 1);
    }

    async fn until_every_replica(
        &self,
        what: &str,
        check: impl Fn(&LaneView, (Vec<u64>, u64)) -> Result<(), String>,
    ) {
        let deadline = self.cluster.now() + Duration::from_secs(150);
        let attempt = async || {
            let replicas = self.cluster.replicas(self.place);
            replicas.first().ok_or("no replica runs")?;
            for lane in replicas {
                check(&lane, self.stored(&lane).await?)?;
            }
            Ok::<_, String>(())
        };
        while let Err(reason) = attempt().await {
            ensure!(
                self.cluster.now() < deadline,
                "{what} never ended: {reason}"
            );
            self.cluster.reset_stuck_disks();
            self.cluster.world.sleep_ms(500..1000).await;
        }
    }
}

fn offsets(batch: &Batch<'_>) -> Vec<u64> {
    let records = batch.records_in(batch.body());
    records.map(|record| record.unwrap().offset).collect()
}
