//! Writers on all the shards of one node, who share the quota of a user or of a topic.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use millrace_broker::api::Acks;
use millrace_runtime::join_all;
use millrace_state::access::Quotas;
use millrace_state::{Error, Placement};

use super::connection::{ADMIN, Broker, served};
use super::records::plain_message;
use crate::client::Client;

const BYTES_PER_SECOND: u64 = 4000;
const BATCH_BYTES_MAX: u64 = 500;
const WRITERS: u64 = 3;
const BURST: Duration = Duration::from_secs(1);
const DEBT_MAX: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug)]
pub enum Payer {
    User,
    Topic,
}

pub struct Quota {
    broker: Rc<Broker>,
    payer: Payer,
    user: &'static str,
    /// Each node has the whole quota.
    node: usize,
    partitions: Vec<Placement>,
    /// Otherwise the writers avoid each pause by opening a new connection.
    honours_pauses: bool,
    start: Duration,
    accepted_bytes: Cell<u64>,
}

impl Quota {
    pub async fn run(broker: Rc<Broker>, payer: Payer) {
        let (user, topic) = match payer {
            Payer::User => {
                let quotas = Quotas {
                    write: Some(BYTES_PER_SECOND),
                    read: None,
                };
                broker.add_user("metered", quotas).await;
                ("metered", broker.add_topic("unlimited", 3, &[]).await)
            }
            Payer::Topic => {
                let rate = BYTES_PER_SECOND.to_string();
                (
                    ADMIN,
                    broker
                        .add_topic("limited", 3, &[("write_quota", &rate)])
                        .await,
                )
            }
        };
        let quota = Self {
            payer,
            user,
            node: broker.any_node(),
            partitions: topic.partitions.clone(),
            honours_pauses: !broker.world.one_in(3),
            start: broker.world.now(),
            accepted_bytes: Cell::new(0),
            broker,
        };
        join_all((0..WRITERS).map(|_| quota.run_writer())).await;
        let (accepted, due) = (quota.accepted_bytes.get(), quota.bytes_due(Duration::ZERO));
        ensure!(
            accepted > due / 2,
            "a {payer:?} quota let through {accepted} of {due} bytes"
        );
    }

    fn bytes_due(&self, ahead: Duration) -> u64 {
        let time = self.broker.world.now() - self.start + ahead;
        time.as_millis() as u64 * BYTES_PER_SECOND / 1000
    }

    async fn run_writer(&self) {
        let (broker, world) = (&self.broker, &self.broker.world);
        while !broker.is_ending.get() {
            let client = broker.connect_to(self.node, self.user);
            for _ in 0..if self.honours_pauses { 5 } else { 1 } {
                let written = broker
                    .attempt(&client, "hang-ups: publishes", self.write(&client))
                    .await;
                if let Some(until) = client
                    .control
                    .take_pause()
                    .map(|pause| pause.until)
                    .filter(|_| self.honours_pauses)
                {
                    world.count("quotas: pauses", 1);
                    client.control.pause_until(until).await;
                }
                if written.is_err() {
                    break;
                }
            }
            world.sleep_ms(..40).await;
        }
    }

    async fn write(&self, client: &Client) {
        let world = &self.broker.world;
        let message = plain_message(world.number(200..BATCH_BYTES_MAX - 100));
        let bytes = message.bytes.len() as u64;
        let target = served("a look-up", client.target(world.pick(&self.partitions)));
        let written = client.start_publish(target, message, Acks::All).await;
        match written.await {
            Err(Error::OverQuota) if !self.honours_pauses => {
                world.count("quotas: refusals", 1);
                return world.sleep_ms(100..200).await;
            }
            result => served("a publish within its quota", result),
        };
        self.accepted_bytes.update(|sum| sum + bytes);
        // A shard hears what the others have spent only after a write of its own.
        let unheard = (2 * WRITERS + self.broker.nodes[self.node].len() as u64) * BATCH_BYTES_MAX;
        let debt = if self.honours_pauses {
            Duration::ZERO
        } else {
            DEBT_MAX
        };
        let (accepted, allowed) = (
            self.accepted_bytes.get(),
            self.bytes_due(BURST + debt) + unheard,
        );
        ensure!(
            accepted <= allowed,
            "a {:?} quota let through {accepted} bytes, of {allowed}",
            self.payer
        );
    }
}
