//! From a topology to the shards' cores, and to what costs latency on them. It does no I/O.

use std::collections::BTreeSet;

use bytesize::ByteSize;
use serde::Serialize;

use super::topology::Topology;

/// An idle state that takes longer to leave shows in the latency of a fast disk.
const WAKE_US_MAX: u64 = 10;
/// A shard locks up to 12 MiB for its registered buffers. The rest is a margin.
const LOCKED_BYTES_PER_SHARD: u64 = 16 << 20;

#[derive(Debug, Serialize)]
pub struct Finding {
    /// What is so, and what it costs.
    pub problem: String,
    /// Shell commands that fix it until the next boot.
    pub commands: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct Advice {
    pub cores: Vec<usize>,
    /// The rule that chose them.
    pub reason: String,
    pub findings: Vec<Finding>,
}

/// As the kernel and `runtime.cores` spell it: `0-3,8`.
pub fn spell(cpus: impl IntoIterator<Item = usize>) -> String {
    let cpus = Vec::from_iter(BTreeSet::from_iter(cpus));
    let runs = cpus
        .chunk_by(|one, next| one + 1 == *next)
        .map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
    Vec::from_iter(runs).join(",")
}

/// One thread of each physical core, near the disk, and not the core that the kernel favours.
fn choose_cores(host: &Topology, profile: Profile) -> (Vec<usize>, String) {
    let mut rules = Vec::new();
    // Isolated CPUs are outside a process's usual affinity.
    let isolated = Vec::from_iter(
        host.isolated
            .iter()
            .copied()
            .filter(|it| host.cpus.contains_key(it)),
    );
    let uses_isolated = !isolated.is_empty() && profile != Profile::SharedHost;
    let mut cores = if uses_isolated {
        isolated
    } else {
        host.allowed.clone()
    };
    if uses_isolated {
        rules.push("the isolated CPUs".to_owned());
    }
    let mut narrow = |rule: String, keeps: &dyn Fn(usize, &[usize]) -> bool| {
        let kept = Vec::from_iter(cores.iter().copied().filter(|cpu| keeps(*cpu, &cores)));
        if (1..cores.len()).contains(&kept.len()) {
            cores = kept;
            rules.push(rule);
        }
    };
    narrow("one thread of each physical core".into(), &|cpu, all| {
        !host.cpus[&cpu]
            .threads
            .iter()
            .any(|other| *other < cpu && all.contains(other))
    });
    let devices = host
        .disks
        .iter()
        .map(|disk| &disk.device)
        .chain(&host.cards);
    let near = devices
        .filter_map(|it| Some((it.node?, format!("that of {}", it.name))))
        .next();
    let first = host.cpus[&host.allowed[0]]
        .node
        .map(|node| (node, "the first".into()));
    if let Some((node, which)) = near.or(first).filter(|_| profile != Profile::Throughput) {
        narrow(format!("on NUMA node {node}, {which}"), &|cpu, _| {
            host.cpus[&cpu].node == Some(node)
        });
    }
    if !uses_isolated {
        narrow(
            "one core left for interrupts and everything else".into(),
            &|cpu, all| cpu != all[0],
        );
    }
    if profile == Profile::SharedHost {
        narrow(
            "a quarter of those, and four at most".into(),
            &|cpu, all| cpu >= all[all.len() - all.len().div_ceil(4).min(4)],
        );
    }
    rules.extend(rules.is_empty().then(|| "the only CPU".to_owned()));
    (cores, rules.join("; "))
}

struct Review<'a> {
    host: &'a Topology,
    profile: Profile,
    cores: &'a [usize],
    findings: Vec<Finding>,
}

impl Review<'_> {
    /// A host that is shared gets no commands: they would change it for its other users.
    fn find(&mut self, problem: String, commands: impl IntoIterator<Item = String>) {
        let commands = commands
            .into_iter()
            .filter(|_| self.profile != Profile::SharedHost)
            .collect();
        self.findings.push(Finding { problem, commands });
    }

    /// The shards' CPUs and the other threads of their cores.
    fn reserved(&self) -> BTreeSet<usize> {
        (self
            .cores
            .iter()
            .flat_map(|cpu| &self.host.cpus[cpu].threads)
            .copied())
        .collect()
    }

    fn review_cpus(&mut self) {
        let (host, cores) = (self.host, self.cores);
        let dir = |cpu| format!("/sys/devices/system/cpu/cpu{cpu}");
        let is_paced = |cpu: &usize| {
            host.cpus[cpu]
                .governor
                .as_ref()
                .is_some_and(|it| it != "performance")
        };
        let paced = Vec::from_iter(cores.iter().copied().filter(is_paced));
        if !paced.is_empty() {
            self.find(
                format!("The governor slows CPUs {} between requests, so the next one runs on a slow clock.", spell(paced.clone())),
                paced.iter().map(|cpu| format!("echo performance > {}/cpufreq/scaling_governor", dir(*cpu))),
            );
        }
        let states = cores
            .iter()
            .flat_map(|cpu| host.cpus[cpu].idle_states.iter().map(move |it| (*cpu, it)));
        let deep = Vec::from_iter(states.filter(|(_, (_, wake_us))| **wake_us > WAKE_US_MAX));
        if let Some(worst) = deep.iter().map(|(_, (_, wake_us))| wake_us).max() {
            let disable = deep
                .iter()
                .map(|(cpu, (state, _))| format!("echo 1 > {}/cpuidle/{state}/disable", dir(*cpu)));
            let wants_latency = self.profile == Profile::Latency;
            self.find(
                format!("An idle shard takes up to {worst} us to wake from its deepest idle state, twice for each acknowledgement."),
                disable.filter(|_| wants_latency),
            );
        }
        let siblings = Vec::from_iter(
            self.reserved()
                .into_iter()
                .filter(|cpu| !cores.contains(cpu)),
        );
        if !siblings.is_empty() {
            self.find(
                format!(
                    "CPUs {} share their cores with the shards. Whatever runs there slows a shard.",
                    spell(siblings)
                ),
                [],
            );
        }
        if cores.iter().any(|cpu| !host.allowed.contains(cpu)) {
            self.find(format!("Start the broker with `taskset -c {}`, or that CPUAffinity: isolated CPUs are not in a process's usual set.", spell(cores.iter().chain(&host.allowed).copied())), []);
        } else if host.isolated.is_empty()
            && self.profile == Profile::Latency
            && host.cpus.len() > 1
        {
            let list = spell(self.reserved());
            self.find(format!("Other processes may run on the shards' cores, which shows in p99. To keep them off, boot with `isolcpus=managed_irq,domain,{list}`."), []);
        }
        let needed = LOCKED_BYTES_PER_SHARD * cores.len() as u64;
        if let Some(bytes) = host.locked_bytes.filter(|bytes| *bytes < needed) {
            self.find(format!("Locked memory is limited to {}, and registered buffers need {}. Set LimitMEMLOCK=infinity, or `ulimit -l unlimited`.", ByteSize(bytes), ByteSize(needed)), []);
        }
    }

    fn review_disks(&mut self) {
        let host = self.host;
        if host.disks.is_empty() {
            self.find(
                "The disk is unknown, so it was not considered. Name it with --disk.".into(),
                [],
            );
        }
        for disk in &host.disks {
            let name = &disk.device.name;
            if disk.has_volatile_cache {
                let cost = if disk.has_fua {
                    "is forced through it"
                } else {
                    "is followed by a flush of it"
                };
                self.find(format!("{name} has a volatile write cache, and each durable write {cost}. A drive with power-loss protection is faster. Do not mark this one \"write through\": that loses data."), []);
            }
            if disk.is_rotational {
                self.find(format!("{name} says that it rotates. If so, each acknowledgement waits milliseconds for the platter; virtual disks often say so wrongly."), []);
            } else if let Some(scheduler) = disk.scheduler.as_ref().filter(|it| *it != "none") {
                self.find(
                    format!("{name} has the I/O scheduler {scheduler:?}, which adds a queue that it does not need."),
                    [format!("echo none > /sys/block/{name}/queue/scheduler")],
                );
            }
        }
    }

    fn review_devices(&mut self) {
        let (host, reserved) = (self.host, self.reserved());
        let nodes = BTreeSet::from_iter(self.cores.iter().filter_map(|cpu| host.cpus[cpu].node));
        for device in host
            .disks
            .iter()
            .map(|disk| &disk.device)
            .chain(&host.cards)
        {
            if let Some(node) = device
                .node
                .filter(|node| nodes.iter().any(|other| other != node))
            {
                self.find(format!("{} is on NUMA node {node}, and shards on another cross the link between sockets to reach it.", device.name), []);
            }
        }
        // A disk's interrupts belong on the CPU that issued the write, where the kernel keeps them.
        for card in &host.cards {
            let spare = Vec::from_iter(
                host.cpus
                    .keys()
                    .copied()
                    .filter(|cpu| !reserved.contains(cpu)),
            );
            let near = Vec::from_iter(
                spare
                    .iter()
                    .copied()
                    .filter(|cpu| host.cpus[cpu].node == card.node),
            );
            let spare = spell(if near.is_empty() { spare } else { near });
            let on_shards = card
                .interrupts
                .iter()
                .filter(|(_, cpus)| cpus.iter().any(|it| reserved.contains(it)));
            let moves = Vec::from_iter(
                on_shards
                    .map(|(irq, _)| format!("echo {spare} > /proc/irq/{irq}/smp_affinity_list")),
            );
            if !moves.is_empty() && !spare.is_empty() {
                self.find(format!("{} of {}'s interrupts land on the shards' cores. Move them, and keep irqbalance from moving them back.", moves.len(), card.name), moves);
            }
        }
    }
}

/// Whether `mounts`, which is a `mountinfo`, has the device `major:minor` mounted with `discard`.
pub fn discards(mounts: &str, device: &str) -> bool {
    mounts.lines().any(|line| {
        let options = line.rsplit(' ').next().unwrap_or_default();
        line.split(' ').nth(2) == Some(device) && options.split(',').any(|it| it == "discard")
    })
}

/// `file_system` is that of the data, if it is known.
pub fn advise(
    host: &Topology,
    profile: Profile,
    file_system: Option<&str>,
    discards: bool,
) -> Advice {
    let (cores, reason) = choose_cores(host, profile);
    let mut review = Review {
        host,
        profile,
        cores: &cores,
        findings: Vec::new(),
    };
    match file_system {
        None | Some("ext4" | "xfs") => {}
        Some(name @ ("tmpfs" | "ramfs")) => review.find(format!("The directory is on {name}: nothing there survives a power loss."), []),
        Some(name) => review.find(format!("The directory is on {name}. Only ext4 and XFS are known to overwrite a block in place, with one write."), []),
    }
    if discards {
        let problem = "The file system is mounted with discard, so writes wait while a removed file is trimmed. Mount it with nodiscard, and enable fstrim.timer.";
        review.find(problem.into(), []);
    }
    review.review_disks();
    review.review_cpus();
    review.review_devices();
    let findings = review.findings;
    Advice {
        cores,
        reason,
        findings,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Profile {
    /// Dedicated cores near the disk, without deep idle states
    Latency,
    /// Every physical core but one
    Throughput,
    /// A few cores, little memory, and no change to the host
    SharedHost,
}

impl Profile {
    /// Each ends in its `[runtime]` section, to which the cores are added.
    pub fn settings(self) -> &'static str {
        match self {
            Self::Latency => include_str!("../../../tuning/latency.toml"),
            Self::Throughput => include_str!("../../../tuning/throughput.toml"),
            Self::SharedHost => include_str!("../../../tuning/shared-host.toml"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_mount_of_that_device_with_that_option_discards() {
        let mounts = "29 1 254:0 / / rw - ext4 /dev/vda rw,discard\n\
                      30 1 259:1 / /data rw - xfs /dev/nvme0n1p1 rw,nodiscard";
        assert_eq!(
            ["254:0", "259:1", "8:0"].map(|it| discards(mounts, it)),
            [true, false, false]
        );
    }
}
