//! What is kept of a user's tokens: a salted hash for each SCRAM mechanism, or none. A user
//! may also have a signing secret, which is kept as it is.
//!
//! It has three stored forms, which begin alike:
//!
//! ```text
//! salt, iterations, keys for SHA-256, keys for SHA-512         both share a salt of 16 bytes
//! zeros, 0, two optional credentials                           any other; since protocol 3
//! ones, 0, two optional credentials, signing secret            since protocol 3
//! ```

use std::fmt;
use std::sync::Arc;

use serde::de::{self, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// The first protocol in which a user may lack a credential, have two with different salts, or have a
/// signing secret.
pub const CREDENTIALS_PROTOCOL: u16 = 3;

type SharedSalt = [u8; 16];

/// In the salt's place, in the form that has a signing secret.
const HAS_SIGNING: SharedSalt = [1; 16];

/// The hash function of a SCRAM mechanism.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Hash {
    Sha256,
    Sha512,
}

/// What SCRAM keeps of a token, for one hash function.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ScramKeys {
    pub stored: Vec<u8>,
    pub server: Vec<u8>,
}

/// A token's salted hash for one mechanism.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Credential {
    pub salt: Vec<u8>,
    pub iterations: u32,
    pub keys: ScramKeys,
}

/// What RocketMQ's clients sign their requests with. Checking a signature takes the secret itself.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SigningSecret(Arc<[u8]>);

impl SigningSecret {
    pub fn new(bytes: &[u8]) -> Self {
        Self(bytes.into())
    }

    pub fn expose(&self) -> &[u8] {
        &self.0
    }
}

/// A user's credentials. Without any, only a certificate or a JWT logs it in.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Secret {
    pub sha256: Option<Credential>,
    pub sha512: Option<Credential>,
    pub signing: Option<SigningSecret>,
}

impl Secret {
    pub fn get(&self, hash: Hash) -> Option<&Credential> {
        match hash {
            Hash::Sha256 => self.sha256.as_ref(),
            Hash::Sha512 => self.sha512.as_ref(),
        }
    }

    /// Returns the credential that was there.
    pub fn replace(&mut self, hash: Hash, new: Option<Credential>) -> Option<Credential> {
        let place = match hash {
            Hash::Sha256 => &mut self.sha256,
            Hash::Sha512 => &mut self.sha512,
        };
        std::mem::replace(place, new)
    }

    pub fn iter(&self) -> impl Iterator<Item = (Hash, &Credential)> {
        let hashes = [Hash::Sha256, Hash::Sha512].into_iter();
        hashes.filter_map(|hash| Some((hash, self.get(hash)?)))
    }

    pub fn has_token(&self) -> bool {
        self.iter().next().is_some()
    }

    /// One credential for each token. Two that share a salt were made from one.
    pub fn tokens(&self) -> impl Iterator<Item = (Hash, &Credential)> {
        self.iter()
            .take(if self.shared().is_some() { 1 } else { 2 })
    }

    /// What every node must speak before it is stored or sent.
    pub fn protocol(&self) -> u16 {
        self.first_form().map_or(CREDENTIALS_PROTOCOL, |_| 1)
    }

    fn first_form(&self) -> Option<(SharedSalt, u32, &ScramKeys, &ScramKeys)> {
        self.shared().filter(|_| self.signing.is_none())
    }

    /// The salt and the iterations, if both credentials have the same, and then the keys of each.
    fn shared(&self) -> Option<(SharedSalt, u32, &ScramKeys, &ScramKeys)> {
        let (one, other) = self.sha256.as_ref().zip(self.sha512.as_ref())?;
        let salt = one.salt[..].try_into().ok()?;
        (one.salt == other.salt && one.iterations == other.iterations && one.iterations > 0)
            .then_some((salt, one.iterations, &one.keys, &other.keys))
    }
}

impl fmt::Debug for Credential {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("<secret>")
    }
}

impl fmt::Debug for SigningSecret {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("<secret>")
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("<secret>")
    }
}

impl Serialize for Secret {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self {
            sha256,
            sha512,
            signing,
        } = self;
        match (self.first_form(), signing) {
            (Some(shared), _) => shared.serialize(serializer),
            (None, None) => (SharedSalt::default(), 0u32, sha256, sha512).serialize(serializer),
            (None, Some(signing)) => {
                (HAS_SIGNING, 0u32, sha256, sha512, signing).serialize(serializer)
            }
        }
    }
}

impl<'de> Deserialize<'de> for Secret {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_tuple(5, AnyForm)
    }
}

struct AnyForm;

impl<'de> Visitor<'de> for AnyForm {
    type Value = Secret;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a user's credentials")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut fields: A) -> Result<Secret, A::Error> {
        let (salt, iterations): (SharedSalt, u32) = (next(&mut fields)?, next(&mut fields)?);
        let mut credential = || match iterations {
            0 => next(&mut fields),
            _ => next(&mut fields).map(|keys| {
                Some(Credential {
                    salt: salt.into(),
                    iterations,
                    keys,
                })
            }),
        };
        Ok(Secret {
            sha256: credential()?,
            sha512: credential()?,
            signing: match (salt, iterations) {
                (HAS_SIGNING, 0) => Some(next(&mut fields)?),
                _ => None,
            },
        })
    }
}

fn next<'de, A: SeqAccess<'de>, T: Deserialize<'de>>(fields: &mut A) -> Result<T, A::Error> {
    (fields.next_element()?).ok_or_else(|| de::Error::custom("a secret lacks a field"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_of_release_0_1_0_is_read_and_written_unchanged() {
        let bytes = [&[7; 16][..], &[0x80, 0x40], &[1, 1, 1, 2], &[1, 3, 1, 4]].concat();
        let secret: Secret = postcard::from_bytes(&bytes).unwrap();
        let found = secret.iter().map(|(_, it)| {
            assert_eq!((&it.salt[..], it.iterations), (&[7; 16][..], 8192));
            [it.keys.stored[0], it.keys.server[0]]
        });
        assert_eq!(Vec::from_iter(found), [[1, 2], [3, 4]]);
        assert_eq!(secret.protocol(), 1);
        assert_eq!(postcard::to_stdvec(&secret).unwrap(), bytes);
    }

    #[test]
    fn the_later_forms_keep_their_bytes() {
        for (mark, signing) in [(0, &[][..]), (1, &[1, b's'])] {
            let credentials = [0, 1, 1, 7, 0x80, 0x20, 1, 3, 1, 4];
            let bytes = [&[mark; 16][..], &[0], &credentials, signing].concat();
            let secret: Secret = postcard::from_bytes(&bytes).unwrap();
            let found = secret
                .iter()
                .map(|(hash, it)| (hash, it.salt[0], it.iterations));
            assert_eq!(Vec::from_iter(found), [(Hash::Sha512, 7, 4096)]);
            assert_eq!(
                secret.signing,
                (mark == 1).then(|| SigningSecret::new(b"s"))
            );
            assert_eq!(secret.protocol(), CREDENTIALS_PROTOCOL);
            assert_eq!(postcard::to_stdvec(&secret).unwrap(), bytes);
        }
    }

    #[test]
    fn any_secret_reads_back_as_it_was_written() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut credential = || {
            (rng.u8(..4) > 0).then(|| Credential {
                salt: vec![rng.u8(..2); rng.usize(15..17)],
                iterations: rng.u32(..2) * 4096,
                keys: ScramKeys {
                    stored: vec![rng.u8(..); 32],
                    server: vec![rng.u8(..); 32],
                },
            })
        };
        let mut shared = 0;
        for round in 0..2000 {
            let (sha256, sha512) = (credential(), credential());
            let signing = (round % 3 == 0).then(|| SigningSecret::new(b"s"));
            let secret = Secret {
                sha256,
                sha512,
                signing,
            };
            let bytes = postcard::to_stdvec(&(&secret, 9u8)).unwrap();
            shared += usize::from(secret.protocol() == 1);
            assert_eq!(postcard::from_bytes(&bytes), Ok((secret, 9u8)));
        }
        assert!((10..1000).contains(&shared));
    }
}
