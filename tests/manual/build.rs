//! Gathers the Rust examples of `docs/`, each in a function with the variables that it takes for granted.

use std::path::Path;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=../../docs");
    let mut examples = String::new();
    for entry in fs::read_dir("../../docs")? {
        let path = entry?.path();
        if path.extension().is_none_or(|extension| extension != "md") {
            continue;
        }
        for rest in fs::read_to_string(&path)?.split("```rust\n").skip(1) {
            let code = rest.split("```").next().unwrap_or_default();
            let producer = match code.contains("producer.begin()") {
                true => "TransactionalProducer",
                false => "Producer",
            };
            examples += &format!(
                "// {path:?}\nconst _: () = {{ async fn example(client: Client, mut producer: {producer}, \
                 mut config: Config, options: PopOptions, token: String, database: Database, \
                 running: bool) -> Outcome {{ {{\n{code}}} Ok(()) }} }};\n"
            );
        }
    }
    fs::write(
        Path::new(&env::var("OUT_DIR").unwrap()).join("examples.rs"),
        examples,
    )
}
