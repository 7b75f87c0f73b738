//! The broker started as a library, inside the test's own process.

use std::net::TcpListener;

use millrace::{Broker, Config, ConfigError};

use crate::support::{Batch, Client, Setup};

fn config(setup: &Setup) -> Config {
    let setup = setup
        .clone()
        .set("broker.metadata_dir", setup.metadata_dir())
        .set("store.data_dir", setup.data_dir());
    Config::from_file(setup.config_file()).unwrap()
}

#[test]
fn a_shutdown_or_a_drop_frees_the_store_and_the_port_for_the_next_broker() {
    let mut setup = Setup::new();
    for round in 0..3 {
        // Another test's child may hold copies of our locks between its fork and its exec.
        let broker = crate::support::wait_for("the store", || Broker::start(&config(&setup)).ok());
        setup = setup.set("broker.listen", broker.addresses().wire.unwrap());
        let mut client = Client::connect(broker.addresses().wire.unwrap());
        client.create("t", 1);
        assert_eq!(client.publish(&Batch::of("t", 0, ["x"])), round);
        if round != 1 {
            let report = broker.shutdown();
            assert!(report.is_complete(), "{report}");
        }
    }
}

#[test]
fn a_failed_start_gives_its_cause_and_releases_what_it_had_bound() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let setup = Setup::new().start().stop();
    let clashing = setup
        .clone()
        .set("observability.metrics_listen", taken.local_addr().unwrap());
    let error = Broker::start(&config(&clashing)).unwrap_err();
    let cause: &ConfigError = error.cause.downcast_ref().unwrap();
    assert_eq!(cause.key.as_deref(), Some("observability.metrics_listen"));
    assert!(error.cleanup.is_complete());
    assert_eq!(
        error.cleanup.to_string(),
        "listeners stopped, security stopped"
    );
    setup.start().client().assert_usable();
}
