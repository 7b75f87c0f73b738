//! The fuzzing harnesses, which both `tests/fuzz` and `fuzz/` run.
//!
//! A harness takes any bytes, and says whether the broker's code took them. It panics only for a
//! bug. It computes checksums itself, so that a mutation reaches the code behind them.

mod allocator;
mod batch;
mod checkpoint;
mod filter;
mod grpc;
mod index;
mod input;
mod kafka;
mod login;
mod peer;
mod receipt;
mod remoting;
mod scram;
mod segment;
mod state;
mod store;
mod wire;

/// A little more than a message between nodes, which is the largest thing that has a buffer.
const ALLOCATION_BYTES_MAX: usize = millrace_replication::cluster::MESSAGE_BYTES_MAX + (1 << 20);

pub struct Target {
    name: &'static str,
    harness: fn(&[u8]) -> bool,
    /// Inputs that the harness takes.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

impl Target {
    pub fn run(&self, input: &[u8]) -> bool {
        allocator::take_largest();
        let is_taken = (self.harness)(input);
        let bytes = allocator::take_largest();
        assert!(bytes <= ALLOCATION_BYTES_MAX, "it allocated {bytes} bytes");
        is_taken
    }
}

macro_rules! targets {
    ($($name:ident)+) => {
        &[$(Target { name: stringify!($name), harness: $name::run, seeds: $name::seeds }),+]
    };
}

const TARGETS: &[Target] =
    targets!(wire kafka remoting grpc scram login peer filter receipt segment index checkpoint);

pub fn find(name: &str) -> &'static Target {
    let target = TARGETS.iter().find(|target| target.name == name);
    target.unwrap_or_else(|| panic!("there is no target {name}"))
}
