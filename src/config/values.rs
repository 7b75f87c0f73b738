//! The kinds of value that a key can hold. A failure says what was expected.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use humantime::format_duration;
use millrace_runtime::Spin;
use toml::de::DeValue;

/// The error is a sentence, to which the caller adds the key and the line.
pub(super) type Parsed<T> = Result<T, String>;

const SHARDS_MAX: usize = 1024;

/// An address to listen on. An IPv6 host is kept without its brackets.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct HostPort {
    pub host: String,
    pub port: u16,
}

impl HostPort {
    pub fn loopback(port: u16) -> Self {
        let host = "127.0.0.1".into();
        Self { host, port }
    }
}

impl fmt::Display for HostPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.contains(':') {
            true => write!(f, "[{}]:{}", self.host, self.port),
            false => write!(f, "{}:{}", self.host, self.port),
        }
    }
}

/// What clients are told to dial. Without a port, it is the listener's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Advertised {
    pub host: String,
    pub port: Option<u16>,
}

pub(super) fn expected(what: impl fmt::Display, value: &DeValue) -> String {
    match value {
        DeValue::String(text) => format!("expected {what}, found {text:?}"),
        DeValue::Integer(number) => format!("expected {what}, found {number}"),
        other => format!("expected {what}, found a TOML {}", other.type_str()),
    }
}

/// `None` for the word that switches a setting off.
pub(super) fn unless<T>(
    word: &str,
    value: &DeValue,
    parse: impl Fn(&DeValue) -> Parsed<T>,
) -> Parsed<Option<T>> {
    if value
        .as_str()
        .is_some_and(|text| text.eq_ignore_ascii_case(word))
    {
        return Ok(None);
    }
    parse(value)
        .map(Some)
        .map_err(|problem| format!("{problem} ({word:?} is also allowed)"))
}

pub(super) fn boolean(value: &DeValue) -> Parsed<bool> {
    value
        .as_bool()
        .ok_or_else(|| expected("true or false", value))
}

pub(super) fn choice<T: Copy>(value: &DeValue, choices: &[(&str, T)]) -> Parsed<T> {
    let text = value.as_str().unwrap_or_default();
    let found = choices
        .iter()
        .find(|(name, _)| name.eq_ignore_ascii_case(text));
    found.map(|&(_, choice)| choice).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|(name, _)| name).collect();
        expected(format_args!("one of {names:?}"), value)
    })
}

pub(super) fn integer<T>(value: &DeValue, range: RangeInclusive<T>) -> Parsed<T>
where
    T: TryFrom<u64> + PartialOrd + fmt::Display,
{
    let (min, max) = (range.start(), range.end());
    value
        .as_integer()
        .and_then(|number| u64::from_str_radix(number.as_str(), number.radix()).ok())
        .and_then(|number| T::try_from(number).ok())
        .filter(|number| range.contains(number))
        .ok_or_else(|| expected(format_args!("a whole number from {min} to {max}"), value))
}

pub(super) fn path(value: &DeValue) -> Parsed<PathBuf> {
    match value.as_str() {
        Some(text) if text == "~" || text.starts_with("~/") => {
            Err("\"~\" is not expanded; write the whole path".into())
        }
        Some(text) if !text.is_empty() && !text.contains('\0') => Ok(text.into()),
        _ => Err(expected("a path", value)),
    }
}

pub(super) fn size(value: &DeValue, range: RangeInclusive<u64>) -> Parsed<u64> {
    let ByteSize(bytes) = value
        .as_str()
        .map(str::trim)
        .filter(|text| text.ends_with(char::is_alphabetic))
        .and_then(|text| text.parse().ok())
        .filter(|&ByteSize(bytes)| bytes < 1 << 62)
        .ok_or_else(|| expected("a size with a unit, such as \"128MiB\"", value))?;
    if !range.contains(&bytes) {
        let (min, max) = (ByteSize(*range.start()), ByteSize(*range.end()));
        return Err(expected(format_args!("a size from {min} to {max}"), value));
    }
    Ok(bytes)
}

/// A size that is a whole number of disk blocks.
pub(super) fn blocks(value: &DeValue, range: RangeInclusive<u64>) -> Parsed<u64> {
    Some(size(value, range)?)
        .filter(|bytes| bytes.is_multiple_of(4096))
        .ok_or_else(|| expected("a multiple of 4KiB (MiB is one, MB is not)", value))
}

pub(super) fn duration(value: &DeValue, range: RangeInclusive<Duration>) -> Parsed<Duration> {
    let duration = value
        .as_str()
        .and_then(|text| humantime::parse_duration(text.trim()).ok())
        .ok_or_else(|| expected("a time with a unit, such as \"30s\"", value))?;
    if !range.contains(&duration) {
        let (min, max) = (
            format_duration(*range.start()),
            format_duration(*range.end()),
        );
        return Err(expected(format_args!("a time from {min} to {max}"), value));
    }
    Ok(duration)
}

pub(super) fn spin(value: &DeValue) -> Parsed<Spin> {
    if value.as_str().is_some_and(|text| text.trim() == "auto") {
        return Ok(Spin::Auto);
    }
    let time = duration(value, Duration::ZERO..=Duration::from_secs(1));
    time.map(Spin::For)
        .map_err(|_| expected("\"auto\", or a time from 0s to 1s such as \"200us\"", value))
}

pub(super) fn address(value: &DeValue) -> Parsed<HostPort> {
    match value.as_str().and_then(split_address) {
        Some((host, Some(port))) => Ok(HostPort { host, port }),
        _ => Err(expected(
            "\"HOST:PORT\", such as \"127.0.0.1:9000\" or \"[::1]:9000\"",
            value,
        )),
    }
}

pub(super) fn advertised(value: &DeValue) -> Parsed<Advertised> {
    let (host, port) = value
        .as_str()
        .and_then(split_address)
        .ok_or_else(|| expected("\"HOST\" or \"HOST:PORT\"", value))?;
    if port == Some(0) || host.parse().is_ok_and(|ip: IpAddr| ip.is_unspecified()) {
        return Err(expected("an address that clients can dial", value));
    }
    Ok(Advertised { host, port })
}

/// `HOST:PORT`, with neither a wildcard nor port 0.
pub(super) fn dialable(text: &str) -> Option<HostPort> {
    let (host, port) = split_address(text)?;
    let is_wildcard = host.parse().is_ok_and(|ip: IpAddr| ip.is_unspecified());
    let port = port.filter(|&port| port != 0 && !is_wildcard)?;
    Some(HostPort { host, port })
}

fn split_address(text: &str) -> Option<(String, Option<u16>)> {
    let text = text.trim();
    let (host, port) = match text.rsplit_once(':') {
        Some((host, port)) if !text.ends_with(']') => (host, Some(port.parse().ok()?)),
        _ => (text, None),
    };
    if let Some(inner) = host.strip_prefix('[') {
        let ip: Ipv6Addr = inner.strip_suffix(']')?.parse().ok()?;
        return Some((ip.to_string(), port));
    }
    let is_name = |b: u8| b.is_ascii_alphanumeric() || b"._-".contains(&b);
    ((1..=253).contains(&host.len()) && host.bytes().all(is_name)).then(|| (host.into(), port))
}

/// A list of core numbers: `"0-3,8"` or `[0, 1, 2, 3, 8]`. A core may repeat.
pub(super) fn cores(value: &DeValue) -> Parsed<Vec<usize>> {
    let cores = match value {
        DeValue::String(text) => core_list(text),
        DeValue::Array(items) => {
            let number = |item: &toml::Spanned<DeValue>| integer(item.get_ref(), 0..=65_535).ok();
            items.iter().map(number).collect()
        }
        // A bare number could be a count or a core.
        _ => None,
    };
    match cores {
        Some(cores) if cores.len() > SHARDS_MAX => Err(format!("lists over {SHARDS_MAX} cores")),
        Some(cores) if !cores.is_empty() => Ok(cores),
        _ => Err(expected("core numbers, such as \"0-3,8\" or [0, 1]", value)),
    }
}

fn core_list(text: &str) -> Option<Vec<usize>> {
    let mut cores = Vec::new();
    for part in text.split(',') {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        let (first, last): (u16, u16) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
        if first > last {
            return None;
        }
        let room = SHARDS_MAX + 1 - cores.len();
        cores.extend((first..=last).map(usize::from).take(room));
    }
    Some(cores)
}
