//! libFuzzer around the harness that `MILLRACE_FUZZ` names. `fuzz/run` builds and starts it.

#![no_main]

#[path = "../../tests/fuzz/harness/mod.rs"]
mod harness;

use std::path::Path;
use std::sync::LazyLock;
use std::{env, fs};

static TARGET: LazyLock<&harness::Target> =
    LazyLock::new(|| harness::find(&env::var("MILLRACE_FUZZ").expect("MILLRACE_FUZZ is not set")));

fn write_seeds() {
    if let Some(corpus) = env::var_os("MILLRACE_FUZZ_SEEDS") {
        for (number, seed) in (TARGET.seeds)().iter().enumerate() {
            fs::write(Path::new(&corpus).join(format!("seed-{number}")), seed).unwrap();
        }
    }
}

libfuzzer_sys::fuzz_target!(init: write_seeds(), |input: &[u8]| {
    TARGET.run(input);
});
