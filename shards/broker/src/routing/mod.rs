//! Where lanes are, and how requests get to them.

mod append_queue;
mod fair_queue;
mod forwarded;
mod incoming;
mod local_lane;
mod rights_age;
mod router;
mod routes;

pub use append_queue::{AppendSink, Routing};
pub use incoming::{Handler, Incoming, round_trip};
pub use local_lane::LocalLane;
pub use router::{Call, LaneCall, Router};
pub use routes::{EpochMismatch, Routes};
