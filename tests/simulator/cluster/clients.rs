//! The clients of a simulated cluster, and what they have been told.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;

use millrace_broker::api::{Acks, FetchOptions, Routing};
use millrace_model::batch::{Batch, BatchBuilder};
use millrace_state::producers::Producer;
use millrace_state::topics::{Expect, TopicChange};
use millrace_state::{Error, Outcome, Placement, Topic};

use super::Cluster;
use crate::client::{Message, fetch_options};
use crate::planted::Planted;

fn group_name(number: usize) -> String {
    format!("readers-{number}")
}

/// Each record's value starts with a number that no other has.
#[derive(Default)]
pub struct History {
    /// By partition and offset: every record that was acknowledged as replicated, or read.
    pub seen: BTreeMap<(u64, u64), u64>,
    places: BTreeMap<u64, (u64, u64)>,
    refused: BTreeSet<u64>,
    last_number: u64,
    /// Each group's commit is at least the first and at most the second.
    commits: Vec<(u64, u64)>,
    /// Whether each scratch topic exists, where that is known.
    pub topics: BTreeMap<String, bool>,
}

impl History {
    pub fn see(&mut self, place: (u64, u64), number: u64) {
        let known = *self.seen.entry(place).or_insert(number);
        ensure!(
            known == number,
            "{place:?} has changed from record {known} to {number}"
        );
        let first = *self.places.entry(number).or_insert(place);
        ensure!(
            first == place,
            "record {number} is stored twice, or has moved: {first:?} and {place:?}"
        );
        ensure!(
            !self.refused.contains(&number),
            "record {number} was refused, and is at {place:?}"
        );
    }

    /// Checks every record of a stored batch, and returns the offset after it.
    pub fn see_batch(&mut self, partition: u64, batch: &Batch<'_>) -> u64 {
        for record in batch.records(1 << 20).unwrap().iter() {
            let record = record.unwrap();
            let number = u64::from_le_bytes(*record.value.unwrap().first_chunk().unwrap());
            self.see((partition, record.offset), number);
        }
        batch.next_offset()
    }

    /// The offset after the last record that anyone was told of.
    pub fn end(&self, partition: u64) -> u64 {
        let last = self
            .seen
            .range((partition, 0)..(partition + 1, 0))
            .next_back();
        last.map_or(0, |((_, offset), _)| offset + 1)
    }
}

impl Cluster {
    fn any_partition(&self) -> (Arc<Topic>, Placement) {
        let topic = self.world.pick(&self.topics.borrow());
        let place = self.world.pick(&topic.partitions);
        (topic, place)
    }

    fn new_batch(&self, producer: Producer<Box<str>>) -> (Vec<u64>, Message) {
        let (mut builder, mut history) = (BatchBuilder::new(), self.history.borrow_mut());
        let numbers: Vec<u64> = (1..=self.world.number(1..4))
            .map(|more| history.last_number + more)
            .collect();
        history.last_number += numbers.len() as u64;
        for number in &numbers {
            let mut value = number.to_le_bytes().to_vec();
            value.resize(self.world.pick(&[8, 100, 2000]), 7);
            builder.push(1, None, Some(&value), &[]);
        }
        let batch = Message::new(builder.finish(), producer);
        (numbers, batch)
    }

    /// Sends the batches back to back through one shard, and returns each one's last offset.
    pub async fn send(
        &self,
        place: Placement,
        batches: Vec<Message>,
        may_forward: bool,
    ) -> Vec<Result<u64, Error>> {
        let count = batches.len();
        let is_hasty = self.world.planted == Some(Planted::AckBeforeReplication);
        let routing = if may_forward {
            Routing::Forward
        } else {
            Routing::Redirect
        };
        self.world.count("client: batches sent", count as u64);
        let sent = self.as_client(routing, async move |client| {
            let (target, mut answers) = (client.target(place)?, Vec::new());
            for batch in batches {
                let acks = if is_hasty && !batch.is_idempotent() {
                    Acks::Leader
                } else {
                    Acks::All
                };
                answers.push(client.start_publish(target.clone(), batch, acks).await);
            }
            let mut results = Vec::new();
            for answer in answers {
                results.push(answer.await.map(|written| written.last_offset.0));
            }
            Ok(results)
        });
        sent.await.unwrap_or_else(|error| vec![Err(error); count])
    }

    fn acknowledge(&self, place: Placement, numbers: &[u64], last_offset: u64) {
        self.world.count("client: batches acknowledged", 1);
        for (offset, number) in (0..=last_offset).rev().zip(numbers.iter().rev()) {
            self.history.borrow_mut().see((place.id.0, offset), *number);
        }
    }

    /// Pipelines a few batches, and never retries. Says whether all were acknowledged.
    pub async fn publish_once(&self, place: Placement, may_forward: bool) -> bool {
        let made = (0..self.world.number(1..4)).map(|_| self.new_batch(Producer::Anonymous));
        let (numbers, batches): (Vec<_>, Vec<_>) = made.unzip();
        let results = self.send(place, batches, may_forward).await;
        ensure!(
            results.iter().flatten().is_sorted(),
            "pipelined batches changed order: {results:?}"
        );
        for (numbers, result) in numbers.iter().zip(&results) {
            match result {
                Ok(last_offset) => self.acknowledge(place, numbers, *last_offset),
                Err(error) if error.outcome() == Outcome::NotAccepted => {
                    self.world.count("client: batches refused", 1);
                    let mut history = self.history.borrow_mut();
                    ensure!(
                        !history.places.contains_key(&numbers[0]),
                        "a stored batch was refused: {error}"
                    );
                    history.refused.extend(numbers);
                }
                Err(_) => self.world.count("client: batches of unknown outcome", 1),
            }
        }
        results.iter().all(Result::is_ok)
    }

    pub async fn run_plain_producer(self: Rc<Self>) {
        loop {
            self.publish_once(self.any_partition().1, !self.world.one_in(4))
                .await;
            self.think().await;
        }
    }

    /// Retries each batch, through any node, until it is acknowledged.
    pub async fn run_idempotent_producer(self: Rc<Self>) {
        let mut sequences = BTreeMap::new();
        loop {
            let (_, place) = self.any_partition();
            let sequence = sequences.entry(place.id).or_insert(1);
            let (numbers, batch) = self.new_batch(Producer::Named {
                name: "p".into(),
                epoch: 1,
                sequence: *sequence,
                idempotent: self.world.planted != Some(Planted::NoDeduplication),
            });
            *sequence += numbers.len() as u64;
            loop {
                match self.send(place, vec![batch.clone()], true).await.remove(0) {
                    Ok(last_offset) => break self.acknowledge(place, &numbers, last_offset),
                    Err(
                        error @ (Error::SequenceGap { .. } | Error::DuplicateOffsetUnknown { .. }),
                    ) => {
                        violation!("a producer's records are lost: {error}")
                    }
                    Err(_) => self.world.count("client: batches sent again", 1),
                }
                self.world.sleep_ms(10..100).await;
            }
            self.think().await;
        }
    }

    /// Reads near the end that some client knows of, from a node that may only think that it leads.
    pub async fn run_reader(self: Rc<Self>) {
        loop {
            let (_, place) = self.any_partition();
            let offset = self
                .history
                .borrow()
                .end(place.id.0)
                .saturating_sub(self.world.pick(&[0, 0, 3, 1000]));
            let wait = std::time::Duration::from_millis(self.world.pick(&[0, 40]));
            let options = FetchOptions {
                deadline: Some(self.now() + wait),
                past_end_fails: true,
                ..fetch_options(8192)
            };
            let read =
                self.as_any_client(async move |client| client.fetch(place, offset, options).await);
            match read.await {
                Ok(page) => {
                    self.world
                        .count("client: batches read", page.batches.len() as u64);
                    for stored in &page.batches {
                        self.history
                            .borrow_mut()
                            .see_batch(place.id.0, &stored.batch());
                    }
                }
                Err(Error::OffsetOutOfRange { latest, .. }) => {
                    ensure!(
                        offset <= latest.0,
                        "records are lost: {place:?} ends at {latest}, below {offset}"
                    );
                }
                Err(_) => {}
            }
            self.think().await;
        }
    }

    /// No two nodes may serve reads of a lane at once: one could miss what the other acknowledges.
    pub async fn watch_leases(self: Rc<Self>) {
        loop {
            let mut readable = BTreeMap::new();
            for machine in self.members() {
                for shard in machine.shards() {
                    for lane in shard.lanes().iter().filter(|lane| lane.is_leading()) {
                        if let Some(other) = readable.insert(lane.id, machine.id) {
                            violation!(
                                "nodes {other} and {} both serve lane {}",
                                machine.id,
                                lane.id
                            );
                        }
                    }
                }
            }
            self.world.sleep_ms(1..20).await;
        }
    }

    /// Commits ever higher offsets, and reads them back from any node.
    pub async fn run_committer(self: Rc<Self>) {
        let place = self.topics.borrow()[0].partitions[0];
        for group in 0.. {
            self.history.borrow_mut().commits.push((0, 0));
            for offset in 1.. {
                self.history.borrow_mut().commits[group].1 = offset;
                let routing = self.world.routing();
                let committed = self
                    .as_client(routing, async move |client| {
                        client
                            .commit(&group_name(group), client.offsets(place, offset)?)
                            .await
                    })
                    .await;
                if committed.is_ok() {
                    self.world.count("client: offset commits", 1);
                    self.history.borrow_mut().commits[group].0 = offset;
                }
                self.check_commit(group).await;
                self.think().await;
                // A forwarded commit that is in doubt may land after later ones, so its group gets no more.
                if routing == Routing::Forward
                    && committed.is_err_and(|error| error.outcome() == Outcome::Unknown)
                {
                    break;
                }
            }
        }
    }

    pub async fn check_commits(&self) {
        let groups = self.history.borrow().commits.len();
        for group in 0..groups {
            let read = async || {
                self.check_commit(group)
                    .await
                    .then_some(())
                    .ok_or(String::new())
            };
            self.eventually("reading a commit", read).await;
        }
    }

    /// Says whether the node that it asked could answer.
    async fn check_commit(&self, group: usize) -> bool {
        let place = self.topics.borrow()[0].partitions[0];
        let read = self.as_any_client(async move |client| {
            client.committed(&group_name(group), Some(place)).await
        });
        let Ok(mut read) = read.await else {
            return false;
        };
        let offset = read.pop().map_or(0, |committed| committed.offset.0);
        let (least, most) = &mut self.history.borrow_mut().commits[group];
        ensure!(
            (*least..=*most).contains(&offset),
            "commits are lost: read {offset}, not {least}..={most}"
        );
        *least = offset;
        self.world.count("client: commits verified", 1);
        true
    }

    /// Creates scratch topics, alone or many in one request, and deletes some.
    pub async fn run_administrator(self: Rc<Self>) {
        for number in 0.. {
            self.world.sleep_ms(200..3000).await;
            let (count, partitions) = self
                .world
                .pick(&[(1, 2), (1, 2), (3, 2), (70, 1), (1, 600)]);
            let mut names = Vec::from_iter((0..count).map(|at| format!("scratch-{number}-{at}")));
            let mut changes = vec![
                (define(partitions, &[]), true),
                (TopicChange::Delete, false),
            ];
            changes.truncate(self.world.pick(&[1, 2]));
            for (change, exists) in changes {
                names = self.change_scratch_topics(names, change, exists).await;
            }
        }
    }

    /// Notes whether each topic must exist now, if that is known. Gives those that were changed.
    async fn change_scratch_topics(
        &self,
        names: Vec<String>,
        change: TopicChange,
        exists: bool,
    ) -> Vec<String> {
        self.history
            .borrow_mut()
            .topics
            .retain(|name, _| !names.contains(name));
        let asked = names.clone();
        let results =
            self.as_any_client(async move |client| client.change_topics(&asked, change).await);
        let results = results
            .await
            .unwrap_or_else(|error| vec![Err(error); names.len()]);
        let (topics, mut changed) = (&mut self.history.borrow_mut().topics, Vec::new());
        for (name, result) in names.into_iter().zip(results) {
            match result {
                Ok(()) => {
                    topics.insert(name.clone(), exists);
                    changed.push(name);
                }
                Err(error) if error.outcome() == Outcome::NotAccepted => {
                    _ = topics.insert(name, !exists)
                }
                Err(_) => {}
            }
        }
        self.world
            .count("client: topic changes", changed.len() as u64);
        changed
    }

    async fn think(&self) {
        self.world
            .sleep_ms(0..self.world.pick(&[2, 30, 200, 400]))
            .await;
    }
}

pub fn define(partitions: u32, settings: &[(&str, &str)]) -> TopicChange {
    TopicChange::Define {
        expect: Expect::Either,
        partitions: Some(partitions),
        settings: settings
            .iter()
            .map(|(name, value)| (name.to_string(), value.to_string()))
            .collect(),
    }
}
