//! Decimal text compared by its exact value, which floating point would blur for large ids.

use std::cmp::Ordering;

/// More significant digits than this would not fit a `u128`.
const DIGITS_MAX: u32 = 38;
const TEXT_BYTES_MAX: usize = 128;

/// `sign × 0.digits × 10^exponent`, with the digits padded to [`DIGITS_MAX`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Number {
    sign: i8,
    exponent: i32,
    digits: u128,
}

impl Number {
    /// Reads text such as `42`, `-0.5` or `1e6`.
    pub fn parse(text: &[u8]) -> Option<Self> {
        if text.len() > TEXT_BYTES_MAX {
            return None;
        }
        let text = str::from_utf8(text).ok()?;
        let sign = if text.starts_with('-') { -1 } else { 1 };
        let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text);
        let (mantissa, scale) = match unsigned.split_once(['e', 'E']) {
            Some((mantissa, scale)) => (mantissa, scale.parse::<i16>().ok()?),
            None => (unsigned, 0),
        };
        let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
        let all = || whole.bytes().chain(fraction.bytes());
        if all().next().is_none() || !all().all(|byte| byte.is_ascii_digit()) {
            return None;
        }
        let Some(zeros) = all().position(|byte| byte != b'0') else {
            return Some(Self::default());
        };
        let (mut digits, mut count) = (0u128, 0);
        for byte in all().skip(zeros) {
            if count < DIGITS_MAX {
                (digits, count) = (digits * 10 + u128::from(byte - b'0'), count + 1);
            } else if byte != b'0' {
                return None;
            }
        }
        Some(Self {
            sign,
            exponent: whole.len() as i32 - zeros as i32 + i32::from(scale),
            digits: digits * 10u128.pow(DIGITS_MAX - count),
        })
    }

    pub fn compare(self, other: Self) -> Ordering {
        let size = (self.exponent, self.digits).cmp(&(other.exponent, other.digits));
        let by_size = if self.sign < 0 { size.reverse() } else { size };
        self.sign.cmp(&other.sign).then(by_size)
    }
}
