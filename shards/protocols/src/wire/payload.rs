//! The payload of a reply whose lists may be long. It is written an item at a time.

use std::fmt::Display;
use std::io::Write;

use millrace_wire::v2::{OkWriter, frame};
use serde::Serialize;

use super::call::Call;
use super::errors::Refusal;
use crate::chunks::Chunks;
use crate::connection::Reply;

const INFALLIBLE: &str = "numbers and text always serialize";

pub(super) struct Payload<'a> {
    call: &'a Call,
    chunks: Chunks,
}

/// JSON that is still to be copied to a payload. Its long lists are empty.
pub(super) struct Outline(Vec<u8>);

impl Outline {
    pub fn new(value: &impl Serialize) -> Self {
        Self(serde_json::to_vec(value).expect(INFALLIBLE))
    }
}

impl<'a> Payload<'a> {
    pub fn new(call: &'a Call) -> Self {
        let chunks = Chunks::default();
        Self { call, chunks }
    }

    /// A payload that is an `OK` line.
    pub fn ok(call: &'a Call) -> Self {
        let mut payload = Self::new(call);
        OkWriter::new(&mut payload.chunks.tail);
        payload
    }

    pub fn line(&mut self) -> OkWriter<'_> {
        OkWriter::resume(&mut self.chunks.tail)
    }

    /// Adds a field whose value is `items`, with commas between them.
    pub async fn list(&mut self, key: &str, items: impl Iterator<Item: Display>) {
        self.line().field(key, "");
        self.join(items, ",").await;
    }

    pub async fn join(&mut self, items: impl Iterator<Item: Display>, separator: &str) {
        for (index, item) in items.enumerate() {
            let separator = if index > 0 { separator } else { "" };
            write!(self.chunks.tail, "{separator}{item}").expect(INFALLIBLE);
            self.chunks.step(&self.call.session.caller).await;
        }
    }

    pub fn push(&mut self, text: &str) {
        self.chunks.tail.extend_from_slice(text.as_bytes());
    }

    /// Copies `outline` as far as the inside of its next empty list named `key`.
    pub fn open_list(&mut self, outline: &mut Outline, key: &str) {
        // No string can hold this, since its quotes would be escaped.
        let empty = format!("\"{key}\":[]");
        let found = (outline.0.windows(empty.len())).position(|it| it == empty.as_bytes());
        let end = found.expect("the outline has the list") + empty.len() - 1;
        self.chunks.tail.extend(outline.0.drain(..end));
    }

    /// As [`Payload::open_list`], and then writes the list's items.
    pub async fn fill_list(
        &mut self,
        outline: &mut Outline,
        key: &str,
        items: impl Iterator<Item: Serialize>,
    ) {
        self.open_list(outline, key);
        for (index, item) in items.enumerate() {
            self.push(if index > 0 { "," } else { "" });
            serde_json::to_writer(&mut self.chunks.tail, &item).expect(INFALLIBLE);
            self.chunks.step(&self.call.session.caller).await;
        }
    }

    /// Copies the rest of `outline`.
    pub async fn close(&mut self, mut outline: Outline) {
        self.chunks.tail.append(&mut outline.0);
        self.chunks.step(&self.call.session.caller).await;
    }

    /// Ends with `value`, in which the empty list named `key` stands for `items`.
    pub async fn json_reply(
        mut self,
        value: &impl Serialize,
        key: &str,
        items: impl Iterator<Item: Serialize>,
    ) -> Result<Reply, Refusal> {
        let mut outline = Outline::new(value);
        self.fill_list(&mut outline, key, items).await;
        self.close(outline).await;
        self.reply().await
    }

    pub async fn reply(self) -> Result<Reply, Refusal> {
        let mut out = Vec::with_capacity(frame::HEADER_BYTES + self.chunks.tail.len());
        frame::begin(&mut out);
        let splices = self.chunks.finish(&mut out);
        Ok(self.call.finish_spliced(out, splices).await?)
    }
}
