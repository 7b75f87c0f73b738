//! Runs one connection's reader and writer together, and closes it when they end.

use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use futures_lite::future::{or, pending, poll_fn, yield_now};

use super::adapter::{Adapter, Violation};
use super::connections::Connections;
use super::input::{Input, SMALL_BYTES};
use super::pipeline::Pipeline;
use super::reader::{End, Reader};
use super::session::Session;
use super::socket::Socket;
use super::writer::Writer;

/// How long a closing connection discards input, so that no reset overtakes its last replies.
const LINGER: Duration = Duration::from_millis(200);

/// Serves a connection until it ends, or until it should move to the shard that is returned.
pub(super) async fn serve<A: Adapter>(
    connections: &Connections,
    session: &Rc<Session>,
    socket: &Socket,
    adapter: &mut A,
    input: &mut Input,
) -> Option<usize> {
    let (timeouts, pipeline) = (&session.timeouts, Pipeline::default());
    let mut reader = Reader::new(connections, session, socket, &pipeline, input);
    let mut moving = None;
    let read = async {
        let stopped = async {
            let is_busy = || {
                timeouts.idle_since.get().is_none()
                    || !pipeline.is_empty()
                    || session.send_queue.expects_pushes()
            };
            or(session.control.stop().wait(), session.expiry_while(is_busy)).await;
            End::Closed
        };
        match or(stopped, reader.run(adapter)).await {
            End::Moving(shard) => moving = Some(shard),
            End::Closed => {}
            End::Violation(Violation(cause)) => {
                session.counters().protocol_violations.add(1);
                tracing::warn!(peer = %session.peer, cause, "closing a connection");
            }
        }
        timeouts.frame_since.set(None);
        timeouts.body_since.set(None);
        session.hang_up();
        pipeline.end();
        pending().await
    };
    let write = Writer::new(session, socket, &pipeline).run();
    {
        let mut both = pin!(or(timeouts.expired.wait(), or(read, write)));
        poll_fn(|cx| session.control.timed(|| both.as_mut().poll(cx))).await;
    }
    // The reader has not done it if the writer, or a timeout, ended the connection.
    session.hang_up();
    session.send_queue.close();
    session.client.take();

    if moving.is_none() && !timeouts.expired.is_raised() && !input.has_ended() {
        linger(session, socket).await;
    }
    moving
}

/// Closes the socket for writing, and discards its input for a moment.
pub(super) async fn linger(session: &Session, socket: &Socket) {
    let discard = async {
        let mut unwanted = vec![0; SMALL_BYTES];
        let mut open = socket.close().await.is_ok();
        while open {
            open = matches!(
                poll_fn(|cx| socket.poll_read(cx, &mut unwanted)).await,
                Ok(1..)
            );
            yield_now().await;
        }
    };
    or(session.resources.api.host().sleep(LINGER), discard).await;
}
