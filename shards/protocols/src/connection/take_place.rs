//! Keeps one user from taking all of a node's connections. Shard 0 counts those that log in while the
//! node is nearly full.

use std::sync::Arc;

use millrace_broker::api::limits::RESERVE_KEY;
use millrace_state::reserve::Addition;

use super::connections::Connections;
use super::place::{Place, PlaceKey};
use super::session::Session;

impl Connections {
    /// Gives a connection that has just logged in its place. False if it must close for want of one.
    pub(super) async fn give_place(&self, session: &Session) -> bool {
        let place = self.take_place(session).await;
        if place.is_none() {
            // Users may share a certificate, so its client still has the time to show a token.
            if !session.end_login_by_certificate() {
                return false;
            }
            session.timeouts.handshake_since.set(session.now());
        }
        session.place.replace(place);
        true
    }

    /// `None` if its user has too many.
    async fn take_place(&self, session: &Session) -> Option<Place> {
        let (api, room) = (self.api(), self.room_for_one());
        let is_crowded = room.in_reserve(1, api.options().reserve_percent) > 0;
        let Some(user) = session.caller.user_name().filter(|_| is_crowded) else {
            let user = session.caller.user_name();
            return Some(Place { user, _held: None });
        };
        let (held, name) = (Arc::new(()), user.clone());
        let addition = Addition {
            key: PlaceKey(Arc::downgrade(&held)),
            units: 1,
            room,
        };
        let admitted = self.mailbox.call(0, move |home| {
            let is_there = |key: &PlaceKey| key.0.strong_count() > 0;
            (home.api()).admit_share(&home.shares, &name, addition, is_there)
        });
        if let Some(Err(error)) = admitted.await {
            session.counters().connections_refused.add(1);
            if api.limits().note(RESERVE_KEY).is_power_of_two() {
                tracing::warn!(peer = %session.peer, user = &*user, "closing a connection: {error}");
            }
            return None;
        }
        Some(Place {
            user: Some(user),
            _held: Some(held),
        })
    }
}
