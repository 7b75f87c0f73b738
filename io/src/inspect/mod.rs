//! Tools for a lane that is not open: [`check`] it, [`dump`] it, or [`repair`] it. The caller keeps
//! everyone else out of the directory.
//!
//! They take no account of other replicas: every entry that was written whole counts as committed.

mod repair;
mod replay;
mod salvage;
mod survey;

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use millrace_runtime::disk::Disk;

use self::salvage::Salvager;
use self::survey::Survey;
use crate::api::{Entry, LogOptions, Owner, OwnerError, Place};
use crate::dir::Dir;
use crate::error::{Damage, OpenError, ReadError};
use crate::index::keys::KeyRow;
use crate::manifest::Manifest;

pub use self::repair::repair;

/// A lane to inspect.
#[derive(Clone)]
pub struct Target {
    pub disk: Rc<dyn Disk>,
    pub dir: PathBuf,
    /// Only the identity, the segment size and the memory are used.
    pub options: LogOptions,
}

impl Target {
    fn open_dir(&self) -> Dir {
        Dir::new(
            self.disk.clone(),
            self.dir.clone(),
            self.options.store_id,
            self.options.lane,
        )
    }
}

/// What an entry says of its own place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    pub first_offset: u64,
    /// Here `stream_bytes` counts this entry alone.
    pub place: Place,
}

/// How far a stream reaches in the owner's state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reach {
    /// The stream's bytes before its start.
    pub start_bytes: u64,
    pub end_bytes: u64,
    pub next_offset: u64,
}

/// An owner that can carry on past entries which are lost. Each call of a tool needs a new one.
pub trait Repairer: Owner {
    /// The entry's place, if it has one. Its data may be damaged.
    fn span(&self, entry: &Entry) -> Option<Span>;
    /// The rows of a live entry, for a key index that must be made again. The state is the final one.
    fn rows(&self, _entry: &Entry, _rows: &mut Vec<KeyRow>) {}
    /// The rows that had to wait until [`Self::rows`] had seen every live entry.
    fn last_rows(&self, _rows: &mut Vec<KeyRow>) {}
    /// `None` for a stream that the state does not have.
    fn reach(&self, stream: u64) -> Option<Reach>;
    /// Makes sure that a stream goes on from after `place`.
    fn pass(&self, place: &Place);
    /// Entries of unknown content are lost here. An error means that the state cannot do without.
    fn bridge(&self) -> Result<(), OwnerError>;
}

/// Offsets whose records cannot be read. Compaction may have removed some of them before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Loss {
    pub stream: u64,
    pub first_offset: u64,
    pub last_offset: u64,
}

/// One damaged place, and the live records that it took.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    pub damage: Damage,
    pub losses: Vec<Loss>,
}

/// The state of a lane's files.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// Empty for a sound lane. A torn tail is not damage.
    pub findings: Vec<Finding>,
    /// Entries of unknown content are lost too. They may have been control entries, or the last of
    /// some stream, whose offsets would then be issued again.
    pub has_unknown_losses: bool,
    /// No checkpoint is readable, so the state holds only what the remaining entries say.
    pub has_lost_state: bool,
    pub segments: u64,
    pub live_entries: u64,
    pub live_bytes: u64,
}

/// Verifies every file, and changes none. `repairer` is left with the state that a repair would keep.
///
/// # Errors
/// Damage is an error only if both copies of the manifest have it.
pub async fn check(target: &Target, repairer: &dyn Repairer) -> Result<Report, OpenError> {
    let dir = target.open_dir();
    let mut survey = Survey::begin(&dir, repairer).await?;
    for segment in survey.manifest.segments.clone() {
        survey.examine(&segment).await?;
    }
    survey.report().await
}

/// What [`dump`] comes across.
pub enum Dumped<'a> {
    Entry {
        file: &'a Path,
        position: u64,
        entry: &'a Entry,
    },
    /// Bytes that are not valid. At the very end of the log, that may be only a torn tail.
    Invalid(Damage),
}

/// Visits the entries of each segment in the order that they lie in, dead and voided ones too.
pub async fn dump(
    target: &Target,
    visit: &mut dyn FnMut(Dumped<'_>) -> ControlFlow<()>,
) -> Result<(), OpenError> {
    let dir = target.open_dir();
    for segment in Manifest::read_newest(&dir).await?.1.segments {
        let file = dir.path_of(segment.name());
        let mut salvager = match Salvager::open(&dir, &segment, 0).await {
            Ok(salvager) => salvager,
            Err(ReadError::Damaged(damage)) => match visit(Dumped::Invalid(damage)) {
                ControlFlow::Continue(()) => continue,
                ControlFlow::Break(()) => return Ok(()),
            },
            Err(error) => return Err(error.into()),
        };
        while let Some(stretch) = salvager
            .next()
            .await?
            .filter(|stretch| !stretch.is_trailing)
        {
            let invalid = stretch
                .fault
                .map(|(at, kind)| Dumped::Invalid(dir.damage(segment.name(), at, kind)));
            let entries = stretch.sound().map(|(at, entry)| Dumped::Entry {
                file: &file,
                position: at.offset,
                entry,
            });
            if invalid
                .into_iter()
                .chain(entries)
                .try_for_each(&mut *visit)
                .is_break()
            {
                return Ok(());
            }
        }
    }
    Ok(())
}
