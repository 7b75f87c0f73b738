//! TLS, users, what they may do, and the limits on all of them.

mod acls;
mod audit;
pub mod kafka;
mod limits;
mod policies;
mod tls;
mod users;

use std::fmt::Debug;
use std::time::Duration;

use millrace_client::blocking::Client;
use millrace_client::{Config, Credentials, Error, ProducerConfig, Record, TopicOptions};

use crate::support::{self, Broker, PATIENCE, Setup, command};

pub const AUTHORIZATION: [&str; 4] = [
    "authentication_required",
    "internal_command_unauthorized",
    "NOT_AUTHORIZED_FOR_OPERATION",
    "NOT_AUTHORIZED_FOR_TOPIC",
];

pub fn token_of(user: &str) -> String {
    format!("s3cret-of-{user}")
}

/// Configures users, each with its permissions joined by commas.
pub fn with_users(setup: Setup, users: &[(&str, &str)]) -> Setup {
    let entries = users.iter().map(|(name, permissions)| {
        let file = setup.dir().join(format!("{name}.token"));
        std::fs::write(&file, token_of(name) + "\n").unwrap();
        let permissions = Vec::from_iter(permissions.split_terminator(','));
        format!("{{ name = {name:?}, token_file = {file:?}, permissions = {permissions:?} }}")
    });
    let list = format!("[{}]", Vec::from_iter(entries).join(", "));
    setup.set_toml("security.users", &list)
}

/// A broker whose only user is `root`.
fn start() -> Broker {
    with_users(Setup::new(), &[("root", "*")]).start()
}

pub fn config(broker: &Broker, user: Option<&str>) -> Config {
    let mut config = Config::new([broker.address()]);
    (config.connect_timeout, config.request_timeout) = (PATIENCE, PATIENCE);
    (config.failover_timeout, config.backoff_max) = (PATIENCE, Duration::from_millis(100));
    config.credentials = user.map(|user| Credentials::new(user, token_of(user)));
    config
}

pub fn connect(broker: &Broker, user: &str) -> Client {
    Client::connect(config(broker, Some(user))).unwrap()
}

pub fn log_in(mut client: support::Client, user: &str) -> support::Client {
    let line = format!("principal={user} token={}", token_of(user));
    client
        .ok(command::AUTH, &line)
        .assert_has("authenticated=true");
    client
}

/// A topic of one partition with these access lists.
pub fn listing(readers: &str, writers: &str) -> TopicOptions {
    let options = TopicOptions::new().partitions(1).set("auth_policy", "acl");
    options.set("read_acl", readers).set("write_acl", writers)
}

pub fn send(client: &Client, topic: &str, record: Record<'_>) -> Result<(), Error> {
    let producer = client.producer(ProducerConfig::default()).unwrap();
    let receipt = producer.send(topic, record).and_then(|it| it.wait());
    receipt.map(drop).map_err(|error| error.cause)
}

#[track_caller]
pub fn assert_refused<T: Debug>(result: Result<T, Error>, code: &str) {
    let error = result.unwrap_err();
    assert_eq!(error.code(), Some(code), "{error}");
}
