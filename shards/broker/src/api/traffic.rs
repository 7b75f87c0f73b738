//! The bytes that one shard's clients have written to each topic, and read from it.

use std::cell::{Cell, RefCell};

use millrace_runtime::pace_nth;
use millrace_state::{Catalog, Operation, TopicId};
use rustc_hash::FxHashMap;

/// Since the shard started.
#[derive(Clone, Copy, Debug)]
pub struct TopicTraffic {
    pub topic: TopicId,
    pub bytes_in: u64,
    pub bytes_out: u64,
}

/// A topic has a row from its first use until it is deleted. The rows lie together, so that a scrape
/// copies them in one short step.
#[derive(Default)]
pub struct Traffic {
    rows: RefCell<Vec<TopicTraffic>>,
    positions: RefCell<FxHashMap<TopicId, usize>>,
    /// The catalog's sequence when rows were last dropped.
    swept: Cell<u64>,
}

impl Traffic {
    #[inline]
    pub fn count(&self, topic: TopicId, operation: Operation, bytes: usize) {
        let (mut rows, mut positions) = (self.rows.borrow_mut(), self.positions.borrow_mut());
        let at = *positions.entry(topic).or_insert_with(|| {
            rows.push(TopicTraffic {
                topic,
                bytes_in: 0,
                bytes_out: 0,
            });
            rows.len() - 1
        });
        match operation {
            Operation::Write => rows[at].bytes_in += bytes as u64,
            Operation::Read => rows[at].bytes_out += bytes as u64,
        }
    }

    pub fn rows(&self) -> Vec<TopicTraffic> {
        self.rows.borrow().clone()
    }

    /// Only one may run at a time. Rows that are added meanwhile may be newer than `catalog`, and stay.
    pub async fn drop_deleted(&self, catalog: &Catalog) {
        if catalog.may_lag || self.swept.replace(catalog.sequence()) == catalog.sequence() {
            return;
        }
        let count = self.rows.borrow().len();
        for at in (0..count).rev() {
            self.drop_if_deleted(at, catalog);
            pace_nth(at).await;
        }
    }

    fn drop_if_deleted(&self, at: usize, catalog: &Catalog) {
        let (mut rows, mut positions) = (self.rows.borrow_mut(), self.positions.borrow_mut());
        if catalog.topic_by_id(rows[at].topic).is_none() {
            positions.remove(&rows.swap_remove(at).topic);
            positions.extend(rows.get(at).map(|moved| (moved.topic, at)));
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_lite::future::block_on;
    use millrace_state::catalog::CatalogEntry;
    use millrace_state::cluster::Cluster;

    use super::*;

    #[test]
    fn the_rows_of_topics_that_the_catalog_lacks_are_dropped() {
        let (traffic, mut catalog) = (Traffic::default(), Catalog::default());
        (1..100).for_each(|id| traffic.count(TopicId(id), Operation::Write, 1));
        // A forced recovery is the shortest way to a later sequence.
        let mut cluster = Cluster::default();
        cluster.written_off.insert(millrace_state::ReplicaId(1));
        catalog.apply(CatalogEntry::Cluster(cluster)).unwrap();
        block_on(traffic.drop_deleted(&catalog));
        traffic.count(TopicId(50), Operation::Read, 7);
        let rows = traffic.rows();
        assert_eq!((rows.len(), rows[0].bytes_in, rows[0].bytes_out), (1, 0, 7));
    }
}
