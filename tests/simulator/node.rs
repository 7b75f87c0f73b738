//! One life of the broker: real shards, catalog, lanes and logs, joined by a mesh with delays.

use std::cell::RefCell;
use std::future::Future;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use millrace_broker::Shard;
use millrace_broker::api::Routing;
use millrace_io::LogOptions;
use millrace_replication::cluster::ShardSetup;
use millrace_replication::{Answer, IDENTITY_FILE, Identity, Layout, Responder, Root, Usage};
use millrace_runtime::Host;
use millrace_runtime::disk::Disk;
use millrace_runtime::sim::{Process, SimDisk};
use millrace_shards::Options;
use millrace_state::Error;

use crate::client::Client;
use crate::planted::LyingDisk;
use crate::world::{Targets, World};

const ROOTS: [(&str, Root); 2] = [("/metadata", Root::Metadata), ("/data", Root::Data)];
const KIB: u64 = 1024;
/// Covers the larger segments, and the torn tails, that a lane may keep from earlier lives.
const AMPLE_SLACK_BYTES: u64 = 400 * KIB;

/// Makes the two roots of an empty store, as the first start does before any shard runs.
pub fn format(world: &World, disk: &SimDisk) {
    let identity = Identity::new(world.number(1..).into());
    for (dir, root) in ROOTS {
        disk.write_file(Path::new(dir).join(IDENTITY_FILE), &identity.encode(root));
    }
}

pub fn identity(world: &World) -> Result<Identity, String> {
    Ok(layout(&world.disk)?.identity)
}

pub fn layout(disk: &SimDisk) -> Result<Layout, String> {
    let [metadata, data] = ROOTS.map(|(dir, root)| {
        Identity::decode(&disk.read_file(Path::new(dir).join(IDENTITY_FILE)), root)
    });
    Ok(Layout {
        metadata_dir: ROOTS[0].0.into(),
        data_dir: ROOTS[1].0.into(),
        identity: Identity::reconcile(metadata?, data?)?,
    })
}

/// Carries the mesh's messages between a node's shards, with delays.
pub fn connect(shards: &[Rc<Shard>], host: Rc<dyn Host>) {
    for from in shards {
        for (index, to) in shards.iter().enumerate() {
            let (outbox, to, own) = (from.outbox(index), to.clone(), host.clone());
            host.spawn(Box::pin(async move {
                loop {
                    let messages = outbox.take().await;
                    own.sleep(Duration::from_micros(own.random() % 200)).await;
                    to.deliver(messages);
                }
            }));
        }
    }
}

/// Far smaller than a configuration may ask for, so that a short life rolls, merges and cleans.
pub fn small_options(world: &World) -> Options {
    Options {
        cores: (0..world.pick(&[1, 1, 1, 2, 2, 3])).collect(),
        memory_bytes: 0,
        state_bytes_min: 256 << 20,
        lane_bytes_min: world.pick(&[16, 64, 512]) * KIB,
        segment_bytes: world.pick(&[16, 32, 32, 64, 128]) * KIB,
        flushes_in_flight: world.pick(&[1, 2, 2, 4]),
        flush_bytes_max: world.pick(&[4, 16, 32]) << 10,
        record_bytes_max: 64 << 10,
        // The clock jumps by days, and a forgotten producer's retry is rightly stored again.
        producer_expiry: Duration::from_secs(365 * 24 * 3600),
        ..Options::default()
    }
}

/// Now and then with a limit on the store's size.
pub fn random_options(world: &World) -> Options {
    let mut options = small_options(world);
    if world.one_in(12) {
        let lanes = options.lanes(identity(world).map_or(0, |store| store.lanes));
        let slack_bytes = world.pick(&[0, 100 * KIB, AMPLE_SLACK_BYTES]);
        options.store_bytes_max = Some(u64::from(lanes) * (log_bytes_min(&options) + slack_bytes));
    }
    options
}

fn log_bytes_min(options: &Options) -> u64 {
    let log = LogOptions {
        store_id: 0,
        lane: 0,
        segment_bytes: options.segment_bytes,
        flushes_in_flight: options.flushes_in_flight,
        flush_bytes_max: options.flush_bytes_max,
        memory_bytes: options.lane_bytes_min as usize,
        zero_ahead: true,
        may_grow: Rc::new(|_| true),
    };
    log.disk_bytes_min()
}

/// Runs `work` as a task of `process`.
pub fn spawn<T: Send + 'static>(
    process: &Process,
    work: impl Future<Output = T> + 'static,
) -> Answer<T> {
    let (responder, answer) = Responder::local();
    process.spawn(Box::pin(async move { responder.send(Ok(work.await)) }));
    answer
}

pub struct Node {
    pub world: Rc<World>,
    pub process: Process,
    pub shards: Vec<Rc<Shard>>,
    pub options: Arc<Options>,
}

impl Node {
    /// Recovers and starts, or says why not.
    pub async fn start(
        world: &Rc<World>,
        process: &Process,
        options: Options,
    ) -> Result<Rc<Self>, String> {
        let layout = layout(&world.disk)?;
        let disk: Rc<dyn Disk> = match world.planted {
            Some(planted) => Rc::new(LyingDisk(world.disk.disk(), planted)),
            None => world.disk.disk(),
        };
        let (usage, options) = (Usage::new(&options), Arc::new(options));
        usage.measure(&layout, |dir| world.disk.bytes_under(dir));
        let opened = Rc::new(RefCell::new(vec![None; options.cores.len()]));
        let open = |index| {
            let setup = ShardSetup {
                index,
                host: process.host(),
                disk: disk.clone(),
                network: None,
                options: options.clone(),
                layout: layout.clone(),
                usage: usage.clone(),
            };
            let opened = opened.clone();
            spawn(process, async move {
                let shard = Shard::open(setup)
                    .await
                    .map_err(|error| error.to_string())?;
                opened.borrow_mut()[index] = Some(shard);
                Ok::<(), String>(())
            })
        };
        for opening in (0..options.cores.len()).map(open).collect::<Vec<_>>() {
            opening.await.expect("the task lives as long as this one")?;
        }
        let shards = opened.take().into_iter().flatten().collect();
        let node = Rc::new(Self {
            world: world.clone(),
            process: process.clone(),
            shards,
            options,
        });
        connect(&node.shards, process.host());
        node.shards[0]
            .start(Default::default(), None)
            .await
            .map_err(|error| error.to_string())?;
        Ok(node)
    }

    /// Whether `store.max_size` leaves an empty store room to take records.
    pub fn fits_its_size_limit(&self) -> bool {
        let lanes: usize = self.shards.iter().map(|shard| shard.lanes().len()).sum();
        let needed_bytes = lanes as u64 * (log_bytes_min(&self.options) + AMPLE_SLACK_BYTES);
        self.options
            .store_bytes_max
            .is_none_or(|bytes| bytes >= needed_bytes)
    }

    /// The shard that a new connection lands on.
    pub fn any_shard(&self) -> Rc<Shard> {
        self.world.pick(&self.shards)
    }

    pub fn client(&self) -> Client {
        Client::connect(self.any_shard(), self.world.routing())
    }

    /// Holds the catalog against its model, and takes new handles for the partitions. `happened` is
    /// what the client was told of the change in doubt, if anything.
    pub fn settle_topics(&self, happened: Option<bool>) {
        let (world, shard) = (&self.world, self.any_shard());
        world.topics.borrow_mut().settle(&shard.catalog(), happened);
        let client = Client::connect(shard, Routing::Redirect);
        for place in world.topics.borrow().live_places() {
            let (Ok(read), Ok(write)) = (client.target(place), client.target(place)) else {
                violation!("a client cannot open partition {}", place.id)
            };
            world
                .targets
                .borrow_mut()
                .insert(place.id, Targets { read, write });
        }
    }

    /// The last two phases of a shutdown. The clients have finished.
    pub async fn close(&self) -> Result<(), Error> {
        let close =
            |shard: Rc<Shard>| spawn(&self.process, async move { shard.close_lanes().await });
        let closing: Vec<_> = self.shards.iter().cloned().map(close).collect();
        let mut closed = Ok(());
        for shard in closing {
            closed = closed.and(shard.await?.pop().map_or(Ok(()), |(_, error)| Err(error)));
        }
        closed.and(self.shards[0].close_catalog().await)
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            for lane in self.shards.iter().flat_map(|shard| shard.lanes()) {
                self.world.tally.borrow_mut().add_log(lane.log().stats());
            }
        }
    }
}
