//! TLS on RocketMQ's ports, beside plain connections or in place of them.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;

use futures_rustls::pki_types::pem::PemObject;
use futures_rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use futures_rustls::rustls::client::danger::{
    HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier,
};
use futures_rustls::rustls::{
    ClientConfig, ClientConnection, DigitallySignedStruct, Error, SignatureScheme, StreamOwned,
    crypto,
};

use super::client::{Command, Remoting, send};
use super::signatures::{populate, with_root};
use super::signing::Keys;
use crate::support::{Authority, Setup, noise};

/// As stock clients do by default.
#[derive(Debug)]
struct TrustAll;

impl ServerCertVerifier for TrustAll {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.verify_tls12_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        let provider = crypto::aws_lc_rs::default_provider();
        (provider.signature_verification_algorithms).supported_schemes()
    }
}

type Secured = StreamOwned<ClientConnection, TcpStream>;

/// `identity` is a client's certificate and key. `None` if the handshake fails.
fn dial(address: SocketAddr, identity: Option<&str>) -> Option<Secured> {
    let provider = Arc::new(crypto::aws_lc_rs::default_provider());
    let builder = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap()
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(TrustAll));
    let mut config = match identity.map(str::as_bytes) {
        Some(pem) => {
            let chain = vec![CertificateDer::from_pem_slice(pem).unwrap()];
            let key = PrivateKeyDer::from_pem_slice(pem).unwrap();
            builder.with_client_auth_cert(chain, key).unwrap()
        }
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = vec![b"h2".into()];
    let mut connection = ClientConnection::new(Arc::new(config), address.ip().into()).unwrap();
    let mut socket = Remoting::connect(address).stream;
    connection.complete_io(&mut socket).ok()?;
    Some(StreamOwned::new(connection, socket))
}

/// The reply's code, unless none comes.
fn call(stream: &mut (impl Read + Write), request: Command) -> Option<i32> {
    stream.write_all(&request.encode()).ok()?;
    let mut frame = vec![0; 8];
    stream.read_exact(&mut frame).ok()?;
    frame.resize(millrace_wire::rocketmq::measure(&frame).ok()??, 0);
    stream.read_exact(&mut frame[8..]).ok()?;
    Some(Command::decode(&frame).unwrap().code)
}

#[test]
fn a_port_takes_plain_clients_beside_tls_only_without_a_certificate_or_if_told_to() {
    let bare = || Setup::new().shards(1).with_rocketmq();
    let certified = || Authority::new("ours").secure(bare());
    let with_mode = |setup: Setup, mode| {
        (setup.set_toml("broker.rocketmq_tls", mode)).set_toml("broker.rocketmq_grpc_tls", mode)
    };
    for (setup, takes_plain, takes_tls) in [
        (bare(), true, true),
        (certified(), false, true),
        (with_mode(certified(), "'optional'"), true, true),
        (with_mode(certified(), "false"), true, false),
    ] {
        let broker = setup.start();
        let mut plain = Remoting::to(&broker).stream;
        let answer = call(&mut plain, Command::request(106));
        assert_eq!(answer, takes_plain.then_some(0));
        let answer = dial(broker.rocketmq_address(), None).map(|mut stream| {
            assert_eq!(stream.conn.alpn_protocol(), None);
            call(&mut stream, Command::request(106))
        });
        assert_eq!(answer, takes_tls.then_some(Some(0)));
        let grpc = dial(broker.rocketmq_grpc_address(), None);
        let is_http2 = grpc.map(|stream| stream.conn.alpn_protocol() == Some(b"h2"));
        assert_eq!(is_http2, takes_tls.then_some(true));
    }
}

#[test]
fn a_certificate_logs_in_until_a_signature_replaces_it() {
    let authority = Authority::new("ours");
    let setup = with_root(authority.secure(Setup::new()))
        .set("broker.tls", false)
        .set("security.tls_client_ca", "ca.pem")
        .set("security.tls_client_auth", "optional");
    let broker = setup.start();
    populate(&broker);
    let as_user = |name: Option<&str>| {
        let identity = name.map(|name| authority.issue_client(Some(name)));
        dial(broker.rocketmq_address(), identity.as_deref()).unwrap()
    };
    let large = || send("t", 0, &noise(1, 100_000), &[]);
    assert_eq!(call(&mut as_user(Some("shop")), large()), Some(0));
    for name in [None, Some("stranger")] {
        let mut stream = as_user(name);
        assert_eq!(call(&mut stream, large()), Some(16));
        assert_eq!(call(&mut stream, Keys::of("shop").sign(large())), Some(0));
        assert_eq!(call(&mut stream, large()), Some(16));
    }
}
