//! What one seed does: several lives of a node under faults, then a life without any that must
//! show everything in place, and in some seeds a last one on a damaged file.

use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use millrace_runtime::Host;
use millrace_runtime::sim::{Halt, Sim};
use millrace_shards::Options;
use millrace_state::Placement;
use millrace_state::settings::Durability;
use millrace_state::topics::{Expect, TopicChange};

use crate::node::{self, Node, spawn};
use crate::planted::Planted;
use crate::tally::Tally;
use crate::world::World;
use crate::{admin, committer, faults, producer, reader};

/// In virtual time. Nothing here takes half as long unless it hangs.
const PATIENCE: Duration = Duration::from_secs(600);
/// How long a node may take to accept records again once it has space.
const RESUME_MAX: Duration = Duration::from_secs(60);
const CLIENTS_MAX: u8 = 4;

pub fn run(seed: u64, planted: Option<Planted>) -> Tally {
    let sim = Sim::new(seed);
    let world = Rc::new(World::new(&sim, planted));
    world.disk.set_copy_on_write(seed % 4 == 3);
    world.disk.set_short_transfers(seed % 5 == 4);
    node::format(&world, &world.disk);
    for _ in 0..world.number(1..=4) {
        let node = start_under_faults(&world);
        live_under_faults(&node);
    }

    faults::free_disk(&world);
    let node = start(&world, roomy_options(&world))
        .unwrap_or_else(|reason| violation!("it refused to start: {reason}"));
    finish(&node, async {
        audit(&node).await;
        check_writes_resume(&node).await;
    });
    if world.one_in(2) {
        live_with_damage(&sim, node);
    } else {
        drop(node);
    }
    world.tally.borrow_mut().add_disk(world.disk.counters());
    world.disk.kill();
    world.tally.take()
}

pub fn roomy_options(world: &World) -> Options {
    Options {
        store_bytes_max: None,
        ..node::random_options(world)
    }
}

/// Runs `work` on the node. `None` if the node crashed first.
pub fn attempt<T>(node: &Node, work: impl Future<Output = T>) -> Option<T> {
    match node.process.run_within(PATIENCE, work) {
        Ok(value) => Some(value),
        Err(Halt::Killed) => None,
        Err(halt) => violation!("a request was never answered: {halt}"),
    }
}

pub fn finish<T>(node: &Node, work: impl Future<Output = T>) -> T {
    attempt(node, work).expect("no crash is due")
}

pub fn start(world: &Rc<World>, options: Options) -> Result<Rc<Node>, String> {
    tracing::debug!(?options, "starting");
    world.forget_faults_of_the_last_life();
    world
        .was_cramped
        .set(world.was_cramped.get() || options.store_bytes_max.is_some());
    // A full lane's segments follow `segment_bytes` only below the least that can be configured.
    let has_outgrown_reserves =
        world.is_cramped.get() && options.segment_bytes > world.segment_bytes_min.get();
    (world.segment_bytes_min).update(|bytes| bytes.min(options.segment_bytes));
    faults::choose_latency(world);
    let process = world.disk.boot();
    let mut starting = pin!(Node::start(world, &process, options));
    let mut started = process.run_within(RESUME_MAX, &mut starting);
    if matches!(started, Err(Halt::TimedOut))
        && (world.lacks_reserves.get() || has_outgrown_reserves)
    {
        // A start writes a little, and here nothing is left for that.
        world.count("node: starts that waited for space", 1);
        faults::free_disk(world);
        started = process.run_within(RESUME_MAX, &mut starting);
    }
    let node = started.unwrap_or_else(|halt| Err(halt.to_string()))?;
    world.count("node: starts", 1);
    node.settle_topics(None);
    Ok(node)
}

/// Tries until a start succeeds. Only a fault of that very attempt may stop one.
pub fn start_under_faults(world: &Rc<World>) -> Rc<Node> {
    loop {
        let disk = &world.disk;
        let crashes = || disk.counters().power_losses + disk.counters().kills;
        let crashes_before = crashes();
        match world.number(..10) {
            0..3 => disk.crash_after(
                world.number(..world.pick(&[40, 150])),
                faults::any_crash(world),
            ),
            3 => faults::arm_io_errors(world, 100),
            _ => {}
        }
        let options = node::random_options(world);
        let (cores, founded) = (
            options.cores.len() as u32,
            node::identity(world).map_or(0, |store| store.lanes),
        );
        world.cores_max.set(world.cores_max.get().max(cores));
        let started = start(world, options);
        disk.cancel_crash();
        disk.stop_failing();
        let reason = match started {
            Ok(node) => return node,
            Err(reason) => reason,
        };
        tracing::debug!(reason, "the start failed");
        if crashes() > crashes_before {
            world.count("crash: during a start", 1);
            continue;
        }
        // An earlier start may have planned more lanes, and crashed before it made them.
        let adds_lanes = world.cores_max.get() > founded;
        if world.met_io_error() && !reason.contains("is damaged") {
            world.count("node: starts stopped by an I/O error", 1);
        } else if adds_lanes && world.is_cramped.get() && reason.contains("No space left") {
            world.count("node: no space for more lanes", 1);
            faults::free_disk(world);
        } else if disk.is_copy_on_write()
            && world.is_cramped.get()
            && reason.contains("No space left")
        {
            world.count("node: no space for a start's own writes", 1);
            faults::free_disk(world);
        } else {
            violation!("it refused to start: {reason}");
        }
        disk.crash(faults::any_crash(world));
    }
}

fn live_under_faults(node: &Rc<Node>) {
    let (world, disk) = (&node.world, &node.world.disk);
    let mut crash = "crash: with nothing in flight";
    match world.number(..10) {
        0..6 => crash = faults::aim_crash(world),
        6..8 => {
            disk.crash_after(world.number(..400), faults::any_crash(world));
            crash = "crash: at a random operation";
        }
        _ => {}
    }
    if world.one_in(6) {
        faults::arm_io_errors(world, 400);
    }
    faults::start_weather(world, &node.process);

    let stopped_cleanly = attempt(node, async {
        if !world.one_in(4) {
            audit(node).await;
        }
        run_clients(node).await;
        if world.was_cramped.get() && world.one_in(2) {
            disk.stop_failing();
            check_space_returns(node).await;
        }
        world.one_in(2) && stop(node).await
    });
    if stopped_cleanly.is_some() {
        disk.crash(faults::any_crash(world));
        crash = "crash: after the last request";
    } else if world.one_in(4) {
        disk.power_loss();
    }
    world.count(
        if stopped_cleanly == Some(true) {
            "node: clean stops"
        } else {
            crash
        },
        1,
    );
    disk.stop_failing();
    world
        .topics
        .borrow_mut()
        .node_stopped(stopped_cleanly == Some(true));
}

async fn audit(node: &Node) {
    reader::audit(node).await;
    for client in 0..CLIENTS_MAX {
        committer::read_commits(node, client).await;
    }
}

/// Whether the node says that it stopped with everything on disk.
async fn stop(node: &Node) -> bool {
    tracing::debug!("stopping");
    let closed = node.close().await;
    closed
        .inspect_err(|error| node.world.excuse(crate::world::SHUTDOWN, error))
        .is_ok()
}

/// Mostly a live partition, and now and then one that has been deleted.
fn any_place(world: &World) -> Option<Placement> {
    let topics = world.topics.borrow();
    let places = if world.one_in(30) {
        topics.all_places()
    } else {
        topics.live_places()
    };
    (!places.is_empty()).then(|| world.pick(&places))
}

async fn run_clients(node: &Rc<Node>) {
    let world = &node.world;
    if world.topics.borrow().names().is_empty() {
        admin::change_any_topic(node).await;
    }
    let steps = world.pick(&[3, 10, 20, 40]);
    let client = |number| spawn(&node.process, run_client(node.clone(), number, steps));
    for client in (0..world.number(1..=CLIENTS_MAX.into()) as u8)
        .map(client)
        .collect::<Vec<_>>()
    {
        client.await.expect("the task lives as long as this one");
    }
}

async fn run_client(node: Rc<Node>, client: u8, steps: u32) {
    let world = &node.world;
    for _ in 0..steps {
        match (any_place(world), world.number(..24)) {
            (None, _) | (_, 0) => admin::change_any_topic(&node).await,
            (Some(place), 1..6) => {
                let places: Vec<_> = [place].into_iter().chain(any_place(world)).collect();
                reader::read_anywhere(&node, &places).await;
            }
            (Some(place), 6..11) => producer::publish_idempotently(&node, place, client).await,
            (_, 20..23) => committer::commit(&node, client).await,
            (_, 23) => committer::read_commits(&node, client).await,
            (Some(place), _) => {
                let durabilities = [
                    Durability::Accepted,
                    Durability::Persisted,
                    Durability::Replicated,
                ];
                producer::publish(&node, place, world.pick(&durabilities)).await;
            }
        }
        world.pause().await;
    }
}

/// A node that was only short of space resumes by itself. Under `store.max_size` that takes
/// deleting the topics.
async fn check_space_returns(node: &Node) {
    let world = &node.world;
    if world.met_io_error() || world.topics.borrow().has_doubt() || !node.fits_its_size_limit() {
        return;
    }
    while world.is_cramped.get() {
        world.sleep_ms(500..1000).await;
    }
    if node.options.store_bytes_max.is_some() {
        let names = world.topics.borrow().names();
        for name in names {
            admin::change_topic(node, &name, TopicChange::Delete).await;
        }
    }
    check_writes_resume(node).await;
    world.count("node: resumed after a lack of space", 1);
}

async fn check_writes_resume(node: &Node) {
    let world = &node.world;
    if world.topics.borrow().names().is_empty() {
        admin::change_topic(node, "a", admin::define(world, Expect::Absent, 3)).await;
    }
    let (places, mut began) = (world.topics.borrow().live_places(), node.process.now());
    for place in places {
        while !producer::publish(node, place, Durability::Replicated).await {
            // An operation that began before the faults stopped can still fail, and stop the log.
            if world.met_io_error() {
                return;
            }
            if world.is_cramped.get() {
                began = node.process.now();
            }
            ensure!(
                node.process.now() < began + RESUME_MAX,
                "lane {} does not take records again",
                place.lane
            );
            world.sleep_ms(300..1000).await;
        }
    }
}

/// Damage must be refused or reported, or be harmless. It comes only once the lanes have been idle
/// long enough to vouch for their last flush: before that, it is a torn tail by design.
fn live_with_damage(sim: &Sim, node: Rc<Node>) {
    let world = &node.world.clone();
    sim.run_for(Duration::from_secs(1));
    let is_running = world.one_in(3);
    if is_running {
        faults::damage_a_file(world, false);
        finish(&node, async {
            audit(&node).await;
            run_clients(&node).await;
            world.sleep_ms(1000..2000).await;
        });
    }
    let cleanly = world.one_in(2) && finish(&node, stop(&node));
    world.disk.power_loss();
    world.topics.borrow_mut().node_stopped(cleanly);
    drop(node);
    if !is_running {
        faults::damage_a_file(world, cleanly);
    }
    let unreadable = || world.tally.borrow().count("refused: data unreadable");
    let unreadable_before = unreadable();
    match start(world, roomy_options(world)) {
        Ok(node) => {
            finish(&node, async {
                audit(&node).await;
                run_clients(&node).await;
                world.sleep_ms(1000..2000).await;
                audit(&node).await;
            });
            let event = if unreadable() > unreadable_before {
                "damage: reported to readers"
            } else {
                "damage: harmless or mended"
            };
            world.count(event, world.is_damaged.get().into());
        }
        Err(reason) => {
            let names_damage = reason.contains("damaged") || reason.contains("store format");
            ensure!(
                world.is_damaged.get() && names_damage,
                "it refused to start: {reason}"
            );
            world.count("damage: start refused", 1);
        }
    }
}
