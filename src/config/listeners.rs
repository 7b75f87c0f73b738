//! `[[listeners]]`: the client listeners beside those of `[broker]`.

use std::ops::Range;
use std::path::PathBuf;

use millrace_state::cluster::{ClientProtocol, LISTENERS_MAX};
use toml::Spanned;
use toml::de::DeValue;

use super::origins::{ConfigError, Given, Origins};
use super::values::{self, Advertised, HostPort, Parsed};

pub(super) const CLIENT_AUTH: &[(&str, bool)] = &[("required", false), ("optional", true)];
pub(crate) const KEY: &str = "listeners";
pub(crate) const FIELDS: [&str; 9] = [
    "name",
    "protocol",
    "listen",
    "advertise",
    "tls",
    "tls_cert",
    "tls_key",
    "tls_client_ca",
    "tls_client_auth",
];
/// What the broker calls its other listeners.
const RESERVED_NAMES: [&str; 7] = [
    "wire",
    "kafka",
    "rocketmq",
    "rocketmq-grpc",
    "cluster",
    "health",
    "metrics",
];
const NAME_BYTES_MAX: usize = 32;

/// One client listener as it was written, in `[[listeners]]` or in `[broker]`.
#[derive(Clone, Debug)]
pub(crate) struct Entry {
    pub name: String,
    pub protocol: ClientProtocol,
    pub listen: HostPort,
    pub advertise: Option<Advertised>,
    pub tls: TlsFields,
    /// What its keys have before a field's name, such as `broker.kafka_` or `listeners.outside.`.
    pub key_prefix: String,
}

/// The value of a listener's `tls`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TlsMode {
    Off,
    /// Each client chooses, on the one port. Only RocketMQ's listeners can do that.
    Optional,
    Required,
}

impl From<bool> for TlsMode {
    fn from(is_on: bool) -> Self {
        if is_on { Self::Required } else { Self::Off }
    }
}

pub(super) fn tls_mode(value: &DeValue) -> Parsed<TlsMode> {
    match value.as_str() {
        Some("optional") => Ok(TlsMode::Optional),
        _ => (values::boolean(value).map(TlsMode::from))
            .map_err(|_| values::expected("true or false, or for RocketMQ \"optional\"", value)),
    }
}

/// Each `None` is left to `[security]`.
#[derive(Clone, Debug, Default)]
pub(crate) struct TlsFields {
    pub mode: Option<TlsMode>,
    pub cert: Option<PathBuf>,
    pub key: Option<PathBuf>,
    /// `Some(None)` asks clients for no certificate.
    pub client_ca: Option<Option<PathBuf>>,
    pub is_client_certificate_optional: Option<bool>,
}

impl Entry {
    pub fn key(&self, field: &str) -> String {
        format!("{}{field}", self.key_prefix)
    }
}

/// Reads the whole list, and notes in `origins` where each field is. `line_of` gives `None` for a
/// value from the environment.
pub(super) fn read(
    value: &Spanned<DeValue>,
    line_of: &dyn Fn(Range<usize>) -> Option<usize>,
    origins: &mut Origins,
) -> Result<Vec<Entry>, ConfigError> {
    origins.listeners.clear();
    origins
        .given
        .insert(KEY, Given::new(value, line_of(value.span())));
    let Some(items) = value.get_ref().as_array() else {
        let problem = "is a list; begin each listener with [[listeners]], in double brackets";
        return Err(origins.refuse(KEY, problem));
    };
    if items.len() > LISTENERS_MAX {
        let problem = format!("there are {}, and {LISTENERS_MAX} is the most", items.len());
        return Err(origins.refuse(KEY, problem));
    }
    let mut entries: Vec<Entry> = Vec::new();
    for item in items.iter() {
        let entry = read_one(item, line_of, origins)?;
        if entries.iter().any(|other| other.name == entry.name) {
            let problem =
                "another listener has this name; give each its own, whatever its protocol";
            return Err(origins.refuse(&entry.key("name"), problem));
        }
        entries.push(entry);
    }
    Ok(entries)
}

fn read_one(
    item: &Spanned<DeValue>,
    line_of: &dyn Fn(Range<usize>) -> Option<usize>,
    origins: &mut Origins,
) -> Result<Entry, ConfigError> {
    let line = line_of(item.span());
    let Some(table) = item.get_ref().as_table() else {
        let problem = values::expected("a table with name, protocol and listen", item.get_ref());
        return Err(origins.refuse_given(line, KEY, problem));
    };
    let Some(named) = table.get("name") else {
        return Err(origins.refuse_given(line, KEY, "each listener needs a name"));
    };
    let name = name(named.get_ref()).map_err(|problem| {
        origins.refuse_given(line_of(named.span()), "listeners.name", problem)
    })?;
    let key_prefix = format!("{KEY}.{name}.");
    for field in FIELDS {
        let given = match table.get(field) {
            Some(value) => Given::new(value, line_of(value.span())),
            None => Given::absent(line),
        };
        origins
            .listeners
            .insert(format!("{key_prefix}{field}"), given);
    }

    let (mut protocol, mut listen, mut advertise) = (None, None, None);
    let mut tls = TlsFields::default();
    let protocols = ClientProtocol::ALL.map(|protocol| (protocol.as_str(), protocol));
    for (field, value) in table {
        let (line, field, value) = (line_of(field.span()), &**field.get_ref(), value.get_ref());
        let parsed = match field {
            "name" => Ok(()),
            "protocol" => values::choice(value, &protocols).map(|it| protocol = Some(it)),
            "listen" => values::address(value).map(|it| listen = Some(it)),
            "advertise" => values::advertised(value).map(|it| advertise = Some(it)),
            "tls" => tls_mode(value).map(|it| tls.mode = Some(it)),
            "tls_cert" => values::path(value).map(|it| tls.cert = Some(it)),
            "tls_key" => values::path(value).map(|it| tls.key = Some(it)),
            "tls_client_ca" => {
                values::unless("none", value, values::path).map(|it| tls.client_ca = Some(it))
            }
            "tls_client_auth" => values::choice(value, CLIENT_AUTH)
                .map(|it| tls.is_client_certificate_optional = Some(it)),
            _ => Err(format!("unknown key; a listener has {}", FIELDS.join(", "))),
        };
        let key = format!("{key_prefix}{}", field.escape_debug());
        parsed.map_err(|problem| origins.refuse_given(line, &key, problem))?;
    }
    let required = |field| origins.refuse(&format!("{key_prefix}{field}"), "is required");
    Ok(Entry {
        protocol: protocol.ok_or_else(|| required("protocol"))?,
        listen: listen.ok_or_else(|| required("listen"))?,
        name,
        advertise,
        tls,
        key_prefix,
    })
}

fn name(value: &DeValue) -> Parsed<String> {
    let is_allowed = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_');
    match value.as_str() {
        Some(name) if RESERVED_NAMES.contains(&name) => Err(format!(
            "{name:?} is kept for one of the broker's own listeners; choose another name"
        )),
        Some(name)
            if (1..=NAME_BYTES_MAX).contains(&name.len()) && name.bytes().all(is_allowed) =>
        {
            Ok(name.into())
        }
        _ => Err(values::expected(
            format_args!("1 to {NAME_BYTES_MAX} of a-z, 0-9, - and _"),
            value,
        )),
    }
}
