//! Where the time of a write went: histograms, the log of slow ones, and the benchmark's report.

use millrace_wire::v2::Command;
use serde_json::Value;

use crate::support::kafka::batch;
use crate::support::{Batch, Broker, Cluster, Setup, assert_mentions, eventually, millrace, run};

const STAGES: [&str; 6] = [
    "admission",
    "mesh",
    "queueing",
    "disk",
    "replication",
    "reply",
];

fn of_stages(broker: &Broker, figure: &str) -> [f64; 6] {
    let scrape = broker.metrics();
    STAGES.map(|stage| {
        let start = format!("millrace_write_stage_seconds_{figure}{{");
        let lines = scrape
            .lines()
            .filter(|line| line.starts_with(&start) && line.contains(stage));
        lines
            .map(|line| line.rsplit_once(' ').unwrap().1.parse::<f64>().unwrap())
            .sum()
    })
}

#[test]
fn every_write_of_both_protocols_counts_once_in_each_stage() {
    let broker = Setup::new().start();
    let (mut wire, mut kafka, began) = (broker.client(), broker.kafka(), std::time::Instant::now());
    wire.create("t", 2);
    for partition in [0, 1, 0, 1] {
        wire.publish(&Batch::of("t", partition, ["m"]));
        kafka.produce("t", partition, &batch(&["m"]));
    }
    eventually("eight writes", || of_stages(&broker, "count") == [8.0; 6]);
    let seconds = of_stages(&broker, "sum");
    assert!(seconds.iter().all(|time| *time > 0.0), "{seconds:?}");
    assert!(seconds.iter().sum::<f64>() < 2.0 * began.elapsed().as_secs_f64());
    assert!(broker.metric("millrace_shard_busy_microseconds_total") > 0.0);
}

#[test]
fn a_sample_stands_for_the_writes_of_a_deep_pipeline() {
    let broker = Setup::new().start();
    let mut client = broker.client();
    client.create("t", 1);
    let batch = Batch::of("t", 0, ["m"]);
    for _ in 0..5 {
        (0..200).for_each(|_| _ = client.send_batch(&batch));
        (0..200).for_each(|_| _ = client.receive());
    }
    // Up to 60 wait for the sample that will count them.
    eventually("all but the last few", || {
        let counts = of_stages(&broker, "count");
        counts.iter().all(|it| (940.0..=1000.0).contains(it))
    });
}

#[test]
fn a_slow_write_is_logged_with_its_stages() {
    let broker = Setup::new()
        .set("observability.slow_write", "100ms")
        .start();
    let mut client = broker.client();
    client.create("t", 1);
    client.create("idle", 1);
    eventually("a slow write", || {
        // Its reply waits for that of the long poll.
        client.send(Command::POP.0, "topic=idle group=g wait_ms=500");
        client.send_batch(&Batch::of("t", 0, ["m"]));
        (0..2).for_each(|_| _ = client.receive());
        broker.metric("millrace_slow_writes_total") > 0.0
    });
    broker.wait_for_log("slow write");
    let logs = broker.logs();
    assert_mentions(
        logs.lines()
            .find(|line| line.contains("slow write"))
            .unwrap(),
        &STAGES,
    );
}

#[test]
fn a_forwarded_write_spends_its_time_in_replication() {
    let cluster = Cluster::start(3);
    cluster.create("t", 1, "");
    let batch = Batch::of("t", 0, ["m"]);
    let leader = cluster.leader(cluster.lane_of(&batch));
    let follower = cluster.node(leader % 3 + 1);
    let before = of_stages(follower, "sum")[4];
    eventually("a forwarded write", || {
        follower.client().try_publish(&batch).is_ok()
    });
    eventually("its time", || of_stages(follower, "sum")[4] > before);
}

#[test]
fn the_benchmark_reports_the_stages_as_json_and_as_a_page() {
    let setup = Setup::new();
    let line = "bench --max-bytes 20000 --duration 100s --min-free 1MB --no-floor --consumers 1 --json --report page.html";
    let mut command = millrace(&Vec::from_iter(line.split(' ')));
    command.current_dir(setup.dir());
    let report: Value = serde_json::from_str(&run(command, b"").success()).unwrap();
    let stages = report["stages"].as_array().unwrap();
    assert_eq!(
        Vec::from_iter(stages.iter().map(|it| it["stage"].as_str().unwrap())),
        STAGES
    );
    assert!(stages[3]["mean_us"].as_f64().unwrap() > 0.0);
    assert!(report["shards_busy_percent"][0].as_f64().unwrap() > 0.0);
    let page = std::fs::read_to_string(setup.dir().join("page.html")).unwrap();
    assert_eq!(
        (
            page.matches("<polyline").count(),
            page.matches("<rect").count()
        ),
        (2, 6)
    );
    assert!(!page.contains("http") && !page.contains("NaN"), "{page}");
}
