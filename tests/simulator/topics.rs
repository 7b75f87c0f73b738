//! The model of the catalog: the topics as last acknowledged, and at most one change in doubt.

use std::collections::BTreeMap;
use std::time::Duration;

use millrace_state::catalog::Definition;
use millrace_state::topics::TopicChange;
use millrace_state::{Catalog, PartitionId, Placement};

use crate::partition::{Leave, Partition, Status};

#[derive(Default)]
pub struct Topics {
    defined: BTreeMap<String, Definition>,
    leaves: BTreeMap<String, Leave>,
    /// Every partition that ever was, the retired ones too.
    partitions: BTreeMap<PartitionId, Partition>,
    in_doubt: Option<(String, TopicChange)>,
}

impl Topics {
    pub fn get(&self, name: &str) -> Option<&Definition> {
        self.defined.get(name)
    }

    pub fn names(&self) -> Vec<String> {
        self.defined.keys().cloned().collect()
    }

    pub fn partition(&mut self, id: PartitionId) -> &mut Partition {
        self.partitions
            .get_mut(&id)
            .expect("clients use only partitions that they were told of")
    }

    pub fn live_places(&self) -> Vec<Placement> {
        self.defined
            .values()
            .flat_map(|topic| topic.partitions.clone())
            .collect()
    }

    pub fn all_places(&self) -> Vec<Placement> {
        self.partitions
            .values()
            .map(|partition| partition.place)
            .collect()
    }

    pub fn has_doubt(&self) -> bool {
        self.in_doubt.is_some()
    }

    pub fn node_stopped(&mut self, cleanly: bool) {
        self.partitions
            .values_mut()
            .for_each(|partition| partition.node_stopped(cleanly));
    }

    /// From now on the change may take effect.
    pub fn ask(&mut self, name: &str, change: &TopicChange) {
        if !self.defined.contains_key(name) {
            self.leaves.remove(name);
        }
        let leave = self.leaves.entry(name.to_owned()).or_default();
        if let TopicChange::Define { settings, .. } = change {
            settings
                .iter()
                .for_each(|(name, value)| widen(leave, name, value));
        }
        let leave = *leave;
        for place in self.places_of(name) {
            let partition = self.partition(place.id);
            partition.leave = leave;
            if !matches!(change, TopicChange::Define { .. }) {
                partition.status = Status::Exhausted;
            }
        }
        self.in_doubt = Some((name.to_owned(), change.clone()));
    }

    /// Checks the broker's catalog, which settles the change in doubt. `happened` is what the
    /// client was told of that change, if anything.
    pub fn settle(&mut self, catalog: &Catalog, happened: Option<bool>) {
        if let Some((name, change)) = self.in_doubt.take() {
            let found = catalog.topic(&name).ok().map(|topic| &topic.definition);
            let is_unchanged = found == self.get(&name);
            let is_right = match happened {
                Some(false) => is_unchanged,
                None if is_unchanged => true,
                _ => self.is_result(&name, &change, found),
            };
            ensure!(
                is_right,
                "{change:?} made {found:?} of {:?}",
                self.get(&name)
            );
            self.replace(&name, found);
        }
        let found = || catalog.topics().map(|topic| &topic.definition);
        ensure!(
            found().eq(self.defined.values()),
            "the topics are {:?}, and should be {:?}",
            found().collect::<Vec<_>>(),
            self.defined
        );
    }

    fn is_result(&self, name: &str, change: &TopicChange, found: Option<&Definition>) -> bool {
        let old = self.places_of(name);
        let are_new = |places: &[Placement]| {
            places
                .iter()
                .all(|place| !self.partitions.contains_key(&place.id))
        };
        match (change, found) {
            (TopicChange::Delete, None) => true,
            (TopicChange::Truncate { .. }, Some(found)) => {
                found.partitions.len() == old.len() && are_new(&found.partitions)
            }
            (
                TopicChange::Define {
                    partitions,
                    settings,
                    ..
                },
                Some(found),
            ) => {
                let mut given = self
                    .get(name)
                    .map(|old| (*old.given).clone())
                    .unwrap_or_default();
                given.extend(settings.iter().cloned());
                *found.given == given
                    && Some(found.partitions.len() as u32) == *partitions
                    && found.partitions.strip_prefix(&old[..]).is_some_and(are_new)
            }
            _ => false,
        }
    }

    fn replace(&mut self, name: &str, found: Option<&Definition>) {
        for place in self.places_of(name) {
            self.partition(place.id).status = Status::Retired;
        }
        self.defined.remove(name);
        self.defined
            .extend(found.map(|found| (name.to_owned(), found.clone())));
        for place in self.places_of(name) {
            let new = || Partition::new(place, self.leaves[name]);
            self.partitions.entry(place.id).or_insert_with(new).status = Status::Live;
        }
    }

    fn places_of(&self, name: &str) -> Vec<Placement> {
        self.get(name)
            .map(|topic| topic.partitions.clone())
            .unwrap_or_default()
    }
}

fn widen(leave: &mut Leave, setting: &str, value: &str) {
    fn least<T: Ord>(old: Option<T>, new: Option<T>) -> Option<T> {
        old.into_iter().chain(new).min()
    }
    match setting {
        "retention" => {
            leave.retention =
                least::<Duration>(leave.retention, humantime::parse_duration(value).ok())
        }
        "retention_bytes" => {
            leave.retention_bytes = least(leave.retention_bytes, value.parse().ok())
        }
        "cleanup_policy" => leave.compacts |= value.contains("compact"),
        _ => {}
    }
}
