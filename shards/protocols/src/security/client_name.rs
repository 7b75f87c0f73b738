//! The user that a client's certificate names. TLS has checked the certificate by now.

use std::sync::Arc;

use millrace_state::access::check_user_name;
use x509_cert::certificate::{CertificateInner, Raw};
use x509_cert::der::Decode;
use x509_cert::der::oid::db::rfc4519::COMMON_NAME;
use x509_cert::ext::pkix::SubjectAltName;
use x509_cert::ext::pkix::name::{DirectoryString, GeneralName};

/// Which part of a certificate is the user's name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ClientName {
    #[default]
    CommonName,
    /// The first among its alternative names.
    Dns,
    /// The first among its alternative names.
    Email,
    /// A certificate only admits its connection.
    None,
}

/// Why a certificate names nobody. It quotes nothing of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Nameless {
    #[error("the client's certificate cannot be parsed")]
    Malformed,
    #[error("the client's certificate has no common name; see security.tls_client_name")]
    NoCommonName,
    #[error("the client's certificate has several common names")]
    SeveralCommonNames,
    #[error("the client's certificate has no DNS name; see security.tls_client_name")]
    NoDnsName,
    #[error("the client's certificate has no email address; see security.tls_client_name")]
    NoEmail,
    #[error(
        "the name in the client's certificate is not 1 to 128 of A-Z a-z 0-9 . _ - @ + / : |, or is `default`"
    )]
    InvalidName,
    #[error("certificates name nobody here, since security.tls_client_name is \"none\"")]
    NotUsed,
}

impl ClientName {
    /// The name in a certificate in DER form.
    pub fn of(self, certificate: &[u8]) -> Result<Arc<str>, Nameless> {
        // The strict profile refuses serial numbers that TLS takes.
        let parsed = CertificateInner::<Raw>::from_der(certificate);
        let parsed = parsed.map_err(|_| Nameless::Malformed)?;
        let body = parsed.tbs_certificate();
        let name = match self {
            Self::None => return Err(Nameless::NotUsed),
            Self::CommonName => {
                let mut names = body.subject().iter().filter(|it| it.oid == COMMON_NAME);
                let first = names.next().ok_or(Nameless::NoCommonName)?;
                if names.next().is_some() {
                    return Err(Nameless::SeveralCommonNames);
                }
                let text = DirectoryString::try_from(&first.value);
                text.map_err(|_| Nameless::InvalidName)?.into()
            }
            Self::Dns | Self::Email => {
                let found = body.get_extension::<SubjectAltName>();
                let found = found.map_err(|_| Nameless::Malformed)?;
                let mut names = found.into_iter().flat_map(|(_, names)| names.0);
                let first = names.find_map(|name| match (self, name) {
                    (Self::Dns, GeneralName::DnsName(text))
                    | (Self::Email, GeneralName::Rfc822Name(text)) => Some(text.to_string()),
                    _ => None,
                });
                first.ok_or(match self {
                    Self::Dns => Nameless::NoDnsName,
                    _ => Nameless::NoEmail,
                })?
            }
        };
        check_user_name(&name).map_err(|_| Nameless::InvalidName)?;
        Ok(name.into())
    }
}
