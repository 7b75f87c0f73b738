//! The clients that commit offsets, and their model. Each has a group of its own.

use std::collections::{BTreeMap, BTreeSet};

use millrace_broker::api::{NewOffset, NewOffsets};
use millrace_model::Offset;
use millrace_state::{Error, Outcome, PartitionId};

use crate::node::Node;
use crate::partition::Status;

type Offsets = BTreeMap<PartitionId, u64>;

/// For each group, every state that it may be in. A change in doubt adds one; a read leaves one.
#[derive(Default)]
pub struct Groups(BTreeMap<u8, BTreeSet<Offsets>>);

impl Groups {
    fn states(&mut self, client: u8) -> &mut BTreeSet<Offsets> {
        self.0
            .entry(client)
            .or_insert_with(|| [Offsets::new()].into())
    }
}

fn group_of(client: u8) -> String {
    format!("group-{client}")
}

/// Commits to several partitions at once, or now and then deletes their commits.
pub async fn commit(node: &Node, client: u8) {
    let (world, deletes) = (&node.world, node.world.one_in(6));
    let (mut offsets, mut named) = (NewOffsets::default(), Offsets::new());
    let places = world.topics.borrow().live_places();
    for place in places.into_iter().filter(|_| world.one_in(2)) {
        let (target, offset) = (world.targets(place.id).read, world.number(..));
        let new = NewOffset {
            partition: target.partition,
            offset: (!deletes).then_some(Offset(offset)),
            leader_epoch: -1,
            metadata: &"m".repeat(world.pick(&[0, 0, 10, 3000])),
        };
        offsets.add(&target.topic, new).unwrap();
        named.insert(place.id, offset);
    }
    tracing::debug!(client, ?named, deletes, "committing");
    world.count("client: offset commits", 1);

    let before = world.groups.borrow_mut().states(client).clone();
    let change = |mut state: Offsets| {
        state.retain(|id, _| !named.contains_key(id));
        state.extend(named.iter().filter(|_| !deletes));
        state
    };
    let after: BTreeSet<Offsets> = before.iter().cloned().map(change).collect();
    world
        .groups
        .borrow_mut()
        .states(client)
        .extend(after.clone());
    let states = match node.client().commit(&group_of(client), offsets).await {
        Ok(()) => after,
        Err(error) => {
            let is_retiring = |id: &PartitionId| world.partition(*id).status != Status::Live;
            if error != Error::PartitionRetired || !named.keys().any(is_retiring) {
                ensure!(error != Error::StorageFull, "a full disk refused a commit");
                world.excuse("a commit", &error);
            }
            if error.outcome() == Outcome::Unknown {
                return;
            }
            before
        }
    };
    *world.groups.borrow_mut().states(client) = states;
}

pub async fn read_commits(node: &Node, client: u8) {
    let world = &node.world;
    let live_before = world.topics.borrow().live_places();
    let found: Offsets = match node.client().committed(&group_of(client), None).await {
        Ok(found) => found
            .iter()
            .map(|commit| (commit.partition, commit.offset.0))
            .collect(),
        Err(error) => return world.excuse("a read of commits", &error),
    };
    // A reply leaves out the commits of deleted topics, so those are looked for in the lanes.
    for id in found.keys().chain(&stored_commits(node, &group_of(client))) {
        ensure!(
            live_before.iter().any(|place| place.id == *id),
            "group {client}: a commit to the deleted partition {id} has returned"
        );
    }
    let is_live = |id: &&PartitionId| world.partition(**id).status == Status::Live;
    let matches = |state: &Offsets| {
        (state.keys().chain(found.keys()).filter(is_live)).all(|id| state.get(id) == found.get(id))
    };
    let mut groups = world.groups.borrow_mut();
    let states = groups.states(client);
    ensure!(
        states.iter().any(matches),
        "group {client} has {found:?}, and none of {states:?}: commits are lost"
    );
    states.retain(matches);
    world.count("client: commits verified", found.len() as u64);
}

fn stored_commits(node: &Node, group: &str) -> Vec<PartitionId> {
    let mut ids = Vec::new();
    for lane in node.shards.iter().flat_map(|shard| shard.lanes()) {
        ids.extend(
            lane.state()
                .offsets()
                .of_group(group)
                .map(|commit| commit.partition),
        );
    }
    ids
}
