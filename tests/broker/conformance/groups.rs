//! What a group shows and allows to a caller who may not read all its topics.

use std::fmt::Debug;

use kafka_protocol::messages::offset_commit_request::{
    OffsetCommitRequestPartition, OffsetCommitRequestTopic,
};
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;
use kafka_protocol::messages::{
    DeleteGroupsRequest, DescribeGroupsRequest, ListGroupsRequest, OffsetCommitRequest,
    OffsetFetchRequest,
};
use millrace_client::QueueOptions;
use millrace_wire::v2::Command;

use super::callers::{Caller, ROOT, closed};
use super::case::{Case, Refusal};
use super::deployment::{OPEN, SECRET};
use super::sessions::{DISCONNECTED, error_code, open_kafka, try_call};
use crate::kafka_groups::member::{GROUP_ID_NOT_FOUND, Member, position, text};

const TOPIC_AUTHORIZATION_FAILED: i16 = 29;
const GROUP_AUTHORIZATION_FAILED: i16 = 30;

fn describe(group: &str) -> DescribeGroupsRequest {
    DescribeGroupsRequest::default().with_groups(vec![text(group)])
}

/// At the group's coordinator.
fn member(case: &Case, user: &str, group: &str) -> Member {
    let mut root = case.kafka(Some(ROOT));
    root.call(5, &describe(group)).unwrap();
    let mut member = Member::new(root.node(), group);
    member.kafka = open_kafka(root.node(), Some(user));
    member
}

/// The groups of this case.
fn listed(case: &Case) -> Vec<String> {
    let mut groups = case.root().list_groups().unwrap();
    groups.retain(|group| group.starts_with(&case.name("")));
    groups
}

fn names_secret(shown: impl Debug) -> bool {
    format!("{shown:?}").contains("secret")
}

pub fn wire_membership(case: &Case) {
    let (mut root, mut caller) = (case.wire(Some(ROOT)), case.wire(case.caller.member()));
    let [both, idle, new, own] = ["both", "idle", "new", "own"].map(|it| case.name(it));
    let register = Command::REGISTER_GROUP;
    root.ok(register, &format!("group={both} topics={OPEN},{SECRET}"));
    root.ok(register, &format!("group={idle} pattern={OPEN}*"));
    let joined = root.ok(Command::JOIN_GROUP, &format!("group={both} member=m"));
    let claim = format!("group={both} member={} generation=1", &joined["member"]);
    let commit = |topic| format!("{claim} topic={topic} partition=0 offset=9");
    let mut committed = |offset: &str| {
        root.ok(Command::HEARTBEAT, &claim)
            .assert_has("generation=1");
        let line = format!("group={both} topic={SECRET} partition=0");
        assert_eq!(&root.ok(Command::FETCH_OFFSET, &line)["offset"], offset);
    };
    if case.caller.is_admitted() {
        caller.ok(Command::JOIN_GROUP, &claim);
        caller.ok(Command::COMMIT_OFFSET, &commit(SECRET));
        return committed("9");
    }

    #[rustfmt::skip]
    let requests = [
        (register, format!("group={new} topic={SECRET}")),
        (register, format!("group={new} topics={OPEN},{SECRET}")),
        (register, format!("group={new} pattern={OPEN}*")),
        (register, format!("group={both} topic={OPEN}")),
        (register, format!("group={idle} topic={OPEN}")),
        (Command::JOIN_GROUP, format!("group={new} member=m topic={SECRET}")),
        (Command::JOIN_GROUP, format!("group={idle} member=m")),
        (Command::JOIN_GROUP, format!("group={both} member=m topic={OPEN}")),
        (Command::JOIN_GROUP, claim.clone()),
        (Command::SYNC_GROUP, claim.clone()),
        (Command::HEARTBEAT, claim.clone()),
        (Command::LEAVE_GROUP, claim.clone()),
        (Command::COMMIT_OFFSET, commit(OPEN)),
        (Command::COMMIT_OFFSET, commit(SECRET)),
    ];
    for (command, line) in requests {
        let outcome = case.wire(case.caller.member()).ask(command, &line);
        assert!(
            names_secret(&line) || !names_secret(&outcome),
            "{outcome:?}"
        );
        case.expect(line, outcome, case.refusal());
    }
    committed("0");
    assert_eq!(listed(case), [both, idle]);

    if case.caller == Caller::Outsider {
        let join = Command::JOIN_GROUP;
        caller.ok(join, &format!("group={own} member=m topic={OPEN}"));
        // A member is refused once its pattern covers a closed topic.
        let later = case.shared_name("later");
        caller.ok(register, &format!("group={new} pattern={later}*"));
        let joined = caller.ok(join, &format!("group={new} member=m"));
        case.topic("later-secret", closed(), |_| ());
        let outcome = caller.ask(join, &format!("group={new} member={}", &joined["member"]));
        assert!(!names_secret(&outcome), "{outcome:?}");
        case.expect("a second join", outcome, case.refusal());
    }
}

/// Kafka's JoinGroup names no topic to the broker, so only a commit can be refused.
pub fn kafka_commits(case: &Case) {
    let group = case.name("g");
    let partition = OffsetCommitRequestPartition::default().with_committed_offset(9);
    let topic = OffsetCommitRequestTopic::default().with_name(text(SECRET));
    let request = OffsetCommitRequest::default()
        .with_group_id(text(&group))
        .with_topics(vec![topic.with_partitions(vec![partition])]);
    let outcome = case.kafka(case.caller.member()).call(8, &request);
    case.expect("OffsetCommit", outcome, case.refusal());
    let commits = member(case, ROOT, &group).fetch(None);
    assert_eq!(commits.len(), usize::from(case.caller.is_admitted()));
}

/// The topics whose offsets the caller asks for by name, and what it gets for each.
fn offset_requests(case: &Case) -> Vec<(&'static str, Option<Refusal>)> {
    match case.caller {
        Caller::Anonymous | Caller::Unpermitted => {
            ([SECRET, OPEN, "absent"].map(|topic| (topic, case.refusal()))).into()
        }
        _ => vec![(SECRET, case.refusal()), (OPEN, None)],
    }
}

/// FETCH_OFFSET always names its topic. The lists are those of [`wire_description`].
pub fn wire_offsets(case: &Case) {
    let group = case.name("g");
    let register = format!("group={group} topics={OPEN},{SECRET}");
    case.wire(Some(ROOT)).ok(Command::REGISTER_GROUP, &register);
    for (topic, refusal) in offset_requests(case) {
        let line = format!("group={group} topic={topic} partition=0");
        let mut caller = case.wire(case.caller.member());
        case.expect(topic, caller.ask(Command::FETCH_OFFSET, &line), refusal);
    }
}

pub fn kafka_offsets(case: &Case) {
    let group = case.name("g");
    let commits = [position(OPEN, 0, 1, -1, ""), position(SECRET, 0, 2, -1, "")];
    assert_eq!(member(case, ROOT, &group).commit_all(&commits), [0, 0]);
    if let Some(user) = case.caller.member() {
        let visible = match case.caller {
            Caller::Unpermitted => 0,
            Caller::Outsider => 1,
            _ => 2,
        };
        assert_eq!(member(case, user, &group).fetch(None), commits[..visible]);
    }
    for (topic, refusal) in offset_requests(case) {
        let asked = OffsetFetchRequestTopic::default()
            .with_name(text(topic))
            .with_partition_indexes(vec![0]);
        let request = OffsetFetchRequest::default()
            .with_group_id(text(&group))
            .with_topics(Some(vec![asked]));
        let Some(reply) = case.kafka(case.caller.member()).reply(7, &request) else {
            assert_eq!(case.caller, Caller::Anonymous);
            continue;
        };
        let found = &reply.topics[0].partitions[0];
        let code = refusal.map_or(0, |_| TOPIC_AUTHORIZATION_FAILED);
        assert_eq!((reply.error_code, found.error_code), (0, code), "{topic}");
        assert_eq!(found.committed_offset == -1, refusal.is_some(), "{topic}");
    }
}

/// A Wire v2 group with one member, which is also a queue group, on an open and a closed topic.
fn group_on_both(case: &Case) -> String {
    let (mut root, group) = (case.wire(Some(ROOT)), case.name("g"));
    for topic in [OPEN, SECRET] {
        let options = QueueOptions::default();
        (case.root().configure_queue(topic, &group, &options)).unwrap();
    }
    let register = format!("group={group} topics={OPEN},{SECRET}");
    root.ok(Command::REGISTER_GROUP, &register);
    root.ok(Command::JOIN_GROUP, &format!("group={group} member=m"));
    group
}

pub fn wire_description(case: &Case) {
    let group = group_on_both(case);
    let (mut caller, line) = (case.wire(case.caller.member()), format!("group={group}"));
    let status = caller.ask(Command::GROUP_STATUS, &line);
    let (partitions, queues) = match case.caller {
        Caller::Anonymous => {
            case.expect("a status", status, case.refusal());
            let described = caller.ask(Command::DESCRIBE_GROUP, &line);
            case.expect("a description", described, case.refusal());
            return;
        }
        Caller::Unpermitted => (0, 0),
        Caller::Outsider => (2, 1),
        Caller::Permitted | Caller::Administrator => (3, 2),
    };
    let client = case.client(case.caller.member().unwrap());
    let described = client.describe_group(&group).unwrap();
    assert_eq!(
        (described.partitions.len(), described.queues.len()),
        (partitions, queues)
    );
    let status: serde_json::Value = serde_json::from_str(&status.unwrap()).unwrap();
    assert_eq!(status["partition_count"], partitions);
    for shown in [format!("{described:?}"), status.to_string()] {
        assert_eq!(names_secret(&shown), case.caller.is_admitted(), "{shown}");
    }
}

pub fn kafka_description(case: &Case) {
    let request = describe(&group_on_both(case));
    let described = case.kafka(case.caller.member()).call(5, &request);
    let Some(user) = case.caller.member() else {
        return assert_eq!(described.unwrap_err(), DISCONNECTED);
    };
    let described = described.unwrap().groups.remove(0);
    assert_eq!(described.members.len(), 1);
    let is_admitted = case.caller.is_admitted();
    assert_eq!(names_secret(&described), is_admitted, "{described:?}");

    // A Kafka member's own bytes name its topic, which is the open one.
    let group = case.name("k");
    let _live = member(case, "_rg", &group).alone();
    let shown = member(case, user, &group).describe().members.remove(0);
    for bytes in [shown.member_metadata, shown.member_assignment] {
        assert_eq!(bytes.contains(&b't'), case.caller != Caller::Unpermitted);
    }
}

/// A queue group on both topics, and one that the caller makes a consumer group too.
fn queue_groups(case: &Case) -> [String; 2] {
    let [queue, shared] = ["queue", "shared"].map(|it| case.name(it));
    for (topic, group) in [(OPEN, &queue), (SECRET, &queue), (OPEN, &shared)] {
        let options = QueueOptions::default();
        case.root().configure_queue(topic, group, &options).unwrap();
    }
    [queue, shared]
}

/// Whether the caller may list groups. Only one that is admitted may delete them.
fn may_list(case: &Case) -> bool {
    !matches!(case.caller, Caller::Anonymous | Caller::Unpermitted)
}

pub fn wire_queue_groups(case: &Case) {
    let groups = queue_groups(case);
    let register = format!("group={} topic={OPEN}", groups[1]);
    case.wire(Some(ROOT)).ok(Command::REGISTER_GROUP, &register);
    let refusal = match case.caller {
        Caller::Outsider => Some(Refusal::NoPermission),
        _ => case.refusal(),
    };
    let mut lister = case.wire(case.caller.user("g").as_deref());
    let outcome = lister.ask(Command::LIST_GROUPS, "");
    if let Some(list) = case.expect("a list", outcome, refusal.filter(|_| !may_list(case))) {
        assert!(list.contains(&groups.join(",")), "{list}");
    }

    let mut deleter = case.wire(case.caller.user("a").as_deref());
    for group in &groups {
        let line = format!("group={group}");
        let outcome = deleter.ask(Command::DELETE_GROUP, &line);
        if case.expect(group, outcome, refusal).is_some() {
            let again = deleter.error(Command::DELETE_GROUP, &line);
            assert_eq!(again.code, "group_not_found");
        }
    }
    assert_eq!(listed(case).len(), if refusal.is_some() { 2 } else { 0 });
}

pub fn kafka_queue_groups(case: &Case) {
    let groups = queue_groups(case);
    let [mut queue, mut shared] = groups.each_ref().map(|it| member(case, ROOT, it));
    assert_eq!(shared.commit(1), 0);
    assert_eq!(queue.state(), "Empty");
    let refusal = match case.caller {
        Caller::Anonymous => Some(DISCONNECTED),
        Caller::Unpermitted | Caller::Outsider => Some(GROUP_AUTHORIZATION_FAILED),
        Caller::Permitted | Caller::Administrator => None,
    };

    // Each node lists the groups that it coordinates.
    let mut found = Vec::new();
    for node in case.deployment.nodes() {
        let user = match case.caller {
            Caller::Unpermitted => Some("_rwt".into()),
            caller => caller.user("g"),
        };
        let mut lister = open_kafka(node, user.as_deref());
        let reply = try_call(&mut lister, 4, &ListGroupsRequest::default());
        let code = reply.as_ref().map_or(Some(DISCONNECTED), error_code);
        assert_eq!(code, refusal.filter(|code| *code == DISCONNECTED));
        for it in reply.into_iter().flat_map(|reply| reply.groups) {
            let shown = format!("{}/{}/{}", *it.group_id, it.protocol_type, it.group_state);
            found.extend(shown.strip_prefix(&case.name("")).map(String::from));
        }
    }
    found.sort();
    match may_list(case) {
        true => assert_eq!(found, ["queue//Empty", "shared//Empty"]),
        false => assert_eq!(found, [""; 0]),
    }

    for group in &groups {
        let request = DeleteGroupsRequest::default().with_groups_names(vec![text(group)]);
        let mut deleter = case.kafka(case.caller.user("a").as_deref());
        assert_eq!(deleter.call(2, &request).err(), refusal, "{group}");
    }
    assert_eq!(listed(case).len(), if refusal.is_some() { 2 } else { 0 });
    if refusal.is_none() {
        assert_eq!(queue.delete_group(), GROUP_ID_NOT_FOUND);
        assert_eq!(queue.state(), "Dead");
    }
}
