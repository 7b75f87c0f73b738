//! Joining, generations, fencing and assignment.

use serde_json::json;

use super::*;
use crate::support::payload::class::*;
use crate::support::{assert_mentions, eventually};

#[test]
fn a_join_answers_at_once_and_resumes_change_nothing() {
    let (_broker, mut client) = start(3);
    let member = Member::join(&mut client, "g", "m");
    let (id, digits) = (&member.id, member.id.strip_prefix("m-").unwrap());
    assert!(digits.len() == 4 && digits.parse::<u16>().is_ok(), "{id}");

    let seat = format!("OK generation=1 member={id} assignments=[0 1 2]");
    let resumed = format!("{seat} resumed=true");
    let bare = format!("topic=t group=g member={id}");
    assert_eq!(client.ok(SYNC_GROUP, &member.says("")).line, seat);
    assert_eq!(client.ok(JOIN_GROUP, &member.says("")).line, resumed);
    assert_eq!(client.ok(JOIN_GROUP, &bare).line, resumed);
    let beat = client.ok(HEARTBEAT, &member.says("")).line;
    assert_eq!(beat, format!("OK member={id} generation=1"));
    let left = client.ok(LEAVE_GROUP, &bare).line;
    assert_eq!(left, format!("OK group=g member={id} left=true"));
    assert_eq!(Member::join(&mut client, "g", "m").generation, 3);
}

#[test]
fn a_rebalance_moves_only_the_partitions_that_it_must() {
    let (_broker, mut client) = start(6);
    let mut members = ["a", "b"].map(|name| Member::join(&mut client, "g", name));
    members[0].follow(&mut client);
    let of_two = members.clone();
    assert_shared(&of_two.each_ref(), 6);

    let third = Member::join(&mut client, "g", "c");
    for (member, before) in members.iter_mut().zip(&of_two) {
        member.follow(&mut client);
        assert!(
            member
                .partitions
                .iter()
                .all(|kept| before.partitions.contains(kept))
        );
    }
    let [first, second] = members;
    assert_shared(&[&first, &second, &third], 6);

    client.ok(LEAVE_GROUP, &first.says(""));
    let mut members = [second, third];
    for member in &mut members {
        let before = member.partitions.clone();
        member.follow(&mut client);
        assert!(before.iter().all(|kept| member.partitions.contains(kept)));
    }
    assert_shared(&members.each_ref(), 6);
}

#[test]
fn a_spare_member_gets_nothing_until_partitions_are_added() {
    let (_broker, mut client) = start(1);
    let [mut first, mut spare] = ["a", "b"].map(|name| Member::join(&mut client, "g", name));
    assert!(spare.partitions.is_empty());
    client.create("t", 4);
    spare.follow(&mut client);
    first.follow(&mut client);
    assert_eq!((first.generation, first.partitions[0]), (3, 0));
    assert_shared(&[&first, &spare], 4);
}

#[test]
fn a_request_is_checked_for_group_topic_member_generation_and_owner_in_that_order() {
    let (_broker, mut client) = start(2);
    client.create("u", 2);
    let [_, member] = ["a", "b"].map(|name| Member::join(&mut client, "g", name));
    let (id, foreign) = (&member.id, 1 - member.partitions[0]);
    for command in [
        JOIN_GROUP,
        SYNC_GROUP,
        HEARTBEAT,
        LEAVE_GROUP,
        COMMIT_OFFSET,
    ] {
        let mut refusal = |fields: &str| {
            client.error(
                command,
                &format!("{fields} generation=1 partition={foreign} offset=1"),
            )
        };
        refusal("group=x topic=u member=x").assert_is(NOT_FOUND, "group_not_found group=x");
        refusal("group=g topic=u member=x")
            .assert_is(CONFLICT, "topic_not_assigned_to_group expected=t actual=u");
        refusal("group=g topic=t member=x").assert_is(FENCING, "member_not_found member=x group=g");
        refusal(&format!("group=g topic=t member={id}")).assert_is(
            FENCING,
            &format!("GEN_MISMATCH current=2 requested=1 group=g member={id}"),
        );
    }
    let expected = format!("NOT_OWNER partition={foreign} member={id} group=g generation=2");
    client
        .error(
            COMMIT_OFFSET,
            &member.says(&format!("partition={foreign} offset=1")),
        )
        .assert_is(FENCING, &expected);
    client
        .error(JOIN_GROUP, "group=g topic=u member=c")
        .assert_is(CONFLICT, "topic_not_assigned_to_group");
    client.ok(HEARTBEAT, &member.says(""));
}

#[test]
fn bad_requests_name_their_cause_and_make_no_group() {
    let (_broker, mut client) = start(1);
    let long = format!("topic=t member=m group={}", "g".repeat(1025));
    for (command, line, code) in [
        (JOIN_GROUP, "group=g member=m", "missing_topic"),
        (JOIN_GROUP, "topic=t member=m", "missing_group"),
        (JOIN_GROUP, "topic=t group=g", "missing_member"),
        (JOIN_GROUP, "topic=t group=g member=a[0]", "invalid_member"),
        (
            JOIN_GROUP,
            "topic=t group=g member=m protocol=cooperative",
            "invalid_protocol",
        ),
        (JOIN_GROUP, &long, "invalid_group"),
        (HEARTBEAT, "topic=t group=g member=m", "missing_generation"),
        (
            SYNC_GROUP,
            "topic=t group=g member=m generation=x",
            "invalid_generation",
        ),
        (FETCH_OFFSET, "topic=t group=g", "missing_partition"),
        (REGISTER_GROUP, "group=g", "missing_topic"),
        (
            REGISTER_GROUP,
            "group=g topic=t pattern=*",
            "invalid_topics",
        ),
        (REGISTER_GROUP, "group=g pattern=[a-z]", "invalid_pattern"),
        (RESET_GROUP, "group=g topic=t to=soon", "invalid_to"),
    ] {
        client.error(command, line).assert_is(VALIDATION, code);
    }
    for (command, line, code) in [
        (
            JOIN_GROUP,
            "topic=x group=g member=m",
            "topic_not_found topic=x",
        ),
        (
            REGISTER_GROUP,
            "group=g topics=t,x",
            "topic_not_found topic=x",
        ),
        (
            FETCH_OFFSET,
            "topic=t partition=1 group=g",
            "partition_not_found",
        ),
        (GROUP_STATUS, "group=g", "group_not_found group=g"),
        (DESCRIBE_GROUP, "group=g", "group_not_found group=g"),
        (DELETE_GROUP, "group=g", "group_not_found group=g"),
    ] {
        client.error(command, line).assert_is(NOT_FOUND, code);
    }
    assert_eq!(client.ok(LIST_GROUPS, "").line, "OK count=0 groups=");
}

#[test]
fn groups_are_listed_from_every_lane_and_report_their_status() {
    let (_broker, mut client) = start(2);
    let names = ["a", "b", "c", "d", "e", "f", "g", "h,i"];
    for group in names.iter().rev() {
        client.ok(REGISTER_GROUP, &format!("group={group} topic=t"));
    }
    let again = client.ok(REGISTER_GROUP, "group=g topic=t").line;
    assert_eq!(again, "OK group=g topic=t registered=true");
    let listed = client.ok(LIST_GROUPS, "").line;
    assert_eq!(listed, "OK count=8 groups=a,b,c,d,e,f,g,h%2Ci");
    assert_eq!(
        client.json(LIST_GROUPS, "json=true")["groups"],
        json!(names)
    );
    assert_eq!(client.json(GROUP_STATUS, "group=g")["state"], "Dead");

    let member = Member::join(&mut client, "g", "m");
    let status = client.json(GROUP_STATUS, "group=g");
    let expected = json!({
        "status": "OK", "group_name": "g", "topic_name": "t", "state": "Stable",
        "generation": 1, "member_count": 1, "partition_count": 2,
    });
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(&status[key], value, "{key}");
    }
    let shown = &status["members"][0];
    assert_eq!(shown["member_id"], member.id);
    assert_eq!(shown["assignments"], json!([0, 1]));
    for time in [&shown["last_heartbeat"], &status["last_rebalance"]] {
        humantime::parse_rfc3339(time.as_str().unwrap()).unwrap();
    }
    let help = client.ok(HELP, "").line;
    assert_mentions(&help, &["JOIN_GROUP", "BATCH_COMMIT", "RESET_GROUP"]);
}

#[test]
fn a_group_of_several_topics_shares_each_of_them() {
    let (_broker, mut client) = start(2);
    client.create("u", 2);
    client.ok(REGISTER_GROUP, "group=g topics=u,t");
    let first = client.ok(JOIN_GROUP, "group=g member=a");
    first.assert_has("topic_assignments=t:P0,t:P1,u:P0,u:P1");
    let second = client.ok(JOIN_GROUP, "group=g member=b");
    second.assert_has("generation=2 topic_assignments=t:P1,u:P1");

    let seat = format!("group=g member={} generation=2", &second["member"]);
    client.ok(HEARTBEAT, &seat);
    client.ok(BATCH_COMMIT, &format!("{seat} topic=u offsets=P1:4"));
    client
        .ok(FETCH_OFFSET, "group=g topic=u partition=1")
        .assert_has("offset=4");
    assert_eq!(committed(&mut client, "g", 1), 0);
    for command in [JOIN_GROUP, REGISTER_GROUP] {
        let error = client.error(command, "group=g topic=t member=c");
        error.assert_is(
            CONFLICT,
            "topic_not_assigned_to_group expected=t,u actual=t",
        );
    }
}

#[test]
fn a_pattern_takes_up_topics_that_are_made_later() {
    let (_broker, mut client) = start(1);
    client.ok(REGISTER_GROUP, "group=g pattern=log?.*");
    let joined = client.ok(JOIN_GROUP, "group=g member=a");
    assert_eq!(&joined["topic_assignments"], "");
    let seat = |generation| {
        format!(
            "group=g member={} generation={generation}",
            &joined["member"]
        )
    };

    client.create("log.web", 1);
    client.ok(HEARTBEAT, &seat(1));
    client.create("logs.web", 2);
    client
        .error(HEARTBEAT, &seat(1))
        .assert_is(FENCING, "GEN_MISMATCH current=2");
    let synced = client.ok(SYNC_GROUP, &seat(2));
    synced.assert_has("topic_assignments=logs.web:P0,logs.web:P1");
}

#[test]
fn a_joiner_that_disappears_expires_and_the_rest_get_its_partitions() {
    let setup = Setup::new().set("broker.group_session_timeout", "2s");
    let (broker, mut client) = start_on(setup, 4);
    let gone = Member::join(&mut broker.client(), "g", "gone");
    let mut stayer = Member::join(&mut client, "g", "stays");
    // Joining under its id keeps it alive, and brings it back if the machine has starved it.
    eventually("the stayer to own everything", || {
        stayer = Member::join(&mut client, "g", &stayer.id);
        stayer.partitions.len() == 4
    });
    let error = client.error(BATCH_COMMIT, &gone.says("offsets=P0:1"));
    error.assert_is(FENCING, "member_not_found");
    assert!(broker.metric("millrace_expired_group_members_total") >= 1.0);
}

#[test]
fn members_block_delete_and_truncate_which_then_drop_the_idle_group_and_its_offsets() {
    for (command, line, code) in [
        (DELETE, "topic=t", "topic_delete_blocked"),
        (
            TRUNCATE,
            "topic=t expected_revision=1",
            "topic_truncate_blocked",
        ),
    ] {
        let (_broker, mut client) = start(1);
        client.create("other", 1);
        client.ok(JOIN_GROUP, "topic=other group=elsewhere member=m");
        append(&mut client, 0, 3);
        let member = Member::join(&mut client, "g", "m");
        member.commit(&mut client, "P0:2");
        let error = client.error(command, line);
        error.assert_is(CONFLICT, &format!("{code} topic=t group=g"));
        assert_eq!(client.offsets("t", 0), 0..3);

        client.ok(LEAVE_GROUP, &member.says(""));
        client.ok(command, line);
        client.create("t", 1);
        client.ok(LIST_GROUPS, "").assert_has("groups=elsewhere");
        assert_eq!(committed(&mut client, "g", 0), 0);
    }
}
