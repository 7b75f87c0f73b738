//! Turning a token into the salted hashes of RFC 5802, which serve plain logins too.

use std::num::NonZeroU32;

use millrace_state::access::{ScramKeys, Secret};

use aws_lc_rs::{digest, hmac, pbkdf2};
use subtle::ConstantTimeEq;

/// Kafka's clients take 4,096 to 16,384, and repeat them at each SCRAM login.
pub(super) const ITERATIONS: u32 = 8192;

/// The hash function of a SCRAM mechanism.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hash {
    Sha256,
    Sha512,
}

impl Hash {
    fn algorithms(self) -> (hmac::Algorithm, pbkdf2::Algorithm) {
        match self {
            Self::Sha256 => (hmac::HMAC_SHA256, pbkdf2::PBKDF2_HMAC_SHA256),
            Self::Sha512 => (hmac::HMAC_SHA512, pbkdf2::PBKDF2_HMAC_SHA512),
        }
    }

    pub(super) fn sign(self, key: &[u8], message: &[u8]) -> hmac::Tag {
        hmac::sign(&hmac::Key::new(self.algorithms().0, key), message)
    }

    pub(super) fn digest(self, bytes: &[u8]) -> digest::Digest {
        digest::digest(self.algorithms().0.digest_algorithm(), bytes)
    }

    pub(super) fn keys_in(self, secret: &Secret) -> &ScramKeys {
        match self {
            Self::Sha256 => &secret.sha256,
            Self::Sha512 => &secret.sha512,
        }
    }

    fn derive(self, token: &[u8], salt: &[u8], iterations: u32) -> ScramKeys {
        let (signing, stretching) = self.algorithms();
        let mut salted = vec![0; signing.digest_algorithm().output_len()];
        let iterations = NonZeroU32::new(iterations).unwrap_or(NonZeroU32::MIN);
        pbkdf2::derive(stretching, iterations, salt, token, &mut salted);
        let client_key = self.sign(&salted, b"Client Key");
        ScramKeys {
            stored: self.digest(client_key.as_ref()).as_ref().into(),
            server: self.sign(&salted, b"Server Key").as_ref().into(),
        }
    }
}

pub(super) fn random<const BYTES: usize>() -> [u8; BYTES] {
    let mut bytes = [0; BYTES];
    getrandom::fill(&mut bytes).expect("the kernel gives random bytes");
    bytes
}

/// Slow on purpose: never call it on a shard.
pub fn hash_token(token: &[u8]) -> Secret {
    hash_salted(token, random(), ITERATIONS)
}

/// A number that changes with a configured user's token, and not with each start. It is too short
/// to help anybody find the token. As slow as [`hash_token`].
pub fn fingerprint(name: &str, token: &[u8]) -> u16 {
    let keys = Hash::Sha256.derive(token, name.as_bytes(), ITERATIONS);
    u16::from_be_bytes([keys.stored[0], keys.stored[1]])
}

pub(super) fn hash_salted(token: &[u8], salt: [u8; 16], iterations: u32) -> Secret {
    Secret {
        salt,
        iterations,
        sha256: Hash::Sha256.derive(token, &salt, iterations),
        sha512: Hash::Sha512.derive(token, &salt, iterations),
    }
}

/// As slow as [`hash_token`].
pub(super) fn verify(secret: &Secret, token: &[u8]) -> bool {
    let given = Hash::Sha256.derive(token, &secret.salt, secret.iterations);
    given.stored.ct_eq(&secret.sha256.stored).into()
}
