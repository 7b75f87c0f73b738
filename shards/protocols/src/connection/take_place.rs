//! Keeps one user from taking all of a node's connections. Shard 0 counts those that log in while the
//! node is nearly full.

use std::sync::Arc;

use millrace_broker::api::limits::RESERVE_KEY;
use millrace_state::reserve::Addition;

use super::connections::Connections;
use super::place::{Place, PlaceKey};
use super::session::Session;

impl Connections {
    /// The place of a connection that has just logged in, unless its user has too many.
    pub(super) async fn take_place(&self, session: &Session) -> Option<Place> {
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
