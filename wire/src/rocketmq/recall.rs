//! The handle by which a client recalls a timer: RocketMQ's five words, which Java's client reads,
//! and then the timer's partition and id.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RecallHandle {
    /// As clients name it.
    pub topic: String,
    pub broker: String,
    pub due_ms: i64,
    pub unique_key: String,
    pub partition: u32,
    pub id: u64,
}

impl RecallHandle {
    pub fn encode(&self) -> String {
        URL_SAFE.encode(format!(
            "v1 {} {} {} {} {} {}",
            self.topic, self.broker, self.due_ms, self.unique_key, self.partition, self.id
        ))
    }

    pub fn decode(handle: &str) -> Option<Self> {
        let text = String::from_utf8(URL_SAFE.decode(handle).ok()?).ok()?;
        let (text, id) = text.strip_prefix("v1 ")?.rsplit_once(' ')?;
        let (text, partition) = text.rsplit_once(' ')?;
        let mut words = text.splitn(4, ' ');
        Some(Self {
            topic: words.next()?.into(),
            broker: words.next()?.into(),
            due_ms: words.next()?.parse().ok()?,
            unique_key: words.next()?.into(),
            partition: partition.parse().ok()?,
            id: id.parse().ok()?,
        })
    }
}
