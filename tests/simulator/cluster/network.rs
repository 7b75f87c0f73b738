//! The links between simulated nodes. Raft's messages are lost, delayed, repeated and reordered.
//! The other channels behave as TCP does: in order, and a loss breaks the link.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use async_channel::Sender;
use bytes::Bytes;
use millrace_replication::cluster::{Channel, Network, Peer, Traffic};
use millrace_runtime::Host;
use millrace_runtime::sim::Process;
use millrace_state::NodeId;

use crate::world::World;

pub enum Event {
    Message(Channel, Bytes),
    LinkLost(NodeId, Channel),
    LinkClosed(NodeId, Channel),
}

/// A channel from one node to another.
type Link = (NodeId, NodeId, Channel);

pub struct Wires {
    world: Rc<World>,
    process: Process,
    /// Of the nodes that are running.
    pub inboxes: RefCell<BTreeMap<NodeId, Sender<Event>>>,
    /// Nothing passes from the first node to the second.
    pub cuts: RefCell<BTreeSet<(NodeId, NodeId)>>,
    /// One message in this many meets a fault, if it is not zero.
    pub fault_rarity: Cell<u64>,
    ordered: RefCell<BTreeMap<Link, Sender<Bytes>>>,
    used: RefCell<BTreeSet<Link>>,
}

/// One life's end of the wires.
pub struct Port {
    pub wires: Rc<Wires>,
    pub node: NodeId,
    pub process: Process,
}

/// A node's address is its id.
impl Network for Port {
    fn send(&self, to: &Peer, channel: Channel, parts: Vec<Bytes>) {
        if self.process.is_alive() {
            let link = (self.node, NodeId(to.address.parse().unwrap()), channel);
            self.wires.send(link, parts.concat().into());
        }
    }
}

impl Wires {
    pub fn new(world: &Rc<World>, process: Process) -> Rc<Self> {
        Rc::new(Self {
            world: world.clone(),
            process,
            inboxes: RefCell::default(),
            cuts: RefCell::default(),
            fault_rarity: Cell::new(0),
            ordered: RefCell::default(),
            used: RefCell::default(),
        })
    }

    /// Takes a node off the wires. Its peers see its links close, unless its machine just vanished.
    pub fn unplug(&self, node: NodeId, is_seen: bool) {
        self.inboxes.borrow_mut().remove(&node);
        self.ordered
            .borrow_mut()
            .retain(|(from, ..), _| *from != node);
        let mut used = self.used.borrow_mut();
        for (_, to, channel) in used.extract_if(.., |(from, ..)| *from == node) {
            if is_seen {
                self.tell(to, Event::LinkClosed(node, channel));
            }
        }
    }

    /// Breaks a node's links so that only their receivers notice, as a firewall's resets do.
    pub fn reset_links_from(&self, node: NodeId) {
        let used = self.used.borrow();
        for (_, to, channel) in used.iter().filter(|(from, ..)| *from == node) {
            self.tell(*to, Event::LinkLost(node, *channel));
        }
    }

    fn send(self: &Rc<Self>, link: Link, message: Bytes) {
        self.world.count("network: messages", 1);
        self.used.borrow_mut().insert(link);
        if link.2.traffic != Traffic::Raft {
            let mut ordered = self.ordered.borrow_mut();
            let queue = ordered.entry(link).or_insert_with(|| self.connect(link));
            return drop(queue.try_send(message));
        }
        let copies = match self.meets_fault() {
            true if self.world.one_in(2) => return self.world.count("network: messages lost", 1),
            true => 2,
            false => 1,
        };
        self.world.count("network: messages repeated", copies - 1);
        for _ in 0..copies {
            let (wires, message, delay) = (self.clone(), message.clone(), self.delay());
            self.process.spawn(Box::pin(async move {
                wires.process.sleep(delay).await;
                if !wires.is_cut(link) {
                    wires.tell(link.1, Event::Message(link.2, message));
                }
            }));
        }
    }

    fn connect(self: &Rc<Self>, link: Link) -> Sender<Bytes> {
        let (sender, queue) = async_channel::unbounded();
        let (wires, (from, to, channel)) = (self.clone(), link);
        self.process.spawn(Box::pin(async move {
            while let Ok(message) = queue.recv().await {
                if queue.is_empty() {
                    wires.process.sleep(wires.delay()).await;
                }
                if wires.is_cut(link) {
                    wires.world.sleep_ms(100..2000).await;
                }
                let breaks = wires.is_cut(link) || (wires.meets_fault() && wires.world.one_in(8));
                if breaks || !wires.tell(to, Event::Message(channel, message)) {
                    while queue.try_recv().is_ok() {}
                    wires.world.count("network: links broken", 1);
                    wires.tell(from, Event::LinkLost(to, channel));
                }
            }
        }));
        sender
    }

    fn tell(&self, node: NodeId, event: Event) -> bool {
        let inboxes = self.inboxes.borrow();
        inboxes
            .get(&node)
            .is_some_and(|inbox| inbox.try_send(event).is_ok())
    }

    fn is_cut(&self, (from, to, _): Link) -> bool {
        self.cuts.borrow().contains(&(from, to))
    }

    fn meets_fault(&self) -> bool {
        self.fault_rarity.get() > 0 && self.world.one_in(self.fault_rarity.get())
    }

    fn delay(&self) -> Duration {
        let is_late = self.meets_fault();
        self.world
            .count("network: messages delayed", is_late.into());
        let longest_us = if is_late {
            self.world.pick(&[5_000, 50_000, 900_000])
        } else {
            300
        };
        Duration::from_micros(self.world.number(20..longest_us))
    }
}
