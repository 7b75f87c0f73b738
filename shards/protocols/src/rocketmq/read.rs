//! Reading one queue: its offsets, and one record by its offset.

use millrace_broker::api::{
    Caller, Conversion, Converted, Describe, Fetch, FetchConverted, FetchFrom, FetchOptions,
    ListOffsets, Page, Read, Routing, TopicHandle, steps,
};
use millrace_model::Offset;
use millrace_model::batch::Record;
use millrace_runtime::Permit;
use millrace_state::Error;
use millrace_state::partitions::Extent;

pub async fn extent(
    caller: &Caller,
    topic: &TopicHandle<Describe>,
    partition: i64,
) -> Result<Extent, Error> {
    topic.partition(partition)?;
    let list = ListOffsets {
        topic,
        partitions: partition..partition + 1,
        routing: Routing::Forward,
    };
    Ok(caller.send(list).await?[0])
}

/// What `make` gives for the committed record at `offset`, if there is one, and memory for as much
/// as that record has.
pub async fn read_one<T>(
    caller: &Caller,
    (topic, partition, offset): (&TopicHandle<Read>, i64, Offset),
    make: impl AsyncFn(&Record<'_>) -> T,
) -> Result<Option<(T, Permit)>, Error> {
    let options = FetchOptions::committed(1);
    let from = FetchFrom {
        partition,
        offset,
        bytes_max: 1,
        records_max: Some(1),
    };
    let mut fetch = Fetch::new(caller, options);
    fetch.add(topic, from)?;
    let convert = async |page: Page, conversion: &Conversion<'_>| {
        let (mut value, mut bytes, mut steps) = (None, 0, steps());
        if let Some(stored) = page.batches.first() {
            let batch = stored.batch();
            let Some(plain) = conversion.inflate(&batch, 0).await? else {
                return Ok(Converted::Needs(conversion.bytes_max));
            };
            for record in batch.records_in(&plain) {
                steps.count(0).await;
                let record = record.map_err(Error::damaged)?;
                if record.offset == offset.0 {
                    bytes = record.encoded_bytes();
                    if bytes > conversion.bytes_max {
                        return Ok(Converted::Needs(bytes));
                    }
                    value = Some(make(&record).await);
                    break;
                }
            }
        }
        Ok(Converted::Done { value, bytes })
    };
    let fetch = &fetch;
    match caller.send(FetchConverted { fetch, convert }).await {
        Ok((value, permit)) => Ok(value.map(|value| (value, permit))),
        Err(Error::OffsetOutOfRange { .. }) => Ok(None),
        Err(error) => Err(error),
    }
}
