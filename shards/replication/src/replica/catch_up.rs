//! Feeds a follower the entries that the leader has only on its disk.

use std::rc::Rc;
use std::time::Duration;

use super::consensus::APPEND_BYTES_MAX;
use super::convert;
use super::followers::{CATCH_UP_MESSAGES_MAX, FULL_PAUSE, NextFromDisk, PROGRESS};
use super::handle::Replica;
use super::machine::Machine;

/// How often it looks whether the follower can take another message.
const POLL_PERIOD: Duration = Duration::from_millis(1);

/// Starts a task for each follower that needs one and has none.
pub(super) fn start<M: Machine>(replica: &Rc<Replica<M>>) {
    let ids = replica.consensus.borrow().followers.ids();
    for id in ids
        .into_iter()
        .filter(|id| next_from_disk(replica, *id).is_some())
    {
        let had_task = replica
            .consensus
            .borrow_mut()
            .followers
            .mark_catching_up(id, true);
        if !had_task {
            replica
                .context
                .host
                .spawn(Box::pin(catch_up(replica.clone(), id)));
        }
    }
}

fn next_from_disk<M: Machine>(replica: &Replica<M>, id: u64) -> Option<NextFromDisk> {
    let (consensus, now) = (replica.consensus.borrow(), replica.context.host.now());
    let next = consensus.followers.next_from_disk(&consensus.node, id, now);
    next.filter(|_| replica.is_leader() && !replica.is_stopped())
}

/// Reads one message's worth at a time, and then rests for half as long, to share the disk.
async fn catch_up<M: Machine>(replica: Rc<Replica<M>>, id: u64) {
    let (host, term) = (&replica.context.host, replica.term());
    while let Some(NextFromDisk {
        index: from,
        is_ready,
    }) = next_from_disk(&replica, id).filter(|_| replica.term() == term)
    {
        let began = host.now();
        if !is_ready {
            host.sleep(POLL_PERIOD).await;
            continue;
        }
        let is_current = |index, term| replica.state.group.borrow().term(index) == Some(term);
        let entries = replica
            .log
            .entries(from, APPEND_BYTES_MAX as usize, &is_current)
            .await;
        let Some(entries) = entries.ok().filter(|entries| !entries.is_empty()) else {
            break;
        };
        let mut is_stalled = false;
        replica.with_consensus(|consensus| {
            let progress = consensus.node.raft.prs().get(id);
            if let Some(progress) = progress.filter(|_| replica.is_leader()) {
                is_stalled = progress.ins.count() >= CATCH_UP_MESSAGES_MAX;
                let entries = entries.into_iter().map(convert::to_raft).collect();
                consensus
                    .node
                    .store()
                    .fetched
                    .borrow_mut()
                    .insert(from, entries);
                consensus.node.raft.send_append(id);
                consensus.node.store().fetched.take();
            }
        });
        let is_full = replica.consensus.borrow().followers.is_full(id);
        host.sleep(if is_full {
            FULL_PAUSE
        } else if is_stalled {
            PROGRESS
        } else {
            (host.now() - began) / 2
        })
        .await;
    }
    if replica.term() == term {
        replica
            .consensus
            .borrow_mut()
            .followers
            .mark_catching_up(id, false);
    }
}
