//! A certificate authority.

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use super::Setup;

pub struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    pub fn new(name: &str) -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, name);
        Self(CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap())
    }

    pub fn pem(&self) -> String {
        self.0.pem()
    }

    /// A certificate and its key.
    pub fn issue(&self, host: &str) -> (String, String) {
        let key = KeyPair::generate().unwrap();
        let mut params = CertificateParams::new([host.to_owned()]).unwrap();
        params.use_authority_key_identifier_extension = true;
        let certificate = params.signed_by(&key, &self.0).unwrap();
        (certificate.pem(), key.serialize_pem())
    }

    /// A client's certificate and then its key, with the DNS name `client.example`.
    pub fn issue_client(&self, common_name: Option<&str>) -> String {
        let key = KeyPair::generate().unwrap();
        let mut params = CertificateParams::new(["client.example".to_owned()]).unwrap();
        params.distinguished_name = rcgen::DistinguishedName::new();
        params
            .distinguished_name
            .push(DnType::OrganizationName, "CN=root");
        if let Some(name) = common_name {
            params.distinguished_name.push(DnType::CommonName, name);
        }
        params.signed_by(&key, &self.0).unwrap().pem() + &key.serialize_pem()
    }

    /// Gives a node a certificate for its links to others, and has it trust this authority.
    pub fn certify(&self, setup: Setup) -> Setup {
        let (certificate, key) = self.issue(&setup.host());
        (setup.with_file("cluster.tls_cert", &certificate))
            .with_file("cluster.tls_key", &key)
            .with_file("cluster.tls_ca", &self.pem())
    }

    /// Puts the client listeners behind TLS, and leaves this authority in `ca.pem`.
    pub fn secure(&self, setup: Setup) -> Setup {
        let (certificate, key) = self.issue(&setup.host());
        std::fs::write(setup.dir().join("ca.pem"), self.pem()).unwrap();
        (setup.with_file("security.tls_cert", &certificate)).with_file("security.tls_key", &key)
    }
}
