//! The server's own requests that await a client's answer.

use async_channel::{Receiver, Sender};
use millrace_wire::rocketmq::Command;

/// A longer body is cut to this.
const ANSWER_BYTES_MAX: usize = 256 << 10;

/// Of one connection. Each belongs to a request that is running, which bounds them.
#[derive(Default)]
pub(super) struct Questions(Vec<(i32, Sender<Command>)>);

impl Questions {
    /// Dropping the receiver withdraws the question.
    pub fn open(&mut self, opaque: i32) -> Receiver<Command> {
        let (sender, answer) = async_channel::bounded(1);
        self.0.retain(|(_, sender)| !sender.is_closed());
        self.0.push((opaque, sender));
        answer
    }

    /// An answer that nothing waits for is dropped.
    pub fn answer(&mut self, head: &Command, body: &[u8]) {
        if let Some(at) = self.0.iter().position(|it| it.0 == head.opaque) {
            let body = body[..body.len().min(ANSWER_BYTES_MAX)].to_vec();
            let answer = Command::reply(head.code).with_body(body);
            _ = self.0.swap_remove(at).1.try_send(answer);
        }
    }
}
