//! Client connections, in any protocol: frames in, admission by bytes, replies out.
//!
//! ```text
//! listen                accepts a connection, and hands one to another shard
//! connections           the shard's table and sweep; `resources` is what its connections share
//! serve                 one connection's task: its `reader` and its `writer`
//! http2                 the same for a protocol that has streams
//! adapter, reply        what a protocol supplies
//! session               what a protocol is given; `login` has its ways to log in
//! pipeline              the unanswered requests, and the ordered replies
//! send_queue            unordered replies, and frames of the server's own
//! output, spill         large replies, and those of them that wait on disk for a slow reader
//! buffers               what connections hold outside the budgets
//! scrapers              who may read the metrics
//! ```
//!
//! - A frame's header is always read. A large frame reserves its whole size before its body is.
//! - Until its client has logged in, a connection takes only small frames, under a deadline.
//!   `signed_frames` has the exception, for protocols in which the frame itself is the login.
//! - A full budget or pipeline, or an exceeded quota, stops the reading; nothing else grows.
//! - A connection whose requests keep going to one other shard moves there, once it has nothing
//!   outstanding.

mod adapter;
mod buffers;
mod connections;
mod counters;
mod frame_sizes;
pub mod http2;
mod input;
pub mod listen;
mod login;
mod login_state;
mod output;
mod pipeline;
mod place;
mod queued_frames;
mod reader;
mod reply;
mod resources;
mod scrapers;
mod send_queue;
mod serve;
mod session;
mod signed_frames;
mod socket;
mod spill;
mod take_place;
mod timeouts;
mod writer;

pub use adapter::{Adapter, Frame, FrameRejection, PendingReply, Refuse, SignedFrames, Violation};
pub use buffers::Held;
pub use connections::Connections;
pub use counters::{AdapterCounters, Counters};
pub(crate) use input::SMALL_BYTES;
pub use reply::{AfterReply, Reply};
pub use scrapers::{Admission, Scraper, ScraperLogin};
pub use send_queue::{PushError, Pusher};
pub use session::Session;
