//! One shard's connections from other nodes.
//!
//! A connection that has not authenticated holds no buffer beyond its handshake's, has a deadline,
//! and is closed in favour of newer ones, so that idle connections cannot keep a node out.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

use futures_lite::future::or;
use millrace_runtime::Signal;

use super::fault::Fault;
use super::handshake::Greeting;

/// For each shard.
const UNAUTHENTICATED_MAX: usize = 64;

/// A connection that has authenticated.
pub(super) struct Connection {
    pub greeting: Greeting,
    pub is_encrypted: bool,
    pub ended: Signal,
}

/// Both lists are oldest first.
#[derive(Default)]
pub(super) struct Incoming {
    /// Raising one closes its connection.
    unauthenticated: RefCell<VecDeque<Rc<Signal>>>,
    /// One for each link that a peer has to this shard.
    authenticated: RefCell<Vec<Rc<Connection>>>,
}

impl Incoming {
    pub fn unauthenticated(&self) -> usize {
        self.unauthenticated.borrow().len()
    }

    pub fn authenticated(&self) -> usize {
        self.authenticated.borrow().len()
    }

    pub fn unencrypted(&self) -> usize {
        let connections = self.authenticated.borrow();
        connections.iter().filter(|it| !it.is_encrypted).count()
    }

    pub fn end_all(&self) {
        self.unauthenticated
            .take()
            .iter()
            .for_each(|ended| ended.raise());
        self.authenticated
            .take()
            .iter()
            .for_each(|connection| connection.ended.raise());
    }

    /// Runs a step of a connection that has yet to authenticate.
    pub async fn run_unauthenticated<T>(
        &self,
        step: impl Future<Output = Result<T, Fault>>,
    ) -> Result<T, Fault> {
        let ended = Rc::new(Signal::default());
        self.unauthenticated.borrow_mut().push_back(ended.clone());
        if self.unauthenticated() > UNAUTHENTICATED_MAX {
            self.unauthenticated
                .borrow_mut()
                .pop_front()
                .inspect(|oldest| oldest.raise());
        }
        let displaced = async {
            ended.wait().await;
            Err(Fault::TooManyHandshakes)
        };
        let result = or(displaced, step).await;
        self.unauthenticated
            .borrow_mut()
            .retain(|other| !Rc::ptr_eq(other, &ended));
        result
    }

    /// Ends the link's earlier connection, whose messages must not follow this one's.
    /// Says whether it had one.
    pub fn insert(&self, connection: &Rc<Connection>) -> bool {
        let link = |connection: &Connection| {
            let Greeting {
                node,
                channel,
                link,
                ..
            } = &connection.greeting;
            (*node, *channel, *link)
        };
        let mut authenticated = self.authenticated.borrow_mut();
        let earlier = authenticated
            .iter()
            .position(|other| link(other) == link(connection));
        authenticated.push(connection.clone());
        earlier
            .inspect(|&at| authenticated.remove(at).ended.raise())
            .is_some()
    }

    /// Says whether this was the newest connection from its node on its channel. The end of an
    /// older one is not reported: it is left over from before the node restarted or moved.
    pub fn remove(&self, connection: &Rc<Connection>) -> bool {
        let source =
            |connection: &Connection| (connection.greeting.node, connection.greeting.channel);
        let mut authenticated = self.authenticated.borrow_mut();
        let newest = authenticated
            .iter()
            .rfind(|other| source(other) == source(connection));
        let is_newest = newest.is_some_and(|newest| Rc::ptr_eq(newest, connection));
        authenticated.retain(|other| !Rc::ptr_eq(other, connection));
        is_newest
    }
}
