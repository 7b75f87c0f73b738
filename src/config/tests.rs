use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use super::*;

const MANUAL: &str = include_str!("../../docs/configuration.md");

fn refusal(text: &str) -> String {
    text.parse::<Config>().expect_err(text).to_string()
}

fn from_bytes(bytes: &[u8]) -> Result<Config, ConfigError> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    Config::from_file(&file)
}

#[test]
fn the_manual_lists_every_key_and_its_examples_parse() {
    for key in keys::KEYS {
        assert!(
            MANUAL.contains(&format!("| `{}` |", key.name)),
            "{}",
            key.name
        );
    }
    let examples: Vec<_> = MANUAL.split("```toml").skip(1).collect();
    assert!(!examples.is_empty());
    for example in examples {
        example
            .split("```")
            .next()
            .unwrap()
            .parse::<Config>()
            .unwrap();
    }
}

#[test]
fn the_defaults_in_the_manual_and_in_print_are_the_real_ones() {
    let mut printed: Config = DEFAULTS.parse().unwrap();
    let mut documented = BTreeMap::new();
    for row in MANUAL.lines().filter(|line| line.starts_with("| `")) {
        let cells: Vec<_> = row.split('|').map(str::trim).collect();
        let (key, default) = (cells[1].trim_matches('`'), cells[2]);
        assert!(!key.contains('.') || keys::find(key).is_some(), "{key}");
        if key.contains('.') && default.starts_with('`') {
            documented.insert(key, default.trim_matches('`').to_owned());
        }
    }
    let given = std::mem::take(&mut printed.origins.given).into_iter();
    assert_eq!(documented, given.map(|(key, it)| (key, it.value)).collect());
    printed.has_cluster_section = false;
    assert_eq!(format!("{printed:?}"), format!("{:?}", Config::default()));
}

#[test]
fn the_environment_overrides_the_file_and_is_named_when_it_is_wrong() {
    let load = |variables: &[(&str, &str)]| {
        let config: Config = "store.lanes = 3\nstore.retention = '1d'".parse().unwrap();
        config.overridden_by(
            variables
                .iter()
                .map(|(name, value)| (name.into(), value.into())),
        )
    };
    let config = load(&[
        ("MILLRACE_STORE_LANES", "5"),
        ("MILLRACE_STORE_DATA_DIR", "2024"),
        ("MILLRACE_RUNTIME_CORES", "1"),
        ("MILLRACE_CLUSTER_JOIN", r#"["a:1", "b:2"]"#),
        ("MILLRACE_CLUSTER_SERVICE_HOST", "10.0.0.1"),
        ("MILLRACE_TOKEN", "for a client"),
    ])
    .unwrap();
    assert_eq!(
        (config.options.lanes_min, config.data_dir()),
        (5, Path::new("2024"))
    );
    assert_eq!(
        (&config.cores, config.cluster.join.len()),
        (&Some(vec![1]), 2)
    );
    assert!(config.has_cluster_section && config.options.retention_default.is_some());
    for (variable, value, problem) in [
        (
            "MILLRACE_STORE_LANE",
            "5",
            "unknown key; the nearest is store.lanes",
        ),
        (
            "MILLRACE_BROKER_MEMORY",
            "lots",
            "broker.memory: expected a size",
        ),
        ("MILLRACE_BROKER_LISTEN", "", "broker.listen: expected"),
    ] {
        let error = load(&[(variable, value)]).unwrap_err().to_string();
        assert!(
            error.starts_with(&format!("environment variable {variable}: {problem}")),
            "{error}"
        );
    }
}

#[test]
fn values_are_read_with_their_units() {
    let config: Config = r#"
        [broker]
        listen = "[::]:0"
        advertise = "broker-1.example"
        kafka_listen = "off"
        memory = "1.5 GiB"
        max_connections = 1_000
        [runtime]
        cores = "0-2, 5,5"
        spin = "200us"
        [store]
        retention = "7d"
        max_size = "2GB"
    "#
    .parse()
    .unwrap();
    let listen = config.listen.clone().unwrap();
    assert_eq!((&*listen.host, listen.port), ("::", 0));
    assert_eq!(config.advertise.unwrap().port, None);
    assert_eq!(config.kafka_listen, None);
    assert_eq!(config.memory_bytes, Some(3 << 29));
    assert_eq!(config.cores, Some(vec![0, 1, 2, 5, 5]));
    assert_eq!(config.options.connections_max, 1000);
    assert_eq!(
        config.options.spin,
        millrace_runtime::Spin::For(Duration::from_micros(200))
    );
    assert_eq!(
        config.options.retention_default,
        Some(Duration::from_secs(7 * 86_400))
    );
    assert_eq!(config.options.store_bytes_max, Some(2_000_000_000));
}

#[test]
fn an_unknown_name_is_refused_with_its_line_and_the_nearest_valid_one() {
    for (text, message) in [
        (
            "[broker]\n\nlisen = 'a:1'",
            "line 3: broker.lisen: unknown key; the nearest is broker.listen",
        ),
        (
            "[broker]\ndata_dir = 'x'",
            "line 2: broker.data_dir: unknown key; the nearest is store.data_dir",
        ),
        (
            "memory = '1GiB'",
            "line 1: memory: unknown key; the nearest is broker.memory",
        ),
        (
            "[store]\nsegmentSize = '1MiB'",
            "the nearest is store.segment_size",
        ),
        (
            "\n[storage]",
            "line 2: storage: unknown section; the nearest is [store]",
        ),
        ("[[broker]]", "write it once, as [broker]"),
        ("security.users = 'x'", "expected a list"),
        ("security.users = [{ name = 'a b' }]", "a user's name is"),
        (
            "security.users = [{ name = 'a', token = 'x' }]",
            "token_file",
        ),
        (
            "security.users = [{ name = 'a', permissions = ['read'] }]",
            "topic.read",
        ),
        (
            "security.users = [{ name = 'a', token_file = 'x' }]",
            "permissions is required",
        ),
    ] {
        assert!(refusal(text).contains(message), "{}", refusal(text));
    }
}

#[test]
fn a_bad_value_is_refused_with_what_was_expected() {
    for (key, value, message) in [
        ("broker.memory", "1024", "a size with a unit"),
        ("broker.memory", "'1024'", "a size with a unit"),
        (
            "broker.memory",
            "'99999999999999999999GiB'",
            "a size with a unit",
        ),
        ("broker.max_record_size", "'17MiB'", "to 16.0 MiB"),
        ("broker.shutdown_deadline", "30", "a time with a unit"),
        ("broker.idle_timeout", "'0s'", "a time from 1ms"),
        ("broker.max_connections", "-1", "a whole number from 1"),
        ("broker.listen", "'9000'", "HOST:PORT"),
        ("broker.listen", "'a:65536'", "HOST:PORT"),
        ("broker.listen", "'none'", "HOST:PORT"),
        ("broker.advertise", "'0.0.0.0:9000'", "clients can dial"),
        ("broker.advertise", "'a b'", "HOST"),
        (
            "observability.metrics_listen",
            "false",
            "\"off\" is also allowed",
        ),
        ("store.segment_size", "'512KiB'", "from 1.0 MiB"),
        ("store.segment_size", "'100MB'", "a multiple of 4KiB"),
        ("store.data_dir", "''", "a path"),
        ("store.data_dir", "'~/log'", "not expanded"),
        ("runtime.cores", "4", "core numbers"),
        ("runtime.cores", "[]", "core numbers"),
        ("runtime.cores", "'3-1'", "core numbers"),
        ("runtime.cores", "'0-60000,1-2'", "over 1024"),
        ("logging.level", "'loud'", "\"debug\""),
    ] {
        let refusal = refusal(&format!("\n{key} = {value}"));
        assert!(refusal.contains(&format!("line 2: {key}: ")), "{refusal}");
        assert!(refusal.contains(message), "{refusal}");
    }
}

#[test]
fn java_properties_are_told_from_toml_with_a_missing_quote() {
    for text in [
        "# Kafka\nbroker.id=0\nlisteners=PLAINTEXT://:9092\nlog.dirs=/tmp/kafka-logs",
        "broker.id=0\nnum.partitions=1",
        "brokerName = broker-a\nflushDiskType = ASYNC_FLUSH",
    ] {
        assert!(refusal(text).contains("Java properties"), "{text}");
    }
    assert!(refusal("[broker]\nmemory = 1GiB").contains("line 2: invalid TOML in `memory = 1GiB`"));
    assert!(refusal("[broker]\nmemory\u{a0}= '1GiB'").contains("`memory<U+00A0>="));
    assert!(refusal("broker.memory = 1GiB").contains("invalid TOML"));
}

#[test]
fn files_saved_on_windows_are_read() {
    let text = "\u{feff}[store]\r\ndata_dir = 'données'\r\n";
    let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let big_endian = Vec::from_iter(text.encode_utf16().flat_map(u16::to_be_bytes));
    for bytes in [text.as_bytes(), &utf16, &big_endian] {
        assert_eq!(from_bytes(bytes).unwrap().data_dir(), Path::new("données"));
    }
    let latin1 = from_bytes(b"[store]\r\ndata_dir = 'donn\xe9es'").unwrap_err();
    assert_eq!(latin1.line, Some(2));
    assert!(latin1.problem.contains("UTF-8"));
    let utf32 = Vec::from_iter(text.chars().flat_map(|c| u32::from(c).to_le_bytes()));
    let (unmarked, cut_short) = (&utf16[2..], &utf16[..utf16.len() - 1]);
    for bytes in [unmarked, cut_short, &utf32] {
        let problem = from_bytes(bytes).unwrap_err().problem;
        assert!(problem.contains("save it as UTF-8"), "{problem}");
    }
}

#[test]
fn a_mangled_file_is_read_or_refused_at_one_of_its_lines() {
    let example = MANUAL
        .split("```toml")
        .nth(1)
        .unwrap()
        .split("```")
        .next()
        .unwrap();
    for seed in 0..2000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut bytes = example.as_bytes().to_vec();
        for _ in 0..random.usize(1..4) {
            let at = random.usize(..bytes.len());
            bytes[at] = random.choice(*b"\"'[]=.-,#\n\r 09az\0\xc3").unwrap();
        }
        let text = String::from_utf8_lossy(&bytes);
        if let Err(error) = text.parse::<Config>() {
            assert!(
                error.line.unwrap_or(1) <= text.split('\n').count(),
                "seed {seed}"
            );
        }
    }
}
