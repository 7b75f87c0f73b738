//! What a client knows of the brokers: their addresses, which to try first, and its idle
//! connections to them. It does no I/O and is kept under one lock.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::connection::{Address, Connection};

/// Far more than a cluster has.
const LEARNED_MAX: usize = 32;
const IDLE_PER_NODE_MAX: usize = 4;
const COORDINATORS_MAX: usize = 1024;
/// For about this long after a node fails, the others may still name it as a leader.
const SUSPECT_TIME: Duration = Duration::from_millis(250);
const LIST_LIFETIME: Duration = Duration::from_secs(5);

/// Where a request should go. `None` is any node.
pub(crate) type Route = Option<Address>;

struct Node {
    address: Address,
    is_configured: bool,
    lost_at: Option<Instant>,
    idle: Vec<Connection>,
}

pub(crate) struct Nodes {
    /// In the order in which to try them. One that fails goes to the back.
    known: Vec<Node>,
    /// When the members were last listed. `None` for a single node, which is reached only at the
    /// configured addresses, whatever it calls itself.
    listed_at: Option<Instant>,
    coordinators: BTreeMap<String, Address>,
}

impl Nodes {
    pub fn new(servers: &[String]) -> Self {
        let node = |server: &String| Node::new(server.as_str().into(), true);
        Self {
            known: servers.iter().map(node).collect(),
            listed_at: None,
            coordinators: BTreeMap::new(),
        }
    }

    pub fn is_cluster(&self) -> bool {
        self.listed_at.is_some()
    }

    /// Whether to list the members again; true once a lifetime.
    pub fn take_refresh(&mut self) -> bool {
        let due = self
            .listed_at
            .as_mut()
            .filter(|at| at.elapsed() >= LIST_LIFETIME);
        due.map(|at| *at = Instant::now()).is_some()
    }

    /// Takes the members' addresses, joined by commas, in place of those learned before.
    pub fn replace(&mut self, list: &str) {
        let listed = || list.split_terminator(',').take(LEARNED_MAX);
        if !list.is_empty() {
            let is_listed = |node: &Node| listed().any(|address| address == &*node.address);
            self.known
                .retain(|node| node.is_configured || is_listed(node));
            listed().for_each(|address| _ = self.learn(address));
            self.listed_at = Some(Instant::now());
        }
    }

    /// Notes a node that another has named.
    pub fn learn(&mut self, address: &str) -> Address {
        self.listed_at.get_or_insert_with(Instant::now);
        if let Some(node) = self.find(address) {
            return node.address.clone();
        }
        let address = Address::from(address);
        if self.known.iter().filter(|node| !node.is_configured).count() < LEARNED_MAX {
            self.known.push(Node::new(address.clone(), false));
        }
        address
    }

    /// Every address, the most promising first.
    pub fn in_order(&self) -> Vec<Address> {
        self.known.iter().map(|node| node.address.clone()).collect()
    }

    /// Has other nodes tried before this one. Says whether there are any.
    pub fn deprioritize(&mut self, address: &str) -> bool {
        if let Some(at) = self.known.iter().position(|node| &*node.address == address) {
            self.known[at..].rotate_left(1);
        }
        self.known.iter().any(|node| &*node.address != address)
    }

    /// Notes that a node could not be reached, or has stopped answering.
    pub fn mark_lost(&mut self, address: &str) {
        self.deprioritize(address);
        self.coordinators.retain(|_, known| &**known != address);
        if let Some(node) = self.find(address) {
            node.lost_at = Some(Instant::now());
            node.idle.clear();
        }
    }

    /// Whether a node was lost so lately that a redirect to it is probably out of date.
    pub fn is_suspect(&mut self, address: &str) -> bool {
        let lost_at = self.find(address).and_then(|node| node.lost_at);
        lost_at.is_some_and(|at| at.elapsed() < SUSPECT_TIME)
    }

    pub fn take_idle(&mut self, address: &str) -> Option<Connection> {
        let idle = &mut self.find(address)?.idle;
        std::iter::from_fn(|| idle.pop()).find_map(|mut it| it.is_usable().then_some(it))
    }

    /// Keeps a connection that has nothing outstanding.
    pub fn keep(&mut self, connection: Connection) {
        let node = self.find(connection.address());
        if let Some(node) = node.filter(|node| node.idle.len() < IDLE_PER_NODE_MAX) {
            node.idle.push(connection);
        }
    }

    pub fn coordinator(&self, group: &str) -> Route {
        self.coordinators.get(group).cloned()
    }

    pub fn set_coordinator(&mut self, group: &str, route: Route) {
        let is_new = route.is_some() && !self.coordinators.contains_key(group);
        if is_new && self.coordinators.len() == COORDINATORS_MAX {
            self.coordinators.pop_first();
        }
        match route {
            Some(address) => self.coordinators.insert(group.to_owned(), address),
            None => self.coordinators.remove(group),
        };
    }

    fn find(&mut self, address: &str) -> Option<&mut Node> {
        self.known.iter_mut().find(|node| &*node.address == address)
    }
}

impl Node {
    fn new(address: Address, is_configured: bool) -> Self {
        Self {
            address,
            is_configured,
            lost_at: None,
            idle: Vec::new(),
        }
    }
}
