//! The commands of the README and of the manual's walk-through, and the links between the manual's pages.

use std::process::Command;

use crate::support::{
    Broker, Setup, assert_mentions, binary, files_under, has_tool, project_file, run,
};

fn read(name: &str) -> String {
    std::fs::read_to_string(project_file(name)).unwrap()
}

fn command_lines(page: &str) -> impl Iterator<Item = &str> {
    let blocks = page.split("```sh\n").skip(1);
    let lines = blocks.flat_map(|rest| rest.split("```").next().unwrap().lines());
    lines.map(|line| line.split(" #").next().unwrap().trim())
}

fn shell(broker: &Broker, script: &str) -> Command {
    let listener = |name| broker.listener(name).unwrap().to_string();
    let (binary, path) = (binary(), std::env::var("PATH").unwrap());
    let mut shell = Command::new("bash");
    shell
        .args(["-e", "-o", "pipefail", "-c", script])
        .env(
            "PATH",
            format!("{}:{path}", binary.parent().unwrap().display()),
        )
        .env("MILLRACE_SERVER", listener("wire"))
        .env("MILLRACE_METRICS", listener("metrics"))
        .current_dir(broker.setup().dir());
    shell
}

#[test]
fn every_command_of_the_readme_works() {
    if !has_tool("kcat") {
        return;
    }
    let (readme, setup) = (read("README.md"), Setup::new());
    let (mut broker, mut output) = (None, String::new());
    for line in command_lines(&readme) {
        match line {
            // That is what runs this test, and `packaging/check` installs.
            "cargo test --workspace" => assert!(read(".ci/run").contains(line)),
            "cargo install --path . --locked" => {}
            "cargo run --release -- serve" => broker = Some(setup.start()),
            _ => {
                let broker = broker.as_ref().unwrap();
                let kafka = broker.listener("kafka").unwrap().to_string();
                let line = line.replace("127.0.0.1:9092", &kafka);
                output += &run(shell(broker, &line), b"").success();
            }
        }
    }
    assert_mentions(
        &output,
        &["billing", "\n1000\n", "SHARD", "lost 0, duplicated 0"],
    );
}

#[test]
fn every_command_of_the_page_on_two_teams_works() {
    if !has_tool("kcat") {
        return;
    }
    let (page, broker) = (read("docs/teams.md"), Setup::new().start());
    let listener = |name| broker.listener(name).unwrap().to_string();
    // By itself, a command after `!` never stops a script.
    let lines = command_lines(&page).map(|line| match line.strip_prefix("! ") {
        Some(refused) => format!("({refused} 2>&1 || true) | grep NOT_AUTHORIZED\n"),
        None => line.replace("127.0.0.1:9092", &listener("kafka")) + "\n",
    });
    let output = run(shell(&broker, &String::from_iter(lines)), b"").success();
    assert_eq!(output.matches("order 1").count(), 3, "{output}");
    broker.wait_for_log(r#"operation="describe" resource="group" name="shop.billing""#);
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
