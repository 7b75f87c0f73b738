//! A listener's certificates. The thread that does its handshakes owns them, and checks their files
//! for changes before one, at most once a second.

use std::io::Read;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_rustls::pki_types::PrivatePkcs8KeyDer;
use futures_rustls::rustls::ServerConfig;
use futures_rustls::rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use millrace_broker::api::pem::{parse_authorities, parse_certificates, parse_key, provider};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::registry::Registry;

const CHECK_PERIOD: Duration = Duration::from_secs(1);
const FILE_BYTES_MAX: u64 = 1 << 20;

/// A PEM file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TlsFile {
    /// The configuration key that names it.
    pub key: String,
    pub path: PathBuf,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TlsSettings {
    pub certificate: TlsFile,
    pub key: TlsFile,
    /// With it, clients are asked for a certificate from one of these authorities.
    pub client_authority: Option<TlsFile>,
    /// Whether a client that is asked may show none.
    pub is_client_certificate_optional: bool,
}

/// A file that cannot be used. It quotes neither the path nor the contents.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TlsError {
    /// The configuration key that names the file.
    pub key: String,
    pub problem: String,
}

#[derive(PartialEq, Eq)]
struct Contents {
    certificate: Vec<u8>,
    key: Vec<u8>,
    client_authority: Option<Vec<u8>>,
}

/// The last set of files that worked, or a throwaway certificate.
pub struct Certificates {
    config: Arc<ServerConfig>,
    files: Option<Files>,
}

struct Files {
    settings: TlsSettings,
    /// What the last check read, whether or not it worked.
    last_read: Result<Contents, TlsError>,
    checked_at: Instant,
    reloads: Counter,
    failed_reloads: Counter,
}

impl std::fmt::Debug for Certificates {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.settings().fmt(formatter)
    }
}

impl Certificates {
    /// Reads the files, and checks that the key fits the certificate. It blocks.
    pub fn load(settings: TlsSettings) -> Result<Self, TlsError> {
        let contents = read_all(&settings)?;
        Ok(Self {
            config: configure(&settings, &contents)?,
            files: Some(Files {
                settings,
                last_read: Ok(contents),
                checked_at: Instant::now(),
                reloads: Counter::default(),
                failed_reloads: Counter::default(),
            }),
        })
    }

    /// One that is made now, for clients that want TLS and check no certificate. It proves nothing.
    pub fn throwaway() -> Result<Self, String> {
        let make = || {
            // Every client of TLS has this curve.
            let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
            let names = rcgen::CertificateParams::new(["millrace.invalid".to_owned()])?;
            Ok((names.self_signed(&key)?, key))
        };
        let (certificate, key) = make().map_err(|error: rcgen::Error| error.to_string())?;
        let key = PrivatePkcs8KeyDer::from(key.serialize_der());
        let mut config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .and_then(|it| {
                (it.with_no_client_auth())
                    .with_single_cert(vec![certificate.der().clone()], key.into())
            })
            .map_err(|error| error.to_string())?;
        config.ignore_client_order = true;
        Ok(Self {
            config: Arc::new(config),
            files: None,
        })
    }

    /// `None` for a throwaway certificate.
    pub fn settings(&self) -> Option<&TlsSettings> {
        self.files.as_ref().map(|files| &files.settings)
    }

    /// Has all these sets count their reloads together. With none, there are no such metrics.
    pub fn register<'a>(sets: impl Iterator<Item = &'a mut Self>, registry: &mut Registry) {
        let (reloads, failed_reloads) = (Counter::default(), Counter::default());
        let mut sets = sets.filter_map(|set| set.files.as_mut()).peekable();
        if sets.peek().is_some() {
            let help = "Times that changed certificate files were taken into use";
            registry.register("millrace_tls_reloads", help, reloads.clone());
            let help = "Times that changed certificate files were refused, and the old ones kept";
            registry.register("millrace_tls_failed_reloads", help, failed_reloads.clone());
        }
        for set in sets {
            (set.reloads, set.failed_reloads) = (reloads.clone(), failed_reloads.clone());
        }
    }

    /// For the next handshake. It may read the files, so never call it on a shard.
    pub fn current(&mut self) -> Arc<ServerConfig> {
        if let Some(files) = &mut self.files
            && files.checked_at.elapsed() >= CHECK_PERIOD
        {
            files.checked_at = Instant::now();
            let found = read_all(&files.settings);
            if found != files.last_read {
                files.last_read = found;
                files.reload(&mut self.config);
            }
        }
        self.config.clone()
    }
}

impl Files {
    fn reload(&self, current: &mut Arc<ServerConfig>) {
        let contents = self.last_read.as_ref().map_err(TlsError::clone);
        match contents.and_then(|contents| configure(&self.settings, contents)) {
            Ok(config) => {
                *current = config;
                self.reloads.inc();
                tracing::info!(
                    key = self.settings.certificate.key,
                    "the certificates were reloaded"
                );
            }
            Err(TlsError { key, problem }) => {
                self.failed_reloads.inc();
                tracing::error!(key, problem, "keeping the old certificates");
            }
        }
    }
}

fn invalid(file: &TlsFile, problem: impl ToString) -> TlsError {
    let (key, problem) = (file.key.clone(), problem.to_string());
    TlsError { key, problem }
}

fn read_all(settings: &TlsSettings) -> Result<Contents, TlsError> {
    let read = |pem: &TlsFile| {
        let mut bytes = Vec::new();
        std::fs::File::open(&pem.path)
            .and_then(|file| file.take(FILE_BYTES_MAX).read_to_end(&mut bytes))
            .map_err(|error| invalid(pem, format!("the file cannot be read: {error}")))?;
        // Files saved on Windows may start with a byte order mark, or be UTF-16.
        let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
        Ok(text.into_owned().into_bytes())
    };
    Ok(Contents {
        certificate: read(&settings.certificate)?,
        key: read(&settings.key)?,
        client_authority: settings.client_authority.as_ref().map(read).transpose()?,
    })
}

fn configure(settings: &TlsSettings, contents: &Contents) -> Result<Arc<ServerConfig>, TlsError> {
    let provider = provider();
    let chain = parse_certificates(&contents.certificate)
        .map_err(|it| invalid(&settings.certificate, it))?;
    let key = parse_key(&contents.key).map_err(|it| invalid(&settings.key, it))?;
    let clients = match settings
        .client_authority
        .as_ref()
        .zip(contents.client_authority.as_ref())
    {
        None => WebPkiClientVerifier::no_client_auth(),
        Some((file, pem)) => {
            let roots = parse_authorities(pem).map_err(|it| invalid(file, it))?;
            let mut clients = WebPkiClientVerifier::builder_with_provider(roots, provider.clone());
            if settings.is_client_certificate_optional {
                clients = clients.allow_unauthenticated();
            }
            clients.build().map_err(|it| invalid(file, it))?
        }
    };
    let mut config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .and_then(|it| {
            it.with_client_cert_verifier(clients)
                .with_single_cert(chain, key)
        })
        .map_err(|it| {
            invalid(
                &settings.key,
                format!("does not fit {}: {it}", settings.certificate.key),
            )
        })?;
    config.ignore_client_order = true;
    // A resumed session would keep its certificate's name, however long ago that expired.
    if settings.client_authority.is_some() {
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
    }
    Ok(Arc::new(config))
}
