//! A transactional producer's requests to its coordinator.

use std::net::SocketAddr;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTopic;
use kafka_protocol::messages::{
    AddPartitionsToTxnRequest, EndTxnRequest, FindCoordinatorRequest, InitProducerIdRequest,
    TopicName, TransactionalId,
};

use super::call::{self, Failure, check};
use super::{Kafka, TIMEOUT_MS, address_of, only, text};
use crate::bench::BenchError;
use crate::bench::protocol::Transactor;

const TRANSACTION_KEY: i8 = 1;

pub(super) struct Identity {
    pub(super) id: TransactionalId,
    pub(super) producer: (i64, i16),
    coordinator: SocketAddr,
    topic: TopicName,
    add_version: i16,
    end_version: i16,
}

impl Kafka {
    pub(super) fn take_transactional_id(&self, producer: u32) -> Result<Identity, BenchError> {
        let id = TransactionalId(text(&format!("bench-{:08x}-{producer}", self.plan.run)));
        let find = FindCoordinatorRequest::default()
            .with_key(id.0.clone())
            .with_key_type(TRANSACTION_KEY);
        let init = InitProducerIdRequest::default()
            .with_transactional_id(Some(id.clone()))
            .with_transaction_timeout_ms(TIMEOUT_MS);
        let find_version = self.versions.pick::<FindCoordinatorRequest>(1..=3)?;
        let init_version = self.versions.pick::<InitProducerIdRequest>(0..=4)?;
        let (coordinator, producer) = self.retry(|| {
            let found = self.call(self.server, find_version, &find)?;
            check(found.error_code, found.error_message.as_deref())?;
            let absent = Failure::Refused(ResponseError::CoordinatorNotAvailable, None);
            let coordinator = address_of(&self.metadata()?, found.node_id).ok_or(absent)??;
            let reply = self.call(coordinator, init_version, &init)?;
            check(reply.error_code, None)?;
            Ok((coordinator, (reply.producer_id.0, reply.producer_epoch)))
        })?;
        Ok(Identity {
            id,
            producer,
            coordinator,
            topic: self.topic.clone(),
            add_version: self.versions.pick::<AddPartitionsToTxnRequest>(0..=3)?,
            end_version: self.versions.pick::<EndTxnRequest>(0..=3)?,
        })
    }
}

impl Transactor for Identity {
    fn coordinator(&self) -> SocketAddr {
        self.coordinator
    }

    fn begin(&self, partitions: &[usize]) -> Result<Vec<u8>, BenchError> {
        let topic = AddPartitionsToTxnTopic::default()
            .with_name(self.topic.clone())
            .with_partitions(partitions.iter().map(|number| *number as i32).collect());
        let request = AddPartitionsToTxnRequest::default()
            .with_v3_and_below_transactional_id(self.id.clone())
            .with_v3_and_below_producer_id(self.producer.0.into())
            .with_v3_and_below_producer_epoch(self.producer.1)
            .with_v3_and_below_topics(vec![topic]);
        call::encode(self.add_version, &request)
    }

    fn has_begun(&self, reply: &[u8]) -> Result<bool, BenchError> {
        let reply = call::decode::<AddPartitionsToTxnRequest>(self.add_version, reply)?;
        for partition in &only(&reply.results_by_topic_v3_and_below)?.results_by_partition {
            match check(partition.partition_error_code, None) {
                Err(Failure::Refused(ResponseError::ConcurrentTransactions, _)) => {
                    return Ok(false);
                }
                checked => checked?,
            }
        }
        Ok(true)
    }

    fn commit(&self) -> Result<Vec<u8>, BenchError> {
        let request = EndTxnRequest::default()
            .with_transactional_id(self.id.clone())
            .with_producer_id(self.producer.0.into())
            .with_producer_epoch(self.producer.1)
            .with_committed(true);
        call::encode(self.end_version, &request)
    }

    fn check_committed(&self, reply: &[u8]) -> Result<(), BenchError> {
        let reply = call::decode::<EndTxnRequest>(self.end_version, reply)?;
        Ok(check(reply.error_code, None)?)
    }
}
