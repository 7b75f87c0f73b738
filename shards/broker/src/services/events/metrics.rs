//! The metrics of event streams, and of the key index that finds them.

use millrace_runtime::Metric;

use super::append::EventAppender;
use super::read::EventReader;
use crate::lane::Feature;
use crate::routing::Router;

pub fn samples(router: &Router) -> Vec<Metric> {
    let mut samples = Vec::new();
    for appender in router.features::<EventAppender>() {
        let lane = appender.lane().id;
        if let Some(reader) = router.feature(lane) {
            samples.extend(
                metrics(&appender, &reader)
                    .into_iter()
                    .map(|metric| metric.label("lane", lane)),
            );
        }
    }
    samples
}

#[rustfmt::skip]
fn metrics(appender: &EventAppender, reader: &EventReader) -> Vec<Metric> {
    let (lane, snapshots) = (appender.lane(), &reader.snapshots);
    let log = lane.log().stats();
    vec![
        Metric::counter("stream_appends", "Events appended to streams", appender.appended.get()),
        Metric::counter("stream_conflicts", "Events refused for their version or identity", appender.conflicts.get()),
        Metric::counter("stream_reads", "Pages of events read from streams", reader.reads.get()),
        Metric::counter("stream_snapshots", "Snapshots of streams saved", snapshots.saved.get()),
        Metric::counter("stream_head_loads", "Heads and event ids that an append did not find in the cache", appender.head_loads.get()),
        Metric::gauge("stream_heads_cached", "Heads and event ids in the cache", appender.heads.borrow().len() as u64),
        Metric::gauge("stream_reserved_events", "Events of open transactions", lane.state().streams().reserved_count() as u64),
        Metric::gauge("key_index_runs", "Files of the key index", log.key_runs),
        Metric::counter("key_index_block_reads", "Blocks of the key index read from disk for look-ups", log.key_block_reads),
        Metric::counter("key_searches", "Partitions searched for a key", lane.counters.key_searches.get()),
        Metric::counter("key_scanned_bytes", "Bytes that searches for a key read for want of an index", lane.counters.key_scanned_bytes.get()),
    ]
}
