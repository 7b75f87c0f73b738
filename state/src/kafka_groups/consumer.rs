//! Consumers' metadata and assignments, parsed for describing a group. A rebalance works even if
//! they are malformed.

use std::sync::Arc;

use bytes::BufMut;

use super::limits::NAME_BYTES_MAX;
use super::records::{Member, Protocol};

/// The protocol type of groups that share out partitions.
pub const CONSUMER: &str = "consumer";

impl Member {
    /// Shows a member of another kind of group as a Kafka consumer.
    pub fn consumer(
        id: &str,
        protocol: &str,
        topics: &[String],
        partitions: &[(Arc<str>, u32)],
    ) -> Self {
        let metadata = write_list(topics, |bytes, topic| put_topic(bytes, topic));
        let by_topic: Vec<_> = partitions.chunk_by(|a, b| a.0 == b.0).collect();
        let assignment = write_list(&by_topic, |bytes, run| {
            put_topic(bytes, &run[0].0);
            bytes.put_u32(run.len() as u32);
            run.iter().for_each(|(_, number)| bytes.put_u32(*number));
        });
        let name = protocol.into();
        Self {
            id: id.into(),
            protocols: [Protocol { name, metadata }].into(),
            assignment,
            ..Self::default()
        }
    }

    /// Rewrites a consumer's metadata and assignment with only the topics that `keeps` accepts. All
    /// else in them is dropped, since it may name other topics.
    pub fn retain_topics(&mut self, protocol: &str, keeps: impl Fn(&str) -> bool) {
        let topics = self.topics().into_iter().flatten().filter(|it| keeps(it));
        let topics = Vec::from_iter(topics.map(str::to_owned));
        let mut assigned = self.partitions().unwrap_or_default();
        assigned.retain(|(topic, _)| keeps(topic));
        self.assignment = write_list(&assigned, |bytes, (topic, numbers)| {
            put_topic(bytes, topic);
            bytes.put_u32(numbers.len() as u32);
            numbers.iter().for_each(|number| bytes.put_i32(*number));
        });
        self.protocols = Self::consumer(&self.id, protocol, &topics, &[]).protocols;
    }

    /// The topics that a consumer subscribes to, or `None` if its metadata is malformed.
    pub fn topics(&self) -> Option<Vec<&str>> {
        let mut reader = Reader::after_version(&self.protocols.first()?.metadata)?;
        reader.array(Reader::topic)
    }

    /// A consumer's partitions by topic, or `None` if its assignment is absent or malformed.
    pub fn partitions(&self) -> Option<Vec<(&str, Vec<i32>)>> {
        let mut reader = Reader::after_version(&self.assignment)?;
        reader.array(|reader| Some((reader.topic()?, reader.array(Reader::number)?)))
    }
}

/// Version 0 of either layout: the list, and no user data.
fn write_list<T>(items: &[T], put: impl Fn(&mut Vec<u8>, &T)) -> Arc<[u8]> {
    let mut bytes = vec![0, 0];
    bytes.put_u32(items.len() as u32);
    items.iter().for_each(|item| put(&mut bytes, item));
    bytes.put_u32(0);
    bytes.into()
}

fn put_topic(bytes: &mut Vec<u8>, topic: &str) {
    bytes.put_u16(topic.len() as u16);
    bytes.put_slice(topic.as_bytes());
}

/// Every version of both layouts begins with the same list.
struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn after_version(bytes: &'a [u8]) -> Option<Self> {
        bytes.get(2..).map(Self)
    }

    fn number(&mut self) -> Option<i32> {
        let bytes = self.0.split_off(..4)?;
        Some(i32::from_be_bytes(bytes.try_into().ok()?))
    }

    fn topic(&mut self) -> Option<&'a str> {
        let length = i16::from_be_bytes(self.0.split_off(..2)?.try_into().ok()?);
        let bytes = self.0.split_off(..usize::try_from(length).ok()?)?;
        let topic = str::from_utf8(bytes).ok()?;
        (topic.len() <= NAME_BYTES_MAX).then_some(topic)
    }

    fn array<T>(&mut self, item: impl Fn(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        let count = u32::try_from(self.number()?).ok()?;
        let mut items = Vec::new();
        for _ in 0..count {
            items.push(item(self)?);
        }
        Some(items)
    }
}
