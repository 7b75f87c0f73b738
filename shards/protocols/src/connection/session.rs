//! One connection, as its adapter sees it: its caller, its logins and its own state.

use std::any::Any;
use std::cell::{Cell, RefCell, RefMut};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use millrace_broker::api::{Caller, CallerControl, ConnectedClient, Login, MovedSession, Routing};
use millrace_state::cluster::Listener;

use super::buffers::{Buffers, Held};
use super::counters::Counters;
use super::login_state::{LoginState, LoginTerms};
use super::place::Place;
use super::queued_frames::QueuedFrames;
use super::resources::Resources;
use super::send_queue::{Pusher, SendQueue};
use super::timeouts::Timeouts;

/// Requests in a row for one other shard, after which a connection first moves there.
const STREAK_FIRST: u32 = 16;

/// How a connection came in, as its listener established.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Transport {
    Plain,
    Tls,
    /// From the broker's own process.
    Embedded,
}

/// What is known of a connection's client. It moves between shards with the connection.
pub(super) struct ClientInfo {
    listener: Arc<Listener>,
    peer: SocketAddr,
    pub local_address: IpAddr,
    transport: Transport,
    login: Option<Login>,
    login_terms: LoginTerms,
    streak_needed: u32,
    state: Option<Box<dyn Any + Send>>,
    fetch_session: Option<MovedSession>,
    place: Option<Place>,
}

impl ClientInfo {
    pub fn new(peer: SocketAddr, transport: Transport, listener: Arc<Listener>) -> Self {
        Self {
            listener,
            peer,
            local_address: Ipv4Addr::LOCALHOST.into(),
            transport,
            login: None,
            login_terms: LoginTerms::default(),
            streak_needed: STREAK_FIRST,
            state: None,
            fetch_session: None,
            place: None,
        }
    }
}

/// One connection on one shard. Adapters reach only its public members.
pub struct Session {
    pub caller: Caller,
    pub peer: SocketAddr,
    /// The address of this host that the client reached. It is looked up only for remoting.
    pub local_address: IpAddr,
    /// The one that it came in by, which decides the addresses that it is told.
    pub listener: Arc<Listener>,
    /// Its entry in the node's table of clients, if its protocol has made one.
    pub(crate) client: RefCell<Option<Rc<ConnectedClient>>>,

    pub(super) control: CallerControl,
    pub(super) queued_frames: QueuedFrames,
    pub(super) resources: Rc<Resources>,
    /// `None` until its client has logged in.
    pub(super) place: RefCell<Option<Place>>,
    pub(super) timeouts: Timeouts,
    pub(super) send_queue: Rc<SendQueue>,
    pub(super) buffers: Rc<Buffers>,
    pub(super) login: LoginState,
    pub(super) transport: Cell<Transport>,
    state: RefCell<Option<Box<dyn Any + Send>>>,
    streak_needed: u32,
}

impl Session {
    pub(super) fn new(resources: Rc<Resources>, client: ClientInfo, routing: Routing) -> Self {
        let address = (client.transport != Transport::Embedded).then_some(client.peer);
        let (caller, control) = resources.api.connect(address, routing);
        control.set_login(client.login);
        if let Some(moved) = client.fetch_session {
            control.set_fetch_session(moved);
        }
        let timeouts = Timeouts::default();
        timeouts.idle_since.set(Some(resources.coarse_now.get()));
        Self {
            caller,
            peer: client.peer,
            local_address: client.local_address,
            listener: client.listener,
            client: RefCell::default(),
            control,
            send_queue: SendQueue::new(resources.clone()),
            buffers: Buffers::new(resources.buffers.clone()),
            resources,
            timeouts,
            queued_frames: QueuedFrames::default(),
            login: LoginState::new(client.login_terms),
            place: RefCell::new(client.place),
            transport: Cell::new(client.transport),
            state: RefCell::new(client.state),
            streak_needed: client.streak_needed,
        }
    }

    pub fn counters(&self) -> &Counters {
        &self.resources.counters
    }

    /// What the adapter keeps for this connection, where its replies can reach it. It has one type.
    pub fn state<T: Default + Send + 'static>(&self) -> RefMut<'_, T> {
        RefMut::map(self.state.borrow_mut(), |state| {
            let state = state.get_or_insert_with(|| Box::new(T::default()));
            state
                .downcast_mut()
                .expect("an adapter has one type of state")
        })
    }

    /// A way to send the client frames that answer no request.
    pub fn pusher(&self) -> Pusher {
        self.send_queue.pusher()
    }

    /// Counts `bytes` among the connection's buffers.
    pub(crate) fn hold(&self, bytes: usize) -> Held {
        self.buffers.hold(bytes)
    }

    /// From now on, waiting requests are answered at once and pushes are refused.
    pub(super) fn hang_up(&self) {
        self.control.hang_up();
        self.send_queue.refuse_pushes();
    }

    /// The shard that has had this connection's last requests, if it should move there.
    pub(super) fn better_shard(&self) -> Option<usize> {
        self.control.better_shard(self.streak_needed)
    }

    /// What the connection takes to another shard. Each move makes the next harder.
    pub(super) fn take_client(&self) -> ClientInfo {
        ClientInfo {
            listener: self.listener.clone(),
            peer: self.peer,
            local_address: self.local_address,
            transport: self.transport.get(),
            login: self.control.login(),
            login_terms: self.login.terms(),
            streak_needed: self.streak_needed.saturating_mul(4),
            state: self.state.take(),
            fetch_session: self.control.take_fetch_session(),
            place: self.place.take(),
        }
    }

    pub(super) fn now(&self) -> Option<Duration> {
        Some(self.resources.coarse_now.get())
    }
}
