//! Decoding what clients send, within bounds.
//!
//! Two bytes make an item of a list, which takes dozens when it is decoded. So fields are counted first.

use bytes::Bytes;
use prost::Message as _;

use super::calls::*;
use super::message::Message;
use super::settings::TelemetryCommand;

/// The messages in one send.
pub const BATCH_MAX: usize = 1024;
/// The fields of any other request, or of one message, with those of its lists.
const FIELDS_MAX: usize = 4096;
/// A request other than a send, or all of a message but its body.
const HEAD_BYTES_MAX: usize = 256 << 10;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum DecodeError {
    #[error("the request is not valid protobuf")]
    Malformed,
    #[error("the request has more than {0} items")]
    TooManyFields(usize),
    #[error("a message has more than {HEAD_BYTES_MAX} bytes beside its body")]
    HeadTooLarge,
    #[error(transparent)]
    Field(#[from] prost::DecodeError),
}

/// What a client sends to a method.
pub trait Request: prost::Message + Default {
    /// A larger one must be refused unread.
    const BYTES_MAX: usize = HEAD_BYTES_MAX;
    const FIELDS_MAX: usize = FIELDS_MAX;
    /// For each level of nesting, the fields that lead to lists.
    const NESTED: &[&[u64]] = &[];

    fn read(bytes: Bytes) -> Result<Self, DecodeError> {
        check_fields(&bytes, Self::NESTED, Self::FIELDS_MAX)?;
        Ok(Self::decode(bytes)?)
    }
}

impl Request for AckMessageRequest {}
impl Request for ChangeInvisibleDurationRequest {}
impl Request for EndTransactionRequest {}
impl Request for ForwardMessageToDeadLetterQueueRequest {}
impl Request for HeartbeatRequest {}
impl Request for NotifyClientTerminationRequest {}
impl Request for QueryAssignmentRequest {}
impl Request for QueryRouteRequest {}
impl Request for RecallMessageRequest {}
impl Request for ReceiveMessageRequest {}

impl Request for SendMessageRequest {
    const BYTES_MAX: usize = usize::MAX;
    const FIELDS_MAX: usize = BATCH_MAX;
}

impl Request for TelemetryCommand {
    /// The settings with their back-off and topics, and a check with its message.
    const NESTED: &[&[u64]] = &[&[2, 5], &[1, 3, 5], &[3]];
}

/// One of a send's messages. Its body is not copied.
pub fn decode_message(bytes: Bytes) -> Result<Message, DecodeError> {
    const SYSTEM_PROPERTIES: u64 = 3;
    const BODY: u64 = 4;
    let (mut rest, mut head_bytes) = (&bytes[..], bytes.len());
    for _ in 0..FIELDS_MAX {
        if let Some((BODY, body)) = take_field(&mut rest) {
            head_bytes -= body.len();
        } else if rest.is_empty() {
            break;
        }
    }
    check_fields(&bytes, &[&[SYSTEM_PROPERTIES]], FIELDS_MAX)?;
    if head_bytes > HEAD_BYTES_MAX {
        return Err(DecodeError::HeadTooLarge);
    }
    Ok(Message::decode(bytes)?)
}

fn check_fields(bytes: &[u8], nested: &[&[u64]], most: usize) -> Result<(), DecodeError> {
    match count_fields(bytes, nested, most) {
        None => Err(DecodeError::Malformed),
        Some(count) if count > most => Err(DecodeError::TooManyFields(most)),
        Some(_) => Ok(()),
    }
}

/// It stops once there are more than `most`.
fn count_fields(mut bytes: &[u8], nested: &[&[u64]], most: usize) -> Option<usize> {
    let mut count = 0;
    while !bytes.is_empty() && count <= most {
        let (number, contents) = take_field(&mut bytes)?;
        if let [here, below @ ..] = nested
            && here.contains(&number)
        {
            count += count_fields(contents, below, most - count)?;
        }
        count += 1;
    }
    Some(count)
}

/// The number of the next field, and its contents if it has a length.
fn take_field<'a>(bytes: &mut &'a [u8]) -> Option<(u64, &'a [u8])> {
    let varint = |bytes: &mut &[u8]| prost::encoding::decode_varint(bytes).ok();
    let key = varint(bytes)?;
    let contents = match key & 7 {
        0 => varint(bytes).map(|_| &[][..]),
        1 => bytes.split_off(..8).map(|_| &[][..]),
        5 => bytes.split_off(..4).map(|_| &[][..]),
        2 => {
            let length = usize::try_from(varint(bytes)?).ok()?;
            bytes.split_off(..length)
        }
        _ => None,
    };
    Some((key >> 3, contents?))
}

#[cfg(test)]
mod tests {
    use super::super::{Publishing, Resource, Settings, SystemProperties};
    use super::*;

    #[test]
    fn lists_of_empty_items_are_refused_before_they_are_decoded() {
        let too_many = Some(DecodeError::TooManyFields(FIELDS_MAX));
        let settings = |count| TelemetryCommand {
            settings: Some(Settings {
                publishing: Some(Publishing {
                    topics: vec![Resource::default(); count],
                    ..Publishing::default()
                }),
                ..Settings::default()
            }),
            ..TelemetryCommand::default()
        };
        let read = |count| TelemetryCommand::read(settings(count).encode_to_vec().into());
        assert_eq!(read(4000), Ok(settings(4000)));
        assert_eq!(read(5000).err(), too_many);

        let message = |keys: Vec<String>| Message {
            system_properties: Some(SystemProperties {
                keys,
                ..SystemProperties::default()
            }),
            body: vec![7; 2 * HEAD_BYTES_MAX].into(),
            ..Message::default()
        };
        let read = |keys| decode_message(message(keys).encode_to_vec().into()).err();
        assert_eq!(read(vec![String::new(); 4000]), None);
        assert_eq!(read(vec![String::new(); 5000]), too_many);
        let long = vec!["k".repeat(HEAD_BYTES_MAX)];
        assert_eq!(read(long), Some(DecodeError::HeadTooLarge));
    }
}
