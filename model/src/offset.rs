//! A record's position in its partition.

use std::fmt;
use std::num::ParseIntError;
use std::ops::{Add, AddAssign, Range, Sub};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// A record's position in its partition, counted from 0. It is stored as the bare number.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(transparent)]
pub struct Offset(pub u64);

impl Offset {
    /// The offset of a partition's first record.
    pub const ZERO: Self = Self(0);
    /// Above every record's offset.
    pub const MAX: Self = Self(u64::MAX);
    /// Every offset that a record can have.
    pub const ALL: Range<Self> = Self::ZERO..Self::MAX;

    /// The one after it. Stops at [`Offset::MAX`].
    #[inline]
    pub fn next(self) -> Self {
        self.saturating_add(1)
    }

    /// The one before it. Stops at [`Offset::ZERO`].
    #[inline]
    pub fn previous(self) -> Self {
        Self(self.0.saturating_sub(1))
    }

    /// How far it is past `other`: 0 if it is not.
    #[inline]
    pub fn distance_from(self, other: Self) -> u64 {
        self.0.saturating_sub(other.0)
    }

    /// The offset `records` later. Stops at [`Offset::MAX`].
    #[inline]
    pub fn saturating_add(self, records: u64) -> Self {
        Self(self.0.saturating_add(records))
    }

    /// The offset `records` later, unless that overflows.
    #[inline]
    pub fn checked_add(self, records: u64) -> Option<Self> {
        self.0.checked_add(records).map(Self)
    }

    /// The range that holds only this offset.
    #[inline]
    pub fn only(self) -> Range<Self> {
        self..self.next()
    }

    /// Each offset of `range`, in order.
    pub fn each(range: Range<Self>) -> impl Iterator<Item = Self> {
        (range.start.0..range.end.0).map(Self)
    }
}

impl From<Offset> for u64 {
    #[inline]
    fn from(offset: Offset) -> Self {
        offset.0
    }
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
