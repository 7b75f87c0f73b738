//! One life of the broker: real shards, catalog, lanes and logs, joined by a mesh with delays.

use std::cell::RefCell;
use std::future::Future;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use millrace_io::disk::Disk;
use millrace_io::host::Host;
use millrace_io::sim::Process;
use millrace_shards::{
    Answer, IDENTITY_FILE, Identity, Layout, Options, Responder, Root, Setup, Shard, Tallies,
};
use millrace_state::Error;

use crate::planted::LyingDisk;
use crate::world::World;

const ROOTS: [(&str, Root); 2] = [("/metadata", Root::Metadata), ("/data", Root::Data)];
const KIB: u64 = 1024;

/// Makes the two roots of an empty store, as the first start does before any shard runs.
pub fn format(world: &World) {
    let identity = Identity::new(world.number(1..).into());
    for (dir, root) in ROOTS {
        world
            .disk
            .write_file(Path::new(dir).join(IDENTITY_FILE), &identity.encode(root));
    }
}

pub fn identity(world: &World) -> Result<Identity, String> {
    let [metadata, data] = ROOTS.map(|(dir, root)| {
        Identity::decode(
            &world.disk.read_file(Path::new(dir).join(IDENTITY_FILE)),
            root,
        )
    });
    Identity::reconcile(metadata?, data?)
}

/// Far smaller than a configuration may ask for, so that a short life rolls, merges and cleans.
pub fn random_options(world: &World) -> Options {
    let mut options = Options {
        cores: (0..world.pick(&[1, 1, 1, 2, 2, 3])).collect(),
        memory_bytes: 0,
        lane_bytes_min: world.pick(&[16, 64, 512]) * KIB,
        segment_bytes: world.pick(&[16, 32, 32, 64, 128]) * KIB,
        flushes_in_flight: world.pick(&[1, 2, 2, 4]),
        flush_bytes_max: world.pick(&[4, 16, 32]) << 10,
        record_bytes_max: 64 << 10,
        ..Options::default()
    };
    if world.one_in(12) {
        options.store_bytes_max = Some(world.number(2048..4096) * KIB);
    }
    options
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
    pub has_size_limit: bool,
}

impl Node {
    /// Recovers and starts, or says why not.
    pub async fn start(
        world: &Rc<World>,
        process: &Process,
        options: Options,
    ) -> Result<Rc<Self>, String> {
        let layout = Layout {
            metadata_dir: ROOTS[0].0.into(),
            data_dir: ROOTS[1].0.into(),
            identity: identity(world)?,
        };
        let disk: Rc<dyn Disk> = match world.planted {
            Some(planted) => Rc::new(LyingDisk(world.disk.disk(), planted)),
            None => world.disk.disk(),
        };
        let (tallies, options) = (Tallies::new(&options, &layout), Arc::new(options));
        let opened = Rc::new(RefCell::new(vec![None; options.cores.len()]));
        let open = |index| {
            let setup = Setup {
                index,
                host: process.host(),
                disk: disk.clone(),
                options: options.clone(),
                layout: layout.clone(),
                tallies: tallies.clone(),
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
            has_size_limit: options.store_bytes_max.is_some(),
        });
        node.connect();
        node.shards[0]
            .start()
            .await
            .map_err(|error| error.to_string())?;
        Ok(node)
    }

    fn connect(&self) {
        for from in &self.shards {
            for (index, to) in self.shards.iter().enumerate() {
                let (outbox, to, process) = (from.outbox(index), to.clone(), self.process.clone());
                self.process.spawn(Box::pin(async move {
                    loop {
                        let messages = outbox.take().await;
                        process
                            .sleep(Duration::from_micros(process.random() % 200))
                            .await;
                        messages.into_iter().for_each(|deliver| deliver(&to));
                    }
                }));
            }
        }
    }

    /// The shard that a new connection lands on.
    pub fn any_shard(&self) -> Rc<Shard> {
        self.world.pick(&self.shards)
    }

    /// The last two phases of a shutdown. The clients have finished.
    pub async fn close(&self) -> Result<(), Error> {
        let lanes = self.shards.iter().flat_map(|shard| shard.lanes()).cloned();
        let closing: Vec<_> = lanes
            .map(|lane| spawn(&self.process, async move { lane.close().await }))
            .collect();
        let mut closed = Ok(());
        for lane in closing {
            closed = closed.and(lane.await?);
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
