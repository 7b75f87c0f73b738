//! A message's properties: `name` 0x01 `value` 0x02, repeated. The format has no escapes.

/// Their length is stored in an `i16`.
pub const PROPERTIES_BYTES_MAX: usize = i16::MAX as usize;

const NAME_END: char = '\x01';
const VALUE_END: char = '\x02';

/// The names that mean something to a broker.
pub mod property {
    /// The id that applications see.
    pub const UNIQUE_KEY: &str = "UNIQ_KEY";
    pub const TAG: &str = "TAGS";
    /// Joined by spaces.
    pub const KEYS: &str = "KEYS";
    /// gRPC's `message_group`.
    pub const SHARDING_KEY: &str = "__SHARDINGKEY";
    pub const WAIT: &str = "WAIT";
    pub const CLUSTER: &str = "CLUSTER";
    pub const DELAY_LEVEL: &str = "DELAY";
    pub const DELAY_SECONDS: &str = "TIMER_DELAY_SEC";
    pub const DELAY_MS: &str = "TIMER_DELAY_MS";
    pub const DELIVER_MS: &str = "TIMER_DELIVER_MS";
    pub const IS_HALF: &str = "TRAN_MSG";
    pub const PRODUCER_GROUP: &str = "PGROUP";
    pub const FIRST_CHECK_SECONDS: &str = "CHECK_IMMUNITY_TIME_IN_SECONDS";
    pub const CHECKS: &str = "TRANSACTION_CHECK_TIMES";
    pub const RECEIPT: &str = "POP_CK";
    pub const RETRY_TOPIC: &str = "RETRY_TOPIC";
    pub const ORIGIN_MESSAGE_ID: &str = "ORIGIN_MESSAGE_ID";
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Properties(String);

impl Properties {
    pub fn with_capacity(bytes: usize) -> Self {
        Self(String::with_capacity(bytes))
    }

    /// As they are on the wire. `None` if they are longer than [`PROPERTIES_BYTES_MAX`].
    pub fn parse(text: &str) -> Option<Self> {
        (text.len() <= PROPERTIES_BYTES_MAX).then(|| {
            let mut own = Self::with_capacity(text.len() + 1);
            own.0.push_str(text);
            if !text.is_empty() && !text.ends_with(VALUE_END) {
                own.0.push(VALUE_END);
            }
            own
        })
    }

    /// As they are on the wire. The last 0x02 may be left out there, and is if it must be.
    pub fn as_str(&self) -> &str {
        &self.0[..self.0.len().min(PROPERTIES_BYTES_MAX)]
    }

    /// Like RocketMQ, it passes over one that has no name or no 0x01.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> + Clone {
        let pairs = self.0.split_terminator(VALUE_END);
        pairs.filter_map(|pair| pair.split_once(NAME_END).filter(|it| !it.0.is_empty()))
    }

    /// The last of that name, as clients read it. An empty value counts as none.
    pub fn get(&self, name: &str) -> Option<&str> {
        let named = self.iter().filter(|it| it.0 == name && !it.1.is_empty());
        named.last().map(|(_, value)| value)
    }

    /// Adds one, unless the format cannot hold its text or its size.
    pub fn push(&mut self, name: &str, value: &str) -> bool {
        let is_clean = |text: &str| !text.bytes().any(|byte| matches!(byte, 1 | 2));
        let fits = self.0.len() + name.len() + value.len() + 2 <= PROPERTIES_BYTES_MAX;
        let is_taken = fits && !name.is_empty() && is_clean(name) && is_clean(value);
        if is_taken {
            self.0.extend([name, "\x01", value, "\x02"]);
        }
        is_taken
    }

    /// As [`Properties::push`], in place of any of that name.
    pub fn set(&mut self, name: &str, value: &str) -> bool {
        self.remove(name);
        self.push(name, value)
    }

    pub fn remove(&mut self, name: &str) {
        if self.iter().any(|(own, _)| own == name) {
            let kept = self.iter().filter(|(own, _)| *own != name);
            self.0 = (kept.flat_map(|(name, value)| [name, "\x01", value, "\x02"])).collect();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_text_can_add_a_second_property_or_pass_the_limit() {
        let mut properties = Properties::parse("a\x011\x02junk\x02\x01x\x02a\x012").unwrap();
        assert_eq!(properties.get("a"), Some("2"));
        assert!(!properties.push("b", "1\x02c\x012") && !properties.push("b\x01", "1"));
        assert!(properties.set("a", "3"));
        assert_eq!(properties.as_str(), "a\x013\x02");
        assert!(!properties.push("b", &"x".repeat(PROPERTIES_BYTES_MAX - 6)));
        assert!(properties.push("b", &"x".repeat(PROPERTIES_BYTES_MAX - 7)));
        assert_eq!(properties.as_str().len(), PROPERTIES_BYTES_MAX);
    }
}
