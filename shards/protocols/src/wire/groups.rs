//! The commands of a group's members: joining, staying, committing and leaving.

use std::collections::BTreeSet;

use millrace_broker::api::{
    Claim, CommitOffsets, Committer, FetchOffsets, FetchedOffset, Heartbeat, JoinGroup, LeaveGroup,
    MemberError, Membership, NewOffset, NewOffsets, PendingOffsets, RegisterGroup, SyncGroup,
};
use millrace_model::Offset;
use millrace_state::groups::Subscription;
use millrace_state::{Error, GroupError};
use millrace_wire::v2::{Command, Fields, Request, TypedError};

use super::call::{Call, Handled};
use super::continuations::{Continuations, Reader};
use super::errors::Refusal;
use super::fields::{filter, group_name, shortened};
use super::payload::Payload;
use super::text::{breaks_line, escape};
use crate::connection::Reply;

const MEMBER_BYTES_MAX: usize = 1024;
const PATTERN_BYTES_MAX: usize = 256;
/// Of topics in a subscription, and of offsets in a commit.
const LIST_MAX: usize = 1024;

/// A partition in an assignment, and its encoding.
const ASSIGNED_BYTES: usize = 96;

/// A refusal with the fields that say whom it is about.
pub(super) fn refusal(call: &Call, group: &str, claim: Option<&Claim>, error: Error) -> Refusal {
    let Error::Group(cause) = &error else {
        return error.into();
    };
    let typed = Refusal::from(error.clone()).typed(call.command);
    let member = claim.map_or("", |claim| &claim.member);
    let generation = claim.and_then(|claim| claim.generation).unwrap_or(0);
    Refusal::Typed(match cause {
        GroupError::NotFound | GroupError::InUse { .. } => typed.with("group", group),
        GroupError::MemberNotFound | GroupError::GenerationMismatch { .. } => {
            typed.with("group", group).with("member", member)
        }
        GroupError::NotOwner { .. } => typed
            .with("group", group)
            .with("member", member)
            .with("generation", generation),
        _ => typed,
    })
}

/// The fields that every request of a member has.
struct Member {
    group: String,
    claim: Claim,
}

impl Member {
    fn parse(call: &Call, fields: Fields<'_, '_>) -> Result<Self, Refusal> {
        refuse_other_protocols(fields)?;
        let group = group_name(fields)?;
        let member = fields.required_text("member")?;
        if member.len() > MEMBER_BYTES_MAX || member.contains(breaks_line) {
            let reason = "a member name is at most 1024 bytes, with no spaces or square brackets";
            return Err(fields.invalid("member").with_reason(reason).into());
        }
        let generation = match call.command {
            Command::JOIN_GROUP | Command::LEAVE_GROUP => fields.optional("generation")?,
            _ => Some(fields.required("generation")?),
        };
        let topic = fields.text("topic")?.filter(|topic| !topic.is_empty());
        let claim = Claim {
            topic: topic.map(shortened),
            member: member.to_owned(),
            generation,
        };
        Ok(Self { group, claim })
    }

    /// Runs `serve` once the connection's earlier requests are answered.
    fn query(
        self,
        call: &Call,
        serve: impl AsyncFnOnce(&Call, &str, &Claim) -> Result<Reply, Error> + 'static,
    ) -> Handled {
        call.query(async move |call| {
            let served = serve(&call, &self.group, &self.claim).await;
            served.map_err(|error| refusal(&call, &self.group, Some(&self.claim), error))
        })
    }
}

fn refuse_other_protocols(fields: Fields<'_, '_>) -> Result<(), TypedError> {
    match fields.text("protocol")? {
        None | Some("") => Ok(()),
        Some(_) => Err(fields
            .invalid("protocol")
            .with_reason("only the default group protocol is served; leave the field out")),
    }
}

pub(super) fn register(call: &Call, fields: Fields<'_, '_>) -> Handled {
    refuse_other_protocols(fields)?;
    let group = group_name(fields)?;
    let given = |name| {
        fields
            .text(name)
            .map(|text| text.filter(|text| !text.is_empty()))
    };

    let (key, subscription) = match (given("topic")?, given("topics")?, given("pattern")?) {
        (None, None, None) => return Err(fields.missing("topic").into()),
        (Some(topic), None, None) => ("topic", Subscription::Topic(topic.to_owned())),
        (None, Some(list), None) if list.split(',').count() <= LIST_MAX => {
            let names = list.split(',').map(str::to_owned);
            ("topics", Subscription::Topics(names.collect()))
        }
        (None, None, Some(pattern)) => {
            let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-=*?".contains(&byte);
            if pattern.len() > PATTERN_BYTES_MAX || !pattern.bytes().all(allowed) {
                let reason = "a pattern is a topic name, with * for any text and ? for one letter";
                return Err(fields.invalid("pattern").with_reason(reason).into());
            }
            ("pattern", Subscription::Pattern(pattern.to_owned()))
        }
        _ => {
            let reason = "give one of topic, topics (at most 1024) and pattern";
            return Err(fields.invalid("topics").with_reason(reason).into());
        }
    };
    call.barrier(async move |call| {
        let registered = call.send(RegisterGroup {
            group: &group,
            subscription,
        });
        let shown = (registered.await).map_err(|error| refusal(&call, &group, None, error))?;
        Ok(call.line(|line| {
            line.field("group", escape(&group)).field(key, shown);
            line.field("registered", true);
        }))
    })
}

pub(super) fn join(call: &Call, fields: Fields<'_, '_>) -> Handled {
    let filter = filter(fields)?;
    Member::parse(call, fields)?.query(call, async move |call, group, claim| {
        let request = JoinGroup {
            group,
            claim,
            filter,
        };
        let membership = call.send(request).await?;
        let mut payload = assignment(call, claim, &membership).await;
        if membership.resumed {
            payload.line().field("resumed", true);
        }
        Ok(payload
            .reply()
            .await
            .unwrap_or_else(|error| call.refuse(error)))
    })
}

pub(super) fn sync(call: &Call, fields: Fields<'_, '_>) -> Handled {
    Member::parse(call, fields)?.query(call, async |call, group, claim| {
        let membership = call.send(SyncGroup { group, claim }).await?;
        let payload = assignment(call, claim, &membership).await;
        Ok(payload
            .reply()
            .await
            .unwrap_or_else(|error| call.refuse(error)))
    })
}

/// The order of the keys, and the spaces between partitions, are what SDKs match.
async fn assignment<'a>(call: &'a Call, claim: &Claim, membership: &Membership) -> Payload<'a> {
    let (mut payload, owned) = (Payload::ok(call), &membership.assignment);
    call.session
        .caller
        .reserve(owned.len() * ASSIGNED_BYTES)
        .await;
    payload
        .line()
        .field("generation", membership.generation)
        .field("member", &membership.member);
    if let Some(topic) = &claim.topic {
        let here = owned.iter().filter(|(name, _)| **name == **topic);
        payload.line().field("assignments", "[");
        payload.join(here.map(|(_, number)| number), " ").await;
        payload.push("]");
    }
    if membership.is_multi_topic {
        let pairs = owned.iter().map(|(name, at)| format!("{name}:P{at}"));
        payload.list("topic_assignments", pairs).await;
    }
    payload
}

pub(super) fn heartbeat(call: &Call, fields: Fields<'_, '_>) -> Handled {
    Member::parse(call, fields)?.query(call, async |call, group, claim| {
        let generation = call.send(Heartbeat { group, claim }).await?;
        Ok(call.line(|line| {
            line.field("member", &claim.member);
            line.field("generation", generation);
        }))
    })
}

pub(super) fn leave(call: &Call, fields: Fields<'_, '_>) -> Handled {
    Member::parse(call, fields)?.query(call, async |call, group, claim| {
        call.send(LeaveGroup { group, claim }).await?;
        Ok(call.line(|line| {
            line.field("group", escape(group));
            line.field("member", &claim.member).field("left", true);
        }))
    })
}

/// COMMIT_OFFSET and BATCH_COMMIT.
pub(super) fn commit(call: &Call, request: &Request<'_>) -> Handled {
    let fields = request.fields(call.command);
    let name = fields.required_text("topic")?;
    let member = Member::parse(call, fields)?;
    let is_batch = call.command == Command::BATCH_COMMIT;
    let pairs = match (is_batch, request.positionals()) {
        (false, _) => vec![(fields.required("partition")?, fields.required("offset")?)],
        (true, [list]) if request.bytes("offsets").is_none() => parse_offsets(list)?,
        (true, _) => parse_offsets(fields.required_text("offsets")?)?,
    };
    let topic = call.topic(name)?;
    let (mut offsets, count) = (NewOffsets::default(), pairs.len());
    for (partition, offset) in pairs {
        let new = new_offset(partition, offset);
        let reader = Reader::new(&member.group, offsets.add(&topic, new)?);
        (call.session.state::<Continuations>()).committed(reader, offset);
    }
    member.query(call, async move |call, group, claim| {
        let committer = Committer::Wire(claim);
        let committed = call.send(CommitOffsets {
            group,
            committer,
            offsets,
        });
        committed.await.map_err(|error| match error {
            MemberError::Refused(_) => GroupError::MemberNotFound.into(),
            MemberError::Other(error) => error,
        })?;
        Ok(call.line(|line| {
            if is_batch {
                line.field("batched", count);
            }
        }))
    })
}

/// A Wire v2 commit has no leader epoch and no metadata.
pub(super) fn new_offset(partition: i64, offset: u64) -> NewOffset<'static> {
    NewOffset {
        partition,
        offset: Some(Offset(offset)),
        leader_epoch: -1,
        metadata: "",
    }
}

/// Reads `P0:5,P1:7`.
pub(super) fn parse_offsets(list: &str) -> Result<Vec<(i64, u64)>, TypedError> {
    let invalid = |reason| TypedError::new("invalid_batch_commit_entry").with_reason(reason);
    let (mut pairs, mut seen) = (Vec::new(), BTreeSet::new());
    for entry in list.split(',') {
        let pair = entry.strip_prefix('P').and_then(|rest| {
            let (number, offset) = rest.split_once(':')?;
            Some((number.parse::<u32>().ok()?, offset.parse().ok()?))
        });
        let (number, offset) = pair.ok_or_else(|| invalid("an entry is P<partition>:<offset>"))?;
        if !seen.insert(number) {
            return Err(invalid("a partition is named twice"));
        }
        if seen.len() > LIST_MAX {
            return Err(invalid("there are more than 1024 entries"));
        }
        pairs.push((number.into(), offset));
    }
    Ok(pairs)
}

pub(super) fn fetch_offset(call: &Call, fields: Fields<'_, '_>) -> Handled {
    let name = fields.required_text("topic")?;
    let number = fields.required("partition")?;
    let group = group_name(fields)?;
    let topic = call.topic(name)?;
    topic.partition(number)?;
    call.query(async move |call| {
        let fetched = call.send(FetchOffsets {
            group: &group,
            partitions: Some(vec![(&topic, number)]),
            pending: PendingOffsets::Wait,
        });
        let offset = match fetched.await?.offsets.into_values().flatten().next() {
            Some((_, FetchedOffset::Committed(commit))) => commit.offset,
            _ => Offset::ZERO,
        };
        Ok(call.line(|line| _ = line.field("offset", offset)))
    })
}
