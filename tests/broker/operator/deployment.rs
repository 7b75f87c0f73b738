//! The systemd unit and the seccomp profile.

use std::os::unix::net::UnixDatagram;
use std::process::Command;

use crate::support::{PATIENCE, Setup, assert_mentions, binary, has_tool, project_file, run};

fn analyze(words: &[&str]) -> String {
    let mut command = Command::new("systemd-analyze");
    command.args(words);
    let exit = run(command, b"");
    exit.success() + &exit.stderr
}

#[test]
fn systemd_accepts_the_unit_and_finds_it_hardened() {
    if !has_tool("systemd-analyze") {
        return;
    }
    let setup = Setup::new();
    let unit = std::fs::read_to_string(project_file("tuning/millrace.service")).unwrap();
    let path = setup.dir().join("millrace.service");
    std::fs::write(
        &path,
        unit.replace("/usr/bin/millrace", binary().to_str().unwrap()),
    )
    .unwrap();
    let path = path.to_str().unwrap();
    // It only warns of a key that it does not know.
    let said = analyze(&["verify", "--man=no", path]);
    assert!(!said.contains("millrace"), "{said}");
    analyze(&["security", "--offline=true", "--threshold=20", path]);
}

#[test]
fn the_service_manager_hears_of_readiness_and_of_the_stop() {
    let setup = Setup::new();
    // A socket's path must be short.
    let dir = tempfile::tempdir().unwrap();
    let manager = UnixDatagram::bind(dir.path().join("notify")).unwrap();
    manager.set_read_timeout(Some(PATIENCE)).unwrap();
    let hear = || {
        let mut message = [0; 64];
        let bytes = manager.recv(&mut message).unwrap();
        String::from_utf8_lossy(&message[..bytes]).trim().to_owned()
    };
    let mut command = setup.command();
    command.env("NOTIFY_SOCKET", dir.path().join("notify"));
    let broker = setup.spawn(command);
    assert_eq!(hear(), "READY=1");
    assert_eq!(broker.probe("/ready").0, 200);
    broker.stop();
    assert_eq!(hear(), "STOPPING=1");
}

/// `command` under the container profile, less the calls whose names have `denied`.
fn confined(command: &Command, denied: &str) -> Command {
    let mut outer = Command::new("/usr/bin/python3");
    outer
        .arg(project_file("tests/clients/confine.py"))
        .arg(project_file("tuning/seccomp.json"));
    outer
        .arg(denied)
        .arg(command.get_program())
        .args(command.get_args());
    outer.current_dir(command.get_current_dir().unwrap());
    outer
}

#[test]
fn a_broker_works_under_the_seccomp_profile_and_says_why_not_without_io_uring() {
    let bindings = Command::new("/usr/bin/python3")
        .args(["-c", "import seccomp"])
        .output();
    if !bindings.is_ok_and(|output| output.status.success()) && !has_tool("python3-seccomp") {
        return;
    }
    let setup = Setup::new();
    let refusal = setup
        .spawn(confined(&setup.command(), "io_uring"))
        .refusal();
    assert_mentions(&refusal, &["io_uring"]);

    let broker = setup.spawn(confined(&setup.command(), "nothing")).ready();
    for words in [
        "topic create t --set retention_bytes=1MiB",
        "produce t",
        "consume t --group g",
        "backup -",
        "topic delete t",
    ] {
        let input = ("x".repeat(1000) + "\n").repeat(8000);
        broker
            .cli(&Vec::from_iter(words.split(' ')), input.as_bytes())
            .success();
    }
    crate::support::eventually("cleaning", || {
        broker.metric("millrace_cleaner_freed_bytes_total") > 0.0
    });
    assert_eq!(broker.metric("millrace_background_errors_total"), 0.0);
    broker.stop();
}
