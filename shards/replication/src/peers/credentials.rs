//! What a node proves its membership with: a shared token, a certificate, or both.
//!
//! No secret can be read back from these types, and no error quotes one.

use std::fmt;
use std::sync::Arc;

use aws_lc_rs::hmac;
use futures_rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use futures_rustls::rustls::client::danger::ServerCertVerifier;
use futures_rustls::rustls::client::{Resumption, WebPkiServerVerifier};
use futures_rustls::rustls::server::WebPkiClientVerifier;
use futures_rustls::rustls::server::danger::ClientCertVerifier;
use futures_rustls::rustls::{self, ClientConfig, ServerConfig};
use futures_rustls::{TlsAcceptor, TlsConnector};

use super::throwaway;
use crate::pem::{parse_authorities, parse_certificates, parse_key, provider};

const TOKEN_BYTES_MIN: usize = 16;

/// Space around a token does not count.
pub struct Tokens<'a> {
    pub current: &'a [u8],
    /// Its file as it was saved, which is the token to a peer that speaks protocol 2 at most.
    pub undecoded: &'a [u8],
    /// It is as good as the current one, which it is to replace.
    pub next: Option<&'a [u8]>,
}

/// The contents of three PEM files, and the host at which other nodes dial this one.
pub struct TlsFiles<'a> {
    pub certificate: &'a [u8],
    pub key: &'a [u8],
    pub authority: &'a [u8],
    pub host: &'a str,
}

/// Why there are no [`Credentials`].
#[derive(Debug, thiserror::Error)]
pub enum CredentialsError {
    #[error(
        "nodes must authenticate each other: set cluster.token_file, or cluster.tls_cert, tls_key and tls_ca, or both"
    )]
    Missing,
    #[error(
        "the token has {0} bytes, and needs {TOKEN_BYTES_MIN}; make one with `head -c 32 /dev/urandom | base64`"
    )]
    ShortToken(usize),
    #[error("the next token has {0} bytes, and needs {TOKEN_BYTES_MIN}")]
    ShortNextToken(usize),
    #[error("no key can be made for the links between nodes: {0}")]
    Throwaway(rustls::Error),
    /// What is wrong with `cluster.tls_cert`. The text does not say which file it is about.
    #[error("{0}")]
    Certificate(String),
    /// The same for `cluster.tls_key`.
    #[error("{0}")]
    Key(String),
    /// The same for `cluster.tls_ca`.
    #[error("{0}")]
    Authority(String),
}

/// How this node and its peers authenticate each other.
#[derive(Clone)]
pub struct Credentials {
    pub(super) methods: AuthMethods,
    /// Made of the current token and the next, or the current one twice. With none, of no bytes.
    pub(super) keys: [hmac::Key; 2],
    /// Made of [`Tokens::undecoded`].
    pub(super) undecoded_key: hmac::Key,
    pub(super) connector: TlsConnector,
    pub(super) acceptor: TlsAcceptor,
    /// `None` without certificates.
    diallers: Option<Arc<dyn ClientCertVerifier>>,
    token_count: usize,
}

impl Credentials {
    /// The certificate must be one that peers would accept.
    pub fn new(tokens: Option<Tokens>, tls: Option<TlsFiles>) -> Result<Self, CredentialsError> {
        let current = tokens.as_ref().map(|tokens| tokens.current.trim_ascii());
        let next = (tokens.as_ref()).and_then(|tokens| Some(tokens.next?.trim_ascii()));
        match [current, next].map(|token| token.map(<[u8]>::len)) {
            [None, _] if tls.is_none() => return Err(CredentialsError::Missing),
            [Some(bytes @ ..TOKEN_BYTES_MIN), _] => {
                return Err(CredentialsError::ShortToken(bytes));
            }
            [_, Some(bytes @ ..TOKEN_BYTES_MIN)] => {
                return Err(CredentialsError::ShortNextToken(bytes));
            }
            _ => {}
        }
        let methods = AuthMethods(u8::from(current.is_some()) | u8::from(tls.is_some()) << 1);
        let (mut client, mut server, diallers) = match tls {
            Some(files) => configure_tls(files)?,
            None => throwaway::configure()
                .map(|(client, server)| (client, server, None))
                .map_err(CredentialsError::Throwaway)?,
        };
        // Every connection authenticates anew, and shards share no session cache.
        client.resumption = Resumption::disabled();
        server.send_tls13_tickets = 0;
        let key = |token: Option<&[u8]>| hmac::Key::new(hmac::HMAC_SHA256, token.unwrap_or(&[]));
        Ok(Self {
            methods,
            keys: [key(current), key(next.or(current))],
            undecoded_key: key(tokens.map(|tokens| tokens.undecoded.trim_ascii())),
            connector: Arc::new(client).into(),
            acceptor: Arc::new(server).into(),
            diallers,
            token_count: current.iter().chain(&next).count(),
        })
    }

    /// Two while the token is being replaced.
    pub fn token_count(&self) -> usize {
        self.token_count
    }

    pub(super) fn has_certificates(&self) -> bool {
        self.diallers.is_some()
    }

    /// Whether a dialler that showed `chain` under earlier credentials would be let in now.
    pub(super) fn check_dialler(&self, chain: &[CertificateDer]) -> Result<(), rustls::Error> {
        let Some(diallers) = &self.diallers else {
            return Ok(());
        };
        let (own, issuers) = (chain.split_first()).ok_or(rustls::Error::NoCertificatesPresented)?;
        (diallers.verify_client_cert(own, issuers, UnixTime::now())).map(drop)
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Credentials({})", self.methods)
    }
}

/// Bit 0 is a token, and bit 1 is TLS.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct AuthMethods(pub u8);

impl fmt::Display for AuthMethods {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.0 {
            0 => "nothing",
            1 => "a token",
            2 => "TLS",
            3 => "a token and TLS",
            _ => "unknown means",
        })
    }
}

type TlsParts = (
    ClientConfig,
    ServerConfig,
    Option<Arc<dyn ClientCertVerifier>>,
);

fn configure_tls(files: TlsFiles) -> Result<TlsParts, CredentialsError> {
    use CredentialsError::{Authority, Certificate, Key};
    let provider = provider();
    let chain = parse_certificates(files.certificate).map_err(Certificate)?;
    let key = parse_key(files.key).map_err(Key)?;
    let roots = parse_authorities(files.authority).map_err(Authority)?;
    let servers = WebPkiServerVerifier::builder_with_provider(roots.clone(), provider.clone());
    let servers = servers
        .build()
        .map_err(|error| Authority(error.to_string()))?;
    let clients = WebPkiClientVerifier::builder_with_provider(roots, provider.clone());
    let clients = clients
        .build()
        .map_err(|error| Authority(error.to_string()))?;

    let name = ServerName::try_from(files.host)
        .map_err(|_| Certificate(format!("no certificate can name {:?}", files.host)))?;
    let (own, issuers, now) = (&chain[0], &chain[1..], UnixTime::now());
    let verified = servers.verify_server_cert(own, issuers, &name, &[], now);
    verified
        .and_then(|_| clients.verify_client_cert(own, issuers, now))
        .map_err(|error| {
            Certificate(format!(
                "other nodes would refuse it ({error}); it must come from cluster.tls_ca, name \
                 {:?}, and allow both server and client use",
                files.host
            ))
        })?;

    let mismatch = |error: rustls::Error| Key(format!("does not fit cluster.tls_cert: {error}"));
    let client = ClientConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(&[&rustls::version::TLS13])
        .map_err(mismatch)?
        .with_webpki_verifier(servers)
        .with_client_auth_cert(chain.clone(), key.clone_key())
        .map_err(mismatch)?;
    let server = ServerConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&rustls::version::TLS13])
        .map_err(mismatch)?
        .with_client_cert_verifier(clients.clone())
        .with_single_cert(chain, key)
        .map_err(mismatch)?;
    Ok((client, server, Some(clients)))
}
