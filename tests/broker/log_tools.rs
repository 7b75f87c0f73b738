//! `millrace log check`, `dump` and `repair` on the files of a real broker.

use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use serde_json::{Value, json};

use crate::support::{Batch, Broker, Exit, Setup, assert_mentions, files_under, noise, offsets_of};

const BATCHES: u64 = 30;

fn value(offset: u64) -> Vec<u8> {
    noise(offset, 30_000)
}

/// A broker with batches of two records in partition 1 of topic `t`, over several segments.
fn filled() -> Broker {
    let broker = Setup::new().shards(1).start();
    let mut client = broker.client();
    client.create("t", 2);
    for batch in 0..BATCHES {
        client.publish(&Batch::of("t", 1, [value(2 * batch), value(2 * batch + 1)]));
    }
    // A later flush, so that the last batch is known to have been durable.
    client.create("other", 1);
    broker
}

/// Flips a bit in a record, and returns the file.
fn damage(setup: &Setup, offset: u64) -> PathBuf {
    let value = value(offset);
    let found = files_under(&setup.data_dir()).into_iter().find_map(|path| {
        let at = std::fs::read(&path)
            .unwrap()
            .windows(32)
            .position(|window| window == &value[..32])?;
        Some((path, at as u64))
    });
    let (path, at) = found.expect("the value is on disk as it was sent");
    let file = std::fs::File::options().write(true).open(&path).unwrap();
    file.write_all_at(&[value[50] ^ 1], at + 50).unwrap();
    path
}

fn lines(exit: &Exit) -> Vec<Value> {
    let text = String::from_utf8_lossy(&exit.stdout);
    text.lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

#[test]
fn a_sound_store_passes_the_check_after_a_stop_or_a_kill_and_dumps_every_batch() {
    for stop in [Broker::stop, Broker::kill] {
        let setup = stop(filled());
        let checked = setup.offline(&["log", "check"]).success();
        assert_mentions(
            &checked,
            &["catalog: sound", "lane-0: sound", "30 live batches"],
        );
        assert_mentions(
            &setup.offline(&["log", "repair"]).success(),
            &["lane-0: sound"],
        );

        let dumped = lines(&setup.offline(&["log", "dump", "--json", "--only", "lane-0"]));
        let batches = dumped
            .iter()
            .map(|line| &line["records"])
            .filter(|records| records["topic"] == "t");
        let mut firsts: Vec<_> = batches
            .map(|records| records["first_offset"].as_u64().unwrap())
            .collect();
        firsts.sort_unstable();
        assert_eq!(firsts, Vec::from_iter((0..2 * BATCHES).step_by(2)));
        let text = setup.offline(&["log", "dump"]).success();
        assert_mentions(
            &text,
            &["Define", "Records topic \"t\" partition 1 offsets 4 to 5"],
        );
    }
}

#[test]
fn a_repair_loses_exactly_the_offsets_that_the_check_named_and_reissues_none() {
    for stop in [Broker::stop, Broker::kill] {
        let setup = stop(filled());
        let last = 2 * BATCHES - 1;
        let file = damage(&setup, 5);
        damage(&setup, last);

        let checked = setup.offline(&["log", "check"]);
        assert_mentions(checked.failure(), &["damaged", "log repair"]);
        let name = file.file_name().unwrap().to_str().unwrap();
        let text = String::from_utf8_lossy(&checked.stdout);
        assert_mentions(
            &text,
            &[
                "lane-0: damaged",
                name,
                "topic \"t\" partition 1 offsets 4 to 5",
            ],
        );

        let repaired = setup.offline(&["log", "repair", "--json"]);
        repaired.success();
        let lane = &lines(&repaired)[1];
        assert_eq!(
            (&lane["status"], &lane["unknown_losses"]),
            (&json!("repaired"), &json!(false))
        );
        let losses = lane["damage"]
            .as_array()
            .unwrap()
            .iter()
            .flat_map(|damage| damage["lost"].as_array().unwrap());
        let mut lost: Vec<_> = losses
            .map(|loss| ["first_offset", "last_offset"].map(|end| loss[end].as_u64().unwrap()))
            .collect();
        lost.sort_unstable();
        assert_eq!(lost, [[4, 5], [last - 1, last]]);
        setup.offline(&["log", "check"]).success();

        let broker = setup.start();
        let mut client = broker.client();
        assert_eq!(
            client.publish(&Batch::of("t", 1, [value(last + 1)])),
            last + 1
        );
        let records = client.read_all("t", 1);
        assert_eq!(
            offsets_of(&records),
            Vec::from_iter((0..4).chain(6..last - 1).chain([last + 1]))
        );
        assert!(
            records
                .iter()
                .all(|record| record.value == value(record.offset))
        );
    }
}

#[test]
fn a_lane_without_its_index_or_checkpoints_is_refused_until_a_repair_brings_back_every_record() {
    let setup = filled().stop();
    for path in files_under(&setup.data_dir()) {
        if path
            .extension()
            .is_some_and(|extension| extension == "run" || extension == "checkpoint")
        {
            std::fs::remove_file(path).unwrap();
        }
    }
    assert_mentions(&setup.refusal(), &["damaged", "missing"]);
    assert!(
        !setup
            .offline(&["log", "repair"])
            .success()
            .contains("lost: ")
    );
    let broker = setup.start();
    let mut client = broker.client();
    assert_eq!(
        offsets_of(&client.read_all("t", 1)),
        Vec::from_iter(0..2 * BATCHES)
    );
    assert_eq!(client.publish(&Batch::of("t", 1, ["next"])), 2 * BATCHES);
}

#[test]
fn the_tools_refuse_a_store_that_is_in_use_or_absent() {
    let absent = Setup::new();
    assert_mentions(absent.offline(&["log", "check"]).failure(), &["no store"]);
    assert!(!absent.metadata_dir().exists());

    let broker = Setup::new().shards(1).start();
    for action in ["check", "dump", "repair"] {
        assert_mentions(
            broker.setup().offline(&["log", action]).failure(),
            &["locked"],
        );
    }
    let setup = broker.stop();
    assert_mentions(
        setup
            .offline(&["log", "dump", "--only", "lane-7"])
            .failure(),
        &["lane-7"],
    );
}
