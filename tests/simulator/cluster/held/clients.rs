//! The clients that schedule, recall, prepare and decide.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use millrace_broker::api::{ListHalves, RecallTimer, SettleHalf};
use millrace_model::batch::{Batch, BatchBuilder};
use millrace_model::timer::When;
use millrace_runtime::Host;
use millrace_runtime::sim::Process;
use millrace_state::held::{HalfDecision, HeldError, HeldId};
use millrace_state::producers::Producer;
use millrace_state::{Error, Outcome, Placement};

use super::DAY_MS;
use super::ledger::{Fate, Ledger, Sent, number_in};
use crate::client::{Half, Message, Target};
use crate::cluster::Cluster;
use crate::planted::Planted;

const GROUP: &str = "deciders";

/// Which records of a batch are timers.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Holding {
    /// Those whose headers say so. The batch is answered with offsets.
    Marked,
    /// All of them. The batch is answered with ids.
    All,
}

pub struct Clients {
    cluster: Rc<Cluster>,
    pub places: Vec<Placement>,
    pub ledger: RefCell<Ledger>,
    /// The half messages that the broker has taken.
    prepared: RefCell<Vec<usize>>,
}

impl Clients {
    pub fn new(cluster: Rc<Cluster>, places: Vec<Placement>) -> Rc<Self> {
        Rc::new(Self {
            cluster,
            places,
            ledger: RefCell::default(),
            prepared: RefCell::default(),
        })
    }

    pub fn spawn(self: &Rc<Self>, process: &Process) {
        for is_idempotent in [true, false] {
            process.spawn(Box::pin(self.clone().run_scheduler(is_idempotent)));
            process.spawn(Box::pin(self.clone().run_recaller()));
        }
        process.spawn(Box::pin(self.clone().run_preparer()));
        process.spawn(Box::pin(self.clone().run_checker()));
    }

    async fn think(&self) {
        let world = &self.cluster.world;
        world.sleep_ms(1..world.pick(&[3, 30, 200])).await;
    }

    /// A batch with a record for each of `times`, and the numbers of those.
    fn compose(&self, place: Placement, times: &[Option<When>]) -> (Range<usize>, Vec<u8>) {
        let (mut builder, mut ledger) = (BatchBuilder::new(), self.ledger.borrow_mut());
        let (first, now_ms) = (ledger.0.len(), self.cluster.process.wall_ms());
        for when in times {
            let mut value = ledger.0.len().to_le_bytes().to_vec();
            value.resize(self.cluster.world.pick(&[8, 8, 100, 3000]), 7);
            let header = when.map(When::header);
            let header = header
                .as_ref()
                .map(|(name, text)| (name.as_bytes(), Some(text.as_bytes())));
            builder.push(1, None, Some(&value), header.as_slice());
            ledger.0.push(Sent {
                place,
                batch: first,
                fate: Fate::Unknown,
                is_timer: when.is_some(),
                earliest_ms: now_ms + when.map_or(0, |when| when.delay_ms(now_ms).unwrap() as i64),
                handle: None,
                is_recall_tried: false,
            });
        }
        (first..ledger.0.len(), builder.finish())
    }

    fn any_times(&self, holding: Holding) -> Vec<Option<When>> {
        let world = &self.cluster.world;
        let delay_ms =
            || world.number(1..world.pick(&[5, 150, 150, 600, 3000, 300 * DAY_MS as u64]));
        let mut times = Vec::new();
        for _ in 0..world.pick(&[1, 2, 5, 12]) {
            let at_ms = self.cluster.process.wall_ms() / 100 * 100 + world.pick(&[-500, 100, 1000]);
            let when = match (world.number(..4), holding) {
                (0, Holding::Marked) => None,
                (0, Holding::All) => Some(When::At(at_ms)),
                _ => Some(When::After(delay_ms())),
            };
            times.extend(vec![when; world.pick(&[1, 1, 3])]);
        }
        times
    }

    /// An idempotent one retries each batch until it is acknowledged. The other never retries.
    async fn run_scheduler(self: Rc<Self>, is_idempotent: bool) {
        let (world, mut sequences) = (&self.cluster.world, BTreeMap::new());
        loop {
            let place = world.pick(&self.places);
            let holding = world.pick(&[Holding::All, Holding::All, Holding::Marked]);
            let times = self.any_times(holding);
            let (numbers, bytes) = self.compose(place, &times);
            let sequence = sequences.entry(place.id).or_insert(1);
            let producer = Producer::Named {
                name: "scheduler".into(),
                epoch: 1,
                sequence: std::mem::replace(sequence, *sequence + times.len() as u64),
                idempotent: is_idempotent && world.planted != Some(Planted::NoDeduplication),
            };
            let message = Message {
                is_scheduled: holding == Holding::All,
                ..Message::new(bytes, producer)
            };
            let result = loop {
                match self.cluster.publish(place, message.clone()).await {
                    Err(error @ Error::SequenceGap { .. }) => {
                        violation!("timers are lost: {error}")
                    }
                    Err(_) if is_idempotent => world.count("held: batches sent again", 1),
                    // As if the answer were lost on its way.
                    Ok(_) if is_idempotent && world.one_in(20) => {}
                    result => break result,
                }
                self.think().await;
            };
            let first = result.map(|last| last + 1 - times.len() as u64);
            self.note_answer(numbers, &times, holding, first);
            self.think().await;
        }
    }

    /// `first` is the batch's first offset or id.
    fn note_answer(
        &self,
        numbers: Range<usize>,
        times: &[Option<When>],
        holding: Holding,
        first: Result<u64, Error>,
    ) {
        let mut ledger = self.ledger.borrow_mut();
        for ((number, when), at) in numbers.zip(times).zip(0..) {
            let fate = match (&first, when) {
                (Ok(first), None) => Fate::Placed(first + at),
                (Ok(_), Some(_)) => Fate::Delivered,
                (Err(error), _) if error.outcome() == Outcome::NotAccepted => Fate::Never,
                (Err(_), _) => Fate::Unknown,
            };
            ledger.settle(number, fate);
            if let (Ok(first), Some(when), Holding::All) = (&first, when, holding) {
                ledger.0[number].handle = Some((when.due_ms(*first), first + at));
            }
        }
    }

    /// Recalls recent timers, and now and then an old one. Two run, so that they meet.
    async fn run_recaller(self: Rc<Self>) {
        let world = &self.cluster.world;
        loop {
            self.think().await;
            let count = self.ledger.borrow().0.len() as u64;
            let number = count.saturating_sub(world.number(1..world.pick(&[5, 30, 2000]))) as usize;
            let sent = self.ledger.borrow().0.get(number).cloned();
            let Some(Sent {
                place,
                handle: Some((due_ms, id)),
                is_recall_tried,
                ..
            }) = sent
            else {
                continue;
            };
            if !is_recall_tried {
                let sent = &mut self.ledger.borrow_mut().0[number];
                (sent.fate, sent.is_recall_tried) = (Fate::Unknown, true);
            }
            let recall = self.cluster.as_any_client(async move |client| {
                let Target { topic, partition } = client.target(place)?;
                client
                    .caller
                    .send(RecallTimer {
                        topic,
                        partition,
                        due_ms,
                        id,
                    })
                    .await
            });
            let (event, fate) = match recall.await {
                Ok(true) => ("held: recalls won", Fate::Never),
                Ok(false) => ("held: recalls lost", Fate::Delivered),
                Err(Error::Held(error)) => violation!("timers are lost: {number}: {error}"),
                Err(_) => continue,
            };
            world.count(event, 1);
            self.ledger.borrow_mut().settle(number, fate);
        }
    }

    /// Leaves a third of its half messages for the checks to decide.
    async fn run_preparer(self: Rc<Self>) {
        let world = &self.cluster.world;
        loop {
            let place = world.pick(&self.places);
            let (numbers, bytes) = self.compose(place, &[None]);
            let half = Half {
                id: numbers.start as u64,
                group: GROUP,
                first_check_ms: world.pick(&[1, 20, 500]),
                check_interval_ms: world.pick(&[5, 300]),
                bytes,
            };
            loop {
                let half = half.clone();
                let prepare = self
                    .cluster
                    .as_any_client(async move |client| client.prepare(place, half).await);
                if prepare.await.is_ok() {
                    break;
                }
                self.think().await;
            }
            self.prepared.borrow_mut().push(numbers.start);
            self.think().await;
            if !world.one_in(3) {
                _ = self.decide(numbers.start, world.one_in(2)).await;
            }
        }
    }

    /// Answers at random, so that its answers conflict with the producer's.
    async fn run_checker(self: Rc<Self>) {
        let world = &self.cluster.world;
        loop {
            let deadline = self.cluster.now() + std::time::Duration::from_millis(200);
            let poll = self.cluster.poll_checks(GROUP, deadline);
            for (listed, batch) in poll.await.unwrap_or_default() {
                let batch = Batch::parse(&batch).unwrap();
                let number = number_in(
                    batch
                        .records_in(batch.body())
                        .next()
                        .unwrap()
                        .unwrap()
                        .value,
                );
                ensure!(
                    listed.handle.id == number as u64,
                    "a check has the wrong record"
                );
                world.count("held: checks", 1);
                if world.one_in(3) {
                    _ = self.decide(number, world.one_in(2)).await;
                }
            }
            self.think().await;
        }
    }

    async fn decide(&self, number: usize, commits: bool) -> Result<(), Error> {
        let place = self.ledger.borrow().0[number].place;
        let settle = self.cluster.as_any_client(async move |client| {
            let (Target { topic, partition }, id) = (client.target(place)?, number as u64);
            client
                .caller
                .send(SettleHalf {
                    topic,
                    partition,
                    id,
                    commits,
                })
                .await
        });
        let (event, decision) = match settle.await {
            Ok(decision) => ("held: decisions", decision),
            Err(Error::Held(HeldError::AlreadySettled(made))) => ("held: decisions refused", made),
            Err(Error::Held(error)) => violation!("half message {number} is lost: {error}"),
            Err(error) => return Err(error),
        };
        let fate = match decision {
            HalfDecision::Committed { offset } => Fate::Placed(offset.0),
            HalfDecision::RolledBack => Fate::Never,
        };
        self.cluster.world.count(event, 1);
        self.ledger.borrow_mut().settle(number, fate);
        Ok(())
    }

    /// Commits every half message whose fate is not known, after which none may be listed.
    pub async fn commit_rest(&self) -> Result<(), String> {
        let list = ListHalves {
            first: HeldId::default(),
            group: None,
            only_parked: false,
        };
        let list = self
            .cluster
            .as_any_client(async move |client| Ok(client.caller.send(list).await?.halves));
        let listed = list.await.map_err(|error| error.to_string())?;
        let mut numbers = self.prepared.borrow().clone();
        numbers.retain(|number| self.ledger.borrow().0[*number].fate == Fate::Unknown);
        numbers.extend(listed.iter().map(|listed| listed.handle.id as usize));
        for number in &numbers {
            self.decide(*number, true)
                .await
                .map_err(|error| error.to_string())?;
        }
        numbers
            .is_empty()
            .then_some(())
            .ok_or("some were left".into())
    }
}
