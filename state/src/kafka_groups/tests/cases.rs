//! Each rule, timeout and limit by itself.

use super::*;

#[test]
fn members_that_start_together_share_the_first_generation() {
    let (world, members) = World::stable(3);
    assert!(members.iter().all(|member| member.generation == 1));
    assert_eq!(members[0].members.len(), 3);
    let shares = world
        .syncs
        .values()
        .map(|it| it.clone().unwrap().assignment);
    assert!(shares.eq(members.iter().map(|member| share(&member.member, 1))));
}

#[test]
fn a_stream_of_newcomers_cannot_put_off_the_first_generation() {
    let mut world = World::new();
    let first = world.join_new();
    for _ in 0..20 {
        world.join_new();
        world.pass(50);
    }
    assert_eq!(world.joined(first).members.len(), 21);
}

#[test]
fn the_shared_protocol_with_most_votes_wins() {
    let mut world = World::new();
    let leader = world.join(joiner("", None, &["own", "range", "sticky"]));
    world.join(joiner("", None, &["sticky", "range"]));
    world.join(joiner("", None, &["other", "sticky", "range"]));
    let stranger = world.join(joiner("", None, &["own", "other"]));
    assert_eq!(world.joins[&stranger], Err(Refusal::InconsistentProtocol));
    world.pass(100);
    assert_eq!(&*world.joined(leader).protocol, "sticky");
}

#[test]
fn a_session_ends_exactly_at_its_timeout() {
    let (mut world, members) = World::stable(2);
    world.pass(SESSION_MS - 1);
    assert_eq!(world.beat(&members[1]), Ok(()));
    world.pass(1);
    assert_eq!(world.beat(&members[0]), Err(Refusal::UnknownMember));
    assert_eq!(world.beat(&members[1]), Err(Refusal::Rebalancing));
    let join = world.rejoin(&members[1]);
    assert_eq!(world.joined(join).leader, members[1].member);
}

#[test]
fn a_member_that_beats_but_never_rejoins_is_dropped_at_the_rebalance_timeout() {
    let (mut world, members) = World::stable(1);
    let newcomer = world.join_new();
    for _ in 0..REBALANCE_MS / 1000 {
        assert_eq!(world.beat(&members[0]), Err(Refusal::Rebalancing));
        assert!(world.waiting.contains(&newcomer));
        world.pass(1000);
    }
    assert_eq!(world.joined(newcomer).members.len(), 1);
}

#[test]
fn a_leader_that_beats_but_never_assigns_is_dropped_at_the_rebalance_timeout() {
    let mut world = World::new();
    let joins = [world.join_new(), world.join_new()];
    world.pass(100);
    let [leader, follower] = joins.map(|join| world.joined(join));
    let sync = world.sync(&follower);
    for _ in 0..REBALANCE_MS / 1000 {
        assert_eq!(world.beat(&leader), Ok(()));
        world.pass(1000);
    }
    assert_eq!(world.syncs[&sync], Err(Refusal::Rebalancing));
    assert_eq!(world.beat(&leader), Err(Refusal::UnknownMember));
}

#[test]
fn only_the_leader_or_new_metadata_makes_a_stable_group_rebalance() {
    let (mut world, members) = World::stable(2);
    let repeat = world.rejoin(&members[1]);
    assert_eq!(world.joined(repeat), members[1]);
    world.rejoin(&members[0]);
    assert_eq!(world.phase(), Phase::Joining);

    let (mut world, members) = World::stable(2);
    world.join(joiner(&members[1].member, None, &["sticky", "range"]));
    assert_eq!(world.phase(), Phase::Joining);
}

#[test]
fn an_absent_static_member_stays_in_the_generation_but_does_not_lead_it() {
    let mut world = World::new();
    let mut join = joiner("", Some("a"), &["range"]);
    join.member.session_timeout_ms = 10 * REBALANCE_MS;
    let join = world.join(join);
    world.pass(100);
    world.sync(&world.joined(join));
    let newcomer = world.join_new();
    world.pass(REBALANCE_MS);
    assert_eq!(world.joined(newcomer).members.len(), 2);
}

#[test]
fn a_restart_renews_every_session_and_keeps_the_generation() {
    let (mut world, members) = World::stable(2);
    world.pass(SESSION_MS - 1);
    world.restart();
    world.pass(SESSION_MS - 1);
    assert_eq!(world.beat(&members[0]), Ok(()));
    world.pass(1);
    assert_eq!(world.beat(&members[0]), Err(Refusal::Rebalancing));
}

#[test]
fn an_id_that_is_given_out_is_good_for_one_group_and_one_session() {
    let mut world = World::new();
    let take_id = |world: &mut World| {
        let mut join = joiner("", None, &["range"]);
        join.takes_id_first = true;
        let request = world.join(join);
        match world.joins[&request].clone() {
            Err(Refusal::MemberIdRequired { id }) => id,
            other => panic!("{other:?}"),
        }
    };
    let is_refused = |world: &mut World, id: &str| {
        let request = world.join(joiner(id, None, &["range"]));
        world.joins.get(&request) == Some(&Err(Refusal::UnknownMember))
    };
    let late = take_id(&mut world);
    world.pass(SESSION_MS);
    assert!(is_refused(&mut world, &late));
    let ids: Vec<_> = (0..=PENDING_IDS_MAX).map(|_| take_id(&mut world)).collect();
    assert!(is_refused(&mut world, &ids[0]));
    assert!(!is_refused(&mut world, &ids[1]));
    world.group = "another".into();
    assert!(is_refused(&mut world, &ids[2]));
}

#[test]
fn bytes_are_limited_for_a_group_and_a_lane_and_come_back_when_members_go() {
    let mut world = World::new();
    let mut heavy = joiner("", None, &[]);
    heavy.member.protocols = Arc::new([Protocol {
        name: "range".into(),
        metadata: vec![0; GROUP_BYTES_MAX - 1024].into(),
    }]);
    let mut refusal = |group: &str| {
        world.group = group.into();
        let request = world.join(heavy.clone());
        world.joins.remove(&request).map(Result::unwrap_err)
    };
    let (group_full, lane_full) = (Some(Refusal::GroupFull), Some(Refusal::CoordinatorFull));
    let refusals = ["a", "a", "b", "c", "d", "e"].map(&mut refusal);
    assert_eq!(refusals, [None, group_full, None, None, None, lane_full]);
    world.group = "a".into();
    world.hang_up(1);
    world.group = "e".into();
    let request = world.join(heavy);
    assert!(world.waiting.contains(&request));
}

#[test]
fn assignments_past_the_limit_are_refused_and_the_group_starts_over() {
    let mut world = World::new();
    let join = world.join_new();
    world.pass(100);
    let leader = world.joined(join);
    let huge = vec![(leader.member.clone(), vec![0; GROUP_BYTES_MAX].into())];
    let sync = world.sync_with(&leader, huge);
    assert_eq!(world.syncs[&sync], Err(Refusal::GroupFull));
    assert_eq!(world.phase(), Phase::Joining);
}

#[test]
fn live_groups_are_refused_past_their_limit_and_empty_ones_make_way() {
    let mut world = World::new();
    let mut join = |number: usize| {
        world.group = number.to_string().into();
        world.join_new()
    };
    let joins: Vec<_> = (0..=GROUPS_MAX).map(&mut join).collect();
    assert_eq!(world.waiting.len(), GROUPS_MAX);
    assert_eq!(
        world.joins[&joins[GROUPS_MAX]],
        Err(Refusal::CoordinatorFull)
    );

    let mut records = Records::default();
    for number in 0..=EMPTY_GROUPS_MAX {
        records.store(&number.to_string().into(), &Arc::default(), number as i64);
    }
    assert_eq!(records.iter().count(), EMPTY_GROUPS_MAX);
    assert!(records.get("0").is_none());
}

#[test]
fn a_full_group_refuses_newcomers_and_takes_its_own_members_back() {
    let (mut world, members) = World::stable(MEMBERS_MAX);
    let newcomer = world.join_new();
    assert_eq!(world.joins[&newcomer], Err(Refusal::GroupFull));
    let repeat = world.rejoin(&members[1]);
    assert_eq!(world.joined(repeat), members[1]);
}
