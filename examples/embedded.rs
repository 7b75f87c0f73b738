//! A broker inside a program, with no listeners: two subscribers see what three threads publish.
//!
//! `cargo run --example embedded`

use std::error::Error;
use std::sync::mpsc;
use std::thread;

use millrace::Broker;
use millrace::client::{ProducerConfig, Record, Start, TopicOptions};

fn main() -> Result<(), Box<dyn Error>> {
    run()?.iter().for_each(|line| println!("{line}"));
    Ok(())
}

/// Returns a line for each record that a subscriber got, then the shutdown report.
pub fn run() -> Result<Vec<String>, Box<dyn Error>> {
    // To keep the data, use Broker::start with a Config that names its directories.
    let broker = Broker::temporary_with("broker = { listen = 'off', kafka_listen = 'off' }")?;
    let client = broker.client()?;
    client.create_topic("orders", TopicOptions::new().partitions(2))?;

    let (sender, seen) = mpsc::channel();
    let mut subscribers = Vec::new();
    for name in ["billing", "shipping"] {
        let sender = sender.clone();
        subscribers.push(
            client.register_subscriber("orders", Start::Earliest, move |record| {
                let value = record.value.unwrap_or_default();
                _ = sender.send(format!("{name} saw {}", value.escape_ascii()));
            })?,
        );
    }
    drop(sender);

    let producer = client.producer(ProducerConfig::default())?;
    thread::scope(|scope| {
        let publish = |order| producer.send("orders", Record::new(order))?.wait();
        let threads = ["tea", "jam", "oats"].map(|order| scope.spawn(move || publish(order)));
        (threads.into_iter()).try_for_each(|it| it.join().expect("it does not panic").map(drop))
    })?;

    let mut lines = Vec::from_iter(seen.iter().take(6));
    for subscriber in subscribers {
        subscriber.stop()?;
    }
    lines.push(broker.shutdown().to_string());
    Ok(lines)
}
