//! Reading a broker's `/metrics`, and what two readings say of the time between them.

use std::collections::BTreeMap;
use std::io;
use std::time::Instant;

use millrace_shards::STAGES;
use serde::Serialize;

use super::metrics_port::MetricsPort;

/// The labels of one series, by name.
pub type Labels = BTreeMap<String, String>;

/// The value of each series, by its name without `millrace_` and its labels.
pub struct Scrape {
    at: Instant,
    series: BTreeMap<String, BTreeMap<Labels, f64>>,
}

/// The writes' time in one stage.
#[derive(Clone, Debug, Serialize)]
pub struct Stage {
    pub stage: &'static str,
    pub mean_us: f64,
    /// Bounds of buckets, so up to twice the true figures.
    pub p50_us_at_most: f64,
    pub p99_us_at_most: f64,
}

impl Scrape {
    pub fn take(port: &MetricsPort) -> io::Result<Self> {
        let scrape = Self::parse(&port.read()?);
        let scrape = scrape.filter(|scrape| scrape.series.contains_key("build_info"));
        scrape.ok_or_else(|| io::Error::other("it does not serve Millrace's metrics"))
    }

    fn parse(mut text: &str) -> Option<Self> {
        let mut series = BTreeMap::<_, BTreeMap<_, _>>::new();
        // By family, since the parser of a whole page refuses one that ends in a family with no samples.
        while let Ok((rest, family)) = nom_openmetrics::parser::family(text) {
            for sample in &family.samples {
                let name = sample.name().trim_start_matches("millrace_");
                let labels = sample
                    .labels()
                    .iter()
                    .map(|it| (it.name.to_owned(), it.value.clone()));
                series
                    .entry(name.to_owned())
                    .or_default()
                    .insert(labels.collect(), sample.number());
            }
            text = rest;
        }
        let at = Instant::now();
        text.lines()
            .all(|line| line.starts_with('#'))
            .then_some(Self { at, series })
    }

    /// The labels and the value of each series with this name.
    pub fn all(&self, name: &str) -> impl Iterator<Item = (&Labels, f64)> {
        let found = self.series.get(name).into_iter().flatten();
        found.map(|(labels, value)| (labels, *value))
    }

    /// Zero if there is no such series.
    pub fn get(&self, name: &str, labels: &Labels) -> f64 {
        let found = self.series.get(name).and_then(|all| all.get(labels));
        found.copied().unwrap_or(0.0)
    }

    /// How much a counter has risen in each second since `earlier`. A restart counts from zero.
    pub fn rate(&self, earlier: &Self, name: &str, labels: &Labels) -> f64 {
        self.rise(earlier, name, labels) / (self.at - earlier.at).as_secs_f64().max(1e-9)
    }

    fn rise(&self, earlier: &Self, name: &str, labels: &Labels) -> f64 {
        let (now, then) = (self.get(name, labels), earlier.get(name, labels));
        if now < then { now } else { now - then }
    }

    /// Over all shards, since `earlier`. Empty if there were no writes.
    pub fn stages(&self, earlier: &Self) -> Vec<Stage> {
        let summarize = |stage: &'static str| {
            let rises = |suffix: &str| {
                let name = format!("write_stage_seconds_{suffix}");
                let own = self
                    .all(&name)
                    .filter(|it| it.0.get("stage").is_some_and(|it| it == stage));
                Vec::from_iter(own.map(|(labels, _)| (labels, self.rise(earlier, &name, labels))))
            };
            let total = |suffix| rises(suffix).iter().map(|it| it.1).sum::<f64>();
            let mut buckets = BTreeMap::<u64, f64>::new();
            for (labels, rise) in rises("bucket") {
                let seconds: f64 = labels.get("le")?.parse().ok()?;
                *buckets.entry((seconds * 1e6).round() as u64).or_default() += rise;
            }
            let count = Some(total("count")).filter(|count| *count > 0.0)?;
            let bound = |share| Some(*buckets.iter().find(|it| *it.1 >= share * count)?.0 as f64);
            Some(Stage {
                stage,
                mean_us: (total("sum") / count * 1e7).round() / 10.0,
                p50_us_at_most: bound(0.5)?,
                p99_us_at_most: bound(0.99)?,
            })
        };
        STAGES.into_iter().filter_map(summarize).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_is_found_whatever_the_others_hold() {
        let line = r#"lag{group="a\",topic=\"b}\\",topic="t"} 1"#;
        let scrape = Scrape::parse(&format!("{line}\n# TYPE empty gauge\n# EOF\n")).unwrap();
        let (labels, _) = scrape.all("lag").next().unwrap();
        assert_eq!(labels["group"], r#"a",topic="b}\"#);
        assert_eq!((&*labels["topic"], labels.get("opic")), ("t", None));
    }

    #[test]
    fn stages_are_those_of_the_time_between_two_scrapes() {
        let scrape = |fast: u32, all: u32, seconds: f64| {
            let name = "millrace_write_stage_seconds";
            Scrape::parse(&format!(
                "{name}_sum{{stage=\"disk\"}} {seconds}\n{name}_count{{stage=\"disk\"}} {all}\n\
                 {name}_bucket{{le=\"0.000128\",stage=\"disk\"}} {fast}\n\
                 {name}_bucket{{le=\"0.000256\",stage=\"disk\"}} {all}\n# EOF\n"
            ))
            .unwrap()
        };
        let [disk] = &scrape(90, 600, 1.0125).stages(&scrape(0, 500, 1.0))[..] else {
            panic!("only one stage has writes");
        };
        assert_eq!(
            (disk.mean_us, disk.p50_us_at_most, disk.p99_us_at_most),
            (125.0, 128.0, 256.0)
        );
    }
}
