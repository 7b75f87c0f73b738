//! The names that RocketMQ's clients see.
//!
//! A topic's name there may have `%` and `|` where Millrace's has `.` and `=`. So the two pairs are
//! swapped, and `%RETRY%g` is `.RETRY.g` to every other protocol.

use std::borrow::Cow;

use millrace_model::NodeId;
use millrace_wire::rocketmq::code;

use super::refusal::Refusal;

/// RocketMQ's default, which scripts for `mqadmin` tend to name.
pub const CLUSTER: &str = "DefaultCluster";
/// The one broker that consumers see, whichever node it stands for.
pub const BROKER: &str = "millrace";
/// A producer whose topic has no route sends by this one's.
pub const TEMPLATE_TOPIC: &str = "TBW102";
pub const TEMPLATE_QUEUES: u32 = 8;
/// The cluster's name and a suffix. It has a route and ACLs, but holds nothing.
pub const REPLY_TOPIC: &str = "DefaultCluster_REPLY_TOPIC";
/// A stored message has one signed byte for the length.
pub const TOPIC_BYTES_MAX: usize = 127;

/// The name under which a node takes only sends.
pub fn sending_broker(node: NodeId) -> String {
    format!("{BROKER}-{node}")
}

fn swap<'a>(
    name: &'a str,
    [dot, equals]: [char; 2],
    [new_dot, new_equals]: [&str; 2],
) -> Cow<'a, str> {
    match name.contains([dot, equals]) {
        true => name
            .replace(dot, new_dot)
            .replace(equals, new_equals)
            .into(),
        false => name.into(),
    }
}

/// Millrace's name for the topic that a client calls `name`.
pub fn stored_name(name: &str) -> Result<Cow<'_, str>, Refusal> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_-%|".contains(&byte);
    match (1..=TOPIC_BYTES_MAX).contains(&name.len()) && name.bytes().all(is_allowed) {
        true => Ok(swap(name, ['%', '|'], [".", "="])),
        false => Err(Refusal::new(
            code::BAD_PARAMETER,
            "a topic's name is 1 to 127 of A-Z a-z 0-9 _ - % |; write a dot as %",
        )),
    }
}

/// What clients call a topic. `None` if its name is too long for them.
pub fn client_name(stored: &str) -> Option<Cow<'_, str>> {
    (stored.len() <= TOPIC_BYTES_MAX).then(|| swap(stored, ['.', '='], ["%", "|"]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_topic_has_one_name_on_each_side() {
        for (client, stored) in [("%RETRY%g", ".RETRY.g"), ("a|b%v1", "a=b.v1"), ("t", "t")] {
            assert_eq!(stored_name(client).unwrap(), stored);
            assert_eq!(client_name(stored).unwrap(), client);
        }
        let long = "t".repeat(128);
        for bad in ["", "a.b", "a=b", "a b", &long] {
            assert!(stored_name(bad).is_err(), "{bad}");
        }
        assert_eq!(client_name(&long), None);
    }
}
