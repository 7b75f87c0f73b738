//! How far groups are behind: for one group on request, and for all in a periodic scan that feeds the
//! metrics and notices when retention passes a group's position.

use std::cell::RefCell;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use millrace_model::Offset;
use millrace_runtime::{Class, Counter, collect_paced, pace};
use millrace_state::offsets::Committed;
use millrace_state::partitions::Extent;
use millrace_state::{Catalog, PartitionId, Placement, Topic};
use rustc_hash::{FxHashMap, FxHashSet};

use super::feature::Groups;
use super::view::GroupView;
use crate::lane::{Feature, Lane};
use crate::routing::{Router, Routing};
use crate::services::records::extents;

/// The most pairs of group and topic for which one lane reports lag. The largest lags win.
const SERIES_MAX: usize = 1000;
const SCAN_PAUSE_MIN: Duration = Duration::from_secs(1);
/// Keeps the scan's share of a core small however many positions there are.
const SCAN_PAUSE_PER_POSITION: Duration = Duration::from_micros(100);

/// A group's place in a partition that it subscribes to or has committed in.
#[derive(Clone, Debug)]
pub struct Position {
    pub topic: Arc<Topic>,
    pub number: u32,
    place: Placement,
    pub committed: Option<Offset>,
    /// `None` if the partition's lane did not answer.
    pub extent: Option<Extent>,
}

impl Position {
    /// The offsets still kept that the group has yet to commit.
    pub fn lag(&self) -> Option<u64> {
        let next = |extent: &Extent| self.committed.unwrap_or_default().max(extent.start);
        (self.extent).map(|extent| extent.end.distance_from(next(&extent)))
    }
}

/// In the order of topics' names and partitions' numbers, with no extents yet.
async fn positions<'a>(
    catalog: &Catalog,
    view: Option<&GroupView>,
    commits: impl Iterator<Item = &'a Committed>,
) -> Vec<Position> {
    struct Read<'a> {
        topic: &'a Arc<Topic>,
        is_subscribed: bool,
        commits: Vec<(u32, Offset)>,
    }
    let read = |topic, is_subscribed| Read {
        topic,
        is_subscribed,
        commits: Vec::new(),
    };
    let subscribed = view.into_iter().flat_map(|view| &view.topics);
    let subscribed = subscribed.flat_map(|name| catalog.topic(name));
    let mut topics: BTreeMap<_, _> =
        collect_paced(subscribed.map(|it| (&it.name, read(it, true)))).await;
    for commit in commits {
        if let Some(topic) = catalog.topic_by_id(commit.topic)
            && (topic.partition(commit.number.into())).is_ok_and(|it| it.id == commit.partition)
        {
            let found = topics
                .entry(&topic.name)
                .or_insert_with(|| read(topic, false));
            found.commits.push((commit.number, commit.offset));
        }
        pace().await;
    }
    let mut found = Vec::new();
    for Read {
        topic,
        is_subscribed,
        mut commits,
    } in topics.into_values()
    {
        commits.sort();
        let all = (0..topic.partitions.len() as u32).take_while(|_| is_subscribed);
        let committed = commits.iter().map(|it| it.0).take_while(|_| !is_subscribed);
        for number in all.chain(committed) {
            let at = commits.binary_search_by_key(&number, |it| it.0).ok();
            found.push(Position {
                topic: topic.clone(),
                number,
                place: topic.partitions[number as usize],
                committed: at.map(|at| commits[at].1),
                extent: None,
            });
            pace().await;
        }
    }
    found
}

/// A group's positions, with their partitions' extents.
pub async fn measured_positions(
    router: &Router,
    view: Option<&GroupView>,
    commits: &[Committed],
) -> Vec<Position> {
    let mut positions = positions(&router.catalog(), view, commits.iter()).await;
    measure(router, &mut positions, &mut FxHashMap::default()).await;
    positions
}

/// Fills in extents, asking lanes only for those that `known` lacks.
async fn measure(
    router: &Router,
    positions: &mut [Position],
    known: &mut FxHashMap<PartitionId, Option<Extent>>,
) {
    let mut unknown = Vec::new();
    for position in positions.iter() {
        unknown.extend(Some(position.place).filter(|it| !known.contains_key(&it.id)));
        pace().await;
    }
    known.reserve(unknown.len());
    for (place, extent) in unknown
        .iter()
        .zip(extents(router, &unknown, Routing::Forward).await)
    {
        known.insert(place.id, extent.ok());
        pace().await;
    }
    for position in positions {
        position.extent = known[&position.place.id];
        pace().await;
    }
}

/// Ordered by lag first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct TopicLag {
    pub lag: u64,
    pub group: String,
    pub topic: String,
}

/// What a lane's last scan found.
#[derive(Default)]
pub(super) struct LagReport {
    pub lags: Vec<TopicLag>,
    /// The pairs of group and topic that did not fit.
    pub omitted: u64,
    pub groups: u64,
    /// The commits that lie below their partition's start. The table of commits bounds them.
    overtaken: FxHashSet<(Rc<str>, PartitionId)>,
}

/// The lag of one lane's groups.
pub struct LagMonitor {
    pub(super) groups: Rc<Groups>,
    pub(super) report: RefCell<LagReport>,
    pub(super) overtaken_positions: Counter,
}

impl Feature for LagMonitor {
    fn lane(&self) -> &Lane {
        &self.groups.lane
    }
}

impl LagMonitor {
    pub(super) fn new(groups: Rc<Groups>) -> Self {
        Self {
            groups,
            report: RefCell::default(),
            overtaken_positions: Counter::default(),
        }
    }

    /// Scans the lane's groups, and returns how many positions they have.
    async fn scan(&self, router: &Router) -> usize {
        let (lane, directory) = (&self.groups.lane, &self.groups.directory);
        let (catalog, state) = (router.catalog(), lane.state().clone());
        let joined = directory.joined_names(&state).await;
        let joined = joined.iter().map(String::as_str);
        let uncommitted = joined.filter(|name| !state.offsets().has_group(name));

        let (mut report, mut largest) = (LagReport::default(), BinaryHeap::new());
        let mut extents = FxHashMap::default();
        let mut visited = 0;
        for name in state.offsets().groups().chain(uncommitted) {
            let view = directory.view(name);
            let mut positions =
                positions(&catalog, view.as_ref(), state.offsets().of_group(name)).await;
            measure(router, &mut positions, &mut extents).await;
            self.note_overtaken(name, &positions, &mut report).await;
            for of_topic in positions.chunk_by(|one, other| one.topic.id == other.topic.id) {
                // A sum with a part missing would pass for a group that has caught up.
                if let Some(lag) = of_topic.iter().map(Position::lag).sum::<Option<u64>>() {
                    let topic = of_topic[0].topic.name.clone();
                    largest.push(Reverse(TopicLag {
                        lag,
                        group: name.to_owned(),
                        topic,
                    }));
                }
                if largest.len() > SERIES_MAX {
                    largest.pop();
                    report.omitted += 1;
                }
                pace().await;
            }
            report.groups += 1;
            visited += 1 + positions.len();
            pace().await;
        }
        report.lags = largest.into_iter().map(|Reverse(lag)| lag).collect();
        self.report.replace(report);
        visited
    }

    /// Counts each commit that has fallen below its partition's start since the last scan, and
    /// logs one line for the group.
    async fn note_overtaken(&self, group: &str, positions: &[Position], report: &mut LagReport) {
        let name: Rc<str> = group.into();
        let mut overtaken = Vec::new();
        for position in positions {
            pace().await;
            let key = (name.clone(), position.place.id);
            let was_overtaken = self.report.borrow().overtaken.contains(&key);
            let Some(Extent { start, .. }) = position.extent else {
                report.overtaken.extend(was_overtaken.then_some(key));
                continue;
            };
            if position.committed.is_none_or(|offset| offset >= start) {
                continue;
            }
            // The group may have moved on since the scan began.
            let current = (self
                .groups
                .lane
                .proposed_state()
                .offsets()
                .get(group, key.1))
            .map(|commit| commit.offset);
            if let Some(committed) = current.filter(|&offset| offset < start) {
                overtaken.extend((!was_overtaken).then_some((position, committed, start)));
                report.overtaken.insert(key);
            }
        }
        if let Some(&(first, committed, earliest)) = overtaken.first() {
            self.overtaken_positions.add(overtaken.len() as u64);
            tracing::warn!(
                ?group,
                topic = first.topic.name,
                partition = first.number,
                committed = committed.0,
                earliest = earliest.0,
                partitions = overtaken.len(),
                "retention has passed a group's position, and deleted records that it has not read"
            );
        }
    }
}

/// Scans the shard's lanes for as long as the shard lives.
pub fn monitor_lag(router: &Rc<Router>) {
    let (weak, host) = (Rc::downgrade(router), router.host.clone());
    router.host.spawn_in(
        Class::Background,
        Box::pin(async move {
            let mut visited = 0;
            loop {
                let pause = SCAN_PAUSE_PER_POSITION.saturating_mul(visited as u32);
                host.sleep(pause.max(SCAN_PAUSE_MIN)).await;
                let Some(router) = weak.upgrade() else { return };
                visited = 0;
                for monitor in router.features::<LagMonitor>() {
                    match monitor.lane().check_running() {
                        Ok(()) => visited += monitor.scan(&router).await,
                        Err(_) => drop(monitor.report.take()),
                    }
                }
            }
        }),
    );
}
