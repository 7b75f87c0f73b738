//! Joining, rebalancing, fencing and restarts.

use bytes::Bytes;

use super::member::*;
use super::start;
use crate::support::eventually;

#[test]
fn a_group_lives_its_whole_life_at_every_version() {
    let broker = start();
    for version in 0..=9 {
        let group = format!("g{version}");
        let member = || Member::new(&broker, &group).at(version);
        let mut admin = member();
        assert_eq!(admin.state(), "Dead");
        let mut first = member().alone();
        let mut second = first.share_with(member());
        assert_eq!((first.generation, second.generation), (2, 2));
        assert_eq!((first.heartbeat(), second.heartbeat()), (0, 0));

        let described = admin.describe();
        assert_eq!(&*described.group_state, "Stable");
        assert_eq!(&*described.protocol_data, "range");
        let mut members = described.members.iter();
        let shown = members.find(|it| it.member_id == second.id()).unwrap();
        assert_eq!(shown.member_metadata, subscription("t"));
        assert_eq!(shown.member_assignment, assignment("t", &[1]));
        assert!(shown.client_host.starts_with("/127."));
        let state = if version >= 4 { "Stable" } else { "" };
        assert_eq!(admin.list(&[]), [format!("{group}/consumer/{state}")]);
        assert_eq!(admin.delete_group(), NON_EMPTY_GROUP);

        assert_eq!((first.leave(), first.leave()), (0, UNKNOWN_MEMBER_ID));
        assert_eq!(second.heartbeat(), REBALANCE_IN_PROGRESS);
        assert_eq!(admin.state(), "PreparingRebalance");
        assert_eq!(second.join().leader, second.id());
        assert_eq!(admin.state(), "CompletingRebalance");
        assert_eq!(second.leave(), 0);
        assert_eq!(admin.state(), "Empty");
        assert_eq!(admin.delete_group(), 0);
        assert_eq!(admin.delete_group(), GROUP_ID_NOT_FOUND);
    }
}

#[test]
fn a_joiner_that_takes_an_id_and_disappears_holds_nobody_up() {
    let broker = start();
    let mut first = Member::new(&broker, "g").alone();
    let mut ghost = Member::new(&broker, "g");
    assert_eq!(ghost.join_once().error_code, MEMBER_ID_REQUIRED);
    assert_eq!(first.heartbeat(), 0);
    first.share_with(Member::new(&broker, "g"));
    assert_eq!(first.describe().members.len(), 2);
}

#[test]
fn a_newcomer_that_hangs_up_while_it_waits_is_given_no_work() {
    let broker = start();
    let mut first = Member::new(&broker, "g").alone();
    let mut newcomer = Member::new(&broker, "g");
    newcomer.begin_join();
    first.await_rebalance();
    drop(newcomer);
    eventually("it is gone", || first.describe().members.len() == 1);
    assert_eq!(first.join().members.len(), 1);
}

#[test]
fn a_silent_member_times_out_and_the_rest_go_on() {
    let broker = start();
    let mut first = Member::new(&broker, "g").alone();
    let mut silent = Member::new(&broker, "g").at(3);
    silent.request.session_timeout_ms = 1000;
    first.admit(&mut silent);
    first.await_rebalance();
    assert_eq!(first.join().members.len(), 1);
    assert_eq!(silent.heartbeat(), UNKNOWN_MEMBER_ID);
    assert_eq!(silent.commit(1), UNKNOWN_MEMBER_ID);
}

#[test]
fn a_member_that_does_not_rejoin_in_time_is_left_out() {
    let broker = start();
    let hasty = || {
        let mut member = Member::new(&broker, "g");
        member.request.rebalance_timeout_ms = 200;
        member
    };
    let mut slow = hasty();
    assert_eq!(slow.join().error_code, 0);
    assert_eq!(hasty().join().members.len(), 1);
    assert_eq!(slow.heartbeat(), UNKNOWN_MEMBER_ID);
}

#[test]
fn malformed_metadata_and_assignments_pass_through_untouched() {
    let broker = start();
    let junk = Bytes::from_static(b"\0\x01\x7f\xff\xff\xff\xfe");
    let mut first = Member::new(&broker, "g").alone();
    let mut odd = Member::new(&broker, "g").offering("range", junk.clone());
    let members = first.admit(&mut odd).members;
    let sent = members.iter().find(|it| it.member_id == odd.id()).unwrap();
    assert_eq!(sent.metadata, junk);
    assert_eq!(first.sync(&[(odd.id(), junk.clone())]), Ok(Bytes::new()));
    assert_eq!(odd.sync(&[]), Ok(junk.clone()));
    let members = first.describe().members;
    assert!((members.iter()).any(|it| it.member_metadata == junk && it.member_assignment == junk));
    let subscribed = Ok(vec![GROUP_SUBSCRIBED_TO_TOPIC]);
    assert_eq!(first.delete_offsets(&["u"]), subscribed, "it may read any");
}

#[test]
fn a_cooperative_member_commits_what_it_gives_up_and_starts_a_second_rebalance() {
    let broker = start();
    let member = || Member::new(&broker, "g").offering("cooperative-sticky", "owns 0 1".into());
    let mut first = member().alone();
    let mut second = first.share_with(member());
    second.request.protocols[0].metadata = "owns nothing".into();
    second.begin_join();
    first.await_rebalance();
    assert_eq!(first.commit(7), 0);
    let joined = first.join();
    assert!(
        joined
            .members
            .iter()
            .any(|it| it.metadata == "owns nothing")
    );
    assert_eq!(second.end_join().generation_id, 3);
    assert_eq!(first.commit(8), REBALANCE_IN_PROGRESS);
    assert_eq!(first.heartbeat(), 0);
    first.generation = 2;
    assert_eq!(first.commit(9), ILLEGAL_GENERATION);
    assert_eq!(first.heartbeat(), ILLEGAL_GENERATION);
    assert_eq!(first.sync(&[]), Err(ILLEGAL_GENERATION));
    assert_eq!(first.committed(), 7);
}

#[test]
fn a_restarted_static_member_keeps_its_assignment_and_fences_its_old_self() {
    let broker = start();
    let mut old = Member::new(&broker, "g").instance("a").alone();
    let mut other = old.share_with(Member::new(&broker, "g").instance("b"));
    for version in [7, 9] {
        let mut new = Member::new(&broker, "g").instance("a").at(version);
        let joined = new.join();
        assert_eq!(joined.generation_id, 2);
        assert_eq!(joined.skip_assignment, version == 9);
        assert_eq!(
            joined.leader,
            if version == 9 { new.id() } else { old.id() }
        );
        assert_eq!(new.sync(&[]), Ok(assignment("t", &[0])));
        assert_eq!(other.heartbeat(), 0);
        let refusals = [
            old.heartbeat(),
            old.commit(1),
            old.join().error_code,
            old.leave(),
        ];
        assert_eq!(refusals, [FENCED_INSTANCE_ID; 4]);
        old = new;
    }
    assert_eq!(Member::new(&broker, "g").instance("a").leave(), 0);
    assert_eq!(other.heartbeat(), REBALANCE_IN_PROGRESS);
}

#[test]
fn a_static_member_that_restarts_while_assignments_are_pending_causes_another_rebalance() {
    let broker = start();
    let mut leader = Member::new(&broker, "g").alone();
    let mut old = Member::new(&broker, "g").instance("a");
    leader.admit(&mut old);
    old.begin_sync(&[]);
    let mut new = Member::new(&broker, "g").instance("a");
    new.begin_join();
    assert_eq!(old.end_sync(), Err(FENCED_INSTANCE_ID));
    let given = assignment("t", &[1]);
    let stale = leader.sync(&[(old.id(), given.clone())]);
    assert_eq!(stale, Err(REBALANCE_IN_PROGRESS));
    assert_eq!(leader.join().members.len(), 2);
    assert_eq!(new.end_join().generation_id, 3);
    leader.sync(&[(new.id(), given.clone())]).unwrap();
    assert_eq!(new.sync(&[]), Ok(given));
}

#[test]
fn a_static_member_that_restarts_with_other_topics_causes_a_rebalance() {
    let broker = start();
    Member::new(&broker, "g").instance("a").alone();
    let new = Member::new(&broker, "g").instance("a");
    assert_eq!(
        new.offering("range", subscription("u")).alone().generation,
        2
    );
}

#[test]
fn a_killed_broker_comes_back_with_its_members_and_forces_no_rebalance() {
    let mut broker = start();
    let mut first = Member::new(&broker, "g").alone();
    let mut fenced = first.share_with(Member::new(&broker, "g").instance("a"));
    let mut second = Member::new(&broker, "g").instance("a");
    second.join();
    // From the log, and then from a checkpoint.
    for is_clean in [false, true] {
        assert_eq!(first.commit(5 + i64::from(is_clean)), 0);
        broker = if is_clean {
            broker.stop()
        } else {
            broker.kill()
        }
        .start();
        for member in [&mut first, &mut second, &mut fenced] {
            member.reconnect(&broker);
        }
        assert_eq!(first.committed(), 5 + i64::from(is_clean));
        assert_eq!((first.heartbeat(), second.heartbeat()), (0, 0));
        assert_eq!(second.sync(&[]), Ok(assignment("t", &[1])));
        assert_eq!(fenced.heartbeat(), FENCED_INSTANCE_ID);
    }
}

#[test]
fn no_generation_is_given_out_twice_across_a_kill() {
    let broker = start();
    let mut first = Member::new(&broker, "g").alone();
    assert_eq!(first.join().generation_id, 2);
    let broker = broker.kill().start();
    first.reconnect(&broker);
    first.admit(&mut Member::new(&broker, "g"));
    assert_eq!(first.generation, 3);

    assert_eq!(Member::new(&broker, "h").alone().leave(), 0);
    let broker = broker.kill().start();
    assert_eq!(Member::new(&broker, "h").alone().generation, 3);
}

#[test]
fn members_that_never_come_back_after_a_restart_time_out() {
    let broker = start();
    let mut member = Member::new(&broker, "g").at(3);
    member.request.session_timeout_ms = 2000;
    assert_eq!(member.join().error_code, 0);
    let broker = broker.kill().start();
    let mut admin = Member::new(&broker, "g");
    eventually("the group is empty", || admin.state() == "Empty");
}

#[test]
fn waiting_joins_are_answered_at_shutdown_and_do_not_hold_it_up() {
    let mut broker = start();
    let wait = |number| {
        let mut first = Member::new(&broker, &format!("g{number}")).alone();
        let mut waiter = Member::new(&broker, &format!("g{number}"));
        waiter.begin_join();
        first.await_rebalance();
        waiter
    };
    let waiters: Vec<_> = (0..8).map(wait).collect();
    broker.signal(rustix::process::Signal::TERM);
    for mut waiter in waiters {
        assert_eq!(waiter.end_join().error_code, NOT_COORDINATOR);
    }
    let exit = broker.exit();
    exit.success();
    assert!(!exit.report().to_string().contains("unanswered"));
}

#[test]
fn bad_joins_get_kafkas_errors_and_leave_the_group_alone() {
    let broker = start();
    let mut first = Member::new(&broker, "g").alone();
    let refusal = |spoil: &dyn Fn(&mut kafka_protocol::messages::JoinGroupRequest)| {
        let mut member = Member::new(&broker, "g").instance("a");
        spoil(&mut member.request);
        member.join_once().error_code
    };
    assert_eq!(refusal(&|it| it.group_id = text("")), INVALID_GROUP_ID);
    assert_eq!(refusal(&|it| it.member_id = text("x")), UNKNOWN_MEMBER_ID);
    for ms in [-1, 999, 1_800_001] {
        let code = refusal(&|it| it.session_timeout_ms = ms);
        assert_eq!(code, INVALID_SESSION_TIMEOUT);
    }
    let inconsistent = [
        refusal(&|it| it.protocol_type = text("connect")),
        refusal(&|it| it.protocols[0].name = text("sticky")),
        refusal(&|it| it.protocols.clear()),
    ];
    assert_eq!(inconsistent, [INCONSISTENT_GROUP_PROTOCOL; 3]);
    let many = refusal(&|it| it.protocols = vec![protocol("range", Bytes::new()); 17]);
    assert_eq!(many, INVALID_REQUEST);
    let heavy = refusal(&|it| it.protocols[0].metadata = vec![0; 4 << 20].into());
    assert_eq!(heavy, GROUP_MAX_SIZE_REACHED);
    assert_eq!(first.heartbeat(), 0);
}

#[test]
fn large_joins_that_wait_hold_no_budget_that_others_need() {
    let broker = crate::support::Setup::new().shards(1).start();
    let wait = |number| {
        let member = || Member::new(&broker, &format!("g{number}")).at(3);
        let mut first = member().alone();
        let mut heavy = member().offering("range", vec![0; 3 << 20].into());
        heavy.begin_join();
        first.await_rebalance();
        (first, heavy)
    };
    for (mut first, mut heavy) in Vec::from_iter((0..5).map(wait)) {
        assert_eq!(first.join().members.len(), 2);
        assert_eq!(heavy.end_join().error_code, 0);
    }
}
