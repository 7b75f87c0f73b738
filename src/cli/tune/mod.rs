//! `millrace tune`: reads the host, measures its floor, and writes advice. It changes nothing.

mod advice;
mod topology;

use std::fmt::Write as _;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use serde::Serialize;

use self::advice::{Advice, Profile, advise, spell};
use self::topology::Topology;
use crate::cli::bench::floor::{Bounds, Figures, Samples, Shape};
use crate::cli::bench::machine::Machine;
use crate::cli::output::{Outcome, json_line, printing};

const CONFIG_FILE: &str = "millrace.tuned.toml";
const SCRIPT_FILE: &str = "millrace-host.sh";

#[derive(Debug, clap::Args)]
pub struct Args {
    #[arg(long, value_enum, default_value = "latency")]
    profile: Profile,
    /// A directory on the disk that will hold the data
    #[arg(long, default_value = ".")]
    dir: PathBuf,
    /// That disk, such as nvme0n1 [default: the one under --dir]
    #[arg(long, value_name = "NAME")]
    disk: Option<String>,
    /// The network card that clients use [default: every one that is up]
    #[arg(long, value_name = "NAME")]
    card: Option<String>,
    /// Where to write the configuration and the script. Neither may exist yet
    #[arg(long, value_name = "DIR", default_value = ".")]
    out: PathBuf,
    /// Read a copy of another host's /sys and /proc, and measure nothing
    #[arg(long, value_name = "DIR", conflicts_with = "dir")]
    root: Option<PathBuf>,
    /// Do not measure the floor, which writes up to 1 GiB to --dir for some seconds
    #[arg(long)]
    no_floor: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    profile: Profile,
    #[serde(flatten)]
    advice: Advice,
    floor: Option<Figures>,
    file_system: Option<String>,
    host: Topology,
}

pub fn run(args: Args) -> Outcome {
    let [config, script] = [CONFIG_FILE, SCRIPT_FILE].map(|name| args.out.join(name));
    if let Some(taken) = [&config, &script].into_iter().find(|path| path.exists()) {
        return Err(format!("{taken:?} exists; remove it, or choose another --out").into());
    }
    let report = inspect_host(&args)?;
    std::fs::create_dir_all(&args.out)
        .map_err(|error| format!("cannot make {:?}: {error}", args.out))?;
    for (path, text) in [(&config, report.config()), (&script, report.script())] {
        std::fs::write(path, text).map_err(|error| format!("cannot write {path:?}: {error}"))?;
    }
    printing(|out| match args.json {
        true => Ok(json_line(out, &report)?),
        false => Ok(writeln!(
            out,
            "{}\nWrote {config:?}, for `millrace serve --config`,\nand {script:?}, to review and run as root.",
            report.explanation()
        )?),
    })
}

fn inspect_host(args: &Args) -> Result<Report, String> {
    let unusable = |error| format!("cannot use --dir {:?}: {error}", args.dir);
    let (mut disk, mut file_system, mut discards) = (args.disk.clone(), None, false);
    if args.root.is_none() {
        file_system = Some(
            Machine::describe(&args.dir, 0)
                .map_err(unusable)?
                .file_system,
        );
        let device = rustix::fs::stat(&args.dir)
            .map_err(|it| unusable(it.into()))?
            .st_dev;
        let device = format!(
            "{}:{}",
            rustix::fs::major(device),
            rustix::fs::minor(device)
        );
        let mounts = std::fs::read_to_string("/proc/self/mountinfo").unwrap_or_default();
        discards = advice::discards(&mounts, &device);
        disk.get_or_insert(device);
    }
    let root = args.root.as_deref().unwrap_or(Path::new("/"));
    let host = Topology::read(root, disk.as_deref(), args.card.as_deref())?;
    if let Some(disk) = args.disk.as_ref().filter(|_| host.disks.is_empty()) {
        return Err(format!("there is no disk {disk:?}"));
    }
    let advice = advise(&host, args.profile, file_system.as_deref(), discards);
    let measure = || {
        let broker_core = advice.cores[0];
        let other = host.allowed.iter().find(|cpu| !advice.cores.contains(cpu));
        let bounds = Bounds {
            broker_core,
            load_core: other.copied().unwrap_or(broker_core),
            shape: Shape::LONE,
            time: Duration::from_secs(1),
            min_free_bytes: 1 << 30,
        };
        // Already unlinked, so that nothing is left however this ends.
        let file = tempfile::tempfile_in(&args.dir)?;
        let path = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&file));
        Samples::measure(bounds, path.as_ref(), &AtomicBool::new(false)).map(|it| it.figures())
    };
    let floor = (args.root.is_none() && !args.no_floor).then(measure);
    Ok(Report {
        profile: args.profile,
        floor: floor.transpose().map_err(unusable)?,
        advice,
        file_system,
        host,
    })
}

impl Report {
    fn cores(&self) -> String {
        spell(self.advice.cores.iter().copied())
    }

    fn config(&self) -> String {
        let (settings, reason) = (self.profile.settings(), &self.advice.reason);
        format!(
            "{settings}# Chosen for this host: {reason}.\ncores = \"{}\"\n",
            self.cores()
        )
    }

    fn script(&self) -> String {
        let mut text =
            "#!/bin/sh\n# Changes for Millrace's host. Review them, then run this as root.\n\
                        # They last until the next boot.\nset -u\n"
                .to_owned();
        for finding in &self.advice.findings {
            _ = writeln!(text, "\n# {}", finding.problem);
            finding
                .commands
                .iter()
                .for_each(|command| _ = writeln!(text, "{command}"));
        }
        text
    }

    fn explanation(&self) -> String {
        let mut text = format!("Shards on CPUs {}: {}.\n", self.cores(), self.advice.reason);
        if let Some((floor, latency)) = self
            .floor
            .as_ref()
            .and_then(|it| Some((it, it.bare.latency_us?)))
        {
            _ = writeln!(
                text,
                "The floor: a round trip with one durable write takes {} us (p99 {} us), and the disk \
                 writes {} MB/s durably.",
                latency.p50, latency.p99, floor.preallocated_megabytes_per_second
            );
        }
        text += match self.advice.findings.is_empty() {
            true => "\nNothing was found that costs latency.\n",
            false => "\nWhat costs latency:\n",
        };
        for finding in &self.advice.findings {
            let mended = if finding.commands.is_empty() {
                ""
            } else {
                " (in the script)"
            };
            _ = writeln!(text, "- {}{mended}", finding.problem);
        }
        text
    }
}
