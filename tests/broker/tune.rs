//! `millrace tune`, on this host and on the files of others.

use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::{Exit, Setup, assert_mentions, files_under, millrace, run, skip};

fn tune(dir: &Path, flags: &str) -> Exit {
    let mut command = millrace(&Vec::from_iter(
        ["tune"].into_iter().chain(flags.split_whitespace()),
    ));
    command.current_dir(dir);
    run(command, b"")
}

/// The report, and the script's commands.
fn advise(root: &Path, flags: &str) -> (Value, Vec<String>) {
    let out = tempfile::tempdir().unwrap();
    let exit = tune(
        out.path(),
        &format!("--json --root {} {flags}", root.display()),
    );
    let report = serde_json::from_str(&exit.success()).unwrap();
    let script = std::fs::read_to_string(out.path().join("millrace-host.sh")).unwrap();
    (
        report,
        script
            .lines()
            .filter(|line| line.starts_with("echo"))
            .map(String::from)
            .collect(),
    )
}

fn write(root: &Path, path: &str, text: impl std::fmt::Display) {
    let path = root.join(path);
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::write(path, format!("{text}\n")).unwrap();
}

/// A made-up server with two sockets of four cores and two threads each, on its default settings.
/// The data is on a volume on a drive of the second socket; the network card is on the first.
fn two_sockets(root: &Path) {
    write(root, "sys/devices/system/cpu/online", "0-15");
    write(root, "sys/devices/system/node/node0/cpulist", "0-3,8-11");
    write(root, "sys/devices/system/node/node1/cpulist", "4-7,12-15");
    write(
        root,
        "proc/self/limits",
        "Max locked memory         8388608   8388608   bytes",
    );
    for cpu in 0..16 {
        let file = |name: &str| format!("sys/devices/system/cpu/cpu{cpu}/{name}");
        write(
            root,
            &file("topology/thread_siblings_list"),
            format!("{},{}", cpu % 8, cpu % 8 + 8),
        );
        write(root, &file("cpufreq/scaling_governor"), "powersave");
        write(root, &file("cpuidle/state1/latency"), 2);
        write(root, &file("cpuidle/state2/latency"), 170);
    }
    write(root, "sys/devices/pci1/drive/numa_node", 1);
    write(
        root,
        "sys/devices/pci1/drive/nvme0n1/queue/scheduler",
        "[mq-deadline] none",
    );
    write(
        root,
        "sys/devices/pci1/drive/nvme0n1/queue/write_cache",
        "write back",
    );
    write(
        root,
        "sys/devices/pci1/drive/nvme0n1/nvme0n1p1/partition",
        1,
    );
    write(root, "sys/devices/pci0/card/numa_node", 0);
    write(root, "sys/class/net/eth0/operstate", "up");
    for (irq, cpus) in [(70, "1"), (71, "13")] {
        write(
            root,
            &format!("sys/devices/pci0/card/msi_irqs/{irq}"),
            "msix",
        );
        write(root, &format!("proc/irq/{irq}/smp_affinity_list"), cpus);
    }
    std::fs::create_dir_all(root.join("sys/class/block/dm-0/slaves")).unwrap();
    for (link, target) in [
        (
            "class/block/dm-0/slaves/nvme0n1p1",
            "pci1/drive/nvme0n1/nvme0n1p1",
        ),
        ("devices/pci1/drive/nvme0n1/device", "pci1/drive"),
        ("class/net/eth0/device", "pci0/card"),
    ] {
        symlink(
            root.join("sys/devices").join(target),
            root.join("sys").join(link),
        )
        .unwrap();
    }
}

#[test]
fn on_two_sockets_shards_take_whole_cores_beside_the_disk() {
    let root = tempfile::tempdir().unwrap();
    let root = root.path();
    two_sockets(root);
    let (report, commands) = advise(root, "--disk dm-0");
    assert_eq!(report["cores"], json!([5, 6, 7]));
    let per_cpu = |form: &str| {
        [5, 6, 7].map(|cpu| form.replace('#', &format!("/sys/devices/system/cpu/cpu{cpu}")))
    };
    let expected = [
        &["echo none > /sys/block/nvme0n1/queue/scheduler".to_owned()][..],
        &per_cpu("echo performance > #/cpufreq/scaling_governor"),
        &per_cpu("echo 1 > #/cpuidle/state2/disable"),
        &["echo 0-3,8-11 > /proc/irq/71/smp_affinity_list".to_owned()],
    ];
    assert_eq!(commands, expected.concat());
    let said = [
        "volatile write cache",
        "170 us",
        "CPUs 13-15 share",
        "isolcpus",
        "Locked memory",
        "eth0 is on NUMA node 0",
    ];
    assert_mentions(&report["findings"].to_string(), &said);

    assert_eq!(
        advise(root, "--disk dm-0 --profile throughput").0["cores"],
        json!([1, 2, 3, 4, 5, 6, 7])
    );
    let (shared, commands) = advise(root, "--disk dm-0 --profile shared-host");
    assert_eq!((&shared["cores"], commands.len()), (&json!([7]), 0));
    write(root, "proc/self/status", "Cpus_allowed_list:\t0-1,9");
    assert_eq!(advise(root, "--disk dm-0").0["cores"], json!([1]));
    write(root, "sys/devices/system/cpu/isolated", "6-7,14-15");
    assert_eq!(advise(root, "--disk dm-0").0["cores"], json!([6, 7]));
}

/// Real machines, as the hwloc project recorded them for its own tests.
#[test]
fn recorded_servers_get_one_thread_of_each_core_on_one_node() {
    let recordings = Path::new(env!("CARGO_MANIFEST_DIR")).join("../shared/topologies");
    if !recordings.is_dir() {
        return skip("hwloc's recordings are not part of this repository");
    }
    for (name, flags, cores) in [
        (
            "32em64t-2n8c+dax+nvme+mic+dimms",
            "--disk nvme0n1p1",
            json!([1, 2, 3, 4, 5, 6, 7]),
        ),
        ("32intel64-2p8co2t+8ve", "", json!([1, 2, 3, 4, 5, 6, 7])),
        (
            "40intel64-2g2n4c+pcilocality",
            "--disk sda",
            json!([6, 10, 14, 18, 22, 26, 30, 34, 38]),
        ),
    ] {
        let (root, mut tar) = (tempfile::tempdir().unwrap(), Command::new("tar"));
        tar.arg("-xf")
            .arg(recordings.join(format!("{name}.tar.bz2")));
        tar.arg("--strip-components=1").current_dir(&root);
        run(tar, b"").success();
        assert_eq!(advise(root.path(), flags).0["cores"], cores, "{name}");
    }
}

#[test]
fn on_this_host_each_profile_gives_a_configuration_that_runs() {
    for profile in ["latency", "throughput", "shared-host"] {
        let setup = Setup::new();
        let flags = if profile == "latency" {
            ""
        } else {
            "--no-floor"
        };
        let said = tune(setup.dir(), &format!("--profile {profile} {flags}")).success();
        assert_eq!(said.contains("The floor"), flags.is_empty(), "{said}");
        assert_eq!(files_under(setup.dir()).len(), 2);
        assert_mentions(tune(setup.dir(), "").failure(), &["exists"]);

        let text = std::fs::read_to_string(setup.dir().join("millrace.tuned.toml")).unwrap();
        let tuned: toml::Table = text.parse().unwrap();
        let mut setup = setup.unset("broker.memory");
        for (section, keys) in &tuned {
            for (key, value) in keys.as_table().unwrap() {
                setup = setup.set_toml(&format!("{section}.{key}"), &value.to_string());
            }
        }
        setup.start().client().assert_usable();
    }
}

#[test]
fn what_is_not_there_is_named() {
    let dir = tempfile::tempdir().unwrap();
    for (flags, said) in [
        ("--root .", "no usable CPU"),
        ("--dir absent", "--dir"),
        ("--disk absent", "no disk"),
        ("--card absent", "no network card"),
    ] {
        assert_mentions(tune(dir.path(), flags).failure(), &[said]);
    }
    assert!(files_under(dir.path()).is_empty());
}
