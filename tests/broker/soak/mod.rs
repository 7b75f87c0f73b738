//! Three nodes with every feature at once, while one after another is killed.
//!
//! `MILLRACE_SOAK` is its length. `benches/soak` runs it for half an hour on a release build.

mod loads;

use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use millrace_client::{Config, Credentials, Tls, TlsOptions, blocking::Client};

use crate::security::{token_of, with_users};
use crate::support::{Authority, Broker, Cluster, PATIENCE, files_under, has_tool};

const QUICK: Duration = Duration::from_secs(15);
const KILL_PERIOD: Duration = Duration::from_secs(60);
/// A shorter run has not reached its steady state, and says nothing of growth.
const STEADY_MIN: Duration = Duration::from_secs(600);
/// The later half of the steady part may use this much more than the earlier.
const GROWTH_MAX: f64 = 1.1;
const GAUGES: [&str; 3] = ["memory, MiB", "descriptors", "disk, MiB"];

/// What the loads share.
struct Soak {
    config: Config,
    /// kcat's options for reaching the cluster.
    kafka: Vec<String>,
    is_over: AtomicBool,
}

impl Soak {
    fn client(&self) -> Client {
        Client::connect(self.config.clone()).unwrap()
    }

    /// Counts from 0, with a pause before each number, until the run is over.
    fn paced(&self, pause_ms: u64) -> impl Iterator<Item = u64> {
        (0..).take_while(move |_| {
            std::thread::sleep(Duration::from_millis(pause_ms));
            !self.is_over.load(Relaxed)
        })
    }
}

fn start(is_quick: bool) -> (Cluster, Soak) {
    let authority = Authority::new("soak");
    let cluster = Cluster::start_with(3, |_, setup| {
        let setup = with_users(authority.certify(authority.secure(setup)), &[("root", "*")]);
        let setup = setup.set("store.segment_size", if is_quick { "1MiB" } else { "8MiB" });
        setup
            .set("broker.memory", "256MiB")
            .set("broker.producer_expiry", "5m")
    });
    let listeners = |name| [1, 2, 3].map(|id| cluster.node(id).listener(name).unwrap().to_string());
    let (mut config, mut trust) = (Config::new(listeners("wire")), TlsOptions::default());
    let authority_file = cluster.setup(1).dir().join("ca.pem");
    trust.authority = Some(authority_file.clone());
    config.tls = Some(Tls::load(&trust).unwrap());
    config.credentials = Some(Credentials::new("root", token_of("root")));
    (config.request_timeout, config.connect_timeout) = (PATIENCE, PATIENCE);
    let kafka = vec![
        format!("-b{}", listeners("kafka").join(",")),
        format!("-Xssl.ca.location={}", authority_file.display()),
        format!("-Xsasl.password={}", token_of("root")),
    ];
    let is_over = AtomicBool::new(false);
    (
        cluster,
        Soak {
            config,
            kafka,
            is_over,
        },
    )
}

/// In the order of [`GAUGES`].
fn measure(node: &Broker) -> [f64; 3] {
    let files = files_under(&node.setup().data_dir());
    let blocks: u64 = files
        .iter()
        .filter_map(|it| Some(it.metadata().ok()?.blocks()))
        .sum();
    let memory = node.metric("process_resident_memory_bytes") / f64::from(1 << 20);
    [
        memory,
        node.metric("process_open_fds"),
        blocks as f64 / 2048.0,
    ]
}

/// Kills nodes until `length` has passed, and returns each node's gauges over the last two thirds.
fn torment(cluster: &mut Cluster, length: Duration) -> [Vec<[f64; 3]>; 3] {
    let (began, period) = (Instant::now(), KILL_PERIOD.min(length / 3));
    let (mut kills, mut samples) = (0, [const { Vec::new() }; 3]);
    while began.elapsed() < length {
        let is_steady = began.elapsed() > length / 3;
        if began.elapsed() > period / 2 + period * kills {
            // From then on node 1 is spared, or its restarts would hide a leak.
            let victim = if is_steady {
                2 + kills % 2
            } else {
                1 + kills % 3
            };
            cluster.kill(victim);
            std::thread::sleep(period / 6);
            cluster.boot(victim);
            cluster.wait_writable();
            kills += 1;
        }
        for (id, samples) in (1..).zip(&mut samples).filter(|_| is_steady) {
            samples.push(measure(cluster.node(id)));
        }
        std::thread::sleep(Duration::from_secs(1));
    }
    println!(
        "{kills} nodes were killed in {}",
        humantime::format_duration(length)
    );
    samples
}

/// Prints each gauge's means, and returns those that grew.
fn growth(samples: &[Vec<[f64; 3]>; 3]) -> Vec<String> {
    let mut grown = Vec::new();
    for (node, samples) in (1..).zip(samples) {
        for (at, gauge) in GAUGES.iter().enumerate() {
            let mean =
                |half: &[[f64; 3]]| half.iter().map(|it| it[at]).sum::<f64>() / half.len() as f64;
            let (early, late) = samples.split_at(samples.len() / 2);
            let line = format!(
                "node {node}: {gauge}: {:.1}, then {:.1}",
                mean(early),
                mean(late)
            );
            println!("{line}");
            grown.extend((mean(late) > GROWTH_MAX * mean(early)).then_some(line));
        }
    }
    grown
}

#[test]
fn nothing_acknowledged_is_lost_and_nothing_grows() {
    if !has_tool("kcat") {
        return;
    }
    let length =
        std::env::var("MILLRACE_SOAK").map_or(QUICK, |it| humantime::parse_duration(&it).unwrap());
    let (mut cluster, soak) = start(length < STEADY_MIN);
    loads::create_topics(&soak.client());
    let samples = std::thread::scope(|scope| {
        for load in loads::ALL {
            let soak = &soak;
            scope.spawn(move || println!("{}", load(soak)));
        }
        let samples = scope.spawn(|| torment(&mut cluster, length)).join();
        soak.is_over.store(true, Relaxed);
        samples.unwrap()
    });
    if length >= STEADY_MIN {
        assert_eq!(growth(&samples), [""; 0]);
    }
}
