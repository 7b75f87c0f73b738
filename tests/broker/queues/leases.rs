//! Leases, receipts, order and filters.

use millrace_client::{Codec, Filter, WorkerConfig};

use super::*;
use crate::support::command::CONSUME;
use crate::support::noise;

#[test]
fn more_workers_than_partitions_get_each_message_once_and_the_stream_keeps_them_all() {
    let (broker, client) = start(2);
    send_numbers(&client, 0..3000, 2);
    let work = || {
        let (client, mut own) = (connect(&broker), Vec::new());
        loop {
            let messages = pop(&client, 37);
            if messages.is_empty() {
                return own;
            }
            client.ack(&receipts(&messages)).unwrap();
            own.extend(messages);
        }
    };
    let all = std::thread::scope(|scope| {
        let workers = Vec::from_iter((0..5).map(|_| scope.spawn(work)));
        Vec::from_iter(workers.into_iter().flat_map(|it| it.join().unwrap()))
    });
    assert_eq!(numbers(&all), Vec::from_iter(0..3000));
    assert!(all.iter().all(|message| message.attempt == 1));
    assert_eq!((counts(&client).acked, counts(&client).ready), (3000, 0));
    assert_eq!(broker.client().read_all("t", 0).len(), 1500);
    let other = client.pop("t", "other", &options(1000, LONG)).unwrap();
    assert_eq!(other.len(), 1000);
}

#[test]
fn an_ack_after_an_extension_is_final_and_the_old_receipt_is_refused() {
    let (broker, client) = start(1);
    send_numbers(&client, 0..10, 1);
    let mut held = receipts(&pop(&client, 10));
    let old = held[4];
    held[4] = client.extend(old, LONG).unwrap();
    assert_refused(client.ack(&[old]), "stale_receipt");
    assert_refused(client.extend(old, LONG), "stale_receipt");
    assert_eq!(counts(&client).leased, 10);
    client.ack(&held[4..5]).unwrap();

    let _broker = broker.kill().start();
    client.ack(&held[4..5]).unwrap();
    assert_refused(client.ack(&[old]), "stale_receipt");
    assert_eq!(pop(&client, 10), [], "leases outlast a crash");
    let shortened = client.extend_each(&held, BRIEF).unwrap();
    let refused = shortened.iter().map(Result::is_err);
    assert!(refused.eq((0..10).map(|at| at == 4)), "{shortened:?}");
    let again = gather(&client, 9, LONG);
    assert_eq!(numbers(&again), [0, 1, 2, 3, 5, 6, 7, 8, 9]);
    assert!(again.iter().all(|message| message.attempt == 2));

    client.ack(&receipts(&again)).unwrap();
    assert_refused(client.ack(&held[..1]), "stale_receipt");
    assert_eq!(counts(&client).acked, 10);
}

#[test]
fn acks_and_attempts_outlast_a_checkpoint() {
    let (broker, client) = start(2);
    send_numbers(&client, 0..20, 2);
    let messages = pop(&client, 20);
    let (done, failed): (Vec<_>, Vec<_>) = (messages.into_iter()).partition(|it| value(it) < "3");
    client.ack(&receipts(&done)).unwrap();
    client.nack(&receipts(&failed)).unwrap();
    let _broker = broker.stop().shards(3).start();
    let again = pop(&client, 20);
    assert_eq!(numbers(&again), numbers(&failed));
    assert!(again.iter().all(|message| message.attempt == 2));
    client.ack(&receipts(&done)).unwrap();
}

#[test]
fn one_keys_unacknowledged_message_holds_back_only_that_key() {
    let (broker, client) = start(1);
    let texts = ["a1", "a2", "b1", "a3", "b2", "c1"];
    send(&client, texts.map(|text| Record::new(text).key(&text[..1])));
    send(&client, ["x", "y"].map(Record::new));
    let mut ordered = options(10, LONG);
    ordered.ordered = true;
    let take = || client.pop("t", "g", &ordered).unwrap();
    let first = take();
    assert_eq!(values(&first), ["a1", "b1", "c1", "x", "y"]);
    assert_eq!((take().len(), counts(&client).held_back), (0, 3));
    assert_refused(client.pop("t", "g", &options(1, LONG)), "order_conflict");

    client.ack(&[first[1].receipt]).unwrap();
    client.nack(&[first[0].receipt]).unwrap();
    let _broker = broker.kill().start();
    let mut second = take();
    second.sort_by_key(|message| message.record.offset);
    assert_eq!(values(&second), ["a1", "b2"]);
    client.ack(&receipts(&second)).unwrap();
    assert_eq!(values(&take()), ["a2"]);
}

#[test]
fn a_group_has_one_filter_until_an_operator_changes_it() {
    let (_broker, client) = start(1);
    send(&client, (0..9000).map(|_| Record::new("other").tag("C")));
    send(
        &client,
        ["A", "B", "C"].map(|tag| Record::new(tag).tag(tag)),
    );
    let take = |filter| {
        let mut options = options(10, LONG);
        options.filter = filter;
        client.pop("t", "g", &options)
    };
    assert_refused(take(Filter::sql("a >")), "invalid_filter");
    assert_refused(client.describe_group("g"), "group_not_found");
    assert_eq!(value(&take(Filter::tags("A||B")).unwrap()[0]), "A");
    take(Filter::tags("B || A")).unwrap();
    for other in [Filter::tags("A"), Filter::default(), Filter::sql("a = 1")] {
        assert_refused(take(other), "filter_conflict");
    }
    assert_eq!(counts(&client).skipped, 9001);

    configure(&client, |group| group.filter = Some(Filter::sql("n > 9")));
    send(&client, ["9", "10"].map(|n| Record::new(n).header("n", n)));
    assert_eq!(values(&take(Filter::sql("n > 9")).unwrap()), ["10"]);
}

#[test]
fn compressed_and_large_records_come_whole_from_the_disk() {
    let topic = TopicOptions::new().partitions(1).set("compression", "zstd");
    let (broker, client) = start_with(Setup::new(), topic);
    let mut sent = Vec::from_iter((0..300).map(|number| vec![number as u8; 500]));
    sent.extend((0..3).map(|seed| noise(seed, 3 << 20)));
    send(&client, sent.iter().map(Record::new));
    let broker = broker.stop().start();
    let mut config = client.as_async().config().clone();
    (config.servers, config.compression) = (vec![broker.address().to_string()], Codec::Lz4);
    let client = Client::connect(config).unwrap();
    let mut got = pop(&client, 7);
    got.extend(gather(&client, 296, LONG));
    let same = |(got, sent): (&Message, &Vec<u8>)| got.record.value.as_deref() == Some(sent);
    assert!(got.iter().zip(&sent).all(same));
}

#[test]
fn what_retention_deletes_is_counted_as_expired() {
    let (_broker, client) = start(1);
    send_numbers(&client, 0..10, 1);
    let held = receipts(&pop(&client, 4));
    client.ack(&held[..1]).unwrap();
    let brief = TopicOptions::new().set("retention", "1ms");
    client.alter_topic("t", brief).unwrap();
    eventually("retention", || counts(&client).expired == 9);
    assert_refused(client.ack(&held[1..2]), "stale_receipt");
    assert_eq!((pop(&client, 10).len(), counts(&client).acked), (0, 1));
}

#[test]
fn receipts_die_with_their_partition_and_with_their_group() {
    let (_broker, client) = start(1);
    for delete in [Client::truncate_topic, |it: &Client, _: &str| {
        it.delete_group("g")
    }] {
        send_numbers(&client, 0..1, 1);
        let old = receipts(&pop(&client, 1));
        delete(&client, "t").unwrap();
        send_numbers(&client, 0..1, 1);
        let new = pop(&client, 1);
        assert_eq!((new[0].record.offset, new[0].attempt), (0, 1));
        assert_refused(client.ack(&old), "stale_receipt");
        client.ack(&receipts(&new)).unwrap();
    }
    client.delete_topic("t").unwrap();
    assert_eq!(client.list_groups().unwrap(), [""; 0]);
}

#[test]
fn bad_requests_get_typed_errors_and_change_nothing() {
    let (broker, client) = start(1);
    send_numbers(&client, 0..2, 1);
    let mut raw = broker.client();
    for (fields, code) in [
        ("topic=t", "missing_group"),
        ("topic=absent group=g", "topic_not_found"),
        ("topic=t group=g count=0", "invalid_count"),
        ("topic=t group=g count=1001", "invalid_count"),
        ("topic=t group=g invisible_ms=9", "invalid_invisible_ms"),
        (
            "topic=t group=g invisible_ms=43200001",
            "invalid_invisible_ms",
        ),
        ("topic=t group=g wait_ms=-1", "invalid_wait_ms"),
        ("topic=t group=g ordered=maybe", "invalid_ordered"),
        ("topic=t group=g tags=A||", "invalid_filter"),
    ] {
        assert_eq!(raw.error(POP, fields).code, code, "{fields}");
    }
    assert_eq!(raw.error(ACK, "receipts=short").code, "invalid_receipt");
    assert_eq!(
        raw.error(0x4304, "topic=t group=g atempts=1").code,
        "invalid_group_setting"
    );
    assert_eq!(client.list_groups().unwrap(), [""; 0]);

    let text = pop(&client, 1)[0].receipt.to_string();
    for at in 0..text.len() {
        let mut edited = text.clone();
        edited.replace_range(at..=at, if &text[at..=at] == "B" { "C" } else { "B" });
        assert_refused(edited.parse::<QueueReceipt>(), "invalid_receipt");
    }
    let real: millrace_model::receipt::Receipt = text.parse().unwrap();
    let mut bytes = Vec::new();
    real.encode(&mut bytes);
    for at in 0..bytes.len() {
        let mut edited = bytes.clone();
        edited[at] ^= 0x80;
        let forged = millrace_model::receipt::Receipt::decode_all(&edited).unwrap()[0];
        let error = client
            .ack(&[forged.to_string().parse().unwrap()])
            .unwrap_err();
        assert!(error.code().unwrap().ends_with("_receipt"), "{error}");
    }
    assert_eq!((counts(&client).leased, counts(&client).acked), (1, 0));

    let closed = TopicOptions::new().set("auth_policy", "deny_read");
    client.alter_topic("t", closed).unwrap();
    let consume = "topic=t partition=0 offset=0 group=c member=m";
    assert_eq!(
        raw.error(POP, "topic=t group=g").code,
        raw.error(CONSUME, consume).code
    );
}

#[test]
fn leases_are_capped_for_a_group_and_for_a_shard() {
    let setup = Setup::new().set("broker.max_queue_leases", 8);
    let (_broker, client) = start_with(setup, TopicOptions::new().partitions(1));
    send_numbers(&client, 0..20, 1);
    configure(&client, |group| group.max_leases = Some(5));
    let limit = |group| {
        let error = client.pop("t", group, &waiting(1, LONG)).unwrap_err();
        error.broker().unwrap().field("limit").unwrap().to_owned()
    };
    let held = pop(&client, 20);
    assert_eq!((held.len(), &*limit("g")), (5, "max_leases"));
    assert_eq!(client.pop("t", "h", &options(20, LONG)).unwrap().len(), 3);
    assert_eq!(limit("h"), "broker.max_queue_leases");
    client.ack(&receipts(&held[..2])).unwrap();
    assert_eq!(numbers(&pop(&client, 20)), [5, 6]);
}

#[test]
fn a_worker_renews_its_jobs_until_they_are_settled_or_dropped() {
    let (broker, client) = start(1);
    send_numbers(&client, 0..3, 1);
    let mut config = WorkerConfig::default();
    config.pop = waiting(3, Duration::from_secs(6));
    let worker = client.worker("t", "g", config).unwrap();
    let mut jobs = worker.receive().unwrap();
    let dropped = jobs.pop().unwrap().offset;

    // The dropped job's lease began with the others', so theirs have been renewed once it is back.
    let again = gather(&connect(&broker), 1, LONG);
    assert_eq!((again[0].record.offset, again[0].attempt), (dropped, 2));
    assert_eq!(pop(&client, 3), []);
    assert!(jobs.iter().all(|job| job.attempt() == 1 && !job.is_lost()));
    worker.nack(jobs.split_off(1)).unwrap();
    worker.ack(jobs).unwrap();
    assert_eq!(numbers(&pop(&client, 3)), [1]);
}
