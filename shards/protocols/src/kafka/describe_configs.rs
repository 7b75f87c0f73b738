//! DescribeConfigs. The configs of all topics can take a hundred megabytes, so a large reply is only
//! measured at first, and is encoded again as its client reads it.

use std::cell::Cell;
use std::collections::{BTreeSet, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_configs_response::{
    DescribeConfigsResourceResult, DescribeConfigsResult, DescribeConfigsSynonym,
};
use kafka_protocol::messages::{DescribeConfigsRequest, DescribeConfigsResponse};
use kafka_protocol::protocol::Encodable;
use millrace_broker::api::{
    Caller, Describe, DescribeBroker, DescribeConfigs, DescribeTopicConfigs, TopicHandle,
};
use millrace_runtime::{Permit, pace};
use millrace_state::kafka_configs::{Config, Type};
use millrace_state::topics::PARTITIONS_DEFAULT;

use super::call::Call;
use super::configs::{TOPIC, source};
use super::errors::{Code, Refusal};
use super::listing::{Listing, Unwritten};
use super::text::text;
use crate::connection::{AfterReply, Reply};

/// Of a reply, what is encoded before any is sent, and then what is encoded at a time.
const FIRST_BYTES: usize = 1 << 20;
const PART_BYTES: usize = 128 << 10;
/// The encoded configs of a topic, roughly.
const RESOURCE_BYTES: usize = 2 << 10;
/// How long a reply may wait for its client in all, while other requests wait for its memory.
const PATIENCE: Duration = Duration::from_secs(10);
const PATIENCE_POLL: Duration = Duration::from_secs(1);

const BROKER: i8 = 4;

/// What has the configs. It gives the same ones each time.
enum Source {
    Topic(TopicHandle<Describe>),
    Fixed(Rc<[Config]>),
}

struct Resource {
    asked: DescribeConfigsResource,
    source: Result<Source, Refusal>,
}

pub(super) async fn describe(call: Call, request: DescribeConfigsRequest) -> Reply {
    let (caller, with_synonyms) = (&call.session.caller, request.include_synonyms);
    caller
        .reserve((request.resources.len() * RESOURCE_BYTES).min(FIRST_BYTES))
        .await;
    let (mut results, mut of_broker) = (Listing::new(&call), None);
    let (mut rest, mut unwritten) = (VecDeque::new(), Unwritten::default());
    for asked in request.resources {
        let source = find(&call, &asked, &mut of_broker)
            .await
            .map_err(|it| call.failed(it));
        let resource = Resource { asked, source };
        let result = resource.describe(&call, with_synonyms).await;
        if results.chunks.bytes() < FIRST_BYTES {
            results.push_leaf(result).await;
        } else {
            unwritten.elements += 1;
            unwritten.bytes += result.compute_size(call.version).unwrap_or(0);
            rest.push_back(resource);
        }
        pace().await;
    }
    let shell = DescribeConfigsResponse::default();
    if rest.is_empty() {
        return results.reply(shell, |it| &mut it.results);
    }
    let (start, end) = results.start_reply(shell, |it| &mut it.results, unwritten);
    if matches!(start.then, AfterReply::Close) {
        return start;
    }
    let rest = Rest {
        resources: rest,
        with_synonyms,
        bytes: unwritten.bytes,
        end,
        _permit: caller.take_memory(),
    };
    start.then(Parking::watched(caller).park(rest, call))
}

/// The part of a reply that is not encoded yet.
struct Rest {
    resources: VecDeque<Resource>,
    with_synonyms: bool,
    /// What the frame's length has promised for `resources`.
    bytes: usize,
    end: Vec<u8>,
    _permit: Option<Permit>,
}

/// Where a [`Rest`] waits for its client to take the last part.
#[derive(Default)]
struct Parking {
    rest: Cell<Option<Rest>>,
    since: Cell<Duration>,
    /// Before that, in all.
    waited: Cell<Duration>,
}

impl Parking {
    /// It is emptied if the client takes too long, and others need the memory.
    fn watched(caller: &Caller) -> Rc<Self> {
        let parking = Rc::new(Self::default());
        let (watched, own) = (Rc::downgrade(&parking), caller.clone());
        caller.host().spawn(Box::pin(async move {
            loop {
                own.host().sleep(PATIENCE_POLL).await;
                let Some(parking) = watched.upgrade() else {
                    return;
                };
                if parking.waited_by(own.host().now()) > PATIENCE && own.is_memory_contended() {
                    parking.rest.take();
                }
            }
        }));
        parking
    }

    fn waited_by(&self, now: Duration) -> Duration {
        self.waited.get() + now.saturating_sub(self.since.get())
    }

    fn park(self: Rc<Self>, rest: Rest, call: Call) -> AfterReply {
        self.rest.set(Some(rest));
        self.since.set(call.session.caller.host().now());
        AfterReply::More(Box::pin(async move {
            self.waited
                .set(self.waited_by(call.session.caller.host().now()));
            match self.rest.take() {
                Some(rest) => rest.next_part(self, call).await,
                None => call.close("its client reads a large reply too slowly"),
            }
        }))
    }
}

impl Rest {
    async fn next_part(mut self, parking: Rc<Parking>, call: Call) -> Reply {
        let mut out = Vec::with_capacity(PART_BYTES + 4 * RESOURCE_BYTES);
        while out.len() < PART_BYTES
            && let Some(resource) = self.resources.pop_front()
        {
            let result = resource.describe(&call, self.with_synonyms).await;
            if let Err(error) = result.encode(&mut out, call.version) {
                return call.close_unencodable(error);
            }
            pace().await;
        }
        match (self.bytes.checked_sub(out.len()), self.resources.is_empty()) {
            (Some(0), true) => {
                out.append(&mut self.end);
                out.into()
            }
            (Some(bytes), false) => {
                Reply::from(out).then(parking.park(Self { bytes, ..self }, call))
            }
            _ => call.close("its client lost a right during a large reply"),
        }
    }
}

/// `of_broker` keeps this broker's configs, once they have been asked for.
async fn find(
    call: &Call,
    asked: &DescribeConfigsResource,
    of_broker: &mut Option<Rc<[Config]>>,
) -> Result<Source, Refusal> {
    let name = asked.resource_name.as_str();
    match asked.resource_type {
        TOPIC => Ok(Source::Topic(
            call.topic::<DescribeConfigs>(name)?.to_describe(),
        )),
        // The defaults that were set for the whole cluster while it ran.
        BROKER if name.is_empty() => Ok(Source::Fixed(Rc::default())),
        BROKER if name == call.brokers().own().0.to_string() => {
            let configs = match of_broker.take() {
                Some(configs) => configs,
                None => broker_configs(call).await?.into(),
            };
            Ok(Source::Fixed(of_broker.insert(configs).clone()))
        }
        _ => {
            let reason = "only topics and the broker that is asked have configs";
            Err(Refusal::new(Code::InvalidRequest, reason))
        }
    }
}

impl Resource {
    async fn describe(&self, call: &Call, with_synonyms: bool) -> DescribeConfigsResult {
        let mut result = DescribeConfigsResult::default()
            .with_resource_type(self.asked.resource_type)
            .with_resource_name(self.asked.resource_name.clone())
            .with_error_message(None);
        let found = match &self.source {
            Ok(Source::Topic(topic)) => call
                .send(DescribeTopicConfigs { topic })
                .await
                .map_err(Refusal::from),
            Ok(Source::Fixed(configs)) => Ok(configs.to_vec()),
            Err(refusal) => Err(refusal.clone()),
        };
        let entry = |config: Config| {
            let (source, value) = (source(&config), Some(text(config.value)));
            let synonym = with_synonyms.then(|| {
                DescribeConfigsSynonym::default()
                    .with_name(config.name.into())
                    .with_value(value.clone())
                    .with_source(source)
            });
            DescribeConfigsResourceResult::default()
                .with_name(config.name.into())
                .with_value(value)
                .with_read_only(self.asked.resource_type != TOPIC)
                .with_is_default(call.version == 0 && !config.is_given)
                .with_config_source(source)
                .with_synonyms(synonym.into_iter().collect())
                .with_config_type(config.kind as i8)
                .with_documentation(None)
        };
        match found {
            Ok(configs) => {
                result.configs = self
                    .only_asked(configs)
                    .await
                    .into_iter()
                    .map(entry)
                    .collect()
            }
            Err(refusal) => (result.error_code, result.error_message) = refusal.into_parts(),
        }
        result
    }

    async fn only_asked(&self, mut configs: Vec<Config>) -> Vec<Config> {
        let keys = self.asked.configuration_keys.as_deref().unwrap_or_default();
        let mut asked = BTreeSet::new();
        for key in keys {
            asked.extend(
                configs
                    .iter()
                    .map(|it| it.name)
                    .find(|name| key.as_str() == *name),
            );
            pace().await;
        }
        configs.retain(|config| keys.is_empty() || asked.contains(config.name));
        configs
    }
}

/// The broker configs that clients and tools look for.
#[rustfmt::skip]
async fn broker_configs(call: &Call) -> Result<Vec<Config>, Refusal> {
    let (broker, routes) = (call.send(DescribeBroker).await?, call.session.caller.routes());
    let node = routes.own();
    let retention_ms = broker.retention_default.map_or(-1, |retention| retention.as_millis() as i64);
    let configs = [
        ("auto.create.topics.enable", Type::Boolean, broker.auto_creates_topics.to_string()),
        ("broker.id", Type::Int, node.0.to_string()),
        ("compression.type", Type::String, "producer".into()),
        ("connections.max.idle.ms", Type::Long, broker.idle_timeout.as_millis().to_string()),
        ("default.replication.factor", Type::Int, routes.copies().to_string()),
        ("delete.topic.enable", Type::Boolean, "true".into()),
        ("log.cleanup.policy", Type::List, "delete".into()),
        ("log.message.timestamp.type", Type::String, "CreateTime".into()),
        ("log.retention.bytes", Type::Long, "-1".into()),
        ("log.retention.ms", Type::Long, retention_ms.to_string()),
        ("message.max.bytes", Type::Int, broker.batch_bytes_max.to_string()),
        ("node.id", Type::Int, node.0.to_string()),
        ("num.partitions", Type::Int, PARTITIONS_DEFAULT.to_string()),
        ("producer.id.expiration.ms", Type::Long, broker.producer_expiry.as_millis().to_string()),
        ("transaction.max.timeout.ms", Type::Int, broker.transaction_timeout_max.as_millis().to_string()),
    ];
    Ok(configs.map(|(name, kind, value)| Config { name, value, kind, is_given: false }).into())
}
