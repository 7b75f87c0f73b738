//! FIND_RECORDS.

use millrace_broker::api::{FindRecords, KeyQuery};
use millrace_model::find::FindCursor;
use millrace_wire::v2::Fields;
use millrace_wire::v2::extension::FindReply;
use millrace_wire::v2::frame::Status;

use super::call::{Call, Handled};

const MATCHES_DEFAULT: usize = 32;

pub(super) fn find(call: &Call, fields: Fields<'_, '_>) -> Handled {
    let name = fields.required_text("topic")?;
    let key = fields.required_bytes("key")?;
    let topic = call.topic(name)?;
    let query = KeyQuery {
        key: key.to_vec(),
        from_ms: fields.optional("from_ms")?.unwrap_or(i64::MIN),
        to_ms: fields.optional("to_ms")?.unwrap_or(i64::MAX),
    };
    if query.to_ms < query.from_ms {
        return Err(fields.invalid("to_ms").into());
    }
    let matches_max = fields.optional("max_records")?.unwrap_or(MATCHES_DEFAULT);
    if !(1..=FindRecords::MATCHES_MAX).contains(&matches_max) {
        return Err(fields
            .invalid("max_records")
            .with("maximum", FindRecords::MATCHES_MAX)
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
    let find = FindRecords {
        topic,
        query,
        cursor,
        last_partition: last,
        matches_max,
    };
    call.query(async move |call| {
        let result = call.send(find).await?;
        let records = result.found.records.into_iter();
        let (matches, batches): (_, Vec<_>) = records.map(|it| (it.description, it.batch)).unzip();
        let page = FindReply {
            matches,
            cursor: result.found.cursor.map(|cursor| cursor.to_string()),
            omits_groups: result.found.omits_groups,
        };
        let mut reply = call.json(&serde_json::json!(page));
        call.frame(&mut reply.bytes, Status::Ok, |out| {
            batches
                .iter()
                .for_each(|batch| out.extend_from_slice(batch));
        });
        Ok(reply.holding(result.permit))
    })
}
