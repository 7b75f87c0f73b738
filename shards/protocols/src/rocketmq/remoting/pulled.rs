//! A page of records as the body of a pull's reply.

use millrace_broker::api::{Conversion, Converted, Page, steps};
use millrace_model::Offset;
use millrace_state::Error;
use millrace_state::partitions::Extent;
use millrace_wire::rocketmq::FRAME_BYTES_MAX;

use crate::rocketmq::message::{Message, Queue};

/// Java's client closes its connection at a larger frame. The rest is for the reply's header.
pub(super) const BODY_BYTES_MAX: usize = FRAME_BYTES_MAX - 1024;

/// What a pull asks for. Its first message may be larger than `bytes_max`.
#[derive(Clone, Copy)]
pub(super) struct Wanted<'a> {
    pub queue: Queue<'a>,
    pub from: Offset,
    pub count_max: u32,
    pub bytes_max: usize,
}

pub(super) struct Pulled {
    pub body: Vec<u8>,
    /// Where the next pull starts.
    pub next: Offset,
    pub extent: Extent,
    /// The size of the message at `next`, if no reply can hold it.
    pub oversized_bytes: Option<usize>,
}

impl Wanted<'_> {
    pub async fn convert(
        self,
        page: Page,
        conversion: &Conversion<'_>,
    ) -> Result<Converted<Pulled>, Error> {
        let (mut body, mut count, mut steps) = (Vec::new(), 0, steps());
        let (mut next, mut oversized_bytes) = (page.next_offset, None);
        let bytes_max = self.bytes_max.min(conversion.bytes_max);
        'page: for stored in &page.batches {
            let batch = stored.batch();
            let plain = match count < self.count_max {
                true => conversion.inflate(&batch, body.capacity()).await?,
                false => None,
            };
            let Some(plain) = plain else {
                if count == 0 {
                    return Ok(Converted::Needs(conversion.bytes_max));
                }
                next = Offset(batch.base_offset());
                break;
            };
            for record in batch.records_in(&plain) {
                steps.count(0).await;
                let record = record.map_err(Error::damaged)?;
                if record.offset < self.from.0 {
                    continue;
                }
                let message = Message::from_record(&record);
                let delivered = message.stored(self.queue, record.offset, record.timestamp);
                let bytes = delivered.bytes();
                let is_full = count == self.count_max || body.len() + bytes > bytes_max;
                if bytes > BODY_BYTES_MAX || (count > 0 && is_full) {
                    next = Offset(record.offset);
                    oversized_bytes = (count == 0).then_some(bytes);
                    break 'page;
                }
                if bytes > conversion.bytes_max {
                    return Ok(Converted::Needs(bytes));
                }
                if body.len() + bytes > body.capacity() {
                    let likely = (bytes * self.count_max.min(32) as usize).max(2 * body.len());
                    body.reserve_exact(likely.min(bytes_max - body.len()).max(bytes));
                }
                delivered.write_head(&mut body);
                steps.extend(&mut body, message.body).await;
                delivered.write_tail(&mut body);
                steps.count(4 * message.properties.as_str().len()).await;
                count += 1;
            }
        }
        Ok(Converted::Done {
            bytes: body.len(),
            value: Pulled {
                body,
                next,
                extent: page.extent,
                oversized_bytes,
            },
        })
    }
}
