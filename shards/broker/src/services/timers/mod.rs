//! Timers: records that join their partition at a set time.
//!
//! ```text
//! feature      what a lane keeps of them beside its replicated state
//! intake       splitting a published batch into timers
//! due_timers   the timers that are nearly due, in the leader's memory
//! firing       the task that reads those ahead and appends them on time
//! recall       withdrawing a timer
//! search       finding timers by key
//! ```

mod due_timers;
mod feature;
mod firing;
mod intake;
mod metrics;
mod recall;
mod search;

use std::rc::Rc;

use super::records::Reader;
use crate::lane::Lane;
use crate::routing::Handler;

pub use feature::Timers;
pub use intake::find_timers;
pub use metrics::samples;
pub use recall::Recall;
pub use search::search;

/// Makes the feature for a lane that has opened.
pub fn attach(lane: &Rc<Lane>, reader: Rc<Reader>) -> Rc<Timers> {
    let timers = Rc::new(Timers::new(lane.clone(), reader));
    lane.listen(&timers);
    lane.spawn(timers.clone().fire_timers());
    timers
}

pub fn calls() -> Vec<Handler> {
    vec![Handler::of::<Recall>()]
}
