//! Replays the end of a log past any damage, noting which offsets the gaps took.
//!
//! As in recovery, a break is damage only before the furthest point known to have been durable. The
//! first break after that ends the log.

use std::collections::VecDeque;
use std::rc::Rc;

use super::inspection::{Site, Survey};
use super::repairer::Repairer;
use super::report::Loss;
use super::salvage::{Salvaged, Salvager, Stretch};
use crate::dir::{Dir, Name};
use crate::error::{DamageKind, OpenError, ReadError};
use crate::format::Position;
use crate::index::item::Item;
use crate::manifest::{Origin, Segment};

struct Replay<'a, 'b> {
    survey: &'a mut Survey<'b>,
    /// The last flush's checksum, unless its header was lost.
    previous: Option<u32>,
    /// The latest damage, which is blamed for the gaps that follow.
    site: Option<Site>,
    waiting: VecDeque<(Salvaged, Option<Site>)>,
    /// Entries may be lost after the last one taken, with no later index to show it.
    is_end_in_doubt: bool,
}

/// `None` for a segment that is missing, which its examination reports.
async fn open(
    survey: &Survey<'_>,
    segment: &Segment,
    start: Position,
) -> Result<Option<Salvager>, OpenError> {
    let offset = if segment.id == start.segment {
        start.offset
    } else {
        0
    };
    match Salvager::open(survey.dir, segment, offset).await {
        Err(ReadError::Damaged(_)) => Ok(None),
        opened => Ok(Some(opened?)),
    }
}

/// Reads everything but the sealed segments, and brings `repairer` to the end of the log.
pub(super) async fn load_and_replay<'a>(
    dir: &'a Dir,
    repairer: &'a dyn Repairer,
) -> Result<Survey<'a>, OpenError> {
    let mut survey = Survey::load(dir, repairer).await?;
    let checkpoints = survey.manifest.checkpoints.iter();
    let durable = checkpoints.map(|each| each.durable).max();
    run(&mut survey, durable.unwrap_or_default()).await?;
    survey.liveness = (repairer.freeze().liveness)();
    Ok(survey)
}

/// Brings the repairer from `survey.checkpoint` to the end of the log, and that checkpoint with it.
async fn run(survey: &mut Survey<'_>, mut durable: Position) -> Result<(), OpenError> {
    let start = survey.checkpoint.replay;
    let is_replayed = |segment: &&Rc<Segment>| {
        segment.origin == Origin::Log && segment.id >= start.position.segment
    };
    let segments: Vec<_> = survey
        .manifest
        .segments
        .iter()
        .filter(is_replayed)
        .cloned()
        .collect();
    for segment in &segments {
        let Some(mut salvager) = open(survey, segment, start.position).await? else {
            continue;
        };
        while let Some(stretch) = salvager.next().await? {
            durable = durable.max(stretch.header.map_or(durable, |header| header.durable));
        }
    }

    survey.end = start.position;
    let previous = Some(start.previous).filter(|_| !survey.has_lost_state);
    let mut replay = Replay {
        survey,
        previous,
        site: None,
        waiting: VecDeque::new(),
        is_end_in_doubt: false,
    };
    // What lies between the last flush and the next, in case the chain turns out to be broken.
    let mut passed: Vec<(Name, Option<Stretch>)> = Vec::new();
    'log: for segment in &segments {
        let Some(mut salvager) = open(replay.survey, segment, start.position).await? else {
            passed.push((segment.name(), None));
            continue;
        };
        while let Some(stretch) = salvager.next().await? {
            if stretch.is_trailing {
                passed.push((segment.name(), Some(stretch)));
                break;
            }
            let is_broken = stretch
                .header
                .zip(replay.previous)
                .is_some_and(|(header, previous)| header.start.previous != previous);
            if (is_broken || stretch.fault.is_some()) && replay.survey.end >= durable {
                break 'log;
            }
            if is_broken {
                replay.take_passed(&mut passed, (segment.name(), stretch.start.offset))?;
            }
            passed.clear();
            replay.take(segment.name(), stretch)?;
        }
    }
    // A missing segment after the last flush may have held more.
    let mut has_lost_tail = passed.iter().any(|(_, stretch)| stretch.is_none());
    let last_index = replay.last().0;
    if replay.survey.end < durable {
        let name = segments
            .iter()
            .find(|each| each.id == durable.segment)
            .map_or(Name::Manifest(0), |each| each.name());
        passed.retain(|(_, stretch)| {
            stretch
                .as_ref()
                .is_none_or(|stretch| stretch.start < durable)
        });
        replay.take_passed(&mut passed, (name, 0))?;
        has_lost_tail = true;
    }
    replay.apply_through(u64::MAX)?;
    if has_lost_tail || replay.is_end_in_doubt || survey.manifest.indexed_index > last_index {
        survey.bridge()?;
    }
    survey.checkpoint.index = survey.checkpoint.index.max(survey.manifest.indexed_index);
    Ok(())
}

impl Replay<'_, '_> {
    /// The index and term of the last entry taken.
    fn last(&self) -> (u64, u64) {
        let applied = (self.survey.checkpoint.index, self.survey.checkpoint.term);
        let sound = self.waiting.iter().rfind(|(each, _)| each.is_sound);
        sound.map_or(applied, |(each, _)| (each.entry.index, each.entry.term))
    }

    /// The chain broke in `passed`, or failing that at `site`.
    fn take_passed(
        &mut self,
        passed: &mut Vec<(Name, Option<Stretch>)>,
        site: Site,
    ) -> Result<(), OpenError> {
        self.is_end_in_doubt = true;
        if let Some((name, _)) = passed.iter().find(|(_, stretch)| stretch.is_none()) {
            self.site = Some(self.survey.note((*name, 0), DamageKind::Missing));
        } else if passed.is_empty() {
            self.site = Some(self.survey.note(site, DamageKind::Flush));
        } else {
            for (name, stretch) in passed.drain(..) {
                stretch.map_or(Ok(()), |stretch| self.take(name, stretch))?;
            }
        }
        Ok(())
    }

    fn take(&mut self, name: Name, stretch: Stretch) -> Result<(), OpenError> {
        if let Some((offset, kind)) = stretch.fault {
            self.site = Some(self.survey.note((name, offset), kind));
        }
        let mut taken = 0;
        for salvaged in stretch.entries {
            let (index, term) = (salvaged.entry.index, salvaged.entry.term);
            if salvaged.is_sound && stretch.header.is_some() {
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
                (taken, self.is_end_in_doubt) = (taken + 1, false);
            }
        }
        self.is_end_in_doubt |=
            stretch.fault.is_some() && stretch.header.is_none_or(|header| header.entries != taken);
        self.survey.end = stretch.end;
        self.previous = stretch.header.map(|header| header.checksum);
        let Some(header) = stretch.header else {
            return Ok(());
        };
        let hard_state = &mut self.survey.checkpoint.hard_state;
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
            let (repairer, survey) = (self.survey.repairer, &mut *self.survey);
            if entry.index > survey.checkpoint.index + 1 && site.is_some() {
                survey.bridge()?;
            }
            let span = repairer
                .span(&entry)
                .and_then(|span| Some((span, repairer.reach(span.place.stream)?)));
            let loss = |stream, first_offset, last_offset| Loss {
                stream,
                first_offset,
                last_offset,
            };
            if !is_sound {
                // What a damaged entry says of itself is believed only where it fits exactly.
                if let Some(((mut span, reach), site)) = span
                    .filter(|(span, reach)| span.first_offset == reach.next_offset)
                    .zip(site)
                {
                    span.place.stream_bytes += reach.end_bytes;
                    // Nothing bears out its time.
                    span.place.append_ms = 0;
                    repairer.pass(&span.place);
                    survey.lose(
                        site,
                        loss(span.place.stream, span.first_offset, span.place.last_offset),
                    );
                    survey.checkpoint.index = entry.index;
                } else {
                    survey.bridge()?;
                }
                continue;
            }
            if let Some(((span, reach), site)) = span.zip(site)
                && span.first_offset > reach.next_offset
                && !(survey.has_lost_state && reach.next_offset == 0)
            {
                survey.lose(
                    site,
                    loss(span.place.stream, reach.next_offset, span.first_offset - 1),
                );
            }
            let place = repairer
                .replay(&entry)
                .map_err(|cause| survey.refusal(entry.index, cause))?;
            repairer.take_rows(&mut |row| survey.replayed_rows.push(row));
            if let Some(place) = place {
                let item = Item::of(&entry, place, position);
                survey
                    .replayed
                    .entry(position.segment)
                    .or_default()
                    .push(item);
            }
            (survey.checkpoint.index, survey.checkpoint.term) = (entry.index, entry.term);
        }
        Ok(())
    }
}
