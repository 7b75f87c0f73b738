//! Stock RocketMQ clients against the real binary, or with `MILLRACE_REAL_ROCKETMQ=1` against
//! Apache RocketMQ.
//!
//! A JVM is slow to start, and scenarios mostly wait. So each client has one test, whose scenarios
//! run at once in one driver. `MILLRACE_SCENARIOS=a,b` picks some of them.

mod consuming;
mod driver;
mod faults;
mod mqadmin;
mod sending;
mod server;
mod signing;
mod stage;

use self::driver::Driver;
use self::server::{Access, Server};
use self::stage::Stage;
use crate::stock_clients::driver::Library;
use crate::support::namespaces::Loopback;

type Scenario = (&'static str, fn(Stage));

macro_rules! scenarios {
    ($($module:ident::$name:ident),* $(,)?) => {
        &[$((stringify!($name), $module::$name)),*]
    };
}

const EVERY_CLIENT: &[Scenario] = scenarios![
    sending::keeps_what_was_sent,
    sending::crosses_protocols,
    sending::half_messages,
    sending::timer,
    consuming::dead_letter,
    consuming::tag_filter,
    consuming::sql_filter,
    signing::signatures_and_tls,
    faults::crash,
];

const REMOTING: &[Scenario] = scenarios![
    sending::topic_on_first_use,
    sending::async_oneway_and_batch,
    sending::delay_level,
    sending::request_reply,
    consuming::clustering,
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
    let all = [EVERY_CLIENT, REMOTING, scenarios![consuming::lite_pull]];
    run("rocketmq-java4", Protocol::Remoting, &all);
}

#[test]
fn go_works_over_remoting() {
    run("rocketmq-go", Protocol::Remoting, &[EVERY_CLIENT, REMOTING]);
}

#[derive(Clone, Copy, PartialEq)]
pub enum Protocol {
    Remoting,
    #[allow(dead_code, reason = "no driver speaks it yet")]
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

fn run(name: &'static str, protocol: Protocol, scenarios: &[&[Scenario]]) {
    let Some(rig) = &Rig::new(name, protocol) else {
        return;
    };
    let (driver, server) = (&rig.driver(), &Server::start(rig, Access::Open));
    let mut scenarios = scenarios.concat();
    if let Ok(picked) = std::env::var("MILLRACE_SCENARIOS") {
        scenarios.retain(|(name, _)| picked.split(',').any(|it| it == *name));
    }
    let failed = std::thread::scope(|scope| {
        let begin = |&(topic, scenario): &Scenario| {
            let stage = Stage {
                rig,
                driver,
                server,
                topic,
            };
            let thread = std::thread::Builder::new().name(format!("{name} {topic}"));
            let timed = move || {
                let began = std::time::Instant::now();
                scenario(stage);
                println!("{topic} passed in {:.1?}", began.elapsed());
            };
            (topic, thread.spawn_scoped(scope, timed).unwrap())
        };
        let running = Vec::from_iter(scenarios.iter().map(begin)).into_iter();
        Vec::from_iter(running.filter_map(|(topic, it)| it.join().err().map(|_| topic)))
    });
    assert!(failed.is_empty(), "these scenarios failed: {failed:?}");
}
