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
    /// Also the name of the scenario and of its group.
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
        let keys = format!("address={address}, group={}, {keys}", self.topic);
        self.driver.client(command, topic, &keys)
    }

    #[track_caller]
    pub fn producer(&self, keys: &str) -> Client<'a> {
        self.try_client("producer", self.topic, keys).unwrap()
    }

    #[track_caller]
    pub fn consumer(&self, keys: &str) -> Client<'a> {
        self.try_client("consumer", self.topic, keys).unwrap()
    }

    /// Waits for the group's dead-letter topic, and reads it.
    #[track_caller]
    pub fn dead_letters(&self) -> Client<'a> {
        let topic = format!("%DLQ%{}", self.topic);
        self.server.wait_for_route(&topic);
        let group = format!("group={}-dead", self.topic);
        self.try_client("consumer", &topic, &group).unwrap()
    }

    #[track_caller]
    pub fn wait_for_commits(&self, queues: u32, messages: usize) {
        eventually(&format!("{messages} to be committed"), || {
            self.server.committed(self.topic, queues, self.topic) == messages as u64
        });
    }
}
