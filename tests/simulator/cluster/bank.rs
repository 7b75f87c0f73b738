//! The bank on a cluster, under all of its faults.

use std::rc::Rc;

use millrace_broker::api::Routing;
use millrace_runtime::Host;
use millrace_runtime::sim::Process;
use millrace_state::Error;

use super::Cluster;
use crate::bank::{self, Bank, TELLERS, Venue};
use crate::client::Client;

impl Venue for Cluster {
    async fn call<T: Send + 'static>(
        &self,
        routing: Routing,
        work: impl AsyncFnOnce(Client) -> Result<T, Error> + 'static,
    ) -> Result<T, Error> {
        self.as_client(routing, work).await
    }
}

impl Cluster {
    pub(super) async fn live_as_bank(self: Rc<Self>, clients: Process) {
        let world = &self.world;
        self.form().await;
        let mut topics = Vec::new();
        for (name, change) in bank::topics() {
            topics.push(self.define_topic(name, change).await);
        }
        let bank = Bank::open(world, topics.try_into().expect("there are two"));
        for number in 0..=TELLERS {
            let (bank, own) = (bank.clone(), self.clone());
            clients.spawn(Box::pin(async move {
                match number {
                    TELLERS => bank.run_reader(&*own, u64::MAX).await,
                    _ => bank.run_teller(&*own, number, u64::MAX).await,
                }
            }));
        }
        self.wires.fault_rarity.set(world.pick(&[0, 300, 50, 15]));
        for _ in 0..world.number(3..9) {
            world.sleep_ms(0..world.pick(&[50, 700, 1500])).await;
            self.strike().await;
        }
        world.sleep_ms(0..700).await;
        clients.kill();
        self.wires.fault_rarity.set(0);
        self.heal();
        self.settle().await;
        // A request that was still on its way may begin a transaction, or end one.
        world.sleep_ms(4000..5000).await;
        let audit = async || {
            let shards = self
                .serving()
                .into_iter()
                .flat_map(|(machine, _)| machine.shards());
            for lane in shards.flat_map(|shard| shard.lanes()) {
                if let Some((_, open)) = lane.state().participants().iter().next() {
                    return Err(format!("a transaction hangs on lane {}: {open:?}", lane.id));
                }
            }
            bank.audit(&*self).await
        };
        self.eventually("the audit", audit).await;
        self.eventually("agreeing", async || self.compare_replicas().await)
            .await;
    }
}
