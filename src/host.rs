//! What the host allows this process: cores, memory, descriptors, locked memory and io_uring.
//!
//! The executors panic on a host that cannot run them, so every such cause is found here first.

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::path::Path;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CpuSet, sched_getaffinity};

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
        let cgroup_bytes = cgroup_memory_bytes(Path::new("/sys/fs/cgroup"), &membership);
        Ok(Self {
            cores: (0..CpuSet::MAX_CPU)
                .filter(|&core| allowed.is_set(core))
                .collect(),
            memory_bytes: ram_bytes.min(cgroup_bytes.unwrap_or(u64::MAX)),
            descriptors,
        })
    }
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

/// The tightest memory limit on the cgroups in `membership` and their ancestors, v1 or v2.
///
/// A container may see only the top of its own hierarchy, so missing levels are passed over.
fn cgroup_memory_bytes(root: &Path, membership: &str) -> Option<u64> {
    let mut limits = Vec::new();
    for line in membership.lines() {
        let (mount, file, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => (root.to_owned(), "memory.max", group),
            [_, controllers, group] if controllers.split(',').any(|name| name == "memory") => {
                (root.join("memory"), "memory.limit_in_bytes", group)
            }
            _ => continue,
        };
        for level in Path::new(group.trim_start_matches('/')).ancestors() {
            let text = std::fs::read_to_string(mount.join(level).join(file)).unwrap_or_default();
            limits.extend(text.trim().parse::<u64>());
        }
    }
    limits.into_iter().min()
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
    }

    #[test]
    fn kernel_versions_compare_as_numbers() {
        assert!(kernel_version("5.15.0-91-generic").unwrap() > KERNEL_MIN);
        assert!(kernel_version("5.4-rc1").unwrap() < KERNEL_MIN);
    }
}
