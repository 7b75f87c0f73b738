//! Names and times as replies show them. An `OK` line has no quoting.

use std::fmt::Write;
use std::time::{Duration, SystemTime};

/// Whether an `OK` line would be misread with this in a value.
pub(super) fn breaks_line(letter: char) -> bool {
    letter.is_whitespace() || letter.is_control() || matches!(letter, '[' | ']')
}

/// A group's name as an `OK` line can carry it: Kafka's may hold anything.
pub(super) fn escape(name: &str) -> String {
    let mut text = String::new();
    for letter in name.chars() {
        if breaks_line(letter) || letter == ',' {
            for byte in letter.encode_utf8(&mut [0; 4]).bytes() {
                _ = write!(text, "%{byte:02X}");
            }
        } else {
            text.push(letter);
        }
    }
    text
}

pub(super) fn rfc_3339(time_ms: i64) -> String {
    // The format ends with the year 9999.
    let since_epoch = Duration::from_millis(time_ms.clamp(0, 253_402_300_799_999) as u64);
    humantime::format_rfc3339_millis(SystemTime::UNIX_EPOCH + since_epoch).to_string()
}
