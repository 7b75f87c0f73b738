//! The last metrics that the shards reported, as a scrape encodes them.

use std::sync::{Arc, Mutex, PoisonError};

use millrace_broker::api::{Histogram, STAGES};
use millrace_runtime::{Metric, MetricKind};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, MetricEncoder, NoLabelSet};
use prometheus_client::metrics::MetricType::{self, Counter as Total, Gauge};
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;

/// The labels whose values no client chooses. Any other is taken for a name.
const NAMELESS_LABELS: [&str; 6] = ["api", "kind", "lane", "limit", "reason", "shard"];

/// One shard's answer to a scrape.
pub struct Reading {
    pub shard: usize,
    pub samples: Vec<Metric>,
    pub stages: [Histogram; STAGES.len()],
}

#[derive(Debug, Default)]
struct Scrape {
    /// In the order of their names.
    samples: Vec<Metric>,
    stages: Vec<(usize, [Histogram; STAGES.len()])>,
}

/// The readings of the last refresh. Only threads that are not shards touch it.
#[derive(Clone, Debug, Default)]
pub struct Latest(Arc<Mutex<Scrape>>);

impl Latest {
    pub fn set(
        &self,
        readings: impl Iterator<Item = Reading>,
        of_node: Vec<Metric>,
        with_names: bool,
    ) {
        let mut scrape = Scrape {
            samples: of_node,
            stages: Vec::new(),
        };
        for reading in readings {
            scrape.samples.extend(reading.samples);
            scrape.stages.push((reading.shard, reading.stages));
        }
        let is_nameless = |it: &Metric| {
            it.labels
                .iter()
                .all(|(label, _)| NAMELESS_LABELS.contains(label))
        };
        scrape.samples.retain(|it| with_names || is_nameless(it));
        scrape.samples.sort_by_key(|sample| sample.name);
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = scrape;
    }
}

fn encode_value(kind: MetricType, value: u64, encoder: MetricEncoder<'_>) -> std::fmt::Result {
    match kind {
        Total => ConstCounter::new(value).encode(encoder),
        _ => ConstGauge::new(value).encode(encoder),
    }
}

impl Collector for Latest {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> std::fmt::Result {
        let Scrape { samples, stages } = &*self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let name = "millrace_write_stage_seconds";
        let help = "Time of writes in each stage";
        let mut metric = encoder.encode_descriptor(name, help, None, MetricType::Histogram)?;
        for (shard, histograms) in stages {
            for (stage, it) in STAGES.iter().zip(histograms) {
                let labels = [("shard", shard.to_string()), ("stage", stage.to_string())];
                let (sum, mut encoder) = (it.sum.as_secs_f64(), metric.encode_family(&labels)?);
                encoder.encode_histogram::<NoLabelSet>(sum, it.count(), &it.buckets(), None)?;
            }
        }
        for family in samples.chunk_by(|one, other| one.name == other.name) {
            let Metric { name, help, .. } = family[0];
            let kind = match family[0].kind {
                MetricKind::Counter => Total,
                MetricKind::Gauge => Gauge,
            };
            let name = format!("millrace_{name}");
            let mut metric = encoder.encode_descriptor(&name, help, None, kind)?;
            if family[0].labels.is_empty() {
                encode_value(kind, family[0].value, metric)?;
                continue;
            }
            for Metric { value, labels, .. } in family {
                encode_value(kind, *value, metric.encode_family(labels)?)?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn without_names_only_series_with_known_labels_are_kept() {
        let kept = |with_names| {
            let of_lane = |name| Metric::gauge(name, "", 1).label("lane", 0);
            let samples = vec![
                of_lane("a"),
                of_lane("b").label("topic", "payroll"),
                of_lane("c").label("a_label_of_the_future", "payroll"),
            ];
            let latest = Latest::default();
            latest.set(std::iter::empty(), samples, with_names);
            Vec::from_iter(latest.0.lock().unwrap().samples.iter().map(|it| it.name))
        };
        assert_eq!(kept(true), ["a", "b", "c"]);
        assert_eq!(kept(false), ["a"]);
    }
}
