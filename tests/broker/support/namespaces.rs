//! Network namespaces, joined by a bridge, between which a test can drop packets.
//!
//! The namespaces have no names, and the host's own network is not touched. Each lives only while
//! this process holds it or a child runs in it, and children die with the test: so none is left
//! behind, however the test ends.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::process::{Signal, set_parent_process_death_signal};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::{Broker, Setup, has_tool, run, skip};

/// While it lives, the thread that made it, and all that it starts, is on the bridge.
pub struct Namespaces {
    home: File,
    bridge: File,
    nodes: Vec<File>,
}

impl Namespaces {
    /// `None`, having said why, on a host that cannot make them.
    pub fn new(count: u32) -> Option<Self> {
        for (tool, package) in [("ip", "iproute2"), ("nft", "nftables")] {
            if Command::new(tool).arg("-V").output().is_err() {
                skip(format!("`{tool}` is not on PATH; install {package}"));
                return None;
            }
        }
        let home = current();
        let bridge = enter_new().inspect_err(|error| {
            skip(format!("network namespaces need root: {error}"));
        });
        let mut all = Self {
            bridge: bridge.ok()?,
            home,
            nodes: Vec::new(),
        };
        ip("link set lo up\nlink add hub type bridge\nlink set hub up");
        ip(&format!("address add {}/24 dev hub", Self::host(254)));
        for id in 1..=count {
            let node = enter_new().unwrap();
            let path = format!("/proc/{}/fd/{}", std::process::id(), node.as_raw_fd());
            enter(&all.bridge);
            ip(&format!(
                "link add port{id} type veth peer name eth0 netns {path}"
            ));
            ip(&format!("link set port{id} master hub up"));
            all.nodes.push(node);
            let address = format!("address add {}/24 dev eth0", Self::host(id));
            all.inside(id, || {
                ip(&format!("link set lo up\n{address}\nlink set eth0 up"))
            });
        }
        Some(all)
    }

    /// From a range that is set aside for documentation.
    pub fn host(id: u32) -> String {
        format!("192.0.2.{id}")
    }

    /// Starts a broker in the namespace of node `id`.
    pub fn start(&self, id: u32, setup: &Setup) -> Broker {
        let mut command = setup.command();
        let die_with_test = || Ok(set_parent_process_death_signal(Some(Signal::KILL))?);
        // SAFETY: the closure makes one system call, and allocates nothing.
        unsafe { command.pre_exec(die_with_test) };
        self.inside(id, || setup.spawn(command)).ready()
    }

    /// Has node `to` drop the packets from node `from` that match an nftables `condition`.
    pub fn block(&self, from: u32, to: u32, condition: &str) {
        self.filter(from, to, &format!("{condition} drop"));
    }

    /// As [`Namespaces::block`], but node `to` answers each such TCP packet with a reset.
    pub fn reset(&self, from: u32, to: u32, condition: &str) {
        self.filter(from, to, &format!("{condition} reject with tcp reset"));
    }

    fn filter(&self, from: u32, to: u32, rule: &str) {
        let rules = format!(
            "add table ip faults\n\
             add chain ip faults input {{ type filter hook input priority 0; }}\n\
             add rule ip faults input ip saddr {} {rule}\n",
            Self::host(from)
        );
        self.inside(to, || nft(&rules));
    }

    pub fn heal(&self) {
        for id in 1..=self.nodes.len() as u32 {
            self.inside(id, || nft("add table ip faults\ndelete table ip faults\n"));
        }
    }

    fn inside<T>(&self, id: u32, work: impl FnOnce() -> T) -> T {
        enter(&self.nodes[id as usize - 1]);
        let result = work();
        enter(&self.bridge);
        result
    }
}

impl Drop for Namespaces {
    fn drop(&mut self) {
        enter(&self.home);
    }
}

/// While it lives, the thread that made it, and all that it starts, has no network but loopback.
pub struct Loopback {
    home: File,
}

impl Loopback {
    /// `None`, having said why, on a host that cannot make one. In CI that is a failure.
    pub fn enter() -> Option<Self> {
        let home = has_tool("ip").then(current)?;
        if let Err(error) = enter_new() {
            let reason = format!("network namespaces need root: {error}");
            assert!(std::env::var_os("CI").is_none(), "{reason}");
            skip(reason);
            return None;
        }
        ip("link set lo up");
        Some(Self { home })
    }
}

impl Drop for Loopback {
    fn drop(&mut self) {
        enter(&self.home);
    }
}

fn current() -> File {
    File::open("/proc/thread-self/ns/net").unwrap()
}

fn enter_new() -> std::io::Result<File> {
    // SAFETY: a new network namespace changes no memory and no descriptor.
    match unsafe { libc::unshare(libc::CLONE_NEWNET) } {
        0 => Ok(current()),
        _ => Err(std::io::Error::last_os_error()),
    }
}

fn enter(namespace: &File) {
    move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
}

fn ip(commands: &str) {
    let mut command = Command::new("ip");
    command.args(["-batch", "-"]);
    run(command, format!("{commands}\n").as_bytes()).success();
}

fn nft(rules: &str) {
    let mut command = Command::new("nft");
    command.arg(rules.trim_end().replace('\n', "; "));
    run(command, b"").success();
}
