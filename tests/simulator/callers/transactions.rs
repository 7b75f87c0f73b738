//! A producer that hangs up anywhere in its transactions, of either protocol.

use std::rc::Rc;
use std::time::Duration;

use millrace_broker::api::{
    AddGroupToTransaction, AddPartitionsToTransaction, CheckTransaction, DescribeTransaction,
    EndTransaction, GroupMember, InitTransactions, StageOffsets, TransactionProtocol,
};
use millrace_model::batch::BatchBuilder;
use millrace_state::producers::Producer;
use millrace_state::transactions::{Decision, Init, TxnError};
use millrace_state::{Error, Placement};

use super::connection::{ADMIN, Broker, served};
use super::records::{Ledger, Outcome};
use crate::client::{Client, Message, non_member};

/// Of the topic, the producer and the group.
const NAME: &str = "transacted";

pub async fn run_producer(broker: Rc<Broker>, ledger: Rc<Ledger>) {
    let (topic, world) = (broker.add_topic(NAME, 3, &[]).await, &broker.world);
    ledger.partitions.borrow_mut().extend(&topic.partitions);
    let step = async |client: &Client| {
        let protocol = world.pick(&[TransactionProtocol::Wire, TransactionProtocol::Kafka]);
        let decision = world.pick(&[Decision::Commit, Decision::Commit, Decision::Abort]);
        let work = transact(
            client,
            &ledger,
            world.pick(&topic.partitions),
            protocol,
            decision,
        );
        match broker
            .attempt(client, "hang-ups: transactions", work)
            .await?
        {
            // The transaction that it last abandoned is being aborted.
            Err(Error::Transaction(TxnError::Concurrent)) => {}
            result => {
                served(&format!("a {protocol:?} transaction"), result);
                world.count("transactions: ended", 1);
            }
        }
        world.sleep_ms(..100).await;
        Ok(())
    };
    broker.repeat(ADMIN, step).await;
}

async fn transact(
    client: &Client,
    ledger: &Ledger,
    place: Placement,
    protocol: TransactionProtocol,
    decision: Decision,
) -> Result<(), Error> {
    let (caller, is_kafka) = (&client.caller, protocol == TransactionProtocol::Kafka);
    let init = Init {
        timeout_ms: 2000,
        current: None,
        epoch_max: 1000,
    };
    let who = caller
        .send(InitTransactions {
            id: NAME,
            init,
            begins: !is_kafka,
            protocol,
        })
        .await?;
    let (id, mut builder) = (who.producer, BatchBuilder::new());
    let producer = if is_kafka {
        let (target, mut add) = (
            client.target(place)?,
            AddPartitionsToTransaction::new(who.clone()),
        );
        add.add(&target.topic, target.partition)?;
        caller.send(add).await?;
        caller
            .send(AddGroupToTransaction {
                who: who.clone(),
                group: NAME,
            })
            .await?;
        let stage = StageOffsets {
            who: who.clone(),
            group: NAME,
            member: GroupMember::Kafka(non_member()),
            offsets: client.offsets(place, 1)?,
        };
        served("staging offsets", caller.send(stage).await?);
        let epoch = who.epoch as i16;
        builder.set_producer(id.0, epoch, 0);
        builder.set_transactional();
        Producer::Transactional {
            id,
            epoch,
            sequence: 0,
        }
    } else {
        caller.send(CheckTransaction { who: &who }).await?;
        Producer::NamedTransactional {
            name: NAME.into(),
            id,
            epoch: who.epoch,
            sequence: 1,
        }
    };
    let number = ledger.push(&mut builder, Outcome::Absent);
    let mut message = Message::new(builder.finish(), producer);
    message.transactional_id = Some(NAME);
    client.publish(place, message).await?;
    caller
        .send(DescribeTransaction {
            id: NAME,
            protocol,
            with_first_offsets: true,
        })
        .await?;
    let note = |outcome| {
        if decision == Decision::Commit {
            ledger.set(number, outcome);
        }
    };
    note(Outcome::Unknown);
    let kafka_connected_at = is_kafka.then_some(Duration::ZERO);
    caller
        .send(EndTransaction {
            who: &who,
            decision,
            kafka_connected_at,
        })
        .await?;
    note(Outcome::Stored);
    Ok(())
}
