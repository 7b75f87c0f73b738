//! Logins by certificate, by JWT and by SCRAM credentials, and their expiry.

mod certificates;
mod expiry;
mod jwts;
mod keys;
mod scram;
mod stock_clients;

use kafka_protocol::messages::{
    SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest,
};

use crate::support::command::AUTH;
use crate::support::kafka::{Kafka, text};
use crate::support::payload::request_line;
use crate::support::{Broker, Client, Fields, Setup, WireError};

const SASL_AUTHENTICATION_FAILED: i16 = 58;

/// Configures users that have no token, each with its permissions joined by commas.
pub fn with_names(setup: Setup, users: &[(&str, &str)]) -> Setup {
    let entries = users.iter().map(|(name, permissions)| {
        let permissions = Vec::from_iter(permissions.split_terminator(','));
        format!("{{ name = {name:?}, permissions = {permissions:?} }}")
    });
    let list = format!("[{}]", Vec::from_iter(entries).join(", "));
    setup.set_toml("security.users", &list)
}

fn wire_login(client: &mut Client, jwt: &str) -> Result<Fields, WireError> {
    let line = format!("mechanism=OAUTHBEARER token={jwt}");
    let reply = client.call(AUTH, request_line(&line))?;
    Ok(Fields::parse(String::from_utf8(reply).unwrap()))
}

fn takes(broker: &Broker, jwt: &str) -> bool {
    wire_login(&mut broker.client(), jwt).is_ok()
}

fn sasl_message(client: &mut Kafka, message: String) -> SaslAuthenticateResponse {
    client.call(
        2,
        &SaslAuthenticateRequest::default().with_auth_bytes(message.into()),
    )
}

fn handshake(client: &mut Kafka, mechanism: &str) -> i16 {
    let request = SaslHandshakeRequest::default().with_mechanism(text(mechanism));
    client.call(1, &request).error_code
}

/// The last reply of an OAUTHBEARER exchange.
fn kafka_login(client: &mut Kafka, jwt: &str) -> SaslAuthenticateResponse {
    assert_eq!(handshake(client, "OAUTHBEARER"), 0);
    let reply = sasl_message(client, format!("n,,\x01auth=Bearer {jwt}\x01\x01"));
    match &reply.auth_bytes[..] {
        b"" => reply,
        status => {
            assert_eq!(status, br#"{"status":"invalid_token"}"#);
            sasl_message(client, "\x01".into())
        }
    }
}
