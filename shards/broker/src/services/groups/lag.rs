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
/// Lanes are asked for this many extents at a time.
const STEP_POSITIONS: usize = 2048;
/// A scan remembers about this many, for the groups that read the same partitions.
const KNOWN_EXTENTS_MAX: usize = 8192;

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
    catalog: &'a Catalog,
    view: Option<&GroupView>,
    commits: &mut dyn Iterator<Item = &Committed>,
) -> impl Iterator<Item = Position> + use<'a> {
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
    topics.into_values().flat_map(|mut read| {
        read.commits.sort();
        let Read {
            topic,
            is_subscribed,
            commits,
        } = read;
        let count = if is_subscribed {
            topic.partitions.len()
        } else {
            commits.len()
        };
        (0..count).map(move |at| {
            let number = if is_subscribed {
                at as u32
            } else {
                commits[at].0
            };
            let found = commits.binary_search_by_key(&number, |it| it.0).ok();
            Position {
                topic: topic.clone(),
                number,
                place: topic.partitions[number as usize],
                committed: found.map(|at| commits[at].1),
                extent: None,
            }
        })
    })
}

/// A group's positions, with their partitions' extents.
pub async fn measured_positions(
    router: &Router,
    view: Option<&GroupView>,
    commits: &[Committed],
) -> Vec<Position> {
    let catalog = router.catalog();
    let mut all: Vec<_> = collect_paced(positions(&catalog, view, &mut commits.iter()).await).await;
    for step in all.chunks_mut(STEP_POSITIONS) {
        measure(router, step, &mut BTreeMap::new()).await;
    }
    all
}

/// Fills in extents, asking lanes only for those that `known` lacks.
async fn measure(
    router: &Router,
    positions: &mut [Position],
    known: &mut BTreeMap<PartitionId, Option<Extent>>,
) {
    if known.len() > KNOWN_EXTENTS_MAX {
        known.clear();
    }
    let mut unknown = Vec::new();
    for position in positions.iter() {
        unknown.extend(Some(position.place).filter(|it| !known.contains_key(&it.id)));
        pace().await;
    }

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
    /// For each group, the partitions in which its commit lies below the start, in order. The table
    /// of commits bounds them.
    overtaken: BTreeMap<String, Vec<PartitionId>>,
}

/// A scan that is under way.
#[derive(Default)]
struct Scan {
    report: LagReport,
    largest: BinaryHeap<Reverse<TopicLag>>,
    extents: BTreeMap<PartitionId, Option<Extent>>,
    visited: usize,
}

impl Scan {
    /// A sum with a part missing would pass for a group that has caught up, so it is left out.
    fn add(&mut self, group: &str, (topic, lag): (Arc<Topic>, Option<u64>)) {
        let Some(lag) = lag else { return };
        self.largest.push(Reverse(TopicLag {
            lag,
            group: group.to_owned(),
            topic: topic.name.clone(),
        }));
        if self.largest.len() > SERIES_MAX {
            self.largest.pop();
            self.report.omitted += 1;
        }
    }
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

    /// Scans the lane's groups, and returns how many positions they have. That can take long, so it
    /// holds no copy of the lane's state beyond one group.
    async fn scan(&self, router: &Router) -> usize {
        let state = self.groups.lane.state().clone();
        let mut names = self.groups.directory.joined_names(&state).await;
        for name in state.offsets().groups() {
            names.insert(name.to_owned());
            pace().await;
        }
        drop(state);
        let mut scan = Scan::default();
        scan.report.groups = names.len() as u64;
        for name in names {
            self.scan_group(router, name, &mut scan).await;
            pace().await;
        }
        scan.report.lags = scan.largest.into_iter().map(|Reverse(lag)| lag).collect();
        self.report.replace(scan.report);
        scan.visited
    }

    async fn scan_group(&self, router: &Router, name: String, scan: &mut Scan) {
        let (catalog, view) = (router.catalog(), self.groups.directory.view(&name));
        let offsets = self.groups.lane.state().offsets().clone();
        let mut positions = positions(&catalog, view.as_ref(), &mut offsets.of_group(&name)).await;
        drop(offsets);
        let (mut sum, mut overtaken) = (None::<(Arc<Topic>, Option<u64>)>, Vec::new());
        let (mut first_new, mut new_count) = (None, 0);
        scan.visited += 1;
        loop {
            let mut step: Vec<_> = collect_paced(positions.by_ref().take(STEP_POSITIONS)).await;
            if step.is_empty() {
                break;
            }
            measure(router, &mut step, &mut scan.extents).await;
            scan.visited += step.len();
            for position in step {
                if let Some(finished) = sum.take_if(|(topic, _)| topic.id != position.topic.id) {
                    scan.add(&name, finished);
                }
                let (_, lag) = sum.get_or_insert_with(|| (position.topic.clone(), Some(0)));
                *lag = lag.zip(position.lag()).map(|(sum, one)| sum + one);
                let (was, is) = self.is_overtaken(&name, &position);
                overtaken.extend(is.then_some(position.place.id));
                if is && !was {
                    new_count += 1;
                    first_new.get_or_insert(position);
                }
                pace().await;
            }
        }
        if let Some(finished) = sum {
            scan.add(&name, finished);
        }
        if let Some(first) = first_new {
            self.overtaken_positions.add(new_count);
            tracing::warn!(
                            group = ?name,
                            topic = first.topic.name,
                            partition = first.number,
                            committed = first.committed.map(|offset| offset.0),
                            earliest = first.extent.map(|extent| extent.start.0),
                            partitions = new_count,
                            "retention has passed a group's position, and deleted records that it has not read"
            );
        }
        if !overtaken.is_empty() {
            overtaken.sort();
            scan.report.overtaken.insert(name, overtaken);
        }
    }

    /// Whether the group's commit lay below the partition's start at the last scan, and does now.
    fn is_overtaken(&self, group: &str, position: &Position) -> (bool, bool) {
        let (id, report) = (position.place.id, self.report.borrow());
        let was = (report.overtaken.get(group)).is_some_and(|ids| ids.binary_search(&id).is_ok());
        let Some(Extent { start, .. }) = position.extent else {
            return (was, was);
        };
        // The group may have moved on since its scan began.
        let is_still = || {
            (self.groups.lane.proposed_state().offsets().get(group, id))
                .is_some_and(|commit| commit.offset < start)
        };
        (
            was,
            position.committed.is_some_and(|offset| offset < start) && is_still(),
        )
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
