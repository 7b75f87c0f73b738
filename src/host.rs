//! What the host allows this process: cores, memory, descriptors, locked memory and io_uring.
//!
//! The executors panic on a host that cannot run them, so every such cause is found here first.

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu};

const MEMLOCK_BYTES_MIN: u64 = 512 << 10;
const KERNEL_MIN: (u32, u32) = (5, 8);
const MEMLOCK_FIX: &str = "raise it with `ulimit -l unlimited`, systemd's \
    `LimitMEMLOCK=infinity` or Docker's `--ulimit memlock=-1`";

#[derive(Debug, thiserror::Error)]
pub(crate) enum HostError {
    #[error("Linux {release} is too old: io_uring as Millrace uses it needs 5.8 or later")]
    OldKernel { release: String },
    #[error(
        "io_uring is denied ({call}: {source}); allow io_uring_setup, io_uring_enter and \
         io_uring_register in the seccomp profile (Docker's default one denies them), and check \
         that the sysctl kernel.io_uring_disabled is 0"
    )]
    UringDenied {
        call: &'static str,
        source: io::Error,
    },
    #[error("io_uring cannot start ({call}: {source})")]
    UringFailed {
        call: &'static str,
        source: io::Error,
    },
    #[error(
        "the locked memory limit (memlock) is {} KiB, and io_uring needs at least {} KiB; \
         {MEMLOCK_FIX}", .bytes >> 10, MEMLOCK_BYTES_MIN >> 10
    )]
    MemlockTooSmall { bytes: u64 },
    #[error(
        "io_uring got no memory: this user's processes have used up the locked memory limit \
         (memlock) of {} KiB; {MEMLOCK_FIX}", .bytes >> 10
    )]
    MemlockUsedUp { bytes: u64 },
    #[error("cannot read the cores this process may use: {0}")]
    Affinity(io::Error),
}

/// The limits that defaults are drawn from.
#[derive(Clone, Debug)]
pub(crate) struct Host {
    /// In rising order.
    pub cores: Vec<usize>,
    /// How many cores' time the cgroup allows, rounded down.
    pub cpu_quota: Option<usize>,
    /// Where the scheduler has put this process.
    pub current_core: usize,
    /// The smaller of RAM and the cgroup's limit.
    pub memory_bytes: u64,
    pub descriptors: u64,
}

impl Host {
    /// Raises the soft limits to the hard ones, and checks that executors can run.
    pub fn prepare() -> Result<Self, HostError> {
        let descriptors = raise(Resource::Nofile);
        let memlock_bytes = raise(Resource::Memlock);
        let release = rustix::system::uname()
            .release()
            .to_string_lossy()
            .into_owned();
        if kernel_version(&release).is_some_and(|version| version < KERNEL_MIN) {
            return Err(HostError::OldKernel { release });
        }
        if memlock_bytes < MEMLOCK_BYTES_MIN {
            return Err(HostError::MemlockTooSmall {
                bytes: memlock_bytes,
            });
        }
        probe_uring().map_err(|(call, source)| match source.raw_os_error() {
            Some(libc::EPERM | libc::EACCES | libc::ENOSYS) => {
                HostError::UringDenied { call, source }
            }
            Some(libc::ENOMEM) => HostError::MemlockUsedUp {
                bytes: memlock_bytes,
            },
            _ => HostError::UringFailed { call, source },
        })?;

        let allowed = sched_getaffinity(None).map_err(|errno| HostError::Affinity(errno.into()))?;
        let system = rustix::system::sysinfo();
        let ram_bytes = system.totalram.saturating_mul(system.mem_unit.into());
        let membership = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        let root = Path::new("/sys/fs/cgroup");
        let cgroup_bytes = cgroup_memory_bytes(root, &membership);
        Ok(Self {
            cores: (0..CpuSet::MAX_CPU)
                .filter(|&core| allowed.is_set(core))
                .collect(),
            cpu_quota: cgroup_cpu_quota(root, &membership),
            current_core: sched_getcpu(),
            memory_bytes: ram_bytes.min(cgroup_bytes.unwrap_or(u64::MAX)),
            descriptors,
        })
    }

    /// As many cores as the quota pays for. They start at the current one, so that the containers
    /// of one host do not all choose the same.
    pub fn default_cores(&self) -> Vec<usize> {
        let mut cores = self.cores.clone();
        cores.rotate_left(self.cores.partition_point(|core| *core < self.current_core));
        cores.truncate(self.cpu_quota.map_or(usize::MAX, |quota| quota.max(1)));
        cores.sort_unstable();
        cores
    }
}

/// Whether `dir` is on tmpfs or ramfs.
pub(crate) fn is_in_memory(dir: &Path) -> bool {
    const MAGIC_NUMBERS: [u32; 2] = [0x0102_1994, 0x8584_58f6];
    rustix::fs::statfs(dir).is_ok_and(|found| MAGIC_NUMBERS.contains(&(found.f_type as u32)))
}

/// Raises this process's soft limits, and checks that the host can run io_uring executors.
pub fn prepare_host() -> io::Result<()> {
    Host::prepare().map(drop).map_err(io::Error::other)
}

/// Returns the limit that holds afterwards.
fn raise(resource: Resource) -> u64 {
    let maximum = getrlimit(resource).maximum;
    // A refusal leaves the old limit, which the caller judges.
    let _ = setrlimit(
        resource,
        Rlimit {
            current: maximum,
            maximum,
        },
    );
    getrlimit(resource).current.unwrap_or(u64::MAX)
}

fn kernel_version(release: &str) -> Option<(u32, u32)> {
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(str::parse);
    Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
}

/// Makes each of the three io_uring calls once, since a filter may deny any of them.
fn probe_uring() -> Result<(), (&'static str, io::Error)> {
    const REGISTER_PROBE: usize = 8;
    let checked = |call, result: libc::c_long| match result {
        ..0 => Err((call, io::Error::last_os_error())),
        _ => Ok(result),
    };
    let mut parameters = [0_u64; 15];
    // SAFETY: `parameters` has the 120 zeroed bytes of an `io_uring_params`.
    let ring = unsafe { libc::syscall(libc::SYS_io_uring_setup, 2_usize, parameters.as_mut_ptr()) };
    let ring = checked("io_uring_setup", ring)?;
    // SAFETY: the call returned a new descriptor, which nothing else owns.
    let ring = unsafe { OwnedFd::from_raw_fd(ring as i32) };
    let (fd, zero) = (libc::c_long::from(ring.as_raw_fd()), 0_usize);
    let mut probe = [0_u64; 2];
    let probe = probe.as_mut_ptr();
    // SAFETY: `probe` has the 16 zeroed bytes of an `io_uring_probe` with room for no operations.
    let result =
        unsafe { libc::syscall(libc::SYS_io_uring_register, fd, REGISTER_PROBE, probe, zero) };
    checked("io_uring_register", result)?;
    // SAFETY: nothing is submitted or awaited, and the only pointer is null.
    let result =
        unsafe { libc::syscall(libc::SYS_io_uring_enter, fd, zero, zero, zero, zero, zero) };
    checked("io_uring_enter", result).map(drop)
}

/// The directories of the cgroups in `membership` and of their ancestors: in v2, and in v1 under
/// `controller`. A container may see only the top of its own hierarchy, so some may not exist.
fn cgroup_dirs(root: &Path, membership: &str, controller: &str) -> Vec<PathBuf> {
    let mut dirs = Vec::new();
    for line in membership.lines() {
        let (mount, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => (root.to_owned(), group),
            [_, controllers, group] if controllers.split(',').any(|name| name == controller) => {
                (root.join(controller), group)
            }
            _ => continue,
        };
        let levels = Path::new(group.trim_start_matches('/')).ancestors();
        dirs.extend(levels.map(|level| mount.join(level)));
    }
    dirs
}

/// The numbers in a file. None if it is missing, or says `max` or -1 for no limit.
fn numbers(file: PathBuf) -> Option<Vec<u64>> {
    let text = std::fs::read_to_string(file).ok()?;
    text.split_whitespace()
        .map(|word| word.parse().ok())
        .collect()
}

/// The tightest limit.
fn cgroup_memory_bytes(root: &Path, membership: &str) -> Option<u64> {
    let limit = |dir: PathBuf| {
        numbers(dir.join("memory.max")).or_else(|| numbers(dir.join("memory.limit_in_bytes")))
    };
    let dirs = cgroup_dirs(root, membership, "memory");
    dirs.into_iter().filter_map(limit).flatten().min()
}

/// The tightest quota. A shard that is throttled stalls, so a part of a core does not count.
fn cgroup_cpu_quota(root: &Path, membership: &str) -> Option<usize> {
    let quota = |dir: PathBuf| {
        let file = |name| numbers(dir.join(name));
        let v1 = || Some([file("cpu.cfs_quota_us")?, file("cpu.cfs_period_us")?].concat());
        match file("cpu.max").or_else(v1)?[..] {
            [quota, period] => Some(quota.checked_div(period)? as usize),
            _ => None,
        }
    };
    let dirs = cgroup_dirs(root, membership, "cpu");
    dirs.into_iter().filter_map(quota).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_limit_among_a_cgroup_and_its_ancestors_holds() {
        let root = tempfile::tempdir().unwrap();
        for (file, limit) in [
            ("a/memory.max", "2000\n"),
            ("a/b/memory.max", "max\n"),
            ("a/b/c/memory.max", "3000\n"),
            ("memory/memory.limit_in_bytes", "1000\n"),
            ("a/cpu.max", "250000 100000\n"),
            ("a/b/cpu.max", "max 100000\n"),
            ("a/b/c/cpu.max", "400000 100000\n"),
            ("cpu/cpu.cfs_quota_us", "-1\n"),
            ("cpu/cpu.cfs_period_us", "100000\n"),
            ("cpu/half/cpu.cfs_quota_us", "50000\n"),
            ("cpu/half/cpu.cfs_period_us", "100000\n"),
        ] {
            let path = root.path().join(file);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, limit).unwrap();
        }
        let limit = |membership| cgroup_memory_bytes(root.path(), membership);
        assert_eq!(limit("0::/a/b/c\n"), Some(2000));
        assert_eq!(
            limit("5:cpu:/a\n4:memory:/docker/unseen\n0::/\n"),
            Some(1000)
        );
        assert_eq!(limit("0::/elsewhere\n"), None);
        let quota = |membership| cgroup_cpu_quota(root.path(), membership);
        assert_eq!(quota("0::/a/b/c\n"), Some(2));
        assert_eq!(quota("3:cpu,cpuacct:/half\n0::/\n"), Some(0));
        assert_eq!(quota("3:cpu,cpuacct:/\n2:cpuset:/half\n0::/\n"), None);
    }

    #[test]
    fn a_quota_takes_its_cores_from_the_current_one_on() {
        let cores = |cpu_quota, current_core| {
            let host = Host {
                cores: (0..64).collect(),
                cpu_quota,
                current_core,
                memory_bytes: 0,
                descriptors: 0,
            };
            host.default_cores()
        };
        assert_eq!(cores(Some(2), 17), [17, 18]);
        assert_eq!(cores(Some(2), 63), [0, 63]);
        assert_eq!(cores(Some(0), 17), [17]);
        assert_eq!(cores(Some(100), 17), Vec::from_iter(0..64));
        assert_eq!(cores(None, 17), Vec::from_iter(0..64));
    }

    #[test]
    fn kernel_versions_compare_as_numbers() {
        assert!(kernel_version("5.15.0-91-generic").unwrap() > KERNEL_MIN);
        assert!(kernel_version("5.4-rc1").unwrap() < KERNEL_MIN);
    }
}
