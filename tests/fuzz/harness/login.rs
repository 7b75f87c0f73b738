//! The same bytes as an OAUTHBEARER message, as a JWKS and as a client's certificate.

use base64::prelude::{BASE64_STANDARD, Engine};
use millrace_shards::oauth::{KeySet, Rules};
use millrace_shards::{BearerMessage, ClientName};
use millrace_state::access::check_user_name;

const JWKS: &str = r#"{"keys":[{"kty":"OKP","crv":"Ed25519","kid":"k",
    "x":"jiQ4VjmjihJgYmzJpO_gWmhYvjyJQzUrM4mhPhclvWA"}]}"#;
/// Signed by that key, which was then thrown away.
const JWT: &str = "\
    eyJhbGciOiJFZERTQSIsImtpZCI6ImsifQ.eyJpc3MiOiJpIiwiYXVkIjoiYSIsInN1YiI6ImFubiIsImV4cCI6O\
    Tk5OTk5OTk5OTl9.VyRzB92Ubrb3ePUL6EYfa_4_lT6pplSrgQzyR0RHaVPbu73F2kwMIZgn0-eRiK3Nmg6dUcAV\
    3F5n5Be33V6bCg";
const CERTIFICATE: &str = "\
    MIIBWjCCAQygAwIBAgIUER7u6XwoFH3qLDQu4/vAbb4LhZYwBQYDK2VwMA4xDDAKBgNVBAMMA2FubjAeFw0yNzAx\
    MDIxMDMwMDZaFw0yNzAxMDMxMDMwMDZaMA4xDDAKBgNVBAMMA2FubjAqMAUGAytlcAMhAI4kOFY5o4oSYGJsyaTv\
    4FpoWL48iUM1KzOJoT4XJb1go3wwejAdBgNVHQ4EFgQUB6PSuXcQhoBDzl+TpWcU29NmalAwHwYDVR0jBBgwFoAU\
    B6PSuXcQhoBDzl+TpWcU29NmalAwDwYDVR0TAQH/BAUwAwEB/zAnBgNVHREEIDAeggthbm4uZXhhbXBsZYEPYW5u\
    QGV4YW1wbGUuY29tMAUGAytlcANBAC2sOB/O7p8SVcNQ+kCEqS55YrlXO6kfTwxVCoBwMzfPaGZY/Q+BEkNNdQqr\
    S2ZlFa2uaicEBIx+qzeCYFNIDQw=";

pub fn run(input: &[u8]) -> bool {
    let rules = Rules {
        issuer: "i".into(),
        audience: "a".into(),
        user_claim: "sub".into(),
    };
    let message = BearerMessage::parse(input).inspect(|message| {
        let keys = KeySet::parse(JWKS.as_bytes()).unwrap();
        let verdict = keys.verify(&rules, message.token.as_bytes());
        assert_eq!(verdict.is_ok(), message.token == JWT);
    });
    let keys = KeySet::parse(input).inspect(|keys| _ = keys.verify(&rules, JWT.as_bytes()));
    let parts = [ClientName::CommonName, ClientName::Dns, ClientName::Email];
    let names = Vec::from_iter(parts.into_iter().filter_map(|it| it.of(input).ok()));
    assert!(names.iter().all(|name| check_user_name(name).is_ok()));
    message.is_some() || keys.is_ok() || !names.is_empty()
}

pub fn seeds() -> Vec<Vec<u8>> {
    vec![
        format!("n,,\x01auth=Bearer {JWT}\x01\x01").into(),
        format!("n,a=ann,\x01host=h\x01auth=bearer {JWT}\x01trace=1\x01\x01").into(),
        JWKS.into(),
        BASE64_STANDARD.decode(CERTIFICATE).unwrap(),
    ]
}
