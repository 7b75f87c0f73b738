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

mod api;
mod backup;
pub mod blocking;
mod cluster;
mod config;
mod connection;
mod consumer;
mod dial;
mod error;
mod fetcher;
mod filter;
mod find;
mod group;
mod half;
mod nodes;
mod pool;
mod producer;
mod queue;
mod record;
mod retry;
mod security;
mod streams;
mod subscriber;
mod subscription;
mod sync;
mod topics;
mod transaction;
mod users;

pub use api::AclFilter;
pub use api::client::Client;
pub use backup::Backup;
pub use bytes::Bytes;
pub use cluster::{Cluster, ClusterChange, ClusterNode, Lane, NodeListener};
pub use config::Config;
pub use consumer::{Consumer, ConsumerConfig, Start};
pub use error::{Error, SendError};
pub use filter::Filter;
pub use find::{FindOptions, Match, Matches};
pub use group::admin::{Group, GroupMember, GroupPartition};
pub use group::consumer::GroupConsumer;
pub use group::membership::GroupConfig;
pub use half::{Check, HalfConfig};
pub use millrace_model::Outcome;
pub use millrace_model::acl::{Acl, AclOperation, Effect, Hosts, ResourceType};
pub use millrace_model::compression::Codec;
pub use millrace_model::find::{HeldMatch, Standing};
pub use millrace_model::queue::{QueueCounts, QueueDescription, QueueStart, dead_letter};
pub use millrace_model::quota::{QuotaEntity, QuotaKey};
pub use millrace_model::timer::{HalfHandle, InvalidHandle, TimerHandle};
pub use millrace_wire::v2::extension::{
    HalfDescription as Half, QuotaDescription, TransactionDescription, TransactionPartition,
    UserDescription as User,
};
pub use millrace_wire::v2::{Acks, ErrorClass, TypedError};
pub use producer::config::ProducerConfig;
pub use producer::delivery::{Delivery, Receipt};
pub use producer::handle::Producer;
pub use queue::admin::QueueOptions;
pub use queue::pop::{Message, PopOptions};
pub use queue::settle::QueueReceipt;
pub use queue::worker::{Job, Worker, WorkerConfig};
pub use record::{ConsumedRecord, Record};
pub use security::{Credentials, Jwt, Tls, TlsOptions};
pub use streams::{Appended, Event, ReplayProof, Snapshot, StoredEvent, StreamPage};
pub use subscriber::Subscriber;
pub use subscription::Subscription;
pub use topics::{Page, Partition, PartitionOffsets, Setting, Topic, TopicOptions};
pub use transaction::producer::{Transaction, TransactionConfig, TransactionalProducer};
pub use users::UserOptions;
