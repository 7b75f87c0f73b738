//! The README's commands, and the links between the manual's pages.

use std::process::Command;

use crate::support::{Setup, assert_mentions, binary, files_under, has_tool, project_file, run};

fn read(name: &str) -> String {
    std::fs::read_to_string(project_file(name)).unwrap()
}

#[test]
fn every_command_of_the_readme_works() {
    if !has_tool("kcat") {
        return;
    }
    let (readme, setup) = (read("README.md"), Setup::new());
    let blocks = readme
        .split("```sh\n")
        .skip(1)
        .filter_map(|rest| rest.split("```").next());
    let (mut broker, mut output) = (None, String::new());
    for line in blocks
        .flat_map(str::lines)
        .map(|line| line.split(" #").next().unwrap().trim())
    {
        match line {
            // That is what runs this test, and `packaging/check` installs.
            "cargo test --workspace" => assert!(read(".ci/run").contains(line)),
            "cargo install --path . --locked" => {}
            "cargo run --release -- serve" => broker = Some(setup.start()),
            _ => {
                let listener = |name| broker.as_ref().unwrap().listener(name).unwrap().to_string();
                let path = format!(
                    "{}:{}",
                    binary().parent().unwrap().display(),
                    std::env::var("PATH").unwrap()
                );
                let mut shell = Command::new("bash");
                shell.args([
                    "-o",
                    "pipefail",
                    "-c",
                    &line.replace("127.0.0.1:9092", &listener("kafka")),
                ]);
                shell.env("PATH", path).current_dir(setup.dir());
                shell
                    .env("MILLRACE_SERVER", listener("wire"))
                    .env("MILLRACE_METRICS", listener("metrics"));
                output += &run(shell, b"").success();
            }
        }
    }
    assert_mentions(
        &output,
        &["billing", "\n1000\n", "SHARD", "lost 0, duplicated 0"],
    );
}

#[test]
fn every_link_of_the_manual_leads_to_a_page_and_a_heading() {
    let pages = [
        files_under(&project_file("docs")),
        files_under(&project_file("tuning")),
    ]
    .concat();
    let pages = pages
        .into_iter()
        .filter(|path| path.extension().is_some_and(|it| it == "md"));
    let anchor = |heading: &str| {
        let words = heading
            .trim_start_matches(['#', ' '])
            .to_lowercase()
            .replace(' ', "-");
        words.replace(|it: char| !it.is_alphanumeric() && !"-_".contains(it), "")
    };
    for page in pages.chain([project_file("README.md")]) {
        let text = std::fs::read_to_string(&page).unwrap();
        let links = text
            .split("](")
            .skip(1)
            .filter_map(|rest| rest.split(')').next());
        for link in links.filter(|link| !link.starts_with("http")) {
            let (file, heading) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() {
                page.clone()
            } else {
                page.with_file_name(file)
            };
            let has_heading = |text: String| {
                text.lines()
                    .any(|line| line.starts_with('#') && anchor(line) == heading)
            };
            let is_there =
                heading.is_empty() || std::fs::read_to_string(&target).is_ok_and(has_heading);
            assert!(target.exists() && is_there, "{page:?} links to {link}");
        }
    }
}
