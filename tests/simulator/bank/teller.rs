//! The producers of the bank. One that meets any trouble starts a new epoch.

use std::collections::BTreeMap;
use std::time::Duration;

use millrace_broker::api::{
    AddGroupToTransaction, AddPartitionsToTransaction, EndTransaction, GroupMember,
    InitTransactions, Isolation, Routing, StageOffsets, TransactionProtocol,
};
use millrace_model::batch::BatchBuilder;
use millrace_state::producers::Producer;
use millrace_state::transactions::{Decision, Init, Transactor, TxnError, Visibility};
use millrace_state::{Error, PartitionId, Placement, Topic};

use super::{Bank, IDS, Leg, Status, Venue};
use crate::client::{Client, Message, non_member};

const TRIES_MAX: usize = 12;

struct Teller<'a, V> {
    bank: &'a Bank,
    venue: &'a V,
    id: &'static str,
    /// A Kafka producer runs many transactions in one epoch, and must find each leader itself.
    is_kafka: bool,
    sequences: BTreeMap<PartitionId, u32>,
}

impl Bank {
    pub async fn run_teller(&self, venue: &impl Venue, number: usize, transfers: u64) {
        let world = &self.world;
        let mut teller = Teller {
            bank: self,
            venue,
            id: IDS[number % IDS.len()],
            is_kafka: world.one_in(2),
            sequences: BTreeMap::new(),
        };
        let mut held = None;
        for _ in 0..transfers {
            let who = match held.take().filter(|_| teller.is_kafka) {
                Some(who) => Ok(who),
                None => teller.init().await,
            };
            let result = match &who {
                Ok(who) => teller.transfer(who).await,
                Err(error) => Err(error.clone()),
            };
            match result {
                Ok(()) => held = who.ok(),
                Err(Error::Transaction(TxnError::Fenced { .. })) => {
                    world.count("bank: tellers fenced", 1)
                }
                Err(Error::Transaction(TxnError::Revoked)) => {
                    world.count("bank: transactions revoked", 1)
                }
                Err(_) => world.count("bank: transactions given up", 1),
            }
            world.sleep_ms(..world.pick(&[1, 1, 20, 200])).await;
        }
    }
}

impl<V: Venue> Teller<'_, V> {
    /// A Kafka producer's requests are never passed on: a late copy could be taken for the next transaction's.
    fn routing(&self) -> Routing {
        if self.is_kafka {
            Routing::Redirect
        } else {
            Routing::Forward
        }
    }

    /// Repeats a request whose failure says nothing about the transaction.
    async fn retry<T: Send + 'static>(
        &self,
        routing: Routing,
        work: impl AsyncFnOnce(Client) -> Result<T, Error> + Clone + 'static,
    ) -> Result<T, Error> {
        for _ in 1..TRIES_MAX {
            match self.venue.call(routing, work.clone()).await {
                Err(Error::Transaction(error)) if error != TxnError::Concurrent => {
                    return Err(error.into());
                }
                Err(_) => self.bank.world.sleep_ms(..20).await,
                done => return done,
            }
        }
        self.venue.call(routing, work).await
    }

    async fn init(&mut self) -> Result<Transactor, Error> {
        self.sequences.clear();
        let init = Init {
            timeout_ms: self.bank.world.pick(&[300, 3000, 3000]),
            current: None,
            // Small, so that producer ids change too.
            epoch_max: 20,
        };
        let (id, begins) = (self.id, !self.is_kafka);
        let protocol = match self.is_kafka {
            true => TransactionProtocol::Kafka,
            false => TransactionProtocol::Wire,
        };
        let init = async move |client: Client| {
            client
                .caller
                .send(InitTransactions {
                    id,
                    init,
                    begins,
                    protocol,
                })
                .await
        };
        self.retry(self.routing(), init).await
    }

    async fn transfer(&mut self, who: &Transactor) -> Result<(), Error> {
        let (bank, world) = (self.bank, &self.bank.world);
        let transfer = bank.transfers.borrow().len() as u64;
        bank.transfers
            .borrow_mut()
            .push((self.id, Status::Uncommitted));
        let amount = world.number(1..1000) as i64;
        let mut written = Vec::new();
        for (topic, amount) in [
            (&bank.ledger, -amount),
            (&bank.journal, 0),
            (&bank.ledger, amount),
        ] {
            let leg = Leg { transfer, amount };
            written.push((leg, self.write(who, topic, leg).await?));
        }
        self.send_offset(who, transfer).await?;
        if world.one_in(25) {
            world.sleep_ms(300..900).await;
        }
        let decision = if world.one_in(4) {
            Decision::Abort
        } else {
            Decision::Commit
        };
        let status = || bank.transfers.borrow()[transfer as usize].1;
        let set_status = |status| bank.transfers.borrow_mut()[transfer as usize].1 = status;
        if decision == Decision::Commit {
            set_status(Status::InDoubt);
        }
        let (own, kafka_connected_at) = (who.clone(), self.is_kafka.then_some(Duration::ZERO));
        let end = async move |client: Client| {
            client
                .caller
                .send(EndTransaction {
                    who: &own,
                    decision,
                    kafka_connected_at,
                })
                .await
        };
        let ended = self.retry(self.routing(), end).await;
        if let Err(Error::Transaction(TxnError::Revoked | TxnError::Aborted)) = ended {
            ensure!(
                status() != Status::Committed,
                "an aborted read: transfer {transfer}"
            );
            set_status(Status::Uncommitted);
        }
        ended?;
        if decision == Decision::Abort {
            world.count("bank: aborts", 1);
            return Ok(());
        }
        world.count("bank: commits", 1);
        set_status(Status::Committed);
        for (leg, at) in written {
            self.check_stored(leg, at).await;
        }
        Ok(())
    }

    /// The offset that was acknowledged for a committed leg holds that leg.
    async fn check_stored(&self, leg: Leg, at: (Placement, u64)) {
        let bank = self.bank;
        let Ok(page) = bank.read(self.venue, at, Isolation::Uncommitted).await else {
            return;
        };
        let found = page.batches.first().and_then(|stored| {
            let records = stored.batch().records(1 << 20).unwrap();
            let record = records.iter().flatten().find(|it| it.offset == at.1)?;
            Some((record.value.map(<[u8]>::to_vec), stored.visibility))
        });
        let found = found.map(|(value, fate)| (value.as_deref().map(Leg::decode), fate));
        let later = &bank.transfers.borrow()[leg.transfer as usize + 1..];
        let may_be_compacted =
            bank.journal.partitions.contains(&at.0) && later.iter().any(|(id, _)| *id == self.id);
        ensure!(
            found == Some((Some(leg), Visibility::Visible))
                || (found.is_none() && may_be_compacted),
            "{leg:?} is committed at {at:?}, and is read as {found:?}"
        );
    }

    /// Returns where the record went.
    async fn write(
        &mut self,
        who: &Transactor,
        topic: &Topic,
        leg: Leg,
    ) -> Result<(Placement, u64), Error> {
        let world = &self.bank.world;
        let number = world.number(..topic.partitions.len() as u64) as i64;
        let place = topic.partition(number)?;
        // A Wire v2 publish adds its partition by itself.
        if self.is_kafka {
            let who = who.clone();
            let add = async move |client: Client| {
                let (target, mut add) =
                    (client.target(place)?, AddPartitionsToTransaction::new(who));
                add.add(&target.topic, target.partition)?;
                client.caller.send(add).await
            };
            self.retry(self.routing(), add).await?;
        }
        let next = self.sequences.entry(place.id).or_default();
        let (id, epoch, sequence) = (who.producer, who.epoch as i16, *next);
        *next += 1;
        let (mut builder, value) = (BatchBuilder::new(), leg.encode(world.pick(&[0, 200, 3000])));
        let producer = if self.is_kafka {
            builder.set_producer(id.0, epoch, sequence as i32);
            builder.set_transactional();
            Producer::Transactional {
                id,
                epoch,
                sequence,
            }
        } else {
            Producer::NamedTransactional {
                name: Box::from(&*who.id),
                id,
                epoch: who.epoch,
                sequence: u64::from(sequence) + 1,
            }
        };
        builder.push(1, Some(self.id.as_bytes()), Some(&value), &[]);
        let message = Message::new(builder.finish(), producer);
        let publish = async move |client: Client| client.publish(place, message).await;
        Ok((place, self.retry(self.routing(), publish).await?))
    }

    /// The group has no members, so every teller uses Kafka's requests for this.
    async fn send_offset(&self, who: &Transactor, offset: u64) -> Result<(), Error> {
        let (group, own) = (self.id, who.clone());
        let add = async move |client: Client| {
            client
                .caller
                .send(AddGroupToTransaction { who: own, group })
                .await
        };
        self.retry(Routing::Redirect, add).await?;
        let (who, place) = (who.clone(), self.bank.ledger.partitions[0]);
        let stage = async move |client: Client| {
            let (member, offsets) = (
                GroupMember::Kafka(non_member()),
                client.offsets(place, offset)?,
            );
            let staged = client.caller.send(StageOffsets {
                who,
                group,
                member,
                offsets,
            });
            staged
                .await
                .map(|verdict| verdict.expect("the group has no members"))
        };
        self.retry(Routing::Redirect, stage).await
    }
}
