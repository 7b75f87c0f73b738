//! The log through its public interface, on the simulated disk.

mod cleaning;
mod model;
mod reading;
mod recovery;
mod space;
mod support;
