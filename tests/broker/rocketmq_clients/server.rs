//! The broker under a scenario: Millrace, or Apache RocketMQ to compare with.

use std::net::SocketAddr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU16, Ordering};

use millrace_client::{TopicOptions, blocking};
use serde_json::{Value, json};

use super::Rig;
use super::driver::Home;
use crate::rocketmq::client::{Command, Remoting, field};
use crate::rocketmq::signing::Keys;
use crate::security;
use crate::stock_clients::driver::{Driver, Library};
use crate::support::{Authority, Broker, Cluster, Setup, eventually, millrace, run};

pub const ACCESS_KEY: &str = "shopkeeper";
pub const SECRET_KEY: &str = "a-secret-that-only-tests-use";

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    Open,
    /// Requests must be signed. Millrace also demands TLS, which RocketMQ merely offers.
    Signed,
    /// Millrace's clients sign as a user with no more grants than the manual gives, on names that
    /// begin with `shop-`. With `MILLRACE_TEAM=1` it has three nodes.
    Team,
}

pub struct Server {
    pub name_server: SocketAddr,
    pub grpc: SocketAddr,
    broker: SocketAddr,
    access: Access,
    /// Empty only during a restart.
    process: Mutex<Option<Process>>,
}

enum Process {
    Millrace(Broker),
    Cluster(Cluster),
    RocketMq(RocketMq),
}

struct RocketMq {
    running: Driver,
    library: Library,
    arguments: Vec<String>,
    _home: Home,
}

impl RocketMq {
    fn boot(library: &Library, arguments: &[String]) -> Driver {
        let mut running = library.start(&Vec::from_iter(arguments.iter().map(|it| &**it)), &[]);
        eventually("RocketMQ to start", || {
            running.new_lines().iter().any(|it| it == "ready")
        });
        running
    }
}

fn with_administrator(setup: Setup) -> Setup {
    std::fs::write(setup.dir().join("token"), security::token_of(ACCESS_KEY)).unwrap();
    std::fs::write(setup.dir().join("secret"), SECRET_KEY).unwrap();
    let files = "token_file = 'token', signing_secret_file = 'secret'";
    let users = format!("[{{ name = '{ACCESS_KEY}', {files}, permissions = ['*'] }}]");
    setup.set_toml("security.users", &users)
}

impl Server {
    pub fn start(rig: &Rig, access: Access) -> Self {
        match &rig.rocketmq {
            Some(library) if access == Access::Team => Self::rocketmq(library, Access::Open),
            Some(library) => Self::rocketmq(library, access),
            None if access == Access::Team => Self::cluster(),
            None => Self::millrace(access),
        }
    }

    fn millrace(access: Access) -> Self {
        let mut setup = Setup::new().with_rocketmq();
        if access == Access::Signed {
            setup = Authority::new("tests").secure(with_administrator(setup));
            setup = setup.set("broker.tls", false);
        }
        let broker = setup.start();
        Self {
            name_server: broker.rocketmq_address(),
            grpc: broker.rocketmq_grpc_address(),
            broker: broker.rocketmq_address(),
            access,
            process: Mutex::new(Some(Process::Millrace(broker))),
        }
    }

    fn cluster() -> Self {
        // A node that gets too little of a busy machine refuses requests, which most scenarios
        // do not expect.
        let nodes = std::env::var_os("MILLRACE_TEAM").map_or(1, |_| 3);
        let cluster = Cluster::start_with(nodes, |_, it| with_administrator(it.with_rocketmq()));
        cluster.wait_balanced();
        let node = cluster.any();
        for command in [
            "user add shop --no-token",
            "user secret shop",
            "acl add --user shop --topic shop- --prefix --allow read,write,create",
            "acl add --user shop --group shop- --prefix --allow read",
            "acl add --user shop --transactional-id shop- --prefix --allow write",
            "acl add --user shop --topic .DLQ.shop- --prefix --allow read",
            "acl add --user shop --topic DefaultCluster_REPLY_TOPIC --allow write",
        ] {
            let mut command = millrace(&Vec::from_iter(command.split(' ')));
            command.env("MILLRACE_SERVER", node.address().to_string());
            command.env("MILLRACE_USER", ACCESS_KEY);
            command.env("MILLRACE_TOKEN", security::token_of(ACCESS_KEY));
            run(command, SECRET_KEY.as_bytes()).success();
        }
        Self {
            name_server: node.rocketmq_address(),
            grpc: node.rocketmq_grpc_address(),
            broker: node.rocketmq_address(),
            access: Access::Team,
            process: Mutex::new(Some(Process::Cluster(cluster))),
        }
    }

    fn rocketmq(library: &Library, access: Access) -> Self {
        // Below the range from which the kernel picks.
        static PORTS: AtomicU16 = AtomicU16::new(20_000);
        let (port, home) = (PORTS.fetch_add(10, Ordering::Relaxed), Home::new());
        let mut arguments = vec![home.path().to_owned(), port.to_string()];
        if access == Access::Signed {
            arguments.extend([ACCESS_KEY.to_owned(), SECRET_KEY.to_owned()]);
        }
        let process = Process::RocketMq(RocketMq {
            running: RocketMq::boot(library, &arguments),
            library: library.clone(),
            arguments,
            _home: home,
        });
        let at = |step| SocketAddr::from(([127, 0, 0, 1], port + step));
        let server = Self {
            name_server: at(0),
            grpc: at(2),
            broker: at(3),
            access,
            process: Mutex::new(Some(process)),
        };
        server.wait_for_route("TBW102");
        server
    }

    /// The keys with which a client signs as `user`, if there is a team.
    pub fn login(&self, user: &str) -> String {
        match self.access {
            Access::Team => format!("access_key={user}, secret_key={SECRET_KEY}"),
            Access::Open | Access::Signed => String::new(),
        }
    }

    /// SIGKILL, and a new start on the same ports.
    pub fn crash(&self) {
        let mut process = self.process.lock().unwrap();
        *process = Some(match process.take().unwrap() {
            Process::Millrace(broker) => Process::Millrace(broker.kill().start()),
            Process::Cluster(_) => unreachable!("other scenarios share it"),
            Process::RocketMq(mut it) => {
                it.running.kill();
                it.running = RocketMq::boot(&it.library, &it.arguments);
                Process::RocketMq(it)
            }
        });
    }

    /// `None` if the server is RocketMQ.
    pub fn with_millrace<T>(&self, work: impl FnOnce(&Broker) -> T) -> Option<T> {
        match self.process.lock().unwrap().as_ref().unwrap() {
            Process::Millrace(broker) => Some(work(broker)),
            Process::Cluster(cluster) => Some(work(cluster.any())),
            Process::RocketMq(_) => None,
        }
    }

    /// RocketMQ's proxy lets a topic take only one `kind` of message.
    pub fn create_topic(&self, topic: &str, queues: u32, kind: &str) {
        let user = (self.access != Access::Open).then_some(ACCESS_KEY);
        if let Some(config) = self.with_millrace(|it| security::config(it, user)) {
            let options = TopicOptions::new().partitions(queues);
            let client = blocking::Client::connect(config).unwrap();
            // A try that an election cut short may have made it.
            if let Err(error) = client.create_topic(topic, options) {
                assert_eq!(error.code(), Some("topic_already_exists"), "{error}");
            }
        } else {
            let fields = format!(
                "topic={topic} defaultTopic=TBW102 readQueueNums={queues} writeQueueNums={queues} \
                 perm=6 topicFilterType=SINGLE_TAG order=false attributes=+message.type={kind}"
            );
            self.call(self.broker, 17, &fields, None).unwrap();
            self.wait_for_route(topic);
        }
    }

    pub fn wait_for_route(&self, topic: &str) {
        eventually(&format!("a route to {topic}"), || {
            (self.call(self.name_server, 105, &format!("topic={topic}"), None)).is_ok()
        });
    }

    /// As `mqadmin updateSubGroup`, with retries a second apart.
    pub fn configure_group(&self, group: &str, retries: u32, is_ordered: bool) {
        let settings = json!({
            "groupName": group,
            "retryMaxTimes": retries,
            "consumeMessageOrderly": is_ordered,
            "groupRetryPolicy": {
                "type": "CUSTOMIZED",
                "customizedRetryPolicy": { "next": vec![1000; 18] },
            },
        });
        self.call(self.broker, 200, "", Some(settings)).unwrap();
    }

    /// RocketMQ's proxy cannot serve a group that its broker has yet to hear of. A look makes one.
    pub fn announce_group(&self, group: &str) {
        (self.call(self.broker, 352, &format!("group={group}"), None)).unwrap();
    }

    /// As `mqadmin setConsumeMode`.
    pub fn use_pop(&self, topic: &str, group: &str) {
        let mode = json!({ "topic": topic, "consumerGroup": group, "mode": "POP" });
        self.call(self.broker, 401, "", Some(mode)).unwrap();
    }

    /// The sum of a group's commits in a topic.
    pub fn committed(&self, topic: &str, queues: u32, group: &str) -> u64 {
        let offset = |queue| {
            let fields = format!("topic={topic} consumerGroup={group} queueId={queue}");
            let reply = self.call(self.broker, 14, &fields, None).ok()?;
            Some(field::<u64>(&reply, "offset"))
        };
        (0..queues).filter_map(offset).sum()
    }

    /// `fields` are written as `name=value name=value`. A reply is an error unless its code is 0.
    fn call(
        &self,
        address: SocketAddr,
        code: i32,
        fields: &str,
        body: Option<Value>,
    ) -> Result<Command, Box<Command>> {
        let body = body.map(|it| it.to_string()).unwrap_or_default();
        let mut request = Command::request(code).with_body(body.into_bytes());
        for (name, value) in fields.split(' ').filter_map(|it| it.split_once('=')) {
            request = request.with(name, value);
        }
        if self.access != Access::Open {
            request = Keys::new(ACCESS_KEY, SECRET_KEY).sign(request);
        }
        let reply = Remoting::connect(address).call(request);
        if reply.code == 0 {
            Ok(reply)
        } else {
            Err(Box::new(reply))
        }
    }
}
