//! Long polls, and all that wakes them.

use super::*;

/// Runs `act` once a POP waits, and returns what that POP gets.
pub(super) fn woken_by(
    broker: &Broker,
    pop: &PopOptions,
    act: impl FnOnce(),
) -> Result<Vec<Message>, Error> {
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| connect(broker).pop("t", "g", pop));
        await_waiters(broker, 1);
        act();
        waiter.join().unwrap()
    })
}

#[test]
fn a_waiter_wakes_for_every_way_in_which_a_message_becomes_ready() {
    let (broker, client) = start(1);
    let mut ordered = waiting(10, LONG);
    ordered.ordered = true;
    let wake = |act: &dyn Fn()| woken_by(&broker, &ordered, act).unwrap().remove(0);
    let keyed = |text| Record::new(text).key("k");
    configure(&client, |group| group.attempts = Some(3));

    let first = wake(&|| send(&client, ["1", "2"].map(keyed)));
    let expired = wake(&|| _ = client.extend(first.receipt, BRIEF).unwrap());
    assert_eq!((value(&expired), expired.attempt), ("1", 2));
    let nacked = wake(&|| client.nack(&[expired.receipt]).unwrap());
    assert_eq!((value(&nacked), nacked.attempt), ("1", 3));
    let after_death = wake(&|| client.nack(&[nacked.receipt]).unwrap());
    assert_eq!(value(&after_death), "2");
    send(&client, [keyed("3")]);
    let after_ack = wake(&|| client.ack(&[after_death.receipt]).unwrap());
    assert_eq!(value(&after_ack), "3");
    let redriven = wake(&|| assert_eq!(client.redrive("g", None).unwrap(), 1));
    assert_eq!((value(&redriven), redriven.attempt), ("1", 1));

    for partitions in [2, 3] {
        let grown = wake(&|| {
            let more = TopicOptions::new().partitions(partitions);
            client.alter_topic("t", more).unwrap();
            send(&client, [Record::new("new").partition(partitions - 1)]);
        });
        assert_eq!(grown.record.partition, partitions - 1);
    }
}

#[test]
fn a_retry_comes_after_its_back_off_and_not_before() {
    let (_broker, client) = start(1);
    let pauses = [100, 300].map(Duration::from_millis);
    configure(&client, |group| group.backoff = Some(pauses.to_vec()));
    send_numbers(&client, 0..1, 1);
    let mut last = gather(&client, 1, BRIEF).remove(0);
    for pause_ms in [100, 300, 300] {
        let next = gather(&client, 1, BRIEF).remove(0);
        assert!(next.until_ms - 10 >= last.until_ms + pause_ms);
        assert_eq!(next.attempt, last.attempt + 1);
        last = next;
    }
}

#[test]
fn a_burst_reaches_as_many_waiters_as_it_has_messages() {
    let (broker, client) = start(3);
    let mut waiters = Vec::from_iter((0..40).map(|_| broker.client()));
    for waiter in &mut waiters {
        waiter.send(POP, "topic=t group=g wait_ms=300000 invisible_ms=3600000");
    }
    await_waiters(&broker, 40);
    send_numbers(&client, 0..25, 3);
    await_waiters(&broker, 15);
    eventually("the leases", || counts(&client).leased == 25);
    drop(waiters);
    await_waiters(&broker, 0);
    send_numbers(&client, 25..26, 3);
    assert_eq!(numbers(&pop(&client, 5)), [25]);
}

#[test]
fn a_wait_ends_with_its_time_its_group_its_topic_or_the_broker() {
    let (broker, client) = start(2);
    let mut brief = options(1, LONG);
    brief.wait = BRIEF;
    assert_eq!(client.pop("t", "g", &brief).unwrap(), []);
    let wake = |act: &dyn Fn()| woken_by(&broker, &waiting(1, LONG), act);
    assert_refused(
        wake(&|| client.delete_group("g").unwrap()),
        "group_not_found",
    );
    assert_refused(
        wake(&|| client.delete_topic("t").unwrap()),
        "topic_not_found",
    );

    client.create_topic("t", TopicOptions::new()).unwrap();
    let mut waiter = broker.client();
    waiter.send(POP, "topic=t group=g wait_ms=300000");
    await_waiters(&broker, 1);
    broker.stop();
    assert_eq!(waiter.receive().outcome().unwrap(), b"");
}

#[test]
fn waiters_are_capped_for_a_group_and_for_a_shard() {
    let setup = Setup::new().shards(1).set("broker.max_queue_waiters", 3);
    let (broker, client) = start_with(setup, TopicOptions::new());
    configure(&client, |group| group.max_waiters = Some(2));
    let mut waiters = Vec::new();
    for (group, count, limit) in [
        ("g", 2, "max_waiters"),
        ("h", 3, "broker.max_queue_waiters"),
    ] {
        while waiters.len() < count {
            let mut waiter = broker.client();
            waiter.send(POP, &format!("topic=t group={group} wait_ms=300000"));
            waiters.push(waiter);
        }
        await_waiters(&broker, count as u32);
        let error = client.pop("t", group, &waiting(1, LONG)).unwrap_err();
        assert_eq!(error.broker().unwrap().field("limit"), Some(limit));
    }
}

#[test]
fn a_waiter_gets_the_key_that_retention_frees() {
    let (broker, client) = start(1);
    let large = "1".repeat(5000);
    for text in [&large, "2"] {
        send(&client, [Record::new(text).key("k")]);
    }
    let mut ordered = waiting(9, LONG);
    ordered.ordered = true;
    assert_eq!(client.pop("t", "g", &ordered).unwrap().len(), 1);
    send(
        &client,
        [Record::new(&large).key("k"), Record::new("3").key("k")],
    );
    let small = TopicOptions::new().set("retention_bytes", "1000");
    let trim = || _ = client.alter_topic("t", small).unwrap();
    assert_eq!(woken_by(&broker, &ordered, trim).unwrap().len(), 1);
    assert!(counts(&client).expired > 0);
}
