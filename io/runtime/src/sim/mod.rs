//! A deterministic world for tests: one thread, a virtual clock, and disks that fail.
//!
//! The seed decides everything that the [`Host`](crate::host::Host) and
//! [`Disk`](crate::disk::Disk) contracts leave open, so a seed that fails once fails every time.
//!
//! ```
//! use millrace_runtime::disk::{Access, Disk};
//! use millrace_runtime::sim::{Sim, SimDisk};
//!
//! let sim = Sim::new(7);
//! let disk = SimDisk::new(&sim);
//! let process = disk.boot();
//! process.block_on(async {
//!     let file = disk.create("/log".as_ref(), Access::WriteDurably).await?;
//!     file.write(0, 4096, &mut |buffer| buffer.fill(1)).await?;
//!     disk.sync_dir("/".as_ref()).await
//! })?;
//! disk.power_loss();
//! assert!(!process.is_alive());
//! assert_eq!(disk.read_file("/log"), [1; 4096]);
//! # Ok::<(), std::io::Error>(())
//! ```

mod contents;
mod counters;
mod disk;
mod names;
mod operations;
#[cfg(test)]
mod tests;
mod world;

pub use counters::Counters;
pub use disk::{Crash, Op, SimDisk};
pub use world::{Halt, Process, Sim};
