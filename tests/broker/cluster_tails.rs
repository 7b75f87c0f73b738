//! A last flush that looks torn may have been acknowledged, and then must not be lost.

use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

use crate::support::{Batch, Cluster, assert_mentions, eventually, files_under};

const BLOCK: usize = 4096;
const MARK: &str = "the-last-thing-written";
/// Time for several elections.
const WATCH: Duration = Duration::from_millis(2500);

#[derive(Clone, Copy)]
enum Damage {
    Entry,
    FirstSector,
    /// Its copy too, so that not even the term can be read.
    Header,
}

/// Damages the flush that holds [`MARK`], and erases the later ones, as if the kill had come sooner.
fn damage_last_flush(root: &Path, damage: Damage) {
    let mut segments = files_under(root);
    segments.retain(|file| file.extension().is_some_and(|it| it == "segment"));
    let found = segments.into_iter().find_map(|path| {
        let bytes = std::fs::read(&path).unwrap();
        let at = memchr::memmem::find(&bytes, MARK.as_bytes())?;
        Some((path, bytes, at))
    });
    let (path, mut bytes, at) = found.expect("it was acknowledged");
    let start = at / BLOCK * BLOCK;
    bytes[start + BLOCK..].fill(0);
    match damage {
        Damage::Entry => bytes[at] ^= 1,
        Damage::FirstSector => bytes[start..start + 512].fill(0),
        Damage::Header => [60, BLOCK - 1].iter().for_each(|at| bytes[start + at] ^= 1),
    }
    let file = std::fs::File::options().write(true).open(path).unwrap();
    file.write_all_at(&bytes[start..], start as u64).unwrap();
}

/// Returns the lane of topic `t`, which has one record.
fn start() -> (Cluster, u32) {
    let cluster = Cluster::start(3);
    cluster.create("t", 1, "");
    let lane = cluster.lane_of(&Batch::of("t", 0, ["first"]).idempotent("p", 0, 1));
    cluster.wait_settled();
    (cluster, lane)
}

fn publish(cluster: &Cluster, value: &str, sequence: u64) {
    cluster.publish(&Batch::of("t", 0, [value]).idempotent("p", 0, sequence));
}

/// Nodes 2 and 3 run without node 1, and node 2 crashes again.
fn run_without_the_good_copy(cluster: &mut Cluster, has_leader: impl Fn(&Cluster) -> bool) {
    cluster.boot(2);
    cluster.kill(2);
    [2, 3].into_iter().for_each(|id| cluster.boot(id));
    let began = Instant::now();
    while began.elapsed() < WATCH {
        assert!(!has_leader(cluster), "a copy without the write leads");
        std::thread::sleep(Duration::from_millis(50));
    }
    assert_eq!(cluster.node(2).probe("/ready").0, 503);
    cluster.boot(1);
    cluster.wait_settled();
}

fn assert_record_survives(damage: Damage) {
    let (mut cluster, lane) = start();
    cluster.stop(3);
    publish(&cluster, MARK, 2);
    [2, 1].into_iter().for_each(|id| cluster.kill(id));
    damage_last_flush(&cluster.setup(2).data_dir(), damage);
    run_without_the_good_copy(&mut cluster, |cluster| {
        !cluster.status(3)["lanes"][lane as usize]["leader"].is_null()
    });
    cluster.kill(1);
    publish(&cluster, "after", 3);
    assert_eq!(cluster.texts("t", 0), ["first", MARK, "after"]);
}

#[test]
fn a_record_survives_damage_to_an_entry_of_a_last_flush() {
    assert_record_survives(Damage::Entry);
}

#[test]
fn a_record_survives_the_loss_of_a_last_flushs_first_sector() {
    assert_record_survives(Damage::FirstSector);
}

#[test]
fn a_record_survives_a_last_flush_whose_header_cannot_be_read() {
    assert_record_survives(Damage::Header);
}

#[test]
fn a_topic_survives_damage_to_the_catalogs_last_flush() {
    let (mut cluster, _) = start();
    cluster.stop(3);
    cluster.create(MARK, 1, "");
    [2, 1].into_iter().for_each(|id| cluster.kill(id));
    damage_last_flush(&cluster.setup(2).metadata_dir(), Damage::Entry);
    run_without_the_good_copy(&mut cluster, |cluster| {
        !cluster.status(3)["catalog_leader"].is_null()
    });
    let listed = cluster.node(3).cli(&["topic", "list"], b"").success();
    assert_mentions(&listed, &[MARK]);
}

/// Adds the start of a flush to the lane's log, as a power cut in the middle of a write leaves it.
fn tear_next_flush(dir: &Path) {
    let number = |block: &[u8], at: usize| u64::from_le_bytes(*block[at..].first_chunk().unwrap());
    let mut headers = Vec::new();
    for path in files_under(dir) {
        let bytes = std::fs::read(&path).unwrap();
        let flushes = bytes.chunks(BLOCK).filter(|it| it.starts_with(b"FLSH"));
        headers.extend(flushes.map(|it| {
            (
                (number(it, 16), number(it, 24)),
                it[..96].to_vec(),
                path.clone(),
            )
        }));
    }
    let ((_, last), mut header, path) = headers.into_iter().max().unwrap();
    let position = last + BLOCK as u64;
    header[24..32].copy_from_slice(&position.to_le_bytes());
    header.copy_within(4..8, 32);
    // Its length, and one entry.
    header[84..92].copy_from_slice(&[0, 8, 0, 0, 1, 0, 0, 0]);
    let checksum = crc32c::crc32c(&header[8..]);
    header[4..8].copy_from_slice(&checksum.to_le_bytes());
    let file = std::fs::File::options().write(true).open(path).unwrap();
    file.write_all_at(&header, position).unwrap();
}

#[test]
fn a_power_cut_that_tears_every_copy_is_recovered_from_once_all_are_heard_or_emptied() {
    for is_wiped in [false, true] {
        let (mut cluster, lane) = start();
        cluster.stop(3);
        publish(&cluster, "second", 2);
        [1, 2].into_iter().for_each(|id| cluster.kill(id));
        for id in 1..=3 {
            tear_next_flush(&cluster.setup(id).data_dir().join(format!("lane-{lane}")));
        }
        [1, 2].into_iter().for_each(|id| cluster.boot(id));
        eventually("the status to say whom it waits for", || {
            (cluster.status(1)["risks"].to_string()).contains("to hear from node 3")
        });
        assert_eq!(cluster.node(1).metric("millrace_lane_in_doubt"), 1.0);
        if is_wiped {
            cluster.wipe(3);
        }
        cluster.boot(3);
        publish(&cluster, "third", 3);
        assert_eq!(cluster.texts("t", 0), ["first", "second", "third"]);
    }
}

#[test]
fn a_kill_of_both_nodes_that_are_left_does_not_make_them_wait_for_the_third() {
    let (mut cluster, _) = start();
    cluster.kill(3);
    publish(&cluster, "second", 2);
    [1, 2].into_iter().for_each(|id| cluster.kill(id));
    [1, 2].into_iter().for_each(|id| cluster.boot(id));
    publish(&cluster, "third", 3);
    assert_eq!(cluster.texts("t", 0), ["first", "second", "third"]);
}
