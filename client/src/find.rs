//! Finding records by key.

use std::sync::Arc;

use millrace_model::batch;
use millrace_model::find::{HeldMatch, Standing};
use millrace_wire::v2::extension::FindReply;
use millrace_wire::v2::{Command, RequestWriter};

use crate::error::Error;
use crate::pool::{Pool, Repeat};
use crate::record::ConsumedRecord;

/// Narrows a search, or carries it on.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct FindOptions {
    /// Only this partition. Default: all, since producers differ in where they put a key.
    pub partition: Option<u32>,
    /// The earliest timestamp, in milliseconds since the Unix epoch.
    pub from_ms: Option<i64>,
    /// The latest.
    pub to_ms: Option<i64>,
    /// The most matches in a page, up to 256. Default: 32.
    pub records_max: Option<u32>,
    /// From the page before.
    pub cursor: Option<String>,
}

/// A record that has the key.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Match {
    /// The record.
    pub record: ConsumedRecord,
    /// Where it stands in each group that reads its topic.
    pub groups: Vec<Standing>,
    /// Set for a timer or a half message, whose record's `offset` means nothing yet.
    pub held: Option<HeldMatch>,
}

/// One page of a search.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Matches {
    /// By partition. In each the held records come first, and then the others by offset.
    pub matches: Vec<Match>,
    /// For [`FindOptions::cursor`], unless the search is over. Even an empty page may have one.
    pub cursor: Option<String>,

    /// Some groups may not be listed: a match has over 100, or a lane has no leader.
    pub omits_groups: bool,
}

pub(crate) async fn find(
    pool: &Pool,
    topic: &str,
    key: &[u8],
    options: &FindOptions,
) -> Result<Matches, Error> {
    let mut payload = Vec::new();
    RequestWriter::new(&mut payload)
        .field("topic", topic)
        .bytes("key", key)
        .optional("partition", options.partition)
        .optional("from_ms", options.from_ms)
        .optional("to_ms", options.to_ms)
        .optional("max_records", options.records_max)
        .optional("cursor", options.cursor.as_ref());
    let [reply, records] = pool
        .call_raw(Command::FIND_RECORDS, Repeat::Always, &payload)
        .await?;
    let reply: FindReply = serde_json::from_slice(&reply).map_err(Error::protocol)?;
    let (topic, mut batches) = (Arc::from(topic), batch::batches(&records));
    let mut matches = Vec::new();
    for found in reply.matches {
        let missing = || Error::protocol("a match lacks its record");
        let batch = batches
            .next()
            .ok_or_else(missing)?
            .map_err(Error::protocol)?;
        let record = batch.records_in(batch.body()).next().ok_or_else(missing)?;
        let record = record.map_err(Error::protocol)?;
        matches.push(Match {
            record: ConsumedRecord::from_stored(&topic, found.partition, &records, record),
            groups: found.groups,
            held: found.held,
        });
    }
    Ok(Matches {
        matches,
        cursor: reply.cursor,

        omits_groups: reply.omits_groups,
    })
}
