//! The table of configuration keys, and what to say about a name that is not in it.

use std::time::Duration;

use millrace_shards::{PROTOCOL_MAX, PROTOCOL_MIN};
use toml::de::DeValue;
use tracing::level_filters::LevelFilter;

use super::settings::{Config, LogFormat};
use super::values::{self, Parsed};
use super::{cluster, listeners, logins, security};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;
const MILLISECOND: Duration = Duration::from_millis(1);
const SECOND: Duration = Duration::from_secs(1);
/// Long enough to mean "never", short enough to add to any instant.
const CENTURY: Duration = Duration::from_secs(36_525 * 24 * 3600);
/// Kafka's protocol counts it in 31 bits of milliseconds.
const TRANSACTION_TIMEOUT_MAX: Duration = Duration::from_secs(24 * 24 * 3600);

pub(crate) struct Key {
    pub name: &'static str,
    pub set: fn(&mut Config, &DeValue) -> Parsed<()>,
}

macro_rules! keys {
    (|$value:ident| $($name:literal => $($field:ident).+ = $parsed:expr;)*) => {
        &[$(Key {
            name: $name,
            set: |config, $value| {
                config.$($field).+ = $parsed;
                Ok(())
            },
        }),*]
    };
}

pub(crate) const KEYS: &[Key] = keys! { |v|
    "broker.listen" => listen = values::unless("off", v, values::address)?;
    "broker.advertise" => advertise = Some(values::advertised(v)?);
    "broker.tls" => tls = Some(values::boolean(v)?);
    "broker.kafka_listen" => kafka_listen = values::unless("off", v, values::address)?;
    "broker.kafka_advertise" => kafka_advertise = Some(values::advertised(v)?);
    "broker.kafka_tls" => kafka_tls = Some(values::boolean(v)?);
    "broker.kafka_auto_create_topics" => options.kafka_auto_create_topics = values::boolean(v)?;
    "broker.rocketmq_auto_create_topics" => options.rocketmq_auto_create_topics = values::boolean(v)?;
    "broker.rocketmq_listen" => rocketmq.listen = values::unless("off", v, values::address)?;
    "broker.rocketmq_advertise" => rocketmq.advertise = Some(values::advertised(v)?);
    "broker.rocketmq_tls" => rocketmq.tls = Some(listeners::tls_mode(v)?);
    "broker.rocketmq_grpc_listen" => rocketmq_grpc.listen = values::unless("off", v, values::address)?;
    "broker.rocketmq_grpc_advertise" => rocketmq_grpc.advertise = Some(values::advertised(v)?);
    "broker.rocketmq_grpc_tls" => rocketmq_grpc.tls = Some(listeners::tls_mode(v)?);
    "broker.metadata_dir" => metadata_dir = values::path(v)?;
    "broker.memory" => memory_bytes = Some(values::size(v, 0..=u64::MAX)?);
    "broker.shutdown_deadline" =>
        shutdown_deadline = values::duration(v, Duration::from_nanos(1)..=CENTURY)?;
    "broker.max_connections" => options.connections_max = values::integer(v, 1..=10_000_000)?;
    "broker.max_connections_per_address" =>
        options.address_connections_max = values::integer(v, 1..=10_000_000)?;
    "broker.max_topics" => options.topics_max = values::integer(v, 1..=10_000_000)?;
    "broker.max_groups" => options.groups_max = values::integer(v, 1..=10_000_000)?;
    "broker.max_producers" => options.producers_max = values::integer(v, 1..=131_072)?;
    "broker.max_transactions" => options.transactions_max = values::integer(v, 1..=16_384)?;
    "broker.max_transaction_timeout" =>
        options.transaction_timeout_max = values::duration(v, MILLISECOND..=TRANSACTION_TIMEOUT_MAX)?;
    "broker.max_partitions" => options.partitions_max = values::integer(v, 1..=10_000_000)?;
    "broker.max_queue_leases" => options.queue_leases_max = values::integer(v, 1..=100_000_000)?;
    "broker.max_queue_waiters" => options.queue_waiters_max = values::integer(v, 1..=10_000_000)?;
    "broker.max_dead_letter_topics_per_user" => options.user_dead_letter_topics_max = values::integer(v, 0..=10_000_000)?;
    "broker.reserve_percent" => options.reserve_percent = values::integer(v, 0..=100)?;
    "broker.max_record_size" =>
        record_bytes_max = Some(values::size(v, KIB..=16 * MIB)? as usize);
    "broker.max_frame_size" =>
        options.frame_bytes_max = values::size(v, 64 * KIB..=100 * MIB)? as usize;
    "broker.max_decompressed_size" =>
        options.decompressed_bytes_max = Some(values::size(v, 64 * KIB..=64 * MIB)? as usize);
    "broker.handshake_timeout" => options.handshake_timeout = period(v)?;
    "broker.idle_timeout" => options.idle_timeout = period(v)?;
    "broker.request_timeout" => options.request_timeout = period(v)?;
    "broker.producer_expiry" => options.producer_expiry = period(v)?;
    "broker.group_session_timeout" => options.group_session_timeout = period(v)?;
    "runtime.cores" => cores = Some(values::cores(v)?);
    "runtime.spin" => options.spin = values::spin(v)?;
    "store.data_dir" => data_dir = values::path(v)?;
    "store.segment_size" => options.segment_bytes = values::blocks(v, MIB..=GIB)?;
    "store.max_size" =>
        options.store_bytes_max = values::unless("none", v, |v| values::size(v, 0..=u64::MAX))?;
    "store.retention" => options.retention_default = values::unless("none", v, period)?;
    "store.lanes" => options.lanes_min = values::integer(v, 1..=1024)?;
    "store.flushes_in_flight" => options.flushes_in_flight = values::integer(v, 1..=16)?;
    "store.max_flush_size" =>
        flush_bytes_max = Some(values::blocks(v, 4 * KIB..=64 * MIB)? as usize);
    "cluster.node_id" => cluster.node_id = Some(cluster::node_id(v)?);
    "cluster.listen" => cluster.listen = Some(values::address(v)?);
    "cluster.advertise" => cluster.advertise = Some(values::advertised(v)?);
    "cluster.peers" => cluster.peers = cluster::peers(v)?;
    "cluster.join" => cluster.join = cluster::join(v)?;
    "cluster.token_file" => cluster.token_file = Some(values::path(v)?);
    "cluster.tls_cert" => cluster.tls_cert = Some(values::path(v)?);
    "cluster.tls_key" => cluster.tls_key = Some(values::path(v)?);
    "cluster.tls_ca" => cluster.tls_ca = Some(values::path(v)?);
    "cluster.replication_factor" => cluster.replication_factor = Some(values::integer(v, 1..=5)?);
    "cluster.catch_up_size" => cluster.catch_up_bytes = values::size(v, MIB..=1 << 50)?;
    "cluster.max_protocol" => cluster.protocol_max = values::integer(v, PROTOCOL_MIN..=PROTOCOL_MAX)?;
    "security.tls_cert" => security.tls_cert = Some(values::path(v)?);
    "security.tls_key" => security.tls_key = Some(values::path(v)?);
    "security.tls_client_ca" => security.tls_client_ca = Some(values::path(v)?);
    "security.tls_client_auth" =>
        security.is_client_certificate_optional = Some(values::choice(v, listeners::CLIENT_AUTH)?);
    "security.tls_client_name" =>
        security.logins.client_name = Some(values::choice(v, logins::CLIENT_NAMES)?);
    "security.oauth_issuer" => security.logins.issuer = Some(logins::text(v)?);
    "security.oauth_audience" => security.logins.audience = Some(logins::text(v)?);
    "security.oauth_user_claim" => security.logins.user_claim = Some(logins::text(v)?);
    "security.oauth_jwks_url" => security.logins.jwks_url = Some(logins::text(v)?);
    "security.oauth_jwks_ca" => security.logins.jwks_ca = Some(values::path(v)?);
    "security.oauth_jwks_file" => security.logins.jwks_file = Some(values::path(v)?);
    "security.oauth_jwks_refresh" =>
        security.logins.jwks_refresh = Some(values::duration(v, SECOND..=CENTURY)?);
    "security.max_login_time" =>
        security.logins.lifetime_max = values::unless("none", v, |v| values::duration(v, SECOND..=CENTURY))?;
    "security.users" => security.users = security::users(v)?;
    "logging.level" => log_level = values::choice(v, LEVELS)?;
    "logging.format" => log_format = values::choice(v, FORMATS)?;
    "logging.audit" => options.has_audit_log = values::boolean(v)?;
    "observability.write_stages" => options.times_writes = values::boolean(v)?;
    "observability.slow_write" => options.slow_write = values::unless("off", v, period)?;
    "observability.max_topics" => options.topic_series_max = values::integer(v, 0..=100_000)?;
    "observability.health_listen" => health_listen = values::unless("off", v, values::address)?;
    "observability.metrics_listen" => metrics_listen = values::unless("off", v, values::address)?;
    "observability.metrics_tls" => has_metrics_tls = values::boolean(v)?;
};

pub(crate) const LEVELS: &[(&str, LevelFilter)] = &[
    ("off", LevelFilter::OFF),
    ("error", LevelFilter::ERROR),
    ("warn", LevelFilter::WARN),
    ("info", LevelFilter::INFO),
    ("debug", LevelFilter::DEBUG),
    ("trace", LevelFilter::TRACE),
];
const FORMATS: &[(&str, LogFormat)] = &[("text", LogFormat::Text), ("json", LogFormat::Json)];

fn period(value: &DeValue) -> Parsed<Duration> {
    values::duration(value, MILLISECOND..=CENTURY)
}

pub(super) fn find(name: &str) -> Option<&'static Key> {
    KEYS.iter().find(|key| key.name == name)
}

pub(super) fn is_section(name: &str) -> bool {
    KEYS.iter().any(|key| split(key.name).0 == name)
}

/// Why `name` was not found, with the nearest name that would have been.
pub(super) fn explain_unknown(name: &str, is_table: bool) -> String {
    if is_section(name) {
        return format!("is a section; write it once, as [{name}]");
    }
    // Bounds the cost of the comparisons below.
    let name = name.chars().take(100).collect::<String>().to_lowercase();
    let (section, leaf) = split(&name);
    if name == "listener" || leaf == listeners::KEY {
        return "unknown key; each further listener is a table of its own, under [[listeners]]"
            .into();
    }
    let similarity = strsim::jaro_winkler;
    let nearest = |score: &dyn Fn(&str, &str) -> f64| {
        let scored = KEYS.iter().map(|key| {
            let (section, leaf) = split(key.name);
            (score(section, leaf), key.name)
        });
        scored
            .max_by(|a, b| a.0.total_cmp(&b.0))
            .unwrap_or_default()
            .1
    };
    if is_table && section.is_empty() {
        let (nearest, _) = split(nearest(&|section, _| similarity(section, &name)));
        return format!("unknown section; the nearest is [{nearest}]");
    }
    // The section only breaks near ties: a right name is often under the wrong one.
    let nearest = nearest(&|s, l| similarity(l, leaf) + if s == section { 0.02 } else { 0.0 });
    format!("unknown key; the nearest is {nearest}")
}

pub(crate) fn split(name: &str) -> (&str, &str) {
    name.split_once('.').unwrap_or(("", name))
}
