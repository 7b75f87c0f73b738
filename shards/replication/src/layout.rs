//! The two roots of a store, and the identity file that ties them together.
//!
//! Both roots name the same store and carry a generation, which is raised at each start, clean stop
//! and topic change. The metadata root is raised first and says which data generations it accepts,
//! so a crash between the two writes is not taken for a root restored from an old copy.

use std::io;
use std::path::PathBuf;

use millrace_runtime::disk::{Access, BLOCK_BYTES, Disk};
use millrace_state::LaneId;

/// One block in each root. Its text fits the first sector, so overwriting it in place is atomic
/// and needs no free space.
pub const IDENTITY_FILE: &str = "millrace.store";

const FORMAT: u64 = 1;

/// Which of a store's two directories.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Root {
    Metadata,
    Data,
}

impl Root {
    pub fn key(self) -> &'static str {
        match self {
            Self::Metadata => "metadata_dir",
            Self::Data => "data_dir",
        }
    }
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
    pub async fn next_generation(
        &self,
        disk: &dyn Disk,
        identity: &mut Identity,
    ) -> io::Result<()> {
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

    pub(crate) fn root_and_name(&self, group: LaneId) -> (&PathBuf, String) {
        match group {
            LaneId::CATALOG => (&self.metadata_dir, "catalog".into()),
            lane => (&self.data_dir, format!("lane-{lane}")),
        }
    }

    /// One of the two directories that a group's log alternates between.
    pub fn log_dir(&self, group: LaneId, is_alternate: bool) -> PathBuf {
        let (root, name) = self.root_and_name(group);
        root.join(if is_alternate { name + ".1" } else { name })
    }

    pub fn record_path(&self, group: LaneId) -> PathBuf {
        let (root, name) = self.root_and_name(group);
        root.join(name + ".replica")
    }
}
