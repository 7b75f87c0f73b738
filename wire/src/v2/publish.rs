//! What every form of publish shares: acks, the producer, the JSON reply.

use std::borrow::Cow;

use millrace_model::binary::DecodeError;

/// What a producer waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Acks {
    /// Nothing: there is no reply, not even to a failure.
    None = 0,
    /// The topic's `durability`.
    Leader = 1,
    /// The disks of a majority of replicas.
    All = 2,
}

impl Acks {
    /// Reads the protocol's text; `None` calls for `invalid_acks`.
    pub fn parse(text: &str) -> Option<Self> {
        match text {
            "0" => Some(Self::None),
            "" | "1" => Some(Self::Leader),
            "all" | "-1" => Some(Self::All),
            _ => None,
        }
    }

    /// The protocol's text.
    pub fn as_str(self) -> &'static str {
        ["0", "1", "all"][self as usize]
    }
}

/// Who wrote a record or a batch. The default, with an empty id, is anonymous.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Producer<'a> {
    /// Chosen by the client.
    pub id: &'a str,
    /// A higher epoch fences lower ones and restarts the sequence.
    pub epoch: i64,
    /// The record's number from 1, or a batch's first. 0 is unnumbered.
    pub sequence: u64,
}

/// The reply to PUBLISH. All but the offset echoes the request.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Deserialize)]
pub struct PublishAck<'a> {
    /// The offset of the last record.
    pub last_offset: u64,
    /// The first record's producer epoch.
    pub producer_epoch: i64,
    /// The first record's producer id.
    #[serde(borrow)]
    pub producer_id: Cow<'a, str>,
    /// The first record's sequence.
    pub seq_start: u64,
    /// The last record's sequence.
    pub seq_end: u64,
}

impl<'a> PublishAck<'a> {
    /// Appends the JSON, without allocating.
    pub fn encode(&self, out: &mut Vec<u8>) {
        fn put(out: &mut Vec<u8>, lead: &str, value: &impl serde::Serialize) {
            out.extend_from_slice(lead.as_bytes());
            serde_json::to_writer(out, value).expect("numbers and text always serialize");
        }
        put(out, r#"{"status":"OK","last_offset":"#, &self.last_offset);
        put(out, r#","producer_epoch":"#, &self.producer_epoch);
        put(out, r#","producer_id":"#, &self.producer_id);
        put(out, r#","seq_start":"#, &self.seq_start);
        put(out, r#","seq_end":"#, &self.seq_end);
        out.push(b'}');
    }

    /// Reads the JSON.
    pub fn decode(payload: &'a [u8]) -> Result<Self, DecodeError> {
        serde_json::from_slice(payload).map_err(|_| DecodeError::Invalid("publish reply"))
    }

    /// A copy that outlives the request.
    pub fn into_owned(self) -> PublishAck<'static> {
        PublishAck {
            producer_id: Cow::Owned(self.producer_id.into_owned()),
            ..self
        }
    }
}
