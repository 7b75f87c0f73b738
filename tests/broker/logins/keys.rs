//! Where the issuer's keys come from, and when they are read again.

use super::{handshake, takes, wire_login, with_names};
use crate::support::issuer::{Issuer, Key};
use crate::support::{Authority, Setup, assert_mentions, eventually};

fn with_root(setup: Setup) -> Setup {
    with_names(setup, &[("root", "*")])
}

#[test]
fn an_unknown_key_has_the_set_fetched_again_but_not_every_time() {
    let issuer = Issuer::start(Key::ec("old"), Some(&Authority::new("web")));
    let broker = with_root(issuer.trusted_by(Setup::new())).start();
    eventually("the first fetch", || {
        broker.metric("millrace_jwks_keys") == 1.0
    });
    assert!(takes(&broker, &issuer.key().jwt("root")));
    let (new, fetches, began) = (Key::ec("new"), issuer.fetches(), std::time::Instant::now());
    issuer.publish(200, &new.jwks());
    assert!(takes(&broker, &new.jwt("root")));
    for _ in 0..3 {
        assert!(!takes(&broker, &issuer.key().jwt("root")));
    }
    assert!(issuer.fetches() - fetches <= 1 + began.elapsed().as_secs() as usize / 10);
}

#[test]
fn a_bad_set_leaves_the_old_keys_and_a_withdrawn_key_goes_at_the_next_refresh() {
    let issuer = Issuer::start(Key::ec("old"), None);
    let setup = issuer
        .trusted_by(Setup::new())
        .set("security.oauth_jwks_refresh", "1s");
    let (broker, old) = (with_root(setup).start(), issuer.key().jwt("root"));
    eventually("the first fetch", || takes(&broker, &old));
    for (status, body, cause) in [
        (200, "<html>s3cret</html>".to_owned(), "is not JSON"),
        (302, String::new(), "status 302"),
        (200, " ".repeat(2 << 20), "over 1MiB"),
    ] {
        issuer.publish(status, &body);
        broker.wait_for_log(cause);
        assert!(takes(&broker, &old));
    }
    assert!(broker.metric("millrace_jwks_failed_refreshes_total") >= 3.0);
    assert!(!broker.logs().contains("s3cret"));
    issuer.publish(200, &Key::ec("new").jwks());
    eventually("the old key to go", || !takes(&broker, &old));
}

#[test]
fn a_broker_starts_without_an_issuer_that_it_can_trust_and_has_clients_try_again() {
    let issuer = Issuer::start(Key::ec("k"), Some(&Authority::new("web")));
    let setup = issuer
        .trusted_by(Setup::new())
        .with_file("security.oauth_jwks_ca", &Authority::new("other").pem());
    let (broker, jwt) = (with_root(setup).start(), issuer.key().jwt("root"));
    broker.wait_for_log("the JWKS cannot be fetched");
    let error = wire_login(&mut broker.client(), &jwt)
        .map(drop)
        .unwrap_err();
    assert!(error.is_retryable, "{error:?}");

    let mut kafka = broker.kafka();
    assert_eq!(handshake(&mut kafka, "OAUTHBEARER"), 0);
    let message = format!("n,,\x01auth=Bearer {jwt}\x01\x01").into();
    let request = kafka_protocol::messages::SaslAuthenticateRequest::default();
    _ = kafka.send(2, &request.with_auth_bytes(message));
    kafka.assert_closed();
}

#[test]
fn settings_that_cannot_work_are_refused_before_anything_is_made() {
    const FILE: &str = "security.oauth_jwks_file";
    const URL: &str = "security.oauth_jwks_url";
    let key = Key::ec("k");
    let sound = || with_root(key.trusted_by(Setup::new()));
    // Only checked: nothing is fetched.
    let url = |url| sound().unset(FILE).set(URL, url);
    for (setup, said) in [
        (
            sound().unset("security.oauth_issuer"),
            ["oauth_issuer", "required"],
        ),
        (
            sound().unset("security.oauth_audience"),
            ["oauth_audience", "required"],
        ),
        (
            sound().set("security.oauth_audience", ""),
            ["oauth_audience", "not empty"],
        ),
        (sound().unset(FILE), [URL, "required"]),
        (sound().set(URL, "https://127.0.0.1/"), [URL, "not both"]),
        (sound().with_file(FILE, "{\n\"keys\": ["), [FILE, "line 2"]),
        (
            sound().with_file(FILE, r#"{"issuer":"x"}"#),
            [FILE, "no list `keys`"],
        ),
        (
            sound().with_file(FILE, r#"{"keys":[{"kty":"RSA","n":"!","e":"AQAB"}]}"#),
            [FILE, "no well-formed"],
        ),
        (sound().set(FILE, "absent"), [FILE, "cannot be read"]),
        (url("http://issuer.invalid/jwks"), [URL, "use https://"]),
        (url("https://a:b@127.0.0.1/"), [URL, "no password"]),
        (url("issuer.invalid"), [URL, "expected a URL"]),
        (
            url("https://127.0.0.1/").with_file("security.oauth_jwks_ca", "x"),
            ["oauth_jwks_ca", "no certificate"],
        ),
    ] {
        assert_mentions(setup.offline(&["config", "check"]).failure(), &said);
    }
    let refusal = key.trusted_by(Setup::new()).refusal();
    assert_mentions(&refusal, &["OAuth", "nobody could administer"]);

    let setup = sound();
    let text = format!("\u{feff}{}\r\n", key.jwks());
    std::fs::write(
        setup.dir().join(FILE),
        Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes)),
    )
    .unwrap();
    assert!(takes(&setup.start(), &key.jwt("root")));
}
