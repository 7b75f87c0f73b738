//! The ways in: each protocol, on each kind of broker.

use std::net::TcpStream;
use std::os::fd::OwnedFd;

use millrace_client::{ClusterChange, Credentials, TopicOptions, blocking};
use millrace_wire::v2::Command;

use super::callers::{self, ROOT, closed};
use crate::rocketmq::signing::secret_of;
use crate::security::{self, log_in, token_of, with_users};
use crate::support::frame::Codec;
use crate::support::payload::request_line;
use crate::support::{Broker, Client, Cluster, Setup, eventually, http_get, metric_sum};

/// Has two partitions, and no policy.
pub const OPEN: &str = "t";
/// Closed to the outsider, as is [`LOCKED`].
pub const SECRET: &str = "t-secret";
/// In the table of permissions, the requests that obey a topic's policy name it, and no others do.
pub const LOCKED: &str = "locked";

pub const RECORD_BYTES_MAX: usize = 64 << 10;
pub const DEAD_LETTER_TOPICS_KEY: &str = "broker.max_dead_letter_topics_per_user";
/// The node of the cluster that is drained.
const DRAINED: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Wire,
    Kafka,
    RocketMq,
    RocketMqGrpc,
}

impl Protocol {
    pub const ALL: [Self; 4] = [Self::Wire, Self::Kafka, Self::RocketMq, Self::RocketMqGrpc];

    /// The type that implements `Adapter`, or for HTTP/2 `Service`.
    pub fn adapter(self) -> &'static str {
        match self {
            Self::Wire => "WireAdapter",
            Self::Kafka => "KafkaAdapter",
            Self::RocketMq => "Remoting",
            Self::RocketMqGrpc => "GrpcService",
        }
    }
}

/// A broker with the users of [`callers`] and the topics above.
#[allow(clippy::large_enum_variant, reason = "a test has one")]
pub enum Deployment {
    Single(Broker),
    /// Has no listener for clients.
    Embedded {
        broker: millrace::Broker,
        _files: Setup,
    },
    /// Clients come to a node that leads no lane, and so forwards or redirects everything.
    Cluster(Cluster),
}

fn configure(setup: Setup) -> Setup {
    with_users(setup, &[(ROOT, "*")])
        .set("broker.max_record_size", format!("{RECORD_BYTES_MAX}B"))
        .set("broker.group_session_timeout", "100s")
        .set(DEAD_LETTER_TOPICS_KEY, 2)
}

fn with_rocketmq(setup: Setup) -> Setup {
    std::fs::write(setup.dir().join("root.secret"), secret_of(ROOT)).unwrap();
    let root = "[{ name = 'root', token_file = 'root.token', signing_secret_file = 'root.secret', \
        permissions = ['*'] }]";
    setup.with_rocketmq().set_toml("security.users", root)
}

impl Deployment {
    pub fn single() -> Self {
        Self::Single(with_rocketmq(configure(Setup::new())).start()).populated()
    }

    pub fn embedded() -> Self {
        let setup = configure(Setup::new())
            .set("broker.listen", "off")
            .set("broker.kafka_listen", "off");
        let broker = millrace::Broker::start(&crate::library::config(&setup)).unwrap();
        Self::Embedded {
            broker,
            _files: setup,
        }
        .populated()
    }

    pub fn cluster() -> Self {
        Self::cluster_with(with_rocketmq)
    }

    /// It has no listeners for RocketMQ.
    pub fn cluster_with(adjust: impl Fn(Setup) -> Setup) -> Self {
        let cluster = Cluster::start_with(DRAINED, |_, setup| adjust(configure(setup)));
        let root = security::connect(cluster.any(), ROOT);
        root.change_cluster(ClusterChange::Drain(DRAINED)).unwrap();
        let has_nothing_pending = |id: &u32| {
            let mut root = log_in(cluster.node(*id).client(), ROOT);
            let status = root.ok(Command::CLUSTER_STATUS.0, "").line;
            status.contains("draining") && status.contains(r#""pending":[]"#)
        };
        eventually("the drain", || {
            let led = metric_sum(&cluster.node(DRAINED).metrics(), "millrace_lane_leading");
            led.unwrap_or(0.0) == 0.0 && cluster.ids().iter().all(has_nothing_pending)
        });
        Self::Cluster(cluster).populated()
    }

    fn populated(self) -> Self {
        let root = self.client(Some(ROOT)).unwrap();
        callers::add_users(&root);
        if self.protocols().contains(&Protocol::RocketMq) {
            callers::add_signing_secrets(&root);
        }
        let open = TopicOptions::new().partitions(2);
        for (topic, options) in [(OPEN, open), (SECRET, closed()), (LOCKED, closed())] {
            root.create_topic(topic, options).unwrap();
        }
        self.wait_for_topic(LOCKED);
        self
    }

    pub fn protocols(&self) -> &'static [Protocol] {
        match self {
            Self::Embedded { .. } => &[Protocol::Wire],
            _ if self.nodes()[0].listener("rocketmq").is_none() => {
                &[Protocol::Wire, Protocol::Kafka]
            }
            Self::Single(_) | Self::Cluster(_) => &Protocol::ALL,
        }
    }

    /// Its processes, beginning with the one that clients come to.
    pub fn nodes(&self) -> Vec<&Broker> {
        match self {
            Self::Single(broker) => vec![broker],
            Self::Embedded { .. } => Vec::new(),
            Self::Cluster(cluster) => (1..=DRAINED).rev().map(|id| cluster.node(id)).collect(),
        }
    }

    /// How many nodes [`Deployment::open`] can reach.
    pub fn size(&self) -> usize {
        self.nodes().len().max(1)
    }

    /// A Wire v2 connection to one of the nodes.
    pub fn open(&self, node: usize, user: Option<&str>) -> Client {
        let client = match self {
            Self::Embedded { broker, .. } => {
                let socket = TcpStream::from(OwnedFd::from(broker.connect().unwrap()));
                Client::over(socket, Codec::None).unwrap()
            }
            Self::Single(_) | Self::Cluster(_) => self.nodes()[node].client(),
        };
        user.into_iter().fold(client, log_in)
    }

    /// The Rust client.
    pub fn client(&self, user: Option<&str>) -> Result<blocking::Client, millrace_client::Error> {
        blocking::Client::connect(match self {
            Self::Embedded { broker, .. } => {
                let mut config = broker.client_config();
                config.credentials = user.map(|user| Credentials::new(user, token_of(user)));
                config
            }
            Self::Single(_) | Self::Cluster(_) => security::config(self.nodes()[0], user),
        })
    }

    /// Waits until every node knows `topic`, and so every change to the catalog before it.
    pub fn wait_for_topic(&self, topic: &str) {
        for node in 0..self.size() {
            let mut root = self.open(node, Some(ROOT));
            eventually("the topic to be known", || {
                let line = request_line(&format!("topic={topic}"));
                root.call(Command::LOCATE_TOPIC.0, line).is_ok()
            });
        }
    }

    /// The sum over all nodes.
    pub fn metric(&self, selector: &str) -> f64 {
        let scrapes = match self {
            Self::Embedded { broker, .. } => {
                vec![http_get(broker.addresses().metrics.unwrap(), "/metrics").1]
            }
            Self::Single(_) | Self::Cluster(_) => {
                self.nodes().into_iter().map(Broker::metrics).collect()
            }
        };
        let sums = scrapes.iter().filter_map(|it| metric_sum(it, selector));
        sums.sum()
    }
}
