//! A large frame from a client that has not logged in, in a protocol whose requests are signed.
//!
//! Only the whole frame can prove who sent it. So it is read into a small budget that serves nothing
//! else. If others hold that, as anonymous peers can, its signature is checked as its bytes pass, and
//! they are dropped. That logs the client in, and its retry is admitted like any user's frame.

use std::time::Duration;

use futures_lite::future::{or, yield_now};
use millrace_runtime::{Permit, pace};

use super::adapter::{Frame, SignedFrames, Violation};
use super::input::{Input, SMALL_BYTES};
use super::reply::Reply;
use super::session::Session;
use super::socket::Socket;
use crate::security::{SignatureError, Verdict};

/// Well within the 3 s that stock clients give a send and its retries.
const ROOM_PATIENCE: Duration = Duration::from_millis(500);

pub(super) enum FirstFrame {
    /// Its client has logged in. It is whole in the input, and this covers it.
    Proven(Permit),
    /// It has left the input.
    Refused(Reply),
    Malformed(Violation),
}

pub(super) async fn read_first(
    session: &Session,
    socket: &Socket,
    input: &mut Input,
    frame: Frame,
    protocol: &dyn SignedFrames,
) -> std::io::Result<FirstFrame> {
    let (resources, start_bytes) = (&session.resources, frame.bytes.min(SMALL_BYTES));
    while input.unread().len() < start_bytes {
        input.fill(socket).await?;
    }
    let rights = session.caller.wait_for_rights().await;
    let room = wait_for_room(session, frame.bytes + frame.expanded_bytes).await;
    if room.is_some() {
        input.widen(frame.bytes, &resources.spares);
        while input.unread().len() < frame.bytes {
            input.fill(socket).await?;
            pace().await;
        }
    }
    let at_hand = &input.unread()[..frame.bytes.min(input.unread().len())];
    let refuse = match protocol.prepare_refusal(at_hand) {
        Ok(refuse) => refuse,
        Err(violation) => return Ok(FirstFrame::Malformed(violation)),
    };
    let mut signed = (rights.map_err(SignatureError::from))
        .and_then(|()| protocol.begin_signature(session, at_hand));
    if let Ok((signature, body_start)) = &mut signed {
        signature.update_paced(&at_hand[*body_start..]).await;
    }
    let mut left = frame.bytes - at_hand.len();
    let mut taken = at_hand.len();
    while left > 0 {
        input.consume(taken, &resources.spares);
        yield_now().await;
        input.fill(socket).await?;
        taken = left.min(input.unread().len());
        left -= taken;
        if let Ok((signature, _)) = &mut signed {
            signature.update(&input.unread()[..taken]);
        }
    }
    if matches!(signed, Err(SignatureError::Missing)) {
        session.control.note_denial();
    }
    let verdict = signed.map(|(signature, _)| signature.finish());
    // A failure waits out its delay without the memory.
    let kept = room.filter(|_| {
        matches!(
            verdict,
            Ok(Verdict {
                is_proven: true,
                ..
            })
        )
    });
    if kept.is_none() {
        input.consume(taken, &resources.spares);
    }
    let logged_in = match verdict {
        Ok(verdict) => session.log_in_by_signature(verdict).await,
        Err(error) => Err(error),
    };
    Ok(match (logged_in, kept) {
        (Ok(()), Some(permit)) => FirstFrame::Proven(permit),
        (Ok(()), None) => FirstFrame::Refused(refuse(SignatureError::NoRoom)),
        (Err(error), kept) => {
            if kept.is_some() {
                input.consume(taken, &resources.spares);
            }
            FirstFrame::Refused(refuse(error))
        }
    })
}

async fn wait_for_room(session: &Session, bytes: usize) -> Option<Permit> {
    let budget = &session.resources.budgets.unproven_frames;
    let patience = async {
        session.caller.host().sleep(ROOM_PATIENCE).await;
        None
    };
    match bytes <= budget.limit() {
        true => or(async { Some(budget.reserve(bytes).await) }, patience).await,
        false => None,
    }
}
