//! `millrace top`: what nodes are doing now, from the difference between two scrapes of each.

mod screen;
mod view;

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use self::screen::Screen;
use self::view::View;
use crate::cli::metrics_port::MetricsPort;
use crate::cli::output::{Outcome, json_line, printable, printing};
use crate::cli::scrape::Scrape;
use crate::cli::security::SecurityArgs;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A node's observability.metrics_listen, after https:// if it has TLS; repeat it, or join with commas, for several
    #[arg(
        long,
        value_name = "HOST:PORT",
        value_delimiter = ',',
        default_value = "127.0.0.1:9100"
    )]
    #[arg(env = "MILLRACE_METRICS")]
    metrics: Vec<String>,
    /// The time over which rates are taken
    #[arg(long, value_name = "DURATION", default_value = "1s", value_parser = parse_interval)]
    interval: Duration,
    /// Print this many views, one after another, in place of a live screen
    #[arg(long, value_name = "N")]
    count: Option<usize>,
    /// Print one JSON object for each node and view
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    security: SecurityArgs,
}

fn parse_interval(text: &str) -> Result<Duration, String> {
    let interval = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    match (Duration::from_millis(100)..=Duration::from_secs(3600)).contains(&interval) {
        true => Ok(interval),
        false => Err("it must be from 100ms to 1h".into()),
    }
}

struct Node {
    address: String,
    port: MetricsPort,
    last: Option<Scrape>,
}

impl Node {
    /// After a gap, rates are over all of it. The first view has none.
    fn sample(&mut self) -> Result<View, String> {
        let scrape = Scrape::take(&self.port)
            .map_err(|error| format!("cannot read {}: {error}", self.address))?;
        let view = View::new(
            &self.address,
            &scrape,
            self.last.as_ref().unwrap_or(&scrape),
        );
        self.last = Some(scrape);
        Ok(view)
    }
}

pub fn run(args: Args) -> Outcome {
    let access = args.security.config(&[""; 0])?;
    let node = |address: String| {
        MetricsPort::new(&address, access.credentials.as_ref(), access.tls.as_ref()).map(|port| {
            Node {
                address,
                port,
                last: None,
            }
        })
    };
    let mut nodes = Result::<Vec<_>, _>::from_iter(args.metrics.into_iter().map(node))?;
    let problems = Vec::from_iter(nodes.iter_mut().filter_map(|node| node.sample().err()));
    if problems.len() == nodes.len() {
        let problem = &problems[0];
        return Err(
            format!("{problem}; give --metrics the broker's observability.metrics_listen").into(),
        );
    }
    if args.count.is_none() && !args.json && io::stdout().is_terminal() {
        let screen = Screen::open()?;
        let mut text = b"Measuring...".to_vec();
        while screen.show(&String::from_utf8_lossy(&text), args.interval)? {
            text.clear();
            print(&mut text, &mut nodes, false)?;
        }
        return Ok(());
    }
    printing(|out| {
        for _ in 0..args.count.unwrap_or(usize::MAX) {
            std::thread::sleep(args.interval);
            print(out, &mut nodes, args.json)?;
            out.flush()?;
        }
        Ok(())
    })
}

fn print(out: &mut impl Write, nodes: &mut [Node], as_json: bool) -> io::Result<()> {
    nodes
        .iter_mut()
        .try_for_each(|node| match (node.sample(), as_json) {
            (Ok(view), true) => json_line(out, &view),
            (Ok(view), false) => view.print(out),
            (Err(error), true) => json_line(
                out,
                &serde_json::json!({ "node": node.address, "error": error }),
            ),
            (Err(error), false) => writeln!(out, "{}\n", printable(&error)),
        })
}
