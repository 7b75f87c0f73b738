//! `[[listeners]]`: their settings, their TLS, and where their clients are sent.

mod clients;
mod config;
mod routes;

use millrace_client::blocking::Client;
use millrace_client::{Config, Error, Tls, TlsOptions};

use crate::support::{Broker, PATIENCE, Setup};

/// Gives `setup` these listeners on free ports of its host. Each is a name, a protocol, and any further
/// fields in TOML.
pub fn with_listeners(setup: Setup, listeners: &[(&str, &str, &str)]) -> Setup {
    let listen = format!("{}:0", setup.host());
    let tables = listeners.iter().map(|(name, protocol, rest)| {
        format!("{{ name = {name:?}, protocol = {protocol:?}, listen = {listen:?}, {rest} }}")
    });
    let list = format!("[{}]", Vec::from_iter(tables).join(", "));
    setup.set_toml("listeners", &list)
}

fn address(broker: &Broker, listener: &str) -> String {
    broker.listener(listener).unwrap().to_string()
}

/// A Rust client of one listener. With `authority`, a file in the broker's directory, it uses TLS.
fn connect(broker: &Broker, listener: &str, authority: Option<&str>) -> Result<Client, Error> {
    let mut config = Config::new([address(broker, listener)]);
    (config.connect_timeout, config.request_timeout) = (PATIENCE, PATIENCE);
    config.failover_timeout = PATIENCE;
    if let Some(file) = authority {
        let mut options = TlsOptions::default();
        options.authority = Some(broker.setup().dir().join(file));
        config.tls = Some(Tls::load(&options)?);
    }
    Client::connect(config)
}
