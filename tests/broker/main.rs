//! The real `millrace` binary, driven from outside over real sockets.
//!
//! Every area is a module of this one test binary, so that it is linked once.

mod bench;
mod cli_records;
mod cli_topics;
mod cluster_clients;
mod cluster_commands;
mod cluster_failover;
mod cluster_forming;
mod cluster_kafka;
mod cluster_links;
mod cluster_partitions;
mod cluster_repair;
mod cluster_routes;
mod connections;
mod consume;
mod filters;
mod find;
mod fixture;
mod framing;
mod groups;
mod held;
mod host;
mod kafka_connections;
mod kafka_fetch;
mod kafka_groups;
mod kafka_produce;
mod kafka_topics;
mod library;
mod lifecycle;
mod log_tools;
mod publish;
mod queues;
mod recovery;
mod rust_client;
mod security;
mod space;
mod stages;
mod stock_clients;
mod streams;
pub mod support;
mod topics;
mod transactions;
mod tune;
