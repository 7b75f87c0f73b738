//! TLS on the client listeners.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;

use futures_rustls::pki_types::CertificateDer;
use futures_rustls::pki_types::pem::PemObject;
use futures_rustls::rustls::version::{TLS12, TLS13};
use futures_rustls::rustls::{
    self, ClientConfig, ClientConnection, RootCertStore, StreamOwned, SupportedProtocolVersion,
};
use millrace_client::blocking::Client;
use millrace_client::{ConsumerConfig, Error, Record, Start, Tls, TlsOptions, TopicOptions};

use super::{config, send, with_users};
use crate::support::frame::{Codec, Frame};
use crate::support::payload::request_line;
use crate::support::{
    self, Authority, Batch, Broker, Setup, assert_mentions, command, eventually, noise,
};

pub fn connect(
    broker: &Broker,
    user: &str,
    adjust: impl FnOnce(&mut TlsOptions),
) -> Result<Client, Error> {
    let (mut config, mut options) = (config(broker, Some(user)), TlsOptions::default());
    options.authority = Some(broker.setup().dir().join("ca.pem"));
    adjust(&mut options);
    config.tls = Some(Tls::load(&options)?);
    Client::connect(config)
}

fn secure(authority: &Authority) -> Setup {
    with_users(authority.secure(Setup::new()), &[("root", "*")])
}

#[test]
fn records_of_every_size_cross_to_every_shard_and_back() {
    let broker = secure(&Authority::new("ours")).start();
    // A handshake that never ends holds up nobody.
    let mut stalled = support::Client::raw(broker.address()).unwrap();
    stalled.stream.write_all(&[0x16, 3, 1, 1]).unwrap();
    let client = connect(&broker, "root", |_| ()).unwrap();
    client
        .create_topic("t", TopicOptions::new().partitions(4))
        .unwrap();
    let mut sent = Vec::new();
    for (partition, bytes) in (0..4)
        .cycle()
        .zip([1, 16_384, 16_385, 200_000, 3 << 20, 7, 70_000])
    {
        sent.push(noise(bytes as u64, bytes));
        send(
            &client,
            "t",
            Record::new(&sent[sent.len() - 1]).partition(partition),
        )
        .unwrap();
    }
    let (mut consumer, mut read) = (client.consumer(ConsumerConfig::default()), Vec::new());
    consumer.assign_topic("t", Start::Earliest).unwrap();
    while read.len() < sent.len() {
        read.extend(
            consumer
                .fetch()
                .unwrap()
                .into_iter()
                .map(|it| it.value.unwrap().to_vec()),
        );
    }
    sent.sort();
    read.sort();
    assert!(read == sent);
}

/// A connection through rustls itself, which has negotiated Wire v2.
fn dial(
    broker: &Broker,
    authority: &Authority,
    version: &'static SupportedProtocolVersion,
    fragment_bytes: Option<usize>,
) -> StreamOwned<ClientConnection, TcpStream> {
    let mut roots = RootCertStore::empty();
    roots
        .add(CertificateDer::from_pem_slice(authority.pem().as_bytes()).unwrap())
        .unwrap();
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let builder = ClientConfig::builder_with_provider(provider).with_protocol_versions(&[version]);
    let mut config = builder
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth();
    config.max_fragment_size = fragment_bytes;
    let connection = ClientConnection::new(Arc::new(config), broker.address().ip().into());
    let tcp = support::Client::raw(broker.address()).unwrap().stream;
    let mut stream = StreamOwned::new(connection.unwrap(), tcp);
    stream
        .write_all(&Frame::negotiation(2, 2, &[0]).encode(Codec::None))
        .unwrap();
    Frame::read(&mut stream, Codec::None)
        .unwrap()
        .outcome()
        .unwrap();
    stream
}

fn call(stream: &mut (impl Read + Write), command: u16, payload: Vec<u8>) -> Vec<u8> {
    stream
        .write_all(&Frame::request(command, 1, payload).encode(Codec::None))
        .unwrap();
    Frame::read(stream, Codec::None).unwrap().outcome().unwrap()
}

#[test]
fn both_versions_work_with_fragments_of_any_size_and_new_keys() {
    let authority = Authority::new("ours");
    let broker = authority.secure(Setup::new()).start();
    for (number, version) in [&TLS12, &TLS13].into_iter().enumerate() {
        for fragment_bytes in [Some(32), Some(5000), None] {
            let mut stream = dial(&broker, &authority, version, fragment_bytes);
            let topic = format!("t{number}-{}", fragment_bytes.unwrap_or(0));
            call(
                &mut stream,
                command::CREATE,
                request_line(&format!("topic={topic} partitions=1")),
            );
            for (offset, bytes) in [1, 8_100, 16_384, 300_000, 5].into_iter().enumerate() {
                if version == &TLS13 {
                    stream.conn.refresh_traffic_keys().unwrap();
                }
                let value = noise(bytes as u64, bytes);
                call(
                    &mut stream,
                    command::PUBLISH,
                    Batch::of(&topic, 0, [&value]).encode(),
                );
                let line = format!("topic={topic} partition=0 offset={offset} member=m");
                let read = Batch::decode(&call(&mut stream, command::CONSUME, request_line(&line)));
                assert!(read.records[0].value == value, "{topic}: {bytes} bytes");
            }
            // A request that comes with the closing notice is still answered.
            let last = Frame::request(command::HELP, 1, request_line("")).encode(Codec::None);
            stream.conn.writer().write_all(&last).unwrap();
            stream.conn.send_close_notify();
            stream.flush().unwrap();
            Frame::read(&mut stream, Codec::None)
                .unwrap()
                .outcome()
                .unwrap();
        }
    }
}

#[test]
fn a_record_that_was_altered_ends_its_connection_unanswered() {
    let authority = Authority::new("ours");
    let broker = authority.secure(Setup::new()).start();
    let mut stream = dial(&broker, &authority, &TLS13, None);
    let request = Frame::request(command::HELP, 1, request_line("")).encode(Codec::None);
    let mut sealed = Vec::new();
    stream.conn.writer().write_all(&request).unwrap();
    stream.conn.write_tls(&mut sealed).unwrap();
    sealed[10] ^= 1;
    stream.sock.write_all(&sealed).unwrap();
    let ended = stream.read(&mut [0]).unwrap_err();
    assert_eq!(ended.kind(), ErrorKind::UnexpectedEof);
    let mut other = dial(&broker, &authority, &TLS13, None);
    call(&mut other, command::HELP, request_line(""));
}

#[test]
fn a_mismatch_is_explained_on_both_sides() {
    let broker = secure(&Authority::new("ours")).start();
    let clear = Client::connect(config(&broker, None)).unwrap_err();
    assert_mentions(&clear.to_string(), &["TLS"]);
    broker.wait_for_log("without TLS");
    let other = broker.setup().dir().join("other.pem");
    std::fs::write(&other, Authority::new("theirs").pem()).unwrap();
    let untrusted = connect(&broker, "root", |it| it.authority = Some(other)).unwrap_err();
    assert_mentions(&untrusted.to_string(), &["certificate"]);
    let misnamed = connect(&broker, "root", |it| it.server_name = Some("other".into()));
    assert_mentions(&misnamed.unwrap_err().to_string(), &["not valid for name"]);
}

#[test]
fn a_client_certificate_is_required_or_optional_and_always_checked() {
    let (ours, theirs) = (Authority::new("ours"), Authority::new("theirs"));
    let setup = secure(&ours).with_file("security.tls_client_ca", &ours.pem());
    for (mode, expected) in [
        ("required", [true, false, false]),
        ("optional", [true, false, true]),
    ] {
        let broker = setup.clone().set("security.tls_client_auth", mode).start();
        let admitted = [Some(&ours), Some(&theirs), None].map(|authority| {
            let identity = authority.map(|authority| {
                let (file, (certificate, key)) =
                    (setup.dir().join("me.pem"), authority.issue("me"));
                std::fs::write(&file, certificate + &key).unwrap();
                (file.clone(), file)
            });
            connect(&broker, "root", |it| it.identity = identity).is_ok()
        });
        assert_eq!(admitted, expected, "{mode}");
        broker.stop();
    }
}

#[test]
fn new_certificates_are_taken_up_and_broken_ones_are_not() {
    let setup = secure(&Authority::new("old"));
    let broker = setup.start();
    let earlier = connect(&broker, "root", |_| ()).unwrap();
    Authority::new("new").secure(setup.clone());
    eventually("the new certificate", || {
        connect(&broker, "root", |_| ()).is_ok()
    });
    earlier.list_topics().unwrap();
    assert!(broker.metric("millrace_tls_reloads_total") >= 1.0);

    let failures = broker.metric("millrace_tls_failed_reloads_total");
    setup.with_file("security.tls_key", "half a key");
    eventually("a refused reload", || {
        connect(&broker, "root", |_| ()).unwrap();
        broker.metric("millrace_tls_failed_reloads_total") > failures
    });
    broker.wait_for_log("keeping the old certificates");
}

#[test]
fn files_that_will_not_do_are_refused_before_anything_listens() {
    let ours = Authority::new("ours");
    for (key, contents, said) in [
        ("security.tls_cert", "", "no certificate"),
        ("security.tls_key", &*ours.issue("other").1, "does not fit"),
        ("security.tls_client_ca", "x", "no certificate"),
    ] {
        let setup = ours.secure(Setup::new()).with_file(key, contents);
        assert_mentions(&setup.refusal(), &[key, said]);
        assert!(!setup.data_dir().exists());
    }
}

#[test]
fn the_load_generator_takes_tls_and_credentials_in_both_protocols() {
    let setup = secure(&Authority::new("ours"));
    let broker = setup.start();
    for protocol in ["wire", "kafka"] {
        let server = broker.listener(protocol).unwrap();
        let line = format!(
            "bench --server {server} --protocol {protocol} --tls-ca ca.pem --user root \
             --token-file root.token --consumers 1 --size 1000 --batch 200 --in-flight 2 \
             --warmup 0s --duration 100s --max-bytes 4MB --min-free 1MB --no-floor"
        );
        let mut command = support::millrace(&Vec::from_iter(line.split(' ')));
        command.current_dir(setup.dir());
        assert_mentions(&support::run(command, b"").success(), &["lost 0"]);
    }
}
