//! Timers and half messages, on a single node or a cluster, under its faults.
//!
//! Each timer fires once and never early, a batch is scheduled whole or not at all, a confirmed
//! recall holds, and a half message gets one decision.

mod clients;
mod clocks;
mod ledger;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use millrace_broker::LaneView;
use millrace_broker::api::{PollChecks, ProducerGroup, UndecidedHalf};
use millrace_model::batch::Batch;
use millrace_runtime::Host;
use millrace_runtime::sim::{Crash, Process};
use millrace_state::entry::Entry;
use millrace_state::{Error, Placement};

use super::clients::define;
use super::{Cluster, faults};
use crate::planted::Planted;
use crate::tally::Tally;
use clients::Clients;

const DAY_MS: i64 = 24 * 3_600_000;

/// By partition and offset: the furthest that any clock had got when the offset was first in use.
type Arrivals = RefCell<BTreeMap<(u64, u64), i64>>;

pub fn run(seed: u64, planted: Option<Planted>, is_single: bool) -> Tally {
    super::run_with(seed, planted, async move |cluster: Rc<Cluster>, process| {
        cluster.live_with_held(process, is_single).await;
    })
}

impl Cluster {
    async fn live_with_held(self: Rc<Self>, process: Process, is_single: bool) {
        let world = &self.world;
        if is_single {
            self.machines[0].disk.set_latency(faults::DISK_LATENCY);
            self.member_count.set(1);
            self.machines[0].boot();
            self.create_topics().await;
        } else {
            self.form().await;
        }
        let topic = self
            .define_topic("held", define(2, &[("delayed_delivery", "true")]))
            .await;
        let clients = Clients::new(self.clone(), topic.partitions.clone());
        clients.spawn(&process);
        let arrivals = Rc::new(Arrivals::default());
        let watch = (self.clone()).watch_arrivals(topic.partitions.clone(), arrivals.clone());
        self.process.spawn(Box::pin(watch));
        // Its records expire, so that the cleaner has to move the held ones.
        process.spawn(Box::pin(self.clone().run_plain_producer()));
        self.wires.fault_rarity.set(world.pick(&[0, 300, 50]));
        for _ in 0..world.number(3..9) {
            world.sleep_ms(0..world.pick(&[50, 700, 1500])).await;
            match is_single {
                true => self.strike_single().await,
                false => self.strike().await,
            }
        }
        self.wires.fault_rarity.set(0);
        self.heal();
        world.sleep_ms(0..700).await;
        process.kill();
        // Requests that outlived their clients end within this.
        world.sleep_ms(3500..3501).await;
        match is_single {
            true => self.publish_everywhere().await,
            false => self.verify().await,
        }
        self.verify_held(&clients, &arrivals).await;
    }

    async fn poll_checks(
        &self,
        group: &str,
        deadline: Duration,
    ) -> Result<Vec<(UndecidedHalf, Bytes)>, Error> {
        let poll = PollChecks {
            group: ProducerGroup::new(group).unwrap(),
            deadline,
        };
        self.as_any_client(async move |client| Ok(client.caller.send(poll).await?.due))
            .await
    }

    /// An entry's own time is lane time, which says nothing of the wall clock.
    async fn watch_arrivals(self: Rc<Self>, places: Vec<Placement>, arrivals: Rc<Arrivals>) {
        let (mut ends, mut latest_ms) = (vec![0; places.len()], 0);
        loop {
            let lives = self.members().iter().filter_map(|machine| machine.life());
            let clocks = lives.map(|life| life.host.wall_ms());
            latest_ms = clocks.fold(latest_ms.max(self.process.wall_ms()), i64::max);
            for (place, end) in places.iter().zip(&mut ends) {
                for lane in self.replicas(*place) {
                    let partition = lane.state().partitions().get(place.id).copied();
                    for offset in *end..partition.map_or(0, |it| it.extent.end.0) {
                        (arrivals.borrow_mut()).insert((place.id.0, offset), latest_ms);
                        *end = offset + 1;
                    }
                }
            }
            self.process.sleep(Duration::from_millis(1)).await;
        }
    }

    pub(super) async fn strike_single(&self) {
        let (world, machine) = (&self.world, &self.machines[0]);
        let crash = world.pick(&[Crash::Kill, Crash::PowerLoss]);
        match world.number(..10) {
            0..2 => machine.crash(crash),
            2..7 => machine.disk.crash_after(world.number(..30), crash),
            7 => machine.stop().await,
            8 => {
                machine.disk.fail_after(world.number(..20));
                self.has_io_errors.set(true);
            }
            _ => {
                let by_ms = world.pick(&[-DAY_MS, -5000, 5000, 3_600_000]);
                (machine.life()).inspect(|life| life.host.process.jump_wall_ms(by_ms));
                world.count("fault: clock jumped", 1);
            }
        }
        world.sleep_ms(100..world.pick(&[200, 2000])).await;
        self.heal();
    }

    pub(super) fn replicas(&self, place: Placement) -> Vec<LaneView> {
        let machines = self.serving().into_iter();
        let lanes = machines
            .flat_map(|(machine, _)| machine.shards())
            .flat_map(|shard| shard.lanes());
        lanes.filter(|lane| lane.id == place.lane).collect()
    }

    /// Settles all that is still held, by commits and by letting a year pass, and reads the result.
    async fn verify_held(&self, clients: &Clients, arrivals: &Arrivals) {
        let count = |place: &Placement| {
            let lane = self
                .replicas(*place)
                .into_iter()
                .max_by_key(|lane| lane.applied())?;
            let state = lane.state();
            let pending = state
                .held()
                .timers
                .schedule(place.id)
                .map_or(0, |own| own.pending);
            Some((state.partitions().get(place.id).ok()?.extent.end, pending))
        };
        let counts = Vec::from_iter(clients.places.iter().map(count));
        self.eventually("committing the rest", async || clients.commit_rest().await)
            .await;

        self.process
            .skip(Duration::from_millis(400 * DAY_MS as u64));
        // A new leader may take that for downtime, which counts after an hour.
        for _ in 0..40 {
            self.process.sleep(Duration::from_millis(1100)).await;
            let mut lanes = clients.places.iter().flat_map(|it| self.replicas(*it));
            if !lanes.any(|lane| lane.state().held().timers.any_pending()) {
                break;
            }
            self.process.skip(Duration::from_secs(110));
        }
        for (place, count) in clients.places.iter().zip(counts) {
            let read = async || self.read_settled(*place, arrivals).await;
            let found = self.eventually("firing the rest", read).await;
            let has_true_clock = self.world.tally.borrow().count("fault: clock jumped") == 0;
            let ledger = clients.ledger.borrow();
            ledger.check(&self.world, *place, &found, has_true_clock);
            if let Some((end, pending)) = count {
                let later = found
                    .iter()
                    .filter(|one| one.offset >= end.0 && ledger.is_timer(one.number));
                let fired = later.count() as u64;
                ensure!(
                    fired == pending,
                    "{pending} timers were counted, and {fired} fired"
                );
            }
        }
    }

    /// A partition's records from one replica's disk, once it has no timers left.
    async fn read_settled(
        &self,
        place: Placement,
        arrivals: &Arrivals,
    ) -> Result<Vec<ledger::Found>, String> {
        let replicas = self.replicas(place).into_iter();
        let lane = replicas
            .max_by_key(|lane| lane.applied())
            .ok_or("no replica runs")?;
        let state = lane.state().clone();
        let schedule = state.held().timers.schedule(place.id);
        if schedule.is_some_and(|own| own.has_more()) {
            return Err(format!("timers are left: {schedule:?}"));
        }
        let end = state
            .partitions()
            .get(place.id)
            .map_err(|error| error.to_string())?
            .extent
            .end
            .0;
        if end > 0 && !arrivals.borrow().contains_key(&(place.id.0, end - 1)) {
            return Err("the last arrival is not noted yet".into());
        }
        let (mut found, mut offset) = (Vec::new(), 0);
        while offset < end {
            let entries = lane.log().read(place.id.0, offset, 1 << 20).await;
            let entries = entries.map_err(|error| error.to_string())?;
            ensure!(
                !entries.is_empty(),
                "records are lost: {place:?} has none from {offset}"
            );
            for data in &entries {
                let (_, body) = Entry::decode(data).unwrap();
                let batch = Batch::parse(body).unwrap();
                found.extend(batch.records_in(batch.body()).flatten().map(|record| {
                    ledger::Found {
                        number: ledger::number_in(record.value),
                        offset: record.offset,
                        appended_ms: arrivals.borrow()[&(place.id.0, record.offset)],
                    }
                }));
                offset = batch.next_offset();
            }
        }
        Ok(found)
    }
}
