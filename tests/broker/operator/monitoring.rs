//! The reference of metrics, the alert rules and the dashboard, against a real broker and Prometheus.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};

use kafka_protocol::messages::ApiVersionsRequest;
use serde_json::Value;

use crate::rocketmq::client::{self, Remoting};
use crate::rocketmq::grpc_client::{Grpc, acking, receiving};
use crate::support::{
    Authority, Broker, Cluster, Setup, eventually, has_tool, project_file, run, wait_for,
};

/// A node of a cluster that has something to say in every metric but those of TLS.
fn busy_node() -> Cluster {
    let cluster = Cluster::start_with_rocketmq(1);
    let broker = cluster.any();
    for words in [
        "topic create t",
        "produce t",
        "produce t --delay 1h",
        "consume t --group g",
        "pop t --group q",
    ] {
        broker
            .cli(&Vec::from_iter(words.split(' ')), b"one\n")
            .success();
    }
    let mut kafka = broker.kafka();
    let (mut frame, _) = kafka.frame(0, &ApiVersionsRequest::default());
    // A version that no broker has.
    frame[7] = 99;
    std::io::Write::write_all(
        &mut TcpStream::connect(broker.listener("kafka").unwrap()).unwrap(),
        &frame,
    )
    .unwrap();
    kafka.topic("t");
    Remoting::to(broker).call(client::Command::request(105));
    let mut grpc = Grpc::to(broker);
    grpc.status("AckMessage", &acking(&["no receipt"]));
    grpc.route("empty");
    let waiting = grpc.start("ReceiveMessage", &receiving("empty", "r", 60_000));
    eventually("the receive to start", || {
        grpc.pump();
        broker.metrics().contains("ReceiveMessage")
    });
    drop((waiting, grpc));
    eventually("the surveys", || {
        let scrape = broker.metrics();
        [
            "group_lag{",
            "queue_ready{",
            "rocketmq_grpc_cancelled_calls_total{",
            "kafka_refused_versions_total{",
        ]
        .iter()
        .all(|it| scrape.contains(it))
    });
    cluster
}

/// Each metric of a scrape as a row of the reference, by its name.
fn rows(broker: &Broker) -> BTreeMap<String, String> {
    let scrape = broker.metrics();
    let row = |family: &str| {
        let mut lines = family.lines();
        let (_, help) = lines.next()?.split_once(' ')?;
        let kind = lines.next()?.rsplit(' ').next()?;
        let series = lines.next()?.rsplit_once(' ')?.0;
        let (name, labels) = series.split_once('{').unwrap_or((series, ""));
        let name = name.strip_suffix("_sum").unwrap_or(name);
        let labels = labels
            .split(',')
            .filter_map(|pair| Some(pair.split_once('=')?.0));
        let (labels, help) = (
            Vec::from_iter(labels).join(", "),
            help.trim_end_matches('.'),
        );
        Some((
            name.to_owned(),
            format!("| `{name}` | {kind} | {labels} | {help} |"),
        ))
    };
    scrape.split("# HELP ").filter_map(row).collect()
}

#[test]
fn the_reference_lists_exactly_the_metrics_that_there_are() {
    let mut real = rows(busy_node().any());
    real.extend(rows(&Authority::new("ours").secure(Setup::new()).start()));
    let setup = crate::support::issuer::Key::ec("k").trusted_by(Setup::new());
    real.extend(rows(
        &crate::logins::with_names(setup, &[("root", "*")]).start(),
    ));
    let real = BTreeSet::from_iter(real.values().map(String::as_str));
    let manual = std::fs::read_to_string(project_file("docs/metrics.md")).unwrap();
    let listed = BTreeSet::from_iter(
        manual
            .lines()
            .filter(|line| line.starts_with("| `millrace_") || line.starts_with("| `process_")),
    );
    let only =
        |these: &BTreeSet<&str>, those| Vec::from_iter(these.difference(those).copied()).join("\n");
    assert!(
        real == listed,
        "add:\n{}\nremove:\n{}",
        only(&real, &listed),
        only(&listed, &real)
    );
}

pub struct Prometheus(Child, SocketAddr);

impl Drop for Prometheus {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

impl Prometheus {
    /// On the shipped configuration, but for the target and the pace.
    fn start(broker: &Broker) -> Self {
        Self::start_with(broker, |config| config)
    }

    pub fn start_with(broker: &Broker, adjust: impl FnOnce(String) -> String) -> Self {
        let setup = broker.setup();
        let config = std::fs::read_to_string(project_file("tuning/prometheus.yml")).unwrap();
        let config = (config.replace(
            "127.0.0.1:9100",
            &broker.listener("metrics").unwrap().to_string(),
        ))
        .replace("15s", "2s\n  evaluation_interval: 2s")
        .replace(
            "alerts.yml",
            project_file("tuning/alerts.yml").to_str().unwrap(),
        );
        std::fs::write(setup.dir().join("prometheus.yml"), adjust(config)).unwrap();
        let address = TcpListener::bind((setup.host(), 0))
            .unwrap()
            .local_addr()
            .unwrap();
        let mut command = Command::new("prometheus");
        command.args(["--config.file=prometheus.yml", "--storage.tsdb.path=tsdb"]);
        command.arg(format!("--web.listen-address={address}"));
        Self(
            command
                .current_dir(setup.dir())
                .stderr(Stdio::null())
                .spawn()
                .unwrap(),
            address,
        )
    }

    fn ask(&self, route: &str, query: &str) -> Option<Value> {
        let query = String::from_iter(query.bytes().map(|byte| format!("%{byte:02x}")));
        let mut stream = TcpStream::connect(self.1).ok()?;
        let request = format!("GET /api/v1/{route}?query={query} HTTP/1.0\r\n\r\n");
        std::io::Write::write_all(&mut stream, request.as_bytes()).ok()?;
        let reply = std::io::read_to_string(stream).ok()?;
        serde_json::from_str(reply.split_once("\r\n\r\n")?.1).ok()
    }

    pub fn has_series(&self, query: &str) -> bool {
        self.ask("query", query).is_some_and(|reply| {
            assert_eq!(reply["status"], "success", "{query}: {reply}");
            reply["data"]["result"][0].is_object()
        })
    }
}

#[test]
fn prometheus_finds_every_metric_of_the_rules_and_the_dashboard() {
    if !has_tool("prometheus") || !has_tool("promtool") {
        return;
    }
    for words in [
        ["check", "config", "prometheus.yml"],
        ["test", "rules", "alerts.test.yml"],
    ] {
        let mut command = Command::new("promtool");
        command.args(words).current_dir(project_file("tuning"));
        run(command, b"").success();
    }
    let cluster = busy_node();
    let prometheus = Prometheus::start(cluster.any());
    let [rules, dashboard] = ["tuning/alerts.yml", "tuning/dashboard.json"]
        .map(|name| std::fs::read_to_string(project_file(name)).unwrap());
    let words = [&rules, &dashboard]
        .into_iter()
        .flat_map(|text| text.split(|it: char| it != '_' && !it.is_alphanumeric()));
    let names = BTreeSet::from_iter(
        words.filter(|it| it.starts_with("millrace_") || it.starts_with("process_")),
    );
    assert!(names.len() > 30);
    for name in names {
        eventually(name, || prometheus.has_series(name));
    }
    let dashboard: Value = serde_json::from_str(&dashboard).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter();
    for target in panels.flat_map(|panel| panel["targets"].as_array().unwrap()) {
        let query = target["expr"]
            .as_str()
            .unwrap()
            .replace("$job", "millrace")
            .replace("$__rate_interval", "1m");
        eventually(&query, || prometheus.has_series(&query));
    }
    let evaluated = wait_for("the rules to run", || {
        let rules = prometheus.ask("rules", "")?["data"]["groups"][0]["rules"]
            .as_array()?
            .clone();
        rules
            .iter()
            .all(|rule| rule["health"] != "unknown")
            .then_some(rules)
    });
    for rule in evaluated {
        assert!(
            rule["health"] == "ok" && rule["state"] != "firing",
            "{rule}"
        );
    }
}
