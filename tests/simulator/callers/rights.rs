//! Users whose permissions, and whose places in a topic's policy, change while their requests run.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use Right::{Group, ListedAsReader, ListedAsWriter, Read, Write};
use futures_lite::future::or;
use millrace_broker::api::{
    AddAcls, FetchOptions, InitProducer, Pop, PopOptions, ProducerEpoch, RemoveAcls, Settle,
    SettleAction,
};
use millrace_model::ProducerId;
use millrace_model::acl::Acl;
use millrace_model::batch::BatchBuilder;
use millrace_model::receipt::Receipt;
use millrace_state::access::{Permission, Quotas, Rule};
use millrace_state::filter::Filter;
use millrace_state::producers::Producer;
use millrace_state::topics::TopicChange;
use millrace_state::{Error, Operation, Placement};

use super::connection::{ADMIN, Broker, HungUp, send, served};
use super::records::{Ledger, Outcome};
use crate::client::{Client, Message, fetch_options};

pub const USERS: [&str; 2] = ["ann", "bob"];
const TOPIC: &str = "guarded";
const WAIT: Duration = Duration::from_millis(1500);
/// How long a read may go on waiting after its right has gone.
const REVOCATION_MAX: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Right {
    Read,
    Write,
    Group,
    ListedAsReader,
    ListedAsWriter,
}

#[derive(Clone, Copy)]
struct Grant {
    /// `None` while it is being changed.
    is_held: Option<bool>,
    since: Duration,
}

pub struct Rights {
    broker: Rc<Broker>,
    ledger: Rc<Ledger>,
    /// Only the first gets records, so a fetch of the second waits.
    partitions: Vec<Placement>,
    /// A right that is not here has been held from the start.
    grants: RefCell<BTreeMap<(&'static str, Right), Grant>>,
    last_commit: Cell<u64>,
}

impl Rights {
    pub async fn create(broker: &Rc<Broker>, ledger: &Rc<Ledger>) -> Rc<Self> {
        for user in USERS {
            broker.add_user(user, Quotas::default()).await;
            // An administrator may start a producer without the right to write.
            let acls = Vec::from_iter(Permission::Admin.acls(user));
            let removal = RemoveAcls(|acl: &Acl| acls.contains(acl));
            let results = send(&broker.connect(ADMIN), removal).await;
            served("a change of ACLs", results[0].1.clone());
        }
        let all = format!("{ADMIN},{}", USERS.join(","));
        let policy = [
            ("auth_policy", "acl"),
            ("read_acl", &*all),
            ("write_acl", &*all),
        ];
        let partitions = broker.add_topic(TOPIC, 2, &policy).await.partitions.clone();
        ledger.partitions.borrow_mut().push(partitions[0]);
        Rc::new(Self {
            broker: broker.clone(),
            ledger: ledger.clone(),
            partitions,
            grants: RefCell::default(),
            last_commit: Cell::new(0),
        })
    }

    pub async fn run_administrator(self: Rc<Self>) {
        let world = &self.broker.world;
        while !self.broker.is_ending.get() {
            let user = world.pick(&USERS);
            let right = world.pick(&[Read, Write, Group, ListedAsReader, ListedAsWriter]);
            for is_held in [false, true] {
                self.change(user, right, is_held).await;
                world.sleep_ms(..world.pick(&[5, 300, 600])).await;
            }
        }
    }

    async fn change(&self, user: &'static str, right: Right, is_granted: bool) {
        let note = |is_held| {
            let since = self.broker.world.now();
            self.grants
                .borrow_mut()
                .insert((user, right), Grant { is_held, since });
        };
        let admin = self.broker.connect(ADMIN);
        // The first removal takes the permission, and stored ACLs stand in for it from then on.
        let permit = async |permission: Permission| {
            let acls = Vec::from_iter(permission.acls(user).take(1));
            let results = match is_granted {
                true => send(&admin, AddAcls(acls)).await,
                false => send(&admin, RemoveAcls(|acl: &Acl| acls.contains(acl))).await,
            };
            assert_eq!(results.len(), 1);
            served("a change of ACLs", results[0].1.clone());
        };
        let list = async |operation| {
            let change = TopicChange::Access {
                rule: Rule::Allow(operation, user.into()),
                holds: is_granted,
            };
            served(
                "a change of policy",
                admin.change_topic(TOPIC, change).await,
            );
        };
        note(None);
        match right {
            Read => permit(Permission::TopicRead).await,
            Write => permit(Permission::TopicWrite).await,
            Group => permit(Permission::Group).await,
            ListedAsReader => list(Operation::Read).await,
            ListedAsWriter => list(Operation::Write).await,
        }
        note(Some(is_granted));
    }

    /// Whether the user has had the right, or has lacked it, at every moment from `start` to now.
    fn has_been(&self, user: &'static str, right: Right, is_held: bool, start: Duration) -> bool {
        match self.grants.borrow().get(&(user, right)) {
            Some(grant) => grant.is_held == Some(is_held) && grant.since < start,
            None => is_held,
        }
    }

    fn has_lacked(&self, user: &'static str, needs: &[Right], start: Duration) -> bool {
        needs
            .iter()
            .any(|right| self.has_been(user, *right, false, start))
    }

    /// Holds the answer to `request` against the user's rights. Gives `None` if it was refused.
    async fn judge<T>(
        &self,
        user: &'static str,
        needs: &[Right],
        request: impl Future<Output = Result<T, Error>>,
    ) -> Option<T> {
        let world = &self.broker.world;
        let start = world.now();
        match request.await {
            Err(error @ (Error::Denied { .. } | Error::Access(_))) => {
                ensure!(
                    !needs
                        .iter()
                        .all(|right| self.has_been(user, *right, true, start)),
                    "{user} has {needs:?}, and was refused: {error}"
                );
                let event = match error {
                    _ if world.now() > start + REVOCATION_MAX => "rights: waits ended",
                    Error::Denied { .. } => "rights: refused by a policy",
                    _ => "rights: refused for a permission",
                };
                world.count(event, 1);
                None
            }
            result => {
                let reply = served(&format!("a request that needs {needs:?}"), result);
                ensure!(
                    !self.has_lacked(user, needs, start),
                    "{user} lacks one of {needs:?}, and was served"
                );
                world.count("rights: requests served", 1);
                Some(reply)
            }
        }
    }

    /// A read needs its rights until it is answered.
    async fn judge_read<T>(
        &self,
        user: &'static str,
        needs: &[Right],
        read: impl Future<Output = Result<T, Error>>,
    ) -> Option<T> {
        let world = &self.broker.world;
        let watch = async {
            while !self.has_lacked(user, needs, world.now().saturating_sub(REVOCATION_MAX)) {
                world.sleep_ms(50..51).await;
            }
            violation!("{user} has lost one of {needs:?}, and still waits")
        };
        let reply = or(self.judge(user, needs, read), watch).await?;
        ensure!(
            !self.has_lacked(user, needs, world.now()),
            "{user} has lost one of {needs:?}, and got records"
        );
        Some(reply)
    }

    pub async fn run_user(self: Rc<Self>, user: &'static str) {
        let broker = &self.broker;
        let step = async |client: &Client| match broker.world.number(..8) {
            0..3 => {
                broker
                    .attempt(client, "hang-ups: publishes", self.publish(client, user))
                    .await
            }
            3..5 => {
                broker
                    .attempt(client, "hang-ups: commits", self.commit(client, user))
                    .await
            }
            5 => {
                broker
                    .attempt(client, "hang-ups: fetches", self.fetch(client, user))
                    .await
            }
            6 => {
                broker
                    .attempt(client, "hang-ups: POPs", self.pop(client, user))
                    .await
            }
            _ => {
                // It names no topic, so only its permission guards it.
                let current = ProducerEpoch {
                    id: ProducerId(-1),
                    epoch: -1,
                };
                self.judge(user, &[Write], client.caller.send(InitProducer { current }))
                    .await;
                Ok::<(), HungUp>(())
            }
        };
        broker.repeat(user, step).await;
    }

    async fn publish(&self, client: &Client, user: &'static str) {
        let mut builder = BatchBuilder::new();
        let number = self.ledger.push(&mut builder, Outcome::Unknown);
        let message = Message::new(builder.finish(), Producer::Anonymous);
        let publish = client.publish(self.partitions[0], message);
        let written = self.judge(user, &[Write, ListedAsWriter], publish).await;
        self.ledger
            .set(number, written.map_or(Outcome::Absent, |_| Outcome::Stored));
    }

    async fn commit(&self, client: &Client, user: &'static str) {
        self.last_commit.update(|last| last + 1);
        let (place, offset) = (self.partitions[0], self.last_commit.get());
        let commit = async { client.commit(user, client.offsets(place, offset)?).await };
        if self
            .judge(user, &[Group, Read, ListedAsReader], commit)
            .await
            .is_none()
        {
            let stored = served(
                "a read of commits",
                self.broker.connect(ADMIN).committed(user, None).await,
            );
            ensure!(
                stored.iter().all(|it| it.commit.offset.0 != offset),
                "a refused commit is stored"
            );
        }
    }

    async fn fetch(&self, client: &Client, user: &'static str) {
        let options = FetchOptions {
            deadline: Some(client.caller.host().now() + WAIT),
            ..fetch_options(1000)
        };
        let fetch = client.fetch(self.broker.world.pick(&self.partitions), 0, options);
        self.judge_read(user, &[Read, ListedAsReader], fetch).await;
    }

    async fn pop(&self, client: &Client, user: &'static str) {
        let options = PopOptions {
            group: "workers".into(),
            filter: Filter::parse(None, None).unwrap(),
            is_ordered: false,
            count: 100,
            invisible_ms: 1000,
            wait: WAIT,
            worker: user.into(),
            start: Default::default(),
            rocketmq: None,
        };
        let needs = [Group, Read, ListedAsReader];
        let pop = async {
            let topic = &client.caller.topic(TOPIC)?;
            client
                .caller
                .send(Pop {
                    topic,
                    options: &options,
                })
                .await
        };
        let popped = self.judge_read(user, &needs, pop).await;
        for lease in popped.map(|it| it.leases).unwrap_or_default() {
            let receipts = vec![Receipt {
                lease: lease.id,
                skip: 0,
                count: 1,
            }];
            let settle = Settle {
                receipts,
                action: SettleAction::Ack,
            };
            self.judge(user, &needs, async {
                client.caller.send(settle).await?.await
            })
            .await;
            self.broker.world.count("rights: leases", 1);
        }
    }
}
