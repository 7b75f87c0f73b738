//! What the Raft groups of one shard share: its disk, its view of the cluster, and its requests to
//! other nodes.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use millrace_io::LogOptions;
use millrace_runtime::disk::Disk;
use millrace_runtime::{Counter, Host, Mutex, Signal};
use millrace_state::{Catalog, Error, LaneId, NodeId, Outcome};
use serde::de::DeserializeOwned;

use super::message::{Body, Op, decode};
use super::network::{Channel, Network, Peer};
use super::status::{ClusterStatus, ReplicaStatus};
use crate::budgets::Memory;
use crate::inflate::Inflater;
use crate::layout::Layout;
use crate::limits::Limits;
use crate::mesh::Mesh;
use crate::options::Options;
use crate::responder::{Answer, Responder};
use crate::state_memory::StateMemory;
use crate::usage::Usage;
use crate::work_memory::WorkMemory;

const CATALOG_SEGMENT_BYTES: u64 = 1 << 20;
const CATALOG_MEMORY_BYTES: usize = 2 << 20;

/// Gets the reply's bytes, or `None` if none will come.
type Done = Box<dyn FnOnce(Option<Bytes>)>;

struct Pending {
    node: NodeId,
    channel: Channel,
    deadline: Duration,
    done: Done,
}

pub struct Context {
    pub host: Rc<dyn Host>,
    pub disk: Rc<dyn Disk>,
    pub options: Arc<Options>,
    pub layout: Layout,
    pub usage: Arc<Usage>,
    pub node: NodeId,
    pub shard: usize,
    pub mesh: Mesh,
    pub catalog: RefCell<Arc<Catalog>>,
    pub cluster_status: RefCell<Arc<ClusterStatus>>,
    /// The cluster's protocol version. It stays while the catalog is being copied anew.
    pub protocol: Cell<u16>,
    /// The node is handing over all that it leads.
    pub is_stopping: Cell<bool>,
    /// A shard copies one log at a time.
    pub(crate) copying: Mutex,
    /// The reports that changed since they last went to shard 0.
    pub reports: RefCell<BTreeMap<LaneId, ReplicaStatus>>,
    pub reported: Signal,
    pub sent_bytes: Counter,
    pub forwarded_appends: Counter,
    pub snapshots_installed: Counter,
    pub bad_messages: Counter,
    pub limits: Limits,
    pub memory: Memory,
    pub work_memory: Rc<WorkMemory>,
    pub inflater: Rc<Inflater>,
    pub state_memory: StateMemory,
    network: Option<Rc<dyn Network>>,
    /// Each stands for a request that admission has counted, or for one background step.
    pending: RefCell<BTreeMap<u64, Pending>>,
    next_token: Cell<u64>,
}

impl Context {
    pub fn new(setup: &ShardSetup) -> Rc<Self> {
        let mut catalog = Catalog::default();
        catalog.may_lag = true;
        let memory = Memory::new(&setup.options);
        let work_memory = WorkMemory::new(&setup.options, &memory);
        Rc::new(Self {
            host: setup.host.clone(),
            disk: setup.disk.clone(),
            options: setup.options.clone(),
            layout: setup.layout.clone(),
            usage: setup.usage.clone(),
            node: setup.options.node_id(),
            shard: setup.index,
            mesh: Mesh::new(setup.index, setup.options.cores.len()),
            catalog: RefCell::new(Arc::new(catalog)),
            cluster_status: RefCell::default(),
            protocol: Cell::new(0),
            is_stopping: Cell::new(false),
            copying: Mutex::default(),
            reports: RefCell::default(),
            reported: Signal::default(),
            sent_bytes: Counter::default(),
            forwarded_appends: Counter::default(),
            snapshots_installed: Counter::default(),
            limits: Limits::default(),
            inflater: Rc::new(Inflater::new(work_memory.steps.clone())),
            work_memory,
            memory,
            state_memory: StateMemory::new(&setup.options),
            bad_messages: Counter::default(),
            network: setup.network.clone(),
            pending: RefCell::default(),
            // So that a late reply to an earlier run of this node matches nothing.
            next_token: Cell::new(setup.host.random() >> 16),
        })
    }

    pub fn catalog(&self) -> Arc<Catalog> {
        self.catalog.borrow().clone()
    }

    /// The most that this shard's connections may take, with all that can be lent to them.
    pub fn connection_bytes_max(&self) -> usize {
        self.memory.connection_bytes_max() + self.state_memory.spare_bytes(&self.catalog())
    }

    /// Makes room for connections that take `bytes`: in the budgets first, and then in the state's.
    pub fn lend_to_connections(&self, bytes: usize) {
        self.memory.lend_to_connections(bytes);
        let rest = bytes.saturating_sub(self.memory.connection_bytes_max());
        self.state_memory.lend(rest, &self.catalog());
    }

    pub fn cluster_status(&self) -> Arc<ClusterStatus> {
        self.cluster_status.borrow().clone()
    }

    /// Whether this node has a `[cluster]` section.
    pub fn is_clustered(&self) -> bool {
        self.network.is_some()
    }

    /// For the log of a lane, or of the catalog.
    pub fn log_options(&self, lane: LaneId) -> LogOptions {
        let options = &self.options;
        let (usage, bytes_max) = (self.usage.clone(), options.store_bytes_max);
        let lanes = self.catalog().cluster().lanes.len() as u32;
        let lanes = options.lanes(lanes.max(self.layout.identity.lanes)) as usize;
        let log = LogOptions {
            store_id: self.layout.identity.store_id,
            lane: lane.0,
            segment_bytes: options.segment_bytes,
            flushes_in_flight: options.flushes_in_flight,
            flush_bytes_max: options.flush_bytes_max,
            memory_bytes: options.lane_bytes(lanes.div_ceil(options.cores.len())),
            zero_ahead: true,
            may_grow: Rc::new(move |bytes| usage.may_grow(lane, bytes, bytes_max)),
        };
        match lane {
            LaneId::CATALOG => LogOptions {
                segment_bytes: CATALOG_SEGMENT_BYTES.min(options.segment_bytes),
                memory_bytes: CATALOG_MEMORY_BYTES,
                zero_ahead: false,
                may_grow: Rc::new(|_| true),
                ..log
            },
            _ => log,
        }
    }

    /// Whether `store.max_size` leaves room for this many more lanes to take records.
    pub fn has_room_for_lanes(&self, count: usize) -> bool {
        self.options.store_bytes_max.is_none_or(|bytes_max| {
            let needed = count as u64 * self.log_options(LaneId(0)).disk_bytes_min();
            self.usage.store_bytes() + needed <= bytes_max
        })
    }

    /// Sends `body` and then `tail`. Says whether the node's address is known.
    pub fn send(
        &self,
        to: NodeId,
        channel: Channel,
        body: &Body,
        tail: impl IntoIterator<Item = Bytes>,
    ) -> bool {
        let Some(address) = self.cluster_status.borrow().addresses.get(&to).cloned() else {
            return false;
        };
        let peer = Peer {
            node: Some(to),
            address,
        };
        let parts = std::iter::once(body.encode(self.node)).chain(tail);
        self.send_parts(&peer, channel, parts.collect());
        true
    }

    pub fn send_parts(&self, to: &Peer, channel: Channel, parts: Vec<Bytes>) {
        if let Some(network) = &self.network {
            self.sent_bytes
                .add(parts.iter().map(|part| part.len() as u64).sum());
            network.send(to, channel, parts);
        }
    }

    /// Asks `node` for `op`. The answer has the reply's value and the raw bytes behind it.
    pub fn call<T: DeserializeOwned + Send + 'static>(
        &self,
        (node, channel): (NodeId, Channel),
        op: Op,
        request: Vec<Bytes>,
        timeout: Duration,
    ) -> Answer<(T, Bytes)> {
        let (responder, answer) = Responder::local();
        let token = self.next_token.replace(self.next_token.get() + 1);
        let lane = channel.group;
        let lost = move |outcome| Error::NotLeader { lane, outcome };
        if !self.send(node, channel, &Body::Call { token, op }, request) {
            responder.send(Err(lost(Outcome::NotAccepted)));
            return answer;
        }
        let done = move |reply: Option<Bytes>| {
            responder.send(match reply.as_ref().and_then(decode::<Result<T, Error>>) {
                Some((result, tail)) => result.map(|value| (value, tail)),
                None => Err(lost(Outcome::Unknown)),
            });
        };
        let pending = Pending {
            node,
            channel,
            deadline: self.host.now() + timeout,
            done: Box::new(done),
        };
        self.pending.borrow_mut().insert(token, pending);
        answer
    }

    pub fn complete(&self, token: u64, reply: Bytes) {
        let pending = self.pending.borrow_mut().remove(&token);
        if let Some(pending) = pending {
            (pending.done)(Some(reply));
        }
    }

    /// Fails the calls to `node` on `channel`, whose outcome is then unknown.
    pub fn abandon_calls(&self, node: NodeId, channel: Channel) {
        self.fail_calls(|call| (call.node, call.channel) == (node, channel));
    }

    /// Fails the calls that are past their deadline, or whose node has gone silent.
    pub fn expire_calls(&self) {
        let (now, cluster_status) = (self.host.now(), self.cluster_status());
        self.fail_calls(|call| call.deadline <= now || cluster_status.status(call.node).is_none());
    }

    fn fail_calls(&self, fails: impl Fn(&Pending) -> bool) {
        let mut pending = self.pending.borrow_mut();
        let failed: Vec<_> = pending.extract_if(.., |_, call| fails(call)).collect();
        drop(pending);
        failed.into_iter().for_each(|(_, call)| (call.done)(None));
    }
}

/// A shard's clock, disk, network and configuration, real or simulated.
pub struct ShardSetup {
    pub index: usize,
    pub host: Rc<dyn Host>,
    pub disk: Rc<dyn Disk>,
    /// Set exactly when `options.cluster` is.
    pub network: Option<Rc<dyn Network>>,
    pub options: Arc<Options>,
    pub layout: Layout,
    pub usage: Arc<Usage>,
}
