//! The metrics of each topic, for a bounded number of them. No shard runs this.
//!
//! - Each byte is counted once: for its topic while that has series, and otherwise for [`OTHER`]. So no
//!   counter falls, whichever topics have series.
//! - Free places go to the busiest topics. A topic loses its place when it is deleted, or at a review
//!   to one that was more than twice as busy.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::time::{Duration, Instant};

use millrace_broker::TopicReading;
use millrace_runtime::Metric;
use millrace_state::TopicId;

/// No topic's name has brackets.
const OTHER: &str = "(other)";
const REVIEW_PERIOD: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Bytes {
    written: u64,
    read: u64,
}

impl std::ops::AddAssign for Bytes {
    fn add_assign(&mut self, other: Self) {
        self.written += other.written;
        self.read += other.read;
    }
}

/// One topic at one scrape.
#[derive(Clone, Copy)]
struct Observed<'a> {
    name: &'a str,
    /// Since the last scrape.
    traffic: Bytes,
    size: u64,
}

#[derive(Debug, Default)]
struct Series {
    /// While it had series. It is kept when they end, in case they come back.
    counted: Bytes,
    size: u64,
    /// Bytes in and out since the last review.
    recent: u64,
    has_place: bool,
}

/// Which topics have series, and their values.
#[derive(Debug, Default)]
struct Table {
    /// Every topic. By name, so that one which is made again between two scrapes goes on counting.
    topics: HashMap<String, Series>,
    other: Series,
}

impl Table {
    fn update(&mut self, observed: &[Observed<'_>], places: usize, is_review: bool) {
        let mut old = std::mem::take(&mut self.topics);
        let mut all = Vec::from_iter(observed.iter().map(|topic| {
            let new = || (topic.name.to_owned(), Series::default());
            let (name, mut series) = old.remove_entry(topic.name).unwrap_or_else(new);
            series.recent += topic.traffic.written + topic.traffic.read;
            series.size = topic.size;
            (name, series, topic.traffic)
        }));
        all.sort_by_key(|(_, series, _)| {
            let keeps_place = series.has_place && !is_review;
            let weight = series
                .recent
                .saturating_mul(1 + u64::from(series.has_place));
            Reverse((keeps_place, weight, series.has_place, series.size))
        });
        self.other.size = 0;
        for (rank, (name, mut series, traffic)) in all.into_iter().enumerate() {
            series.has_place = rank < places;
            if series.has_place {
                series.counted += traffic;
            } else {
                self.other.counted += traffic;
                self.other.size += series.size;
            }
            if is_review {
                series.recent = 0;
            }
            self.topics.insert(name, series);
        }
    }

    /// In the order of their names, with [`OTHER`] first.
    fn series(&self) -> Vec<(&str, &Series)> {
        let named = self.topics.iter().filter(|(_, series)| series.has_place);
        let named = named.map(|(name, series)| (&**name, series));
        let mut all = Vec::from_iter(named.chain([(OTHER, &self.other)]));
        all.sort_unstable_by_key(|(name, _)| *name);
        all
    }
}

/// A shard's last reading.
#[derive(Debug, Default)]
struct Known {
    traffic: HashMap<TopicId, Bytes>,
    sizes: Vec<(TopicId, u64)>,
}

#[derive(Debug)]
pub struct TopicSeries {
    places: usize,
    shards: Vec<Known>,
    table: Table,
    reviewed_at: Instant,
}

impl TopicSeries {
    /// At most `places` topics get series.
    pub fn new(places: usize) -> Self {
        Self {
            places,
            shards: Vec::new(),
            table: Table::default(),
            reviewed_at: Instant::now(),
        }
    }

    /// Takes a reading of each shard. One that has not answered is counted at a later scrape.
    pub fn update(&mut self, readings: Vec<Option<TopicReading>>) {
        let catalogs = readings.iter().flatten().map(|it| it.catalog.clone());
        let newest = catalogs.max_by_key(|catalog| catalog.version());
        // A node that is copying the catalog anew has not lost its topics.
        let Some(catalog) = newest.filter(|catalog| catalog.version() > 0) else {
            return;
        };
        self.shards.resize_with(readings.len(), Known::default);
        let mut sums = HashMap::<TopicId, (Bytes, u64)>::new();
        for (known, reading) in self.shards.iter_mut().zip(readings) {
            if let Some(reading) = reading {
                let before = std::mem::take(&mut known.traffic);
                for row in reading.traffic {
                    let (written, read) = (row.bytes_in, row.bytes_out);
                    let before = before.get(&row.topic).copied().unwrap_or_default();
                    sums.entry(row.topic).or_default().0 += Bytes {
                        written: written.saturating_sub(before.written),
                        read: read.saturating_sub(before.read),
                    };
                    known.traffic.insert(row.topic, Bytes { written, read });
                }
                known.sizes = reading.sizes;
            }
            for (topic, bytes) in &known.sizes {
                sums.entry(*topic).or_default().1 += bytes;
            }
        }
        let observed = Vec::from_iter(catalog.topics().map(|topic| {
            let (traffic, size) = sums.get(&topic.id).copied().unwrap_or_default();
            let name = &topic.name;
            Observed {
                name,
                traffic,
                size,
            }
        }));
        let is_review = self.reviewed_at.elapsed() >= REVIEW_PERIOD;
        if is_review {
            self.reviewed_at = Instant::now();
        }
        self.table.update(&observed, self.places, is_review);
    }

    #[rustfmt::skip]
    pub fn metrics(&self) -> Vec<Metric> {
        let of_topic = |(name, series): (&str, &Series)| [
            Metric::counter("topic_in_bytes", "Bytes of batches that this node's clients sent to the topic", series.counted.written),
            Metric::counter("topic_out_bytes", "Bytes of records that this node's clients read from the topic", series.counted.read),
            Metric::gauge("topic_size_bytes", "Bytes of the topic's batches that this node stores", series.size),
        ].map(|metric| metric.label("topic", name));
        self.table.series().into_iter().flat_map(of_topic).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn observe(name: &str, written: u64, size: u64) -> Observed<'_> {
        let traffic = Bytes { written, read: 0 };
        Observed {
            name,
            traffic,
            size,
        }
    }

    #[test]
    fn however_topics_come_and_go_no_counter_falls_and_each_byte_is_counted_once() {
        let names = Vec::from_iter((0..20).map(|number| number.to_string()));
        let (mut table, mut rng) = (Table::default(), fastrand::Rng::with_seed(1));
        let mut shown = HashMap::<String, u64>::new();
        for _ in 0..2000 {
            let mut observed = Vec::new();
            for name in &names {
                match rng.u8(..20) {
                    0 => _ = shown.remove(name),
                    scale => observed.push(observe(name, rng.u64(..1 << scale), rng.u64(..99))),
                }
            }
            table.update(&observed, 5, rng.u8(..4) == 0);
            let (series, mut risen) = (table.series(), 0);
            assert_eq!(series.len(), 5 + 1);
            for (name, it) in &series {
                let before = shown.insert(name.to_string(), it.counted.written);
                risen += it.counted.written.checked_sub(before.unwrap_or(0)).unwrap();
            }
            assert_eq!(
                risen,
                observed.iter().map(|it| it.traffic.written).sum::<u64>()
            );
            let size: u64 = series.iter().map(|(_, it)| it.size).sum();
            assert_eq!(size, observed.iter().map(|it| it.size).sum::<u64>());
        }
    }

    #[test]
    fn a_place_changes_hands_only_at_a_review_and_to_a_topic_more_than_twice_as_busy() {
        let mut table = Table::default();
        for (old, new, is_review, holder) in [
            (1, 0, false, "old"),
            (10, 20, true, "old"),
            (10, 99, false, "old"),
            (0, 0, true, "new"),
            (0, 0, true, "new"),
        ] {
            table.update(
                &[observe("new", new, 0), observe("old", old, 0)],
                1,
                is_review,
            );
            assert_eq!(table.series()[1].0, holder);
        }
    }
}
