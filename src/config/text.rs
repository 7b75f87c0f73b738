//! A configuration file as text, before it is TOML.

use super::keys;

/// The line up to the first word after which somebody may have pasted a secret.
pub(super) fn without_secret(line: &str) -> &str {
    let lower = line.to_ascii_lowercase();
    let ends = ["token", "passw", "secret"].map(|word| lower.find(word).map(|at| at + word.len()));
    &line[..ends.into_iter().flatten().min().unwrap_or(line.len())]
}

/// The first setting's line, if the text is all `name=value` lines, with no section, no quoted
/// value and none of our keys: the configuration of a broker written in Java.
pub(super) fn java_properties_line(text: &str) -> Option<usize> {
    let mut first = None;
    let mut has_java_name = false;
    for (index, line) in text.lines().map(str::trim).enumerate() {
        let Some((name, value)) = line.split_once('=') else {
            if line.starts_with('[') {
                return None;
            }
            continue;
        };
        if line.starts_with(['#', '!']) {
            continue;
        }
        if value.trim().starts_with(['"', '\'', '[', '{']) || keys::find(name.trim()).is_some() {
            return None;
        }
        has_java_name |= name.contains(|c: char| c == '.' || c.is_ascii_uppercase());
        first.get_or_insert(index + 1);
    }
    first.filter(|_| has_java_name)
}
