//! Charts as SVG, for the page of `--report` and, through `--plot`, for `benches/compare`.

use std::fmt::Display;

use indexmap::IndexMap;
use indicatif::HumanCount;
use serde::Deserialize;

const WIDTH: f64 = 520.0;
const HEIGHT: f64 = 280.0;
const COLOURS: [&str; 6] = [
    "#0072b2", "#56b4e9", "#d55e00", "#e69f00", "#009e73", "#cc79a7",
];

/// Lines on two logarithmic axes.
#[derive(Deserialize)]
pub(super) struct LineChart {
    pub title: String,
    /// The points `(x, y)` of each line, by its name.
    pub series: IndexMap<String, Vec<(f64, f64)>>,
    /// The `x` of each label under the chart.
    pub ticks: IndexMap<String, f64>,
}

impl LineChart {
    /// `None` unless there are points, and all of them fit on logarithmic axes.
    pub fn draw(&self) -> Option<Drawing> {
        let points = || self.series.values().flatten();
        let (left, right) = positive_range(points().map(|point| point.0))?;
        let (bottom, top) = positive_range(points().map(|point| point.1))?;
        let (low, high) = (bottom.log10().floor(), top.log10().floor() + 1.0);
        let span = (right / left).ln().max(f64::EPSILON);
        let x = |value: f64| ((value / left).ln() / span * WIDTH).round_ties_even();
        let y = |value: f64| ((high - value.log10()) / (high - low) * HEIGHT).round_ties_even();

        let mut drawing = Drawing::new(&self.title, HEIGHT);
        for value in (low as i32..=high as i32).map(|power| 10_f64.powi(power)) {
            drawing.add(format!(
                r##"<path d="M0 {}h{WIDTH}" stroke="#ddd"/>"##,
                y(value)
            ));
            let label = match value < 1.0 {
                true => value.to_string(),
                false => HumanCount(value as u64).to_string(),
            };
            drawing.text((-8.0, y(value)), "end", "black", &label);
        }
        for (label, at) in &self.ticks {
            drawing.text((x(*at), HEIGHT + 16.0), "middle", "black", label);
        }
        let colours = COLOURS.iter().cycle();
        for (row, ((name, points), colour)) in self.series.iter().zip(colours).enumerate() {
            let line = points.iter().map(|at| format!("{},{}", x(at.0), y(at.1)));
            let line = Vec::from_iter(line).join(" ");
            drawing.add(format!(
                r#"<polyline points="{line}" fill="none" stroke="{colour}"/>"#
            ));
            drawing.text((WIDTH + 16.0, 18.0 * row as f64), "start", colour, name);
        }
        Some(drawing)
    }
}

fn positive_range(values: impl Iterator<Item = f64> + Clone) -> Option<(f64, f64)> {
    let least = values.clone().reduce(f64::min).filter(|it| *it > 0.0)?;
    Some((least, values.reduce(f64::max)?))
}

/// One horizontal bar for each name. `None` if there are none.
pub(super) fn bar_chart(title: &str, bars: &IndexMap<&str, f64>) -> Option<Drawing> {
    let longest = bars.values().copied().reduce(f64::max)?.max(1.0);
    let mut drawing = Drawing::new(title, 24.0 * bars.len() as f64);
    for (row, (name, value)) in bars.iter().enumerate() {
        let (y, width, colour) = (
            24.0 * row as f64,
            (value / longest * WIDTH).round(),
            COLOURS[0],
        );
        drawing.add(format!(
            r#"<rect y="{y}" width="{width}" height="18" fill="{colour}"/>"#
        ));
        drawing.text((-8.0, y + 9.0), "end", "black", name);
        drawing.text((width + 6.0, y + 9.0), "start", "black", &value.to_string());
    }
    Some(drawing)
}

pub(super) fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;")
}

/// The origin is at the top left of the chart, and labels go in the margins around it.
pub(super) struct Drawing {
    /// With the margins.
    size: (f64, f64),
    elements: String,
}

impl Drawing {
    fn new(title: &str, height: f64) -> Self {
        let mut drawing = Self {
            size: (WIDTH + 260.0, height + 70.0),
            elements: String::new(),
        };
        drawing.text((WIDTH / 2.0, -20.0), "middle", "black", title);
        drawing
    }

    fn add(&mut self, element: String) {
        self.elements += &(element + "\n");
    }

    fn text(&mut self, (x, y): (f64, f64), anchor: &str, colour: &str, words: &str) {
        let (y, words) = (y + 4.0, escape(words));
        self.add(format!(
            r#"<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{words}</text>"#
        ));
    }

    /// An element of an HTML page.
    pub fn inline(&self) -> String {
        self.svg(format_args!(r#"width="{}""#, self.size.0), "")
    }

    /// A file, with a white background so that it can be read on a dark page.
    pub fn standalone(&self) -> String {
        let (width, height) = self.size;
        let background = format!(
            "<rect x=\"-70\" y=\"-40\" width=\"{width}\" height=\"{height}\" fill=\"white\"/>\n"
        );
        self.svg(r#"xmlns="http://www.w3.org/2000/svg""#, &background)
    }

    fn svg(&self, attribute: impl Display, background: &str) -> String {
        let ((width, height), elements) = (self.size, &self.elements);
        format!(
            "<svg {attribute} viewBox=\"-70 -40 {width} {height}\" font-family=\"sans-serif\" \
             font-size=\"12\" stroke-width=\"2\">\n{background}{elements}</svg>\n"
        )
    }
}
