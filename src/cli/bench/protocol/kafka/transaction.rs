//! A transactional producer's requests to its coordinator.

use std::net::SocketAddr;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::add_partitions_to_txn_request::AddPartitionsToTxnTopic;
use kafka_protocol::messages::{
    AddPartitionsToTxnRequest, EndTxnRequest, TopicName, TransactionalId,
};

use super::call::{self, Failure, check, only};
use crate::cli::bench::error::BenchError;
use crate::cli::bench::protocol::traits::Transactor;

pub(super) struct Identity {
    pub(super) id: TransactionalId,
    pub(super) producer: (i64, i16),
    pub(super) coordinator: SocketAddr,
    pub(super) topic: TopicName,
    pub(super) add_version: i16,
    pub(super) end_version: i16,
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
