//! Between raft-rs's entries and messages, and those of the log and the network.

use bytes::Bytes;
use millrace_state::ReplicaId;
use raft::eraftpb::{Entry, EntryType, Message, MessageType};

use super::machine::MEMBERSHIP_KIND;
use crate::node::{RaftHead, RaftKind};

const KINDS: [(RaftKind, MessageType); 9] = [
    (RaftKind::Append, MessageType::MsgAppend),
    (RaftKind::AppendReply, MessageType::MsgAppendResponse),
    (RaftKind::Heartbeat, MessageType::MsgHeartbeat),
    (RaftKind::HeartbeatReply, MessageType::MsgHeartbeatResponse),
    (RaftKind::PreVote, MessageType::MsgRequestPreVote),
    (
        RaftKind::PreVoteReply,
        MessageType::MsgRequestPreVoteResponse,
    ),
    (RaftKind::Vote, MessageType::MsgRequestVote),
    (RaftKind::VoteReply, MessageType::MsgRequestVoteResponse),
    (RaftKind::TimeoutNow, MessageType::MsgTimeoutNow),
];

/// Far beyond any real term or index, and far enough from overflow for raft-rs's arithmetic.
const NUMBER_MAX: u64 = 1 << 62;

/// A membership travels in an entry's context, so that raft-rs never parses it.
pub(super) fn to_log(entry: &Entry) -> millrace_io::Entry {
    let (kind, data) = match entry.entry_type {
        EntryType::EntryNormal => (0, &entry.data),
        _ => (MEMBERSHIP_KIND, &entry.context),
    };
    millrace_io::Entry {
        index: entry.index,
        term: entry.term,
        kind,
        data: data.clone(),
    }
}

pub(super) fn into_log(entry: Entry) -> millrace_io::Entry {
    match entry.entry_type {
        EntryType::EntryNormal => millrace_io::Entry {
            index: entry.index,
            term: entry.term,
            kind: 0,
            data: entry.data,
        },
        _ => to_log(&entry),
    }
}

pub(super) fn to_raft(entry: millrace_io::Entry) -> Entry {
    let (entry_type, data, context) = match entry.kind {
        0 => (EntryType::EntryNormal, entry.data, Bytes::new()),
        _ => (EntryType::EntryConfChange, Bytes::new(), entry.data),
    };
    Entry {
        index: entry.index,
        term: entry.term,
        entry_type,
        data,
        context,
        ..Default::default()
    }
}

/// A message's head and its entries' data, unless it is of a kind that is never sent.
pub(super) fn to_peer(message: &Message) -> Option<(RaftHead, Vec<Bytes>)> {
    let (kind, _) = KINDS
        .into_iter()
        .find(|(_, kind)| *kind == message.msg_type)?;
    let describe = |entry: millrace_io::Entry| {
        (
            (entry.term, entry.kind, entry.data.len() as u32),
            entry.data,
        )
    };
    let (entries, data) = message.entries.iter().map(to_log).map(describe).unzip();
    let head = RaftHead {
        kind,
        from: ReplicaId(message.from),
        to: ReplicaId(message.to),
        term: message.term,
        log_term: message.log_term,
        index: message.index,
        commit: message.commit,
        commit_term: message.commit_term,
        reject: message.reject,
        reject_hint: message.reject_hint,
        is_handover: message.context == raft::CAMPAIGN_TRANSFER,
        keep_from: 0,
        is_full: false,
        entries,
    };
    Some((head, data))
}

/// `None` for a message that no sound peer sends, on which raft-rs might panic.
/// `Behind` becomes an append at index 0, to which a follower answers with its commit index.
pub fn from_peer(head: &RaftHead, mut data: Bytes, last_index: u64) -> Option<Message> {
    let numbers = [head.term, head.index, head.commit, head.reject_hint];
    let is_sound = head.term > 0
        && head.from != head.to
        && (head.kind == RaftKind::Append || head.entries.is_empty())
        && head.from.0 != raft::INVALID_ID
        && numbers.iter().all(|number| *number < NUMBER_MAX)
        && match head.kind {
            RaftKind::Heartbeat => head.commit <= last_index,
            RaftKind::AppendReply => head.index <= last_index,
            // Term 0 is what raft-rs finds for an entry that it lacks.
            RaftKind::Append => (head.index == 0) == (head.log_term == 0),
            _ => true,
        }
        && (head.commit_term > 0 || head.kind != RaftKind::Vote || head.commit == 0);
    let mut entries = Vec::with_capacity(head.entries.len());
    let mut term_min = head.log_term.max(1);
    for (index, &(term, kind, bytes)) in
        (head.index.saturating_add(1).min(NUMBER_MAX)..).zip(&head.entries)
    {
        if !(term_min..=head.term).contains(&term)
            || kind > MEMBERSHIP_KIND
            || bytes as usize > data.len().min(millrace_io::ENTRY_BYTES_MAX)
        {
            return None;
        }
        term_min = term;
        let data = data.split_to(bytes as usize);
        entries.push(to_raft(millrace_io::Entry {
            index,
            term,
            kind,
            data,
        }));
    }
    let mut message = Message {
        msg_type: MessageType::MsgAppend,
        from: head.from.0,
        to: head.to.0,
        term: head.term,
        ..Default::default()
    };
    if let Some((_, msg_type)) = KINDS.into_iter().find(|(kind, _)| *kind == head.kind) {
        message = Message {
            msg_type,
            log_term: head.log_term,
            index: head.index,
            commit: head.commit,
            commit_term: head.commit_term,
            reject: head.reject,
            reject_hint: head.reject_hint,
            context: Bytes::from_static(if head.is_handover {
                raft::CAMPAIGN_TRANSFER
            } else {
                b""
            }),
            entries: entries.into(),
            ..message
        };
    }
    is_sound.then_some(message)
}
