//! A queue that keeps each client's items in order, and shares its output among the clients by cost.
//!
//! Each item's [`Turn`] is where its client's line would end if all were served at one rate. So a
//! cheap item of a client that has nothing queued goes ahead of the others' backlogs.

use std::collections::BTreeMap;
use std::net::SocketAddr;

/// A connection. Those that have no address count as one.
pub(super) type Client = Option<SocketAddr>;

/// A place in the order. An item that is put back keeps it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Turn {
    end: u64,
    arrival: u64,
}

#[derive(Default)]
pub(super) struct Turns {
    /// The end of the latest turn that was taken.
    now: u64,
    arrivals: u64,
    /// The last turn of each client that has one to come.
    last: BTreeMap<Client, Turn>,
}

impl Turns {
    pub fn give(&mut self, client: Client, cost: usize) -> Turn {
        let start = self
            .last
            .get(&client)
            .map_or(0, |last| last.end)
            .max(self.now);
        self.arrivals += 1;
        let turn = Turn {
            end: start + cost as u64,
            arrival: self.arrivals,
        };
        self.last.insert(client, turn);
        turn
    }

    /// Notes that an item has left the queue, served or not. Every later turn comes after its own.
    pub fn take(&mut self, client: Client, turn: Turn) {
        self.now = self.now.max(turn.end);
        if self.last.get(&client) == Some(&turn) {
            self.last.remove(&client);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_small_item_passes_the_backlogs_of_others_and_never_its_own_clients() {
        let client = |port| Some(SocketAddr::from(([127, 0, 0, 1], port)));
        let mut turns = Turns::default();
        let backlog = Vec::from_iter((0..1000).map(|_| turns.give(client(1), 100)));
        turns.take(client(1), backlog[0]);
        assert!(turns.give(client(2), 1) < backlog[1]);
        assert!(turns.give(client(1), 1) > backlog[999]);
        assert!(turns.give(client(3), 1000) < backlog[12]);
    }
}
