//! Groups that start at the latest record, or at a time.

use millrace_client::{QueueStart, Start};

use super::*;

fn starting(start: QueueStart, mut options: PopOptions) -> PopOptions {
    options.start = start;
    options
}

#[test]
fn a_group_that_starts_at_the_latest_gets_all_that_follows_its_first_pop_even_after_a_crash() {
    let (broker, client) = start(4);
    send_numbers(&client, 0..20, 4);
    let latest = starting(QueueStart::Latest, options(100, LONG));
    assert_eq!(client.pop("t", "g", &latest).unwrap(), []);
    assert_eq!(counts(&client).skipped, 20);
    let broker = broker.kill().start();

    let client = connect(&broker);
    send_numbers(&client, 20..28, 4);
    let mut got = client.pop("t", "g", &latest).unwrap();
    got.extend(gather(&client, 8 - got.len(), LONG));
    assert_eq!(numbers(&got), Vec::from_iter(20..28));
    assert_eq!(counts(&client).ready, 0);
}

#[test]
fn what_is_published_while_the_first_pop_waits_is_delivered() {
    let (broker, client) = start(4);
    send_numbers(&client, 0..8, 4);
    // Settings that come first do not decide the start.
    configure(&client, |options| options.attempts = Some(2));
    let latest = starting(QueueStart::Latest, waiting(1, LONG));
    let mut got = std::thread::scope(|scope| {
        let first = scope.spawn(|| connect(&broker).pop("t", "g", &latest).unwrap());
        await_waiters(&broker, 1);
        send_numbers(&client, 8..12, 4);
        first.join().unwrap()
    });
    got.extend(gather(&client, 3, LONG));
    assert_eq!(numbers(&got), [8, 9, 10, 11]);
}

#[test]
fn a_group_starts_at_a_time_in_each_partition() {
    let (_broker, client) = start(2);
    let now_ms = std::time::UNIX_EPOCH.elapsed().unwrap().as_millis() as i64;
    let records = [
        ("1", 0, -900),
        ("2", 0, -500),
        ("3", 0, -100),
        ("4", 1, -700),
    ];
    let at = |(text, partition, ms)| {
        Record::new(text)
            .partition(partition)
            .timestamp(now_ms + ms)
    };
    send(&client, records.map(at));
    let since = starting(QueueStart::Time(now_ms - 500), options(100, LONG));
    assert_eq!(numbers(&client.pop("t", "g", &since).unwrap()), [2, 3]);
    send_numbers(&client, 5..6, 2);
    assert_eq!(values(&gather(&client, 1, LONG)), ["5"]);
}

#[test]
fn a_start_changes_neither_a_group_that_has_had_a_pop_nor_a_reset() {
    let (_broker, client) = start(1);
    send_numbers(&client, 0..3, 1);
    configure(&client, |_| {});
    client.reset_group("g", "t", None, Start::Earliest).unwrap();
    let latest = starting(QueueStart::Latest, options(1, LONG));
    for expected in ["0", "1"] {
        assert_eq!(values(&client.pop("t", "g", &latest).unwrap()), [expected]);
    }
}
