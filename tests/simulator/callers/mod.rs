//! Callers with rights, quotas and groups, who hang up at any moment.
//!
//! No disk, node or link fails here, so a request may fail only for a reason that the model knows.

mod connection;
mod events;
mod groups;
mod quotas;
mod records;
mod requests;
mod rights;
mod transactions;

use std::rc::Rc;
use std::time::Duration;

use millrace_broker::Shard;
use millrace_runtime::sim::{Process, Sim};
use millrace_shards::Options;

use crate::node::{self, spawn};
use crate::tally::Tally;
use crate::world::World;
use crate::{cluster, scenario};
use connection::Broker;
pub use events::EVENTS;
use groups::Group;
use quotas::{Payer, Quota};
use records::Ledger;
use rights::Rights;

/// Longer than a transaction's timeout, and far shorter than an abandoned wait.
const RELEASE_MAX: Duration = Duration::from_secs(5);

pub fn run(seed: u64, is_single: bool) -> Tally {
    if !is_single {
        return cluster::healthy::run(seed, live);
    }
    let sim = Sim::new(seed);
    let world = Rc::new(World::new(&sim, None));
    node::format(&world, &world.disk);
    let options = Options {
        cores: (0..world.pick(&[2, 3, 4])).collect(),
        ..node::small_options(&world)
    };
    let node = scenario::start(&world, options)
        .unwrap_or_else(|reason| violation!("it refused to start: {reason}"));
    world.disk.set_latency(cluster::healthy::DISK_LATENCY);
    sim.block_on(live(
        world.clone(),
        vec![node.shards.clone()],
        sim.process(),
    ));
    drop(node);
    world.disk.kill();
    world.tally.take()
}

async fn live(world: Rc<World>, nodes: Vec<Vec<Rc<Shard>>>, process: Process) {
    let broker = Broker::start(world, nodes).await;
    let ledger = Rc::new(Ledger::default());
    let rights = Rights::create(&broker, &ledger).await;
    let groups = Group::create_both(&broker).await;
    let mut clients = vec![
        spawn(&process, rights.clone().run_administrator()),
        spawn(&process, requests::run_client(broker.clone())),
        spawn(
            &process,
            transactions::run_producer(broker.clone(), ledger.clone()),
        ),
    ];
    for user in rights::USERS {
        clients.extend((0..2).map(|_| spawn(&process, rights.clone().run_user(user))));
    }
    for group in &groups {
        clients.extend((0..3).map(|_| spawn(&process, group.clone().run_member())));
    }
    for payer in [Payer::User, Payer::Topic] {
        clients.push(spawn(&process, Quota::run(broker.clone(), payer)));
    }
    broker.world.sleep_ms(4000..7000).await;
    broker.is_ending.set(true);
    for client in clients {
        client.await.expect("the task lives as long as this one");
    }
    for group in &groups {
        group.check_empties().await;
    }
    let deadline = broker.world.now() + RELEASE_MAX;
    while let Some(leak) = find_leak(&broker) {
        ensure!(
            broker.world.now() < deadline,
            "every client has gone, and {leak}"
        );
        broker.world.sleep_ms(20..60).await;
    }
    ledger.verify(&broker).await;
    process.kill();
}

fn find_leak(broker: &Broker) -> Option<String> {
    let gauges = [
        "reply_bytes",
        "queue_waiters",
        "transactions_unfinished",
        "transactions_joined",
    ];
    let mut counts = vec![("request_bytes", broker.request_memory.used() as u64)];
    for shard in broker.nodes.iter().flatten() {
        counts.push(("parked_requests", shard.parked_requests() as u64));
        counts.push(("mesh_requests", shard.mesh_requests() as u64));
        let metrics = shard.metrics();
        let found = metrics.iter().filter(|it| gauges.contains(&it.name));
        counts.extend(found.map(|it| (it.name, it.value)));
    }
    let (name, count) = counts.into_iter().find(|(_, count)| *count > 0)?;
    Some(format!("{name} stays at {count}"))
}
