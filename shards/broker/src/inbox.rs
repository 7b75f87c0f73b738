//! Everything that arrives from other nodes.

use std::collections::BTreeMap;
use std::rc::Rc;

use bytes::Bytes;
use millrace_replication::cluster::{Body, Channel, Inbox, Op, Traffic, decode};
use millrace_state::{Error, LaneId, NodeId};

use crate::routing::{Handler, Incoming, Router, round_trip};
use crate::services;
use crate::services::catalog::Gossip;

pub struct PeerInbox {
    router: Rc<Router>,
    handlers: BTreeMap<Op, Handler>,
}

/// Every kind of call that another node may make.
pub fn handlers() -> BTreeMap<Op, Handler> {
    let export = |op, serve| Handler {
        op,
        serve,
        decode: |bytes| round_trip::<u64>(bytes).is_some(),
    };
    let all = [
        vec![
            Handler::of_appends(),
            export(Op::EXPORT_OPEN, |incoming, request| {
                export_log(incoming, request, true)
            }),
            export(Op::EXPORT_NEXT, |incoming, request| {
                export_log(incoming, request, false)
            }),
        ],
        services::backup::calls(),
        services::catalog::calls(),
        services::clients::calls(),
        services::events::calls(),
        services::groups::calls(),
        services::pulls::calls(),
        services::queues::calls(),
        services::records::calls(),
        services::halves::calls(),
        services::search::calls(),
        services::timers::calls(),
        services::transactions::calls(),
    ]
    .concat();
    let handlers = BTreeMap::from_iter(all.iter().map(|handler| (handler.op, *handler)));
    assert_eq!(handlers.len(), all.len(), "two calls have the same number");
    handlers
}

fn export_log(incoming: &Incoming<'_>, request: &Bytes, opens: bool) -> Option<()> {
    let (router, group, session) = (
        incoming.router,
        incoming.channel.group,
        (incoming.from, decode(request)?.0),
    );
    let responder =
        incoming.responder_with(|(is_last, piece): (bool, Bytes)| (is_last, Some(piece)));
    match (group, router.local_lane(group)) {
        (LaneId::CATALOG, _) => router
            .service::<Gossip>()
            .supervisor
            .export(session, opens, responder),
        (_, Some(local)) => local.supervisor.export(session, opens, responder),
        (_, None) => responder.send(Err(Error::not_leader(group))),
    }
    Some(())
}

impl PeerInbox {
    pub fn new(router: Rc<Router>) -> Self {
        Self {
            router,
            handlers: handlers(),
        }
    }

    fn end_link(&self, node: NodeId, channel: Channel, is_closed: bool) {
        self.router.context.abandon_calls(node, channel);
        match (channel.group, channel.traffic) {
            (LaneId::CATALOG, Traffic::Calls) => {
                self.router.service::<Gossip>().note_link_lost(node)
            }
            (LaneId::CATALOG, Traffic::Raft) => self
                .router
                .service::<Gossip>()
                .supervisor
                .note_link_lost(node, is_closed),
            (lane, Traffic::Raft) => self
                .router
                .local_lane(lane)
                .iter()
                .for_each(|local_lane| local_lane.supervisor.note_link_lost(node, is_closed)),
            _ => {}
        }
    }
}

impl Inbox for PeerInbox {
    fn receive(&self, channel: Channel, message: Bytes) {
        let is_ours = self.router.owner(channel.group) == self.router.index;
        let Some(((from, body), tail)) = decode::<(NodeId, Body)>(&message).filter(|_| is_ours)
        else {
            self.router.context.bad_messages.add(1);
            return;
        };
        match body {
            Body::Raft(head) if channel.group == LaneId::CATALOG => {
                self.router.service::<Gossip>().supervisor.step(head, tail);
            }
            Body::Raft(head) => {
                if let Some(local_lane) = self.router.local_lane(channel.group) {
                    local_lane.supervisor.step(head, tail);
                }
            }
            Body::NodeStatus { status, wall_ms } if channel.group == LaneId::CATALOG => {
                self.router.service::<Gossip>().hear(status, wall_ms);
            }
            Body::NodeStatus { .. } => _ = self.router.context.bad_messages.add(1),
            Body::Reply { token } => self.router.context.complete(token, tail),
            Body::Call { token, op } => {
                let incoming = Incoming {
                    router: &self.router,
                    from,
                    channel,
                    token,
                };
                if self
                    .handlers
                    .get(&op)
                    .and_then(|handler| (handler.serve)(&incoming, &tail))
                    .is_none()
                {
                    self.router.context.bad_messages.add(1);
                }
            }
        }
    }

    fn link_lost(&self, node: NodeId, channel: Channel) {
        self.end_link(node, channel, false);
    }

    fn link_closed(&self, node: NodeId, channel: Channel) {
        self.end_link(node, channel, true);
    }
}
