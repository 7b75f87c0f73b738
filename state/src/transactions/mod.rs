//! Transactions, for every protocol.
//!
//! ```text
//! coordinator   on the id's slot: epochs, the participants, and the decision
//! participants  on each lane that a transaction touches: what is pending there
//! aborted       which records of a lane readers must pass over
//! owner         the user whom a producer belongs to
//! types         what the coordinator and the participants both use
//! rows          their checkpoint rows
//! ```
//!
//! - The coordinator numbers each transaction, and records a participant before its first change.
//! - A lane takes changes only from a transaction that is open there, and never opens a number
//!   that it has closed.
//! - The decision is one entry. Markers are repeated until every participant has confirmed them.

mod aborted;
mod coordinator;
mod owner;
mod participants;
mod rows;
#[cfg(test)]
mod tests;
mod types;

pub use aborted::{ABORTS_MAX, Aborts, Horizon};
pub use coordinator::{
    Coordinator, CoordinatorStep, IDS_MAX, Init, Phase, Revocation, Transaction, id_bytes,
};
pub use owner::{has_owner, may_act_as};
pub(crate) use participants::AppendedBatch;
pub use participants::{
    Enlistment, Member, OPENING_BYTES, OpenTransaction, ParticipantStep, Participants, Staged,
    pending_bytes,
};
pub(crate) use rows::{Row, into_rows};
pub use types::{
    PARTICIPANTS_MAX, Participant, TIMEOUT_MS_DEFAULT, Transactor, Visibility, WriteCounts,
    check_id,
};

pub use crate::error::TxnError;
pub use crate::limits::ID_BYTES_MAX;
pub use crate::producers::Decision;
