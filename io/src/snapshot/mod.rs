//! A logical copy of a lane, for a replica that needs entries which were cleaned: the owner's state
//! with the key index and the live entries, but no files or positions.
//!
//! It travels as pieces. A piece is one frame, tied to its number so that a lost or repeated one is
//! noticed, and holds parts: a [`part::Part`], then the bytes that it announces.

mod export;
mod import;
mod part;

pub use self::export::Export;
pub use self::import::{Import, ImportError};
