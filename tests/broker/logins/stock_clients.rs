//! Stock Kafka clients log in by certificate and by OAuth, and log in again.

use millrace_client::{TopicOptions, UserOptions};

use super::certificates::{asking_for_certificates, connect};
use super::with_names;
use crate::security::{self, token_of, with_users};
use crate::stock_clients::driver::{Driver, Library};
use crate::support::issuer::{Issuer, Key};
use crate::support::{Authority, Broker, Setup, eventually};

const APP: &str = "topic.read,topic.write,group";

fn start(library: &Library, broker: &Broker, mode: &str, rest: &[&str], settings: &str) -> Driver {
    let bootstrap = broker.listener("kafka").unwrap().to_string();
    let arguments = [&[mode, &bootstrap], rest].concat();
    library.start(&arguments, &Vec::from_iter(settings.lines()))
}

/// Writes records to `t` until `is_enough`, while a group reads them all.
fn exchange(library: &Library, broker: &Broker, settings: &str, is_enough: impl Fn() -> bool) {
    let mut producer = start(library, broker, "produce", &["t"], settings);
    let mut consumer = start(library, broker, "consume", &["t", "g"], settings);
    let mut sent = 0;
    eventually("enough records", || {
        sent = 1 + producer.send("1700000000000\tkey\tvalue\t");
        eventually("an acknowledgement", || {
            assert_eq!(producer.said("failed"), [""; 0]);
            producer.said("ack").len() == sent
        });
        is_enough()
    });
    eventually("every record", || consumer.said("record").len() >= sent);
    assert_eq!(broker.metric("millrace_failed_logins_total"), 0.0);
}

fn by_certificate(library: &Library) {
    let ours = Authority::new("ours");
    let setup = with_names(
        asking_for_certificates(&ours, Setup::new()),
        &[("root", "*"), ("app", APP)],
    );
    let broker = setup.start();
    let root = connect(&broker, Some(&ours.issue_client(Some("root"))), None).unwrap();
    root.create_topic("t", TopicOptions::new().partitions(2))
        .unwrap();
    let settings = |name: &str| {
        let (authority, own) = (setup.dir().join("ca.pem"), setup.dir().join(name));
        std::fs::write(&own, ours.issue_client(Some(name))).unwrap();
        let (authority, own) = (authority.display(), own.display());
        match library.name {
            "java" => format!(
                "security.protocol=SSL\nssl.truststore.type=PEM\nssl.truststore.location={authority}\n\
                 ssl.keystore.type=PEM\nssl.keystore.location={own}"
            ),
            _ => format!(
                "security.protocol=SSL\nssl.ca.location={authority}\nssl.certificate.location={own}\n\
                 ssl.key.location={own}"
            ),
        }
    };
    exchange(library, &broker, &settings("app"), || true);
    let mut stranger = start(library, &broker, "admin", &[], &settings("stranger"));
    assert_eq!(stranger.ask("delete t"), "refused 29");
    let mut nameless = start(library, &broker, "admin", &[], &settings("no name"));
    nameless.send("topics");
    broker.wait_for_log("the name in the client's certificate is not");
}

fn renewals(broker: &Broker) -> f64 {
    broker.metric("millrace_renewed_logins_total")
}

fn by_oauth(library: &Library) {
    let issuer = Issuer::start(Key::rsa("k"), None);
    let setup = with_users(issuer.trusted_by(Setup::new()), &[("root", "*")]);
    let broker = setup.set("security.max_login_time", "2s").start();
    let root = security::connect(&broker, "root");
    root.add_user_without_token("app", &UserOptions::permitting(APP.split(',')))
        .unwrap();
    root.create_topic("t", TopicOptions::new().partitions(2))
        .unwrap();
    let own = match library.name {
        "java" => {
            "sasl.oauthbearer.client.credentials.client.id=app\n\
             sasl.oauthbearer.client.credentials.client.secret=s\n\
             sasl.login.callback.handler.class=\
             org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginCallbackHandler\n\
             sasl.jaas.config=org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule required;"
        }
        _ => {
            "sasl.oauthbearer.method=oidc\nsasl.oauthbearer.client.id=app\nsasl.oauthbearer.client.secret=s"
        }
    };
    let settings = format!(
        "security.protocol=SASL_PLAINTEXT\nsasl.mechanism=OAUTHBEARER\n\
         sasl.oauthbearer.token.endpoint.url={}\n{own}",
        issuer.url("/token")
    );
    exchange(library, &broker, &settings, || renewals(&broker) >= 4.0);
}

fn scram(library: &Library, bits: u32, user: &str, password: &str) -> String {
    let own = match library.name {
        "java" => format!(
            "sasl.jaas.config=org.apache.kafka.common.security.scram.ScramLoginModule required \
             username=\"{user}\" password=\"{password}\";"
        ),
        _ => format!("sasl.username={user}\nsasl.password={password}"),
    };
    format!("security.protocol=SASL_PLAINTEXT\nsasl.mechanism=SCRAM-SHA-{bits}\n{own}")
}

fn by_a_credential_that_its_admin_client_made(library: &Library) {
    let setup = with_users(Setup::new(), &[("root", "*")]);
    let broker = setup.set("security.max_login_time", "2s").start();
    let as_root = scram(library, 256, "root", &token_of("root"));
    let mut admin = start(library, &broker, "admin", &[], &as_root);
    assert_eq!(admin.ask("set-scram app 512 5000 pencil"), "ok");
    assert_eq!(admin.ask("scram app"), "ok 512:5000");
    assert_eq!(admin.ask("set-scram app 256 100 pencil"), "refused 93");
    admin.close();
    let root = security::connect(&broker, "root");
    root.alter_user("app", &UserOptions::permitting(APP.split(',')))
        .unwrap();
    root.create_topic("t", TopicOptions::new().partitions(2))
        .unwrap();
    let (settings, before) = (scram(library, 512, "app", "pencil"), renewals(&broker));
    exchange(library, &broker, &settings, || {
        renewals(&broker) >= before + 2.0
    });
}

macro_rules! for_each_client {
    ($($module:ident),*) => {$(
        mod $module {
            use super::Library;

            #[test]
            fn logs_in_by_certificate() {
                Library::install(stringify!($module)).inspect(super::by_certificate);
            }

            #[test]
            fn logs_in_by_oauth_and_again() {
                Library::install(stringify!($module)).inspect(super::by_oauth);
            }

            #[test]
            fn makes_a_scram_credential_and_logs_in_by_it_and_again() {
                Library::install(stringify!($module)).inspect(super::by_a_credential_that_its_admin_client_made);
            }
        }
    )*};
}

for_each_client!(java, librdkafka);
