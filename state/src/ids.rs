//! Identifiers. None is ever reused within a store.

use std::fmt;

use serde::{Deserialize, Serialize};

macro_rules! identifier {
    ($(#[$doc:meta])* $name:ident($number:ty)) => {
        $(#[$doc])*
        #[derive(
            Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
        )]
        pub struct $name(pub $number);

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(formatter)
            }
        }
    };
}

identifier! {
    /// One commit log and the state built from it, counted from 0.
    LaneId(u32)
}

identifier! {
    /// One life of a partition, counted from 1. Truncating or re-creating its topic makes a new one.
    PartitionId(u64)
}

identifier! {
    /// One life of a topic, counted from 1. Re-creating it makes a new one.
    TopicId(u64)
}
