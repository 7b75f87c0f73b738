//! Requests that go to a group's leader wherever it is, and everything that arrives from a peer.

use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use millrace_state::{Error, LaneId, NodeId, Outcome};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Body, Channel, Traffic, decode, encode};
use crate::controller::{
    ChangeCluster, ChangePartitions, ChangeQueueGroup, ChangeTopic, ChangeUser, ConfiguredFactor,
    DeleteQueueGroups, NoteBackup,
};
use crate::events::{ProveStream, ReadStream, SaveSnapshot, StreamVersion};
use crate::fetch::Extents;
use crate::find::{GroupCommits, SearchPartition};
use crate::groups::{CommittedOffset, GroupNames, LiveGroupOn, StartReading};
use crate::lane::{CleanOffsets, held};
use crate::mesh::{Answer, Responder};
use crate::transactions::{Coordinate, ListHolds, ListTransactions, Participate, StageOffsets};
use crate::{Shard, queues, seat};

/// How long a request waits for its group to have a leader. It covers an election or two.
const LEADER_PATIENCE: Duration = Duration::from_secs(3);
const RETRY_PAUSE: Duration = Duration::from_millis(20);

/// The kinds of request between nodes. New ones go at the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Op {
    Append,
    ExportOpen,
    ExportNext,
    ChangeTopic,
    ChangeCluster,
    ChangePartitions,
    Extents,
    GroupNames,
    LiveGroupOn,
    CommittedOffset,
    ChangeQueueGroup,
    DeleteQueueGroups,
    TakeMessages,
    WatchQueues,
    SettleMessages,
    Redrive,
    CountQueues,
    Coordinate,
    Participate,
    StageOffsets,
    ListTransactions,
    ListHolds,
    Recall,
    PrepareHalf,
    SettleHalf,
    TakeChecks,
    ListHalves,
    StreamVersion,
    ReadStream,
    ProveStream,
    SaveSnapshot,
    SearchPartition,
    GroupCommits,
    ChangeUser,
    Backup,
    NoteBackup,
    ConfiguredFactor,
    StartReading,
    ResetQueues,
    CleanOffsets,
}

/// A request that a group's leader serves, for this node or for another.
pub(crate) trait Call: Clone + Send + Serialize + DeserializeOwned + 'static {
    const OP: Op;
    /// Whether it may be sent again when the outcome of one try is unknown.
    const IS_REPEATABLE: bool = true;
    type Reply: Send + Serialize + DeserializeOwned + 'static;

    /// Runs on the group's shard, which may turn out not to lead it.
    fn serve(self, shard: &Rc<Shard>, group: LaneId, responder: Responder<Self::Reply>);
}

impl Shard {
    /// Has the leader of `group` serve `call`, riding out a change of leader.
    pub(crate) async fn ask<C: Call>(
        self: &Rc<Self>,
        group: LaneId,
        call: C,
    ) -> Result<C::Reply, Error> {
        let deadline = self.host.now() + LEADER_PATIENCE;
        loop {
            match self.ask_once(group, call.clone()).await {
                Err(Error::NotLeader { outcome, .. })
                    if (C::IS_REPEATABLE || outcome == Outcome::NotAccepted)
                        && self.host.now() < deadline
                        && !self.context.is_stopping.get() =>
                {
                    self.host.sleep(RETRY_PAUSE).await;
                }
                result => return result,
            }
        }
    }

    /// As [`Shard::ask`], but fails at once while the group has no leader.
    pub(crate) fn ask_once<C: Call>(self: &Rc<Self>, group: LaneId, call: C) -> Answer<C::Reply> {
        self.on_shard(self.owner(group), move |shard, responder| {
            shard.pass_on(group, call, responder);
        })
    }

    fn pass_on<C: Call>(self: &Rc<Self>, group: LaneId, call: C, responder: Responder<C::Reply>) {
        let leader = self.cluster_status().leader(group);
        let Some(node) = leader.filter(|node| *node != self.context.node) else {
            return call.serve(self, group, responder);
        };
        let channel = Channel {
            group,
            traffic: Traffic::Calls,
        };
        let timeout = self.options.request_timeout;
        let answer = self
            .context
            .call((node, channel), C::OP, vec![encode(&call)], timeout);
        self.host.spawn(Box::pin(async move {
            responder.send(answer.await.map(|(reply, _)| reply));
        }));
    }

    /// Takes one message from a peer that has authenticated. It never waits.
    pub fn receive(self: &Rc<Self>, channel: Channel, message: Bytes) {
        let is_ours = self.owner(channel.group) == self.index;
        let Some(((from, body), tail)) = decode::<(NodeId, Body)>(&message).filter(|_| is_ours)
        else {
            self.context.bad_messages.add(1);
            return;
        };
        match body {
            Body::Raft(head) if channel.group == LaneId::CATALOG => {
                self.controller().supervisor.step(head, tail);
            }
            Body::Raft(head) => {
                if let Some(seat) = self.seat(channel.group) {
                    seat.supervisor.step(head, tail);
                }
            }
            Body::NodeStatus { status, wall_ms } if channel.group == LaneId::CATALOG => {
                self.controller().gossip.hear(status, wall_ms);
            }
            Body::NodeStatus { .. } => _ = self.context.bad_messages.add(1),
            Body::Reply { token } => self.context.complete(token, tail),
            Body::Call { token, op } => {
                let caller = Incoming {
                    shard: self,
                    from,
                    channel,
                    token,
                };
                if caller.dispatch(op, &tail).is_none() {
                    self.context.bad_messages.add(1);
                }
            }
        }
    }

    /// Notes that messages to or from `node` on `channel` may have been lost.
    pub fn link_lost(&self, node: NodeId, channel: Channel) {
        self.end_link(node, channel, false);
    }

    /// As [`Shard::link_lost`], when `node` itself has closed the link on which it sends. A reset or
    /// a timeout is not that: `node` may not know of it.
    pub fn link_closed(&self, node: NodeId, channel: Channel) {
        self.end_link(node, channel, true);
    }

    fn end_link(&self, node: NodeId, channel: Channel, is_closed: bool) {
        self.context.abandon_calls(node, channel);
        match (channel.group, channel.traffic) {
            (LaneId::CATALOG, Traffic::Calls) => self.controller().gossip.lose(node),
            (LaneId::CATALOG, Traffic::Raft) => self.controller().supervisor.lose(node, is_closed),
            (lane, Traffic::Raft) => self
                .seat(lane)
                .iter()
                .for_each(|seat| seat.supervisor.lose(node, is_closed)),
            _ => {}
        }
    }
}

/// A request from another node.
struct Incoming<'a> {
    shard: &'a Rc<Shard>,
    from: NodeId,
    channel: Channel,
    token: u64,
}

impl Incoming<'_> {
    /// `None` if the request is malformed.
    fn dispatch(&self, op: Op, request: &Bytes) -> Option<()> {
        let (shard, group) = (self.shard, self.channel.group);
        match op {
            Op::Append => {
                let (term, append) = seat::decode_forwarded(request)?;
                let responder = self.responder();
                match shard.seat(group) {
                    Some(seat) => seat.append_forwarded(term, append, responder),
                    None => responder.send(Err(Error::not_leader(group))),
                }
            }
            Op::ExportOpen | Op::ExportNext => {
                let session = decode(request)?.0;
                let responder =
                    self.responder_with(|(is_last, piece): (bool, Bytes)| (is_last, Some(piece)));
                let opens = op == Op::ExportOpen;
                match (group, shard.seat(group)) {
                    (LaneId::CATALOG, _) => {
                        shard.controller().supervisor.export(
                            (self.from, session),
                            opens,
                            responder,
                        );
                    }
                    (_, Some(seat)) => {
                        seat.supervisor
                            .export((self.from, session), opens, responder)
                    }
                    (_, None) => responder.send(Err(Error::not_leader(group))),
                }
            }
            Op::Backup => {
                let responder = self.responder_with(|bytes: Bytes| ((), Some(bytes)));
                shard.serve_backup(group, decode(request)?.0, responder);
            }
            Op::ChangeTopic
            | Op::NoteBackup
            | Op::ChangeCluster
            | Op::ChangeUser
            | Op::ChangeQueueGroup
            | Op::DeleteQueueGroups
                if group != LaneId::CATALOG =>
            {
                return None;
            }
            Op::NoteBackup => self.serve::<NoteBackup>(request)?,
            Op::ConfiguredFactor => self.serve::<ConfiguredFactor>(request)?,
            Op::ChangeUser => self.serve::<ChangeUser>(request)?,
            Op::ChangeTopic => self.serve::<ChangeTopic>(request)?,
            Op::ChangeCluster => self.serve::<ChangeCluster>(request)?,
            Op::Recall => self.serve::<held::Recall>(request)?,
            Op::PrepareHalf => self.serve::<held::PrepareHalf>(request)?,
            Op::SettleHalf => self.serve::<held::SettleHalf>(request)?,
            Op::TakeChecks => self.serve::<held::TakeChecks>(request)?,
            Op::ListHalves => self.serve::<held::ListHalves>(request)?,
            Op::CleanOffsets => self.serve::<CleanOffsets>(request)?,
            Op::ChangePartitions => self.serve::<ChangePartitions>(request)?,
            Op::Extents => self.serve::<Extents>(request)?,
            Op::GroupNames => self.serve::<GroupNames>(request)?,
            Op::LiveGroupOn => self.serve::<LiveGroupOn>(request)?,
            Op::CommittedOffset => self.serve::<CommittedOffset>(request)?,
            Op::StartReading => self.serve::<StartReading>(request)?,
            Op::ResetQueues => self.serve::<queues::Reset>(request)?,
            Op::ChangeQueueGroup => self.serve::<ChangeQueueGroup>(request)?,
            Op::DeleteQueueGroups => self.serve::<DeleteQueueGroups>(request)?,
            Op::TakeMessages => self.serve::<queues::Take>(request)?,
            Op::WatchQueues => self.serve::<queues::Watch>(request)?,
            Op::SettleMessages => self.serve::<queues::Settle>(request)?,
            Op::Redrive => self.serve::<queues::Redrive>(request)?,
            Op::CountQueues => self.serve::<queues::CountQueues>(request)?,
            Op::Coordinate => self.serve::<Coordinate>(request)?,
            Op::Participate => self.serve::<Participate>(request)?,
            Op::StageOffsets => self.serve::<StageOffsets>(request)?,
            Op::ListTransactions => self.serve::<ListTransactions>(request)?,
            Op::ListHolds => self.serve::<ListHolds>(request)?,
            Op::StreamVersion => self.serve::<StreamVersion>(request)?,
            Op::ReadStream => self.serve::<ReadStream>(request)?,
            Op::ProveStream => self.serve::<ProveStream>(request)?,
            Op::SaveSnapshot => self.serve::<SaveSnapshot>(request)?,
            Op::SearchPartition => self.serve::<SearchPartition>(request)?,
            Op::GroupCommits => self.serve::<GroupCommits>(request)?,
        }
        Some(())
    }

    fn serve<C: Call>(&self, request: &Bytes) -> Option<()> {
        let (call, _) = decode::<C>(request)?;
        call.serve(self.shard, self.channel.group, self.responder());
        Some(())
    }

    fn responder<T: Serialize + Send + 'static>(&self) -> Responder<T> {
        self.responder_with(|value| (value, None))
    }

    /// `split` parts a result into its value and raw bytes to send behind that.
    fn responder_with<T: Send + 'static, V: Serialize + 'static>(
        &self,
        split: fn(T) -> (V, Option<Bytes>),
    ) -> Responder<T> {
        let context = self.shard.context.clone();
        let (from, channel, token) = (self.from, self.channel, self.token);
        Responder::calling(move |result| {
            let (result, raw) = match result.map(split) {
                Ok((value, raw)) => (Ok(value), raw),
                // To the caller this is one more way for a leader to go.
                Err(Error::ShuttingDown { outcome }) => {
                    let lane = channel.group;
                    (Err(Error::NotLeader { lane, outcome }), None)
                }
                Err(error) => (Err(error), None),
            };
            let tail = std::iter::once(encode(&result)).chain(raw);
            context.send(from, channel, &Body::Reply { token }, tail);
        })
    }
}
