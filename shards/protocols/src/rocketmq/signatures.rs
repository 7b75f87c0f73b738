//! Who has signed a request. The access key is a user's name, and the secret key its signing secret.
//!
//! With authentication off, signatures are not looked at.

use std::time::UNIX_EPOCH;

use base64::prelude::{BASE64_STANDARD, Engine};
use millrace_broker::api::Caller;
use millrace_wire::rocketmq::{Command, code};

use super::refusal::Refusal;
use crate::connection::Session;
use crate::security::Signature;
pub use crate::security::SignatureError;

/// Up to this version, which is 4.9.3, clients add [`UNSIGNED_FIELD`] after they have signed.
const UNSIGNED_FIELD_VERSION_MAX: i32 = 399;
const UNSIGNED_FIELD: &str = "_UNIQUE_KEY_QUERY";
/// Clients sign their local time and call it UTC, so it can be 14 hours off.
const TIME_DIFFERENCE_MAX_MS: u64 = 24 * 3600 * 1000;

impl From<SignatureError> for Refusal {
    fn from(error: SignatureError) -> Self {
        match error {
            SignatureError::Unavailable(error) => error.into(),
            // Unlike `BUSY`, both Java and Go retry this.
            SignatureError::NoRoom => Self::new(code::UNAVAILABLE, error),
            _ => Self::new(code::NO_PERMISSION, error),
        }
    }
}

/// Passes a remoting request that may be served, and logs its connection in.
pub async fn check_request(
    session: &Session,
    request: &Command,
    body: &[u8],
) -> Result<(), SignatureError> {
    session.caller.wait_for_rights().await?;
    if !session.caller.has_authentication() {
        return Ok(());
    }
    let Some(mut signature) = begin(session, request) else {
        return session.admit_unsigned();
    };
    signature.update_paced(body).await;
    session.log_in_by_signature(signature.finish()).await
}

/// A request's signature, which lacks only the body. `None` if it names no user.
pub(super) fn begin(session: &Session, request: &Command) -> Option<Signature> {
    let fields = &request.fields;
    let name = fields.get("AccessKey").filter(|name| !name.is_empty())?;
    let given = BASE64_STANDARD.decode(fields.get("Signature").unwrap_or_default());
    let mut signature = Signature::new(session.find_user(name), given.unwrap_or_default());
    let is_old = request.version <= UNSIGNED_FIELD_VERSION_MAX;
    let is_signed = |name: &str| name != "Signature" && !(is_old && name == UNSIGNED_FIELD);
    let mut signed = Vec::from_iter(fields.iter().filter(|(name, _)| is_signed(name)));
    signed.sort_by_key(|(name, _)| *name);
    for (_, value) in signed {
        signature.update(value.as_bytes());
    }
    Some(signature)
}

/// Passes a gRPC call that may be served, logs its connection in, and gives the caller for it.
pub async fn check_call(
    session: &Session,
    headers: &http::HeaderMap,
) -> Result<Caller, SignatureError> {
    session.caller.wait_for_rights().await?;
    if session.caller.has_authentication() {
        let text = |name| headers.get(name).and_then(|value| value.to_str().ok());
        match text("authorization").and_then(Authorization::parse) {
            Some(given) => given.check(session, text("x-mq-date-time")).await?,
            None => session.admit_unsigned()?,
        }
    }
    Ok(session.caller.for_request())
}

/// `MQv2-HMAC-SHA1 Credential=KEY, SignedHeaders=x-mq-date-time, Signature=HEX`
#[derive(Debug, PartialEq, Eq)]
pub struct Authorization<'a> {
    /// The access key, which some SDKs follow with `/REGION/SERVICE`.
    credential: &'a str,
    signature: Vec<u8>,
}

impl<'a> Authorization<'a> {
    /// `None` if it names no user, as that of an SDK with empty credentials does.
    pub fn parse(header: &'a str) -> Option<Self> {
        let (_, parts) = header.split_once(' ')?;
        let part = |prefix| (parts.split(',')).find_map(|it| it.trim().strip_prefix(prefix));
        let credential = part("Credential=")?;
        let digit = |byte: u8| char::from(byte).to_digit(16);
        let pairs = part("Signature=").unwrap_or_default().as_bytes().chunks(2);
        let bytes = pairs.map(|pair| Some((digit(pair[0])? << 4 | digit(*pair.get(1)?)?) as u8));
        let parsed = Self {
            credential,
            signature: Option::from_iter(bytes).unwrap_or_default(),
        };
        (!parsed.without_scope().is_empty()).then_some(parsed)
    }

    fn without_scope(&self) -> &'a str {
        (self.credential.rsplitn(3, '/').nth(2)).unwrap_or(self.credential)
    }

    async fn check(self, session: &Session, time: Option<&str>) -> Result<(), SignatureError> {
        // Without this, one call that was overheard would log in for ever, and so would the signature
        // of a remoting request.
        let now_ms = session.caller.host().wall_ms();
        let is_recent = |time: &&str| {
            signed_time_ms(time).is_some_and(|ms| ms.abs_diff(now_ms) <= TIME_DIFFERENCE_MAX_MS)
        };
        let time = time.filter(is_recent).ok_or(SignatureError::Wrong(
            "x-mq-date-time must be a time within a day of the broker's; check the client's clock",
        ))?;
        // A user's name may have slashes of its own.
        let names = [self.credential, self.without_scope()];
        let [whole, cut] = names.map(|name| session.find_user(name));
        let mut signature = Signature::new(whole.or(cut), self.signature);
        signature.update(time.as_bytes());
        session.log_in_by_signature(signature.finish()).await
    }
}

/// Reads `20270102T150405Z`, or the RFC 3339 of Rust's SDK. It ignores the zone.
pub fn signed_time_ms(text: &str) -> Option<i64> {
    const BYTES_MAX: usize = 40;
    let text = Some(text).filter(|text| text.len() <= BYTES_MAX && text.is_ascii())?;
    let spelled = match text.strip_suffix('Z').filter(|short| short.len() == 15) {
        Some(short) => {
            let [year, month, day_and_hour, minute, second] =
                [0..4, 4..6, 6..11, 11..13, 13..15].map(|range| &short[range]);
            format!("{year}-{month}-{day_and_hour}:{minute}:{second}Z")
        }
        None => format!("{}Z", text.get(..19)?),
    };
    let time = humantime::parse_rfc3339(&spelled).ok()?;
    Some(time.duration_since(UNIX_EPOCH).ok()?.as_millis() as i64)
}
