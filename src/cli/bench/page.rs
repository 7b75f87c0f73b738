//! The result of a run as one HTML page, which needs no script and no other file.

use super::latency::{CURVE, Percentiles};
use super::plot::{LineChart, bar_chart, escape};
use super::report::Report;

pub(super) fn render(report: &Report) -> String {
    let stages = report
        .measured
        .stages
        .iter()
        .map(|it| (it.stage, it.mean_us));
    let by_stage = bar_chart(
        "Mean time of a write in the broker, in us",
        &stages.collect(),
    );
    let charts = [by_percentile(report).draw(), by_stage];
    let charts = String::from_iter(charts.iter().flatten().map(|chart| chart.inline()));
    format!(
        "<!doctype html>\n<html lang=en><meta charset=utf-8><title>millrace bench</title>\n\
         <style>body{{font-family:sans-serif;margin:2em}}</style>\n\
         <h1>millrace bench</h1>\n{charts}<pre>{}</pre></html>\n",
        escape(&report.to_string())
    )
}

/// Each step to the right is one more nine.
fn by_percentile(report: &Report) -> LineChart {
    let measured = &report.measured;
    let latencies = [
        ("ack", measured.ack_latency_us),
        ("end to end", measured.end_to_end_latency_us),
        ("commit", measured.commit_latency_us),
        (
            "floor",
            report
                .floor
                .as_ref()
                .and_then(|it| it.pooled.bare.latency_us),
        ),
    ];
    let x = |percent: f64| 100.0 / (100.0 - percent);
    let line = |(name, latency): (&str, Option<Percentiles>)| {
        let points = CURVE
            .iter()
            .zip(latency?.curve)
            .map(|(at, us)| (x(*at), us.max(1.0)));
        Some((name.to_owned(), points.collect()))
    };
    let ticks = [50.0, 90.0, 99.0, 99.9, 99.99].map(|at| (format!("p{at}"), x(at)));
    LineChart {
        title: "Latency by percentile, in us".into(),
        series: latencies.into_iter().filter_map(line).collect(),
        ticks: ticks.into(),
    }
}
