//! Connections that log in, and that hang up at a moment which the seed chooses.

use std::cell::Cell;
use std::fmt::Debug;
use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;

use futures_lite::future::or;
use millrace_broker::Shard;
use millrace_broker::api::{ChangeUser, Request, Routing, UserAction};
use millrace_runtime::Budget;
use millrace_state::Topic;
use millrace_state::access::{Credential, Permissions, Quotas, ScramKeys, Secret};
use millrace_state::topics::{Expect, TopicChange};

use crate::client::Client;
use crate::world::World;

pub const ADMIN: &str = "admin";
/// Longer than any wait that a client means to see through.
const ANSWER_MS_MAX: u64 = 10_000;
const ANSWER_AFTER_HANG_UP_MS_MAX: u64 = 500;

/// A single node or a cluster, as its clients see it.
pub struct Broker {
    pub world: Rc<World>,
    /// The shards of each node.
    pub nodes: Vec<Vec<Rc<Shard>>>,
    pub request_memory: Rc<Budget>,
    /// Clients finish what they are doing, and go without a word.
    pub is_ending: Cell<bool>,
}

/// The client hung up, so it knows nothing of its request's outcome.
pub struct HungUp;

impl Broker {
    /// Turns authentication on.
    pub async fn start(world: Rc<World>, nodes: Vec<Vec<Rc<Shard>>>) -> Rc<Self> {
        let broker = Rc::new(Self {
            world,
            nodes,
            request_memory: Budget::new(1 << 20),
            is_ending: Cell::new(false),
        });
        broker.add_user(ADMIN, Quotas::default()).await;
        broker
    }

    /// The user has every permission.
    pub async fn add_user(&self, name: &str, quotas: Quotas) {
        let credential = Credential {
            salt: vec![0; 16],
            iterations: 1,
            keys: ScramKeys {
                stored: Vec::new(),
                server: Vec::new(),
            },
        };
        let secret = Secret {
            sha256: Some(credential.clone()),
            sha512: Some(credential),
            signing: None,
        };
        let action = UserAction::Add {
            permissions: Permissions::parse(["*"]).unwrap(),
            quotas,
            secret: Box::new(secret),
        };
        let name = name.into();
        send(&self.connect(ADMIN), ChangeUser { name, action }).await;
    }

    pub async fn add_topic(
        &self,
        name: &str,
        partitions: u32,
        settings: &[(&str, &str)],
    ) -> Arc<Topic> {
        let change = TopicChange::Define {
            expect: Expect::Either,
            partitions: Some(partitions),
            settings: Vec::from_iter(
                settings
                    .iter()
                    .map(|&(name, value)| (name.into(), value.into())),
            ),
        };
        served(name, self.connect(ADMIN).change_topic(name, change).await)
    }

    pub fn any_node(&self) -> usize {
        self.world.number(..self.nodes.len() as u64) as usize
    }

    pub fn connect(&self, user: &str) -> Client {
        self.connect_to(self.any_node(), user)
    }

    /// In a cluster the client follows no redirect, so the node must pass its requests on.
    pub fn connect_to(&self, node: usize, user: &str) -> Client {
        let shard = self.world.pick(&self.nodes[node]);
        let routing = match self.nodes.len() {
            1 => self.world.routing(),
            _ => Routing::Forward,
        };
        let user = shard.api().users().find(user).cloned();
        let mut client = Client::connect(shard, routing);
        client.control.set_user(user);
        client.permit = Rc::new(self.request_memory.charge(1));
        client
    }

    /// Repeats `step` until the run ends, on a new connection after each hang-up.
    pub async fn repeat(
        &self,
        user: &str,
        mut step: impl AsyncFnMut(&Client) -> Result<(), HungUp>,
    ) {
        let mut client = self.connect(user);
        while !self.is_ending.get() {
            if step(&client).await.is_err() {
                client = self.connect(user);
                // What it had sent lands before its next request.
                self.world.sleep_ms(100..101).await;
            }
            self.world.sleep_ms(..self.world.pick(&[2, 50, 200])).await;
        }
    }

    /// Runs `work`, and now and then hangs up during it. `event` counts those hang-ups.
    pub async fn attempt<T>(
        &self,
        client: &Client,
        event: &'static str,
        work: impl Future<Output = T>,
    ) -> Result<T, HungUp> {
        match self.world.one_in(5) {
            true => self.interrupt(client, event, work).await,
            false => Ok(self.within(ANSWER_MS_MAX, event, work).await),
        }
    }

    /// Hangs up at one of the awaits of `work` or after some time, unless it has finished by then.
    pub async fn interrupt<T>(
        &self,
        client: &Client,
        event: &'static str,
        work: impl Future<Output = T>,
    ) -> Result<T, HungUp> {
        let (world, mut work) = (&self.world, pin!(work));
        let mut polls_left = world.number(..world.pick(&[2, 5, 20]));
        let counted = poll_fn(|cx| match work.as_mut().poll(cx) {
            Poll::Pending if polls_left == 0 => Poll::Ready(None),
            poll => {
                polls_left = polls_left.saturating_sub(1);
                poll.map(Some)
            }
        });
        let timed = async {
            world.sleep_ms(..world.pick(&[2, 20, 400])).await;
            None
        };
        if let Some(result) = or(counted, timed).await {
            return Ok(result);
        }
        world.count(event, 1);
        if world.one_in(2) {
            world.count("hang-ups: requests dropped", 1);
        } else {
            client.control.hang_up();
            self.within(ANSWER_AFTER_HANG_UP_MS_MAX, event, work).await;
            world.count("hang-ups: requests answered", 1);
        }
        Err(HungUp)
    }

    pub async fn within<T>(&self, limit_ms: u64, what: &str, work: impl Future<Output = T>) -> T {
        let late = async {
            self.world.sleep_ms(limit_ms..=limit_ms).await;
            violation!("no answer within {limit_ms} ms ({what})")
        };
        or(work, late).await
    }
}

pub fn served<T>(what: &str, result: Result<T, impl Debug>) -> T {
    result
        .unwrap_or_else(|error| violation!("{what} failed with no fault to explain it: {error:?}"))
}

/// Sends a request that has no reason to fail.
pub async fn send<R: Request<Error: Debug>>(client: &Client, request: R) -> R::Reply {
    served(
        std::any::type_name::<R>(),
        client.caller.send(request).await,
    )
}
