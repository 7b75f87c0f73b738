//! Being a member of a group: joining, and the thread that sends heartbeats.
//!
//! The thread only reports that the group has moved on. The consumer follows, between fetches, so
//! a generation that it commits under is always one whose assignment it has taken up.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_channel::{Receiver, Sender};
use async_io::Timer;
use futures_lite::future::or;
use millrace_wire::v2::{Command, OkLine, RequestWriter};

use crate::consumer::{ConsumerConfig, Start};
use crate::error::Error;
use crate::fetcher::TopicPartition;
use crate::filter::Filter;
use crate::pool::{Pool, Repeat};
use crate::retry::within;
use crate::sync::{lock, spawn};

/// A connection that has gone silent must not hold up the next heartbeat for long.
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(3);

/// The id and generation that the broker checks in each of a member's requests.
#[derive(Clone)]
pub(super) struct MemberGeneration {
    pub member: String,
    pub generation: u64,
}

/// What the consumer shares with its thread.
struct Shared {
    pool: Pool,
    group: String,
    /// The field of REGISTER_GROUP that names the topics, and its value.
    topics: (&'static str, String),
    identity: Mutex<Option<MemberGeneration>>,
}

/// Dropping it ends the thread, which leaves the group first.
pub(super) struct Membership {
    shared: Arc<Shared>,
    name: String,
    filter: Filter,
    fenced: Receiver<()>,
    _alive: Sender<()>,
}

/// Whether an error says that the member or its generation is no longer the group's.
pub(super) fn is_fencing(error: &Error) -> bool {
    const CODES: [&str; 4] = [
        "GEN_MISMATCH",
        "member_not_found",
        "group_not_found",
        "topic_not_assigned_to_group",
    ];
    error.code().is_some_and(|code| CODES.contains(&code))
}

impl Membership {
    /// Starts the thread. The first [`Membership::sync`] joins.
    pub fn start(
        pool: &Pool,
        group: &str,
        topics: &[&str],
        config: &GroupConfig,
    ) -> Result<Self, Error> {
        let field = match topics {
            [] => return Err(Error::Invalid("a group consumer needs a topic".into())),
            _ if topics.iter().any(|topic| topic.contains(',')) => {
                return Err(Error::Invalid("a topic's name has no comma".into()));
            }
            [pattern] if pattern.contains(['*', '?']) => "pattern",
            [_] => "topic",
            _ => "topics",
        };
        let shared = Arc::new(Shared {
            pool: pool.clone(),
            group: group.to_owned(),
            topics: (field, topics.join(",")),
            identity: Mutex::default(),
        });
        let ((alive, dropped), (report, fenced)) =
            (async_channel::bounded(1), async_channel::bounded(1));
        let interval = config.heartbeat_interval.max(Duration::from_millis(1));
        let own = shared.clone();
        spawn("millrace-heartbeat", move || {
            async_io::block_on(async {
                let ended = async { _ = dropped.recv().await };
                or(own.send_heartbeats(interval, report), ended).await;
                // Should this fail, the broker's timeout removes the member.
                _ = within(HEARTBEAT_TIMEOUT, own.leave()).await;
            });
        })?;
        Ok(Self {
            shared,
            name: config.member.clone(),
            filter: config.fetch.filter.clone(),
            fenced,
            _alive: alive,
        })
    }

    pub fn group(&self) -> &str {
        &self.shared.group
    }

    /// Whether a heartbeat has been refused since the last call.
    pub fn take_fenced(&self) -> bool {
        self.fenced.try_recv().is_ok()
    }

    /// Resolves when a heartbeat is refused.
    pub async fn fenced(&self) {
        _ = self.fenced.recv().await;
    }

    /// The current generation and its assignment, as a new member if the old one is gone.
    pub async fn sync(&self) -> Result<(MemberGeneration, Vec<TopicPartition>), Error> {
        let shared = &*self.shared;
        let mut identity = lock(&shared.identity).clone();
        let reply = loop {
            let Some(known) = &mut identity else {
                break self.join().await?;
            };
            match shared.call_as(Command::SYNC_GROUP, known).await {
                Err(error) if is_fencing(&error) => match error.number("current") {
                    Some(current) => known.generation = current,
                    None => identity = None,
                },
                reply => break reply?,
            }
        };
        let line = OkLine::decode(&reply)?;
        let identity = MemberGeneration {
            member: line.parse("member")?,
            generation: line.parse("generation")?,
        };
        *lock(&shared.identity) = Some(identity.clone());
        self.take_fenced();
        let owned = parse_assignment(&line, &shared.topics.1);
        let owned = owned.ok_or_else(|| Error::protocol("invalid assignment"))?;
        Ok((identity, owned))
    }

    pub async fn leave(&self) -> Result<(), Error> {
        self.shared.leave().await
    }

    async fn join(&self) -> Result<bytes::Bytes, Error> {
        let Shared {
            pool,
            group,
            topics,
            ..
        } = &*self.shared;
        let register = pool.call_group(group, Command::REGISTER_GROUP, Repeat::Always, |request| {
            request.field(topics.0, &topics.1);
        });
        register.await?;
        // A member whose reply was lost sends no heartbeats, and so times out.
        let join = pool.call_group(group, Command::JOIN_GROUP, Repeat::Always, |request| {
            self.shared.name_member(request, &self.name);
            self.filter.write_fields(request);
        });
        join.await
    }
}

impl Shared {
    fn name_member(&self, request: &mut RequestWriter<'_>, member: &str) {
        let topic = (self.topics.0 == "topic").then_some(&self.topics.1);
        request.optional("topic", topic);
        request.field("member", member);
    }

    async fn call_as(
        &self,
        command: Command,
        identity: &MemberGeneration,
    ) -> Result<bytes::Bytes, Error> {
        let generation = (command != Command::LEAVE_GROUP).then_some(identity.generation);
        let reply = self
            .pool
            .call_group(&self.group, command, Repeat::Always, |request| {
                self.name_member(request, &identity.member);
                request.optional("generation", generation);
            });
        reply.await
    }

    async fn send_heartbeats(&self, interval: Duration, report: Sender<()>) {
        loop {
            Timer::after(interval).await;
            let Some(identity) = lock(&self.identity).clone() else {
                continue;
            };
            let heartbeat = within(
                HEARTBEAT_TIMEOUT,
                self.call_as(Command::HEARTBEAT, &identity),
            );
            if heartbeat.await.is_err_and(|error| is_fencing(&error)) {
                _ = report.try_send(());
            }
        }
    }

    async fn leave(&self) -> Result<(), Error> {
        let Some(identity) = lock(&self.identity).take() else {
            return Ok(());
        };
        match self.call_as(Command::LEAVE_GROUP, &identity).await {
            Err(error) if !is_fencing(&error) => Err(error),
            _ => Ok(()),
        }
    }
}

/// Reads `topic_assignments=a:P0,b:P1`, or else `assignments=[0 1]`, which are of `topic`.
fn parse_assignment(line: &OkLine<'_>, topic: &str) -> Option<Vec<TopicPartition>> {
    if let Some(pairs) = line.get("topic_assignments") {
        let key = |pair: &str| {
            let (topic, number) = pair.split_once(":P")?;
            Some((topic.into(), number.parse().ok()?))
        };
        return pairs.split_terminator(',').map(key).collect();
    }
    let numbers = line
        .get("assignments")?
        .strip_prefix('[')?
        .strip_suffix(']')?;
    let key = |number: &str| Some((topic.into(), number.parse().ok()?));
    numbers.split_whitespace().map(key).collect()
}

/// How a [`GroupConsumer`](crate::GroupConsumer) joins and fetches.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GroupConfig {
    /// The start of the member's id, with no spaces or square brackets. Default: `rust`.
    pub member: String,
    /// Where to start in a partition that has no commit; an offset past its end means the end.
    /// Default: the earliest record.
    pub start: Start,
    /// Keep it well below `broker.group_session_timeout`. Default: 1 s.
    pub heartbeat_interval: Duration,
    /// How it fetches.
    pub fetch: ConsumerConfig,
}

impl Default for GroupConfig {
    fn default() -> Self {
        Self {
            member: "rust".into(),
            start: Start::Earliest,
            heartbeat_interval: Duration::from_secs(1),
            fetch: ConsumerConfig::default(),
        }
    }
}
