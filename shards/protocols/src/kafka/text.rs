//! Strings for Kafka's messages.

use kafka_protocol::protocol::StrBytes;

pub(super) fn text(text: impl Into<String>) -> StrBytes {
    StrBytes::from_string(text.into())
}
