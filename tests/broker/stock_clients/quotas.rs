//! Quotas as `kafka-configs` and Java's Admin set them, and as Java's clients feel them.

use super::driver::Library;
use crate::support::{Setup, assert_mentions};

#[test]
fn kafkas_tools_set_quotas_and_its_clients_report_their_throttle_times() {
    let Some(library) = Library::install("kafka-quotas") else {
        return;
    };
    let broker = Setup::new().start();
    let mut java = library.start(&[&broker.listener("kafka").unwrap().to_string()], &[]);
    for entity in [
        "--entity-type users --entity-name ann",
        "--entity-type users --entity-name ann --entity-type clients --entity-default",
    ] {
        let mut tool = |action: &str| java.ask(&format!("kafka-configs {entity} {action}"));
        let added = tool("--alter --add-config producer_byte_rate=1024,request_percentage=12.5");
        assert_mentions(&added, &["Completed updating"]);
        tool("--alter --delete-config producer_byte_rate");
        let described = tool("--describe");
        assert_mentions(&described, &["'ann'", "request_percentage=12.5"]);
        assert!(!described.contains("producer_byte_rate"), "{described}");
    }
    let listed = broker.cli(&["quota", "list"], b"").success();
    assert_eq!(listed.matches("12.5%").count(), 2, "{listed}");

    for key in ["producer_byte_rate", "consumer_byte_rate"] {
        assert_eq!(java.ask(&format!("limit slow {key} 10000")), "ok 10000.0");
    }
    java.ask("limit slow controller_mutation_rate 0.1");
    let mut throttle_ms = |command| java.ask(command)[3..].parse::<u32>().unwrap();
    assert_eq!(throttle_ms("create slow t 20"), 0);
    assert!((1..200_000).contains(&throttle_ms("create slow refused 1")));
    assert_eq!(throttle_ms("produce free t 40000"), 0);
    assert_eq!(throttle_ms("consume free t"), 0);
    // A consumer that closes waits for its pause to end, so that one is short.
    assert!((1..3100).contains(&throttle_ms("consume slow t")));
    assert!((1..50_000).contains(&throttle_ms("produce slow t 500000")));
}
