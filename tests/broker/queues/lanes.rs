//! POPs over many partitions and several lanes.

use super::waits::woken_by;
use super::*;
use crate::support::metric_sum;

/// `None` until the group has been counted.
fn reported(broker: &Broker, count: &str) -> Option<f64> {
    metric_sum(&broker.metrics(), &format!("millrace_queue_{count}"))
}

#[test]
fn a_worker_does_not_look_at_idle_partitions() {
    const PARTITIONS: u32 = 1000;
    let (broker, client) = start(PARTITIONS);
    assert_eq!(pop(&client, 1), []);
    let before = broker.metric("millrace_queue_visits_total");
    for number in 0..10 {
        let partition = number * 97;
        let publish = || send(&client, [Record::new("x").partition(partition)]);
        let got = woken_by(&broker, &waiting(5, LONG), publish).unwrap();
        assert_eq!((got.len(), got[0].record.partition), (1, partition));
        client.ack(&receipts(&got)).unwrap();
    }
    // The metrics are summed without a look at the drained queues.
    eventually("the acks", || {
        reported(&broker, "acked_total") == Some(10.0)
    });
    let visits = broker.metric("millrace_queue_visits_total") - before;
    assert!(visits < f64::from(PARTITIONS), "{visits} visits");
}

#[test]
fn a_pop_that_does_not_wait_finds_the_retries_of_partitions_that_were_idle() {
    let (broker, client) = start(8);
    send_numbers(&client, 0..8, 8);
    let held = gather(&client, 8, LONG);
    assert_eq!(pop(&client, 9), []);
    eventually("the leases", || reported(&broker, "leased") == Some(8.0));
    client.ack(&receipts(&held[..5])).unwrap();
    for message in &held[5..] {
        client
            .extend(message.receipt, Duration::from_millis(200))
            .unwrap();
    }
    let mut again = Vec::new();
    eventually("the retries", || {
        again.extend(pop(&client, 9));
        again.len() == 3
    });
    assert_eq!(numbers(&again), numbers(&held[5..]));
    eventually("the counts", || {
        ["acked_total", "leased"].map(|it| reported(&broker, it)) == [5.0, 3.0].map(Some)
    });
}

#[test]
fn lanes_that_are_asked_together_lease_exactly_what_the_pop_returns() {
    let (_broker, client) = start(4);
    assert_eq!(pop(&client, 1), []);
    let (mut sent, mut all) = (0, Vec::new());
    for (more, count) in [
        (8, 5),
        (0, 2),
        (4, 9),
        (40, 3),
        (0, 30),
        (1, 1),
        (0, 20),
        (0, 1),
    ] {
        send_numbers(&client, sent..sent + more, 4);
        sent += more;
        let got = pop(&client, count);
        let ready = sent as usize - all.len();
        assert!((ready.min(1)..=ready.min(count as usize)).contains(&got.len()));
        all.extend(got);
        assert_eq!(counts(&client).leased, all.len() as u64);
    }
    all.extend(gather(&client, sent as usize - all.len(), LONG));
    assert_eq!(numbers(&all), Vec::from_iter(0..sent));
    assert!(all.iter().all(|message| message.attempt == 1));
}

#[test]
fn lanes_that_are_asked_together_share_the_size_of_one_reply() {
    let (_broker, client) = start(2);
    assert_eq!(pop(&client, 1), []);
    // Each is larger than a lane's share, and the second fills a reply.
    let large = "x".repeat(3 << 20);
    for partition in [0, 1, 0, 1] {
        send(&client, [Record::new(&large).partition(partition)]);
    }
    let mut leased = 0;
    while leased < 4 {
        let got = pop(&client, 10).len() as u64;
        assert!((1..=2).contains(&got), "{got} messages");
        leased += got;
        assert_eq!(counts(&client).leased, leased);
    }
}

#[test]
fn a_worker_moves_to_the_shard_of_its_lane() {
    let (broker, client) = start(1);
    client
        .create_topic("u", TopicOptions::new().partitions(1))
        .unwrap();
    let producer = client.producer(ProducerConfig::default()).unwrap();
    for topic in ["t", "u"] {
        (0..40).for_each(|_| drop(producer.send(topic, Record::new("x")).unwrap()));
    }
    producer.flush().unwrap();
    let before = broker.metric("millrace_connections_moved_total");
    // The topics are on different shards, so it is on the wrong one for at least one of them.
    let mut worker = broker.client();
    for topic in ["t", "u"] {
        for _ in 0..40 {
            worker.send(POP, &format!("topic={topic} group=g invisible_ms=3600000"));
            assert!(!worker.receive().outcome().unwrap().is_empty());
        }
    }
    assert!(broker.metric("millrace_connections_moved_total") > before);
    assert_eq!(counts(&client).leased, 40);
}
