//! Lists the entries in a lane's segments.

use std::ops::ControlFlow;
use std::path::Path;

use super::salvage::Salvager;
use super::target::Target;
use crate::api::Entry;
use crate::error::{Damage, OpenError, ReadError};
use crate::manifest::Manifest;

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
        while let Some(region) = salvager.next().await?.filter(|region| !region.is_trailing) {
            let invalid = region
                .fault
                .map(|(at, kind)| Dumped::Invalid(dir.damage(segment.name(), at, kind)));
            let entries = region.sound().map(|(at, entry)| Dumped::Entry {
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
