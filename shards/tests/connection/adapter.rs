//! A protocol of text lines, whose requests say how they are to be answered.
//!
//! A request is `STEP NAME WORK`, and its reply is `NAME RESULT`.

use std::cell::{Cell, RefCell};
use std::future::{pending, poll_fn};
use std::rc::Rc;
use std::time::Duration;

use millrace_broker::api::{Caller, Fetch, FetchFrom, FetchOptions, Isolation, Read, Routing};
use millrace_protocols::connection::{
    Adapter, AfterReply, Frame, FrameRejection, PendingReply, Pusher, Reply, Session, Violation,
};
use millrace_runtime::{Broadcast, Permit, Task};
use millrace_state::Error;

pub const TOPIC: &str = "orders";
/// More than a socket pair buffers.
pub const LARGE_BYTES: usize = 1 << 20;

/// What the adapter shares with its test, which runs on the same thread.
#[derive(Default)]
pub struct Probe {
    /// The work `gate` waits for this.
    pub gate: Broadcast,
    /// The work `pusher` leaves one here.
    pub pusher: RefCell<Option<Pusher>>,
    pub requests_read: Cell<usize>,
    /// How often the tasks of replies have been polled.
    pub polls: Cell<usize>,
    /// Requests of the work `steps` that have begun and not ended.
    pub running: Cell<usize>,
}

thread_local! {
    /// Each reply's task holds a reference until it ends.
    pub static PROBE: Rc<Probe> = Rc::default();
}

pub struct LineAdapter;

impl Adapter for LineAdapter {
    const ROUTING: Routing = Routing::Forward;

    fn measure(&self, unread: &[u8]) -> Result<Option<Frame>, Violation> {
        let end = unread.iter().position(|byte| *byte == b'\n');
        Ok(end.map(|end| Frame {
            bytes: end + 1,
            expanded_bytes: 0,
        }))
    }

    fn is_handshake_done(&self) -> bool {
        true
    }

    fn refuse(&self, _: &[u8], _: FrameRejection) -> Result<Reply, Violation> {
        Err(Violation("the line is too long".into()))
    }

    async fn serve(
        &mut self,
        session: &Rc<Session>,
        frame: &[u8],
        _: &Rc<Permit>,
    ) -> Result<PendingReply, Violation> {
        let words = Vec::from_iter(str::from_utf8(frame)?.split_whitespace());
        let [step, name, work] = words[..] else {
            return Err(Violation("a request has three words".into()));
        };
        let probe = PROBE.with(Rc::clone);
        probe.requests_read.update(|count| count + 1);
        let mut reply = Box::pin(answer(session.clone(), name.into(), work.into()));
        let counted: Task<Reply> = Box::pin(poll_fn(move |cx| {
            probe.polls.update(|count| count + 1);
            reply.as_mut().poll(cx)
        }));
        Ok(match step {
            "query" => PendingReply::Query(counted),
            "barrier" => PendingReply::Barrier(counted),
            "unordered" => PendingReply::Unordered(counted),
            _ => return Err(Violation(format!("unknown step {step}"))),
        })
    }
}

fn line(name: &str, result: &str, then: AfterReply) -> Reply {
    Reply {
        then,
        ..format!("{name} {result}\n").into_bytes().into()
    }
}

async fn answer(session: Rc<Session>, name: String, work: String) -> Reply {
    let probe = PROBE.with(Rc::clone);
    match &*work {
        "gate" => probe.gate.wait().await,
        "never" => pending().await,
        "steps" => {
            probe.running.update(|count| count + 1);
            session
                .caller
                .host()
                .sleep(Duration::from_micros(100))
                .await;
            probe.running.update(|count| count - 1);
        }
        "pusher" => _ = probe.pusher.replace(Some(session.pusher())),
        "large" => return line(&name, &"x".repeat(LARGE_BYTES), AfterReply::Done),
        "close" => return line(&name, "ok", AfterReply::Close),
        "two-parts" => {
            let own = name.clone();
            let rest = async move {
                probe.gate.wait().await;
                line(&own, "last", AfterReply::Done)
            };
            return line(&name, "first", AfterReply::More(Box::pin(rest)));
        }
        "fetch" | "long-poll" => match fetch(&session.caller, work == "long-poll").await {
            Ok(()) => {}
            Err(Error::Denied { .. }) => return line(&name, "denied", AfterReply::Done),
            Err(error) => return line(&name, &error.to_string(), AfterReply::Done),
        },
        _ => {}
    }
    line(&name, "ok", AfterReply::Done)
}

async fn fetch(caller: &Caller, waits: bool) -> Result<(), Error> {
    let options = FetchOptions {
        bytes_max: 1024,
        bytes_min: 1,
        deadline: waits.then(|| caller.host().now() + Duration::from_secs(300)),
        past_end_fails: true,
        isolation: Isolation::Committed,
        group: None,
        filter: Default::default(),
    };
    let from = FetchFrom {
        partition: 0,
        offset: Default::default(),
        bytes_max: 1024,
        records_max: None,
    };
    let mut fetch = Fetch::new(caller, options);
    fetch.add(&caller.topic::<Read>(TOPIC)?, from)?;
    caller.send(&fetch).await.map(drop)
}
