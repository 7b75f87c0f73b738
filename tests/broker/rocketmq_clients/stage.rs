//! What one scenario works with: a server, a driver, and a topic and a group of its own.

use super::driver::{Client, Driver};
use super::server::Server;
use super::{Protocol, Rig};
use crate::support::eventually;

#[derive(Clone, Copy)]
pub struct Stage<'a> {
    pub rig: &'a Rig,
    pub driver: &'a Driver,
    pub server: &'a Server,
    /// Also the name of its group.
    pub topic: &'a str,
}

impl<'a> Stage<'a> {
    pub fn is_grpc(&self) -> bool {
        self.rig.protocol == Protocol::Grpc
    }

    pub fn is_go(&self) -> bool {
        self.rig.library.name == "rocketmq-go"
    }

    pub fn is_millrace(&self) -> bool {
        self.rig.rocketmq.is_none()
    }

    /// The key for a client that would otherwise wait 30 s for a route or a heartbeat.
    pub fn brisk(&self) -> &'static str {
        if self.is_grpc() { "" } else { "brisk=true" }
    }

    pub fn create(&self, queues: u32) {
        self.create_for("NORMAL", queues);
    }

    /// `kind` is `NORMAL`, `FIFO`, `DELAY` or `TRANSACTION`.
    pub fn create_for(&self, kind: &str, queues: u32) {
        self.server.create_topic(self.topic, queues, kind);
    }

    /// Starts a `producer` or a `consumer`. `keys` may name another group.
    #[track_caller]
    pub fn try_client(&self, command: &str, topic: &str, keys: &str) -> Result<Client<'a>, String> {
        let address = match self.rig.protocol {
            Protocol::Remoting => self.server.name_server,
            Protocol::Grpc => self.server.grpc,
        };
        let (group, login) = (self.topic, self.server.login("shop"));
        let keys = format!("address={address}, group={group}, {login}, {keys}");
        if self.is_grpc() && !self.is_millrace() {
            let groups = keys.split(", ").filter_map(|it| it.strip_prefix("group="));
            groups.for_each(|group| self.server.announce_group(group));
        }
        self.driver.client(command, topic, &keys)
    }

    /// The libraries have some fixed timeouts of a few seconds, which a busy machine may miss.
    #[track_caller]
    fn client(&self, command: &str, topic: &str, keys: &str) -> Client<'a> {
        let start = || self.try_client(command, topic, keys);
        start()
            .or_else(|why| {
                println!("a {command} of {topic} did not start: {why}");
                start()
            })
            .unwrap()
    }

    #[track_caller]
    pub fn producer(&self, keys: &str) -> Client<'a> {
        self.client("producer", self.topic, keys)
    }

    #[track_caller]
    pub fn consumer(&self, keys: &str) -> Client<'a> {
        self.client("consumer", self.topic, keys)
    }

    /// Waits for the group's dead-letter topic, and reads it.
    #[track_caller]
    pub fn dead_letters(&self) -> Client<'a> {
        let topic = format!("%DLQ%{}", self.topic);
        self.server.wait_for_route(&topic);
        let group = format!("group={}-dead", self.topic);
        self.client("consumer", &topic, &group)
    }

    #[track_caller]
    pub fn wait_for_commits(&self, queues: u32, messages: usize) {
        eventually(&format!("{messages} to be committed"), || {
            self.server.committed(self.topic, queues, self.topic) == messages as u64
        });
    }
}
