//! The calls that list, describe, change and delete the groups of every protocol.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;

use millrace_replication::Responder;
use millrace_replication::cluster::Op;
use millrace_runtime::{collect_paced, pace};
use millrace_state::Error;
use millrace_state::entry::Change;
use millrace_state::filter::Filter;
use millrace_state::kafka_groups::{CONSUMER, Description, Member, Phase, Record};
use millrace_state::offsets::{Committed, OffsetChange};
use serde::{Deserialize, Serialize};

use super::feature::Groups;
use super::filters::{FILTERS_PROTOCOL, store_filter};
use super::kafka::GroupSummary;
use super::steps::{PIECE_COMMITS, change_in_steps};
use super::view::GroupView;
use crate::lane::answer_confirmed;
use crate::routing::{LaneCall, Router};

/// The assignor that Kafka's tools are told a Wire v2 group uses.
const WIRE_ASSIGNOR: &str = "wire";

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct GroupNames;

impl LaneCall for GroupNames {
    const OP: Op = Op(7);
    type Feature = Groups;
    type Reply = BTreeSet<String>;

    fn serve(self, groups: &Rc<Groups>, responder: Responder<Self::Reply>) {
        let own = groups.clone();
        groups.lane.read(responder, async move |state| {
            Ok(own.directory.names(&state).await)
        });
    }
}

/// The names of all consumer groups that have members, settings or commits.
pub async fn group_names(router: &Router) -> Result<BTreeSet<String>, Error> {
    let names = router.ask_every_lane(GroupNames).await?;
    Ok(collect_paced(names.into_iter().flatten()).await)
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct LiveGroupOn {
    topic: String,
}

impl LaneCall for LiveGroupOn {
    const OP: Op = Op(8);
    type Feature = Groups;
    type Reply = Option<String>;

    fn serve(self, groups: &Rc<Groups>, responder: Responder<Self::Reply>) {
        answer_confirmed(groups, responder, async move |groups| {
            let topic = groups
                .lane
                .context
                .catalog()
                .topic(&self.topic)
                .map(|topic| topic.id);
            let wire = groups.lane.proposed_state().groups().clone();
            for (name, group) in topic.into_iter().flat_map(|topic| wire.reading(topic)) {
                if !group.members().is_empty() {
                    return Ok(Some(name.to_string()));
                }
                pace().await;
            }
            Ok(groups.kafka.reader_of(&self.topic).await)
        });
    }
}

/// The name of some group whose live members read `topic`.
pub async fn live_group_on(router: &Router, topic: &str) -> Result<Option<String>, Error> {
    let topic = topic.to_owned();
    let found = router.ask_every_lane(LiveGroupOn { topic }).await?;
    Ok(found.into_iter().flatten().next())
}

/// Lists a lane's groups in Kafka's terms.
#[derive(Clone, Serialize, Deserialize)]
pub struct SummarizeGroups;

impl LaneCall for SummarizeGroups {
    const OP: Op = Op(71);
    type Feature = Groups;
    type Reply = BTreeMap<Arc<str>, GroupSummary>;

    fn serve(self, groups: &Rc<Groups>, responder: Responder<Self::Reply>) {
        let own = groups.clone();
        groups.lane.read(responder, async move |state| {
            let mut summaries: Self::Reply = collect_paced(own.kafka.summaries()).await;
            for name in state.offsets().groups() {
                summaries.entry(name.into()).or_default();
                pace().await;
            }
            for name in state.groups().names() {
                let summary = summaries.entry(name.into()).or_default();
                if state.groups().has_members(name) {
                    (summary.phase, summary.protocol_type) = (Phase::Stable, CONSUMER.into());
                } else if summary.phase == Phase::Empty {
                    summary.protocol_type = CONSUMER.into();
                }
                pace().await;
            }
            Ok(summaries)
        });
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct DescribedGroup {
    /// `None` if the group is known only by its commits.
    pub view: Option<GroupView>,
    pub commits: Vec<Committed>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct DescribeGroup {
    pub group: String,
    pub with_commits: bool,
}

impl LaneCall for DescribeGroup {
    const OP: Op = Op(72);
    type Feature = Groups;
    type Reply = DescribedGroup;

    fn serve(self, groups: &Rc<Groups>, responder: Responder<Self::Reply>) {
        let own = groups.clone();
        groups.lane.read(responder, async move |state| {
            let mut view = own.directory.find(&self.group)?;
            if let Some(view) = &mut view {
                own.wire.add_times(&self.group, view);
            }
            let commits = state
                .offsets()
                .of_group(&self.group)
                .take_while(|_| self.with_commits);
            let commits = collect_paced(commits.cloned()).await;
            Ok(DescribedGroup { view, commits })
        });
    }
}

/// Describes a group in Kafka's terms. A Wire v2 group is shown as a group of consumers, so that
/// Kafka's tools can read its assignments.
#[derive(Clone, Serialize, Deserialize)]
pub struct DescribeAsKafka {
    pub group: String,
}

impl LaneCall for DescribeAsKafka {
    const OP: Op = Op(73);
    type Feature = Groups;
    type Reply = Option<Description>;

    fn serve(self, groups: &Rc<Groups>, responder: Responder<Self::Reply>) {
        let own = groups.clone();
        groups.lane.read(responder, async move |state| {
            let Some(view) = own.directory.wire_view(&self.group) else {
                let has_commits = || state.offsets().has_group(&self.group);
                let kafka = own.kafka.description(&self.group);
                return Ok(kafka.or_else(|| has_commits().then(Description::default)));
            };
            // All have the same subscription, which is encoded once.
            let protocols = Member::consumer("", WIRE_ASSIGNOR, &view.topics, &[]).protocols;
            let mut members = Vec::new();
            for it in &view.members {
                let member = Member::consumer(&it.id, WIRE_ASSIGNOR, &[], &it.assignment);
                members.push(Member {
                    protocols: protocols.clone(),
                    ..member
                });
                pace().await;
            }
            Ok(Some(Description {
                phase: view.phase,
                record: Record {
                    protocol_type: CONSUMER.into(),
                    protocol: WIRE_ASSIGNOR.into(),
                    members,
                    ..Record::default()
                },
            }))
        });
    }
}

/// Replaces the filter of a Wire v2 group that has no members.
#[derive(Clone, Serialize, Deserialize)]
pub struct SetFilter {
    pub group: String,
    pub filter: Filter,
    /// Whom it counts against.
    pub user: Option<Arc<str>>,
}

impl LaneCall for SetFilter {
    const OP: Op = Op(74);
    type Feature = Groups;
    type Reply = ();

    fn serve(self, groups: &Rc<Groups>, responder: Responder<Self::Reply>) {
        groups.lane.step(responder, || {
            let lane = &groups.lane;
            (lane.context.catalog().cluster()).check_protocol(FILTERS_PROTOCOL)?;
            groups.directory.check_empty(&self.group)?;
            lane.proposed_state().groups().get(&self.group)?;
            store_filter(
                lane,
                &groups.limits,
                self.user.as_deref(),
                &self.group,
                &self.filter,
            )
        });
    }
}

/// Deletes a group that has no members, with its commits.
#[derive(Clone, Serialize, Deserialize)]
pub struct DeleteGroup {
    pub group: String,
}

impl LaneCall for DeleteGroup {
    const OP: Op = Op(75);
    const IS_REPEATABLE: bool = false;
    type Feature = Groups;
    type Reply = ();

    fn serve(self, groups: &Rc<Groups>, responder: Responder<Self::Reply>) {
        change_in_steps(groups, responder, async move |groups, term| {
            let (lane, group) = (&groups.lane, &self.group);
            groups.directory.check_empty(group)?;
            groups.directory.check_known(group)?;
            let _deletion = groups.deletions.begin(group);
            loop {
                let piece = Vec::from_iter(
                    lane.proposed_state()
                        .offsets()
                        .of_group(group)
                        .skip(PIECE_COMMITS)
                        .take(PIECE_COMMITS)
                        .map(|it| it.partition),
                );
                if piece.is_empty() {
                    break;
                }
                let change = OffsetChange::Delete(piece);
                lane.propose(Change::Offsets { group, change }, Vec::new());
                lane.pace_in(term)
                    .await
                    .map_err(Error::with_unknown_outcome)?;
            }
            lane.propose(Change::DeleteGroup { group }, Vec::new());
            Ok(())
        });
    }
}
