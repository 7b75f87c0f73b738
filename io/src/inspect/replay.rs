//! Replays the end of a log past any damage, noting which offsets the gaps took.
//!
//! As in recovery, a break is damage only before the furthest point known to have been durable. The
//! first break after that ends the log.

use std::collections::VecDeque;
use std::rc::Rc;

use super::inspection::{FileOffset, Inspection};
use super::repairer::Repairer;
use super::report::Loss;
use super::salvage::{Region, Salvaged, Salvager};
use crate::dir::{Dir, Name};
use crate::error::{DamageKind, OpenError, ReadError};
use crate::format::Position;
use crate::index::item::Item;
use crate::manifest::{Origin, Segment};

struct Replay<'a, 'b> {
    inspection: &'a mut Inspection<'b>,
    /// The last flush's checksum, unless its header was lost.
    previous: Option<u32>,
    /// The latest damage, which is blamed for the gaps that follow.
    site: Option<FileOffset>,
    waiting: VecDeque<(Salvaged, Option<FileOffset>)>,
    /// Entries may be lost after the last one taken, with no later index to show it.
    may_have_lost_end: bool,
}

/// `None` for a segment that is missing, which its examination reports.
async fn open(
    inspection: &Inspection<'_>,
    segment: &Segment,
    start: Position,
) -> Result<Option<Salvager>, OpenError> {
    let offset = if segment.id == start.segment {
        start.offset
    } else {
        0
    };
    match Salvager::open(inspection.dir, segment, offset).await {
        Err(ReadError::Damaged(_)) => Ok(None),
        opened => Ok(Some(opened?)),
    }
}

/// Reads everything but the sealed segments, and brings `repairer` to the end of the log.
pub(super) async fn load_and_replay<'a>(
    dir: &'a Dir,
    repairer: &'a dyn Repairer,
) -> Result<Inspection<'a>, OpenError> {
    let mut inspection = Inspection::load(dir, repairer).await?;
    let checkpoints = inspection.manifest.checkpoints.iter();
    let durable = checkpoints.map(|each| each.durable).max();
    run(&mut inspection, durable.unwrap_or_default()).await?;
    inspection.liveness = repairer.freeze().liveness.await;
    Ok(inspection)
}

/// Advances the repairer and `inspection.checkpoint` to the end of the log.
async fn run(inspection: &mut Inspection<'_>, mut durable: Position) -> Result<(), OpenError> {
    let start = inspection.checkpoint.replay;
    let is_replayed = |segment: &&Rc<Segment>| {
        segment.origin == Origin::Log && segment.id >= start.position.segment
    };
    let segments: Vec<_> = inspection
        .manifest
        .segments
        .iter()
        .filter(is_replayed)
        .cloned()
        .collect();
    for segment in &segments {
        let Some(mut salvager) = open(inspection, segment, start.position).await? else {
            continue;
        };
        while let Some(region) = salvager.next().await? {
            durable = durable.max(region.header.map_or(durable, |header| header.durable));
        }
    }

    inspection.end = start.position;
    let previous = Some(start.previous).filter(|_| !inspection.has_lost_state);
    let mut replay = Replay {
        inspection,
        previous,
        site: None,
        waiting: VecDeque::new(),
        may_have_lost_end: false,
    };
    // What lies between the last flush and the next, in case the chain turns out to be broken.
    let mut passed: Vec<(Name, Option<Region>)> = Vec::new();
    'log: for segment in &segments {
        let Some(mut salvager) = open(replay.inspection, segment, start.position).await? else {
            passed.push((segment.name(), None));
            continue;
        };
        while let Some(region) = salvager.next().await? {
            if region.is_trailing {
                passed.push((segment.name(), Some(region)));
                break;
            }
            let is_broken = region
                .header
                .zip(replay.previous)
                .is_some_and(|(header, previous)| header.start.previous != previous);
            if (is_broken || region.fault.is_some()) && replay.inspection.end >= durable {
                break 'log;
            }
            if is_broken {
                replay.take_passed(&mut passed, (segment.name(), region.start.offset))?;
            }
            passed.clear();
            replay.take(segment.name(), region)?;
        }
    }
    // A missing segment after the last flush may have held more.
    let mut has_lost_tail = passed.iter().any(|(_, region)| region.is_none());
    let last_index = replay.last().0;
    if replay.inspection.end < durable {
        let name = segments
            .iter()
            .find(|each| each.id == durable.segment)
            .map_or(Name::Manifest(0), |each| each.name());
        passed.retain(|(_, region)| region.as_ref().is_none_or(|region| region.start < durable));
        replay.take_passed(&mut passed, (name, 0))?;
        has_lost_tail = true;
    }
    replay.apply_through(u64::MAX)?;
    if has_lost_tail || replay.may_have_lost_end || inspection.manifest.indexed_index > last_index {
        inspection.skip_lost_entries()?;
    }
    inspection.checkpoint.index = inspection
        .checkpoint
        .index
        .max(inspection.manifest.indexed_index);
    Ok(())
}

impl Replay<'_, '_> {
    /// The index and term of the last entry taken.
    fn last(&self) -> (u64, u64) {
        let applied = (
            self.inspection.checkpoint.index,
            self.inspection.checkpoint.term,
        );
        let sound = self.waiting.iter().rfind(|(each, _)| each.is_sound);
        sound.map_or(applied, |(each, _)| (each.entry.index, each.entry.term))
    }

    /// The chain broke in `passed`, or failing that at `site`.
    fn take_passed(
        &mut self,
        passed: &mut Vec<(Name, Option<Region>)>,
        site: FileOffset,
    ) -> Result<(), OpenError> {
        self.may_have_lost_end = true;
        if let Some((name, _)) = passed.iter().find(|(_, region)| region.is_none()) {
            self.site = Some(self.inspection.note((*name, 0), DamageKind::Missing));
        } else if passed.is_empty() {
            self.site = Some(self.inspection.note(site, DamageKind::Flush));
        } else {
            for (name, region) in passed.drain(..) {
                region.map_or(Ok(()), |region| self.take(name, region))?;
            }
        }
        Ok(())
    }

    fn take(&mut self, name: Name, region: Region) -> Result<(), OpenError> {
        if let Some((offset, kind)) = region.fault {
            self.site = Some(self.inspection.note((name, offset), kind));
        }
        let mut taken = 0;
        for salvaged in region.entries {
            let (index, term) = (salvaged.entry.index, salvaged.entry.term);
            if salvaged.is_sound && region.header.is_some() {
                while self
                    .waiting
                    .pop_back_if(|(each, _)| each.entry.index >= index)
                    .is_some()
                {}
            }
            // Bytes outside a flush may be what a torn tail of an earlier term left behind.
            let (last_index, last_term) = self.last();
            let is_next = if salvaged.is_sound {
                index > last_index && term >= last_term
            } else {
                index == last_index + 1
            };
            if is_next {
                self.waiting.push_back((salvaged, self.site));
                (taken, self.may_have_lost_end) = (taken + 1, false);
            }
        }
        self.may_have_lost_end |=
            region.fault.is_some() && region.header.is_none_or(|header| header.entries != taken);
        self.inspection.end = region.end;
        self.previous = region.header.map(|header| header.checksum);
        let Some(header) = region.header else {
            return Ok(());
        };
        let hard_state = &mut self.inspection.checkpoint.hard_state;
        if header.hard_state.term >= hard_state.term {
            *hard_state = header.hard_state;
        }
        self.apply_through(header.hard_state.commit)
    }

    fn apply_through(&mut self, commit: u64) -> Result<(), OpenError> {
        while let Some((salvaged, site)) = self
            .waiting
            .pop_front_if(|(each, _)| each.entry.index <= commit)
        {
            let Salvaged {
                position,
                entry,
                is_sound,
            } = salvaged;
            let (repairer, inspection) = (self.inspection.repairer, &mut *self.inspection);
            if entry.index > inspection.checkpoint.index + 1 && site.is_some() {
                inspection.skip_lost_entries()?;
            }
            let span = repairer
                .span(&entry)
                .and_then(|span| Some((span, repairer.extent(span.place.stream)?)));
            let loss = |stream, first_offset, last_offset| Loss {
                stream,
                first_offset,
                last_offset,
            };
            if !is_sound {
                // A damaged entry's offsets are trusted only if they continue its stream exactly.
                if let Some(((mut span, reach), site)) = span
                    .filter(|(span, reach)| span.first_offset == reach.next_offset)
                    .zip(site)
                {
                    span.place.stream_bytes += reach.end_bytes;
                    // Its timestamp cannot be verified.
                    span.place.append_ms = 0;
                    repairer.advance_past(&span.place);
                    inspection.note_loss(
                        site,
                        loss(span.place.stream, span.first_offset, span.place.last_offset),
                    );
                    inspection.checkpoint.index = entry.index;
                } else {
                    inspection.skip_lost_entries()?;
                }
                continue;
            }
            if let Some(((span, reach), site)) = span.zip(site)
                && span.first_offset > reach.next_offset
                && !(inspection.has_lost_state && reach.next_offset == 0)
            {
                inspection.note_loss(
                    site,
                    loss(span.place.stream, reach.next_offset, span.first_offset - 1),
                );
            }
            let place = repairer
                .replay(&entry)
                .map_err(|cause| inspection.owner_error(entry.index, cause))?;
            repairer.take_rows(&mut |row| inspection.replayed_rows.push(row));
            if let Some(place) = place {
                let item = Item::of(&entry, place, position);
                inspection
                    .replayed
                    .entry(position.segment)
                    .or_default()
                    .push(item);
            }
            (inspection.checkpoint.index, inspection.checkpoint.term) = (entry.index, entry.term);
        }
        Ok(())
    }
}
