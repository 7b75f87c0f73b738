//! `millrace bench`. Its figures are checked for being consistent, never for being fast.

use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::support::*;

const SMALL_BROKER: &str = "--broker-set store.segment_size=1MiB --broker-set broker.memory=128MiB";

fn bench(dir: &Path, flags: &str) -> Command {
    let mut command = millrace(&["bench", "--min-free", "1MiB", "--dir"]);
    command.arg(dir).args(flags.split_whitespace());
    command
}

fn against(broker: &Broker, flags: &str) -> Command {
    let flags = format!("--server {} --no-floor --json {flags}", broker.address());
    bench(broker.setup().dir(), &flags)
}

#[track_caller]
fn report(command: Command) -> Value {
    serde_json::from_str(&run(command, b"").success()).unwrap()
}

#[track_caller]
fn number(report: &Value, pointer: &str) -> f64 {
    let number = report.pointer(pointer).and_then(Value::as_f64);
    number.unwrap_or_else(|| panic!("no number at {pointer} in {report:#}"))
}

fn topics(broker: &Broker) -> String {
    broker.client().ok(command::LIST, "")["topics"].to_owned()
}

fn is_empty(dir: &Path) -> bool {
    dir.read_dir().unwrap().next().is_none()
}

/// A benchmark in the background, killed when dropped.
struct Running(Child);

impl Running {
    fn start(mut command: Command) -> Self {
        Self(
            command
                .stdout(Stdio::piped())
                .stderr(Stdio::piped())
                .spawn()
                .unwrap(),
        )
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }

    /// The process id of its own broker, once that is ready.
    fn broker_pid(&self, dir: &Path) -> i32 {
        eventually("the benchmark's broker", || {
            let logs = files_under(dir)
                .into_iter()
                .filter(|file| file.ends_with("broker.log"));
            logs.flat_map(std::fs::read_to_string)
                .any(|log| log.contains("millrace ready"))
        });
        let children = format!("/proc/{0}/task/{0}/children", self.0.id());
        std::fs::read_to_string(children)
            .unwrap()
            .trim()
            .parse()
            .unwrap()
    }

    fn exit(mut self) -> Exit {
        Exit {
            status: wait_for("the benchmark to end", || self.0.try_wait().unwrap()),
            stdout: std::io::read_to_string(self.0.stdout.take().unwrap())
                .unwrap()
                .into(),
            stderr: std::io::read_to_string(self.0.stderr.take().unwrap()).unwrap(),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn has_ended(pid: i32) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/stat")).map_or(true, |stat| stat.contains(") Z "))
}

#[test]
fn a_run_with_its_own_broker_reports_every_figure_and_leaves_nothing_behind() {
    let setup = Setup::new();
    let flags = format!(
        "{SMALL_BROKER} --json --max-bytes 5000 --duration 100s --consumers 1 --floor-time 20ms"
    );
    let report = report(bench(setup.dir(), &flags));
    for latency in [
        "ack_latency_us",
        "end_to_end_latency_us",
        "floor/latency_us",
    ] {
        let at =
            ["p50", "p99", "p99_9", "max"].map(|key| number(&report, &format!("/{latency}/{key}")));
        assert!(at[0] > 0.0 && at.is_sorted(), "{latency}: {at:?}");
    }
    for figure in [
        "/records_per_second",
        "/floor/before/preallocated_megabytes_per_second",
        "/floor/after/overwritten_megabytes_per_second",
        "/floor/read_megabytes_per_second",
        "/floor/records_per_second",
        "/ratios/throughput",
        "/broker/peak_rss_bytes",
        "/host/cores",
    ] {
        assert!(number(&report, figure) > 0.0, "{figure}");
    }
    let megabytes = number(&report, "/records_per_second") * 100.0 / 1e6;
    assert!((number(&report, "/megabytes_per_second") - megabytes).abs() < 0.001);
    let ratio = number(&report, "/ack_latency_us/p50") / number(&report, "/floor/latency_us/p50");
    assert!((number(&report, "/ratios/ack_p50") - ratio).abs() < 0.001);
    let samples = |part| number(&report, &format!("/floor{part}/latency_us/samples"));
    assert_eq!(samples(""), samples("/before") + samples("/after"));
    assert_eq!(report["consumed"]["records"], 50);
    assert_eq!(
        (&report["lost"], &report["duplicated"]),
        (&0.into(), &0.into())
    );
    assert_eq!(report["parameters"]["size"], 100);
    assert!(is_empty(setup.dir()));
}

#[test]
fn the_bare_server_answers_every_shape_and_leaves_nothing_behind() {
    let setup = Setup::new();
    for (shape, record_bytes) in [
        ("--producers 64", 100.0),
        ("--in-flight 65536 --size 16", 16.0),
        ("--in-flight 2 --size 1MiB --batch 3", 1_048_576.0),
    ] {
        let flags = format!("--bare --json --duration 20ms {shape}");
        let report = report(bench(setup.dir(), &flags));
        assert!(number(&report, "/ack_latency_us/samples") > 0.0, "{shape}");
        let megabytes = number(&report, "/records_per_second") * record_bytes / 1e6;
        assert!((number(&report, "/megabytes_per_second") - megabytes).abs() < 0.01);
        assert!(is_empty(setup.dir()));
    }
}

#[test]
fn every_kind_of_workload_stops_at_the_byte_limit_and_reads_back_whole() {
    let broker = Setup::new().start();
    for flags in [
        "--partitions 7 --producers 3 --consumers 2 --in-flight 8",
        "--partitions 2 --producers 2 --consumers 2 --idempotent --in-flight 4",
        "--partitions 4 --consumers 1 --backlog --set compression=zstd",
        "--partitions 40 --consumers 1 --no-fetch-sessions",
        "--consumers 1 --acks 0",
        "--consumers 1 --compression lz4 --set durability=accepted",
    ] {
        let limits = "--size 1000 --batch 50 --max-bytes 1020000 --duration 100s";
        let report = report(against(&broker, &format!("{limits} {flags}")));
        assert_eq!(report["stopped_by"], "byte_limit", "{flags}");
        assert_eq!(report["records"], 1000, "{flags}");
        assert_eq!(report["consumed"]["records"], 1000, "{flags}");
        assert_eq!(topics(&broker), "", "{flags}");
    }
}

#[test]
fn over_kafka_every_kind_of_workload_reads_back_whole_and_a_refusal_is_named() {
    let broker = Setup::new().start();
    let over_kafka = |server, flags| {
        let limits = "--size 1000 --batch 50 --max-bytes 1020000 --duration 100s";
        let flags = format!("--protocol kafka {server} --no-floor --json {limits} {flags}");
        bench(broker.setup().dir(), &flags)
    };
    let server = &format!("--server {}", broker.listener("kafka").unwrap())[..];
    for (server, flags) in [
        (SMALL_BROKER, "--consumers 1"),
        (server, "--partitions 7 --producers 3 --consumers 2"),
        (
            server,
            "--partitions 2 --consumers 2 --idempotent --in-flight 8",
        ),
        (server, "--consumers 1 --backlog --set retention.ms=3600000"),
        (server, "--consumers 1 --acks 0 --set replication_factor=1"),
        (server, "--consumers 1 --compression zstd"),
        (server, "--partitions 40 --consumers 1 --no-fetch-sessions"),
    ] {
        let report = report(over_kafka(server, flags));
        assert_eq!(report["records"], 1000, "{flags}");
        assert_eq!(report["consumed"]["records"], 1000, "{flags}");
        assert_eq!(topics(&broker), "", "{flags}");
    }
    let refused = run(over_kafka(server, "--set retention.ms=soon"), b"");
    assert_mentions(refused.failure(), &["InvalidConfig", "retention.ms"]);
    let wire_port = format!("--server {}", broker.address());
    let refused = run(over_kafka(&wire_port, ""), b"");
    assert_mentions(refused.failure(), &["Kafka"]);
}

#[test]
fn at_a_fixed_rate_a_stall_counts_against_every_request_that_it_held_up() {
    let broker = Setup::new().start();
    broker.client().create("t", 1);
    let flags = "--topic t --rate 100 --in-flight 1 --max-bytes 30000 --duration 100s";
    let running = Running::start(against(&broker, flags));
    eventually("the first record", || {
        broker.client().offsets("t", 0).end > 0
    });
    broker.signal(Signal::STOP);
    std::thread::sleep(Duration::from_secs(1));
    broker.signal(Signal::CONT);
    let report: Value = serde_json::from_str(&running.exit().success()).unwrap();
    assert_eq!(report["records"], 300);
    assert!(
        number(&report, "/seconds") > 2.98,
        "it ran ahead of its schedule"
    );
    // Timed from the actual send, only one request in 300 would show the stall.
    assert!(
        number(&report, "/ack_latency_us/p99") > 500_000.0,
        "{report:#}"
    );
    assert_eq!(topics(&broker), "t");
}

#[test]
fn a_duplicated_or_foreign_record_fails_the_run() {
    let broker = Setup::new().start();
    report(against(
        &broker,
        "--topic t --keep --max-bytes 1000 --duration 100s",
    ));
    let drain = || against(&broker, "--topic t --producers 0 --consumers 1");
    assert_eq!(report(drain())["records"], 10);

    let mut client = broker.client();
    let copy = client.read_all("t", 0).remove(3).value;
    client.publish(&Batch::of("t", 0, [copy, noise(1, 100)]));
    let exit = run(drain(), b"");
    assert_mentions(exit.failure(), &["0 lost", "1 duplicated", "1 corrupt"]);
    assert_eq!(
        serde_json::from_slice::<Value>(&exit.stdout).unwrap()["duplicated"],
        1
    );
}

#[test]
fn ctrl_c_removes_the_topic() {
    let broker = Setup::new().start();
    let running = Running::start(against(&broker, "--rate 50 --duration 100s --consumers 1"));
    eventually("the topic", || !topics(&broker).is_empty());
    running.signal(Signal::INT);
    assert_mentions(running.exit().failure(), &["interrupted"]);
    assert_eq!(topics(&broker), "");
}

#[test]
fn the_temporary_broker_ends_with_the_benchmark_and_ctrl_c_removes_its_data() {
    for signal in [Signal::INT, Signal::KILL] {
        let setup = Setup::new();
        let flags = format!("{SMALL_BROKER} --no-floor --rate 50 --duration 100s");
        let running = Running::start(bench(setup.dir(), &flags));
        let pid = running.broker_pid(setup.dir());
        running.signal(signal);
        assert!(!running.exit().status.success());
        eventually("the broker to end", || has_ended(pid));
        assert!(signal == Signal::KILL || is_empty(setup.dir()));
    }
}

#[test]
fn a_fatal_line_from_the_temporary_broker_fails_the_run_and_is_shown() {
    let setup = Setup::new();
    let running = Running::start(bench(
        setup.dir(),
        "--no-floor --broker-set broker.memroy=1GiB",
    ));
    assert_mentions(running.exit().failure(), &[FATAL_PREFIX, "memroy"]);
    assert!(is_empty(setup.dir()));
}

#[test]
fn a_directory_in_memory_is_pointed_out() {
    const TMPFS: u32 = 0x0102_1994;
    if !rustix::fs::statfs("/dev/shm").is_ok_and(|stat| stat.f_type as u32 == TMPFS) {
        return skip("/dev/shm is not a tmpfs");
    }
    let dir = tempfile::tempdir_in("/dev/shm").unwrap();
    let flags = format!("{SMALL_BROKER} --max-bytes 1000 --floor-time 1ms");
    let exit = run(bench(dir.path(), &flags), b"");
    assert_mentions(&exit.success(), &["tmpfs", "ack / floor", "lost 0"]);
    assert_mentions(&exit.stderr, &["not on a real disk"]);
}

#[test]
fn bad_flags_are_refused_by_name() {
    let setup = Setup::new();
    for (flags, named) in [
        ("--size 15", "--size"),
        ("--size 1MiB --batch 100", "--batch"),
        ("--idempotent --acks 1", "--acks all"),
        ("--backlog", "--consumers"),
        ("--producers 0", "--topic"),
        ("--cores 60000", "core 60000"),
        ("--no-floor --broker-set memory=1", "SECTION.KEY"),
    ] {
        assert_mentions(run(bench(setup.dir(), flags), b"").failure(), &[named]);
    }
    let mut crowded = millrace(&["bench", "--min-free", "1000PB", "--dir"]);
    crowded.arg(setup.dir());
    assert_mentions(run(crowded, b"").failure(), &["--min-free"]);
    assert!(is_empty(setup.dir()));
}

#[test]
fn queue_workers_settle_every_record_once_and_leave_nothing_behind() {
    let broker = Setup::new().start();
    let load = "--queue --consumers 3 --partitions 2 --batch 10 --max-bytes 100000 --duration 100s";
    for mode in ["", "--backlog"] {
        let report = report(against(&broker, &format!("{load} {mode}")));
        assert_eq!(number(&report, "/consumed/records"), 1000.0);
        assert_eq!(topics(&broker), "");
    }
}

#[test]
fn a_backlog_of_lone_records_in_many_partitions_is_read_from_disk_about_once() {
    let setup = Setup::new();
    let broker = setup.start();
    let load =
        "--topic t --keep --partitions 300 --in-flight 256 --max-bytes 600000 --duration 100s";
    report(against(&broker, load));
    let written_bytes = broker.metric("millrace_flushed_bytes_total");
    let broker = broker.stop().start();
    for (drains, protocol) in [(1.0, "wire"), (2.0, "kafka")] {
        let server = broker.listener(protocol).unwrap();
        let flags = format!(
            "--server {server} --protocol {protocol} --topic t --producers 0 --consumers 1 --no-floor --json"
        );
        let report = report(bench(setup.dir(), &flags));
        assert_eq!(number(&report, "/consumed/records"), 6000.0);
        // A block for each record would be 24 MB.
        let read_bytes = broker.metric("millrace_disk_read_bytes_total");
        assert!(
            read_bytes <= drains * 2.0 * written_bytes,
            "{read_bytes} of {written_bytes}"
        );
    }
}

#[test]
fn the_timer_workload_gets_every_record_back_and_none_early() {
    let broker = Setup::new().start();
    let flags = "--delay 20ms --delay-spread 50ms --rate 2000 --duration 200ms --consumers 1";
    let timers = report(against(&broker, &format!("{flags} --partitions 3")));
    assert_eq!(number(&timers, "/delivered"), 400.0);
    assert_eq!(number(&timers, "/lateness_us/samples"), 400.0);
    assert_eq!(broker.metric("millrace_timers_fired_total"), 400.0);
    assert_eq!(topics(&broker), "");
}

#[test]
fn transactions_are_timed_and_their_markers_are_not_taken_for_records() {
    let broker = Setup::new().start();
    let server = broker.listener("kafka").unwrap();
    for consumers in [0, 2] {
        let flags = format!(
            "--server {server} --protocol kafka --no-floor --json --partitions 3 --transaction 2 \
             --in-flight 2 --max-bytes 2000 --duration 100s --consumers {consumers}"
        );
        let report = report(bench(broker.setup().dir(), &flags));
        let counts = [
            "/records",
            "/commit_latency_us/samples",
            "/lost",
            "/duplicated",
        ];
        assert_eq!(counts.map(|it| number(&report, it)), [20.0, 10.0, 0.0, 0.0]);
    }
}
