//! Who a client is, and whom it trusts.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, io};

use futures_rustls::pki_types::pem::PemObject;
use futures_rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use futures_rustls::rustls::{self, ClientConfig, RootCertStore};

use crate::error::Error;

/// A user's name and token.
#[derive(Clone)]
#[non_exhaustive]
pub struct Credentials {
    /// The user.
    pub user: String,
    /// Its secret. `Debug` leaves it out.
    pub token: String,
}

impl Credentials {
    /// This user with this token.
    pub fn new(user: impl Into<String>, token: impl Into<String>) -> Self {
        let (user, token) = (user.into(), token.into());
        Self { user, token }
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Credentials").field(&self.user).finish()
    }
}

/// Where a client gets the JWT that it logs in with.
#[derive(Clone)]
pub struct Jwt(Arc<dyn Fn() -> io::Result<String> + Send + Sync>);

impl Jwt {
    /// This one, for a client that will be done before it expires.
    pub fn new(token: impl Into<String>) -> Self {
        let token = token.into();
        Self::from_fn(move || Ok(token.clone()))
    }

    /// Calls `current` for each new connection, on the task that connects. So it should be quick, and
    /// return a JWT that something else keeps fresh.
    pub fn from_fn(current: impl Fn() -> io::Result<String> + Send + Sync + 'static) -> Self {
        Self(Arc::new(current))
    }

    /// For the load generator too, which has sockets of its own.
    #[doc(hidden)]
    pub fn current(&self) -> Result<String, Error> {
        (self.0)().map_err(|error| Error::Invalid(format!("no JWT: {error}")))
    }
}

impl fmt::Debug for Jwt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Jwt")
    }
}

/// What [`Tls::load`] reads. The files are in PEM form.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct TlsOptions {
    /// The authorities that vouch for brokers. Default: the system's.
    pub authority: Option<PathBuf>,
    /// This client's certificate and its key, for a broker that asks. It names the user, unless
    /// the client also has credentials or a JWT.
    pub identity: Option<(PathBuf, PathBuf)>,
    /// The name that every broker's certificate must have. Default: the host that is dialed.
    pub server_name: Option<String>,
}

/// TLS, ready for use. Clones are cheap, and resume each other's sessions.
#[derive(Clone)]
pub struct Tls {
    config: Arc<ClientConfig>,
    server_name: Option<ServerName<'static>>,
}

impl Tls {
    /// Reads and checks the files.
    pub fn load(options: &TlsOptions) -> Result<Self, Error> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(match &options.authority {
            Some(path) => certificates(path)?,
            None => rustls_native_certs::load_native_certs().certs,
        });
        if roots.is_empty() {
            return Err(invalid("no usable certificate authority was found"));
        }
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(invalid)?
            .with_root_certificates(roots);
        let config = match &options.identity {
            None => builder.with_no_client_auth(),
            Some((certificate, key)) => {
                let key = PrivateKeyDer::from_pem_slice(&read(key)?)
                    .map_err(|_| invalid(format!("{key:?} holds no unencrypted PEM key")))?;
                (builder.with_client_auth_cert(certificates(certificate)?, key)).map_err(invalid)?
            }
        };
        Ok(Self {
            config: Arc::new(config),
            server_name: options.server_name.as_deref().map(name).transpose()?,
        })
    }

    /// For the load generator too, which has sockets of its own.
    #[doc(hidden)]
    pub fn towards(
        &self,
        address: &str,
    ) -> Result<(Arc<ClientConfig>, ServerName<'static>), Error> {
        let host = address.rsplit_once(':').map_or(address, |(host, _)| host);
        let dialed = || name(host.trim_matches(['[', ']']));
        Ok((
            self.config.clone(),
            self.server_name.clone().map_or_else(dialed, Ok)?,
        ))
    }
}

impl fmt::Debug for Tls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Tls").field(&self.server_name).finish()
    }
}

fn invalid(problem: impl fmt::Display) -> Error {
    Error::Invalid(format!("TLS: {problem}"))
}

fn name(host: &str) -> Result<ServerName<'static>, Error> {
    let name = ServerName::try_from(host.to_owned());
    name.map_err(|_| invalid(format!("{host:?} is neither a host name nor an IP address")))
}

/// PEM ignores the text outside its blocks, so bytes that do not decode are not an error here.
fn read(path: &Path) -> Result<Vec<u8>, Error> {
    let bytes = std::fs::read(path).map_err(|it| invalid(format!("cannot read {path:?}: {it}")))?;
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    Ok(text.into_owned().into_bytes())
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, Error> {
    let parsed = Result::<Vec<_>, _>::from_iter(CertificateDer::pem_slice_iter(&read(path)?));
    let found = parsed.ok().filter(|found| !found.is_empty());
    found.ok_or_else(|| invalid(format!("{path:?} holds no PEM certificate")))
}
