//! What the code that owns connections needs of a shard. Adapters see none of it.

use std::hash::Hash;
use std::marker::PhantomData;
use std::net::SocketAddr;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use millrace_replication::cluster::Context;
use millrace_replication::limits::Limits;
use millrace_replication::{Memory, Options, Usage};
use millrace_runtime::disk::Disk;
use millrace_runtime::{Broadcast, Budget, Host};
use millrace_state::Error;
use millrace_state::access::{User, Users};
use millrace_state::reserve::Addition;

use super::audit::Audit;
use super::caller::Caller;
use super::fetch_session::MovedSession;
use super::login::Login;
use super::reply_share::SentReply;
use super::scope::{ApiCounters, Scope, Shared};
use super::stages::Stages;
use super::throttle_state::Pause;
use crate::lane::FairShare;
use crate::routing::{Router, Routing};
use crate::services::Services;

const AUDIT_SWEEP: Duration = Duration::from_secs(5);
const METER_SWEEP: Duration = Duration::from_secs(5);

/// One shard's way in for clients.
pub struct Api(pub(crate) Rc<Shared>);

impl Api {
    pub(crate) fn start(services: Services) -> Rc<Self> {
        let router = services.router.clone();
        let shared = Rc::new(Shared {
            services,
            meters: Rc::default(),
            traffic: Default::default(),
            stages: Stages::default(),
            counters: ApiCounters::default(),
            audit: Audit::default(),
            access_changed: Broadcast::default(),
        });
        router.context.mesh.register(&shared.meters);

        let (own, host) = (shared.clone(), router.host.clone());
        router.host.spawn(Box::pin(async move {
            loop {
                host.sleep(METER_SWEEP).await;
                own.meters.drop_idle(host.now());
                (own.traffic.drop_deleted(&own.services.router.catalog())).await;
            }
        }));
        let (own, host) = (shared.clone(), router.host.clone());
        router.host.spawn(Box::pin(async move {
            loop {
                host.sleep(AUDIT_SWEEP).await;
                own.audit.sweep(host.now());
            }
        }));
        let own = shared.clone();
        router.host.spawn(Box::pin(async move {
            loop {
                own.services.router.access_changed.take().await;
                own.access_changed.raise_in_turns().await;
            }
        }));
        Rc::new(Self(shared))
    }

    fn router(&self) -> &Router {
        &self.0.services.router
    }

    /// An anonymous caller at `address`, or with `None` in the broker's own process. `routing` says
    /// whether its client can be sent to another node.
    pub fn connect(
        &self,
        address: Option<SocketAddr>,
        routing: Routing,
    ) -> (Caller, CallerControl) {
        let scope = Rc::new(Scope::new(self.0.clone(), address, routing));
        (Caller(scope.clone()), CallerControl(scope))
    }

    pub fn shard_index(&self) -> usize {
        self.router().index
    }

    pub fn host(&self) -> &Rc<dyn Host> {
        &self.router().host
    }

    pub fn options(&self) -> &Options {
        &self.router().options
    }

    pub fn limits(&self) -> &Limits {
        &self.router().context.limits
    }

    pub fn usage(&self) -> &Usage {
        &self.router().context.usage
    }

    /// The users of the catalog and of the configuration, for checking logins.
    pub fn users(&self) -> Rc<Users> {
        self.router().users()
    }

    /// For records on their way to readers.
    pub fn reply_budget(&self) -> &Rc<Budget> {
        &self.0.services.fetcher.replies
    }

    pub fn memory(&self) -> &Memory {
        &self.router().context.memory
    }

    /// The most that this shard's connections may take now.
    pub fn connection_bytes_max(&self) -> usize {
        self.router().context.connection_bytes_max()
    }

    /// Has the shard's other uses of memory make room for connections that take `bytes`.
    pub fn lend_to_connections(&self, bytes: usize) {
        self.router().context.lend_to_connections(bytes);
    }

    pub fn disk(&self) -> &Rc<dyn Disk> {
        &self.router().context.disk
    }

    pub fn data_dir(&self) -> &Path {
        &self.router().context.layout.data_dir
    }

    /// Whether a request is waiting for the memory that others, or their unsent replies, hold.
    pub fn is_work_memory_contended(&self) -> bool {
        self.router().context.work_memory.is_contended()
    }

    /// Refuses an addition to a table outside the broker, if it would leave other users too little.
    pub fn admit_share<K: Ord + Clone>(
        &self,
        share: &FairShare<K>,
        user: &str,
        addition: Addition<K>,
        is_there: impl Fn(&K) -> bool,
    ) -> Result<(), Error> {
        share.admit(&self.router().context, Some(user), addition, is_there)
    }

    /// Makes this shard's `R`, with a mailbox through which it calls the `R` of any shard.
    pub fn with_mailbox<R: 'static>(&self, make: impl FnOnce(Mailbox<R>) -> R) -> Rc<R> {
        let context = &self.router().context;
        let receiver = Rc::new(make(Mailbox {
            context: context.clone(),
            receiver: PhantomData,
        }));
        context.mesh.register(&receiver);
        receiver
    }
}

/// A way to the `R` of each of the node's shards.
pub struct Mailbox<R> {
    context: Rc<Context>,
    receiver: PhantomData<R>,
}

impl<R: 'static> Mailbox<R> {
    /// The shard that keeps the node's one count for `key`.
    pub fn home_of(&self, key: &impl Hash) -> usize {
        self.context.mesh.home_of(key)
    }

    /// `None` if that shard is stopping.
    pub async fn call<T: Send + 'static>(
        &self,
        shard: usize,
        work: impl FnOnce(&Rc<R>) -> T + Send + 'static,
    ) -> Option<T> {
        let answer = self.context.mesh.call(shard, |receiver, responder| {
            responder.send(Ok(work(receiver)))
        });
        answer.await.ok()
    }
}

/// The connection's side of a [`Caller`].
pub struct CallerControl(Rc<Scope>);

impl CallerControl {
    /// Makes the caller this user, whose credentials have been checked, or else anonymous.
    pub fn set_user(&self, user: Option<Arc<User>>) {
        self.set_login(user.map(Login::by_token));
    }

    pub fn set_login(&self, login: Option<Login>) {
        self.0.throttle.note_login(login.as_ref().map(Login::name));
        self.0.login.replace(login.map(Login::unchecked));
    }

    /// For a connection that is moving to another shard.
    pub fn login(&self) -> Option<Login> {
        self.0.login.borrow().clone()
    }

    /// The user as it is now. A login ends when its user is removed or gets a new token.
    pub fn user(&self) -> Option<Arc<User>> {
        self.0.user()
    }

    pub fn must_log_in(&self) -> bool {
        self.0.must_log_in()
    }

    /// Whether the node has had the current users since it started.
    pub fn knows_rights(&self) -> bool {
        self.0.router.knows_rights.get()
    }

    /// Audits a login that failed. `claimed` is given only if a user has that name, since any other
    /// may be a token in the wrong field.
    pub fn note_failed_login(&self, claimed: Option<&str>) {
        self.0.log_denial("login", "user", claimed);
    }

    /// Counts a refusal for want of a login.
    pub fn note_denial(&self) {
        self.0.refuse_anonymous();
    }

    /// Has the caller's waiting requests answered at once, from now on.
    pub fn hang_up(&self) {
        self.0.hangup.raise();
    }

    /// Raised to stop reading requests. It also cuts a quota's pause short.
    pub fn stop(&self) -> &Broadcast {
        &self.0.stop
    }

    /// Notes that the client closed its end while a quota kept its requests unread.
    pub fn note_given_up(&self) {
        self.0.throttle.has_given_up.set(true);
    }

    /// The pause that the connection has earned since the last call. It must start no request meanwhile.
    pub fn take_pause(&self) -> Option<Pause> {
        self.0.take_pause()
    }

    /// Runs one poll of the connection, whose time counts against the caller's `request_percentage`.
    #[inline]
    pub fn timed<T>(&self, poll: impl FnOnce() -> T) -> T {
        self.0.timed(poll)
    }

    pub async fn pause_until(&self, until: Duration) {
        self.0.pause_until(until).await;
    }

    /// Notes a request's header, with `depth` unanswered requests before it.
    pub fn note_arrival(&self, depth: usize) {
        self.0.reply_share.note_request();
        let router = &self.0.router;
        if router.options.times_writes {
            self.0.timer.sampler.arrive(depth, || router.host.recent());
        }
    }

    /// Notes that the replies made so far have left.
    pub fn note_sent(&self) {
        self.0.note_sent();
    }

    /// Notes how the client took a large reply, which sizes those that follow.
    pub fn note_reply(&self, reply: SentReply) {
        self.0.reply_share.note(reply);
    }

    /// Whether the client has taken its last large replies promptly.
    pub fn keeps_up(&self) -> bool {
        self.0.reply_share.keeps_up()
    }

    /// For a connection that is moving to another shard.
    pub fn take_fetch_session(&self) -> Option<MovedSession> {
        Some(MovedSession(Box::new(
            self.0.take_fetch_session()?.into_table(),
        )))
    }

    /// If this shard has no room for it, its client is told that it has ended.
    pub fn set_fetch_session(&self, moved: MovedSession) {
        if let Some(session) = self.0.services().fetcher.sessions.open(*moved.0) {
            self.0.keep_fetch_session(session);
        }
    }

    /// The other shard that owns the lanes of at least the last `requests` requests, if one does.
    pub fn better_shard(&self, requests: u32) -> Option<usize> {
        let (shard, count) = self.0.streak.get();
        (shard != self.0.router.index && count >= requests).then_some(shard)
    }
}
