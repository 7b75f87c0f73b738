//! Puts bytes on a connection's socket, and keeps a client that reads slowly from holding memory
//! that others need.
//!
//! A large reply comes with a permit from the budget that made it. If the socket blocks, it trades
//! that for one from the budget of blocked replies. If that is full, it goes to the spill file.

use std::pin::pin;
use std::time::Duration;

use futures_lite::future::{or, poll_once};
use millrace_broker::api::SentReply;
use millrace_runtime::{Permit, pace};
use millrace_wire::splice::Splices;

use super::session::Session;
use super::socket::Socket;
use super::spill::Spilled;

/// The kernel copies this much in about a tenth of a millisecond.
const SEND_BYTES_MAX: usize = 320 << 10;
/// What TLS has sealed stays in memory until the client takes it, so it seals one record at a time
/// for a client that is not known to keep up.
const SEALED_BYTES_UNPROVEN: usize = 16 << 10;
/// Kept of a spilled reply while its socket is blocked.
const KEPT_BYTES: usize = 512;
/// How often a reply that is in others' way looks whether it must go to disk,
pub(super) const REVIEW: Duration = Duration::from_millis(5);
/// and when it goes even though nobody waits.
pub(super) const HOLD_MAX: Duration = Duration::from_millis(250);

/// A large reply on its way out.
struct Outgoing {
    before: Vec<u8>,
    bytes: Vec<u8>,
    splices: Splices,
    permit: Permit,
    sent: usize,
    blocked_at: Option<Duration>,
    place: Place,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    /// In the budget that made it, which others need.
    Made,
    Blocked,
    /// There too, as there was no room on disk.
    Stuck,
}

pub(super) struct Output<'a> {
    session: &'a Session,
    socket: &'a Socket,
    /// The client has gone. Its requests still run to their end.
    is_broken: bool,
}

impl<'a> Output<'a> {
    pub fn new(session: &'a Session, socket: &'a Socket) -> Self {
        Self {
            session,
            socket,
            is_broken: false,
        }
    }

    /// Sends a few KiB, and takes them from `bytes` as they leave.
    pub async fn send_small(&mut self, bytes: &mut Vec<u8>) {
        let _held = self.session.hold(bytes.len());
        while !bytes.is_empty() && !self.is_broken {
            let written = self.write(bytes).await;
            bytes.drain(..written);
        }
        *bytes = Vec::new();
        self.finish().await;
    }

    /// Sends the small replies `before`, and then a large one.
    pub async fn send_large(
        &mut self,
        before: Vec<u8>,
        bytes: Vec<u8>,
        splices: Splices,
        permit: Option<Permit>,
    ) {
        let (session, total) = (self.session, before.len() + bytes.len() + splices.bytes());
        let (resources, host) = (&session.resources, session.resources.api.host());
        let permit = permit.unwrap_or_else(|| resources.api.reply_budget().charge(0));
        permit.resize(before.capacity() + bytes.capacity() + splices.bytes());
        let _sealed = session.hold(self.socket.sealed_bytes_max(self.send_bytes_max()));
        let mut reply = Outgoing {
            before,
            bytes,
            splices,
            permit,
            sent: 0,
            blocked_at: None,
            place: Place::Made,
        };
        let mut spilled = None;
        while spilled.is_none() && !self.send_from_memory(&mut reply).await {
            let rest = pieces_from(&reply.before, &reply.bytes, &reply.splices, reply.sent);
            spilled = resources.spill.write(rest, total - reply.sent).await.ok();
            reply.place = Place::Stuck;
        }
        let (blocked_at, is_crowded) = (reply.blocked_at, reply.place != Place::Blocked);
        drop(reply);
        session.timeouts.is_in_the_way.set(false);
        if let Some(spilled) = spilled {
            self.send_spilled(spilled).await;
        }
        self.finish().await;
        session.control.note_reply(SentReply {
            bytes: total,
            blocked: blocked_at.map_or(Duration::ZERO, |at| host.now() - at),
            is_crowded,
        });
    }

    /// False if the rest should go to disk.
    async fn send_from_memory(&mut self, reply: &mut Outgoing) -> bool {
        let (session, bytes_max) = (self.session, self.send_bytes_max());
        let (resources, host) = (&session.resources, session.resources.api.host());
        let pieces = pieces_from(&reply.before, &reply.bytes, &reply.splices, reply.sent);
        for mut slice in pieces.flat_map(|piece| piece.chunks(bytes_max)) {
            while !slice.is_empty() && !self.is_broken {
                let mut write = pin!(self.write(slice));
                let mut written = poll_once(&mut write).await;
                while written.is_none() {
                    let since = *reply.blocked_at.get_or_insert_with(|| host.now());
                    if reply.place != Place::Blocked
                        && let Some(permit) =
                            resources.budgets.blocked.try_reserve(reply.permit.bytes())
                    {
                        (reply.permit, reply.place) = (permit, Place::Blocked);
                    }
                    session
                        .timeouts
                        .is_in_the_way
                        .set(reply.place == Place::Stuck);
                    if reply.place == Place::Stuck && reply.permit.is_contended() {
                        // Reading a little now and then buys it no more time.
                        session.timeouts.write_since.set(Some(since));
                    }
                    if reply.place != Place::Made {
                        written = Some(write.as_mut().await);
                        break;
                    }
                    let held = host.now() - since;
                    if held >= HOLD_MAX || (held >= REVIEW && reply.permit.is_contended()) {
                        return false;
                    }
                    let review = async {
                        host.sleep(REVIEW).await;
                        None
                    };
                    written = or(async { Some(write.as_mut().await) }, review).await;
                }
                let written = written.unwrap_or(0);
                (slice, reply.sent) = (&slice[written..], reply.sent + written);
                // A client that keeps up never blocks us, and must not keep the core.
                pace().await;
            }
        }
        true
    }

    async fn send_spilled(&mut self, mut spilled: Spilled<'_>) {
        while !self.is_broken {
            let page = match spilled.read().await {
                Ok(Some(page)) => page,
                Ok(None) => return,
                Err(error) => {
                    tracing::warn!(peer = %self.session.peer, %error, "cannot read a reply back from disk; closing its connection");
                    self.is_broken = true;
                    return self.session.timeouts.expired.raise();
                }
            };
            let mut rest = page.bytes();
            while !rest.is_empty()
                && let slice = &rest[..rest.len().min(self.send_bytes_max())]
                && let Some(written @ 1..) = poll_once(self.write(slice)).await
            {
                rest = &rest[written..];
            }
            spilled.advance(page.bytes().len() - rest.len());
            let kept = rest[..rest.len().min(KEPT_BYTES)].to_vec();
            drop(page);
            if !kept.is_empty() {
                spilled.advance(self.write(&kept).await);
            }
        }
    }

    fn send_bytes_max(&self) -> usize {
        match self.socket.has_tls() && !self.session.control.keeps_up() {
            true => SEALED_BYTES_UNPROVEN,
            false => SEND_BYTES_MAX,
        }
    }

    /// How many of `bytes` the socket took, which is none if it is broken. It can be cancelled.
    async fn write(&mut self, bytes: &[u8]) -> usize {
        let session = self.session;
        session.timeouts.write_since.set(session.now());
        let written = self.socket.write(bytes).await.unwrap_or(0);
        session.counters().sent_bytes.add(written as u64);
        if written == 0 {
            self.note_broken();
        }
        written
    }

    async fn finish(&mut self) {
        if !self.is_broken && self.socket.flush().await.is_err() {
            self.note_broken();
        }
        self.session.timeouts.write_since.set(None);
    }

    fn note_broken(&mut self) {
        self.is_broken = true;
        self.session.hang_up();
    }
}

/// A reply's bytes, but for the first `skipped`.
fn pieces_from<'a>(
    before: &'a [u8],
    bytes: &'a [u8],
    splices: &'a Splices,
    mut skipped: usize,
) -> impl Iterator<Item = &'a [u8]> {
    let pieces = [before]
        .into_iter()
        .chain(splices.pieces(bytes, 0))
        .map(move |piece| {
            let start = skipped.min(piece.len());
            skipped -= start;
            &piece[start..]
        });
    pieces.filter(|piece| !piece.is_empty())
}
