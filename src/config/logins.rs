//! The keys of `[security]` for logins by certificate and by JWT.

use std::path::PathBuf;
use std::time::Duration;

use millrace_shards::oauth::{Authorities, KeySource, OAuthSettings, Rules};
use millrace_shards::{ClientName, LoginSettings};
use millrace_state::access::ExternalLogins;
use toml::de::DeValue;

use super::origins::{ConfigError, Origins};
use super::values::{self, Parsed};

pub(super) const CLIENT_NAMES: &[(&str, ClientName)] = &[
    ("common_name", ClientName::CommonName),
    ("dns", ClientName::Dns),
    ("email", ClientName::Email),
    ("none", ClientName::None),
];
const REFRESH_DEFAULT: Duration = Duration::from_secs(3600);
const FILE_KEY: &str = "security.oauth_jwks_file";
const URL_KEY: &str = "security.oauth_jwks_url";
const AUTHORITY_KEY: &str = "security.oauth_jwks_ca";

/// The keys as they were written.
#[derive(Clone, Debug, Default)]
pub(crate) struct Logins {
    pub client_name: Option<ClientName>,
    pub lifetime_max: Option<Duration>,
    pub issuer: Option<String>,
    pub audience: Option<String>,
    pub user_claim: Option<String>,
    pub jwks_file: Option<PathBuf>,
    pub jwks_url: Option<String>,
    pub jwks_ca: Option<PathBuf>,
    pub jwks_refresh: Option<Duration>,
}

impl Logins {
    pub fn has_oauth(&self) -> bool {
        let texts = [
            &self.issuer,
            &self.audience,
            &self.user_claim,
            &self.jwks_url,
        ];
        texts.iter().any(|it| it.is_some())
            || self.jwks_file.is_some()
            || self.jwks_ca.is_some()
            || self.jwks_refresh.is_some()
    }

    /// `takes_certificates` is whether any client listener does.
    pub fn external(&self, takes_certificates: bool) -> ExternalLogins {
        match (takes_certificates, self.client_name) {
            _ if self.has_oauth() => ExternalLogins::On,
            (false, _) => ExternalLogins::Off,
            (true, Some(ClientName::None)) => ExternalLogins::Nameless,
            (true, _) => ExternalLogins::On,
        }
    }

    /// Reads and checks the files. It fetches nothing, since an issuer that is down must not stop a start.
    pub fn load(
        &self,
        origins: &Origins,
        takes_certificates: bool,
    ) -> Result<LoginSettings, ConfigError> {
        if self.client_name.is_some() && !takes_certificates {
            return Err(origins.refuse(
                "security.tls_client_name",
                "no listener has a tls_client_ca",
            ));
        }
        Ok(LoginSettings {
            client_name: self.client_name.unwrap_or_default(),
            oauth: self
                .has_oauth()
                .then(|| self.load_oauth(origins))
                .transpose()?,
            lifetime_max: self.lifetime_max,
        })
    }

    fn load_oauth(&self, origins: &Origins) -> Result<OAuthSettings, ConfigError> {
        let required = |key, value: &Option<String>| {
            (value.clone()).ok_or_else(|| origins.refuse(key, "is required for OAuth"))
        };
        let rules = Rules {
            issuer: required("security.oauth_issuer", &self.issuer)?,
            audience: required("security.oauth_audience", &self.audience)?,
            user_claim: self.user_claim.as_deref().unwrap_or("sub").into(),
        };
        let source = match (&self.jwks_file, &self.jwks_url) {
            (None, None) => {
                return Err(
                    origins.refuse(URL_KEY, format!("this or {FILE_KEY} is required for OAuth"))
                );
            }
            (Some(_), Some(_)) => {
                return Err(origins.refuse(URL_KEY, format!("set this or {FILE_KEY}, not both")));
            }
            (Some(_), None) if self.jwks_ca.is_some() => {
                return Err(origins.refuse(AUTHORITY_KEY, format!("is only for {URL_KEY}")));
            }
            (Some(path), None) => {
                let source = KeySource::file(path.clone());
                let read = source.read();
                read.map_err(|problem| origins.refuse(FILE_KEY, format!("the file {problem}")))?;
                source
            }
            (None, Some(url)) => {
                let pem = origins.read_file(AUTHORITY_KEY, &self.jwks_ca)?;
                let authorities = Authorities::load(pem.as_deref());
                let authorities = authorities.map_err(|it| origins.refuse(AUTHORITY_KEY, it))?;
                KeySource::url(url, authorities).map_err(|it| origins.refuse(URL_KEY, it))?
            }
        };
        Ok(OAuthSettings {
            rules,
            source,
            refresh_period: self.jwks_refresh.unwrap_or(REFRESH_DEFAULT),
        })
    }
}

pub(super) fn text(value: &DeValue) -> Parsed<String> {
    let text = value.as_str().filter(|text| !text.is_empty());
    (text.map(String::from)).ok_or_else(|| values::expected("text in quotes, and not empty", value))
}
