use std::net::{SocketAddr, TcpStream};
use std::sync::Mutex;

use futures_rustls::rustls::{ClientConnection, StreamOwned};
use millrace_client::{Tls, TlsOptions};
use millrace_shards::{TlsFile, TlsSettings};

use super::*;

/// Never ready, and stuck for as long as a test holds its gate.
#[derive(Default)]
struct Recovering {
    gate: Mutex<()>,
}

impl Source for Recovering {
    fn not_ready(&self) -> Vec<String> {
        drop(self.gate.lock());
        vec!["recovering".into()]
    }

    fn not_writable(&self) -> Vec<String> {
        Vec::new()
    }

    fn admit(&self, _: millrace_shards::Scraper) -> Admitting {
        Box::pin(std::future::pending())
    }

    fn metrics(&self, _: bool) -> Result<String, std::fmt::Error> {
        Ok("x".repeat(16 << 20))
    }
}

fn start(source: Arc<Recovering>) -> (Server, SocketAddr, SocketAddr) {
    let [health, metrics] = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let addresses = (health.local_addr().unwrap(), metrics.local_addr().unwrap());
    let server = Server::start(Some(health), Some(metrics), None, source).unwrap();
    (server, addresses.0, addresses.1)
}

fn send(address: SocketAddr, request: &str) -> TcpStream {
    let mut stream = TcpStream::connect(address).unwrap();
    stream
        .set_read_timeout(Some(Duration::from_secs(60)))
        .unwrap();
    stream.write_all(request.as_bytes()).unwrap();
    stream
}

fn response(stream: TcpStream) -> String {
    io::read_to_string(stream).unwrap()
}

#[test]
fn live_answers_while_ready_waits_for_a_stuck_shard() {
    let source = Arc::new(Recovering::default());
    let (_server, health, _) = start(source.clone());
    let stuck = source.gate.lock();
    let ready = send(health, "GET /ready HTTP/1.1\r\n\r\n");
    assert!(response(send(health, "GET /live HTTP/1.1\r\n\r\n")).starts_with("HTTP/1.1 200"));
    drop(stuck);
    let ready = response(ready);
    assert!(ready.starts_with("HTTP/1.1 503") && ready.ends_with("\r\n\r\nrecovering\n"));
}

#[test]
fn clients_that_stall_or_never_read_do_not_keep_a_probe_out() {
    let (_server, health, metrics) = start(Arc::default());
    let _stalled: Vec<_> = (0..CONNECTIONS_MAX + 20)
        .map(|_| send(health, "GET /li"))
        .collect();
    // Once this is answered they have all been accepted, and none can displace a later one.
    assert!(response(send(health, "GET /live HTTP/1.0\r\n\r\n")).starts_with("HTTP/1.1 200"));
    let deaf = send(metrics, "GET /metrics HTTP/1.1\r\n\r\n");
    deaf.peek(&mut [0]).unwrap();
    assert!(response(send(health, "GET /writable HTTP/1.0\r\n\r\n")).ends_with("writable\n"));
    assert!(response(deaf).len() > 16 << 20);
}

#[test]
fn a_large_page_crosses_tls_whole_while_a_handshake_stalls() {
    let issued = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    let pem = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(
        &pem,
        issued.cert.pem() + &issued.signing_key.serialize_pem(),
    )
    .unwrap();
    let file = TlsFile {
        key: String::new(),
        path: pem.path().into(),
    };
    let certificates = Certificates::load(TlsSettings {
        certificate: file.clone(),
        key: file,
        client_authority: None,
        is_client_certificate_optional: false,
    });
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, source) = (
        listener.local_addr().unwrap(),
        Arc::new(Recovering::default()),
    );
    let _server = Server::start(None, Some(listener), Some(certificates.unwrap()), source).unwrap();
    let _stalled = send(address, "\x16\x03\x01\x01");

    let mut options = TlsOptions::default();
    options.authority = Some(pem.path().into());
    let (config, name) = Tls::load(&options)
        .unwrap()
        .towards(&address.to_string())
        .unwrap();
    let connection = ClientConnection::new(config, name).unwrap();
    let mut stream = StreamOwned::new(connection, send(address, ""));
    stream.write_all(b"GET /metrics HTTP/1.1\r\n\r\n").unwrap();
    let page = io::read_to_string(stream).unwrap();
    assert_eq!(page.split_once("\r\n\r\n").unwrap().1.len(), 16 << 20);
}

#[test]
fn only_a_well_formed_basic_header_is_a_login() {
    let login = |value: &[u8]| {
        let name = "AUTHORIZATION";
        let login = connection::basic_login(&[httparse::Header { name, value }])?;
        Some((login.name, login.token))
    };
    // "ann:a:b"
    assert_eq!(
        login(b"basic  YW5uOmE6Yg=="),
        Some((b"ann".into(), b"a:b".into()))
    );
    for value in [
        &b"Bearer YW5uOmE6Yg=="[..],
        b"Basic YW5u",
        b"Basic",
        b"Basic \xff",
        b"",
    ] {
        assert_eq!(login(value), None);
    }
}

#[test]
fn odd_requests_get_the_fitting_status() {
    let (_server, health, _) = start(Arc::default());
    let huge = format!(
        "GET /live HTTP/1.1\r\nCookie: {}\r\n\r\n",
        "x".repeat(20_000)
    );
    for (request, status) in [
        ("GET /live?verbose HTTP/1.1\r\n\r\n", "200"),
        ("GET /metrics HTTP/1.1\r\n\r\n", "404"),
        ("POST /live HTTP/1.1\r\nContent-Length: 2\r\n\r\nhi", "405"),
        ("CRS2\0\u{2}", "400"),
        (&huge, "431"),
    ] {
        assert_eq!(&response(send(health, request))[9..12], status);
    }
    assert!(response(send(health, "HEAD /live HTTP/1.1\r\n\r\n")).ends_with("\r\n\r\n"));
}
