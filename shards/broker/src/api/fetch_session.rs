//! A connection's fetch session: opening it, and changing its partitions.
//!
//! A connection has at most one, which only the user who opened it can resume. Nothing here is
//! authorized: [`FetchChanges`](super::FetchChanges) does that for each partition that it reports.

use std::rc::Rc;

use millrace_model::topic::TOPIC_NAME_BYTES_MAX;

use super::caller::Caller;
use super::handles::TopicKey;
use super::scope::Scope;
use crate::routing::Routing;
use crate::services::records::{Row, Session, SessionFrom, Table, TopicName};

/// Ids and epochs fit Kafka's signed fields.
const NUMBER_MAX: u32 = i32::MAX as u32;

/// The session during one request. Dropping it ends it, and [`FetchSession::keep`] does not.
pub struct FetchSession {
    scope: Rc<Scope>,
    pub(super) session: Box<Session>,
}

/// A session on its way to another shard.
pub struct MovedSession(pub(super) Box<Table>);

/// One of a session's topics.
#[derive(Clone, Copy)]
pub struct SessionTopic(u32);

#[derive(Clone, Copy)]
pub struct Opening {
    /// Whether the client asked for a session. One that did not names all its partitions each time,
    /// and the broker only remembers them.
    pub is_asked_for: bool,
    /// Whether the client names topics by [`TopicKey::Uuid`].
    pub has_uuids: bool,
}

/// There is no room for the session, or its first request names a partition twice.
#[derive(Debug)]
pub struct Declined;

#[derive(Debug, PartialEq, Eq)]
pub enum ResumeError {
    NotFound,
    WrongEpoch,
    /// It was opened with names for topics and is resumed with ids, or the reverse.
    WrongNaming,
}

/// The connection's session, if it is this user's.
fn take_own(scope: &Scope) -> Option<Box<Session>> {
    let user = scope.user();
    let session = scope.take_fetch_session()?;
    (session.table.owner.as_ref() == user.as_ref().map(|user| &user.name)).then_some(session)
}

impl FetchSession {
    /// Begins a request that names every partition, and whose reply does too. A session that is
    /// asked for replaces the connection's last.
    pub async fn open(caller: &Caller, opening: Opening) -> Result<Self, Declined> {
        let scope = &caller.0;
        // Lanes keep watches only for their own node, and a client that fetches once gains nothing.
        if scope.routing != Routing::Redirect
            || !(opening.is_asked_for || scope.reply_share.has_asked_again())
        {
            return Err(Declined);
        }
        let last = match take_own(scope) {
            Some(last) if last.table.id != 0 && !opening.is_asked_for => {
                scope.keep_fetch_session(last);
                return Err(Declined);
            }
            last => {
                last.filter(|it| it.table.has_uuids == opening.has_uuids && !it.table.is_sparse())
            }
        };
        let new = || scope.services().fetcher.sessions.open(Table::default());
        let mut session = last.or_else(new).ok_or(Declined)?;
        let table = &mut session.table;
        table.owner = scope.user().map(|user| user.name.clone());
        (table.has_uuids, table.epoch) = (opening.has_uuids, 1);
        if opening.is_asked_for {
            table.id = scope.router.host.random() as u32 % NUMBER_MAX + 1;
        }
        table.begin_listing().await;
        Ok(Self {
            scope: scope.clone(),
            session,
        })
    }

    /// Begins a request that names only the partitions that have changed. Epochs count from 1.
    pub async fn resume(
        caller: &Caller,
        id: u32,
        epoch: u32,
        has_uuids: bool,
    ) -> Result<Self, ResumeError> {
        let scope = &caller.0;
        let mut session = take_own(scope).ok_or(ResumeError::NotFound)?;
        let table = &mut session.table;
        let error = if id == 0 || table.id != id {
            ResumeError::NotFound
        } else if table.epoch != epoch {
            ResumeError::WrongEpoch
        } else if table.has_uuids != has_uuids {
            ResumeError::WrongNaming
        } else {
            table.epoch = epoch % NUMBER_MAX + 1;
            table.begin().await;
            return Ok(Self {
                scope: scope.clone(),
                session,
            });
        };
        scope.keep_fetch_session(session);
        Err(error)
    }

    /// Ends the connection's session, if it has this id.
    pub fn close(caller: &Caller, id: u32) {
        if let Some(other) = take_own(&caller.0).filter(|session| session.table.id != id) {
            caller.0.keep_fetch_session(other);
        }
    }

    /// Keeps it for the connection's next request.
    pub fn keep(self) {
        self.scope.keep_fetch_session(self.session);
    }

    /// 0 unless it was asked for.
    pub fn id(&self) -> u32 {
        self.session.table.id
    }

    pub fn partition_count(&self) -> usize {
        self.session.table.wanted()
    }

    /// Whether most of its memory serves no partition. Forgetting frees none, so it must then end.
    pub fn is_sparse(&self) -> bool {
        self.session.table.is_sparse()
    }

    pub fn topic(&mut self, key: TopicKey<'_>) -> Result<SessionTopic, Declined> {
        let topic = match key {
            // Every reply would repeat it for each partition, and no request would pay for that.
            TopicKey::Name(name) if name.len() > TOPIC_NAME_BYTES_MAX => return Err(Declined),
            TopicKey::Name(name) => self.session.table.topic_with_text(name),
            TopicKey::Uuid(uuid) => self.session.table.topic_with_uuid(uuid),
        };
        self.cover().map(|()| SessionTopic(topic))
    }

    /// Adds a partition, or changes where it is read from. After an error, drop the session.
    #[inline]
    pub fn put(
        &mut self,
        topic: SessionTopic,
        number: i32,
        from: SessionFrom,
    ) -> Result<(), Declined> {
        match self.session.table.put(topic.0, number, from) {
            true => self.cover(),
            false => Err(Declined),
        }
    }

    pub fn forget(&mut self, topic: SessionTopic, number: i32) {
        self.session.table.forget(topic.0, number);
    }

    #[inline]
    fn cover(&self) -> Result<(), Declined> {
        let sessions = &self.scope.shared.services.fetcher.sessions;
        sessions.cover(&self.session).then_some(()).ok_or(Declined)
    }

    /// After a fetch, the partitions that its reply names, in runs of one topic.
    pub fn reported(
        &self,
    ) -> impl Iterator<Item = (TopicKey<'_>, impl ExactSizeIterator<Item = &Row>)> {
        let table = &self.session.table;
        let runs = (table.reported()).chunk_by(|one, next| table.have_same_topic(*one, *next));
        runs.map(|run| {
            let key = key_of(table.topic_name(table.row(run[0]).topic));
            (key, run.iter().map(|row| table.row(*row)))
        })
    }
}

pub(super) fn key_of(name: &TopicName) -> TopicKey<'_> {
    match name {
        TopicName::Text(text) => TopicKey::Name(text),
        TopicName::Uuid(uuid) => TopicKey::Uuid(*uuid),
    }
}
