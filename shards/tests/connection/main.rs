//! Unordered replies and pushed frames, with a test adapter over a real socket pair.

mod adapter;
mod fixture;

use std::rc::Rc;
use std::time::Duration;

use glommio::timer::sleep;
use millrace_protocols::connection::PushError;
use millrace_shards::Options;

use adapter::LARGE_BYTES;
use fixture::{run, until};

/// Long enough for the broker to do what it should not.
const PAUSE: Duration = Duration::from_millis(100);
const WAITING: [&str; 3] = [
    "unordered a long-poll",
    "unordered b long-poll",
    "query c long-poll",
];

#[test]
fn an_unordered_reply_overtakes_ordered_ones_and_holds_none_up() {
    run(Options::default(), async |fixture| {
        let mut peer = fixture.connect();
        let requests = ["unordered a never", "barrier b now", "query c now"];
        peer.send(&requests).await;
        peer.expect(&["b ok", "c ok"]).await;

        let requests = ["query d gate", "query e now", "unordered f now"];
        peer.send(&requests).await;
        peer.expect(&["f ok"]).await;
        fixture.probe.gate.raise();
        peer.expect(&["d ok", "e ok"]).await;
    });
}

#[test]
fn an_unordered_reply_may_have_several_parts() {
    run(Options::default(), async |fixture| {
        let mut peer = fixture.connect();
        peer.send(&["unordered a two-parts"]).await;
        peer.expect(&["a first"]).await;
        peer.send(&["query b now"]).await;
        peer.expect(&["b ok"]).await;
        peer.hang_up().await;
        sleep(PAUSE).await;
        fixture.probe.gate.raise();
        peer.expect(&["a last"]).await;
        assert_eq!(peer.receive().await, None);
    });
}

#[test]
fn nothing_is_sent_inside_another_frame() {
    run(Options::default(), async |fixture| {
        let mut peer = fixture.connect();
        peer.send(&["query a pusher", "query b large"]).await;
        sleep(PAUSE).await;
        let pusher = fixture.probe.pusher.take().unwrap();
        pusher.push(b"c pushed\n".into()).unwrap();
        peer.send(&["unordered d large", "unordered e now"]).await;
        sleep(PAUSE).await;
        let [b, d] = ["b", "d"].map(|name| format!("{name} {}", "x".repeat(LARGE_BYTES)));
        peer.expect(&["a ok", &b, "c pushed"]).await;
        peer.expect_in_any_order(&[&d, "e ok"]).await;
    });
}

#[test]
fn unordered_requests_are_bounded_and_one_wake_up_does_not_poll_them_all() {
    run(Options::default(), async |fixture| {
        let (mut peer, probe) = (fixture.connect(), &fixture.probe);
        peer.send(&["unordered a gate"; 500]).await;
        until(|| probe.polls.get() == 500).await;
        peer.send(&["unordered b now", "query c now"]).await;
        peer.expect_in_any_order(&["b ok", "c ok"]).await;
        assert_eq!(probe.polls.get(), 502);

        peer.send(&["unordered a gate"; 4000]).await;
        until(|| probe.requests_read.get() >= 2 + 4096).await;
        sleep(PAUSE).await;
        assert_eq!(probe.requests_read.get(), 2 + 4096);
        probe.gate.raise();
        peer.expect(&["a ok"; 4500]).await;
    });
}

#[test]
fn pushes_are_bounded_keep_their_order_and_fail_once_the_client_has_gone() {
    run(Options::default(), async |fixture| {
        let mut peer = fixture.connect();
        peer.send(&["query a pusher", "query b gate"]).await;
        peer.expect(&["a ok"]).await;
        let pusher = fixture.probe.pusher.take().unwrap();
        for (frame_bytes, frames_max) in [(8, 256), (64 << 10, 4)] {
            let frame = |number: usize| "0".repeat(frame_bytes - 5) + &format!("{number:04}");
            let push = |number| pusher.push((frame(number) + "\n").into());
            (0..frames_max).for_each(|number| push(number).unwrap());
            assert_eq!(push(frames_max), Err(PushError::Full));
            for number in 0..frames_max {
                peer.expect(&[&frame(number)]).await;
            }
        }

        // A client that reads nothing fills the socket's buffer, and then the queue for good.
        while pusher.push(vec![0; 64 << 10]).is_ok() {
            sleep(Duration::from_millis(1)).await;
        }
        sleep(PAUSE).await;
        assert_eq!(pusher.push(Vec::new()), Err(PushError::Full));

        drop(peer);
        fixture.probe.gate.raise();
        until(|| fixture.connections.count() == 0).await;
        assert_eq!(pusher.push(Vec::new()), Err(PushError::Closed));
    });
}

#[test]
fn a_hang_up_answers_every_waiting_fetch() {
    run(Options::default(), async |fixture| {
        let mut peer = fixture.connect();
        peer.send(&WAITING).await;
        fixture.until_parked(3).await;
        peer.hang_up().await;
        peer.expect_in_any_order(&["a ok", "b ok", "c ok"]).await;
        assert_eq!(peer.receive().await, None);
        fixture.until_parked(0).await;
    });
}

#[test]
fn a_lost_right_fails_every_waiting_fetch() {
    run(Options::default(), async |fixture| {
        let mut peer = fixture.connect();
        peer.send(&WAITING).await;
        fixture.until_parked(3).await;
        fixture.deny_reads().await;
        let replies = ["a denied", "b denied", "c denied"];
        peer.expect_in_any_order(&replies).await;
        fixture.until_parked(0).await;
    });
}

#[test]
fn a_shutdown_sends_what_is_owed_and_no_pusher_holds_it_up() {
    run(Options::default(), async |fixture| {
        let mut peer = fixture.connect();
        peer.send(&["query p pusher"]).await;
        peer.expect(&["p ok"]).await;
        peer.send(&WAITING).await;
        fixture.until_parked(3).await;
        let pusher = fixture.probe.pusher.take().unwrap();
        pusher.push(b"d pushed\n".into()).unwrap();
        fixture.connections.stop();
        let replies = ["a ok", "b ok", "c ok", "d pushed"];
        peer.expect_in_any_order(&replies).await;
        assert_eq!(peer.receive().await, None);
        assert_eq!(pusher.push(Vec::new()), Err(PushError::Closed));
        until(|| fixture.connections.count() == 0).await;
        fixture.until_parked(0).await;
    });
}

#[test]
fn closing_a_connection_cancels_its_unordered_requests() {
    run(Options::default(), async |fixture| {
        let (mut peer, references) = (fixture.connect(), Rc::strong_count(&fixture.probe));
        peer.send(&["unordered a never", "unordered b long-poll"])
            .await;
        fixture.until_parked(1).await;
        peer.send(&["unordered c close"]).await;
        peer.expect(&["c ok"]).await;
        assert_eq!(peer.receive().await, None);
        fixture.until_parked(0).await;
        until(|| Rc::strong_count(&fixture.probe) == references).await;
    });
}

#[test]
fn a_connection_is_idle_only_once_its_unordered_requests_are_answered() {
    let options = Options {
        idle_timeout: Duration::from_secs(1),
        ..Options::default()
    };
    run(options, async |fixture| {
        let mut waiting = fixture.connect();
        waiting.send(&["unordered a gate", "query b now"]).await;
        waiting.expect(&["b ok"]).await;
        assert_eq!(fixture.connect().receive().await, None);
        fixture.probe.gate.raise();
        waiting.expect(&["a ok"]).await;
        assert_eq!(waiting.receive().await, None);
    });
}

#[test]
fn a_connection_moves_only_when_it_has_no_unordered_request_and_no_pusher() {
    run(Options::default(), async |fixture| {
        let mut peer = fixture.connect();
        let stays_after_fetching = async |peer: &mut fixture::Peer| {
            for _ in 0..40 {
                peer.send(&["query f fetch"]).await;
                peer.expect(&["f ok"]).await;
            }
            fixture.connections.count() == 1
        };
        peer.send(&["unordered a gate"]).await;
        assert!(stays_after_fetching(&mut peer).await);

        peer.send(&["query b pusher"]).await;
        peer.expect(&["b ok"]).await;
        fixture.probe.gate.raise();
        peer.expect(&["a ok"]).await;
        assert!(stays_after_fetching(&mut peer).await);

        drop(fixture.probe.pusher.take());
        assert!(!stays_after_fetching(&mut peer).await);
    });
}

#[test]
fn a_query_that_has_begun_runs_to_its_end_while_earlier_replies_are_blocked() {
    run(Options::default(), async |fixture| {
        let (mut peer, probe) = (fixture.connect(), &fixture.probe);
        let name = "n".repeat(3000);
        let requests = [format!("query {name} now"), format!("query {name} steps")];
        // The broker stops reading once it cannot send.
        let mut sent = 0;
        while sent == probe.requests_read.get() {
            peer.send(&[&requests[0], &requests[1]]).await;
            sent += 2;
            let read = until(|| sent == probe.requests_read.get());
            futures_lite::future::or(read, sleep(5 * PAUSE)).await;
        }
        until(|| probe.running.get() == 0).await;
        peer.expect(&vec![&*format!("{name} ok"); sent]).await;
    });
}
