//! Writes that take many steps: they are stored whole and in order.

use millrace_client::blocking::Client;
use millrace_client::{Config, FindOptions};
use millrace_model::batch::BatchBuilder;
use millrace_model::compression::Codec;
use millrace_model::timer::DELAY_HEADER;

use crate::support::kafka::{self, batch};
use crate::support::{Batch, Record, Setup, eventually};

#[test]
fn wide_produces_at_once_are_each_answered_for_every_partition_in_order() {
    let broker = Setup::new().start();
    broker.kafka().create("t", 4, &[]);
    let mut clients = Vec::from_iter((0..4).map(|_| broker.kafka()));
    let mut sent = Vec::new();
    for (partition, client) in (0..).zip(&mut clients) {
        let mut request = kafka::produce("t", partition, &batch(&["v"]));
        let one = request.topic_data[0].partition_data.remove(0);
        request.topic_data[0].partition_data = (0..5000)
            .flat_map(|_| [one.clone(), one.clone().with_index(9)])
            .collect();
        let small = kafka::produce("t", partition, &batch(&["last"]));
        sent.push((client.send(9, &request), client.send(9, &small)));
    }
    for (client, (wide, small)) in clients.iter_mut().zip(sent) {
        let answers = client.receive(wide).responses.remove(0).partition_responses;
        let found = answers
            .chunks(2)
            .map(|pair| (pair[0].base_offset, pair[1].error_code));
        assert!(found.eq((0..5000).map(|offset| (offset, 3))));
        assert_eq!(
            client.receive(small).responses[0].partition_responses[0].base_offset,
            5000
        );
    }
}

#[test]
fn a_publish_with_a_producer_for_each_record_is_stored_whole_or_not_at_all() {
    let broker = Setup::new().start();
    let (mut client, mut other) = (broker.client(), broker.client());
    client.create("t", 1);
    let of = |name: String, sequence| Batch::of("t", 0, [&name]).idempotent(&name, 1, sequence);
    let mut wide = of("p0".into(), 1);
    wide.records
        .extend((1..3000).flat_map(|n| of(format!("p{n}"), 1).records));

    let mut with_gap = wide.clone();
    with_gap.records.extend(of("p0".into(), 7).records);
    client.try_publish(&with_gap).unwrap_err();
    assert_eq!(client.offsets("t", 0), 0..0);

    client.send_batch(&wide);
    client.send_batch(&Batch::of("t", 0, ["after"]));
    (0..20).for_each(|_| _ = other.publish(&Batch::of("t", 0, ["other"]).acks("all")));
    (0..2).for_each(|_| _ = client.receive().outcome().unwrap());
    client.publish(&Batch::of("t", 0, ["end"]).acks("all"));
    let stored = client.read_text("t", 0);
    let first = stored.iter().position(|it| it == "p0").unwrap();
    assert!((0..3000).all(|n| stored[first + n] == format!("p{n}")));
    assert!(stored[first..].contains(&"after".into()) && stored.len() == 3022);
}

#[test]
fn a_large_retry_that_overlaps_what_is_stored_adds_only_the_rest() {
    let broker = Setup::new().start();
    let mut client = broker.client();
    client.create_with("t", 1, "compression=zstd");
    let numbered =
        |count| Batch::of("t", 0, (0..count).map(|n| format!("{n:0100}"))).idempotent("p", 1, 1);
    assert_eq!(client.publish(&numbered(700)), 699);
    assert_eq!(client.publish(&numbered(20_000)), 19_999);
    assert!(
        client
            .read_text("t", 0)
            .into_iter()
            .eq((0..20_000).map(|n| format!("{n:0100}")))
    );
}

#[test]
fn timers_that_come_due_while_their_batch_is_being_stored_all_fire() {
    let broker = Setup::new().start();
    let mut client = broker.kafka();
    broker.client().create_with("t", 1, "delayed_delivery=true");
    for codec in [Codec::None, Codec::Zstd] {
        let mut builder = BatchBuilder::new();
        // Each gets an entry of its own, since its neighbours are due at other times.
        for delay in [b"1", b"2"].iter().cycle().take(5000) {
            builder.push(
                1000,
                None,
                Some(b"v"),
                &[(DELAY_HEADER.as_bytes(), Some(&delay[..]))],
            );
        }
        client.produce("t", 0, &builder.finish_compressed(codec));
    }
    eventually("all have fired", || {
        broker.metric("millrace_timers_fired_total") == 10_000.0
    });
    assert_eq!(broker.metric("millrace_timers_pending"), 0.0);
}

#[test]
fn batches_of_long_keys_and_countless_headers_are_indexed_and_compacted() {
    let mut broker = Setup::new().start();
    let mut kafka = broker.kafka();
    broker.client().create_with("indexed", 1, "index_keys=true");
    kafka.create(
        "compacted",
        1,
        &[
            ("cleanup.policy", "compact"),
            ("segment.ms", "100"),
            ("min.cleanable.dirty.ratio", "0"),
        ],
    );
    let (long, headers) = (vec![b'k'; 100_000], vec![(&b""[..], None); 200_000]);
    let mut twin = long.clone();
    twin[99_999] ^= 1;
    for codec in Codec::ALL {
        let mut builder = BatchBuilder::new();
        builder.push(1000, Some(b"k"), Some(b"v"), &headers);
        builder.push(1000, Some(&long), Some(b"v"), &[]);
        let batch = builder.finish_compressed(codec);
        kafka.produce("indexed", 0, &batch);
        kafka.produce("compacted", 0, &batch);
    }
    broker.client().publish(&Batch::new(
        "compacted",
        0,
        [Record::keyed(&twin, "v"), Record::keyed("k", "v")],
    ));
    eventually("the batches are compacted", || {
        kafka.fetch("compacted", 0, 0).records.is_some_and(|it| {
            millrace_model::batch::Batch::parse(&it)
                .is_ok_and(|it| (it.base_offset(), it.count()) == (8, 1))
        })
    });
    assert_eq!(kafka::records(&kafka.fetch("compacted", 0, 10)).len(), 2);

    for _ in 0..2 {
        let client = Client::connect(Config::new([broker.address().to_string()])).unwrap();
        let page = client
            .find("indexed", &long, &FindOptions::default())
            .unwrap();
        assert!(
            page.matches
                .iter()
                .map(|it| it.record.offset)
                .eq([1, 3, 5, 7, 9])
        );
        broker = broker.kill().start();
    }
}
