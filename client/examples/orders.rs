//! Writes a few records and reads them back, on tokio.
//!
//! `cargo run -p millrace-client --example orders -- 127.0.0.1:9000`

use std::error::Error;

use millrace_client::{
    Client, Config, ConsumerConfig, ProducerConfig, Record, Start, TopicOptions,
};

type Failure = Box<dyn Error + Send + Sync>;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Failure> {
    let server = std::env::args().nth(1).unwrap_or("127.0.0.1:9000".into());
    for line in run(&server).await? {
        println!("{line}");
    }
    Ok(())
}

/// Returns one line for each record read.
pub async fn run(server: &str) -> Result<Vec<String>, Failure> {
    let client = Client::connect(Config::new([server])).await?;
    match client
        .create_topic("orders", TopicOptions::new().partitions(4))
        .await
    {
        Err(error) if error.code() != Some("topic_already_exists") => return Err(error.into()),
        _ => {}
    }

    let mut consumer = client.consumer(ConsumerConfig::default());
    consumer.assign_topic("orders", Start::Latest).await?;
    let reader = tokio::spawn(async move {
        let mut lines = Vec::new();
        while lines.len() < 3 {
            for record in consumer.fetch().await? {
                let value = record.value.unwrap_or_default();
                lines.push(format!("{} {}", record.offset, value.escape_ascii()));
            }
        }
        Ok(lines)
    });

    let producer = client.producer(ProducerConfig::default())?;
    let writer = tokio::spawn(async move {
        for step in ["placed", "paid", "shipped"] {
            // One key, so one partition, so this order.
            producer
                .send("orders", Record::new(step).key("order-123"))
                .await?;
        }
        producer.flush().await
    });
    writer.await??;
    reader.await?
}
