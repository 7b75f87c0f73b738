//! Facts about the host, which are recorded with every result.

use std::fs;
use std::io;
use std::path::Path;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use serde::Serialize;

/// `USER_HZ`, the unit of times under `/proc`.
const TICKS_PER_SECOND: f64 = 100.0;

#[derive(Debug, Serialize)]
pub struct Machine {
    pub kernel: String,
    pub cpu: String,
    pub cores: usize,
    memory_bytes: Option<u64>,
    pub file_system: String,
    /// False when the directory is in memory, where a sync costs nothing and promises nothing.
    pub real_disk: bool,
}

impl Machine {
    pub fn describe(dir: &Path, cores: usize) -> io::Result<Self> {
        let file_system = match rustix::fs::statfs(dir)?.f_type as u32 {
            0xEF53 => "ext4".to_owned(),
            0x5846_5342 => "xfs".to_owned(),
            0x9123_683E => "btrfs".to_owned(),
            0x2FC1_2FC1 => "zfs".to_owned(),
            0x794C_7630 => "overlayfs".to_owned(),
            0x6969 => "nfs".to_owned(),
            0x0102_1994 => "tmpfs".to_owned(),
            0x8584_58F6 => "ramfs".to_owned(),
            other => format!("{other:#x}"),
        };
        Ok(Self {
            kernel: rustix::system::uname()
                .release()
                .to_string_lossy()
                .into_owned(),
            cpu: proc_field("/proc/cpuinfo", "model name").unwrap_or_else(|| "unknown".to_owned()),
            cores,
            memory_bytes: proc_bytes("/proc/meminfo", "MemTotal"),
            real_disk: !["tmpfs", "ramfs"].contains(&file_system.as_str()),
            file_system,
        })
    }
}

fn proc_field(path: &str, name: &str) -> Option<String> {
    let text = fs::read_to_string(path).ok()?;
    let mut fields = text.lines().filter_map(|line| line.split_once(':'));
    Some(
        fields
            .find(|(key, _)| key.trim() == name)?
            .1
            .trim()
            .to_owned(),
    )
}

/// A `name: N kB` line of a file under `/proc`.
pub fn proc_bytes(path: &str, name: &str) -> Option<u64> {
    Some(
        proc_field(path, name)?
            .strip_suffix(" kB")?
            .parse::<u64>()
            .ok()?
            * 1024,
    )
}

/// The CPU time of all of a process's threads, the kernel's I/O workers included.
pub fn cpu_seconds(pid: u32) -> Option<f64> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let user_and_system = stat.rsplit_once(") ")?.1.split(' ').skip(11).take(2);
    let ticks: Option<u64> = user_and_system.map(|ticks| ticks.parse::<u64>().ok()).sum();
    Some(ticks? as f64 / TICKS_PER_SECOND)
}

pub fn free_bytes(dir: &Path) -> io::Result<u64> {
    let stat = rustix::fs::statvfs(dir)?;
    Ok(stat.f_bavail.saturating_mul(stat.f_frsize))
}

pub fn allowed_cores() -> io::Result<Vec<usize>> {
    let set = sched_getaffinity(None)?;
    Ok((0..CpuSet::MAX_CPU)
        .filter(|core| set.is_set(*core))
        .collect())
}

/// Confines the calling thread, and the threads and processes that it starts from now on.
pub fn pin(cores: &[usize]) -> io::Result<()> {
    let mut set = CpuSet::new();
    cores.iter().for_each(|core| set.set(*core));
    Ok(sched_setaffinity(None, &set)?)
}
