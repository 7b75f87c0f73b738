//! The metrics port as another host sees it. Each test has a network of its own, in which this one
//! host has an address that is not loopback.

use std::net::SocketAddr;
use std::process::Command;

use millrace_client::UserOptions;

use super::monitoring::Prometheus;
use crate::security::{connect, token_of, with_users};
use crate::support::namespaces::Namespaces;
use crate::support::{
    Authority, Broker, Cluster, Exit, Setup, assert_mentions, eventually, has_tool, millrace, run,
};

const NAMES: [&str; 2] = ["payroll-topic", "payroll-group"];

fn exposed(setup: Setup) -> Setup {
    setup.set("observability.metrics_listen", "0.0.0.0:0")
}

/// The metrics port, at the address that is not loopback.
fn from_afar(broker: &Broker) -> SocketAddr {
    let port = broker.listener("metrics").unwrap().port();
    SocketAddr::new(Namespaces::host(254).parse().unwrap(), port)
}

/// The head and the body, as curl gets them.
fn scrape(address: SocketAddr, login: Option<&str>) -> String {
    let mut command = Command::new("curl");
    command.args([
        "-si",
        "--noproxy",
        "*",
        &format!("http://{address}/metrics"),
    ]);
    command.args(login.iter().flat_map(|login| ["--user", login]));
    run(command, b"").success()
}

fn login(user: &str) -> String {
    format!("{user}:{}", token_of(user))
}

fn has_names(text: &str) -> bool {
    NAMES.iter().any(|name| text.contains(name))
}

/// Runs a command in the broker's directory.
fn command(broker: &Broker, line: &str) -> Exit {
    let mut command = millrace(&Vec::from_iter(line.split(' ')));
    command.current_dir(broker.setup().dir());
    run(command, b"one\n")
}

fn make_names(broker: &Broker, options: &str) {
    let ([topic, group], server) = (NAMES, broker.address());
    for line in [
        format!("topic create {topic}"),
        format!("produce {topic}"),
        format!("consume {topic} --group {group}"),
    ] {
        command(broker, &format!("{line} --server {server}{options}")).success();
    }
}

#[test]
fn another_host_needs_a_login_from_the_moment_that_there_is_a_user() {
    let Some(_network) = Namespaces::new(0).filter(|_| has_tool("curl")) else {
        return;
    };
    let broker = exposed(Setup::new()).start();
    let afar = from_afar(&broker);
    make_names(&broker, "");
    // `top` names only groups, whose lag comes up to a second after a topic's metrics.
    eventually("the group", || scrape(afar, None).contains(NAMES[1]));
    assert!(has_names(&scrape(afar, Some("not:yet"))));

    let anonymous =
        millrace_client::blocking::Client::connect(crate::security::config(&broker, None));
    let everything = UserOptions::permitting(["*"]);
    anonymous
        .unwrap()
        .add_user("root", &token_of("root"), &everything)
        .unwrap();
    let root = connect(&broker, "root");
    for (name, permission) in [("app", "topic.write"), ("watcher", "admin")] {
        let options = UserOptions::permitting([permission]);
        root.add_user(name, &token_of(name), &options).unwrap();
    }
    let refused = |login: Option<&str>, status: &str| {
        let reply = scrape(afar, login);
        assert!(
            reply.starts_with(status) && !reply.contains("millrace_"),
            "{reply}"
        );
        reply
    };
    assert_mentions(&refused(None, "HTTP/1.1 401"), &["WWW-Authenticate: Basic"]);
    refused(Some("root:wrong"), "HTTP/1.1 401");
    refused(Some("nobody:wrong"), "HTTP/1.1 401");
    refused(Some(&login("app")), "HTTP/1.1 403");
    for _ in 0..3 {
        assert!(has_names(&scrape(afar, Some(&login("watcher")))));
    }
    let local = scrape(([127, 0, 0, 1], afar.port()).into(), None);
    let count = |name| crate::support::metric_sum(&local, name).unwrap();
    assert!(has_names(&local));
    assert_eq!(count("millrace_failed_logins_total"), 2.0);
    // One for each shard that root logged in on, and one for each of the others.
    assert!(count("millrace_token_hashes_total") <= 5.0);
    assert!(!broker.logs().contains("s3cret"));

    std::fs::write(broker.setup().dir().join("w"), token_of("watcher")).unwrap();
    let top = |rest| {
        command(
            &broker,
            &format!("top --count 1 --interval 100ms --metrics {afar}{rest}"),
        )
    };
    assert_mentions(top("").failure(), &["needs a login"]);
    assert!(has_names(&top(" --user watcher --token-file w").success()));
    assert_mentions(top(" --user app --token-file w").failure(), &["is wrong"]);
    std::fs::write(
        broker.setup().dir().join("ca"),
        Authority::new("ours").pem(),
    )
    .unwrap();
    assert_mentions(
        top(" --user watcher --token-file w --tls-ca ca").failure(),
        &["in clear"],
    );

    root.remove_user("watcher").unwrap();
    refused(Some(&login("watcher")), "HTTP/1.1 401");
    for path in ["/live", "/ready", "/writable"] {
        assert_eq!(broker.probe(path), (200, format!("{}\n", &path[1..])));
    }
}

#[test]
fn a_node_without_a_majority_can_still_be_watched_and_gives_no_names() {
    let Some(_network) = Namespaces::new(0).filter(|_| has_tool("curl")) else {
        return;
    };
    let mut cluster =
        Cluster::start_with(3, |_, setup| with_users(exposed(setup), &[("root", "*")]));
    make_names(cluster.node(1), " --user root --token-file root.token");
    let (afar, root) = (from_afar(cluster.node(1)), login("root"));
    eventually("the names", || has_names(&scrape(afar, Some(&root))));
    (2..=3).for_each(|id| cluster.kill(id));
    eventually("the names to go", || !has_names(&scrape(afar, Some(&root))));
    assert_mentions(
        &scrape(afar, Some(&root)),
        &["HTTP/1.1 200", "millrace_lane_leading"],
    );
    assert!(has_names(&scrape(
        ([127, 0, 0, 1], afar.port()).into(),
        None
    )));
    assert!(scrape(afar, None).starts_with("HTTP/1.1 401"));
    let (status, reasons) = cluster.node(1).probe("/writable");
    assert!(status == 503 && !has_names(&reasons), "{reasons}");
}

#[test]
fn prometheus_and_top_log_in_over_tls() {
    let Some(_network) = Namespaces::new(0).filter(|_| has_tool("prometheus")) else {
        return;
    };
    let setup = Setup::new().on_host(&Namespaces::host(254));
    let setup = Authority::new("ours")
        .secure(setup)
        .set("observability.metrics_tls", true);
    let broker = with_users(setup, &[("root", "*"), ("prometheus", "")]).start();
    let options = " --tls-ca ca.pem --user root --token-file root.token";
    make_names(&broker, options);
    let grant = "acl add --user prometheus --cluster --allow describe";
    let as_root = options.replace("--user", "--login");
    command(
        &broker,
        &format!("{grant} --server {}{as_root}", broker.address()),
    )
    .success();
    // The shipped file has these settings as comments.
    let prometheus = Prometheus::start_with(&broker, |config| config.replace("    # ", "    "));
    let query = format!("millrace_group_lag{{group={:?}}}", NAMES[1]);
    eventually(&query, || prometheus.has_series(&query));

    let afar = from_afar(&broker);
    let top = |target| {
        command(
            &broker,
            &format!("top --count 1 --interval 100ms --metrics {target}{options}"),
        )
    };
    assert!(has_names(&top(format!("https://{afar}")).success()));
    assert_mentions(top(afar.to_string()).failure(), &["https://"]);
    assert!(!broker.logs().contains("in clear"));
}
