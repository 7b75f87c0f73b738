//! A record's position in its partition.

use std::fmt;
use std::num::ParseIntError;
use std::ops::{Add, AddAssign, Sub};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// A record's position in its partition, counted from 0. It is stored as the bare number.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(transparent)]
pub struct Offset(pub u64);

impl Offset {
    /// Above every record's offset.
    pub const MAX: Self = Self(u64::MAX);
}

impl Add<u64> for Offset {
    type Output = Self;

    #[inline]
    fn add(self, records: u64) -> Self {
        Self(self.0 + records)
    }
}

impl AddAssign<u64> for Offset {
    #[inline]
    fn add_assign(&mut self, records: u64) {
        self.0 += records;
    }
}

/// How many offsets lie between the two.
impl Sub for Offset {
    type Output = u64;

    #[inline]
    fn sub(self, earlier: Self) -> u64 {
        self.0 - earlier.0
    }
}

impl fmt::Display for Offset {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

impl FromStr for Offset {
    type Err = ParseIntError;

    fn from_str(text: &str) -> Result<Self, ParseIntError> {
        text.parse().map(Self)
    }
}
