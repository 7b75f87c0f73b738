//! Extends the leases of a push consumer, which never does that itself.
//!
//! A lease is renewed until it is settled, its client falls silent or its connection closes. It then runs
//! out, and its message goes to another consumer.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use futures_lite::future::{or, pending};
use millrace_model::queue::QUEUE_BATCH_MAX;
use millrace_model::receipt::Receipt;
use millrace_runtime::{Signal, pace};

use super::client_id::ClientId;
use super::counters::Counters;
use super::status::is_refused_receipt;
use crate::connection::Held;
use crate::connection::http2::Link;
use crate::rocketmq::queues;

/// For one connection. The SDKs hold 1,024 messages by default.
pub(super) const RENEWED_MAX: usize = 16_384;
/// A message that is still unsettled after this long is taken from its consumer.
const RENEWED_TIME_MAX: Duration = Duration::from_secs(3 * 3600);
/// Clients send a heartbeat every 10 s.
const SILENCE_MAX: Duration = Duration::from_secs(120);
/// How many of the latest replies are remembered, in case the client says that it missed one.
const ATTEMPTS_MAX: usize = 64;

/// The messages of one reply.
pub(super) struct Leases {
    pub receipts: Vec<Receipt>,
    pub owner: ClientId,
    pub invisible_ms: u32,
    /// When they began, on the shard's clock.
    pub since: Duration,
    /// A hash of the request's `attempt_id`, if it has one.
    pub attempt: Option<u64>,
}

struct Lease {
    owner: ClientId,
    invisible_ms: u32,
    due: Duration,
    since: Duration,
    attempt: Option<u64>,
}

/// A lease has two more chances if one renewal fails.
fn period(invisible_ms: u32) -> Duration {
    Duration::from_millis(invisible_ms.into()) / 4
}

pub(super) struct Renewals {
    link: Rc<Link>,
    leases: RefCell<HashMap<Receipt, Lease>>,
    attempts: RefCell<VecDeque<u64>>,
    held: RefCell<Held>,
    /// No lease is due before this.
    next_due: Cell<Option<Duration>>,
    hastened: Signal,
    is_running: Cell<bool>,
    last_heard: Cell<Duration>,
}

impl Renewals {
    pub fn new(link: Rc<Link>) -> Rc<Self> {
        Rc::new(Self {
            held: RefCell::new(link.hold(0)),
            link,
            leases: RefCell::default(),
            attempts: RefCell::default(),
            next_due: Cell::new(None),
            hastened: Signal::default(),
            is_running: Cell::new(false),
            last_heard: Cell::default(),
        })
    }

    pub fn note_call(&self) {
        let host = self.link.session.caller.host();
        self.last_heard.set(host.recent());
    }

    /// How many more it can take.
    pub fn room(&self) -> usize {
        RENEWED_MAX.saturating_sub(self.leases.borrow().len())
    }

    pub fn add(self: &Rc<Self>, new: Leases) {
        let due = new.since + period(new.invisible_ms);
        let lease = || Lease {
            owner: new.owner,
            invisible_ms: new.invisible_ms,
            due,
            since: new.since,
            attempt: new.attempt,
        };
        let receipts = new.receipts.iter().take(self.room());
        (self.leases.borrow_mut()).extend(receipts.map(|receipt| (*receipt, lease())));
        self.count_memory();
        let mut attempts = self.attempts.borrow_mut();
        attempts.truncate(ATTEMPTS_MAX - 1);
        new.attempt.inspect(|it| attempts.push_front(*it));
        if self.next_due.get().is_none_or(|next| due < next) {
            self.next_due.set(Some(due));
            self.hastened.raise();
        }
        if !self.is_running.replace(true) {
            let own = self.clone();
            let run = async move { or(own.link.stopping(), own.run()).await };
            self.link.session.caller.host().spawn(Box::pin(run));
        }
    }

    pub fn remove(&self, receipt: &Receipt) {
        self.leases.borrow_mut().remove(receipt);
    }

    /// A client repeats an attempt whose reply never reached it, and so will never settle those messages.
    pub fn note_attempt(&self, attempt: u64) {
        let mut attempts = self.attempts.borrow_mut();
        if let Some(at) = attempts.iter().position(|known| *known == attempt) {
            attempts.remove(at);
            (self.leases.borrow_mut()).retain(|_, lease| lease.attempt != Some(attempt));
        }
    }

    pub fn forget(&self, owner: ClientId) {
        let mut leases = self.leases.borrow_mut();
        leases.retain(|_, lease| lease.owner != owner);
        leases.shrink_to_fit();
        drop(leases);
        self.count_memory();
    }

    fn count_memory(&self) {
        let bytes = self.leases.borrow().capacity() * size_of::<(Receipt, Lease)>();
        self.held.borrow_mut().resize(bytes);
    }

    async fn run(&self) {
        let host = self.link.session.caller.host();
        loop {
            let is_due = async {
                match self.next_due.get() {
                    Some(due) => host.sleep(due.saturating_sub(host.now())).await,
                    None => pending().await,
                }
                true
            };
            let hastened = async {
                self.hastened.take().await;
                false
            };
            if !or(is_due, hastened).await {
                continue;
            }
            for (invisible_ms, receipts) in self.take_due(host.now()) {
                for receipts in receipts.chunks(QUEUE_BATCH_MAX as usize) {
                    self.renew(receipts, invisible_ms).await;
                    pace().await;
                }
            }
        }
    }

    /// Those that are due or nearly so, by the length of their leases.
    fn take_due(&self, now: Duration) -> BTreeMap<u32, Vec<Receipt>> {
        let (mut leases, mut due) = (self.leases.borrow_mut(), BTreeMap::<_, Vec<_>>::new());
        let is_alive = now < self.last_heard.get() + SILENCE_MAX;
        leases.retain(|_, lease| is_alive && now < lease.since + RENEWED_TIME_MAX);
        for (receipt, lease) in leases.iter_mut() {
            let period = period(lease.invisible_ms);
            if lease.due <= now + period / 2 {
                lease.due = now + period;
                due.entry(lease.invisible_ms).or_default().push(*receipt);
            }
        }
        (self.next_due).set(leases.values().map(|lease| lease.due).min());
        let wanted = 2 * leases.len();
        leases.shrink_to(wanted);
        drop(leases);
        self.count_memory();
        due
    }

    /// One that fails for a passing reason is tried again when it is next due.
    async fn renew(&self, receipts: &[Receipt], invisible_ms: u32) {
        let session = &self.link.session;
        let caller = session.caller.for_request();
        let results = queues::renew(&caller, receipts.to_vec(), invisible_ms).await;
        for (receipt, result) in receipts.iter().zip(results.unwrap_or_default()) {
            match result {
                Ok(()) => _ = session.counters().of::<Counters>().renewals.add(1),
                Err(error) if is_refused_receipt(&error) => self.remove(receipt),
                Err(_) => {}
            }
        }
    }
}
