//! Signs requests as RocketMQ's clients do.

use std::collections::BTreeMap;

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
}
