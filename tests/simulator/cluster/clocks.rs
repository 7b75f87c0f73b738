//! Wall clocks that are wrong for under an hour: from the first start, at a step, across restarts
//! and on a new leader. The model knows the true time.
//!
//! No record, lease, transaction or timer ends early. Once the clocks are right each ends on time,
//! and real downtime counts in the end.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use millrace_broker::api::{InitTransactions, Pop, PopOptions, Routing, TransactionProtocol};
use millrace_broker::{LaneView, Shard};
use millrace_model::Offset;
use millrace_model::batch::BatchBuilder;
use millrace_model::timer::When;
use millrace_runtime::Host;
use millrace_runtime::sim::Crash;
use millrace_state::filter::Filter;
use millrace_state::producers::Producer;
use millrace_state::transactions::{Init, Phase};
use millrace_state::{Error, Placement};

use super::clients::define;
use super::machine::Machine;
use super::{Cluster, faults, run_with};
use crate::client::Message;
use crate::tally::Tally;

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_secs(60);
const HOUR: Duration = Duration::from_secs(3600);
const DAY: Duration = Duration::from_secs(24 * 3600);
const RETENTIONS: [Duration; 3] = [
    Duration::from_secs(5),
    Duration::from_secs(30 * 60),
    Duration::from_secs(7 * 24 * 3600),
];
const LEASE: Duration = Duration::from_secs(20 * 60);
const TRANSACTION_TIMEOUT: Duration = Duration::from_secs(10 * 60);
const TIMERS_MAX: u32 = 24;
/// Long stretches pass in steps of this, which are too short for a leader to take for an outage.
const STRIDE: Duration = Duration::from_secs(110);
/// An idle lane records its time once a minute, so a new leader may not know of this much.
const UNRECORDED_MAX: Duration = Duration::from_secs(65);
/// Timers take a clock that is this far on at a restart for downtime.
const RESTART_MAX: Duration = Duration::from_secs(15 * 60);
/// For the broker's periodic tasks.
const GRACE: Duration = Duration::from_secs(3);

#[derive(Clone, Debug)]
enum Thing {
    Record {
        place: Placement,
        offset: u64,
    },
    /// The only one of its partition.
    Timer(Placement),
    Transaction(String),
    Lease,
}

/// Something that is to end between two true times.
#[derive(Clone, Debug)]
struct Promise {
    thing: Thing,
    earliest: Duration,
    latest: Duration,
}

struct Run {
    cluster: Rc<Cluster>,
    /// One for each of [`RETENTIONS`].
    kept: Vec<Placement>,
    unused_timers: RefCell<Vec<Placement>>,
    promises: RefCell<Vec<Promise>>,
    /// The leaders have had a right clock for an hour, and have not changed since.
    is_confirmed: Cell<bool>,
    /// Some clock has been wrong by less than [`RESTART_MAX`].
    had_small_error: Cell<bool>,
}

pub fn run(seed: u64, is_single: bool) -> Tally {
    run_with(seed, None, async move |cluster: Rc<Cluster>, _| {
        let world = &cluster.world.clone();
        let starts_wrong = world.one_in(3);
        if starts_wrong {
            world.count("clocks: wrong at the first start", 1);
            let error_ms = any_error_ms(&cluster);
            (cluster.machines.iter()).for_each(|it| cluster.set_clock(it, error_ms));
        }
        let run = Run::start(cluster, is_single).await;
        if starts_wrong {
            run.had_small_error.set(true);
            run.live_with_wrong_clocks().await;
        } else if world.one_in(2) {
            run.confirm().await;
        }
        for _ in 0..world.number(1..4) {
            run.add_promises().await;
            run.change_clocks(any_error_ms(&run.cluster)).await;
            run.live_with_wrong_clocks().await;
        }
        run.confirm().await;
        run.count_downtime().await;
    })
}

fn any_error_ms(cluster: &Cluster) -> i64 {
    let error = [40 * SECOND, 10 * MINUTE, 3 * HOUR, 30 * DAY, 365 * DAY];
    cluster.world.pick(&error).as_millis() as i64 * cluster.world.pick(&[1, -1])
}

impl Cluster {
    fn clock_error_ms(&self, machine: &Machine) -> i64 {
        machine.process().wall_ms() - self.process.wall_ms()
    }

    fn set_clock(&self, machine: &Machine, error_ms: i64) {
        let by_ms = error_ms - self.clock_error_ms(machine);
        machine.process().process.jump_wall_ms(by_ms);
    }

    async fn insist<T: Send + 'static, F: Future<Output = Result<T, Error>> + 'static>(
        &self,
        what: &str,
        work: impl Fn(Rc<Shard>) -> F,
    ) -> T {
        let attempt = async || self.on_any_node(&work).await.map_err(|it| it.to_string());
        self.eventually(what, attempt).await
    }

    async fn create(&self, name: String, count: u32, retention: &str) -> Vec<Placement> {
        let change = define(count, &[("retention", retention)]);
        self.define_topic(&name, change).await.partitions.clone()
    }

    async fn append_one(&self, place: Placement, when: Option<When>) -> Result<u64, Error> {
        let (mut builder, header) = (BatchBuilder::new(), when.map(When::header));
        let header = (header.as_ref()).map(|(name, text)| (name.as_bytes(), Some(text.as_bytes())));
        builder.push(1, None, Some(b"value"), header.as_slice());
        let message = Message {
            is_scheduled: when.is_some(),
            ..Message::new(builder.finish(), Producer::Anonymous)
        };
        self.publish(place, message).await
    }

    fn all_lanes(&self) -> Vec<LaneView> {
        let shards = self.members().iter().flat_map(Machine::shards);
        shards.flat_map(|shard| shard.lanes()).collect()
    }
}

impl Run {
    async fn start(cluster: Rc<Cluster>, is_single: bool) -> Self {
        if is_single {
            cluster.machines[0].disk.set_latency(faults::DISK_LATENCY);
            cluster.member_count.set(1);
            cluster.heal();
        } else {
            cluster.form().await;
        }
        let mut kept = Vec::new();
        for seconds in RETENTIONS.map(|retention| retention.as_secs()) {
            let (name, retention) = (format!("kept-{seconds}"), format!("{seconds}s"));
            kept.extend(cluster.create(name, 1, &retention).await);
        }
        let timers = cluster.create("timers".into(), TIMERS_MAX, "forever").await;
        let jobs = cluster.create("jobs".into(), 1, "forever").await[0];
        let publish = async || (cluster.append_one(jobs, None).await).map_err(|it| it.to_string());
        cluster.eventually("publishing", publish).await;
        Self {
            cluster,
            kept,
            unused_timers: timers.into(),
            promises: RefCell::default(),
            is_confirmed: Cell::new(false),
            had_small_error: Cell::new(false),
        }
    }

    fn errors_ms(&self) -> impl Iterator<Item = i64> {
        let members = self.cluster.members().iter();
        members.map(|machine| self.cluster.clock_error_ms(machine))
    }

    /// Sets one clock or all, while they run or while all are stopped.
    async fn change_clocks(&self, error_ms: i64) {
        let (cluster, world) = (&self.cluster, &self.cluster.world);
        let is_small = (1..=RESTART_MAX.as_millis() as i64).contains(&error_ms.abs());
        self.had_small_error.update(|had| had || is_small);
        let machines = match error_ms != 0 && world.one_in(2) {
            true => std::slice::from_ref(cluster.any_machine()),
            false => cluster.members(),
        };
        tracing::info!(error_ms, count = machines.len(), now = ?cluster.now(), "setting clocks");
        let change = || (machines.iter()).for_each(|it| cluster.set_clock(it, error_ms));
        if world.one_in(2) {
            world.count("clocks: steps", 1);
            change();
        } else {
            world.count("clocks: changed across a restart", 1);
            let downtimes = [SECOND, MINUTE, 2 * HOUR, 10 * DAY];
            let count = if error_ms == 0 { 2 } else { 4 };
            self.restart(cluster.members(), world.pick(&downtimes[..count]), change)
                .await;
        }
    }

    /// Takes under 45 minutes, and ends with every clock right.
    async fn live_with_wrong_clocks(&self) {
        let (cluster, world) = (&self.cluster, &self.cluster.world);
        for _ in 0..world.number(1..4) {
            self.add_promises().await;
            self.pass(world.pick(&[SECOND, GRACE, 13 * MINUTE])).await;
            if world.one_in(2) {
                world.count("clocks: restarts while wrong", 1);
                let one = std::slice::from_ref(cluster.any_machine());
                self.restart(world.pick(&[one, cluster.members()]), GRACE, || ())
                    .await;
            }
            self.check().await;
        }
        self.change_clocks(0).await;
        self.add_promises().await;
        self.pass(RETENTIONS[0]).await;
        self.check().await;
    }

    /// Stops `machines` for `downtime`, which may delay what was promised.
    async fn restart(&self, machines: &[Machine], downtime: Duration, meanwhile: impl Fn()) {
        let (cluster, world) = (&self.cluster, &self.cluster.world);
        self.check_early();
        let began = cluster.now();
        tracing::info!(?downtime, count = machines.len(), now = ?began, "restarting");
        for machine in machines {
            match world.one_in(2) {
                true => machine.stop().await,
                false => machine.crash(world.pick(&[Crash::Kill, Crash::PowerLoss])),
            }
        }
        meanwhile();
        match machines.len() == cluster.members().len() {
            true => cluster.process.skip(downtime),
            false => cluster.process.sleep(downtime).await,
        }
        cluster.heal();
        cluster.settle().await;
        self.is_confirmed.set(false);
        let delay = cluster.now() - began + UNRECORDED_MAX;
        for promise in self.promises.borrow_mut().iter_mut() {
            promise.latest = promise.latest.saturating_add(delay);
        }
    }

    async fn pass(&self, duration: Duration) {
        let (cluster, end) = (&self.cluster, self.cluster.now() + duration);
        while let Some(left) = end.checked_sub(cluster.now()) {
            self.check_early();
            if left > 10 * SECOND {
                cluster.process.skip(left.min(STRIDE));
            }
            cluster.process.sleep(SECOND + SECOND / 10).await;
        }
        cluster.settle().await;
    }

    /// Lets the right clocks run for long enough to be believed.
    async fn confirm(&self) {
        self.pass(HOUR + 6 * MINUTE).await;
        self.check().await;
        self.is_confirmed.set(true);
    }

    /// Whatever was promised under a confirmed clock ends an hour after a long outage at the latest.
    async fn count_downtime(&self) {
        self.promises.take();
        self.add_promises().await;
        self.restart(self.cluster.members(), 8 * DAY, || ()).await;
        self.pass(HOUR + 6 * MINUTE).await;
        for promise in self.promises.borrow_mut().iter_mut() {
            promise.latest = Duration::ZERO;
        }
        self.check().await;
        self.cluster.world.count("clocks: downtimes counted", 1);
    }

    fn promise(&self, thing: Thing, asked: Duration, after: Duration) {
        self.promises.borrow_mut().push(Promise {
            thing,
            earliest: asked + after,
            latest: self.cluster.now() + after,
        });
    }

    /// A request that fails promises nothing.
    async fn add_promises(&self) {
        let cluster = &self.cluster;
        for (&place, retention) in self.kept.iter().zip(RETENTIONS) {
            let asked = cluster.now();
            if let Ok(offset) = cluster.append_one(place, None).await {
                self.promise(Thing::Record { place, offset }, asked, retention);
            }
        }
        let (asked, id) = (cluster.now(), cluster.now().as_micros().to_string());
        let init = Init {
            timeout_ms: TRANSACTION_TIMEOUT.as_millis() as i64,
            current: None,
            epoch_max: i64::MAX,
        };
        let (own, protocol) = (id.clone(), TransactionProtocol::Wire);
        let begun = cluster.as_any_client(async move |client| {
            client
                .caller
                .send(InitTransactions {
                    id: &own,
                    init,
                    begins: true,
                    protocol,
                })
                .await
        });
        if begun.await.is_ok() {
            self.promise(Thing::Transaction(id), asked, TRANSACTION_TIMEOUT);
        }
        self.add_timer().await;
        self.pop().await;
    }

    async fn add_timer(&self) {
        let (cluster, world) = (&self.cluster, &self.cluster.world);
        // A wrong clock that nothing contradicts gives a timer a wrong due time.
        if !self.is_confirmed.get() && self.errors_ms().any(|error_ms| error_ms != 0) {
            return;
        }
        let Some(place) = self.unused_timers.borrow_mut().pop() else {
            return;
        };
        let (asked, delay) = (cluster.now(), world.pick(&[GRACE, 20 * MINUTE, DAY]));
        let (delay_ms, wall_ms) = (delay.as_millis() as u64, cluster.process.wall_ms());
        let when = world.pick(&[When::After(delay_ms), When::At(wall_ms + delay_ms as i64)]);
        tracing::info!(?place, ?when, ?delay, now = ?asked, "sending a timer");
        if cluster.append_one(place, Some(when)).await.is_ok() {
            self.promise(Thing::Timer(place), asked, delay);
            // While a restart's downtime is in doubt, a timer may wait for that to end.
            if !self.is_confirmed.get() && when != When::After(GRACE.as_millis() as u64) {
                self.promises.borrow_mut().last_mut().unwrap().latest += HOUR + 3 * MINUTE;
            }
        }
    }

    /// Leases the one job, if its last lease has ended.
    async fn pop(&self) {
        let (cluster, asked) = (&self.cluster, self.cluster.now());
        let popped = cluster.insist("a POP", |shard| async move {
            let options = &PopOptions {
                group: "workers".into(),
                filter: Filter::parse(None, None).unwrap(),
                is_ordered: false,
                count: 1,
                invisible_ms: LEASE.as_millis() as u32,
                wait: Duration::ZERO,
                worker: "w".into(),
                start: Default::default(),
                rocketmq: None,
            };
            let (caller, _control) = shard.api().connect(None, Routing::Redirect);
            let topic = &caller.topic("jobs")?;
            Ok(caller.send(Pop { topic, options }).await?.leases)
        });
        if !popped.await.is_empty() {
            self.end(|thing| matches!(thing, Thing::Lease));
            self.promise(Thing::Lease, asked, LEASE);
        }
    }

    fn end(&self, has_ended: impl Fn(&Thing) -> bool) {
        let (mut promises, now) = (self.promises.borrow_mut(), self.cluster.now());
        for promise in promises.extract_if(.., |promise| has_ended(&promise.thing)) {
            let (event, excused) = match promise.thing {
                Thing::Record { .. } => ("clocks: records expired", Duration::ZERO),
                Thing::Timer(_) if self.had_small_error.get() && !self.is_confirmed.get() => {
                    // Once as it was taken, and once at a start.
                    ("clocks: timers fired", 2 * RESTART_MAX)
                }
                Thing::Timer(_) => ("clocks: timers fired", Duration::ZERO),
                Thing::Transaction(_) => ("clocks: transactions timed out", Duration::ZERO),
                Thing::Lease => ("clocks: leases ended", Duration::ZERO),
            };
            let early = promise.earliest.saturating_sub(now + excused);
            ensure!(
                early < Duration::from_millis(10),
                "{:?} has ended {early:.0?} early",
                promise.thing
            );
            self.cluster.world.count(event, 1);
        }
    }

    fn check_early(&self) {
        let lanes = self.cluster.all_lanes();
        self.end(|thing| {
            lanes.iter().any(|lane| {
                let state = lane.state();
                let extent =
                    |place: &Placement| state.partitions().get(place.id).map(|it| it.extent);
                match thing {
                    Thing::Record { place, offset } => {
                        extent(place).is_ok_and(|extent| extent.start > Offset(*offset))
                    }
                    Thing::Timer(place) => {
                        extent(place).is_ok_and(|extent| extent.end > Offset::ZERO)
                    }
                    Thing::Transaction(id) => (state.transactions().get(id)).is_ok_and(|known| {
                        known.revocation.is_some() && known.phase != Phase::Open
                    }),
                    Thing::Lease => false,
                }
            })
        });
    }

    async fn check(&self) {
        let (cluster, now) = (&self.cluster, self.cluster.now());
        self.check_early();
        cluster.process.sleep(GRACE).await;
        self.pop().await;
        self.check_early();
        if self.errors_ms().all(|error_ms| error_ms == 0) {
            let promises = self.promises.borrow();
            if let Some(Promise { thing, latest, .. }) = promises.iter().find(|it| it.latest < now)
            {
                violation!("{thing:?} is {:.0?} late", now - *latest);
            }
        }
    }
}

/// Both faults of release 0.1.0, each as it was first seen, with nothing else to hide it.
#[test]
fn a_short_error_at_a_start_or_in_a_run_neither_hastens_nor_stops_retention() {
    let scenarios = [(30 * DAY, true), (365 * DAY, false)];
    let passed = scenarios.map(|(error, at_start)| {
        std::panic::catch_unwind(|| {
            run_with(0, None, async |cluster: Rc<Cluster>, _| {
                let run = Run::start(cluster.clone(), true).await;
                let set =
                    |by: Duration| cluster.set_clock(&cluster.machines[0], by.as_millis() as i64);
                let publish = async |at: usize| {
                    let (place, asked) = (run.kept[at], cluster.now());
                    let offset = cluster.append_one(place, None).await.unwrap();
                    run.promise(Thing::Record { place, offset }, asked, RETENTIONS[at]);
                };
                publish(2).await;
                match at_start {
                    true => run.restart(cluster.members(), SECOND, || set(error)).await,
                    false => set(error),
                }
                publish(2).await;
                run.pass(2 * SECOND).await;
                set(Duration::ZERO);
                publish(0).await;
                run.pass(RETENTIONS[0]).await;
                run.check().await;
            })
        })
        .map_err(|payload| {
            payload
                .downcast::<crate::seeds::Violation>()
                .map(|it| it.0)
                .ok()
        })
        .err()
    });
    assert_eq!(passed, [None, None]);
}
