//! What `/sys` and `/proc` say of a host. A file that is absent means that nothing is known.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde::Serialize;

/// More CPUs than Linux supports.
const CPUS_MAX: usize = 1 << 14;

#[derive(Debug, Serialize)]
pub struct Cpu {
    /// `None` without NUMA.
    pub node: Option<usize>,
    /// The threads of its physical core, itself among them.
    pub threads: Vec<usize>,
    pub governor: Option<String>,
    /// For each idle state that is enabled: its directory's name, and microseconds to wake.
    pub idle_states: BTreeMap<String, u64>,
}

/// A disk or a network card.
#[derive(Debug, Serialize)]
pub struct Device {
    pub name: String,
    pub node: Option<usize>,
    /// The CPUs that may get each of its interrupts.
    pub interrupts: BTreeMap<u32, Vec<usize>>,
}

#[derive(Debug, Serialize)]
pub struct Disk {
    #[serde(flatten)]
    pub device: Device,
    pub scheduler: Option<String>,
    pub has_volatile_cache: bool,
    /// Whether one write can be forced through that cache, without a flush after it.
    pub has_fua: bool,
    pub is_rotational: bool,
}

#[derive(Debug, Serialize)]
pub struct Topology {
    /// Those that are online.
    pub cpus: BTreeMap<usize, Cpu>,
    /// Those that this process may use.
    pub allowed: Vec<usize>,
    pub isolated: Vec<usize>,
    pub memory_bytes: Option<u64>,
    /// The hard limit. `None` is unlimited.
    pub locked_bytes: Option<u64>,
    pub disks: Vec<Disk>,
    pub cards: Vec<Device>,
}

fn text(path: impl AsRef<Path>) -> Option<String> {
    Some(
        fs::read_to_string(path)
            .ok()?
            .trim_matches(['\0', '\n', ' '])
            .to_owned(),
    )
}

fn number<T: std::str::FromStr>(path: impl AsRef<Path>) -> Option<T> {
    text(path)?.parse().ok()
}

/// The rest of the first line that starts with `start`, as words.
fn words_after(path: PathBuf, start: &str) -> Option<Vec<String>> {
    let text = text(path)?;
    let rest = text.lines().find_map(|line| line.strip_prefix(start))?;
    Some(rest.split_whitespace().map(String::from).collect())
}

/// Sorted. Names that a shell or a terminal could take for more than a name are left out.
fn names(dir: impl AsRef<Path>) -> Vec<String> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let mut names =
        Vec::from_iter(entries.filter_map(|entry| entry.file_name().into_string().ok()));
    names.retain(|name| {
        name.bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"-_.:".contains(&byte))
    });
    names.sort();
    names
}

/// The numbers of the entries named `prefix` and a number.
fn numbered(dir: impl AsRef<Path>, prefix: &str) -> Vec<usize> {
    let number = |name: String| name.strip_prefix(prefix)?.parse().ok();
    names(dir).into_iter().filter_map(number).collect()
}

/// Such as `0-3,8`.
fn parse_list(text: &str) -> Vec<usize> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse().ok()?..=CPUS_MAX.min(last.parse().ok()?))
    };
    text.split(',').filter_map(range).flatten().collect()
}

fn list(path: impl AsRef<Path>) -> Option<Vec<usize>> {
    text(path).as_deref().map(parse_list)
}

impl Topology {
    /// `root` is `/`, or a copy of another host's files. `disk` is a name in `/sys/class/block`,
    /// or `MAJOR:MINOR`. Without `card`, it takes every physical one that is up.
    pub fn read(root: &Path, disk: Option<&str>, card: Option<&str>) -> Result<Self, String> {
        let system = root.join("sys/devices/system");
        let online =
            list(system.join("cpu/online")).unwrap_or_else(|| numbered(system.join("cpu"), "cpu"));
        let cpus = BTreeMap::from_iter(online.into_iter().map(|cpu| (cpu, read_cpu(&system, cpu))));
        let status = words_after(root.join("proc/self/status"), "Cpus_allowed_list:");
        let status = status.map(|words| parse_list(&words.concat()));
        let is_allowed = |cpu: &usize| status.as_ref().is_none_or(|allowed| allowed.contains(cpu));
        let allowed = Vec::from_iter(cpus.keys().copied().filter(is_allowed));
        if allowed.is_empty() {
            return Err(format!("{:?} lists no usable CPU", system.join("cpu")));
        }
        let word = |file, start, at: usize| {
            words_after(root.join(file), start)?
                .get(at)?
                .parse::<u64>()
                .ok()
        };
        let cards = read_cards(root, card);
        if let Some(card) = card.filter(|_| cards.is_empty()) {
            return Err(format!("there is no network card {card:?}"));
        }
        let block = |disk: &str| match disk.contains(':') {
            true => root.join("sys/dev/block").join(disk),
            false => root.join("sys/class/block").join(disk),
        };
        Ok(Self {
            cpus,
            allowed,
            isolated: list(system.join("cpu/isolated")).unwrap_or_default(),
            memory_bytes: word("proc/meminfo", "MemTotal:", 0).map(|kib| kib.saturating_mul(1024)),
            locked_bytes: word("proc/self/limits", "Max locked memory", 1),
            disks: disk.map_or(Vec::new(), |disk| read_disks(root, &block(disk), 4)),
            cards,
        })
    }
}

fn read_cpu(system: &Path, cpu: usize) -> Cpu {
    let dir = system.join(format!("cpu/cpu{cpu}"));
    let has_it = |node: &usize| {
        list(system.join(format!("node/node{node}/cpulist")))
            .is_some_and(|cpus| cpus.contains(&cpu))
    };
    let idle_state = |name: String| {
        let state = dir.join("cpuidle").join(&name);
        let is_enabled = number(state.join("disable")) != Some(1);
        Some((name, number(state.join("latency")).filter(|_| is_enabled)?))
    };
    Cpu {
        node: numbered(system.join("node"), "node")
            .into_iter()
            .find(has_it),
        threads: list(dir.join("topology/thread_siblings_list")).unwrap_or(vec![cpu]),
        governor: text(dir.join("cpufreq/scaling_governor")),
        idle_states: names(dir.join("cpuidle"))
            .into_iter()
            .filter_map(idle_state)
            .collect(),
    }
}

/// Its node and interrupts are those of the nearest device above it that has them.
fn read_device(root: &Path, name: String, dir: &Path) -> Device {
    let real = dir.join("device").canonicalize().unwrap_or_default();
    let above = || {
        real.ancestors()
            .take_while(|dir| dir.is_absolute() && !dir.ends_with("devices"))
    };
    let interrupts = above()
        .map(|dir| numbered(dir.join("msi_irqs"), ""))
        .find(|it| !it.is_empty());
    let cpus_of = |irq: usize| {
        let file =
            |name| list(root.join(format!("proc/irq/{irq}/{name}"))).filter(|it| !it.is_empty());
        Some((
            irq as u32,
            file("effective_affinity_list").or_else(|| file("smp_affinity_list"))?,
        ))
    };
    Device {
        name,
        node: above().find_map(|dir| number(dir.join("numa_node"))),
        interrupts: interrupts
            .into_iter()
            .flatten()
            .filter_map(cpus_of)
            .collect(),
    }
}

/// The physical disks under a partition, a volume or an array.
fn read_disks(root: &Path, block: &Path, depth: u8) -> Vec<Disk> {
    let Ok(mut dir) = block.canonicalize() else {
        return Vec::new();
    };
    if dir.join("partition").exists() {
        dir.pop();
    }
    let members = names(dir.join("slaves"));
    if !members.is_empty() && depth > 0 {
        let member = |name: &String| read_disks(root, &dir.join("slaves").join(name), depth - 1);
        return members.iter().flat_map(member).collect();
    }
    let is_it = |name: &String| dir.ends_with(name);
    let name = dir
        .parent()
        .and_then(|parent| names(parent).into_iter().find(is_it));
    let queue = |file: &str| text(dir.join("queue").join(file)).unwrap_or_default();
    Vec::from_iter(name.map(|name| {
        Disk {
            device: read_device(root, name, &dir),
            scheduler: queue("scheduler")
                .split(['[', ']'])
                .nth(1)
                .map(String::from),
            has_volatile_cache: queue("write_cache") == "write back",
            has_fua: queue("fua") == "1",
            is_rotational: queue("rotational") == "1",
        }
    }))
}

fn read_cards(root: &Path, wanted: Option<&str>) -> Vec<Device> {
    let class = root.join("sys/class/net");
    let card = |name: String| {
        let dir = class.join(&name);
        let is_used = || {
            dir.join("device").exists() && text(dir.join("operstate")).is_none_or(|it| it != "down")
        };
        (wanted.map_or_else(is_used, |wanted| wanted == name))
            .then(|| read_device(root, name, &dir))
    };
    names(&class).into_iter().filter_map(card).collect()
}
