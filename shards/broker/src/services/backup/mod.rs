//! A copy of every log of a running store, as they all were at one moment.
//!
//! ```text
//! format  the bytes of a backup
//! source  a leader's part: pausing, then exporting its log
//! take    the part of the node that was asked: the cut, and the stream of bytes
//! ```
//!
//! One lane affects another only through what it has applied. So if every leader pauses, and
//! none resumes until all have, their applied states are those of one moment, as after a power cut.
//! `offline::restore` makes a store of the bytes.

pub mod format;
mod source;
mod take;

pub use source::Sources;
pub use take::Backup;

use bytes::Bytes;
use millrace_replication::cluster::{Op, decode};

use self::source::StepRequest;
use crate::routing::{Handler, round_trip};

pub fn calls() -> Vec<Handler> {
    vec![Handler {
        op: Op::BACKUP,
        serve: |incoming, request| {
            let responder = incoming.responder_with(|bytes: Bytes| ((), Some(bytes)));
            incoming.router.service::<Sources>().serve(
                incoming.channel.group,
                decode(request)?.0,
                responder,
            );
            Some(())
        },
        decode: |bytes| round_trip::<StepRequest>(bytes).is_some(),
    }]
}
