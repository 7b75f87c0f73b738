use std::cell::RefCell;
use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use futures_lite::future::{pending, poll_once, yield_now};

use super::*;
use crate::disk::{Access, Disk, File};
use crate::host::Host;

const SECOND: Duration = Duration::from_secs(1);

/// Every result that `scenario` gives over many seeds, on a disk whose `/f` is a block of ones.
fn outcomes<T: Ord>(scenario: impl Fn(&Sim, &SimDisk) -> T) -> Vec<T> {
    let results = (0..200).map(|seed| {
        let sim = Sim::new(seed);
        let disk = SimDisk::new(&sim);
        disk.write_file("/f", &[1; 4096]);
        scenario(&sim, &disk)
    });
    results.collect::<BTreeSet<T>>().into_iter().collect()
}

async fn open(disk: &SimDisk, access: Access) -> Rc<dyn File> {
    disk.open(Path::new("/f"), access).await.unwrap()
}

async fn write_twos(file: &Rc<dyn File>) -> std::io::Result<()> {
    file.write(0, 4096, &mut |buffer| buffer.fill(2)).await
}

fn byte_values(disk: &SimDisk) -> Vec<u8> {
    let sectors = disk.read_file("/f").into_iter().step_by(512);
    sectors.collect::<BTreeSet<u8>>().into_iter().collect()
}

#[test]
fn the_seed_alone_decides_the_order_of_tasks() {
    let order = |seed| {
        let (sim, order) = (Sim::new(seed), Rc::new(RefCell::new(Vec::new())));
        for task in 0..10 {
            let order = order.clone();
            sim.process()
                .spawn(Box::pin(async move { order.borrow_mut().push(task) }));
        }
        sim.run_for(SECOND);
        order.take()
    };
    assert_eq!(order(1), order(1));
    assert_ne!(order(1), order(2));
}

#[test]
fn a_future_that_cannot_finish_is_reported() {
    let sim = Sim::new(0);
    assert_eq!(sim.process().run(pending::<()>()), Err(Halt::Stalled));
    let spin = async {
        loop {
            yield_now().await;
        }
    };
    assert_eq!(
        sim.process().run_within::<()>(SECOND / 1000, spin),
        Err(Halt::TimedOut)
    );
}

#[test]
fn a_kill_drops_the_tasks_of_that_process_only() {
    let (sim, token) = (Sim::new(0), Rc::new(()));
    let processes = [sim.process(), sim.process()];
    for process in &processes {
        let token = token.clone();
        process.spawn(Box::pin(async move {
            pending::<()>().await;
            drop(token);
        }));
    }
    processes[0].kill();
    assert_eq!(Rc::strong_count(&token), 2);
    drop(sim);
    assert_eq!(Rc::strong_count(&token), 1);
}

#[test]
fn a_power_loss_keeps_drops_or_tears_only_what_is_not_durable() {
    let after = |access, sync| {
        outcomes(|_, disk| {
            disk.boot().block_on(async {
                let file = open(disk, access).await;
                write_twos(&file).await.unwrap();
                if sync {
                    file.sync().await.unwrap();
                }
            });
            disk.kill();
            assert_eq!(byte_values(disk), [2]);
            disk.power_loss();
            byte_values(disk)
        })
    };
    assert_eq!(after(Access::Write, false), [vec![1], vec![1, 2], vec![2]]);
    assert_eq!(after(Access::Write, true), [[2]]);
    assert_eq!(after(Access::WriteDurably, false), [[2]]);
}

#[test]
fn a_durable_write_in_flight_can_be_torn() {
    let seen = outcomes(|_, disk| {
        disk.crash_after(1, Crash::PowerLoss);
        let run = disk
            .boot()
            .run(async { write_twos(&open(disk, Access::WriteDurably).await).await });
        assert_eq!(run.err(), Some(Halt::Killed));
        byte_values(disk)
    });
    assert_eq!(seen, [vec![1], vec![1, 2], vec![2]]);
}

#[test]
fn allocate_waits_for_the_writes_of_a_killed_process() {
    let seen = outcomes(|_, disk| {
        disk.boot()
            .block_on(async { poll_once(write_twos(&open(disk, Access::Write).await)).await });
        disk.kill();
        disk.boot().block_on(async {
            let file = open(disk, Access::Write).await;
            let before = byte_values(disk);
            file.allocate(4096).await.unwrap();
            (before[0], byte_values(disk)[0])
        })
    });
    assert_eq!(seen, [(1, 2), (2, 2)]);
}

#[test]
fn a_rename_is_atomic_and_durable_only_after_its_directory_is_synced() {
    let after = |sync| {
        outcomes(|sim, disk| {
            sim.block_on(async {
                disk.rename(Path::new("/f"), Path::new("/g")).await.unwrap();
                if sync {
                    disk.sync_dir(Path::new("/")).await.unwrap();
                }
            });
            disk.power_loss();
            disk.files()
        })
    };
    assert_eq!(after(false), [[Path::new("/f")], [Path::new("/g")]]);
    assert_eq!(after(true), [[Path::new("/g")]]);
}

#[test]
fn a_failed_sync_can_lose_data_although_the_next_one_succeeds() {
    let seen = outcomes(|sim, disk| {
        disk.fail_next(Op::Sync);
        sim.block_on(async {
            let file = open(disk, Access::Write).await;
            write_twos(&file).await.unwrap();
            file.sync().await.unwrap_err();
            file.sync().await.unwrap();
        });
        byte_values(disk)
    });
    assert_eq!(seen, [vec![1], vec![1, 2], vec![2]]);
}

#[test]
fn a_full_disk_refuses_only_growth_and_an_open_file_holds_its_space() {
    outcomes(|sim, disk| {
        disk.set_capacity(Some(4096));
        sim.block_on(async {
            let file = open(disk, Access::Write).await;
            write_twos(&file).await.unwrap();
            assert_eq!(
                file.allocate(8192).await.unwrap_err().kind(),
                ErrorKind::StorageFull
            );
            disk.remove(Path::new("/f")).await.unwrap();
            assert_eq!(disk.used_bytes(), 4096);
        });
        assert_eq!(disk.used_bytes(), 0);
    });
}

#[test]
fn damage_to_a_copy_leaves_the_original_whole() {
    outcomes(|sim, disk| {
        let copy = disk.copy(sim);
        copy.flip_bit("/f", 1, 2);
        copy.truncate_file("/f", 3);
        assert_eq!(copy.read_file("/f"), [1, 5, 1]);
        assert_eq!(disk.read_file("/f"), [1; 4096]);
    });
}
