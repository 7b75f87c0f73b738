//! A client's certificate names its user.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::Arc;

use futures_rustls::pki_types::pem::PemObject;
use futures_rustls::pki_types::{CertificateDer, PrivateKeyDer};
use futures_rustls::rustls::crypto::aws_lc_rs::default_provider;
use futures_rustls::rustls::version::{TLS12, TLS13};
use futures_rustls::rustls::{
    ClientConfig, ClientConnection, HandshakeKind, RootCertStore, StreamOwned,
};
use millrace_client::blocking::Client;
use millrace_client::{Error, Record, Tls, TlsOptions, TopicOptions, UserOptions};

use super::with_names;
use crate::security::{assert_refused, config, send, with_users};
use crate::support::{Authority, Broker, Cluster, Setup, assert_mentions, eventually};

pub fn asking_for_certificates(authority: &Authority, setup: Setup) -> Setup {
    authority
        .secure(setup)
        .with_file("security.tls_client_ca", &authority.pem())
}

/// Shows the certificate and key in `pem`, and then the token of `user`.
pub fn connect(broker: &Broker, pem: Option<&str>, user: Option<&str>) -> Result<Client, Error> {
    let (mut config, mut options) = (config(broker, user), TlsOptions::default());
    let (authority, own) = ["ca.pem", "own.pem"]
        .map(|it| broker.setup().dir().join(it))
        .into();
    std::fs::write(&own, pem.unwrap_or_default()).unwrap();
    options.authority = Some(authority);
    options.identity = pem.map(|_| (own.clone(), own));
    config.tls = Some(Tls::load(&options)?);
    Client::connect(config)
}

#[test]
fn a_certificate_has_the_rights_of_its_name_on_every_shard_and_after_a_crash() {
    let ours = Authority::new("ours");
    let setup = with_names(
        asking_for_certificates(&ours, Setup::new()),
        &[("root", "*")],
    );
    let broker = setup.start();
    let named = |broker: &Broker, name| {
        connect(broker, Some(&ours.issue_client(Some(name))), None).unwrap()
    };
    let (root, ann) = (named(&broker, "root"), named(&broker, "ann"));
    root.create_topic("t", TopicOptions::new().partitions(2))
        .unwrap();
    assert!(send(&ann, "t", Record::new("m")).is_err());
    assert_refused(ann.list_users(), "NOT_AUTHORIZED_FOR_OPERATION");

    let rights = UserOptions::permitting(["topic.read", "topic.write"]);
    root.add_user_without_token("ann", &rights).unwrap();
    send(&ann, "t", Record::new("m")).unwrap();
    // One of the partitions is on the other shard.
    for partition in [0, 1] {
        (0..80).for_each(|_| drop(ann.browse("t", partition, 0, 1).unwrap()));
    }
    assert!(broker.metric("millrace_connections_moved_total") >= 1.0);
    assert_refused(
        ann.set_user_token("ann", "mine"),
        "NOT_AUTHORIZED_FOR_OPERATION",
    );

    let broker = broker.kill().start();
    let (root, ann) = (named(&broker, "root"), named(&broker, "ann"));
    ann.browse("t", 0, 0, 1).unwrap();
    assert!(root.list_users().unwrap().iter().all(|it| !it.has_token));
    root.remove_user("ann").unwrap();
    assert!(
        ann.browse("t", 0, 0, 1)
            .unwrap_err()
            .code()
            .unwrap()
            .starts_with("NOT_AUTHORIZED")
    );
    assert_refused(
        connect(
            &broker,
            Some(&ours.issue_client(Some("root"))),
            Some("root"),
        ),
        "authentication_failed",
    );
}

#[test]
fn a_token_overrides_a_certificate_and_one_with_no_name_is_no_login() {
    let ours = Authority::new("ours");
    let setup =
        asking_for_certificates(&ours, Setup::new()).set("security.tls_client_auth", "optional");
    let broker = with_users(setup, &[("root", "*"), ("ann", "group")]).start();
    let list = |pem: Option<&str>, user| connect(&broker, pem, user)?.list_users();
    let root = ours.issue_client(Some("root"));
    list(Some(&root), None).unwrap();
    assert_refused(
        list(Some(&root), Some("ann")),
        "NOT_AUTHORIZED_FOR_OPERATION",
    );
    assert_refused(list(None, None), "authentication_required");
    let forged = Authority::new("ours").issue_client(Some("root"));
    assert_eq!(list(Some(&forged), None).unwrap_err().code(), None);
    broker.wait_for_log("a TLS handshake failed");

    for (name, cause) in [
        (None, "no common name"),
        (Some("Ann Smith"), "is not 1 to 128"),
        (Some("root\0"), "is not 1 to 128"),
    ] {
        let pem = ours.issue_client(name);
        let error = list(Some(&pem), None).unwrap_err().to_string();
        assert_mentions(&error, &["authentication_required", cause]);
        list(Some(&pem), Some("root")).unwrap();
    }
    assert!(!broker.logs().contains("Smith"));
}

#[test]
fn the_name_can_come_from_elsewhere_or_nowhere() {
    let ours = Authority::new("ours");
    let setup = with_users(
        asking_for_certificates(&ours, Setup::new()),
        &[("root", "*"), ("client.example", "*")],
    );
    for (part, own_name, cause) in [
        ("dns", "ann", ""),
        ("email", "root", "no email address"),
        ("none", "root", "name nobody"),
    ] {
        let broker = setup.clone().set("security.tls_client_name", part).start();
        let listed = connect(&broker, Some(&ours.issue_client(Some(own_name))), None)
            .and_then(|it| it.list_users());
        assert_eq!(listed.is_ok(), cause.is_empty(), "{part}");
        assert_mentions(
            &listed.err().map(|it| it.to_string()).unwrap_or_default(),
            &[cause],
        );
        broker.stop();
    }
}

#[test]
fn a_start_or_a_command_that_would_leave_nobody_to_administer_says_so() {
    let ours = Authority::new("ours");
    let setup = asking_for_certificates(&ours, Setup::new());
    assert_mentions(
        &setup.refusal(),
        &["security.users", "tls_client_ca", "nobody could administer"],
    );
    let broker = with_names(setup, &[("ann", "group")]).start();
    broker.wait_for_log("no user who can log in has the permission admin");

    let refusal = with_names(Setup::new(), &[("root", "*")]).refusal();
    assert_mentions(&refusal, &["root", "token_file is required"]);
    let open = Setup::new().start();
    let added = open.cli(
        &["user", "add", "root", "--permissions", "*", "--no-token"],
        b"",
    );
    assert_mentions(added.failure(), &["who can log in"]);
    open.client().assert_usable();
}

#[test]
fn a_user_with_no_token_is_known_to_every_node() {
    let ours = Authority::new("ours");
    let mut cluster = Cluster::plan(3, |id, setup| {
        let users = [("root", "*")];
        with_names(
            asking_for_certificates(&ours, setup),
            &users[..usize::from(id == 1)],
        )
    });
    (1..=3).for_each(|id| cluster.boot(id));
    let root = ours.issue_client(Some("root"));
    eventually("node 3 to know its administrator", || {
        connect(cluster.node(3), Some(&root), None).is_ok_and(|it| it.list_users().is_ok())
    });
}

#[test]
fn no_session_is_resumed_where_a_certificate_names_its_user() {
    let ours = Authority::new("ours");
    let setup = asking_for_certificates(&ours, Setup::new());
    let broker = with_users(setup, &[("root", "*")]).start();
    let pem = ours.issue_client(Some("root"));
    for version in [&TLS12, &TLS13] {
        let mut roots = RootCertStore::empty();
        roots
            .add(CertificateDer::from_pem_slice(ours.pem().as_bytes()).unwrap())
            .unwrap();
        let chain = vec![CertificateDer::from_pem_slice(pem.as_bytes()).unwrap()];
        let key = PrivateKeyDer::from_pem_slice(pem.as_bytes()).unwrap();
        let config = ClientConfig::builder_with_provider(default_provider().into())
            .with_protocol_versions(&[version])
            .unwrap()
            .with_root_certificates(roots);
        let config = Arc::new(config.with_client_auth_cert(chain, key).unwrap());
        for _ in 0..2 {
            let address = broker.address();
            let tls = ClientConnection::new(config.clone(), address.ip().into()).unwrap();
            let mut stream = StreamOwned::new(tls, TcpStream::connect(address).unwrap());
            // Any tickets come before the close that these bytes cause.
            stream.write_all(b"not Wire v2").unwrap();
            _ = stream.read(&mut [0]);
            assert_ne!(stream.conn.handshake_kind(), Some(HandshakeKind::Resumed));
        }
    }
}

#[test]
fn users_who_share_a_certificate_each_have_their_own_share_of_the_connections() {
    let ours = Authority::new("ours");
    let setup = asking_for_certificates(&ours, Setup::new().shards(1));
    let broker = with_users(setup.set("broker.max_connections", 16), &[("root", "*")]).start();
    let pem = ours.issue_client(Some("shared"));
    let served =
        std::iter::repeat_with(|| connect(&broker, Some(&pem), None)).map_while(|client| {
            let client = client.ok()?;
            let refusal = client.list_users().unwrap_err();
            (refusal.code() == Some("NOT_AUTHORIZED_FOR_OPERATION")).then_some(client)
        });
    let held = Vec::from_iter(served.take(16));
    assert_eq!(held.len(), 14);
    eventually("the administrator to be served", || {
        connect(&broker, Some(&pem), Some("root")).is_ok_and(|it| it.list_users().is_ok())
    });
}
