//! The client that creates, changes, truncates and deletes topics, one change at a time.

use millrace_state::Outcome;
use millrace_state::topics::{Expect, TopicChange};

use crate::node::Node;
use crate::world::World;

const NAMES: [&str; 3] = ["a", "b", "c"];
const PARTITIONS_MAX: u32 = 4;

/// Values are spelled as the broker shows them.
const SETTINGS: [&[(&str, &str)]; 10] = [
    &[],
    &[("retention", "500ms")],
    &[("retention", "3s"), ("index_keys", "true")],
    &[("retention", "forever")],
    &[("retention_bytes", "4000")],
    &[("retention_bytes", "30000"), ("compression", "zstd")],
    &[
        ("cleanup_policy", "compact"),
        ("tombstone_retention", "1s"),
        ("segment.ms", "100"),
        ("index_keys", "true"),
    ],
    &[
        ("cleanup_policy", "compact"),
        ("tombstone_retention", "1s"),
        ("segment.ms", "100"),
        ("compression", "zstd"),
    ],
    &[
        ("cleanup_policy", "delete,compact"),
        ("tombstone_retention", "1s"),
        ("segment.ms", "100"),
        ("retention", "5s"),
    ],
    &[("compression", "zstd")],
];

pub async fn change_any_topic(node: &Node) {
    let world = &node.world;
    let name = world.pick(&NAMES);
    let held = world
        .topics
        .borrow()
        .get(name)
        .map(|topic| topic.partitions.len() as u32);
    let change = match (held, world.number(..5)) {
        (Some(_), 0) => TopicChange::Delete,
        (Some(_), 1) => TopicChange::Truncate {
            revision: None,
            instance: None,
        },
        (Some(held), _) => define(
            world,
            Expect::Present,
            (held + world.pick(&[0, 1])).min(PARTITIONS_MAX),
        ),
        (None, _) => define(world, Expect::Absent, world.pick(&[1, 1, 2, 3])),
    };
    change_topic(node, name, change).await;
}

pub fn define(world: &World, expect: Expect, partitions: u32) -> TopicChange {
    // With it, each level of acks asks for a durability of its own.
    let settings = world
        .pick(&SETTINGS)
        .iter()
        .chain(&[("durability", "persisted")]);
    TopicChange::Define {
        expect,
        partitions: Some(partitions),
        settings: settings
            .map(|(name, value)| (name.to_string(), value.to_string()))
            .collect(),
    }
}

/// Does nothing while an earlier change is in doubt, which only a restart settles.
pub async fn change_topic(node: &Node, name: &str, change: TopicChange) {
    let world = &node.world;
    if world.topics.borrow().has_doubt() {
        return;
    }
    tracing::debug!(name, ?change, "changing a topic");
    world.count("client: topic changes", 1);
    world.topics.borrow_mut().ask(name, &change);
    let result = node.client().change_topic(name, change).await;
    if let Err(error) = &result {
        world.excuse("a topic change", error);
        if error.outcome() == Outcome::Unknown {
            return;
        }
    }
    node.settle_topics(Some(result.is_ok()));
}
