//! Numbered records, and which of them a reader must find in the end.

use std::cell::RefCell;
use std::collections::BTreeSet;

use millrace_model::batch::BatchBuilder;
use millrace_state::Placement;
use millrace_state::producers::Producer;

use super::connection::{ADMIN, Broker, served};
use crate::client::{Message, fetch_options};

const KEY: &[u8] = b"number";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Unknown,
    Stored,
    /// It was refused, or its transaction was never committed.
    Absent,
}

#[derive(Default)]
pub struct Ledger {
    /// By the record's number.
    outcomes: RefCell<Vec<Outcome>>,
    pub partitions: RefCell<Vec<Placement>>,
}

pub fn plain_message(value_bytes: u64) -> Message {
    let mut builder = BatchBuilder::new();
    builder.push(1, None, Some(&vec![0; value_bytes as usize]), &[]);
    Message::new(builder.finish(), Producer::Anonymous)
}

impl Ledger {
    /// Adds a record to `builder`, and gives its number.
    pub fn push(&self, builder: &mut BatchBuilder, outcome: Outcome) -> usize {
        let number = self.outcomes.borrow().len();
        self.outcomes.borrow_mut().push(outcome);
        builder.push(1, Some(KEY), Some(&number.to_be_bytes()), &[]);
        number
    }

    pub fn set(&self, number: usize, outcome: Outcome) {
        self.outcomes.borrow_mut()[number] = outcome;
    }

    pub async fn verify(&self, broker: &Broker) {
        let (client, mut found) = (broker.connect(ADMIN), BTreeSet::new());
        for place in self.partitions.take() {
            let mut offset = 0;
            loop {
                let page = served(
                    "a fetch",
                    client.fetch(place, offset, fetch_options(1 << 20)).await,
                );
                for stored in &page.batches {
                    let records = stored.batch().records(1 << 20).unwrap();
                    for record in records.iter().flatten().filter(|it| it.key == Some(KEY)) {
                        let number =
                            usize::from_be_bytes(record.value.unwrap().try_into().unwrap());
                        ensure!(found.insert(number), "record {number} is stored twice");
                    }
                }
                if page.next_offset.0 == offset {
                    break;
                }
                offset = page.next_offset.0;
            }
        }
        for (number, outcome) in self.outcomes.take().into_iter().enumerate() {
            let is_found = found.contains(&number);
            ensure!(
                outcome == Outcome::Unknown || is_found == (outcome == Outcome::Stored),
                "record {number} should be {outcome:?}, and is not"
            );
        }
        broker
            .world
            .count("client: records verified", found.len() as u64);
    }
}
