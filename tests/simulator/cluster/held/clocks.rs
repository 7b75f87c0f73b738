//! Held records under a wall clock that is wrong.

use std::rc::Rc;
use std::time::Duration;

use millrace_model::batch::BatchBuilder;
use millrace_model::timer::DELIVER_AT_HEADER;
use millrace_runtime::Host;
use millrace_state::producers::Producer;
use millrace_state::{Error, Placement};

use super::DAY_MS;
use crate::client::{Half, Message};
use crate::cluster::clients::define;
use crate::cluster::{Cluster, faults, run_with};

impl Cluster {
    async fn schedule_at(&self, place: Placement, due_ms: i64) -> Result<(), Error> {
        let (mut builder, due) = (BatchBuilder::new(), due_ms.to_string());
        let header = (DELIVER_AT_HEADER.as_bytes(), Some(due.as_bytes()));
        builder.push(1, None, Some(b"timer"), &[header]);
        let message = Message {
            is_scheduled: true,
            ..Message::new(builder.finish(), Producer::Anonymous)
        };
        self.publish(place, message).await.map(drop)
    }

    fn fired_count(&self, place: Placement) -> u64 {
        let lanes = self.replicas(place).into_iter();
        let ends =
            lanes.filter_map(|lane| Some(lane.state().partitions().get(place.id).ok()?.extent.end));
        ends.max().unwrap().0
    }

    async fn create_partition(&self) -> Placement {
        self.define_topic("held", define(1, &[])).await.partitions[0]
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
            let half = Half {
                id,
                group: "g",
                first_check_ms: 20,
                check_interval_ms: 20,
                bytes: batch.finish(),
            };
            let prepare =
                cluster.as_any_client(async move |client| client.prepare(place, half).await);
            prepare.await.unwrap();
        }
        for checks in 1..=2 {
            cluster.world.sleep_ms(50..51).await;
            let due = cluster.poll_checks("g", Duration::ZERO).await.unwrap();
            let due = Vec::from_iter(due.iter().map(|(half, _)| (half.handle.id, half.checks)));
            assert_eq!(due, [(1, checks), (2, checks)]);
        }
    });
}

#[test]
fn a_leader_whose_clock_steps_ahead_of_the_others_takes_timers_and_fires_none_early() {
    run_with(0, None, async |cluster: Rc<Cluster>, _| {
        cluster.form().await;
        let (place, world) = (cluster.create_partition().await, &cluster.world);
        let due_ms = cluster.process.wall_ms() + DAY_MS;
        world.sleep_ms(3000..3001).await;
        cluster.schedule_at(place, due_ms).await.unwrap();
        let lives = Vec::from_iter(
            cluster
                .members()
                .iter()
                .filter_map(|machine| machine.life()),
        );
        for life in &lives {
            let by_ms = due_ms - 3000 - life.host.wall_ms();
            life.host.process.jump_wall_ms(by_ms);
            world.sleep_ms(5000..5001).await;
            cluster.schedule_at(place, due_ms + DAY_MS).await.unwrap();
            life.host.process.jump_wall_ms(-by_ms);
            world.sleep_ms(2000..2001).await;
        }
        assert_eq!(cluster.fired_count(place), 0);

        cluster.process.skip(Duration::from_millis(DAY_MS as u64));
        world.sleep_ms(5000..5001).await;
        assert_eq!(cluster.fired_count(place), 1);
    });
}

#[test]
fn a_leader_that_began_with_a_clock_far_ahead_of_the_others_takes_no_timers() {
    let mut refusals = 0;
    for wrong in 0..3 {
        run_with(0, None, async |cluster: Rc<Cluster>, _| {
            cluster.machines[wrong]
                .process()
                .process
                .jump_wall_ms(DAY_MS);
            cluster.form().await;
            let place = cluster.create_partition().await;
            let due_ms = cluster.process.wall_ms() + DAY_MS / 2;
            let scheduled = cluster.schedule_at(place, due_ms).await;
            refusals += u32::from(scheduled == Err(Error::NotReady));
            cluster.world.sleep_ms(2000..2001).await;
            assert_eq!(cluster.fired_count(place), 0);
        });
    }
    assert!(refusals > 0);
}
