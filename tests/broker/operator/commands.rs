//! `config`, `top`, completions, help, and changing the log level.

use std::io::{PipeWriter, Write};
use std::process::{Command, Stdio};

use rustix::process::Signal;

use crate::support::{
    Batch, Setup, assert_mentions, binary, eventually, has_tool, json_lines, millrace, run,
};

#[test]
fn a_printed_configuration_names_its_sources_and_starts_the_same_broker() {
    let setup = Setup::new().unset("broker.memory");
    let print = |file: &std::path::Path| {
        let mut command = millrace(&["config", "print"]);
        command
            .env("MILLRACE_CONFIG", file)
            .env("MILLRACE_STORE_LANES", "3");
        run(command, b"").success()
    };
    let printed = print(&setup.config_file());
    assert_mentions(
        &printed,
        &[
            "lanes = 3  # MILLRACE_STORE_LANES\n",
            "segment_size = \"1MiB\"  # line ",
            "MiB\"  # fitted to this host\n",
            "idle_timeout = \"10m\"\n",
            "# advertise is not set\n",
        ],
    );
    let copy = setup.dir().join("printed.toml");
    std::fs::write(&copy, &printed).unwrap();
    assert_eq!(print(&copy).parse::<toml::Table>(), printed.parse());
    let mut command = millrace(&["serve", "--config", "printed.toml"]);
    command.current_dir(setup.dir());
    let broker = setup.spawn(command).ready();
    assert_eq!(broker.metric("millrace_lane_leading"), 3.0);
    broker.setup().offline(&["config", "check"]).success();
}

#[test]
fn a_check_finds_what_a_start_would_refuse_and_makes_nothing() {
    let setup = Setup::new();
    setup.offline(&["config", "check"]).success();
    assert!(!setup.metadata_dir().exists() && !setup.data_dir().exists());
    for (key, value) in [
        ("broker.memory", "1MiB"),
        ("security.tls_key", "absent.pem"),
        ("runtime.cores", "999"),
    ] {
        let checked = setup.clone().set(key, value).offline(&["config", "check"]);
        assert_mentions(checked.failure(), &[key.split('.').next_back().unwrap()]);
    }
}

#[test]
fn the_benchmarks_own_broker_ignores_the_settings_in_the_environment() {
    let setup = Setup::new();
    let mut command = millrace(&[
        "bench",
        "--duration",
        "50ms",
        "--warmup",
        "0s",
        "--no-floor",
    ]);
    command
        .env("MILLRACE_STORE_DATA_DIR", setup.data_dir())
        .current_dir(setup.dir());
    run(command, b"").success();
    assert!(!setup.data_dir().exists());
}

#[test]
fn a_hangup_changes_the_log_level_and_nothing_else() {
    let setup = Setup::new();
    let broker = setup.start();
    let logged_requests = || {
        broker.cli(&["topic", "list"], b"").success();
        broker.logs().matches(" request ").count()
    };
    assert_eq!(logged_requests(), 0);
    let reload = |setup: Setup, said: &str| {
        setup.config_file();
        broker.signal(Signal::HUP);
        broker.wait_for_log(said);
    };
    let changed = setup
        .clone()
        .set("logging.level", "debug")
        .set("store.lanes", 5);
    reload(changed, r#"take a restart keys=["store.lanes"]"#);
    eventually("requests in the log", || logged_requests() > 0);
    reload(
        setup.clone().set("logging.level", "loud"),
        "nothing has changed",
    );
    reload(
        setup
            .set("logging.level", "warn")
            .set("store.retention", "1d"),
        "store.retention",
    );
    assert_eq!(logged_requests(), logged_requests());
}

#[test]
fn top_shows_rates_lag_and_disk_and_keeps_names_as_text() {
    let broker = Setup::new().start();
    let mut client = broker.client();
    client.create("t", 1);
    client.publish(&Batch::of("t", 0, ["1", "2", "3"]));
    let group = "a\u{1b}[2Jb\",x=}\\";
    crate::kafka_groups::member::Member::new(&broker, group)
        .alone()
        .commit(1);
    broker
        .cli(&["pop", "t", "--group", "workers"], b"")
        .success();
    eventually("the surveys", || {
        broker.metrics().contains("millrace_group_lag{")
            && broker.metrics().contains("millrace_queue_ready{")
    });
    let address = broker.listener("metrics").unwrap().to_string();
    let top = |flags: &[&str]| {
        let mut command = millrace(&[
            "top",
            "--interval",
            "200ms",
            "--count",
            "1",
            "--metrics",
            &address,
        ]);
        command.args(flags);
        run(command, b"").success()
    };
    let text = top(&[]);
    assert_mentions(
        &text,
        &["SHARD", "LANE", "leads", "DISK", "LAG", "workers", "[2Jb"],
    );
    assert!(!text.contains('\u{1b}'));

    eventually("a view of some writes", || {
        let view = std::thread::scope(|scope| {
            let watching = scope.spawn(|| json_lines(&top(&["--json"])).remove(0));
            while !watching.is_finished() {
                client.publish(&Batch::of("t", 0, ["more"]));
            }
            watching.join().unwrap()
        });
        let lanes = view["lanes"].as_array().unwrap();
        assert_eq!(
            (lanes.len(), view["shards"].as_array().unwrap().len()),
            (2, 2)
        );
        assert!(
            view["disk_bytes"].as_u64() > Some(0) && view["groups"][0]["lag"].as_u64() >= Some(2)
        );
        view["stages"][3]["stage"] == "disk"
            && lanes
                .iter()
                .any(|it| it["records_per_second"].as_f64() > Some(0.0))
    });
    drop(broker);
    let gone = run(millrace(&["top", "--metrics", &address]), b"");
    assert_mentions(gone.failure(), &["cannot read", "metrics_listen"]);
}

#[test]
fn top_on_a_terminal_quits_at_q_and_gives_the_screen_back() {
    if !has_tool("script") {
        return;
    }
    let broker = Setup::new().start();
    let top = format!(
        "{:?} top --metrics {}",
        binary(),
        broker.listener("metrics").unwrap()
    );
    let mut command = Command::new("script");
    command.args(["--quiet", "--return", "--command", &top, "/dev/null"]);
    let screen = run(command, b"q\n").success();
    assert!(
        screen.contains("q quits") && screen.trim_end().ends_with("\u{1b}[?1049l"),
        "{screen:?}"
    );
}

/// A process that another test is starting holds the reading end too, until it executes.
fn closed_pipe() -> PipeWriter {
    let (_, mut writer) = std::io::pipe().unwrap();
    eventually("the pipe to close", || writer.write(b"?").is_err());
    writer
}

#[test]
fn a_generated_token_that_nobody_read_is_a_failure() {
    let broker = Setup::new().start();
    let output = millrace(&["user", "add", "ann", "--permissions", "admin", "--generate"])
        .env("MILLRACE_SERVER", broker.address().to_string())
        .stdout(closed_pipe())
        .output()
        .unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(
        !output.status.success()
            && said.contains("ann was added, but the token could not be shown"),
        "{output:?}"
    );
}

#[test]
fn a_closed_pipe_ends_every_command_quietly() {
    let broker = Setup::new().start();
    broker.client().create("t", 1);
    broker.cli(&["produce", "t"], b"one\n").success();
    for words in [
        "--help",
        "completions bash",
        "config print",
        "top --interval 100ms",
        "topic list",
        "topic describe t",
        "consume t",
        "group list",
    ] {
        let output = millrace(&Vec::from_iter(words.split(' ')))
            .env("MILLRACE_SERVER", broker.address().to_string())
            .env(
                "MILLRACE_METRICS",
                broker.listener("metrics").unwrap().to_string(),
            )
            .env("MILLRACE_BROKER_MAX_CONNECTIONS", "10")
            .stdout(closed_pipe())
            .stdin(Stdio::null())
            .output()
            .unwrap();
        assert!(
            output.status.success() && output.stderr.is_empty(),
            "{words}: {output:?}"
        );
    }
}

#[test]
fn help_has_examples_and_errors_say_what_to_do_next() {
    let said = |words: &[&str]| run(millrace(words), b"").success();
    assert_eq!(
        said(&["--version"]),
        format!("millrace {}\n", env!("CARGO_PKG_VERSION"))
    );
    assert_mentions(
        &said(&["pop", "--help"]),
        &["Examples:\n  millrace pop jobs"],
    );
    let mut bash = Command::new("bash");
    bash.arg("-s");
    let complete = "COMP_WORDS=(millrace topic tr); COMP_CWORD=2; _millrace millrace tr topic; echo $COMPREPLY";
    assert_eq!(
        run(bash, (said(&["completions", "bash"]) + complete).as_bytes()).success(),
        "truncate\n"
    );

    let broker = Setup::new().start();
    assert_mentions(
        broker.cli(&["consume", "absent"], b"").failure(),
        &["next: ", "millrace topic create"],
    );
    let address = broker.address().to_string();
    broker.stop();
    let refused = run(millrace(&["topic", "list", "--server", &address]), b"");
    assert_mentions(refused.failure(), &["next: start a broker"]);
}
