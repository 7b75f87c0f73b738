//! Stock RocketMQ clients against the real binary, or with `MILLRACE_REAL_ROCKETMQ=1` against
//! Apache RocketMQ.
//!
//! A JVM is slow to start, and scenarios mostly wait. So each client has one test, whose scenarios
//! run at once in one driver. `MILLRACE_SCENARIOS=a,b` picks some of them.

mod consuming;
mod driver;
mod faults;
mod grpc;
mod mqadmin;
mod sending;
mod server;
mod signing;
mod stage;

use self::driver::Driver;
use self::server::{Access, Server};
use self::stage::Stage;
use crate::stock_clients::driver::Library;
use crate::support::eventually;
use crate::support::namespaces::Loopback;

/// Between the starts of scenarios, so that their clients do not all connect at once.
const STAGGER: std::time::Duration = std::time::Duration::from_millis(300);

type Scenario = (&'static str, fn(Stage));

macro_rules! scenarios {
    ($($module:ident::$name:ident),* $(,)?) => {
        &[$((stringify!($name), $module::$name)),*]
    };
}

/// The clients that always run with [`Access::Team`]. `MILLRACE_TEAM=1` adds the others.
const AS_A_TEAM: [&str; 2] = ["rocketmq-go", "rocketmq-java5"];

const EVERY_CLIENT: &[Scenario] = scenarios![
    faults::crash,
    sending::keeps_what_was_sent,
    sending::crosses_protocols,
    sending::half_messages,
    sending::timer,
    consuming::dead_letter,
    consuming::tag_filter,
    consuming::sql_filter,
    signing::signatures_and_tls,
];

const REMOTING: &[Scenario] = scenarios![
    sending::topic_on_first_use,
    sending::async_oneway_and_batch,
    sending::delay_level,
    sending::request_reply,
    consuming::clustering,
    consuming::default_start,
    consuming::broadcasting,
    consuming::orderly,
];

#[test]
fn java_5_works_over_remoting() {
    let own: &[Scenario] = scenarios![
        sending::recall,
        consuming::bad_filter,
        consuming::lite_pull,
        consuming::pop,
        consuming::pop_dead_letter,
        mqadmin::admin_topics,
        mqadmin::admin_groups,
        faults::failover,
    ];
    let all = [EVERY_CLIENT, REMOTING, own];
    run("rocketmq-java5", Protocol::Remoting, &all);
}

#[test]
fn java_4_works_over_remoting() {
    let own: &[Scenario] = scenarios![sending::largest_body, consuming::lite_pull];
    let all = [EVERY_CLIENT, REMOTING, own];
    run("rocketmq-java4", Protocol::Remoting, &all);
}

#[test]
fn go_works_over_remoting() {
    run("rocketmq-go", Protocol::Remoting, &[EVERY_CLIENT, REMOTING]);
}

const GRPC: &[Scenario] = scenarios![
    sending::recall,
    grpc::simple_consumers,
    grpc::fifo_push,
    grpc::fifo_simple,
];

#[test]
fn java_works_over_grpc() {
    let own: &[Scenario] = scenarios![grpc::without_tls, faults::failover];
    let all = [EVERY_CLIENT, GRPC, own];
    run("rocketmq-grpc-java", Protocol::Grpc, &all);
}

#[test]
fn python_works_over_grpc() {
    let all = [EVERY_CLIENT, GRPC];
    run("rocketmq-grpc-python", Protocol::Grpc, &all);
}

#[test]
fn node_works_over_grpc() {
    run("rocketmq-grpc-node", Protocol::Grpc, &[EVERY_CLIENT, GRPC]);
}

#[derive(Clone, Copy, PartialEq)]
pub enum Protocol {
    Remoting,
    Grpc,
}

/// The programs of one test, and the namespace in which they run.
pub struct Rig {
    library: Library,
    protocol: Protocol,
    /// Apache RocketMQ, if it takes the place of Millrace.
    rocketmq: Option<Library>,
    inside: Loopback,
}

impl Rig {
    /// Installs first, while there still is a network.
    fn new(name: &'static str, protocol: Protocol) -> Option<Self> {
        Some(Self {
            library: Library::install(name)?,
            protocol,
            rocketmq: match std::env::var_os("MILLRACE_REAL_ROCKETMQ") {
                Some(_) => Some(Library::install("rocketmq-server")?),
                None => None,
            },
            inside: Loopback::enter()?,
        })
    }

    fn driver(&self) -> Driver {
        Driver::start(&self.library, &self.inside)
    }
}

/// A JVM loads its classes at first use. With all scenarios at once, that outlasts their timeouts.
fn warm_up(stage: Stage) {
    stage.create(1);
    let (producer, consumer) = (stage.producer(""), stage.consumer(""));
    eventually("a first send", || producer.run("send", "body=warm").is_ok());
    consumer.receive("warm");
}

fn run(name: &'static str, protocol: Protocol, scenarios: &[&[Scenario]]) {
    let Some(rig) = &Rig::new(name, protocol) else {
        return;
    };
    let is_team = AS_A_TEAM.contains(&name) || std::env::var_os("MILLRACE_TEAM").is_some();
    let access = if is_team { Access::Team } else { Access::Open };
    let (driver, server) = (&rig.driver(), &Server::start(rig, access));
    let mut scenarios = scenarios.concat();
    if let Ok(picked) = std::env::var("MILLRACE_SCENARIOS") {
        scenarios.retain(|(name, _)| picked.split(',').any(|it| it == *name));
    }
    if name.contains("java") {
        warm_up(Stage {
            rig,
            driver,
            server,
            topic: "shop-warm",
        });
    }
    let failed = std::thread::scope(|scope| {
        let begin = |&(title, scenario): &Scenario| {
            let timed = move || {
                let (began, topic) = (std::time::Instant::now(), &format!("shop-{title}"));
                scenario(Stage {
                    rig,
                    driver,
                    server,
                    topic,
                });
                println!("{title} passed in {:.1?}", began.elapsed());
            };
            std::thread::sleep(STAGGER);
            let thread = std::thread::Builder::new().name(format!("{name} {title}"));
            (title, thread.spawn_scoped(scope, timed).unwrap())
        };
        let running = Vec::from_iter(scenarios.iter().map(begin)).into_iter();
        Vec::from_iter(running.filter_map(|(title, it)| it.join().err().map(|_| title)))
    });
    assert!(failed.is_empty(), "these scenarios failed: {failed:?}");
}
