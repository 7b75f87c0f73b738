//! CREATE_TOPIC, ALTER_TOPIC and DESCRIBE_TOPIC: topics with their settings.

use std::collections::BTreeMap;

use millrace_model::binary::DecodeError;
use serde::{Deserialize, Serialize};

use crate::v2::command::Command;
use crate::v2::crq2::{Request, RequestWriter};
use crate::v2::error::TypedError;

const SETTINGS_BYTES_MAX: usize = 64 * 1024;

/// The request of CREATE_TOPIC and ALTER_TOPIC. DESCRIBE_TOPIC has only `topic`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TopicChange {
    /// The topic's name, not yet checked.
    pub topic: String,
    /// `None` is the default count, or no change.
    pub partitions: Option<u32>,
    /// By name. Those left out keep their value.
    pub settings: BTreeMap<String, String>,
}

impl TopicChange {
    /// Appends the CRQ2 payload.
    pub fn encode(&self, out: &mut Vec<u8>) {
        let settings = (!self.settings.is_empty())
            .then(|| serde_json::to_string(&self.settings).expect("text always serializes"));
        RequestWriter::new(out)
            .field("topic", &self.topic)
            .optional("partitions", self.partitions)
            .optional("settings", settings);
    }

    /// Reads the fields of `command`.
    pub fn decode(request: &Request<'_>, command: Command) -> Result<Self, TypedError> {
        let fields = request.fields(command);
        let invalid = |reason| fields.invalid("settings").with_reason(reason);
        let settings = match request.bytes("settings").unwrap_or_default() {
            [] => BTreeMap::new(),
            json if json.len() > SETTINGS_BYTES_MAX => return Err(invalid("longer than 64 KiB")),
            json => {
                serde_json::from_slice(json).map_err(|_| invalid("not a JSON object of strings"))?
            }
        };
        Ok(Self {
            topic: fields.required_text("topic")?.to_owned(),
            partitions: fields.optional("partitions")?,
            settings,
        })
    }
}

/// The refusal of a setting that is unknown, not built, or has a bad value.
pub fn invalid_topic_setting(setting: &str, reason: impl std::fmt::Display) -> TypedError {
    TypedError::new("invalid_topic_setting")
        .with("setting", setting)
        .with_reason(reason)
}

/// The reply to all three commands.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TopicDescription {
    /// The topic's name.
    pub name: String,
    /// Opaque. A topic made again under the same name has another.
    pub id: String,
    /// Starts at 1 and rises with each change.
    pub revision: u64,
    /// Starts at 1 and rises with each truncation.
    pub lifecycle_epoch: u64,
    /// Every setting, with the value in effect.
    pub settings: Vec<SettingDescription>,
    /// Every partition, in order.
    pub partitions: Vec<PartitionDescription>,
}

/// One setting of a topic.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SettingDescription {
    /// The setting's name.
    pub name: String,
    /// The value in effect.
    pub value: String,
    /// Whether the topic leaves it to the broker.
    pub is_default: bool,
}

/// One partition of a topic.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PartitionDescription {
    /// Its number, from 0.
    pub partition: u32,
    /// The commit log that holds it.
    pub lane: u32,
    /// The CPU that serves that lane, if the node that answers leads it.
    pub core: Option<u32>,
    /// The node that leads the lane, if one does.
    #[serde(default)]
    pub leader: Option<u32>,
    /// The nodes that hold the lane.
    #[serde(default)]
    pub replicas: Vec<u32>,
    /// Those of them that keep up.
    #[serde(default)]
    pub in_sync: Vec<u32>,
    /// The first offset still kept.
    pub earliest: u64,
    /// The first offset not yet readable.
    pub end: u64,
    /// The stored size of its records.
    pub bytes: u64,
}

impl TopicDescription {
    /// Appends the JSON.
    pub fn encode(&self, out: &mut Vec<u8>) {
        serde_json::to_writer(out, self).expect("numbers and text always serialize");
    }

    /// Reads the JSON.
    pub fn decode(payload: &[u8]) -> Result<Self, DecodeError> {
        serde_json::from_slice(payload).map_err(|_| DecodeError::Invalid("topic description"))
    }
}
