//! A bank, whose tellers move money between accounts in transactions of both protocols' kinds.
//!
//! A transfer writes a debit and a credit to the ledger, its number to a compacted journal, and the
//! same number as a group's offset. Whatever fails, all four take effect or none; nobody reads a
//! transfer that is not committed; and no transaction hangs.

pub mod node;
mod teller;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use millrace_broker::api::{FetchOptions, Isolation, ListTransactions, Page, Routing};
use millrace_model::Offset;
use millrace_state::topics::{Expect, TopicChange};
use millrace_state::{Error, Placement, Topic};

use crate::client::{Client, fetch_options};
use crate::planted::Planted;
use crate::world::World;

/// Tellers share these transactional ids, so that they fence each other.
const IDS: [&str; 3] = ["a", "b", "c"];
pub const TELLERS: usize = 4;

/// Where a client's requests go.
pub trait Venue {
    /// Runs `work` as a client of some shard of some node.
    async fn call<T: Send + 'static>(
        &self,
        routing: Routing,
        work: impl AsyncFnOnce(Client) -> Result<T, Error> + 'static,
    ) -> Result<T, Error>;
}

pub fn topics() -> [(&'static str, TopicChange); 2] {
    let define = |partitions, settings: &[(&str, &str)]| TopicChange::Define {
        expect: Expect::Either,
        partitions: Some(partitions),
        settings: (settings.iter())
            .map(|(name, value)| (name.to_string(), value.to_string()))
            .collect(),
    };
    let compacted = [
        ("cleanup_policy", "compact"),
        ("segment.ms", "100"),
        ("tombstone_retention", "1s"),
    ];
    [
        ("ledger", define(3, &[])),
        ("journal", define(1, &compacted)),
    ]
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Status {
    /// No commit was asked for, or none will succeed.
    Uncommitted,
    InDoubt,
    Committed,
}

/// A record of a transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Leg {
    transfer: u64,
    amount: i64,
}

impl Leg {
    fn encode(self, bytes: usize) -> Vec<u8> {
        let mut value = [self.transfer.to_le_bytes(), self.amount.to_le_bytes()].concat();
        value.resize(bytes.max(value.len()), 7);
        value
    }

    fn decode(value: &[u8]) -> Self {
        Self {
            transfer: u64::from_le_bytes(*value.first_chunk().unwrap()),
            amount: i64::from_le_bytes(*value[8..].first_chunk().unwrap()),
        }
    }
}

pub struct Bank {
    world: Rc<World>,
    ledger: Arc<Topic>,
    journal: Arc<Topic>,
    /// By number: the id that made each transfer, and what is known of it.
    transfers: RefCell<Vec<(&'static str, Status)>>,
}

impl Bank {
    pub fn open(world: &Rc<World>, [ledger, journal]: [Arc<Topic>; 2]) -> Rc<Self> {
        Rc::new(Self {
            world: world.clone(),
            ledger,
            journal,
            transfers: RefCell::default(),
        })
    }

    fn places(&self) -> Vec<Placement> {
        [&self.ledger.partitions[..], &self.journal.partitions].concat()
    }

    async fn read(
        &self,
        venue: &impl Venue,
        (place, offset): (Placement, u64),
        isolation: Isolation,
    ) -> Result<Page, Error> {
        let bytes_max = self.world.pick(&[1, 4096, 1 << 20]);
        let options = FetchOptions {
            isolation,
            ..fetch_options(bytes_max)
        };
        let read = async move |client: Client| client.fetch(place, offset, options).await;
        venue.call(self.world.routing(), read).await
    }

    /// The next committed records. Whoever reads one knows its transfer to be committed.
    async fn read_legs(
        &self,
        venue: &impl Venue,
        from: (Placement, u64),
    ) -> Result<(Vec<Leg>, Page), Error> {
        let isolation = match self.world.planted {
            Some(Planted::DirtyRead) => Isolation::Stable,
            _ => Isolation::Committed,
        };
        let (page, mut legs) = (self.read(venue, from, isolation).await?, Vec::new());
        let batches = page.batches.iter().map(|stored| stored.batch());
        for batch in batches.filter(|it| isolation == Isolation::Committed || !it.is_control()) {
            ensure!(!batch.is_control(), "a marker was read as a record");
            for record in batch.records(1 << 20).unwrap().iter() {
                let leg = Leg::decode(record.unwrap().value.unwrap());
                let status = &mut self.transfers.borrow_mut()[leg.transfer as usize].1;
                ensure!(
                    *status != Status::Uncommitted,
                    "an aborted read: {leg:?} in {from:?}"
                );
                *status = Status::Committed;
                legs.push(leg);
            }
        }
        self.world.count("bank: records read", legs.len() as u64);
        Ok((legs, page))
    }

    /// Follows every partition, and now and then goes back to its start.
    pub async fn run_reader(&self, venue: &impl Venue, steps: u64) {
        let mut positions = Vec::from_iter(self.places().into_iter().map(|place| (place, 0)));
        for _ in 0..steps {
            let at = self.world.number(..positions.len() as u64) as usize;
            if let Ok((_, page)) = self.read_legs(venue, positions[at]).await {
                positions[at].1 = if self.world.one_in(20) {
                    0
                } else {
                    page.next_offset.0
                };
            }
            self.world.sleep_ms(..self.world.pick(&[2, 50])).await;
        }
    }

    /// Once the tellers have gone: says what is still open, or checks the books.
    pub async fn audit(&self, venue: &impl Venue) -> Result<(), String> {
        let list = async |client: Client| {
            client
                .caller
                .send(ListTransactions {
                    after: "",
                    only_unfinished: true,
                })
                .await
        };
        let unfinished = venue
            .call(Routing::Redirect, list)
            .await
            .map_err(|error| error.to_string())?;
        if let Some(hanging) = unfinished.first() {
            return Err(format!("a transaction hangs: {hanging:?}"));
        }
        let mut contents = Vec::new();
        for place in self.places() {
            let (mut legs, mut offset) = (Vec::new(), 0);
            loop {
                let (more, page) =
                    insist(async || self.read_legs(venue, (place, offset)).await).await?;
                if page.extent.first_unstable.is_some() {
                    return Err(format!("a transaction hangs in {place:?}"));
                }
                legs.extend(more);
                offset = page.next_offset.0;
                if offset == page.extent.end.0 {
                    break;
                }
            }
            contents.push(legs);
        }
        let journal = contents.pop().expect("the journal comes last");
        let mut ledger: BTreeMap<u64, Vec<i64>> = BTreeMap::new();
        for leg in contents.concat() {
            ledger.entry(leg.transfer).or_default().push(leg.amount);
        }
        let transfers = self.transfers.borrow().clone();
        for (number, (_, status)) in (0..).zip(&transfers) {
            let amounts = ledger.get(&number).cloned().unwrap_or_default();
            let is_whole = amounts.len() == 2 && amounts.iter().sum::<i64>() == 0;
            ensure!(
                *status != Status::Committed || is_whole,
                "the total has changed: transfer {number} has the amounts {amounts:?}"
            );
        }
        for id in IDS {
            let is_own = |number: &u64| transfers[*number as usize].0 == id;
            let last = ledger.keys().copied().rfind(is_own);
            let journaled = journal.iter().map(|leg| leg.transfer).rfind(is_own);
            let place = self.ledger.partitions[0];
            let fetch = async move |client: Client| client.committed(id, Some(place)).await;
            let offset = insist(async || venue.call(self.world.routing(), fetch).await)
                .await?
                .pop();
            let offset = offset.map(|commit| commit.offset);
            ensure!(
                (journaled, offset) == (last, last.map(Offset)),
                "the last transfer of {id} is {last:?}; its journal has {journaled:?}, its offset {offset:?}"
            );
        }
        self.world
            .count("bank: transfers verified", ledger.len() as u64);
        self.world.count(
            "bank: journal records compacted away",
            (ledger.len() - journal.len()) as u64,
        );
        Ok(())
    }
}

/// Tries until it has probably met the one node that can answer.
async fn insist<T>(attempt: impl AsyncFn() -> Result<T, Error>) -> Result<T, String> {
    for _ in 0..40 {
        if let Ok(value) = attempt().await {
            return Ok(value);
        }
    }
    attempt().await.map_err(|error| error.to_string())
}
