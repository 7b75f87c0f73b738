//! The event store: streams of versioned events, each in the partition that its key hashes to.
//!
//! An event is an ordinary record whose entry names its stream and version. The log's key index
//! finds it again; the leader caches recent heads, and checks each append against them.

mod append;
mod heads;
mod metrics;
mod read;
mod snapshots;
mod stream;

use std::rc::Rc;

use super::records::{Appender, Reader};
use crate::lane::{Features, Lane};
use crate::routing::{AppendSink, Handler};

pub use metrics::samples;
pub use read::{CountRetained, EventPosition, EventSelection, ReadEventPage, ReadHeadVersion};
pub use snapshots::{StoreSnapshot, StoredSnapshot};
pub use stream::{EventStream, check_event_sourcing, check_published};

/// Adds the features for event streams to a lane that has opened. Returns what takes its appends.
pub fn attach(
    lane: &Rc<Lane>,
    features: &mut Features,
    reader: Rc<Reader>,
    appender: Appender,
) -> Rc<dyn AppendSink> {
    let snapshots = Rc::new(snapshots::Snapshots::new(lane.clone(), reader.clone()));
    features.add(snapshots.clone());
    features.add(Rc::new(read::EventReader::new(
        lane.clone(),
        reader,
        snapshots,
    )));
    let events = append::EventAppender::attach(lane, appender);
    features.add(events.clone());
    events
}

pub fn calls() -> Vec<Handler> {
    vec![
        Handler::of::<ReadHeadVersion>(),
        Handler::of::<ReadEventPage>(),
        Handler::of::<CountRetained>(),
        Handler::of::<StoreSnapshot>(),
    ]
}
