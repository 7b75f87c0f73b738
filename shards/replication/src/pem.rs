//! Certificates and keys in PEM, for the links between nodes and for the client listeners.

use std::sync::Arc;

use futures_rustls::pki_types::pem::PemObject;
use futures_rustls::pki_types::{CertificateDer, PrivateKeyDer};
use futures_rustls::rustls::{self, RootCertStore};

pub fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    let mut provider = rustls::crypto::aws_lc_rs::default_provider();
    // Its first use takes some 25 ms to gather entropy, which must not fall to a shard.
    _ = provider.secure_random.fill(&mut [0]);
    // AES-128 has ten rounds to AES-256's fourteen, and a shard pays for each.
    let first = rustls::CipherSuite::TLS13_AES_128_GCM_SHA256;
    provider.cipher_suites.sort_by_key(|it| it.suite() != first);
    Arc::new(provider)
}

/// At least one.
pub fn parse_certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, String> {
    let parsed: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem).collect();
    let found = parsed.ok().filter(|found| !found.is_empty());
    found.ok_or_else(|| "holds no certificate in PEM form".into())
}

pub fn parse_key(pem: &[u8]) -> Result<PrivateKeyDer<'static>, String> {
    let key = PrivateKeyDer::from_pem_slice(pem);
    key.map_err(|_| "holds no unencrypted private key in PEM form".into())
}

pub fn parse_authorities(pem: &[u8]) -> Result<Arc<RootCertStore>, String> {
    let mut roots = RootCertStore::empty();
    for root in parse_certificates(pem)? {
        roots.add(root).map_err(|error| error.to_string())?;
    }
    Ok(Arc::new(roots))
}
