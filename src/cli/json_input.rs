//! A record from a line of JSON, in the form that `consume --json` prints.

use base64::prelude::{BASE64_STANDARD, Engine};
use indexmap::IndexMap;
use millrace_client::Record;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

/// A mistyped name would silently make a null key or value, so unknown ones are refused.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Line {
    #[serde(default)]
    key: Value,
    #[serde(deserialize_with = "Value::deserialize")]
    value: Value,
    headers: Option<IndexMap<String, Value>>,
    timestamp: Option<i64>,
    partition: Option<u32>,
    #[serde(default, rename = "offset")]
    _offset: IgnoredAny,
}

/// The bytes that a [`Record`] borrows.
pub struct JsonInput {
    key: Option<Vec<u8>>,
    value: Option<Vec<u8>>,
    headers: Vec<(String, Option<Vec<u8>>)>,
    timestamp: Option<i64>,
    pub partition: Option<u32>,
}

impl JsonInput {
    /// `None` for a blank line.
    pub fn parse(line: &[u8]) -> Result<Option<Self>, String> {
        if line.starts_with(b"\xff\xfe") || line.starts_with(b"\xfe\xff") {
            return Err("the input is UTF-16; save it as UTF-8".into());
        }
        let line = line
            .strip_prefix(b"\xef\xbb\xbf")
            .unwrap_or(line)
            .trim_ascii();
        match line.first() {
            None => return Ok(None),
            Some(b'{') => {}
            Some(_) => {
                return Err(r#"expected one object on each line, such as {"value":"paid"}"#.into());
            }
        }
        let line: Line = serde_json::from_slice(line)
            .map_err(|error| error.to_string().replace(" at line 1 column", " at column"))?;
        let mut headers = Vec::new();
        for (name, values) in line.headers.unwrap_or_default() {
            let values = match values {
                Value::Array(several) => several,
                one => vec![one],
            };
            for value in values {
                headers.push((name.clone(), bytes("a header", value)?));
            }
        }
        Ok(Some(Self {
            key: bytes("key", line.key)?,
            value: bytes("value", line.value)?,
            headers,
            timestamp: line.timestamp,
            partition: line.partition,
        }))
    }

    /// Without its partition.
    pub fn record(&self) -> Record<'_> {
        let mut record = self.value.as_ref().map_or_else(Record::null, Record::new);
        if let Some(key) = &self.key {
            record = record.key(key);
        }
        if let Some(timestamp_ms) = self.timestamp {
            record = record.timestamp(timestamp_ms);
        }
        (self.headers.iter()).fold(record, |record, (name, value)| match value {
            Some(value) => record.header(name, value),
            None => record.null_header(name),
        })
    }

    /// Of its key, value and headers.
    pub fn bytes(&self) -> usize {
        let length = |field: &Option<Vec<u8>>| field.as_ref().map_or(0, Vec::len);
        let headers = self
            .headers
            .iter()
            .map(|(name, value)| name.len() + length(value));
        length(&self.key) + length(&self.value) + headers.sum::<usize>()
    }
}

fn bytes(what: &str, value: Value) -> Result<Option<Vec<u8>>, String> {
    let encoded = value.as_object().filter(|object| object.len() == 1);
    match (
        encoded.and_then(|object| object.get("base64")?.as_str()),
        &value,
    ) {
        (Some(encoded), _) => (BASE64_STANDARD.decode(encoded).map(Some))
            .map_err(|error| format!("{what} is not base64: {error}")),
        (None, Value::Null) => Ok(None),
        (None, Value::String(text)) => Ok(Some(text.as_bytes().into())),
        (None, _) => Err(format!(
            r#"{what} must be a string, null or {{"base64":"..."}}; to store JSON, put it in a string"#
        )),
    }
}
