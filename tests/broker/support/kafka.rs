//! A raw Kafka client: one connection, and requests in whichever version a test names.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};

use bytes::Bytes;
use kafka_protocol::messages::create_topics_request::{CreatableTopic, CreatableTopicConfig};
use kafka_protocol::messages::create_topics_response::CreatableTopicResult;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::list_offsets_response::ListOffsetsPartitionResponse;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::metadata_response::MetadataResponseTopic;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::produce_response::PartitionProduceResponse;
use kafka_protocol::messages::{
    BrokerId, CreateTopicsRequest, FetchRequest, ListOffsetsRequest, MetadataRequest,
    ProduceRequest, RequestHeader, ResponseHeader, TopicName,
};
use kafka_protocol::protocol::{Decodable, HeaderVersion, Request, StrBytes};
use kafka_protocol::records::{Record, RecordBatchDecoder};
use millrace_model::batch::BatchBuilder;

use super::{Broker, PATIENCE};

pub struct Kafka {
    pub stream: TcpStream,
    pub client_id: StrBytes,
    correlation_id: i32,
}

/// A request that has been sent. Replies must be received in the order of sending.
#[must_use]
pub struct Sent<R> {
    version: i16,
    correlation_id: i32,
    request: std::marker::PhantomData<R>,
}

impl Broker {
    pub fn kafka(&self) -> Kafka {
        Kafka::connect(self.listener("kafka").unwrap())
    }
}

impl Kafka {
    pub fn connect(address: SocketAddr) -> Self {
        let stream = TcpStream::connect(address).unwrap();
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.set_write_timeout(Some(PATIENCE)).unwrap();
        Self {
            stream,
            client_id: "tests".into(),
            correlation_id: 0,
        }
    }

    /// A whole frame, which is not sent.
    pub fn frame<R: Request>(&mut self, version: i16, request: &R) -> (Vec<u8>, Sent<R>) {
        use kafka_protocol::protocol::Encodable;
        self.correlation_id += 1;
        let header = RequestHeader::default()
            .with_request_api_key(R::KEY)
            .with_request_api_version(version)
            .with_correlation_id(self.correlation_id)
            .with_client_id(Some(self.client_id.clone()));
        let mut frame = vec![0; 4];
        (header.encode(&mut frame, R::header_version(version))).unwrap();
        request.encode(&mut frame, version).unwrap();
        let length = frame.len() as u32 - 4;
        frame[..4].copy_from_slice(&length.to_be_bytes());
        let sent = Sent {
            version,
            correlation_id: self.correlation_id,
            request: std::marker::PhantomData,
        };
        (frame, sent)
    }

    #[track_caller]
    pub fn send<R: Request>(&mut self, version: i16, request: &R) -> Sent<R> {
        let (frame, sent) = self.frame(version, request);
        self.stream.write_all(&frame).unwrap();
        sent
    }

    /// The next frame, without its length.
    pub fn try_receive_frame(&mut self) -> io::Result<Bytes> {
        let mut length = [0; 4];
        self.stream.read_exact(&mut length)?;
        let mut frame = vec![0; u32::from_be_bytes(length) as usize];
        self.stream.read_exact(&mut frame)?;
        Ok(frame.into())
    }

    #[track_caller]
    pub fn receive<R: Request>(&mut self, sent: Sent<R>) -> R::Response {
        let mut frame = self.try_receive_frame().expect("a reply");
        let header_version = R::Response::header_version(sent.version);
        let header = ResponseHeader::decode(&mut frame, header_version).unwrap();
        assert_eq!(header.correlation_id, sent.correlation_id);
        let response = R::Response::decode(&mut frame, sent.version).unwrap();
        assert!(frame.is_empty(), "bytes trail a reply");
        response
    }

    #[track_caller]
    pub fn call<R: Request>(&mut self, version: i16, request: &R) -> R::Response {
        let sent = self.send(version, request);
        self.receive(sent)
    }

    /// Asserts that the broker closes the connection without another reply.
    #[track_caller]
    pub fn assert_closed(&mut self) {
        use io::ErrorKind::{ConnectionReset, UnexpectedEof};
        let kind = self.try_receive_frame().expect_err("no reply").kind();
        assert!(matches!(kind, UnexpectedEof | ConnectionReset), "{kind}");
    }

    #[track_caller]
    pub fn try_create(&mut self, topic: CreatableTopic) -> CreatableTopicResult {
        let request = CreateTopicsRequest::default().with_topics(vec![topic]);
        self.call(7, &request).topics.remove(0)
    }

    #[track_caller]
    pub fn create(&mut self, topic: &str, partitions: i32, configs: &[(&str, &str)]) {
        let result = self.try_create(new_topic(topic, partitions, configs));
        assert_eq!(result.error_code, 0, "{result:?}");
    }

    /// Without creating it.
    #[track_caller]
    pub fn topic(&mut self, topic: &str) -> MetadataResponseTopic {
        let request = metadata(&[topic]).with_allow_auto_topic_creation(false);
        self.call(12, &request).topics.remove(0)
    }

    #[track_caller]
    pub fn try_produce(
        &mut self,
        topic: &str,
        partition: i32,
        batch: &[u8],
    ) -> PartitionProduceResponse {
        let mut response = self.call(10, &produce(topic, partition, batch));
        response.responses[0].partition_responses.remove(0)
    }

    /// Returns the batch's base offset.
    #[track_caller]
    pub fn produce(&mut self, topic: &str, partition: i32, batch: &[u8]) -> i64 {
        let result = self.try_produce(topic, partition, batch);
        assert_eq!(result.error_code, 0, "{result:?}");
        result.base_offset
    }

    #[track_caller]
    pub fn fetch(&mut self, topic: &str, partition: i32, offset: i64) -> PartitionData {
        let mut response = self.call(12, &fetch(topic, &[(partition, offset)]));
        response.responses[0].partitions.remove(0)
    }

    #[track_caller]
    pub fn list_offset(
        &mut self,
        topic: &str,
        partition: i32,
        timestamp: i64,
    ) -> ListOffsetsPartitionResponse {
        let mut response = self.call(8, &list_offsets(topic, partition, timestamp));
        response.topics[0].partitions.remove(0)
    }
}

pub fn text(text: &str) -> StrBytes {
    StrBytes::from_string(text.into())
}

pub fn name(topic: &str) -> TopicName {
    TopicName(text(topic))
}

pub fn new_topic(topic: &str, partitions: i32, configs: &[(&str, &str)]) -> CreatableTopic {
    let config = |(name, value): &(&str, &str)| {
        CreatableTopicConfig::default()
            .with_name(text(name))
            .with_value(Some(text(value)))
    };
    CreatableTopic::default()
        .with_name(name(topic))
        .with_num_partitions(partitions)
        .with_replication_factor(-1)
        .with_configs(configs.iter().map(config).collect())
}

pub fn metadata(topics: &[&str]) -> MetadataRequest {
    let topic = |topic: &&str| MetadataRequestTopic::default().with_name(Some(name(topic)));
    MetadataRequest::default().with_topics(Some(topics.iter().map(topic).collect()))
}

/// With `acks=all`.
pub fn produce(topic: &str, partition: i32, batch: &[u8]) -> ProduceRequest {
    let partition = PartitionProduceData::default()
        .with_index(partition)
        .with_records(Some(Bytes::copy_from_slice(batch)));
    let topic = TopicProduceData::default()
        .with_name(name(topic))
        .with_partition_data(vec![partition]);
    ProduceRequest::default()
        .with_acks(-1)
        .with_topic_data(vec![topic])
}

/// Of partitions from offsets, without waiting.
pub fn fetch(topic: &str, from: &[(i32, i64)]) -> FetchRequest {
    let partition = |&(partition, offset): &(i32, i64)| {
        FetchPartition::default()
            .with_partition(partition)
            .with_fetch_offset(offset)
            .with_partition_max_bytes(1 << 20)
    };
    let topic = FetchTopic::default()
        .with_topic(name(topic))
        .with_partitions(from.iter().map(partition).collect());
    FetchRequest::default().with_topics(vec![topic])
}

pub fn list_offsets(topic: &str, partition: i32, timestamp: i64) -> ListOffsetsRequest {
    let partition = ListOffsetsPartition::default()
        .with_partition_index(partition)
        .with_timestamp(timestamp);
    let topic = ListOffsetsTopic::default()
        .with_name(name(topic))
        .with_partitions(vec![partition]);
    ListOffsetsRequest::default()
        .with_replica_id(BrokerId(-1))
        .with_topics(vec![topic])
}

/// An unfinished batch of keyless records at time 1000.
pub fn builder(values: &[impl AsRef<[u8]>]) -> BatchBuilder {
    let mut builder = BatchBuilder::new();
    for value in values {
        builder.push(1000, None, Some(value.as_ref()), &[]);
    }
    builder
}

pub fn batch(values: &[impl AsRef<[u8]>]) -> Vec<u8> {
    builder(values).finish()
}

/// The records of uncompressed batches, by a decoder that is not ours.
#[track_caller]
pub fn records(partition: &PartitionData) -> Vec<Record> {
    assert_eq!(partition.error_code, 0);
    let mut bytes = partition.records.clone().expect("records are never null");
    let sets = RecordBatchDecoder::decode_all(&mut bytes).unwrap();
    sets.into_iter().flat_map(|set| set.records).collect()
}

#[track_caller]
pub fn values(partition: &PartitionData) -> Vec<String> {
    let value = |record: Record| String::from_utf8(record.value.unwrap().into()).unwrap();
    records(partition).into_iter().map(value).collect()
}
