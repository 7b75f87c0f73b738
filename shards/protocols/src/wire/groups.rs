//! The commands of a group's members: joining, staying, committing and leaving.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::rc::Rc;

use millrace_broker::api::Answer;
use millrace_broker::routing::Router;
use millrace_broker::services::groups::{Claim, MemberStatus};
use millrace_state::filter::Filter;
use millrace_state::groups::Subscription;
use millrace_state::offsets::{Commit, check_group_name};
use millrace_state::{Error, GroupError};
use millrace_wire::v2::{Command, Fields, OkWriter, Request, TypedError};

use super::continuations::Reader;
use super::errors::Refusal;
use super::{Call, Continuations};
use crate::connection::Step;

const MEMBER_BYTES_MAX: usize = 1024;
const PATTERN_BYTES_MAX: usize = 256;
/// Of topics in a subscription, and of offsets in a commit.
const LIST_MAX: usize = 1024;

/// Whether an `OK` line, which has no quoting, would be misread with this in a value.
fn breaks_line(letter: char) -> bool {
    letter.is_whitespace() || letter.is_control() || matches!(letter, '[' | ']')
}

/// A group's name as an `OK` line can carry it: Kafka's may hold anything.
pub(super) fn escape(name: &str) -> String {
    let mut text = String::new();
    for letter in name.chars() {
        if breaks_line(letter) || letter == ',' {
            for byte in letter.encode_utf8(&mut [0; 4]).bytes() {
                _ = write!(text, "%{byte:02X}");
            }
        } else {
            text.push(letter);
        }
    }
    text
}

/// The `group` field.
pub(super) fn group_name(fields: Fields<'_, '_>) -> Result<String, Refusal> {
    let group = fields.required_text("group")?;
    check_group_name(group)?;
    Ok(group.to_owned())
}

/// A refusal with the fields that say whom it is about.
pub(super) fn refusal(call: &Call, group: &str, claim: Option<&Claim>, error: Error) -> Refusal {
    let Error::Group(cause) = &error else {
        return match claim.and_then(|claim| claim.topic.as_ref()) {
            Some(topic) => Refusal::from_lane(&call.session.shard, topic, error),
            None => error.into(),
        };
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
struct Membership {
    group: String,
    claim: Claim,
}

impl Membership {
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
            // Long enough to be no topic's name, and short enough to queue.
            topic: topic.map(|topic| topic.chars().take(256).collect()),
            member: member.to_owned(),
            generation,
        };
        Ok(Self { group, claim })
    }

    /// Asks the group's lane once the connection's earlier requests are answered.
    fn ask<T: 'static>(
        self,
        call: &Call,
        ask: impl FnOnce(&Rc<Router>, &str, Claim) -> Answer<T> + 'static,
        reply: impl FnOnce(&mut OkWriter<'_>, &Self, T) + 'static,
    ) -> Result<Step, Refusal> {
        Ok(Step::Query(call.run(async move |call| {
            match ask(&call.session.shard, &self.group, self.claim.clone()).await {
                Ok(answer) => Ok(call.line(|line| reply(line, &self, answer))),
                Err(error) => Err(refusal(&call, &self.group, Some(&self.claim), error)),
            }
        })))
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

pub(super) fn register(call: &Call, fields: Fields<'_, '_>) -> Result<Step, Refusal> {
    refuse_other_protocols(fields)?;
    let group = group_name(fields)?;
    let given = |name| {
        fields
            .text(name)
            .map(|text| text.filter(|text| !text.is_empty()))
    };
    let catalog = call.session.shard.catalog();
    let existing = |name: &str| catalog.topic(name).map(|topic| topic.name.clone());
    let (key, subscription) = match (given("topic")?, given("topics")?, given("pattern")?) {
        (None, None, None) => return Err(fields.missing("topic").into()),
        (Some(topic), None, None) => ("topic", Subscription::Topic(existing(topic)?)),
        (None, Some(list), None) if list.split(',').count() <= LIST_MAX => {
            let names: Result<BTreeSet<String>, Error> = list.split(',').map(existing).collect();
            ("topics", Subscription::Topics(Vec::from_iter(names?)))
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
    Ok(Step::Barrier(call.run(async move |call| {
        let shown = subscription.to_string();
        let registered = call.session.shard.register_group(&group, subscription);
        (registered.await).map_err(|error| refusal(&call, &group, None, error))?;
        Ok(call.line(|line| {
            line.field("group", escape(&group)).field(key, shown);
            line.field("registered", true);
        }))
    })))
}

pub(super) fn join(call: &Call, fields: Fields<'_, '_>) -> Result<Step, Refusal> {
    let filter = match (fields.text("tags")?, fields.text("where")?) {
        (None, None) => None,
        (tags, sql) => Some(Filter::parse(tags, sql)?),
    };
    let join = |shard: &Rc<Router>, group: &str, claim| shard.join_group(group, claim, filter);
    Membership::parse(call, fields)?.ask(call, join, |line, asked, member_status| {
        write_assignment(line, &asked.claim, &member_status);
        if member_status.resumed {
            line.field("resumed", true);
        }
    })
}

pub(super) fn sync(call: &Call, fields: Fields<'_, '_>) -> Result<Step, Refusal> {
    Membership::parse(call, fields)?.ask(call, Router::sync_group, |line, asked, member_status| {
        write_assignment(line, &asked.claim, &member_status);
    })
}

/// The order of the keys, and the spaces between partitions, are what SDKs match.
fn write_assignment(line: &mut OkWriter<'_>, claim: &Claim, member_status: &MemberStatus) {
    line.field("generation", member_status.group.generation());
    line.field("member", member_status.member());
    let owned = member_status
        .group
        .assignments()
        .swap_remove(member_status.place);
    if let Some(topic) = &claim.topic {
        let here = owned.iter().filter(|(name, _)| name == topic);
        let numbers: Vec<String> = here.map(|(_, number)| number.to_string()).collect();
        line.field("assignments", format_args!("[{}]", numbers.join(" ")));
    }
    if !matches!(member_status.group.subscription(), Subscription::Topic(_)) {
        let pairs = owned.iter().map(|(name, at)| format!("{name}:P{at}"));
        line.field("topic_assignments", Vec::from_iter(pairs).join(","));
    }
}

pub(super) fn heartbeat(call: &Call, fields: Fields<'_, '_>) -> Result<Step, Refusal> {
    Membership::parse(call, fields)?.ask(call, Router::sync_group, |line, _, member_status| {
        line.field("member", member_status.member());
        line.field("generation", member_status.group.generation());
    })
}

pub(super) fn leave(call: &Call, fields: Fields<'_, '_>) -> Result<Step, Refusal> {
    Membership::parse(call, fields)?.ask(call, Router::leave_group, |line, asked, ()| {
        line.field("group", escape(&asked.group));
        line.field("member", &asked.claim.member)
            .field("left", true);
    })
}

/// COMMIT_OFFSET and BATCH_COMMIT.
pub(super) fn commit(call: &Call, request: &Request<'_>) -> Result<Step, Refusal> {
    let (fields, shard) = (request.fields(call.command), &call.session.shard);
    let name = fields.required_text("topic")?;
    let membership = Membership::parse(call, fields)?;
    let is_batch = call.command == Command::BATCH_COMMIT;
    let pairs = match (is_batch, request.positionals()) {
        (false, _) => vec![(fields.required("partition")?, fields.required("offset")?)],
        (true, [list]) if request.bytes("offsets").is_none() => parse_offsets(list)?,
        (true, _) => parse_offsets(fields.required_text("offsets")?)?,
    };
    let topic = shard.catalog().topic(name)?.clone();
    let commit = |(number, offset)| Commit::new(&topic, number, offset);
    let commits: Vec<Commit> = pairs.into_iter().map(commit).collect::<Result<_, _>>()?;
    for commit in &commits {
        let reader = Reader::new(&membership.group, commit.partition);
        (call.session.state::<Continuations>()).committed(reader, commit.offset);
    }
    let count = commits.len();
    let store =
        |shard: &Rc<Router>, group: &str, claim| shard.commit_as_member(group, claim, commits);
    membership.ask(call, store, move |line, _, ()| {
        if is_batch {
            line.field("batched", count);
        }
    })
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

pub(super) fn fetch_offset(call: &Call, fields: Fields<'_, '_>) -> Result<Step, Refusal> {
    let (name, number) = (
        fields.required_text("topic")?,
        fields.required("partition")?,
    );
    let group = group_name(fields)?;
    let place = call
        .session
        .shard
        .catalog()
        .topic(name)?
        .partition(number)?;
    Ok(Step::Query(call.run(async move |call| {
        (call
            .session
            .shard
            .wait_for_stable_offsets(&group, Some(place.id)))
        .await?;
        let found = call.session.shard.fetch_offsets(&group, vec![place.id]);
        let offset = found
            .await?
            .pop()
            .flatten()
            .map_or(0, |commit| commit.offset);
        Ok(call.line(|line| _ = line.field("offset", offset)))
    })))
}
