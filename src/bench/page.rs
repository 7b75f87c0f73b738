//! The result of a run as one HTML page, which needs no script and no other file.

use super::latency::{CURVE, Percentiles};
use super::report::Report;
use crate::scrape::Stage;

const WIDTH: f64 = 560.0;
const HEIGHT: f64 = 260.0;
const COLOURS: [&str; 4] = ["#0072b2", "#d55e00", "#009e73", "#666666"];

pub(super) fn render(report: &Report) -> String {
    let measured = &report.measured;
    let latencies = [
        ("ack", measured.ack_latency_us),
        ("end to end", measured.end_to_end_latency_us),
        ("commit", measured.commit_latency_us),
        (
            "floor",
            report.floor.as_ref().and_then(|it| it.pooled.latency_us),
        ),
    ];
    let text = report
        .to_string()
        .replace('&', "&amp;")
        .replace('<', "&lt;");
    format!(
        "<!doctype html>\n<html lang=en><meta charset=utf-8><title>millrace bench</title>\n\
         <style>body{{font-family:sans-serif;margin:2em}}svg{{font-size:12px}}</style>\n\
         <h1>millrace bench</h1>\n{}\n{}\n<pre>{text}</pre></html>\n",
        by_percentile(&latencies),
        by_stage(&measured.stages),
    )
}

/// `drawing` has its origin at the top left of the plot, with margins for its labels.
fn figure(title: &str, height: f64, drawing: &str) -> String {
    let (width, height) = (WIDTH + 180.0, height + 40.0);
    format!(
        "<h2>{title}</h2><svg width={width} height={height} viewBox='-80 -10 {width} {height}'>{drawing}</svg>"
    )
}

fn text(x: f64, y: f64, anchor: &str, colour: &str, words: impl std::fmt::Display) -> String {
    format!("<text x={x:.0} y={y:.0} dy=4 text-anchor={anchor} fill='{colour}'>{words}</text>")
}

/// Both axes are logarithmic: each step to the right is one more nine.
fn by_percentile(latencies: &[(&str, Option<Percentiles>); COLOURS.len()]) -> String {
    let values = || {
        latencies
            .iter()
            .filter_map(|it| it.1)
            .flat_map(|it| it.curve)
    };
    let powers = || values().map(|us| us.max(1.0).log10());
    let (Some(low), Some(high)) = (powers().reduce(f64::min), powers().reduce(f64::max)) else {
        return String::new();
    };
    let (low, high) = (low.floor(), high.floor() + 1.0);
    let x = |percent: f64| -(1.0 - percent / 100.0).log10() / 4.0 * WIDTH;
    let y = |us: f64| (high - us.max(1.0).log10()) / (high - low) * HEIGHT;
    let mut drawing = String::new();
    for us in (low as i32..=high as i32).map(|power| 10_f64.powi(power)) {
        drawing += &format!("<path d='M0 {:.0}h{WIDTH}' stroke='#ddd'/>", y(us));
        drawing += &text(-8.0, y(us), "end", "black", format!("{us} us"));
    }
    for percent in [50.0, 90.0, 99.0, 99.9, 99.99] {
        drawing += &text(
            x(percent),
            HEIGHT + 16.0,
            "middle",
            "black",
            format!("p{percent}"),
        );
    }
    let present =
        (latencies.iter().zip(COLOURS)).filter_map(|(it, colour)| Some((it.0, it.1?, colour)));
    for (row, (name, latency, colour)) in present.enumerate() {
        let points = CURVE.iter().zip(latency.curve);
        let points =
            String::from_iter(points.map(|(at, us)| format!("{:.0},{:.0} ", x(*at), y(us))));
        drawing +=
            &format!("<polyline points='{points}' fill=none stroke='{colour}' stroke-width='2'/>");
        drawing += &text(
            WIDTH + 12.0,
            10.0 + 18.0 * row as f64,
            "start",
            colour,
            name,
        );
    }
    figure("Latency by percentile", HEIGHT, &drawing)
}

fn by_stage(stages: &[Stage]) -> String {
    let Some(longest) = stages.iter().map(|it| it.mean_us.max(1.0)).reduce(f64::max) else {
        return String::new();
    };
    let bar = |(row, stage): (usize, &Stage)| {
        let (y, width) = (24.0 * row as f64, stage.mean_us / longest * WIDTH);
        format!(
            "<rect y={y} width={width:.1} height=18 fill='{}'/>",
            COLOURS[0]
        ) + &text(-8.0, y + 9.0, "end", "black", stage.stage)
            + &text(
                width + 6.0,
                y + 9.0,
                "start",
                "black",
                format!("{} us", stage.mean_us),
            )
    };
    let drawing = String::from_iter(stages.iter().enumerate().map(bar));
    figure(
        "Mean time of a write in the broker",
        24.0 * stages.len() as f64,
        &drawing,
    )
}
