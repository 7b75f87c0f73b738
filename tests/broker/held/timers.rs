//! Timers on one node.

use std::collections::BTreeSet;
use std::time::{Duration, UNIX_EPOCH};

use millrace_client::{FindOptions, ProducerConfig, Record, TimerHandle, TopicOptions};
use millrace_model::batch::BatchBuilder;
use millrace_model::timer::DELAY_HEADER;
use millrace_wire::v2::extension::{PublishRecords, decode_publish_reply};
use millrace_wire::v2::{Acks, Command, Producer};

use super::*;
use crate::support::{Batch, assert_mentions, eventually, files_under, noise, wait_for};

fn pending(broker: &Broker) -> usize {
    broker.metric("millrace_timers_pending") as usize
}

#[test]
fn timers_fire_in_the_order_of_their_times_and_never_early() {
    let (broker, client) = start(Setup::new(), one_partition());
    let delays = Vec::from_iter((0..400).map(|n| n * 37 % 400 * 2));
    let sent_ms = now_ms();
    let timer = |(n, delay): (usize, &u64)| (n.to_string(), Duration::from_millis(*delay));
    let handles = schedule(&client, delays.iter().enumerate().map(timer));
    let mut fired = Vec::new();
    for (record, received_ms) in receive(&client, delays.len()) {
        let n: usize = value(&record).parse().unwrap();
        assert!(handles[n].due_ms > sent_ms + delays[n] as i64, "{n}");
        assert!(received_ms >= handles[n].due_ms, "{n} came early");
        assert_eq!(record.key, record.value);
        fired.push((handles[n].due_ms, handles[n].id));
    }
    assert!(fired.is_sorted_by(|one, next| one < next));
    assert_eq!((stored_count(&client), pending(&broker)), (400, 0));
    assert_eq!(broker.metric("millrace_timers_fired_total"), 400.0);
}

#[test]
fn the_command_line_delays_and_recalls_and_says_whether_it_won() {
    let (broker, client) = start(Setup::new(), one_partition());
    let later = ["produce", "t", "--delay", "365d", "--json"];
    let receipts = json_lines(&broker.cli(&later, b"a\nb\n").success());
    let handle = receipts[0]["handle"].as_str().unwrap();
    assert!(receipts[0]["deliver_at"].as_i64().unwrap() > now_ms() + 364 * 86_400_000);
    assert_eq!(broker.metric("millrace_topic_scheduled"), 2.0);
    for _ in 0..2 {
        assert_eq!(broker.cli(&["recall", handle], b"").success(), "recalled\n");
        assert_eq!((pending(&broker), stored_count(&client)), (1, 0));
    }

    let past = ["produce", "t", "--deliver-at", "2001-01-01T00:00:00Z"];
    let fired = broker.cli(&past, b"now\n").success();
    assert_eq!(value(&receive(&client, 1)[0].0), "now");
    let lost = broker.cli(&["recall", fired.trim(), "--json"], b"");
    assert_mentions(lost.failure(), &["delivered already"]);
    assert_mentions(
        str::from_utf8(&lost.stdout).unwrap(),
        &["\"recalled\":false"],
    );

    let level = broker.cli(&["produce", "t", "--delay-level", "99"], b"c\n");
    let left_ms = level
        .success()
        .trim()
        .parse::<TimerHandle>()
        .unwrap()
        .due_ms
        - now_ms();
    assert!((7_000_000..=7_200_001).contains(&left_ms), "{left_ms}");
    let too_long = broker.cli(&["produce", "t", "--delay", "367d"], b"d\n");
    assert_mentions(too_long.failure(), &["invalid_delay", "366 days"]);
    let altered = broker.cli(&["recall", &handle.replace(":t:", ":u:")], b"");
    assert_mentions(altered.failure(), &["invalid_handle"]);
    assert_eq!(pending(&broker), 2);
}

#[test]
fn a_handle_of_no_timer_recalls_nothing() {
    let (broker, client) = start(Setup::new(), TopicOptions::new().partitions(2));
    let real = schedule(&client, [("a".into(), YEAR)]).remove(0);
    let forgeries: [fn(&mut TimerHandle); 5] = [
        |handle| handle.id += 1,
        |handle| handle.id -= 1,
        |handle| handle.due_ms += 1,
        |handle| (handle.due_ms, handle.id) = (i64::MAX, u64::MAX),
        |handle| handle.partition ^= 1,
    ];
    for forge in forgeries {
        let mut forged = real.clone();
        forge(&mut forged);
        assert_eq!(
            client.recall(&forged).unwrap_err().code(),
            Some("timer_not_found")
        );
    }
    assert_eq!(pending(&broker), 1);
    client.truncate_topic("t").unwrap();
    assert_eq!(
        client.recall(&real).unwrap_err().code(),
        Some("timer_not_found")
    );
    assert_eq!(pending(&broker), 0);
}

#[test]
fn a_recall_in_a_crowded_millisecond_wins_or_loses_for_good() {
    let (broker, client) = start(Setup::new(), one_partition());
    let producer = client.producer(ProducerConfig::default()).unwrap();
    let due = UNIX_EPOCH + Duration::from_millis(now_ms() as u64 + 600);
    let send = |n: usize| producer.send("t", Record::new(&n.to_string()).deliver_at(due));
    let deliveries = Vec::from_iter((0..3000).map(|n| send(n).unwrap()));
    let handles = Vec::from_iter(deliveries.into_iter().map(|one| one.wait().unwrap().timer));
    let mut expected = BTreeSet::from_iter((0..3000).map(|n| n.to_string()));
    let mut recalled = Vec::new();
    for n in (0..3000).map(|n| n * 7 % 3000) {
        if !client.recall(handles[n].as_ref().unwrap()).unwrap() {
            break;
        }
        expected.remove(&n.to_string());
        recalled.push(n);
    }
    eventually("all to have fired", || pending(&broker) == 0);
    assert_eq!(stored(&client), Vec::from_iter(expected));
    for n in recalled.into_iter().take(20) {
        assert!(client.recall(handles[n].as_ref().unwrap()).unwrap());
    }
}

#[test]
fn a_repeat_of_a_recall_that_is_forgotten_is_not_told_that_the_timer_fired() {
    let (mut broker, client) = start(Setup::new().shards(1), one_partition());
    let soon = |value: &str, delay_ms| {
        let timer = (value.to_owned(), Duration::from_millis(delay_ms));
        schedule(&client, [timer]).remove(0)
    };
    let won = wait_for("a recall to win", || {
        Some(soon("won", 500)).filter(|handle| client.recall(handle).unwrap())
    });
    let far = schedule(&client, (0..4096).map(|n| (n.to_string(), YEAR)));
    let recall = |handles: &[TimerHandle]| handles.iter().all(|it| client.recall(it).unwrap());
    std::thread::scope(|scope| {
        for handles in far.chunks(256) {
            scope.spawn(|| assert!(recall(handles)));
        }
    });
    let lost = soon("lost", 500);
    eventually("the last to fire", || pending(&broker) == 0);
    for _ in 0..2 {
        // The log knows of the recall until its index has dropped what has passed.
        match client.recall(&won) {
            Ok(is_recalled) => assert!(is_recalled),
            Err(unknown) => assert_eq!(unknown.code(), Some("timer_not_found")),
        }
        assert!(!client.recall(&lost).unwrap() && client.recall(&far[0]).unwrap());
        broker = broker.stop().start();
    }
}

#[test]
fn each_timer_fires_once_through_kills_and_on_fewer_and_more_shards() {
    let (mut broker, client) = start(Setup::new().shards(2), TopicOptions::new().partitions(4));
    let far = schedule(&client, (0..8).map(|n| (format!("far{n}"), YEAR)));
    assert!(client.recall(&far[0]).unwrap());
    let mut expected = BTreeSet::new();
    for (round, cores) in [(0, 1), (1, 3), (2, 2)] {
        let timer = |n: u64| (format!("{round}-{n}"), Duration::from_millis(n % 700));
        let (timers, before) = (Vec::from_iter((0..1500).map(timer)), stored_count(&client));
        let handles = schedule(&client, timers.clone());
        expected.extend(timers.iter().map(|(value, _)| value.clone()));
        if client.recall(&handles[699]).unwrap() {
            expected.remove(&timers[699].0);
        }
        eventually("some to fire", || stored_count(&client) > before);
        broker = broker.kill().shards(cores).start();
    }
    eventually("the overdue to fire", || pending(&broker) == 7);
    assert_eq!(stored(&client), Vec::from_iter(expected));
    assert!(client.recall(&far[0]).unwrap() && client.recall(&far[1]).unwrap());
    assert_eq!(pending(&broker), 6);
    broker.stop().offline(&["log", "check"]).success();
}

#[test]
fn held_records_outlive_retention_and_cleaning_and_go_with_their_topic() {
    let options = one_partition().set("retention", "100ms");
    let (broker, client) = start(Setup::new().shards(1), options);
    let big = "x".repeat(200_000);
    let far = schedule(&client, (0..30).map(|n| (format!("{n}{big}"), YEAR)));
    let mut wire = broker.client();
    let mut fill = |seed| wire.publish(&Batch::of("t", 0, [noise(seed, 300_000)]));
    (0..5).for_each(|seed| _ = fill(seed));
    let config = millrace_client::HalfConfig::new("g");
    let half = client
        .prepare_half("t", Record::new("half"), &config)
        .unwrap();
    let small = schedule(&client, [("small".into(), YEAR)]).remove(0);
    (0..15).for_each(|seed| _ = fill(seed));
    eventually("the records around them to be cleaned away", || {
        broker.metric("millrace_cleaner_rewritten_bytes_total") > 0.0
            && broker.metric("millrace_cleaner_freed_bytes_total") > 4e6
    });
    let broker = broker.kill().start();
    assert!(client.recall(&far[0]).unwrap() && client.recall(&far[29]).unwrap());
    assert!(client.recall(&small).unwrap());
    assert_eq!(pending(&broker), 28);
    client
        .alter_topic("t", TopicOptions::new().set("retention", "forever"))
        .unwrap();
    let offset = client.commit_half(&half).unwrap();
    assert_eq!(
        value(&client.browse("t", 0, offset, 1).unwrap().records[0]),
        "half"
    );

    let segments = || broker.metric("millrace_segments");
    assert!(segments() > 5.0);
    client.delete_topic("t").unwrap();
    eventually("the timers' space to be freed", || segments() <= 3.0);
}

#[test]
fn a_repeated_batch_names_the_same_timers_and_a_bad_one_stores_none() {
    let (broker, _client) = start(Setup::new(), one_partition());
    let send = |broker: &Broker, sequence, delays: &[Option<&str>]| {
        let mut batch = BatchBuilder::new();
        for delay in delays {
            let header = delay.map(|delay| (DELAY_HEADER.as_bytes(), Some(delay.as_bytes())));
            batch.push(1, None, Some(b"v"), header.as_slice());
        }
        let request = PublishRecords {
            topic: "t",
            partition: 0,
            acks: Acks::All,
            idempotent: true,
            producer: Producer {
                id: "p",
                epoch: 0,
                sequence,
            },
            batch: &batch.finish(),
        };
        let mut payload = Vec::new();
        request.encode(&mut payload);
        let reply = broker.client().call(Command::SCHEDULE_RECORDS.0, payload);
        reply.map(|reply| decode_publish_reply(&reply).unwrap())
    };
    let day = Some("86400000");
    let last_id = send(&broker, 1, &[day, Some("90000000")]).unwrap();
    for bad in [None, Some("soon"), Some("31622400001")] {
        assert_eq!(
            send(&broker, 3, &[day, bad]).unwrap_err().code,
            "invalid_delay"
        );
    }
    let broker = broker.kill().start();
    assert_eq!(send(&broker, 1, &[day, Some("90000000")]).unwrap(), last_id);
    assert_eq!(pending(&broker), 2);
}

#[test]
fn a_repair_gives_up_a_damaged_timer_and_keeps_the_others() {
    let (broker, client) = start(Setup::new(), one_partition());
    let timer = |(value, days): (&str, u32)| (value.to_owned(), YEAR / 365 * days);
    let handles = schedule(
        &client,
        [("before", 1), ("damaged", 2), ("after", 3)].map(timer),
    );
    let setup = broker.stop();
    for path in files_under(&setup.data_dir()) {
        let mut bytes = std::fs::read(&path).unwrap();
        if let Some(at) = bytes.windows(7).position(|window| window == b"damaged") {
            bytes[at] ^= 1;
            std::fs::write(path, bytes).unwrap();
        }
    }
    let report = setup.offline(&["log", "repair"]).success();
    assert_mentions(&report, &["lost: timers"]);
    let _broker = setup.start();
    let recalls = handles.iter().map(|handle| client.recall(handle).ok());
    assert_eq!(Vec::from_iter(recalls), [Some(true), None, Some(true)]);
}

#[test]
fn a_timer_that_is_due_while_the_store_is_full_fires_once_space_is_freed() {
    let setup = Setup::new().shards(1).set("store.max_size", "32MiB");
    let (broker, client) = start(setup, one_partition());
    let mut wire = broker.client();
    wire.create("big", 1);
    // Some come due after the store has filled, however long that takes.
    let timer = |n: u64| (n.to_string(), Duration::from_millis(200 * n));
    let handles = schedule(&client, (0..1000).map(timer));
    let big = Batch::of("big", 0, [noise(0, 64 << 10)]);
    let mut waiting = 0;
    eventually("a timer to wait for space", || {
        let refused = std::iter::repeat_with(|| wire.try_publish(&big)).find_map(Result::err);
        assert_eq!(refused.unwrap().code, "storage_full");
        let asked_ms = now_ms();
        waiting = stored_count(&client);
        handles[waiting].due_ms + 300 < asked_ms
    });

    client.delete_topic("big").unwrap();
    let fired = receive(&client, waiting + 1);
    let values = Vec::from_iter(fired.iter().map(|(record, _)| value(record)));
    assert_eq!(
        values,
        Vec::from_iter((0..fired.len()).map(|n| n.to_string()))
    );
}

#[test]
fn a_search_pages_through_every_timer_however_many_there_are() {
    let (_broker, client) = start(Setup::new(), one_partition());
    let producer = client.producer(ProducerConfig::default()).unwrap();
    // Pairs share an entry, so that a page can end inside one.
    let send = |n: u64| {
        let key = match n {
            ..1200 => "many",
            19_999 => "last",
            _ => "other",
        };
        let delay = YEAR + Duration::from_millis(n / 2);
        producer
            .send("t", Record::new("v").key(key).delay(delay))
            .unwrap()
    };
    let deliveries = Vec::from_iter((0..20_000).map(send)).into_iter();
    let handles = Vec::from_iter(deliveries.map(|one| one.wait().unwrap().timer.unwrap()));
    let search = |key: &str, cursor: Option<&str>| {
        let (mut options, mut found, mut pages) = (FindOptions::default(), Vec::new(), 0);
        (options.records_max, options.cursor) = (Some(255), cursor.map(Into::into));
        while pages == 0 || options.cursor.is_some() {
            let page = client.find("t", key.as_bytes(), &options).unwrap();
            let held = page.matches.into_iter().map(|one| one.held.unwrap());
            found.extend(held.map(|held| held.handle.parse::<TimerHandle>().unwrap()));
            (options.cursor, pages) = (page.cursor, pages + 1);
        }
        (found, pages)
    };
    let mut many = handles[..1200].to_vec();
    for at in [511, 255] {
        assert!(client.recall(&many.remove(at)).unwrap());
    }
    assert_eq!(search("many", None).0, many);
    assert_eq!(search("last", None), (handles[19_999..].to_vec(), 2));
    let beyond = format!("0t{}.{}", i64::MAX, u64::MAX);
    assert_eq!(search("last", Some(&beyond)), (Vec::new(), 1));
}
