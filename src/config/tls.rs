//! Which files a listener's TLS uses: its own, or else those of `[security]`.

use std::path::PathBuf;

use millrace_shards::{TlsFile, TlsSettings};

use super::listeners::{Entry, TlsFields, TlsMode};
use super::origins::ConfigError;
use super::settings::Config;

const SECURITY: &str = "security.";
const METRICS_KEY: &str = "observability.metrics_tls";

impl Config {
    /// Those of `[security]` alone. `None` if it has no certificate.
    pub(crate) fn default_tls(&self) -> Result<Option<TlsSettings>, ConfigError> {
        let section = &self.security;
        if section.is_client_certificate_optional.is_some() && section.tls_client_ca.is_none() {
            return Err(self.required(SECURITY, "tls_client_ca", "tls_client_auth"));
        }
        let files = self.certificate(SECURITY, &section.tls_cert, &section.tls_key)?;
        let authority = file(SECURITY, "tls_client_ca", &section.tls_client_ca);
        let is_inherited = |it: &Entry| it.tls.cert.is_some() && it.tls.client_ca.is_none();
        if files.is_none() && authority.is_some() && !self.listeners.iter().any(is_inherited) {
            return Err(self.required(SECURITY, "tls_cert", "tls_client_ca"));
        }
        Ok(files.map(|(certificate, key)| TlsSettings {
            certificate,
            key,
            client_authority: authority,
            is_client_certificate_optional: section.is_client_certificate_optional == Some(true),
        }))
    }

    /// Whether a listener takes TLS, and with which files. Without any, it has a throwaway certificate.
    pub(crate) fn tls_of(
        &self,
        listener: &Entry,
    ) -> Result<(TlsMode, Option<TlsSettings>), ConfigError> {
        let (files, is_rocketmq) = (self.files_of(listener)?, listener.protocol.is_rocketmq());
        let mode = listener.tls.mode.unwrap_or(match files {
            Some(_) => TlsMode::Required,
            // Several of RocketMQ's SDKs use TLS unless they are told not to, and others do not.
            None if is_rocketmq => TlsMode::Optional,
            None => TlsMode::Off,
        });
        let demands_certificate =
            |it: &TlsSettings| it.client_authority.is_some() && !it.is_client_certificate_optional;
        let problem = match mode {
            TlsMode::Optional if !is_rocketmq => {
                "only RocketMQ's listeners take both on one port; add a listener for each"
            }
            TlsMode::Optional if files.as_ref().is_some_and(demands_certificate) => {
                "a client without TLS would need no certificate, though tls_client_ca demands one; \
                 set tls_client_auth = \"optional\" too"
            }
            _ => return Ok((mode, files)),
        };
        Err(self.refuse(&listener.key("tls"), problem))
    }

    fn files_of(&self, listener: &Entry) -> Result<Option<TlsSettings>, ConfigError> {
        let (own, prefix, section) = (&listener.tls, &*listener.key_prefix, &self.security);
        if own.mode == Some(TlsMode::Off) {
            return match first_given(own) {
                Some(field) => {
                    Err(self.refuse(&listener.key(field), "has no use with tls = false"))
                }
                None => Ok(None),
            };
        }
        let inherited = self.default_tls()?.map(|it| (it.certificate, it.key));
        let Some((certificate, key)) = self.certificate(prefix, &own.cert, &own.key)?.or(inherited)
        else {
            let is_required = own.mode == Some(TlsMode::Required);
            return match is_required.then_some("tls").or(first_given(own)) {
                Some(field) => Err(self.lacks_certificate(&listener.key(field))),
                None => Ok(None),
            };
        };
        let client_authority = match &own.client_ca {
            Some(path) => file(prefix, "tls_client_ca", path),
            None => file(SECURITY, "tls_client_ca", &section.tls_client_ca),
        };
        if own.is_client_certificate_optional.is_some() && client_authority.is_none() {
            return Err(self.required(prefix, "tls_client_ca", "tls_client_auth"));
        }
        let is_optional =
            (own.is_client_certificate_optional).or(section.is_client_certificate_optional);
        Ok(Some(TlsSettings {
            certificate,
            key,
            is_client_certificate_optional: client_authority.is_some() && is_optional == Some(true),
            client_authority,
        }))
    }

    /// Scrapers log in with a token, so they are asked for no certificate.
    pub(crate) fn metrics_tls(&self) -> Result<Option<TlsSettings>, ConfigError> {
        if !self.has_metrics_tls {
            return Ok(None);
        }
        if self.metrics_listen.is_none() {
            let problem = "has no use while observability.metrics_listen is \"off\"";
            return Err(self.refuse(METRICS_KEY, problem));
        }
        let settings = self.default_tls()?;
        Ok(Some(TlsSettings {
            client_authority: None,
            is_client_certificate_optional: false,
            ..settings.ok_or_else(|| self.lacks_certificate(METRICS_KEY))?
        }))
    }

    fn certificate(
        &self,
        prefix: &str,
        certificate: &Option<PathBuf>,
        key: &Option<PathBuf>,
    ) -> Result<Option<(TlsFile, TlsFile)>, ConfigError> {
        match (
            file(prefix, "tls_cert", certificate),
            file(prefix, "tls_key", key),
        ) {
            (Some(_), None) => Err(self.required(prefix, "tls_key", "tls_cert")),
            (None, Some(_)) => Err(self.required(prefix, "tls_cert", "tls_key")),
            (certificate, key) => Ok(certificate.zip(key)),
        }
    }

    fn required(&self, prefix: &str, field: &str, by: &str) -> ConfigError {
        let problem = format!("is required with {prefix}{by}");
        self.refuse(&format!("{prefix}{field}"), problem)
    }

    fn lacks_certificate(&self, key: &str) -> ConfigError {
        let place = match key.starts_with(super::listeners::KEY) {
            true => "in this listener or in [security]",
            false => "in [security]",
        };
        let problem = format!("TLS needs a certificate; set tls_cert and tls_key {place}");
        self.refuse(key, problem)
    }
}

fn file(prefix: &str, field: &str, path: &Option<PathBuf>) -> Option<TlsFile> {
    path.clone().map(|path| TlsFile {
        key: format!("{prefix}{field}"),
        path,
    })
}

/// The first of a listener's own fields that mean something only with TLS.
fn first_given(own: &TlsFields) -> Option<&'static str> {
    let fields = [
        ("tls_cert", own.cert.is_some()),
        ("tls_key", own.key.is_some()),
        ("tls_client_ca", matches!(own.client_ca, Some(Some(_)))),
        (
            "tls_client_auth",
            own.is_client_certificate_optional.is_some(),
        ),
    ];
    (fields.into_iter()).find_map(|(field, is_given)| is_given.then_some(field))
}
