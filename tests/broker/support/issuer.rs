//! An OAuth issuer on loopback: its keys at `/jwks`, and a JWT for the user `app` at `/token`.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, Weak};
use std::time::SystemTime;

use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::rsa::{self, KeySize};
use aws_lc_rs::signature::{
    ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, KeyPair, RSA_PKCS1_SHA256,
};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use futures_rustls::pki_types::pem::PemObject;
use futures_rustls::pki_types::{CertificateDer, PrivateKeyDer};
use futures_rustls::rustls::{self, ServerConfig, ServerConnection, StreamOwned};
use serde_json::{Value, json};

use super::{Authority, Setup};

const ISSUER: &str = "https://issuer.example";
const AUDIENCE: &str = "millrace";

pub fn base64(bytes: impl AsRef<[u8]>) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(bytes)
}

/// The claims of a JWT for `user` that expires in at least this long.
pub fn claims(user: &str, seconds: i64) -> Value {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() as i64;
    json!({ "iss": ISSUER, "aud": AUDIENCE, "sub": user, "iat": now, "exp": now + 1 + seconds })
}

/// A signing key with its `kid`.
pub enum Key {
    Rsa(&'static str, rsa::KeyPair),
    Ec(&'static str, EcdsaKeyPair),
}

impl Key {
    pub fn rsa(id: &'static str) -> Self {
        Self::Rsa(id, rsa::KeyPair::generate(KeySize::Rsa2048).unwrap())
    }

    pub fn ec(id: &'static str) -> Self {
        Self::Ec(
            id,
            EcdsaKeyPair::generate(&ECDSA_P256_SHA256_FIXED_SIGNING).unwrap(),
        )
    }

    pub fn jwks(&self) -> String {
        let key = match self {
            Self::Rsa(id, pair) => {
                let public = pair.public_key();
                let n = base64(public.modulus().big_endian_without_leading_zero());
                json!({ "kty": "RSA", "kid": id, "use": "sig", "alg": "RS256", "n": n, "e": "AQAB" })
            }
            Self::Ec(id, pair) => {
                let (x, y) = pair.public_key().as_ref()[1..].split_at(32);
                json!({ "kty": "EC", "kid": id, "crv": "P-256", "x": base64(x), "y": base64(y) })
            }
        };
        let shared = json!({ "kty": "oct", "kid": "shared", "k": base64("known to all") });
        json!({ "keys": [shared, { "kty": "future" }, key] }).to_string()
    }

    pub fn sign(&self, claims: &Value) -> String {
        let header = match self {
            Self::Rsa(id, _) => json!({ "alg": "RS256", "kid": id, "typ": "JWT" }),
            Self::Ec(id, _) => json!({ "alg": "ES256", "kid": id }),
        };
        let signed = format!(
            "{}.{}",
            base64(header.to_string()),
            base64(claims.to_string())
        );
        let (random, message) = (SystemRandom::new(), signed.as_bytes());
        let signature = match self {
            Self::Rsa(_, pair) => {
                let mut signature = vec![0; pair.public_modulus_len()];
                pair.sign(&RSA_PKCS1_SHA256, &random, message, &mut signature)
                    .unwrap();
                signature
            }
            Self::Ec(_, pair) => pair.sign(&random, message).unwrap().as_ref().into(),
        };
        format!("{signed}.{}", base64(signature))
    }

    /// A JWT for `user` that outlasts any test.
    pub fn jwt(&self, user: &str) -> String {
        self.sign(&claims(user, 3600))
    }

    /// Has a broker take this key's JWTs, with the key in a file.
    pub fn trusted_by(&self, setup: Setup) -> Setup {
        with_rules(setup).with_file("security.oauth_jwks_file", &self.jwks())
    }
}

fn with_rules(setup: Setup) -> Setup {
    setup
        .set("security.oauth_issuer", ISSUER)
        .set("security.oauth_audience", AUDIENCE)
}

struct State {
    key: Key,
    /// The status and body at `/jwks`.
    jwks: Mutex<(u16, String)>,
    fetches: Mutex<usize>,
}

/// It serves until it is dropped.
pub struct Issuer {
    state: Option<Arc<State>>,
    address: SocketAddr,
    authority: Option<String>,
}

impl Issuer {
    /// With an `authority`, it speaks HTTPS.
    pub fn start(key: Key, authority: Option<&Authority>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let state = Arc::new(State {
            jwks: Mutex::new((200, key.jwks())),
            key,
            fetches: Mutex::new(0),
        });
        let (address, shared) = (listener.local_addr().unwrap(), Arc::downgrade(&state));
        let tls = authority.map(server_config);
        std::thread::spawn(move || serve(&listener, &shared, tls.as_ref()));
        Self {
            state: Some(state),
            address,
            authority: authority.map(Authority::pem),
        }
    }

    fn state(&self) -> &State {
        self.state.as_ref().unwrap()
    }

    pub fn key(&self) -> &Key {
        &self.state().key
    }

    pub fn url(&self, path: &str) -> String {
        let scheme = if self.authority.is_some() {
            "https"
        } else {
            "http"
        };
        format!("{scheme}://{}{path}", self.address)
    }

    pub fn trusted_by(&self, setup: Setup) -> Setup {
        let setup = with_rules(setup).set("security.oauth_jwks_url", self.url("/jwks"));
        match &self.authority {
            Some(pem) => setup.with_file("security.oauth_jwks_ca", pem),
            None => setup,
        }
    }

    /// Changes the answer at `/jwks`.
    pub fn publish(&self, status: u16, body: &str) {
        *self.state().jwks.lock().unwrap() = (status, body.into());
    }

    pub fn fetches(&self) -> usize {
        *self.state().fetches.lock().unwrap()
    }
}

impl Drop for Issuer {
    fn drop(&mut self) {
        self.state = None;
        // Wakes the thread, which finds the state gone.
        _ = TcpStream::connect(self.address);
    }
}

fn server_config(authority: &Authority) -> Arc<ServerConfig> {
    let (certificate, key) = authority.issue("127.0.0.1");
    let chain = vec![CertificateDer::from_pem_slice(certificate.as_bytes()).unwrap()];
    let key = PrivateKeyDer::from_pem_slice(key.as_bytes()).unwrap();
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let builder =
        ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    Arc::new(
        builder
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(chain, key)
            .unwrap(),
    )
}

fn serve(listener: &TcpListener, state: &Weak<State>, tls: Option<&Arc<ServerConfig>>) {
    for stream in listener.incoming().flatten() {
        let Some(state) = state.upgrade() else {
            return;
        };
        _ = match tls.cloned().map(ServerConnection::new) {
            Some(connection) => answer(&state, StreamOwned::new(connection.unwrap(), stream)),
            None => answer(&state, stream),
        };
    }
}

fn answer(state: &State, stream: impl Read + Write) -> io::Result<()> {
    let (mut stream, mut head) = (BufReader::new(stream), String::new());
    while stream.read_line(&mut head)? > "\r\n".len() {}
    let head = head.to_ascii_lowercase();
    let length = head
        .lines()
        .find_map(|line| line.strip_prefix("content-length: "));
    stream.read_exact(&mut vec![0; length.map_or(0, |it| it.parse().unwrap())])?;
    let (status, body) = match head.starts_with("post /token ") {
        true => {
            let jwt = state.key.jwt("app");
            (
                200,
                json!({ "access_token": jwt, "token_type": "Bearer" }).to_string(),
            )
        }
        false => {
            *state.fetches.lock().unwrap() += 1;
            state.jwks.lock().unwrap().clone()
        }
    };
    let reply = format!(
        "HTTP/1.1 {status} -\r\nContent-Type: application/json\r\nContent-Length: {}\r\n\
         Connection: close\r\n\r\n{body}",
        body.len()
    );
    stream.get_mut().write_all(reply.as_bytes())?;
    stream.get_mut().flush()
}
