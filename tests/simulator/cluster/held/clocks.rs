//! Held records under a wall clock that is wrong.

use std::future::pending;
use std::rc::Rc;
use std::time::Duration;

use millrace_shards::NewHalf;
use millrace_state::Placement;
use millrace_wire::batch::BatchBuilder;

use super::DAY_MS;
use crate::cluster::clients::define;
use crate::cluster::{Cluster, faults, run_with};

impl Cluster {
    async fn create_partition(&self) -> Placement {
        let create = async || {
            let plan = self.on_any_node(|shard| async move {
                shard.change_topic("held", define(1, &[])).await
            });
            plan.await.map_err(|error| error.to_string())
        };
        self.eventually("creating a topic", create)
            .await
            .topic
            .partitions[0]
    }
}

#[test]
fn half_messages_are_checked_on_time_after_a_clock_that_was_ahead_is_put_right() {
    run_with(0, None, async |cluster: Rc<Cluster>, _| {
        let machine = &cluster.machines[0];
        machine.disk.set_latency(faults::DISK_LATENCY);
        cluster.member_count.set(1);
        machine.boot();
        cluster.create_topics().await;
        let place = cluster.create_partition().await;
        for (id, by_ms) in [(1, DAY_MS), (2, -DAY_MS)] {
            machine.life().unwrap().host.process.jump_wall_ms(by_ms);
            let mut batch = BatchBuilder::new();
            batch.push(1, None, Some(b"half"), &[]);
            let new = NewHalf {
                id,
                group: "g".into(),
                first_check_ms: 20,
                check_interval_ms: 20,
                copies_min: 1,
                batch: batch.finish(),
            };
            let prepare =
                cluster.on_any_node(|shard| async move { shard.prepare_half(place, new).await });
            prepare.await.unwrap();
        }
        for checks in 1..=2 {
            cluster.world.sleep_ms(50..51).await;
            let poll = cluster.on_any_node(|shard| async move {
                shard
                    .take_checks("g".into(), Duration::ZERO, pending())
                    .await
            });
            let due = poll.await.unwrap().into_iter();
            let due = Vec::from_iter(due.map(|(listed, _)| (listed.id.1, listed.half.checks)));
            assert_eq!(due, [(2, checks)]);
        }
    });
}
