//! FIND_RECORDS.

use millrace_broker::services::records::Fetcher;
use millrace_broker::services::search::{PAGE_BYTES_MAX, Page, Query};
use millrace_state::Operation;
use millrace_wire::v2::Fields;
use millrace_wire::v2::extension::{FindCursor, FindReply};
use millrace_wire::v2::frame::Status;

use super::Call;
use super::errors::Refusal;
use crate::connection::Step;

const MATCHES_DEFAULT: usize = 32;
const MATCHES_MAX: usize = 256;

pub(super) fn find(call: &Call, fields: Fields<'_, '_>) -> Result<Step, Refusal> {
    let (name, key) = (
        fields.required_text("topic")?,
        fields.required_bytes("key")?,
    );
    let topic = call.session.topic(name, Operation::Read)?;
    let query = Query {
        key: key.to_vec(),
        from_ms: fields.optional("from_ms")?.unwrap_or(i64::MIN),
        to_ms: fields.optional("to_ms")?.unwrap_or(i64::MAX),
    };
    if query.to_ms < query.from_ms {
        return Err(fields.invalid("to_ms").into());
    }
    let matches_max = fields.optional("max_records")?.unwrap_or(MATCHES_DEFAULT);
    if !(1..=MATCHES_MAX).contains(&matches_max) {
        return Err(fields
            .invalid("max_records")
            .with("maximum", MATCHES_MAX)
            .into());
    }
    let (first, last) = match fields.optional::<u32>("partition")? {
        Some(only) => topic.partition(only.into()).map(|_| (only, only))?,
        None => (0, topic.partitions.len() as u32 - 1),
    };
    let cursor = fields.optional("cursor")?.unwrap_or(FindCursor {
        partition: first,
        ..FindCursor::default()
    });
    if !(first..=last).contains(&cursor.partition) {
        return Err(fields.invalid("cursor").into());
    }
    Ok(Step::Query(call.run(|call| async move {
        let shard = &call.session.shard;
        let search = async {
            let permit = shard
                .service::<Fetcher>()
                .replies
                .reserve(2 * PAGE_BYTES_MAX)
                .await;
            let found = shard.find_by_key(&topic, query, (cursor, last), matches_max);
            (permit, found.await)
        };
        let (needs, topics) = (call.command.permissions(), std::iter::once(&*topic));
        let (permit, found) = call.session.read(needs, topics, search).await?;
        let Page {
            hits,
            cursor,
            omits_groups,
        } = found.map_err(|error| Refusal::from_lane(shard, &topic.name, error))?;
        let (matches, batches): (_, Vec<_>) = hits
            .into_iter()
            .map(|hit| (hit.description, hit.batch))
            .unzip();
        let cursor = cursor.map(|cursor| cursor.to_string());
        let page = FindReply {
            matches,
            cursor,
            omits_groups,
        };
        let mut reply = call.json(&serde_json::json!(page));
        call.frame(&mut reply.bytes, Status::Ok, |out| {
            batches
                .iter()
                .for_each(|batch| out.extend_from_slice(batch));
        });
        (call.session).charge_read(&topic, reply.bytes.len());
        reply.permit = Some(permit);
        Ok(reply)
    })))
}
