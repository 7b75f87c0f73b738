//! A file system that takes seconds over each removal, as one mounted with `discard` may.

use std::io;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use millrace_runtime::disk::{Access, Disk, File};
use millrace_runtime::{Host, Task};

use crate::support::*;

const REMOVAL: Duration = Duration::from_secs(3);

struct SlowRemovals(Rc<dyn Host>, Rc<dyn Disk>);

impl Disk for SlowRemovals {
    fn remove(&self, path: &Path) -> Task<io::Result<()>> {
        let (delay, disk, path) = (self.0.sleep(REMOVAL), self.1.clone(), path.to_owned());
        Box::pin(async move {
            delay.await;
            disk.remove(&path).await
        })
    }

    fn create(&self, path: &Path, access: Access) -> Task<io::Result<Rc<dyn File>>> {
        self.1.create(path, access)
    }

    fn open(&self, path: &Path, access: Access) -> Task<io::Result<Rc<dyn File>>> {
        self.1.open(path, access)
    }

    fn rename(&self, from: &Path, to: &Path) -> Task<io::Result<()>> {
        self.1.rename(from, to)
    }

    fn list(&self, dir: &Path) -> Task<io::Result<Vec<String>>> {
        self.1.list(dir)
    }

    fn create_dir(&self, dir: &Path) -> Task<io::Result<()>> {
        self.1.create_dir(dir)
    }

    fn sync_dir(&self, dir: &Path) -> Task<io::Result<()>> {
        self.1.sync_dir(dir)
    }
}

#[test]
fn no_write_waits_for_a_removal_and_bursts_of_dead_segments_are_used_again() {
    let mut rig = Rig::new(1, 128 * KIB);
    rig.wrap = |host, disk| Rc::new(SlowRemovals(host, disk));
    let mut lane = rig.create();
    lane.define(1, None, None);
    // Each round fills about twelve segments, and frees them all at once.
    for _ in 0..10 {
        for _ in 0..96 {
            let began = rig.sim.now();
            assert!(lane.put(1, 15_000));
            assert!(rig.sim.now() - began < REMOVAL / 3);
        }
        lane.commit(Command::Trim {
            stream: 1,
            start_offset: lane.planned.streams[&1].next_offset,
        });
    }
    assert!(
        lane.log.stats().recycled_segments > 80,
        "{:?}",
        lane.log.stats()
    );
}
