//! Remoting's frames: a `u32` length of the rest, a `u8` encoding, a `u24` header length, the
//! header and the body. Headers are read in both encodings, and written in JSON.

use std::borrow::Cow;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::command::Command;
use super::fields::{FIELDS_MAX, Fields};
use super::reader::Reader;

/// Java's client closes its connection at a larger frame.
pub const FRAME_BYTES_MAX: usize = 16 << 20;
/// Room for the largest properties, with every byte escaped.
const HEADER_BYTES_MAX: usize = 256 << 10;
const PREFIX_BYTES: usize = 8;

const JSON: u8 = 0;
const BINARY: u8 = 1;

/// In the order of their numbers in a binary header.
const LANGUAGES: [&str; 14] = [
    "JAVA", "CPP", "DOTNET", "PYTHON", "DELPHI", "ERLANG", "RUBY", "OTHER", "HTTP", "GO", "PHP",
    "OMS", "RUST", "NODE_JS",
];

#[derive(Debug, thiserror::Error)]
pub enum FrameError {
    #[error("the header's encoding is {0}, which is neither JSON (0) nor ROCKETMQ (1)")]
    Encoding(u8),
    #[error("a header of {0} bytes is longer than its frame, or than 256 KiB")]
    HeaderLength(usize),
    #[error("the header is cut short")]
    Truncated,
    /// The parser's own message would quote the header, which can hold a signature.
    #[error("the JSON header is invalid at byte {0}")]
    Json(usize),
    #[error("the binary header is invalid")]
    Binary,
}

struct Prefix {
    frame_bytes: usize,
    encoding: u8,
    header_bytes: usize,
}

fn prefix(unread: &[u8]) -> Result<Option<Prefix>, FrameError> {
    let Some(&[a, b, c, d, encoding, high, middle, low]) = unread.first_chunk() else {
        return Ok(None);
    };
    let frame_bytes = 4 + u32::from_be_bytes([a, b, c, d]) as usize;
    let header_bytes = u32::from_be_bytes([0, high, middle, low]) as usize;
    if !matches!(encoding, JSON | BINARY) {
        return Err(FrameError::Encoding(encoding));
    }
    if header_bytes > HEADER_BYTES_MAX || PREFIX_BYTES + header_bytes > frame_bytes {
        return Err(FrameError::HeaderLength(header_bytes));
    }
    Ok(Some(Prefix {
        frame_bytes,
        encoding,
        header_bytes,
    }))
}

/// The whole size of the frame that `unread` starts with, or `None` if it is too short to tell.
pub fn measure(unread: &[u8]) -> Result<Option<usize>, FrameError> {
    Ok(prefix(unread)?.map(|prefix| prefix.frame_bytes))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct JsonHeader<'a> {
    code: i32,
    #[serde(default, borrow)]
    language: Cow<'a, str>,
    #[serde(default)]
    version: i32,
    #[serde(default)]
    opaque: i32,
    #[serde(default)]
    flag: i32,
    remark: Option<String>,
    ext_fields: Option<Fields>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct WrittenHeader<'a> {
    code: i32,
    language: &'a str,
    version: i32,
    opaque: i32,
    flag: i32,
    #[serde(skip_serializing_if = "str::is_empty")]
    remark: &'a str,
    ext_fields: &'a Fields,
}

fn json_header(bytes: &[u8]) -> Result<Command, FrameError> {
    let text = str::from_utf8(bytes).map_err(|error| FrameError::Json(error.valid_up_to()))?;
    let header: JsonHeader<'_> =
        serde_json::from_str(text).map_err(|error| FrameError::Json(error.column()))?;
    let language = LANGUAGES.into_iter().find(|it| *it == header.language);
    Ok(Command {
        code: header.code,
        language: language.unwrap_or("OTHER"),
        version: header.version,
        opaque: header.opaque,
        flag: header.flag,
        remark: header.remark.unwrap_or_default(),
        fields: header.ext_fields.unwrap_or_default(),
        body: Bytes::new(),
    })
}

fn binary_header(bytes: &[u8]) -> Option<Command> {
    let (mut header, text) = (Reader(bytes), |bytes| str::from_utf8(bytes).ok());
    let (code, [language]) = (header.i16()?, header.array()?);
    let mut command = Command {
        code: code.into(),
        language: LANGUAGES.get(usize::from(language)).unwrap_or(&"OTHER"),
        version: header.i16()?.into(),
        opaque: header.i32()?,
        flag: header.i32()?,
        remark: text(header.long_bytes()?)?.into(),
        fields: Fields::with_room(header.0.len()),
        body: Bytes::new(),
    };
    let mut fields = Reader(header.long_bytes()?);
    for _ in 0..=FIELDS_MAX {
        if fields.0.is_empty() {
            return Some(command);
        }
        let (name, value) = (text(fields.short_bytes()?)?, text(fields.long_bytes()?)?);
        command.fields.push(name, value);
    }
    None
}

impl Command {
    /// The command with no body, and what follows its header. `frame` may end inside the body.
    pub fn decode_header(frame: &[u8]) -> Result<(Self, &[u8]), FrameError> {
        let prefix = prefix(frame)?.ok_or(FrameError::Truncated)?;
        let rest = &frame[PREFIX_BYTES..prefix.frame_bytes.min(frame.len())];
        let (header, body) =
            (rest.split_at_checked(prefix.header_bytes)).ok_or(FrameError::Truncated)?;
        let command = match prefix.encoding {
            JSON => json_header(header)?,
            _ => binary_header(header).ok_or(FrameError::Binary)?,
        };
        Ok((command, body))
    }

    /// One whole frame.
    pub fn decode(frame: &[u8]) -> Result<Self, FrameError> {
        let (command, body) = Self::decode_header(frame)?;
        Ok(command.with_body(Bytes::copy_from_slice(body)))
    }

    /// All of its frame but the body, with room for `spare_bytes` more.
    pub fn encode_header(&self, spare_bytes: usize) -> Vec<u8> {
        let fields_bytes = self.fields.bytes() + 6 * self.fields.iter().len();
        let mut out = Vec::with_capacity(128 + fields_bytes + self.remark.len() + spare_bytes);
        out.resize(PREFIX_BYTES, 0);
        let header = WrittenHeader {
            code: self.code,
            language: self.language,
            version: self.version,
            opaque: self.opaque,
            flag: self.flag,
            remark: &self.remark,
            ext_fields: &self.fields,
        };
        serde_json::to_writer(&mut out, &header).expect("a header has only text and numbers");
        let header_bytes = out.len() - PREFIX_BYTES;
        assert!(header_bytes < 1 << 24, "a header's length has 24 bits");
        let rest_bytes = (4 + header_bytes + self.body.len()) as u32;
        out[..4].copy_from_slice(&rest_bytes.to_be_bytes());
        out[4..8].copy_from_slice(&(header_bytes as u32).to_be_bytes());
        out
    }

    /// Its whole frame.
    pub fn encode(&self) -> Vec<u8> {
        let mut out = self.encode_header(self.body.len());
        out.extend_from_slice(&self.body);
        out
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frame(encoding: u8, header: &[u8], body: &[u8]) -> Vec<u8> {
        let rest = (4 + header.len() + body.len()) as u32;
        let prefix = u32::from(encoding) << 24 | header.len() as u32;
        [&rest.to_be_bytes(), &prefix.to_be_bytes(), header, body].concat()
    }

    #[test]
    fn any_command_reads_back_as_written_and_no_damage_to_it_panics() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let mut text = || String::from_iter((0..rng.usize(..9)).map(|_| rng.char('\0'..'ӿ')));
            let command = (Command::request(200_050).with_remark(text()))
                .with(&text(), text())
                .with(&text(), text())
                .with_body(text());
            let mut bytes = command.encode();
            assert_eq!(measure(&bytes).unwrap(), Some(bytes.len()));
            assert_eq!(Command::decode(&bytes).unwrap(), command);
            let at = rng.usize(..bytes.len());
            bytes[at] = rng.u8(..);
            _ = Command::decode(&bytes[..rng.usize(at..=bytes.len())]);
        }
    }

    #[test]
    fn both_encodings_give_the_same_command() {
        let json = br#"{"code":10,"language":"GO","version":317,"opaque":7,"flag":2,"other":[],
            "remark":null,"extFields":{"gone":null,"queueId":3}}"#;
        let binary = b"\0\x0a\x09\x01\x3d\0\0\0\x07\0\0\0\x02\0\0\0\0\0\0\0\x0e\
            \0\x07queueId\0\0\0\x013";
        let command = Command::decode(&frame(JSON, json, b"hi")).unwrap();
        assert_eq!(
            Command::decode(&frame(BINARY, binary, b"hi")).unwrap(),
            command
        );
        assert!(command.is_oneway() && command.language == "GO");
        assert!(command.fields.iter().eq([("queueId", "3")]));
        for end in 0..binary.len() {
            assert!(Command::decode(&frame(BINARY, &binary[..end], b"hi")).is_err());
        }
    }
}
