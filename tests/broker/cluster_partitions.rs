//! Three nodes in network namespaces are killed, paused and cut off from each other, under an
//! idempotent librdkafka producer and a consumer group. Clients can always reach every node.
//!
//! `MILLRACE_FAULT_ROUNDS=50` goes through the faults that many times; `MILLRACE_FAULT_SEED`
//! repeats an order of faults and victims.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use rustix::process::Signal;

use crate::stock_clients::driver::{Driver, Library};
use crate::support::cluster::INTERNAL_PORT;
use crate::support::namespaces::Namespaces;
use crate::support::{Batch, Cluster, Setup, eventually, kafka};

const PARTITIONS: i32 = 6;
/// Longer than an election, and than a link's patience.
const FAULT_MIN: Duration = Duration::from_millis(2500);

/// A partition and an offset.
type Place = (i32, u64);

#[derive(Clone, Copy, Debug)]
enum Fault {
    Kill,
    KillAll,
    Pause,
    Isolate,
    /// The victim's messages go out, and none come in.
    Deafen,
    Mute,
    /// Only the link between the victim and one other node.
    CutOneLink,
}

const FAULTS: [Fault; 7] = {
    use Fault::*;
    [Kill, KillAll, Pause, Isolate, Deafen, Mute, CutOneLink]
};

struct Stage {
    cluster: Cluster,
    network: Namespaces,
}

impl Stage {
    fn start(network: Namespaces) -> Self {
        let setup = |id| Setup::new().shards(1).on_host(&Namespaces::host(id));
        let cluster = Cluster::plan_on((1..=3).map(setup), |_, setup| setup);
        let mut stage = Self { cluster, network };
        (1..=3).for_each(|id| stage.boot(id));
        stage.cluster.wait_writable();
        stage.cluster.create("t", PARTITIONS, "");
        stage.cluster.create("probe", 3, "");
        stage
    }

    fn boot(&mut self, id: u32) {
        let broker = self.network.start(id, self.cluster.setup(id));
        self.cluster.adopt(id, broker);
    }

    /// Makes the fault, shows that the rest of the cluster takes writes meanwhile, and ends it.
    fn suffer(&mut self, fault: Fault, victim: u32) {
        let (next, witness) = (victim % 3 + 1, (victim + 1) % 3 + 1);
        let one_way = format!("tcp dport {INTERNAL_PORT}");
        let cut = |other| {
            self.network.block(victim, other, "");
            self.network.block(other, victim, "");
        };
        let others = [next, witness].into_iter();
        match fault {
            Fault::Kill => self.cluster.kill(victim),
            Fault::KillAll => {
                (1..=3).for_each(|id| self.cluster.kill(id));
                others.for_each(|id| self.boot(id));
            }
            Fault::Pause => self.cluster.node(victim).signal(Signal::STOP),
            Fault::Isolate => others.for_each(cut),
            Fault::Deafen => others.for_each(|id| self.network.block(id, victim, &one_way)),
            Fault::Mute => others.for_each(|id| self.network.block(victim, id, &one_way)),
            Fault::CutOneLink => cut(next),
        }
        let began = Instant::now();
        if matches!(fault, Fault::Isolate | Fault::Deafen | Fault::Mute) {
            let leading = || self.cluster.node(victim).metric("millrace_lane_leading");
            eventually("the victim to give up its lanes", || leading() == 0.0);
        }
        for partition in 0..3 {
            let probe = Batch::of("probe", partition, ["x"]);
            let mut client = self.cluster.node(witness).client();
            eventually("a write during the fault", || {
                client.try_publish(&probe).is_ok()
            });
        }
        let served = began.elapsed();
        std::thread::sleep(FAULT_MIN.saturating_sub(served));

        match fault {
            Fault::Kill | Fault::KillAll => self.boot(victim),
            Fault::Pause => self.cluster.node(victim).signal(Signal::CONT),
            _ => self.network.heal(),
        }
        let ended = Instant::now();
        self.cluster.wait_writable();
        (0..3).for_each(|lane| self.cluster.wait_in_sync(lane, 3));
        println!(
            "every lane took a write within {served:?}; whole {:?} after",
            ended.elapsed()
        );
    }
}

#[test]
fn a_leader_that_is_cut_off_gives_no_end_offset_once_its_successor_has_acknowledged_a_write() {
    let Some(network) = Namespaces::new(3) else {
        return;
    };
    let stage = Stage::start(network);
    let cluster = &stage.cluster;
    let status = cluster.wait_settled();
    let mut partitions = status["partitions"].as_array().unwrap().iter();
    let partition = partitions.find(|it| it["key"] == "t-0").unwrap();
    let old: u32 = partition["leader"].as_str().unwrap().parse().unwrap();
    let others = [old % 3 + 1, (old + 1) % 3 + 1];
    let mut reader = cluster.node(old).kafka();
    let mut writers = others.map(|id| cluster.node(id).kafka());
    // The followers see their connections break, and the leader sees nothing.
    let to_node = format!("tcp dport {INTERNAL_PORT}");
    (others.iter()).for_each(|id| stage.network.reset(*id, old, &to_node));
    (others.iter()).for_each(|id| stage.network.block(old, *id, &to_node));
    let batch = kafka::batch(&["new"]);
    eventually("a successor", || {
        (writers.iter_mut()).any(|it| it.try_produce("t", 0, &batch).error_code == 0)
    });
    let mut answer = reader.call(7, &kafka::list_offsets("t", 0, -1));
    let end = answer.topics[0].partitions.remove(0);
    assert_ne!(end.error_code, 0, "it says that the end is {}", end.offset);
}

fn setting(name: &str) -> Option<u64> {
    std::env::var(name)
        .ok()
        .map(|text| text.parse().expect(name))
}

#[test]
fn kills_pauses_and_partitions_lose_repeat_and_reorder_nothing_for_librdkafka() {
    let Some(library) = Library::install("librdkafka") else {
        return;
    };
    let Some(network) = Namespaces::new(3) else {
        return;
    };
    let mut stage = Stage::start(network);
    let kafka = |id| {
        stage
            .cluster
            .node(id)
            .listener("kafka")
            .unwrap()
            .to_string()
    };
    let bootstrap = [1, 2, 3].map(kafka).join(",");
    let redial = "reconnect.backoff.max.ms=500";
    let mut producer = library.start(
        &["produce", &bootstrap, "t"],
        &["enable.idempotence=true", redial],
    );
    let consume = |_| {
        library.start(
            &["consume", &bootstrap, "t", "g"],
            &["auto.commit.interval.ms=200", redial],
        )
    };
    let mut consumers = [0, 1].map(consume);

    let seed = setting("MILLRACE_FAULT_SEED").unwrap_or_else(|| fastrand::u64(..));
    println!("MILLRACE_FAULT_SEED={seed}");
    let mut random = fastrand::Rng::with_seed(seed);
    let sent = std::thread::scope(|scope| {
        let (running, is_over) = mpsc::channel::<()>();
        let producer = &mut producer;
        let feeder = scope.spawn(move || {
            let mut sent = 0;
            while is_over.recv_timeout(Duration::from_millis(4)) == Err(RecvTimeoutError::Timeout) {
                sent = 1 + producer.send(&format!("1700000000000\tkey-{sent}\t{sent}\t"));
            }
            sent
        });
        eventually("records to flow", || {
            consumers
                .iter_mut()
                .any(|consumer| !consumer.said("record").is_empty())
        });
        for _ in 0..setting("MILLRACE_FAULT_ROUNDS").unwrap_or(1) {
            let mut faults = FAULTS;
            random.shuffle(&mut faults);
            for fault in faults {
                // The victim leads something, and clients have had time to find it.
                stage.cluster.wait_balanced();
                std::thread::sleep(Duration::from_secs(1));
                let victim = random.u32(1..=3);
                println!("{fault:?}, node {victim}");
                stage.suffer(fault, victim);
            }
        }
        drop(running);
        feeder.join().unwrap()
    });
    producer.close();

    let stored = check_store(&stage.cluster, &mut producer, sent);
    eventually("the group to read everything", || {
        let seen = consumers
            .iter_mut()
            .flat_map(|consumer| check_reads(consumer, &stored));
        seen.collect::<BTreeSet<_>>().len() == sent
    });
    consumers.iter_mut().for_each(Driver::close);
    println!("{sent} records");
}

/// Asserts that the store has each record once, in the order sent, where its acknowledgement said.
fn check_store(cluster: &Cluster, producer: &mut Driver, sent: usize) -> BTreeMap<Place, usize> {
    assert_eq!(producer.said("failed"), [""; 0]);
    let mut stored = BTreeMap::new();
    for partition in 0..PARTITIONS {
        let texts = cluster.texts("t", partition).into_iter();
        let numbers: Vec<usize> = texts.map(|text| text.parse().unwrap()).collect();
        let disorder = numbers.windows(2).find(|pair| pair[0] >= pair[1]);
        assert_eq!(
            disorder, None,
            "repeated or reordered in partition {partition}"
        );
        stored.extend((0..).map(|offset| (partition, offset)).zip(numbers));
    }
    let acknowledgements = producer.said("ack");
    for line in &acknowledgements {
        let fields: Vec<&str> = line.split('\t').collect();
        let place = (fields[1].parse().unwrap(), fields[2].parse().unwrap());
        assert_eq!(
            stored.get(&place),
            Some(&fields[0].parse().unwrap()),
            "at {place:?}"
        );
    }
    assert_eq!((acknowledgements.len(), stored.len()), (sent, sent));
    stored
}

/// Asserts that a consumer saw only what is stored, and neither skipped nor went back while it held
/// a partition. Returns what it saw.
fn check_reads(consumer: &mut Driver, stored: &BTreeMap<Place, usize>) -> Vec<Place> {
    let (mut seen, mut last) = (Vec::new(), BTreeMap::new());
    for line in consumer.lines() {
        let fields: Vec<&str> = line.split('\t').collect();
        let partition: i32 = fields[1].parse().unwrap();
        if fields[0] != "record" {
            last.remove(&partition);
            continue;
        }
        let place = (partition, fields[2].parse().unwrap());
        assert_eq!(
            stored.get(&place),
            Some(&fields[5].parse().unwrap()),
            "read at {place:?}"
        );
        let before = last.insert(partition, place.1);
        assert!(
            before.is_none_or(|before| before + 1 == place.1),
            "{place:?} after {before:?}"
        );
        seen.push(place);
    }
    seen
}
