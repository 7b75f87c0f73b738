//! Committing, fetching and deleting offsets.

use kafka_protocol::messages::OffsetFetchRequest;
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestGroup;

use super::member::*;
use super::start;
use crate::support::command::{DELETE, TRUNCATE};

#[test]
fn a_commit_at_any_version_is_fetched_at_every_version_after_a_kill() {
    let broker = start();
    for version in 0..=9 {
        let mut member = Member::new(&broker, &format!("g{version}")).at(version);
        let positions = [position("t", 1, 40, 7, "é \n"), position("u", 0, 0, -1, "")];
        assert_eq!(member.commit_all(&positions), [0, 0]);
    }
    let broker = broker.kill().start();
    for (written, read) in (0..100).map(|pair| (pair / 10, pair % 10)) {
        let mut member = Member::new(&broker, &format!("g{written}")).at(read);
        let epoch = if written >= 6 && read >= 5 { 7 } else { -1 };
        let (held, none) = (
            position("t", 1, 40, epoch, "é \n"),
            position("t", 0, -1, -1, ""),
        );
        assert_eq!(member.fetch(Some(("t", &[0, 1]))), [none, held.clone()]);
        if read >= 2 {
            assert_eq!(member.fetch(None), [held, position("u", 0, 0, -1, "")]);
        }
    }
}

#[test]
fn one_fetch_reads_many_groups_and_lists_a_repeat_once() {
    let broker = start();
    for number in 0..8 {
        assert_eq!(Member::new(&broker, &number.to_string()).commit(number), 0);
    }
    let group = |number: i64| {
        let group = OffsetFetchRequestGroup::default().with_topics(None);
        group.with_group_id(text(&(number % 9).to_string()))
    };
    let request = OffsetFetchRequest::default().with_groups((0..90).map(group).collect());
    let mut member = Member::new(&broker, "3");
    let groups = member.kafka.call(8, &request).groups;
    let offsets = (groups.iter()).map(|it| Some(it.topics.first()?.partitions[0].committed_offset));
    assert!(offsets.eq((0..8).map(Some).chain([None])));
    assert_eq!(member.fetch(Some(("t", &[0; 1000]))).len(), 1);
}

#[test]
fn a_commit_may_lower_an_offset_and_a_negative_one_clears_it() {
    let broker = start();
    let mut member = Member::new(&broker, "g").alone();
    for (offset, expected) in [(9, 9), (2, 2), (i64::MAX, i64::MAX), (-2, -1)] {
        assert_eq!(member.commit(offset), 0);
        assert_eq!(member.committed(), expected);
    }
}

#[test]
fn a_bad_partition_fails_alone() {
    let broker = start();
    let mut member = Member::new(&broker, "g");
    let good = position("t", 0, 1, -1, &"m".repeat(4096));
    let codes = member.commit_all(&[
        position("absent", 0, 1, -1, ""),
        position("t", -1, 1, -1, ""),
        position("t", 1, 1, -1, &"m".repeat(4097)),
        good.clone(),
    ]);
    let unknown = UNKNOWN_TOPIC_OR_PARTITION;
    assert_eq!(codes, [unknown, unknown, OFFSET_METADATA_TOO_LARGE, 0]);
    assert_eq!(member.fetch(None), [good]);
    let none = position("absent", 0, -1, -1, "");
    assert_eq!(member.fetch(Some(("absent", &[0]))), [none]);
    assert_eq!(Member::new(&broker, "").commit(1), INVALID_GROUP_ID);
}

#[test]
fn an_outsider_commits_only_while_the_group_is_empty() {
    let broker = start();
    let mut outsider = Member::new(&broker, "g");
    assert_eq!(outsider.commit(1), 0);
    assert_eq!(outsider.list(&["empty"]), ["g//Empty"]);
    let mut member = Member::new(&broker, "g").alone();
    assert!(outsider.list(&["Empty"]).is_empty());
    assert_eq!(outsider.commit(2), UNKNOWN_MEMBER_ID);
    assert_eq!((member.committed(), member.leave()), (1, 0));
    assert_eq!(
        (member.commit(3), outsider.commit(4)),
        (UNKNOWN_MEMBER_ID, 0)
    );
}

#[test]
fn only_offsets_that_no_member_reads_can_be_deleted_and_they_stay_deleted() {
    let broker = start();
    let mut admin = Member::new(&broker, "g");
    assert_eq!(admin.delete_offsets(&["t"]), Err(GROUP_ID_NOT_FOUND));
    let mut member = Member::new(&broker, "g").alone();
    let kept = position("t", 0, 1, -1, "");
    member.commit_all(&[kept.clone(), position("u", 0, 1, -1, "")]);
    let codes = vec![GROUP_SUBSCRIBED_TO_TOPIC, 0, UNKNOWN_TOPIC_OR_PARTITION];
    assert_eq!(admin.delete_offsets(&["t", "u", "absent"]), Ok(codes));
    assert_eq!(admin.fetch(None), [kept]);
    member.leave();
    assert_eq!(admin.delete_offsets(&["t"]), Ok(vec![0]));

    let mut worker = Member::new(&broker, "workers");
    worker.request.protocol_type = text("connect");
    assert_eq!(worker.alone().delete_offsets(&["u"]), Err(NON_EMPTY_GROUP));
    let mut deleted = Member::new(&broker, "deleted");
    assert_eq!((deleted.commit(1), deleted.delete_group()), (0, 0));

    let broker = broker.kill().start();
    assert_eq!(Member::new(&broker, "g").fetch(None), []);
    assert_eq!(Member::new(&broker, "deleted").state(), "Dead");
}

#[test]
fn commits_go_with_the_records_that_they_point_at() {
    let broker = start();
    let mut member = Member::new(&broker, "g");
    member.commit_all(&[position("t", 0, 5, -1, ""), position("u", 0, 5, -1, "")]);
    let mut wire = broker.client();
    wire.ok(DELETE, "topic=t");
    wire.create("t", 2);
    wire.ok(TRUNCATE, "topic=u expected_revision=1");
    assert_eq!(member.committed(), -1);
    assert_eq!(member.fetch(None), []);
}

#[test]
fn at_the_limit_on_groups_a_new_one_is_refused_and_the_log_names_the_limit() {
    let setup = crate::support::Setup::new().shards(1);
    let broker = setup.set("broker.max_groups", 1).start();
    broker.client().create("t", 1);
    assert_eq!(Member::new(&broker, "old").commit(5), 0);
    assert_eq!(Member::new(&broker, "new").commit(5), 28);
    assert_eq!(Member::new(&broker, "new").join_once().error_code, 81);
    broker.wait_for_log("refusing a group: the limit of 1 on broker.max_groups");
    assert_eq!(broker.metric("millrace_refused_groups_total"), 2.0);
    assert_eq!(Member::new(&broker, "old").committed(), 5);
}
