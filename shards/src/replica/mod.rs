//! One Raft group over one commit log: the only write path, for lanes and the catalog alike.
//! raft-rs is used here and nowhere else. On a single node the group has one voter.
//!
//! - `applied <= persisted <= proposed`.
//! - An entry is applied once it is committed and on this node's disk.

mod machine;
mod storage;

use std::cell::{Cell, Ref, RefCell};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::path::PathBuf;
use std::rc::Rc;
use std::task::{Context, Poll};

use bytes::Bytes;
use millrace_io::disk::Disk;
use millrace_io::host::Host;
use millrace_io::{HardState, Log, LogOptions, OpenError, Owner, Place, WriteId};
use raft::RawNode;
use raft::eraftpb::{self, ConfState, Message, MessageType};

pub(crate) use machine::{Machine, Owned};
use storage::Suffix;

/// The Raft id of the node that made the store.
const FOUNDER: u64 = 1;

/// Why a replica cannot open, or takes no more writes.
#[derive(Debug, thiserror::Error)]
pub enum ReplicaError {
    #[error(transparent)]
    Open(#[from] OpenError),
    #[error(transparent)]
    Write(#[from] millrace_io::Failure),
    #[error("entry {index} cannot be applied: {reason}")]
    Entry { index: u64, reason: String },
    #[error("the Raft log is inconsistent: {0}")]
    Raft(#[from] raft::Error),
}

/// Where a replica's log lies.
pub(crate) struct Site {
    pub host: Rc<dyn Host>,
    pub disk: Rc<dyn Disk>,
    pub dir: PathBuf,
    pub options: LogOptions,
    /// Whether the store already counts this log, so that its absence is damage.
    pub exists: bool,
}

/// A replicated state machine `M`. One task drives it, through [`Replica::poll`].
pub(crate) struct Replica<M> {
    log: Log,
    state: Rc<Owned<M>>,
    raft: RefCell<Driver>,
    proposals: RefCell<Vec<eraftpb::Entry>>,
    proposal_bytes: Cell<usize>,
    proposed: Cell<u64>,
    persisted: Cell<u64>,
    applied: Cell<u64>,
}

struct Driver {
    node: RawNode<Suffix>,
    /// Writes in flight, each with the last `Ready` that it makes durable.
    writes: VecDeque<(WriteId, u64)>,
    durable: WriteId,
}

impl<M: Machine> Replica<M> {
    /// Recovers the log and wins its election. Every entry that it held is then applied.
    pub async fn open(site: Site) -> Result<Self, ReplicaError> {
        let state = Rc::new(Owned::<M>::default());
        let (log, recovered) = if site.exists {
            Log::open(site.host, site.disk, site.dir, site.options, state.clone()).await?
        } else {
            Log::create(site.host, site.disk, site.dir, site.options, state.clone()).await?
        };
        let HardState { term, vote, commit } = recovered.hard_state;
        let suffix = Suffix {
            hard_state: eraftpb::HardState {
                term,
                vote,
                commit,
                ..Default::default()
            },
            conf_state: ConfState::from((vec![FOUNDER], vec![])),
            applied_index: recovered.applied_index,
            applied_term: recovered.applied_term,
            entries: recovered.unapplied.into_iter().map(to_raft).collect(),
        };
        let config = raft::Config {
            id: FOUNDER,
            applied: recovered.applied_index,
            pre_vote: true,
            check_quorum: true,
            ..Default::default()
        };
        let logger = slog::Logger::root(slog::Discard, slog::o!());
        let mut node = RawNode::new(&config, suffix, &logger)?;
        node.campaign()?;
        let replica = Self {
            log,
            state,
            proposals: RefCell::default(),
            proposal_bytes: Cell::new(0),
            proposed: Cell::new(node.raft.raft_log.last_index()),
            persisted: Cell::new(recovered.applied_index),
            applied: Cell::new(recovered.applied_index),
            raft: RefCell::new(Driver {
                node,
                writes: VecDeque::new(),
                durable: WriteId(0),
            }),
        };
        replica.settle().await?;
        Ok(replica)
    }

    pub fn log(&self) -> &Log {
        &self.log
    }

    /// The state after every applied entry.
    pub fn state(&self) -> Ref<'_, M> {
        self.state.0.borrow()
    }

    pub fn proposed(&self) -> u64 {
        self.proposed.get()
    }

    pub fn persisted(&self) -> u64 {
        self.persisted.get()
    }

    pub fn applied(&self) -> u64 {
        self.applied.get()
    }

    /// Bytes proposed since the last [`Replica::poll`].
    pub fn proposal_bytes(&self) -> usize {
        self.proposal_bytes.get()
    }

    /// Queues an entry at the next index. The next [`Replica::poll`] writes all that are queued.
    pub fn propose(&self, data: Bytes) {
        self.proposal_bytes.set(self.proposal_bytes() + data.len());
        self.proposed.set(self.proposed() + 1);
        self.proposals.borrow_mut().push(eraftpb::Entry {
            data,
            ..Default::default()
        });
    }

    /// Drives the replica until all that was proposed is applied.
    pub async fn settle(&self) -> Result<(), ReplicaError> {
        poll_fn(|cx| match self.poll(cx, &mut |_| {}) {
            Ok(()) if self.applied() < self.proposed() => Poll::Pending,
            result => Poll::Ready(result),
        })
        .await
    }

    /// Does all the work that is ready, and wakes the task when there is more. `placed` is told of
    /// each applied record batch. An error is final.
    pub fn poll(
        &self,
        cx: &mut Context<'_>,
        placed: &mut dyn FnMut(&Place),
    ) -> Result<(), ReplicaError> {
        let driver = &mut *self.raft.borrow_mut();
        let proposals = self.proposals.take();
        if !proposals.is_empty() {
            self.proposal_bytes.set(0);
            driver.node.step(Message {
                msg_type: MessageType::MsgPropose,
                from: FOUNDER,
                entries: proposals.into(),
                ..Default::default()
            })?;
            assert_eq!(driver.node.raft.raft_log.last_index(), self.proposed());
        }
        loop {
            if driver.node.has_ready() {
                self.handle_ready(driver, placed)?;
            } else if let Poll::Ready(durable) = self.log.poll_durable(driver.durable, cx) {
                driver.durable = durable?;
                while let Some((_, ready)) = driver
                    .writes
                    .pop_front_if(|(write, _)| *write <= driver.durable)
                {
                    driver.node.on_persist_ready(ready);
                }
                self.persisted.set(driver.node.raft.raft_log.persisted);
            } else {
                return Ok(());
            }
        }
    }

    fn handle_ready(
        &self,
        Driver { node, writes, .. }: &mut Driver,
        placed: &mut dyn FnMut(&Place),
    ) -> Result<(), ReplicaError> {
        let mut ready = node.ready();
        let hard_state = HardState {
            term: node.raft.term,
            vote: node.raft.vote,
            commit: node.raft.raft_log.committed,
        };
        let (number, must_write) = (ready.number(), ready.must_sync());
        if must_write {
            let entries = ready.take_entries();
            let write = self.log.append(entries.iter().map(to_log), hard_state);
            writes.push_back((write, number));
            let suffix = node.mut_store();
            entries.into_iter().for_each(|entry| suffix.push(entry));
        } else {
            self.log.set_commit(hard_state.commit);
        }
        let committed = ready.take_committed_entries();
        node.advance_append_async(ready);
        match writes.back_mut() {
            Some((_, last_ready)) => *last_ready = number,
            None => node.on_persist_ready(number),
        }

        for entry in &committed {
            let entry = to_log(entry);
            let place = self
                .state
                .replay(&entry)
                .map_err(|error| ReplicaError::Entry {
                    index: entry.index,
                    reason: error.to_string(),
                })?;
            self.log.applied(&entry, place);
            self.applied.set(entry.index);
            node.mut_store().release_first();
            if let Some(place) = &place {
                placed(place);
            }
        }
        node.advance_apply_to(self.applied());
        Ok(())
    }
}

fn to_log(entry: &eraftpb::Entry) -> millrace_io::Entry {
    millrace_io::Entry {
        index: entry.index,
        term: entry.term,
        kind: entry.entry_type as u8,
        data: entry.data.clone(),
    }
}

fn to_raft(entry: millrace_io::Entry) -> eraftpb::Entry {
    eraftpb::Entry {
        index: entry.index,
        term: entry.term,
        data: entry.data,
        ..Default::default()
    }
}
