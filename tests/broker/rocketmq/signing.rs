//! Signs requests as RocketMQ's clients do.

use std::collections::BTreeMap;
use std::time::{Duration, UNIX_EPOCH};

use aws_lc_rs::hmac;
use base64::prelude::{BASE64_STANDARD, Engine};
use millrace_wire::rocketmq::Command;

#[derive(Clone)]
pub struct Keys {
    pub access: String,
    pub secret: String,
}

pub fn secret_of(user: &str) -> String {
    format!("signing-s3cret-of-{user}")
}

impl Keys {
    pub fn of(user: &str) -> Self {
        Self::new(user, &secret_of(user))
    }

    pub fn new(access: &str, secret: &str) -> Self {
        Self {
            access: access.into(),
            secret: secret.into(),
        }
    }

    pub fn hmac(&self, signed: &[u8]) -> Vec<u8> {
        let key = hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, self.secret.as_bytes());
        hmac::sign(&key, signed).as_ref().into()
    }

    pub fn sign(&self, request: Command) -> Command {
        let request = request.with("AccessKey", &self.access);
        let values = String::from_iter(BTreeMap::from_iter(request.fields.iter()).into_values());
        let signature = self.hmac(&[values.as_bytes(), &request.body].concat());
        request.with("Signature", BASE64_STANDARD.encode(signature))
    }

    /// For a gRPC call that is made now.
    pub fn metadata(&self) -> [(&'static str, String); 2] {
        self.metadata_at(&signed_time(0))
    }

    pub fn metadata_at(&self, time: &str) -> [(&'static str, String); 2] {
        let hex = String::from_iter(
            self.hmac(time.as_bytes())
                .iter()
                .map(|it| format!("{it:02X}")),
        );
        let authorization = format!(
            "MQv2-HMAC-SHA1 Credential={}, SignedHeaders=x-mq-date-time, Signature={hex}",
            self.access
        );
        [
            ("x-mq-date-time", time.into()),
            ("authorization", authorization),
        ]
    }
}

/// The time of a client that is so many hours ahead of UTC.
pub fn signed_time(hours: i64) -> String {
    let seconds = UNIX_EPOCH.elapsed().unwrap().as_secs();
    let local = UNIX_EPOCH + Duration::from_secs(seconds.saturating_add_signed(3600 * hours));
    (humantime::format_rfc3339_seconds(local).to_string()).replace(['-', ':'], "")
}
