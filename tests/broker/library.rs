//! The broker started as a library, inside the test's own process.

use std::net::TcpListener;

use millrace::client::{Client as AsyncClient, ProducerConfig, Record, Start, TopicOptions};
use millrace::{Broker, Config, ConfigError};

use crate::support::{Batch, Client, Setup, eventually};

#[path = "../../examples/embedded.rs"]
#[allow(dead_code, reason = "its main is not called")]
mod example;

pub fn config(setup: &Setup) -> Config {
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

#[test]
fn the_example_gives_each_subscriber_every_record() {
    let mut lines = example::run().unwrap();
    assert!(lines.pop().unwrap().ends_with("security stopped"));
    lines.sort();
    let seen = |name| ["jam", "oats", "tea"].map(|order| format!("{name} saw {order}"));
    assert_eq!(lines, [seen("billing"), seen("shipping")].concat());
}

#[tokio::test]
async fn a_temporary_broker_serves_any_runtime_and_its_sockets_too() {
    let broker = Broker::temporary().unwrap();
    let client = AsyncClient::connect(broker.client_config()).await.unwrap();
    client
        .create_topic("t", TopicOptions::new().partitions(1))
        .await
        .unwrap();
    let producer = client.producer(ProducerConfig::default()).unwrap();
    producer
        .send("t", Record::new("m"))
        .await
        .unwrap()
        .await
        .unwrap();
    assert_eq!(
        Client::connect(broker.addresses().wire.unwrap()).read_text("t", 0),
        ["m"]
    );
}

#[test]
fn clients_and_subscribers_of_a_stopped_broker_fail_and_what_was_acknowledged_is_kept() {
    let setup = Setup::new();
    let config = config(&setup);
    let start = || crate::support::wait_for("the store", || Broker::start(&config).ok());
    let broker = start();
    let client = broker.client().unwrap();
    client
        .create_topic("t", TopicOptions::new().partitions(1))
        .unwrap();
    let (sender, seen) = std::sync::mpsc::channel();
    let report = move |record: millrace::client::ConsumedRecord| _ = sender.send(record.partition);
    let subscriber = client
        .register_subscriber("t", Start::Latest, report)
        .unwrap();
    client
        .alter_topic("t", TopicOptions::new().partitions(2))
        .unwrap();
    let producer = client.producer(ProducerConfig::default()).unwrap();
    producer
        .send("t", Record::new("m").partition(1))
        .unwrap()
        .wait()
        .unwrap();
    assert_eq!(seen.recv(), Ok(1));

    assert!(broker.shutdown().is_complete());
    assert_eq!(
        client.list_topics().unwrap_err().to_string(),
        "the embedded broker has stopped"
    );
    eventually("the subscriber to end", || !subscriber.is_running());
    assert!(subscriber.stop().is_err());
    let broker = start();
    assert_eq!(
        broker
            .client()
            .unwrap()
            .browse("t", 1, 0, 9)
            .unwrap()
            .records
            .len(),
        1
    );
}
