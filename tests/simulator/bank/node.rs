//! The bank on a single node: several lives under faults, and then an audit.

use std::rc::Rc;
use std::time::Duration;

use millrace_broker::api::Routing;
use millrace_runtime::sim::Sim;
use millrace_state::Error;

use super::{Bank, TELLERS, Venue};
use crate::client::Client;
use crate::node::{self, Node, spawn};
use crate::planted::Planted;
use crate::scenario::{attempt, finish, roomy_options, start, start_under_faults};
use crate::tally::Tally;
use crate::world::World;
use crate::{admin, faults};

/// A timeout, with the clock set back by as much as goes unnoticed, and time to spare.
const HANG_MAX: Duration = Duration::from_secs(80);

impl Venue for Node {
    async fn call<T: Send + 'static>(
        &self,
        routing: Routing,
        work: impl AsyncFnOnce(Client) -> Result<T, Error> + 'static,
    ) -> Result<T, Error> {
        work(Client::connect(self.any_shard(), routing)).await
    }
}

pub fn run(seed: u64, planted: Option<Planted>) -> Tally {
    let sim = Sim::new(seed);
    let world = Rc::new(World::new(&sim, planted));
    node::format(&world, &world.disk);
    let start_soundly = || {
        start(&world, roomy_options(&world))
            .unwrap_or_else(|reason| violation!("it refused to start: {reason}"))
    };
    let first = start_soundly();
    let topics = super::topics().map(|(name, change)| {
        finish(&first, admin::change_topic(&first, name, change));
        first.any_shard().catalog().topic(name).unwrap().clone()
    });
    let bank = Bank::open(&world, topics);
    world.disk.kill();
    drop(first);
    for _ in 0..world.number(1..=5) {
        live_under_faults(&bank, &start_under_faults(&world));
    }

    faults::free_disk(&world);
    let node = start_soundly();
    finish(&node, async {
        let deadline = world.now() + HANG_MAX;
        while let Err(reason) = bank.audit(&*node).await {
            ensure!(
                world.now() < deadline,
                "the audit never succeeded: {reason}"
            );
            world.sleep_ms(100..500).await;
        }
    });
    drop(node);
    world.tally.borrow_mut().add_disk(world.disk.counters());
    world.disk.kill();
    world.tally.take()
}

fn live_under_faults(bank: &Rc<Bank>, node: &Rc<Node>) {
    let (world, disk) = (&node.world, &node.world.disk);
    match world.one_in(2) {
        true => _ = faults::aim_crash(world),
        false => disk.crash_after(world.number(..1500), faults::any_crash(world)),
    }
    if world.one_in(6) {
        faults::arm_io_errors(world, 800);
    }
    faults::start_weather(world, &node.process);
    let steps = world.pick(&[5, 15, 40]);
    let client = |number| {
        let (bank, own) = (bank.clone(), node.clone());
        spawn(&node.process, async move {
            match number {
                TELLERS => bank.run_reader(&*own, 4 * steps).await,
                _ => bank.run_teller(&*own, number, steps).await,
            }
        })
    };
    let has_survived = attempt(node, async {
        for client in Vec::from_iter((0..=TELLERS).map(client)) {
            client.await.expect("the task lives as long as this one");
        }
    });
    if has_survived.is_some() {
        disk.crash(faults::any_crash(world));
    }
    disk.cancel_crash();
    disk.stop_failing();
}
