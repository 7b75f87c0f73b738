//! Reading an issuer's keys from a file or a URL. It blocks.

use std::io::Read;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use millrace_broker::api::pem::{parse_certificates, provider};
use ureq::Agent;
use ureq::http::Uri;
use ureq::tls::{Certificate, RootCerts, TlsConfig};

use super::jwt::KeySet;

const BYTES_MAX: u64 = 1 << 20;
/// For all of a fetch, from resolving the name to the last byte.
const TIMEOUT: Duration = Duration::from_secs(5);

/// Where a JWKS is.
pub struct KeySource(Place);

enum Place {
    File(PathBuf),
    Url(Uri, Agent),
}

impl std::fmt::Debug for KeySource {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(match self.0 {
            Place::File(_) => "a file",
            Place::Url(..) => "a URL",
        })
    }
}

/// The authorities that vouch for the issuer's web server.
pub struct Authorities(Vec<Certificate<'static>>);

impl Authorities {
    /// `None` means the system's.
    pub fn load(pem: Option<&[u8]>) -> Result<Self, String> {
        let roots = match pem {
            Some(pem) => parse_certificates(encoding_rs::UTF_8.decode(pem).0.as_bytes())?,
            None => rustls_native_certs::load_native_certs().certs,
        };
        let owned = roots.iter().map(|it| Certificate::from_der(it).to_owned());
        Ok(Self(owned.collect()))
    }
}

impl KeySource {
    pub fn file(path: PathBuf) -> Self {
        Self(Place::File(path))
    }

    /// Checks the URL, and fetches nothing yet.
    pub fn url(url: &str, authorities: Authorities) -> Result<Self, &'static str> {
        const EXPECTED: &str = "expected a URL that starts with https://";
        let uri: Uri = url.parse().map_err(|_| EXPECTED)?;
        let host = uri.host().filter(|it| !it.is_empty()).ok_or(EXPECTED)?;
        if uri.authority().is_some_and(|it| it.as_str().contains('@')) {
            return Err("must hold no password, since `millrace config check` prints it");
        }
        let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
        let is_loopback = host == "localhost" || address.is_ok_and(|it| it.is_loopback());
        match uri.scheme_str() {
            Some("https") => {}
            Some("http") if is_loopback => {}
            Some("http") => {
                return Err(
                    "whoever can change the keys on their way can log in as anybody; use \
                            https://, or security.oauth_jwks_file",
                );
            }
            _ => return Err(EXPECTED),
        }
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(provider())
            .root_certs(RootCerts::new_with_certs(&authorities.0));
        let mut config = Agent::config_builder()
            .tls_config(tls.build())
            .timeout_global(Some(TIMEOUT))
            .max_redirects(0)
            .max_idle_connections(0)
            .http_status_as_error(false);
        if is_loopback {
            config = config.proxy(None);
        }
        Ok(Self(Place::Url(uri, config.build().new_agent())))
    }

    /// The keys, or what is wrong, to follow the source's name.
    pub fn read(&self) -> Result<KeySet, String> {
        let source: Box<dyn Read> = match &self.0 {
            Place::File(path) => {
                let file = std::fs::File::open(path);
                Box::new(file.map_err(|error| format!("cannot be read: {error}"))?)
            }
            Place::Url(uri, agent) => {
                let reply = agent.get(uri).call();
                let reply = reply.map_err(|error| format!("cannot be fetched: {error}"))?;
                if !reply.status().is_success() {
                    return Err(format!("was answered with HTTP status {}", reply.status()));
                }
                Box::new(reply.into_body().into_reader())
            }
        };
        let mut bytes = Vec::new();
        let read = source.take(BYTES_MAX + 1).read_to_end(&mut bytes);
        read.map_err(|error| format!("cannot be read: {error}"))?;
        match bytes.len() as u64 > BYTES_MAX {
            true => Err("is over 1MiB".into()),
            false => KeySet::parse(&bytes),
        }
    }
}
