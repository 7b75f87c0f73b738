//! The HMAC-SHA1 with which RocketMQ's clients prove each request.

use std::sync::Arc;

use aws_lc_rs::hmac;
use millrace_runtime::pace;
use millrace_state::access::{SigningSecret, User};
use subtle::ConstantTimeEq;

/// Hashing this much takes about a tenth of a millisecond.
const SLICE_BYTES: usize = 64 << 10;

/// Why a signed request is refused before it is looked at.
#[derive(Debug, thiserror::Error)]
pub enum SignatureError {
    #[error("this broker has users; give a user's name as the access key, and its signing secret")]
    Missing,
    #[error("{0}")]
    Wrong(&'static str),
    /// The connection has logged in by this request, but its bytes were not kept.
    #[error("there was no room for so large a first request; send it again")]
    NoRoom,
    /// The node does not know the users yet.
    #[error(transparent)]
    Unavailable(#[from] millrace_state::Error),
}

/// A signature that is being checked. It takes the same work whether or not its user exists.
pub struct Signature {
    claimed: Option<Arc<User>>,
    given: Vec<u8>,
    computed: hmac::Context,
}

/// Whom a request says it is from, and whether it proves that.
pub struct Verdict {
    pub claimed: Option<Arc<User>>,
    pub is_proven: bool,
}

fn secret_of(user: Option<&User>) -> Option<&SigningSecret> {
    user?.secret.signing.as_ref()
}

impl Signature {
    pub fn new(claimed: Option<Arc<User>>, given: Vec<u8>) -> Self {
        let secret = secret_of(claimed.as_deref()).map_or(&[0][..], SigningSecret::expose);
        let key = hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, secret);
        Self {
            computed: hmac::Context::with_key(&key),
            claimed,
            given,
        }
    }

    /// Takes the next of the signed bytes, which must be few.
    pub fn update(&mut self, bytes: &[u8]) {
        self.computed.update(bytes);
    }

    /// Takes the next of the signed bytes, however many.
    pub async fn update_paced(&mut self, bytes: &[u8]) {
        for (at, slice) in bytes.chunks(SLICE_BYTES).enumerate() {
            if at > 0 {
                pace().await;
            }
            self.update(slice);
        }
    }

    pub fn finish(self) -> Verdict {
        let is_equal: bool = self.computed.sign().as_ref().ct_eq(&self.given).into();
        Verdict {
            is_proven: is_equal && secret_of(self.claimed.as_deref()).is_some(),
            claimed: self.claimed,
        }
    }
}
