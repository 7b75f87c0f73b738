//! Several `millrace serve` processes that form a cluster. Nodes are numbered from 1.
//!
//! Each node has a loopback address of its own, so its internal port can be fixed beforehand.

use std::collections::BTreeMap;
use std::fmt::Debug;

use serde_json::{Value, json};

use super::payload::request_line;
use super::{Batch, Broker, Setup, allowed_cores, command, eventually, metric_sum, wait_for};

pub const TOKEN: &str = "a-token-that-only-tests-use";
/// Below the range from which the kernel picks.
pub const INTERNAL_PORT: u16 = 19001;

#[derive(Default)]
pub struct Cluster {
    running: BTreeMap<u32, Broker>,
    setups: BTreeMap<u32, Setup>,
}

/// `setup` as node `id`, with the token, but neither `cluster.peers` nor `cluster.join`.
pub fn as_node(setup: Setup, id: u32) -> Setup {
    std::fs::write(setup.dir().join("cluster.token"), format!("{TOKEN}\n")).unwrap();
    let listen = internal_address(&setup);
    setup
        .set("cluster.node_id", id)
        .set("cluster.listen", listen)
        .set("cluster.token_file", "cluster.token")
}

pub fn internal_address(setup: &Setup) -> String {
    format!("{}:{INTERNAL_PORT}", setup.host())
}

impl Cluster {
    /// Starts `count` nodes of one shard each, and waits until all are writable.
    #[track_caller]
    pub fn start(count: u32) -> Self {
        Self::start_with(count, |_, setup| setup)
    }

    /// As [`Cluster::start`], with RocketMQ's listeners.
    #[track_caller]
    pub fn start_with_rocketmq(count: u32) -> Self {
        Self::start_with(count, |_, setup| setup.with_rocketmq())
    }

    /// As [`Cluster::start`], with each node's setup adjusted.
    #[track_caller]
    pub fn start_with(count: u32, adjust: impl Fn(u32, Setup) -> Setup) -> Self {
        let mut cluster = Self::plan(count, adjust);
        (1..=count).for_each(|id| cluster.boot(id));
        cluster.wait_writable();
        cluster
    }

    /// Configures `count` founding nodes, and starts none.
    pub fn plan(count: u32, adjust: impl Fn(u32, Setup) -> Setup) -> Self {
        // The tests that run at once would otherwise have all their nodes on the first core.
        let cores = allowed_cores().into_iter().cycle().skip(1);
        let setups = cores.map(|core| Setup::new().shards(1).set("runtime.cores", [core]));
        Self::plan_on(setups.take(count as usize), adjust)
    }

    /// As [`Cluster::plan`], with a node on the host of each setup.
    pub fn plan_on(
        setups: impl Iterator<Item = Setup>,
        adjust: impl Fn(u32, Setup) -> Setup,
    ) -> Self {
        let setups: Vec<_> = (1..).zip(setups).collect();
        let peer = |(id, setup): &(u32, Setup)| format!("{id}@{}", internal_address(setup));
        let peers: Vec<_> = setups.iter().map(peer).collect();
        let found = |(id, setup)| {
            (
                id,
                adjust(id, as_node(setup, id).set("cluster.peers", &peers)),
            )
        };
        Self {
            running: BTreeMap::new(),
            setups: setups.into_iter().map(found).collect(),
        }
    }

    /// A running node.
    #[track_caller]
    pub fn node(&self, id: u32) -> &Broker {
        self.running.get(&id).expect("the node runs")
    }

    /// The nodes that run.
    pub fn ids(&self) -> Vec<u32> {
        self.running.keys().copied().collect()
    }

    /// The running node with the lowest id.
    pub fn any(&self) -> &Broker {
        self.node(self.ids()[0])
    }

    pub fn setup(&self, id: u32) -> &Setup {
        &self.setups[&id]
    }

    /// Changes or adds the setup from which a node next starts.
    pub fn configure(&mut self, id: u32, setup: Setup) {
        self.setups.insert(id, setup);
    }

    /// Starts a node, on the ports it had if it ran before. It may still be fenced.
    #[track_caller]
    pub fn boot(&mut self, id: u32) {
        self.adopt(id, self.setups[&id].start());
    }

    /// Takes a process that was started some other way as node `id`.
    pub fn adopt(&mut self, id: u32, broker: Broker) {
        self.setups.insert(id, broker.setup());
        assert!(self.running.insert(id, broker).is_none());
    }

    /// Gives a node's process to the caller.
    #[track_caller]
    pub fn take(&mut self, id: u32) -> Broker {
        self.running.remove(&id).expect("the node runs")
    }

    /// SIGKILL.
    #[track_caller]
    pub fn kill(&mut self, id: u32) {
        self.take(id).kill();
    }

    /// SIGTERM, which must lead to a complete shutdown.
    #[track_caller]
    pub fn stop(&mut self, id: u32) {
        self.take(id).stop();
    }

    #[track_caller]
    pub fn restart(&mut self, id: u32) {
        self.stop(id);
        self.boot(id);
    }

    /// Deletes the store of a node that is down.
    pub fn wipe(&self, id: u32) {
        assert!(!self.running.contains_key(&id));
        for root in [self.setup(id).metadata_dir(), self.setup(id).data_dir()] {
            std::fs::remove_dir_all(root).unwrap();
        }
    }

    /// Starts a new node that joins through the running ones.
    #[track_caller]
    pub fn join(&mut self, id: u32, adjust: impl FnOnce(Setup) -> Setup) {
        let seed = |broker: &Broker| broker.listener("cluster").unwrap().to_string();
        let seeds: Vec<_> = self.running.values().map(seed).collect();
        let setup = as_node(Setup::new().shards(1), id).set("cluster.join", seeds);
        self.configure(id, adjust(setup));
        self.boot(id);
    }

    /// Waits until every running node answers `/writable` with 200.
    #[track_caller]
    pub fn wait_writable(&self) {
        let mut reasons = Reasons(Vec::new());
        wait_for("every node to be writable", || {
            let probes = self
                .running
                .iter()
                .map(|(id, node)| (*id, node.probe("/writable")));
            reasons.0 = probes.filter(|(_, (status, _))| *status != 200).collect();
            reasons.0.is_empty().then_some(())
        });
    }

    /// The lane that takes `batch`'s partition, found by publishing it.
    #[track_caller]
    pub fn lane_of(&self, batch: &Batch) -> u32 {
        let appended = || {
            let mut totals = BTreeMap::new();
            for node in self.running.values() {
                for (lane, records) in by_lane(&node.metrics(), "millrace_appended_records_total") {
                    *totals.entry(lane).or_insert(0) += records;
                }
            }
            totals
        };
        let before = appended();
        self.publish(batch);
        let grown = |(lane, records): &(u32, u64)| *records > *before.get(lane).unwrap_or(&0);
        appended()
            .into_iter()
            .find(grown)
            .expect("a lane took it")
            .0
    }

    /// Waits until exactly one running node leads `lane`.
    #[track_caller]
    pub fn leader(&self, lane: u32) -> u32 {
        let selector = format!("millrace_lane_leading{{lane=\"{lane}\"}}");
        let leads = |id: &u32| metric_sum(&self.node(*id).metrics(), &selector) == Some(1.0);
        wait_for("the lane to have a leader", || {
            match self.ids().into_iter().filter(leads).collect::<Vec<_>>()[..] {
                [leader] => Some(leader),
                _ => None,
            }
        })
    }

    /// Waits until the lane's leader has exactly `count` voters that keep up.
    #[track_caller]
    pub fn wait_in_sync(&self, lane: u32, count: u64) {
        eventually(&format!("{count} replicas of lane {lane} in sync"), || {
            let scrape = self.node(self.leader(lane)).metrics();
            by_lane(&scrape, "millrace_lane_in_sync_replicas").get(&lane) == Some(&count)
        });
    }

    /// Waits until each node leads one lane, as nodes of one shard come to.
    #[track_caller]
    pub fn wait_balanced(&self) {
        let leads_one =
            |node: &Broker| metric_sum(&node.metrics(), "millrace_lane_leading") == Some(1.0);
        eventually("each node to lead a lane", || {
            self.running.values().all(leads_one)
        });
    }

    /// Waits until every running node has the catalog, hears from just the running members, and
    /// finds every copy and leader where it should be. Returns the last one's CLUSTER_STATUS.
    #[track_caller]
    pub fn wait_settled(&self) -> Value {
        let mut said = Reasons(Vec::new());
        wait_for("the cluster to settle", || {
            said.0 = Vec::from_iter(self.running.keys().map(|id| (*id, self.status(*id))));
            let is_settled = |(_, status): &(u32, Value)| {
                status["pending"] == json!([]) && status["active_brokers"] == self.running.len()
            };
            let (_, last) = said.0.last()?;
            said.0.iter().all(is_settled).then(|| last.clone())
        })
    }

    /// One node's CLUSTER_STATUS.
    #[track_caller]
    pub fn status(&self, id: u32) -> Value {
        let reply = self.node(id).client().ok(command::CLUSTER_STATUS, "").line;
        serde_json::from_str(reply.strip_prefix("OK cluster=").unwrap()).unwrap()
    }

    /// The running node whose `wire` or `kafka` listener has this address.
    pub fn at(&self, listener: &str, address: &str) -> Option<u32> {
        let is_there = |id: &u32| self.node(*id).listener(listener).unwrap().to_string() == address;
        self.ids().into_iter().find(is_there)
    }

    /// Puts a request to each node in turn until one serves it, and returns the reply.
    #[track_caller]
    pub fn ask(&self, command: u16, line: &str) -> String {
        let mut refusals = Reasons(Vec::new());
        wait_for(line, || {
            refusals.0.clear();
            self.running.iter().find_map(|(id, node)| {
                let reply = node.client().call(command, request_line(line));
                String::from_utf8(reply.map_err(|error| refusals.0.push((*id, error))).ok()?).ok()
            })
        })
    }

    /// Creates a topic with `settings`, written as `name=value name=value`.
    #[track_caller]
    pub fn create(&self, topic: &str, partitions: i32, settings: &str) {
        let pairs = settings
            .split_whitespace()
            .map(|word| word.split_once('=').unwrap());
        let settings = serde_json::to_string(&pairs.collect::<BTreeMap<_, _>>()).unwrap();
        let line = format!("topic={topic} partitions={partitions} settings={settings}");
        // A try that was cut short by an election may still have made it.
        eventually(&line, || {
            let reply = self
                .any()
                .client()
                .call(command::CREATE_TOPIC, request_line(&line));
            reply
                .err()
                .is_none_or(|error| error.code.contains("exists"))
        });
    }

    /// A partition's values from offset `first` on, if node `id` serves them all. It asserts that
    /// the offsets have no gap.
    #[track_caller]
    pub fn try_values(
        &self,
        id: u32,
        topic: &str,
        partition: i32,
        first: u64,
    ) -> Option<Vec<Vec<u8>>> {
        let (mut client, mut values) = (self.node(id).client(), Vec::new());
        loop {
            let next = first + values.len() as u64;
            let line = format!("topic={topic} partition={partition} offset={next} member=m");
            let page =
                Batch::decode(&client.call(command::CONSUME, request_line(&line)).ok()?).records;
            if page.is_empty() {
                return Some(values);
            }
            for (record, offset) in page.into_iter().zip(next..) {
                assert_eq!(record.offset, offset);
                values.push(record.value);
            }
        }
    }

    /// As [`Cluster::try_values`], from whichever node serves them.
    #[track_caller]
    pub fn values(&self, topic: &str, partition: i32, first: u64) -> Vec<Vec<u8>> {
        wait_for("a node to serve the partition", || {
            self.running
                .keys()
                .find_map(|id| self.try_values(*id, topic, partition, first))
        })
    }

    /// All of a partition's values, as text.
    #[track_caller]
    pub fn texts(&self, topic: &str, partition: i32) -> Vec<String> {
        let values = self.values(topic, partition, 0).into_iter();
        values
            .map(|value| String::from_utf8(value).unwrap())
            .collect()
    }

    /// Publishes through any node until it is acknowledged, and returns the last record's offset.
    /// A try with an unknown outcome is repeated too, so only an idempotent batch is stored once.
    #[track_caller]
    pub fn publish(&self, batch: &Batch) -> u64 {
        let mut refusal = Reasons(Vec::new());
        wait_for("an acknowledgement", || {
            let reply = self.any().client().try_publish(batch);
            reply
                .map_err(|error| refusal.0 = vec![(self.ids()[0], error)])
                .ok()?["last_offset"]
                .as_u64()
        })
    }
}

/// One scrape's values of a metric, by lane.
pub fn by_lane(scrape: &str, name: &str) -> BTreeMap<u32, u64> {
    let prefix = format!("{name}{{lane=\"");
    let sample = |line: &str| {
        let (lane, value) = line.strip_prefix(&prefix)?.split_once("\"} ")?;
        Some((lane.parse().unwrap(), value.parse().unwrap()))
    };
    scrape.lines().filter_map(sample).collect()
}

/// Shows what the nodes last said if the wait fails.
struct Reasons<T: Debug>(Vec<(u32, T)>);

impl<T: Debug> Drop for Reasons<T> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the nodes last said: {:?}", self.0);
        }
    }
}
