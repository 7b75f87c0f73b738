//! Which JWTs log in, over both protocols and from the command line.

use aws_lc_rs::hmac;
use millrace_client::blocking::Client;
use millrace_client::{Jwt, UserOptions};
use serde_json::{Value, json};

use super::{
    SASL_AUTHENTICATION_FAILED, handshake, kafka_login, sasl_message, takes, wire_login, with_names,
};
use crate::security::{assert_refused, config, with_users};
use crate::support::command::LIST;
use crate::support::issuer::{Key, base64, claims};
use crate::support::{Batch, Setup, assert_mentions, millrace, run};

fn bad_jwts(key: &Key) -> Vec<(String, &'static str)> {
    let with = |name: &str, value: Value| {
        let mut claims = claims("root", 3600);
        match value {
            Value::Null => drop(claims.as_object_mut().unwrap().remove(name)),
            value => claims[name] = value,
        }
        key.sign(&claims)
    };
    let body = base64(claims("root", 3600).to_string());
    let unsigned = |header: Value| format!("{}.{body}", base64(header.to_string()));
    let shared = unsigned(json!({ "alg": "HS256", "kid": "shared" }));
    let tag = hmac::sign(
        &hmac::Key::new(hmac::HMAC_SHA256, b"known to all"),
        shared.as_bytes(),
    );
    let of_ann = key.jwt("ann");
    let parts = Vec::from_iter(of_ann.split('.'));
    vec![
        (
            unsigned(json!({ "alg": "none", "kid": "k" })) + ".",
            "alg is none",
        ),
        (format!("{shared}.{}", base64(tag)), "alg is not one"),
        (Key::ec("k").jwt("root"), "alg is not one"),
        (Key::rsa("k").jwt("root"), "signature is wrong"),
        (
            format!("{}.{body}.{}", parts[0], parts[2]),
            "signature is wrong",
        ),
        (Key::ec("other").jwt("root"), "kid names none"),
        (with("iss", json!("https://other.example")), "oauth_issuer"),
        (with("iss", Value::Null), "oauth_issuer"),
        (with("aud", json!(["other", "millrace2"])), "oauth_audience"),
        (with("aud", Value::Null), "oauth_audience"),
        (with("exp", Value::Null), "no exp"),
        (key.sign(&claims("root", -2)), "has expired"),
        (with("exp", json!(1)), "has expired"),
        (with("nbf", json!(1u64 << 40)), "nbf"),
        (with("sub", json!(7)), "oauth_user_claim"),
        (with("sub", json!("a\nb")), "is not 1 to 128"),
        (
            "s3cret-garbage-of-some-length".into(),
            "not a well-formed JWT",
        ),
    ]
}

#[test]
fn a_bad_jwt_is_refused_with_its_cause_and_never_logged() {
    let key = Key::rsa("k");
    let setup = with_names(key.trusted_by(Setup::new()), &[("root", "*")]);
    let broker = setup.set("logging.level", "trace").start();
    let bad = bad_jwts(&key);
    // Side by side, since each waits out a delay.
    std::thread::scope(|threads| {
        for (jwt, cause) in &bad {
            let (mut wire, mut kafka, good) = (broker.client(), broker.kafka(), key.jwt("root"));
            threads.spawn(move || {
                wire_login(&mut wire, &good)
                    .unwrap()
                    .assert_has("principal=root");
                let error = wire_login(&mut wire, jwt).map(drop).unwrap_err();
                assert_eq!(error.code, "authentication_failed");
                assert_mentions(&error.fields["reason"], &[cause]);
                assert_eq!(wire.error(LIST, "").code, "authentication_required");
            });
            threads.spawn(move || {
                let reply = kafka_login(&mut kafka, jwt);
                assert_eq!(reply.error_code, SASL_AUTHENTICATION_FAILED, "{cause}");
                assert_mentions(&reply.error_message.unwrap(), &[cause]);
                kafka.assert_closed();
            });
        }
    });
    assert_eq!(
        broker.metric("millrace_failed_logins_total"),
        2.0 * bad.len() as f64
    );
    broker.wait_for_log("a login failed");
    let logs = broker.logs();
    for part in bad.iter().flat_map(|(jwt, _)| jwt.split('.')) {
        assert!(part.is_empty() || !logs.contains(part));
    }
}

#[test]
fn a_jwt_has_the_rights_of_the_name_in_its_claim() {
    let key = Key::ec("k");
    let setup = key
        .trusted_by(Setup::new())
        .set("security.oauth_user_claim", "azp");
    let broker = with_names(setup, &[("root", "*")]).start();
    let jwt = |name: &str| {
        let mut claims = claims("Ann Lee", 3600);
        (claims["azp"], claims["aud"]) = (json!(name), json!(["other", "millrace"]));
        claims["exp"] = json!(u64::MAX);
        key.sign(&claims)
    };
    let connect = |name| {
        let mut config = config(&broker, None);
        config.jwt = Some(Jwt::new(jwt(name)));
        assert!(!format!("{config:?}").contains("eyJ"));
        Client::connect(config).unwrap()
    };
    let (root, ann) = (connect("root"), connect("ann"));
    assert_refused(ann.list_users(), "NOT_AUTHORIZED_FOR_OPERATION");
    root.add_user_without_token("ann", &UserOptions::permitting(["admin"]))
        .unwrap();
    assert_eq!(ann.list_users().unwrap().len(), 2);

    for (acting_as, is_taken) in [("ann", true), ("root", false)] {
        let mut kafka = broker.kafka();
        assert_eq!(handshake(&mut kafka, "OAUTHBEARER"), 0);
        let message = format!(
            "n,a={acting_as},\x01host=h\x01auth=Bearer {}\x01\x01",
            jwt("ann")
        );
        assert_eq!(
            sasl_message(&mut kafka, message).auth_bytes.is_empty(),
            is_taken
        );
    }
    let plain = with_users(Setup::new(), &[("root", "*")]).start();
    assert!(!takes(&plain, &key.jwt("root")));
}

#[test]
fn a_name_with_no_user_may_do_what_its_acls_allow_until_the_connection_takes_another() {
    let key = Key::ec("k");
    let setup = with_names(key.trusted_by(Setup::new()), &[("root", "*")]);
    let (broker, file) = (setup.start(), setup.dir().join("jwt"));
    std::fs::write(&file, key.jwt("root")).unwrap();
    for line in [
        "topic create a",
        "topic create b",
        "acl add --user ann --topic a --allow write",
    ] {
        let words = line
            .split(' ')
            .chain(["--jwt-file", file.to_str().unwrap()]);
        broker.cli(&Vec::from_iter(words), b"").success();
    }
    let mut client = broker.client();
    for (name, expected) in [
        ("root", [true, true]),
        ("ann", [true, false]),
        ("bob", [false, false]),
    ] {
        wire_login(&mut client, &key.jwt(name)).unwrap();
        let writes = |topic| client.try_publish(&Batch::of(topic, 0, ["m"])).is_ok();
        assert_eq!(["a", "b"].map(writes), expected, "{name}");
    }
}

#[test]
fn the_command_line_and_the_load_generator_take_a_jwt_from_a_file() {
    let key = Key::ec("k");
    let setup = with_names(key.trusted_by(Setup::new()), &[("root", "*")]);
    let broker = setup.start();
    let cli = |line: &str, listener, contents: &[u8]| {
        std::fs::write(setup.dir().join("jwt"), contents).unwrap();
        let line = format!(
            "{line} --jwt-file jwt --server {}",
            broker.listener(listener).unwrap()
        );
        let mut command = millrace(&Vec::from_iter(line.split(' ')));
        command.current_dir(setup.dir());
        run(command, b"")
    };
    let text = format!("\u{feff}{}\r\n", key.jwt("root"));
    let utf16 = Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
    cli(
        "user add ann --no-token --permissions group",
        "wire",
        text.as_bytes(),
    )
    .success();
    assert_mentions(
        &cli("user list", "wire", &utf16).success(),
        &["TOKEN", "ann "],
    );
    let wrapped = json!({ "access_token": key.jwt("root") }).to_string();
    assert_mentions(
        cli("user list", "wire", wrapped.as_bytes()).failure(),
        &["only the JWT"],
    );
    let expired = key.sign(&claims("root", -5));
    assert_mentions(
        cli("user list", "wire", expired.as_bytes()).failure(),
        &["has expired"],
    );
    for protocol in ["wire", "kafka"] {
        let line = format!(
            "bench --protocol {protocol} --consumers 1 --size 1000 --batch 100 --warmup 0s \
             --duration 100s --max-bytes 1MB --min-free 1MB --no-floor"
        );
        assert_mentions(
            &cli(&line, protocol, text.as_bytes()).success(),
            &["lost 0"],
        );
    }
}
