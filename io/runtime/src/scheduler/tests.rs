use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::{Duration, Instant};

use futures_lite::future::{pending, yield_now};

use super::ready::{Load, Queue, Ready};
use super::{PREEMPT_NEVER, Spin, activity, drop_tasks, set_spin};
use crate::channel;
use crate::disk::{Access, Disk};
use crate::host::{Class, Host};
use crate::pace::{is_slice_spent, pace};
use crate::signal::Signal;
use crate::uring::{UringDisk, UringHost};

pub(crate) fn run(test: impl AsyncFnOnce(Rc<dyn Host>)) {
    let builder = glommio::LocalExecutorBuilder::default().preempt_timer(PREEMPT_NEVER);
    builder.make().unwrap().run(async {
        test(Rc::new(UringHost::new(Instant::now()))).await;
        drop_tasks();
    });
}

async fn until(host: &dyn Host, is_done: impl Fn() -> bool) {
    while !is_done() {
        host.sleep(Duration::from_millis(1)).await;
    }
}

#[test]
fn a_task_that_blocks_is_named_as_a_stall_that_took_little_cpu_time() {
    run(async |host| {
        let time = Duration::from_millis(200);
        host.spawn(Box::pin(async move { std::thread::sleep(time) }));
        until(&*host, || activity().stalls > 0).await;
        let stall = activity().last_stall.unwrap();
        assert!(activity().busy >= time && stall.wall >= time && stall.cpu < stall.wall);
        assert_eq!(stall.task.file(), file!());
        assert_eq!(activity().longest_turn, stall.cpu);
    });
}

#[test]
fn raft_and_the_reactor_wait_for_one_slice_however_many_tasks_are_busy() {
    for class in [Class::Request, Class::Background] {
        run(async |host| {
            let slices = Rc::new(Cell::new(0_u64));
            for _ in 0..500 {
                let slices = slices.clone();
                host.spawn_in(
                    class,
                    Box::pin(async move {
                        loop {
                            while !is_slice_spent() {}
                            slices.set(slices.get() + 1);
                            pace().await;
                        }
                    }),
                );
            }
            let (waits, own_host) = (Rc::new(RefCell::new(Vec::new())), host.clone());
            let own = waits.clone();
            host.spawn_in(
                Class::Raft,
                Box::pin(async move {
                    loop {
                        let before = slices.get();
                        own_host.sleep(Duration::from_micros(50)).await;
                        own.borrow_mut().push(slices.get() - before);
                    }
                }),
            );
            until(&*host, || waits.borrow().iter().sum::<u64>() > 2000).await;
            // Until they have run, the busy tasks pass for brief ones, and three fit in a turn.
            assert!(
                waits.borrow().iter().all(|slices| *slices <= 8),
                "{waits:?}"
            );
        });
    }
}

#[test]
fn requests_that_are_ready_together_run_in_order_and_before_the_raft_task_that_they_wake() {
    run(async |host| {
        let order = Rc::new(RefCell::new(Vec::new()));
        let note = |name: &'static str| {
            let order = order.clone();
            Box::pin(async move { order.borrow_mut().push(name) })
        };
        host.spawn_in(Class::Background, note("background"));
        host.spawn(note("first"));
        host.spawn(note("second"));
        host.spawn_in(Class::Raft, note("raft"));
        until(&*host, || order.borrow().len() == 4).await;
        let mut order = order.take();
        assert_eq!(order[..2], ["raft", "first"]);
        order.retain(|name| *name != "background");
        assert_eq!(order, ["raft", "first", "second"]);
    });
}

#[test]
fn no_class_starves_another() {
    run(async |host| {
        let counts = Rc::new([const { Cell::new(0) }; 3]);
        for (at, class) in [Class::Raft, Class::Request, Class::Background]
            .into_iter()
            .enumerate()
        {
            let counts = counts.clone();
            host.spawn_in(
                class,
                Box::pin(async move {
                    loop {
                        counts[at].update(|count| count + 1);
                        yield_now().await;
                    }
                }),
            );
        }
        until(&*host, || counts.iter().all(|count| count.get() > 100)).await;
        assert!(activity().busy > Duration::ZERO);
    });
}

#[test]
fn another_thread_wakes_a_task_and_the_rest_are_dropped_at_the_end() {
    let held = Rc::new(Cell::new(0));
    run(async |host| {
        let ((sender, receiver), own) = (async_channel::bounded(1), held.clone());
        host.spawn(Box::pin(async move {
            own.set(1);
            own.set(receiver.recv().await.unwrap());
            pending().await
        }));
        until(&*host, || held.get() == 1).await;
        std::thread::spawn(move || sender.send_blocking(2));
        until(&*host, || held.get() == 2).await;
    });
    assert_eq!(Rc::strong_count(&held), 1);
}

/// Runs `task` as one of the scheduler's, which has no timer to make up for a lost wake-up.
async fn as_task(host: &dyn Host, task: impl Future<Output = ()> + 'static) {
    let done = Rc::new(Signal::default());
    let own = done.clone();
    host.spawn(Box::pin(async move {
        task.await;
        own.raise();
    }));
    done.wait().await;
}

#[test]
fn two_executors_lose_no_message_and_no_wake_up_whether_they_poll_or_sleep() {
    const ROUNDS: u32 = 1000;
    let times = [0, 5].map(|micros| Spin::For(Duration::from_micros(micros)));
    for spin in times.into_iter().chain([Spin::Auto]) {
        let ((mut ask, mut asked), (mut answer, mut answered)) =
            (channel::bounded(1), channel::bounded(1));
        let echo = async move {
            while let Some(number) = asked.recv().await {
                answer.send(number).await.unwrap();
            }
        };
        let other = std::thread::spawn(move || {
            set_spin(spin);
            run(async |host| as_task(&*host, echo).await);
        });
        let check = async move {
            for round in 0..ROUNDS {
                // Three fill both channels.
                let numbers = round..=round + round % 3;
                for number in numbers.clone() {
                    ask.send(number).await.unwrap();
                }
                for number in numbers {
                    assert_eq!(answered.recv().await, Some(number));
                }
            }
            drop(ask);
            assert_eq!(answered.recv().await, None);
        };
        set_spin(spin);
        run(async |host| as_task(&*host, check).await);
        other.join().unwrap();
    }
}

#[test]
fn a_shard_that_only_timers_wake_can_sleep_more_often_than_glommio_can_count_wakers() {
    run(async |host| {
        let own = host.clone();
        let sleep_often = async move {
            while activity().sleeps <= i16::MAX as u64 / 2 {
                own.sleep(Duration::from_micros(200)).await;
            }
        };
        as_task(&*host, sleep_often).await;
        let (sender, receiver) = async_channel::bounded(1);
        // And it can still be woken.
        std::thread::spawn(move || sender.send_blocking(7));
        as_task(
            &*host,
            async move { assert_eq!(receiver.recv().await, Ok(7)) },
        )
        .await;
    });
}

#[test]
fn files_are_opened_and_renamed_while_the_shard_never_sleeps() {
    run(async |host| {
        let (dir, disk) = (tempfile::tempdir().unwrap(), UringDisk::new().unwrap());
        host.spawn(Box::pin(async {
            loop {
                yield_now().await;
            }
        }));
        let work = async move {
            let [from, to] = ["from", "to"].map(|name| dir.path().join(name));
            let file = disk.create(&from, Access::Write).await.unwrap();
            file.sync().await.unwrap();
            disk.rename(&from, &to).await.unwrap();
            assert_eq!(disk.list(dir.path()).await.unwrap(), ["to"]);
        };
        as_task(&*host, work).await;
        assert_eq!(activity().sleeps, 0);
    });
}

#[test]
fn a_task_falls_as_it_runs_and_rises_as_it_waits() {
    let (mut load, mut seen) = (Load::default(), Vec::new());
    for _ in 0..1000 {
        seen.push(load.queue(Class::Request));
        load.add(Duration::from_micros(100));
    }
    for _ in 0..25 {
        load.add(Duration::from_micros(20));
        load.note_wait();
        seen.push(load.queue(Class::Request));
    }
    seen.dedup();
    use Queue::{Brief, Long, Medium, Short};
    assert_eq!(seen, [Brief, Short, Medium, Long, Medium, Short, Brief]);
}

#[test]
fn shorter_work_gets_more_slices_and_each_queue_gets_some() {
    let queues = [Queue::Short, Queue::Medium, Queue::Long, Queue::Background];
    let mut ready = Ready::default();
    assert_eq!(ready.rotate(), None);
    ready.push(Class::Background, Load::default(), 0);
    for runs in [1, 10, 100] {
        let mut load = Load::default();
        (0..runs).for_each(|_| load.add(Duration::from_micros(250)));
        ready.push(Class::Request, load, 0);
    }
    let slices = Vec::from_iter((0..8).filter_map(|_| ready.rotate()));
    let count = |queue| slices.iter().filter(|it| **it == queue).count();
    assert_eq!(queues.map(count), [4, 2, 1, 1]);
}

#[test]
fn a_steady_task_passes_a_crowd_that_seldom_runs() {
    let (mut ready, mut seldom, mut steady) = (Ready::default(), Load::default(), Load::default());
    seldom.note_interval(Duration::from_secs(1));
    (0..100).for_each(|_| steady.note_interval(Duration::from_millis(4)));
    (1..1000).for_each(|task| ready.push(Class::Request, seldom, task));
    ready.push(Class::Request, steady, 0);
    let order = Vec::from_iter(std::iter::from_fn(|| ready.pop(Queue::Brief)));
    assert!(order[..2].contains(&0) && order.len() == 1000 && order[2..].is_sorted());
}
