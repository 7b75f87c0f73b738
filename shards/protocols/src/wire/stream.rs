//! STREAM: records pushed as they arrive, until the stream ends and its connection with it.

use std::time::Duration;

use futures_lite::future::or;
use millrace_broker::api::{Parked, Routing, Subscribe};
use millrace_model::Offset;
use millrace_runtime::Task;
use millrace_state::Error;
use millrace_wire::v2::frame::Status;
use millrace_wire::v2::{Fields, OkWriter};

use super::call::{Call, Handled};
use super::consume::{Cursor, Subscription};
use crate::connection::{AfterReply, Reply};

/// Well within the five seconds after which some SDKs give up on a quiet stream.
const KEEPALIVE: Duration = Duration::from_secs(1);

struct Stream {
    cursor: Cursor,
    /// Answered when another stream of the group takes the partition.
    claim: Parked,
}

pub(super) fn open(call: &Call, fields: Fields<'_, '_>) -> Handled {
    let subscription = Subscription::parse(call, fields)?;
    call.barrier(move |call| async move {
        let group = subscription.group.clone();
        let cursor = subscription.start().await?;
        cursor.extent(Routing::Redirect).await?;
        let subscribe = Subscribe {
            topic: &cursor.topic,
            partition: cursor.partition.into(),
            group,
        };
        let claim = call.send(subscribe).await?;
        Ok(Stream { cursor, claim }.next().await)
    })
}

impl Stream {
    fn next(mut self) -> Task<Reply> {
        Box::pin(async move {
            let call = self.cursor.call.clone();
            let caller = &call.session.caller;
            if caller.is_hung_up() {
                return self.end("stopped", None);
            }
            let replaced = async { (&mut self.claim).await.err().map(Err) };
            let read = async {
                Some(
                    self.cursor
                        .next(Some(caller.host().now() + KEEPALIVE))
                        .await,
                )
            };
            let reply = match or(replaced, read).await {
                None => return self.end("replaced", None),
                Some(Ok(delivery)) if delivery.delivered.count > 0 => {
                    delivery.frame.holding(delivery.permit)
                }
                Some(Ok(_)) if caller.is_hung_up() => Reply::default(),
                Some(Ok(_)) => call.ok(|_| {}),
                Some(Err(Error::PartitionRetired | Error::TopicNotFound { .. })) => {
                    return self.end("removed", None);
                }
                Some(Err(Error::ShuttingDown { .. })) => return self.end("stopped", None),
                Some(Err(Error::OffsetOutOfRange {
                    earliest, latest, ..
                })) => return self.end("offset_out_of_range", Some((earliest, latest))),
                Some(Err(_)) => return self.end("error", None),
            };
            reply.then(AfterReply::More(self.next()))
        })
    }

    fn end(self, reason: &str, range: Option<(Offset, Offset)>) -> Reply {
        let offset = self.cursor.window.from_offset;
        let mut out = Vec::new();
        self.cursor.call.frame(&mut out, Status::StreamEnd, |out| {
            let mut line = OkWriter::stream_end(out, reason, offset);
            if let Some((earliest, latest)) = range {
                line.field("requested", offset);
                line.field("earliest", earliest).field("latest", latest);
            }
        });
        Reply::from(out).then(AfterReply::Close)
    }
}
