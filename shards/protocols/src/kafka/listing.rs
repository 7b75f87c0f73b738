//! A reply whose list may be far larger than its request. Each element is encoded as it is made.

use kafka_protocol::protocol::Encodable;
use millrace_wire::kafka::Writer;

use super::call::Call;
use super::encode::{Encoded, Tree, write_start};
use crate::chunks::Chunks;
use crate::connection::Reply;

pub(super) struct Listing<'a> {
    call: &'a Call,
    /// The elements so far.
    pub chunks: Chunks,
    length: usize,
    outcome: Encoded<()>,
}

impl<'a> Listing<'a> {
    pub fn new(call: &'a Call) -> Self {
        Self {
            call,
            chunks: Chunks::default(),
            length: 0,
            outcome: Ok(()),
        }
    }

    pub async fn push(&mut self, element: impl Tree) {
        let written = self.call.write(element, &mut self.chunks).await;
        self.end_element(written).await;
    }

    /// For an element that has no long list.
    pub async fn push_leaf(&mut self, element: impl Encodable) {
        let written = element.encode(&mut self.chunks.tail, self.call.version);
        self.end_element(written.map_err(Into::into)).await;
    }

    /// Adds the element that is `shell`, with those of `inner` as its `list`.
    pub async fn push_listing<S: Encodable, T: Default>(
        &mut self,
        shell: S,
        list: fn(&mut S) -> &mut Vec<T>,
        inner: Self,
    ) {
        let start = |()| {
            write_start(
                shell,
                list,
                inner.length,
                &mut self.chunks.tail,
                self.call.form(),
            )
        };
        let written = inner.outcome.and_then(start).map(|mut end| {
            self.chunks.append(inner.chunks);
            self.chunks.tail.append(&mut end);
        });
        self.end_element(written).await;
    }

    /// Counts an element that has been written to [`Listing::chunks`].
    pub async fn end_element(&mut self, written: Encoded<()>) {
        if written.is_err() {
            self.outcome = written;
        }
        self.length += 1;
        self.chunks.step(&self.call.session.caller).await;
    }

    /// The reply that is `shell`, with the elements as its `list`.
    pub fn reply<S: Encodable, T: Default>(
        self,
        shell: S,
        list: fn(&mut S) -> &mut Vec<T>,
    ) -> Reply {
        let (mut reply, mut end) = self.start_reply(shell, list, Unwritten::default());
        reply.bytes.append(&mut end);
        reply
    }

    /// That reply as far as it is written, and the fields after its list.
    pub fn start_reply<S: Encodable, T: Default>(
        self,
        shell: S,
        list: fn(&mut S) -> &mut Vec<T>,
        unwritten: Unwritten,
    ) -> (Reply, Vec<u8>) {
        let (call, length) = (self.call, self.length + unwritten.elements);
        let room = self.chunks.tail.len() + 256;
        let mut writer = Writer::response(call.api, call.version, call.correlation_id, room);
        let body_start = writer.buffer().len();
        let start = |()| write_start(shell, list, length, writer.buffer(), call.form());
        let end = match self.outcome.and_then(start) {
            Ok(end) => end,
            Err(error) => return (call.close_unencodable(error), Vec::new()),
        };
        call.put_throttle(&mut writer.buffer()[body_start..]);
        let splices = self.chunks.finish(writer.buffer());
        let bytes = writer.finish_before(splices.bytes() + unwritten.bytes + end.len());
        (
            Reply {
                splices,
                ..bytes.into()
            },
            end,
        )
    }
}

/// Elements that are sent after the start of their reply.
#[derive(Clone, Copy, Default)]
pub(super) struct Unwritten {
    pub elements: usize,
    pub bytes: usize,
}
