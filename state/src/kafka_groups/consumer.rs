//! Reads what consumers put in their metadata and assignments, for those who look at a group from
//! outside. Rebalancing never depends on these bytes making sense.

use super::{Member, NAME_BYTES_MAX};

/// The protocol type of groups that share out partitions.
pub const CONSUMER: &str = "consumer";

impl Member {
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
