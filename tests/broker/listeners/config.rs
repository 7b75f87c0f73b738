//! What `millrace config` says of listeners.

use crate::support::{Authority, Exit, Setup, assert_mentions, millrace, run};

const OUTSIDE: &str =
    "[[listeners]]\nname = 'out'\nprotocol = 'kafka'\nlisten = '127.0.0.1:19092'\n";
const SECURITY: &str = "[security]\ntls_cert = 'security.tls_cert'\ntls_key = 'security.tls_key'\n";

/// `millrace config print`, beside the files that [`SECURITY`] names.
fn print(setup: &Setup, file: impl AsRef<[u8]>, variable: Option<&str>) -> Exit {
    std::fs::write(setup.dir().join("m.toml"), file).unwrap();
    let mut command = millrace(&["config", "print", "--config", "m.toml"]);
    command.current_dir(setup.dir());
    command.envs(variable.map(|value| ("MILLRACE_LISTENERS", value)));
    run(command, b"")
}

#[test]
fn listeners_are_printed_with_their_sources_and_can_be_read_again() {
    let setup = Authority::new("ours").secure(Setup::new());
    let file = format!("{OUTSIDE}{SECURITY}");
    let printed = print(&setup, &file, None).success();
    let table = "[[listeners]]\nname = \"out\"  # line 2\nprotocol = \"kafka\"  # line 3\n\
                 listen = \"127.0.0.1:19092\"  # line 4\n# advertise is not set\ntls = true\n";
    assert_mentions(&printed, &[table]);
    let again = print(&setup, &printed, None).success();
    assert_eq!(again.parse::<toml::Table>(), printed.parse());
    let from_windows = format!("\u{feff}{}", file.replace('\n', "\r\n"));
    assert_eq!(print(&setup, from_windows, None).success(), printed);

    let variable = "[{ name = 'pod', protocol = 'wire', listen = '127.0.0.1:19000' }]";
    let printed = print(&setup, &file, Some(variable)).success();
    assert_mentions(&printed, &["name = \"pod\"  # MILLRACE_LISTENERS\n"]);
    assert!(!printed.contains("19092"));
    let refused = print(&setup, "", Some(&variable.replace("19000", "9092")));
    let cause = "variable MILLRACE_LISTENERS: listeners.pod.listen: 127.0.0.1:9092 is also taken";
    assert_mentions(refused.failure(), &[cause]);
    assert_mentions(print(&setup, "", Some("pod")).failure(), &["expected TOML"]);
}

#[test]
fn a_listener_that_cannot_work_is_refused_with_its_line_and_the_cause() {
    let setup = Authority::new("ours").secure(Setup::new());
    let with = |rest: &str| format!("{OUTSIDE}{rest}");
    let changed = |from, to| OUTSIDE.replace(from, to);
    let own = "tls_cert = 'security.tls_cert'\ntls_key = 'security.tls_key'\n";
    #[rustfmt::skip]
    let cases = [
        (with(&changed("19092", "19093")), "line 6: listeners.out.name: another listener has this name"),
        (with(&changed("'out'", "'in'")), "line 8: listeners.in.listen: 127.0.0.1:19092 is also taken by listeners.out.listen"),
        (changed("19092", "9000"), "line 4: listeners.out.listen: 127.0.0.1:9000 is also taken by broker.listen"),
        (changed("127.0.0.1", "0.0.0.0"), "wildcard address 0.0.0.0:19092; set listeners.out.advertise"),
        (with("advertise = '127.0.0.1:9092'"), "line 5: listeners.out.advertise: the listener kafka advertises"),
        (with("advertise = '0.0.0.0'"), "an address that clients can dial"),
        (changed("'out'", "'kafka'"), "line 2: listeners.name: \"kafka\" is kept"),
        (changed("'out'", "'Out side'"), "1 to 32 of a-z"),
        (changed("name = 'out'\n", ""), "line 1: listeners: each listener needs a name"),
        (changed("protocol = 'kafka'\n", ""), "line 1: listeners.out.protocol: is required"),
        (changed("'kafka'", "'amqp'"), "line 3: listeners.out.protocol: expected one of [\"wire\", \"kafka\", "),
        (with("port = 1"), "line 5: listeners.out.port: unknown key"),
        (changed("[[listeners]]", "[listeners]"), "double brackets"),
        (changed("listeners", "listener"), "under [[listeners]]"),
        (OUTSIDE.repeat(17), "16 is the most"),
        ("listeners = ['PLAINTEXT://:9092']".into(), "expected a table"),
        (with("tls = true"), "line 5: listeners.out.tls: TLS needs a certificate"),
        (with("tls_client_ca = 'ca.pem'"), "listeners.out.tls_client_ca: TLS needs a certificate"),
        (with("tls_cert = 'x'"), "listeners.out.tls_key: is required with listeners.out.tls_cert"),
        (with("tls_cert = 'x'\ntls_key = 'x'"), "line 5: listeners.out.tls_cert: the file cannot be read"),
        (with(&format!("{own}tls = false")), "listeners.out.tls_cert: has no use with tls = false"),
        (with(&format!("{own}tls_client_auth = 'optional'")), "listeners.out.tls_client_ca: is required"),
        (with(&format!("{own}tls_client_ca = 'm.toml'")), "line 7: listeners.out.tls_client_ca: "),
        (with("tls = 'optional'"), "line 5: listeners.out.tls: only RocketMQ's listeners take both"),
        (changed("'kafka'", "'rocketmq'") + &format!("{own}tls = 'optional'\ntls_client_ca = 'ca.pem'"), "listeners.out.tls: a client without TLS would need no certificate"),
        ("broker = { rocketmq_listen = '127.0.0.1:9876', rocketmq_tls = true }".into(), "broker.rocketmq_tls: TLS needs a certificate"),
        ("broker.rocketmq_grpc_advertise = 'host'".into(), "broker.rocketmq_grpc_advertise: has no use"),
        ("broker.kafka_tls = true".into(), "broker.kafka_tls: TLS needs a certificate"),
        ("broker = { listen = 'off', tls = false }".into(), "broker.tls: has no use"),
        ("observability.metrics_tls = true".into(), "observability.metrics_tls: TLS needs a certificate"),
    ];
    for (file, cause) in cases {
        assert_mentions(print(&setup, file, None).failure(), &[cause]);
    }
}
