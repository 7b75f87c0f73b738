//! Reading a Fetch request by hand, a partition at a time.

use std::time::Duration;

use millrace_broker::api::{FetchOptions, Isolation};
use millrace_model::Offset;
use millrace_state::filter::Filter;
use millrace_wire::kafka::{FrameError, Reader};

use super::call::Call;
use super::fetch_reply::{TOPIC_ID_VERSION_MIN, TopicName};

pub(super) const ANY_EPOCH: i32 = -1;

/// From the field `isolation_level`.
pub(super) fn isolation(level: i8) -> Isolation {
    match level {
        0 => Isolation::Uncommitted,
        _ => Isolation::Stable,
    }
}

/// The fields before the topics.
pub(super) struct Head {
    pub options: FetchOptions,
    pub session_id: i32,
    /// 0 asks for a session, -1 asks for none, and later requests of a session count from 1.
    pub session_epoch: i32,
}

pub(super) struct Partition {
    pub number: i32,
    pub leader_epoch: i32,
    /// `None` if it is negative.
    pub offset: Option<Offset>,
    pub bytes_max: u32,
}

/// What follows the head: an array of topics, each with an array of partitions and then tags.
#[derive(Clone)]
pub(super) struct Lists<'a> {
    pub reader: Reader<'a>,
    version: i16,
}

pub(super) fn open<'a>(call: &Call, body: &'a [u8]) -> Result<(Head, Lists<'a>), FrameError> {
    let version = call.version;
    let mut lists = Lists {
        reader: Reader::new(body, call.api.is_flexible(version)),
        version,
    };
    if version <= 14 {
        let _replica = lists.reader.i32()?;
    }
    let (wait_ms, bytes_min) = (lists.reader.i32()?, lists.reader.i32()?);
    let bytes_max = lists.i32_since(3, i32::MAX)?;
    let level = match version {
        4.. => lists.reader.take(1)?[0] as i8,
        _ => 0,
    };
    let wait = Duration::from_millis(wait_ms.max(0) as u64);
    let head = Head {
        options: FetchOptions {
            bytes_max: bytes_max.max(0) as usize,
            bytes_min: bytes_min.max(0) as usize,
            deadline: (bytes_min > 0).then(|| call.session.caller.host().now() + wait),
            past_end_fails: true,
            isolation: isolation(level),
            filter: Filter::default(),
            group: None,
        },
        session_id: lists.i32_since(7, 0)?,
        session_epoch: lists.i32_since(7, -1)?,
    };
    Ok((head, lists))
}

impl<'a> Lists<'a> {
    #[inline]
    fn i32_since(&mut self, first_version: i16, default: i32) -> Result<i32, FrameError> {
        match self.version >= first_version {
            true => self.reader.i32(),
            false => Ok(default),
        }
    }

    pub fn topic(&mut self) -> Result<TopicName<&'a str>, FrameError> {
        Ok(match self.version {
            TOPIC_ID_VERSION_MIN.. => TopicName::Id(self.reader.uuid()?),
            _ => TopicName::Text(self.reader.text()?),
        })
    }

    #[inline]
    pub fn partition(&mut self) -> Result<Partition, FrameError> {
        let (epoch_bytes, follower_bytes) = match self.version {
            12.. => (4, 4 + 8),
            9.. => (4, 8),
            5.. => (0, 8),
            _ => (0, 0),
        };
        // A reader of its own stays in registers.
        let bytes = 4 + epoch_bytes + 8 + follower_bytes + 4;
        let mut fields = Reader::new(self.reader.take(bytes)?, false);
        let number = fields.i32()?;
        let leader_epoch = match epoch_bytes {
            0 => ANY_EPOCH,
            _ => fields.i32()?,
        };
        let offset = u64::try_from(fields.i64()?).ok().map(Offset);
        // The last epoch read and the log's start.
        fields.take(follower_bytes)?;
        let bytes_max = fields.i32()?.max(0) as u32;
        self.reader.skip_tags()?;
        Ok(Partition {
            number,
            leader_epoch,
            offset,
            bytes_max,
        })
    }
}
