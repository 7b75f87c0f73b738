//! Records in partitions: checking, appending, reading and deleting them.
//!
//! ```text
//! on the shard that took the request   validate, fetch, filtered_fetch, positions, gather,
//!                                      wait, wait_memory, sessions, conversion, extents
//! on the lane, for requests            append, producers, reader, read, epochs, offsets_by_time,
//!                                      trim, subscriptions
//! on the lane, in the background       retention, compaction
//! ```

mod append;
mod by_lane;
mod compaction;
mod conversion;
mod epochs;
mod extents;
mod fetch;
mod filtered_fetch;
mod gather;
mod offsets_by_time;
mod page;
mod positions;
mod producers;
mod read;
mod reader;
mod retention;
mod sessions;
mod subscriptions;
mod trim;
mod validate;
mod wait;
mod wait_memory;

use std::rc::Rc;

use millrace_runtime::Class;

use crate::lane::{Features, Lane};
use crate::routing::Handler;

pub use append::{Appender, Scheduler, check_alone, check_and_propose};
pub use by_lane::scatter;
pub use conversion::Conversion;
pub use epochs::FindEpochEnd;
pub use extents::{Authority, extents, extents_in_term};
pub use fetch::Fetcher;
pub use gather::{FetchPlan, Fetched};
pub use offsets_by_time::FindByTime;
pub use page::{Allowance, Page, Stored, Want};
pub use positions::{FetchFrom, FetchPosition, Positions};
pub use reader::Reader;
pub use sessions::{Bounds, Outcome, Row, Session, SessionFrom, Table, TopicName};
pub use subscriptions::{ClaimPartition, Subscriptions};
pub use trim::TrimBefore;
pub use validate::{BatchRules, Validator};
pub use wait::Parked;
pub use wait_memory::{NARROW_PARTITIONS_MAX, WaitMemory, WideFetch};

/// Adds the features for records to a lane that has opened.
pub fn attach(lane: &Rc<Lane>, features: &mut Features) -> Rc<Reader> {
    let reader = Rc::new(Reader::new(lane.clone()));
    features.add(reader.clone());
    features.add(Rc::new(Subscriptions::new(lane.clone())));
    lane.spawn_in(Class::Background, retention::run(lane.clone()));
    lane.spawn_in(Class::Background, compaction::run(lane.clone()));
    reader
}

pub fn calls() -> Vec<Handler> {
    vec![
        Handler::of::<ClaimPartition>(),
        Handler::of::<FindByTime>(),
        Handler::of::<FindEpochEnd>(),
        Handler::of::<TrimBefore>(),
        Handler::of::<compaction::CleanOffsets>(),
        Handler::of::<extents::Extents>(),
        Handler::of::<extents::ExtentsInTerm>(),
        Handler::of::<read::ReadPages>(),
        Handler::of::<wait::Cancel>(),
        Handler::of::<wait::Wait>(),
    ]
}
