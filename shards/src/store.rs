//! The two roots of a store, and the identity file that ties them together.
//!
//! Both roots name the same store and carry a generation, which is raised at each start, clean stop
//! and topic change. The metadata root is raised first and says which data generations it accepts,
//! so a crash between the two writes is not taken for a root restored from an old copy.

use std::fs::{self, File, TryLockError};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use millrace_runtime::disk::{Access, BLOCK_BYTES, Disk};

/// One block in each root. Its text fits the first sector, so overwriting it in place is atomic
/// and needs no free space.
pub const IDENTITY_FILE: &str = "millrace.store";
const IDENTITY_DRAFT: &str = "millrace.store.new";
/// In the metadata root while a restore fills the store.
pub(crate) const RESTORING_FILE: &str = "millrace.restoring";
const FORMAT: u64 = 1;

/// Which of a store's two directories.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Root {
    Metadata,
    Data,
}

impl Root {
    fn key(self) -> &'static str {
        match self {
            Self::Metadata => "metadata_dir",
            Self::Data => "data_dir",
        }
    }
}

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

/// What a root says about itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Identity {
    pub store_id: u128,
    pub generation: u64,
    /// The oldest generation of the data root that goes with this one.
    pub data_generation_min: u64,
    /// The lanes that exist in full. It is 0 until the first start has made them and the catalog.
    pub lanes: u32,
}

impl Identity {
    /// The identity of a store that holds nothing yet.
    pub fn new(store_id: u128) -> Self {
        Self {
            store_id,
            generation: 0,
            data_generation_min: 0,
            lanes: 0,
        }
    }

    /// The whole file.
    pub fn encode(&self, root: Root) -> Vec<u8> {
        let mut text = format!(
            "millrace {}\nformat {FORMAT}\nstore {:032x}\ngeneration {}\n\
             data_generation_min {}\nlanes {}\n",
            root.key(),
            self.store_id,
            self.generation,
            self.data_generation_min,
            self.lanes,
        );
        text += &format!("crc32c {:08x}\n", crc32c::crc32c(text.as_bytes()));
        let mut block = text.into_bytes();
        block.resize(BLOCK_BYTES, b'\n');
        block
    }

    /// Reads the file of `root`, or says what is wrong with that directory.
    pub fn decode(block: &[u8], root: Root) -> Result<Self, String> {
        let text = String::from_utf8_lossy(block);
        let field = |name: &str| {
            let mut values = text.lines().filter_map(|line| line.split_once(' '));
            values.find(|(key, _)| *key == name).map(|(_, value)| value)
        };
        let number = |name: &str| field(name)?.parse::<u64>().ok();
        if let Some(format) = number("format").filter(|format| *format != FORMAT) {
            return Err(format!(
                "has store format {format}, and this Millrace reads only format {FORMAT}"
            ));
        }
        let parse = || {
            Some(Self {
                store_id: u128::from_str_radix(field("store")?, 16).ok()?,
                generation: number("generation")?,
                data_generation_min: number("data_generation_min")?,
                lanes: number("lanes")?.try_into().ok()?,
            })
        };
        let matches = |identity: &Self, root| {
            identity.encode(root).trim_ascii_end() == block[..block.len().min(512)].trim_ascii_end()
        };
        let other = match root {
            Root::Metadata => Root::Data,
            Root::Data => Root::Metadata,
        };
        match parse() {
            Some(identity) if matches(&identity, root) => Ok(identity),
            Some(identity) if matches(&identity, other) => Err(format!(
                "is of another kind: it is the {} of a store",
                other.key()
            )),
            _ => Err(format!("has a damaged or foreign {IDENTITY_FILE}")),
        }
    }

    /// The identity to run with, or why the two roots are not one store.
    pub fn reconcile(metadata: Self, data: Self) -> Result<Self, String> {
        let stale = |root: Root| {
            format!(
                "{} is stale, as if restored from an older copy (metadata generation {}, data \
                 generation {}); restore both from one moment",
                root.key(),
                metadata.generation,
                data.generation,
            )
        };
        if metadata.store_id != data.store_id {
            Err(format!(
                "they are of different stores, {:032x} and {:032x}",
                metadata.store_id, data.store_id
            ))
        } else if data.generation > metadata.generation {
            Err(stale(Root::Metadata))
        } else if data.generation < metadata.data_generation_min {
            Err(stale(Root::Data))
        } else {
            Ok(Self {
                data_generation_min: data.generation,
                ..metadata
            })
        }
    }
}

/// Where a store lies, and what it was when it was opened.
#[derive(Clone, Debug)]
pub struct Layout {
    pub metadata_dir: PathBuf,
    pub data_dir: PathBuf,
    pub identity: Identity,
}

impl Layout {
    /// Moves both roots to the next generation. `identity` follows what the disk may hold.
    pub(crate) async fn raise(&self, disk: &dyn Disk, identity: &mut Identity) -> io::Result<()> {
        if identity.generation == self.identity.generation {
            self.settle(disk).await?;
        }
        identity.generation += 1;
        let settled = Identity {
            data_generation_min: identity.generation,
            ..*identity
        };
        for (dir, root, identity) in [
            (&self.metadata_dir, Root::Metadata, *identity),
            (&self.data_dir, Root::Data, settled),
            (&self.metadata_dir, Root::Metadata, settled),
        ] {
            let path = dir.join(IDENTITY_FILE);
            let file = disk.open(&path, Access::WriteDurably).await?;
            let block = identity.encode(root);
            let mut fill = |buffer: &mut [u8]| buffer.copy_from_slice(&block);
            file.write(0, BLOCK_BYTES, &mut fill).await?;
        }
        *identity = settled;
        Ok(())
    }

    /// A killed broker may have left an identity unsynced, or still on its way. Were it to be lost,
    /// or to land, after the next generation was written, its root would look stale.
    async fn settle(&self, disk: &dyn Disk) -> io::Result<()> {
        for dir in [&self.metadata_dir, &self.data_dir] {
            let file = disk.open(&dir.join(IDENTITY_FILE), Access::Write).await?;
            match file.allocate(BLOCK_BYTES as u64).await {
                Err(error) if error.kind() != io::ErrorKind::StorageFull => return Err(error),
                _ => file.sync().await?,
            }
        }
        Ok(())
    }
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
            fs::create_dir_all(path)?;
            Ok((path.canonicalize()?, File::open(path)?))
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
            Err(_) => match self.stranger().map_err(|error| self.io(error))? {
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

    fn stranger(&self) -> io::Result<Option<std::ffi::OsString>> {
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
                while process.run(layout.raise(&disk, &mut identity)).is_ok() {
                    raised = identity.generation;
                }
            }
        }
    }
}
