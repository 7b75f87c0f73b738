//! Locks a store's two directories, and checks that they belong together.

use std::fs::{self, File, TryLockError};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use millrace_replication::{IDENTITY_FILE, Identity, Layout, Root};
use millrace_runtime::disk::BLOCK_BYTES;

const IDENTITY_DRAFT: &str = "millrace.store.new";
/// In the metadata root while a restore fills the store.
pub(crate) const RESTORING_FILE: &str = "millrace.restoring";

/// Why a store cannot be opened. Nothing in it was changed.
#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("{key} {dir:?} cannot be used: {error}")]
    Io {
        key: &'static str,
        dir: PathBuf,
        error: io::Error,
    },
    #[error("{key} {dir:?} is locked: another Millrace is using it")]
    Locked { key: &'static str, dir: PathBuf },
    #[error("{key} {dir:?} {problem}")]
    Unusable {
        key: &'static str,
        dir: PathBuf,
        problem: String,
    },
    #[error("metadata_dir {metadata:?} and data_dir {data:?} do not belong together: {problem}")]
    Mismatch {
        metadata: PathBuf,
        data: PathBuf,
        problem: String,
    },
}

/// The size of the files in `dir`, which need not exist. It blocks.
pub(crate) fn dir_bytes(dir: &Path) -> u64 {
    let files = fs::read_dir(dir).into_iter().flatten().flatten();
    let sizes = files.filter_map(|file| Some(file.metadata().ok()?.len()));
    sizes.sum()
}

/// A store that this process has locked, until this is dropped.
#[derive(Debug)]
pub struct Store {
    layout: Layout,
    _locks: [File; 2],
}

impl Store {
    /// Locks and checks both roots, making a new store if both are empty or absent. It blocks.
    pub fn open(metadata_dir: &Path, data_dir: &Path) -> Result<Self, StoreError> {
        let metadata = Directory::lock(metadata_dir, Root::Metadata)?;
        let data = Directory::lock(data_dir, Root::Data)?;
        if metadata.path.join(RESTORING_FILE).exists() {
            return Err(StoreError::Unusable {
                key: Root::Metadata.key(),
                dir: metadata.path,
                problem:
                    "holds a restore that did not finish; empty it and data_dir, and restore again"
                        .into(),
            });
        }
        let mismatch = |problem: String| StoreError::Mismatch {
            metadata: metadata.path.clone(),
            data: data.path.clone(),
            problem,
        };
        let missing = |root: Root| {
            let key = root.key();
            mismatch(format!("{key} is missing or empty; mount or restore it"))
        };
        let identity = match (metadata.identity()?, data.identity()?) {
            (Some(metadata), Some(data)) => {
                Identity::reconcile(metadata, data).map_err(mismatch)?
            }
            (None, Some(_)) => return Err(missing(Root::Metadata)),
            (Some(used), None) if used.generation > 0 => return Err(missing(Root::Data)),
            (Some(unused), None) => data.initialize(unused)?,
            (None, None) => {
                let random =
                    || u128::from(RandomState::new().hash_one(std::time::SystemTime::now()));
                data.initialize(metadata.initialize(Identity::new(random() << 64 | random()))?)?
            }
        };
        Ok(Self {
            layout: Layout {
                metadata_dir: metadata.path,
                data_dir: data.path,
                identity,
            },
            _locks: [metadata.handle, data.handle],
        })
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }
}

struct Directory {
    root: Root,
    path: PathBuf,
    handle: File,
}

impl Directory {
    fn lock(path: &Path, root: Root) -> Result<Self, StoreError> {
        let (key, dir) = (root.key(), path.to_owned());
        let open = || {
            let is_new = !path.exists();
            fs::create_dir_all(path)?;
            let handle = File::open(path)?;
            if is_new && matches!(root, Root::Metadata) {
                // The catalog holds signing secrets as they are. A file system that has no modes may refuse.
                _ = handle.set_permissions(fs::Permissions::from_mode(0o700));
            }
            Ok((path.canonicalize()?, handle))
        };
        match open().map(|(path, handle)| (handle.try_lock(), path, handle)) {
            Ok((Ok(()), path, handle)) => Ok(Self { root, path, handle }),
            Ok((Err(TryLockError::WouldBlock), ..)) => Err(StoreError::Locked { key, dir }),
            Ok((Err(TryLockError::Error(error)), ..)) | Err(error) => {
                Err(StoreError::Io { key, dir, error })
            }
        }
    }

    /// `None` if the directory is empty.
    fn identity(&self) -> Result<Option<Identity>, StoreError> {
        let mut block = Vec::new();
        let read = File::open(self.path.join(IDENTITY_FILE))
            .and_then(|file| file.take(BLOCK_BYTES as u64).read_to_end(&mut block));
        let found = match read {
            Ok(_) => Identity::decode(&block, self.root).map(Some),
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(self.io(error)),
            Err(_) => match self.unknown().map_err(|error| self.io(error))? {
                None => Ok(None),
                Some(name) => Err(format!(
                    "is of another kind: it holds {name:?} but no {IDENTITY_FILE}; name an empty \
                     directory or a Millrace store"
                )),
            },
        };
        found.map_err(|problem| StoreError::Unusable {
            key: self.root.key(),
            dir: self.path.clone(),
            problem,
        })
    }

    fn unknown(&self) -> io::Result<Option<std::ffi::OsString>> {
        for entry in fs::read_dir(&self.path)? {
            let name = entry?.file_name();
            if name != "lost+found" && name != IDENTITY_DRAFT {
                return Ok(Some(name));
            }
        }
        Ok(None)
    }

    fn initialize(&self, identity: Identity) -> Result<Identity, StoreError> {
        let write = || {
            let draft = self.path.join(IDENTITY_DRAFT);
            let mut file = File::create(&draft)?;
            file.write_all(&identity.encode(self.root))?;
            file.sync_all()?;
            fs::rename(draft, self.path.join(IDENTITY_FILE))?;
            self.handle.sync_all()?;
            // The root may be new too, and so may any directory above it that we can open.
            let parents = self.path.ancestors().skip(1).flat_map(File::open);
            parents.for_each(|parent| drop(parent.sync_all()));
            Ok(identity)
        };
        write().map_err(|error| self.io(error))
    }

    fn io(&self, error: io::Error) -> StoreError {
        StoreError::Io {
            key: self.root.key(),
            dir: self.path.clone(),
            error,
        }
    }
}

#[cfg(test)]
mod tests {
    use millrace_runtime::sim::{Crash, Sim, SimDisk};

    use super::*;

    const ROOTS: [(&str, Root); 2] = [("/m", Root::Metadata), ("/d", Root::Data)];

    fn read_layout(disk: &SimDisk) -> Layout {
        let [metadata, data] = ROOTS.map(|(dir, root)| {
            Identity::decode(&disk.read_file(Path::new(dir).join(IDENTITY_FILE)), root).unwrap()
        });
        Layout {
            metadata_dir: "/m".into(),
            data_dir: "/d".into(),
            identity: Identity::reconcile(metadata, data).unwrap(),
        }
    }

    #[test]
    fn no_series_of_kills_and_power_losses_makes_a_root_look_stale() {
        for seed in 0..200 {
            let sim = Sim::new(seed);
            let (disk, mut rng) = (SimDisk::new(&sim), sim.rng());
            for (dir, root) in ROOTS {
                disk.write_file(
                    Path::new(dir).join(IDENTITY_FILE),
                    &Identity::new(1).encode(root),
                );
            }
            let mut raised = 0;
            for _ in 0..20 {
                let layout = read_layout(&disk);
                let mut identity = layout.identity;
                assert!(identity.generation >= raised);
                let crash = if rng.bool() {
                    Crash::Kill
                } else {
                    Crash::PowerLoss
                };
                disk.crash_after(rng.u64(..30), crash);
                let process = disk.boot();
                while process
                    .run(layout.next_generation(&disk, &mut identity))
                    .is_ok()
                {
                    raised = identity.generation;
                }
            }
        }
    }
}
