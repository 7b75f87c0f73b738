//! A cluster that meets no fault, for scenarios that bring their own clients.

use std::rc::Rc;

use millrace_broker::Shard;
use millrace_runtime::sim::Process;

pub use super::faults::DISK_LATENCY;
use super::machine::Machine;
use crate::tally::Tally;
use crate::world::World;

/// `live` gets the shards of each of three settled nodes, and a process for its clients.
pub fn run(seed: u64, live: impl AsyncFnOnce(Rc<World>, Vec<Vec<Rc<Shard>>>, Process)) -> Tally {
    super::run_with(seed, None, async |cluster, clients| {
        cluster.member_count.set(3);
        for machine in cluster.members() {
            machine.disk.set_latency(DISK_LATENCY);
            machine.configure(3);
        }
        cluster.heal();
        cluster.settle().await;
        // Most requests are passed on only once the nodes have agreed on the newest protocol.
        let agreed = async || {
            let mut shards = cluster.members().iter().flat_map(Machine::shards);
            let is_agreed =
                shards.all(|it| it.catalog().cluster().protocol() == millrace_shards::PROTOCOL_MAX);
            is_agreed.then_some(()).ok_or("a node lags".to_owned())
        };
        cluster.eventually("raising the protocol", agreed).await;
        let nodes = cluster.members().iter().map(Machine::shards).collect();
        live(cluster.world.clone(), nodes, clients).await;
    })
}
