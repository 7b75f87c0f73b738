//! The Rust client for Millrace.
//!
//! Its futures run on any executor, and [`blocking`] needs none.
//!
//! ```no_run
//! use millrace_client::{Client, Config, ConsumerConfig, ProducerConfig, Record, Start};
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let client = Client::connect(Config::new(["127.0.0.1:9000"])).await?;
//! let producer = client.producer(ProducerConfig::default())?;
//! let delivery = producer.send("orders", Record::new("paid").key("order-1")).await?;
//! println!("stored at {:?}", delivery.await?.offset);
//!
//! let mut consumer = client.consumer(ConsumerConfig::default());
//! consumer.assign_topic("orders", Start::Earliest).await?;
//! for record in consumer.fetch().await? {
//!     println!("{:?}", record.value);
//! }
//! # Ok(())
//! # }
//! ```

#![warn(missing_docs)]

mod admin;
mod backup;
pub mod blocking;
mod client;
mod cluster;
mod config;
mod connection;
mod consumer;
mod dial;
mod error;
mod failover;
mod fan_out;
mod feed;
mod filter;
mod find;
mod group;
mod held;
mod nodes;
mod producer;
mod queue;
mod record;
mod retry;
mod security;
mod streams;
mod subscription;
mod transaction;
mod users;

pub use admin::{Page, Partition, PartitionOffsets, Setting, Topic, TopicOptions};
pub use backup::Backup;
pub use bytes::Bytes;
pub use client::Client;
pub use cluster::{Cluster, ClusterChange, ClusterNode, Lane};
pub use config::Config;
pub use consumer::{Consumer, ConsumerConfig, Start};
pub use error::{Error, SendError};
pub use fan_out::Subscriber;
pub use filter::Filter;
pub use find::{FindOptions, Match, Matches};
pub use group::{Group, GroupConfig, GroupConsumer, GroupMember, GroupPartition};
pub use held::{Check, HalfConfig};
pub use millrace_wire::compression::Codec;
pub use millrace_wire::v2::extension::UserDescription as User;
pub use millrace_wire::v2::extension::{
    HalfDescription as Half, HalfHandle, InvalidHandle, TimerHandle,
};
pub use millrace_wire::v2::extension::{HeldMatch, Standing};
pub use millrace_wire::v2::extension::{QueueCounts, QueueDescription, dead_letter};
pub use millrace_wire::v2::extension::{TransactionDescription, TransactionPartition};
pub use millrace_wire::v2::{Acks, ErrorClass, Outcome, TypedError};
pub use producer::{Delivery, Producer, ProducerConfig, Receipt};
pub use queue::{Job, Message, PopOptions, QueueOptions, QueueReceipt, Worker, WorkerConfig};
pub use record::{ConsumedRecord, Record};
pub use security::{Credentials, Tls, TlsOptions};
pub use streams::{Appended, Event, ReplayProof, Snapshot, StoredEvent, StreamPage};
pub use subscription::Subscription;
pub use transaction::{Transaction, TransactionConfig, TransactionalProducer};
pub use users::UserOptions;
