//! Starting, refusing to start, health, metrics, logs and stopping.

use std::net::{TcpListener, TcpStream};
use std::path::Path;

use rustix::process::Signal;

use crate::support::command::*;
use crate::support::{
    Batch, Broker, Setup, allowed_cores, assert_mentions, eventually, files_under, millrace,
};

const LISTENERS: [(&str, &str); 4] = [
    ("wire", "broker.listen"),
    ("kafka", "broker.kafka_listen"),
    ("health", "observability.health_listen"),
    ("metrics", "observability.metrics_listen"),
];

fn store_with_a_record() -> Setup {
    let broker = Setup::new().start();
    let mut client = broker.client();
    client.create("t", 1);
    client.publish(&Batch::of("t", 0, ["kept"]));
    broker.stop()
}

fn copy(from: &Path, to: &Path) {
    assert!(
        std::process::Command::new("cp")
            .arg("-a")
            .args([from, to])
            .status()
            .unwrap()
            .success()
    );
}

#[test]
fn listeners_and_readiness_are_printed_even_with_logging_off() {
    let broker = Setup::new().set("logging.level", "off").start();
    let lines = LISTENERS.map(|(name, _)| {
        format!(
            "millrace listening {name} {}\n",
            broker.listener(name).unwrap()
        )
    });
    assert_eq!(broker.stdout(), lines.concat() + "millrace ready\n");
    for (name, _) in LISTENERS {
        TcpStream::connect(broker.listener(name).unwrap()).unwrap();
    }
    assert_eq!(broker.logs(), "");
}

#[test]
fn every_listener_but_wire_can_be_turned_off() {
    let setup = LISTENERS[1..]
        .iter()
        .fold(Setup::new(), |setup, (_, key)| setup.set(key, "off"));
    let broker = setup.start();
    assert_eq!(broker.stdout().lines().count(), 2);
    broker.client().create("t", 1);
    broker.stop();
}

#[test]
fn a_running_broker_is_live_ready_and_writable_and_counts_its_work() {
    let broker = Setup::new().start();
    for word in ["live", "ready", "writable"] {
        assert_eq!(
            broker.probe(&format!("/{word}")),
            (200, format!("{word}\n"))
        );
    }
    let mut client = broker.client();
    client.create("t", 2);
    for partition in 0..2 {
        client.publish(&Batch::of("t", partition, ["a", "b", "c"]));
    }
    assert_eq!(broker.metric("millrace_appended_records_total"), 6.0);
    assert_eq!(broker.metric("millrace_build_info"), 1.0);
    assert!(broker.metric("process_resident_memory_bytes") > 0.0);
    let scrape = broker.metrics();
    assert!(scrape.ends_with("# EOF\n") && scrape.matches("# EOF").count() == 1);
}

#[test]
fn a_bad_configuration_is_refused_by_name_before_any_file_is_made() {
    for (key, value, parts) in [
        (
            "broker.lisen",
            "x",
            &["line ", "broker.lisen", "nearest is broker.listen"][..],
        ),
        ("cluster.listen", "x", &["cluster.listen", "HOST:PORT"]),
        (
            "security.tls_cert",
            "x",
            &["security.tls_key", "is required"],
        ),
        (
            "broker.listen",
            "0.0.0.0:0",
            &["wildcard", "broker.advertise"],
        ),
        (
            "broker.kafka_listen",
            "[::]:0",
            &["wildcard", "broker.kafka_advertise"],
        ),
        (
            "broker.memory",
            "16MiB",
            &["broker.memory", "too little for 2 shard", "MiB"],
        ),
        ("store.max_size", "2MiB", &["store.max_size", "too little"]),
        (
            "store.data_dir",
            "metadata/log",
            &["store.data_dir", "broker.metadata_dir", "inside"],
        ),
        (
            "broker.metadata_dir",
            "log/metadata",
            &["store.data_dir", "broker.metadata_dir"],
        ),
    ] {
        let setup = Setup::new().set(key, value);
        assert_mentions(&setup.refusal(), parts);
        assert_eq!(setup.dir().read_dir().unwrap().count(), 1, "{key}");
    }
    let twice = Setup::new()
        .set("broker.listen", "127.0.0.1:19000")
        .set("broker.kafka_listen", "127.0.0.1:19000");
    assert_mentions(
        &twice.refusal(),
        &["broker.listen", "broker.kafka_listen", "127.0.0.1:19000"],
    );
}

#[test]
fn a_missing_file_and_a_properties_file_are_refused_by_name() {
    let setup = Setup::new();
    let file = setup.dir().join("server.properties");
    let refusal = || {
        setup
            .spawn(millrace(&["serve", "--config", file.to_str().unwrap()]))
            .refusal()
    };
    assert_mentions(&refusal(), &["server.properties", "No such file"]);
    std::fs::write(&file, "broker.id=1\nlog.dirs=/var/lib/kafka\n").unwrap();
    assert_mentions(&refusal(), &["server.properties", "Java properties"]);
}

#[test]
fn a_port_held_by_another_program_or_another_broker_fails_the_start() {
    let holder = Setup::new().start();
    let foreign = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut attempts = Vec::new();
    for (name, key) in LISTENERS {
        for address in [
            holder.listener(name).unwrap(),
            foreign.local_addr().unwrap(),
        ] {
            let setup = Setup::new().set(key, address);
            attempts.push((key, address, setup.spawn(setup.command()), setup));
        }
    }
    for (key, address, broker, setup) in attempts {
        assert_mentions(
            &broker.refusal(),
            &[key, &address.to_string(), "in use", "cleanup: "],
        );
        assert!(!setup.data_dir().exists());
    }
    holder.client().assert_usable();
}

#[test]
fn a_port_that_is_freed_a_moment_late_is_waited_for() {
    let broker = Setup::new().start();
    let successor = Setup::new().set("broker.listen", broker.address());
    let successor = successor.spawn(successor.command());
    successor.wait_for_log("starting");
    broker.kill();
    successor.ready().client().assert_usable();
}

#[test]
fn a_second_broker_on_a_store_is_refused_and_reports_what_it_undid() {
    let setup = Setup::new();
    let first = setup.start();
    assert_mentions(
        &setup.refusal(),
        &[
            "another",
            "metadata",
            "cleanup: http stopped, listeners stopped",
        ],
    );
    assert_mentions(
        &setup.clone().set("broker.metadata_dir", "other").refusal(),
        &["log"],
    );
    first.client().create("t", 1);
    first.kill().start().client().ok(METADATA, "topic=t");
}

#[test]
fn a_missing_foreign_stale_or_swapped_root_is_refused_and_does_no_harm() {
    let (setup, foreign) = (store_with_a_record(), store_with_a_record());
    copy(&setup.metadata_dir(), &setup.dir().join("old-metadata"));
    copy(&setup.data_dir(), &setup.dir().join("old-log"));
    for topic in ["u", "v"] {
        let broker = setup.start();
        broker.client().create(topic, 1);
        broker.stop();
    }
    let foreign_log = foreign.data_dir();
    for (metadata, data) in [
        ("absent-metadata", "log"),
        ("metadata", "absent-log"),
        ("metadata", foreign_log.to_str().unwrap()),
        ("old-metadata", "log"),
        ("metadata", "old-log"),
    ] {
        let wrong = setup
            .clone()
            .set("broker.metadata_dir", metadata)
            .set("store.data_dir", data);
        assert_mentions(&wrong.refusal(), &[metadata, data]);
    }
    setup
        .clone()
        .set("broker.metadata_dir", "log")
        .set("store.data_dir", "metadata")
        .refusal();
    assert_eq!(setup.start().client().read_text("t", 0), ["kept"]);
}

#[test]
fn another_programs_directory_is_refused_and_left_alone() {
    let setup = Setup::new();
    let theirs = setup.data_dir().join("meta.properties");
    std::fs::create_dir(setup.data_dir()).unwrap();
    std::fs::write(&theirs, "version=1\n").unwrap();
    assert_mentions(&setup.refusal(), &["log"]);
    assert_eq!(files_under(&setup.data_dir()), [theirs]);
    assert_mentions(
        &setup
            .clone()
            .set("store.data_dir", "millrace.toml")
            .refusal(),
        &["millrace.toml"],
    );
}

#[test]
fn a_freshly_formatted_volume_is_an_empty_root() {
    let setup = Setup::new();
    std::fs::create_dir_all(setup.data_dir().join("lost+found")).unwrap();
    setup.start().client().create("t", 1);
}

#[test]
fn thirty_two_shards_on_shared_cores_warn_and_serve_every_partition() {
    let cores = vec![allowed_cores()[0]; 32];
    let broker = Setup::new().shards(32).set("runtime.cores", cores).start();
    broker.wait_for_log("more than once");
    let mut client = broker.client();
    client.create("t", 64);
    for partition in 0..64 {
        broker
            .client()
            .publish(&Batch::of("t", partition, [partition.to_string()]));
    }
    let described = client.json(DESCRIBE_TOPIC, "topic=t");
    let lanes = described["partitions"]
        .as_array()
        .unwrap()
        .iter()
        .map(|p| p["lane"].as_u64());
    assert_eq!(lanes.collect::<std::collections::BTreeSet<_>>().len(), 32);
    for partition in 0..64 {
        assert_eq!(client.read_text("t", partition), [partition.to_string()]);
    }
    broker.stop();
}

#[test]
fn a_signal_answers_waiting_polls_ends_streams_and_reports_every_component() {
    for signal in [Signal::TERM, Signal::INT] {
        let mut broker = store_with_a_record().start();
        let (mut idle, mut waiter, mut stream) =
            (broker.client(), broker.client(), broker.client());
        waiter.send(
            CONSUME,
            "topic=t partition=0 offset=1 member=m wait_ms=30000",
        );
        stream.open_stream("topic=t partition=0 group=g offset=1");
        broker.signal(signal);
        match waiter.receive().outcome() {
            Ok(batch) => assert_eq!(Batch::decode(&batch).records, []),
            Err(error) => assert!(error.is_retryable, "{error:?}"),
        }
        assert_eq!(
            stream.stream_end(),
            "STREAM_CONTROL type=CLOSE reason=stopped offset=1"
        );
        idle.assert_closed("shutdown");

        let exit = broker.exit();
        exit.success();
        let report = exit.report();
        let components = report["components"].as_array().unwrap();
        assert!(
            components.len() > 3 && report["complete"] == true,
            "{report}"
        );
        assert!(
            components
                .iter()
                .all(|c| c["unfinished"] == serde_json::json!([]) && c["elapsed_ms"].is_number())
        );
        assert!(
            exit.stderr.lines().last().unwrap().contains("stopped"),
            "logs are flushed"
        );
    }
}

#[test]
fn an_exhausted_deadline_is_an_incomplete_shutdown_that_loses_nothing() {
    let mut broker = store_with_a_record()
        .set("broker.shutdown_deadline", "1us")
        .start();
    broker.client().publish(&Batch::of("t", 0, ["too"]));
    broker.signal(Signal::TERM);
    let exit = broker.exit();
    assert_mentions(&exit.fatal_line(), &["incomplete shutdown", "deadline"]);
    assert_eq!(exit.report()["complete"], false);
    assert_eq!(
        broker.setup().start().client().read_text("t", 0),
        ["kept", "too"]
    );
}

/// A broker whose start never ends: its root's files are pipes that nobody writes to.
fn stuck_in_recovery(deadline: &str) -> Broker {
    let setup = store_with_a_record().set("broker.shutdown_deadline", deadline);
    for file in files_under(&setup.metadata_dir()) {
        std::fs::remove_file(&file).unwrap();
        rustix::fs::mkfifoat(rustix::fs::CWD, &file, rustix::fs::Mode::RWXU).unwrap();
    }
    let broker = setup.spawn(setup.command());
    eventually("the listeners", || broker.listener("metrics").is_some());
    broker
}

#[test]
fn during_recovery_the_broker_is_live_but_not_ready_and_the_deadline_still_ends_it() {
    let mut broker = stuck_in_recovery("1ms");
    assert_eq!(broker.probe("/live").0, 200);
    for path in ["/ready", "/writable"] {
        assert_eq!(broker.probe(path), (503, "recovering the store\n".into()));
    }
    assert_eq!(broker.metric("millrace_build_info"), 1.0);
    broker.signal(Signal::TERM);
    assert_mentions(
        &broker.exit().fatal_line(),
        &["incomplete shutdown", "deadline"],
    );
}

#[test]
fn a_second_signal_ends_a_stuck_broker() {
    let mut broker = stuck_in_recovery("1h");
    eventually("the exit", || {
        broker.signal(Signal::INT);
        !broker.is_running()
    });
    assert_mentions(&broker.exit().fatal_line(), &["second signal"]);
}

#[test]
fn json_logs_are_one_object_a_line_whatever_clients_send() {
    let mut broker = Setup::new()
        .set("logging.format", "json")
        .set("logging.level", "debug")
        .start();
    let forged = crate::support::payload::request(&[], &[("topic", "x\nmillrace fatal: \u{1b}\"")]);
    for command in [CREATE, METADATA] {
        broker.client().call(command, forged.clone()).unwrap_err();
    }
    broker.signal(Signal::TERM);
    let logs = broker.exit().stderr;
    let events: Vec<serde_json::Value> = logs
        .lines()
        .map(|line| serde_json::from_str(line).expect(line))
        .collect();
    assert!(
        events
            .iter()
            .any(|event| event["message"] == "ready" && event["level"] == "INFO")
    );
    assert!(
        events.iter().any(|event| event["level"] == "DEBUG"),
        "requests are logged"
    );
}

#[test]
fn a_log_reader_that_is_stuck_costs_lines_but_no_requests() {
    let (_never_read, pipe) = std::io::pipe().unwrap();
    let broker = Broker::with_stderr(&Setup::new().set("logging.level", "debug"), pipe).ready();
    let mut client = broker.client();
    eventually("a dropped line", || {
        (0..500).for_each(|_| _ = client.send(LIST, ""));
        (0..500).for_each(|_| _ = client.receive());
        broker.metric("millrace_log_lines_dropped_total") > 0.0
    });
    client.create("t", 1);
    broker.stop();
}
