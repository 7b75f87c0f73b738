//! Hosts that restrict the broker: seccomp, resource limits, CPU sets, cgroups and small disks.
//! Each restriction applies to the child process alone.

use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CpuSet, sched_setaffinity};

use crate::support::command::*;
use crate::support::{
    Batch, Broker, Setup, allowed_cores, assert_mentions, eventually, noise, skip,
};

/// Spawns the broker after `restrict`, which may only make system calls.
fn spawn_restricted(
    setup: &Setup,
    restrict: impl FnMut() -> io::Result<()> + Send + Sync + 'static,
) -> Broker {
    let mut command = setup.command();
    // SAFETY: every closure in this file neither allocates nor takes a lock.
    unsafe { command.pre_exec(restrict) };
    setup.spawn(command)
}

fn spawn_limited(setup: &Setup, resource: Resource, soft: u64, hard: Option<u64>) -> Broker {
    let limit = Rlimit {
        current: Some(soft),
        maximum: hard,
    };
    spawn_restricted(setup, move || Ok(setrlimit(resource, limit)?))
}

fn deny_system_call(number: libc::c_long) -> io::Result<()> {
    let step = |code: u32, jf, k| libc::sock_filter {
        code: code as u16,
        jt: 0,
        jf,
        k,
    };
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(
            libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K,
            1,
            number as u32,
        ),
        step(
            libc::BPF_RET,
            0,
            libc::SECCOMP_RET_ERRNO | libc::EPERM as u32,
        ),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog {
        len: steps.len() as u16,
        filter: steps.as_mut_ptr(),
    };
    rustix::thread::set_no_new_privs(true)?;
    let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
    // SAFETY: `program` and its steps outlive the call, which copies them.
    match unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Starts the broker in a mount namespace of its own, after `script`. The mounts end with it.
/// `None`, and a skipped test, where the tests may not mount.
fn start_after_mounting(setup: &Setup, script: &str) -> Option<Broker> {
    let unshared = |script: &str| {
        let mut command = Command::new("unshare");
        command
            .args(["--mount", "sh", "-ec", script])
            .current_dir(setup.dir());
        command
    };
    let trial = unshared(script).output();
    if !trial.as_ref().is_ok_and(|output| output.status.success()) {
        skip(format_args!("cannot mount here: {trial:?}"));
        return None;
    }
    let (mut command, serve) = (
        unshared(&format!("{script}; exec \"$0\" \"$@\"")),
        setup.command(),
    );
    command.arg(serve.get_program()).args(serve.get_args());
    Some(setup.spawn(command).ready())
}

#[test]
fn denied_io_uring_is_named_with_its_fix() {
    for (number, name) in [
        (libc::SYS_io_uring_setup, "(io_uring_setup"),
        (libc::SYS_io_uring_register, "(io_uring_register"),
        (libc::SYS_io_uring_enter, "(io_uring_enter"),
    ] {
        let refusal = spawn_restricted(&Setup::new(), move || deny_system_call(number)).refusal();
        assert_mentions(&refusal, &["io_uring is denied", name, "seccomp"]);
    }
}

#[test]
fn a_tiny_memlock_limit_is_named_with_its_fix() {
    let refusal =
        spawn_limited(&Setup::new(), Resource::Memlock, 64 << 10, Some(64 << 10)).refusal();
    assert_mentions(&refusal, &["memlock", "64 KiB", "512 KiB", "ulimit -l"]);
}

#[test]
fn low_soft_limits_are_raised() {
    for (resource, soft) in [(Resource::Memlock, 4096), (Resource::Nofile, 64)] {
        let broker =
            spawn_limited(&Setup::new(), resource, soft, getrlimit(resource).maximum).ready();
        let mut clients: Vec<_> = (0..100).map(|_| broker.client()).collect();
        clients[99].create("t", 1);
    }
}

#[test]
fn a_crowd_of_clients_cannot_take_the_descriptors_that_the_log_needs() {
    let broker = spawn_limited(&Setup::new().shards(1), Resource::Nofile, 400, Some(400)).ready();
    broker.wait_for_log("broker.max_connections is lowered");
    let mut client = broker.client();
    client.create("t", 1);
    let _crowd: Vec<_> = (0..450)
        .map(|_| std::net::TcpStream::connect(broker.address()))
        .collect();
    for offset in 0..40 {
        assert_eq!(
            client.publish(&Batch::of("t", 0, [noise(offset, 256 << 10)])),
            offset
        );
    }
    assert_eq!(broker.probe("/writable").0, 200);
}

#[test]
fn a_confined_broker_uses_its_allowed_core_and_refuses_another_by_number() {
    let core = *allowed_cores().last().unwrap();
    let mut only = CpuSet::new();
    only.set(core);
    let confined =
        |setup: Setup| spawn_restricted(&setup, move || Ok(sched_setaffinity(None, &only)?));

    let broker = confined(Setup::new().unset("runtime.cores")).ready();
    let mut client = broker.client();
    client.create("t", 3);
    let described = client.json(DESCRIBE_TOPIC, "topic=t");
    assert!(
        described["partitions"]
            .as_array()
            .unwrap()
            .iter()
            .all(|p| p["core"] == core),
        "{described}"
    );

    let forbidden = core.checked_sub(1).unwrap_or(1);
    let refusal = confined(Setup::new().set("runtime.cores", [core, forbidden])).refusal();
    assert_mentions(
        &refusal,
        &[
            "runtime.cores",
            &format!("core {forbidden} "),
            &format!("[{core}]"),
        ],
    );
}

#[test]
fn the_default_memory_fits_the_cgroup() {
    let setup = Setup::new().unset("broker.memory");
    let limit = (400 << 20).to_string();
    std::fs::create_dir_all(setup.dir().join("cgroup/memory")).unwrap();
    for file in ["cgroup/memory.max", "cgroup/memory/memory.limit_in_bytes"] {
        std::fs::write(setup.dir().join(file), &limit).unwrap();
    }
    if let Some(broker) = start_after_mounting(&setup, "mount --bind cgroup /sys/fs/cgroup") {
        broker.wait_for_log(&format!("memory_bytes={}", 300 << 20));
    }
}

#[test]
fn the_default_cores_fit_the_cgroups_cpu_quota() {
    let setup = with_cpu_quota(Setup::new().unset("runtime.cores"), 50_000);
    let script = "mount --bind cgroup /sys/fs/cgroup";
    let Some(broker) = start_after_mounting(&setup, script) else {
        return;
    };
    assert_eq!(broker.metric("millrace_lane_leading"), 1.0);
    broker.stop();
    let chosen = start_after_mounting(&setup.shards(2), script).unwrap();
    assert_eq!(chosen.metric("millrace_lane_leading"), 2.0);
    chosen.wait_for_log("more shards than the CPU quota");
}

#[test]
fn a_shard_polls_only_if_it_may() {
    let polls = |broker: Broker| {
        let mut client = broker.client();
        client.create("t", 1);
        for offset in 0..200 {
            assert_eq!(
                client.publish(&Batch::of("t", 0, [noise(offset, 100)])),
                offset
            );
        }
        broker.metric("millrace_shard_polling_microseconds_total") > 0.0
    };
    let setup = || Setup::new().shards(1);
    assert!(polls(setup().set("runtime.spin", "1ms").start()));
    assert!(!polls(setup().set("runtime.spin", "0s").start()));

    let limited = with_cpu_quota(setup().set("runtime.spin", "auto"), 25_000);
    if let Some(broker) = start_after_mounting(&limited, "mount --bind cgroup /sys/fs/cgroup") {
        assert!(!polls(broker));
    }
}

/// A setup under a cgroup that allows `quota` of each 50,000 microseconds, once it is mounted.
fn with_cpu_quota(setup: Setup, quota: u32) -> Setup {
    std::fs::create_dir_all(setup.dir().join("cgroup/cpu")).unwrap();
    for (file, text) in [
        ("cgroup/cpu.max", format!("{quota} 50000\n")),
        ("cgroup/cpu/cpu.cfs_quota_us", format!("{quota}\n")),
        ("cgroup/cpu/cpu.cfs_period_us", "50000\n".into()),
    ] {
        std::fs::write(setup.dir().join(file), text).unwrap();
    }
    setup
}

#[test]
fn a_store_in_memory_is_warned_of() {
    const WARNING: &str = "is in memory";
    let setup = Setup::new().shards(1).set("store.data_dir", "memory/log");
    let script = "mkdir -p memory; mount -t tmpfs -o size=64m none memory";
    if let Some(mut broker) = start_after_mounting(&setup, script) {
        broker.signal(rustix::process::Signal::TERM);
        let logs = broker.exit().stderr;
        let warnings = Vec::from_iter(logs.lines().filter(|line| line.contains(WARNING)));
        assert_eq!(warnings.len(), 1, "{logs}");
        assert_mentions(warnings[0], &["WARN", "store.data_dir"]);
    }
}

/// NVMe disks and their partitions share a major number, and take minor ones as they appear.
#[test]
fn it_runs_where_the_first_device_of_its_disks_major_number_is_a_partition() {
    let setup = Setup::new().shards(1);
    let major = rustix::fs::major(rustix::fs::stat(setup.dir()).unwrap().st_dev);
    let partition = setup.dir().join(format!("block/{major}:0"));
    std::fs::create_dir_all(&partition).unwrap();
    std::fs::write(partition.join("partition"), "1\n").unwrap();
    let script = "mount --bind block /sys/dev/block";
    let Some(broker) = start_after_mounting(&setup, script) else {
        return;
    };
    let mut client = broker.client();
    client.create("t", 1);
    let values = Vec::from_iter((0..8).map(|seed| noise(seed, 300 << 10)));
    for value in &values {
        client.publish(&Batch::of("t", 0, [value.clone()]));
    }

    // The log is still written directly and durably.
    let process = PathBuf::from(format!("/proc/{}", broker.pid()));
    let flags_of_segment = |entry: std::fs::DirEntry| {
        (entry.path().read_link().ok()?.extension()? == "segment").then_some(())?;
        let info = std::fs::read_to_string(process.join("fdinfo").join(entry.file_name())).ok()?;
        let flags = info.lines().find_map(|line| line.strip_prefix("flags:"))?;
        i32::from_str_radix(flags.trim(), 8).ok()
    };
    let open = process.join("fd").read_dir().unwrap().flatten();
    let wanted = libc::O_DIRECT | libc::O_DSYNC | libc::O_CLOEXEC;
    assert!((open.filter_map(flags_of_segment)).any(|flags| flags & wanted == wanted));

    broker.kill();
    let broker = start_after_mounting(&setup, script).unwrap();
    let records = broker.client().read_all("t", 0).into_iter();
    assert!(records.map(|record| record.value).eq(values));
}

#[test]
fn a_disk_filled_by_someone_else_refuses_publishes_serves_the_rest_and_resumes() {
    fill_and_free("mkfs.ext4 -qF -b 4096 -m 0");
}

/// There even an overwrite needs free space.
#[test]
fn so_does_a_copy_on_write_disk() {
    fill_and_free("mkfs.btrfs -q -m single");
}

fn fill_and_free(format: &str) {
    const IMAGE_BYTES: u64 = 128 << 20;
    let setup = Setup::new()
        .shards(1)
        .set("store.data_dir", "disk/log")
        .set("broker.metadata_dir", "disk/metadata");
    std::fs::File::create(setup.dir().join("image"))
        .unwrap()
        .set_len(IMAGE_BYTES)
        .unwrap();
    let made = Command::new("sh")
        .args(["-c", &format!("{format} image")])
        .current_dir(setup.dir())
        .output();
    if !made.as_ref().is_ok_and(|output| output.status.success()) {
        return skip(format_args!("cannot make the file system: {made:?}"));
    }
    let script = "mkdir -p disk; mount -o loop image disk";
    let Some(broker) = start_after_mounting(&setup, script) else {
        return;
    };
    let mut client = broker.client();
    client.create("t", 1);
    let batch = |offset| Batch::of("t", 0, [noise(offset, 64 << 10)]);
    assert_eq!(client.publish(&batch(0)), 0);

    let ballast = PathBuf::from(format!("/proc/{}/cwd/disk/ballast", broker.pid()));
    let mut file = std::fs::File::create(&ballast).unwrap();
    let block = [1; 4096];
    // A sync frees what the file system had only set aside.
    for _ in 0..3 {
        let filled = (0..IMAGE_BYTES / 4096).find_map(|_| file.write_all(&block).err());
        assert_eq!(filled.unwrap().kind(), io::ErrorKind::StorageFull);
        rustix::fs::syncfs(&file).unwrap();
    }

    let (stored, error) = (1..2000)
        .find_map(|n| Some((n, client.try_publish(&batch(n)).err()?)))
        .unwrap();
    error.assert_is(error.class, "storage_full outcome=not_accepted");
    eventually("/writable to say so", || broker.probe("/writable").0 == 503);
    assert_eq!(client.read_all("t", 0).len() as u64, stored);
    client.create("other", 1);

    drop(file);
    std::fs::remove_file(ballast).unwrap();
    eventually("writes to resume", || {
        client.try_publish(&batch(stored)).is_ok()
    });
    assert_eq!(client.offsets("t", 0), 0..stored + 1);
    eventually("/writable to recover", || {
        broker.probe("/writable").0 == 200
    });
    broker.stop();
}
