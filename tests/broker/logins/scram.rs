//! Kafka's requests for SCRAM credentials.

use aws_lc_rs::pbkdf2;
use kafka_protocol::messages::alter_user_scram_credentials_request::{
    ScramCredentialDeletion, ScramCredentialUpsertion,
};
use kafka_protocol::messages::describe_user_scram_credentials_request::UserName;
use kafka_protocol::messages::{
    AlterUserScramCredentialsRequest, DescribeUserScramCredentialsRequest, MetadataRequest,
};

use crate::security::kafka::log_in;
use crate::security::{token_of, with_users};
use crate::support::kafka::{Kafka, metadata, text};
use crate::support::{Broker, Cluster, Setup, assert_mentions};

const SHA_256: i8 = 1;
const SHA_512: i8 = 2;
const INVALID_REQUEST: i16 = 42;
const RESOURCE_NOT_FOUND: i16 = 91;
const DUPLICATE_RESOURCE: i16 = 92;
const UNACCEPTABLE_CREDENTIAL: i16 = 93;

fn as_root(broker: &Broker) -> Kafka {
    let mut client = broker.kafka();
    assert_eq!(log_in(&mut client, "root", &token_of("root")), 0);
    client
}

fn upsertion(name: &str, mechanism: i8, password: &str) -> ScramCredentialUpsertion {
    let (algorithm, mut salted) = match mechanism {
        SHA_256 => (pbkdf2::PBKDF2_HMAC_SHA256, vec![0; 32]),
        _ => (pbkdf2::PBKDF2_HMAC_SHA512, vec![0; 64]),
    };
    let (salt, iterations) = (format!("salt {mechanism}"), 4096 + mechanism as u32);
    pbkdf2::derive(
        algorithm,
        iterations.try_into().unwrap(),
        salt.as_bytes(),
        password.as_bytes(),
        &mut salted,
    );
    ScramCredentialUpsertion::default()
        .with_name(text(name))
        .with_mechanism(mechanism)
        .with_iterations(iterations as i32)
        .with_salt(salt.into())
        .with_salted_password(salted.into())
}

/// The code for each user, in the order of their names.
fn alter(
    client: &mut Kafka,
    deletions: &[(&str, i8)],
    upsertions: &[ScramCredentialUpsertion],
) -> Vec<i16> {
    let deletion = |&(name, mechanism)| {
        ScramCredentialDeletion::default()
            .with_name(text(name))
            .with_mechanism(mechanism)
    };
    let request = AlterUserScramCredentialsRequest::default()
        .with_deletions(deletions.iter().map(deletion).collect())
        .with_upsertions(upsertions.into());
    client
        .call(0, &request)
        .results
        .iter()
        .map(|it| it.error_code)
        .collect()
}

fn describe(client: &mut Kafka, names: &[&str]) -> Vec<String> {
    let names = names
        .iter()
        .map(|name| UserName::default().with_name(text(name)));
    let request = DescribeUserScramCredentialsRequest::default().with_users(Some(names.collect()));
    let results = client.call(0, &request).results.into_iter();
    Vec::from_iter(results.map(|it| {
        let infos = it
            .credential_infos
            .iter()
            .map(|it| (it.mechanism, it.iterations));
        format!(
            "{} {} {:?}",
            &*it.user,
            it.error_code,
            Vec::from_iter(infos)
        )
    }))
}

#[test]
fn each_mechanism_has_its_own_credential_and_plain_takes_either_after_a_crash() {
    let broker = with_users(Setup::new(), &[("root", "*")]).start();
    let (mut root, mut ann) = (as_root(&broker), broker.kafka());
    assert_eq!(
        alter(&mut root, &[], &[upsertion("ann", SHA_512, "long")]),
        [0]
    );
    assert_eq!(log_in(&mut ann, "ann", "long"), 0);
    assert_eq!(
        alter(&mut root, &[], &[upsertion("ann", SHA_256, "short")]),
        [0]
    );
    ann.call(9, &metadata(&[]));

    let broker = broker.kill().start();
    let (mut root, mut ann) = (as_root(&broker), broker.kafka());
    let logs_in = |token| log_in(&mut broker.kafka(), "ann", token) == 0;
    assert_eq!(["long", "short", "other"].map(logs_in), [true, true, false]);
    let all = [
        "ann 0 [(1, 4097), (2, 4098)]",
        "root 0 [(1, 8192), (2, 8192)]",
    ];
    assert_eq!(describe(&mut root, &[]), all);

    assert_eq!(log_in(&mut ann, "ann", "long"), 0);
    assert_eq!(alter(&mut root, &[("ann", SHA_512)], &[]), [0]);
    _ = ann.send(9, &MetadataRequest::default());
    ann.assert_closed();
    assert_eq!(["long", "short"].map(logs_in), [false, true]);
    assert_eq!(alter(&mut root, &[("ann", SHA_256)], &[]), [0]);
    assert_eq!(
        describe(&mut root, &["ann", "root", "root"]),
        ["ann 91 []", "root 92 []"]
    );
}

#[test]
fn a_bad_credential_changes_nothing_of_its_user() {
    let broker = with_users(Setup::new(), &[("root", "*")]).start();
    let (mut root, sound) = (as_root(&broker), || upsertion("ann", SHA_256, "p"));
    for (bad, code) in [
        (sound().with_iterations(4095), UNACCEPTABLE_CREDENTIAL),
        (sound().with_iterations(16_385), UNACCEPTABLE_CREDENTIAL),
        (sound().with_salt("".into()), UNACCEPTABLE_CREDENTIAL),
        (
            sound().with_salt(vec![1; 257].into()),
            UNACCEPTABLE_CREDENTIAL,
        ),
        (
            sound().with_salted_password("p".into()),
            UNACCEPTABLE_CREDENTIAL,
        ),
        (sound().with_mechanism(0), 33),
        (upsertion("ann", SHA_512, "again"), DUPLICATE_RESOURCE),
    ] {
        assert_eq!(
            alter(&mut root, &[], &[upsertion("ann", SHA_512, "p"), bad]),
            [code]
        );
    }
    assert_eq!(
        alter(&mut root, &[("ann", SHA_512)], &[sound()]),
        [RESOURCE_NOT_FOUND]
    );
    let others = ["a b", "bob", "root"].map(|name| upsertion(name, SHA_256, "p"));
    assert_eq!(
        alter(&mut root, &[], &others),
        [UNACCEPTABLE_CREDENTIAL, 0, INVALID_REQUEST]
    );
    assert_eq!(
        describe(&mut root, &["ann", "bob"]),
        ["ann 91 []", "bob 0 [(1, 4097)]"]
    );

    // The first user of an open broker would lock everybody out of administering it.
    let open = Setup::new().start();
    assert_eq!(alter(&mut open.kafka(), &[], &[sound()]), [INVALID_REQUEST]);
}

#[test]
fn a_cluster_with_an_older_node_stores_no_credential_that_it_could_not_read() {
    let mut cluster = Cluster::plan(1, |_, setup| {
        with_users(setup.set("cluster.max_protocol", 2), &[("root", "*")])
    });
    cluster.boot(1);
    crate::support::eventually("the catalog", || {
        cluster.node(1).probe("/writable").0 == 200
    });
    let request = AlterUserScramCredentialsRequest::default()
        .with_upsertions(vec![upsertion("ann", SHA_256, "p")]);
    let refusal = as_root(cluster.node(1)).call(0, &request).results.remove(0);
    assert_mentions(&refusal.error_message.unwrap(), &["needs protocol 3"]);
}
