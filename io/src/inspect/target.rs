//! Names the lane that a tool works on.

use std::path::PathBuf;
use std::rc::Rc;

use millrace_runtime::disk::Disk;

use crate::api::LogOptions;
use crate::dir::Dir;

/// A lane to inspect.
#[derive(Clone)]
pub struct Target {
    pub disk: Rc<dyn Disk>,
    pub dir: PathBuf,
    /// Only the identity, the segment size and the memory are used.
    pub options: LogOptions,
}

impl Target {
    pub(super) fn open_dir(&self) -> Dir {
        Dir::new(
            self.disk.clone(),
            self.dir.clone(),
            self.options.store_id,
            self.options.lane,
        )
    }
}
