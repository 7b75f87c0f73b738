//! What runs on each of Millrace's cores.

mod options;

pub use options::Options;
