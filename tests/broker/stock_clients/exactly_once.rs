//! Transactional workers on a cluster, while nodes and workers are killed in the middle of their work.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use millrace_client::{Config, ProducerConfig, Record, blocking};

use super::driver::{Driver, Library};
use crate::support::{Cluster, PATIENCE, eventually};

const PARTITIONS: i32 = 3;
const WORDS: u64 = 7;

/// Keys and values by partition and offset.
type Output = BTreeMap<(u32, u64), (String, String)>;

/// What a stock consumer has printed. It may read a record twice, but not differently.
fn output_of(reader: &mut Driver) -> Output {
    let mut output = Output::new();
    for line in reader.said("record") {
        let fields = Vec::from_iter(line.split('\t'));
        let place = (fields[0].parse().unwrap(), fields[1].parse().unwrap());
        let record = (fields[3].to_owned(), fields[4].to_owned());
        assert_eq!(*output.entry(place).or_insert(record.clone()), record);
    }
    output
}

fn stored_output(client: &blocking::Client) -> Output {
    let text = |bytes: Option<bytes::Bytes>| String::from_utf8(bytes.unwrap().into()).unwrap();
    let mut output = Output::new();
    for range in client.list_offsets("out").unwrap() {
        let mut offset = 0;
        while offset < range.end {
            let page = client.browse("out", range.partition, offset, 1000).unwrap();
            offset = page.next_offset;
            for it in page.records {
                output.insert((it.partition, it.offset), (text(it.key), text(it.value)));
            }
        }
    }
    output
}

/// One kind of worker, and what it makes of the input.
struct Job {
    worker: Library,
    reader: Library,
    /// The input record of each number.
    input: fn(u64) -> String,
    /// What the output comes to.
    digest: fn(&Output) -> BTreeMap<String, u64>,
}

impl Job {
    /// A worker that takes the place of any earlier one with its number.
    fn start_worker(&self, cluster: &Cluster, bootstrap: &str, number: usize) -> Driver {
        let identity = match self.worker.name {
            "kafka-streams" => {
                let dir = cluster.setup(1).dir().join(format!("streams-{number}"));
                format!("state.dir={}", dir.display())
            }
            _ => format!("transactional.id=worker-{number}"),
        };
        let instance = format!("group.instance.id=worker-{number}");
        let settings = [&identity, &instance, "heartbeat.interval.ms=500"];
        (self.worker).start(&["transform", bootstrap, "in", "out", "workers"], &settings)
    }

    fn run(&self) {
        let mut cluster = Cluster::start(3);
        for topic in ["in", "out"] {
            cluster.create(topic, PARTITIONS, "");
        }
        let addresses = |listener| {
            let address = |id| cluster.node(id).listener(listener).unwrap().to_string();
            [1, 2, 3].map(address)
        };
        let (bootstrap, mut config) =
            (addresses("kafka").join(","), Config::new(addresses("wire")));
        config.request_timeout = PATIENCE;
        let client = blocking::Client::connect(config).unwrap();
        let isolated = ["isolation.level=read_committed"];
        let reader =
            &mut (self.reader).start(&["consume", &bootstrap, "out", "readers"], &isolated);
        let mut workers = [0, 1].map(|number| self.start_worker(&cluster, &bootstrap, number));

        let (fed, is_over) = (AtomicU64::new(0), AtomicBool::new(false));
        let producer = client.producer(ProducerConfig::default()).unwrap();
        let input = self.input;
        let feed = || {
            while !is_over.load(Relaxed) {
                let number = fed.fetch_add(1, Relaxed);
                let (value, partition) = (input(number), number as u32 % PARTITIONS as u32);
                drop(producer.send("in", Record::new(&value).partition(partition)));
                std::thread::sleep(Duration::from_millis(10));
            }
            producer.flush().unwrap();
        };
        std::thread::scope(|scope| {
            scope.spawn(feed);
            let _stop = Raise(&is_over);
            let mut progress = |workers: &mut [Driver; 2]| {
                let before = output_of(reader).len();
                eventually("more output", || {
                    workers.iter_mut().for_each(|worker| drop(worker.lines()));
                    output_of(reader).len() > before + 20
                });
            };
            progress(&mut workers);
            for (node, worker) in [(1, Some(0)), (2, None), (3, Some(1))] {
                cluster.kill(node);
                if let Some(number) = worker {
                    workers[number].kill();
                    workers[number] = self.start_worker(&cluster, &bootstrap, number);
                }
                progress(&mut workers);
                cluster.boot(node);
                cluster.wait_writable();
            }
        });

        let mut expected = BTreeMap::new();
        for line in (0..fed.into_inner()).map(self.input) {
            (line.split(' ')).for_each(|word| *expected.entry(word.to_owned()).or_default() += 1);
        }
        eventually("the workers to finish", || {
            workers.iter_mut().for_each(|worker| drop(worker.lines()));
            let found = (self.digest)(&output_of(reader));
            (expected.iter()).all(|(word, count)| found.get(word) >= Some(count))
        });
        workers.iter_mut().for_each(Driver::close);
        eventually("every transaction to end", || {
            client.list_transactions(false).unwrap().is_empty()
        });
        let stored = stored_output(&client);
        assert_eq!((self.digest)(&stored), expected);
        eventually("the reader to finish", || {
            output_of(reader).len() >= stored.len()
        });
        assert_eq!(output_of(reader), stored);
    }
}

/// Sets its flag when dropped, also by a failure.
struct Raise<'a>(&'a AtomicBool);

impl Drop for Raise<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

fn copy_each_record_once(library: &Library) {
    let job = Job {
        worker: library.clone(),
        reader: library.clone(),
        input: |number| number.to_string(),
        digest: |output| {
            let mut copies = BTreeMap::new();
            (output.values()).for_each(|(_, value)| *copies.entry(value.clone()).or_default() += 1);
            copies
        },
    };
    job.run();
}

#[test]
fn librdkafka_copies_each_record_once() {
    Library::install("librdkafka").inspect(copy_each_record_once);
}

#[test]
fn java_copies_each_record_once() {
    Library::install("java").inspect(copy_each_record_once);
}

#[test]
fn kafka_streams_counts_words_exactly() {
    let Some((worker, reader)) = Library::install("kafka-streams").zip(Library::install("java"))
    else {
        return;
    };
    let job = Job {
        worker,
        reader,
        input: |number| format!("w{} w{} all", number % WORDS, number * number % WORDS),
        digest: |output| {
            let latest = output.values();
            BTreeMap::from_iter(latest.map(|(word, count)| (word.clone(), count.parse().unwrap())))
        },
    };
    job.run();
}
