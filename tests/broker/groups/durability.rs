//! Groups across restarts, and on a full store.

use super::*;
use crate::support::payload::class::*;
use crate::support::{eventually, noise};

#[test]
fn members_assignments_and_commits_outlast_a_kill_a_stop_and_other_core_counts() {
    let (mut broker, mut client) = start_on(patient().shards(3), 4);
    let mut groups = ["a", "b", "c", "d"].map(|group| {
        let [mut first, second] = ["x", "y"].map(|name| Member::join(&mut client, group, name));
        first.follow(&mut client);
        [first, second]
    });
    let restarts: [fn(Broker) -> Setup; 3] = [Broker::kill, Broker::stop, Broker::kill];
    for ((offset, shards), restart) in (1..).zip([3, 1, 4]).zip(restarts) {
        for member in groups.as_flattened() {
            member.commit(&mut client, &format!("P{}:{offset}", member.partitions[0]));
        }
        broker = restart(broker).shards(shards).start();
        client = broker.client();
        for member in groups.as_flattened_mut() {
            let synced = client.ok(SYNC_GROUP, &member.says("")).line;
            assert_eq!(*member, Member::parse(&member.group, &synced));
            assert_eq!(
                committed(&mut client, &member.group, member.partitions[0]),
                offset
            );
        }
    }
}

#[test]
fn a_member_that_does_not_return_after_a_restart_expires() {
    let (broker, mut client) = start(1);
    let member = Member::join(&mut client, "g", "m");
    let setup = broker.kill().set("broker.group_session_timeout", "200ms");
    let broker = setup.start();
    let mut client = broker.client();
    eventually("expiry", || {
        client.json(GROUP_STATUS, "group=g")["state"] == "Dead"
    });
    client
        .error(HEARTBEAT, &member.says(""))
        .assert_is(FENCING, "member_not_found");
}

#[test]
fn a_full_store_still_takes_joins_commits_resets_and_deletes() {
    let setup = patient().shards(1).set("store.max_size", "32MiB");
    let (broker, mut client) = start_on(setup, 1);
    let batch = Batch::of("t", 0, [noise(1, 64 << 10)]);
    let refused = (0..1024).find_map(|_| client.try_publish(&batch).err());
    assert_eq!(refused.unwrap().code, "storage_full");

    let member = Member::join(&mut client, "g", "m");
    for offset in 1..=50 {
        member.commit(&mut client, &format!("P0:{offset}"));
    }
    let broker = broker.kill().start();
    let mut client = broker.client();
    assert_eq!(committed(&mut client, "g", 0), 50);
    client.ok(LEAVE_GROUP, &member.says(""));
    client.json(RESET_GROUP, "group=g topic=t to=earliest");
    client.ok(DELETE_GROUP, "group=g");
}
