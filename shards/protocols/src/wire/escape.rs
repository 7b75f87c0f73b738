//! Names in `OK` lines, which have no quoting.

use std::fmt::Write;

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
