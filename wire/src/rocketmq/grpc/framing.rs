//! What gRPC adds to HTTP/2: a prefix before each message, a timeout, and a status in the trailers.

use std::time::Duration;

use prost::{Message as _, encode_length_delimiter, length_delimiter_len};

use super::message::Message;

pub const PREFIX_BYTES: usize = 5;

/// What comes before each message of a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Prefix {
    pub is_compressed: bool,
    /// Of the message alone.
    pub bytes: usize,
}

impl From<[u8; PREFIX_BYTES]> for Prefix {
    fn from([flags, length @ ..]: [u8; PREFIX_BYTES]) -> Self {
        Self {
            is_compressed: flags != 0,
            bytes: u32::from_be_bytes(length) as usize,
        }
    }
}

/// Appends a message with its prefix.
pub fn write_framed(message: &impl prost::Message, out: &mut Vec<u8>) {
    let bytes = message.encoded_len();
    out.reserve(PREFIX_BYTES + bytes);
    out.push(0);
    out.extend_from_slice(&(bytes as u32).to_be_bytes());
    message.encode(out).expect("a vector grows as needed");
}

/// Appends a framed [`ReceiveMessageResponse`](super::ReceiveMessageResponse) with `message`, up to where
/// its body begins. The caller appends that, so that it is copied only once.
pub fn write_delivery_head(message: &Message, body_bytes: usize, out: &mut Vec<u8>) {
    /// The keys of the response's field 2 and the message's field 4, which both have a length.
    const MESSAGE_KEY: u8 = 2 << 3 | 2;
    const BODY_KEY: u8 = 4 << 3 | 2;
    let field_bytes = |bytes| 1 + length_delimiter_len(bytes) + bytes;
    let message_bytes = message.encoded_len() + field_bytes(body_bytes);
    out.push(0);
    out.extend_from_slice(&(field_bytes(message_bytes) as u32).to_be_bytes());
    let mut write = || {
        out.push(MESSAGE_KEY);
        encode_length_delimiter(message_bytes, out)?;
        message.encode(out)?;
        out.push(BODY_KEY);
        encode_length_delimiter(body_bytes, out)
    };
    write().expect("a vector grows as needed");
}

/// The values of `grpc-status` that the broker uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RpcStatus {
    Ok = 0,
    InvalidArgument = 3,
    DeadlineExceeded = 4,
    Unimplemented = 12,
}

/// Reads `grpc-timeout`: up to eight digits, and a letter for their unit.
pub fn parse_timeout(value: &[u8]) -> Option<Duration> {
    let (unit, digits) = value.split_last()?;
    if digits.len() > 8 || !digits.iter().all(u8::is_ascii_digit) {
        return None;
    }
    let unit = match unit {
        b'H' => Duration::from_secs(3600),
        b'M' => Duration::from_secs(60),
        b'S' => Duration::from_secs(1),
        b'm' => Duration::from_millis(1),
        b'u' => Duration::from_micros(1),
        b'n' => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(str::from_utf8(digits).ok()?.parse().ok()?)
}

#[cfg(test)]
mod tests {
    use super::super::ReceiveMessageResponse;
    use super::*;

    #[test]
    fn a_delivery_in_two_parts_is_the_same_as_a_whole_one() {
        for body_bytes in [1, 110, 127, 128, 20_000] {
            let (mut whole, mut parts) = (Vec::new(), Vec::new());
            let mut message = Message {
                topic: Some("orders".into()),
                ..Message::default()
            };
            write_delivery_head(&message, body_bytes, &mut parts);
            message.body = vec![7; body_bytes].into();
            parts.extend_from_slice(&message.body);
            let response = ReceiveMessageResponse {
                message: Some(message),
                ..ReceiveMessageResponse::default()
            };
            write_framed(&response, &mut whole);
            assert_eq!(parts, whole);
        }
    }

    #[test]
    fn a_timeout_is_up_to_eight_digits_and_a_unit() {
        let parse = |text: &str| parse_timeout(text.as_bytes());
        assert_eq!(parse("2999871u"), Some(Duration::from_micros(2_999_871)));
        assert_eq!(parse("31536000M"), Some(Duration::from_secs(1_892_160_000)));
        assert_eq!(parse("0n"), Some(Duration::ZERO));
        for wrong in ["", "S", "5", "5s", "+5S", "-5S", "123456789S"] {
            assert_eq!(parse(wrong), None, "{wrong}");
        }
    }
}
