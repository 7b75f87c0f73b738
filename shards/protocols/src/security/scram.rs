//! The server's side of SCRAM (RFC 5802), without channel binding. It needs no slow hashing.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use millrace_state::access::{Hash, User};
use subtle::ConstantTimeEq;

use super::secret::{ITERATIONS, digest, random, sign};

/// An exchange that waits for the client's proof.
pub struct Scram {
    hash: Hash,
    /// `None` for a name that nobody has. The exchange runs to its end all the same, as it does for
    /// a user with no credential for the mechanism.
    user: Option<Arc<User>>,
    /// The first message's header, which the last must repeat.
    binding: String,
    nonce: String,
    /// The first two messages, as the proof covers them.
    transcript: String,
}

impl Scram {
    /// Takes the client's first message, and gives the server's. `None` if it is malformed.
    /// `find` gives the user with a name, and the salt to show if there is no credential.
    pub fn begin(
        hash: Hash,
        message: &[u8],
        find: impl FnOnce(&str) -> (Option<Arc<User>>, [u8; 16]),
    ) -> Option<(Self, String)> {
        let own_nonce = BASE64_STANDARD.encode(random::<18>());
        Self::begin_with(hash, message, find, &own_nonce)
    }

    fn begin_with(
        hash: Hash,
        message: &[u8],
        find: impl FnOnce(&str) -> (Option<Arc<User>>, [u8; 16]),
        own_nonce: &str,
    ) -> Option<(Self, String)> {
        let message = str::from_utf8(message).ok()?;
        let (flag, rest) = message.split_once(',')?;
        let (acting_as, bare) = rest.split_once(',')?;
        let mut attributes = bare.split(',');
        let name = attributes.next()?.strip_prefix("n=")?;
        let their_nonce = attributes.next()?.strip_prefix("r=")?;
        let is_oneself = acting_as.is_empty() || acting_as.strip_prefix("a=") == Some(name);
        if !matches!(flag, "n" | "y") || !is_oneself || their_nonce.is_empty() {
            return None;
        }
        let (user, decoy_salt) = find(name);
        let (salt, iterations) = match user.as_ref().and_then(|user| user.secret.get(hash)) {
            Some(credential) => (&credential.salt[..], credential.iterations),
            None => (&decoy_salt[..], ITERATIONS),
        };
        let nonce = format!("{their_nonce}{own_nonce}");
        let reply = format!(
            "r={nonce},s={},i={iterations}",
            BASE64_STANDARD.encode(salt)
        );
        let exchange = Self {
            hash,
            user,
            binding: BASE64_STANDARD.encode(&message[..message.len() - bare.len()]),
            nonce,
            transcript: format!("{bare},{reply}"),
        };
        Some((exchange, reply))
    }

    /// The user that the client claims to be, if there is one.
    pub fn claimed(&self) -> Option<&Arc<User>> {
        self.user.as_ref()
    }

    /// Takes the client's last message. If its proof holds, gives the server's last.
    pub fn finish(&self, message: &[u8]) -> Option<String> {
        let (signed, proof) = str::from_utf8(message).ok()?.rsplit_once(",p=")?;
        let mut attributes = signed.split(',');
        let binding = attributes.next()?.strip_prefix("c=")?;
        let nonce = attributes.next()?.strip_prefix("r=")?;
        // librdkafka before 2.6.1 puts its own part in front a second time.
        if binding != self.binding || !nonce.ends_with(&self.nonce) {
            return None;
        }
        let (hash, signed) = (self.hash, format!("{},{signed}", self.transcript));
        let keys = &self.user.as_ref()?.secret.get(hash)?.keys;
        let mut client_key = BASE64_STANDARD.decode(proof).ok()?;
        let mask = sign(hash, &keys.stored, signed.as_bytes());
        (client_key.iter_mut().zip(mask.as_ref())).for_each(|(byte, mask)| *byte ^= mask);
        let holds: bool = digest(hash, &client_key)
            .as_ref()
            .ct_eq(&keys.stored)
            .into();
        let signature = sign(hash, &keys.server, signed.as_bytes());
        holds.then(|| format!("v={}", BASE64_STANDARD.encode(signature)))
    }
}

#[cfg(test)]
mod tests {
    use super::super::secret::{hash_salted, verify};
    use super::*;

    const FIRST: &str = "n,,n=user,r=rOprNGfwEbeRWgbNEkqO";
    const OWN_NONCE: &str = "%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0";
    const LAST: &str = "c=biws,r=rOprNGfwEbeRWgbNEkqO%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0,\
                        p=dHzbZapWIk4jUhN+Ute9ytag9zjfMHgsqmmiz7AndVQ=";

    fn user() -> Arc<User> {
        let salt = BASE64_STANDARD.decode("W22ZaJ0SNY7soEsUEjb6gQ==").unwrap();
        Arc::new(User {
            name: "user".into(),
            permissions: Default::default(),
            quotas: Default::default(),
            secret: hash_salted(b"pencil", salt.try_into().unwrap(), 4096),
            generation: 0,
        })
    }

    fn exchange(user: &Arc<User>, first: &[u8], last: &[u8]) -> Option<String> {
        let (scram, _) = Scram::begin_with(
            Hash::Sha256,
            first,
            |_| (Some(user.clone()), [0; 16]),
            OWN_NONCE,
        )?;
        scram.finish(last)
    }

    #[test]
    fn the_example_of_rfc_7677_passes_and_no_change_to_one_of_its_bytes_does() {
        let user = user();
        for (hash, credential) in user.secret.iter() {
            assert!(verify(hash, credential, b"pencil") && !verify(hash, credential, b"pencil "));
        }
        let whole = [FIRST.as_bytes(), LAST.as_bytes()].concat();
        let run = |bytes: &[u8]| exchange(&user, &bytes[..FIRST.len()], &bytes[FIRST.len()..]);
        let signature = "v=6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4=";
        assert_eq!(run(&whole).as_deref(), Some(signature));
        for (at, byte) in (0..whole.len()).flat_map(|at| b",=yA\xff".map(|byte| (at, byte))) {
            let mut changed = whole.clone();
            changed[at] = byte;
            assert!(changed == whole || run(&changed).is_none(), "{at} {byte}");
        }
    }
}
