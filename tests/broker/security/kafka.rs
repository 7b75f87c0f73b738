//! SASL, raw and through stock clients.

use kafka_protocol::messages::{SaslAuthenticateRequest, SaslHandshakeRequest};
use millrace_client::TopicOptions;

use super::{start, token_of, with_users};
use crate::stock_clients::driver::Library;
use crate::support::kafka::{Kafka, text};
use crate::support::{Authority, Broker, Setup, eventually};

const SASL_AUTHENTICATION_FAILED: i16 = 58;

/// With PLAIN. Returns the error code.
pub fn log_in(client: &mut Kafka, user: &str, token: &str) -> i16 {
    let plain = SaslHandshakeRequest::default().with_mechanism(text("PLAIN"));
    assert_eq!(client.call(1, &plain).error_code, 0);
    let proof = format!("\0{user}\0{token}").into();
    let request = SaslAuthenticateRequest::default().with_auth_bytes(proof);
    client.call(2, &request).error_code
}

pub fn session(broker: &Broker, user: &str) -> Kafka {
    let mut client = broker.kafka();
    assert_eq!(log_in(&mut client, user, &token_of(user)), 0);
    client
}

#[test]
fn a_wrong_token_or_mechanism_is_refused() {
    let broker = start();
    for (user, token) in [("root", "wrong"), ("nobody", &*token_of("root"))] {
        let mut client = broker.kafka();
        assert_eq!(log_in(&mut client, user, token), SASL_AUTHENTICATION_FAILED);
        client.assert_closed();
    }
    let other = SaslHandshakeRequest::default().with_mechanism(text("GSSAPI"));
    let reply = broker.kafka().call(1, &other);
    assert_eq!((reply.error_code, reply.mechanisms.len()), (33, 3));
}

fn settings(library: &str, mechanism: &str, authority: &str) -> Vec<String> {
    let token = token_of("app");
    let module = if mechanism == "PLAIN" {
        "plain.Plain"
    } else {
        "scram.Scram"
    };
    let lines = match library {
        "java" => format!(
            "security.protocol=SASL_SSL\nsasl.mechanism={mechanism}\nssl.truststore.type=PEM\n\
             ssl.truststore.location={authority}\nsasl.jaas.config=org.apache.kafka.common.\
             security.{module}LoginModule required username=\"app\" password=\"{token}\";"
        ),
        "kafka-python" => format!(
            "security_protocol=SASL_SSL\nsasl_mechanism={mechanism}\nssl_cafile={authority}\n\
             sasl_plain_username=app\nsasl_plain_password={token}"
        ),
        _ => format!(
            "security.protocol=SASL_SSL\nsasl.mechanism={mechanism}\nssl.ca.location={authority}\n\
             sasl.username=app\nsasl.password={token}"
        ),
    };
    lines.lines().map(String::from).collect()
}

/// Writes a record with each mechanism, and reads them all in a group.
fn over_tls_with_each_mechanism(library: &Library) {
    let users = [("root", "*"), ("app", "topic.read,topic.write,group")];
    let setup = with_users(Authority::new("ours").secure(Setup::new()), &users);
    let broker = setup.start();
    let root = super::tls::connect(&broker, "root", |_| ()).unwrap();
    root.create_topic("t", TopicOptions::new().partitions(1))
        .unwrap();
    let bootstrap = broker.listener("kafka").unwrap().to_string();
    let authority = setup.dir().join("ca.pem").display().to_string();
    let start = |arguments: &[&str], mechanism| {
        let settings = settings(library.name, mechanism, &authority);
        library.start(
            arguments,
            &Vec::from_iter(settings.iter().map(String::as_str)),
        )
    };
    for mechanism in ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"] {
        let mut producer = start(&["produce", &bootstrap, "t"], mechanism);
        producer.send(&format!("1700000000000\tkey\t{mechanism}\t"));
        eventually("an acknowledgement", || producer.said("ack").len() == 1);
        producer.close();
    }
    let mut consumer = start(&["consume", &bootstrap, "t", "g"], "SCRAM-SHA-512");
    eventually("three records", || consumer.said("record").len() == 3);
    assert_eq!(broker.metric("millrace_failed_logins_total"), 0.0);
}

macro_rules! stock_clients {
    ($($test:ident: $name:literal),*) => {$(
        #[test]
        fn $test() {
            Library::install($name).inspect(over_tls_with_each_mechanism);
        }
    )*};
}

stock_clients!(
    librdkafka_logs_in_over_tls: "librdkafka",
    kcat_logs_in_over_tls: "kcat",
    java_logs_in_over_tls: "java",
    kafka_python_logs_in_over_tls: "kafka-python"
);
