//! The snapshots that a leader is sending, one piece for each request.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use millrace_io::Export;
use millrace_state::{Error, LaneId, NodeId};

use crate::node::{Context, encode};
use crate::replica::{Machine, Replica};

/// After a snapshot's last request, how long the log behind it is kept for the receiver to join.
pub(super) const HOLD: Duration = Duration::from_secs(10);

/// A snapshot that this node is sending.
struct Outgoing {
    session: u64,
    /// `None` while a piece is being read, and after the last.
    export: Option<Export>,
    index: u64,
    used: Duration,
}

pub(super) struct Exports {
    context: Rc<Context>,
    group: LaneId,
    /// At most one for each node.
    outgoing: RefCell<BTreeMap<NodeId, Outgoing>>,
}

impl Exports {
    pub fn new(context: Rc<Context>, group: LaneId) -> Self {
        Self {
            context,
            group,
            outgoing: RefCell::default(),
        }
    }

    pub fn clear(&self) {
        self.outgoing.take();
    }

    /// Drops stale snapshots, and returns the first index that the others' receivers will need.
    pub fn first_needed(&self) -> Option<u64> {
        let (now, mut all) = (self.context.host.now(), self.outgoing.borrow_mut());
        all.retain(|_, outgoing| now < outgoing.used + HOLD);
        all.values().map(|outgoing| outgoing.index + 1).min()
    }

    /// Begins a snapshot of a leader's log for `node`. Returns its index, term and size, encoded.
    pub fn open<M: Machine>(
        &self,
        replica: Option<Rc<Replica<M>>>,
        node: NodeId,
        session: u64,
    ) -> Result<Bytes, Error> {
        let leader = replica.filter(|replica| replica.is_leader());
        let leader = leader.ok_or_else(|| Error::not_leader(self.group))?;
        let export = leader.log().export();
        let hold = self.first_needed().unwrap_or(u64::MAX);
        leader.log().pin_from(Some(hold.min(export.index() + 1)));
        let position = encode(&(export.index(), export.term(), leader.size()));
        self.keep(node, session, export.index(), Some(export));
        Ok(position)
    }

    /// The next piece of the snapshot for `node`, or `None` after the last.
    pub async fn next(&self, node: NodeId, session: u64) -> Result<Option<Bytes>, Error> {
        let take = |it: &mut Outgoing| it.export.take_if(|_| it.session == session);
        let taken = self.outgoing.borrow_mut().get_mut(&node).and_then(take);
        let mut export = taken.ok_or_else(|| Error::not_leader(self.group))?;
        let piece = export.next().await.map_err(Error::damaged)?;
        self.keep(
            node,
            session,
            export.index(),
            piece.is_some().then_some(export),
        );
        Ok(piece.map(Bytes::from))
    }

    fn keep(&self, node: NodeId, session: u64, index: u64, export: Option<Export>) {
        let used = self.context.host.now();
        let outgoing = Outgoing {
            session,
            export,
            index,
            used,
        };
        self.outgoing.borrow_mut().insert(node, outgoing);
    }
}
