//! Timers: the headers that ask for one, and the handles that name held records.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use crate::batch::{Header, Headers};
use crate::steps::Steps;

/// Holds a record for this many milliseconds after the broker takes it.
pub const DELAY_HEADER: &str = "millrace-delay-ms";
/// Holds a record until this many milliseconds after the Unix epoch.
pub const DELIVER_AT_HEADER: &str = "millrace-deliver-at";
/// Holds a record for one of RocketMQ's delay levels. It overrides the other two.
pub const DELAY_LEVEL_HEADER: &str = "millrace-delay-level";
/// A year, leap day included.
pub const DELAY_MS_MAX: u64 = 366 * 24 * 3_600_000;
/// A timer's id is a time in milliseconds, shifted by this, plus a count.
pub const TIMER_COUNT_BITS: u32 = 12;

const LEVEL_SECONDS: [u64; 18] = [
    1, 5, 10, 30, 60, 120, 180, 240, 300, 360, 420, 480, 540, 600, 1200, 1800, 3600, 7200,
];

/// When a record is to join its partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum When {
    /// This many milliseconds after the broker takes it.
    After(u64),
    /// At this many milliseconds after the Unix epoch.
    At(i64),
}

/// Why a record's timer is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum WhenError {
    #[error("{0} must be a whole number, in decimal digits")]
    Unreadable(&'static str),
    #[error("a record gives its time in two ways")]
    Ambiguous,
    #[error("the longest delay is 366 days")]
    TooLong,
}

impl When {
    /// RocketMQ's levels, from 1 (1 s) to 18 (2 h). Higher ones are 18, and 0 is no delay.
    pub fn level(level: u64) -> Self {
        let at = level.min(LEVEL_SECONDS.len() as u64).checked_sub(1);
        Self::After(at.map_or(0, |at| 1000 * LEVEL_SECONDS[at as usize]))
    }

    /// What a record's headers ask for. Of a repeated header, the last counts.
    pub fn of<'a>(headers: impl Iterator<Item = Header<'a>>) -> Result<Option<Self>, WhenError> {
        let mut given = [None; 3];
        for (name, value) in headers {
            if let Some(at) = NAMES.iter().position(|own| own.as_bytes() == name) {
                given[at] = Some(digits(value).ok_or(WhenError::Unreadable(NAMES[at]))?);
            }
        }
        Ok(match given {
            [Some(level @ 1..), ..] => Some(Self::level(level)),
            [_, Some(_), Some(_)] => return Err(WhenError::Ambiguous),
            [_, Some(delay_ms), _] => Some(Self::After(delay_ms)),
            [_, _, Some(at_ms)] => Some(Self::At(at_ms.try_into().unwrap_or(i64::MAX))),
            [level, None, None] => level.map(Self::level),
        })
    }

    /// As [`When::of`], for a record that may have millions of headers. Of a repeated one it may then read only the last.
    pub async fn in_steps(
        headers: Headers<'_>,
        steps: &mut Steps,
    ) -> Result<Option<Self>, WhenError> {
        let is_wanted = |name: &[u8]| NAMES.iter().any(|own| own.as_bytes() == name);
        Self::of(headers.narrow(is_wanted, steps).await)
    }

    /// The header that asks for it.
    pub fn header(self) -> (&'static str, String) {
        match self {
            Self::After(delay_ms) => (DELAY_HEADER, delay_ms.to_string()),
            Self::At(at_ms) => (DELIVER_AT_HEADER, at_ms.max(0).to_string()),
        }
    }

    /// How long it asks to wait from `now_ms`, which is 0 if its time has come.
    pub fn delay_ms(self, now_ms: i64) -> Result<u64, WhenError> {
        let delay_ms = match self {
            Self::After(delay_ms) => delay_ms,
            Self::At(at_ms) => at_ms.saturating_sub(now_ms).max(0) as u64,
        };
        (delay_ms <= DELAY_MS_MAX)
            .then_some(delay_ms)
            .ok_or(WhenError::TooLong)
    }

    /// The due time, in a batch whose first timer got `first_id`. It rests on the id alone, so
    /// that the reply to a repeated batch names the same timers.
    pub fn due_ms(self, first_id: u64) -> i64 {
        let taken_ms = (first_id >> TIMER_COUNT_BITS) as i64;
        match self {
            Self::After(delay_ms) => taken_ms.saturating_add_unsigned(delay_ms),
            Self::At(at_ms) => at_ms.max(taken_ms),
        }
    }
}

const NAMES: [&str; 3] = [DELAY_LEVEL_HEADER, DELAY_HEADER, DELIVER_AT_HEADER];
const DIGITS_MAX: usize = 1024;

/// A number too large for 64 bits is read as the largest.
fn digits(value: Option<&[u8]>) -> Option<u64> {
    let value = value.filter(|value| (1..=DIGITS_MAX).contains(&value.len()))?;
    value.iter().try_fold(0u64, |number, digit| {
        let value = char::from(*digit).to_digit(10)?;
        Some(number.saturating_mul(10).saturating_add(value.into()))
    })
}

/// Names a scheduled record, to recall it by. Its text form parses back.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct TimerHandle {
    /// The topic.
    pub topic: Arc<str>,
    /// The partition that it will join.
    pub partition: u32,
    /// When, in milliseconds since the Unix epoch.
    pub due_ms: i64,
    /// Tells it from the partition's other timers.
    pub id: u64,
}

/// Names a half message, to commit or roll it back by. Its text form parses back.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct HalfHandle {
    /// The topic.
    pub topic: Arc<str>,
    /// The partition that a commit adds it to.
    pub partition: u32,
    /// Its producer chose this.
    pub id: u64,
}

/// Text that is not a handle of the kind wanted, or that has been altered.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("this is not the handle of a {0}")]
pub struct InvalidHandle(&'static str);

/// Adds a checksum, because one mistyped digit would name another record.
fn seal(f: &mut fmt::Formatter<'_>, text: &str) -> fmt::Result {
    write!(f, "{text}:{:08x}", crc_fast::crc32_iscsi(text.as_bytes()))
}

/// The fields of a handle whose checksum is right.
fn unseal<const N: usize>(text: &str) -> Option<[&str; N]> {
    let (text, checksum) = text.rsplit_once(':')?;
    let is_sound = checksum == format!("{:08x}", crc_fast::crc32_iscsi(text.as_bytes()));
    let fields = Vec::from_iter(text.splitn(N + 1, ':'));
    fields.try_into().ok().filter(|_| is_sound)
}

impl fmt::Display for TimerHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (topic, partition, id) = (&self.topic, self.partition, self.id);
        seal(
            f,
            &format!("timer:{topic}:{partition}:{}:{id}", self.due_ms),
        )
    }
}

impl FromStr for TimerHandle {
    type Err = InvalidHandle;

    fn from_str(text: &str) -> Result<Self, InvalidHandle> {
        let parse = || {
            let [kind, topic, partition, due_ms, id] = unseal(text)?;
            (kind == "timer").then_some(Self {
                topic: topic.into(),
                partition: partition.parse().ok()?,
                due_ms: due_ms.parse().ok()?,
                id: id.parse().ok()?,
            })
        };
        parse().ok_or(InvalidHandle("timer"))
    }
}

impl fmt::Display for HalfHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        seal(
            f,
            &format!("half:{}:{}:{}", self.topic, self.partition, self.id),
        )
    }
}

impl FromStr for HalfHandle {
    type Err = InvalidHandle;

    fn from_str(text: &str) -> Result<Self, InvalidHandle> {
        let parse = || {
            let [kind, topic, partition, id] = unseal(text)?;
            (kind == "half").then_some(Self {
                topic: topic.into(),
                partition: partition.parse().ok()?,
                id: id.parse().ok()?,
            })
        };
        parse().ok_or(InvalidHandle("half message"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn when(headers: &[(&str, &str)]) -> Result<Option<When>, WhenError> {
        When::of((headers.iter()).map(|(name, value)| (name.as_bytes(), Some(value.as_bytes()))))
    }

    #[test]
    fn a_level_overrides_a_timer_and_unreadable_times_are_refused() {
        let delay = (DELAY_HEADER, "7");
        for (level, delay_ms) in [("0", 7), ("1", 1000), ("18", 7_200_000), ("99", 7_200_000)] {
            let found = when(&[(DELAY_LEVEL_HEADER, level), delay]);
            assert_eq!(found, Ok(Some(When::After(delay_ms))));
        }
        for bad in ["", "-1", "1.5", " 1", "soon"] {
            let found = when(&[(DELAY_HEADER, bad)]);
            assert_eq!(found, Err(WhenError::Unreadable(DELAY_HEADER)));
        }
        let both = when(&[delay, (DELIVER_AT_HEADER, "9")]);
        assert_eq!(both, Err(WhenError::Ambiguous));
        let huge = when(&[(DELIVER_AT_HEADER, &"9".repeat(30))])
            .unwrap()
            .unwrap();
        assert_eq!(huge.delay_ms(5), Err(WhenError::TooLong));
    }

    #[test]
    fn a_handle_parses_back_unless_any_letter_is_changed() {
        let handle = TimerHandle {
            topic: "a.b".into(),
            partition: 3,
            due_ms: 1_800_000_000_000,
            id: 77,
        };
        let text = handle.to_string();
        assert_eq!(text.parse(), Ok(handle));
        assert!(text.parse::<HalfHandle>().is_err());
        for at in 0..text.len() {
            let mut changed = text.clone().into_bytes();
            changed[at] ^= 1;
            assert!(
                str::from_utf8(&changed)
                    .unwrap()
                    .parse::<TimerHandle>()
                    .is_err()
            );
        }
    }
}
