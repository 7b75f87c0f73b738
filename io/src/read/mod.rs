//! The read paths of an open log. Each holds one version of the manifest while it runs, so the
//! files that it needs stay on disk.

pub(crate) mod by_index;
pub(crate) mod entries;
pub(crate) mod find;
pub(crate) mod keys;
pub(crate) mod merged;
pub(crate) mod ranges;
pub(crate) mod traffic;
