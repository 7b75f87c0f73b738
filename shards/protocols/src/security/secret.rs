//! Turning a token into the salted hashes of RFC 5802, which serve plain logins too.

use std::num::NonZeroU32;

use aws_lc_rs::{digest, hmac, pbkdf2};
use millrace_state::access::{Credential, Hash, ScramKeys, Secret};
use subtle::ConstantTimeEq;

/// Kafka's clients take 4,096 to 16,384, and repeat them at each SCRAM login.
pub(super) const ITERATIONS: u32 = 8192;

fn algorithms(hash: Hash) -> (hmac::Algorithm, pbkdf2::Algorithm) {
    match hash {
        Hash::Sha256 => (hmac::HMAC_SHA256, pbkdf2::PBKDF2_HMAC_SHA256),
        Hash::Sha512 => (hmac::HMAC_SHA512, pbkdf2::PBKDF2_HMAC_SHA512),
    }
}

pub(super) fn sign(hash: Hash, key: &[u8], message: &[u8]) -> hmac::Tag {
    hmac::sign(&hmac::Key::new(algorithms(hash).0, key), message)
}

pub(super) fn digest(hash: Hash, bytes: &[u8]) -> digest::Digest {
    digest::digest(algorithms(hash).0.digest_algorithm(), bytes)
}

/// The length of a salted token.
pub fn salted_bytes(hash: Hash) -> usize {
    algorithms(hash).0.digest_algorithm().output_len()
}

/// The quick part of hashing, for a token that has been salted and stretched.
pub fn keys_of(hash: Hash, salted: &[u8]) -> ScramKeys {
    let client_key = sign(hash, salted, b"Client Key");
    ScramKeys {
        stored: digest(hash, client_key.as_ref()).as_ref().into(),
        server: sign(hash, salted, b"Server Key").as_ref().into(),
    }
}

fn derive(hash: Hash, token: &[u8], salt: &[u8], iterations: u32) -> ScramKeys {
    let mut salted = vec![0; salted_bytes(hash)];
    let iterations = NonZeroU32::new(iterations).unwrap_or(NonZeroU32::MIN);
    pbkdf2::derive(algorithms(hash).1, iterations, salt, token, &mut salted);
    keys_of(hash, &salted)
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
    let keys = derive(Hash::Sha256, token, name.as_bytes(), ITERATIONS);
    u16::from_be_bytes([keys.stored[0], keys.stored[1]])
}

pub(super) fn hash_salted(token: &[u8], salt: [u8; 16], iterations: u32) -> Secret {
    let credential = |hash| Credential {
        salt: salt.into(),
        iterations,
        keys: derive(hash, token, &salt, iterations),
    };
    Secret {
        sha256: Some(credential(Hash::Sha256)),
        sha512: Some(credential(Hash::Sha512)),
        signing: None,
    }
}

/// As slow as [`hash_token`].
pub(super) fn verify(hash: Hash, credential: &Credential, token: &[u8]) -> bool {
    let given = derive(hash, token, &credential.salt, credential.iterations);
    given.stored.ct_eq(&credential.keys.stored).into()
}
