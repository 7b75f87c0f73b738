//! Checking a JWT against an issuer's keys. No I/O, and no error quotes the token.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::jwk::{Jwk, KeyAlgorithm, PublicKeyUse};
use jsonwebtoken::{Algorithm, AlgorithmFamily, DecodingKey, Validation};
use millrace_state::access::check_user_name;
use serde::Deserialize;
use serde_json::{Map, Value};

/// How far the issuer's clock may be ahead. Expiry gets no such allowance.
const EARLY_SECONDS_MAX: u64 = 60;
/// Later expiries are cut to this, which any clock can add.
const LIFETIME_MAX: Duration = Duration::from_secs(36_525 * 24 * 3600);
const KEYS_MAX: usize = 1000;

/// What a JWT must say.
#[derive(Clone, Debug)]
pub struct Rules {
    pub issuer: String,
    pub audience: String,
    /// The claim that holds the user's name.
    pub user_claim: String,
}

/// What a JWT proves.
#[derive(Clone, Debug)]
pub struct Bearer {
    pub name: Arc<str>,
    /// Until it expires, from when it was checked.
    pub lifetime: Duration,
}

/// Why a JWT was refused. Its client is told.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum JwtError {
    #[error("this broker takes no JWTs; see security.oauth_issuer")]
    NotConfigured,
    /// The token may be sound, so its client should try again.
    #[error("this node does not have the issuer's keys yet")]
    NoKeys,
    #[error("the token is not a well-formed JWT")]
    Malformed,
    #[error("the JWT is not signed: its alg is none")]
    Unsigned,
    #[error("the JWT's alg is not one that its key signs with")]
    Algorithm,
    #[error("the JWT's kid names none of the issuer's keys")]
    UnknownKey,
    #[error("the JWT's signature is wrong")]
    Signature,
    #[error("the JWT's iss is not security.oauth_issuer")]
    Issuer,
    #[error("the JWT's aud does not include security.oauth_audience")]
    Audience,
    #[error("the JWT has no exp")]
    NoExpiry,
    #[error("the JWT has expired")]
    Expired,
    #[error("the JWT's nbf is still to come")]
    Early,
    #[error("the JWT lacks the claim that names its user; see security.oauth_user_claim")]
    NoName,
    #[error(
        "the JWT's user is not 1 to 128 of A-Z a-z 0-9 . _ - @ + / : |, or is `default`; see security.oauth_user_claim"
    )]
    InvalidName,
    #[error("the client asks to act as another user than its JWT names")]
    OtherUser,
}

struct Key {
    id: Option<String>,
    /// The only one that it signs with, if the set says.
    algorithm: Option<KeyAlgorithm>,
    public: DecodingKey,
}

/// An issuer's public keys for signatures.
#[derive(Default)]
pub struct KeySet(Vec<Key>);

impl KeySet {
    /// Reads a JWKS. Keys of other kinds and uses are passed over, as RFC 7517 asks.
    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        // Files saved on Windows may start with a byte order mark, or be UTF-16.
        let (text, ..) = encoding_rs::UTF_8.decode(bytes);
        let set: Value = serde_json::from_str(&text).map_err(|error| {
            let (line, column) = (error.line(), error.column());
            format!("is not JSON in UTF-8 (line {line}, column {column})")
        })?;
        let listed = set.get("keys").and_then(Value::as_array);
        let listed = listed.ok_or("is not a JWKS: it has no list `keys`")?;
        if listed.len() > KEYS_MAX {
            return Err(format!("has over {KEYS_MAX} keys"));
        }
        let keys = Vec::from_iter(listed.iter().filter_map(Key::parse));
        match keys.is_empty() {
            true => Err("has no well-formed RSA, EC or Ed25519 key for signatures".into()),
            false => Ok(Self(keys)),
        }
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// Takes up to a millisecond: never call it on a shard.
    pub fn verify(&self, rules: &Rules, token: &[u8]) -> Result<Bearer, JwtError> {
        let header = jsonwebtoken::decode_header(token).map_err(|_| explain_header(token))?;
        if header.alg.family() == AlgorithmFamily::Hmac {
            return Err(JwtError::Algorithm);
        }
        let key = self.find(header.kid.as_deref(), header.alg)?;
        let mut validation = Validation::new(header.alg);
        validation.set_required_spec_claims(&["exp", "iss", "aud"]);
        validation.set_issuer(&[&rules.issuer]);
        validation.set_audience(&[&rules.audience]);
        (validation.validate_nbf, validation.leeway) = (true, EARLY_SECONDS_MAX);
        let decoded = jsonwebtoken::decode::<Map<String, Value>>(token, key, &validation);
        let claims = decoded.map_err(|error| explain(error.kind()))?.claims;

        let expiry = claims.get("exp").and_then(Value::as_f64);
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let seconds = expiry.ok_or(JwtError::NoExpiry)? - now.as_secs_f64();
        if seconds <= 0.0 {
            return Err(JwtError::Expired);
        }
        let name = claims.get(&rules.user_claim).and_then(Value::as_str);
        let name = name.ok_or(JwtError::NoName)?;
        check_user_name(name).map_err(|_| JwtError::InvalidName)?;
        Ok(Bearer {
            name: name.into(),
            lifetime: Duration::from_secs_f64(seconds.min(LIFETIME_MAX.as_secs_f64())),
        })
    }

    /// A JWT may leave `kid` out if there is only one key.
    fn find(&self, id: Option<&str>, algorithm: Algorithm) -> Result<&DecodingKey, JwtError> {
        let is_named = |key: &&Key| match id {
            Some(id) => key.id.as_deref() == Some(id),
            None => self.0.len() == 1,
        };
        let fits = |key: &&Key| {
            key.public.family() == algorithm.family()
                && key.algorithm.is_none_or(|it| it == algorithm.into())
        };
        let mut named = self.0.iter().filter(is_named).peekable();
        match named.peek() {
            None if self.0.is_empty() => Err(JwtError::NoKeys),
            None => Err(JwtError::UnknownKey),
            Some(_) => (named.find(fits).map(|key| &key.public)).ok_or(JwtError::Algorithm),
        }
    }
}

impl Key {
    fn parse(value: &Value) -> Option<Self> {
        let jwk = Jwk::deserialize(value).ok()?;
        let public = DecodingKey::from_jwk(&jwk).ok()?;
        let signs = matches!(
            jwk.common.public_key_use,
            None | Some(PublicKeyUse::Signature)
        );
        // Whoever can read a shared secret could sign with it.
        (signs && public.family() != AlgorithmFamily::Hmac).then_some(Self {
            id: jwk.common.key_id,
            algorithm: jwk.common.key_algorithm,
            public,
        })
    }
}

/// The library has no name for an algorithm that it lacks, and takes the header to be malformed.
fn explain_header(token: &[u8]) -> JwtError {
    let first = token.split(|byte| *byte == b'.').next().unwrap_or_default();
    let json = BASE64_URL_SAFE_NO_PAD.decode(first).unwrap_or_default();
    let header: Value = serde_json::from_slice(&json).unwrap_or_default();
    match header.get("alg").and_then(Value::as_str) {
        Some(name) if name.eq_ignore_ascii_case("none") => JwtError::Unsigned,
        Some(name) if name.parse::<Algorithm>().is_err() => JwtError::Algorithm,
        _ => JwtError::Malformed,
    }
}

fn explain(error: &ErrorKind) -> JwtError {
    match error {
        ErrorKind::InvalidSignature => JwtError::Signature,
        ErrorKind::InvalidAlgorithm => JwtError::Algorithm,
        ErrorKind::InvalidIssuer => JwtError::Issuer,
        ErrorKind::InvalidAudience => JwtError::Audience,
        ErrorKind::ExpiredSignature => JwtError::Expired,
        ErrorKind::ImmatureSignature => JwtError::Early,
        ErrorKind::MissingRequiredClaim(claim) => match &**claim {
            "iss" => JwtError::Issuer,
            "aud" => JwtError::Audience,
            _ => JwtError::NoExpiry,
        },
        _ => JwtError::Malformed,
    }
}
