//! How far groups are behind: for one group on request, and for all in a survey that feeds the
//! metrics and notices when retention passes a group's position.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Duration;

use millrace_runtime::Host;
use millrace_state::offsets::Committed;
use millrace_state::partitions::Extent;
use millrace_state::{Catalog, Error, PartitionId, Placement, Topic};
use rustc_hash::{FxHashMap, FxHashSet};

use super::GroupView;
use crate::lane::Lane;
use crate::routing::{Router, Routing};
use crate::services::records::extents;

/// The most pairs of group and topic for which one lane reports lag. The largest lags win.
const SERIES_MAX: usize = 1000;
const SURVEY_PAUSE_MIN: Duration = Duration::from_secs(1);
/// Keeps the survey's share of a core small however many positions there are.
const SURVEY_PAUSE_PER_POSITION: Duration = Duration::from_micros(100);
const POSITIONS_PER_SLICE: usize = 256;
const SLICE_PAUSE: Duration = Duration::from_micros(20);

/// A group's place in a partition that it subscribes to or has committed in.
#[derive(Clone, Debug)]
pub struct Position {
    pub topic: Arc<Topic>,
    pub number: u32,
    pub place: Placement,
    pub committed: Option<u64>,
    /// `None` if the partition's lane did not answer.
    pub extent: Option<Extent>,
}

impl Position {
    /// The offsets still kept that the group has yet to commit.
    pub fn lag(&self) -> Option<u64> {
        let next = |extent: &Extent| self.committed.unwrap_or(0).max(extent.start);
        (self.extent).map(|extent| extent.end.saturating_sub(next(&extent)))
    }
}

/// What a lane's last survey found.
#[derive(Default)]
pub struct Survey {
    /// Lag, group and topic.
    pub lags: Vec<(u64, String, String)>,
    /// The pairs of group and topic that did not fit.
    pub omitted: u64,
    pub groups: u64,
    /// The commits that lie below their partition's start, which the table of commits bounds.
    overtaken: FxHashSet<(Rc<str>, PartitionId)>,
}

/// In the order of topics' names and partitions' numbers, with no extents yet.
fn positions<'a>(
    catalog: &Catalog,
    view: Option<&GroupView>,
    commits: impl Iterator<Item = &'a Committed>,
) -> Vec<Position> {
    let mut found: BTreeMap<(&str, u32), Position> = BTreeMap::new();
    let position = |topic: &Arc<Topic>, number: u32, place, committed| Position {
        topic: topic.clone(),
        number,
        place,
        committed,
        extent: None,
    };
    let subscribed = view.into_iter().flat_map(|view| &view.topics);
    for topic in subscribed.flat_map(|name| catalog.topic(name)) {
        for (number, &place) in (0..).zip(&topic.partitions) {
            found.insert((&topic.name, number), position(topic, number, place, None));
        }
    }
    for commit in commits {
        if let Some(topic) = catalog.topic_by_id(commit.topic)
            && let Ok(place) = topic.partition(commit.number.into())
            && place.id == commit.partition
        {
            let position = position(topic, commit.number, place, Some(commit.offset));
            found.insert((&topic.name, commit.number), position);
        }
    }
    found.into_values().collect()
}

impl Router {
    /// A group of any protocol: its membership if it has one, and its positions.
    pub async fn describe_group(
        self: &Rc<Self>,
        group: &str,
    ) -> Result<(Option<GroupView>, Vec<Position>), Error> {
        let catalog = self.catalog();
        let found = self.on_group(group, move |lane, group| {
            let (view, proposed) = (lane.known_group(group)?, lane.proposed_state());
            let positions = positions(&catalog, view.as_ref(), proposed.offsets().of_group(group));
            Ok((view, positions))
        });
        let (view, mut positions) = found.await?;
        self.measure(&mut positions, &mut FxHashMap::default())
            .await;
        Ok((view, positions))
    }

    /// Fills in extents, asking lanes only for those that `known` lacks.
    async fn measure(
        self: &Rc<Self>,
        positions: &mut [Position],
        known: &mut FxHashMap<PartitionId, Option<Extent>>,
    ) {
        let places = positions.iter().map(|position| position.place);
        let unknown: Vec<Placement> = places.filter(|one| !known.contains_key(&one.id)).collect();
        for (place, extent) in unknown
            .iter()
            .zip(extents(self, &unknown, Routing::Forward).await)
        {
            known.insert(place.id, extent.ok());
        }
        for position in positions {
            position.extent = known[&position.place.id];
        }
    }

    /// Surveys one lane's groups, and returns how many positions they have.
    async fn survey(self: &Rc<Self>, lane: &Lane) -> usize {
        let (catalog, state) = (self.catalog(), lane.state().clone());
        let joined = lane.joined_group_names();
        let joined = joined.iter().map(String::as_str);
        let uncommitted = joined.filter(|name| !state.offsets().has_group(name));

        let (mut survey, mut largest) = (Survey::default(), BinaryHeap::new());
        let mut extents = FxHashMap::default();
        let (mut visited, mut paused_at) = (0, 0);
        for name in state.offsets().groups().chain(uncommitted) {
            let view = lane.group_view(name);
            let mut positions = positions(&catalog, view.as_ref(), state.offsets().of_group(name));
            self.measure(&mut positions, &mut extents).await;
            lane.note_overtaken(name, &positions, &mut survey);
            for of_topic in positions.chunk_by(|one, other| one.topic.id == other.topic.id) {
                // A sum with a part missing would pass for a group that has caught up.
                if let Some(lag) = of_topic.iter().map(Position::lag).sum::<Option<u64>>() {
                    let topic = of_topic[0].topic.name.clone();
                    largest.push(Reverse((lag, name.to_owned(), topic)));
                }
                if largest.len() > SERIES_MAX {
                    largest.pop();
                    survey.omitted += 1;
                }
            }
            survey.groups += 1;
            visited += 1 + positions.len();
            if visited - paused_at >= POSITIONS_PER_SLICE {
                paused_at = visited;
                self.host.sleep(SLICE_PAUSE).await;
            }
        }
        survey.lags = largest.into_iter().map(|Reverse(lag)| lag).collect();
        lane.survey.replace(survey);
        visited
    }
}

impl Lane {
    /// Counts each commit that has fallen below its partition's start since the last survey, and
    /// logs one line for the group.
    fn note_overtaken(&self, group: &str, positions: &[Position], survey: &mut Survey) {
        let (name, before): (Rc<str>, _) = (group.into(), self.survey.borrow());
        let mut news = Vec::new();
        for position in positions {
            let key = (name.clone(), position.place.id);
            let was_overtaken = before.overtaken.contains(&key);
            let Some(Extent { start, .. }) = position.extent else {
                survey.overtaken.extend(was_overtaken.then_some(key));
                continue;
            };
            if position.committed.is_none_or(|offset| offset >= start) {
                continue;
            }
            // The group may have moved on since the survey began.
            let current =
                (self.proposed_state().offsets().get(group, key.1)).map(|commit| commit.offset);
            if let Some(committed) = current.filter(|&offset| offset < start) {
                news.extend((!was_overtaken).then_some((position, committed, start)));
                survey.overtaken.insert(key);
            }
        }
        if let Some(&(first, committed, earliest)) = news.first() {
            self.counters
                .overtaken_group_positions
                .add(news.len() as u64);
            tracing::warn!(
                ?group,
                topic = first.topic.name,
                partition = first.number,
                committed,
                earliest,
                partitions = news.len(),
                "retention has passed a group's position, and deleted records that it has not read"
            );
        }
    }
}

/// Surveys the shard's lanes for as long as the shard lives.
pub async fn run(shard: Weak<Router>, host: Rc<dyn Host>) {
    let mut visited = 0;
    loop {
        let pause = SURVEY_PAUSE_PER_POSITION.saturating_mul(visited as u32);
        host.sleep(pause.max(SURVEY_PAUSE_MIN)).await;
        let Some(shard) = shard.upgrade() else { return };
        visited = 0;
        for lane in shard.lanes() {
            match lane.check_running() {
                Ok(()) => visited += shard.survey(&lane).await,
                Err(_) => drop(lane.survey.take()),
            }
        }
    }
}
